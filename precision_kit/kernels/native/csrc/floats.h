// Reading and writing fp32, fp16 and bf16 arrays as fp32 vectors, up to their last element and no further.
#pragma once
#include "simd.h"

INLINE Index bytes_of(Dtype dtype) { return dtype == FP32 ? 4 : 2; }

INLINE Floats widen(Halves halves, Dtype dtype) {
  if (dtype == FP16) return SIMD(cvtph_ps)(halves);
  return (Floats)((Words)SIMD(cvtepu16_epi32)(halves) << 16);
}

// To the nearest value, and to the even one in a tie. The upper half of each word holds it.
INLINE Words nearest_bf16(Floats v) {
  Words bits = (Words)where(v == v, v, splat(__builtin_nanf("")));  // Rounding could carry out of a NaN.
  return bits + 0x7fff + (bits >> 16 & 1);
}

INLINE Halves narrow(Floats v, Dtype dtype) {
  if (dtype == FP16) return SIMD(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
  return low_halves(nearest_bf16(v) >> 16);
}

INLINE Floats rounded(Floats v, Dtype dtype) {
  return dtype == FP32 ? v : dtype == FP16 ? widen(narrow(v, FP16), FP16) : (Floats)(nearest_bf16(v) & 0xffff0000);
}

INLINE Floats load_whole(const void *at, Dtype dtype) {
  return dtype == FP32 ? *(const Floats *)at : widen(*(const Halves *)at, dtype);
}

INLINE void store_whole(void *at, Dtype dtype, Floats v) {
  if (dtype == FP32) *(Floats *)at = v;
  else *(Halves *)at = narrow(v, dtype);
}

FUNCTION __attribute__((noinline)) Floats load_part(const void *at, Dtype dtype, Index count) {
  Floats part = {0};
  if (count > 0) memcpy(&part, at, count * bytes_of(dtype));
  return load_whole(&part, dtype);
}

FUNCTION __attribute__((noinline)) void store_part(void *at, Dtype dtype, Index count, Floats v) {
  store_whole(&v, dtype, v);
  if (count > 0) memcpy(at, &v, count * bytes_of(dtype));
}

// Ask for what a pass over the array will read soon. The hardware's own prefetcher stops at each page's end.
INLINE void prefetch(const void *array, Dtype dtype, Index index) {
  __builtin_prefetch((const char *)array + index * bytes_of(dtype) + 8192, 0, 2);
}

// The elements from `index` on. Only `count` of them exist, and the other lanes are 0.
INLINE Floats load(const void *array, Dtype dtype, Index index, Index count) {
  const char *at = (const char *)array + index * bytes_of(dtype);
  return __builtin_expect(count >= LANES, 1) ? load_whole(at, dtype) : load_part(at, dtype, count);
}

INLINE void store(void *array, Dtype dtype, Index index, Index count, Floats v) {
  char *at = (char *)array + index * bytes_of(dtype);
  if (__builtin_expect(count >= LANES, 1)) store_whole(at, dtype, v);
  else store_part(at, dtype, count, v);
}
