/* Products of the bytes and the int16 in each lane, and moves between bytes and lanes. */
#ifndef GX_BACKENDS_CPU_SIMD_DOTS_H
#define GX_BACKENDS_CPU_SIMD_DOTS_H

#include "backends/cpu/simd/vector.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

typedef VECTOR_OF(uint8_t) lane_bytes;
typedef int16_t shorts __attribute__((vector_size(4 * WIDTH), aligned(1), may_alias));

#define SIGN_BITS 0x80808080U
#define EVEN_BYTES 0x00ff00ffU

/* sums += left[0] * right[0] + left[1] * right[1], of int16. */
GX_INLINE words add_pairs(words sums, words left, words right) {
#if defined(GX_CPU_VNNI) && defined(GX_CPU_AVX512)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
#elif defined(GX_CPU_VNNI)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    return sums;
#elif defined(NATIVE)
    sums += (words)NATIVE(madd_epi16)((native_integers)left, (native_integers)right);
    KEEP_IN_REGISTER(sums);
    return sums;
#elif defined(__SSE2__)
    return sums + (words)_mm_madd_epi16((__m128i)left, (__m128i)right);
#elif defined(__aarch64__)
    int16x8_t first = (int16x8_t)left;
    int16x8_t second = (int16x8_t)right;
    return sums + (words)vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)),
                                    vmull_high_s16(first, second));
#elif defined(__wasm_simd128__)
    return sums + (words)__builtin_wasm_dot_s_i32x4_i16x8((shorts)left, (shorts)right);
#else
    words low = (words)((integers)(left << 16) >> 16) * (words)((integers)(right << 16) >> 16);
    return sums + low + (words)((integers)left >> 16) * (words)((integers)right >> 16);
#endif
}

/* Bytes 0 and 2 of each lane, or 1 and 3, as int16. */
GX_INLINE words signed_pair(words bytes, bool is_odd) {
    return (words)((shorts)(is_odd ? bytes : bytes << 8) >> 8);
}

GX_INLINE words unsigned_pair(words bytes, bool is_odd) {
    return (is_odd ? bytes >> 8 : bytes) & EVEN_BYTES;
}

/* sums += the four products of the bytes. Those of `right` are signed, and those of `left` are of
 * QUAD_TYPE. Compilers copy the sums of the x86 intrinsics at each step. */
#if defined(GX_CPU_VNNI) || defined(GX_CPU_DOTPROD)
#define HAS_QUADS true
#else
#define HAS_QUADS false
#endif

#ifdef GX_CPU_DOTPROD
#define QUAD_TYPE GX_I8
#else
#define QUAD_TYPE GX_U8
#endif

GX_INLINE words add_quads(words sums, words left, words right) {
#if defined(GX_CPU_VNNI) && defined(GX_CPU_AVX512)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
#elif defined(GX_CPU_VNNI)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    return sums;
#elif defined(GX_CPU_DOTPROD)
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)left, (int8x16_t)right);
#else
    sums = add_pairs(sums, unsigned_pair(left, false), signed_pair(right, false));
    return add_pairs(sums, unsigned_pair(left, true), signed_pair(right, true));
#endif
}

GX_INLINE words greater_integers(words left, words right) {
#ifdef NATIVE
    return (words)NATIVE(max_epi32)((native_integers)left, (native_integers)right);
#else
    return (words)choose((integers)left > (integers)right, (vector)left, (vector)right);
#endif
}

#ifdef NATIVE
/* Whether any lane has one of these. */
GX_INLINE bool has_bits(words value, uint32_t bits) {
#ifdef GX_CPU_AVX512
    return _mm512_test_epi32_mask((native_integers)value, (native_integers)(bits + (words){0})) !=
           0;
#else
    return !_mm256_testz_si256((native_integers)value, (native_integers)(bits + (words){0}));
#endif
}
#endif

GX_INLINE uint32_t add_word_lanes(words value) {
#ifdef GX_CPU_AVX512
    return (uint32_t)_mm512_reduce_add_epi32((native_integers)value);
#else
    uint32_t total = 0;
    for (int64_t lane = 0; lane < WIDTH; lane++)
        total += value[lane];
    return total;
#endif
}

/* One byte for each lane. */
GX_INLINE words load_bytes(const void *from, bool is_signed) {
#if defined(GX_CPU_AVX512)
    __m128i bytes = _mm_loadu_si128(from);
    return (words)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(GX_CPU_AVX2)
    __m128i bytes = _mm_loadl_epi64(from);
    return (words)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
#if defined(__SSE2__)
    __m128i doubled = _mm_unpacklo_epi8((__m128i)splat_word(from), (__m128i)splat_word(from));
    words high = (words)_mm_unpacklo_epi16(doubled, doubled);
#else
    words high = splat_word(from) << (words){24, 16, 8, 0};
#endif
    return is_signed ? (words)((integers)high >> 24) : high >> 24;
#endif
}

/* The low byte of each lane. */
GX_INLINE lane_bytes low_bytes(words value) {
#if defined(GX_CPU_AVX512)
    return (lane_bytes)_mm512_cvtepi32_epi8((native_integers)value);
#elif defined(GX_CPU_AVX2)
    __m256i packed = _mm256_shuffle_epi8((native_integers)value, _mm256_set1_epi32(0x0c080400));
    return (lane_bytes)_mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1)));
#elif defined(__SSE2__)
    __m128i packed = _mm_packs_epi32((__m128i)(value & 255), (__m128i)(value & 255));
    return (lane_bytes)_mm_cvtsi128_si32(_mm_packus_epi16(packed, packed));
#else
    return __builtin_convertvector(value, lane_bytes);
#endif
}

/* Writes `count` of them, which is at least 1. */
GX_INLINE void store_bytes(uint8_t *to, lane_bytes value, int64_t count) {
    if (count >= WIDTH) {
        *(lane_bytes *)to = value;
        return;
    }
#ifdef GX_CPU_AVX512
    _mm_mask_storeu_epi8(to, (__mmask16)((1U << count) - 1), (__m128i)value);
#else
    uint64_t rest = 0;
    memcpy(&rest, &value, sizeof(value));
    for (int64_t i = 0; i < count; i++, rest >>= 8)
        to[i] = (uint8_t)rest;
#endif
}

#endif
