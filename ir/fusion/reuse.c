/* Gives a large map a tile along an axis that much of its work does not depend on: the places that
 * Resize or GridSample read are the same for each channel, and a product that has no matmul kernel
 * reads the same right operand for each row. A tile computes such parts once. */
#include "base/checked.h"
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* A tile must leave this many points for the device to share out. */
#define FEWEST_TILES 32768
#define FEWEST_UNEVEN_TILES (1 << 18) /* whose loops may differ in length */

/* A row of a bicubic filter is written out, so that its neighbouring pixels are read together. */
#define CUBIC_TAPS INT64_C(4)

#define LOAD_COST 4
#define USUAL_LANES 4
#define LEAST_SHARE 0.25
#define MOST_WRITTEN_TERMS 8

typedef struct work_tally {
    gx_fusion *fusion;
    const gx_unit *unit;
    size_t innermost;
    double total;
    double shared[GX_MAX_PRIM_RANK];
} work_tally;

/* Lanes along the innermost axis share some of the work as it is. */
static void tally_work(void *context, const gx_expr *expr) {
    work_tally *tally = context;
    gx_axis_set used = gx_unit_axes_of_expr(tally->fusion, tally->unit, expr);
    double cost = expr->op == GX_EXPR_LOAD ? LOAD_COST : used != 0;
    if (!gx_axis_set_has(used, tally->innermost) &&
        gx_dim_divisor(tally->unit->prim.shape[tally->innermost]) % USUAL_LANES == 0)
        cost /= USUAL_LANES;
    tally->total += cost;
    for (size_t axis = 0; axis < tally->unit->prim.rank; axis++)
        tally->shared[axis] += gx_axis_set_has(used, axis) ? 0 : cost;
}

/* The fold of x * y that is the map's only one, if neither factor is read for each result anew. */
static const gx_expr *find_product(gx_fusion *fusion, const gx_unit *unit,
                                   const gx_survey *survey) {
    const gx_expr *fold = survey->folds.count == 1 ? survey->folds.items[0] : NULL;
    const gx_expr *term = fold ? fold->operands[0] : NULL;
    gx_axis_set all = gx_unit_all_axes(unit);
    if (!fold || survey->has_loops || fold->fold != GX_EXPR_ADD || term->op != GX_EXPR_MUL ||
        gx_unit_axes_of_expr(fusion, unit, fold) != all || unit->reduction.needs_partials)
        return NULL;
    for (size_t i = 0; i < 2; i++)
        if (term->operands[i]->op != GX_EXPR_LOAD ||
            gx_unit_axes_of_expr(fusion, unit, term->operands[i]) == all)
            return NULL;
    return fold;
}

/* The longest tile that leaves enough of them. It may record guards. */
static int64_t longest_tile(gx_fusion *fusion, const gx_unit *unit, int64_t fewest) {
    const gx_dim *elements = gx_unit_extent(fusion, unit, gx_unit_all_axes(unit));
    int64_t most = fusion->policy->window_tile;
    if (!gx_dim_is_constant(elements, NULL))
        return gx_dim_is_large(fusion->algebra, elements, most * fewest) ? most : 0;
    return gx_min(elements->constant / fewest, most);
}

static gx_tile choose_tile(gx_fusion *fusion, const gx_unit *unit, int64_t most) {
    work_tally tally = {fusion, unit, gx_unit_innermost_axis(unit)};
    gx_expr_visit(fusion->algebra, unit->parts[GX_PART_BODY], tally_work, &tally);
    gx_tile best = {0};
    double best_saving = LEAST_SHARE * tally.total;
    for (size_t i = unit->prim.rank; i-- > 0;) {
        size_t axis = unit->layout.order[i];
        const gx_dim *length = unit->prim.shape[axis];
        int64_t count = most;
        if (gx_dim_is_constant(length, NULL))
            count = gx_ceil_div(length->constant, gx_ceil_div(length->constant, most));
        double saving = tally.shared[axis] * (double)(count - 1) / (double)count;
        if (axis == tally.innermost || saving <= best_saving ||
            !gx_dim_is_large(fusion->algebra, length, count - 1))
            continue;
        best = (gx_tile){count, axis, .step = 1};
        best_saving = saving;
    }
    return best;
}

/* Terms that are written out share their loads along the depth. */
static void prepare_product(gx_fusion *fusion, gx_unit *unit, const gx_expr *fold) {
    int64_t count = MOST_WRITTEN_TERMS;
    while (gx_dim_divisor(fold->axis.extent) % count != 0)
        count--;
    unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], fold,
                                                gx_fold_write_out(fusion->algebra, fold, count));
}

static void share_work(gx_fusion *fusion, gx_unit *unit) {
    gx_map_form form = gx_map_form_of(fusion, unit);
    const gx_expr *product = find_product(fusion, unit, &form.survey);
    if ((!product && (form.has_folds || !form.survey.has_data)) ||
        form.survey.uses.count >= fusion->policy->max_slots)
        return;
    int64_t most =
        longest_tile(fusion, unit, form.survey.has_loops ? FEWEST_UNEVEN_TILES : FEWEST_TILES);
    if (!product && form.survey.folds.count > 0)
        most = gx_min(most, fusion->policy->window_tile / 2);
    if (most >= 2)
        unit->tile = choose_tile(fusion, unit, most);
    const gx_expr *taps = form.survey.folds.count == 1 ? form.survey.folds.items[0] : NULL;
    if (!product && taps && unit->tile.count > 0 &&
        gx_dim_is(taps->axis.extent, CUBIC_TAPS * CUBIC_TAPS))
        unit->parts[GX_PART_BODY] =
            gx_expr_replace(fusion, unit->parts[GX_PART_BODY], taps,
                            gx_fold_write_out(fusion->algebra, taps, CUBIC_TAPS));
    if (!product || (form.has_folds && unit->tile.count == 0))
        return;
    gx_turn_weights(fusion, unit, &form.survey);
    prepare_product(fusion, unit, gx_survey_unit(fusion, unit).folds.items[0]);
}

void gx_fusion_share_work(gx_fusion *fusion) {
    size_t count = fusion->policy->shares_work ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind == GX_PRIM_MAP && unit->prim.rank > 1 && !unit->is_constant &&
            unit->tile.count == 0 && !unit->in_place.state && unit->layout.dropped == 0 &&
            !unit->parts[GX_PART_IS_NEEDED] && !gx_unit_is_empty(unit) &&
            gx_dtype_bits(unit->layout.stored) >= 8)
            share_work(fusion, unit);
    }
}
