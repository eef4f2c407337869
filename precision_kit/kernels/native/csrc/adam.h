// Adam and AdamW over fp32 masters in one pass, which reads the gradients as they are and writes half weights.
#pragma once
#include <math.h>

#include "floats.h"

// One parameter: the addresses of a `Row` of `adam_rows.py`, and its group's settings.
typedef struct {
  const void *grad;
  void *weight;
  float *master, *first, *second, *largest, *step;
  Index size;
  Dtype grad_dtype, weight_dtype;
  Index amsgrad, maximize;
  double lr, beta1, beta2, eps, l2, decay;
} AdamRow;

typedef struct {
  const AdamRow *rows;
  Index count;
  const float *divisor;  // Of the gradients, or NULL.
  const char *skipped;
} Adam;

typedef struct {
  AdamRow row;
  float divisor;
} AdamJob;

enum { ADAM_ITEM = CACHE_LINE / 2 };  // An item is one cache line of weights.

// torch's fused step on a CPU, with the two divisions by constants taken out of the loop.
INLINE void update_values(const AdamJob *job, Dtype weight_dtype, Dtype grad_dtype, Index start, Index end, int whole) {
  const AdamRow r = job->row;
  const float inverse = 1 / job->divisor, l2 = r.l2, kept = 1 - r.lr * r.decay;
  const double root_of_correction = sqrt(1 - pow(r.beta2, *r.step));
  const float step_size = r.lr / (1 - pow(r.beta1, *r.step)) * root_of_correction;
  const float eps = MAX(r.eps * root_of_correction, MIN(r.eps, 0x1p-126));  // A denormal may be flushed to 0.
  const float rate1 = 1 - r.beta1, beta2 = r.beta2, rate2 = 1 - r.beta2;
  for (Index at = start; at < end; at += LANES) {
    const Index count = whole ? LANES : end - at;
    prefetch(r.weight, weight_dtype, at), prefetch(r.grad, grad_dtype, at);
    prefetch(r.master, FP32, at), prefetch(r.first, FP32, at), prefetch(r.second, FP32, at);
    Floats weight = load(r.weight, weight_dtype, at, count), value = load(r.master, FP32, at, count);
    // Where the weight is not its master, rounded, someone has edited it, and the edit stands.
    value = where(rounded(value, weight_dtype) == weight, value, weight);
    Floats grad = load(r.grad, grad_dtype, at, count) * inverse;
    if (l2 != 0) grad = SIMD(fmadd_ps)(value, splat(l2), grad);

    Floats first = load(r.first, FP32, at, count);
    first = SIMD(fmadd_ps)(splat(rate1 < 0.5f ? rate1 : rate1 - 1), grad - first, rate1 < 0.5f ? first : grad);
    Floats second = SIMD(fmadd_ps)(rate2 * grad, grad, beta2 * load(r.second, FP32, at, count)), largest = second;
    if (r.amsgrad) {
      largest = SIMD(max_ps)(load(r.largest, FP32, at, count), second);
      store(r.largest, FP32, at, count, largest);
    }
    value = value * kept - step_size * first / (SIMD(sqrt_ps)(largest) + eps);

    store(r.first, FP32, at, count, first);
    store(r.second, FP32, at, count, second);
    store(r.master, FP32, at, count, value);
    store(r.weight, weight_dtype, at, count, value);
  }
}

// The usual dtypes get loops of their own, without a branch at each load and store.
FUNCTION void update_items(const void *job, Index first_item, Index last_item, char *scratch) {
  const AdamRow *r = &((const AdamJob *)job)->row;
  const Index start = first_item * ADAM_ITEM, end = MIN(last_item * ADAM_ITEM, r->size);
  const int usual = end % LANES == 0 && r->grad_dtype == r->weight_dtype;
  if (usual && r->weight_dtype == BF16) update_values(job, BF16, BF16, start, end, 1);
  else if (usual && r->weight_dtype == FP16) update_values(job, FP16, FP16, start, end, 1);
  else update_values(job, r->weight_dtype, r->grad_dtype, start, end, 0);
}

KERNEL(adam) {
  const Adam *adam = arguments;
  const float divisor = adam->divisor ? *adam->divisor : 1;
  // From the last row on, whose gradients the norm has just left in the cache.
  for (Index i = adam->count - 1; i >= 0 && !*adam->skipped; i--) {
    AdamJob job = {adam->rows[i], adam->rows[i].maximize ? -divisor : divisor};
    *job.row.step += 1;
    parallel_for(update_items, &job, CDIV(job.row.size, ADAM_ITEM), 2 * job.row.size, 0, threads);
  }
  return 0;
}
