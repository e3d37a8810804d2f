/* Operators that make a tensor from a description of it. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <math.h>

static gx_status infer_constant_of_shape(const gx_inference *inference) {
    const gx_attribute *value = gx_node_attribute(inference->node, "value", GX_ATTRIBUTE_TENSOR);
    if (value && (gx_tensor_count(value->tensor) != 1 || !gx_dtype_is_numeric(value->tensor->type)))
        return gx_rule_refuse(inference, "the attribute 'value' must hold one number");
    gx_sizes sizes;
    gx_shape shape = {0};
    GX_TRY(gx_rule_sizes(inference, 0, NULL, &sizes));
    GX_TRY(gx_rule_append(inference, &shape, sizes.count, sizes.items));
    return gx_rule_output(inference, 0, value ? value->tensor->type : GX_F32, shape.rank,
                          shape.dims);
}

static gx_status lower_constant_of_shape(gx_lowering *lowering) {
    const gx_attribute *value = gx_node_attribute(lowering->node, "value", GX_ATTRIBUTE_TENSOR);
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = value ? gx_first_element(lowering->algebra, value->tensor)
                         : gx_expr_real(lowering->algebra, GX_F32, 0);
    return GX_OK;
}

static gx_status count_integer_range(const gx_inference *inference, const gx_dim **out) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *bounds[3] = {0};
    for (size_t input = 0; input < GX_COUNT(bounds); input++)
        GX_TRY(gx_rule_size(inference, input, &bounds[input]));
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    int64_t sign = gx_dim_less(algebra, bounds[2], zero) ? -1 : 1;
    const gx_dim *span = gx_dim_affine(algebra, gx_dim_sub(algebra, bounds[1], bounds[0]), sign, 0);
    if (gx_dim_equal_to(algebra, bounds[2], 0))
        return gx_rule_refuse(inference, "the step is 0");
    *out = gx_dim_less(algebra, span, zero)
               ? zero
               : gx_dim_ceil_div(algebra, span, gx_dim_affine(algebra, bounds[2], sign, 0));
    return GX_OK;
}

static gx_status count_real_range(const gx_inference *inference, const gx_dim **out) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *const *inputs = inference->inputs;
    double span = gx_fact_real(algebra, inputs[1], 0) - gx_fact_real(algebra, inputs[0], 0);
    double count = ceil(span / gx_fact_real(algebra, inputs[2], 0));
    if (!(fabs(count) < 0x1p62))
        return gx_rule_refuse(inference, "the bounds must be finite, and the step not 0");
    *out = gx_dim_constant(algebra, count > 0 ? (int64_t)count : 0);
    return GX_OK;
}

static gx_status infer_range(const gx_inference *inference) {
    gx_dtype type = inference->inputs[0]->type;
    GX_TRY(gx_rule_one_type(inference, 0, 2, GX_TYPES_FLOAT | GX_TYPES_SIGNED));
    for (size_t input = 0; input < 3; input++)
        GX_TRY(gx_rule_single(inference, input));
    const gx_dim *count = NULL;
    GX_TRY(gx_dtype_is_float(type) ? count_real_range(inference, &count)
                                   : count_integer_range(inference, &count));
    return gx_rule_output(inference, 0, type, 1, &count);
}

/* Integers stay indices, so that what gathers or compares with them simplifies. */
static gx_status lower_range(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *start = lowering->inputs[0];
    const gx_fact *step = lowering->inputs[2];
    gx_prim *result = gx_lower_result(lowering, 0);
    if (start->elements && step->elements) {
        const gx_dim *offset = gx_dim_mul(algebra, result->index[0], step->elements[0]);
        result->body =
            gx_expr_index(algebra, result->type, gx_dim_add(algebra, start->elements[0], offset));
        return GX_OK;
    }
    const gx_expr *offset = gx_mul(algebra, gx_expr_index(algebra, result->type, result->index[0]),
                                   gx_lower_scalar(lowering, lowering->sources[2]));
    result->body = gx_add(algebra, gx_lower_scalar(lowering, lowering->sources[0]), offset);
    return GX_OK;
}

