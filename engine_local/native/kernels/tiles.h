// The innermost loops of a product: a few rows of activations times one panel.
//
// The rows lie as [chunks, rows, CHUNK], so that all their addresses are constants apart. Each sum
// runs over the inputs in order, so a row's result does not depend on the rows beside it.
#pragma once

#include "matrix.h"

#define TILE_ROWS (REGISTERS * 3 / 8)

// How a matrix is multiplied. The last two round the activations to bfloat16: see bfloat16.h.
enum { IN_FLOAT32, BY_PAIRS, BY_TILE_REGISTERS };

typedef struct {
    const void *rows;
    const char *weights;
    int64_t chunks;
    const char *ahead;  // weights to fetch meanwhile: `pace` bytes for every two inputs
    int64_t pace;
    vec (*sums)[2];
} Tile;

INLINE void fetch_ahead(const char *ahead, const int lines) {
    UNROLLED for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
}

// `rows` and `type` are constants in each copy, so the sums stay in registers.
INLINE void float32_tile(const Tile *t, const int rows, const int type) {
    const float *in = t->rows;
    const char *weights = t->weights, *ahead = t->ahead;
    const int64_t step = 2 * PAIR * weight_bytes(type), pace = t->pace;
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
    for (int64_t chunk = t->chunks; chunk; chunk--, in += (rows - 1) * CHUNK) {
        ROLLED for (const float *end = in + CHUNK; in < end; in += 2, weights += step, ahead += pace) {
            fetch_ahead(ahead, parts(step, 64));
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                vec left = load_weights(weights, odd, 0, type);
                vec right = load_weights(weights, odd, 1, type);
                UNROLLED for (int r = 0; r < rows; r++) {
                    vec input = splat(in[r * CHUNK + odd]);
                    low[r] = multiply_add(input, left, low[r]);
                    high[r] = multiply_add(input, right, high[r]);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) t->sums[r][0] = low[r], t->sums[r][1] = high[r];
}

#if TILE_ROWS == 12
#define EACH_TILE_SIZE(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)
#else
#define EACH_TILE_SIZE(f) f(1) f(2) f(3) f(4) f(5) f(6)
#endif

#define DEFINE_TILES(rows)                                                           \
    static void float32_##rows(const Tile *t) { float32_tile(t, rows, FLOAT32); }    \
    static void bfloat16_##rows(const Tile *t) { float32_tile(t, rows, BFLOAT16); }  \
    static void float16_##rows(const Tile *t) { float32_tile(t, rows, FLOAT16); }
#define NAME_TILES(rows) {float32_##rows, bfloat16_##rows, float16_##rows},

EACH_TILE_SIZE(DEFINE_TILES)

// By rows less one, and by the weights' type.
static void (*const FLOAT32_TILES[][3])(const Tile *) = {EACH_TILE_SIZE(NAME_TILES)};
