// Floats to codes, by row or by column, and back. The arithmetic is that of `reference.py`.
#pragma once
#include "floats.h"
#include "rotation.h"

// `groups` matrices of (rows, length). Along the rows or along the columns, the values lie side by side.
typedef struct {
  const char *x;
  Dtype dtype;
  Index groups, rows, length, group_stride, row_stride, column_stride;
  Rotation rotation;
  const float *input_scale;
  Index per_tensor;
  int8_t *codes;
  float *scales, *sums;  // One for each row. `sums` may be NULL.
} Quantize;

typedef struct {
  Quantize of;
  int only_measure;       // Write each row's absmax in the place of its scale, and no codes.
  const int32_t *absmax;  // The whole tensor's, as bits.
} QuantizePass;

// Write the rotated row to `values`, which may be `row` itself. Return the bits of its absmax: compared as
// integers, a NaN lies above every number, so it is kept.
INLINE int32_t rotate_row(const Quantize *q, const char *row, Dtype dtype, Floats *values) {
  const Index length = q->length;
  const Rotation rotation = q->rotation;
  const float *input_scale = q->input_scale;
  Ints largest = {0};
  for (Index k = 0; k < length; k += BLOCK) {
    Floats block[PARTS];
    UNROLLED for (int i = 0; i < PARTS; i++) {
      Index at = k + i * LANES;
      prefetch(row, dtype, at);
      block[i] = load(row, dtype, at, length - at);
      if (input_scale)
        block[i] = rounded(block[i] * load(input_scale, FP32, at, length - at), q->dtype == FP32 ? FP32 : BF16);
    }
    if (rotation.signs) {
      UNROLLED for (int i = 0; i < PARTS; i++) block[i] *= rotation.signs[i];
      hadamard(block);
    } else if (rotation.group) {
      convrot(block, rotation.group);
    }
    UNROLLED for (int i = 0; i < PARTS; i++) {
      values[k / LANES + i] = block[i];
      largest = larger(largest, (Ints)block[i] & INT32_MAX);
    }
  }
  if (rotation.group > BLOCK) {
    largest = (Ints){0};
    for (Index k = 0; k < length; k += 4 * BLOCK, values += 4 * PARTS)
      for (int i = 0; i < PARTS; i++) {
        Floats four[4] = {values[i], values[i + PARTS], values[i + 2 * PARTS], values[i + 3 * PARTS]};
        UNROLLED for (int b = 0; b < 4; b++) {
          values[i + b * PARTS] = across_blocks(four[b], four[b ^ 1], four[b ^ 2], four[b ^ 3]);
          largest = larger(largest, (Ints)values[i + b * PARTS] & INT32_MAX);
        }
      }
  }
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) largest = larger(largest, (Ints)swap_lanes((Floats)largest, bit));
  return largest[0];
}

FUNCTION float sum_of(const char *row, Dtype dtype, Index length) {
  Floats sums[PARTS] = {0};
  for (Index k = 0; k < length; k += BLOCK)
    UNROLLED for (int i = 0; i < PARTS; i++) sums[i] += load(row, dtype, k + i * LANES, length - k - i * LANES);
  hadamard(sums);  // Its first output is the sum of its inputs.
  return sums[0][0];
}

FUNCTION void quantize_row(const QuantizePass *pass, Index index, const char *row, Dtype dtype, Floats *values) {
  const Quantize *q = &pass->of;
  if (q->sums) q->sums[index] = sum_of(row, dtype, q->length);
  int32_t bits = dtype == FP32 ? rotate_row(q, row, FP32, values) : rotate_row(q, row, dtype, values);
  float absmax;
  memcpy(&absmax, pass->absmax ? pass->absmax : &bits, sizeof absmax);
  if (pass->only_measure) {
    q->scales[index] = absmax;
    return;
  }
  float scale = MAX(0x1p-126f, absmax / 127), inverse = 1 / scale;  // This order of MAX keeps a NaN.
  q->scales[index] = absmax == 0 ? 0 : scale;
  Index width = CDIV(q->length, BLOCK) * BLOCK;
  Ints *codes = (Ints *)(q->codes + index * width);
  for (Index k = 0; k < width; k += 4 * LANES, values += 4)
    *codes++ = to_codes(values[0] * inverse, values[1] * inverse, values[2] * inverse, values[3] * inverse);
}

