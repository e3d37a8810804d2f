/* Operators that draw random numbers, and Dropout. For a GPU, see keyed_draws.c. */
#include "ir/ops/random.h"

#include "ir/ops/families.h"
#include "ir/ops/lower.h"

static gx_status give_draws(const gx_inference *inference, gx_dtype otherwise,
                            const gx_shape *shape) {
    gx_dtype type = GX_NONE;
    GX_TRY(gx_rule_type_attribute(inference, "dtype", otherwise, &type));
    if (!gx_dtype_is_numeric(type))
        return gx_rule_refuse(inference, "it cannot draw values of type %s", gx_dtype_name(type));
    return gx_rule_output(inference, 0, type, shape->rank, shape->dims);
}

static gx_status infer_random(const gx_inference *inference) {
    gx_sizes sizes;
    gx_shape shape = {0};
    GX_TRY(gx_rule_sizes(inference, GX_NO_INPUT, "shape", &sizes));
    GX_TRY(gx_rule_append(inference, &shape, sizes.count, sizes.items));
    return give_draws(inference, GX_F32, &shape);
}

static gx_status infer_random_like(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    return give_draws(inference, inference->inputs[0]->type, &shape);
}

static gx_status infer_bernoulli(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    return infer_random_like(inference);
}

static gx_status infer_multinomial(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 2, 2));
    if (gx_dim_equal_to(inference->algebra, shape.dims[1], 0))
        return gx_rule_refuse(inference, "there are no classes to draw from");
    shape.dims[1] =
        gx_dim_constant(inference->algebra, gx_node_int(inference->node, "sample_size", 1));
    return give_draws(inference, GX_I32, &shape);
}

double gx_dropped_share(gx_algebra *algebra, const gx_node *node, const gx_fact *const *inputs) {
    if (!gx_node_has_input(node, 2) || gx_fact_real(algebra, inputs[2], 0) == 0)
        return 0;
    return inputs[1] ? gx_fact_real(algebra, inputs[1], 0) : 0.5;
}

static gx_status infer_dropout(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_type_is(inference, 2, GX_BOOL));
    GX_TRY(gx_rule_single(inference, 1));
    GX_TRY(gx_rule_single(inference, 2));
    if (inference->node->opset < 7 && !gx_node_int(inference->node, "is_test", 0))
        return gx_fail(inference->error, GX_UNSUPPORTED, "is_test must be 1 before opset 7");
    double share = gx_dropped_share(inference->algebra, inference->node, inference->inputs);
    if (!(share >= 0 && share < 1))
        return gx_rule_refuse(inference, "the ratio must be at least 0 and below 1");
    GX_TRY(gx_infer_same_float(inference));
    return gx_rule_output(inference, 1, inference->node->opset < 10 ? data->type : GX_BOOL,
                          data->rank, data->shape);
}

static gx_status lower_dropout(gx_lowering *lowering) {
    if (gx_dropped_share(lowering->algebra, lowering->node, lowering->inputs) != 0)
        return gx_lower_decline(lowering, "with a seed it draws NumPy's numbers, on the host");
    if (gx_node_has_output(lowering->node, 1)) {
        gx_prim *mask = gx_lower_result(lowering, 1);
        mask->body = gx_expr_cast(lowering->algebra, mask->type,
                                  gx_expr_integer(lowering->algebra, GX_BOOL, 1));
    }
    return gx_lower_alias(lowering);
}

static const gx_op ops[] = {
    {"RandomNormal", 1, {0, 0}, 0, infer_random, NULL, GX_OP_RANDOM},
    {"RandomUniform", 1, {0, 0}, 0, infer_random, NULL, GX_OP_RANDOM},
    {"RandomNormalLike", 1, {1, 1}, 0, infer_random_like, NULL, GX_OP_RANDOM | GX_OP_SHAPE_ONLY},
    {"RandomUniformLike", 1, {1, 1}, 0, infer_random_like, NULL, GX_OP_RANDOM | GX_OP_SHAPE_ONLY},
    {"Bernoulli", 15, {1, 1}, 0, infer_bernoulli, NULL, GX_OP_RANDOM},
    {"Multinomial", 7, {1, 1}, 0, infer_multinomial, NULL, GX_OP_RANDOM},
    {"Dropout", 1, {1, 1}, 0, infer_dropout, lower_dropout},
    {"Dropout", 12, {1, 3}, GX_INPUT(1) | GX_INPUT(2), infer_dropout, lower_dropout, GX_OP_RANDOM},
};

const gx_op_family gx_ops_random = {"", ops, GX_COUNT(ops)};

gx_status gx_infer_draws(const gx_inference *inference) {
    const gx_op *op = ops;
    while (!gx_node_is(inference->node, op->name))
        op++;
    return op->infer(inference);
}
