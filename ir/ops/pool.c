/* Pools over windows and over whole images. */
#include "ir/ops/pool.h"

#include "ir/ops/families.h"
#include "ir/ops/statistics.h"

static gx_status read_window(const gx_inference *inference, gx_window *out) {
    const gx_fact *image = inference->inputs[0];
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    return gx_rule_window(inference, image->rank - 2, image->shape + 2, NULL, out);
}

static gx_status lowered_window(const gx_lowering *lowering, gx_window *out) {
    gx_inference inference = gx_lower_inference(lowering);
    return read_window(&inference, out);
}

static gx_status infer_windows(const gx_inference *inference, unsigned types) {
    const gx_fact *image = inference->inputs[0];
    gx_window window;
    GX_TRY(gx_rule_type(inference, 0, types));
    GX_TRY(read_window(inference, &window));
    return gx_rule_image_output(inference, 0, image->type, image->shape[1], window.rank,
                                window.places);
}

/* Before opset 2, `p` is a float. */
static double read_power(const gx_node *node) {
    return gx_node_float(node, "p", (float)gx_node_int(node, "p", 2));
}

static gx_status check_power(const gx_inference *inference) {
    if (!(read_power(inference->node) > 0))
        return gx_rule_refuse(inference, "p must be positive");
    return GX_OK;
}

static gx_status infer_pool(const gx_inference *inference) {
    GX_TRY(check_power(inference));
    return infer_windows(inference, GX_TYPES_FLOAT);
}

static gx_status infer_max_pool(const gx_inference *inference) {
    GX_TRY(infer_windows(inference, GX_TYPES_NUMBER));
    const gx_fact *peaks = &inference->outputs[0];
    return gx_rule_output(inference, 1, GX_I64, peaks->rank, peaks->shape);
}

/* One step of a loop over the window that an element of a pooled map sees. */
typedef struct window_step {
    gx_axis taps;
    const gx_expr *inside;
    const gx_expr *element; /* to be computed only where `inside` */
} window_step;

static window_step step_through(gx_algebra *algebra, const gx_window *window, gx_prim *image,
                                const gx_prim *pooled) {
    const gx_dim *tap[GX_MAX_RANK];
    const gx_dim *at[GX_MAX_RANK] = {pooled->index[0], pooled->index[1]};
    window_step step = {.taps = gx_window_taps(algebra, window, tap)};
    step.inside = gx_window_locate(algebra, window, pooled->index + 2, tap, at + 2);
    step.element = gx_expr_load(algebra, image, at);
    return step;
}

static const gx_expr *fold_window(gx_algebra *algebra, const window_step *step, gx_expr_op fold,
                                  const gx_expr *term) {
    const gx_expr *nothing = gx_expr_identity(algebra, fold, term->type);
    return gx_expr_reduce(algebra, fold, step->taps,
                          gx_expr_branch(algebra, step->inside, term, nothing));
}

/* The first tap of each window that holds its peak; INT32_MAX for a window of only padding. */
static gx_prim *find_peaks(gx_lowering *lowering, const gx_window *window, gx_prim *peaks) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = gx_lower_map(lowering, GX_I32, peaks->rank, peaks->shape);
    window_step step = step_through(algebra, window, lowering->sources[0], map);
    const gx_expr *is_peak =
        gx_or(algebra, gx_equal(algebra, step.element, gx_expr_load(algebra, peaks, map->index)),
              gx_not(algebra, gx_equal(algebra, step.element, step.element)));
    const gx_expr *tap =
        gx_expr_select(algebra, is_peak, gx_expr_index(algebra, GX_I32, step.taps.index),
                       gx_expr_integer(algebra, GX_I32, INT32_MAX));
    map->body = fold_window(algebra, &step, GX_EXPR_MIN, tap);
    return map;
}

