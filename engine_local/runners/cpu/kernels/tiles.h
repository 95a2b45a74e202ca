// The innermost loops of a product: a few rows of activations times a stretch of one panel.
//
// The rows lie as [chunks, rows, CHUNK], so that all their addresses are constants apart. Each sum
// runs over the inputs in order, so a row's result depends neither on the rows beside it nor on
// where the stretches end.
#pragma once

#include "matrix.h"

#define TILE_ROWS (REGISTERS * 3 / 8)
#define PAGE 4096

// How a matrix is multiplied. integers.h has the second way, and bfloat16.h the last two.
enum { IN_FLOAT32, BY_INTEGERS, BY_PAIRS, BY_TILE_REGISTERS };

INLINE int rounds_to_bfloat16(const Matrix *m) { return m->arithmetic >= BY_PAIRS; }

typedef struct {
    const void *rows;
    const char *weights;
    int64_t chunks;
    const char *ahead;  // weights to fetch from memory meanwhile: `pace` bytes for every two inputs
    int64_t pace;
    vec (*sums)[2];
    int64_t continues;  // the sums start from what an earlier stretch left there, and not from zero
    vec *widened;       // gets the weights as float32
} Tile;

// What a tile does for the tiles that share its weights.
enum {
    ONE_OF_FEW,
    ONE_OF_MANY,    // has float32 weights in the L2 cache, and little of the fetching to do
    FIRST_OF_MANY,  // leaves its weights widened, since that takes the units that multiply
};

// Fetches two pages side by side, because one core draws more from memory in two streams.
INLINE void fetch_two_pages(const char *ahead, const int lines) {
    const char *first = ahead - (uintptr_t)ahead % (2 * PAGE) / 2;
    UNROLLED for (int line = 0; line < lines; line++) {
        __builtin_prefetch(first + line % 2 * PAGE + line / 2 * 64, 0, 2);
    }
}

// Into the L2 cache.
INLINE void fetch_ahead(const char *ahead, const int bytes) {
    UNROLLED for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
}

// Into the L1 cache.
INLINE void fetch_close(const char *ahead, const int bytes) {
    UNROLLED for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 3);
}

// `multiply_add` that keeps the sum in its register. GCC would move it about, and an x86 core that
// multiplies at its full rate has no time to decode such moves.
INLINE vec accumulate(vec a, vec b, vec sum) {
#if defined(__AVX512F__) || defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

// All but `t` are constants in each copy, so the sums stay in registers.
INLINE void float32_tile(const Tile *t, const int rows, const int type, const int role) {
    const float *in = t->rows, *soon = in + 2 * rows * CHUNK;
    const char *weights = t->weights, *ahead = t->ahead;
    const int step = 2 * PAIR * (type == FLOAT32 ? 4 : 2);
    const int64_t pace = t->pace;
    vec low[TILE_ROWS], high[TILE_ROWS], (*sums)[2] = t->sums, *widened = t->widened;
    UNROLLED for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
    if (t->continues) {
        UNROLLED for (int r = 0; r < rows; r++) low[r] = sums[r][0], high[r] = sums[r][1];
    }
    for (int64_t chunk = t->chunks; chunk; chunk--, in += (rows - 1) * CHUNK) {
        ROLLED for (const float *end = in + CHUNK; in < end; in += 2, weights += step, ahead += pace) {
            if (role == ONE_OF_FEW && rows <= TILE_ROWS / 2) {
                fetch_two_pages(ahead, step > 128 ? 4 : 2);
            } else if (role == ONE_OF_FEW) {
                fetch_ahead(ahead, step);
            } else {
                fetch_ahead(ahead, 64);
                if (LANES == 16) fetch_close(weights + 1024, step);
                fetch_close((const char *)soon, 8 * rows), soon += 2 * rows;
            }
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                vec left = load_weights(weights, odd, 0, type);
                vec right = load_weights(weights, odd, 1, type);
                if (role == FIRST_OF_MANY) *widened++ = left, *widened++ = right;
                UNROLLED for (int r = 0; r < rows; r++) {
                    vec input = splat(in[r * CHUNK + odd]);
                    low[r] = accumulate(input, left, low[r]);
                    high[r] = accumulate(input, right, high[r]);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

#if TILE_ROWS == 12
#define EACH_TILE_SIZE(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)
#else
#define EACH_TILE_SIZE(f) f(1) f(2) f(3) f(4) f(5) f(6)
#endif

#define DEFINE_TILES(rows)                                                                      \
    static void float32_##rows(const Tile *t) { float32_tile(t, rows, FLOAT32, ONE_OF_FEW); }   \
    static void bfloat16_##rows(const Tile *t) { float32_tile(t, rows, BFLOAT16, ONE_OF_FEW); } \
    static void float16_##rows(const Tile *t) { float32_tile(t, rows, FLOAT16, ONE_OF_FEW); }
#define NAME_TILES(rows) {float32_##rows, bfloat16_##rows, float16_##rows},

EACH_TILE_SIZE(DEFINE_TILES)

// By rows less one, and by the weights' type.
static void (*const FEW_TILES[][3])(const Tile *) = {EACH_TILE_SIZE(NAME_TILES)};

// With so many tiles, one line of `ahead` for every two inputs is enough.
#define LEAST_OF_MANY 4

// Only the first has weights of 16 bits, and it is full.
static void one_of_many(const Tile *t, int64_t rows, int64_t type) {
    if (type == BFLOAT16) float32_tile(t, TILE_ROWS, BFLOAT16, FIRST_OF_MANY);
    else if (type == FLOAT16) float32_tile(t, TILE_ROWS, FLOAT16, FIRST_OF_MANY);
    else if (rows == TILE_ROWS) float32_tile(t, TILE_ROWS, FLOAT32, ONE_OF_MANY);
    else if (rows == TILE_ROWS - 1) float32_tile(t, TILE_ROWS - 1, FLOAT32, ONE_OF_MANY);
    else if (rows == TILE_ROWS - 2) float32_tile(t, TILE_ROWS - 2, FLOAT32, ONE_OF_MANY);
    else FEW_TILES[rows - 1][FLOAT32](t);
}

// One row has only two sums in a panel, and each addition waits for the one before. So it takes
// several panels at once, which also reads memory in several streams.
#define PANELS_AT_ONCE 3

INLINE void row_times_panels(const float *in, int64_t chunks, const char **panels, vec (*sums)[2],
                             const int type) {
    const int step = 2 * PAIR * (type == FLOAT32 ? 4 : 2);
    vec low[PANELS_AT_ONCE], high[PANELS_AT_ONCE];
    UNROLLED for (int k = 0; k < PANELS_AT_ONCE; k++) low[k] = high[k] = splat(0);
    ROLLED for (int64_t pair = 0; pair < chunks * CHUNK / 2; pair++) {
        UNROLLED for (int k = 0; k < PANELS_AT_ONCE; k++) {
            const char *weights = panels[k] + pair * step;
            fetch_ahead(weights + 8 * step, step);
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                vec input = splat(in[2 * pair + odd]);
                low[k] = accumulate(input, load_weights(weights, odd, 0, type), low[k]);
                high[k] = accumulate(input, load_weights(weights, odd, 1, type), high[k]);
            }
        }
    }
    UNROLLED for (int k = 0; k < PANELS_AT_ONCE; k++) sums[k][0] = low[k], sums[k][1] = high[k];
}
