#include "base/minifloat.h"

#include <math.h>
#include <string.h>

typedef struct format {
    uint32_t sign; /* the sign bit */
    int fraction_bits;
    int bias;
    uint32_t highest; /* the code of the greatest finite value */
    uint32_t overflow;
    uint32_t nan; /* equal to `sign` where NaN takes the place of -0 */
} format;

static const format formats[] = {
    [GX_F16] = {0x8000, 10, 15, 0x7bff, 0x7c00, 0x7e00},
    [GX_BF16] = {0x8000, 7, 127, 0x7f7f, 0x7f80, 0x7fc0},
    [GX_F8E4M3FN] = {0x80, 3, 7, 0x7e, 0x7f, 0x7f},
    [GX_F8E4M3FNUZ] = {0x80, 3, 8, 0x7f, 0x80, 0x80},
    [GX_F8E5M2] = {0x80, 2, 15, 0x7b, 0x7c, 0x7e},
    [GX_F8E5M2FNUZ] = {0x80, 2, 16, 0x7f, 0x80, 0x80},
    [GX_F4E2M1] = {0x8, 1, 1, 0x7, 0x7, 0x8},
    [GX_F6E2M3] = {0x20, 3, 1, 0x1f, 0x1f, 0x20},
    [GX_F6E3M2] = {0x20, 2, 3, 0x1f, 0x1f, 0x20},
};

enum {
    DOUBLE_BIAS = 1023,
    DOUBLE_FRACTION_BITS = 52,
    E8M0_BIAS = 127,
    E8M0_NAN = 0xff
};

static double power_of_two(int exponent) {
    uint64_t bits = (uint64_t)(exponent + DOUBLE_BIAS) << DOUBLE_FRACTION_BITS;
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static bool has_one_zero(const format *form) {
    return form->overflow == form->sign;
}

double gx_minifloat_decode(gx_dtype type, uint32_t bits) {
    if (type == GX_F8E8M0)
        return bits == E8M0_NAN ? NAN : power_of_two((int)bits - E8M0_BIAS);
    const format *form = &formats[type];
    if (bits == form->sign && has_one_zero(form))
        return NAN;
    uint32_t code = bits & (form->sign - 1);
    double magnitude = NAN;
    if (code <= form->highest) {
        int exponent = (int)(code >> form->fraction_bits);
        uint32_t digits = code & ((1U << form->fraction_bits) - 1);
        if (exponent > 0)
            digits |= 1U << form->fraction_bits;
        else
            exponent = 1;
        magnitude = digits * power_of_two(exponent - form->bias - form->fraction_bits);
    } else if (code == form->overflow && code != form->nan) {
        magnitude = INFINITY;
    }
    return (bits & form->sign) ? -magnitude : magnitude;
}

/* The format holds only powers of two: no sign, no zero. Halfway rounds up. */
static uint32_t encode_e8m0(double value) {
    if (!(value > 0) || isinf(value))
        return E8M0_NAN;
    int exponent = 0;
    double fraction = frexp(value, &exponent);
    int code = exponent + E8M0_BIAS - (fraction < 0.75);
    if (code < 0)
        return 0;
    return code < E8M0_NAN ? (uint32_t)code : E8M0_NAN;
}

/* Codes count up with magnitude, so a carry out of the fraction lands in the exponent. */
static uint32_t encode_magnitude(const format *form, double magnitude) {
    uint64_t bits = 0;
    memcpy(&bits, &magnitude, sizeof bits);
    int exponent = (int)(bits >> DOUBLE_FRACTION_BITS) - DOUBLE_BIAS;
    if (exponent > form->bias + 1)
        return form->overflow;
    if (exponent < 1 - form->bias)
        exponent = 1 - form->bias;
    double scaled = magnitude * power_of_two(form->fraction_bits - exponent);
    uint32_t digits = (uint32_t)scaled;
    double rest = scaled - digits;
    digits += rest > 0.5 || (rest == 0.5 && (digits & 1));
    uint32_t code = ((uint32_t)(exponent + form->bias - 1) << form->fraction_bits) + digits;
    return code > form->highest ? form->overflow : code;
}

uint32_t gx_minifloat_encode(gx_dtype type, double value) {
    if (type == GX_F8E8M0)
        return encode_e8m0(value);
    const format *form = &formats[type];
    uint32_t code = isnan(value) ? form->nan : encode_magnitude(form, fabs(value));
    if (code == 0 && has_one_zero(form))
        return 0;
    return signbit(value) ? code | form->sign : code;
}

double gx_minifloat_highest(gx_dtype type) {
    return gx_minifloat_decode(type, type == GX_F8E8M0 ? E8M0_NAN - 1 : formats[type].highest);
}
