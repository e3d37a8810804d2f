/* Activations: functions of one element that take more than one operation. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

static const gx_expr *below_zero(gx_algebra *algebra, const gx_expr *value, const gx_expr *then,
                                 const gx_expr *otherwise) {
    return gx_expr_select(algebra, gx_less(algebra, value, gx_like(algebra, value, 0)), then,
                          otherwise);
}

/* x, or `height` * (exp(`rate` * x) - 1) below zero. */
static const gx_expr *exponential_tail(gx_algebra *algebra, const gx_expr *value, double height,
                                       double rate) {
    const gx_expr *tail = gx_expr_unary(algebra, GX_EXPR_EXPM1, gx_affine(algebra, value, rate, 0));
    return below_zero(algebra, value, gx_affine(algebra, tail, height, 0), value);
}

static const gx_expr *relu(const gx_lowering *lowering, const gx_expr *value) {
    return gx_relu(lowering->algebra, value);
}

static const gx_expr *leaky_relu(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    double alpha = gx_node_float(lowering->node, "alpha", 0.01F);
    return below_zero(algebra, value, gx_affine(algebra, value, alpha, 0), value);
}

static const gx_expr *thresholded_relu(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *alpha = gx_like(algebra, value, gx_node_float(lowering->node, "alpha", 1));
    return gx_expr_select(algebra, gx_less(algebra, alpha, value), value,
                          gx_like(algebra, value, 0));
}

static const gx_expr *elu(const gx_lowering *lowering, const gx_expr *value) {
    return exponential_tail(lowering->algebra, value, gx_node_float(lowering->node, "alpha", 1), 1);
}

static const gx_expr *selu(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    bool is_first = lowering->node->opset < 6;
    double alpha = gx_node_float(lowering->node, "alpha", is_first ? 1.6732F : 1.67326319F);
    double gamma = gx_node_float(lowering->node, "gamma", is_first ? 1.0507F : 1.05070102F);
    return gx_affine(algebra, exponential_tail(algebra, value, alpha, 1), gamma, 0);
}

static const gx_expr *celu(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    double alpha = gx_node_float(lowering->node, "alpha", 1);
    return exponential_tail(algebra, value, alpha, 1 / alpha);
}

static const gx_expr *sigmoid(const gx_lowering *lowering, const gx_expr *value) {
    return gx_sigmoid(lowering->algebra, value);
}

static const gx_expr *hard_sigmoid(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    double alpha = gx_node_float(lowering->node, "alpha", 0.2F);
    double beta = gx_node_float(lowering->node, "beta", 0.5F);
    return gx_clamp(algebra, gx_affine(algebra, value, alpha, beta), 0, 1);
}

static const gx_expr *hard_swish(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *gate = gx_clamp(algebra, gx_affine(algebra, value, 1, 3), 0, 6);
    return gx_mul(algebra, value, gx_affine(algebra, gate, 1.0 / 6, 0));
}

static const gx_expr *swish(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    double alpha = gx_node_float(lowering->node, "alpha", 1);
    return gx_mul(algebra, value, gx_sigmoid(algebra, gx_affine(algebra, value, alpha, 0)));
}

static const gx_expr *softplus(const gx_lowering *lowering, const gx_expr *value) {
    return gx_softplus(lowering->algebra, value);
}

static const gx_expr *softsign(const gx_lowering *lowering, const gx_expr *value) {
    return gx_div(lowering->algebra, value,
                  gx_affine(lowering->algebra, gx_abs(lowering->algebra, value), 1, 1));
}

static const gx_expr *mish(const gx_lowering *lowering, const gx_expr *value) {
    return gx_mul(lowering->algebra, value,
                  gx_tanh(lowering->algebra, gx_softplus(lowering->algebra, value)));
}

static const gx_expr *gelu(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    if (gx_node_string_is(lowering->node, "approximate", "none", "tanh"))
        return gx_gelu_tanh(algebra, value);
    return gx_gelu(algebra, value);
}

static const gx_expr *shrink(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    double bias = gx_node_float(lowering->node, "bias", 0);
    double limit = gx_node_float(lowering->node, "lambd", 0.5F);
    const gx_expr *real = gx_expr_cast(algebra, gx_real_type(value->type), value);
    const gx_expr *is_low = gx_less(algebra, real, gx_like(algebra, real, -limit));
    const gx_expr *is_high = gx_less(algebra, gx_like(algebra, real, limit), real);
    const gx_expr *upper = gx_expr_select(algebra, is_high, gx_affine(algebra, real, 1, -bias),
                                          gx_like(algebra, real, 0));
    return gx_expr_cast(algebra, value->type,
                        gx_expr_select(algebra, is_low, gx_affine(algebra, real, 1, bias), upper));
}

static const gx_expr *sign(const gx_lowering *lowering, const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *is_positive = gx_less(algebra, gx_like(algebra, value, 0), value);
    const gx_expr *upper = gx_expr_select(algebra, is_positive, gx_like(algebra, value, 1), value);
    if (!gx_dtype_is_float(value->type) && !gx_dtype_is_signed(value->type))
        return upper;
    return below_zero(algebra, value, gx_like(algebra, value, -1), upper);
}

