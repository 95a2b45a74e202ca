// Reductions of rows over the whole vocabulary: the operations of arrays.py that take time.
#pragma once

#include "pool.h"

#define RUN (8 * LANES)

typedef struct {
    const float *rows;
    int64_t size, k;
    float *values;
    int64_t *results;
    const int64_t *which, *ids;
} Reduction;

static void log_softmax_row(const void *context, int64_t item) {
    const Reduction *r = context;
    const int64_t size = r->size;
    const float *row = r->rows + item * size;
    vec peaks = splat(-INFINITY);
    for (int64_t i = 0; i < size; i += LANES) peaks = larger(peaks, load_some(row + i, size - i, -INFINITY));
    const float peak = max_of(peaks);
    double total = 0;  // in float32, the long tail would vanish beside the best token
    for (int64_t first = 0; first < size; first += RUN) {
        vec sum = splat(0);
        for (int64_t i = first; i < least(size, first + RUN); i += LANES) {
            sum += exponential(load_some(row + i, size - i, -INFINITY) - peak);
        }
        total += sum_of(sum);
    }
    const float log_total = log(total);
    float *out = r->values + item * size;
    for (int64_t i = 0; i < size; i++) out[i] = (row[i] - peak) - log_total;
}

void log_softmax(const float *rows, int64_t count, int64_t size, float *out) {
    in_parallel(count, log_softmax_row, &(Reduction){rows, size, .values = out});
}

// Keeps a sorted list, and looks closer only at runs that hold something better than its last.
static void largest_in_row(const void *context, int64_t item) {
    const Reduction *r = context;
    const int64_t size = r->size, k = r->k;
    const float *row = r->rows + item * size;
    float *values = r->values + item * k;
    int64_t *ids = r->results + item * k;
    for (int64_t first = 0; first < size; first += RUN) {
        if (first >= k && first + RUN <= size) {
            vec peaks = load(row + first);
            UNROLLED for (int i = LANES; i < RUN; i += LANES) peaks = larger(peaks, load(row + first + i));
            if (sum_of(choose(peaks > values[k - 1], splat(1), splat(0))) == 0) continue;
        }
        for (int64_t i = first; i < least(size, first + RUN); i++) {
            if (i >= k && !(row[i] > values[k - 1])) continue;
            int64_t place = least(i, k - 1);
            for (; place && values[place - 1] < row[i]; place--) {
                values[place] = values[place - 1], ids[place] = ids[place - 1];
            }
            values[place] = row[i], ids[place] = i;
        }
    }
}

void largest(const float *rows, int64_t count, int64_t size, int64_t k, int64_t *ids, float *values) {
    in_parallel(count, largest_in_row, &(Reduction){rows, size, k, values, ids});
}

static void rank_in_row(const void *context, int64_t item) {
    const Reduction *r = context;
    const float *row = r->rows + r->which[item] * r->size;
    const int64_t id = r->ids[item];
    int32_t rank = 1;
    for (int64_t i = 0; i < id; i++) rank += row[i] >= row[id];
    for (int64_t i = id; i < r->size; i++) rank += row[i] > row[id];
    r->results[item] = rank;
}

void ranks(const float *rows, int64_t size, const int64_t *which, const int64_t *ids, int64_t count,
           int64_t *out) {
    in_parallel(count, rank_in_row, &(Reduction){rows, size, .results = out, .which = which, .ids = ids});
}
