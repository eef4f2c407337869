// The product's inner loop in AMX's eight tile registers, each of up to 16 rows of 64 bytes.
// Registers 0 to 3 hold two by two squares of sums, 4 and 5 the rows of `a`, and 6 and 7 the panel's steps.
#pragma once

enum { SIDE = 16, TALL = 2 * SIDE, WIDE = 2, PANEL_SHIFT = 0 };  // AMX multiplies signed bytes.

// The compilers' own intrinsics do not all say that they touch memory.
#define MOVE(text, address, pitch) __asm__ volatile(text : : "r"(address), "r"((Index)(pitch)) : "memory")
#define LOAD(tile, address, pitch) MOVE("tileloadd (%0,%1), %%tmm" #tile, address, pitch)
#define STREAM(tile, address, pitch) MOVE("tileloaddt1 (%0,%1), %%tmm" #tile, address, pitch)
#define STORE(tile, address, pitch) MOVE("tilestored %%tmm" #tile ", (%0,%1)", address, pitch)
#define ADD_PRODUCT(sums, a, b) __asm__ volatile("tdpbssd %tmm" #b ", %tmm" #a ", %tmm" #sums)

INLINE Index tile_rows(Index left) { return MIN(left, TALL); }

// Leave the registers unset, as other libraries expect them and as the kernel switches threads the fastest.
INLINE void end_tiles(void) { __asm__ volatile("tilerelease"); }

// Give the registers as many rows as the tile has, so that no load passes the end of `a`.
INLINE void set_rows(int tall) {
  const uint8_t upper = MIN(tall, SIDE), lower = MAX(tall - SIDE, 1);
  const struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {upper, upper, lower, lower, upper, lower, SIDE, SIDE}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void multiply_tile(int tall, Tile *tile, Ints sums[TALL][WIDE]) {
  if (tall != tile->last_tall) set_rows(tile->last_tall = tall);
  const Tile t = *tile;
  __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (Index step = 0; step < t.steps; step += SIDE) {
    for (Index at = step * t.ahead_per_step; at < (step + SIDE) * t.ahead_per_step; at += CACHE_LINE)
      __builtin_prefetch(t.ahead + at, 0, 2);
    STREAM(4, t.a + step, t.pitch * sizeof(Lane));
    LOAD(6, t.panel + step * WIDE, WIDE * sizeof(Floats));
    ADD_PRODUCT(0, 4, 6);
    LOAD(7, t.panel + step * WIDE + 1, WIDE * sizeof(Floats));
    ADD_PRODUCT(1, 4, 7);
    if (tall <= SIDE) continue;
    STREAM(5, t.a + SIDE * t.pitch + step, t.pitch * sizeof(Lane));
    ADD_PRODUCT(2, 5, 6);
    ADD_PRODUCT(3, 5, 7);
  }
  STORE(0, &sums[0][0], sizeof *sums);
  STORE(1, &sums[0][1], sizeof *sums);
  STORE(2, &sums[SIDE][0], sizeof *sums);
  STORE(3, &sums[SIDE][1], sizeof *sums);
}
