#include "ir/ops/statistics.h"

#include <math.h>

gx_statistic gx_statistic_begin(gx_lowering *lowering, gx_dtype type, const gx_prim *source,
                                gx_axis_set axes) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *kept[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *folded[GX_MAX_PRIM_RANK] = {0};
    size_t count = 0;
    for (size_t axis = 0; axis < source->rank; axis++) {
        kept[axis] = axes & GX_AXIS(axis) ? gx_dim_constant(algebra, 1) : source->shape[axis];
        if (axes & GX_AXIS(axis))
            folded[count++] = source->shape[axis];
    }
    gx_statistic statistic = {.map = gx_lower_map(lowering, type, source->rank, kept)};
    statistic.axis = gx_axis_new(algebra, gx_dim_product(algebra, folded, count));

    const gx_dim *steps[GX_MAX_PRIM_RANK] = {0};
    gx_dim_unflatten(algebra, statistic.axis.index, folded, count, steps);
    size_t next = 0;
    for (size_t axis = 0; axis < source->rank; axis++)
        statistic.at[axis] = axes & GX_AXIS(axis) ? steps[next++] : statistic.map->index[axis];
    return statistic;
}

const gx_expr *gx_mean(gx_algebra *algebra, gx_axis axis, const gx_expr *term) {
    return gx_div(algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, axis, term),
                  gx_expr_index(algebra, term->type, axis.extent));
}

const gx_expr *gx_short_sum(gx_algebra *algebra, gx_axis axis, const gx_expr *term) {
    enum {
        MOST_TERMS = 4
    };
    int64_t count = 0;
    if (!gx_dim_is_constant(axis.extent, &count) || count < 2 || count > MOST_TERMS)
        return gx_expr_reduce(algebra, GX_EXPR_ADD, axis, term);
    const gx_expr *sum = gx_expr_at(algebra, term, axis.index, gx_dim_constant(algebra, 0));
    for (int64_t step = 1; step < count; step++)
        sum = gx_add(algebra, sum,
                     gx_expr_at(algebra, term, axis.index, gx_dim_constant(algebra, step)));
    return sum;
}

gx_prim *gx_lower_mean(gx_lowering *lowering, gx_prim *source, gx_axis_set axes) {
    gx_algebra *algebra = lowering->algebra;
    gx_statistic mean = gx_statistic_begin(lowering, gx_computing_type(source->type), source, axes);
    mean.map->body = gx_mean(algebra, mean.axis, gx_expr_load(algebra, source, mean.at));
    return mean.map;
}

const gx_expr *gx_centered(gx_lowering *lowering, gx_prim *source, const gx_moments *moments,
                           const gx_dim *const *at) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *element = gx_expr_load(algebra, source, at);
    if (!moments->mean)
        return element;
    const gx_expr *mean = gx_lower_load_broadcast(lowering, moments->mean, source->rank, at);
    return gx_sub(algebra, element, gx_expr_cast(algebra, element->type, mean));
}

const gx_expr *gx_standardized(gx_lowering *lowering, gx_prim *source, const gx_moments *moments,
                               const gx_dim *const *at) {
    const gx_expr *factor =
        gx_lower_load_broadcast(lowering, moments->inverse_deviation, source->rank, at);
    return gx_mul(lowering->algebra, gx_centered(lowering, source, moments, at),
                  gx_expr_cast(lowering->algebra, source->type, factor));
}

void gx_moments_invert(gx_lowering *lowering, gx_moments *moments, double epsilon) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *variance = moments->variance;
    gx_prim *inverse =
        gx_lower_map(lowering, gx_computing_type(variance->type), variance->rank, variance->shape);
    const gx_expr *square = gx_expr_load(algebra, variance, inverse->index);
    inverse->body = gx_div(algebra, gx_like(algebra, square, 1),
                           gx_sqrt(algebra, gx_affine(algebra, square, 1, epsilon)));
    moments->inverse_deviation = inverse;
}

gx_moments gx_lower_moments(gx_lowering *lowering, gx_prim *source, gx_axis_set axes,
                            bool is_centered, double epsilon) {
    gx_algebra *algebra = lowering->algebra;
    gx_moments moments = {.mean = is_centered ? gx_lower_mean(lowering, source, axes) : NULL};
    gx_statistic variance =
        gx_statistic_begin(lowering, gx_computing_type(source->type), source, axes);
    const gx_expr *deviation = gx_centered(lowering, source, &moments, variance.at);
    variance.map->body = gx_mean(algebra, variance.axis, gx_mul(algebra, deviation, deviation));
    moments.variance = variance.map;
    gx_moments_invert(lowering, &moments, epsilon);
    return moments;
}