static const gx_expr *reciprocal(const gx_lowering *lowering, const gx_expr *value) {
    return gx_div(lowering->algebra, gx_like(lowering->algebra, value, 1), value);
}

static const struct {
    const char *name;
    const gx_expr *(*formula)(const gx_lowering *lowering, const gx_expr *value);
} activations[] = {
    {"Relu", relu},
    {"LeakyRelu", leaky_relu},
    {"ThresholdedRelu", thresholded_relu},
    {"Elu", elu},
    {"Selu", selu},
    {"Celu", celu},
    {"Sigmoid", sigmoid},
    {"HardSigmoid", hard_sigmoid},
    {"HardSwish", hard_swish},
    {"Swish", swish},
    {"Softplus", softplus},
    {"Softsign", softsign},
    {"Mish", mish},
    {"Gelu", gelu},
    {"Shrink", shrink},
    {"Sign", sign},
    {"Reciprocal", reciprocal},
};

static gx_status lower_activation(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    for (size_t row = 0; row < GX_COUNT(activations); row++)
        if (gx_node_is(lowering->node, activations[row].name))
            result->body =
                activations[row].formula(lowering, gx_lower_operand(lowering, 0, result));
    return GX_OK;
}

static gx_status infer_celu(const gx_inference *inference) {
    if (gx_node_float(inference->node, "alpha", 1) == 0)
        return gx_rule_refuse(inference, "the attribute 'alpha' cannot be 0");
    return gx_infer_same_float(inference);
}

static gx_status infer_gelu(const gx_inference *inference) {
    static const char *const forms[] = {"none", "tanh", NULL};
    size_t form = 0;
    GX_TRY(gx_rule_choice(inference, "approximate", forms, &form));
    return gx_infer_same_float(inference);
}

/* SwiGLU and GeGLU: an activation of the first input, times the second. */
static gx_status infer_gated(const gx_inference *inference) {
    const gx_fact *gate = inference->inputs[0];
    GX_TRY(gx_rule_type_is(inference, 1, gate->type));
    GX_TRY(gx_rule_shape_is(inference, 1, gate->rank, gate->shape));
    return infer_gelu(inference);
}

static gx_status lower_gated(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *gate = gx_lower_operand(lowering, 0, result);
    gate = gx_node_is(lowering->node, "SwiGLU") ? swish(lowering, gate) : gelu(lowering, gate);
    result->body = gx_mul(lowering->algebra, gate, gx_lower_operand(lowering, 1, result));
    return GX_OK;
}

static gx_status infer_clip(const gx_inference *inference) {
    GX_TRY(gx_rule_one_type(inference, 0, 2, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_single(inference, 1));
    GX_TRY(gx_rule_single(inference, 2));
    return gx_infer_same(inference);
}

static const gx_expr *apply_bound(gx_lowering *lowering, const gx_expr *value, gx_expr_op op,
                                  size_t input, const char *attribute) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *source = gx_lower_source(lowering, input);
    if (source)
        return gx_expr_binary(algebra, op, value, gx_lower_scalar(lowering, source));
    if (!gx_node_attribute(lowering->node, attribute, GX_ATTRIBUTE_FLOATS))
        return value;
    return gx_expr_binary(algebra, op, value,
                          gx_like(algebra, value, gx_node_float(lowering->node, attribute, 0)));
}

static gx_status lower_clip(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    value = apply_bound(lowering, value, GX_EXPR_MAX, 1, "min");
    result->body = apply_bound(lowering, value, GX_EXPR_MIN, 2, "max");
    return GX_OK;
}

static const gx_op ops[] = {
    {"Relu", 1, {1, 1}, 0, gx_infer_same_number, lower_activation},
    {"LeakyRelu", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"ThresholdedRelu", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Elu", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Selu", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Celu", 12, {1, 1}, 0, infer_celu, lower_activation},
    {"Sigmoid", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"HardSigmoid", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"HardSwish", 14, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Swish", 24, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Softplus", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Softsign", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Mish", 18, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Gelu", 20, {1, 1}, 0, infer_gelu, lower_activation},
    {"SwiGLU", 28, {2, 2}, 0, infer_gated, lower_gated},
    {"GeGLU", 29, {2, 2}, 0, infer_gated, lower_gated},
    {"Shrink", 9, {1, 1}, 0, gx_infer_same_number, lower_activation},
    {"Sign", 9, {1, 1}, 0, gx_infer_same_number, lower_activation},
    {"Reciprocal", 1, {1, 1}, 0, gx_infer_same_float, lower_activation},
    {"Clip", 1, {1, 1}, 0, gx_infer_same_float, lower_clip},
    {"Clip", 11, {1, 3}, 0, infer_clip, lower_clip},
};

const gx_op_family gx_ops_activation = {"", ops, GX_COUNT(ops)};