static void lower_peak_positions(gx_lowering *lowering, const gx_window *window, gx_prim *peaks) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *found = find_peaks(lowering, window, peaks);
    gx_prim *result = gx_lower_result(lowering, 1);
    const gx_dim *tap_count = gx_dim_product(algebra, window->kernel, window->rank);
    gx_data_index chosen = gx_lower_data_index(
        lowering, gx_expr_load(algebra, found, result->index), tap_count, false);
    const gx_dim *tap[GX_MAX_RANK];
    const gx_dim *at[GX_MAX_RANK];
    gx_dim_unflatten(algebra, chosen.index, window->kernel, window->rank, tap);
    gx_window_locate(algebra, window, result->index + 2, tap, at);

    bool is_column_major = gx_node_int(lowering->node, "storage_order", 0) != 0;
    const gx_dim *position = gx_dim_flatten(algebra, result->index, result->shape, 2);
    for (size_t step = 0; step < window->rank; step++) {
        size_t axis = is_column_major ? window->rank - 1 - step : step;
        position =
            gx_dim_add(algebra, gx_dim_mul(algebra, position, window->image[axis]), at[axis]);
    }
    result->body =
        gx_expr_branch(algebra, chosen.is_valid, gx_expr_index(algebra, GX_I64, position),
                       gx_expr_integer(algebra, GX_I64, -1));
}

static gx_status lower_max_pool(gx_lowering *lowering) {
    gx_window window;
    GX_TRY(lowered_window(lowering, &window));
    gx_prim *peaks = gx_lower_result(lowering, 0);
    window_step step = step_through(lowering->algebra, &window, lowering->sources[0], peaks);
    peaks->body = fold_window(lowering->algebra, &step, GX_EXPR_MAX, step.element);
    if (gx_node_has_output(lowering->node, 1))
        lower_peak_positions(lowering, &window, peaks);
    return GX_OK;
}

/* How many taps of the window at `place` count towards its mean, along one axis. */
static const gx_dim *count_taps(gx_algebra *algebra, const gx_window *window, size_t axis,
                                const gx_dim *place, bool counts_padding) {
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    bool is_unpadded = window->before[axis] == zero && window->after[axis] == zero;
    if ((counts_padding || is_unpadded) && !window->may_overhang)
        return window->kernel[axis];
    const gx_dim *dilation = gx_dim_constant(algebra, window->dilation[axis]);
    const gx_dim *to_image = gx_dim_sub(algebra, window->before[axis],
                                        gx_dim_affine(algebra, place, window->stride[axis], 0));
    const gx_dim *to_end = gx_dim_add(algebra, to_image, window->image[axis]);
    if (counts_padding)
        to_end = gx_dim_add(algebra, to_end, window->after[axis]);
    const gx_dim *first =
        counts_padding ? zero
                       : gx_dim_max(algebra, gx_dim_ceil_div(algebra, to_image, dilation), zero);
    const gx_dim *end =
        gx_dim_min(algebra, gx_dim_ceil_div(algebra, to_end, dilation), window->kernel[axis]);
    return gx_dim_max(algebra, gx_dim_sub(algebra, end, first), gx_dim_constant(algebra, 1));
}

gx_prim *gx_lower_average_pool(gx_lowering *lowering, const gx_window *window, gx_prim *image) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[GX_MAX_RANK] = {image->shape[0], image->shape[1]};
    for (size_t axis = 0; axis < window->rank; axis++)
        shape[2 + axis] = window->places[axis];
    gx_prim *means = gx_lower_map(lowering, gx_computing_type(image->type), image->rank, shape);

    bool counts_padding = gx_node_int(lowering->node, "count_include_pad", 0) != 0;
    const gx_dim *count = gx_dim_constant(algebra, 1);
    for (size_t axis = 0; axis < window->rank; axis++)
        count =
            gx_dim_mul(algebra, count,
                       count_taps(algebra, window, axis, means->index[2 + axis], counts_padding));
    window_step step = step_through(algebra, window, image, means);
    means->body = gx_div(algebra, fold_window(algebra, &step, GX_EXPR_ADD, step.element),
                         gx_expr_index(algebra, means->type, count));
    return means;
}

