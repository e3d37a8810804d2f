/* The kernel of a map that is tiled: see windows.c and reuse.c. Each column stores one tile.
 *
 * Columns run over [..., slice of the channels, tile, row, channel of the slice]. A few hundred
 * neighbours thus cover several rows, and find most of their windows in the cache. */
#include "ir/fusion/builder.h"

/* The channels of a slice: whole sectors of memory, and about a cache line. */
#define SLICE_ALIGNMENT 16
#define NARROWEST_SLICE 64
#define WIDEST_SLICE 160

/* The digits of a column. Each adds `weight` times its value to a coordinate. */
typedef struct tile_loops {
    size_t count;
    size_t axes[GX_MAX_PRIM_RANK + 1];
    const gx_dim *extents[GX_MAX_PRIM_RANK + 1];
    const gx_dim *weights[GX_MAX_PRIM_RANK + 1];
} tile_loops;

static void add_loop(tile_loops *loops, size_t axis, const gx_dim *extent, const gx_dim *weight) {
    loops->axes[loops->count] = axis;
    loops->extents[loops->count] = extent;
    loops->weights[loops->count++] = weight;
}

static const gx_dim *slice_of(gx_algebra *algebra, const gx_dim *channels) {
    for (int64_t width = NARROWEST_SLICE; width <= WIDEST_SLICE; width += SLICE_ALIGNMENT)
        if (gx_dim_divisor(channels) % width == 0)
            return gx_dim_constant(algebra, width);
    return channels;
}

/* Along the tiled axis, the loop counts tiles. */
static tile_loops order_loops(gx_algebra *algebra, const gx_unit *unit, const gx_dim *tiles) {
    gx_axis_set stored = gx_unit_all_axes(unit) & ~unit->layout.dropped;
    const gx_dim *one = gx_dim_constant(algebra, 1);
    size_t channel = gx_unit_innermost_axis(unit);
    const gx_dim *slice = unit->tile.is_window ? slice_of(algebra, unit->prim.shape[channel])
                                               : unit->prim.shape[channel];
    tile_loops loops = {0};
    for (size_t i = 0; i < unit->prim.rank; i++) {
        size_t axis = unit->layout.order[i];
        if (axis != unit->tile.axis) {
            if (gx_axis_set_has(stored, axis))
                add_loop(&loops, axis, axis == channel ? slice : unit->prim.shape[axis], one);
            continue;
        }
        bool has_rows = unit->tile.has_rows && loops.count > 0;
        size_t row = has_rows ? loops.axes[--loops.count] : 0;
        add_loop(&loops, channel, gx_dim_div(algebra, unit->prim.shape[channel], slice), slice);
        add_loop(&loops, axis, tiles, one);
        if (has_rows)
            add_loop(&loops, row, unit->prim.shape[row], one);
    }
    return loops;
}

static void place_columns(gx_builder *build, const tile_loops *loops) {
    gx_algebra *algebra = build->fusion->algebra;
    const gx_dim *digits[GX_MAX_PRIM_RANK + 1] = {0};
    build->kernel.column =
        gx_axis_new(algebra, gx_dim_product(algebra, loops->extents, loops->count));
    gx_dim_unflatten(algebra, build->kernel.column.index, loops->extents, loops->count, digits);
    for (size_t axis = 0; axis < build->unit->prim.rank; axis++)
        build->place[axis] = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < loops->count; i++) {
        const gx_dim **coordinate = &build->place[loops->axes[i]];
        *coordinate =
            gx_dim_add(algebra, *coordinate, gx_dim_mul(algebra, digits[i], loops->weights[i]));
    }
}

/* The last tile along the axis is moved back to end with it, so where tiles do not divide the axis,
 * a few elements are stored twice. */
void gx_emit_tiles(gx_emitter *schedule, gx_unit *unit) {
    gx_algebra *algebra = schedule->fusion->algebra;
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_MAP);
    gx_tile tile = unit->tile;
    const gx_dim *length = unit->prim.shape[tile.axis];
    const gx_dim *step = gx_dim_constant(algebra, tile.step);
    const gx_dim *span = gx_dim_constant(algebra, tile.count * tile.step);
    tile_loops loops = order_loops(
        algebra, unit, gx_dim_mul(algebra, gx_dim_ceil_div(algebra, length, span), step));
    place_columns(&build, &loops);

    const gx_dim *number = build.place[tile.axis];
    const gx_dim *start = gx_dim_mul(algebra, gx_dim_div(algebra, number, step), span);
    if (!gx_dim_is(gx_dim_mod(algebra, length, span), 0))
        start = gx_dim_min(algebra, start, gx_dim_sub(algebra, length, span));
    start = gx_dim_add(algebra, start, gx_dim_mod(algebra, number, step));

    /* A variable of the start's range lets the algebra drop the masks of places inside the tile. */
    gx_axis first =
        gx_axis_new(algebra, gx_dim_affine(algebra, length, 1, (1 - tile.count) * tile.step));
    gx_store *stores = GX_NEW_ARRAY(build.fusion->arena, gx_store, (size_t)tile.count);
    for (int64_t i = 0; i < tile.count; i++) {
        build.place[tile.axis] = gx_dim_affine(algebra, first.index, 1, i * tile.step);
        stores[i] = gx_build_map_store(&build);
        stores[i].offset = gx_dim_at(algebra, stores[i].offset, first.index, start);
        stores[i].value = gx_expr_at(algebra, stores[i].value, first.index, start);
    }
    build.kernel.stores = (gx_stores){stores, (size_t)tile.count};
    gx_build_finish(&build);
}
