// out = (a_scale * b_scale) * (a @ b.T) + bias, with the integer product exact. Both operands are read as
// they are stored: a few rows of `b` at a time are transposed into a panel, which lasts only for the call.
#pragma once
#include "floats.h"

// What the inner loop needs for a tile, which is up to TALL rows of the output by WIDE vectors.
typedef struct {
  const Lane *a;  // The tile's first row, in the form that `dot` takes.
  Index pitch;
  const uint32_t *excess;
  Floats *panel;  // WIDE vectors for each step, whose terms are PANEL_SHIFT too large.
  Index steps;
  const int8_t *ahead;  // The rows of `b` for the next panel, which are fetched meanwhile.
  Index ahead_per_step;
  int last_tall;  // The rows of this thread's last tile, or 0.
} Tile;

#ifndef TILE
#define TILE "tile_vectors.h"
#endif
#include TILE

enum {
  PANEL = WIDE * LANES,
  BAND = 264,        // The most rows of `a` for which one panel is made.
  PIECE = 4096,      // The most terms of a panel, which then stays in the L2 cache. Pieces add up in fp64.
  FEW_ROWS = 4,      // Up to here, making panels costs more than it saves.
  MOST_INT32_TERMS = 127 * 1024,
  TERMS_PER_VECTOR = LANES * TERMS_PER_LANE,
};

typedef struct {
  const int8_t *a;
  const float *a_scale;
  const int8_t *b;
  const float *b_scale;
  const char *bias;
  Dtype bias_dtype;
  char *out;
  Dtype dtype;
  Index m, n, k;
  const int32_t *ends;  // Where each group of rows ends. Each has its own `b`. NULL for one group of all rows.
  Index groups;
} Matmul;

typedef struct {
  Floats scale, bias;
} Columns;

INLINE Columns columns_from(const Matmul *p, Index column) {
  Floats no_bias = splat(-0.0f);  // Adding this changes nothing, not even the sign of a zero.
  return (Columns){load(p->b_scale, FP32, column, p->n - column),
                   p->bias ? load(p->bias, p->bias_dtype, column, p->n - column) : no_bias};
}

INLINE Floats rescaled(Floats product, float a_scale, Columns columns) {
  return a_scale * columns.scale * product + columns.bias;
}

// What the shift of `b` adds to each sum with this row of `a`.
INLINE uint32_t excess_of(const int8_t *row, Index terms) {
  Ints sum = {0};
  if (SHIFT == 0) return 0;
  for (Index k = 0; k < terms; k += TERMS_PER_VECTOR) sum = dot(sum, shifted((Ints){0}), load_terms(row + k));
  Words total = (Words)sum;
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) total += (Words)swap_lanes((Floats)total, bit);
  return total[0];
}

// For a few rows of `a`, as in decoding. An item is LANES rows of `b`, which stream by from memory.
FUNCTION void multiply_few_rows(const void *job, Index first, Index last, char *scratch) {
  const Matmul p = *(const Matmul *)job;
  uint32_t excess[FEW_ROWS];
  for (Index row = 0; row < p.m; row++) excess[row] = excess_of(p.a + row * p.k, p.k);
  for (Index column = first * LANES; column < last * LANES; column += LANES) {
    Columns columns = columns_from(&p, column);
    for (Index row = 0; row < p.m; row++) {
      Floats sums[LANES];
      for (int j = 0; j < LANES; j += 4) {
        const int8_t *b[4], *ahead = p.b + (column + j + 4) * p.k + 12288;
        Ints four[4] = {0};
        UNROLLED for (int i = 0; i < 4; i++) b[i] = p.b + MIN(column + j + i, p.n - 1) * p.k;
        for (Index k = 0; k < p.k; k += TERMS_PER_VECTOR) {
          Ints terms = load_terms(p.a + row * p.k + k);
          UNROLLED for (int i = 0; i < 4; i++) {
            if (i * TERMS_PER_VECTOR % CACHE_LINE == 0) __builtin_prefetch(ahead + 4 * k + i * TERMS_PER_VECTOR, 0, 2);
            four[i] = dot(four[i], shifted(load_terms(b[i] + k)), terms);
          }
        }
        UNROLLED for (int i = 0; i < 4; i++) sums[j + i] = (Floats)four[i];
      }
      // Halve the vectors until lane j of the last one is the total of vector j. Sums may wrap, and wrap back.
      UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
        UNROLLED for (int j = 0; j < LANES; j += 2 * bit) {
          trade_lanes(&sums[j], &sums[j + bit], bit);
          sums[j] = (Floats)((Words)sums[j] + (Words)sums[j + bit]);
        }
      Floats product = to_floats((Ints)((Words)sums[0] - excess[row]));
      store(p.out, p.dtype, row * p.n + column, p.n - column, rescaled(product, p.a_scale[row], columns));
    }
  }
}

