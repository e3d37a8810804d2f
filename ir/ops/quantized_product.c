/* Matmuls and convolutions of 8-bit codes, summed exactly in int32. */
#include "ir/ops/conv.h"
#include "ir/ops/families.h"
#include "ir/ops/quantize.h"

/* Which of the node's inputs hold a tensor's parts. Input 0 is always the left operand, so for
 * the other parts 0 means that the operator has none. */
typedef struct quantized_inputs {
    size_t codes;
    size_t scale;
    size_t zero_point;
} quantized_inputs;

typedef struct signature {
    const char *name;
    quantized_inputs operands[2];
    quantized_inputs output;
    size_t integer_bias; /* added to the sum */
    size_t float_bias;   /* added after scaling */
    bool is_conv;
    bool is_dynamic; /* the left operand comes as floats */
} signature;

static const signature signatures[] = {
    {"MatMulInteger", {{0, 0, 2}, {1, 0, 3}}},
    {"QLinearMatMul", {{0, 1, 2}, {3, 4, 5}}, {0, 6, 7}},
    {"QGemm", {{0, 1, 2}, {3, 4, 5}}, {0, 7, 8}, .integer_bias = 6},
    {"MatMulIntegerToFloat", {{0, 2, 4}, {1, 3, 5}}, .float_bias = 6},
    {"DynamicQuantizeMatMul", {{0}, {1, 2, 3}}, .float_bias = 4, .is_dynamic = true},
    {"ConvInteger", {{0, 0, 2}, {1, 0, 3}}, .is_conv = true},
    {"QLinearConv", {{0, 1, 2}, {3, 4, 5}}, {0, 6, 7}, .integer_bias = 8, .is_conv = true},
};

static const signature *signature_of(const gx_node *node) {
    const signature *found = signatures;
    while (!gx_node_is(node, found->name))
        found++;
    return found;
}

static size_t optional(size_t input) {
    return input == 0 ? GX_NO_INPUT : input;
}

/* A vector of parameters runs along rows, columns or output channels. These give how many axes
 * follow that one, in the operand and in the output. */
static size_t operand_tail(const gx_node *node, size_t side, size_t rank) {
    if (signature_of(node)->is_conv)
        return rank - 1;
    return (side == 0) != (gx_node_int(node, side == 0 ? "transA" : "transB", 0) != 0);
}

static size_t output_tail(const gx_node *node, size_t side, size_t rank) {
    return signature_of(node)->is_conv ? rank - 2 : side == 0;
}

/* The shape in which a parameter broadcasts. */
static gx_shape aligned_shape(gx_algebra *algebra, const gx_fact *parameter, size_t tail) {
    if (gx_dim_equal_to(algebra, gx_fact_count(algebra, parameter), 1))
        return (gx_shape){0};
    gx_shape shape = gx_shape_of(parameter);
    for (size_t axis = 0; parameter->rank == 1 && axis < tail; axis++)
        shape.dims[shape.rank++] = gx_dim_constant(algebra, 1);
    return shape;
}

static gx_status check_parameter(const gx_inference *inference, size_t input, size_t tail,
                                 const gx_fact *target) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *parameter = gx_rule_input(inference, optional(input));
    if (!parameter)
        return GX_OK;
    gx_shape shape = aligned_shape(algebra, parameter, tail);
    bool fits = shape.rank <= target->rank;
    for (size_t axis = 0; fits && axis < shape.rank; axis++)
        fits = gx_dim_equal_to(algebra, shape.dims[axis], 1) ||
               gx_dim_equal(algebra, shape.dims[axis],
                            target->shape[target->rank - shape.rank + axis]);
    if (fits)
        return GX_OK;
    return gx_rule_refuse(inference,
                          "input %zu has shape %s, but must hold one value, or one for each row, "
                          "column or output channel",
                          input,
                          gx_rule_shape_text(inference, parameter->rank, parameter->shape).text);
}

