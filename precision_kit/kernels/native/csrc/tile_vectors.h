// The product's inner loop in vector registers, which one tile's sums fill.
#pragma once

enum { TALL = 6, WIDE = LANES / 4, PANEL_SHIFT = SHIFT };

// The most rows that one call can take of those that are left.
INLINE Index tile_rows(Index left) { return left >= TALL ? TALL : left >= 4 ? 4 : MIN(left, 2); }
INLINE void end_tiles(void) {}

INLINE void multiply_rows(int tall, const Tile t, Ints out[TALL][WIDE]) {
  Ints sums[TALL][WIDE];
  UNROLLED for (int i = 0; i < tall; i++)
    UNROLLED for (int w = 0; w < WIDE; w++) sums[i][w] = (Ints)SIMD(set1_epi32)(PANEL_SHIFT ? -t.excess[i] : 0);
  for (Index step = 0; step < t.steps; step++) {
    __builtin_prefetch(t.ahead + step * t.ahead_per_step, 0, 2);
    Ints weights[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) weights[w] = (Ints)t.panel[step * WIDE + w];
    UNROLLED for (int i = 0; i < tall; i++) {
      Ints terms = (Ints)SIMD(set1_epi32)(t.a[i * t.pitch + step]);
      UNROLLED for (int w = 0; w < WIDE; w++) sums[i][w] = dot(sums[i][w], weights[w], terms);
    }
  }
  UNROLLED for (int i = 0; i < tall; i++)
    UNROLLED for (int w = 0; w < WIDE; w++) out[i][w] = sums[i][w];
}

// Only in a function of its own does the compiler find a register for every sum.
FUNCTION __attribute__((noinline)) void multiply_tile(int tall, Tile *tile, Ints sums[TALL][WIDE]) {
  if (tall == TALL) multiply_rows(TALL, *tile, sums);
  else if (tall == 4) multiply_rows(4, *tile, sums);
  else if (tall == 2) multiply_rows(2, *tile, sums);
  else multiply_rows(1, *tile, sums);
}
