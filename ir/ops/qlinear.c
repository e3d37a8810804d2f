/* The QLinear operators of com.microsoft: dequantise, compute in float32, quantise again. A
 * quantised tensor is three inputs: codes, scale and an optional zero point. */
#include "ir/ops/families.h"
#include "ir/ops/pool.h"
#include "ir/ops/quantize.h"
#include "ir/ops/statistics.h"

enum {
    PARTS = 3,
    UNARY_OUTPUT = PARTS, /* the input that holds the output's scale */
    BINARY_OUTPUT = 2 * PARTS,
    FIRST_JOINED = 2
};

static gx_status check_parameters(const gx_inference *inference, size_t scale, gx_dtype type) {
    if (!gx_rule_input(inference, scale))
        return gx_rule_refuse(inference, "input %zu, a scale, cannot be left out", scale);
    GX_TRY(gx_rule_type_is(inference, scale, GX_F32));
    GX_TRY(gx_rule_single(inference, scale));
    GX_TRY(gx_rule_type_is(inference, scale + 1, type));
    return gx_rule_single(inference, scale + 1);
}

/* Checks `count` quantised tensors of one type from input `first`, and the output's parameters. */
static gx_status check_quantized(const gx_inference *inference, size_t first, size_t count,
                                 size_t output_scale) {
    for (size_t input = first; input < first + count * PARTS; input += PARTS) {
        if (!gx_rule_input(inference, input))
            return gx_rule_refuse(inference, "input %zu cannot be left out", input);
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_INTEGER));
        GX_TRY(gx_rule_codes(inference, input, input + 2));
        GX_TRY(gx_rule_type_is(inference, input, inference->inputs[first]->type));
        GX_TRY(check_parameters(inference, input + 1, inference->inputs[first]->type));
    }
    return check_parameters(inference, output_scale, inference->inputs[first]->type);
}

static gx_prim *dequantized(gx_lowering *lowering, size_t input) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *codes = lowering->sources[input];
    gx_prim *map = gx_lower_map(lowering, GX_F32, codes->rank, codes->shape);
    const gx_expr *level = gx_level_of(algebra, gx_expr_load(algebra, codes, map->index),
                                       gx_lower_scalar_input(lowering, input + 2));
    map->body = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, level),
                       gx_lower_scalar_input(lowering, input + 1));
    return map;
}

static gx_status requantize(gx_lowering *lowering, gx_prim *values, size_t scale) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = gx_lower_map(lowering, lowering->outputs[0].type, values->rank, values->shape);
    const gx_expr *level = gx_div(algebra, gx_expr_load(algebra, values, map->index),
                                  gx_lower_scalar_input(lowering, scale));
    map->body =
        gx_encode(algebra, map->type, level, gx_lower_scalar_input(lowering, scale + 1), true);
    return gx_lower_finish(lowering, 0, map);
}

static gx_prim *floats_like_output(gx_lowering *lowering) {
    return gx_lower_map(lowering, GX_F32, lowering->outputs[0].rank, lowering->outputs[0].shape);
}

static const gx_expr *operand_of(gx_lowering *lowering, gx_prim *source, const gx_prim *map) {
    return gx_lower_load_broadcast(lowering, source, map->rank, map->index);
}

/* ---- Elementwise ---- */

static gx_status infer_unary(const gx_inference *inference) {
    GX_TRY(check_quantized(inference, 0, 1, UNARY_OUTPUT));
    return gx_rule_output_like(inference, 0, inference->inputs[0]);
}

static gx_status lower_sigmoid(gx_lowering *lowering) {
    gx_prim *source = dequantized(lowering, 0);
    gx_prim *map = floats_like_output(lowering);
    map->body = gx_sigmoid(lowering->algebra, operand_of(lowering, source, map));
    return requantize(lowering, map, UNARY_OUTPUT);
}

