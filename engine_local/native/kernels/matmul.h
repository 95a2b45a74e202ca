// Rows of activations times a packed weight matrix, in float32 arithmetic.
//
// A matrix is cut into panels of PAIR outputs, each stored input by input, so that a thread reads
// its weights as one stream. Weights that are exact in bfloat16 are stored so, two to a word: the
// same products from half the traffic. Each sum runs over the inputs in order, so a row's result
// does not depend on the rows beside it.
#pragma once

#include "pool.h"

#define TILE_ROWS (REGISTERS * 3 / 8)
#define BLOCK_BYTES (384 * 1024)  // of activations, which stay in the L2 cache as panels pass

typedef struct {
    char *panels;
    const float *bias;  // padded to whole panels, or null
    int64_t outputs, inputs, narrow;
} Matrix;

typedef enum {
    WRITE,
    ADD,
    GATE,  // a panel holds LANES gates and then LANES values; writes silu(gate) * value
} Ending;

typedef struct {
    const Matrix *matrix;
    const float *in;
    float *out;
    int64_t rows, in_stride, out_stride, blocks;
    Ending ending;
} Product;

int64_t lanes(void) { return LANES; }

INLINE int64_t panel_bytes(const Matrix *matrix) {
    return matrix->inputs * PAIR * (matrix->narrow ? 2 : 4);
}

INLINE void end_row(const Product *p, int64_t row, int64_t panel, vec low, vec high) {
    float *out = p->out + row * p->out_stride + panel * (p->ending == GATE ? LANES : PAIR);
    int64_t room = p->matrix->outputs - panel * PAIR;
    if (p->ending == GATE) {
        store(out, low / (1.0f + exponential(-low)) * high);
    } else if (p->ending == ADD) {
        store(out, load(out) + low), store(out + LANES, load(out + LANES) + high);
    } else if (room >= PAIR) {
        store(out, low), store(out + LANES, high);
    } else {
        vec both[2] = {low, high};
        memcpy(out, both, room * sizeof(float));
    }
}

// `rows` and `narrow` are constants in each copy, so the sums stay in registers.
INLINE void tile(const Product *p, int64_t first, int64_t panel, const char *ahead, int64_t pace,
                 const int rows, const int narrow) {
    const Matrix *matrix = p->matrix;
    const char *weights = matrix->panels + panel * panel_bytes(matrix);
    const float *in = p->in + first * p->in_stride, *end = in + matrix->inputs;
    const int64_t stride = p->in_stride;
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
    for (; in < end; in++, ahead += pace, weights += sizeof(vec) * (narrow ? 1 : 2)) {
        __builtin_prefetch(ahead, 0, 2);
        if (!narrow && LANES == 16) __builtin_prefetch(ahead + 64, 0, 2);
        uvec word = *(const uvec *)weights;
        vec left = (vec)(word << 16), right = (vec)(word & 0xFFFF0000u);
        if (!narrow) left = (vec)word, right = load((const float *)weights + LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec input = splat(in[r * stride]);
            low[r] += input * left, high[r] += input * right;
        }
    }
    vec sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
    for (int r = 0; r < rows; r++) {
        if (matrix->bias) {
            sums[r][0] += load(matrix->bias + panel * PAIR);
            sums[r][1] += load(matrix->bias + panel * PAIR + LANES);
        }
        end_row(p, first + r, panel, sums[r][0], sums[r][1]);
    }
}

typedef void (*Tile)(const Product *, int64_t, int64_t, const char *, int64_t);

#define DEFINE_TILE(rows)                                                                         \
    static void tile_##rows(const Product *p, int64_t first, int64_t panel, const char *ahead,    \
                            int64_t pace) {                                                       \
        if (p->matrix->narrow) tile(p, first, panel, ahead, pace, rows, 1);                       \
        else tile(p, first, panel, ahead, pace, rows, 0);                                         \
    }
#define NAME_TILE(rows) tile_##rows,
#if TILE_ROWS == 12
#define EACH_TILE(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)
#else
#define EACH_TILE(f) f(1) f(2) f(3) f(4) f(5) f(6)
#endif
EACH_TILE(DEFINE_TILE)
static const Tile TILES[] = {NULL, EACH_TILE(NAME_TILE)};

// One block of rows by one panel. Its tiles share the job of fetching the next panel.
static void multiply_panel(const void *context, int64_t item) {
    const Product *p = context;
    int64_t panels = parts(p->matrix->outputs, PAIR), bytes = panel_bytes(p->matrix);
    int64_t block = item / panels, panel = item % panels;
    int64_t first = p->rows * block / p->blocks, end = p->rows * (block + 1) / p->blocks;
    int64_t tiles = parts(end - first, TILE_ROWS), pace = parts(bytes / p->matrix->inputs, tiles);
    const char *ahead = p->matrix->panels + (panel + 1) * bytes;
    for (; tiles; tiles--, ahead += pace * p->matrix->inputs) {
        int64_t rows = parts(end - first, tiles);
        TILES[rows](p, first, panel, ahead, pace);
        first += rows;
    }
}

void multiply(const Matrix *matrix, const float *in, int64_t in_stride, int64_t rows, float *out,
              int64_t out_stride, Ending ending) {
    int64_t block_rows = greatest(4 * TILE_ROWS, BLOCK_BYTES / sizeof(float) / matrix->inputs);
    Product p = {matrix, in, out, rows, in_stride, out_stride, parts(rows, block_rows), ending};
    in_parallel(p.blocks * parts(matrix->outputs, PAIR), multiply_panel, &p);
}

typedef struct {
    const Matrix *matrix;
    const uint32_t *source;
} Packing;

static void pack_panel(const void *context, int64_t panel) {
    const Packing *p = context;
    const Matrix *matrix = p->matrix;
    uint32_t *to = (uint32_t *)(matrix->panels + panel * panel_bytes(matrix));
    const uint32_t *from = p->source + panel * PAIR * matrix->inputs;
    int64_t outputs = least(PAIR, matrix->outputs - panel * PAIR);
    for (int64_t i = 0; i < matrix->inputs; i++) {
        for (int64_t o = 0; o < outputs; o++) {
            uint32_t bits = from[o * matrix->inputs + i];
            if (matrix->narrow) to[i * LANES + o % LANES] |= o < LANES ? bits >> 16 : bits;
            else to[i * PAIR + o] = bits;
        }
    }
}

// Fills the zeroed panels of `matrix` from `source`, [outputs, inputs].
void pack(const Matrix *matrix, const uint32_t *source) {
    in_parallel(parts(matrix->outputs, PAIR), pack_panel, &(Packing){matrix, source});
}
