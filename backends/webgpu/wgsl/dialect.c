/* How WGSL spells types, literals and operators. Integers narrower than 32 bits are held in an i32
 * or u32 that is always within their range, and 64-bit ones in a pair of words. */
#include "backends/webgpu/wgsl/writer.h"

#include "base/dtype.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum family {
    REAL,
    SIGNED,
    UNSIGNED,
    SIGNED_WIDE,
    UNSIGNED_WIDE,
    LOGICAL,
    FAMILY_COUNT
} family;

/* For each operator, in the order of the families. */
static const char *const operators[][FAMILY_COUNT] = {
    [GX_EXPR_NEG] = {"hidden(-$0)", "-$0", "(0u - $0)", "sub_wide(wide(), $0)",
                     "sub_wide(wide(), $0)", "$0"},
    [GX_EXPR_ABS] = {"abs($0)", "i32(magnitude_i32($0))", "$0", "abs_i64($0)", "$0", "$0"},
    [GX_EXPR_NOT] = {NULL, "~$0", "~$0", "~$0", "~$0", "!$0"},
    [GX_EXPR_IS_NAN] = {"is_nan($0)", "false", "false", "false", "false", "false"},
    [GX_EXPR_FLOOR] = {"floor($0)", "$0", "$0", "$0", "$0", "$0"},
    [GX_EXPR_CEIL] = {"ceil($0)", "$0", "$0", "$0", "$0", "$0"},
    [GX_EXPR_ROUND] = {"round($0)", "$0", "$0", "$0", "$0", "$0"},
    [GX_EXPR_SQRT] = {"hidden(sqrt($0))"},
    [GX_EXPR_EXP] = {"hidden(exp_f32($0))"},
    [GX_EXPR_EXPM1] = {"expm1_f32($0)"},
    [GX_EXPR_LOG] = {"log_f32($0)"},
    [GX_EXPR_LOG1P] = {"log1p_f32($0)"},
    [GX_EXPR_ERF] = {"erf_f32($0)"},
    [GX_EXPR_SIN] = {"sin_f32($0)"},
    [GX_EXPR_COS] = {"cos_f32($0)"},
    [GX_EXPR_TAN] = {"tan_f32($0)"},
    [GX_EXPR_ASIN] = {"asin_f32($0)"},
    [GX_EXPR_ACOS] = {"acos_f32($0)"},
    [GX_EXPR_ATAN] = {"atan_f32($0)"},
    [GX_EXPR_SINH] = {"sinh_f32($0)"},
    [GX_EXPR_COSH] = {"cosh_f32($0)"},
    [GX_EXPR_TANH] = {"tanh_f32($0)"},
    [GX_EXPR_ASINH] = {"asinh_f32($0)"},
    [GX_EXPR_ACOSH] = {"acosh_f32($0)"},
    [GX_EXPR_ATANH] = {"atanh_f32($0)"},
    [GX_EXPR_ADD] = {"($0 + $1)", "($0 + $1)", "($0 + $1)", "add_wide($0, $1)", "add_wide($0, $1)",
                     "($0 | $1)"},
    [GX_EXPR_SUB] = {"($0 - hidden($1))", "($0 - $1)", "($0 - $1)", "sub_wide($0, $1)",
                     "sub_wide($0, $1)", "($0 != $1)"},
    [GX_EXPR_MUL] = {"($0 * $1)", "($0 * $1)", "($0 * $1)", "mul_wide($0, $1)", "mul_wide($0, $1)",
                     "($0 & $1)"},
    [GX_EXPR_DIV] = {"($0 / hidden($1))", "div_i32($0, $1)", "div_u32($0, $1)", "div_i64($0, $1)",
                     "divide_u64($0, $1).xy"},
    [GX_EXPR_REM] = {"rem_f32($0, $1)", "rem_i32($0, $1)", "rem_u32($0, $1)", "rem_i64($0, $1)",
                     "divide_u64($0, $1).zw"},
    [GX_EXPR_POW] = {"pow_f32($0, $1)", "pow_i32($0, $1)", "pow_u32($0, $1)", "pow_i64($0, $1)",
                     "pow_u64($0, $1)"},
    [GX_EXPR_MIN] = {"min_f32($0, $1)", "min($0, $1)", "min($0, $1)",
                     "select($0, $1, less_i64($1, $0))", "select($0, $1, less_u64($1, $0))",
                     "($0 & $1)"},
    [GX_EXPR_MAX] = {"max_f32($0, $1)", "max($0, $1)", "max($0, $1)",
                     "select($0, $1, less_i64($0, $1))", "select($0, $1, less_u64($0, $1))",
                     "($0 | $1)"},
    [GX_EXPR_AND] = {NULL, "($0 & $1)", "($0 & $1)", "($0 & $1)", "($0 & $1)", "($0 & $1)"},
    [GX_EXPR_OR] = {NULL, "($0 | $1)", "($0 | $1)", "($0 | $1)", "($0 | $1)", "($0 | $1)"},
    [GX_EXPR_XOR] = {NULL, "($0 ^ $1)", "($0 ^ $1)", "($0 ^ $1)", "($0 ^ $1)", "($0 != $1)"},
    [GX_EXPR_SHIFT_LEFT] = {NULL, "i32(shift_left_u32(u32($0), u32($1)))", "shift_left_u32($0, $1)",
                            "shift_left_wide($0, shift_count($1))",
                            "shift_left_wide($0, shift_count($1))"},
    [GX_EXPR_SHIFT_RIGHT] = {NULL, "shift_right_i32($0, $1)", "shift_right_u32($0, $1)",
                             "shift_right_i64($0, shift_count($1))",
                             "shift_right_u64($0, shift_count($1))"},
    [GX_EXPR_EQUAL] = {"($0 == $1)", "($0 == $1)", "($0 == $1)", "all($0 == $1)", "all($0 == $1)",
                       "($0 == $1)"},
    [GX_EXPR_LESS] = {"($0 < $1)", "($0 < $1)", "($0 < $1)", "less_i64($0, $1)", "less_u64($0, $1)",
                      "(!$0 & $1)"},
    [GX_EXPR_LESS_EQUAL] = {"($0 <= $1)", "($0 <= $1)", "($0 <= $1)", "!less_i64($1, $0)",
                            "!less_u64($1, $0)", "(!$0 | $1)"},
};

