#include "core/run/host.h"

#include "core/plan/evaluate.h"

gx_status gx_task_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                      gx_error *error) {
    if (gx_task_is_control(task))
        return gx_control_run(call, algebra, task, error);
    if (task->routine)
        return gx_routine_run(call, algebra, task, error);
    return gx_task_evaluate_in_frame(&call->executor->planning, algebra, task, call->frame, error);
}

typedef struct emulation {
    const gx_invocation *call;
    gx_algebra *algebra;
    const gx_stage *stage;
    gx_arena *arena;
} emulation;

/* `made` has the tensor of each value that the stage has computed so far. */
static gx_status emulate_task(const emulation *run, const gx_task *task, gx_table *made,
                              gx_error *error) {
    const gx_tensor **inputs = GX_NEW_ARRAY(run->arena, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(run->arena, gx_tensor, task->node->output_count);
    for (size_t input = 0; input < task->input_count; input++)
        inputs[input] = gx_table_get_by_address(made, task->inputs[input]);
    GX_TRY(gx_task_gather(run->call->frame, task, inputs, error));
    GX_TRY(gx_task_evaluate(&run->call->executor->planning, run->algebra, task, inputs, outputs,
                            run->arena, error));
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            gx_table_put_by_address(made, run->arena, task->outputs[output], &outputs[output]);
    return gx_task_deliver(run->call->frame, task, outputs, error);
}

static gx_status emulate_stage(void *context, gx_error *error) {
    const emulation *run = context;
    const gx_stage *stage = run->stage;
    gx_table made = {0};
    for (size_t index = 0; index < stage->deferred.count; index++)
        GX_TRY(emulate_task(run, stage->deferred.items[index], &made, error));
    for (size_t index = 0; index < stage->tasks.count; index++)
        GX_TRY(emulate_task(run, stage->tasks.items[index], &made, error));
    return GX_OK;
}

gx_status gx_stage_emulate(const gx_invocation *call, const gx_stage *stage, gx_error *error) {
    GX_TRY(gx_external_fetch_all(&call->executor->model->external, error));
    gx_arena arena;
    gx_arena_init(&arena, call->executor->devices.allocator);
    emulation run = {call, stage->segment->tree->algebra, stage, &arena};
    gx_status status = gx_arena_guard(&arena, emulate_stage, &run, error);
    gx_arena_free(&arena);
    return status;
}

gx_status gx_result_copy(const gx_invocation *call, gx_algebra *algebra, const gx_result *result,
                         gx_error *error) {
    gx_tensor_storage *const *storages = call->frame->storages;
    gx_tensor_storage *storage = storages[result->slot];
    const gx_value_info *info = result->info;
    if (gx_value_is_computed(info))
        return gx_storage_copy(storage, storages[info->runtime->slot], error);
    if (info->fact.data)
        return gx_storage_assign(storage, info->fact.data, error);
    GX_TRY(gx_storage_reshape_to_fact(storage, algebra, &info->fact, error));
    GX_TRY(gx_storage_place_on_host(storage, error));
    gx_fact_write_elements(algebra, &info->fact, &storage->tensor);
    return GX_OK;
}
