#include "base/dtype.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/minifloat.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef enum family {
    OTHER,
    FLOAT,
    SIGNED,
    UNSIGNED,
    BOOLEAN
} family;

typedef struct description {
    const char *name;
    size_t bits;
    family family;
} description;

static const description element_types[] = {
    [GX_NONE] = {"undefined", 0, OTHER},
    [GX_F32] = {"float32", 32, FLOAT},
    [GX_U8] = {"uint8", 8, UNSIGNED},
    [GX_I8] = {"int8", 8, SIGNED},
    [GX_U16] = {"uint16", 16, UNSIGNED},
    [GX_I16] = {"int16", 16, SIGNED},
    [GX_I32] = {"int32", 32, SIGNED},
    [GX_I64] = {"int64", 64, SIGNED},
    [GX_STRING] = {"string", 8 * sizeof(gx_string), OTHER},
    [GX_BOOL] = {"bool", 8, BOOLEAN},
    [GX_F16] = {"float16", 16, FLOAT},
    [GX_F64] = {"float64", 64, FLOAT},
    [GX_U32] = {"uint32", 32, UNSIGNED},
    [GX_U64] = {"uint64", 64, UNSIGNED},
    [GX_COMPLEX64] = {"complex64", 64, OTHER},
    [GX_COMPLEX128] = {"complex128", 128, OTHER},
    [GX_BF16] = {"bfloat16", 16, FLOAT},
    [GX_F8E4M3FN] = {"float8e4m3fn", 8, FLOAT},
    [GX_F8E4M3FNUZ] = {"float8e4m3fnuz", 8, FLOAT},
    [GX_F8E5M2] = {"float8e5m2", 8, FLOAT},
    [GX_F8E5M2FNUZ] = {"float8e5m2fnuz", 8, FLOAT},
    [GX_U4] = {"uint4", 4, UNSIGNED},
    [GX_I4] = {"int4", 4, SIGNED},
    [GX_F4E2M1] = {"float4e2m1", 4, FLOAT},
    [GX_F8E8M0] = {"float8e8m0", 8, FLOAT},
    [GX_U2] = {"uint2", 2, UNSIGNED},
    [GX_I2] = {"int2", 2, SIGNED},
    [GX_F6E2M3] = {"float6e2m3", 8, FLOAT},
    [GX_F6E3M2] = {"float6e3m2", 8, FLOAT},
};

static const description *describe(gx_dtype type) {
    static const description sequence = {"sequence", 8 * sizeof(gx_tensor), OTHER};
    static const description map = {"map", 8 * sizeof(gx_tensor), OTHER};
    static const description unknown = {"unknown", 0, OTHER};
    if ((size_t)type < GX_COUNT(element_types))
        return &element_types[type];
    if (type == GX_SEQUENCE)
        return &sequence;
    return type == GX_MAP ? &map : &unknown;
}

const char *gx_dtype_name(gx_dtype type) {
    return describe(type)->name;
}

size_t gx_dtype_bits(gx_dtype type) {
    return describe(type)->bits;
}

bool gx_dtype_is_float(gx_dtype type) {
    return describe(type)->family == FLOAT;
}

bool gx_dtype_is_integer(gx_dtype type) {
    return describe(type)->family == SIGNED || describe(type)->family == UNSIGNED;
}

bool gx_dtype_is_signed(gx_dtype type) {
    return describe(type)->family == SIGNED;
}

bool gx_dtype_is_numeric(gx_dtype type) {
    return describe(type)->family != OTHER;
}

bool gx_dtype_is_container(gx_dtype type) {
    return type == GX_SEQUENCE || type == GX_MAP;
}

bool gx_dtype_is_flat(gx_dtype type) {
    return type != GX_NONE && type != GX_STRING && !gx_dtype_is_container(type);
}

double gx_dtype_highest(gx_dtype type) {
    if (type == GX_F32 || type == GX_F64)
        return type == GX_F32 ? FLT_MAX : DBL_MAX;
    if (gx_dtype_is_float(type))
        return gx_minifloat_highest(type);
    if (gx_dtype_is_integer(type))
        return ldexp(1, (int)gx_dtype_bits(type) - gx_dtype_is_signed(type)) - 1;
    return 1;
}

double gx_dtype_lowest(gx_dtype type) {
    if (type == GX_F8E8M0)
        return gx_minifloat_decode(type, 0);
    if (gx_dtype_is_float(type))
        return -gx_dtype_highest(type);
    return gx_dtype_is_signed(type) ? -ldexp(1, (int)gx_dtype_bits(type) - 1) : 0;
}

bool gx_dtype_bytes(gx_dtype type, int64_t count, size_t *out) {
    int64_t bits = (int64_t)gx_dtype_bits(type);
    int64_t bytes = 0;
    if (count < 0)
        return false;
    if (bits > 0 && bits < 8)
        bytes = gx_ceil_div(count, 8 / bits);
    else if (!gx_checked_mul(count, bits / 8, &bytes))
        return false;
    *out = (size_t)bytes;
    return (int64_t)*out == bytes; /* WebAssembly's sizes have 32 bits */
}

