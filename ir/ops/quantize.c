/* QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear. */
#include "ir/ops/quantize.h"

#include "ir/ops/families.h"

#include <inttypes.h>

enum {
    SCALE = 1,
    ZERO_POINT
};

gx_status gx_rule_codes(const gx_inference *inference, size_t input, size_t zero_point) {
    gx_dtype type = inference->inputs[input]->type;
    GX_TRY(gx_rule_type(inference, input, GX_TYPES_NUMBER));
    if (gx_dtype_bits(type) != 8)
        return gx_rule_refuse(inference, "input %zu is %s, but must hold codes of 8 bits", input,
                              gx_dtype_name(type));
    return gx_rule_type_is(inference, zero_point, type);
}

const gx_expr *gx_encode(gx_algebra *algebra, gx_dtype type, const gx_expr *level,
                         const gx_expr *zero_point, bool saturates) {
    bool is_integer = gx_dtype_is_integer(type);
    if (is_integer)
        level = gx_expr_unary(algebra, GX_EXPR_ROUND, level);
    if (zero_point)
        level = gx_add(algebra, level, gx_expr_cast(algebra, level->type, zero_point));
    if (is_integer || saturates)
        level = gx_clamp(algebra, level, gx_dtype_lowest(type), gx_dtype_highest(type));
    return is_integer ? gx_expr_cast(algebra, type, level) : gx_expr_narrow(algebra, type, level);
}

const gx_expr *gx_level_of(gx_algebra *algebra, const gx_expr *code, const gx_expr *zero_point) {
    gx_dtype type = gx_dtype_is_float(code->type) ? code->type : GX_I32;
    code = gx_expr_cast(algebra, type, code);
    return zero_point ? gx_sub(algebra, code, gx_expr_cast(algebra, type, zero_point)) : code;
}

const gx_expr *gx_lower_scalar_input(gx_lowering *lowering, size_t input) {
    gx_prim *source = gx_lower_source(lowering, input);
    return source ? gx_lower_scalar(lowering, source) : NULL;
}

/* ---- One scale for the tensor, for each index along an axis, or for each block ---- */

typedef struct granularity {
    bool is_whole;
    size_t axis;
    int64_t block_size; /* 0 without blocks */
} granularity;

static gx_status read_granularity(const gx_inference *inference, granularity *out) {
    const gx_dim *count = gx_fact_count(inference->algebra, inference->inputs[SCALE]);
    *out = (granularity){.is_whole = gx_dim_equal_to(inference->algebra, count, 1),
                         .block_size = gx_node_int(inference->node, "block_size", 0)};
    if (out->block_size < 0 || out->block_size > INT32_MAX)
        return gx_rule_refuse(inference, "block_size is %" PRId64 ", but must be from 0 to %d",
                              out->block_size, INT32_MAX);
    if (out->is_whole)
        return GX_OK;
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", 1),
                        inference->inputs[0]->rank, &out->axis);
}

static gx_status check_parameters(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    granularity grain;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_type(inference, SCALE, GX_TYPES_NUMBER));
    GX_TRY(read_granularity(inference, &grain));
    if (grain.is_whole)
        return gx_rule_single(inference, ZERO_POINT);
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    if (grain.block_size == 0)
        shape = (gx_shape){1, {shape.dims[grain.axis]}};
    else
        shape.dims[grain.axis] = gx_dim_ceil_div(algebra, shape.dims[grain.axis],
                                                 gx_dim_constant(algebra, grain.block_size));
    GX_TRY(gx_rule_shape_is(inference, SCALE, shape.rank, shape.dims));
    return gx_rule_shape_is(inference, ZERO_POINT, shape.rank, shape.dims);
}

/* The scale or zero point for an element of `map`; NULL if it is left out. */
static const gx_expr *load_parameter(gx_lowering *lowering, const granularity *grain, size_t input,
                                     const gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *source = gx_lower_source(lowering, input);
    if (!source || grain->is_whole)
        return gx_lower_scalar_input(lowering, input);
    if (grain->block_size == 0)
        return gx_expr_load(algebra, source, &map->index[grain->axis]);
    const gx_dim *block =
        gx_dim_div(algebra, map->index[grain->axis], gx_dim_constant(algebra, grain->block_size));
    return gx_lower_load_along(lowering, source, map->index, grain->axis, block);
}

