/* Each scalar operation of a shader, against the C library and the host's conversions. */
#include "base/dtype.h"
#include "tests/c/support/webgpu_rig.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Odd, so that the last word of a packed tensor is a partial one. */
enum {
    SIDE = 95,
    COUNT = SIDE * SIDE
};

static uint64_t scramble(uint64_t seed) {
    seed = (seed + 1) * 0x9e3779b97f4a7c15U;
    seed = (seed ^ (seed >> 31)) * 0xd6e8feb86659fd93U;
    return seed ^ (seed >> 32);
}

/* Special values first, then ordinary ones, then ones of any size; half of them negative. */
static float sample_real(size_t number) {
    static const float special[] = {
        0,        1,        2,     3,  0.5F,  1.5F,  2.5F, INFINITY, NAN,        1e30F,   89,
        0.99999F, 1.00001F, 1e-6F, 70, 65520, 1e19F, 464,  1e-30F,   3.1415927F, 0x1p31F, 0x1p63F};
    uint64_t random = scramble(number);
    float size = 1 + (float)(random & 0x7fffff) * 0x1p-23F;
    if (number / 2 < GX_COUNT(special))
        size = special[number / 2];
    else
        size = ldexpf(size, number % 8 < 6 ? (int)(random >> 32 & 15) - 9
                                           : (int)(random >> 56) % 200 - 100);
    return number % 2 ? -size : size;
}

static int64_t sample_integer(size_t number) {
    static const int64_t special[] = {0,         1,         2,         3,
                                      7,         8,         31,        32,
                                      33,        63,        64,        127,
                                      128,       768,       32768,     INT32_MAX,
                                      1LL << 31, 1LL << 32, INT64_MAX, (1LL << 40) + (1 << 16)};
    if (number == 1)
        return INT64_MIN;
    uint64_t size = scramble(number) >> (1 + number % 63);
    if (number / 2 < GX_COUNT(special))
        size = (uint64_t)special[number / 2];
    return (int64_t)(number % 2 ? 0 - size : size);
}

/* Element k is sample (k / `run`) mod `period`. */
static void *samples(gx_rig *rig, gx_dtype type, size_t run, size_t period) {
    void *data = gx_arena_alloc(&rig->arena, COUNT, sizeof(int64_t));
    for (size_t i = 0; i < COUNT; i++) {
        if (gx_dtype_is_float(type))
            gx_element_set_real(type, data, (int64_t)i, sample_real(i / run % period));
        else
            gx_element_set_integer(type, data, (int64_t)i, sample_integer(i / run % period));
    }
    return data;
}

static void *compute(gx_rig *rig, gx_dtype type, const gx_expr *value) {
    size_t slot = gx_rig_output(rig, type, value);
    gx_rig_run(rig);
    return gx_rig_read(rig, slot);
}

static bool is_close(float actual, double exact, double tolerance) {
    float expected = (float)exact;
    if (!isfinite(expected))
        return isnan(expected) ? isnan(actual) : actual == expected;
    return fabs(actual - exact) <= tolerance * fabs(exact) + FLT_MIN || actual == expected;
}

static void functions_have_a_small_relative_error(void **state) {
    static const struct {
        gx_expr_op op;
        double (*exact)(double);
        double tolerance;
    } functions[] = {
        {GX_EXPR_FLOOR, floor, 0},    {GX_EXPR_CEIL, ceil, 0},      {GX_EXPR_ROUND, rint, 0},
        {GX_EXPR_ABS, fabs, 0},       {GX_EXPR_SQRT, sqrt, 3e-7},   {GX_EXPR_EXP, exp, 1e-5},
        {GX_EXPR_EXPM1, expm1, 1e-5}, {GX_EXPR_LOG, log, 1e-6},     {GX_EXPR_LOG1P, log1p, 1e-6},
        {GX_EXPR_ERF, erf, 1e-6},     {GX_EXPR_SIN, sin, 1e-6},     {GX_EXPR_COS, cos, 1e-6},
        {GX_EXPR_TAN, tan, 1e-6},     {GX_EXPR_ASIN, asin, 1e-6},   {GX_EXPR_ACOS, acos, 1e-6},
        {GX_EXPR_ATAN, atan, 1e-6},   {GX_EXPR_SINH, sinh, 1e-5},   {GX_EXPR_COSH, cosh, 1e-5},
        {GX_EXPR_TANH, tanh, 1e-6},   {GX_EXPR_ASINH, asinh, 1e-6}, {GX_EXPR_ACOSH, acosh, 1e-6},
        {GX_EXPR_ATANH, atanh, 1e-6}};
    gx_rig *rig = *state;
    const float *inputs = samples(rig, GX_F32, 1, COUNT);
    for (size_t row = 0; row < GX_COUNT(functions); row++) {
        gx_rig_start(rig, GX_KERNEL_MAP, 1, COUNT);
        const gx_expr *input = gx_rig_input(rig, GX_F32, inputs);
        const float *actual =
            compute(rig, GX_F32, gx_expr_unary(rig->algebra, functions[row].op, input));
        for (size_t i = 0; i < COUNT; i++) {
            double exact = functions[row].exact(inputs[i]);
            if (!is_close(actual[i], exact, functions[row].tolerance))
                fail_msg("function %zu of %.9g is %.9g, not %.9g", row, inputs[i], actual[i],
                         exact);
        }
    }
}

