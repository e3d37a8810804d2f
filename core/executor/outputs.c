/* Choosing and reading an executor's outputs. */
#include "core/executor/executor.h"

#include <string.h>

static gx_status check_index(const gx_executor *executor, size_t index, gx_error *error) {
    if (!executor)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor cannot be NULL");
    size_t count = executor->model->graph->output_count;
    if (index < count)
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT, "there is no output %zu: the model has %zu", index,
                   count);
}

gx_status gx_executor_want_output(gx_executor *executor, size_t index, bool is_wanted,
                                  gx_error *error) {
    GX_TRY(check_index(executor, index, error));
    if (executor->outputs[index].is_left_out == is_wanted) {
        executor->outputs[index].is_left_out = !is_wanted;
        gx_executor_rewire(executor);
    }
    return GX_OK;
}

static gx_status find_result(const gx_executor *executor, size_t index, const gx_tensor *given,
                             gx_holder **out, gx_error *error) {
    if (!executor || !given)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and the tensor cannot be NULL");
    GX_TRY(check_index(executor, index, error));
    *out = executor->outputs[index].result;
    if (*out)
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT, "the last run gave no output '%.300s'",
                   executor->model->graph->output_ports[index].name);
}

static gx_status blame_output(gx_executor *executor, size_t index, gx_status status,
                              gx_error *error) {
    if (status == GX_OK)
        return GX_OK;
    return gx_error_prefix(error, gx_meter_explain(&executor->meter, status, error),
                           "output '%.300s'", executor->model->graph->output_ports[index].name);
}

static gx_status bring_to_device(gx_executor *executor, gx_holder *holder, gx_memory memory,
                                 gx_lane **out, gx_error *error) {
    *out = gx_lane_for_memory(executor, memory);
    if (!*out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor has no device with that memory");
    if (!gx_dtype_is_flat(holder->tensor.type))
        return gx_fail(error, GX_INVALID_ARGUMENT, "a value of type %s stays on the host",
                       gx_dtype_name(holder->tensor.type));
    return gx_holder_to_lane(holder, *out, 0, error);
}

static gx_status find_address(gx_executor *executor, gx_holder *holder, gx_memory memory,
                              void **address, gx_error *error) {
    if (memory == GX_MEMORY_HOST) {
        GX_TRY(gx_holder_to_host(holder, error));
        *address = holder->tensor.data;
        return GX_OK;
    }
    gx_lane *lane = NULL;
    GX_TRY(bring_to_device(executor, holder, memory, &lane, error));
    GX_TRY(gx_lanes_settle(&executor->lanes, error));
    *address = lane->backend->address(lane->device, holder->residences[lane->index].span);
    return GX_OK;
}

gx_status gx_executor_output_shape(const gx_executor *executor, size_t index, gx_tensor *out,
                                   gx_error *error) {
    gx_holder *holder = NULL;
    if (out)
        *out = (gx_tensor){0};
    GX_TRY(find_result(executor, index, out, &holder, error));
    *out = holder->tensor;
    out->data = NULL;
    return GX_OK;
}

gx_status gx_executor_output(gx_executor *executor, size_t index, gx_memory memory, gx_tensor *out,
                             gx_error *error) {
    gx_holder *holder = NULL;
    if (out)
        *out = (gx_tensor){0};
    GX_TRY(find_result(executor, index, out, &holder, error));
    void *address = NULL;
    gx_status status = find_address(executor, holder, memory, &address, error);
    GX_TRY(blame_output(executor, index, status, error));
    *out = holder->tensor;
    out->memory = memory;
    out->data = address;
    return GX_OK;
}

static gx_status copy_to_host(gx_executor *executor, gx_holder *holder, void *bytes,
                              gx_error *error) {
    for (size_t index = 0; index < executor->lanes.count && !holder->is_on_host; index++)
        if (holder->residences[index].span.block)
            return gx_lane_download(&executor->lanes.items[index], holder->residences[index].span,
                                    bytes, holder->bytes, error);
    GX_TRY(gx_holder_to_host(holder, error));
    memmove(bytes, holder->tensor.data, holder->bytes);
    return GX_OK;
}

static gx_status copy_to_device(gx_executor *executor, gx_holder *holder, const gx_tensor *into,
                                gx_error *error) {
    gx_lane *lane = NULL;
    GX_TRY(bring_to_device(executor, holder, into->memory, &lane, error));
    gx_span target = {0};
    GX_TRY(lane->backend->import(lane->device, into->data, holder->bytes, &target.block, error));
    gx_status status =
        gx_lane_copy(lane, target, holder->residences[lane->index].span, holder->bytes, error);
    if (status == GX_OK)
        status = gx_lanes_settle(&executor->lanes, error);
    lane->backend->free(lane->device, target.block);
    return status;
}

static gx_status copy_result(gx_executor *executor, gx_holder *holder, const gx_tensor *into,
                             gx_error *error) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_check_target(into, &holder->tensor, &bytes, error));
    if (bytes == 0)
        return GX_OK;
    return into->memory == GX_MEMORY_HOST ? copy_to_host(executor, holder, into->data, error)
                                          : copy_to_device(executor, holder, into, error);
}

gx_status gx_executor_copy_output(gx_executor *executor, size_t index, const gx_tensor *into,
                                  gx_error *error) {
    gx_holder *holder = NULL;
    GX_TRY(find_result(executor, index, into, &holder, error));
    return blame_output(executor, index, copy_result(executor, holder, into, error), error);
}
