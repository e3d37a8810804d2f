/* The normalisations of ai.onnx. */
#include "ir/ops/families.h"
#include "ir/ops/statistics.h"

#include <inttypes.h>

static double epsilon_of(const gx_node *node) {
    return gx_node_float(node, "epsilon", 1e-5F);
}

static gx_status check_floats(const gx_inference *inference) {
    for (size_t input = 0; input < inference->node->input_count; input++)
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_FLOAT));
    return GX_OK;
}

/* ---- LayerNormalization and RMSNormalization ---- */

static gx_status read_first_axis(const gx_inference *inference, size_t *out) {
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", -1),
                        inference->inputs[0]->rank, out);
}

/* The outputs after the first are `statistics` of each row. */
static gx_status infer_row_norm(const gx_inference *inference, gx_dtype type, size_t statistics) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    size_t first = 0;
    gx_dtype stashed = GX_F32;
    GX_TRY(check_floats(inference));
    GX_TRY(read_first_axis(inference, &first));
    GX_TRY(gx_rule_broadcasts_to(inference, 1, shape.rank, shape.dims));
    GX_TRY(gx_rule_broadcasts_to(inference, 2, shape.rank, shape.dims));
    GX_TRY(gx_rule_type_attribute(inference, "stash_type", GX_F32, &stashed));
    if (!gx_dtype_is_float(stashed))
        return gx_rule_refuse(inference, "stash_type is %s, not a float", gx_dtype_name(stashed));
    gx_rule_output(inference, 0, type, shape.rank, shape.dims);
    for (size_t axis = first; axis < shape.rank; axis++)
        shape.dims[axis] = gx_dim_constant(inference->algebra, 1);
    for (size_t output = 1; output <= statistics; output++)
        gx_rule_output(inference, output, stashed, shape.rank, shape.dims);
    return GX_OK;
}

static gx_status infer_layer_norm(const gx_inference *inference) {
    return infer_row_norm(inference, inference->inputs[0]->type, 2);
}

/* What ONNX Runtime's optimiser writes into older opsets has the type of the scale. */
static gx_status infer_early_layer_norm(const gx_inference *inference) {
    return infer_row_norm(inference, inference->inputs[1]->type, 2);
}

static gx_status infer_rms_norm(const gx_inference *inference) {
    return infer_row_norm(inference, inference->inputs[1]->type, 1);
}

static gx_status lower_row_norm(gx_lowering *lowering, bool is_centered) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *source = lowering->sources[0];
    size_t first = 0;
    GX_TRY(read_first_axis(&inference, &first));
    gx_moments moments = gx_lower_moments(lowering, source, GX_AXES_FROM(first), is_centered,
                                          epsilon_of(lowering->node));
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body =
        gx_scale_and_shift(lowering, gx_standardized(lowering, source, &moments, result->index),
                           lowering->sources[1], gx_lower_source(lowering, 2), result);
    if (is_centered)
        gx_lower_optional(lowering, 1, moments.mean);
    gx_lower_optional(lowering, is_centered ? 2 : 1, moments.inverse_deviation);
    return GX_OK;
}

static gx_status lower_layer_norm(gx_lowering *lowering) {
    return lower_row_norm(lowering, true);
}

static gx_status lower_rms_norm(gx_lowering *lowering) {
    return lower_row_norm(lowering, false);
}

/* ---- BatchNormalization ---- */

enum {
    BATCH_SCALE = 1,
    BATCH_BIAS,
    BATCH_MEAN,
    BATCH_VARIANCE
};

static bool is_training(const gx_node *node) {
    if (node->opset >= 14)
        return gx_node_int(node, "training_mode", 0) != 0;
    for (size_t output = 1; output < node->output_count; output++)
        if (gx_node_has_output(node, output))
            return true;
    return node->opset < 7 && !gx_node_int(node, "is_test", 0);
}

