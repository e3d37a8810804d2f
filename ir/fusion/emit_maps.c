/* The kernels of maps. Siblings of one size share their loops; others take turns along one. */
#include "ir/fusion/builder.h"

/* The family as a whole. Without folds its rows are single elements. */
typedef struct family_loops {
    bool has_folds;
    bool takes_turns;
    const gx_dim *width;
    gx_axis row;
    gx_axis column;
} family_loops;

static const gx_dim *count_rows(gx_fusion *fusion, const gx_unit *unit, const gx_dim *width) {
    return gx_dim_div(fusion->algebra, gx_unit_extent(fusion, unit, ~unit->layout.dropped), width);
}

static family_loops plan_loops(gx_fusion *fusion, const gx_unit *leader) {
    gx_algebra *algebra = fusion->algebra;
    family_loops loops = {.width = gx_dim_constant(algebra, 1)};
    const gx_unit *member = leader;
    do {
        gx_map_form form = gx_map_form_of(fusion, member);
        loops.has_folds |= form.has_folds;
        if (form.has_folds)
            loops.width = gx_unit_extent(fusion, member, form.columns);
        member = member->siblings.next;
    } while (member);
    const gx_dim *first = count_rows(fusion, leader, loops.width);
    const gx_dim *total = first;
    for (const gx_unit *unit = leader->siblings.next; unit; unit = unit->siblings.next) {
        loops.takes_turns |= count_rows(fusion, unit, loops.width) != first;
        total = gx_dim_add(algebra, total, count_rows(fusion, unit, loops.width));
    }
    loops.row = gx_axis_new(algebra, loops.takes_turns ? total : first);
    loops.column = gx_axis_new(algebra, loops.width);
    return loops;
}

gx_store gx_build_map_store(gx_builder *build) {
    gx_fusion *fusion = build->fusion;
    gx_unit *unit = build->unit;
    const gx_expr *value = gx_build_expr(build, unit->parts[GX_PART_BODY]);
    if (!unit->in_place.state)
        return gx_build_store(build, unit, gx_unit_offset(fusion, unit, build->place), value);
    size_t axis = unit->prim.append->axis;
    const gx_dim *start =
        gx_dim_from_data(fusion->algebra, gx_build_expr(build, unit->parts[GX_PART_TARGET]),
                         unit->in_place.state->prim.shape[axis]);
    build->place[axis] = unit->prim.append->is_scattered
                             ? start
                             : gx_dim_add(fusion->algebra, build->place[axis], start);
    return gx_build_store(build, unit, gx_unit_offset(fusion, unit->in_place.state, build->place),
                          value);
}

/* Every row computes every fold, so one that is not the unit's own stands in for the nearest. */
static gx_store store_member(gx_builder *build, const family_loops *loops, const gx_dim *start) {
    gx_algebra *algebra = build->fusion->algebra;
    gx_map_form form = gx_map_form_of(build->fusion, build->unit);
    const gx_dim *rows = count_rows(build->fusion, build->unit, loops->width);
    const gx_dim *row = gx_dim_sub(algebra, loops->row.index, start);
    const gx_expr *is_own = loops->takes_turns ? gx_expr_index_within(algebra, row, rows) : NULL;
    if (form.has_folds) {
        if (is_own)
            row = gx_dim_min(algebra, gx_dim_max(algebra, row, gx_dim_constant(algebra, 0)),
                             gx_dim_affine(algebra, rows, 1, -1));
        gx_build_place(build, form.rows, row);
        gx_build_place(build, form.columns, loops->column.index);
        for (size_t i = 0; i < form.survey.folds.count; i++)
            gx_build_fold(build, form.survey.folds.items[i]);
        build->kernel.rowwise.are_adjacent = form.rows_are_adjacent;
    } else {
        gx_build_place(
            build, form.rows,
            gx_dim_add(algebra, gx_dim_mul(algebra, row, loops->width), loops->column.index));
    }
    gx_store store = gx_build_map_store(build);
    store.condition = is_own;
    return store;
}

void gx_emit_maps(gx_emitter *schedule, gx_unit *leader) {
    if (leader->tile.count > 0) {
        gx_emit_tiles(schedule, leader);
        return;
    }
    gx_fusion *fusion = schedule->fusion;
    family_loops loops = plan_loops(fusion, leader);
    gx_builder build =
        gx_build_begin(schedule, leader, loops.has_folds ? GX_KERNEL_ROW : GX_KERNEL_MAP);
    GX_ARRAY(gx_store) stores = {0};
    const gx_dim *start = gx_dim_constant(fusion->algebra, 0);
    for (gx_unit *unit = leader; unit; unit = unit->siblings.next) {
        build.unit = unit;
        for (size_t i = 0; i < unit->prim.rank; i++)
            build.place[i] = gx_dim_constant(fusion->algebra, 0);
        gx_store store = store_member(&build, &loops, start);
        GX_PUSH(fusion->arena, stores, store);
        if (loops.takes_turns)
            start = gx_dim_add(fusion->algebra, start, count_rows(fusion, unit, loops.width));
    }
    gx_kernel *kernel = &build.kernel;
    kernel->row = loops.has_folds ? loops.row : loops.column;
    kernel->column = loops.has_folds ? loops.column : loops.row;
    bool has_columns = !loops.has_folds || !gx_dim_is(loops.width, 1);
    *(has_columns ? &kernel->stores : &kernel->rowwise.stores) =
        (gx_stores){stores.items, stores.count};
    if (loops.has_folds && !leader->siblings.next)
        gx_build_needed_rows(&build);
    gx_build_finish(&build);
}

void gx_emit_fill(gx_emitter *schedule, gx_unit *unit) {
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_MAP);
    build.kernel.column = gx_build_loop(&build, gx_unit_all_axes(unit));
    build.kernel.stores = gx_build_one_store(&build, gx_build_map_store(&build));
    gx_build_finish(&build);
}
