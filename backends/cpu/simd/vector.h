/* One vector of the instruction set being compiled for, and what C has no operator for. */
#ifndef GX_BACKENDS_CPU_SIMD_VECTOR_H
#define GX_BACKENDS_CPU_SIMD_VECTOR_H

#include "backends/cpu/simd/simd.h"

#include <math.h>
#include <string.h>

/* The build names the path. A compiler's own target does not widen the portable one. */
#if defined(GX_CPU_AVX512)
#define WIDTH INT64_C(16)
#define NATIVE(name) _mm512_##name
typedef long long native_integers __attribute__((vector_size(64)));
#elif defined(GX_CPU_AVX2)
#define WIDTH INT64_C(8)
#define NATIVE(name) _mm256_##name
typedef long long native_integers __attribute__((vector_size(32)));
#else
#define WIDTH INT64_C(4)
#endif

#if defined(GX_CPU_AVX512) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef NATIVE
#include <immintrin.h>
#endif

/* The width of a panel of weights: a tile's sums fill three quarters of the registers. */
#define PANEL_VECTORS (REGISTERS / INT64_C(8))

#ifndef GX_CPU_PATH
#define GX_CPU_PATH portable
#endif
#define JOINED(first, second) first##_##second
#define EXPANDED(first, second) JOINED(first, second)
#define OF_THIS_PATH(name) EXPANDED(name, GX_CPU_PATH)

/* Sanitized builds would take minutes over the copies that inlining and unrolling make. */
#ifdef GX_CPU_COMPACT
#define GX_INLINE static inline
#define UNROLLED
#else
#define GX_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#define VECTOR_OF(type)                                                                            \
    type __attribute__((vector_size(sizeof(type) * WIDTH), aligned(1), may_alias))
typedef VECTOR_OF(float) vector;
typedef VECTOR_OF(int32_t) integers; /* comparisons give these: all ones, or zero */
typedef VECTOR_OF(uint32_t) words;
typedef VECTOR_OF(uint16_t) halves;

GX_INLINE vector splat(float value) {
    return value - (vector){0};
}

GX_INLINE words splat_word(const void *address) {
    uint32_t word = 0;
    memcpy(&word, address, sizeof(word));
    return word + (words){0};
}

GX_INLINE vector choose(integers mask, vector then, vector otherwise) {
    return (vector)((mask & (integers)then) | (~mask & (integers)otherwise));
}

GX_INLINE vector to_floats(integers value) {
    return __builtin_convertvector(value, vector);
}

GX_INLINE integers to_integers(vector value) {
    return __builtin_convertvector(value, integers);
}

GX_INLINE vector magnitude(vector value) {
    return (vector)((words)value & 0x7fffffffU);
}

/* For a `size` that is not negative. */
GX_INLINE vector with_sign_of(vector size, vector source) {
    return (vector)((words)size | ((words)source & 0x80000000U));
}

GX_INLINE integers lane_numbers(void) {
    static const int32_t numbers[GX_CPU_VECTOR] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                   8, 9, 10, 11, 12, 13, 14, 15};
    return *(const integers *)numbers;
}

/* A mask of the first `count` lanes, from 0 to all. */
GX_INLINE integers first_lanes(int64_t count) {
    return lane_numbers() < (int32_t)count;
}

/* Writes fewer lanes than all. */
GX_INLINE void store_first(float *to, vector value, int64_t count) {
#if defined(GX_CPU_AVX512)
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), value);
#elif defined(GX_CPU_AVX2)
    _mm256_maskstore_ps(to, (native_integers)first_lanes(count), value);
#else
    memcpy(to, &value, (size_t)count * sizeof(float));
#endif
}

/* x86 compilers would otherwise read it from memory again at each use. */
#ifdef NATIVE
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value) (void)(value)
#endif

#define DEFINE_BY_LANE(name, function)                                                             \
    GX_INLINE vector name(vector value) {                                                          \
        for (int64_t lane = 0; lane < WIDTH; lane++)                                               \
            value[lane] = function(value[lane]);                                                   \
        return value;                                                                              \
    }

/* `lesser` and `greater` give `right` if either is NaN. */
#ifdef NATIVE
GX_INLINE vector lesser(vector left, vector right) {
    return NATIVE(min_ps)(left, right);
}

GX_INLINE vector greater(vector left, vector right) {
    return NATIVE(max_ps)(left, right);
}

