/* Plain loops that the compiler vectorises, and the tiles of a matmul. */
#include "backends/cpu/simd.h"

#include "backends/cpu/simd_maths.h"

/* A tile's sums fill three quarters of the registers. */
#if defined(GX_CPU_AVX512)
#define TABLE gx_cpu_avx512
#define NAME "avx512"
enum {
    WIDTH = 16,
    PANEL_VECTORS = 4
};
#elif defined(GX_CPU_AVX2)
#define TABLE gx_cpu_avx2
#define NAME "avx2"
enum {
    WIDTH = 8,
    PANEL_VECTORS = 2
};
#else
#define TABLE gx_cpu_portable
#define NAME "portable"
enum {
    WIDTH = 4,
    PANEL_VECTORS = 2
};
#endif

enum {
    CACHE_LINE = 64,
    FOLD_LANES = 4 * WIDTH
};

typedef float vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

/* Sets each lane `i` of `out`, and ends the function. */
#define FOR_EACH_LANE(formula)                                                                     \
    do {                                                                                           \
        for (int64_t i = 0; i < count; i++)                                                        \
            out[i] = (formula);                                                                    \
        return true;                                                                               \
    } while (0)

static bool floats(gx_expr_op op, float *out, const float *left, const float *right,
                   int64_t count) {
    switch (op) {
    case GX_EXPR_ADD:
        FOR_EACH_LANE(left[i] + right[i]);
    case GX_EXPR_SUB:
        FOR_EACH_LANE(left[i] - right[i]);
    case GX_EXPR_MUL:
        FOR_EACH_LANE(left[i] * right[i]);
    case GX_EXPR_DIV:
        FOR_EACH_LANE(left[i] / right[i]);
    case GX_EXPR_MIN:
        FOR_EACH_LANE(least_of(left[i], right[i]));
    case GX_EXPR_MAX:
        FOR_EACH_LANE(greatest_of(left[i], right[i]));
    case GX_EXPR_NEG:
        FOR_EACH_LANE(-left[i]);
    case GX_EXPR_ABS:
        FOR_EACH_LANE(fabsf(left[i]));
    case GX_EXPR_SQRT:
        FOR_EACH_LANE(sqrtf(left[i]));
    case GX_EXPR_FLOOR:
        FOR_EACH_LANE(floorf(left[i]));
    case GX_EXPR_ROUND:
        FOR_EACH_LANE(nearbyintf(left[i]));
    case GX_EXPR_EXP:
        FOR_EACH_LANE(vector_exp(left[i]));
    case GX_EXPR_TANH:
        FOR_EACH_LANE(vector_tanh(left[i]));
    case GX_EXPR_ERF:
        FOR_EACH_LANE(vector_erf(left[i]));
    case GX_EXPR_LOG:
        FOR_EACH_LANE(logf(left[i]));
    case GX_EXPR_SIN:
        FOR_EACH_LANE(sinf(left[i]));
    case GX_EXPR_COS:
        FOR_EACH_LANE(cosf(left[i]));
    default:
        return false;
    }
}

static bool float_tests(gx_expr_op op, int64_t *out, const float *left, const float *right,
                        int64_t count) {
    switch (op) {
    case GX_EXPR_EQUAL:
        FOR_EACH_LANE(left[i] == right[i]);
    case GX_EXPR_LESS:
        FOR_EACH_LANE(left[i] < right[i]);
    case GX_EXPR_LESS_EQUAL:
        FOR_EACH_LANE(left[i] <= right[i]);
    case GX_EXPR_IS_NAN:
        FOR_EACH_LANE(isnan(left[i]) != 0);
    default:
        return false;
    }
}

static bool integers(gx_expr_op op, int64_t *out, const int64_t *left, const int64_t *right,
                     int64_t count) {
    switch (op) {
    case GX_EXPR_ADD:
        FOR_EACH_LANE((int64_t)((uint64_t)left[i] + (uint64_t)right[i]));
    case GX_EXPR_SUB:
        FOR_EACH_LANE((int64_t)((uint64_t)left[i] - (uint64_t)right[i]));
    case GX_EXPR_MUL:
        FOR_EACH_LANE((int64_t)((uint64_t)left[i] * (uint64_t)right[i]));
    case GX_EXPR_AND:
        FOR_EACH_LANE(left[i] & right[i]);
    case GX_EXPR_OR:
        FOR_EACH_LANE(left[i] | right[i]);
    case GX_EXPR_XOR:
        FOR_EACH_LANE(left[i] ^ right[i]);
    case GX_EXPR_EQUAL:
        FOR_EACH_LANE(left[i] == right[i]);
    default:
        return false;
    }
}

