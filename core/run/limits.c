/* What lets an application bound an executor: cancelling, its time limit, and its memory. */
#include "core/run/executor.h"

void gx_executor_cancel(gx_executor *executor) {
    if (executor)
        executor->watch.is_cancelled = true;
}

void gx_limits_begin(gx_executor *executor) {
    gx_watch_start(&executor->watch, executor->options.time_limit_ms);
}

gx_status gx_limits_check(const gx_executor *executor, gx_error *error) {
    return gx_watch_check(&executor->watch, error);
}

static void empty_frame(gx_frame *frame) {
    for (size_t slot = frame->input_count; slot < frame->count; slot++)
        gx_storage_empty(frame->storages[slot]);
}

static void trim_plans(gx_plan_cache *plans) {
    empty_frame(&plans->frame);
    empty_frame(&plans->arguments);
    gx_arena_free(&plans->arena);
    for (size_t turn = 0; turn < GX_COUNT(plans->turn_arenas); turn++)
        gx_arena_free(&plans->turn_arenas[turn]);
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
    const gx_model *model = executor->model;
    for (size_t index = 0; index < model->graph->output_count; index++)
        executor->outputs[index].result = NULL;
    for (size_t index = 0; index < executor->devices.count; index++)
        trim_device(executor, &executor->devices.items[index]);
    trim_plans(&executor->main);
    for (size_t node = 0; node < model->node_count; node++)
        if (executor->bodies[node])
            trim_plans(executor->bodies[node]);
    gx_arena_free(&executor->scratch);
}
