// Tiles that multiply codes of up to 6 bits as integers, for AMD's processors with AVX512-VNNI.
//
// A weight is level * scale + offset, where its level is its code or an entry of a table. pieces.h
// turns each run of activations into integers, with a high and a low part. Integer sums are exact
// in any order, and only a run's total is rounded to float32. So one row and many give the same
// bits by different means.
//
// One instruction multiplies four lows by their levels, and another two highs by 256 times theirs.
// These processors add on other units than they multiply on, so a tile pairs the highs, by
// Winograd's identity:
//
//     x1 * w1 + x2 * w2 = (x1 + w2) * (x2 + w1) - x1 * x2 - w1 * w2
//
// Here x is a high and w is 256 times a level. The last two terms are known for each row and for
// each output, and a sum starts from them. It may wrap around on the way.
//
// A chunk's codes lie in planes of 4, 2 and 1 of their bits. A byte of a plane has those bits of
// every fourth input, so that a shift and a mask give four neighbouring inputs, a byte for each.
//
// Where the target lacks an instruction, plain C stands in for it, so that tests anywhere can run
// this code by building with -DCODE_ARITHMETIC=BY_INTEGERS.
#pragma once

#include "codes.h"
#include "pieces.h"

#define INTEGER_ROWS 8

#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

#if defined(CODE_ARITHMETIC)
#define HAS_INTEGERS (CODE_ARITHMETIC == BY_INTEGERS)
#else
#define HAS_INTEGERS HAS_VNNI
#endif

// The fastest way here, for codes of up to 6 bits. Intel's processors add on the units that multiply.
int64_t code_arithmetic(void) {
#if defined(CODE_ARITHMETIC)
    return CODE_ARITHMETIC;
#elif HAS_VNNI
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") ? BY_INTEGERS : IN_FLOAT32;
#else
    return IN_FLOAT32;
#endif
}

// Where it is always false, the compiler skips this file's code.
INLINE int by_integers(const Matrix *m) { return HAS_INTEGERS && m->arithmetic == BY_INTEGERS; }

// What a run's weights have in common, for each half of a panel.
typedef struct {
    uvec pairs[2];  // the sum of w1 * w2
    vec scale[2], middle_weight[2];
} RunWeights;

// One stripe of a panel, unpacked.
typedef struct {
    uvec levels[STRIPE / 4][2];
    RunWeights runs[STRIPE / PIECE];  // by the first piece of each
} Levels;

typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

#if HAS_VNNI
// In assembly for the same reason as `accumulate`.
INLINE uvec add_half_products(uvec sum, uvec a, uvec b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
INLINE uvec add_byte_products(uvec sum, uvec levels, uvec signed_bytes) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(signed_bytes));
    return sum;
}
#else
INLINE uvec signed_field(uvec words, int first, int bits) {
    return (uvec)((ivec)(words << (32 - first - bits)) >> (32 - bits));
}
static uvec add_half_products(uvec sum, uvec a, uvec b) {
    for (int i = 0; i < 32; i += 16) sum += signed_field(a, i, 16) * signed_field(b, i, 16);
    return sum;
}
static uvec add_byte_products(uvec sum, uvec levels, uvec signed_bytes) {
    for (int i = 0; i < 32; i += 8) sum += (levels >> i & 255) * signed_field(signed_bytes, i, 8);
    return sum;
}
#endif

INLINE uvec add_halves(uvec a, uvec b) { return (uvec)((halves)a + (halves)b); }
// 256 times the levels in the even or the odd bytes.
INLINE uvec levels_for_highs(uvec levels, const int odd) {
    return odd ? levels & 0xFF00FF00 : (uvec)((halves)levels << 8);
}

// Whether the middle level stands for a weight of 0 in every group, which saves a multiplication.
INLINE int is_centred(const Matrix *m) {
    return m->coding.offsets.type == ABSENT && m->coding.zero == middle_level(m);
}

INLINE vec middle_weight_of(const Group *group, vec middle, int half) {
    return multiply_add(middle, group->scale[half], group->offset[half]);
}

INLINE vec add_run(vec total, uvec sum, const Piece *run, vec scale, vec middle_weight, int centred) {
    if (!centred) total = multiply_add(splat(run->sum), middle_weight, total);
    return multiply_add(as_floats(sum) * run->scale, scale, total);
}

INLINE uvec splat_word(const void *from) { return *(const uint32_t *)from + (uvec){0}; }

// Runs `statement` with `type` as a constant.
#define BY_INTEGER_TYPE(value, statement)                                   \
    switch (value) {                                                        \
        NUMBER_CASE(CODES_2, statement) NUMBER_CASE(CODES_3, statement)     \
        NUMBER_CASE(CODES_4, statement) NUMBER_CASE(CODES_5, statement)     \
        NUMBER_CASE(CODES_6, statement) NUMBER_CASE(BYTE_LEVELS, statement) \
    }

INLINE uint32_t low_bits_of_each_byte(int width) { return 0x01010101u * ((1 << width) - 1); }

