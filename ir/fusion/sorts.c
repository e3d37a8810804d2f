/* Shares a long sort among the blocks of a device. Where few places are kept, each chunk of a row
 * gives its best, and those *candidates* are cut down again until one block holds them. Otherwise
 * chunks are sorted whole and then merged. A stage stores places in the original row, and
 * their values. The last also computes the maps that follow it element by element. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <math.h>

/* A chunk for one thread, where neighbouring threads read neighbouring rows. */
#define THREAD_CHUNK 32
#define MOST_KEPT_BY_THREAD 4

#define MOST_FOLLOWERS 4
#define MOST_FOLLOWING_LOADS 4
#define LARGEST_FOLLOWER (GX_KERNEL_SIZE_LIMIT / 4)

/* What a stage chooses among, in the variables of the original sort's rows. */
typedef struct candidates {
    gx_fusion *fusion;
    gx_unit *sort;
    gx_axis original;
    const gx_expr *value; /* along `original` */
    gx_unit *places;      /* NULL for the row itself */
    gx_unit *values;
    const gx_dim *count;
} candidates;

static const gx_expr *last_value(const candidates *from) {
    gx_algebra *algebra = from->fusion->algebra;
    gx_dtype type = from->value->type;
    if (from->sort->prim.descending)
        return gx_expr_identity(algebra, GX_EXPR_MAX, type);
    return gx_dtype_is_float(type) ? gx_expr_real(algebra, type, NAN)
                                   : gx_expr_identity(algebra, GX_EXPR_MIN, type);
}

static const gx_expr *load_candidate(const candidates *from, gx_unit *stage, const gx_dim *number) {
    size_t last = from->sort->prim.rank - 1;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < last; axis++)
        at[axis] = from->sort->prim.index[axis];
    gx_dim_unflatten(from->fusion->algebra, number, stage->prim.shape + last,
                     stage->prim.rank - last, at + last);
    return gx_unit_load(from->fusion, stage, at);
}

/* Past the last candidate lies padding. It comes last in the order, and so is never a result. */
static const gx_expr *or_padding(const candidates *from, const gx_dim *number, const gx_expr *value,
                                 const gx_expr *padding) {
    gx_algebra *algebra = from->fusion->algebra;
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, number, from->count), value,
                          padding);
}

static const gx_expr *place_of(const candidates *from, const gx_dim *number, gx_dtype type) {
    gx_algebra *algebra = from->fusion->algebra;
    if (!from->places)
        return gx_expr_index(algebra, type, number);
    const gx_expr *place = gx_expr_cast(algebra, type, load_candidate(from, from->places, number));
    return or_padding(from, number, place, gx_expr_integer(algebra, type, 0));
}

static const gx_expr *value_of(const candidates *from, const gx_dim *number) {
    const gx_expr *value =
        from->values ? load_candidate(from, from->values, number)
                     : gx_expr_at(from->fusion->algebra, from->value, from->original.index, number);
    return or_padding(from, number, value, last_value(from));
}

/* Has `unit` order `count` candidates, from `first` on. Returns the value of what it stores. */
static const gx_expr *choose_among(const candidates *from, gx_unit *unit, const gx_dim *first,
                                   const gx_dim *count) {
    gx_algebra *algebra = from->fusion->algebra;
    const gx_rewrite rows = {from->sort->prim.rank - 1, from->sort->prim.index, unit->prim.index};
    const gx_dim *chosen = gx_dim_add(
        algebra, first, gx_dim_from_data(algebra, gx_expr_argument(algebra, GX_I64, 0), count));
    unit->order.along = gx_axis_new(algebra, count);
    unit->parts[GX_PART_BODY] = gx_expr_rewrite(
        algebra, value_of(from, gx_dim_add(algebra, first, unit->order.along.index)), &rows);
    unit->parts[GX_PART_UPDATE] =
        gx_expr_rewrite(algebra, place_of(from, chosen, unit->prim.type), &rows);
    return gx_expr_rewrite(algebra, value_of(from, chosen), &rows);
}

/* `body` and `place` are in the sort's variables. */
static void adopt(gx_fusion *fusion, gx_unit *sort, gx_unit *map, const gx_expr *body,
                  const gx_dim *const *place) {
    map->parts[GX_PART_BODY] = body;
    map->order.place = place;
    map->siblings = (gx_siblings){sort, sort->siblings.next};
    sort->siblings.next = map;
    gx_unit_absorb(fusion, sort, map);
}

