/* MatMul and Gemm, their fused forms in com.microsoft, and GroupedMatMul. */
#include "ir/ops/families.h"
#include "ir/ops/named_activation.h"
#include "ir/ops/product.h"

#include <math.h>

static gx_status read_activation(const gx_inference *inference, gx_named_activation *out) {
    const gx_node *node = inference->node;
    GX_TRY(gx_rule_activation(inference, gx_node_string(node, "activation", ""), out));
    if (out->parameter_count > 0)
        out->alpha = gx_node_float(node, "activation_alpha", out->alpha);
    if (out->parameter_count > 1)
        out->beta = gx_node_float(node, "activation_beta",
                                  gx_node_float(node, "activation_gamma", out->beta));
    return GX_OK;
}

static gx_status check_whole(const gx_inference *inference, const char *name) {
    float factor = gx_node_float(inference->node, name, 1);
    if (factor != truncf(factor) || fabsf(factor) > 0x1p31F)
        return gx_rule_refuse(inference, "%s is %g, but must be a 32-bit integer for integer data",
                              name, factor);
    return GX_OK;
}

static gx_status infer_matmul(const gx_inference *inference) {
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_NUMBER));
    gx_dtype type = inference->inputs[0]->type;
    gx_named_activation activation;
    GX_TRY(read_activation(inference, &activation));
    if (activation.name[0] != '\0')
        GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    if (gx_dtype_is_integer(type)) {
        GX_TRY(check_whole(inference, "alpha"));
        GX_TRY(check_whole(inference, "beta"));
    }

    gx_shape shape;
    GX_TRY(gx_rule_matmul(inference, 0, 1, &shape));
    GX_TRY(gx_rule_broadcasts_to(inference, 2, shape.rank, shape.dims));
    return gx_rule_output(inference, 0, type, shape.rank, shape.dims);
}

static gx_status infer_gemm(const gx_inference *inference) {
    GX_TRY(inference->node->opset < 29 ? gx_rule_rank(inference, 0, 2, 2) : GX_OK);
    GX_TRY(gx_rule_rank(inference, 1, 2, 2));
    return infer_matmul(inference);
}

static gx_status lower_matmul(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_named_activation activation;
    GX_TRY(read_activation(&inference, &activation));
    float alpha = gx_node_float(lowering->node, "alpha", 1);
    float beta = gx_node_float(lowering->node, "beta", 1);
    bool has_addend = gx_lower_source(lowering, 2) && beta != 0;
    bool is_plain = alpha == 1 && !has_addend && activation.name[0] == '\0';

    const gx_fact *output = &lowering->outputs[0];
    gx_dtype sum_type = is_plain ? output->type : gx_computing_type(output->type);
    gx_prim *product =
        gx_lower_matmul(lowering, sum_type, lowering->sources[0], lowering->sources[1]);
    if (is_plain)
        return gx_lower_finish(lowering, 0, product);

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *sum =
        gx_affine(algebra, gx_expr_load(algebra, product, result->index), alpha, 0);
    if (has_addend)
        sum = gx_add(algebra, sum,
                     gx_affine(algebra, gx_lower_operand(lowering, 2, result), beta, 0));
    result->body = gx_activate(algebra, &activation, sum);
    return GX_OK;
}

/* ---- GroupedMatMul: y[m, s] = x[m] @ weights[groups[m, s]] + bias[groups[m, s]] ---- */

enum {
    GROUP_WEIGHTS = 1,
    GROUP_INDICES,
    GROUP_BIAS
};

static gx_status infer_grouped(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    const gx_fact *weights = inference->inputs[GROUP_WEIGHTS];
    const gx_fact *indices = inference->inputs[GROUP_INDICES];
    bool is_transposed = gx_node_int(inference->node, "transB", 0) != 0;
    GX_TRY(gx_rule_one_type(inference, 0, GROUP_WEIGHTS, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_type(inference, GROUP_INDICES, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_type_is(inference, GROUP_BIAS, input->type));
    GX_TRY(gx_rule_rank(inference, 0, 2, 2));
    GX_TRY(gx_rule_rank(inference, GROUP_WEIGHTS, 3, 3));
    GX_TRY(gx_rule_rank(inference, GROUP_INDICES, 2, 2));
    GX_TRY(gx_rule_size_is(inference, "the depth of the weights",
                           weights->shape[is_transposed ? 2 : 1], input->shape[1]));
    GX_TRY(gx_rule_size_is(inference, "the number of rows of group_indices", indices->shape[0],
                           input->shape[0]));
    const gx_dim *bias[] = {weights->shape[0], weights->shape[is_transposed ? 1 : 2]};
    GX_TRY(gx_rule_shape_is(inference, GROUP_BIAS, 2, bias));
    const gx_dim *shape[] = {input->shape[0], indices->shape[1], bias[1]};
    return gx_rule_output(inference, 0, input->type, 3, shape);
}

/* No two rows are known to share a matrix, so each element is a fold that reads its own. */
static gx_status lower_grouped(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *weights = lowering->sources[GROUP_WEIGHTS];
    gx_prim *indices = lowering->sources[GROUP_INDICES];
    gx_prim *bias = gx_lower_source(lowering, GROUP_BIAS);
    if (gx_dim_equal_to(algebra, weights->shape[0], 0))
        return gx_lower_decline(lowering, "there are no groups");
    if (gx_node_int(lowering->node, "transB", 0))
        weights = gx_lower_move_axis(lowering, weights, 1, 2);
    gx_prim *groups = gx_lower_map(lowering, GX_I64, 2, indices->shape);
    gx_data_index given = gx_lower_data_index(
        lowering, gx_expr_load(algebra, indices, groups->index), weights->shape[0], false);
    groups->body = gx_lower_checked(lowering, &given, given.value);

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *group =
        gx_dim_from_data(algebra, gx_expr_load(algebra, groups, result->index), weights->shape[0]);
    gx_axis depth = gx_axis_new(algebra, weights->shape[1]);
    const gx_dim *weight_at[] = {group, depth.index, result->index[2]};
    const gx_dim *bias_at[] = {group, result->index[2]};
    const gx_expr *term = gx_mul(
        algebra, gx_lower_load_along(lowering, lowering->sources[0], result->index, 1, depth.index),
        gx_expr_load(algebra, weights, weight_at));
    result->body = gx_expr_reduce(algebra, GX_EXPR_ADD, depth, term);
    if (bias)
        result->body = gx_add(algebra, result->body, gx_expr_load(algebra, bias, bias_at));
    return GX_OK;
}

static const gx_op standard_ops[] = {
    {"MatMul", 1, {2, 2}, 0, infer_matmul, lower_matmul},
    {"Gemm", 1, {2, 3}, 0, infer_gemm, lower_matmul},
    {"GroupedMatMul", 29, {3, 4}, 0, infer_grouped, lower_grouped},
};

static const gx_op microsoft_ops[] = {
    {"FusedMatMul", 1, {2, 2}, 0, infer_matmul, lower_matmul},
    {"TransposeMatMul", 1, {2, 2}, 0, infer_matmul, lower_matmul},
    {"FusedGemm", 1, {2, 3}, 0, infer_gemm, lower_matmul},
};

const gx_op_family gx_ops_matmul = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_fused_matmul = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
