/* Decides which maps reach memory. It works backward from the outputs, so by a map's turn all that
 * use it have settled into their kernels, and both arms of a diamond have become one load. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* Costs, in additions: what may be recomputed anywhere, and by each pass over a row. */
#define CHEAP_COST 4
#define ROW_COST 24
#define ROW_PASSES 4.5
#define MOST_RESAMPLINGS 4

/* Work that takes less time than a launch. */
#define TRIFLING_WORK 32768

/* What the pass has settled about a unit so far. */
typedef struct verdict {
    bool is_inlined;
    double repeated_cost; /* of the consumers that were inlined although they are recomputed */
} verdict;

typedef struct candidate {
    gx_fusion *fusion;
    verdict *verdicts; /* by position */
    gx_unit *unit;
    gx_survey own;
    gx_units hosts; /* the stored units that load it */
    size_t load_count;
    double repeats;       /* of all its loads together */
    bool is_only_weights; /* every load is in a matmul's right operand */
    gx_axis_set rows;     /* of the last host, that its fold depends on */
} candidate;

static void find_hosts(candidate *map) {
    gx_fusion *fusion = map->fusion;
    size_t seen = ++fusion->mark;
    for (size_t i = 0; i < map->unit->consumers.count; i++) {
        gx_unit *consumer = map->unit->consumers.items[i];
        if (!map->verdicts[consumer->position].is_inlined && consumer->mark != seen)
            GX_PUSH(fusion->arena, map->hosts, consumer);
        consumer->mark = seen;
    }
}

/* Whether the fold behind this load could be computed once for each of the host's rows. */
static bool rows_line_up(candidate *map, const gx_unit *host, const gx_use *use) {
    gx_fusion *fusion = map->fusion;
    const gx_unit *unit = map->unit;
    if (host->prim.kind != GX_PRIM_MAP || host->is_stored || use->part != GX_PART_BODY ||
        !gx_row_always_exists(fusion, use) || (unit->reduction.has_folds && use->along))
        return false;
    for (size_t i = 0; i < unit->prim.rank && use->along; i++)
        if (gx_axis_set_has(unit->reduction.rows, i) &&
            gx_dim_uses(fusion->algebra, use->load->coordinates[i], use->along))
            return false;
    map->rows = gx_rows_of_load(fusion, host, use->load);
    if ((host->reduction.has_folds && host->reduction.rows != map->rows) ||
        gx_typical_count(fusion, host, map->rows) >
            gx_typical_count(fusion, unit, unit->reduction.rows))
        return false;
    if (!unit->reduction.has_folds)
        return true;
    const gx_dim *rows = gx_unit_extent(fusion, host, map->rows);
    const gx_dim *columns = gx_unit_extent(fusion, host, gx_unit_all_axes(host) & ~map->rows);
    if (unit->reduction.needs_partials)
        return !host->reduction.has_folds && gx_dim_is(columns, 1);
    /* Where an output's rows are adjacent, the CPU would repeat the fold for each tile of them.
     * A narrow one stays all the same, as storing it would round it. */
    if (fusion->policy->evaluates_tiles && host->is_output && !gx_dim_is(columns, 1) &&
        gx_axis_set_has(map->rows, host->prim.rank - 1) && gx_dtype_bits(unit->prim.type) >= 32)
        return false;
    return !host->reduction.needs_partials && !gx_rows_starve_device(fusion, rows, columns);
}

/* How much computing the map reads, as a multiple of what storing it would take. */
static double relative_reads(const candidate *map) {
    double bits = 0;
    double elements = gx_typical_elements(map->fusion, map->unit);
    for (size_t i = 0; i < map->own.uses.count; i++) {
        const gx_unit *source = gx_loaded_unit(map->own.uses.items[i].load);
        double count = gx_typical_elements(map->fusion, source);
        bits += (count < elements ? count : elements) * (double)gx_dtype_bits(source->prim.type);
    }
    return bits / (elements * (double)gx_dtype_bits(map->unit->prim.type));
}

/* Bytes less their zero point: storing them as the sum's type would only make more to read. */
static bool unpacks_integers(const candidate *map, const gx_unit *host) {
    return host->product->operand_type == GX_I32 && map->own.cost <= CHEAP_COST &&
           relative_reads(map) <= 0.5;
}

