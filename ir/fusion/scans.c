/* Fits scans to a device with many blocks. A scan runs along any axis, in either direction, so that
 * it reads and stores memory in order. One with too few rows is cut into chunks:
 *
 *   totals[c] = fold of chunk c;  starts = exclusive scan of totals;  y = scan of c from starts[c]
 */
#include "ir/fusion/passes.h"

/* Up to this many elements, the cache absorbs any strides. */
#define SMALL_SCAN (1 << 18)

/* Where rows are adjacent, a thread walks down one. */
#define THREAD_CHUNK 64
#define ROWS_TO_FILL_DEVICE 65536

#define WARP_CHUNK 1024
#define LONGEST_FOR_A_BLOCK 16384
#define BLOCKS_TO_FILL_DEVICE 256

static gx_axis axis_of(const gx_unit *scan) {
    size_t axis = gx_scan_axis(scan);
    return (gx_axis){scan->prim.index[axis], scan->prim.shape[axis]};
}

static const gx_dim *count_rows(gx_fusion *fusion, const gx_unit *scan) {
    return gx_unit_extent(fusion, scan, ~(1U << gx_scan_axis(scan)));
}

static const gx_dim *mirrored(gx_algebra *algebra, const gx_dim *index, const gx_dim *length) {
    return gx_dim_add(algebra, length, gx_dim_affine(algebra, index, -1, -1));
}

const gx_dim *gx_scan_coordinate(gx_fusion *fusion, const gx_unit *scan, const gx_dim *step) {
    return scan->order.is_backward ? mirrored(fusion->algebra, step, axis_of(scan).extent) : step;
}

/* An output that only puts a scan's axis back in its place becomes that scan. */
static void take_over_scan(gx_fusion *fusion, gx_unit *view) {
    const gx_expr *load = view->parts[GX_PART_BODY];
    if (!view->is_output || view->prim.kind != GX_PRIM_MAP || view->in_place.state ||
        load->op != GX_EXPR_LOAD)
        return;
    gx_unit *scan = gx_loaded_unit(load);
    size_t rank = view->prim.rank;
    if (scan->prim.kind != GX_PRIM_SCAN || scan->is_output || scan->is_constant ||
        scan->consumers.count != 1 || scan->prim.type != view->prim.type ||
        scan->prim.rank != rank || rank == 0 || gx_dim_is(scan->prim.shape[rank - 1], 1))
        return;
    gx_axis_set unplaced = gx_unit_all_axes(view);
    gx_order order = {0};
    for (size_t i = 0; i < rank; i++) {
        const gx_dim *length = scan->prim.shape[i];
        const gx_dim *at = load->coordinates[i];
        const gx_dim *backward = i == rank - 1 ? mirrored(fusion->algebra, at, length) : at;
        if (gx_dim_is(length, 1))
            continue;
        size_t axis = 0;
        while (axis < rank && view->prim.index[axis] != at && view->prim.index[axis] != backward)
            axis++;
        if (!gx_axis_set_has(unplaced, axis) || view->prim.shape[axis] != length)
            return;
        unplaced &= ~(1U << axis);
        order.later_axes = rank - 1 - axis;
        order.is_backward = view->prim.index[axis] != at;
    }
    if (unplaced != 0)
        return;
    view->prim.kind = GX_PRIM_SCAN;
    view->prim.fold = scan->prim.fold;
    view->order = order;
    view->parts[GX_PART_BODY] = gx_load_expand(fusion, load);
    gx_unit_absorb(fusion, view, scan);
}

void gx_fusion_turn_scans(gx_fusion *fusion) {
    for (size_t i = 0; fusion->policy->splits_orders && i < fusion->units.count; i++)
        if (!gx_unit_is_empty(fusion->units.items[i]))
            take_over_scan(fusion, fusion->units.items[i]);
}

bool gx_unit_runs_across_memory(gx_fusion *fusion, const gx_unit *unit, size_t axis) {
    gx_survey survey = gx_survey_expr(fusion, unit->parts[GX_PART_BODY]);
    const gx_use *use = gx_main_use(fusion, &survey);
    const gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || source->prim.rank == 0)
        return false;
    gx_axis_set innermost =
        gx_unit_axes_of_dim(fusion, unit, use->load->coordinates[gx_unit_innermost_axis(source)]);
    return innermost != 0 && !gx_axis_set_has(innermost, axis) &&
           gx_dim_is_large(fusion->algebra, gx_unit_extent(fusion, unit, gx_unit_all_axes(unit)),
                           SMALL_SCAN);
}

