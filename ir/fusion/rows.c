/* Finds the maps that hang on a fold, and the axes along which they do. Where a reshape has merged
 * axes that such a map must tell apart, as round a group norm, they are split again. */
#include "ir/fusion/passes.h"

/* A mean serves the variance and the result. One that serves more is bound to be stored. */
#define MAX_ROW_CONSUMERS 2

gx_axis_set gx_rows_of_load(gx_fusion *fusion, const gx_unit *unit, const gx_expr *load) {
    gx_axis_set rows = 0;
    for (size_t i = 0; i < load->prim->rank; i++)
        if (gx_axis_set_has(gx_loaded_unit(load)->reduction.rows, i))
            rows |= gx_unit_axes_of_dim(fusion, unit, load->coordinates[i]);
    return rows;
}

bool gx_row_always_exists(gx_fusion *fusion, const gx_use *use) {
    gx_algebra *algebra = fusion->algebra;
    const gx_unit *source = gx_loaded_unit(use->load);
    for (size_t i = 0; i < source->prim.rank && use->is_guarded; i++) {
        const gx_dim *row = use->load->coordinates[i];
        if (gx_axis_set_has(source->reduction.rows, i) &&
            (gx_survey_expr(fusion, gx_expr_index(algebra, GX_I64, row)).has_data ||
             gx_expr_index_within(algebra, row, source->prim.shape[i]) !=
                 gx_expr_integer(algebra, GX_BOOL, true)))
            return false;
    }
    return true;
}

void gx_unit_find_rows(gx_fusion *fusion, gx_unit *unit) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    unit->reduction.rows = 0;
    unit->reduction.needs_rows = unit->reduction.has_folds = survey.folds.count > 0;
    for (size_t i = 0; i < survey.folds.count; i++)
        unit->reduction.rows |= gx_unit_axes_of_expr(fusion, unit, survey.folds.items[i]);
    for (size_t i = 0; i < survey.uses.count && !unit->reduction.has_folds; i++) {
        const gx_use *use = &survey.uses.items[i];
        const gx_unit *source = gx_loaded_unit(use->load);
        if (!source->reduction.needs_rows || source->reduction.needs_partials ||
            source->is_output || source->is_constant || !gx_row_always_exists(fusion, use) ||
            source->consumers.count > MAX_ROW_CONSUMERS)
            continue;
        bool is_spread = gx_typical_elements(fusion, source) < gx_typical_elements(fusion, unit);
        if (is_spread || (source->consumers.count == 1 && !unit->reduction.needs_rows)) {
            unit->reduction.needs_rows = true;
            unit->reduction.rows = gx_rows_of_load(fusion, unit, use->load);
        }
    }
}

/* ---- Splitting axes ---- */

const gx_dim *gx_dim_seam(gx_algebra *algebra, const gx_dim *coordinate, gx_axis axis) {
    for (size_t i = 0; i < coordinate->term_count; i++) {
        const gx_atom *atom = coordinate->terms[i].factors[coordinate->terms[i].factor_count - 1];
        if (atom->kind == GX_ATOM_DIV && atom->left == axis.index && atom->right->is_size &&
            gx_dim_is(gx_dim_mod(algebra, axis.extent, atom->right), 0))
            return atom->right;
    }
    return NULL;
}

/* The same elements with `axis` as two, the inner of length `seam`. `unit` becomes a view of it. */
static gx_unit *split_axis(gx_fusion *fusion, gx_unit *unit, size_t axis, const gx_dim *seam) {
    gx_algebra *algebra = fusion->algebra;
    const gx_prim *prim = &unit->prim;
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < prim->rank; i++) {
        shape[i + (i > axis)] = prim->shape[i];
        at[i + (i > axis)] = prim->index[i];
    }
    shape[axis] = gx_dim_div(algebra, prim->shape[axis], seam);
    shape[axis + 1] = seam;
    gx_dim_unflatten(algebra, prim->index[axis], shape + axis, 2, at + axis);
    gx_unit *finer = gx_unit_new(fusion, prim->type, prim->rank + 1, shape);
    const gx_expr *view = gx_unit_load(fusion, finer, at);
    for (size_t i = 0; i < prim->rank; i++)
        at[i] = finer->prim.index[i + (i > axis)];
    at[axis] = gx_dim_flatten(algebra, finer->prim.index + axis, shape + axis, 2);
    finer->parts[GX_PART_BODY] = gx_load_expand(fusion, gx_unit_load(fusion, unit, at));
    finer->consumers = unit->consumers;
    finer->provenance.valued_view = unit->original && unit->original->value ? unit : NULL;
    gx_unit_credit(finer, unit);
    gx_unit_absorb(fusion, finer, unit);
    unit->consumers = (gx_units){0};
    unit->parts[GX_PART_BODY] = view;
    return finer;
}

/* Splits one axis at which a load as large as the unit has a seam, if there is one. */
static gx_unit *split_at_seam(gx_fusion *fusion, gx_unit *unit, size_t split_mark) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    bool is_norm = unit->reduction.needs_rows && unit->reduction.rows != gx_unit_all_axes(unit);
    for (size_t i = 0; i < survey.uses.count && unit->prim.rank < GX_MAX_PRIM_RANK; i++) {
        const gx_expr *load = survey.uses.items[i].load;
        const gx_unit *source = gx_loaded_unit(load);
        if ((!is_norm && source->mark != split_mark) ||
            gx_typical_elements(fusion, source) != gx_typical_elements(fusion, unit))
            continue;
        for (size_t axis = 0; axis < unit->prim.rank; axis++) {
            gx_axis own = {unit->prim.index[axis], unit->prim.shape[axis]};
            for (size_t j = 0; j < load->prim->rank; j++) {
                const gx_dim *seam = gx_dim_seam(fusion->algebra, load->coordinates[j], own);
                if (seam)
                    return split_axis(fusion, unit, axis, seam);
            }
        }
    }
    return NULL;
}

typedef struct splitter {
    gx_fusion *fusion;
    size_t view_mark;
} splitter;

static const gx_expr *look_through(void *context, const gx_expr *expr) {
    const splitter *pass = context;
    while (expr->op == GX_EXPR_LOAD && gx_loaded_unit(expr)->mark == pass->view_mark)
        expr = gx_load_expand(pass->fusion, expr);
    return expr;
}

void gx_fusion_split_axes(gx_fusion *fusion) {
    size_t split_mark = ++fusion->mark;
    splitter pass = {fusion, ++fusion->mark};
    const gx_rewrite rewrite = {.replace = look_through, .context = &pass};
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (fusion->units.count > count)
            gx_unit_rewrite(fusion, unit, &rewrite);
        while (unit && unit->prim.kind == GX_PRIM_MAP && gx_unit_is_optional(unit) &&
               !unit->is_constant) {
            gx_unit_find_rows(fusion, unit);
            gx_unit *finer = split_at_seam(fusion, unit, split_mark);
            if (finer) {
                unit->mark = pass.view_mark;
                finer->mark = split_mark;
            }
            unit = finer;
        }
    }
}