static bool suits_place(candidate *map, const gx_unit *host, const gx_use *use) {
    const gx_unit *unit = map->unit;
    bool is_weights = use->part == GX_PART_RIGHT && !gx_unit_is_attention(host);
    map->is_only_weights &= is_weights;
    if (use->part < GX_PART_SCORE && (unit->reduction.has_folds || map->own.has_loops))
        return false;
    if (use->part < GX_PART_SCORE)
        return (is_weights && unit->is_constant) || unit->prim.is_paged_view ||
               unpacks_integers(map, host);
    if (gx_unit_is_delta_rule(host) && !unit->reduction.has_folds &&
        unit->reduction.rows == gx_unit_all_axes(unit))
        return true; /* no fold could share its kernel anyway */
    return !unit->reduction.needs_rows || rows_line_up(map, host, use);
}

static size_t sources_after_inlining(const candidate *map, const gx_survey *host) {
    size_t seen = ++map->fusion->mark;
    size_t count = 0;
    map->unit->mark = seen;
    for (size_t i = 0; i < host->uses.count + map->own.uses.count; i++) {
        const gx_use *use = i < host->uses.count ? &host->uses.items[i]
                                                 : &map->own.uses.items[i - host->uses.count];
        count += gx_loaded_unit(use->load)->mark != seen;
        gx_loaded_unit(use->load)->mark = seen;
    }
    return count;
}

/* Whether it reads a few places of one tensor that follow from its coordinates, as each axis of a
 * Resize does. Tiles share the work of finding them, and what is left is cheaper than memory. */
static bool resamples(const candidate *map) {
    size_t taps = map->own.uses.count;
    return map->fusion->policy->shares_work && map->own.has_data && !map->own.has_faults &&
           map->hosts.items[0]->prim.kind == GX_PRIM_MAP &&
           !map->hosts.items[0]->reduction.has_folds && taps > 1 && taps <= MOST_RESAMPLINGS &&
           map->load_count == taps && gx_survey_source_count(map->fusion, &map->own) == 1;
}

/* Sorts and greedy choices compute their values many times, and recurrences have few threads to do
 * it with. */
static bool fits_host(candidate *map, const gx_unit *host) {
    if (host->prim.kind == GX_PRIM_SORT || host->prim.kind == GX_PRIM_GREEDY ||
        (host->prim.kind == GX_PRIM_RECURRENCE && !gx_unit_is_delta_rule(host)) ||
        host->sources.count > GX_KERNEL_SIZE_LIMIT)
        return false;
    gx_survey survey = gx_survey_unit(map->fusion, host);
    size_t size = survey.size;
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_use *use = &survey.uses.items[i];
        if (gx_loaded_unit(use->load) != map->unit)
            continue;
        if (!suits_place(map, host, use))
            return false;
        map->load_count++;
        map->repeats += use->repeats;
        size += map->own.size;
    }
    /* The copies of a resampling share its weights. */
    size = resamples(map) ? size / 2 : size;
    return size <= GX_KERNEL_SIZE_LIMIT && survey.depth + map->own.depth <= GX_INDEX_DEPTH_LIMIT &&
           sources_after_inlining(map, &survey) < map->fusion->policy->max_slots;
}

static size_t large_load_count(const candidate *map) {
    size_t count = 0;
    double elements = gx_typical_elements(map->fusion, map->unit);
    for (size_t i = 0; i < map->own.uses.count; i++) {
        const gx_use *use = &map->own.uses.items[i];
        gx_axis_set axes = gx_unit_axes_of_expr(map->fusion, map->unit, use->load);
        count += gx_typical_count(map->fusion, map->unit, axes) == elements && !use->is_guarded;
    }
    return count;
}

/* A constant costs nothing to prepare, unless it takes far more memory than what it is made of. */
static bool is_better_prepared(const candidate *map) {
    for (size_t i = 0; i < map->hosts.count; i++)
        if (map->unit->is_constant && !map->hosts.items[i]->is_constant)
            return map->unit->reduction.has_folds || relative_reads(map) >= 0.75;
    return false;
}

