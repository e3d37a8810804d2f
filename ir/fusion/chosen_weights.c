/* Weights that data chooses from a stack, one matrix for each batch, as experts' are. The whole
 * stack is packed once, as if each of its matrices were a batch, and the choice then picks one. */
#include "ir/fusion/passes.h"

typedef struct choice {
    gx_fusion *fusion;
    const gx_atom *atom; /* the index into the stack */
    gx_axis stack;
} choice;

static void find_choice(void *context, const gx_expr *expr) {
    choice *found = context;
    if (expr->op != GX_EXPR_LOAD || expr->rank == 0 || !gx_loaded_unit(expr)->is_constant)
        return;
    const gx_dim *first = expr->coordinates[0];
    for (size_t i = 0; i < first->term_count; i++) {
        const gx_atom *atom = first->terms[i].factors[0];
        if (atom->kind == GX_ATOM_DATA && atom->data->op == GX_EXPR_LOAD &&
            atom->data->type == GX_I64 && gx_dim_is_constant(atom->left, NULL) &&
            !gx_loaded_unit(atom->data)->is_constant)
            found->atom = atom;
    }
}

static const gx_expr *count_through_stack(void *context, const gx_expr *expr) {
    const choice *found = context;
    return expr == found->atom->data
               ? gx_expr_index(found->fusion->algebra, GX_I64, found->stack.index)
               : expr;
}

/* Whether only the batch decides the choice, and only the choice which weights a batch has. */
static bool goes_by_batch(const choice *found, const gx_product *product, const gx_expr *stacked) {
    gx_algebra *algebra = found->fusion->algebra;
    const gx_expr *data = found->atom->data;
    return !gx_expr_uses(algebra, stacked, product->axes[GX_ROLE_BATCH].index) &&
           !gx_expr_uses(algebra, data, product->axes[GX_ROLE_COLUMN].index) &&
           !gx_expr_uses(algebra, data, product->depth[0].index);
}

/* The weights along `found->stack`; NULL unless they are chosen. */
static const gx_expr *find_stack(const gx_unit *unit, choice *found) {
    gx_algebra *algebra = found->fusion->algebra;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    if (!right || unit->product->depth_count != 1 || gx_unit_is_attention(unit))
        return NULL;
    gx_expr_visit(algebra, right, find_choice, found);
    if (!found->atom)
        return NULL;
    found->stack = gx_axis_new(algebra, found->atom->left);
    const gx_expr *stacked = gx_expr_rewrite(
        algebra, right, &(gx_rewrite){.replace = count_through_stack, .context = found});
    return goes_by_batch(found, unit->product, stacked) ? stacked : NULL;
}

bool gx_product_chooses_weights(gx_fusion *fusion, const gx_unit *unit) {
    choice found = {fusion};
    const gx_expr *stacked = fusion->policy->has_expert_matmuls ? find_stack(unit, &found) : NULL;
    if (!stacked)
        return false;
    gx_survey survey = gx_survey_expr(fusion, stacked);
    return gx_survey_is_constant(&survey) &&
           gx_dim_is_constant(unit->product->depth[0].extent, NULL) &&
           gx_dim_is_constant(unit->product->axes[GX_ROLE_COLUMN].extent, NULL);
}

bool gx_pack_chosen_weights(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    const gx_fusion_policy *policy = fusion->policy;
    gx_product *product = unit->product;
    choice found = {fusion};
    bool packs = policy->panel_columns > 0 || policy->wants_code_lines;
    const gx_expr *stacked = packs ? find_stack(unit, &found) : NULL;
    if (!stacked)
        return false;

    gx_axis batch = product->axes[GX_ROLE_BATCH];
    product->axes[GX_ROLE_BATCH] = found.stack;
    unit->parts[GX_PART_RIGHT] = stacked;
    gx_weights weights = gx_product_weights(fusion, unit);
    if (weights != GX_WEIGHTS_NONE && policy->panel_columns > 0)
        gx_pack_in_panels(fusion, unit, weights);
    else if (weights == GX_WEIGHTS_QUANTISED)
        gx_pack_code_lines(fusion, unit);
    product->axes[GX_ROLE_BATCH] = batch;
    unit->parts[GX_PART_RIGHT] =
        gx_expr_at(algebra, unit->parts[GX_PART_RIGHT], found.stack.index, gx_atom_dim(found.atom));
    return weights == GX_WEIGHTS_QUANTISED ||
           (weights != GX_WEIGHTS_NONE && policy->panel_columns > 0);
}
