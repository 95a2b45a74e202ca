// Attention of new nodes over their ancestors, whose keys and values are read where they lie.
//
// Both routines go through the keys in blocks and keep a running softmax.
#pragma once

#include "pool.h"

#define MOST_HEAD_SIZE 256
#define KEY_BLOCK 64
#define STRIP (REGISTERS / 4)

// Queries that share a path and a key head. They are numbered by token, then by head in the group.
typedef struct {
    const int64_t *path;
    int64_t token, depth;  // of query 0
    int64_t key_head, first, count;
} Bundle;

typedef struct {
    const Bundle *bundles;
    const float *queries;        // [tokens, heads, size], scaled
    const float *keys, *values;  // [key heads, slots, size]
    float *out;                  // [tokens, heads, size]
    int64_t query_stride, out_stride, slots, group, size, window;
} Attention;

INLINE int64_t depth_of(const Attention *a, const Bundle *b, int64_t query) {
    return b->depth + query / a->group;
}

INLINE int64_t place_of(const Attention *a, const Bundle *b, int64_t query, int64_t stride) {
    int64_t head = b->key_head * a->group + query % a->group;
    return (b->token + query / a->group) * stride + head * a->size;
}

// One query, with the head's dimensions across the lanes.
INLINE void attend_one(const Attention *a, const Bundle *b, int64_t query, const int64_t size) {
    const int64_t end = depth_of(a, b, query) + 1, base = b->key_head * a->slots;
    const float *own = a->queries + place_of(a, b, query, a->query_stride);
    vec mixed[MOST_HEAD_SIZE / LANES], total = splat(0);
    float peak = -INFINITY, scores[KEY_BLOCK];
    for (int d = 0; d < size / LANES; d++) mixed[d] = splat(0);
    for (int64_t first = greatest(0, end - a->window); first < end; first += KEY_BLOCK) {
        int64_t count = least(KEY_BLOCK, end - first);
        float before = peak;
        for (int j = 0; j < count; j++) {
            int64_t place = (base + b->path[first + j]) * size;
            vec sum = splat(0);
            for (int d = 0; d < size; d += LANES) {
                sum += load(own + d) * load(a->keys + place + d);
                __builtin_prefetch(a->values + place + d);
            }
            scores[j] = sum_of(sum);
            peak = scores[j] > peak ? scores[j] : peak;
        }
        vec fade = exponential(splat(before - peak));
        total *= fade;
        for (int d = 0; d < size / LANES; d++) mixed[d] *= fade;
        for (int j = 0; j < count; j += LANES) {
            vec weights = exponential(load_some(scores + j, count - j, -INFINITY) - peak);
            store(scores + j, weights);
            total += weights;
        }
        for (int j = 0; j < count; j++) {
            const float *value = a->values + (base + b->path[first + j]) * size;
            for (int d = 0; d < size / LANES; d++) mixed[d] += scores[j] * load(value + d * LANES);
        }
    }
    float *out = a->out + place_of(a, b, query, a->out_stride), sum = sum_of(total);
    for (int d = 0; d < size / LANES; d++) store(out + d * LANES, mixed[d] / sum);
}

INLINE void score_strip(vec (*scores)[2], const float **keys, vec (*queries)[2], int64_t size) {
    vec low[STRIP], high[STRIP];
    UNROLLED for (int j = 0; j < STRIP; j++) low[j] = high[j] = splat(0);
    for (int64_t d = 0; d < size; d++) {
        UNROLLED for (int j = 0; j < STRIP; j++) {
            low[j] += keys[j][d] * queries[d][0], high[j] += keys[j][d] * queries[d][1];
        }
    }
    UNROLLED for (int j = 0; j < STRIP; j++) scores[j][0] = low[j], scores[j][1] = high[j];
}