static bool is_worth_inlining(const candidate *map, double recomputed) {
    const gx_unit *unit = map->unit;
    double cost = map->own.cost + map->verdicts[unit->position].repeated_cost;
    bool has_one_host = map->hosts.count == 1;
    if (map->is_only_weights || unit->prim.is_paged_view)
        return true;
    if (is_better_prepared(map))
        return false;
    if (unit->prim.is_interleaved && map->fusion->policy->evaluates_tiles)
        return false; /* the CPU cuts a tile wherever a mask changes */
    if (unit->reduction.has_folds || map->own.has_loops)
        return map->load_count == 1 && (unit->reduction.has_folds || recomputed <= 1);
    if (unit->reduction.needs_rows && !has_one_host)
        return false;
    if (has_one_host && (recomputed <= 1 || map->repeats * (cost + 1) <= TRIFLING_WORK))
        return true;
    if (unit->reduction.needs_rows && unit->reduction.rows == gx_unit_all_axes(unit) &&
        map->load_count == 1)
        return true;
    if (has_one_host && map->hosts.items[0]->reduction.has_folds && recomputed <= ROW_PASSES)
        return cost <= ROW_COST &&
               !(map->own.has_data &&
                 map->fusion->policy->evaluates_tiles); /* the CPU finds each gathered row anew */
    if (has_one_host && recomputed <= MOST_RESAMPLINGS && resamples(map))
        return true;
    if (!has_one_host && map->own.has_faults)
        return false;
    if (has_one_host && map->own.cost == 0)
        return true;
    return cost <= CHEAP_COST && large_load_count(map) <= 1;
}

static const gx_expr *expand_candidate(void *context, const gx_expr *expr) {
    const candidate *map = context;
    if (expr->op != GX_EXPR_LOAD || gx_loaded_unit(expr) != map->unit)
        return expr;
    return gx_load_expand(map->fusion, expr);
}

static void inline_into(candidate *map, gx_unit *host) {
    gx_fusion *fusion = map->fusion;
    const gx_rewrite rewrite = {.replace = expand_candidate, .context = map};
    gx_unit_rewrite(fusion, host, &rewrite);
    gx_unit_absorb(fusion, host, map->unit);
    for (size_t i = 0; i < map->unit->sources.count; i++)
        GX_PUSH(fusion->arena, map->unit->sources.items[i]->consumers, host);
    if (map->unit->reduction.has_folds) {
        host->reduction.has_folds = true;
        host->reduction.needs_partials = map->unit->reduction.needs_partials;
        host->reduction.rows = map->rows;
    }
    for (size_t i = 0; i < map->own.folds.count; i++)
        gx_table_put_by_address(&fusion->safe_folds, fusion->arena,
                                map->own.folds.items[i]->axis.index, host);
}

static void judge(gx_fusion *fusion, verdict *verdicts, gx_unit *unit) {
    candidate map = {.fusion = fusion, .verdicts = verdicts, .unit = unit, .is_only_weights = true};
    map.own = gx_survey_unit(fusion, unit);
    find_hosts(&map);
    for (size_t i = 0; i < map.hosts.count; i++)
        if (!fits_host(&map, map.hosts.items[i]))
            return;
    double recomputed = map.repeats / gx_typical_elements(fusion, unit);
    if (!is_worth_inlining(&map, recomputed))
        return;
    verdicts[unit->position].is_inlined = true;
    for (size_t i = 0; i < map.hosts.count; i++)
        inline_into(&map, map.hosts.items[i]);
    double cost = verdicts[unit->position].repeated_cost + map.own.cost;
    bool is_repeated = recomputed > 1 && !unit->reduction.needs_rows;
    for (size_t i = 0; i < unit->sources.count && is_repeated; i++) {
        verdict *source = &verdicts[unit->sources.items[i]->position];
        if (source->repeated_cost < cost)
            source->repeated_cost = cost;
    }
}

void gx_fusion_inline_maps(gx_fusion *fusion) {
    verdict *verdicts = GX_NEW_ARRAY(fusion->arena, verdict, fusion->units.count);
    for (size_t i = 0; i < fusion->units.count; i++)
        if (fusion->units.items[i]->prim.kind == GX_PRIM_MAP)
            gx_unit_find_rows(fusion, fusion->units.items[i]);
    for (size_t i = fusion->units.count; i-- > 0;) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind == GX_PRIM_MAP && gx_unit_is_optional(unit) &&
            !unit->sharing.is_expected && !unit->is_stored)
            judge(fusion, verdicts, unit);
    }
}
