// The rotations of a block of 64 values, as butterflies. Their stages come in one order at every width, so
// all instruction sets give the same bits.
#pragma once
#include "simd.h"

enum { BLOCK = 64, PARTS = BLOCK / LANES };

// At most one of the two is set.
typedef struct {
  const Floats *signs;  // For our rotation, its diagonal over 8.
  Index group;          // For ConvRot, 16, 64 or 256.
} Rotation;

// In the place of each value of `block[i]`, the one whose position differs from its own in `bit`.
INLINE Floats partner(const Floats block[PARTS], int i, int bit) {
  return bit < LANES ? swap_lanes(block[i], bit) : block[i ^ bit / LANES];
}

INLINE void hadamard(Floats block[PARTS]) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
    UNROLLED for (int i = 0; i < PARTS; i++)
      block[i] = SIMD(fmadd_ps)(block[i], by_lane(bit, splat(1), splat(-1)), swap_lanes(block[i], bit));
  UNROLLED for (int bit = 1; bit < PARTS; bit *= 2)
    UNROLLED for (int i = 0; i < PARTS; i++)
      if (!(i & bit)) {
        Floats sum = block[i] + block[i + bit];
        block[i + bit] = block[i] - block[i + bit];
        block[i] = sum;
      }
}

// All of ConvRot that stays inside a block. Each step mixes four values that lie `bit` apart.
INLINE void convrot(Floats block[PARTS], Index group) {
  UNROLLED for (int i = 0; i < PARTS; i++) block[i] *= group == 16 ? 0.25f : group == 64 ? 0.125f : 0.0625f;
  UNROLLED for (int bit = 1; bit < BLOCK; bit *= 4)
    if (bit < group) {
      Floats sums[PARTS], differences[PARTS];
      UNROLLED for (int i = 0; i < PARTS; i++) {
        sums[i] = block[i] + partner(block, i, bit);
        differences[i] = block[i] - partner(block, i, bit);
      }
      UNROLLED for (int i = 0; i < PARTS; i++) block[i] = sums[i] + partner(differences, i, 2 * bit);
    }
}

// The step that a group of 256 takes across its four blocks, for the block that `own` is from. The others are
// those whose numbers differ from its own in bit 1, in bit 2 and in both.
INLINE Floats across_blocks(Floats own, Floats first, Floats second, Floats both) {
  return (own + first) + (second - both);
}
