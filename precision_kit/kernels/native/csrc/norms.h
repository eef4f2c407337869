// The L2 norm of each of many tensors, summed in fp64 in an order that no thread count or width changes.
#pragma once
#include <math.h>

#include "floats.h"

typedef struct {
  const char *values;
  Index size;
  Dtype dtype;
} NormRow;

typedef struct {
  const NormRow *rows;
  Index count;
  double *norms;
} Norms;

typedef struct {
  NormRow row;
  double *sums;  // One for each item.
} NormJob;

enum { NORM_ITEM = 1 << 14, NORM_SUMS = 32 };

INLINE double sum_of_squares(const char *values, Dtype dtype, Index count) {
  HalfDoubles sums[NORM_SUMS / LANES][2] = {0};
  const int ask_ahead = !__builtin_cpu_is("amd");  // AMD's cores follow a single stream better unaided.
  for (Index start = 0; start < count; start += NORM_SUMS)
    UNROLLED for (int i = 0; i < NORM_SUMS / LANES; i++) {
      const Index at = start + i * LANES;
      if (ask_ahead) prefetch(values, dtype, at);
      const Floats v = load(values, dtype, at, count % NORM_SUMS ? count - at : LANES);
      UNROLLED for (int half = 0; half < 2; half++) {
        const HalfDoubles wide = SIMD(cvtps_pd)(((const HalfFloats *)&v)[half]);
        sums[i][half] = SIMD(fmadd_pd)(wide, wide, sums[i][half]);
      }
    }
  double each[NORM_SUMS], total = 0;
  memcpy(each, sums, sizeof each);
  for (int i = 0; i < NORM_SUMS; i++) total += each[i];
  return total;
}

// With a constant size and dtype, the loads need no branch, and the sums stay in registers.
FUNCTION void sum_squares(const void *job, Index first, Index last, char *scratch) {
  const NormRow r = ((const NormJob *)job)->row;
  for (Index item = first; item < last; item++) {
    const char *values = r.values + item * NORM_ITEM * bytes_of(r.dtype);
    const Index left = r.size - item * NORM_ITEM;
    ((const NormJob *)job)->sums[item] = left < NORM_ITEM  ? sum_of_squares(values, r.dtype, left)
                                         : r.dtype == FP32 ? sum_of_squares(values, FP32, NORM_ITEM)
                                         : r.dtype == FP16 ? sum_of_squares(values, FP16, NORM_ITEM)
                                                           : sum_of_squares(values, BF16, NORM_ITEM);
  }
}

KERNEL(norms) {
  const Norms *all = arguments;
  for (Index i = 0; i < all->count; i++) {
    const Index items = CDIV(all->rows[i].size, NORM_ITEM);
    NormJob job = {all->rows[i], malloc(items * sizeof(double))};
    if (!job.sums) return 1;
    parallel_for(sum_squares, &job, items, job.row.size / 4, 0, threads);
    double total = 0;
    for (Index item = 0; item < items; item++) total += job.sums[item];
    all->norms[i] = sqrt(total);
    free(job.sums);
  }
  return 0;
}