GX_INLINE vector square_root(vector value) {
    return NATIVE(sqrt_ps)(value);
}

GX_INLINE vector round_down(vector value) {
    return NATIVE(floor_ps)(value);
}

GX_INLINE vector from_halves(halves value) {
    typedef long long packed __attribute__((vector_size(2 * WIDTH)));
    return NATIVE(cvtph_ps)((packed)value);
}

GX_INLINE halves to_halves(vector value) {
    return (halves)NATIVE(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT);
}
#else
GX_INLINE vector lesser(vector left, vector right) {
    return choose(left < right, left, right);
}

GX_INLINE vector greater(vector left, vector right) {
    return choose(left > right, left, right);
}

DEFINE_BY_LANE(square_root, sqrtf)
DEFINE_BY_LANE(round_down, floorf)

GX_INLINE vector from_halves(halves value) {
    words half = __builtin_convertvector(value, words);
    words rest = (half & 0x7fff) << 13;
    words normal = rest + (112U << 23) + ((words)(rest >= 0x0f800000) & (112U << 23));
    vector tiny = (vector)(rest + (113U << 23)) - 0x1p-14F;
    return with_sign_of(choose(rest < 0x00800000, tiny, (vector)normal), (vector)(half << 16));
}

/* Adding 0.5 rounds a subnormal half, whose last place is that of the sum. */
GX_INLINE halves to_halves(vector value) {
    vector size = magnitude(value);
    words bits = (words)size;
    words normal = (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    words tiny = (words)(size + 0.5F) - (words)splat(0.5F);
    words beyond = 0x7c00 | ((words)(bits > 0x7f800000) & 0x200);
    vector half = choose(size < 0x1p-14F, (vector)tiny, (vector)normal);
    half = choose(size < 0x1p16F, half, (vector)beyond);
    return __builtin_convertvector((words)half | ((words)value >> 16 & 0x8000), halves);
}
#endif

#ifdef GX_CPU_AVX512
GX_INLINE vector round_to_even(vector value) {
    return _mm512_roundscale_ps(value, _MM_FROUND_TO_NEAREST_INT);
}

GX_INLINE vector where_less(vector left, vector right, vector then, vector otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(left, right, _CMP_LT_OQ), otherwise, then);
}

GX_INLINE vector times_power_of_two(vector value, vector power) {
    return _mm512_scalef_ps(value, power);
}

GX_INLINE bool any(integers mask) {
    return _mm512_movepi32_mask((native_integers)mask) != 0;
}

GX_INLINE float add_lanes(vector value) {
    return _mm512_reduce_add_ps(value);
}

/* Of lanes that are not NaN. */
GX_INLINE float greatest_lane(vector value) {
    return _mm512_reduce_max_ps(value);
}
#else
#ifdef GX_CPU_AVX2
GX_INLINE vector round_to_even(vector value) {
    return _mm256_round_ps(value, _MM_FROUND_TO_NEAREST_INT);
}
#else
GX_INLINE vector round_to_even(vector value) {
    vector size = magnitude(value);
    return with_sign_of(choose(size < 0x1p23F, size + 0x1p23F - 0x1p23F, size), value);
}
#endif

GX_INLINE vector where_less(vector left, vector right, vector then, vector otherwise) {
    return choose(left < right, then, otherwise);
}

/* The power is applied in halves, so that the result can overflow and underflow as it should. */
GX_INLINE vector times_power_of_two(vector value, vector power) {
    words biased = (words)to_integers(power) + 2 * 127;
    return value * (vector)(biased / 2 << 23) * (vector)((biased - biased / 2) << 23);
}

GX_INLINE bool any(integers mask) {
    int32_t found = 0;
    for (int64_t lane = 0; lane < WIDTH; lane++)
        found |= mask[lane];
    return found != 0;
}

GX_INLINE float add_lanes(vector value) {
    float total = 0;
    for (int64_t lane = 0; lane < WIDTH; lane += 4)
        total += (value[lane] + value[lane + 2]) + (value[lane + 1] + value[lane + 3]);
    return total;
}

GX_INLINE float greatest_lane(vector value) {
    float best = value[0];
    for (int64_t lane = 1; lane < WIDTH; lane++)
        best = value[lane] > best ? value[lane] : best;
    return best;
}
#endif

#endif
