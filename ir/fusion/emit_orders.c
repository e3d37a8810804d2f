/* The kernels of scans and sorts: see scans.c and sorts.c. */
#include "ir/fusion/builder.h"

static gx_store store_element(gx_builder *build, const gx_expr *value) {
    const gx_dim *offset = gx_unit_offset(build->fusion, build->unit, build->place);
    return gx_build_store(build, build->unit, offset, value);
}

/* Each chunk of each of the unit's rows is one of the kernel's. Returns where a column exists. */
static const gx_expr *loop_over_chunks(gx_builder *build) {
    gx_fusion *fusion = build->fusion;
    gx_algebra *algebra = fusion->algebra;
    gx_kernel *kernel = &build->kernel;
    const gx_unit *unit = build->unit;
    size_t axis = gx_scan_axis(unit);
    gx_axis chunks = unit->order.along;
    const gx_dim *rows = gx_unit_extent(fusion, unit, ~(1U << axis));
    kernel->row = gx_axis_new(algebra, gx_dim_mul(algebra, chunks.extent, rows));
    kernel->column = gx_axis_new(algebra, gx_dim_constant(algebra, unit->order.run));
    gx_build_place(build, ~(1U << axis), gx_dim_mod(algebra, kernel->row.index, rows));
    const gx_dim *chunk = gx_dim_div(algebra, kernel->row.index, rows);
    const gx_dim *step = gx_dim_add(algebra, gx_dim_mul(algebra, chunk, kernel->column.extent),
                                    kernel->column.index);
    build->place[axis] = gx_scan_coordinate(fusion, unit, step);
    kernel->scan.start =
        gx_build_expr(build, gx_expr_at(algebra, unit->parts[GX_PART_UPDATE], chunks.index, chunk));
    return gx_scan_has_step(fusion, unit, step);
}

void gx_emit_scan(gx_emitter *schedule, gx_unit *unit) {
    gx_algebra *algebra = schedule->fusion->algebra;
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_SCAN);
    gx_scan *scan = &build.kernel.scan;
    *scan = (gx_scan){.fold = unit->prim.fold, .are_adjacent = unit->order.are_adjacent};
    const gx_expr *always = gx_expr_integer(algebra, GX_BOOL, true);
    const gx_expr *exists = always;
    if (unit->order.run > 0) {
        exists = loop_over_chunks(&build);
    } else if (unit->prim.rank > 0) {
        size_t axis = gx_scan_axis(unit);
        build.kernel.row = gx_build_loop(&build, ~(1U << axis));
        build.kernel.column = gx_build_loop(&build, 1U << axis);
        build.place[axis] = gx_scan_coordinate(build.fusion, unit, build.place[axis]);
    }
    const gx_expr *value = gx_build_expr(&build, unit->parts[GX_PART_BODY]);
    scan->value =
        gx_expr_branch(algebra, exists, value, gx_expr_identity(algebra, scan->fold, value->type));
    gx_store store = store_element(&build, gx_expr_argument(algebra, unit->prim.type, 0));
    store.condition = exists == always ? NULL : exists;
    build.kernel.stores = gx_build_one_store(&build, store);
    gx_build_finish(&build);
}

static bool is_stored(const gx_unit *sort) {
    for (size_t i = 0; i < sort->consumers.count; i++)
        if (sort->consumers.items[i]->siblings.leader != sort)
            return true;
    return sort->is_output;
}

void gx_emit_sort(gx_emitter *schedule, gx_unit *unit) {
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_SORT);
    gx_axis_set last = 1U << (unit->prim.rank - 1);
    build.kernel.row = gx_build_loop(&build, ~last);
    build.kernel.column = gx_build_loop(&build, last);
    const gx_expr *value = gx_build_expr(&build, unit->parts[GX_PART_BODY]);
    const gx_expr *place = gx_build_expr(&build, unit->parts[GX_PART_UPDATE]);
    build.kernel.sort =
        (gx_sort){value, unit->prim.descending, place ? unit->order.along : build.kernel.column,
                  unit->order.run, unit->order.are_adjacent};
    gx_fusion *fusion = build.fusion;
    const gx_rewrite placing = {unit->prim.rank, unit->prim.index, build.place};
    GX_ARRAY(gx_store) stores = {0};
    place = place ? place : gx_expr_argument(fusion->algebra, GX_I64, 0);
    if (is_stored(unit))
        GX_PUSH(fusion->arena, stores, store_element(&build, place));
    for (gx_unit *map = unit->siblings.next; map; map = map->siblings.next) {
        const gx_dim *offset = gx_dim_rewrite(
            fusion->algebra, gx_unit_offset(fusion, map, map->order.place), &placing);
        const gx_expr *result = gx_build_expr(&build, map->parts[GX_PART_BODY]);
        GX_PUSH(fusion->arena, stores, gx_build_store(&build, map, offset, result));
    }
    build.kernel.stores = (gx_stores){stores.items, stores.count};
    gx_build_finish(&build);
}