static gx_status lower_average_pool(gx_lowering *lowering) {
    gx_window window;
    GX_TRY(lowered_window(lowering, &window));
    gx_lower_optional(lowering, 0, gx_lower_average_pool(lowering, &window, lowering->sources[0]));
    return GX_OK;
}

static const gx_expr *raise_to(gx_algebra *algebra, const gx_expr *base, double power) {
    if (power == 1)
        return base;
    if (power == 2)
        return gx_mul(algebra, base, base);
    if (power == 0.5)
        return gx_sqrt(algebra, base);
    return gx_expr_binary(algebra, GX_EXPR_POW, base, gx_like(algebra, base, power));
}

static gx_status lower_lp_pool(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_window window;
    GX_TRY(lowered_window(lowering, &window));
    double power = read_power(lowering->node);
    gx_prim *result = gx_lower_result(lowering, 0);
    window_step step = step_through(algebra, &window, lowering->sources[0], result);
    const gx_expr *term = raise_to(algebra, gx_abs(algebra, step.element), power);
    result->body = raise_to(algebra, fold_window(algebra, &step, GX_EXPR_ADD, term), 1 / power);
    return GX_OK;
}

/* ---- Global pools ---- */

static gx_status infer_global_pool(const gx_inference *inference) {
    GX_TRY(check_power(inference));
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    GX_TRY(gx_infer_same_float(inference));
    for (size_t axis = 2; axis < inference->outputs[0].rank; axis++)
        inference->outputs[0].shape[axis] = gx_dim_constant(inference->algebra, 1);
    return GX_OK;
}

static gx_statistic begin_global(gx_lowering *lowering, const gx_expr **element) {
    gx_prim *image = lowering->sources[0];
    gx_statistic pooled = gx_statistic_begin(lowering, image->type, image, GX_AXES_FROM(2));
    *element = gx_expr_load(lowering->algebra, image, pooled.at);
    lowering->results[0] = pooled.map;
    return pooled;
}

static gx_status lower_global_average(gx_lowering *lowering) {
    const gx_expr *element = NULL;
    gx_statistic pooled = begin_global(lowering, &element);
    pooled.map->body = gx_mean(lowering->algebra, pooled.axis, element);
    return GX_OK;
}

static gx_status lower_global_max(gx_lowering *lowering) {
    const gx_expr *element = NULL;
    gx_statistic pooled = begin_global(lowering, &element);
    pooled.map->body = gx_expr_reduce(lowering->algebra, GX_EXPR_MAX, pooled.axis, element);
    return GX_OK;
}

static gx_status lower_global_lp(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    double power = read_power(lowering->node);
    const gx_expr *element = NULL;
    gx_statistic pooled = begin_global(lowering, &element);
    const gx_expr *term = raise_to(algebra, gx_abs(algebra, element), power);
    pooled.map->body =
        raise_to(algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, pooled.axis, term), 1 / power);
    return GX_OK;
}

static const gx_op ops[] = {
    {"MaxPool", 1, {1, 1}, 0, infer_max_pool, lower_max_pool},
    {"AveragePool", 1, {1, 1}, 0, infer_pool, lower_average_pool},
    {"LpPool", 1, {1, 1}, 0, infer_pool, lower_lp_pool},
    {"GlobalAveragePool", 1, {1, 1}, 0, infer_global_pool, lower_global_average},
    {"GlobalMaxPool", 1, {1, 1}, 0, infer_global_pool, lower_global_max},
    {"GlobalLpPool", 1, {1, 1}, 0, infer_global_pool, lower_global_lp},
};

const gx_op_family gx_ops_pool = {"", ops, GX_COUNT(ops)};
