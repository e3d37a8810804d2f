/* Prepares the maps that fold a sliding window: depthwise convolutions and pools.
 *
 * In y[h, w] = sum of x[h + i, w + j] * k[i, j], the sum over j is written out, and a few
 * neighbouring w become one *tile*. Equal expressions are computed once, so the tile shares its
 * loads of x and of k. */
#include "base/checked.h"
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* Weights in a map are laid out anew if each is read this many times. */
#define WEIGHT_REUSE 16

#define MOST_WINDOWS 4 /* in one map, as where branches of several sizes are added */
#define MOST_WRITTEN_TAPS 32
#define SMALL_WINDOW 9 /* is written out whole */
#define MOST_WINDOW_ROWS 64
#define MOST_DILATION 16
#define LARGEST_TAP (GX_KERNEL_SIZE_LIMIT / 8)

/* A tile must leave this many points for the device to share out. */
#define FEWEST_TILES 32768

/* How a fold slides along one axis of its map. */
typedef struct window {
    size_t axis;
    int64_t row_taps; /* that are written out */
    int64_t step;     /* the nearest window that overlaps */
    bool is_strided;
    bool is_small;
    bool has_rows; /* which all read the same places along the axis */
} window;

/* A window's weights are read at every point, so they should lie as the points do. */
static void turn_weights(gx_fusion *fusion, gx_unit *unit, const gx_use *use) {
    gx_unit *source = gx_loaded_unit(use->load);
    size_t rank = source->prim.rank;
    const gx_dim *innermost = unit->prim.index[gx_unit_innermost_axis(unit)];
    if (!source->is_constant || !use->along || gx_dtype_bits(source->layout.stored) < 16 ||
        use->repeats < WEIGHT_REUSE * gx_typical_elements(fusion, source) ||
        !gx_expr_uses(fusion->algebra, use->load, innermost) ||
        gx_dim_uses(fusion->algebra, use->load->coordinates[gx_unit_innermost_axis(source)],
                    innermost))
        return;
    gx_unit *copy = gx_unit_new(fusion, source->prim.type, rank, source->prim.shape);
    gx_order_for_loops(fusion, use->load->coordinates, rank, &innermost, 1, copy->layout.order);
    copy->parts[GX_PART_BODY] = gx_unit_load(fusion, source, copy->prim.index);
    gx_unit_credit(copy, unit);
    unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], use->load,
                                                gx_unit_load(fusion, copy, use->load->coordinates));
}

void gx_turn_weights(gx_fusion *fusion, gx_unit *unit, const gx_survey *survey) {
    for (size_t i = 0; i < survey->uses.count; i++)
        turn_weights(fusion, unit, &survey->uses.items[i]);
}

/* ---- Finding a window ---- */

/* A row ends where `coordinate` repeats. One that is too long is cut into equal parts. */
static void find_rows(gx_algebra *algebra, const gx_dim *coordinate, gx_axis taps, window *found) {
    int64_t length = taps.extent->constant;
    for (int64_t count = 2; count <= MOST_WRITTEN_TAPS && !found->has_rows; count++) {
        if (length % count != 0 || length / count > MOST_WINDOW_ROWS)
            continue;
        gx_axis row = gx_axis_new(algebra, gx_dim_constant(algebra, length / count));
        const gx_dim *last = gx_dim_affine(algebra, row.index, count, count - 1);
        found->row_taps = count;
        found->has_rows =
            count < length &&
            !gx_dim_uses(algebra, gx_dim_at(algebra, coordinate, taps.index, last), row.index);
    }
}

/* Whether the first tap of one window is at a place that a nearby window reads too. */
static bool find_overlap(gx_algebra *algebra, const gx_dim *coordinate, const gx_dim *index,
                         const gx_dim *tap, window *found) {
    const gx_dim *first = gx_dim_at(algebra, coordinate, tap, gx_dim_constant(algebra, 0));
    const gx_dim *nearest = first;
    for (int64_t i = 1; i < found->row_taps; i++) {
        const gx_dim *other = gx_dim_at(algebra, coordinate, tap, gx_dim_constant(algebra, i));
        nearest = nearest == first ? other : nearest;
        for (int64_t step = 1; step <= MOST_DILATION && other != first; step++) {
            const gx_dim *next = gx_dim_affine(algebra, index, 1, step);
            if (gx_dim_at(algebra, first, index, next) == other ||
                gx_dim_at(algebra, other, index, next) == first) {
                found->step = step;
                found->is_strided = other != nearest;
                return true;
            }
        }
    }
    return false;
}

