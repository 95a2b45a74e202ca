// A whole step of a Llama-family model in one call, so that it never waits for Python's lock.
// decoder.py declares the same structures.
#pragma once

#include <stdlib.h>

#include "attention.h"
#include "matmul.h"

#define ROWS_AT_A_TIME 16

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *mlp_norm;  // the middle two may be null
    Matrix qkv, out, gate_up, down;
    float *keys, *values;  // [key heads, slots, head size]
    int64_t window, rotates;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm, *cos, *sin;  // the tables are [context, head size / 2]
    int64_t layer_count, hidden, heads, key_heads, head_size, slots;
    float epsilon, scale;
} Decoder;

typedef struct {
    const int64_t *depths, *slots;  // by token
    const int64_t *paths, *path_starts, *token_starts;  // the last two by segment
    float *state;    // [tokens, hidden]: embeddings in, the head's input out
    float *scratch;  // [tokens, stride] twice over
    int64_t tokens, segments, stride;
} Batch;

typedef struct {
    const Decoder *model;
    const Batch *batch;
    const Layer *layer;
    const float *weight;
    float *rows;
    int64_t stride;
} RowWork;

INLINE void normalize(float *out, const float *in, const float *weight, int64_t size, float epsilon) {
    vec squares = splat(0);
    for (int64_t i = 0; i < size; i += LANES) squares += load(in + i) * load(in + i);
    float factor = 1 / sqrtf(sum_of(squares) / size + epsilon);
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(in + i) * factor * load(weight + i));
}

static void normalize_state(const void *context, int64_t item) {
    const RowWork *w = context;
    const int64_t size = w->model->hidden, end = least(w->batch->tokens, (item + 1) * ROWS_AT_A_TIME);
    for (int64_t t = item * ROWS_AT_A_TIME; t < end; t++) {
        normalize(w->rows + t * w->stride, w->batch->state + t * size, w->weight, size, w->model->epsilon);
    }
}

INLINE void place_head(const RowWork *w, int64_t token, float *out, float *in, const float *norm,
                       float scale) {
    const Decoder *m = w->model;
    const int64_t half = m->head_size / 2, row = w->batch->depths[token] * half;
    if (norm) normalize(in, in, norm, m->head_size, m->epsilon);
    for (int64_t i = 0; i < half; i += LANES) {
        vec cos = w->layer->rotates ? load(m->cos + row + i) : splat(1);
        vec sin = w->layer->rotates ? load(m->sin + row + i) : splat(0);
        vec a = load(in + i), b = load(in + half + i);
        store(out + i, (a * cos - b * sin) * scale);
        store(out + half + i, (b * cos + a * sin) * scale);
    }
}

// Rotates queries where they are, and moves keys and values to their slots.
static void place_heads(const void *context, int64_t item) {
    const RowWork *w = context;
    const Decoder *m = w->model;
    const int64_t size = m->head_size, end = least(w->batch->tokens, (item + 1) * ROWS_AT_A_TIME);
    for (int64_t t = item * ROWS_AT_A_TIME; t < end; t++) {
        float *head = w->rows + t * w->stride;
        for (int64_t h = 0; h < m->heads; h++, head += size) {
            place_head(w, t, head, head, w->layer->query_norm, m->scale);
        }
        for (int64_t h = 0; h < m->key_heads; h++, head += size) {
            int64_t place = (h * m->slots + w->batch->slots[t]) * size;
            place_head(w, t, w->layer->keys + place, head, w->layer->key_norm, 1);
            memcpy(w->layer->values + place, head + m->key_heads * size, size * sizeof(float));
        }
    }
}

static int64_t plan_bundles(const Decoder *m, const Batch *b, Bundle *bundles) {
    int64_t count = 0;
    for (int64_t head = 0; head < m->key_heads; head++) {
        for (int64_t s = 0; s < b->segments; s++) {
            int64_t token = b->token_starts[s];
            int64_t queries = (b->token_starts[s + 1] - token) * (m->heads / m->key_heads);
            for (int64_t first = 0; first < queries; first += PAIR) {
                bundles[count++] = (Bundle){b->paths + b->path_starts[s], token, b->depths[token],
                                            head, first, least(PAIR, queries - first)};
            }
        }
    }
    return count;
}

// Gives 0, or 1 if memory ran out.
int64_t decode(const Decoder *m, const Batch *b) {
    Bundle *bundles = malloc(b->tokens * m->heads * sizeof(Bundle));
    if (!bundles) return 1;
    const int64_t bundle_count = plan_bundles(m, b, bundles), n = b->tokens, stride = b->stride;
    const int64_t items = parts(n, ROWS_AT_A_TIME);
    float *one = b->scratch, *two = one + n * stride;
    for (const Layer *l = m->layers; l < m->layers + m->layer_count; l++) {
        in_parallel(items, normalize_state, &(RowWork){m, b, l, l->attention_norm, one, stride});
        multiply(&l->qkv, one, stride, n, two, stride, WRITE);
        in_parallel(items, place_heads, &(RowWork){m, b, l, NULL, two, stride});
        in_parallel(bundle_count, attend,
                    &(Attention){bundles, two, l->keys, l->values, one, stride, stride, m->slots,
                                 m->heads / m->key_heads, m->head_size, l->window});
        multiply(&l->out, one, stride, n, b->state, m->hidden, ADD);
        in_parallel(items, normalize_state, &(RowWork){m, b, l, l->mlp_norm, one, stride});
        multiply(&l->gate_up, one, stride, n, two, stride, GATE);
        multiply(&l->down, two, stride, n, b->state, m->hidden, ADD);
    }
    in_parallel(items, normalize_state, &(RowWork){m, b, NULL, m->final_norm, b->state, m->hidden});
    free(bundles);
    return 0;
}