/* How many axes after the batch have parameters of their own. */
static size_t parameter_rank(const gx_node *node, size_t rank) {
    if (rank == 1)
        return 0;
    return node->opset < 9 && gx_node_int(node, "spatial", 1) == 0 ? rank - 1 : 1;
}

static gx_status infer_batch_norm(const gx_inference *inference) {
    const gx_fact *image = inference->inputs[0];
    GX_TRY(check_floats(inference));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    size_t rank = parameter_rank(inference->node, image->rank);
    for (size_t input = BATCH_SCALE; input <= BATCH_VARIANCE; input++)
        GX_TRY(rank == 0 ? gx_rule_single(inference, input)
                         : gx_rule_shape_is(inference, input, rank, image->shape + 1));
    size_t statistics = inference->node->opset >= 14 ? 2 : 4;
    for (size_t output = 1; is_training(inference->node) && output <= statistics; output++)
        gx_rule_output_like(inference, output, inference->inputs[BATCH_MEAN]);
    return gx_rule_output_like(inference, 0, image);
}

/* A parameter as it broadcasts to `image`, along whose axes from 1 to `rank` it varies. */
static gx_prim *align(gx_lowering *lowering, size_t input, const gx_prim *image, size_t rank) {
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 1; axis < image->rank; axis++)
        shape[axis - 1] = axis <= rank ? image->shape[axis] : gx_dim_constant(lowering->algebra, 1);
    return gx_lower_reshape(lowering, lowering->sources[input], image->rank - 1, shape);
}

static void lower_running(gx_lowering *lowering, size_t output, gx_prim *old, gx_prim *current) {
    gx_algebra *algebra = lowering->algebra;
    double momentum = gx_node_float(lowering->node, "momentum", 0.9F);
    gx_prim *blend = gx_lower_map(lowering, current->type, current->rank, current->shape);
    const gx_expr *kept = gx_lower_load_broadcast(lowering, old, blend->rank, blend->index);
    blend->body =
        gx_add(algebra, gx_affine(algebra, gx_expr_cast(algebra, blend->type, kept), momentum, 0),
               gx_affine(algebra, gx_expr_load(algebra, current, blend->index), 1 - momentum, 0));
    gx_lower_optional(lowering, output, blend);
    gx_lower_optional(lowering, output + 2, current);
}

static gx_status lower_batch_norm(gx_lowering *lowering) {
    gx_prim *image = lowering->sources[0];
    size_t rank = parameter_rank(lowering->node, image->rank);
    gx_prim *scale = align(lowering, BATCH_SCALE, image, rank);
    gx_prim *bias = align(lowering, BATCH_BIAS, image, rank);
    gx_moments moments = {.mean = align(lowering, BATCH_MEAN, image, rank)};
    moments.variance = align(lowering, BATCH_VARIANCE, image, rank);
    if (is_training(lowering->node)) {
        gx_moments current = gx_lower_moments(lowering, image, GX_AXIS(0) | GX_AXES_FROM(rank + 1),
                                              true, epsilon_of(lowering->node));
        lower_running(lowering, 1, moments.mean, current.mean);
        lower_running(lowering, 2, moments.variance, current.variance);
        moments = current;
    } else {
        gx_moments_invert(lowering, &moments, epsilon_of(lowering->node));
    }
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_scale_and_shift(
        lowering, gx_standardized(lowering, image, &moments, result->index), scale, bias, result);
    return GX_OK;
}

/* ---- InstanceNormalization and GroupNormalization ---- */

static gx_status infer_channel_norm(const gx_inference *inference, const gx_dim *parameters) {
    GX_TRY(check_floats(inference));
    GX_TRY(gx_rule_shape_is(inference, 1, 1, &parameters));
    GX_TRY(gx_rule_shape_is(inference, 2, 1, &parameters));
    return gx_infer_same_float(inference);
}

static gx_status infer_instance_norm(const gx_inference *inference) {
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    return infer_channel_norm(inference, inference->inputs[0]->shape[1]);
}

static bool has_parameters_per_group(const gx_node *node) {
    return node->opset < 21;
}