FUNCTION void quantize_rows(const void *job, Index first, Index last, char *scratch) {
  const Quantize *q = job;
  for (Index index = first; index < last; index++) {
    Index start = index / q->rows * q->group_stride + index % q->rows * q->row_stride;
    quantize_row(job, index, q->x + start * bytes_of(q->dtype), q->dtype, (Floats *)scratch);
  }
}

// The vectors from one row of a strip to the next. One more than it needs keeps the rows in other cache sets.
INLINE Index strip_pitch(Index length) { return CDIV(length, BLOCK) * PARTS + CACHE_LINE / sizeof(Floats); }

// Where a row's values lie far apart, an item is a strip of LANES rows, which is first transposed.
FUNCTION void quantize_strips(const void *job, Index first, Index last, char *scratch) {
  const Quantize q = *(const Quantize *)job;
  const Index strips = CDIV(q.rows, LANES), pitch = strip_pitch(q.length), bytes = bytes_of(q.dtype);
  Floats *strip = (Floats *)scratch;
  for (Index item = first; item < last; item++) {
    Index group = item / strips, top = item % strips * LANES, rows = MIN(LANES, q.rows - top);
    const char *x = q.x + (group * q.group_stride + top) * bytes;
    for (Index k = 0; k < q.length; k += LANES) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        Index at = MIN(k + i, q.length - 1) * q.column_stride;
        __builtin_prefetch(x + (at + 2 * LANES * q.column_stride) * bytes);
        square[i] = load(x, q.dtype, at, rows);
      }
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) strip[i * pitch + k / LANES] = square[i];
    }
    for (Index i = 0; i < rows; i++)
      quantize_row(job, group * q.rows + top + i, (const char *)(strip + i * pitch), FP32, strip + i * pitch);
  }
}

FUNCTION int quantize_pass(const QuantizePass *pass, int threads) {
  const Quantize *q = &pass->of;
  Index cycles = q->groups * q->rows * q->length / 2, row_bytes = strip_pitch(q->length) * sizeof(Floats);
  if (q->column_stride == 1) return parallel_for(quantize_rows, pass, q->groups * q->rows, cycles, row_bytes, threads);
  return parallel_for(quantize_strips, pass, q->groups * CDIV(q->rows, LANES), cycles, LANES * row_bytes, threads);
}

KERNEL(quantize) {
  QuantizePass pass = {*(const Quantize *)arguments, 0, NULL};
  int32_t absmax = 0;
  if (pass.of.per_tensor) {
    pass.only_measure = 1;
    if (quantize_pass(&pass, threads)) return 1;
    const Lane *measured = (const Lane *)pass.of.scales;
    for (Index row = 0; row < pass.of.groups * pass.of.rows; row++) absmax = MAX(absmax, measured[row]);
    pass.only_measure = 0, pass.absmax = &absmax;
  }
  return quantize_pass(&pass, threads);
}

typedef struct {
  const int8_t *codes;
  const float *scales;
  Index rows, length;
  Rotation rotation;
  void *out;
  Dtype dtype;
} Dequantize;

INLINE Floats code_values(const int8_t *codes, Index at) { return to_floats(load_codes(codes + at)); }

FUNCTION void dequantize_rows(const void *job, Index first, Index last, char *scratch) {
  const Dequantize d = *(const Dequantize *)job;
  for (Index row = first; row < last; row++) {
    const int8_t *codes = d.codes + row * CDIV(d.length, BLOCK) * BLOCK;
    for (Index k = 0; k < d.length; k += BLOCK) {
      Floats block[PARTS];
      UNROLLED for (int i = 0; i < PARTS; i++) {
        const Index at = k + i * LANES;
        block[i] = code_values(codes, at);
        if (d.rotation.group > BLOCK)
          block[i] = across_blocks(block[i], code_values(codes, at ^ BLOCK), code_values(codes, at ^ 2 * BLOCK),
                                   code_values(codes, at ^ 3 * BLOCK));
      }
      if (d.rotation.signs) {
        hadamard(block);
        UNROLLED for (int i = 0; i < PARTS; i++) block[i] *= d.rotation.signs[i];
      } else if (d.rotation.group) {
        convrot(block, d.rotation.group);  // It is its own inverse.
      }
      UNROLLED for (int i = 0; i < PARTS; i++) {
        const Index at = k + i * LANES;
        store(d.out, d.dtype, row * d.length + at, d.length - at, block[i] * d.scales[row]);
      }
    }
  }
}

KERNEL(dequantize) {
  const Dequantize *d = arguments;
  return parallel_for(dequantize_rows, d, d->rows, d->rows * d->length / 2, 0, threads);
}