/* An attribute that names a float type; 0 or none is `otherwise`. */
static gx_status read_float_type(const gx_inference *inference, const char *name,
                                 gx_dtype otherwise, gx_dtype *out) {
    *out = otherwise;
    if (gx_node_int(inference->node, name, 0) != 0)
        GX_TRY(gx_rule_type_attribute(inference, name, otherwise, out));
    if (!gx_dtype_is_float(*out))
        return gx_rule_refuse(inference, "%s must be a float type, not %s", name,
                              gx_dtype_name(*out));
    return GX_OK;
}

static gx_status infer_quantize(const gx_inference *inference) {
    const gx_fact *zero_point = gx_rule_input(inference, ZERO_POINT);
    gx_dtype type = zero_point ? zero_point->type : GX_U8;
    gx_dtype precision = GX_F32;
    GX_TRY(check_parameters(inference));
    GX_TRY(read_float_type(inference, "precision", GX_F32, &precision));
    if (gx_node_int(inference->node, "output_dtype", 0) != 0)
        GX_TRY(gx_rule_type_attribute(inference, "output_dtype", type, &type));
    GX_TRY(gx_rule_type_is(inference, ZERO_POINT, type));
    size_t widest = gx_dtype_is_integer(type) ? 16 : 8;
    if (!gx_dtype_is_numeric(type) || type == GX_BOOL || gx_dtype_bits(type) > widest)
        return gx_rule_refuse(inference, "%s is not a type to quantise to", gx_dtype_name(type));
    return gx_rule_output(inference, 0, type, inference->inputs[0]->rank,
                          inference->inputs[0]->shape);
}

static gx_status lower_quantize(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    granularity grain;
    gx_dtype precision = GX_F32;
    GX_TRY(read_granularity(&inference, &grain));
    GX_TRY(read_float_type(&inference, "precision", GX_F32, &precision));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value =
        gx_expr_narrow(algebra, precision, gx_lower_operand(lowering, 0, result));
    const gx_expr *scale =
        gx_expr_narrow(algebra, precision, load_parameter(lowering, &grain, SCALE, result));
    result->body = gx_encode(algebra, result->type,
                             gx_expr_narrow(algebra, precision, gx_div(algebra, value, scale)),
                             load_parameter(lowering, &grain, ZERO_POINT, result),
                             gx_node_int(lowering->node, "saturate", 1) != 0);
    return GX_OK;
}

static gx_status infer_dequantize(const gx_inference *inference) {
    const gx_fact *codes = inference->inputs[0];
    gx_dtype type = GX_F32;
    GX_TRY(check_parameters(inference));
    GX_TRY(gx_rule_type_is(inference, ZERO_POINT, codes->type));
    if (gx_dtype_bits(codes->type) > 32 || codes->type == GX_U32)
        return gx_rule_refuse(inference, "%s is not a quantised type", gx_dtype_name(codes->type));
    GX_TRY(read_float_type(inference, "output_dtype", inference->inputs[SCALE]->type, &type));
    return gx_rule_output(inference, 0, type, codes->rank, codes->shape);
}

static gx_status lower_dequantize(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    granularity grain;
    GX_TRY(read_granularity(&inference, &grain));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *level = gx_level_of(algebra, gx_lower_operand(lowering, 0, result),
                                       load_parameter(lowering, &grain, ZERO_POINT, result));
    const gx_expr *scale = load_parameter(lowering, &grain, SCALE, result);
    result->body = gx_mul(algebra, gx_expr_cast(algebra, result->type, level),
                          gx_expr_cast(algebra, result->type, scale));
    return GX_OK;
}

/* ---- DynamicQuantizeLinear ---- */