// Runs `statement` for each plane, with its `width` and the number of the code's bits `below` it.
// Its words follow those of the planes before.
#define EACH_PLANE(bits, statement)                                                     \
    UNROLLED for (int width = 4, below = 0; width; below += (bits) & width, width /= 2) { \
        if ((bits) & width) statement;                                                  \
    }

// Inputs 4 * quad to 4 * quad + 3 of a chunk, for the half of a panel that has every other vector.
INLINE uvec four_levels(const Coding *c, const uvec *words, const int quad, const int type) {
    uvec codes = {0};
    EACH_PLANE(code_bits(type), {
        const uvec word = words[2 * (below + quad * width / 8)];
        const int shift = quad * width % 8 - below;
        codes |= (shift < 0 ? word << -shift : word >> shift) & low_bits_of_each_byte(width) << below;
    })
    return type == BYTE_LEVELS ? look_up_bytes(c->levels, codes) : codes;
}

// The weights of input `i` of a stripe, for half a panel. It is slow, since no type is a constant.
static vec weights_of_input(const Matrix *m, const char *stripe, const Groups groups, int64_t i, int half) {
    const uvec *words = (const uvec *)(stripe + m->coding.codes_start) + i / CHUNK * 2 * m->coding.bits;
    const uvec levels = four_levels(&m->coding, words + half, i % CHUNK / 4, m->type) >> i % 4 * 8 & 255;
    const Group *group = &groups[i >> m->coding.group_shift];
    return multiply_add(as_floats(levels), group->scale[half], group->offset[half]);
}

static void add_outliers(const Matrix *m, int64_t panel, const Outliers *outliers, vec totals[2]) {
    for (int32_t n = 0; n < outliers->count; n++) {
        const int64_t column = outliers->columns[n];
        const char *stripe = weights_at(m, panel, column / STRIPE * STRIPE_CHUNKS);
        _Alignas(64) Groups groups;
        read_groups(&m->coding, stripe, groups);
        for (int half = 0; half < 2; half++) {
            const vec weights = weights_of_input(m, stripe, groups, column % STRIPE, half);
            totals[half] = multiply_add(splat(outliers->values[n]), weights, totals[half]);
        }
    }
}

INLINE void unpack_levels(const Matrix *m, const char *stripe, int64_t chunks, Levels *to, const int type) {
    const uvec *words = (const uvec *)(stripe + m->coding.codes_start);
    const int pieces = pieces_in_run(m);
    ROLLED for (int64_t chunk = 0; chunk < chunks; chunk++, words += 2 * code_bits(type)) {
        uvec(*levels)[2] = to->levels + chunk * CHUNK / 4;
        UNROLLED for (int h = 0; h < 2; h++) {
            uvec quads[CHUNK / 4], pairs[2] = {0};
            UNROLLED for (int q = 0; q < CHUNK / 4; q++) {
                levels[q][h] = quads[q] = four_levels(&m->coding, words + h, q, type);
                if (q % 4 >= 2) pairs[q / 4] = add_byte_products(pairs[q / 4], quads[q - 2], quads[q]);
            }
            if (pieces == 2) pairs[0] += pairs[1];
            UNROLLED for (int p = 0; p < 2; p++) to->runs[2 * chunk + p].pairs[h] = pairs[p] << 16;
        }
    }
}

static void unpack_stripe(const Matrix *m, const char *stripe, int64_t chunks, Levels *to) {
    _Alignas(64) Groups groups;
    read_groups(&m->coding, stripe, groups);
    const vec middle = splat(middle_level(m));
    const int64_t pieces = pieces_in_run(m), shift = m->coding.group_shift;
    ROLLED for (int64_t piece = 0; piece < 2 * chunks; piece += pieces) {
        const Group *group = &groups[piece * PIECE >> shift];
        UNROLLED for (int h = 0; h < 2; h++) {
            to->runs[piece].scale[h] = group->scale[h];
            to->runs[piece].middle_weight[h] = middle_weight_of(group, middle, h);
        }
    }
    BY_INTEGER_TYPE(m->type, unpack_levels(m, stripe, chunks, to, type))
}

INLINE void add_run_to_rows(vec (*totals)[2], uvec (*sums)[2], const Piece *first, const RunWeights run,
                            const int rows, const int centred) {
    UNROLLED for (int r = 0; r < rows; r++) {
        const Piece own = first[r];
        UNROLLED for (int h = 0; h < 2; h++) {
            totals[r][h] =
                add_run(totals[r][h], sums[r][h], &own, run.scale[h], run.middle_weight[h], centred);
        }
    }
}

