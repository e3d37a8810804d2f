/* Makes attention's scores cheap, since they are computed for every query and key. */
#include "ir/fusion/passes.h"

#include <math.h>

/* How far into a score its terms are looked for. */
#define MOST_LEVELS 10

/* ---- Factors ---- */

static bool is_factor(const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT && expr->type == GX_F32 && expr->real > 0 &&
           isnormal((float)expr->real);
}

/* Positive constants that multiply or divide become one factor, on the right. */
static const gx_expr *merge_factors(gx_algebra *algebra, const gx_expr *expr) {
    if (expr->op != GX_EXPR_MUL && expr->op != GX_EXPR_DIV)
        return expr;
    size_t side = expr->op == GX_EXPR_DIV || is_factor(expr->operands[1]);
    const gx_expr *scaled = expr->operands[!side];
    if (!is_factor(expr->operands[side]))
        return expr;
    double factor = expr->operands[side]->real;
    factor = expr->op == GX_EXPR_DIV ? 1 / factor : factor;
    if (scaled->op == GX_EXPR_MUL && is_factor(scaled->operands[1])) {
        factor *= scaled->operands[1]->real;
        scaled = scaled->operands[0];
    }
    const gx_expr *merged = gx_expr_real(algebra, GX_F32, factor);
    return is_factor(merged) ? gx_expr_binary(algebra, GX_EXPR_MUL, scaled, merged) : expr;
}

/* Only along the way from the product to the score: what is rounded to an index must not move. */
static const gx_expr *with_plain_factors(gx_algebra *algebra, const gx_expr *score, int levels) {
    gx_expr_op op = score->op;
    if (levels == 0)
        return score;
    if (op == GX_EXPR_SELECT || op == GX_EXPR_BRANCH)
        return (op == GX_EXPR_BRANCH ? gx_expr_branch : gx_expr_select)(
            algebra, score->operands[0],
            with_plain_factors(algebra, score->operands[1], levels - 1),
            with_plain_factors(algebra, score->operands[2], levels - 1));
    if (op == GX_EXPR_TANH)
        return gx_expr_unary(algebra, op,
                             with_plain_factors(algebra, score->operands[0], levels - 1));
    if (op < GX_EXPR_ADD || op > GX_EXPR_DIV)
        return score;
    const gx_expr *left = with_plain_factors(algebra, score->operands[0], levels - 1);
    const gx_expr *right = with_plain_factors(algebra, score->operands[1], levels - 1);
    return merge_factors(algebra, gx_expr_binary(algebra, op, left, right));
}

void gx_fusion_prepare_scores(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (gx_unit_is_attention(unit))
            unit->parts[GX_PART_SCORE] =
                with_plain_factors(fusion->algebra, unit->parts[GX_PART_SCORE], MOST_LEVELS);
    }
}
