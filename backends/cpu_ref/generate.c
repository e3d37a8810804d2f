/* Operators that make a tensor from a description of it. */
#include "backends/cpu_ref/support.h"

static void fill(const gx_ref_call *call, const gx_tensor *output, const gx_tensor *value) {
    int64_t count = gx_tensor_count(output);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_copy(output, i, value, 0, 1);
}

static gx_status run_constant_of_shape(const gx_ref_call *call) {
    const gx_attribute *value = gx_node_attribute(call->node, "value", GX_ATTRIBUTE_TENSOR);
    if (value)
        fill(call, call->outputs, value->tensor);
    else
        gx_ref_clear(call->outputs);
    return GX_OK;
}

static gx_status run_range(const gx_ref_call *call) {
    const gx_tensor *start = call->inputs[0];
    const gx_tensor *step = call->inputs[2];
    for (int64_t i = 0; i < call->outputs->shape[0]; i = gx_ref_next(call, i)) {
        if (gx_dtype_is_float(start->type))
            gx_ref_set_real(call->outputs, i,
                            gx_ref_real(start, 0) + (double)i * gx_ref_real(step, 0));
        else
            gx_ref_set_integer(call->outputs, i,
                               gx_ref_integer(start, 0) + i * gx_ref_integer(step, 0));
    }
    return GX_OK;
}

static gx_status run_eye_like(const gx_ref_call *call) {
    int64_t diagonal = gx_node_int(call->node, "k", 0);
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done; gx_ref_walk_on(call, &walk))
        gx_ref_set_integer(call->outputs, walk.position, walk.at[1] - walk.at[0] == diagonal);
    return GX_OK;
}

/* An index that is out of range lights nothing. */
static gx_status run_one_hot(const gx_ref_call *call) {
    const gx_tensor *output = call->outputs;
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", -1), output->rank);
    int64_t depth = output->shape[axis];
    int64_t inner = gx_ref_span(output, axis + 1, output->rank);
    int64_t count = gx_tensor_count(call->inputs[0]);
    fill(call, output, call->inputs[2]);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        int64_t index = gx_ref_integer(call->inputs[0], i);
        if (index < 0)
            index += depth;
        if (index >= 0 && index < depth)
            gx_ref_copy(output, (i / inner * depth + index) * inner + i % inner, call->inputs[2], 1,
                        1);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"ConstantOfShape", run_constant_of_shape},
    {"Range", run_range},
    {"EyeLike", run_eye_like},
    {"OneHot", run_one_hot},
};

const gx_ref_family gx_ref_generate = {"", ops, GX_COUNT(ops)};
