/* Running a shape rule, and checking what it gives. */
#include "ir/ops/rules.h"
#include "ir/ops/size_arithmetic.h"

#include <inttypes.h>

static gx_status check_output(const gx_inference *inference, size_t output) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *fact = &inference->outputs[output];
    if (fact->is_open)
        return GX_OK;
    if (fact->type == GX_NONE)
        return gx_rule_refuse(inference, "it names output %zu, which the operator does not have",
                              output);
    int64_t sizes[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < fact->rank; axis++)
        sizes[axis] = gx_dim_value(algebra, fact->shape[axis]);
    if (gx_algebra_take_overflow(algebra))
        return gx_rule_refuse(inference, "its sizes overflow 64 bits");
    for (size_t axis = 0; axis < fact->rank; axis++)
        if (gx_dim_less(algebra, fact->shape[axis], gx_dim_constant(algebra, 0)))
            return gx_rule_refuse(inference,
                                  "axis %zu of output %zu would have the negative size %" PRId64,
                                  axis, output, sizes[axis]);
    size_t bytes = 0;
    if (gx_tensor_measure(fact->type, fact->rank, sizes, &bytes, NULL) != GX_OK)
        return gx_rule_refuse(inference, "output %zu, of shape %s, would be too large", output,
                              gx_shape_format(fact->rank, sizes).text);
    return GX_OK;
}

static gx_status run_rule(const gx_inference *inference) {
    const gx_node *node = inference->node;
    if (!gx_node_has_output(node, 0) && !(node->op->traits & (GX_OP_CONTROL | GX_OP_ANY_OUTPUT)))
        return gx_rule_refuse(inference, "output 0 cannot be left out");
    GX_TRY(node->op->infer(inference));
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output])
            GX_TRY(check_output(inference, output));
    return GX_OK;
}

gx_status gx_op_infer(const gx_inference *inference) {
    (void)gx_algebra_take_overflow(inference->algebra);
    gx_status status = run_rule(inference);
    (void)gx_algebra_take_overflow(inference->algebra);
    if (status != GX_OK)
        return gx_node_blame(inference->node, status, inference->error);
    gx_fold_sizes(inference);
    return GX_OK;
}