/* Hosts are little-endian, as ONNX data is. */
static uint64_t load_bits(size_t bits, const void *data, int64_t index) {
    switch (bits) {
    case 64:
        return ((const uint64_t *)data)[index];
    case 32:
        return ((const uint32_t *)data)[index];
    case 16:
        return ((const uint16_t *)data)[index];
    default: {
        size_t position = (size_t)index * bits;
        return (((const uint8_t *)data)[position / 8] >> (position % 8)) & ((1U << bits) - 1);
    }
    }
}

static void store_bits(size_t bits, void *data, int64_t index, uint64_t value) {
    if (bits == 64) {
        ((uint64_t *)data)[index] = value;
    } else if (bits == 32) {
        ((uint32_t *)data)[index] = (uint32_t)value;
    } else if (bits == 16) {
        ((uint16_t *)data)[index] = (uint16_t)value;
    } else if (bits == 8) {
        ((uint8_t *)data)[index] = (uint8_t)value;
    } else {
        size_t position = (size_t)index * bits;
        uint8_t *byte = (uint8_t *)data + position / 8;
        uint64_t mask = (uint64_t)((1U << bits) - 1) << (position % 8);
        *byte = (uint8_t)((*byte & ~mask) | ((value << (position % 8)) & mask));
    }
}

static int64_t load_integer(const description *type, const void *data, int64_t index) {
    uint64_t value = load_bits(type->bits, data, index);
    if (type->family == BOOLEAN)
        return value != 0;
    if (type->family != SIGNED)
        return (int64_t)value;
    uint64_t sign = (uint64_t)1 << (type->bits - 1);
    return (int64_t)((value ^ sign) - sign);
}

double gx_element_real(gx_dtype type, const void *data, int64_t index) {
    if (type == GX_F32)
        return ((const float *)data)[index];
    if (type == GX_F64)
        return ((const double *)data)[index];
    if (type == GX_U64)
        return (double)((const uint64_t *)data)[index];
    const description *about = describe(type);
    if (about->family == FLOAT)
        return gx_minifloat_decode(type, (uint32_t)load_bits(about->bits, data, index));
    return about->family == OTHER ? 0 : (double)load_integer(about, data, index);
}

int64_t gx_element_integer(gx_dtype type, const void *data, int64_t index) {
    const description *about = describe(type);
    if (about->family != FLOAT)
        return about->family == OTHER ? 0 : load_integer(about, data, index);
    double value = gx_element_real(type, data, index);
    if (isnan(value))
        return 0;
    if (fabs(value) >= 0x1p63)
        return value < 0 ? INT64_MIN : INT64_MAX;
    return (int64_t)value;
}

static uint64_t low_bits(double value) {
    if (fabs(value) < 0x1p63)
        return (uint64_t)(int64_t)value;
    if (!isfinite(value))
        return 0;
    uint64_t magnitude = (uint64_t)fmod(fabs(value), 0x1p64);
    return value < 0 ? 0 - magnitude : magnitude;
}

void gx_element_set_real(gx_dtype type, void *data, int64_t index, double value) {
    const description *about = describe(type);
    if (type == GX_F32)
        ((float *)data)[index] = (float)value;
    else if (type == GX_F64)
        ((double *)data)[index] = value;
    else if (about->family == FLOAT)
        store_bits(about->bits, data, index, gx_minifloat_encode(type, value));
    else if (about->family != OTHER)
        store_bits(about->bits, data, index, type == GX_BOOL ? value != 0 : low_bits(value));
}

/* Keeps a trace of the bits that a double would drop, so that the later rounding is the only one.
 */
static double round_to_odd(int64_t value) {
    const int64_t exact = (int64_t)1 << 53;
    const int64_t dropped = 0x7ff;
    if ((value < exact && value > -exact) || (value & dropped) == 0)
        return (double)value;
    return (double)((value & ~dropped) | (dropped + 1));
}

void gx_element_set_integer(gx_dtype type, void *data, int64_t index, int64_t value) {
    const description *about = describe(type);
    if (about->family == FLOAT)
        gx_element_set_real(type, data, index,
                            type == GX_F64 ? (double)value : round_to_odd(value));
    else if (about->family != OTHER)
        store_bits(about->bits, data, index, type == GX_BOOL ? value != 0 : (uint64_t)value);
}

void gx_element_copy(gx_dtype type, void *to, int64_t to_index, const void *from,
                     int64_t from_index) {
    size_t bits = gx_dtype_bits(type);
    int64_t size = (int64_t)bits / 8;
    if (size > 0)
        memmove((char *)to + to_index * size, (const char *)from + from_index * size, (size_t)size);
    else if (bits > 0)
        store_bits(bits, to, to_index, load_bits(bits, from, from_index));
}
