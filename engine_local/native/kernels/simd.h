// Vectors as wide as the target has, in the vector extensions of GCC and Clang.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define PAIR (2 * LANES)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec value) { *(vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
INLINE vec larger(vec a, vec b) { return choose(b > a, b, a); }

// The first `count` floats, and `filler` in the other lanes.
INLINE vec load_some(const float *from, int64_t count, float filler) {
    if (count >= LANES) return load(from);
    vec some = splat(filler);
    for (int lane = 0; lane < count; lane++) some[lane] = from[lane];
    return some;
}

typedef float quad __attribute__((vector_size(16)));
typedef union {
    vec whole;
    quad quads[LANES / 4];
} split;

INLINE float sum_of(vec value) {
    split all = {value};
    quad sum = all.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += all.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float max_of(vec value) {
    float most = value[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = value[lane] > most ? value[lane] : most;
    return most;
}

// e to the x, to float32's precision. NaN stays NaN. Below -80 it is 0, which keeps slow
// subnormal numbers out of later products; above 88 it stops growing.
INLINE vec exponential(vec x) {
    const float round_off = 12582912.0f;  // adding 1.5 * 2^23 leaves an integer in the low bits
    x = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = x * 1.44269504f + round_off, twos = shifted - round_off;
    // ln 2 in two parts, the first of which multiplies exactly.
    vec r = x - twos * 0.693145751953125f - twos * 1.42860682e-6f;
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < -80.0f, splat(0), series * power);
}