static double real_result(gx_expr_op op, double left, double right) {
    switch (op) {
    case GX_EXPR_DIV:
        return left / right;
    case GX_EXPR_REM:
        return fmod(left, right);
    case GX_EXPR_POW:
        return pow(left, right);
    case GX_EXPR_MIN:
        return isunordered(left, right) ? NAN : fmin(left, right);
    case GX_EXPR_MAX:
        return isunordered(left, right) ? NAN : fmax(left, right);
    case GX_EXPR_EQUAL:
        return left == right;
    case GX_EXPR_LESS:
        return left < right;
    default:
        return left <= right;
    }
}

/* The operation on every pair of samples, as a `type`. */
static void *compute_pairs(gx_rig *rig, gx_expr_op op, gx_dtype type, const void *lefts,
                           const void *rights) {
    gx_rig_start(rig, GX_KERNEL_MAP, 1, COUNT);
    const gx_expr *left = gx_rig_input(rig, type, lefts);
    const gx_expr *right = gx_rig_input(rig, type, rights);
    return compute(rig, type,
                   gx_expr_cast(rig->algebra, type, gx_expr_binary(rig->algebra, op, left, right)));
}

static void float_operators_treat_special_values_as_c_does(void **state) {
    static const gx_expr_op ops[] = {GX_EXPR_DIV, GX_EXPR_REM,   GX_EXPR_POW,  GX_EXPR_MIN,
                                     GX_EXPR_MAX, GX_EXPR_EQUAL, GX_EXPR_LESS, GX_EXPR_LESS_EQUAL};
    gx_rig *rig = *state;
    const float *lefts = samples(rig, GX_F32, SIDE, SIDE);
    const float *rights = samples(rig, GX_F32, 1, SIDE);
    for (const gx_expr_op *op = ops; op < ops + GX_COUNT(ops); op++) {
        const float *actual = compute_pairs(rig, *op, GX_F32, lefts, rights);
        double tolerance = *op == GX_EXPR_POW ? 3e-5 : (*op == GX_EXPR_DIV) * 3e-7;
        for (size_t i = 0; i < COUNT; i++) {
            double exact = real_result(*op, lefts[i], rights[i]);
            if (!is_close(actual[i], exact, tolerance))
                fail_msg("operator %d of %.9g and %.9g is %.9g, not %.9g", *op, lefts[i], rights[i],
                         actual[i], exact);
        }
    }
}

__extension__ typedef __int128 exact_integer;

static exact_integer integer_at(gx_dtype type, const void *data, size_t index) {
    int64_t value = gx_element_integer(type, data, (int64_t)index);
    return type == GX_U64 ? (exact_integer)(uint64_t)value : value;
}

static uint64_t integer_power(exact_integer base, exact_integer exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t result = 1;
    for (int bit = 63; bit >= 0; bit--)
        result *= result * ((uint64_t)exponent >> bit & 1 ? (uint64_t)base : 1);
    return result;
}

static exact_integer integer_result(gx_expr_op op, exact_integer left, exact_integer right) {
    int count = right < 0 || right > 64 ? 64 : (int)right;
    switch (op) {
    case GX_EXPR_ADD:
        return left + right;
    case GX_EXPR_SUB:
        return left - right;
    case GX_EXPR_MUL:
        return (int64_t)left * (exact_integer)(int64_t)right;
    case GX_EXPR_DIV:
        return right == 0 ? 0 : left / right;
    case GX_EXPR_REM:
        return right == 0 ? 0 : left % right;
    case GX_EXPR_POW:
        return integer_power(left, right);
    case GX_EXPR_MAX:
        return left > right ? left : right;
    case GX_EXPR_SHIFT_LEFT:
        return count == 64 ? 0 : (uint64_t)left << count;
    case GX_EXPR_SHIFT_RIGHT:
        return left >> count;
    default:
        return left <= right;
    }
}