/* From each family, to each family in their order. */
static const char *const casts[FAMILY_COUNT][FAMILY_COUNT] = {
    [REAL] = {"$0", "i32(i64_from_f32($0).x)", "i64_from_f32($0).x", "i64_from_f32($0)",
              "i64_from_f32($0)", "(magnitude_bits($0) != 0u)"},
    [SIGNED] = {"f32($0)", "$0", "u32($0)", "wide_from_i32($0)", "wide_from_i32($0)", "($0 != 0i)"},
    [UNSIGNED] = {"f32($0)", "i32($0)", "$0", "wide($0, 0u)", "wide($0, 0u)", "($0 != 0u)"},
    [SIGNED_WIDE] = {"f32_from_i64($0)", "i32($0.x)", "$0.x", "$0", "$0", "!is_zero_wide($0)"},
    [UNSIGNED_WIDE] = {"f32_from_u64($0)", "i32($0.x)", "$0.x", "$0", "$0", "!is_zero_wide($0)"},
    [LOGICAL] = {"f32($0)", "i32($0)", "u32($0)", "wide(u32($0), 0u)", "wide(u32($0), 0u)", "$0"},
};

static family family_of(gx_dtype type) {
    if (type == GX_BOOL)
        return LOGICAL;
    if (gx_dtype_is_float(type))
        return REAL;
    if (gx_dtype_bits(type) == 64)
        return gx_dtype_is_signed(type) ? SIGNED_WIDE : UNSIGNED_WIDE;
    return type == GX_NONE || gx_dtype_is_signed(type) ? SIGNED : UNSIGNED;
}

const char *gx_wgsl_type(gx_dtype type) {
    static const char *const names[FAMILY_COUNT] = {"f32", "i32", "u32", "wide", "wide", "bool"};
    return names[family_of(type)];
}

static const char *spell_type(gx_printer *printer, gx_dtype type) {
    (void)printer;
    return gx_wgsl_type(type);
}

static const char *declare(gx_printer *printer, gx_dtype type, const char *name, const char *value,
                           bool is_mutable) {
    return gx_arena_printf(printer->arena, "%s %s: %s = %s", is_mutable ? "var" : "let", name,
                           gx_wgsl_type(type), value);
}

static const char *spell_i32(gx_printer *printer, int64_t value) {
    if (value < INT32_MIN || value > INT32_MAX)
        gx_wgsl_refuse(gx_wgsl_writer_of(printer), "the index %" PRId64 " needs more than 32 bits",
                       value);
    if (value < 0)
        return gx_arena_printf(printer->arena, "i32(%" PRId64 ")", value);
    return gx_arena_printf(printer->arena, "%" PRId64 "i", value);
}

static const char *spell_symbol(gx_printer *printer, size_t position) {
    if (gx_wgsl_writer_of(printer)->target->checks_uniformity)
        return gx_arena_printf(printer->arena, "symbol_at(%zuu)", position);
    return gx_arena_printf(printer->arena, "symbol%zu", position);
}

static const char *spell_division(gx_printer *printer, gx_atom_kind kind, const char *left,
                                  const char *right, bool may_be_negative) {
    return gx_arena_printf(printer->arena, "%s%s(%s, %s)", may_be_negative ? "floor_" : "",
                           kind == GX_ATOM_DIV ? "quotient" : "modulo", left, right);
}

/* To the nearest value that `stored` holds; an integer wraps. */
static const char *narrow(gx_arena *arena, gx_dtype stored, const char *value) {
    if (stored == GX_BOOL || gx_dtype_bits(stored) >= 32)
        return value;
    return gx_wgsl_decode(arena, stored, gx_wgsl_encode(arena, stored, value));
}

