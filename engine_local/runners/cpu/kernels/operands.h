// Where a product's rows come from, and what becomes of its sums: bias, activation and residual.
#pragma once

#include "bfloat16.h"
#include "functions.h"
#include "pieces.h"

// Rows that one matrix multiplies.
typedef struct {
    const Matrix *matrix;
    int64_t first, count;
    // If the matrix is multiplied by integers: the rows as those, tile by tile, and what they lack.
    char *integers;
    Outliers *outliers;
} Block;

// The blocks' matrices all have one shape.
typedef struct {
    Block *blocks;
    const float *source;
    float *target;
    int64_t source_stride, target_stride;
    const int64_t *gathers;   // if set, row i comes from row gathers[i] / share of the source
    const int64_t *scatters;  // if set, row i goes to row scatters[i] of the target
    int64_t share, adds;
    Activation activation;
    int64_t group;  // how many panels make an item
} Product;

INLINE const float *source_of(const Product *p, int64_t row) {
    return p->source + (p->gathers ? quotient(p->gathers[row], p->share) : row) * p->source_stride;
}

// Copies a tile's rows into the order that it reads them in.
static void gather_tile(const Product *p, const Matrix *matrix, int64_t first, int64_t rows, void *to) {
    const Matrix m = *matrix;  // a copy, which the stores below cannot be thought to change
    const int64_t padded = round_up(m.inputs, CHUNK);
    for (int64_t r = 0; r < rows; r++) {
        const float *from = source_of(p, first + r);
        for (int64_t i = 0; i < padded; i += LANES) {
            const int64_t place = (i & -CHUNK) * rows + r * CHUNK + (i & (CHUNK - 1));
            const vec some = load_inputs(&m, from, i);
            if (rounds_to_bfloat16(&m)) store_bfloat16((uint16_t *)to + place, some);
            else store((float *)to + place, some);
        }
    }
}

INLINE float *target_of(const Product *p, int64_t row) {
    return p->target + (p->scatters ? p->scatters[row] : row) * p->target_stride;
}

INLINE void fetch_targets(const Product *p, const Matrix *m, int64_t panel, int64_t first, int64_t rows) {
    for (int64_t r = 0; r < rows; r++) {
        const float *target = target_of(p, first + r) + panel * outputs_per_panel(m);
        __builtin_prefetch(target, 1, 2), __builtin_prefetch(target + outputs_per_panel(m) - 1, 1, 2);
    }
}

static void finish_tile(const Product *product, const Matrix *m, int64_t panel, int64_t first,
                        int64_t rows, vec (*sums)[2]) {
    const Product p = *product;  // a copy, which the stores below cannot be thought to change
    const int64_t column = panel * outputs_per_panel(m), room = m->outputs - column;
    const int64_t gated = m->gated;
    const float *bias = m->bias ? m->bias + panel * PAIR : NULL;
    for (int64_t r = 0; r < rows; r++) {
        float *to = target_of(&p, first + r) + column;
        vec low = sums[r][0], high = sums[r][1];
        if (bias) low += load(bias), high += load(bias + LANES);
        if (gated) {
            store_some(to, room, activate_gated(&p.activation, low, high));
            continue;
        }
        if (p.activation.kind != IDENTITY) {
            low = activate(&p.activation, low), high = activate(&p.activation, high);
        }
        if (p.adds) low += load_some(to, room, 0), high += load_some(to + LANES, room - LANES, 0);
        store_some(to, room, low), store_some(to + LANES, room - LANES, high);
    }
}
