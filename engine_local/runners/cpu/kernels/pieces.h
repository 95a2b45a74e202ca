// Activations as integers, which integers.h multiplies.
//
// A run is 16 or 32 inputs whose weights share a scale. Its activations become signed integers of
// 23 bits with a scale of their own. An integer is stored in two parts, as 256 * high + low.
//
// The error is thus 2^-23 of the run's largest activation. Some models have a few activations that
// are thousands of times the rest, and whose weights may all be zero. Those outliers would cost
// their neighbours too many bits, so they are taken out of the row and multiplied as floats.
#pragma once

#include "matrix.h"

#define PIECE 16  // inputs
// A run's sum must fit in 32 bits. It has 32 levels within 16 of the middle one, or 16 within 32,
// which leaves 22 bits and the sign. A little less keeps each high below 2^14.
#define LARGEST_INTEGER ((1 << 22) - 256)
#define OUTLIER_RATIO 128
#define MOST_OUTLIERS 15

// Some activations of one row. They take the room of their floats.
typedef struct {
    _Alignas(64) int16_t high[PIECE];  // of inputs 0, 2, 1, 3, then 4, 6, 5, 7, and so on
    int8_t low[PIECE];
    // The rest is of the whole run, and only its first piece has it.
    uint32_t start;         // of a sum, so that the levels count from the middle one
    uint32_t paired_start;  // the same, less the products of the highs that a tile pairs
    float scale, sum;
} Piece;

_Static_assert(sizeof(Piece) == PIECE * sizeof(float), "product.h sizes rows as floats");

// Of one row.
typedef struct {
    _Alignas(64) int32_t count, columns[MOST_OUTLIERS];
    float values[MOST_OUTLIERS];
} Outliers;

// A table's levels are integers below 32: see coding.py.
INLINE int level_range_bits(const Matrix *m) { return m->type == BYTE_LEVELS ? 5 : m->coding.bits; }
INLINE int middle_level(const Matrix *m) { return 1 << (level_range_bits(m) - 1); }

// Two, unless the groups are shorter or the sum of 32 levels would overflow.
INLINE int pieces_in_run(const Matrix *m) {
    return m->coding.group_shift > 4 && level_range_bits(m) < 6 ? 2 : 1;
}

// Rounds a run into pieces that lie `apart`.
INLINE void round_run(const float *restrict from, Piece *restrict to, int64_t apart, uint32_t middle,
                      const int pieces) {
    // Sizes are compared as integers, so that NaN is the largest and the scale passes it on. The
    // least size keeps the scale a normal number.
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

// The row's largest number is an outlier if it dwarfs all the numbers in a quarter of the lanes.
static void take_outliers(float *row, int64_t size, Outliers *outliers) {
    for (outliers->count = 0; outliers->count < MOST_OUTLIERS; outliers->count++) {
        vec peaks = splat(0);
        for (int64_t i = 0; i < size; i += LANES) {
            peaks = larger(peaks, (vec)((uvec)load(row + i) & INT32_MAX));
        }
        const float peak = max_of(peaks);
        if (sum_of(choose(peaks * OUTLIER_RATIO < peak, splat(1), splat(0))) < LANES / 4) return;
        int32_t column = 0;
        while (fabsf(row[column]) != peak) column++;
        outliers->columns[outliers->count] = column, outliers->values[outliers->count] = row[column];
        row[column] = 0;
    }
}

// Rounds one row of a tile, which lies as [pieces, rows]. `copy` has room for the row.
static void row_to_integers(const Matrix *m, const float *row, float *copy, Piece *to, int64_t rows,
                            Outliers *outliers) {
    const int64_t size = round_up(m->inputs, CHUNK), pieces = pieces_in_run(m), middle = middle_level(m);
    for (int64_t i = 0; i < size; i += LANES) store(copy + i, load_inputs(m, row, i));
    take_outliers(copy, size, outliers);
    for (int64_t i = 0; i < size; i += pieces * PIECE, to += pieces * rows) {
        if (pieces == 2) round_run(copy + i, to, rows, middle, 2);
        else round_run(copy + i, to, rows, middle, 1);
    }
}