static gx_status check_operand(const gx_inference *inference, const signature *form, size_t side) {
    const gx_node *node = inference->node;
    const quantized_inputs *parts = &form->operands[side];
    const gx_fact *codes = inference->inputs[parts->codes];
    const gx_fact *output = &inference->outputs[0];
    if (side == 0 && form->is_dynamic)
        return gx_rule_type_is(inference, 0, GX_F32);
    GX_TRY(gx_rule_codes(inference, parts->codes, optional(parts->zero_point)));
    if (parts->scale == 0 || form->output.scale == 0 || form->integer_bias != 0)
        GX_TRY(gx_rule_type(inference, parts->codes, GX_TYPES_INTEGER));
    GX_TRY(gx_rule_type(inference, optional(parts->scale), GX_TYPES_FLOAT));
    if (side == 0 && form->is_conv) {
        GX_TRY(gx_rule_single(inference, optional(parts->scale)));
        return gx_rule_single(inference, parts->zero_point);
    }
    GX_TRY(check_parameter(inference, parts->zero_point, operand_tail(node, side, codes->rank),
                           codes));
    return check_parameter(inference, parts->scale, output_tail(node, side, output->rank), output);
}

static gx_status read_output_type(const gx_inference *inference, const signature *form,
                                  gx_dtype *out) {
    const gx_fact *scale = gx_rule_input(inference, optional(form->operands[1].scale));
    size_t output_scale = optional(form->output.scale);
    size_t zero_point = optional(form->output.zero_point);
    *out = scale ? scale->type : GX_I32;
    if (!gx_rule_input(inference, output_scale) != !gx_rule_input(inference, zero_point))
        return gx_rule_refuse(inference,
                              "the output needs both a scale and a zero point, or neither");
    if (!gx_rule_input(inference, output_scale))
        return GX_OK;
    *out = inference->inputs[zero_point]->type;
    GX_TRY(gx_rule_codes(inference, zero_point, zero_point));
    GX_TRY(gx_rule_type(inference, output_scale, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_single(inference, output_scale));
    return gx_rule_single(inference, zero_point);
}

static gx_status infer_shape(const gx_inference *inference, const signature *form, gx_dtype type) {
    if (form->is_conv) {
        gx_conv conv;
        GX_TRY(gx_rule_conv(inference, form->operands[1].codes, &conv));
        return gx_rule_conv_output(inference, &conv, type, optional(form->integer_bias));
    }
    gx_shape shape;
    GX_TRY(gx_rule_matmul(inference, 0, form->operands[1].codes, &shape));
    GX_TRY(gx_rule_broadcasts_to(inference, optional(form->integer_bias), shape.rank, shape.dims));
    GX_TRY(gx_rule_broadcasts_to(inference, optional(form->float_bias), shape.rank, shape.dims));
    return gx_rule_output(inference, 0, type, shape.rank, shape.dims);
}

static gx_status infer_product(const gx_inference *inference) {
    const signature *form = signature_of(inference->node);
    gx_dtype type = GX_NONE;
    GX_TRY(read_output_type(inference, form, &type));
    GX_TRY(infer_shape(inference, form, type));
    GX_TRY(check_operand(inference, form, 0));
    GX_TRY(check_operand(inference, form, 1));
    GX_TRY(gx_rule_type_is(inference, optional(form->integer_bias), GX_I32));
    return gx_rule_type(inference, optional(form->float_bias), GX_TYPES_FLOAT);
}

static gx_prim *aligned_source(gx_lowering *lowering, size_t input, size_t tail) {
    gx_prim *source = gx_lower_source(lowering, optional(input));
    if (!source)
        return NULL;
    gx_shape shape = aligned_shape(lowering->algebra, lowering->inputs[input], tail);
    return gx_lower_reshape(lowering, source, shape.rank, shape.dims);
}

typedef struct lowered_operand {
    gx_prim *levels; /* the codes less their zero points */
    gx_prim *scale;  /* broadcasts to the output; may be NULL */
} lowered_operand;

static lowered_operand lower_operand(gx_lowering *lowering, const signature *form, size_t side,
                                     gx_dtype type) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    const quantized_inputs *parts = &form->operands[side];
    gx_dynamic_codes given = {lowering->sources[parts->codes]};
    given.zero_point =
        aligned_source(lowering, parts->zero_point, operand_tail(node, side, given.codes->rank));
    given.scale =
        aligned_source(lowering, parts->scale, output_tail(node, side, lowering->outputs[0].rank));
    if (side == 0 && form->is_dynamic)
        given = gx_lower_dynamic_codes(lowering, given.codes);

    gx_prim *levels = gx_lower_map(lowering, type, given.codes->rank, given.codes->shape);
    const gx_expr *zero_point = NULL;
    if (given.zero_point)
        zero_point =
            gx_lower_load_broadcast(lowering, given.zero_point, levels->rank, levels->index);
    const gx_expr *code = gx_expr_load(algebra, given.codes, levels->index);
    levels->body = gx_expr_cast(algebra, type, gx_level_of(algebra, code, zero_point));
    return (lowered_operand){levels, given.scale};
}

