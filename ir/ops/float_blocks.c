/* Matmuls by weights of FP4 or FP8, [columns, depth], with a scale for each block of the depth. */
#include "ir/ops/codes.h"
#include "ir/ops/families.h"
#include "ir/ops/product.h"

enum {
    WEIGHTS = 1,
    BLOCK_SCALES,
    GLOBAL_SCALE, /* of FP4 weights, or of the activations beside FP8 ones */
    FP8_BIAS,
    FP4_BIAS
};

#define FP8_GREATEST 448

static bool is_fp4(const gx_node *node) {
    return gx_node_is(node, "MatMulBlockQuantizedFp4Weight");
}

static int64_t block_size(const gx_node *node) {
    return gx_node_int(node, "block_size", is_fp4(node) ? 16 : 128);
}

static gx_status infer_float_blocks(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    bool fp4 = is_fp4(inference->node);
    const gx_fact *input = inference->inputs[0];
    const gx_dim *const *weights = inference->inputs[WEIGHTS]->shape;
    int64_t block = block_size(inference->node);
    if (block < 1 || block > INT32_MAX)
        return gx_rule_refuse(inference, "block_size must be from 1 to %d", INT32_MAX);
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    GX_TRY(gx_rule_type_is(inference, WEIGHTS, fp4 ? GX_U8 : GX_F8E4M3FN));
    GX_TRY(gx_rule_rank(inference, WEIGHTS, 2, 2));
    const gx_dim *depth = gx_dim_affine(algebra, weights[1], fp4 ? 2 : 1, 0);
    const gx_dim *blocks[] = {weights[0],
                              gx_dim_ceil_div(algebra, depth, gx_dim_constant(algebra, block))};
    GX_TRY(gx_rule_size_is(inference, "the last axis of A", input->shape[input->rank - 1], depth));
    GX_TRY(gx_rule_type_is(inference, BLOCK_SCALES, fp4 ? GX_U8 : GX_F32));
    GX_TRY(gx_rule_shape_is(inference, BLOCK_SCALES, 2, blocks));
    GX_TRY(gx_rule_type_is(inference, GLOBAL_SCALE, GX_F32));
    GX_TRY(gx_rule_single(inference, GLOBAL_SCALE));
    GX_TRY(gx_rule_type_is(inference, fp4 ? FP4_BIAS : FP8_BIAS, input->type));
    GX_TRY(gx_rule_shape_is(inference, fp4 ? FP4_BIAS : FP8_BIAS, 1, weights));
    gx_shape shape = gx_shape_of(input);
    shape.dims[shape.rank - 1] = weights[0];
    return gx_rule_output(inference, 0, input->type, shape.rank, shape.dims);
}

/* The FP4 form's scales are the bytes of E4M3 numbers. */
static gx_prim *decode_scales(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *bytes = lowering->sources[BLOCK_SCALES];
    gx_prim *values = gx_lower_minifloat_table(lowering, GX_F8E4M3FN);
    gx_prim *scales = gx_lower_map(lowering, GX_F32, bytes->rank, bytes->shape);
    scales->is_repacked = true;
    scales->body = gx_mul(
        algebra, gx_look_up_code(algebra, values, gx_load_code(lowering, bytes, scales->index, 8)),
        gx_lower_scalar(lowering, lowering->sources[GLOBAL_SCALE]));
    return scales;
}

static gx_prim *round_to_fp8(gx_lowering *lowering, gx_prim *input) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *scale = gx_lower_scalar(lowering, lowering->sources[GLOBAL_SCALE]);
    gx_prim *map = gx_lower_map(lowering, input->type, input->rank, input->shape);
    const gx_expr *value = gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, input, map->index));
    value = gx_clamp(algebra, gx_div(algebra, value, scale), -FP8_GREATEST, FP8_GREATEST);
    map->body = gx_expr_cast(algebra, map->type,
                             gx_mul(algebra, gx_expr_narrow(algebra, GX_F8E4M3FN, value), scale));
    return map;
}

static gx_status lower_float_blocks(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    bool fp4 = is_fp4(lowering->node);
    gx_prim *input = lowering->sources[0];
    gx_prim *weights = lowering->sources[WEIGHTS];
    gx_prim *scales = fp4 ? decode_scales(lowering) : lowering->sources[BLOCK_SCALES];
    gx_prim *values = fp4 ? gx_lower_minifloat_table(lowering, GX_F4E2M1) : NULL;
    if (!fp4 && gx_lower_source(lowering, GLOBAL_SCALE))
        input = round_to_fp8(lowering, input);

    const gx_fact *output = &lowering->outputs[0];
    size_t last = output->rank - 1;
    gx_prim *product =
        gx_product_begin(lowering, gx_computing_type(output->type), output->rank, output->shape);
    const gx_dim *at[] = {product->index[last],
                          gx_product_depth(lowering, product, input->shape[last])};
    const gx_dim *block_at[] = {
        at[0], gx_dim_div(algebra, at[1], gx_dim_constant(algebra, block_size(lowering->node)))};
    const gx_expr *weight =
        fp4 ? gx_look_up_code(algebra, values, gx_load_code(lowering, weights, at, 4))
            : gx_expr_load(algebra, weights, at);
    gx_product_end(lowering, product,
                   gx_lower_load_along(lowering, input, product->index, last, at[1]),
                   gx_mul(algebra, weight, gx_expr_load(algebra, scales, block_at)), output->type);

    gx_prim *result = gx_lower_result(lowering, 0);
    size_t bias = fp4 ? FP4_BIAS : FP8_BIAS;
    result->body = gx_expr_load(algebra, product, result->index);
    if (gx_lower_source(lowering, bias))
        result->body = gx_add(algebra, result->body, gx_lower_operand(lowering, bias, result));
    return GX_OK;
}

static const gx_op ops[] = {
    {"MatMulBlockQuantizedFp4Weight", 1, {4, 6}, 0, infer_float_blocks, lower_float_blocks},
    {"MatMulBlockQuantizedFp8Weight", 1, {3, 5}, 0, infer_float_blocks, lower_float_blocks},
};

const gx_op_family gx_ops_float_blocks = {"com.microsoft", ops, GX_COUNT(ops)};
