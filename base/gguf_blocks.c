#include "base/gguf_blocks.h"

#include "base/error.h"
#include "base/minifloat.h"
#include "base/q4_k.h"

#include <math.h>
#include <string.h>

static float half(const uint8_t *bytes) {
    return (float)gx_minifloat_decode(GX_F16, bytes[0] | (uint32_t)bytes[1] << 8);
}

static int signed_byte(uint8_t byte) {
    return byte < 128 ? byte : byte - 256;
}

/* Field `index`, of `bits`. Fields fill the lowest bits of `run` bytes, then the next higher bits
 * of the same bytes, and so on, before they go on to the next run. */
static int field(const uint8_t *bytes, int bits, int run, int index) {
    int planes = 8 / bits;
    int plane = index / run;
    return bytes[plane / planes * run + index % run] >> plane % planes * bits & ((1 << bits) - 1);
}

/* ---- One scale for the block ---- */

static float q1_0(const uint8_t *block, int index) {
    return field(block + 2, 1, 1, index) ? half(block) : -half(block);
}

static float q2_0(const uint8_t *block, int index) {
    return half(block) * (float)(field(block + 2, 2, 1, index) - 1);
}

static float q4_0(const uint8_t *block, int index) {
    return half(block) * (float)(field(block + 2, 4, 16, index) - 8);
}

static float q4_1(const uint8_t *block, int index) {
    return half(block) * (float)field(block + 4, 4, 16, index) + half(block + 2);
}

static int five_bits(const uint8_t *codes, int index) {
    return field(codes, 1, 1, index) << 4 | field(codes + 4, 4, 16, index);
}

static float q5_0(const uint8_t *block, int index) {
    return half(block) * (float)(five_bits(block + 2, index) - 16);
}

static float q5_1(const uint8_t *block, int index) {
    return half(block) * (float)five_bits(block + 4, index) + half(block + 2);
}

static float q8_0(const uint8_t *block, int index) {
    return half(block) * (float)signed_byte(block[2 + index]);
}

static float q8_1(const uint8_t *block, int index) {
    return half(block) * (float)signed_byte(block[4 + index]);
}

static float q8_k(const uint8_t *block, int index) {
    float scale = 0;
    memcpy(&scale, block, sizeof scale);
    return scale * (float)signed_byte(block[4 + index]);
}

/* A byte is a fraction of 256 whose leading digits in base 3 are the codes. */
static float tq1_0(const uint8_t *block, int index) {
    static const struct {
        int first_value;
        int first_byte;
        int bytes;
    } runs[] = {{0, 0, 32}, {160, 32, 16}, {240, 48, 4}};
    static const int powers[] = {1, 3, 9, 27, 81};
    int run = (index >= runs[1].first_value) + (index >= runs[2].first_value);
    int within = index - runs[run].first_value;
    int byte = block[runs[run].first_byte + within % runs[run].bytes];
    int digit = byte * powers[within / runs[run].bytes] % 256 * 3 / 256;
    return half(block + 52) * (float)(digit - 1);
}

static float tq2_0(const uint8_t *block, int index) {
    return half(block + 64) * (float)(field(block, 2, 32, index) - 1);
}

/* ---- K-quants: each part of a block has a small integer scale of its own ---- */

static float q2_k(const uint8_t *block, int index) {
    int factors = block[index / 16];
    return half(block + 80) * (float)(factors & 15) * (float)field(block + 16, 2, 32, index) -
           half(block + 82) * (float)(factors >> 4);
}

static float q3_k(const uint8_t *block, int index) {
    int scale = field(block + 96, 4, 8, index / 16) | field(block + 104, 2, 4, index / 16) << 4;
    int code = field(block + 32, 2, 32, index) | field(block, 1, 32, index) << 2;
    return half(block + 108) * (float)(scale - 32) * (float)(code - 4);
}

static float scaled_less_minimum(const uint8_t *block, int index, int code) {
    int part = index / GX_Q4_K_PART;
    return half(block) * (float)gx_q4_k_factor(block, part, 0) * (float)code -
           half(block + 2) * (float)gx_q4_k_factor(block, part, 1);
}

static float q4_k(const uint8_t *block, int index) {
    return scaled_less_minimum(block, index, field(block + 16, 4, 32, index));
}

static float q5_k(const uint8_t *block, int index) {
    int code = field(block + 48, 4, 32, index) | field(block + 16, 1, 32, index) << 4;
    return scaled_less_minimum(block, index, code);
}

static float q6_k(const uint8_t *block, int index) {
    int code = field(block, 4, 64, index) | field(block + 128, 2, 32, index) << 4;
    return half(block + 208) * (float)signed_byte(block[192 + index / 16]) * (float)(code - 32);
}

/* ---- Codes that index a table ---- */

static const float iq4_levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

/* Twice the values of float4e2m1, so the scales are halved. */
static const float fp4_levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static float iq4_nl(const uint8_t *block, int index) {
    return half(block) * iq4_levels[field(block + 2, 4, 16, index)];
}

static float iq4_xs(const uint8_t *block, int index) {
    int scale = field(block + 4, 4, 1, index / 32) | field(block + 2, 2, 1, index / 32) << 4;
    return half(block) * (float)(scale - 32) * iq4_levels[field(block + 8, 4, 16, index)];
}

static float mxfp4(const uint8_t *block, int index) {
    return ldexpf(1, block[0] - 128) * fp4_levels[field(block + 1, 4, 16, index)];
}

/* The scales are float8e4m3fn with no sign, and with 0 in place of NaN. */
static float nvfp4(const uint8_t *block, int index) {
    int bits = block[index / 16];
    int exponent = bits >> 3 & 15;
    int digits = exponent > 0 ? 8 + (bits & 7) : 2 * (bits & 7);
    float scale = bits == 127 ? 0 : ldexpf((float)digits, exponent - 11);
    return scale * fp4_levels[field(block + 4, 4, 8, index)];
}

static const gx_gguf_format formats[] = {
    {"gguf:q1_0", 128, 18, q1_0},    {"gguf:q2_0", 64, 18, q2_0},
    {"gguf:q4_0", 32, 18, q4_0},     {"gguf:q4_1", 32, 20, q4_1},
    {"gguf:q5_0", 32, 22, q5_0},     {"gguf:q5_1", 32, 24, q5_1},
    {"gguf:q8_0", 32, 34, q8_0},     {"gguf:q8_1", 32, 36, q8_1},
    {"gguf:q8_k", 256, 292, q8_k},   {"gguf:tq1_0", 256, 54, tq1_0},
    {"gguf:tq2_0", 256, 66, tq2_0},  {"gguf:q2_k", 256, 84, q2_k},
    {"gguf:q3_k", 256, 110, q3_k},   {"gguf:q4_k", 256, 144, q4_k},
    {"gguf:q5_k", 256, 176, q5_k},   {"gguf:q6_k", 256, 210, q6_k},
    {"gguf:iq4_nl", 32, 18, iq4_nl}, {"gguf:iq4_xs", 256, 136, iq4_xs},
    {"gguf:mxfp4", 32, 17, mxfp4},   {"gguf:nvfp4", 64, 36, nvfp4},
};

const gx_gguf_format *gx_gguf_format_named(const char *name) {
    for (size_t index = 0; index < GX_COUNT(formats); index++)
        if (strcmp(formats[index].name, name) == 0)
            return &formats[index];
    return NULL;
}