static const gx_expr *load_float(gx_lowering *lowering, gx_prim *source, const gx_prim *map) {
    return gx_expr_cast(lowering->algebra, GX_F32,
                        gx_lower_load_broadcast(lowering, source, map->rank, map->index));
}

static const gx_expr *rescale(gx_lowering *lowering, const signature *form,
                              const lowered_operand *operands, const gx_expr *sum,
                              const gx_prim *result) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *factor = gx_affine(algebra, load_float(lowering, operands[0].scale, result),
                                      gx_node_float(lowering->node, "alpha", 1), 0);
    factor = gx_mul(algebra, factor, load_float(lowering, operands[1].scale, result));
    const gx_expr *output_scale = gx_lower_scalar_input(lowering, optional(form->output.scale));
    if (output_scale)
        factor = gx_div(algebra, factor, gx_expr_cast(algebra, GX_F32, output_scale));
    const gx_expr *value = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, sum), factor);
    if (output_scale)
        return gx_encode(algebra, result->type, value,
                         gx_lower_scalar_input(lowering, form->output.zero_point), true);
    gx_prim *bias = gx_lower_source(lowering, optional(form->float_bias));
    if (bias)
        value = gx_add(algebra, value, load_float(lowering, bias, result));
    return gx_expr_cast(algebra, result->type, value);
}

static gx_status lower_product(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    const signature *form = signature_of(lowering->node);
    size_t weights = form->operands[1].codes;
    bool has_float_codes = gx_dtype_is_float(lowering->inputs[weights]->type) ||
                           (!form->is_dynamic && gx_dtype_is_float(lowering->inputs[0]->type));
    gx_dtype type = has_float_codes ? GX_F32 : GX_I32;
    lowered_operand operands[2];
    for (size_t side = 0; side < 2; side++)
        operands[side] = lower_operand(lowering, form, side, type);

    gx_conv conv;
    if (form->is_conv)
        GX_TRY(gx_rule_conv(&inference, weights, &conv));
    gx_prim *sums = form->is_conv
                        ? gx_lower_conv(lowering, &conv, operands[0].levels, operands[1].levels)
                        : gx_lower_matmul(lowering, type, operands[0].levels, operands[1].levels);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *sum = gx_expr_load(algebra, sums, result->index);
    size_t bias = optional(form->integer_bias);
    if (form->is_conv)
        sum = gx_conv_add_bias(lowering, sum, bias, result);
    else if (gx_lower_source(lowering, bias))
        sum = gx_add(algebra, sum, gx_lower_operand(lowering, bias, result));
    bool is_scaled = operands[0].scale && operands[1].scale;
    result->body = is_scaled ? rescale(lowering, form, operands, sum, result) : sum;
    return GX_OK;
}

static const gx_op standard_ops[] = {
    {"MatMulInteger", 10, {2, 4}, 0, infer_product, lower_product},
    {"QLinearMatMul", 10, {8, 8}, 0, infer_product, lower_product},
    {"ConvInteger", 10, {2, 4}, 0, infer_product, lower_product},
    {"QLinearConv", 10, {8, 9}, 0, infer_product, lower_product},
};

static const gx_op microsoft_ops[] = {
    {"QGemm", 1, {6, 9}, 0, infer_product, lower_product},
    {"MatMulIntegerToFloat", 1, {4, 7}, 0, infer_product, lower_product},
    {"DynamicQuantizeMatMul", 1, {3, 5}, 0, infer_product, lower_product},
};

const gx_op_family gx_ops_quantized_product = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_microsoft_product = {"com.microsoft", microsoft_ops,
                                               GX_COUNT(microsoft_ops)};
