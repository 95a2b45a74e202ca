// Copies rows of weights into a matrix's panels, and reads a row back.
#pragma once

#include "codes.h"
#include "integers.h"

// Some rows, which become the outputs from `first` on. `half` is 1 for the values of a gated matrix.
typedef struct {
    const Matrix *matrix;
    const char *rows;  // of the matrix's type, or else codes of a byte each, padded to whole chunks
    const char *scales, *offsets, *block_scales, *block_offsets;  // by row, stripe and group
    int64_t first, count, half;
} Packing;

INLINE void copy_to_column(char *panel, const char *row, int64_t start, int64_t stop, int64_t column,
                           const int bytes) {
    for (int64_t i = start; i < stop; i++)
        memcpy(panel + (i * PAIR + column) * bytes, row + i * bytes, bytes);
}

static void pack_floats(const Packing *p, char *panel, int64_t index, int64_t column, int64_t start) {
    const Matrix *m = p->matrix;
    const int64_t stop = least(m->inputs, start + STRIPE);
    const char *row = p->rows + index * m->inputs * number_bytes(m->type);
    if (m->type == FLOAT32) copy_to_column(panel, row, start, stop, column, 4);
    if (m->type == FLOAT16) copy_to_column(panel, row, start, stop, column, 2);
    if (m->type == BFLOAT16) copy_to_column(panel, row, start / 2, stop / 2, column, 4);
    if (m->type == BFLOAT16 && stop % 2) {
        memcpy(panel + (stop / 2 * PAIR + column) * 4, row + (stop - 1) * 2, 2);
    }
}

// The `count` numbers that one row has in one stripe.
static void pack_numbers(char *stripe, Numbers numbers, const char *from, int64_t place, int64_t count,
                         int64_t column) {
    if (!from) return;
    const int64_t bytes = number_bytes(numbers.type);
    stripe += numbers.start, from += place * count * bytes;
    if (bytes == 1) copy_to_column(stripe, from, 0, count, column, 1);
    if (bytes == 2) copy_to_column(stripe, from, 0, count, column, 2);
    if (bytes == 4) copy_to_column(stripe, from, 0, count, column, 4);
}

INLINE void pack_chunk(uint32_t *words, const uint8_t *codes, const int type) {
    const int bits = code_bits(type), whole = 32 / bits;
    const uint32_t last_two = codes[CHUNK - 2] | codes[CHUNK - 1] << bits;
    UNROLLED for (int w = 0; w < bits; w++) {
        uint32_t word = 32 % bits ? last_two >> 2 * w << 30 : 0;
        UNROLLED for (int i = 0; i < whole; i++) {
            const int place = type == BYTE_LEVELS ? i % 4 * 2 + i / 4 : i;
            word |= (uint32_t)codes[w * whole + i] << place * bits;
        }
        words[w * PAIR] = word;
    }
}

INLINE void pack_planes(uint32_t *words, const uint8_t *codes, const int bits) {
    uint32_t planes[8] = {0};
    UNROLLED for (int quad = 0; quad < CHUNK / 4; quad++) {
        const uint32_t four = ((const uint32_t *)codes)[quad];
        EACH_PLANE(bits, {
            const uint32_t own = four >> below & low_bits_of_each_byte(width);
            planes[below + quad * width / 8] |= own << quad * width % 8;
        })
    }
    UNROLLED for (int w = 0; w < bits; w++) words[w * PAIR] = planes[w];
}

static void pack_codes(const Packing *p, char *panel, int64_t index, int64_t column, int64_t start) {
    const Matrix *m = p->matrix;
    const Coding *c = &m->coding;
    const int64_t padded = round_up(m->inputs, CHUNK), groups = STRIPE >> c->group_shift;
    const int64_t place = index * parts(m->inputs, STRIPE) + start / STRIPE;
    char *stripe = panel + start / STRIPE * stripe_bytes(m);
    pack_numbers(stripe, c->scales, p->scales, place, groups, column);
    pack_numbers(stripe, c->offsets, p->offsets, place, groups, column);
    pack_numbers(stripe, c->block_scales, p->block_scales, place, 1, column);
    pack_numbers(stripe, c->block_offsets, p->block_offsets, place, 1, column);
    uint32_t *words = (uint32_t *)(stripe + c->codes_start) + column;
    for (int64_t i = start; i < least(padded, start + STRIPE); i += CHUNK, words += c->bits * PAIR) {
        const uint8_t *codes = (const uint8_t *)p->rows + index * padded + i;
        if (by_integers(m)) {
            BY_INTEGER_TYPE(m->type, pack_planes(words, codes, code_bits(type)))
            continue;
        }
#define PACK(type) case type: pack_chunk(words, codes, type); break;
        switch (m->type) { EACH_CODE_TYPE(PACK) }
#undef PACK
    }
}

// A stripe at a time, so that the part of the panel that is being written stays in the cache.
static void pack_panel(const void *context, int64_t item, Worker *worker) {
    const Packing *p = context;
    const Matrix *m = p->matrix;
    const int64_t width = outputs_per_panel(m), panel = p->first / width + item;
    const int64_t end = least(p->first + p->count, (panel + 1) * width);
    for (int64_t start = 0; start < m->inputs; start += STRIPE) {
        for (int64_t output = greatest(p->first, panel * width); output < end; output++) {
            (is_coded(m) ? pack_codes : pack_floats)(p, (char *)weights_at(m, panel, 0), output - p->first,
                                                     output - panel * width + p->half * LANES, start);
        }
    }
}

// The panels start as zeros. With 0 `threads`, the caller does the work alone, and so need not wait
// for a step to leave the pool.
void pack_rows(int64_t threads, const Packing *p) {
    const int64_t width = outputs_per_panel(p->matrix);
    const int64_t panels = parts(p->first + p->count, width) - p->first / width;
    if (threads) run_loop(threads, panels, pack_panel, p);
    for (int64_t i = 0; !threads && i < panels; i++) pack_panel(p, i, NULL);
}

// Up to a stripe of row `output` of a matrix that is not gated, from the stripe at input `first`.
static void read_row(const Matrix *m, int64_t output, int64_t first, int64_t count, float to[STRIPE]) {
    const char *weights = weights_at(m, output / PAIR, first / CHUNK);
    const int half = output % PAIR / LANES, lane = output % LANES;
    if (by_integers(m)) {
        _Alignas(64) Groups groups;
        read_groups(&m->coding, weights, groups);
        for (int64_t i = 0; i < count; i++) to[i] = weights_of_input(m, weights, groups, i, half)[lane];
        return;
    }
    if (is_coded(m)) {
        static const float no_rows[UNPACKING_ROWS * CHUNK];
        vec unpacked[STRIPE][2], sums[UNPACKING_ROWS][2];
        const Tile tile = {no_rows, weights, parts(count, CHUNK), .sums = sums, .widened = unpacked[0]};
        unpacking_tile(m, &tile, 0);
        for (int64_t i = 0; i < count; i++) to[i] = unpacked[i][half][lane];
        return;
    }
    for (int64_t i = 0; i < count; i += 2, weights += 2 * PAIR * number_bytes(m->type)) {
        to[i] = load_weights(weights, 0, half, m->type)[lane];
        to[i + 1] = load_weights(weights, 1, half, m->type)[lane];
    }
}