const gx_expr *gx_scale_and_shift(gx_lowering *lowering, const gx_expr *value, gx_prim *scale,
                                  gx_prim *bias, const gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    value = gx_expr_cast(algebra, map->type, value);
    if (scale) {
        const gx_expr *factor = gx_lower_load_broadcast(lowering, scale, map->rank, map->index);
        value = gx_mul(algebra, value, gx_expr_cast(algebra, map->type, factor));
    }
    if (bias) {
        const gx_expr *offset = gx_lower_load_broadcast(lowering, bias, map->rank, map->index);
        value = gx_add(algebra, value, gx_expr_cast(algebra, map->type, offset));
    }
    return value;
}

void gx_lower_optional(gx_lowering *lowering, size_t output, gx_prim *source) {
    if (!gx_node_has_output(lowering->node, output))
        return;
    gx_dtype type = lowering->outputs[output].type;
    if (source->type != type) {
        gx_prim *converted = gx_lower_map(lowering, type, source->rank, source->shape);
        converted->body = gx_expr_cast(lowering->algebra, type,
                                       gx_expr_load(lowering->algebra, source, converted->index));
        source = converted;
    }
    gx_lower_finish(lowering, output, source);
}

gx_prim *gx_lower_rows_last(gx_lowering *lowering, gx_prim *source, size_t axis,
                            bool is_flattened) {
    if (!is_flattened)
        return gx_lower_move_axis(lowering, source, axis, source->rank - 1);
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    for (size_t kept = 0; kept < axis; kept++)
        shape[kept] = source->shape[kept];
    shape[axis] = gx_dim_product(lowering->algebra, source->shape + axis, source->rank - axis);
    return gx_lower_reshape(lowering, source, axis + 1, shape);
}

/* The greatest element in the row of `map`'s element. Taking it off keeps exp() finite. */
static const gx_expr *row_peak(gx_lowering *lowering, gx_prim *source, const gx_prim *map) {
    size_t last = source->rank - 1;
    gx_axis row = gx_axis_new(lowering->algebra, source->shape[last]);
    return gx_expr_reduce(lowering->algebra, GX_EXPR_MAX, row,
                          gx_lower_load_along(lowering, source, map->index, last, row.index));
}

/* The sum of `term` of each element in that row, less `peak`. */
static const gx_expr *row_sum(gx_lowering *lowering, gx_prim *source, const gx_prim *map,
                              const gx_expr *peak,
                              const gx_expr *(*term)(gx_algebra *, const gx_expr *)) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = source->rank - 1;
    gx_axis row = gx_axis_new(algebra, source->shape[last]);
    const gx_expr *element = gx_lower_load_along(lowering, source, map->index, last, row.index);
    return gx_expr_reduce(algebra, GX_EXPR_ADD, row, term(algebra, gx_sub(algebra, element, peak)));
}

gx_prim *gx_lower_softmax(gx_lowering *lowering, gx_dtype type, gx_prim *source,
                          bool empty_rows_are_zero) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = gx_lower_map(lowering, type, source->rank, source->shape);
    const gx_expr *peak = row_peak(lowering, source, map);
    const gx_expr *total = row_sum(lowering, source, map, peak, gx_exp);
    const gx_expr *shifted = gx_sub(algebra, gx_expr_load(algebra, source, map->index), peak);
    map->body = gx_div(algebra, gx_exp(algebra, shifted), total);
    if (empty_rows_are_zero) {
        const gx_expr *is_empty = gx_equal(algebra, peak, gx_like(algebra, peak, -INFINITY));
        map->body = gx_expr_select(algebra, is_empty, gx_like(algebra, peak, 0), map->body);
    }
    map->softmax_of = source;
    map->empty_rows_are_zero = empty_rows_are_zero;
    return map;
}

static const gx_expr *one_at_peak(gx_algebra *algebra, const gx_expr *shifted) {
    const gx_expr *zero = gx_like(algebra, shifted, 0);
    return gx_expr_select(algebra, gx_less(algebra, shifted, zero), zero,
                          gx_like(algebra, shifted, 1));
}

/* 0 at the peak, and NaN stays. */
static const gx_expr *exp_below_peak(gx_algebra *algebra, const gx_expr *shifted) {
    const gx_expr *zero = gx_like(algebra, shifted, 0);
    return gx_expr_select(algebra, gx_less(algebra, shifted, zero), gx_exp(algebra, shifted),
                          shifted);
}

/* The peak's own 1 stays out of the sum, where it would swamp a log probability near 0. */
gx_prim *gx_lower_log_softmax(gx_lowering *lowering, gx_dtype type, gx_prim *source) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = gx_lower_map(lowering, type, source->rank, source->shape);
    const gx_expr *peak = row_peak(lowering, source, map);
    const gx_expr *ties =
        gx_affine(algebra, row_sum(lowering, source, map, peak, one_at_peak), 1, -1);
    const gx_expr *rest = row_sum(lowering, source, map, peak, exp_below_peak);
    const gx_expr *shifted = gx_sub(algebra, gx_expr_load(algebra, source, map->index), peak);
    map->body = gx_sub(algebra, shifted,
                       gx_expr_unary(algebra, GX_EXPR_LOG1P, gx_add(algebra, ties, rest)));
    return map;
}
