/* A long row is never sorted whole for its few greatest elements: those lie in as many blocks,
 * which are the ones with the greatest maxima. */
#include "ir/ops/ranking.h"

#include "base/checked.h"

enum {
    BLOCK = 16,
    LONGEST_SORTED_WHOLE = 2048,
    LEAST_GAIN = 4
};

static gx_prim *sorting_places(gx_lowering *lowering, gx_prim *rows, bool descending) {
    gx_prim *order = gx_lower_prim(lowering, GX_PRIM_SORT, GX_I64, rows->rank, rows->shape);
    order->body = gx_expr_load(lowering->algebra, rows, order->index);
    order->descending = descending;
    return order;
}

static gx_prim *map_of_length(gx_lowering *lowering, const gx_prim *like, const gx_dim *length) {
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < like->rank; axis++)
        shape[axis] = axis + 1 < like->rank ? like->shape[axis] : length;
    return gx_lower_map(lowering, like->type, like->rank, shape);
}

/* `rows` in the row of `map`, at a place that is known to be inside it. */
static const gx_expr *pick(gx_lowering *lowering, gx_prim *rows, const gx_prim *map,
                           const gx_expr *place) {
    size_t last = rows->rank - 1;
    return gx_lower_load_along(lowering, rows, map->index, last,
                               gx_dim_from_data(lowering->algebra, place, rows->shape[last]));
}

static gx_prim *block_maxima(gx_lowering *lowering, gx_prim *rows, int64_t length) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = rows->rank - 1;
    gx_prim *maxima =
        map_of_length(lowering, rows, gx_dim_constant(algebra, gx_ceil_div(length, BLOCK)));
    gx_axis within = gx_axis_new(algebra, gx_dim_constant(algebra, BLOCK));
    const gx_dim *place =
        gx_dim_add(algebra, gx_dim_affine(algebra, maxima->index[last], BLOCK, 0), within.index);
    place = gx_dim_min(algebra, place, gx_dim_constant(algebra, length - 1));
    maxima->body = gx_expr_reduce(algebra, GX_EXPR_MAX, within,
                                  gx_lower_load_along(lowering, rows, maxima->index, last, place));
    return maxima;
}

/* The places of all elements of these blocks, rising. Those of a last, short block run over. */
static gx_prim *places_in_blocks(gx_lowering *lowering, gx_prim *blocks) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = blocks->rank - 1;
    gx_prim *order = sorting_places(lowering, blocks, false);
    gx_prim *places =
        map_of_length(lowering, blocks, gx_dim_affine(algebra, blocks->shape[last], BLOCK, 0));
    const gx_dim *size = gx_dim_constant(algebra, BLOCK);
    const gx_expr *rank = gx_lower_load_along(lowering, order, places->index, last,
                                              gx_dim_div(algebra, places->index[last], size));
    places->body =
        gx_add(algebra, gx_affine(algebra, pick(lowering, blocks, places, rank), BLOCK, 0),
               gx_expr_index(algebra, GX_I64, gx_dim_mod(algebra, places->index[last], size)));
    return places;
}

static gx_prim *search_blocks(gx_lowering *lowering, gx_prim *rows, int64_t length,
                              const gx_dim *count) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *maxima = block_maxima(lowering, rows, length);
    gx_prim *places =
        places_in_blocks(lowering, gx_lower_best_places(lowering, maxima, count, true));
    gx_prim *candidates = gx_lower_map(lowering, rows->type, places->rank, places->shape);
    const gx_expr *place = gx_expr_load(algebra, places, candidates->index);
    candidates->body =
        gx_expr_branch(algebra, gx_less(algebra, place, gx_expr_integer(algebra, GX_I64, length)),
                       pick(lowering, rows, candidates, place),
                       gx_expr_identity(algebra, GX_EXPR_MAX, rows->type));
    gx_prim *order = sorting_places(lowering, candidates, true);
    gx_prim *best = map_of_length(lowering, places, count);
    best->body = pick(lowering, places, best, gx_expr_load(algebra, order, best->index));
    return best;
}

gx_prim *gx_lower_best_places(gx_lowering *lowering, gx_prim *rows, const gx_dim *count,
                              bool descending) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = rows->rank - 1;
    gx_prim *order = sorting_places(lowering, rows, descending);
    order->kept = count;
    int64_t length = 0;
    if (descending && gx_dim_is_constant(rows->shape[last], &length) &&
        length > LONGEST_SORTED_WHOLE && !gx_dim_equal_to(algebra, count, 0) &&
        gx_dim_at_most(algebra, count, length / BLOCK / LEAST_GAIN)) {
        gx_prim *best = search_blocks(lowering, rows, length, count);
        best->start_of = order;
        return best;
    }
    return gx_lower_slice(lowering, order, last, gx_dim_constant(algebra, 0), count);
}