void gx_choose_scan_layout(gx_fusion *fusion, gx_unit *unit) {
    if (!fusion->policy->splits_orders || unit->prim.kind != GX_PRIM_SCAN || unit->is_constant ||
        unit->prim.rank == 0)
        return;
    unit->order.are_adjacent = gx_unit_runs_across_memory(fusion, unit, gx_scan_axis(unit));
    if (unit->order.are_adjacent && !unit->is_output)
        gx_unit_follow_main_input(fusion, unit);
}

/* 0 to leave it whole. It may record guards. */
static int64_t choose_chunk(gx_fusion *fusion, const gx_unit *scan) {
    gx_algebra *algebra = fusion->algebra;
    bool are_adjacent = scan->order.are_adjacent;
    if (!gx_dim_is_large(algebra, axis_of(scan).extent,
                         are_adjacent ? 2 * THREAD_CHUNK : LONGEST_FOR_A_BLOCK) ||
        !gx_dim_is_small(algebra, count_rows(fusion, scan),
                         are_adjacent ? ROWS_TO_FILL_DEVICE : BLOCKS_TO_FILL_DEVICE) ||
        gx_survey_unit(fusion, scan).has_loops)
        return 0;
    return are_adjacent ? THREAD_CHUNK : WARP_CHUNK;
}

const gx_expr *gx_scan_has_step(gx_fusion *fusion, const gx_unit *scan, const gx_dim *step) {
    const gx_dim *length = axis_of(scan).extent;
    if (gx_dim_divisor(length) % scan->order.run == 0)
        return gx_expr_integer(fusion->algebra, GX_BOOL, true);
    return gx_expr_index_less(fusion->algebra, step, length);
}

static void split_scan(gx_fusion *fusion, gx_unit *scan) {
    gx_algebra *algebra = fusion->algebra;
    gx_expr_op fold = scan->prim.fold;
    const gx_expr *body = scan->parts[GX_PART_BODY];
    const gx_expr *identity = gx_expr_identity(algebra, fold, body->type);
    gx_axis within = gx_axis_new(algebra, gx_dim_constant(algebra, scan->order.run));
    gx_axis chunk =
        gx_axis_new(algebra, gx_dim_ceil_div(algebra, axis_of(scan).extent, within.extent));
    const gx_dim *step =
        gx_dim_add(algebra, gx_dim_mul(algebra, chunk.index, within.extent), within.index);
    body = gx_expr_at(algebra, body, axis_of(scan).index, gx_scan_coordinate(fusion, scan, step));
    body = gx_expr_branch(algebra, gx_scan_has_step(fusion, scan, step), body, identity);

    gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
    size_t count = 0;
    for (size_t axis = 0; axis < scan->prim.rank; axis++)
        if (axis != gx_scan_axis(scan))
            axes[count++] = (gx_axis){scan->prim.index[axis], scan->prim.shape[axis]};
    axes[count++] = chunk;
    const gx_expr *total = NULL;
    gx_unit *totals =
        gx_unit_outline(fusion, gx_expr_reduce(algebra, fold, within, body), axes, count, &total);
    gx_unit_follow_main_input(fusion, totals);
    gx_unit_credit(totals, scan);
    gx_unit_absorb(fusion, totals, scan);

    const gx_dim *previous = gx_dim_affine(algebra, chunk.index, 1, -1);
    total = gx_expr_branch(algebra, gx_expr_index_within(algebra, previous, chunk.extent),
                           gx_expr_at(algebra, total, chunk.index, previous), identity);
    gx_unit *starts = gx_unit_outline(fusion, total, axes, count, &scan->parts[GX_PART_UPDATE]);
    starts->prim.kind = GX_PRIM_SCAN;
    starts->prim.fold = fold;
    gx_choose_scan_layout(fusion, starts);
    gx_unit_credit(starts, scan);
    gx_unit_absorb(fusion, starts, scan);
    scan->order.along = chunk;
}

/* The scans that it makes come to their own turn. */
void gx_fusion_split_scans(gx_fusion *fusion) {
    for (size_t i = 0; fusion->policy->splits_orders && i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind != GX_PRIM_SCAN || unit->is_constant || unit->prim.rank == 0)
            continue;
        unit->order.run = choose_chunk(fusion, unit);
        if (unit->order.run > 0)
            split_scan(fusion, unit);
    }
}
