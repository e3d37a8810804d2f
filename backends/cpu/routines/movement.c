/* Moving strings, which no kernel can hold, and picking features of any type. */
#include "backends/cpu/routines/routines.h"

#include <string.h>

static gx_status run_reshape(const gx_routine_call *call) {
    memcpy(call->outputs->data, call->inputs[0]->data, gx_tensor_bytes(call->outputs));
    gx_cpu_own_strings(call);
    return GX_OK;
}

static size_t axis_of(const gx_routine_call *call, int64_t otherwise) {
    int64_t axis = gx_node_int(call->node, "axis", otherwise);
    return (size_t)(axis < 0 ? axis + (int64_t)call->inputs[0]->rank : axis);
}

static int64_t count_before(const gx_tensor *tensor, size_t axis) {
    return gx_tensor_count(&(gx_tensor){.rank = axis, .shape = tensor->shape});
}

static gx_status run_concat(const gx_routine_call *call) {
    int64_t blocks = count_before(call->outputs, axis_of(call, 1));
    gx_string *out = call->outputs->data;
    for (int64_t block = 0; block < blocks; block++) {
        for (size_t input = 0; input < call->node->input_count; input++) {
            int64_t count = gx_tensor_count(call->inputs[input]) / blocks;
            for (int64_t i = 0; i < count; i++)
                *out++ = ((const gx_string *)call->inputs[input]->data)[block * count + i];
        }
    }
    gx_cpu_own_strings(call);
    return GX_OK;
}

static void pick_blocks(void *context, gx_cpu_range blocks, void *room) {
    (void)room;
    gx_cpu_pick(context, blocks);
}

static gx_status gather_along(const gx_routine_call *call, size_t axis, bool wraps) {
    const gx_tensor *data = call->inputs[0];
    const gx_tensor *indices = call->inputs[1];
    int64_t size = data->shape[axis];
    int64_t count = gx_tensor_count(indices);
    int64_t *chosen = gx_cpu_scratch(call, count, sizeof *chosen);
    for (int64_t i = 0; i < count; i++) {
        int64_t index = indices->type == GX_I64
                            ? ((const int64_t *)indices->data)[i]
                            : gx_element_integer(indices->type, indices->data, i);
        if (index >= size || index < (wraps ? -size : 0))
            return gx_cpu_refuse_index(call, index, size);
        chosen[i] = index < 0 ? index + size : index;
    }
    int64_t blocks = count_before(data, axis);
    gx_cpu_picking work = {call->outputs->data,
                           data->data,
                           gx_tensor_bytes(data) / (size_t)(blocks * size),
                           size,
                           chosen,
                           count};
    GX_TRY(gx_cpu_share(
        call, (gx_cpu_items){blocks, gx_cpu_items_per_task(count + 8), 0, pick_blocks, &work}));
    gx_cpu_own_strings(call);
    return GX_OK;
}

static gx_status run_gather(const gx_routine_call *call) {
    return gather_along(call, axis_of(call, 0), true);
}

static gx_status run_extractor(const gx_routine_call *call) {
    return gather_along(call, call->inputs[0]->rank - 1, false);
}

static bool has_strings(const gx_inference *node, uint64_t *variant) {
    *variant = 0;
    return node->inputs[0]->type == GX_STRING;
}

static const gx_cpu_routine routines[] = {
    {"Reshape", {NULL, run_reshape}, has_strings}, {"Flatten", {NULL, run_reshape}, has_strings},
    {"Squeeze", {NULL, run_reshape}, has_strings}, {"Unsqueeze", {NULL, run_reshape}, has_strings},
    {"Concat", {NULL, run_concat}, has_strings},   {"Gather", {NULL, run_gather}, has_strings},
};

const gx_cpu_routine_family gx_cpu_string_movement = {"", routines, GX_COUNT(routines)};

static const gx_cpu_routine extractor[] = {
    {"ArrayFeatureExtractor", {NULL, run_extractor}, gx_cpu_has_whole_bytes}};

const gx_cpu_routine_family gx_cpu_extractor = {"ai.onnx.ml", extractor, GX_COUNT(extractor)};
