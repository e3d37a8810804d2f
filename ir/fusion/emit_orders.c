/* The kernels of scans and sorts: see scans.c and sorts.c. */
#include "ir/fusion/builder.h"

static void store_element(gx_builder *build, const gx_expr *value, const gx_expr *condition) {
    const gx_dim *offset = gx_unit_offset(build->fusion, build->unit, build->place);
    gx_store store = gx_build_store(build, build->unit, offset, value);
    store.condition = condition;
    build->kernel.stores = gx_build_one_store(build, store);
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
    store_element(&build, gx_expr_argument(algebra, unit->prim.type, 0),
                  exists == always ? NULL : exists);
    gx_build_finish(&build);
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
    store_element(&build, place ? place : gx_expr_argument(build.fusion->algebra, GX_I64, 0), NULL);
    gx_build_finish(&build);
}
