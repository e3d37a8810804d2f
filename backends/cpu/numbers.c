#include "backends/cpu/numbers.h"

#include "base/dtype.h"

#include <math.h>

static bool is_test(gx_expr_op op) {
    return op == GX_EXPR_EQUAL || op == GX_EXPR_LESS || op == GX_EXPR_LESS_EQUAL ||
           op == GX_EXPR_IS_NAN;
}

static double (*const real_functions[])(double) = {
    [GX_EXPR_ABS] = fabs,        [GX_EXPR_FLOOR] = floor, [GX_EXPR_CEIL] = ceil,
    [GX_EXPR_ROUND] = nearbyint, [GX_EXPR_SQRT] = sqrt,   [GX_EXPR_EXP] = exp,
    [GX_EXPR_EXPM1] = expm1,     [GX_EXPR_LOG] = log,     [GX_EXPR_LOG1P] = log1p,
    [GX_EXPR_ERF] = erf,         [GX_EXPR_SIN] = sin,     [GX_EXPR_COS] = cos,
    [GX_EXPR_TAN] = tan,         [GX_EXPR_ASIN] = asin,   [GX_EXPR_ACOS] = acos,
    [GX_EXPR_ATAN] = atan,       [GX_EXPR_SINH] = sinh,   [GX_EXPR_COSH] = cosh,
    [GX_EXPR_TANH] = tanh,       [GX_EXPR_ASINH] = asinh, [GX_EXPR_ACOSH] = acosh,
    [GX_EXPR_ATANH] = atanh};

static double real_result(gx_expr_op op, double left, double right) {
    switch (op) {
    case GX_EXPR_NEG:
        return -left;
    case GX_EXPR_ADD:
        return left + right;
    case GX_EXPR_SUB:
        return left - right;
    case GX_EXPR_MUL:
        return left * right;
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
    default:
        return real_functions[op](left);
    }
}

static bool real_test(gx_expr_op op, double left, double right) {
    if (op == GX_EXPR_IS_NAN)
        return isnan(left);
    return (op != GX_EXPR_EQUAL && left < right) || (op != GX_EXPR_LESS && left == right);
}

static int64_t wrapped(gx_dtype type, uint64_t value) {
    if (type == GX_BOOL)
        return value != 0;
    size_t spare = 64 - gx_dtype_bits(type);
    return gx_dtype_is_signed(type) ? (int64_t)(value << spare) >> spare
                                    : (int64_t)(value << spare >> spare);
}

static bool precedes(gx_dtype type, int64_t left, int64_t right) {
    return type == GX_U64 ? (uint64_t)left < (uint64_t)right : left < right;
}

static uint64_t quotient(gx_dtype type, int64_t left, int64_t right) {
    if (right == 0)
        return 0;
    if (type == GX_U64)
        return (uint64_t)left / (uint64_t)right;
    return right == -1 ? 0 - (uint64_t)left : (uint64_t)(left / right);
}

static uint64_t raised(gx_dtype type, int64_t base, int64_t exponent) {
    if (precedes(type, exponent, 0) && base != 1 && base != -1)
        return 0;
    uint64_t result = 1;
    for (int bit = 63; bit >= 0; bit--)
        result *= (uint64_t)exponent >> bit & 1 ? result * (uint64_t)base : result;
    return result;
}

static uint64_t shifted_right(gx_dtype type, int64_t value, uint64_t count) {
    if (type == GX_U64)
        return count < 64 ? (uint64_t)value >> count : 0;
    return (uint64_t)(value >> (count < 64 ? count : 63));
}

static uint64_t integer_result(gx_expr_op op, gx_dtype type, int64_t left, int64_t right) {
    uint64_t first = (uint64_t)left;
    uint64_t second = (uint64_t)right;
    switch (op) {
    case GX_EXPR_NEG:
        return 0 - first;
    case GX_EXPR_ABS:
        return precedes(type, left, 0) ? 0 - first : first;
    case GX_EXPR_NOT:
        return type == GX_BOOL ? !first : ~first;
    case GX_EXPR_ADD:
        return first + second;
    case GX_EXPR_SUB:
        return first - second;
    case GX_EXPR_MUL:
        return first * second;
    case GX_EXPR_DIV:
        return quotient(type, left, right);
    case GX_EXPR_REM:
        return right == 0 ? 0 : first - quotient(type, left, right) * second;
    case GX_EXPR_POW:
        return raised(type, left, right);
    case GX_EXPR_MIN:
    case GX_EXPR_MAX:
        return precedes(type, left, right) == (op == GX_EXPR_MIN) ? first : second;
    case GX_EXPR_AND:
        return first & second;
    case GX_EXPR_OR:
        return first | second;
    case GX_EXPR_XOR:
        return first ^ second;
    case GX_EXPR_SHIFT_LEFT:
        return second < 64 ? first << second : 0;
    case GX_EXPR_SHIFT_RIGHT:
        return shifted_right(type, left, second);
    default:
        return first; /* a whole number is rounded already */
    }
}

static bool integer_test(gx_expr_op op, gx_dtype type, int64_t left, int64_t right) {
    if (op == GX_EXPR_IS_NAN)
        return false;
    return left == right ? op != GX_EXPR_LESS : op != GX_EXPR_EQUAL && precedes(type, left, right);
}

gx_cpu_number gx_cpu_combine(gx_expr_op op, gx_dtype type, gx_cpu_number left,
                             gx_cpu_number right) {
    if (is_test(op))
        return (gx_cpu_number){
            .integer = gx_cpu_is_real(type) ? real_test(op, left.real, right.real)
                                            : integer_test(op, type, left.integer, right.integer)};
    if (gx_cpu_is_real(type))
        return (gx_cpu_number){.real = real_result(op, left.real, right.real)};
    return (gx_cpu_number){
        .integer = wrapped(type, integer_result(op, type, left.integer, right.integer))};
}

gx_cpu_number gx_cpu_identity(gx_expr_op fold, gx_dtype type) {
    bool is_extreme = fold == GX_EXPR_MIN || fold == GX_EXPR_MAX;
    if (gx_cpu_is_real(type) && is_extreme)
        return (gx_cpu_number){.real = fold == GX_EXPR_MIN ? INFINITY : -INFINITY};
    if (gx_cpu_is_real(type))
        return (gx_cpu_number){.real = fold == GX_EXPR_MUL};
    uint64_t bits = fold == GX_EXPR_AND || fold == GX_EXPR_MIN ? UINT64_MAX : fold == GX_EXPR_MUL;
    if (is_extreme && gx_dtype_is_signed(type))
        bits ^= UINT64_C(1) << (gx_dtype_bits(type) - 1);
    return (gx_cpu_number){.integer = wrapped(type, bits)};
}

gx_cpu_number gx_cpu_cast(gx_dtype to, gx_dtype from, gx_cpu_number value) {
    if (gx_cpu_is_real(from) && !gx_cpu_is_real(to))
        return (gx_cpu_number){.integer = to == GX_BOOL ? value.real != 0
                                                        : wrapped(to, (uint64_t)gx_element_integer(
                                                                          GX_F64, &value.real, 0))};
    if (gx_cpu_is_real(from))
        return value;
    if (!gx_cpu_is_real(to))
        return (gx_cpu_number){.integer = wrapped(to, (uint64_t)value.integer)};
    if (from == GX_U64)
        return (gx_cpu_number){.real = to == GX_F32 ? (float)(uint64_t)value.integer
                                                    : (double)(uint64_t)value.integer};
    return (gx_cpu_number){.real = to == GX_F32 ? (float)value.integer : (double)value.integer};
}
