// CompactAdamW's step. `compact_codes.py` defines the codes, and this gives the bits of the reference there.
#pragma once
#include "adam.h"

enum { CODED = 256, CODED_VECTORS = CODED / LANES, PACKED = 4 * LANES, MAX_SPAN = 252 };
#define RESIDUAL_STRIDE 0x6A09E667u
#define MEAN_STRIDE 0xBB67AE85u
#define SQUARE_STRIDE 0x9E3779B9u

typedef struct {
  uint16_t scale, least, floor, shift;
  int16_t phase;
} Fields;

// One parameter: the addresses of a `Row` of `compact_rows.py`, and its group's settings.
typedef struct {
  char *grad, *weight;
  int8_t *low, *first, *second;
  Fields *blocks;
  const float *step;
  Index size, width;
  Dtype grad_dtype, weight_dtype;
  Index maximize, floor;
  double lr, beta1, beta2, eps, decay;
} CompactRow;

typedef struct {
  const CompactRow *rows;
  Index count;
  const float *divisor;  // Of the gradients, or NULL.
  const char *skipped;   // Or NULL.
} Compact;

typedef struct {
  CompactRow row;
  uint32_t step;
  float factor, kept, step_size, correction;
} CompactJob;

// The arrays of one block, from its first element on.
typedef struct {
  char *grad, *weight;
  int8_t *residual, *mean, *square;
} Block;

INLINE Ints ints(int32_t value) { return (Ints)SIMD(set1_epi32)(value); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)SIMD(min_epi32)((Register)a, (Register)b); }
INLINE Ints either(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats root_of(Ints square_bits) { return (Floats)((square_bits >> 1) + 0x1FC00000); }
INLINE float with_high_half(uint32_t half) { return ((Floats)ints(half << 16))[0]; }

INLINE int32_t greatest_lane(Ints v) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) v = larger(v, (Ints)swap_lanes((Floats)v, bit));
  return v[0];
}

// The dither of a block's first vector. That of the next is LANES strides further.
INLINE Words first_dither(uint32_t tick, uint32_t stride) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Words *)numbers * stride + tick * stride;
}

INLINE int extra_bits(Dtype dtype) { return dtype == BF16 ? 16 : 13; }
INLINE int32_t infinity_of(Dtype dtype) { return dtype == BF16 ? 0x7F80 : 0x7C00; }

INLINE Floats join_weight(Halves weight, Ints residual, Dtype dtype) {
  const Ints bits = (Ints)SIMD(cvtepu16_epi32)(weight), magnitude = bits & 0x7FFF;
  Words size = (Words)larger((magnitude << 8) + residual, ints(0)) << (extra_bits(dtype) - 8);
  if (dtype == FP16)
    size = (Words)where((Ints)size < 1 << 23, (Floats)(size + (113 << 23)) - 0x1p-14f, (Floats)(size + (112 << 23)));
  return where(magnitude < infinity_of(dtype), (Floats)(size | ((Words)bits & 0x8000) << 16), widen(weight, dtype));
}

// Stores the weight, and returns the residual.
INLINE Ints split_weight(Floats value, Words dither, Dtype dtype, Halves *weight) {
  const int dropped = extra_bits(dtype) - 8;
  const int32_t infinity = infinity_of(dtype) << extra_bits(dtype);
  Ints position = (Ints)value & 0x7FFFFFFF;
  if (dtype == FP16) {
    const Floats size = (Floats)position;
    position = smaller(either(size < 0x1p-14f, (Ints)(size + 0x1p-14f) - (1 << 23), position) - (112 << 23), ints(infinity));
  }
  position = either(value == value, position, ints(infinity + (1 << 22)));
  const Words fine = (((Words)position + (dither >> (32 - dropped))) >> dropped) + 128;
  *weight = low_halves(fine >> 8 | ((Words)value >> 16 & 0x8000));
  return (Ints)(fine & 255) - 128;
}

// Each value is in the range of an int8.
INLINE void store_codes(int8_t *to, const Ints *codes, int vectors, uint32_t flipped) {
  for (int i = 0; i < vectors; i += 4) {
    const Register front = SIMD(packs_epi32)((Register)codes[i], (Register)codes[i + 1]);
    const Register back = SIMD(packs_epi32)((Register)codes[i + 2], (Register)codes[i + 3]);
    *(Words *)(to + i * LANES) = (Words)in_order(SIMD(packs_epi16)(front, back)) ^ flipped;
  }
}