/* Makes the results of `stage` the candidates. */
static void pass_on(candidates *from, gx_unit *stage, const gx_expr *value) {
    gx_unit *values = gx_unit_new(from->fusion, value->type, stage->prim.rank, stage->prim.shape);
    for (size_t i = 0; i < stage->prim.rank; i++)
        values->layout.order[i] = stage->layout.order[i];
    adopt(from->fusion, stage, values, value, stage->prim.index);
    from->places = stage;
    from->values = values;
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
    const gx_dim *first = gx_dim_mul(algebra, stage->prim.index[axis], chunk);
    pass_on(from, stage, choose_among(from, stage, first, chunk));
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
        pass_on(from, stage, choose_among(from, stage, gx_dim_constant(algebra, 0), from->count));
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
    if (gx_dim_is_small(algebra, kept, GX_SORT_MOST_KEPT)) {
        if (are_adjacent && gx_dim_is_small(algebra, kept, MOST_KEPT_BY_THREAD) &&
            !gx_dim_at_most(algebra, from.count, THREAD_CHUNK))
            keep_from_chunks(&from, THREAD_CHUNK, kept);
        bool are_few = gx_dim_is_small(algebra, kept, GX_SORT_FEW_KEPT);
        int64_t chunk = are_few ? GX_SORT_WARP_LENGTH : GX_SORT_MOST_LENGTH;
        while (!gx_dim_at_most(algebra, from.count, chunk))
            keep_from_chunks(&from, chunk, kept);
    } else {
        unit->order.run = sort_into_runs(&from);
    }
    unit->order.are_adjacent = are_adjacent && !from.places;
    unit->prim.shape[last] = kept;
    unit->prim.index[last] = gx_axis_new(algebra, kept).index;
    choose_among(&from, unit, gx_dim_constant(algebra, 0), from.count);
}

/* The map's only load of the sort, if all else that it loads is there before the sort runs. */
static const gx_expr *find_own_load(gx_fusion *fusion, const gx_unit *sort, const gx_unit *map) {
    gx_survey survey = gx_survey_unit(fusion, map);
    const gx_expr *own = NULL;
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_expr *load = survey.uses.items[i].load;
        const gx_unit *source = gx_loaded_unit(load);
        if (source == sort ? own != NULL : source->position > sort->position)
            return NULL;
        own = source == sort ? load : own;
    }
    bool is_small = survey.folds.count == 0 && !survey.has_loops &&
                    survey.uses.count <= MOST_FOLLOWING_LOADS && survey.size <= LARGEST_FOLLOWER;
    return is_small ? own : NULL;
}

/* Makes a map that reads each of the sort's results once its sibling. */
static void try_adopt(gx_fusion *fusion, gx_unit *sort, gx_unit *map) {
    if (map->prim.kind != GX_PRIM_MAP || map->in_place.state || map->siblings.leader ||
        map->siblings.next || map->sharing.is_assembled || map->layout.dropped != 0 ||
        map->parts[GX_PART_IS_NEEDED] || gx_unit_is_empty(map))
        return;
    const gx_expr *load = find_own_load(fusion, sort, map);
    const gx_dim **place = GX_NEW_ARRAY(fusion->arena, const gx_dim *, map->prim.rank);
    gx_axis_set unplaced = gx_unit_all_axes(map);
    for (size_t axis = 0; axis < map->prim.rank; axis++)
        place[axis] = map->prim.index[axis];
    for (size_t i = 0; load && i < sort->prim.rank; i++) {
        if (gx_dim_is(sort->prim.shape[i], 1))
            continue;
        size_t axis = 0;
        while (axis < map->prim.rank && map->prim.index[axis] != load->coordinates[i])
            axis++;
        if (!gx_axis_set_has(unplaced, axis) || map->prim.shape[axis] != sort->prim.shape[i])
            return;
        unplaced &= ~(1U << axis);
        place[axis] = sort->prim.index[i];
    }
    if (!load || unplaced != 0)
        return;
    const gx_rewrite renaming = {map->prim.rank, map->prim.index, place};
    const gx_expr *body =
        gx_expr_replace(fusion, map->parts[GX_PART_BODY], load, sort->parts[GX_PART_UPDATE]);
    map->tile = (gx_tile){0};
    adopt(fusion, sort, map, gx_expr_rewrite(fusion->algebra, body, &renaming), place);
}

void gx_fusion_split_sorts(gx_fusion *fusion) {
    size_t count = fusion->policy->splits_orders ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind != GX_PRIM_SORT)
            continue;
        split_sort(fusion, unit);
        for (size_t j = 0; j < unit->consumers.count && j < MOST_FOLLOWERS; j++)
            try_adopt(fusion, unit, unit->consumers.items[j]);
    }
}
