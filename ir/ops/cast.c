/* Changing the type of elements: Cast, CastLike and BitCast. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <math.h>

enum {
    ROUND_UP,
    ROUND_DOWN,
    ROUND_NEAREST
};

static gx_status read_round_mode(const gx_inference *inference, size_t *out) {
    static const char *const modes[] = {"up", "down", "nearest", NULL};
    return gx_rule_choice(inference, "round_mode", modes, out);
}

static gx_status infer_conversion(const gx_inference *inference, gx_dtype type) {
    const gx_fact *input = inference->inputs[0];
    size_t mode = 0;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMERIC | GX_TYPES_STRING));
    GX_TRY(read_round_mode(inference, &mode));
    if (!gx_dtype_is_numeric(type) && type != GX_STRING)
        return gx_rule_refuse(inference, "nothing can be cast to %s", gx_dtype_name(type));
    return gx_rule_output(inference, 0, type, input->rank, input->shape);
}

static gx_status infer_cast(const gx_inference *inference) {
    gx_dtype type = GX_NONE;
    GX_TRY(gx_rule_type_attribute(inference, "to", GX_NONE, &type));
    return infer_conversion(inference, type);
}

static gx_status infer_cast_like(const gx_inference *inference) {
    return infer_conversion(inference, inference->inputs[1]->type);
}

/* float8e8m0 holds the powers of two from 2^-127, which float32 has as a subnormal, to 2^127. */
static const gx_expr *to_power_of_two(gx_algebra *algebra, const gx_expr *value, size_t mode,
                                      bool saturates) {
    const double least = 0x00400000;
    const double least_normal = 0x00800000;
    const double greatest = 0x7f000000;
    const double infinity = 0x7f800000;
    const gx_expr *bits = gx_expr_bitcast(algebra, GX_I32, gx_expr_cast(algebra, GX_F32, value));
    bits = gx_and(algebra, bits, gx_like(algebra, bits, INT32_MAX));
    const gx_expr *held = gx_clamp(algebra, bits, least, greatest);
    const gx_expr *is_valid = saturates
                                  ? gx_less_equal(algebra, bits, gx_like(algebra, bits, infinity))
                                  : gx_equal(algebra, bits, held);
    const gx_expr *unit =
        gx_expr_select(algebra, gx_less(algebra, held, gx_like(algebra, held, least_normal)),
                       gx_like(algebra, held, least), gx_like(algebra, held, least_normal));
    if (mode == ROUND_UP)
        held = gx_add(algebra, held, gx_affine(algebra, unit, 1, -1));
    else if (mode == ROUND_NEAREST)
        held = gx_add(algebra, held, gx_div(algebra, unit, gx_like(algebra, unit, 2)));
    const gx_expr *power =
        gx_expr_bitcast(algebra, GX_F32, gx_and(algebra, held, gx_neg(algebra, unit)));
    return gx_expr_select(algebra, is_valid, power, gx_like(algebra, power, NAN));
}

/* A plain cast goes through int64, which lacks the upper half of the range. */
static const gx_expr *float_to_uint64(gx_algebra *algebra, const gx_expr *value) {
    const gx_expr *upper = gx_expr_cast(algebra, GX_U64, gx_affine(algebra, value, 1, -0x1p63));
    return gx_expr_select(algebra, gx_less_equal(algebra, gx_like(algebra, value, 0x1p63), value),
                          gx_or(algebra, upper, gx_expr_integer(algebra, GX_U64, INT64_MIN)),
                          gx_expr_cast(algebra, GX_U64, value));
}

static gx_status lower_cast(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_dtype type = lowering->outputs[0].type;
    if (type == lowering->inputs[0]->type)
        return gx_lower_alias(lowering);
    gx_inference inference = gx_lower_inference(lowering);
    size_t mode = 0;
    GX_TRY(read_round_mode(&inference, &mode));
    bool saturates = gx_node_int(lowering->node, "saturate", 1) != 0;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    if (type == GX_F8E8M0) {
        result->body = to_power_of_two(algebra, value, mode, saturates);
        return GX_OK;
    }
    if (type == GX_U64 && gx_dtype_is_float(value->type))
        value = float_to_uint64(algebra, value);
    if (saturates && gx_dtype_is_float(type) && gx_dtype_bits(type) == 8) {
        value = gx_expr_cast(algebra, value->type == GX_F64 ? GX_F64 : GX_F32, value);
        value = gx_clamp(algebra, value, gx_dtype_lowest(type), gx_dtype_highest(type));
    }
    result->body = gx_expr_narrow(algebra, type, value);
    return GX_OK;
}

static gx_status infer_bitcast(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    gx_dtype type = GX_NONE;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMERIC | GX_TYPES_COMPLEX));
    GX_TRY(gx_rule_type_attribute(inference, "to", GX_NONE, &type));
    if (type == GX_STRING || gx_dtype_bits(type) != gx_dtype_bits(input->type))
        return gx_rule_refuse(inference, "the bits of %s cannot be read as %s",
                              gx_dtype_name(input->type), gx_dtype_name(type));
    return gx_rule_output(inference, 0, type, input->rank, input->shape);
}

static gx_status lower_bitcast(gx_lowering *lowering) {
    gx_dtype from = lowering->inputs[0]->type;
    gx_dtype to = lowering->outputs[0].type;
    if (from == to)
        return gx_lower_alias(lowering);
    bool has_float = gx_dtype_is_float(from) || gx_dtype_is_float(to);
    if (has_float && gx_dtype_bits(to) < 32)
        return gx_lower_decline(lowering, "kernels widen narrow floats, which loses their bits");
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    result->body = has_float ? gx_expr_bitcast(lowering->algebra, to, value)
                             : gx_expr_narrow(lowering->algebra, to, value);
    return GX_OK;
}

static const gx_op ops[] = {
    {"Cast", 6, {1, 1}, 0, infer_cast, lower_cast},
    {"CastLike", 15, {2, 2}, 0, infer_cast_like, lower_cast},
    {"BitCast", 26, {1, 1}, 0, infer_bitcast, lower_bitcast},
};

const gx_op_family gx_ops_cast = {"", ops, GX_COUNT(ops)};
