#include "base/q4_k.h"

#include "base/dtype.h"

#include <string.h>

/* The last four parts take their top two bits from the bytes of the first four. */
unsigned gx_q4_k_factor(const uint8_t *block, int part, int which) {
    const uint8_t *bytes = block + GX_Q4_K_FACTORS_AT + part % 4;
    unsigned early = bytes[which ? 4 : 0];
    return part < 4 ? early & 63 : (bytes[8] >> 4 * which & 15U) | early >> 6 << 4;
}

void gx_q4_k_decode(const uint8_t block[GX_Q4_K_BYTES], float values[GX_Q4_K_VALUES]) {
    uint16_t units[2];
    memcpy(units, block, sizeof units);
    for (int part = 0; part < GX_Q4_K_PARTS; part++) {
        float step =
            (float)gx_element_real(GX_F16, units, 0) * (float)gx_q4_k_factor(block, part, 0);
        float drop =
            (float)gx_element_real(GX_F16, units, 1) * (float)gx_q4_k_factor(block, part, 1);
        for (int i = 0; i < GX_Q4_K_PART; i++) {
            unsigned byte = block[GX_Q4_K_CODES_AT + part / 2 * GX_Q4_K_PART + i];
            values[part * GX_Q4_K_PART + i] = step * (float)(byte >> part % 2 * 4 & 15) - drop;
        }
    }
}

/* ---- Encoding ---- */

enum {
    HIGHEST_CODE = 15,
    HIGHEST_FACTOR = 63,
    FITTING_ROUNDS = 3
};

/* A value is step * code - drop, and neither is negative. */
enum {
    STEP,
    DROP,
    TERMS
};

static int code_of(float value, const float terms[TERMS]) {
    return terms[STEP] > 0 ? gx_nearest_code((value + terms[DROP]) / terms[STEP], HIGHEST_CODE) : 0;
}

/* The least-squares line through the codes that `terms` gives the values. */
static void refit(const float *values, float terms[TERMS]) {
    float codes = 0;
    float squares = 0;
    float sum = 0;
    float products = 0;
    for (int i = 0; i < GX_Q4_K_PART; i++) {
        float code = (float)code_of(values[i], terms);
        codes += code;
        squares += code * code;
        sum += values[i];
        products += code * values[i];
    }
    float spread = GX_Q4_K_PART * squares - codes * codes;
    if (spread <= 0)
        return;
    terms[STEP] = (GX_Q4_K_PART * products - codes * sum) / spread;
    terms[DROP] = (terms[STEP] * codes - sum) / GX_Q4_K_PART;
    if (terms[DROP] < 0) {
        terms[STEP] = products / squares;
        terms[DROP] = 0;
    }
}

static void fit_part(const float *values, float terms[TERMS]) {
    float least = 0;
    float greatest = values[0];
    for (int i = 0; i < GX_Q4_K_PART; i++) {
        least = values[i] < least ? values[i] : least;
        greatest = values[i] > greatest ? values[i] : greatest;
    }
    terms[STEP] = (greatest - least) / HIGHEST_CODE;
    terms[DROP] = -least;
    for (int round = 0; round < FITTING_ROUNDS; round++)
        refit(values, terms);
}

static void set_factor(uint8_t *block, int part, int which, unsigned factor) {
    uint8_t *bytes = block + GX_Q4_K_FACTORS_AT + part % 4;
    bytes[which ? 4 : 0] |= (uint8_t)(part < 4 ? factor : factor >> 4 << 6);
    if (part >= 4)
        bytes[8] |= (uint8_t)((factor & 15) << 4 * which);
}

/* Stores one of the two terms of all parts, and leaves each as it will be decoded. A unit that was
 * rounded down would cut the largest term short, and a subnormal one by much. */
static void store_terms(uint8_t *block, int which, float terms[GX_Q4_K_PARTS][TERMS]) {
    float largest = 0;
    for (int part = 0; part < GX_Q4_K_PARTS; part++)
        largest = terms[part][which] > largest ? terms[part][which] : largest;
    uint16_t half = 0;
    gx_element_set_real(GX_F16, &half, 0, largest / HIGHEST_FACTOR);
    half += gx_element_real(GX_F16, &half, 0) * (HIGHEST_FACTOR + 0.5) < largest;
    memcpy(block + which * sizeof half, &half, sizeof half);
    float unit = (float)gx_element_real(GX_F16, &half, 0);
    for (int part = 0; part < GX_Q4_K_PARTS; part++) {
        int factor = unit > 0 ? gx_nearest_code(terms[part][which] / unit, HIGHEST_FACTOR) : 0;
        set_factor(block, part, which, (unsigned)factor);
        terms[part][which] = unit * (float)factor;
    }
}

void gx_q4_k_encode(const float values[GX_Q4_K_VALUES], uint8_t block[GX_Q4_K_BYTES]) {
    float terms[GX_Q4_K_PARTS][TERMS];
    memset(block, 0, GX_Q4_K_BYTES);
    for (size_t part = 0; part < GX_Q4_K_PARTS; part++)
        fit_part(values + part * GX_Q4_K_PART, terms[part]);
    store_terms(block, STEP, terms);
    store_terms(block, DROP, terms);
    for (int i = 0; i < GX_Q4_K_VALUES; i++) {
        int part = i / GX_Q4_K_PART;
        block[GX_Q4_K_CODES_AT + part / 2 * GX_Q4_K_PART + i % GX_Q4_K_PART] |=
            (uint8_t)(code_of(values[i], terms[part]) << part % 2 * 4);
    }
}
