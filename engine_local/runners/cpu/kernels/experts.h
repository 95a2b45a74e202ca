// A mixture of experts. A step's rows are grouped by expert, so that each expert is read once.
//
// A choice is one token's use of one expert, numbered token * chosen + rank. Each has a row of its
// own for its result, and a token's results are summed by rank, whoever else chose those experts.
#pragma once

#include "low_rank.h"
#include "product.h"

// An adapter's part in one layer of every expert: ups(downs(x)) is added to the layer's result.
typedef struct {
    const Matrix *downs, *ups;  // by expert, or null without an adapter
    Buffer ranks;               // `chosen` rows a token
} ExpertChange;

typedef struct {
    const Matrix *ups, *downs;  // by expert
    const Matrix *gates;        // by expert, or null if there are none or `ups` hold them
    const float *scales;        // by expert, or null
    const float *sigmoid_bias;  // by expert, or null for a softmax
    Activation activation;
    Buffer logits, source, target;
    Buffer choices, shares;  // by rank: the expert, and its weight
    Buffer order;            // room for an int64 by rank
    Buffer inner, results;   // `chosen` rows a token
    Buffer gate_results;     // like `inner`, if there are `gates`
    Buffer sums;             // twice as wide as `inner`, if gated `ups` have an `up_change`
    ExpertChange gate_change, up_change, down_change;
    int64_t chosen, renormalizes, adds;
    float epsilon;
} Experts;

static void find_highest(const float *scores, int64_t count, int64_t chosen, int32_t *choices) {
    for (int64_t expert = 0; expert < count; expert++) {
        int64_t rank = least(expert, chosen);
        for (; rank && scores[expert] > scores[choices[rank - 1]]; rank--) {
            if (rank < chosen) choices[rank] = choices[rank - 1];
        }
        if (rank < chosen) choices[rank] = expert;
    }
}

void choose_experts(const Experts *s, Batch *batch, int64_t token) {
    const int64_t experts = s->logits.size;
    const float *logits = row_of(batch, s->logits, token), *bias = s->sigmoid_bias;
    int32_t *choices = (int32_t *)row_of(batch, s->choices, token);
    float *shares = row_of(batch, s->shares, token), total = 0, scores[experts];
    for (int64_t e = 0; e < experts; e++) scores[e] = bias ? sigmoid(logits[e]) + bias[e] : logits[e];
    find_highest(scores, experts, s->chosen, choices);
    const float peak = logits[choices[0]];
    for (int64_t rank = 0; rank < s->chosen; rank++) {
        const float logit = logits[choices[rank]];
        total += shares[rank] = bias ? sigmoid(logit) : expf(logit - peak);
    }
    total = s->renormalizes ? total + s->epsilon : bias ? 1 : 0;
    for (int64_t e = 0; e < experts; e++) {
        if (!s->renormalizes && !bias) total += expf(logits[e] - peak);
        if (isnan(scores[e])) total = NAN;  // it lost every comparison, and must not go unseen
    }
    for (int64_t rank = 0; rank < s->chosen; rank++) {
        shares[rank] = shares[rank] / total * (s->scales ? s->scales[choices[rank]] : 1);
    }
}

static void multiply_by_expert(Product p, const Matrix *matrices, const int64_t *starts,
                               int64_t experts) {
    Block blocks[experts + starts[experts] / TILE_ROWS];
    int64_t count = 0;
    for (int64_t e = 0; e < experts; e++) {
        count += cut_blocks(matrices + e, starts[e], starts[e + 1] - starts[e], blocks + count);
    }
    p.blocks = blocks;
    multiply_blocks(p, count);
}

static void multiply_with_change(const Experts *s, Batch *batch, Product p, const Matrix *matrices,
                                 const ExpertChange *change, const int64_t *starts) {
    multiply_by_expert(p, matrices, starts, s->logits.size);
    if (!change->ups) return;
    Product down = p;
    down.scatters = p.gathers = NULL;
    p.source = down.target = row_of(batch, change->ranks, 0);
    p.source_stride = down.target_stride = change->ranks.size / s->chosen;
    p.adds = 1;
    multiply_by_expert(down, change->downs, starts, s->logits.size);
    multiply_by_expert(p, change->ups, starts, s->logits.size);
}

// The rows of all choices lie end to end, without the gap that a buffer leaves between tokens.
static Buffer without_gaps(Buffer buffer) {
    buffer.stride = buffer.size;
    return buffer;
}

void run_experts(const Experts *s, Batch *batch) {
    const int64_t experts = s->logits.size, chosen = s->chosen;
    int64_t starts[experts + 1], next[experts], *order = (int64_t *)row_of(batch, s->order, 0);
    memset(starts, 0, sizeof starts);
    for (int64_t token = 0; token < batch->tokens; token++) {
        const int32_t *choices = (int32_t *)row_of(batch, s->choices, token);
        for (int64_t rank = 0; rank < chosen; rank++) starts[choices[rank] + 1]++;
    }
    for (int64_t e = 0; e < experts; e++) next[e] = starts[e], starts[e + 1] += starts[e];
    for (int64_t token = 0; token < batch->tokens; token++) {
        const int32_t *choices = (int32_t *)row_of(batch, s->choices, token);
        for (int64_t rank = 0; rank < chosen; rank++)
            order[next[choices[rank]]++] = token * chosen + rank;
    }

    float *inner = row_of(batch, s->inner, 0);
    const int64_t inner_stride = s->inner.size / chosen;
    Product up = {.source = row_of(batch, s->source, 0), .source_stride = s->source.stride,
                  .target = inner, .target_stride = inner_stride,
                  .gathers = order, .share = chosen, .activation = s->activation};
    Product down = {.source = inner, .source_stride = inner_stride, .scatters = order,
                    .target = row_of(batch, s->results, 0), .target_stride = s->results.size / chosen};
    const int activates_later = s->gates || s->up_change.ups;
    const Buffer values = without_gaps(s->inner);
    ActivateRow later = {.activation = s->activation, .source = values, .target = values};
    if (activates_later) up.activation.kind = IDENTITY;
    if (s->sums.size) {
        later.source = without_gaps(s->sums), later.gated = 1;
        up.target = row_of(batch, s->sums, 0), up.target_stride = 2 * inner_stride;
    }
    multiply_with_change(s, batch, up, s->ups, &s->up_change, starts);
    if (s->gates) {
        later.source = without_gaps(s->gate_results), later.values = values;
        up.target = row_of(batch, s->gate_results, 0);
        multiply_with_change(s, batch, up, s->gates, &s->gate_change, starts);
    }
    if (activates_later) {
        const Instruction activation = {.for_token = activate_row, .settings = &later};
        run_for_each_token(&activation, &activation + 1, batch);
    }
    multiply_with_change(s, batch, down, s->downs, &s->down_change, starts);
}

void sum_experts(const Experts *s, Batch *batch, int64_t token) {
    const int64_t chosen = s->chosen, stride = s->results.size / chosen;
    const float *results = row_of(batch, s->results, 0) + token * chosen * stride;
    const float *shares = row_of(batch, s->shares, token);
    float *out = row_of(batch, s->target, token);
    for (int64_t i = 0, left = s->target.size; left > 0; i += LANES, left -= LANES) {
        vec sum = splat(0);
        for (int64_t rank = 0; rank < chosen; rank++) {
            sum = multiply_add(splat(shares[rank]), load_some(results + rank * stride + i, left, 0),
                               sum);
        }
        store_some(out + i, left, s->adds ? sum + load_some(out + i, left, 0) : sum);
    }
}