// Lane j of `panel[step][w]` gets that step's terms of row `column + w * LANES + j` of `b`.
FUNCTION void make_panel(const Matmul *p, Index column, Index start, Index terms, Floats (*panel)[WIDE]) {
  const Index length = p->k, last = p->n - 1;
  for (int w = 0; w < WIDE; w++) {
    const int8_t *b = p->b + start;
    for (Index step = 0; step < terms / TERMS_PER_LANE; step += LANES, b += TERMS_PER_VECTOR) {
      Floats square[LANES];
      UNROLLED for (int j = 0; j < LANES; j++) {
        Ints terms = load_terms(b + MIN(column + w * LANES + j, last) * length);
        square[j] = (Floats)(PANEL_SHIFT ? shifted(terms) : terms);
      }
      transpose(square);
      UNROLLED for (int j = 0; j < LANES; j++) panel[step + j][w] = square[j];
    }
  }
}

// A product cut into bands and pieces of equal size, and where each part of a thread's scratch begins.
typedef struct {
  Matmul of;
  Index height, piece;
  Index widened_at;  // The band's rows, where the terms have 16 bits.
  Index totals_at;   // Its sums over earlier pieces.
  Index excess_at;   // What `excess_of` gives for each piece of each row.
} Bands;

FUNCTION void prepare_band(const Bands *bands, const int8_t *a, Index rows, char *scratch) {
  const Index k = bands->of.k;
  uint32_t *excess = (void *)(scratch + bands->excess_at);
  for (Index start = 0; PANEL_SHIFT && start < k; start += bands->piece)
    for (Index row = 0; row < rows; row++) *excess++ = excess_of(a + row * k + start, MIN(bands->piece, k - start));
  Ints *widened = (void *)(scratch + bands->widened_at);
  for (Index at = 0; !SHIFT && at < rows * k; at += TERMS_PER_VECTOR) *widened++ = load_terms(a + at);
}

