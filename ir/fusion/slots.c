/* Cuts up a map that loads more units than one kernel can be given, such as a wide Concat. */
#include "ir/fusion/passes.h"

typedef struct cutter {
    gx_fusion *fusion;
    gx_unit *unit;
    size_t limit; /* of the sources of one kernel */
} cutter;

static size_t source_count(gx_fusion *fusion, const gx_expr *expr) {
    gx_survey survey = gx_survey_expr(fusion, expr);
    return gx_survey_source_count(fusion, &survey);
}

/* Stores `expr` wherever `reached` holds; elsewhere it must not be computed. */
static const gx_expr *store(const cutter *cut, const gx_expr *expr, const gx_expr *reached) {
    gx_algebra *algebra = cut->fusion->algebra;
    const gx_expr *body =
        gx_expr_branch(algebra, reached, expr, gx_expr_integer(algebra, expr->type, 0));
    gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
    const gx_expr *load;
    size_t count = gx_unit_axes_in(cut->fusion, cut->unit, body, axes);
    gx_unit *stored = gx_unit_outline(cut->fusion, body, axes, count, &load);
    gx_unit_credit(stored, cut->unit);
    return load;
}

static const gx_expr *reaching(gx_algebra *algebra, const gx_expr *expr, size_t operand,
                               const gx_expr *reached) {
    if (expr->op != GX_EXPR_BRANCH || operand == 0)
        return reached;
    const gx_expr *condition = expr->operands[0];
    if (operand == 2)
        condition = gx_expr_unary(algebra, GX_EXPR_NOT, condition);
    if (gx_expr_is_index_condition(condition))
        return gx_expr_binary(algebra, GX_EXPR_AND, reached, condition);
    return gx_expr_branch(algebra, reached, condition, gx_expr_integer(algebra, GX_BOOL, false));
}

static const gx_expr *cut_down(const cutter *cut, const gx_expr *expr, const gx_expr *reached) {
    gx_fusion *fusion = cut->fusion;
    if (expr->operand_count == 0 || expr->op == GX_EXPR_REDUCE ||
        source_count(fusion, expr) <= cut->limit)
        return expr;
    const gx_expr *operands[3] = {0};
    const gx_expr *reaches[3] = {0};
    size_t counts[3] = {0};
    for (size_t i = 0; i < expr->operand_count; i++) {
        reaches[i] = reaching(fusion->algebra, expr, i, reached);
        operands[i] = cut_down(cut, expr->operands[i], reaches[i]);
        counts[i] = source_count(fusion, operands[i]);
    }
    while (counts[0] + counts[1] + counts[2] > cut->limit) {
        size_t widest = counts[1] > counts[0];
        widest = counts[2] > counts[widest] ? 2 : widest;
        if (counts[widest] <= 1)
            break;
        operands[widest] = store(cut, operands[widest], reaches[widest]);
        counts[widest] = 1;
    }
    return gx_expr_with_operands(fusion->algebra, expr, operands);
}

void gx_fusion_limit_slots(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        const cutter cut = {fusion, unit, fusion->policy->max_slots - 1};
        if (unit->prim.kind == GX_PRIM_MAP && unit->sources.count > cut.limit)
            unit->parts[GX_PART_BODY] = cut_down(&cut, unit->parts[GX_PART_BODY],
                                                 gx_expr_integer(fusion->algebra, GX_BOOL, true));
    }
}