static gx_status infer_group_norm(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    const gx_dim *channels = inference->inputs[0]->shape[1];
    int64_t groups = gx_node_int(inference->node, "num_groups", 0);
    if (groups < 1 || !gx_dim_multiple_of(algebra, channels, groups))
        return gx_rule_refuse(
            inference, "num_groups is %" PRId64 ", which does not divide %" PRId64 " channels",
            groups, gx_dim_value(algebra, channels));
    return infer_channel_norm(inference, has_parameters_per_group(inference->node)
                                             ? gx_dim_constant(algebra, groups)
                                             : channels);
}

/* Normalises the axes from 2 on; the parameters vary along `rank` axes after the batch. */
static gx_status lower_channel_norm(gx_lowering *lowering, gx_prim *image, size_t rank) {
    gx_prim *scale = align(lowering, 1, image, rank);
    gx_prim *bias = align(lowering, 2, image, rank);
    gx_moments moments =
        gx_lower_moments(lowering, image, GX_AXES_FROM(2), true, epsilon_of(lowering->node));
    gx_prim *map = gx_lower_map(lowering, image->type, image->rank, image->shape);
    map->body = gx_scale_and_shift(lowering, gx_standardized(lowering, image, &moments, map->index),
                                   scale, bias, map);
    return gx_lower_finish(lowering, 0, map);
}

static gx_status lower_instance_norm(gx_lowering *lowering) {
    return lower_channel_norm(lowering, lowering->sources[0], 1);
}

static gx_status lower_group_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *image = lowering->sources[0];
    const gx_dim *groups = gx_dim_constant(algebra, gx_node_int(lowering->node, "num_groups", 0));
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {image->shape[0], groups,
                                             gx_dim_div(algebra, image->shape[1], groups)};
    for (size_t axis = 2; axis < image->rank; axis++)
        shape[axis + 1] = image->shape[axis];
    return lower_channel_norm(lowering, gx_lower_reshape(lowering, image, image->rank + 1, shape),
                              has_parameters_per_group(lowering->node) ? 1 : 2);
}

/* ---- MeanVarianceNormalization, LpNormalization and LRN ---- */

static gx_status read_variance_axes(const gx_inference *inference, gx_axis_set *out) {
    if (!gx_node_has_attribute(inference->node, "axes")) {
        *out = GX_AXIS(0) | GX_AXIS(2) | GX_AXIS(3);
        return gx_rule_rank(inference, 0, 4, GX_MAX_RANK);
    }
    gx_axes axes;
    GX_TRY(gx_rule_axes(inference, GX_NO_INPUT, "axes", inference->inputs[0]->rank, &axes));
    *out = axes.count > 0 ? 0 : GX_AXES_FROM(0);
    for (size_t entry = 0; entry < axes.count; entry++)
        *out |= GX_AXIS(axes.items[entry]);
    return GX_OK;
}

static gx_status infer_variance_norm(const gx_inference *inference) {
    gx_axis_set axes = 0;
    GX_TRY(read_variance_axes(inference, &axes));
    return gx_infer_same_float(inference);
}

static gx_status lower_variance_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *source = lowering->sources[0];
    gx_axis_set axes = 0;
    GX_TRY(read_variance_axes(&inference, &axes));
    gx_moments moments = gx_lower_moments(lowering, source, axes, true, 0);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *variance =
        gx_lower_load_broadcast(lowering, moments.variance, result->rank, result->index);
    result->body = gx_div(algebra, gx_centered(lowering, source, &moments, result->index),
                          gx_affine(algebra, gx_sqrt(algebra, variance), 1,
                                    gx_node_float(lowering->node, "epsilon", 1e-9F)));
    return GX_OK;
}

static gx_status infer_lp_norm(const gx_inference *inference) {
    size_t axis = 0;
    int64_t power = gx_node_int(inference->node, "p", 2);
    if (power != 1 && power != 2)
        return gx_rule_refuse(inference, "p is %" PRId64 ", but must be 1 or 2", power);
    GX_TRY(read_first_axis(inference, &axis));
    return gx_infer_same_float(inference);
}