static gx_status lower_leaky_relu(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *source = dequantized(lowering, 0);
    gx_prim *map = floats_like_output(lowering);
    const gx_expr *value = operand_of(lowering, source, map);
    const gx_expr *leaked =
        gx_affine(algebra, value, gx_node_float(lowering->node, "alpha", 0.01F), 0);
    map->body =
        gx_expr_select(algebra, gx_less(algebra, value, gx_like(algebra, value, 0)), leaked, value);
    return requantize(lowering, map, UNARY_OUTPUT);
}

/* Two quantised tensors from input `first` broadcast with each other and with input 0. */
static gx_status infer_broadcast(const gx_inference *inference, size_t first) {
    GX_TRY(check_quantized(inference, first, 2, first + BINARY_OUTPUT));
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    for (size_t input = first; input <= first + PARTS; input += PARTS)
        GX_TRY(gx_rule_broadcast(inference, &shape, inference->inputs[input]->rank,
                                 inference->inputs[input]->shape));
    return gx_rule_output(inference, 0, inference->inputs[first]->type, shape.rank, shape.dims);
}

static gx_status infer_binary(const gx_inference *inference) {
    return infer_broadcast(inference, 0);
}

static gx_status lower_binary(gx_lowering *lowering, gx_expr_op op) {
    gx_prim *left = dequantized(lowering, 0);
    gx_prim *right = dequantized(lowering, PARTS);
    gx_prim *map = floats_like_output(lowering);
    map->body = gx_expr_binary(lowering->algebra, op, operand_of(lowering, left, map),
                               operand_of(lowering, right, map));
    return requantize(lowering, map, BINARY_OUTPUT);
}

static gx_status lower_add(gx_lowering *lowering) {
    return lower_binary(lowering, GX_EXPR_ADD);
}

static gx_status lower_mul(gx_lowering *lowering) {
    return lower_binary(lowering, GX_EXPR_MUL);
}

static gx_status infer_where(const gx_inference *inference) {
    GX_TRY(gx_rule_type_is(inference, 0, GX_BOOL));
    return infer_broadcast(inference, 1);
}

static gx_status lower_where(gx_lowering *lowering) {
    gx_prim *then = dequantized(lowering, 1);
    gx_prim *otherwise = dequantized(lowering, 1 + PARTS);
    gx_prim *map = floats_like_output(lowering);
    map->body =
        gx_expr_select(lowering->algebra, gx_lower_operand(lowering, 0, map),
                       operand_of(lowering, then, map), operand_of(lowering, otherwise, map));
    return requantize(lowering, map, 1 + BINARY_OUTPUT);
}

/* ---- Softmax and Concat ---- */

static gx_status read_axis(const gx_inference *inference, size_t input, size_t *out) {
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", -1),
                        inference->inputs[input]->rank, out);
}

static gx_status infer_softmax(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(read_axis(inference, 0, &axis));
    return infer_unary(inference);
}

static gx_status lower_softmax(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    size_t axis = 0;
    GX_TRY(read_axis(&inference, 0, &axis));
    bool is_flattened = gx_node_int(lowering->node, "opset", 13) < 13;
    gx_prim *rows = gx_lower_rows_last(lowering, dequantized(lowering, 0), axis, is_flattened);
    rows = gx_lower_softmax(lowering, GX_F32, rows, false);
    return requantize(lowering, gx_lower_move_axis(lowering, rows, rows->rank - 1, axis),
                      UNARY_OUTPUT);
}

static size_t joined_count(const gx_node *node) {
    return node->input_count / PARTS;
}

static gx_status infer_concat(const gx_inference *inference) {
    size_t count = joined_count(inference->node);
    size_t axis = 0;
    GX_TRY(check_quantized(inference, FIRST_JOINED, count, 0));
    GX_TRY(read_axis(inference, FIRST_JOINED, &axis));
    gx_shape shape = gx_shape_of(inference->inputs[FIRST_JOINED]);
    const gx_dim *total = gx_dim_constant(inference->algebra, 0);
    for (size_t input = FIRST_JOINED; input < FIRST_JOINED + count * PARTS; input += PARTS) {
        GX_TRY(gx_rule_rank(inference, input, shape.rank, shape.rank));
        shape.dims[axis] = inference->inputs[input]->shape[axis];
        GX_TRY(gx_rule_shape_is(inference, input, shape.rank, shape.dims));
        total = gx_dim_add(inference->algebra, total, shape.dims[axis]);
    }
    shape.dims[axis] = total;
    return gx_rule_output(inference, 0, inference->inputs[FIRST_JOINED]->type, shape.rank,
                          shape.dims);
}