static void check_integer_operator(gx_rig *rig, gx_expr_op op, gx_dtype type) {
    const void *lefts = samples(rig, type, SIDE, SIDE);
    const void *rights = samples(rig, type, 1, SIDE);
    const void *actual = compute_pairs(rig, op, type, lefts, rights);
    for (size_t i = 0; i < COUNT; i++) {
        exact_integer left = integer_at(type, lefts, i);
        exact_integer right = integer_at(type, rights, i);
        void *expected = gx_arena_alloc(&rig->arena, 1, sizeof(int64_t));
        gx_element_set_integer(type, expected, 0, (int64_t)integer_result(op, left, right));
        if (integer_at(type, actual, i) != integer_at(type, expected, 0))
            fail_msg("%s operator %d of %" PRId64 " and %" PRId64 " is %" PRId64,
                     gx_dtype_name(type), op, (int64_t)left, (int64_t)right,
                     (int64_t)integer_at(type, actual, i));
    }
}

static void integer_operators_are_exact_at_every_width(void **state) {
    static const gx_dtype types[] = {GX_I8, GX_U16, GX_I32, GX_U32, GX_I64, GX_U64};
    static const gx_expr_op ops[] = {
        GX_EXPR_ADD, GX_EXPR_SUB, GX_EXPR_MUL,        GX_EXPR_DIV,         GX_EXPR_REM,
        GX_EXPR_POW, GX_EXPR_MAX, GX_EXPR_SHIFT_LEFT, GX_EXPR_SHIFT_RIGHT, GX_EXPR_LESS_EQUAL};
    for (size_t type = 0; type < GX_COUNT(types); type++)
        for (size_t op = 0; op < GX_COUNT(ops); op++)
            check_integer_operator(*state, ops[op], types[type]);
}

static void convert_on_host(gx_dtype from, const void *source, gx_dtype to, void *target,
                            int64_t index) {
    if (gx_dtype_is_float(to) || to == GX_BOOL) {
        if (from == GX_I64)
            gx_element_set_integer(to, target, index, gx_element_integer(from, source, index));
        else
            gx_element_set_real(to, target, index, gx_element_real(from, source, index));
    } else {
        gx_element_set_integer(to, target, index, gx_element_integer(from, source, index));
    }
}

static bool is_same(gx_dtype type, const void *left, const void *right, int64_t index) {
    if (!gx_dtype_is_float(type))
        return gx_element_integer(type, left, index) == gx_element_integer(type, right, index);
    double first = gx_element_real(type, left, index);
    double second = gx_element_real(type, right, index);
    return isnan(first) ? isnan(second) : first == second && !signbit(first) == !signbit(second);
}

static void check_cast(gx_rig *rig, gx_dtype from, const void *source, gx_dtype to, int64_t count) {
    gx_rig_start(rig, GX_KERNEL_MAP, 1, count);
    const void *actual =
        compute(rig, to, gx_expr_cast(rig->algebra, to, gx_rig_input(rig, from, source)));
    void *expected = gx_arena_alloc(&rig->arena, (size_t)count, sizeof(int64_t));
    for (int64_t i = 0; i < count; i++) {
        convert_on_host(from, source, to, expected, i);
        if (!is_same(to, actual, expected, i))
            fail_msg("%s %.9g as %s is %.9g, not %.9g", gx_dtype_name(from),
                     gx_element_real(from, source, i), gx_dtype_name(to),
                     gx_element_real(to, actual, i), gx_element_real(to, expected, i));
    }
}

static void every_type_is_stored_and_loaded_as_on_the_host(void **state) {
    enum {
        CODES = 1 << 16
    };
    gx_rig *rig = *state;
    const void *reals = samples(rig, GX_F32, 1, COUNT);
    uint16_t *codes = GX_NEW_ARRAY(&rig->arena, uint16_t, CODES);
    for (size_t i = 0; i < CODES; i++)
        codes[i] = (uint16_t)i;
    for (gx_dtype type = GX_F32; type <= GX_F6E3M2; type++) {
        if (!gx_dtype_is_numeric(type) || type == GX_F64)
            continue;
        check_cast(rig, GX_F32, reals, type, COUNT);
        check_cast(rig, GX_F32, reals, type, COUNT - 1);
        if (gx_dtype_bits(type) <= 16)
            check_cast(rig, type, codes, GX_F32, CODES);
    }
}

static void wide_integers_convert_with_one_rounding(void **state) {
    gx_rig *rig = *state;
    const void *integers = samples(rig, GX_I64, 1, COUNT);
    check_cast(rig, GX_I64, integers, GX_F32, COUNT);
    check_cast(rig, GX_I64, integers, GX_I16, COUNT);
    check_cast(rig, GX_I64, integers, GX_BOOL, COUNT);
    check_cast(rig, GX_I32, integers, GX_U64, COUNT);
    check_cast(rig, GX_U32, integers, GX_F32, COUNT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(functions_have_a_small_relative_error),
        cmocka_unit_test(float_operators_treat_special_values_as_c_does),
        cmocka_unit_test(integer_operators_are_exact_at_every_width),
        cmocka_unit_test(every_type_is_stored_and_loaded_as_on_the_host),
        cmocka_unit_test(wide_integers_convert_with_one_rounding),
    };
    return gx_rig_main(tests, GX_COUNT(tests));
}