static gx_status lower_lp_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *source = lowering->sources[0];
    size_t axis = 0;
    GX_TRY(read_first_axis(&inference, &axis));
    bool is_euclidean = gx_node_int(lowering->node, "p", 2) == 2;
    gx_statistic norm =
        gx_statistic_begin(lowering, gx_computing_type(source->type), source, GX_AXIS(axis));
    const gx_expr *element = gx_expr_load(algebra, source, norm.at);
    const gx_expr *term =
        is_euclidean ? gx_mul(algebra, element, element) : gx_abs(algebra, element);
    const gx_expr *sum = gx_expr_reduce(algebra, GX_EXPR_ADD, norm.axis, term);
    norm.map->body = is_euclidean ? gx_sqrt(algebra, sum) : sum;

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *length =
        gx_lower_load_broadcast(lowering, norm.map, result->rank, result->index);
    result->body =
        gx_expr_select(algebra, gx_equal(algebra, length, gx_like(algebra, length, 0)), length,
                       gx_div(algebra, gx_lower_operand(lowering, 0, result), length));
    return GX_OK;
}

static gx_status infer_response_norm(const gx_inference *inference) {
    int64_t size = gx_node_int(inference->node, "size", 0);
    if (size < 1 || size > INT32_MAX)
        return gx_rule_refuse(inference, "size must be given, and from 1 to %d", INT32_MAX);
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    return gx_infer_same_float(inference);
}

static gx_status lower_response_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    int64_t size = gx_node_int(node, "size", 1);
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_axis taps = gx_axis_new(algebra, gx_dim_constant(algebra, size));
    const gx_dim *channel = gx_dim_add(algebra, result->index[1],
                                       gx_dim_affine(algebra, taps.index, 1, -((size - 1) / 2)));
    const gx_expr *neighbor =
        gx_lower_load_along(lowering, lowering->sources[0], result->index, 1, channel);
    const gx_expr *square =
        gx_expr_branch(algebra, gx_expr_index_within(algebra, channel, result->shape[1]),
                       gx_mul(algebra, neighbor, neighbor), gx_like(algebra, neighbor, 0));
    const gx_expr *base =
        gx_affine(algebra, gx_mean(algebra, taps, square), gx_node_float(node, "alpha", 1e-4F),
                  gx_node_float(node, "bias", 1));
    const gx_expr *power = gx_like(algebra, base, gx_node_float(node, "beta", 0.75F));
    result->body = gx_div(algebra, gx_lower_operand(lowering, 0, result),
                          gx_expr_binary(algebra, GX_EXPR_POW, base, power));
    return GX_OK;
}

static const gx_op ops[] = {
    {"LayerNormalization", 1, {2, 3}, 0, infer_early_layer_norm, lower_layer_norm},
    {"LayerNormalization", 17, {2, 3}, 0, infer_layer_norm, lower_layer_norm},
    {"RMSNormalization", 23, {2, 2}, 0, infer_rms_norm, lower_rms_norm},
    {"SimplifiedLayerNormalization", 1, {2, 2}, 0, infer_rms_norm, lower_rms_norm},
    {"BatchNormalization", 1, {5, 5}, 0, infer_batch_norm, lower_batch_norm},
    {"InstanceNormalization", 1, {3, 3}, 0, infer_instance_norm, lower_instance_norm},
    {"GroupNormalization", 18, {3, 3}, 0, infer_group_norm, lower_group_norm},
    {"MeanVarianceNormalization", 9, {1, 1}, 0, infer_variance_norm, lower_variance_norm},
    {"LpNormalization", 1, {1, 1}, 0, infer_lp_norm, lower_lp_norm},
    {"LRN", 1, {1, 1}, 0, infer_response_norm, lower_response_norm},
};

const gx_op_family gx_ops_norm = {"", ops, GX_COUNT(ops)};
