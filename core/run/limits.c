/* What lets an application bound an executor: cancelling a run, and giving memory back. */
#include "core/run/executor.h"

void gx_executor_cancel(gx_executor *executor) {
    if (executor)
        executor->watch.is_cancelled = true;
}

static void trim_device(gx_executor *executor, gx_device_context *device) {
    for (size_t index = 0; index < executor->model->graph->input_count; index++)
        if (!executor->inputs[index].is_kept)
            gx_storage_leave_device(executor->inputs[index].storage, device);
    gx_device_trim(device);
}

void gx_executor_trim(gx_executor *executor) {
    if (!executor)
        return;
    gx_executor_drop_started(executor);
    gx_executor_forget_results(executor);
    for (size_t index = 0; index < executor->devices.count; index++)
        trim_device(executor, &executor->devices.items[index]);
    gx_executor_visit_plan_caches(executor, gx_plan_cache_trim);
    gx_arena_free(&executor->planning.scratch);
}
