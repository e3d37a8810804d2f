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

/* An input of the graph whose contents decide sizes that the node reads, or NULL. */
static const gx_value *input_behind_sizes(gx_arena *arena, const gx_node *node) {
    GX_ARRAY(const gx_value *) pending = {0};
    gx_table seen = {0};
    for (size_t input = 0; input < node->input_count && input < 32; input++)
        if (node->op->read_as_sizes & GX_INPUT(input))
            GX_PUSH(arena, pending, node->inputs[input]);
    while (pending.count > 0) {
        const gx_value *value = pending.items[--pending.count];
        if (value && value->is_input && !value->constant)
            return value;
        const gx_node *maker = value ? value->producer : NULL;
        if (!maker || (maker->op->traits & GX_OP_SHAPE_ONLY) ||
            gx_table_get_by_address(&seen, maker))
            continue;
        gx_table_put_by_address(&seen, arena, maker, &seen);
        for (size_t read = 0; read < maker->input_count + maker->capture_count; read++)
            GX_PUSH(arena, pending, gx_node_read(maker, read));
    }
    return NULL;
}

/* Sizes that do not fit are the caller's fault if an input gave them. */
static gx_status blame(const gx_inference *inference, gx_status status) {
    gx_node_blame(inference->node, status, inference->error);
    const gx_value *input =
        status == GX_INVALID_MODEL
            ? input_behind_sizes(gx_algebra_arena(inference->algebra), inference->node)
            : NULL;
    if (!input)
        return status;
    return gx_error_prefix(inference->error, GX_INVALID_INPUT,
                           "with the sizes that input '%.300s' gives", input->name);
}

gx_status gx_op_infer(const gx_inference *inference) {
    (void)gx_algebra_take_overflow(inference->algebra);
    gx_status status = run_rule(inference);
    (void)gx_algebra_take_overflow(inference->algebra);
    if (status != GX_OK)
        return blame(inference, status);
    gx_fold_sizes(inference);
    return GX_OK;
}
