/* Operators on sequences of tensors. They run on the host, where the members can be seen. */
#include "ir/ops/families.h"
#include "ir/ops/rules.h"

static gx_status give_open(const gx_inference *inference) {
    inference->outputs[0].is_open = true;
    return GX_OK;
}

static gx_status infer_construct(const gx_inference *inference) {
    GX_TRY(gx_rule_all_given(inference));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_TENSOR));
    return give_open(inference);
}

static gx_status infer_positioned(const gx_inference *inference, size_t position) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_SEQUENCE));
    GX_TRY(gx_rule_type(inference, position, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_single(inference, position));
    return give_open(inference);
}

static gx_status infer_member(const gx_inference *inference) {
    return infer_positioned(inference, 1);
}

static gx_status infer_insert(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_TENSOR));
    return infer_positioned(inference, 2);
}

static gx_status infer_length(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_SEQUENCE));
    return gx_rule_output(inference, 0, GX_I64, 0, NULL);
}

static gx_status infer_split(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_rank(inference, 1, 0, 1));
    GX_TRY(gx_rule_axis(inference, gx_node_int(inference->node, "axis", 0),
                        inference->inputs[0]->rank, &axis));
    return give_open(inference);
}

static const gx_op ops[] = {
    {"SequenceEmpty", 11, {0, 0}, 0, give_open, NULL},
    {"SequenceConstruct", 11, {1, GX_VARIADIC}, 0, infer_construct, NULL},
    {"SequenceInsert", 11, {2, 3}, 0, infer_insert, NULL},
    {"SequenceErase", 11, {1, 2}, 0, infer_member, NULL},
    {"SequenceAt", 11, {2, 2}, 0, infer_member, NULL},
    {"SequenceLength", 11, {1, 1}, 0, infer_length, NULL},
    {"SplitToSequence", 11, {1, 2}, 0, infer_split, NULL},
    {"ConcatFromSequence", 11, {1, 1}, 0, infer_member, NULL},
};

const gx_op_family gx_ops_sequence = {"", ops, GX_COUNT(ops)};