static gx_status infer_eye_like(const gx_inference *inference) {
    const gx_fact *like = inference->inputs[0];
    gx_dtype type = GX_NONE;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMERIC));
    GX_TRY(gx_rule_rank(inference, 0, 2, 2));
    GX_TRY(gx_rule_type_attribute(inference, "dtype", like->type, &type));
    if (!gx_dtype_is_numeric(type))
        return gx_rule_refuse(inference, "the attribute 'dtype' must name a numeric type");
    return gx_rule_output(inference, 0, type, 2, like->shape);
}

static gx_status lower_eye_like(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *offset =
        gx_expr_index(algebra, GX_I64, gx_dim_sub(algebra, result->index[1], result->index[0]));
    const gx_expr *diagonal = gx_expr_integer(algebra, GX_I64, gx_node_int(lowering->node, "k", 0));
    result->body = gx_expr_cast(algebra, result->type, gx_equal(algebra, offset, diagonal));
    return GX_OK;
}

static gx_status read_hot_axis(const gx_inference *inference, size_t *out) {
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", -1),
                        inference->inputs[0]->rank + 1, out);
}

static gx_status infer_one_hot(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *indices = inference->inputs[0];
    const gx_fact *given = inference->inputs[1];
    const gx_dim *two = gx_dim_constant(algebra, 2);
    size_t axis = 0;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_single(inference, 1));
    GX_TRY(gx_rule_type(inference, 2, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_shape_is(inference, 2, 1, &two));
    GX_TRY(read_hot_axis(inference, &axis));
    const gx_dim *depth =
        given->elements
            ? given->elements[0]
            : gx_dim_constant(algebra, gx_element_integer(given->type, given->data->data, 0));
    gx_shape shape = {0};
    GX_TRY(gx_rule_append(inference, &shape, axis, indices->shape));
    GX_TRY(gx_rule_append(inference, &shape, 1, &depth));
    GX_TRY(gx_rule_append(inference, &shape, indices->rank - axis, indices->shape + axis));
    return gx_rule_output(inference, 0, inference->inputs[2]->type, shape.rank, shape.dims);
}

static gx_status lower_one_hot(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    size_t axis = 0;
    GX_TRY(read_hot_axis(&inference, &axis));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t k = 0; k + 1 < result->rank; k++)
        at[k] = result->index[k < axis ? k : k + 1];
    const gx_expr *index =
        gx_expr_cast(algebra, GX_I64, gx_expr_load(algebra, lowering->sources[0], at));
    const gx_dim *from_end = gx_dim_sub(algebra, result->index[axis], result->shape[axis]);
    const gx_expr *is_hot = gx_or(
        algebra, gx_equal(algebra, index, gx_expr_index(algebra, GX_I64, result->index[axis])),
        gx_equal(algebra, index, gx_expr_index(algebra, GX_I64, from_end)));
    const gx_expr *on =
        gx_lower_load_flat(lowering, lowering->sources[2], gx_dim_constant(algebra, 1));
    result->body =
        gx_expr_select(algebra, is_hot, on, gx_lower_scalar(lowering, lowering->sources[2]));
    return GX_OK;
}

static const gx_op ops[] = {
    {"ConstantOfShape", 9, {1, 1}, GX_INPUT(0), infer_constant_of_shape, lower_constant_of_shape},
    {"Range", 11, {3, 3}, GX_INPUT(0) | GX_INPUT(1) | GX_INPUT(2), infer_range, lower_range},
    {"EyeLike", 9, {1, 1}, 0, infer_eye_like, lower_eye_like},
    {"OneHot", 9, {3, 3}, GX_INPUT(1), infer_one_hot, lower_one_hot},
};

const gx_op_family gx_ops_generate = {"", ops, GX_COUNT(ops)};
