/* Forms of float32 operations that take fewer instructions, or no branch, at the same accuracy.
 * They matter in a matmul's epilogue. The functions are in kernels/prelude.cuh. */
#include "backends/cuda/codegen/generators.h"

#include <math.h>

static bool is_constant(const gx_expr *expr, double value) {
    return expr->op == GX_EXPR_CONSTANT && expr->real == value;
}

/* The other operand, if `expr` is `op` of this constant and something. */
static const gx_expr *beside(const gx_expr *expr, gx_expr_op op, double constant) {
    if (!expr || expr->op != op)
        return NULL;
    if (is_constant(expr->operands[1], constant))
        return expr->operands[0];
    return is_constant(expr->operands[0], constant) ? expr->operands[1] : NULL;
}

static const gx_expr *inside(const gx_expr *expr, gx_expr_op op) {
    return expr && expr->op == op ? expr->operands[0] : NULL;
}

static bool is_between(const gx_expr *expr, double least, double most) {
    return expr->op == GX_EXPR_CONSTANT && expr->real >= least && expr->real <= most;
}

/* A factor such as Gelu's 1 / sqrt(2) goes into the polynomial's coefficients. */
static const char *spell_one_plus_erf(gx_printer *printer, const gx_expr *argument,
                                      bool is_halved) {
    const char *scale = "1.0";
    bool is_product = argument->op == GX_EXPR_MUL && is_between(argument->operands[1], 0.5, 1);
    if (is_product || (argument->op == GX_EXPR_DIV && is_between(argument->operands[1], 1, 2))) {
        scale = gx_arena_printf(printer->arena, "1.0 %s %s", is_product ? "*" : "/",
                                gx_print_expr(printer, argument->operands[1]));
        argument = argument->operands[0];
    }
    return gx_arena_printf(printer->arena, "one_plus_erf<%s>(%s, %s)", is_halved ? "true" : "false",
                           gx_print_expr(printer, argument), scale);
}

/* The spellings of Gelu. */
static const char *spell_sum(gx_printer *printer, const gx_expr *sum) {
    const gx_expr *argument = inside(beside(sum, GX_EXPR_ADD, 1), GX_EXPR_ERF);
    if (argument)
        return spell_one_plus_erf(printer, argument, false);
    argument = inside(beside(beside(sum, GX_EXPR_ADD, 0.5), GX_EXPR_MUL, 0.5), GX_EXPR_ERF);
    if (argument)
        return spell_one_plus_erf(printer, argument, true);
    argument = inside(beside(sum, GX_EXPR_ADD, 1), GX_EXPR_TANH);
    if (argument)
        return gx_arena_printf(printer->arena, "one_plus_tanh(%s)",
                               gx_print_expr(printer, argument));
    return NULL;
}

/* The x of (x < 0 ? e : 1) / (1 + e) with e = exp(-|x|), which is how Sigmoid is lowered. */
static const gx_expr *sigmoid_argument(const gx_expr *quotient) {
    const gx_expr *small = beside(quotient->operands[1], GX_EXPR_ADD, 1);
    const gx_expr *argument = inside(inside(inside(small, GX_EXPR_EXP), GX_EXPR_NEG), GX_EXPR_ABS);
    const gx_expr *choice = quotient->operands[0];
    const gx_expr *test = inside(choice, GX_EXPR_SELECT);
    bool matches = argument && inside(test, GX_EXPR_LESS) == argument &&
                   is_constant(test->operands[1], 0) && choice->operands[1] == small &&
                   is_constant(choice->operands[2], 1);
    return matches ? argument : NULL;
}

/* A constant, or most likely a row's statistic. The compiler already makes a product of a division
 * by a power of two. */
static bool is_shared(const gx_printer *printer, const gx_expr *divisor) {
    int exponent = 0;
    if (divisor->op == GX_EXPR_CONSTANT)
        return fabs(frexp(divisor->real, &exponent)) != 0.5;
    return divisor->op == GX_EXPR_UNIFORM || printer->kernel->kind == GX_KERNEL_ROW;
}

const char *gx_cuda_spell_shortcut(gx_printer *printer, const gx_expr *expr,
                                   const char *const *operands) {
    if (expr->type != GX_F32)
        return NULL;
    if (expr->op == GX_EXPR_ADD)
        return spell_sum(printer, expr);
    const gx_expr *argument = expr->op == GX_EXPR_DIV ? sigmoid_argument(expr) : NULL;
    if (argument)
        return gx_arena_printf(printer->arena, "sigmoid(%s)", gx_print_expr(printer, argument));
    if (expr->op == GX_EXPR_DIV && is_shared(printer, expr->operands[1]))
        return gx_arena_printf(printer->arena, "quotient_by_shared(%s, %s)", operands[0],
                               operands[1]);
    return NULL;
}
