#include "backends/cpu/lanes.h"

#include "base/dtype.h"

#include <math.h>
#include <string.h>

static bool is_real(gx_dtype type) {
    return type == GX_F32 || type == GX_F64;
}

static bool is_test(gx_expr_op op) {
    return op == GX_EXPR_EQUAL || op == GX_EXPR_LESS || op == GX_EXPR_LESS_EQUAL ||
           op == GX_EXPR_IS_NAN;
}

gx_cpu_number gx_cpu_lane(gx_dtype type, const void *lanes, int64_t lane) {
    if (type == GX_F32)
        return (gx_cpu_number){.real = ((const float *)lanes)[lane]};
    gx_cpu_number value;
    memcpy(&value, (const int64_t *)lanes + lane, sizeof(value));
    return value;
}

void gx_cpu_set_lane(gx_dtype type, void *lanes, int64_t lane, gx_cpu_number value) {
    if (type == GX_F32)
        ((float *)lanes)[lane] = (float)value.real;
    else
        memcpy((int64_t *)lanes + lane, &value, sizeof(value));
}

/* ---- One value at a time ---- */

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
            .integer = is_real(type) ? real_test(op, left.real, right.real)
                                     : integer_test(op, type, left.integer, right.integer)};
    if (is_real(type))
        return (gx_cpu_number){.real = real_result(op, left.real, right.real)};
    return (gx_cpu_number){
        .integer = wrapped(type, integer_result(op, type, left.integer, right.integer))};
}

gx_cpu_number gx_cpu_identity(gx_expr_op fold, gx_dtype type) {
    bool is_extreme = fold == GX_EXPR_MIN || fold == GX_EXPR_MAX;
    if (is_real(type) && is_extreme)
        return (gx_cpu_number){.real = fold == GX_EXPR_MIN ? INFINITY : -INFINITY};
    if (is_real(type))
        return (gx_cpu_number){.real = fold == GX_EXPR_MUL};
    uint64_t bits = fold == GX_EXPR_AND || fold == GX_EXPR_MIN ? UINT64_MAX : fold == GX_EXPR_MUL;
    if (is_extreme && gx_dtype_is_signed(type))
        bits ^= UINT64_C(1) << (gx_dtype_bits(type) - 1);
    return (gx_cpu_number){.integer = wrapped(type, bits)};
}

/* ---- Runs ---- */

static void wrap_lanes(const gx_cpu_simd *simd, gx_dtype type, int64_t *lanes, int64_t count) {
    if (type != GX_BOOL && type != GX_I64 && type != GX_U64)
        simd->wrap(lanes, gx_dtype_bits(type), gx_dtype_is_signed(type), count);
}

static bool operate_quickly(const gx_cpu_simd *simd, gx_expr_op op, gx_dtype type, void *out,
                            const void *left, const void *right, int64_t count) {
    if (type == GX_F32)
        return simd->floats(op, out, left, right, count) ||
               simd->float_tests(op, out, left, right, count);
    bool could_leave_bool = type == GX_BOOL && (op == GX_EXPR_ADD || op == GX_EXPR_SUB);
    if (type == GX_F64 || could_leave_bool || !simd->integers(op, out, left, right, count))
        return false;
    wrap_lanes(simd, type, out, count);
    return true;
}

void gx_cpu_operate(const gx_cpu_simd *simd, gx_expr_op op, gx_dtype type, void *out,
                    const void *left, const void *right, int64_t count) {
    if (operate_quickly(simd, op, type, out, left, right, count))
        return;
    gx_dtype result_type = is_test(op) ? GX_BOOL : type;
    for (int64_t i = 0; i < count; i++)
        gx_cpu_set_lane(
            result_type, out, i,
            gx_cpu_combine(op, type, gx_cpu_lane(type, left, i), gx_cpu_lane(type, right, i)));
}

gx_cpu_number gx_cpu_cast(gx_dtype to, gx_dtype from, gx_cpu_number value) {
    if (is_real(from) && !is_real(to))
        return (gx_cpu_number){.integer = to == GX_BOOL ? value.real != 0
                                                        : wrapped(to, (uint64_t)gx_element_integer(
                                                                          GX_F64, &value.real, 0))};
    if (is_real(from))
        return value;
    if (!is_real(to))
        return (gx_cpu_number){.integer = wrapped(to, (uint64_t)value.integer)};
    if (from == GX_U64)
        return (gx_cpu_number){.real = to == GX_F32 ? (float)(uint64_t)value.integer
                                                    : (double)(uint64_t)value.integer};
    return (gx_cpu_number){.real = to == GX_F32 ? (float)value.integer : (double)value.integer};
}

