/* Makes each fold a unit of its own, so that a norm looks the same whether the model has it as one
 * node or as ten. Inlining then decides which folds share a kernel. */
#include "ir/fusion/passes.h"

#define FEW_ROWS 64
#define LONG_ROW 65536
#define LONG_COLUMN 4096
#define FEW_COLUMNS 1024
#define SHORTEST_RUN 16
#define RUN_LANES 4
#define PARTIAL_COUNT 256
#define PARTIAL_ALIGNMENT INT64_C(16)

/* Nested folds up to this many elements stay nested, since a window's loops need no division. */
#define WINDOW_LIMIT 64

bool gx_rows_starve_device(gx_fusion *fusion, const gx_dim *rows, const gx_dim *length) {
    if (gx_dim_divisor(rows) > FEW_ROWS)
        return false;
    return gx_dim_is_large(fusion->algebra, length, LONG_ROW) &&
           gx_dim_is_small(fusion->algebra, rows, FEW_ROWS);
}

/* A fold of folds as one, so that a group of threads can share all of it. */
static const gx_expr *merge_nested(gx_fusion *fusion, const gx_expr *fold) {
    gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    size_t count = 0;
    double length = 1;
    const gx_expr *operand = fold;
    for (; count < GX_MAX_PRIM_RANK && operand->op == GX_EXPR_REDUCE &&
           operand->fold == fold->fold && operand->axis.extent->is_size;
         operand = operand->operands[0]) {
        from[count] = operand->axis.index;
        axes[count++] = operand->axis;
        length *= gx_dim_is_constant(operand->axis.extent, NULL)
                      ? gx_typical_size(fusion, operand->axis.extent)
                      : WINDOW_LIMIT;
    }
    if (count < 2 || length <= WINDOW_LIMIT)
        return fold;
    gx_axis flat = gx_axes_flatten(fusion, axes, count, to);
    const gx_rewrite rewrite = {.count = count, .from = from, .to = to};
    return gx_expr_reduce(fusion->algebra, fold->fold, flat,
                          gx_expr_rewrite(fusion->algebra, operand, &rewrite));
}

/* The unit's body is a fold. */
static void shape_fold(gx_fusion *fusion, gx_unit *unit) {
    const gx_expr *fold = merge_nested(fusion, unit->parts[GX_PART_BODY]);
    unit->parts[GX_PART_BODY] = fold;
    unit->reduction.needs_partials =
        fold->op == GX_EXPR_REDUCE &&
        gx_rows_starve_device(fusion, gx_unit_extent(fusion, unit, gx_unit_all_axes(unit)),
                              fold->axis.extent);
}

static void separate(gx_fusion *fusion, gx_unit *unit) {
    for (;;) {
        gx_survey survey = gx_survey_unit(fusion, unit);
        if (survey.folds.count == 0)
            return;
        const gx_expr *body = unit->parts[GX_PART_BODY];
        const gx_expr *fold = survey.folds.items[0];
        if (fold == body && gx_unit_axes_of_expr(fusion, unit, fold) == gx_unit_all_axes(unit)) {
            shape_fold(fusion, unit);
            return;
        }
        gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
        const gx_expr *load;
        size_t count = gx_unit_axes_in(fusion, unit, fold, axes);
        gx_unit *alone = gx_unit_outline(fusion, fold, axes, count, &load);
        gx_unit_credit(alone, unit);
        shape_fold(fusion, alone);
        unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, body, fold, load);
    }
}

void gx_fusion_separate_folds(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++)
        if (fusion->units.items[i]->prim.kind == GX_PRIM_MAP)
            separate(fusion, fusion->units.items[i]);
}

/* ---- Once layouts are known ---- */

/* A fold that runs across its source's innermost axis in long strides takes that digit first. */
static const gx_expr *in_memory_order(void *context, const gx_expr *fold) {
    gx_fusion *fusion = context;
    gx_algebra *algebra = fusion->algebra;
    if (fold->op != GX_EXPR_REDUCE)
        return fold;
    gx_survey survey = gx_survey_expr(fusion, fold->operands[0]);
    const gx_use *use = gx_main_use(fusion, &survey);
    const gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || source->prim.rank == 0 ||
        gx_typical_size(fusion, fold->axis.extent) <= WINDOW_LIMIT)
        return fold;
    const gx_dim *innermost = use->load->coordinates[gx_unit_innermost_axis(source)];
    const gx_dim *seam = gx_dim_seam(algebra, innermost, fold->axis);
    if (!seam)
        return fold;
    const gx_dim *digits = gx_dim_div(algebra, fold->axis.extent, seam);
    const gx_dim *index = fold->axis.index;
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_mul(algebra, gx_dim_mod(algebra, index, digits), seam),
                   gx_dim_div(algebra, index, digits));
    return gx_expr_reduce(algebra, fold->fold, fold->axis,
                          gx_expr_at(algebra, fold->operands[0], index, position));
}

/* On the CPU, partials of rows that lie side by side take turns, so that lanes read neighbours. */
static bool takes_turns(gx_fusion *fusion, const gx_expr *fold) {
    gx_survey survey = gx_survey_expr(fusion, fold->operands[0]);
    const gx_use *use = fusion->policy->evaluates_tiles ? gx_main_use(fusion, &survey) : NULL;
    const gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || source->prim.rank == 0)
        return false;
    const gx_dim *innermost = use->load->coordinates[gx_unit_innermost_axis(source)];
    return !gx_dim_is_constant(innermost, NULL) &&
           !gx_dim_uses(fusion->algebra, innermost, fold->axis.index);
}

