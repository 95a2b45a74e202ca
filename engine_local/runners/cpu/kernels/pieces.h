// Activations as integers, which integers.h multiplies.
//
// A run is 16 or 32 inputs whose weights share a scale. Its activations become integers of 23 bits
// with a scale of their own, so each is as precise as float32 holds the largest of them. An integer
// is stored in two parts, as 256 * high + low.
#pragma once

#include "matrix.h"

#define PIECE 16  // inputs
// A run's levels lie within 2^9 / inputs of the middle one, so its sum then fits in 32 bits.
#define LARGEST_INTEGER ((1 << 22) - 256)

// Some activations of one row. They take the room of their floats.
typedef struct {
    _Alignas(64) int16_t high[PIECE];  // of inputs 0, 2, 1, 3, then 4, 6, 5, 7, and so on
    int8_t low[PIECE];
    // The rest is of the whole run, and only its first piece has it.
    uint32_t start;         // of a sum, so that the levels count from the middle one
    uint32_t paired_start;  // the same, less the products of the highs that a tile pairs
    float scale, sum;
} Piece;

// A table's levels are integers below 32: see coding.py.
INLINE int level_range_bits(const Matrix *m) { return m->type == BYTE_LEVELS ? 5 : m->coding.bits; }
INLINE int middle_level(const Matrix *m) { return 1 << (level_range_bits(m) - 1); }

INLINE int pieces_in_run(const Matrix *m) {
    return m->coding.group_shift > 4 && level_range_bits(m) < 6 ? 2 : 1;
}

// Rounds a run into pieces that lie `apart`.
INLINE void round_run(const float *restrict from, Piece *restrict to, int64_t apart, uint32_t middle,
                      const int pieces) {
    // Sizes are compared as integers, so that NaN is the largest and the scale passes it on.
    union { float value; int32_t bits; } largest = {0x1p-100f};
    int32_t most = largest.bits, whole[2 * PIECE];
    for (int i = 0; i < pieces * PIECE; i++) {
        const int32_t size = ((const int32_t *)from)[i] & INT32_MAX;
        most = size > most ? size : most;
    }
    largest.bits = most;
    const float factor = LARGEST_INTEGER / largest.value;
    uint32_t sum = 0, pairs = 0;
    for (int i = 0; i < pieces * PIECE; i++) sum += whole[i] = (int32_t)rintf(from[i] * factor);
    UNROLLED for (int p = 0; p < pieces; p++) {
        Piece *piece = to + p * apart;
        for (int i = 0; i < PIECE; i += LANES) {
            const ivec own = *(const ivec *)(whole + p * PIECE + i);
            const ivec high = (SHUFFLE(own, own, MIDDLES_SWAPPED) + 128) >> 8;
            *(half_vec *)(piece->high + i) = __builtin_convertvector(high, half_vec);
            *(byte_vec *)(piece->low + i) = __builtin_convertvector(own, byte_vec);
        }
        ROLLED for (int i = 0; i < PIECE / 2; i++) pairs += piece->high[i] * piece->high[i + PIECE / 2];
    }
    to->start = -middle * sum, to->paired_start = to->start - pairs;
    to->scale = largest.value / LARGEST_INTEGER, to->sum = (int32_t)sum * to->scale;
}

// Rounds one row of a tile, which lies as [pieces, rows].
static void round_row(const Matrix *m, const float *from, Piece *to, int64_t rows) {
    const int pieces = pieces_in_run(m), middle = middle_level(m);
    for (int64_t first = 0; first < m->inputs; first += CHUNK, to += CHUNK / PIECE * rows) {
        float chunk[CHUNK];
        UNROLLED for (int i = 0; i < CHUNK; i += LANES) store(chunk + i, load_inputs(m, from, first + i));
        if (pieces == 2) round_run(chunk, to, rows, middle, 2);
        else for (int p = 0; p < 2; p++) round_run(chunk + p * PIECE, to + p * rows, rows, middle, 1);
    }
}
