/* MurmurHash3 and DynamicTimeWarping, which stay on the host. */
#include "ir/ops/families.h"
#include "ir/ops/rules.h"

static gx_status infer_hash(const gx_inference *inference) {
    const gx_fact *keys = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER | GX_TYPES_STRING));
    if (keys->type != GX_STRING && gx_dtype_bits(keys->type) < 32)
        return gx_rule_refuse(inference, "keys of type %s have fewer than 32 bits",
                              gx_dtype_name(keys->type));
    gx_dtype type = gx_node_int(inference->node, "positive", 1) == 1 ? GX_U32 : GX_I32;
    return gx_rule_output(inference, 0, type, keys->rank, keys->shape);
}

static gx_status infer_warping(const gx_inference *inference) {
    GX_TRY(gx_rule_type_is(inference, 0, GX_F32));
    GX_TRY(gx_rule_rank(inference, 0, 2, 3));
    if (inference->inputs[0]->rank == 3)
        GX_TRY(gx_rule_size_is(inference, "the batch size", inference->inputs[0]->shape[0],
                               gx_dim_constant(inference->algebra, 1)));
    return gx_infer_open(inference);
}

static const gx_op ops[] = {
    {"MurmurHash3", 1, {1, 1}, 0, infer_hash, NULL},
    {"DynamicTimeWarping", 1, {1, 1}, 0, infer_warping, NULL},
};

const gx_op_family gx_ops_host_algorithms = {"com.microsoft", ops, GX_COUNT(ops)};
