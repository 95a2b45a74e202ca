// Quantised matrices, whose weights are unpacked only while they are being multiplied.
//
// A weight is level * scale + offset, in one fused multiply-add. That is the float32 that the
// format's own library gives, so a product has the same bits as one with the unpacked matrix.
//
// A panel is cut into stripes of STRIPE inputs. A stripe starts with its scales and offsets, and
// then has its codes chunk by chunk. With b bits, one output's chunk is b words. A word holds as
// many whole codes as fit. With 3, 5 or 6 bits, that leaves the top two bits of each word, and
// those together hold the chunk's last two codes.
//
// Shifts compete with multiplications for the processor's units. So one shift serves two codes:
// the second is masked where it lies, which makes it 2^b times too large, and its scale is that
// much smaller.
#pragma once

#include "scales.h"
#include "tiles.h"

#define CODED_PANELS_AT_ONCE 2
#define UNPACKING_ROWS 4
#define BYTES_AHEAD (LANES == 16 ? 4096 : 1024)

INLINE int code_bits(const int type) {
    static const int bits[] = {[CODES_2] = 2, [CODES_3] = 3, [CODES_4] = 4, [CODES_5] = 5,
                               [CODES_6] = 6, [CODES_8] = 8, [FLOAT8] = 8,
                               [BYTE_LEVELS] = 4, [FLOAT_LEVELS] = 4};
    return bits[type];
}

// A word of BYTE_LEVELS gives two words of bytes: one from its low nibbles, and one from its high.
INLINE int level_bits(const int type) { return type == BYTE_LEVELS ? 8 : code_bits(type); }

// One of the two codes that lie in the spare bits of a chunk's words.
INLINE uvec spare_code(const uvec *words, const int which, const int bits) {
    uvec code = {0};
    UNROLLED for (int w = which * bits / 2; w <= ((which + 1) * bits - 1) / 2; w++) {
        const int place = 2 * w - which * bits;  // of this word's two bits, in the code
        code |= words[2 * w] >> (30 - place) & ((3u << (place + 1) >> 1) & ((1u << bits) - 1));
    }
    return code;
}

// Input `i` of a chunk, for half a panel, whose words are every other vector. For an odd place in
// a word, the code is 2^bits times too large. It must be called for each input in turn, with the
// same `word`, which holds the codes to come. If it `rereads`, that needs no register.
INLINE uvec next_code(const Coding *c, const uvec *words, uvec *word, const int i, const int type,
                      const int rereads) {
    const int bits = level_bits(type), place = i % (32 / bits), pair = place / 2 * 2 * bits;
    const int starts_pair = place % 2 == 0;
    if (type == BYTE_LEVELS && place == 0) {
        *word = look_up_bytes(c->levels, words[i / 8 * 2] >> i % 8 & 0x0F0F0F0F);
    } else if (type != BYTE_LEVELS && pair % 8 == 0 && (starts_pair || (rereads && bits % 4 == 0))) {
        // A load from a little further on saves the shift.
        *word = load_words((const char *)(words + i / (32 / bits) * 2) + pair / 8);
    } else if (starts_pair) {
        *word >>= 2 * bits;
    }
    if (!rereads) KEEP_HERE(*word);
    return *word & ((1u << bits) - 1) << place % 2 * bits;
}

// As `next_code`, but it gives the weights.
INLINE vec next_weights(const Coding *c, const uvec *words, uvec *word, const int i, const Group *group,
                        vec offset, vec levels, const int half, const int type, const int rereads) {
    const int bits = level_bits(type), whole = 32 / bits, place = i % whole;
    const vec *scale = &group->scale[half];
    vec level;
    words += half;
    if (i >= whole * bits) {
        level = as_floats(spare_code(words, i - whole * bits, bits));
    } else if (type == FLOAT8) {
        level = from_float8(load_words((const char *)(words + i / whole * 2) + place - 3));
    } else if (LANES == 16 && bits == 4) {
        // AVX-512 looks a code up in one instruction, where masking and converting it take two.
        if (place % 2 == 0) *word = load_words((const char *)(words + i / whole * 2) + place / 2);
        level = look_up_floats((const float *)&levels, *word >> place % 2 * 4);
    } else if (type == FLOAT_LEVELS) {
        level = look_up_floats(c->levels, words[i / whole * 2] >> 4 * place);
    } else {
        level = as_floats(next_code(c, words, word, i, type, rereads));
        if (place % 2) scale = &group->small_scale[half];
    }
    return multiply_add(level, *scale, offset);
}

// One stripe of some panels, and the rows that multiply it.
typedef struct {
    _Alignas(64) Groups groups[CODED_PANELS_AT_ONCE];
    const char *codes[CODED_PANELS_AT_ONCE];
    const Coding *coding;
    int64_t chunks;
    const float *rows;
    int64_t row_step;  // from one chunk of the rows to the next
    vec (*sums)[2];    // by row, or by panel
    vec (*widened)[2];
} Stripes;