/* Folds partial reductions of each row in one kernel, and their results in another. */
static void reduce_partially(gx_fusion *fusion, gx_unit *unit, const gx_expr *fold) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *rounds = gx_dim_ceil_div(
        algebra, fold->axis.extent, gx_dim_constant(algebra, PARTIAL_COUNT * PARTIAL_ALIGNMENT));
    gx_axis partial = gx_axis_new(algebra, gx_dim_constant(algebra, PARTIAL_COUNT));
    gx_axis within = gx_axis_new(algebra, gx_dim_affine(algebra, rounds, PARTIAL_ALIGNMENT, 0));
    bool is_in_turn = takes_turns(fusion, fold);
    gx_axis slow = is_in_turn ? within : partial, fast = is_in_turn ? partial : within;
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_mul(algebra, slow.index, fast.extent), fast.index);
    const gx_expr *element =
        gx_expr_branch(algebra, gx_expr_index_less(algebra, position, fold->axis.extent),
                       gx_expr_at(algebra, fold->operands[0], fold->axis.index, position),
                       gx_expr_identity(algebra, fold->fold, fold->type));
    gx_axis axes[GX_MAX_PRIM_RANK] = {partial};
    size_t count = 1 + gx_unit_axes_in(fusion, unit, fold, axes + 1);
    const gx_expr *result;
    gx_unit *partials = gx_unit_outline(
        fusion, gx_expr_reduce(algebra, fold->fold, within, element), axes, count, &result);
    gx_unit_credit(partials, unit);
    gx_unit_absorb(fusion, partials, unit);
    const gx_expr *total = gx_expr_reduce(algebra, fold->fold, partial, result);
    gx_table_put_by_address(&fusion->safe_folds, fusion->arena, partial.index, unit);
    unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], fold, total);
}

/* Neighbouring threads that each walked along such a run would share no sector of memory. */
static bool reads_runs(gx_fusion *fusion, const gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    gx_survey survey = gx_survey_unit(fusion, unit);
    const gx_use *use = gx_main_use(fusion, &survey);
    if (!fusion->policy->shares_work || survey.folds.count == 0 || !use || !use->along ||
        !gx_dim_is_constant(survey.folds.items[0]->axis.extent, NULL))
        return false;
    int64_t length = survey.folds.items[0]->axis.extent->constant;
    const gx_dim *offset =
        gx_unit_offset(fusion, gx_loaded_unit(use->load), use->load->coordinates);
    const gx_dim *start = gx_dim_sub(algebra, offset, use->along);
    return length >= SHORTEST_RUN && !gx_dim_uses(algebra, start, use->along) &&
           gx_dim_divisor(start) % length == 0 && length % RUN_LANES == 0 &&
           gx_unit_axes_of_dim(fusion, unit, start) == gx_unit_all_axes(unit);
}

/* Folds that need each other's results, as those of ArgMax do, share a kernel. Down a few long
 * columns that has too few blocks, so each becomes a unit again, which can be split by itself. */
static bool split_in_turn(gx_fusion *fusion, gx_partials *partials, gx_unit *unit) {
    if (!fusion->policy->shares_work || unit->is_constant || unit->prim.kind != GX_PRIM_MAP ||
        unit->in_place.state || unit->parts[GX_PART_IS_NEEDED])
        return false;
    gx_map_form form = gx_map_form_of(fusion, unit);
    if (!form.rows_are_adjacent || form.survey.folds.count < 2 ||
        !gx_dim_is_large(fusion->algebra, form.survey.folds.items[0]->axis.extent, LONG_COLUMN) ||
        !gx_dim_is_small(fusion->algebra, gx_unit_extent(fusion, unit, form.rows), FEW_COLUMNS))
        return false;
    size_t first = fusion->units.count;
    separate(fusion, unit);
    size_t end = fusion->units.count;
    for (size_t i = first; i < end; i++) {
        gx_unit_absorb(fusion, fusion->units.items[i], unit);
        (void)gx_split_folds_across(fusion, partials, fusion->units.items[i]);
    }
    unit->reduction.has_folds = gx_split_folds_across(fusion, partials, unit);
    return true;
}

void gx_fusion_arrange_folds(gx_fusion *fusion) {
    const gx_rewrite reorder = {.replace = in_memory_order, .context = fusion};
    gx_partials partials = {0};
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (!unit->reduction.has_folds || (unit->tile.count > 0 && !unit->tile.is_window))
            continue;
        gx_unit_rewrite(fusion, unit, &reorder);
        unit->reduction.reads_runs = reads_runs(fusion, unit);
        if (gx_split_folds_across(fusion, &partials, unit) ||
            split_in_turn(fusion, &partials, unit))
            continue;
        gx_survey survey = gx_survey_unit(fusion, unit);
        if (unit->reduction.needs_partials && survey.folds.count == 1 &&
            unit->prim.rank < GX_MAX_PRIM_RANK)
            reduce_partially(fusion, unit, survey.folds.items[0]);
    }
}
