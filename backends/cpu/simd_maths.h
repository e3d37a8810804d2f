/* Functions of a float with no branches or calls, so that loops over them vectorise. */
#ifndef GX_BACKENDS_CPU_SIMD_MATHS_H
#define GX_BACKENDS_CPU_SIMD_MATHS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define GX_INLINE static inline __attribute__((always_inline))

GX_INLINE uint32_t bits_of(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

GX_INLINE float float_of(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

/* Both give NaN if either operand is. */
GX_INLINE float least_of(float left, float right) {
    return (left < right) | isnan(left) ? left : right;
}

GX_INLINE float greatest_of(float left, float right) {
    return (left > right) | isnan(left) ? left : right;
}

/* 2^n * e^r, with r within ln(2) / 2 of 0. The power is applied in halves, so that it can overflow
 * and underflow as it should. */
GX_INLINE float vector_exp(float value) {
    const float rounder = 0x1.8p23F;
    float held = value > 89 ? 89 : value;
    held = held < -104 ? 0 : held; /* a subnormal on the way to 0 would be slow */
    float shifted = held * 1.44269504F + rounder;
    float whole = shifted - rounder;
    float rest = held - whole * 0.693359375F + whole * 2.12194440e-4F;
    float series = 1.0F / 720 + rest * (1.0F / 5040);
    series = 1.0F / 6 + rest * (1.0F / 24 + rest * (1.0F / 120 + rest * series));
    series = 1 + rest * (1 + rest * (0.5F + rest * series));
    uint32_t biased = bits_of(shifted) - bits_of(rounder) + 2 * 127;
    float result = series * float_of(biased / 2 << 23) * float_of((biased - biased / 2) << 23);
    return value < -104 ? 0 : result;
}

GX_INLINE float vector_tanh(float value) {
    float size = fabsf(value);
    float square = size * size;
    float series = 62.0F / 2835 + square * (-1382.0F / 155925 + square * (21844.0F / 6081075));
    series = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * series));
    float far = 1 - 2 / (vector_exp(2 * (size > 10 ? 10 : size)) + 1);
    return copysignf(size < 0.4F ? size + size * square * series : far, value);
}

/* Least-squares fits: of erf(x) / x in x^2 below 1, and of log(erfc(x)) from 1 to 4. */
GX_INLINE float vector_erf(float value) {
    float size = fabsf(value);
    size = size > 4 ? 4 : size;
    float square = size * size;
    float near = 5.191215402e-03F + square * (-8.034818183e-04F + square * 7.933391887e-05F);
    near = 1.128362569e-01F + square * (-2.685539802e-02F + square * near);
    near = 1.128379167e+00F + square * (-3.761262987e-01F + square * near);
    float past = size - 1;
    float tail = 9.704705981e-03F + past * (-1.685729663e-03F + past * 1.488026727e-04F);
    tail = -8.431427584e-01F + past * (-4.139583799e-02F + past * tail);
    tail = -1.849605538e+00F + past * (-2.638964931e+00F + past * tail);
    return copysignf(size < 1 ? size * near : 1 - vector_exp(tail), value);
}

GX_INLINE float from_half(uint16_t half) {
    uint32_t rest = (uint32_t)(half & 0x7fff) << 13;
    float size = float_of(rest + ((rest >= 0x0f800000 ? 224U : 112U) << 23));
    float tiny = float_of(rest + (113U << 23)) - 0x1p-14F;
    return float_of(bits_of(rest < 0x00800000 ? tiny : size) | (uint32_t)(half & 0x8000) << 16);
}

/* Adding 0.5 rounds a subnormal half, whose last place is that of the sum. */
GX_INLINE uint16_t to_half(float value) {
    uint32_t size = bits_of(fabsf(value));
    uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t tiny = bits_of(fabsf(value) + 0.5F) - bits_of(0.5F);
    uint32_t half = size < bits_of(0x1p-14F) ? tiny : normal;
    half = size >= bits_of(0x1p16F) ? 0x7c00 : half;
    half = size > bits_of(INFINITY) ? 0x7e00 : half;
    return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

#endif
