/* Shares a long sort among the blocks of a device. Where few places are kept, each chunk of a row
 * gives its best, and those *candidates* are cut down again until one block holds them. Otherwise
 * chunks are sorted whole and then merged. A stage stores places in the original row. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <math.h>

/* A chunk for one thread, where neighbouring threads read neighbouring rows. */
#define THREAD_CHUNK 32
#define MOST_KEPT_BY_THREAD 4

/* What a stage chooses among, in the variables of the original sort's rows. */
typedef struct candidates {
    gx_fusion *fusion;
    gx_unit *sort;
    gx_axis original;
    const gx_expr *value; /* along `original` */
    gx_unit *stage;       /* that has their places; NULL for the row itself */
    const gx_dim *count;
    bool has_padding; /* places past the row's end, whose values come last */
} candidates;

static const gx_expr *last_value(const candidates *from) {
    gx_algebra *algebra = from->fusion->algebra;
    gx_dtype type = from->value->type;
    if (from->sort->prim.descending)
        return gx_expr_identity(algebra, GX_EXPR_MAX, type);
    return gx_dtype_is_float(type) ? gx_expr_real(algebra, type, NAN)
                                   : gx_expr_identity(algebra, GX_EXPR_MIN, type);
}

/* The int64 place of a candidate. Indices are clamped, so that no load waits for a branch. */
static const gx_expr *place_of(const candidates *from, const gx_dim *number) {
    gx_algebra *algebra = from->fusion->algebra;
    if (!from->stage)
        return gx_expr_index(algebra, GX_I64, number);
    size_t last = from->sort->prim.rank - 1;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < last; axis++)
        at[axis] = from->sort->prim.index[axis];
    const gx_dim *clamped = gx_dim_min(algebra, number, gx_dim_affine(algebra, from->count, 1, -1));
    gx_dim_unflatten(algebra, clamped, from->stage->prim.shape + last,
                     from->stage->prim.rank - last, at + last);
    return gx_expr_select(
        algebra, gx_expr_index_less(algebra, number, from->count),
        gx_expr_cast(algebra, GX_I64, gx_unit_load(from->fusion, from->stage, at)),
        gx_expr_index(algebra, GX_I64, from->original.extent));
}

static const gx_expr *value_of(const candidates *from, const gx_dim *number) {
    gx_algebra *algebra = from->fusion->algebra;
    const gx_dim *length = from->original.extent;
    if (!from->stage) {
        const gx_expr *value = gx_expr_at(algebra, from->value, from->original.index, number);
        return from->has_padding
                   ? gx_expr_branch(algebra, gx_expr_index_less(algebra, number, length), value,
                                    last_value(from))
                   : value;
    }
    const gx_expr *place = place_of(from, number);
    const gx_expr *final = gx_expr_index(algebra, GX_I64, gx_dim_affine(algebra, length, 1, -1));
    const gx_expr *inside =
        from->has_padding ? gx_expr_binary(algebra, GX_EXPR_MIN, place, final) : place;
    const gx_expr *value = gx_expr_at(algebra, from->value, from->original.index,
                                      gx_dim_from_data(algebra, inside, length));
    const gx_expr *exists = gx_expr_binary(algebra, GX_EXPR_LESS_EQUAL, place, final);
    return from->has_padding ? gx_expr_select(algebra, exists, value, last_value(from)) : value;
}

/* Has `unit` order `count` candidates, from `first` on. */
static void choose_among(const candidates *from, gx_unit *unit, const gx_dim *first,
                         const gx_dim *count) {
    gx_algebra *algebra = from->fusion->algebra;
    gx_axis among = gx_axis_new(algebra, count);
    const gx_dim *chosen = gx_dim_from_data(algebra, gx_expr_argument(algebra, GX_I64, 0), count);
    const gx_expr *place = place_of(from, gx_dim_add(algebra, first, chosen));
    const gx_rewrite rows = {from->sort->prim.rank - 1, from->sort->prim.index, unit->prim.index};
    unit->order.along = among;
    unit->parts[GX_PART_BODY] =
        gx_expr_rewrite(algebra, value_of(from, gx_dim_add(algebra, first, among.index)), &rows);
    unit->parts[GX_PART_UPDATE] =
        gx_expr_rewrite(algebra, gx_expr_cast(algebra, unit->prim.type, place), &rows);
}