static const char *cast(gx_arena *arena, gx_dtype from, gx_dtype to, const char *value) {
    return narrow(arena, to, gx_wgsl_fill(arena, casts[family_of(from)][family_of(to)], &value));
}

static const char *index_from_data(gx_printer *printer, gx_dtype type, const char *value) {
    return cast(printer->arena, type, GX_I32, value);
}

/* A float is given by its bits: that is exact, covers infinity, and ignores the locale. */
static const char *spell_constant(gx_printer *printer, const gx_expr *constant) {
    uint64_t bits = (uint64_t)constant->integer;
    uint32_t low = (uint32_t)bits;
    switch (family_of(constant->type)) {
    case REAL:
        memcpy(&low, &(float){(float)constant->real}, sizeof(low));
        return gx_arena_printf(printer->arena, "from_bits(0x%08" PRIx32 "u)", low);
    case SIGNED:
        return spell_i32(printer, constant->integer);
    case UNSIGNED:
        return gx_arena_printf(printer->arena, "%" PRIu32 "u", low);
    case LOGICAL:
        return bits ? "true" : "false";
    default:
        return gx_arena_printf(printer->arena, "wide(%" PRIu32 "u, %" PRIu64 "u)", low, bits >> 32);
    }
}

/* Its reciprocal is exact then, and a normal number too. */
static bool is_power_of_two(const gx_expr *expr) {
    int exponent = 0;
    return expr->op == GX_EXPR_CONSTANT && frexp(expr->real, &exponent) == 0.5 &&
           abs(exponent) < FLT_MAX_EXP - 2;
}

static const char *pattern_of(const gx_wgsl_writer *writer, const gx_expr *expr) {
    family operands = family_of(expr->operands[0]->type);
    if (operands == REAL && expr->op == GX_EXPR_DIV && !writer->target->divides_exactly)
        return is_power_of_two(expr->operands[1]) ? "($0 * reciprocal_of_power($1))"
                                                  : "rounded_quotient($0, hidden($1))";
    return operators[expr->op][operands];
}

static const char *hide_if_constant(gx_arena *arena, const gx_expr *expr, size_t operand,
                                    const char *value) {
    bool is_arithmetic = expr->type == GX_F32 && expr->op >= GX_EXPR_ADD && expr->op <= GX_EXPR_DIV;
    if (is_arithmetic && expr->operands[operand]->op == GX_EXPR_CONSTANT)
        return gx_arena_printf(arena, "hidden_constant(%s)", value);
    return value;
}

static const char *spell_operator(gx_printer *printer, const gx_expr *expr,
                                  const char *const *operands) {
    gx_wgsl_writer *writer = gx_wgsl_writer_of(printer);
    const char *pattern = pattern_of(writer, expr);
    if (!pattern) {
        gx_wgsl_refuse(writer, "one of its operations is not defined on %s",
                       gx_dtype_name(expr->operands[0]->type));
        return operands[0];
    }
    const char *values[GX_COUNT(expr->operands)] = {0};
    for (size_t i = 0; i < expr->operand_count; i++)
        values[i] = hide_if_constant(printer->arena, expr, i, operands[i]);
    return narrow(printer->arena, expr->type, gx_wgsl_fill(printer->arena, pattern, values));
}

static const char *spell_operation(gx_printer *printer, const gx_expr *expr,
                                   const char *const *operands) {
    gx_arena *arena = printer->arena;
    switch (expr->op) {
    case GX_EXPR_CONSTANT:
        return spell_constant(printer, expr);
    case GX_EXPR_INDEX:
        return cast(arena, GX_I32, expr->type, operands[0]);
    case GX_EXPR_SELECT:
        return gx_wgsl_fill(arena, "select($2, $1, $0)", operands);
    case GX_EXPR_BITCAST:
        if (expr->type == GX_F32 || expr->operands[0]->type == GX_F32)
            return gx_arena_printf(arena, "bitcast<%s>(%s)", gx_wgsl_type(expr->type), operands[0]);
        return cast(arena, expr->operands[0]->type, expr->type, operands[0]);
    case GX_EXPR_CAST:
        return cast(arena, expr->operands[0]->type, expr->type, operands[0]);
    case GX_EXPR_NARROW:
        if (expr->stored == GX_F16 && gx_wgsl_writer_of(printer)->target->has_halves)
            return gx_wgsl_fill(arena, "round_to_float16($0)", operands);
        return narrow(arena, expr->stored, operands[0]);
    default:
        return spell_operator(printer, expr, operands);
    }
}

static void print_fault(gx_printer *printer, size_t site, const char *value) {
    gx_print_line(printer, "latch_fault(%zuu, %s);", site, value);
}

const gx_dialect gx_wgsl_dialect = {
    .type = spell_type,
    .declare = declare,
    .index_literal = spell_i32,
    .symbol = spell_symbol,
    .divide = spell_division,
    .index_from_data = index_from_data,
    .operation = spell_operation,
    .fault = print_fault,
    .widest_access = gx_wgsl_widest_access,
    .read = gx_wgsl_read,
    .write = gx_wgsl_write,
};