INLINE void mix_strip(vec (*mixed)[2], const vec fade[2], vec (*weights)[2], const float **values,
                      int64_t count, int64_t first) {
    vec low[STRIP], high[STRIP];
    UNROLLED for (int d = 0; d < STRIP; d++) {
        low[d] = mixed[first + d][0] * fade[0], high[d] = mixed[first + d][1] * fade[1];
    }
    for (int64_t j = 0; j < count; j++) {
        const float *value = values[j] + first;
        UNROLLED for (int d = 0; d < STRIP; d++) {
            low[d] += value[d] * weights[j][0], high[d] += value[d] * weights[j][1];
        }
    }
    UNROLLED for (int d = 0; d < STRIP; d++) mixed[first + d][0] = low[d], mixed[first + d][1] = high[d];
}

// Up to PAIR queries, one to a lane, so that a key is read once for all of them.
static void attend_many(const Attention *a, const Bundle *b) {
    const int64_t size = a->size, base = b->key_head * a->slots, last = b->first + b->count - 1;
    _Alignas(64) vec queries[MOST_HEAD_SIZE][2], mixed[MOST_HEAD_SIZE][2], scores[KEY_BLOCK][2];
    ivec depths[2];
    for (int lane = 0; lane < PAIR; lane++) {
        int64_t query = least(b->first + lane, last);
        const float *own = a->queries + place_of(a, b, query, a->query_stride);
        for (int d = 0; d < size; d++) ((float *)queries)[d * PAIR + lane] = own[d];
        depths[lane / LANES][lane % LANES] = depth_of(a, b, query);
    }
    memset(mixed, 0, size * sizeof mixed[0]);
    // Finite, since a window can hide a whole block from some of the queries.
    vec peak[2] = {splat(-3e38f), splat(-3e38f)}, total[2] = {0}, fade[2];
    const int64_t shallowest = depths[0][0], end = depth_of(a, b, last) + 1;
    for (int64_t first = greatest(0, shallowest + 1 - a->window); first < end; first += KEY_BLOCK) {
        int64_t count = least(KEY_BLOCK, end - first);
        const float *keys[KEY_BLOCK], *values[KEY_BLOCK];
        for (int j = 0; j < KEY_BLOCK; j++) {
            int64_t place = (base + b->path[first + least(j, count - 1)]) * size;
            keys[j] = a->keys + place, values[j] = a->values + place;
        }
        for (int j = 0; j < count; j += STRIP) score_strip(scores + j, keys + j, queries, size);
        int all_see_all = first + count <= shallowest + 1 && first >= end - a->window;
        for (int half = 0; half < 2; half++) {
            vec most = peak[half];
            for (int j = 0; j < count; j++) {
                if (!all_see_all) {
                    uvec distance = (uvec)(depths[half] - (int32_t)(first + j));
                    ivec seen = distance < (uint32_t)a->window;
                    scores[j][half] = choose(seen, scores[j][half], splat(-INFINITY));
                }
                most = larger(most, scores[j][half]);
            }
            fade[half] = exponential(peak[half] - most);
            vec sum = splat(0);
            for (int j = 0; j < count; j++) sum += scores[j][half] = exponential(scores[j][half] - most);
            total[half] = total[half] * fade[half] + sum, peak[half] = most;
        }
        for (int d = 0; d < size; d += STRIP) mix_strip(mixed, fade, scores, values, count, d);
    }
    for (int d = 0; d < size; d++) mixed[d][0] /= total[0], mixed[d][1] /= total[1];
    for (int lane = 0; lane < b->count; lane++) {
        float *out = a->out + place_of(a, b, b->first + lane, a->out_stride);
        for (int d = 0; d < size; d++) out[d] = ((float *)mixed)[d * PAIR + lane];
    }
}

static void attend(const void *context, int64_t item) {
    const Attention *a = context;
    const Bundle *b = a->bundles + item;
    if (b->count > PAIR / 4) {
        attend_many(a, b);
        return;
    }
    for (int64_t query = b->first; query < b->first + b->count; query++) {
        // With the usual sizes as constants, the sums stay in registers.
        if (a->size == 64) attend_one(a, b, query, 64);
        else if (a->size == 128) attend_one(a, b, query, 128);
        else attend_one(a, b, query, a->size);
    }
}
