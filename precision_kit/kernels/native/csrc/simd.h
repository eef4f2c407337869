// Vectors of LANES 32-bit values. All that differs between instruction sets stands here.
#pragma once
#include <immintrin.h>

#include "runtime.h"

#define FUNCTION static __attribute__((target(TARGET)))
#define INLINE FUNCTION inline __attribute__((always_inline))
#define KERNEL(name) EXPORT __attribute__((target(TARGET))) int KERNEL_NAME(name)(const void *arguments, int threads)
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

// Each of these may be read from, and written to, any address.
#define VECTOR(bytes) __attribute__((vector_size((bytes) * LANES), aligned(1), may_alias))
typedef double Doubles VECTOR(8);
typedef double HalfDoubles VECTOR(4);  // Half of the lanes, as HalfFloats is.
typedef float Floats VECTOR(4);
typedef float HalfFloats VECTOR(2);
typedef int32_t Ints VECTOR(4);
typedef uint32_t Words VECTOR(4);
typedef long long Halves VECTOR(2);  // LANES values of 16 bits.
typedef int32_t Lane __attribute__((aligned(1), may_alias));

#if LANES == 16
#define SIMD(name) _mm512_##name
typedef __m512i Register;

// Lane i takes the value of lane i ^ bit.
INLINE Floats swap_lanes(Floats v, int bit) {
  return bit == 1   ? _mm512_permute_ps(v, 0xb1)
         : bit == 2 ? _mm512_permute_ps(v, 0x4e)
         : bit == 4 ? _mm512_shuffle_f32x4(v, v, 0xb1)
                    : _mm512_shuffle_f32x4(v, v, 0x4e);
}

// `set` in the lanes whose number has `bit`, and `clear` in the others.
INLINE Floats by_lane(int bit, Floats clear, Floats set) {
  return _mm512_mask_mov_ps(clear, bit == 1 ? 0xaaaa : bit == 2 ? 0xcccc : bit == 4 ? 0xf0f0 : 0xff00, set);
}

INLINE Ints load_codes(const int8_t *at) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)at)); }
INLINE Halves low_halves(Words v) { return _mm512_cvtepi32_epi16((Register)v); }

// Packing works within each 16 bytes, and leaves the groups of four codes in this order.
INLINE Register in_order(Register packed) {
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), packed);
}
#else
#define SIMD(name) _mm256_##name
typedef __m256i Register;

INLINE Floats swap_lanes(Floats v, int bit) {
  return bit == 1   ? _mm256_permute_ps(v, 0xb1)
         : bit == 2 ? _mm256_permute_ps(v, 0x4e)
                    : _mm256_permute2f128_ps(v, v, 1);
}

INLINE Floats by_lane(int bit, Floats clear, Floats set) {
  return bit == 1   ? _mm256_blend_ps(clear, set, 0xaa)
         : bit == 2 ? _mm256_blend_ps(clear, set, 0xcc)
                    : _mm256_blend_ps(clear, set, 0xf0);
}

INLINE Ints load_codes(const int8_t *at) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)at)); }

INLINE Halves low_halves(Words v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((Register)v), _mm256_extracti128_si256((Register)v, 1));
}

INLINE Register in_order(Register packed) {
  return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
#endif

// `dot` adds to each lane the products of the terms that it holds. Its first operand's are SHIFT too large.
// The assembly keeps each sum in its register, which compilers would otherwise copy around the instruction.
#ifdef DOT_BYTES
enum { TERMS_PER_LANE = 4, SHIFT = 128 };  // VNNI multiplies unsigned bytes by signed ones.
INLINE Ints load_terms(const int8_t *at) { return *(const Ints *)at; }
INLINE Ints shifted(Ints terms) { return terms ^ (int32_t)0x80808080; }
INLINE Ints dot(Ints sum, Ints shifted_terms, Ints terms) {
  __asm__(DOT_BYTES " %2, %1, %0" : "+v"(sum) : "v"(shifted_terms), "v"(terms));
  return sum;
}
#else
enum { TERMS_PER_LANE = 2, SHIFT = 0 };  // AVX2's product of bytes saturates, so the terms have 16 bits.
INLINE Ints load_terms(const int8_t *at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)at)); }
INLINE Ints shifted(Ints terms) { return terms; }
INLINE Ints dot(Ints sum, Ints shifted_terms, Ints terms) {
  Ints pairs;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(shifted_terms), "x"(terms));
  return sum;
}
#endif

INLINE Floats splat(float value) { return SIMD(set1_ps)(value); }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)SIMD(max_epi32)((Register)a, (Register)b); }
INLINE Floats where(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

// Four vectors, rounded to the nearest integers, as one vector of codes.
INLINE Ints to_codes(Floats a, Floats b, Floats c, Floats d) {
  Register front = SIMD(packs_epi32)(SIMD(cvtps_epi32)(a), SIMD(cvtps_epi32)(b));
  Register back = SIMD(packs_epi32)(SIMD(cvtps_epi32)(c), SIMD(cvtps_epi32)(d));
  return (Ints)in_order(SIMD(packs_epi16)(front, back));
}

// Trade the lanes of `a` that have `bit` for those of `b` that lack it.
INLINE void trade_lanes(Floats *a, Floats *b, int bit) {
  Floats first = by_lane(bit, *a, swap_lanes(*b, bit));
  *b = by_lane(bit, swap_lanes(*a, bit), *b);
  *a = first;
}

INLINE void transpose(Floats square[LANES]) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
    UNROLLED for (int i = 0; i < LANES; i++)
      if (!(i & bit)) trade_lanes(&square[i], &square[i + bit], bit);
}