static gx_status lower_concat(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    size_t count = joined_count(lowering->node);
    size_t axis = 0;
    GX_TRY(read_axis(&inference, FIRST_JOINED, &axis));
    gx_prim **parts = GX_NEW_ARRAY(gx_algebra_arena(lowering->algebra), gx_prim *, count);
    for (size_t part = 0; part < count; part++)
        parts[part] = dequantized(lowering, FIRST_JOINED + part * PARTS);
    return requantize(lowering, gx_lower_concat(lowering, parts, count, axis), 0);
}

/* ---- Pools ---- */

static size_t channel_axis(const gx_node *node, size_t rank) {
    return gx_node_int(node, "channels_last", 0) ? rank - 1 : 1;
}

static size_t first_spatial_axis(const gx_node *node) {
    return gx_node_int(node, "channels_last", 0) ? 1 : 2;
}

static gx_status read_window(const gx_inference *inference, gx_window *out) {
    const gx_fact *image = inference->inputs[0];
    return gx_rule_window(inference, image->rank - 2,
                          image->shape + first_spatial_axis(inference->node), NULL, out);
}

/* `places` is NULL for a global pool. */
static gx_status set_pooled(const gx_inference *inference, const gx_dim *const *places) {
    GX_TRY(infer_unary(inference));
    gx_fact *output = &inference->outputs[0];
    for (size_t axis = 0; axis < output->rank - 2; axis++)
        output->shape[first_spatial_axis(inference->node) + axis] =
            places ? places[axis] : gx_dim_constant(inference->algebra, 1);
    return GX_OK;
}

static gx_status infer_average_pool(const gx_inference *inference) {
    gx_window window;
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    GX_TRY(read_window(inference, &window));
    return set_pooled(inference, window.places);
}

static gx_status lower_average_pool(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_window window;
    GX_TRY(read_window(&inference, &window));
    size_t channels = channel_axis(lowering->node, lowering->sources[0]->rank);
    gx_prim *image = gx_lower_move_axis(lowering, dequantized(lowering, 0), channels, 1);
    gx_prim *means = gx_lower_average_pool(lowering, &window, image);
    return requantize(lowering, gx_lower_move_axis(lowering, means, 1, channels), UNARY_OUTPUT);
}

static gx_status infer_global_pool(const gx_inference *inference) {
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    return set_pooled(inference, NULL);
}

static gx_status lower_global_pool(gx_lowering *lowering) {
    gx_prim *image = dequantized(lowering, 0);
    gx_axis_set spatial = GX_AXES_FROM(1) & ~GX_AXIS(channel_axis(lowering->node, image->rank));
    return requantize(lowering, gx_lower_mean(lowering, image, spatial), UNARY_OUTPUT);
}

static const gx_op ops[] = {
    {"QLinearSigmoid", 1, {2, 5}, 0, infer_unary, lower_sigmoid},
    {"QLinearLeakyRelu", 1, {2, 5}, 0, infer_unary, lower_leaky_relu},
    {"QLinearAdd", 1, {2, 8}, 0, infer_binary, lower_add},
    {"QLinearMul", 1, {2, 8}, 0, infer_binary, lower_mul},
    {"QLinearWhere", 1, {3, 9}, 0, infer_where, lower_where},
    {"QLinearSoftmax", 1, {2, 5}, 0, infer_softmax, lower_softmax},
    {"QLinearConcat", 1, {5, GX_VARIADIC}, 0, infer_concat, lower_concat},
    {"QLinearAveragePool", 1, {2, 5}, 0, infer_average_pool, lower_average_pool},
    {"QLinearGlobalAveragePool", 1, {2, 5}, 0, infer_global_pool, lower_global_pool},
};

const gx_op_family gx_ops_qlinear = {"com.microsoft", ops, GX_COUNT(ops)};