/* Finds the innermost axis along which the fold's windows overlap. */
static bool find_window(gx_fusion *fusion, const gx_unit *unit, const gx_expr *fold, window *out) {
    gx_algebra *algebra = fusion->algebra;
    gx_survey tap = gx_survey_expr(fusion, fold->operands[0]);
    const gx_use *use = gx_main_use(fusion, &tap);
    if (!use || tap.size > LARGEST_TAP || tap.has_data || tap.has_loops ||
        !gx_dim_is_constant(fold->axis.extent, NULL) ||
        gx_unit_axes_of_expr(fusion, unit, fold) !=
            (gx_unit_all_axes(unit) & ~unit->layout.dropped))
        return false;
    for (size_t i = unit->prim.rank; i-- > 0;) {
        const gx_dim *index = unit->prim.index[unit->layout.order[i]];
        for (size_t j = 0; j < use->load->prim->rank; j++) {
            const gx_dim *coordinate = use->load->coordinates[j];
            if (!gx_dim_uses(algebra, coordinate, index) ||
                !gx_dim_uses(algebra, coordinate, fold->axis.index))
                continue;
            *out = (window){unit->layout.order[i],
                            .is_small = fold->axis.extent->constant <= SMALL_WINDOW};
            find_rows(algebra, coordinate, fold->axis, out);
            if (find_overlap(algebra, coordinate, index, fold->axis.index, out))
                return true;
        }
    }
    return false;
}

/* Whether every fold of the map is a window. Small strided ones share too little to pay for the
 * registers. */
static bool find_windows(gx_fusion *fusion, const gx_unit *unit, const gx_survey *survey,
                         window *out) {
    bool slides = fusion->policy->window_tile > 0 && survey->folds.count > 0 &&
                  survey->folds.count <= MOST_WINDOWS && !survey->has_loops &&
                  !survey->has_faults && !unit->in_place.state;
    for (size_t i = 0; slides && i < survey->folds.count; i++)
        slides = find_window(fusion, unit, survey->folds.items[i], &out[i]) &&
                 !(out[i].is_strided && out[i].is_small);
    return slides;
}

/* ---- Rewriting it ---- */

const gx_expr *gx_fold_write_out(gx_algebra *algebra, const gx_expr *fold, int64_t count) {
    gx_axis row = gx_axis_new(
        algebra, gx_dim_div(algebra, fold->axis.extent, gx_dim_constant(algebra, count)));
    const gx_expr *total = NULL;
    for (int64_t i = 0; i < count; i++) {
        const gx_expr *term = gx_expr_at(algebra, fold->operands[0], fold->axis.index,
                                         gx_dim_affine(algebra, row.index, count, i));
        if (!total)
            total = term;
        else if (fold->fold == GX_EXPR_ADD && term->op == GX_EXPR_MUL &&
                 gx_dtype_is_float(term->type))
            total = gx_expr_multiply_add(algebra, term->operands[0], term->operands[1], total);
        else
            total = gx_expr_binary(algebra, fold->fold, total, term);
    }
    return gx_expr_reduce(algebra, fold->fold, row, total);
}

/* Along the innermost axis there is no need for one: a device takes neighbours together there. */
static gx_tile choose_tile(gx_fusion *fusion, const gx_unit *unit, const window *found,
                           size_t window_count) {
    const gx_dim *length = unit->prim.shape[found->axis];
    int64_t count = fusion->policy->window_tile / (found->is_strided || window_count > 2 ? 2 : 1);
    while (count > 1 && gx_typical_elements(fusion, unit) < (double)(count * FEWEST_TILES))
        count /= 2;
    if (found->axis == gx_unit_innermost_axis(unit) || gx_dtype_bits(unit->layout.stored) < 8)
        return (gx_tile){0};
    if (gx_dim_is_constant(length, NULL)) {
        int64_t places = gx_max(length->constant / found->step, 1);
        count = gx_ceil_div(places, gx_ceil_div(places, count));
    }
    if (count < 2 || !gx_dim_is_large(fusion->algebra, length, count * found->step - 1))
        return (gx_tile){0};
    return (gx_tile){count, found->axis, found->step, found->has_rows, .is_window = true};
}

static void prepare(gx_fusion *fusion, gx_unit *unit) {
    gx_map_form form = gx_map_form_of(fusion, unit);
    window found[MOST_WINDOWS] = {{0}};
    bool slides = find_windows(fusion, unit, &form.survey, found);
    if ((form.has_folds && !slides) || form.survey.uses.count >= fusion->policy->max_slots)
        return;
    gx_turn_weights(fusion, unit, &form.survey);
    if (!slides)
        return;
    gx_survey turned = gx_survey_unit(fusion, unit);
    for (size_t i = 0; i < turned.folds.count; i++) {
        const gx_expr *fold = turned.folds.items[i];
        int64_t taps = fold->axis.extent->constant;
        const gx_expr *rows =
            gx_fold_write_out(fusion->algebra, fold, found[i].is_small ? taps : found[i].row_taps);
        unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], fold, rows);
    }
    unit->tile = choose_tile(fusion, unit, &found[0], turned.folds.count);
}

void gx_fusion_prepare_windows(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind == GX_PRIM_MAP && unit->reduction.has_folds && unit->prim.rank > 0 &&
            !unit->is_constant)
            prepare(fusion, unit);
    }
}
