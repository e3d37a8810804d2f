/* What lets an application bound an executor: cancelling, its time limit, and its memory. */
#include "core/executor/executor.h"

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
        gx_holder_empty(frame->holders[slot]);
}

static void trim_routine(gx_routine *routine) {
    empty_frame(&routine->frame);
    empty_frame(&routine->arguments);
    gx_arena_free(&routine->arena);
    for (size_t turn = 0; turn < GX_COUNT(routine->turn_arenas); turn++)
        gx_arena_free(&routine->turn_arenas[turn]);
}

static void trim_lane(gx_executor *executor, gx_lane *lane) {
    for (size_t index = 0; index < executor->model->graph->input_count; index++)
        if (!executor->inputs[index].is_kept)
            gx_holder_leave_lane(executor->inputs[index].holder, lane);
    gx_lane_trim(lane);
}

void gx_executor_trim(gx_executor *executor) {
    if (!executor)
        return;
    const gx_model *model = executor->model;
    for (size_t index = 0; index < model->graph->output_count; index++)
        executor->outputs[index].result = NULL;
    for (size_t index = 0; index < executor->lanes.count; index++)
        trim_lane(executor, &executor->lanes.items[index]);
    trim_routine(&executor->main);
    for (size_t node = 0; node < model->node_count; node++)
        if (executor->bodies[node])
            trim_routine(executor->bodies[node]);
    gx_arena_free(&executor->scratch);
}