// `vectors` is a multiple of 4.
INLINE void update_block(const CompactJob *job, Block at, Fields *fields, int vectors, Dtype dtype) {
  const float beta1 = job->row.beta1, rate1 = 1 - job->row.beta1, beta2 = job->row.beta2, rate2 = 1 - job->row.beta2;
  const float eps = job->row.eps, factor = job->factor, kept = job->kept;
  const float step_size = job->step_size, correction = job->correction;
  const Dtype grad_dtype = job->row.grad_dtype;
  const int32_t floor = job->row.floor;
  const Fields old = *fields;
  const int32_t old_floor = (uint32_t)old.floor << 16;
  const uint32_t tick = job->step + old.phase;
  Floats firsts[CODED_VECTORS] __attribute__((aligned(CACHE_LINE)));
  Ints seconds[CODED_VECTORS] __attribute__((aligned(CACHE_LINE)));
  Ints codes[CODED_VECTORS] __attribute__((aligned(CACHE_LINE)));

  // The loops are short, since a CPU overlaps their turns better. First decode the moments and update them.
  for (int i = 0; i < vectors; i++) {
    const Index index = i * LANES;
    prefetch(at.grad, grad_dtype, index);
    __builtin_prefetch(at.mean + index + 4096, 0, 2), __builtin_prefetch(at.square + index + 4096, 0, 2);
    const Ints square = load_codes(at.square + index) & 255;
    const Ints coded = (Ints)(((Words)(square - 1) << (old.shift & 31)) + ((uint32_t)old.least << 16));
    const Ints bits = either(square > 0, coded, ints(MIN(old_floor, floor)));
    const Floats unit = root_of(either(square > 0, coded, ints(old_floor)));
    const Floats grad = load(at.grad, grad_dtype, index, LANES) * factor;
    firsts[i] = beta1 * (to_floats(load_codes(at.mean + index)) * with_high_half(old.scale) * unit) + rate1 * grad;
    seconds[i] = (Ints)(beta2 * (Floats)bits + rate2 * grad * grad);
  }

  // Find each weight's change, and the range of the second moments that will be stored.
  Ints most = ints(floor), least = ints(INT32_MAX);
  for (int i = 0; i < vectors; i++) {
    const Floats first = firsts[i], second = (Floats)seconds[i];
    codes[i] = (Ints)(step_size * first / (SIMD(sqrt_ps)(second) * correction + eps));
    const Ints valid = ((Floats)((Ints)first & 0x7FFFFFFF) < 0x1p60f) & (second < 0x1p120f);
    firsts[i] = (Floats)((Ints)first & valid), seconds[i] = (Ints)second & valid;
    most = larger(most, seconds[i]);
    least = smaller(least, (seconds[i] - floor) & INT32_MAX);  // One under the floor wraps round to the top.
  }
  const int32_t top = greatest_lane(most), bottom = floor - greatest_lane(larger(-least, ints(floor - top)));

  Words dither = first_dither(tick, RESIDUAL_STRIDE);
  for (int i = 0; i < vectors; i++, dither += LANES * RESIDUAL_STRIDE) {
    prefetch(at.weight, dtype, i * LANES);
    if (dtype == FP32) {
      ((Floats *)at.weight)[i] = ((Floats *)at.weight)[i] * kept - (Floats)codes[i];
    } else {
      __builtin_prefetch(at.residual + i * LANES + 4096, 0, 2);
      Halves *weight = (Halves *)at.weight + i;
      const Floats value = join_weight(*weight, load_codes(at.residual + i * LANES), dtype) * kept - (Floats)codes[i];
      codes[i] = split_weight(value, dither, dtype, weight);
    }
  }
  if (dtype != FP32) store_codes(at.residual, codes, vectors, 0);

  // Drop as few bits of the second moments as lets them fit a byte, and divide the first by their roots.
  int shift = 16;
  UNROLLED for (int candidate = 16; candidate < 23; candidate++) shift += (top - bottom) >> candidate > MAX_SPAN;
  const int32_t base = bottom >> shift;
  most = ints(0), dither = first_dither(tick, SQUARE_STRIDE);
  for (int i = 0; i < vectors; i++, dither += LANES * SQUARE_STRIDE) {
    const Ints absent = seconds[i] < floor, cut = (Ints)(((Words)seconds[i] + (dither >> (32 - shift))) >> shift);
    codes[i] = either(absent, ints(-128), cut - (base + 127));
    firsts[i] /= root_of(either(absent, ints(floor), (Ints)((Words)cut << shift)));
    most = larger(most, (Ints)firsts[i] & 0x7FFFFFFF);
  }
  store_codes(at.square, codes, vectors, 0x80808080);

  const Floats spacing = (Floats)ints(greatest_lane(most)) * (float)(1 / 126.99);
  const int32_t scale = (((Ints)SIMD(max_ps)(spacing, splat(0x1p-40f)))[0] >> 16) + 1;
  const float inverse = 1 / with_high_half(scale);
  dither = first_dither(tick, MEAN_STRIDE);
  for (int i = 0; i < vectors; i++, dither += LANES * MEAN_STRIDE)
    codes[i] = (Ints)SIMD(cvtps_epi32)(SIMD(floor_ps)(firsts[i] * inverse + to_floats((Ints)(dither >> 16)) * 0x1p-16f));
  store_codes(at.mean, codes, vectors, 0);
  *fields = (Fields){scale, base << (shift - 16), floor >> 16, shift, old.phase};
}

