/* Takes the body of a recurrent layer apart into its weights and its cell: see gx_cell. */
#include "ir/fusion/builder.h"

typedef struct dissection {
    gx_builder *build;
    gx_algebra *algebra;
    gx_cell cell;
    bool fits;
} dissection;

static bool loads_itself(const dissection *work, const gx_expr *expr) {
    return expr->op == GX_EXPR_LOAD && gx_loaded_unit(expr) == work->build->unit;
}

static const gx_expr *gate_of(dissection *work, const gx_expr *weight) {
    gx_cell *cell = &work->cell;
    size_t gate = 0;
    while (gate < cell->gate_count && cell->weights[gate] != weight)
        gate++;
    if (gate == GX_MOST_GATES)
        work->fits = false;
    else if (gate == cell->gate_count)
        cell->weights[cell->gate_count++] = weight;
    return gx_expr_argument(work->algebra, GX_F32, GX_MOST_STATES + gate);
}

static const gx_expr *name_argument(void *context, const gx_expr *expr) {
    dissection *work = context;
    gx_algebra *algebra = work->algebra;
    int64_t start = 0;
    if (loads_itself(work, expr) &&
        gx_dim_is_constant(gx_dim_sub(algebra, expr->coordinates[2], work->cell.unit.index),
                           &start))
        return gx_expr_argument(algebra, GX_F32,
                                (size_t)(start / work->build->unit->prim.layer->units));
    if (expr->op != GX_EXPR_REDUCE || expr->operands[0]->op != GX_EXPR_MUL)
        return expr;
    const gx_expr *const *factors = expr->operands[0]->operands;
    for (size_t side = 0; side < 2; side++)
        if (loads_itself(work, factors[side]))
            return gate_of(work, gx_expr_at(algebra, factors[1 - side], expr->axis.index,
                                            work->cell.depth.index));
    return expr;
}

static void check_part(void *context, const gx_expr *expr) {
    dissection *work = context;
    work->fits = work->fits && !loads_itself(work, expr);
}

/* The body for one of a unit's states at a step, with arguments where it loads itself. */
static const gx_expr *state_at(dissection *work, const gx_dim *const *place) {
    gx_unit *unit = work->build->unit;
    gx_fusion *fusion = work->build->fusion;
    const gx_expr *value =
        gx_expr_rewrite(work->algebra, gx_load_expand(fusion, gx_unit_load(fusion, unit, place)),
                        &(gx_rewrite){.replace = name_argument, .context = work});
    gx_expr_visit(work->algebra, value, check_part, work);
    return gx_build_expr(work->build, value);
}

const gx_cell *gx_build_cell(gx_builder *build) {
    gx_algebra *algebra = build->fusion->algebra;
    const gx_prim *prim = &build->unit->prim;
    const gx_dim *groups = gx_dim_constant(algebra, prim->layer->groups);
    const gx_dim *units = gx_dim_constant(algebra, prim->layer->units);
    dissection work = {build, algebra, .fits = true};
    gx_cell *cell = &work.cell;
    cell->group = gx_axis_new(algebra, groups);
    cell->sample = gx_axis_new(algebra, gx_dim_div(algebra, prim->shape[0], groups));
    cell->turn = gx_axis_new(algebra, gx_dim_affine(algebra, prim->shape[1], 1, -1));
    cell->unit = gx_axis_new(algebra, units);
    cell->depth = gx_axis_new(algebra, units);
    cell->operand_type = prim->layer->operand_type;
    cell->state_count = (size_t)(prim->shape[2]->constant / prim->layer->units);
    const gx_dim *row =
        gx_dim_add(algebra, gx_dim_mul(algebra, cell->sample.index, groups), cell->group.index);
    for (size_t state = 0; state < cell->state_count; state++) {
        const gx_dim *place[] = {
            row, gx_dim_constant(algebra, 0),
            gx_dim_affine(algebra, cell->unit.index, 1, (int64_t)state * prim->layer->units)};
        cell->first[state] = state_at(&work, place);
        place[1] = gx_dim_affine(algebra, cell->turn.index, 1, 1);
        cell->next[state] = state_at(&work, place);
        place[1] = build->kernel.recurrence.step.index;
        cell->offsets[state] = gx_unit_offset(build->fusion, build->unit, place);
    }
    for (size_t gate = 0; gate < cell->gate_count; gate++) {
        work.fits = work.fits && !gx_expr_uses(algebra, cell->weights[gate], cell->sample.index);
        cell->weights[gate] = gx_build_expr(build, cell->weights[gate]);
    }
    if (!work.fits || cell->gate_count == 0)
        return NULL;
    return gx_arena_copy(build->fusion->arena, cell, 1, sizeof *cell);
}
