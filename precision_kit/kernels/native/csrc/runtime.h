// What every kernel shares, whatever its instruction set: the types of its arguments, and torch's threads.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CDIV(count, size) (((count) + (size) - 1) / (size))

// Each field of a kernel's arguments has 8 bytes, so that Python can write them as a list of integers.
typedef int64_t Index;
typedef int64_t Dtype;
enum { FP32, FP16, BF16 };
enum { CACHE_LINE = 64 };

// A kernel returns 0, or 1 if it found no memory.
typedef int Kernel(const void *arguments, int threads);

// Does the items from `first` up to `last` of a job. `scratch` is its thread's own for the whole job. It
// starts a cache line, and that line holds zeros at first.
typedef void Worker(const void *job, Index first, Index last, char *scratch);

// Share `items` among `threads`, unless all of them together take too few `cycles` to be worth waking any.
int parallel_for(Worker *worker, const void *job, Index items, Index cycles, Index scratch_bytes, int threads);