// Unpacks the weights in registers. With several `rows`, it also leaves them in `widened`.
// Each sum waits for the one before, so the halves of the panels take turns, input by input.
INLINE void multiply_codes(const Stripes *s, const int rows, const int panels, const int type) {
    const Coding *c = s->coding;
    const int64_t shift = c->group_shift, row_step = s->row_step, end = s->chunks * CHUNK;
    const float *in = s->rows;
    const uvec *words[CODED_PANELS_AT_ONCE];
    vec sums[UNPACKING_ROWS][2], offsets[CODED_PANELS_AT_ONCE][2], (*widened)[2] = s->widened;
    uvec word[CODED_PANELS_AT_ONCE][2];
    // AVX-512 has registers enough for the scales, and for the levels of 4-bit codes.
    Group copies[CODED_PANELS_AT_ONCE];
    const vec levels = type == FLOAT_LEVELS ? load(c->levels) : as_floats((uvec)lane_numbers());
    UNROLLED for (int k = 0; k < panels; k++) words[k] = (const uvec *)s->codes[k];
    UNROLLED for (int n = 0; n < rows * panels; n++) sums[n][0] = s->sums[n][0], sums[n][1] = s->sums[n][1];
    ROLLED for (int64_t first = 0; first < end; first += CHUNK, in += row_step) {
        UNROLLED for (int i = 0; i < CHUNK; i++) {
            const vec lone_input = splat(in[i]);
            UNROLLED for (int k = 0; k < panels; k++) {
                const Group *group = &s->groups[k][(first + (i & -LEAST_GROUP)) >> shift];
                if (LANES == 16 && i % LEAST_GROUP == 0) {
                    UNROLLED for (int h = 0; h < 2; h++) {
                        copies[k].scale[h] = group->scale[h], copies[k].offset[h] = group->offset[h];
                        copies[k].small_scale[h] = group->small_scale[h];
                    }
                }
                if (LANES == 16) group = &copies[k];
                if (i % 4 == 0 && i / 4 < code_bits(type)) {
                    fetch_ahead((const char *)(words[k] + i / 2) + BYTES_AHEAD, 2 * sizeof(vec));
                }
                vec weights[2];
                UNROLLED for (int h = 0; h < 2; h++) {
                    if (i % LEAST_GROUP == 0) offsets[k][h] = group->offset[h];
                    weights[h] = next_weights(c, words[k], &word[k][h], i, group, offsets[k][h], levels, h,
                                              type, rows > 1);
                    if (rows > 1) widened[first + i][h] = weights[h];
                    else sums[k][h] = accumulate(lone_input, weights[h], sums[k][h]);
                    if (rows == 1) KEEP_HERE(sums[k][h]);
                }
                UNROLLED for (int r = 0; rows > 1 && r < rows; r++) {
                    const vec input = splat(in[r * CHUNK + i]);
                    UNROLLED for (int h = 0; h < 2; h++) {
                        sums[r][h] = accumulate(input, weights[h], sums[r][h]);
                        KEEP_HERE(sums[r][h]);
                    }
                }
            }
        }
        UNROLLED for (int k = 0; k < panels; k++) words[k] += 2 * code_bits(type);
    }
    UNROLLED for (int n = 0; n < rows * panels; n++) s->sums[n][0] = sums[n][0], s->sums[n][1] = sums[n][1];
}

#define EACH_CODE_TYPE(f)                                                     \
    f(CODES_2) f(CODES_3) f(CODES_4) f(CODES_5) f(CODES_6) f(CODES_8) f(FLOAT8) \
    f(BYTE_LEVELS) f(FLOAT_LEVELS)

#define DEFINE_CODE_FUNCTIONS(type)                                                                \
    static void row_##type(const Stripes *s) { multiply_codes(s, 1, CODED_PANELS_AT_ONCE, type); } \
    static void tile_##type(const Stripes *s) { multiply_codes(s, UNPACKING_ROWS, 1, type); }
#define NAME_CODE_FUNCTIONS(type) [type] = {row_##type, tile_##type},

EACH_CODE_TYPE(DEFINE_CODE_FUNCTIONS)

static const struct {
    void (*row)(const Stripes *), (*tile)(const Stripes *);
} CODE_FUNCTIONS[] = {EACH_CODE_TYPE(NAME_CODE_FUNCTIONS)};

INLINE void open_stripe(Stripes *s, int panel, const char *stripe) {
    const int64_t codes_start = s->coding->codes_start;
    for (int64_t at = 0; at < codes_start; at += 64) fetch_ahead(stripe + BYTES_AHEAD + at, 64);
    read_groups(s->coding, stripe, s->groups[panel]);
    s->codes[panel] = stripe + codes_start;
}

// The first tile of a stretch, which leaves the weights widened for the others. It always computes
// UNPACKING_ROWS sums. If it has fewer `rows`, nobody reads the rest.
static void unpacking_tile(const Matrix *m, const Tile *t, int64_t rows) {
    Stripes s;
    s.coding = &m->coding, s.row_step = rows * CHUNK, s.sums = t->sums;
    if (!t->continues) memset(t->sums, 0, UNPACKING_ROWS * sizeof *t->sums);
    for (int64_t chunk = 0; chunk < t->chunks; chunk += STRIPE_CHUNKS) {
        open_stripe(&s, 0, t->weights + bytes_before(m, chunk));
        s.chunks = least(t->chunks - chunk, STRIPE_CHUNKS);
        s.rows = (const float *)t->rows + chunk * s.row_step;
        s.widened = (vec(*)[2])t->widened + chunk * CHUNK;
        CODE_FUNCTIONS[m->type].tile(&s);
    }
}