static void wrap(int64_t *values, size_t bits, bool is_signed, int64_t count) {
    int64_t mask = (INT64_C(1) << bits) - 1;
    int64_t sign = is_signed ? INT64_C(1) << (bits - 1) : 0;
    for (int64_t i = 0; i < count; i++)
        values[i] = ((values[i] & mask) ^ sign) - sign;
}

static void select_floats(float *out, const int64_t *conditions, const float *then,
                          const float *otherwise, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t mask = 0 - (uint32_t)conditions[i];
        out[i] = float_of((bits_of(then[i]) & mask) | (bits_of(otherwise[i]) & ~mask));
    }
}

static void fill(float *out, float value, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        out[i] = value;
}

GX_INLINE float combine(gx_expr_op op, float left, float right) {
    if (op == GX_EXPR_ADD)
        return left + right;
    return op == GX_EXPR_MIN ? least_of(left, right) : greatest_of(left, right);
}

GX_INLINE void combine_lanes(gx_expr_op op, float *lanes, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        lanes[i] = combine(op, lanes[i], values[i]);
}

GX_INLINE float fold_floats(gx_expr_op op, float identity, const float *values, int64_t count) {
    float lanes[FOLD_LANES];
    fill(lanes, identity, FOLD_LANES);
    int64_t done = 0;
    for (; done + FOLD_LANES <= count; done += FOLD_LANES)
        combine_lanes(op, lanes, values + done, FOLD_LANES);
    combine_lanes(op, lanes, values + done, count - done);
#pragma GCC unroll 8
    for (int64_t half = FOLD_LANES / 2; half > 0; half /= 2)
        combine_lanes(op, lanes, lanes + half, half);
    return lanes[0];
}

static bool fold(gx_expr_op op, double *so_far, const float *values, int64_t count) {
    if (op == GX_EXPR_ADD)
        *so_far += fold_floats(GX_EXPR_ADD, 0, values, count);
    else if (op == GX_EXPR_MIN)
        *so_far = fold_floats(GX_EXPR_MIN, (float)*so_far, values, count);
    else if (op == GX_EXPR_MAX)
        *so_far = fold_floats(GX_EXPR_MAX, (float)*so_far, values, count);
    else
        return false;
    return true;
}

static void add_to_doubles(double *sums, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sums[i] += values[i];
}

static void to_floats(float *out, const int64_t *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        out[i] = (float)values[i];
}

/* ---- Memory ---- */

static bool load_nibbles(int64_t *out, const uint8_t *bytes, int64_t count) {
    for (int64_t i = 0; i < count / 2; i++) {
        out[2 * i] = bytes[i] & 15;
        out[2 * i + 1] = bytes[i] >> 4;
    }
    return true;
}

static bool load_integers(gx_dtype stored, int64_t *out, const void *data, int64_t first,
                          int64_t count) {
    switch (stored) {
    case GX_BOOL:
        FOR_EACH_LANE(((const uint8_t *)data)[first + i] != 0);
    case GX_U8:
        FOR_EACH_LANE(((const uint8_t *)data)[first + i]);
    case GX_I8:
        FOR_EACH_LANE((int64_t)((const int8_t *)data)[first + i]);
    case GX_I32:
        FOR_EACH_LANE(((const int32_t *)data)[first + i]);
    case GX_U4:
        return first % 2 == 0 && count % 2 == 0 &&
               load_nibbles(out, (const uint8_t *)data + first / 2, count);
    default:
        return false;
    }
}