// Adds one piece of each row. Inputs are paired with those half a piece further on.
INLINE void multiply_piece(uvec (*sums)[2], const Piece *in, const uvec (*levels)[2], const int rows) {
    UNROLLED for (int word = 0; word < 4; word++) {
        const int quad = word / 2, odd = word % 2;
        uvec w1[2], w2[2], for_lows[2];
        UNROLLED for (int h = 0; h < 2; h++) {
            w1[h] = levels_for_highs(levels[quad][h], odd);
            w2[h] = levels_for_highs(levels[quad + 2][h], odd);
            for_lows[h] = levels[quad + 2 * odd][h];
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const uvec x1 = splat_word(in[r].high + 2 * word);
            const uvec x2 = splat_word(in[r].high + 2 * word + PIECE / 2);
            UNROLLED for (int h = 0; h < 2; h++) {
                sums[r][h] = add_half_products(sums[r][h], add_halves(x1, w2[h]), add_halves(x2, w1[h]));
            }
            // Of another row, which need not wait for the sums above.
            const int other = (r + rows / 2) % rows;
            const uvec lows = splat_word(in[other].low + 4 * (quad + 2 * odd));
            UNROLLED for (int h = 0; h < 2; h++) {
                sums[other][h] = add_byte_products(sums[other][h], for_lows[h], lows);
            }
        }
    }
}

// Up to a stripe. The tile's weights are `Levels`.
INLINE void integer_tile(const Tile *t, int centred, const int pieces, const int rows) {
    const Piece *in = t->rows;
    const Levels *stripe = (const Levels *)t->weights;
    const char *ahead = t->ahead;
    const int64_t pace = t->pace * PIECE / 2, end = t->chunks * CHUNK / PIECE;
    vec(*totals)[2] = t->sums;
    if (!t->continues) memset(totals, 0, rows * sizeof *totals);
    ROLLED for (int64_t piece = 0; piece < end; piece += pieces, in += pieces * rows) {
        const RunWeights *run = &stripe->runs[piece];
        uvec sums[INTEGER_ROWS][2];
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int h = 0; h < 2; h++) sums[r][h] = in[r].paired_start - run->pairs[h];
        }
        UNROLLED for (int p = 0; p < pieces; p++, ahead += pace) {
            fetch_ahead(ahead, 6 * 64);
            multiply_piece(sums, in + p * rows, stripe->levels + (piece + p) * PIECE / 4, rows);
        }
        __asm__ volatile("" ::: "memory");  // or GCC loads the totals early, and spills sums
        if (centred) add_run_to_rows(totals, sums, in, *run, rows, 1);
        else add_run_to_rows(totals, sums, in, *run, rows, 0);
    }
}

#define EACH_INTEGER_TILE(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8)
#define DEFINE_INTEGER_TILE(rows)                                           \
    static void integers_##rows(const Matrix *m, const Tile *t) {           \
        if (pieces_in_run(m) == 1) integer_tile(t, is_centred(m), 1, rows); \
        else integer_tile(t, is_centred(m), 2, rows);                       \
    }
#define NAME_INTEGER_TILE(rows) integers_##rows,
EACH_INTEGER_TILE(DEFINE_INTEGER_TILE)
static void (*const INTEGER_TILES[])(const Matrix *, const Tile *) = {EACH_INTEGER_TILE(NAME_INTEGER_TILE)};

// One row times a stripe of some panels. It unpacks in registers and pairs nothing.
INLINE void integer_row(const Matrix *m, const Stripes *s, const int type) {
    const int pieces = pieces_in_run(m), centred = is_centred(m);
    const int64_t shift = m->coding.group_shift;
    const vec middle = splat(middle_level(m));
    const Piece *in = (const Piece *)s->rows;
    ROLLED for (int64_t chunk = 0; chunk < s->chunks; chunk++, in += 2) {
        UNROLLED for (int k = 0; k < CODED_PANELS_AT_ONCE; k++) {
            const uvec *words = (const uvec *)s->codes[k] + chunk * 2 * code_bits(type);
            uvec sums[2][3] = {0};
            fetch_ahead((const char *)words + BYTES_AHEAD, 2 * code_bits(type) * sizeof(vec));
            UNROLLED for (int p = 0; p < 2; p++) {
                UNROLLED for (int q = 0; q < PIECE / 4; q++) {
                    UNROLLED for (int h = 0; h < 2; h++) {
                        const uvec levels = four_levels(&m->coding, words + h, p * PIECE / 4 + q, type);
                        UNROLLED for (int odd = 0; odd < 2; odd++) {
                            const uvec high = splat_word(in[p].high + 4 * q + 2 * odd);
                            const uvec weights = levels_for_highs(levels, odd);
                            sums[h][odd] = add_half_products(sums[h][odd], weights, high);
                        }
                        sums[h][2] = add_byte_products(sums[h][2], levels, splat_word(in[p].low + 4 * q));
                    }
                }
                if (p == 0 && pieces == 2) continue;
                const Piece *run = in + p + 1 - pieces;
                const Group *group = &s->groups[k][(2 * chunk + p) * PIECE >> shift];
                UNROLLED for (int h = 0; h < 2; h++) {
                    const uvec sum = sums[h][0] + sums[h][1] + sums[h][2] + run->start;
                    const vec middle_weight = middle_weight_of(group, middle, h);
                    s->sums[k][h] = add_run(s->sums[k][h], sum, run, group->scale[h], middle_weight, centred);
                    sums[h][0] = sums[h][1] = sums[h][2] = (uvec){0};
                }
            }
        }
    }
}

static void row_by_integers(const Matrix *m, const Stripes *s) {
    BY_INTEGER_TYPE(m->type, integer_row(m, s, type))
}
