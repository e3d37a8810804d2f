/* Runs that are started and finished apart, so that the host goes on meanwhile. Such a run has a
 * queue of its device to itself, and so overlaps with those of other executors. */
#include "core/run/stage.h"

static bool has_state(const gx_executor *executor) {
    for (size_t output = 0; output < executor->model->graph->output_count; output++)
        if (executor->wiring.states[output].storage)
            return true;
    return false;
}

static bool uses_device_memory(const gx_executor *executor) {
    const gx_graph *graph = executor->model->graph;
    for (size_t input = 0; input < graph->input_count; input++)
        if (executor->inputs[input].is_bound &&
            executor->inputs[input].tensor.memory != GX_MEMORY_HOST)
            return true;
    for (size_t output = 0; output < graph->output_count; output++)
        if (executor->offers[output].is_for_next_run &&
            executor->offers[output].tensor.memory != GX_MEMORY_HOST)
            return true;
    return false;
}

static void end_run(gx_executor *executor) {
    gx_started *started = &executor->started;
    started->device->backend->attach(started->device->handle);
    *started = (gx_started){.targets = started->targets};
    for (size_t output = 0; output < executor->model->graph->output_count; output++)
        started->targets[output] = NULL;
}

void gx_executor_drop_started(gx_executor *executor) {
    if (!executor->started.device)
        return;
    (void)gx_device_set_settle(&executor->devices, NULL); /* it fails again at its next use */
    end_run(executor);
    gx_executor_forget_results(executor);
}

gx_status gx_executor_start(gx_executor *executor, gx_error *error) {
    gx_device_context *device = executor ? &executor->devices.items[0] : NULL;
    if (!device || executor->devices.count == 0 || !device->backend->detach ||
        device->info->is_absent || has_state(executor))
        return gx_executor_run(executor, error);
    gx_executor_drop_started(executor);
    gx_executor_forget_results(executor);
    bool is_in_order = uses_device_memory(executor) || device->is_busy;
    GX_TRY(device->backend->detach(device->handle, is_in_order, error));
    executor->started.device = device;
    gx_status status = gx_executor_launch(executor, error);
    if (status == GX_OK && is_in_order)
        status = device->backend->signal(device->handle, error);
    if (status != GX_OK)
        gx_executor_drop_started(executor);
    return status;
}

gx_status gx_executor_queue_output(gx_executor *executor, size_t index, const gx_tensor *into,
                                   gx_error *error) {
    gx_device_context *device = executor ? executor->started.device : NULL;
    if (!device || !into)
        return gx_executor_copy_output(executor, index, into, error);
    if (into->memory != GX_MEMORY_HOST) {
        GX_TRY(device->backend->detach(device->handle, true, error));
        GX_TRY(gx_output_send(executor, index, into, true, error));
        return device->backend->signal(device->handle, error);
    }
    GX_TRY(gx_output_send(executor, index, into, true, error));
    if (executor->started.targets[index]) /* there is room for only one to be put off */
        return gx_output_send(executor, index, into, false, error);
    executor->started.targets[index] = into->data;
    return GX_OK;
}

bool gx_executor_is_done(gx_executor *executor) {
    const gx_device_context *device = executor ? executor->started.device : NULL;
    return !device || device->backend->is_idle(device->handle);
}

static gx_status collect(gx_executor *executor, gx_error *error) {
    const gx_started *started = &executor->started;
    if (started->unchecked)
        GX_TRY(gx_stage_check_fault(started->unchecked, error));
    for (size_t output = 0; output < executor->model->graph->output_count; output++) {
        if (!started->targets[output])
            continue;
        gx_tensor into = executor->results[output]->tensor;
        into.memory = GX_MEMORY_HOST;
        into.data = started->targets[output];
        GX_TRY(gx_output_send(executor, output, &into, false, error));
    }
    return gx_device_set_settle(&executor->devices, error);
}

gx_status gx_executor_finish(gx_executor *executor, gx_error *error) {
    if (!executor)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor cannot be NULL");
    if (!executor->started.device)
        return GX_OK;
    gx_status status = collect(executor, error);
    if (status == GX_OK)
        end_run(executor);
    else
        gx_executor_drop_started(executor);
    return status;
}
