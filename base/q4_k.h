/* ggml's Q4_K blocks. A block starts with two float16 units. Each of its parts has two 6-bit
 * factors, one for each unit, and a value is unit 0 * factor 0 * code - unit 1 * factor 1. */
#ifndef GX_BASE_Q4_K_H
#define GX_BASE_Q4_K_H

#include <stdint.h>

enum {
    GX_Q4_K_VALUES = 256,
    GX_Q4_K_BYTES = 144,
    GX_Q4_K_PARTS = 8,
    GX_Q4_K_PART = 32,      /* values in each */
    GX_Q4_K_FACTORS_AT = 4, /* 12 bytes */
    GX_Q4_K_CODES_AT = 16   /* an even part in the low nibbles, and the next in the high ones */
};

/* The whole number from 0 to `highest` that is nearest to `level`; 0 for NaN. */
static inline int gx_nearest_code(float level, int highest) {
    float raised = level > 0 ? level + 0.5F : 0;
    return (int)(raised < (float)highest ? raised : (float)highest);
}

/* Factor 0 or 1 of a part. Q5_K blocks start in the same way. */
unsigned gx_q4_k_factor(const uint8_t *block, int part, int which);

void gx_q4_k_encode(const float values[GX_Q4_K_VALUES], uint8_t block[GX_Q4_K_BYTES]);
void gx_q4_k_decode(const uint8_t block[GX_Q4_K_BYTES], float values[GX_Q4_K_VALUES]);

#endif
