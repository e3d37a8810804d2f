/* A norm of a norm's result shares its kernel, even where that result must be stored too, as a
 * residual sum is:   h = x + norm(y);   n = norm(h).   The second computes h again, in registers.
 */
#include "ir/fusion/passes.h"

#define LONGEST_ROW 16384
#define MOST_FOLDS 4

static bool is_plain_norm(gx_fusion *fusion, const gx_unit *unit, gx_map_form *form) {
    if (unit->prim.kind != GX_PRIM_MAP || unit->is_constant || unit->in_place.state ||
        unit->prim.rank == 0 || unit->parts[GX_PART_IS_NEEDED] || !unit->reduction.has_folds ||
        unit->reduction.needs_partials || unit->siblings.leader || unit->siblings.next)
        return false;
    *form = gx_map_form_of(fusion, unit);
    return form->has_folds && form->columns == 1U << (unit->prim.rank - 1) &&
           !form->survey.has_loops && !form->survey.has_faults && unit->layout.dropped == 0;
}

static bool loads_own_row(const gx_unit *unit, const gx_use *use) {
    const gx_prim *source = use->load->prim;
    bool is_own = !use->is_guarded && source->rank == unit->prim.rank;
    for (size_t i = 0; is_own && i < source->rank; i++)
        is_own = source->shape[i] == unit->prim.shape[i] &&
                 (i + 1 == source->rank || use->load->coordinates[i] == unit->prim.index[i]);
    return is_own;
}

gx_unit *gx_norm_before(gx_fusion *fusion, const gx_unit *unit) {
    gx_map_form form;
    gx_map_form earlier;
    if (!fusion->policy->chains_norms || !is_plain_norm(fusion, unit, &form))
        return NULL;
    gx_unit *first = NULL;
    size_t loads = 0;
    for (size_t i = 0; i < form.survey.uses.count; i++) {
        const gx_use *use = &form.survey.uses.items[i];
        gx_unit *source = gx_loaded_unit(use->load);
        if (source->is_constant)
            continue;
        if ((first && source != first) || !loads_own_row(unit, use))
            return NULL;
        first = source;
        loads++;
    }
    bool fits = first && is_plain_norm(fusion, first, &earlier) &&
                form.survey.folds.count + earlier.survey.folds.count <= MOST_FOLDS &&
                form.survey.size + (loads + 1) * earlier.survey.size <= GX_KERNEL_SIZE_LIMIT &&
                unit->sources.count + first->sources.count < fusion->policy->max_slots;
    const gx_dim *length = unit->prim.shape[unit->prim.rank - 1];
    return fits && gx_dim_is_small(fusion->algebra, length, LONGEST_ROW) ? first : NULL;
}

/* Where an axis of one element goes makes no difference. */
static bool is_row_major(const gx_unit *unit) {
    size_t least = 0;
    for (size_t i = 0; i < unit->prim.rank; i++) {
        size_t axis = unit->layout.order[i];
        if (!gx_axis_set_has(gx_unit_all_axes(unit), axis))
            continue;
        if (axis < least)
            return false;
        least = axis;
    }
    return true;
}

static bool lie_alike(gx_fusion *fusion, const gx_unit *first, const gx_unit *second) {
    return !first->sharing.whole && !second->sharing.whole && is_row_major(first) &&
           is_row_major(second) && !gx_map_form_of(fusion, first).rows_are_adjacent;
}

typedef struct chain {
    gx_fusion *fusion;
    const gx_unit *first;
} chain;

static const gx_expr *compute_again(void *context, const gx_expr *expr) {
    const chain *link = context;
    bool is_first = expr->op == GX_EXPR_LOAD && gx_loaded_unit(expr) == link->first;
    return is_first ? gx_load_expand(link->fusion, expr) : expr;
}

void gx_fusion_chain_norms(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        gx_unit *first = gx_norm_before(fusion, unit);
        if (!first || !lie_alike(fusion, first, unit))
            continue;
        chain link = {fusion, first};
        gx_unit_rewrite(fusion, unit, &(gx_rewrite){.replace = compute_again, .context = &link});
        first->siblings.next = unit;
        unit->siblings.leader = first;
        gx_unit_absorb(fusion, first, unit);
    }
}
