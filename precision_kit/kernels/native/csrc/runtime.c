// The way in from Python: what this CPU can run, torch's thread pool, and running a list of launches.
#include "runtime.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CYCLES_WORTH_THREADS = 12000, SHARES_PER_THREAD = 16, MOST_ARGUMENTS = 16 };

EXPORT const uint32_t source_checksum = SOURCE_CHECKSUM;

// Python points these at the OpenMP runtime that torch has loaded, so no second pool competes with torch's.
EXPORT void (*start_team)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
EXPORT int (*thread_number)(void);

EXPORT int has_avx2(void) {
  unsigned a, b, c, d;
  int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

EXPORT int has_avx_vnni(void) {
  unsigned a, b, c, d;
  return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
}

EXPORT int has_avx512_vnni(void) {
  return has_avx2() && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// Linux lets a process use the tile registers once it has asked for them.
EXPORT int has_amx(void) {
  enum { AMX_INT8 = 1 << 25, ARCH_REQ_XCOMP_PERM = 0x1023, XTILEDATA = 18 };
  unsigned a, b, c, d;
  return has_avx512_vnni() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & AMX_INT8 &&
         syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XTILEDATA) == 0;
}

static char *allocate(Index bytes) { return aligned_alloc(CACHE_LINE, CDIV(bytes, CACHE_LINE) * CACHE_LINE); }

typedef struct {
  _Alignas(CACHE_LINE) Index next;
  Index end;
} Range;

typedef struct {
  Worker *worker;
  const void *job;
  Index share, scratch_bytes;
  int threads;
  Range *ranges;  // One for each thread.
} Queue;

// A thread begins with the part of the items that torch's own ops would give it, whose data its cache is
// likely to hold. Then it takes shares of the other parts, so a slow core holds up no other.
static void take_shares(void *data) {
  const Queue queue = *(Queue *)data;
  char *scratch = queue.scratch_bytes ? allocate(queue.scratch_bytes) : NULL;
  if (queue.scratch_bytes && !scratch) return;
  if (scratch) memset(scratch, 0, CACHE_LINE);
  for (int turn = 0, own = thread_number(); turn < queue.threads; turn++) {
    Range *range = &queue.ranges[(own + turn) % queue.threads];
    for (Index first; (first = __atomic_fetch_add(&range->next, queue.share, __ATOMIC_RELAXED)) < range->end;)
      queue.worker(queue.job, first, MIN(first + queue.share, range->end), scratch);
  }
  free(scratch);
}

int parallel_for(Worker *worker, const void *job, Index items, Index cycles, Index scratch_bytes, int threads) {
  if (items < 2 || cycles < CYCLES_WORTH_THREADS) threads = 1;
  Range ranges[threads];
  for (int i = 0; i < threads; i++) ranges[i] = (Range){items * i / threads, items * (i + 1) / threads};
  Queue queue = {worker, job, MAX(items, 1), scratch_bytes, threads, ranges};
  if (threads > 1) {
    // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
    queue.share = CDIV(items, (Index)threads * SHARES_PER_THREAD);
    start_team(take_shares, &queue, threads, 0);
  } else {
    take_shares(&queue);
  }
  return ranges[threads - 1].next < items;  // Any thread that found memory has finished every range.
}

// `program` is the bytes of workspace and then the launches, up to a 0. A launch is a kernel, its number of
// arguments, and a (slot, value) pair for each. The argument is the value plus the address in its slot.
enum { NO_SLOT = -1, WORKSPACE_SLOT = -2 };

EXPORT int run(const int64_t *program, const int64_t *addresses, int threads) {
  Index bytes = *program++;
  char *workspace = bytes ? allocate(bytes) : NULL;
  int failed = bytes && !workspace;
  while (!failed && *program) {
    Kernel *kernel = (Kernel *)*program++;
    int64_t arguments[MOST_ARGUMENTS], count = *program++;
    for (int i = 0; i < count; i++, program += 2) {
      int64_t slot = program[0];
      arguments[i] = program[1] + (slot == NO_SLOT ? 0 : slot == WORKSPACE_SLOT ? (int64_t)workspace : addresses[slot]);
    }
    failed = kernel(arguments, threads);
  }
  free(workspace);
  return failed;
}
