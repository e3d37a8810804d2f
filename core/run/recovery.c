/* Going on after a device was lost. Plans and weights are made again when they are next needed;
 * a state that was only there is gone. */
#include "core/run/executor.h"

static void leave_device(gx_executor *executor, gx_device_context *device) {
    const gx_model *model = executor->model;
    gx_executor_forget_results(executor);
    gx_executor_visit_plan_caches(executor, gx_plan_cache_clear);
    for (size_t index = 0; index < model->graph->input_count; index++) {
        gx_input *input = &executor->inputs[index];
        gx_storage_leave_device(input->storage, device);
        input->is_kept = false;
        if (input->tensor.memory != GX_MEMORY_HOST && input->tensor.memory == device->info->memory)
            input->is_bound = false;
    }
    for (size_t index = 0; index < model->graph->output_count; index++)
        if (executor->wiring.states[index].storage)
            gx_storage_leave_device(executor->wiring.states[index].storage, device);
    executor->launch_times = (gx_table){0};
}

gx_status gx_executor_recover(gx_executor *executor, gx_error *error) {
    for (size_t index = 0; index < executor->devices.count; index++) {
        gx_device_context *device = &executor->devices.items[index];
        if (!device->info->is_lost)
            continue;
        if (device->info->is_adopted)
            return gx_fail(error, GX_DEVICE_LOST,
                           "the application's device was lost; open an executor on a new one");
        gx_device *handle = NULL;
        gx_status status = gx_device_open_again(device, executor->device_options, &handle, error);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "the lost device of %s cannot be replaced",
                                   device->backend->name);
        leave_device(executor, device);
        gx_device_replace(device, handle);
    }
    return GX_OK;
}
