#include "ir/analysis/levels.h"

#include "base/dtype.h"
#include "ir/analysis/operand.h"
#include "ir/analysis/quantisation.h"

/* If `*expr` is an `op`, it becomes its left operand and this gives the right; else `otherwise`. */
static const gx_expr *take(const gx_expr **expr, gx_expr_op op, const gx_expr *otherwise) {
    if ((*expr)->op != op)
        return otherwise;
    const gx_expr *right = (*expr)->operands[1];
    *expr = (*expr)->operands[0];
    return right;
}

bool gx_levels_find(gx_algebra *algebra, const gx_expr *expr, gx_levels *out) {
    *out = (gx_levels){.mask = gx_expr_integer(algebra, GX_BOOL, true)};
    if (expr->op == GX_EXPR_BRANCH && gx_expr_is_masked(expr)) {
        out->mask = expr->operands[0];
        expr = expr->operands[1];
    }
    if (expr->type == GX_F32) {
        out->scale = take(&expr, GX_EXPR_MUL, gx_expr_real(algebra, GX_F32, 1));
        if (expr->op != GX_EXPR_CAST)
            return false;
        expr = expr->operands[0];
    }
    if (expr->type != GX_I32)
        return false;
    out->zero = take(&expr, GX_EXPR_SUB, gx_expr_integer(algebra, GX_I32, 0));
    out->code = expr->operands[0];
    if (expr->op != GX_EXPR_CAST || !gx_is_byte(out->code->type))
        return false;
    gx_bounds zero = gx_integer_bounds(out->zero);
    return zero.low >= gx_dtype_lowest(out->code->type) &&
           zero.high <= gx_dtype_highest(out->code->type);
}

const gx_expr *gx_levels_unscaled(gx_algebra *algebra, const gx_levels *levels) {
    const gx_expr *level = gx_expr_binary(
        algebra, GX_EXPR_SUB, gx_expr_cast(algebra, GX_I32, levels->code), levels->zero);
    return gx_expr_branch(algebra, levels->mask, level, gx_expr_integer(algebra, GX_I32, 0));
}

const gx_expr *gx_levels_padded(gx_algebra *algebra, const gx_levels *levels) {
    return gx_expr_branch(algebra, levels->mask, levels->code,
                          gx_expr_cast(algebra, levels->code->type, levels->zero));
}

bool gx_encoding_find(gx_algebra *algebra, const gx_expr *code, gx_encoding *out) {
    const gx_expr *rest = code->operands[0];
    if (code->op != GX_EXPR_CAST || !gx_is_byte(code->type) ||
        take(&rest, GX_EXPR_MIN, NULL) !=
            gx_expr_real(algebra, GX_F32, gx_dtype_highest(code->type)) ||
        take(&rest, GX_EXPR_MAX, NULL) !=
            gx_expr_real(algebra, GX_F32, gx_dtype_lowest(code->type)))
        return false;
    out->zero = take(&rest, GX_EXPR_ADD, gx_expr_real(algebra, GX_F32, 0));
    if (rest->op != GX_EXPR_ROUND)
        return false;
    out->value = rest->operands[0];
    out->scale = take(&out->value, GX_EXPR_DIV, gx_expr_real(algebra, GX_F32, 1));
    return true;
}