/* The least or greatest of a tensor's elements and 0. Rows go first, so that they run at once. */
static gx_prim *extreme_of(gx_lowering *lowering, gx_prim *source, gx_expr_op fold) {
    gx_algebra *algebra = lowering->algebra;
    if (source->rank > 1) {
        size_t last = source->rank - 1;
        gx_prim *rows = gx_lower_map(lowering, source->type, last, source->shape);
        gx_axis column = gx_axis_new(algebra, source->shape[last]);
        rows->body =
            gx_expr_reduce(algebra, fold, column,
                           gx_lower_load_along(lowering, source, rows->index, last, column.index));
        source = rows;
    }
    gx_prim *extreme = gx_lower_map(lowering, GX_F32, 0, source->shape);
    gx_axis all = gx_axis_new(algebra, gx_dim_product(algebra, source->shape, source->rank));
    const gx_expr *folded =
        gx_expr_reduce(algebra, fold, all, gx_lower_load_flat(lowering, source, all.index));
    extreme->body = gx_expr_binary(algebra, fold, gx_expr_cast(algebra, GX_F32, folded),
                                   gx_expr_real(algebra, GX_F32, 0));
    return extreme;
}

gx_dynamic_codes gx_lower_dynamic_codes(gx_lowering *lowering, gx_prim *source) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *least = gx_lower_scalar(lowering, extreme_of(lowering, source, GX_EXPR_MIN));
    const gx_expr *most = gx_lower_scalar(lowering, extreme_of(lowering, source, GX_EXPR_MAX));
    const gx_expr *step =
        gx_div(algebra, gx_sub(algebra, most, least), gx_like(algebra, most, UINT8_MAX));
    gx_dynamic_codes made = {.scale = gx_lower_map(lowering, GX_F32, 0, source->shape)};
    made.scale->body =
        gx_expr_select(algebra, gx_equal(algebra, most, least), gx_like(algebra, step, 1), step);

    const gx_expr *scale = gx_lower_scalar(lowering, made.scale);
    made.zero_point = gx_lower_map(lowering, GX_U8, 0, source->shape);
    made.zero_point->body =
        gx_encode(algebra, GX_U8, gx_neg(algebra, gx_div(algebra, least, scale)), NULL, true);

    made.codes = gx_lower_map(lowering, GX_U8, source->rank, source->shape);
    const gx_expr *value =
        gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, source, made.codes->index));
    made.codes->body = gx_encode(algebra, GX_U8, gx_div(algebra, value, scale),
                                 gx_lower_scalar(lowering, made.zero_point), true);
    return made;
}

static gx_status infer_dynamic(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    GX_TRY(gx_rule_type_is(inference, 0, GX_F32));
    gx_rule_output(inference, SCALE, GX_F32, 0, input->shape);
    gx_rule_output(inference, ZERO_POINT, GX_U8, 0, input->shape);
    return gx_rule_output(inference, 0, GX_U8, input->rank, input->shape);
}

static gx_status lower_dynamic(gx_lowering *lowering) {
    gx_dynamic_codes made = gx_lower_dynamic_codes(lowering, lowering->sources[0]);
    lowering->results[0] = made.codes;
    lowering->results[SCALE] = made.scale;
    lowering->results[ZERO_POINT] = made.zero_point;
    return GX_OK;
}

static const gx_op standard_ops[] = {
    {"QuantizeLinear", 10, {2, 3}, 0, infer_quantize, lower_quantize},
    {"DequantizeLinear", 10, {2, 3}, 0, infer_dequantize, lower_dequantize},
    {"DynamicQuantizeLinear", 11, {1, 1}, 0, infer_dynamic, lower_dynamic},
};

static const gx_op microsoft_ops[] = {
    {"QuantizeLinear", 1, {2, 3}, 0, infer_quantize, lower_quantize},
    {"DequantizeLinear", 1, {2, 3}, 0, infer_dequantize, lower_dequantize},
};

const gx_op_family gx_ops_quantize = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_microsoft_quantize = {"com.microsoft", microsoft_ops,
                                                GX_COUNT(microsoft_ops)};
