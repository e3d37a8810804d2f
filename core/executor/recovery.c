/* Going on after a device was lost. Plans and weights are made again when they are next needed;
 * a state that was only there is gone. */
#include "core/executor/executor.h"

static void leave_lane(gx_executor *executor, gx_lane *lane) {
    const gx_model *model = executor->model;
    gx_routine_free(executor, &executor->main);
    for (size_t node = 0; node < model->node_count; node++)
        if (executor->bodies[node])
            gx_routine_free(executor, executor->bodies[node]);
    for (size_t index = 0; index < model->graph->input_count; index++) {
        gx_input *input = &executor->inputs[index];
        gx_holder_leave_lane(input->holder, lane);
        input->is_kept = false;
        if (input->tensor.memory != GX_MEMORY_HOST && input->tensor.memory == lane->info->memory)
            input->is_bound = false;
    }
    for (size_t index = 0; index < model->graph->output_count; index++) {
        executor->outputs[index].result = NULL;
        if (executor->outputs[index].state)
            gx_holder_leave_lane(executor->outputs[index].state, lane);
    }
    executor->launch_times = (gx_table){0};
}

gx_status gx_executor_recover(gx_executor *executor, gx_error *error) {
    for (size_t index = 0; index < executor->lanes.count; index++) {
        gx_lane *lane = &executor->lanes.items[index];
        if (!lane->info->is_lost)
            continue;
        if (executor->options.webgpu_device && lane->backend->name == gx_webgpu_backend.name)
            return gx_fail(error, GX_DEVICE_LOST,
                           "the application's device was lost; open an executor on a new one");
        gx_device *device = NULL;
        gx_status status = gx_lane_open_device(lane, executor->device_options, &device, error);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "the lost device of %s cannot be replaced",
                                   lane->backend->name);
        leave_lane(executor, lane);
        gx_lane_replace_device(lane, device);
    }
    return GX_OK;
}