/* A sort with the rows of the original, and then `extents`. */
static gx_unit *new_stage(const candidates *from, const gx_dim *const *extents, size_t count) {
    const gx_prim *sort = &from->sort->prim;
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    size_t last = sort->rank - 1;
    for (size_t axis = 0; axis < last + count; axis++)
        shape[axis] = axis < last ? sort->shape[axis] : extents[axis - last];
    bool is_short = gx_dim_at_most(from->fusion->algebra, from->original.extent, INT32_MAX / 2);
    gx_unit *stage = gx_unit_new(from->fusion, is_short ? GX_I32 : GX_I64, last + count, shape);
    stage->prim.kind = GX_PRIM_SORT;
    stage->prim.descending = sort->descending;
    gx_unit_credit(stage, from->sort);
    gx_unit_absorb(from->fusion, stage, from->sort);
    return stage;
}

static void keep_from_chunks(candidates *from, int64_t length, const gx_dim *kept) {
    gx_algebra *algebra = from->fusion->algebra;
    const gx_dim *chunk = gx_dim_constant(algebra, length);
    const gx_dim *extents[] = {gx_dim_ceil_div(algebra, from->count, chunk), kept};
    gx_unit *stage = new_stage(from, extents, GX_COUNT(extents));
    size_t axis = stage->prim.rank - 2;
    for (size_t i = 0; length == THREAD_CHUNK && i <= axis; i++)
        stage->layout.order[i] = i > 0 ? i - 1 : axis;
    stage->order.are_adjacent = length == THREAD_CHUNK;
    from->has_padding |= gx_dim_divisor(from->count) % length != 0;
    choose_among(from, stage, gx_dim_mul(algebra, stage->prim.index[axis], chunk), chunk);
    from->stage = stage;
    from->count = gx_dim_mul(algebra, extents[0], kept);
}

/* Leaves sorted runs that are few enough for one more merge, and returns their length. */
static int64_t sort_into_runs(candidates *from) {
    gx_algebra *algebra = from->fusion->algebra;
    int64_t run = GX_SORT_MOST_KEPT;
    keep_from_chunks(from, run, gx_dim_constant(algebra, run));
    for (; !gx_dim_at_most(algebra, from->count, run * GX_SORT_MERGED_RUNS);
         run *= GX_SORT_MERGED_RUNS) {
        gx_unit *stage = new_stage(from, &from->count, 1);
        stage->order.run = run;
        choose_among(from, stage, gx_dim_constant(algebra, 0), from->count);
        from->stage = stage;
    }
    return run;
}

static void split_sort(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    size_t last = unit->prim.rank - 1;
    gx_axis original = {unit->prim.index[last], unit->prim.shape[last]};
    candidates from = {fusion, unit, original, unit->parts[GX_PART_BODY], .count = original.extent};
    const gx_dim *kept = unit->prim.kept ? unit->prim.kept : original.extent;
    bool are_adjacent = gx_unit_runs_across_memory(fusion, unit, last);
    if (gx_dim_at_most(algebra, kept, GX_SORT_MOST_KEPT)) {
        if (are_adjacent && gx_dim_at_most(algebra, kept, MOST_KEPT_BY_THREAD) &&
            !gx_dim_at_most(algebra, from.count, THREAD_CHUNK))
            keep_from_chunks(&from, THREAD_CHUNK, kept);
        bool are_few = gx_dim_at_most(algebra, kept, GX_SORT_FEW_KEPT);
        int64_t chunk = are_few ? GX_SORT_WARP_LENGTH : GX_SORT_MOST_LENGTH;
        while (!gx_dim_at_most(algebra, from.count, chunk))
            keep_from_chunks(&from, chunk, kept);
    } else {
        unit->order.run = sort_into_runs(&from);
    }
    unit->order.are_adjacent = are_adjacent && !from.stage;
    unit->prim.shape[last] = kept;
    unit->prim.index[last] = gx_axis_new(algebra, kept).index;
    choose_among(&from, unit, gx_dim_constant(algebra, 0), from.count);
}

void gx_fusion_split_sorts(gx_fusion *fusion) {
    size_t count = fusion->policy->splits_orders ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++)
        if (fusion->units.items[i]->prim.kind == GX_PRIM_SORT)
            split_sort(fusion, fusion->units.items[i]);
}