static bool load(gx_dtype stored, void *lanes, const void *data, int64_t first, int64_t count) {
    float *out = lanes;
    if (stored == GX_F16)
        FOR_EACH_LANE(from_half(((const uint16_t *)data)[first + i]));
    if (stored == GX_BF16)
        FOR_EACH_LANE(float_of((uint32_t)((const uint16_t *)data)[first + i] << 16));
    return load_integers(stored, lanes, data, first, count);
}

static bool store(gx_dtype stored, void *data, int64_t first, const void *lanes, int64_t count) {
    if (stored == GX_F16) {
        uint16_t *out = (uint16_t *)data + first;
        FOR_EACH_LANE(to_half(((const float *)lanes)[i]));
    }
    if (stored == GX_I32) {
        uint32_t *out = (uint32_t *)data + first;
        FOR_EACH_LANE((uint32_t)((const int64_t *)lanes)[i]);
    }
    if (stored == GX_BOOL || stored == GX_U8 || stored == GX_I8) {
        uint8_t *restrict out = (uint8_t *)data + first;
        FOR_EACH_LANE((uint8_t)((const int64_t *)lanes)[i]);
    }
    return false;
}

/* ---- Matmul ---- */

GX_INLINE vector multiply_add(bool is_float, vector sum, const float *left, vector right) {
    if (is_float)
        return sum + *left * right;
    uint32_t factor = 0;
    memcpy(&factor, left, sizeof(factor));
    return (vector)((words)sum + factor * (words)right);
}

/* The first three arguments are constants, so that the sums stay in registers. */
GX_INLINE void multiply_tile(bool is_float, int64_t rows, int64_t vectors,
                             const gx_cpu_tile *tile) {
    const gx_cpu_tile own = *tile;
    vector sums[GX_CPU_TILE_ROWS][PANEL_VECTORS] = {0};
    const float *left = own.left;
    const float *right = own.right;
    for (int64_t step = 0; step < own.depth; step++) {
        __builtin_prefetch(own.ahead + step * CACHE_LINE, 0, 2);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t part = 0; part < vectors; part++)
                sums[row][part] =
                    multiply_add(is_float, sums[row][part],
                                 left + row * own.left_row_stride + step * own.left_depth_stride,
                                 *(const vector *)(right + step * own.right_stride + part * WIDTH));
    }
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t part = 0; part < vectors; part++) {
            vector *place = (vector *)((float *)own.sums + row * own.sums_stride + part * WIDTH);
            if (own.is_start)
                *place = sums[row][part];
            else if (is_float)
                *place += sums[row][part];
            else
                *(words *)place += (words)sums[row][part];
        }
    }
}

GX_INLINE void multiply_rows(bool is_float, int64_t rows, const gx_cpu_tile *tile) {
    if (tile->columns <= WIDTH)
        multiply_tile(is_float, rows, 1, tile);
    else if (tile->columns <= INT64_C(2) * WIDTH)
        multiply_tile(is_float, rows, 2, tile);
    else
        multiply_tile(is_float, rows, PANEL_VECTORS, tile);
}

GX_INLINE void multiply(bool is_float, const gx_cpu_tile *tile) {
    switch (tile->rows) {
    case 1:
        multiply_rows(is_float, 1, tile);
        break;
    case 2:
        multiply_rows(is_float, 2, tile);
        break;
    case 3:
        multiply_rows(is_float, 3, tile);
        break;
    case 4:
        multiply_rows(is_float, 4, tile);
        break;
    case 5:
        multiply_rows(is_float, 5, tile);
        break;
    default:
        multiply_rows(is_float, GX_CPU_TILE_ROWS, tile);
    }
}

static void multiply_floats(const gx_cpu_tile *tile) {
    multiply(true, tile);
}

static void multiply_integers(const gx_cpu_tile *tile) {
    multiply(false, tile);
}

const gx_cpu_simd TABLE = {
    .name = NAME,
    .panel_columns = (int64_t)WIDTH * PANEL_VECTORS,
    .floats = floats,
    .float_tests = float_tests,
    .integers = integers,
    .wrap = wrap,
    .select = select_floats,
    .fill = fill,
    .fold = fold,
    .add_to_doubles = add_to_doubles,
    .to_floats = to_floats,
    .load = load,
    .store = store,
    .multiply_floats = multiply_floats,
    .multiply_integers = multiply_integers,
};
