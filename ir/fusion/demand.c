/* Cuts a unit down to one place along an axis where only that is ever loaded, as when the last or
 * the first token is taken from a transformer's result. It works backward, so a cut spreads.
 * An axis whose length is a sum, as after a Concat, is likewise cut to a first part. */
#include "ir/fusion/passes.h"

/* More than this are not worth surveying: they seldom agree. */
#define MAX_CONSUMERS 4

typedef struct cut {
    gx_fusion *fusion;
    gx_unit *unit;
    size_t axis;
} cut;

/* For each axis, the size at which all loads of the unit have it; NULL where there is none. */
static void find_places(gx_fusion *fusion, const gx_unit *unit, const gx_dim **places) {
    bool is_first = true;
    for (size_t i = 0; i < unit->consumers.count; i++) {
        gx_survey survey = gx_survey_unit(fusion, unit->consumers.items[i]);
        for (size_t j = 0; j < survey.uses.count; j++) {
            const gx_expr *load = survey.uses.items[j].load;
            if (gx_loaded_unit(load) != unit)
                continue;
            for (size_t axis = 0; axis < unit->prim.rank; axis++) {
                const gx_dim *place = load->coordinates[axis];
                bool agrees = place->is_size && (is_first || places[axis] == place);
                places[axis] = agrees ? place : NULL;
            }
            is_first = false;
        }
    }
}

/* The loop that runs through an axis of the unit and nothing else; NULL if there is none. */
static gx_axis *loop_of_product(gx_fusion *fusion, const gx_unit *unit, size_t axis) {
    gx_product *product = unit->product;
    for (size_t i = 0; i < product->axis_count; i++) {
        gx_axis *loop = &product->axes[i];
        size_t users = 0;
        for (size_t j = 0; j < unit->prim.rank; j++)
            users += gx_dim_uses(fusion->algebra, product->place[j], loop->index);
        if (loop->index == product->place[axis] && users == 1)
            return product->roles[i] == GX_ROLE_COLUMN || product->matmul.is_convolution ? NULL
                                                                                         : loop;
    }
    return NULL;
}

static const gx_expr *load_at_start(void *context, const gx_expr *expr) {
    const cut *made = context;
    if (expr->op != GX_EXPR_LOAD || gx_loaded_unit(expr) != made->unit)
        return expr;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < expr->prim->rank; i++)
        at[i] = i == made->axis ? gx_dim_constant(made->fusion->algebra, 0) : expr->coordinates[i];
    return gx_unit_load(made->fusion, made->unit, at);
}

/* The unit is then no longer all of a value. */
static void take_loop(gx_unit *unit, size_t axis, gx_axis *loop, gx_axis shorter) {
    *loop = shorter;
    unit->prim.index[axis] = shorter.index;
    unit->prim.shape[axis] = shorter.extent;
    if (unit->product)
        unit->product->place[axis] = shorter.index;
    unit->original = NULL;
    unit->provenance.valued_view = NULL;
}

static void try_cut(gx_fusion *fusion, gx_unit *unit, size_t axis, const gx_dim *place) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis own = {unit->prim.index[axis], unit->prim.shape[axis]};
    gx_axis *loop = unit->product ? loop_of_product(fusion, unit, axis) : &own;
    if (!loop ||
        gx_expr_index_within(algebra, place, own.extent) != gx_expr_integer(algebra, GX_BOOL, true))
        return;
    cut made = {fusion, unit, axis};
    for (size_t i = 0; i < unit->consumers.count; i++)
        gx_unit_rewrite(fusion, unit->consumers.items[i],
                        &(gx_rewrite){.replace = load_at_start, .context = &made});
    gx_unit_rewrite(fusion, unit, &(gx_rewrite){1, &loop->index, &place});
    take_loop(unit, axis, loop, gx_axis_new(algebra, gx_dim_constant(algebra, 1)));
}

/* ---- The first part of an axis ---- */

static bool is_loaded_within(gx_fusion *fusion, const gx_unit *unit, size_t axis,
                             const gx_dim *length) {
    gx_algebra *algebra = fusion->algebra;
    for (size_t i = 0; i < unit->consumers.count; i++) {
        gx_survey survey = gx_survey_unit(fusion, unit->consumers.items[i]);
        for (size_t j = 0; j < survey.uses.count; j++) {
            const gx_expr *load = survey.uses.items[j].load;
            if (gx_loaded_unit(load) == unit &&
                gx_expr_index_less(algebra, load->coordinates[axis], length) !=
                    gx_expr_integer(algebra, GX_BOOL, true))
                return false;
        }
    }
    return true;
}

static void shorten(gx_fusion *fusion, gx_unit *unit, size_t axis, const gx_dim *length) {
    gx_axis own = {unit->prim.index[axis], unit->prim.shape[axis]};
    gx_axis *loop = unit->product ? loop_of_product(fusion, unit, axis) : &own;
    if (!loop)
        return;
    gx_axis shorter = gx_axis_new(fusion->algebra, length);
    gx_unit_rewrite(fusion, unit, &(gx_rewrite){1, &loop->index, &shorter.index});
    take_loop(unit, axis, loop, shorter);
}

/* Tries the length less each of its symbols. */
static void try_shortening(gx_fusion *fusion, gx_unit *unit, size_t axis) {
    const gx_dim *whole = unit->prim.shape[axis];
    for (size_t i = 0; whole->term_count > 1 && i < whole->term_count; i++) {
        const gx_term *term = &whole->terms[i];
        if (term->factor_count != 1 || term->factors[0]->kind != GX_ATOM_SYMBOL ||
            term->coefficient != 1)
            continue;
        const gx_dim *length = gx_dim_sub(fusion->algebra, whole, gx_atom_dim(term->factors[0]));
        if (is_loaded_within(fusion, unit, axis, length)) {
            shorten(fusion, unit, axis, length);
            return;
        }
    }
}

void gx_fusion_cut_to_demand(gx_fusion *fusion) {
    for (size_t i = fusion->units.count; i-- > 0;) {
        gx_unit *unit = fusion->units.items[i];
        if ((unit->prim.kind != GX_PRIM_MAP && !unit->product) || !gx_unit_is_optional(unit) ||
            unit->is_constant || unit->consumers.count > MAX_CONSUMERS)
            continue;
        const gx_dim *places[GX_MAX_PRIM_RANK] = {0};
        find_places(fusion, unit, places);
        for (size_t axis = 0; axis < unit->prim.rank; axis++)
            if (places[axis] && !gx_dim_is(unit->prim.shape[axis], 1))
                try_cut(fusion, unit, axis, places[axis]);
            else
                try_shortening(fusion, unit, axis);
    }
}