// An item is one panel's columns of one band's rows.
FUNCTION void multiply_panels(const void *job, Index first, Index last, char *scratch) {
  const Bands bands = *(const Bands *)job;
  const Matmul p = bands.of;
  const Index panels = CDIV(p.n, PANEL), bytes = bytes_of(p.dtype);
  const int in_pieces = p.k > PIECE;
  Doubles(*totals)[WIDE] = (void *)(scratch + bands.totals_at);
  Tile tile = {.pitch = p.k / TERMS_PER_LANE, .panel = (void *)(scratch + CACHE_LINE)};
  Index *prepared_end = (Index *)scratch;  // Of the band that this thread prepared last.
  for (Index item = first; item < last; item++) {
    const Index top = item / panels * bands.height, rows = MIN(bands.height, p.m - top);
    const Index column = item % panels * PANEL;
    if (*prepared_end != top + rows) prepare_band(job, p.a + top * p.k, rows, scratch);
    *prepared_end = top + rows;
    const Lane *band = SHIFT ? (const void *)(p.a + top * p.k) : scratch + bands.widened_at;
    Columns columns[WIDE];
    for (int w = 0; w < WIDE; w++) columns[w] = columns_from(&p, column + w * LANES);
    if (in_pieces) memset(totals, 0, rows * sizeof *totals);
    tile.excess = (void *)(scratch + bands.excess_at);
    tile.ahead = p.b + (item + 1) % panels * PANEL * p.k;
    tile.ahead_per_step = in_pieces ? 0 : MIN(CACHE_LINE, CDIV(PANEL * TERMS_PER_LANE * TALL, rows));

    for (Index start = 0; start < p.k; start += bands.piece) {
      const Index terms = MIN(bands.piece, p.k - start);
      make_panel(&p, column, start, terms, (void *)tile.panel);
      tile.steps = terms / TERMS_PER_LANE;

      for (Index row = 0, tall; row < rows; row += tall) {
        tall = tile_rows(rows - row);
        char *out = p.out + ((top + row) * p.n + column) * bytes;
        for (Index i = 0; i < tall; i++)
          for (Index at = 0; at < PANEL * bytes; at += CACHE_LINE) __builtin_prefetch(out + i * p.n * bytes + at, 1);

        Ints sums[TALL][WIDE] __attribute__((aligned(CACHE_LINE)));
        tile.a = band + row * tile.pitch + start / TERMS_PER_LANE;
        multiply_tile(tall, &tile, sums);
        tile.excess += tall, tile.ahead += tile.steps * tile.ahead_per_step;

        for (Index i = 0; i < tall; i++)
          UNROLLED for (int w = 0; w < WIDE; w++) {
            Floats product = to_floats(sums[i][w]);
            if (in_pieces) {
              totals[row + i][w] += __builtin_convertvector(sums[i][w], Doubles);
              if (start + terms < p.k) continue;
              product = __builtin_convertvector(totals[row + i][w], Floats);
            }
            Floats result = rescaled(product, p.a_scale[top + row + i], columns[w]);
            store(out, p.dtype, i * p.n + w * LANES, p.n - column - w * LANES, result);
          }
      }
    }
  }
  end_tiles();
}

// The size of each of the fewest equal parts of `whole` that are at most `limit`, as a multiple of `unit`.
INLINE Index equal_part(Index whole, Index limit, Index unit) {
  return CDIV(CDIV(whole, CDIV(whole, limit)), unit) * unit;
}

FUNCTION int multiply(const Matmul *p, int threads) {
  Index cycles = (p->m + 8) * p->n * p->k / (2 * TERMS_PER_VECTOR);  // Fetching `b` costs as much as 8 rows.
  if (p->m <= FEW_ROWS && p->k <= MOST_INT32_TERMS)
    return parallel_for(multiply_few_rows, p, CDIV(p->n, LANES), cycles, 0, threads);
  // With enough rows to pay for its own panels, each thread takes the rows that it has just quantized.
  Index band = p->m >= threads * 10 * TALL ? MIN(BAND, CDIV(p->m, threads)) : BAND;
  Bands bands = {*p, equal_part(p->m, band, TALL), equal_part(p->k, PIECE, 64)};
  bands.widened_at = CACHE_LINE + bands.piece / TERMS_PER_LANE * WIDE * sizeof(Floats);  // After the panel.
  bands.totals_at = bands.widened_at + (SHIFT ? 0 : bands.height * p->k * 2);
  bands.excess_at = bands.totals_at + (p->k > PIECE ? bands.height * WIDE * sizeof(Doubles) : 0);
  Index scratch_bytes = bands.excess_at + CDIV(p->k, bands.piece) * bands.height * sizeof(uint32_t);
  Index items = CDIV(p->m, bands.height) * CDIV(p->n, PANEL);
  return parallel_for(multiply_panels, &bands, items, cycles, scratch_bytes, threads);
}

KERNEL(matmul) {
  const Matmul *all = arguments;
  const Index n = all->n, k = all->k, row_bytes = n * bytes_of(all->dtype);
  Index top = 0;
  for (Index group = 0; group < all->groups; group++) {
    Matmul own = *all;
    own.m = (all->ends ? MIN(all->ends[group], all->m) : all->m) - top;
    if (own.m <= 0) continue;
    own.a += top * k, own.a_scale += top, own.out += top * row_bytes;
    own.b += group * n * k, own.b_scale += group * n;
    if (own.bias) own.bias += group * n * bytes_of(own.bias_dtype);
    if (multiply(&own, threads)) return 1;
    top += own.m;
  }
  memset(all->out + top * row_bytes, 0, (all->m - top) * row_bytes);  // The rows that are in no group.
  return 0;
}