static void cast_lanes(const gx_cpu_simd *simd, gx_dtype to, gx_dtype from, void *out,
                       const void *lanes, int64_t count) {
    if (!is_real(from) && from != GX_U64 && to == GX_F32) {
        simd->to_floats(out, lanes, count);
    } else if (!is_real(from) && !is_real(to) && to != GX_BOOL) {
        memcpy(out, lanes, (size_t)count * sizeof(int64_t));
        wrap_lanes(simd, to, out, count);
    } else {
        for (int64_t i = 0; i < count; i++)
            gx_cpu_set_lane(to, out, i, gx_cpu_cast(to, from, gx_cpu_lane(from, lanes, i)));
    }
}

/* Stores the lanes as one type and loads them as another, a piece at a time. */
static void pass_through_memory(const gx_cpu_simd *simd, gx_dtype put_as, gx_dtype load_as,
                                void *out, const void *lanes, int64_t count) {
    enum {
        PIECE = 128
    };
    size_t in_bytes = gx_cpu_lane_bytes(gx_computing_type(put_as));
    size_t out_bytes = gx_cpu_lane_bytes(gx_computing_type(load_as));
    int64_t memory[PIECE] = {0};
    for (int64_t done = 0; done < count; done += PIECE) {
        int64_t length = count - done < PIECE ? count - done : PIECE;
        char *room = (char *)out + (size_t)done * out_bytes;
        gx_cpu_put(simd, (gx_cpu_place){memory, put_as, 0, 1},
                   (const char *)lanes + (size_t)done * in_bytes, length);
        memmove(room, gx_cpu_load(simd, (gx_cpu_place){memory, load_as, 0, 1}, room, length),
                (size_t)length * out_bytes);
    }
}

void gx_cpu_convert(const gx_cpu_simd *simd, const gx_expr *expr, void *out, const void *lanes,
                    int64_t count) {
    gx_dtype from = expr->operands[0]->type;
    if (expr->op == GX_EXPR_CAST) {
        cast_lanes(simd, expr->type, from, out, lanes, count);
    } else if (expr->op == GX_EXPR_BITCAST) {
        pass_through_memory(simd, from, expr->type, out, lanes, count);
    } else if (from == expr->type) {
        pass_through_memory(simd, expr->stored, expr->stored, out, lanes, count);
    } else {
        for (int64_t i = 0; i < count; i++) {
            int64_t memory = 0;
            gx_element_set_real(expr->stored, &memory, 0,
                                gx_cpu_cast(GX_F64, from, gx_cpu_lane(from, lanes, i)).real);
            gx_cpu_number value = {.real = gx_element_real(expr->stored, &memory, 0)};
            gx_cpu_set_lane(expr->type, out, i, gx_cpu_cast(expr->type, GX_F64, value));
        }
    }
}

/* ---- Memory ---- */

static bool holds_lanes(gx_dtype stored) {
    return is_real(stored) || stored == GX_I64 || stored == GX_U64;
}

static void copy_spaced(gx_dtype stored, char *to, int64_t to_stride, const char *from,
                        int64_t from_stride, int64_t count) {
    if (stored == GX_F32) {
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * to_stride * 4, from + i * from_stride * 4, 4);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * to_stride * 8, from + i * from_stride * 8, 8);
    }
}

static char *address_of(gx_cpu_place place) {
    return (char *)place.data + (size_t)place.first * gx_cpu_lane_bytes(place.stored);
}

const void *gx_cpu_load(const gx_cpu_simd *simd, gx_cpu_place from, void *room, int64_t count) {
    if (holds_lanes(from.stored)) {
        if (from.stride == 1)
            return address_of(from);
        copy_spaced(from.stored, room, 1, address_of(from), from.stride, count);
        return room;
    }
    if ((from.stride == 1 || count == 1) &&
        simd->load(from.stored, room, from.data, from.first, count))
        return room;
    bool is_float = gx_dtype_is_float(from.stored);
    for (int64_t i = 0; i < count; i++) {
        int64_t position = from.first + i * from.stride;
        if (is_float)
            ((float *)room)[i] = (float)gx_element_real(from.stored, from.data, position);
        else
            ((int64_t *)room)[i] = gx_element_integer(from.stored, from.data, position);
    }
    return room;
}

void gx_cpu_put(const gx_cpu_simd *simd, gx_cpu_place to, const void *lanes, int64_t count) {
    if (holds_lanes(to.stored)) {
        if (to.stride == 1)
            memmove(address_of(to), lanes, (size_t)count * gx_cpu_lane_bytes(to.stored));
        else
            copy_spaced(to.stored, address_of(to), to.stride, lanes, 1, count);
        return;
    }
    if (to.stride == 1 && simd->store(to.stored, to.data, to.first, lanes, count))
        return;
    bool is_float = gx_dtype_is_float(to.stored);
    for (int64_t i = 0; i < count; i++) {
        int64_t position = to.first + i * to.stride;
        if (to.stored == GX_I32)
            ((int32_t *)to.data)[position] = (int32_t)((const int64_t *)lanes)[i];
        else if (is_float)
            gx_element_set_real(to.stored, to.data, position, ((const float *)lanes)[i]);
        else
            gx_element_set_integer(to.stored, to.data, position, ((const int64_t *)lanes)[i]);
    }
}
