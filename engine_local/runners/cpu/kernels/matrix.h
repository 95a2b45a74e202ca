// Weight matrices, in the type that they were stored in and the order that products read them.
//
// A matrix is cut into panels of PAIR outputs, each stored input by input, so that a thread reads
// its weights as one stream. In bfloat16 an output's two neighbouring inputs share a word, as the
// processors' own bfloat16 instructions want. Zeros fill the last panel and the last chunk.
// codes.h and integers.h describe the panels of a quantised matrix.
#pragma once

#include "pool.h"

#define CHUNK 32  // inputs
#define STRIPE 256
#define STRIPE_CHUNKS (STRIPE / CHUNK)

enum {
    // The types of weights and of scales
    FLOAT32, BFLOAT16, FLOAT16, FLOAT8,
    // Of weights alone: codes of so many bits, and codes of 4 bits for which a table has the levels
    CODES_2, CODES_3, CODES_4, CODES_5, CODES_6, CODES_8, BYTE_LEVELS, FLOAT_LEVELS,
    // Of scales alone
    POWER_OF_TWO, INT8, UINT8, LOW_NIBBLE, HIGH_NIBBLE, ABSENT,
};

// Scales or offsets, [groups, PAIR], that lie `start` bytes into each stripe.
typedef struct {
    int64_t type, start;
} Numbers;

// How a quantised matrix holds its weights. models/codes.py defines what the numbers mean.
typedef struct {
    int64_t bits, group_shift;  // a group has 1 << group_shift inputs
    Numbers scales, offsets, block_scales, block_offsets;
    int64_t offsets_are_zeros, codes_start;
    const void *levels;          // 16 bytes or 16 floats
    float zero;                  // of all groups, if they have no offsets
    float factor, small_factor;  // the first multiplies every scale, and the second gives small ones
} Coding;

typedef struct {
    char *panels;
    const float *bias;  // in the panels' order and padded as they are, or null
    int64_t outputs, inputs, type;
    int64_t gated;         // a panel holds LANES gates and then their LANES values
    int64_t arithmetic;    // see tiles.h
    const int32_t *order;  // the input that each column multiplies, or null if that is its own
    Coding coding;
} Matrix;

INLINE int is_coded(const Matrix *m) { return m->coding.bits != 0; }
INLINE int64_t number_bytes(int64_t type) { return type == FLOAT32 ? 4 : type <= FLOAT16 ? 2 : 1; }
INLINE int64_t outputs_per_panel(const Matrix *m) { return m->gated ? LANES : PAIR; }
INLINE int64_t panel_count(const Matrix *m) { return parts(m->outputs, outputs_per_panel(m)); }

// The bytes that the first `chunks` of a panel take.
INLINE int64_t bytes_before(const Matrix *m, int64_t chunks) {
    const int64_t bits = is_coded(m) ? m->coding.bits : 8 * number_bytes(m->type);
    return chunks * bits * (CHUNK * PAIR / 8) + parts(chunks, STRIPE_CHUNKS) * m->coding.codes_start;
}

INLINE int64_t stripe_bytes(const Matrix *m) { return bytes_before(m, STRIPE_CHUNKS); }
INLINE int64_t panel_bytes(const Matrix *m) { return bytes_before(m, parts(m->inputs, CHUNK)); }

// In a quantised matrix, `chunk` must start a stripe.
INLINE const char *weights_at(const Matrix *m, int64_t panel, int64_t chunk) {
    return m->panels + panel * panel_bytes(m) + bytes_before(m, chunk);
}

// codes.h loads words from up to three bytes further on, so a word follows the last panel of codes.
int64_t matrix_bytes(const Matrix *m) { return panel_count(m) * panel_bytes(m) + 4 * is_coded(m); }

// The activations of a row that the columns from `first` on multiply, and zeros past the last.
INLINE vec load_inputs(const Matrix *m, const float *row, int64_t first) {
    vec some = load_some(row + first, m->inputs - first, 0);
    for (int64_t lane = 0; m->order && lane < least(LANES, m->inputs - first); lane++) {
        some[lane] = row[m->order[first + lane]];
    }
    return some;
}

// The weights of one input for half of a panel. `weights` is at an even input, and `odd` is 0 or 1.
INLINE vec load_weights(const char *weights, const int odd, const int half, const int type) {
    if (type == FLOAT32) return load((const float *)weights + odd * PAIR + half * LANES);
    if (type == FLOAT16) return load_float16((const uint16_t *)weights + odd * PAIR + half * LANES);
    uvec words = ((const uvec *)weights)[half];
    return (vec)(odd ? words & 0xFFFF0000u : words << 16);
}