FUNCTION void update_any_block(const CompactJob *job, Block at, Fields *fields, int vectors) {
  if (job->row.weight_dtype == BF16) update_block(job, at, fields, vectors, BF16);
  else if (job->row.weight_dtype == FP16) update_block(job, at, fields, vectors, FP16);
  else update_block(job, at, fields, vectors, FP32);
}

// A row's last block may end within a vector. It is updated in a copy, padded with zeros, which change nothing.
FUNCTION void update_ragged_block(const CompactJob *job, Block at, Fields *fields, Index count) {
  char grad[4 * CODED] = {0}, weight[4 * CODED] = {0};
  int8_t residual[CODED] = {0}, mean[CODED] = {0}, square[CODED] = {0};
  const Index weight_bytes = count * bytes_of(job->row.weight_dtype), low = job->row.weight_dtype == FP32 ? 0 : count;
  memcpy(grad, at.grad, count * bytes_of(job->row.grad_dtype)), memcpy(weight, at.weight, weight_bytes);
  memcpy(residual, at.residual, low), memcpy(mean, at.mean, count), memcpy(square, at.square, count);
  update_any_block(job, (Block){grad, weight, residual, mean, square}, fields, 4 * CDIV(count, PACKED));
  memcpy(at.weight, weight, weight_bytes);
  memcpy(at.residual, residual, low), memcpy(at.mean, mean, count), memcpy(at.square, square, count);
}

FUNCTION void update_blocks(const void *data, Index first_block, Index last_block, char *scratch) {
  const CompactJob *job = data;
  const CompactRow *r = &job->row;
  const Index per_row = CDIV(r->width, CODED);
  Index column = first_block % per_row * CODED, index = first_block / per_row * r->width + column;
  for (Index block = first_block; block < last_block; block++) {
    const Index count = MIN(r->width - column, CODED);
    const Block at = {r->grad + index * bytes_of(r->grad_dtype), r->weight + index * bytes_of(r->weight_dtype),
                      r->low + index, r->first + index, r->second + index};
    if (count % PACKED) update_ragged_block(job, at, r->blocks + block, count);
    else update_any_block(job, at, r->blocks + block, count / LANES);
    index += count, column = column + count < r->width ? column + count : 0;
  }
}

KERNEL(compact_adamw) {
  const Compact *compact = arguments;
  if (compact->skipped && *compact->skipped) return 0;
  for (Index i = compact->count - 1; i >= 0; i--) {
    const CompactRow r = compact->rows[i];
    const float divisor = (compact->divisor ? *compact->divisor : 1) * (r.maximize ? -1 : 1);
    float step = *r.step + 1;
    if (r.blocks) {
      const CompactJob job = {r, (int64_t)step, 1 / divisor, 1 - r.lr * r.decay, r.lr / (1 - pow(r.beta1, step)),
                              1 / sqrt(1 - pow(r.beta2, step))};
      parallel_for(update_blocks, &job, r.size / r.width * CDIV(r.width, CODED), 2 * r.size, 0, threads);
    } else {
      const AdamJob job = {{r.grad, r.weight, (float *)r.low, (float *)r.first, (float *)r.second, NULL, &step, r.size,
                            r.grad_dtype, r.weight_dtype, 0, r.maximize, r.lr, r.beta1, r.beta2, r.eps, 0, r.decay},
                           divisor};
      parallel_for(update_items, &job, CDIV(r.size, ADAM_ITEM), 2 * r.size, 0, threads);
    }
  }
  return 0;
}
