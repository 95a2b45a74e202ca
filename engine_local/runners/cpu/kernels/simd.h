// Vectors as wide as the target has, in the vector extensions of GCC and Clang.
//
// The compiler is told not to fuse a multiplication with an addition, since it might do so in one
// copy of a loop and not in another. Where one is wanted, `multiply_add` asks for it.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define MIDDLES_SWAPPED 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15
#elif defined(__AVX__)
#define LANES 8
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define MIDDLES_SWAPPED 0, 2, 1, 3, 4, 6, 5, 7
#else
#define LANES 4
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#define MIDDLES_SWAPPED 0, 2, 1, 3
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define PAIR (2 * LANES)
#define INLINE static inline __attribute__((always_inline))

#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (ivec){order})
#endif

// Has the compiler finish `value` here, and read memory anew after it. It would otherwise run loads
// far ahead, which spills registers and bunches the prefetches.
#if defined(__AVX512VL__) || (defined(__AVX2__) && LANES == 8)
#define KEEP_HERE(value) __asm__ volatile("" : "+v"(value)::"memory")
#else
#define KEEP_HERE(value)
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t half_vec __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint8_t byte_vec __attribute__((vector_size(LANES), aligned(1)));

int64_t lanes(void) { return LANES; }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
// Counts fit in 32 bits, and older processors divide those three times as fast.
INLINE int64_t quotient(uint32_t size, uint32_t part) { return size / part; }
INLINE int64_t parts(int64_t size, int64_t part) { return quotient(size + part - 1, part); }
INLINE int64_t round_up(int64_t size, int64_t part) { return parts(size, part) * part; }

INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec value) { *(vec *)to = value; }
INLINE uvec load_words(const char *from) {
    uvec words;
    memcpy(&words, from, sizeof words);
    return words;
}
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec *)numbers;
}

// Where either is NaN, both of these give `a`.
INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(b, a);
#elif defined(__AVX__)
    return _mm256_max_ps(b, a);
#else
    return choose(b > a, b, a);
#endif
}

INLINE vec smaller(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(b, a);
#elif defined(__AVX__)
    return _mm256_min_ps(b, a);
#else
    return choose(b < a, b, a);
#endif
}

INLINE vec multiply_add(vec a, vec b, vec addend) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, addend);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, addend);
#elif defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)addend, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + addend;
#endif
}

// The first `count` floats, and `filler` in the other lanes.
INLINE vec load_some(const float *from, int64_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
#if defined(__AVX512F__)
    return _mm512_mask_loadu_ps(splat(filler), (1 << greatest(count, 0)) - 1, from);
#else
    float some[LANES];
    ROLLED for (int lane = 0; lane < LANES; lane++) some[lane] = lane < count ? from[lane] : filler;
    return load(some);
#endif
}

INLINE void store_some(float *to, int64_t count, vec value) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, value);
    } else if (count > 0) {
        vec copy = value;
        memcpy(to, &copy, count * sizeof(float));
    }
}

INLINE float sum_of(vec value) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        value = SHUFFLE(value, value, FIRST_HALVES) + SHUFFLE(value, value, SECOND_HALVES);
    }
    return value[0];
}

INLINE float max_of(vec value) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(value);
#else
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        value = larger(SHUFFLE(value, value, FIRST_HALVES), SHUFFLE(value, value, SECOND_HALVES));
    }
    return value[0];
#endif
}

INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        vec next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], FIRST_HALVES);
            next[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], SECOND_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

INLINE vec load_float16(const void *from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(__aarch64__)
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    uvec bits = __builtin_convertvector(*(const half_vec *)from, uvec), size = bits & 0x7FFF;
    vec normal = (vec)((size << 13) + ((127 - 15) << 23));
    vec tiny = __builtin_convertvector((ivec)size, vec) * 0x1p-24f;
    vec value = choose(size < 0x400, tiny, normal);
    value = choose(size >= 0x7C00, (vec)((uvec)normal | 0x7F800000), value);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
#endif
}

// LANES bytes, each in a lane of its own.
INLINE uvec load_bytes(const void *from) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32(_mm256_cvtepu8_epi16(_mm_loadu_si128(from)));
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#elif defined(__aarch64__)
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (uvec)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
#else
    return __builtin_convertvector(*(const byte_vec *)from, uvec);
#endif
}

// For each byte of `indices`, that entry of a table of 16 bytes.
INLINE uvec look_up_bytes(const uint8_t *table, uvec indices) {
#if defined(__AVX512BW__)
    const __m512i four_times = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (uvec)_mm512_shuffle_epi8(four_times, (__m512i)indices);
#elif defined(__AVX2__) && LANES == 8
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(twice, (__m256i)indices);
#elif defined(__aarch64__)
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    uint8_t *bytes = (uint8_t *)&indices;
    ROLLED for (size_t i = 0; i < sizeof indices; i++) bytes[i] = table[bytes[i]];
    return indices;
#endif
}

// For the low 4 bits of each lane, that entry of a table of 16 floats.
INLINE vec look_up_floats(const float *table, uvec indices) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)indices, load(table));
#elif defined(__AVX2__)
    const vec low = _mm256_permutevar8x32_ps(load(table), (__m256i)indices);
    const vec high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)indices);
    return _mm256_blendv_ps(low, high, (__m256)(indices << 28));
#elif defined(__aarch64__)
    const uvec bytes = (indices & 15) * 0x04040404 + 0x03020100;
    return (vec)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
#else
    vec found;
    ROLLED for (int lane = 0; lane < LANES; lane++) found[lane] = table[indices[lane] & 15];
    return found;
#endif
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    vec sum = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        sum = multiply_add(load_some(a + i, size - i, 0), load_some(b + i, size - i, 0), sum);
    }
    return sum_of(sum);
}
