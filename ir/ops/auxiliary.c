#include "ir/ops/auxiliary.h"

#include "ir/ops/lower.h"
#include "ir/ops/random.h"
#include "ir/ops/selection.h"

static gx_status infer_require(const gx_inference *inference) {
    GX_TRY(gx_rule_single(inference, 1));
    if (gx_fact_real(inference->algebra, inference->inputs[1], 0) == 0)
        return gx_rule_refuse(inference, "%s", gx_node_string(inference->node, "complaint", ""));
    return gx_infer_same(inference);
}

static gx_status infer_widen(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    gx_dtype type = input->type;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    if (gx_dtype_is_float(type))
        type = gx_computing_type(type);
    else if (gx_dtype_bits(type) < 32)
        type = gx_dtype_lowest(type) < 0 ? GX_I32 : GX_U32;
    return gx_rule_output(inference, 0, type, input->rank, input->shape);
}

static gx_status lower_widen(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body =
        gx_expr_cast(lowering->algebra, result->type, gx_lower_operand(lowering, 0, result));
    return GX_OK;
}

static const gx_op ops[] = {
    {"Require", 1, {2, 2}, GX_INPUT(1), infer_require, gx_lower_alias},
    {"Widen", 1, {1, 1}, 0, infer_widen, lower_widen},
};

const gx_op_family gx_ops_auxiliary = {GX_AUXILIARY_DOMAIN, ops, GX_COUNT(ops)};

const gx_op *gx_auxiliary_find(const gx_node *node) {
    static const gx_op_family *const families[] = {&gx_ops_auxiliary, &gx_ops_selection,
                                                   &gx_ops_suppression, &gx_ops_keyed_draws};
    for (size_t family = 0; family < GX_COUNT(families); family++)
        for (size_t row = 0; row < families[family]->count; row++)
            if (gx_node_is(node, families[family]->ops[row].name))
                return &families[family]->ops[row];
    return NULL;
}
