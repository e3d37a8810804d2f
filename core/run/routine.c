/* Running a task with its backend's routine. The backend's blocks are host memory, so what passes
 * between its stages and its routines is not copied. */
#include "core/run/host.h"

#include "core/device/buckets.h"
#include "core/plan/evaluate.h"
#include "core/run/stage.h"

#include <string.h>

typedef struct routine_run {
    const gx_task *task;
    const gx_invocation *invocation;
    gx_algebra *algebra;
    gx_device_context *device;
    bool poisons;
    gx_routine_call call;
} routine_run;

static gx_tensor in_block(const routine_run *run, const gx_tensor_storage *storage) {
    const gx_device_context *device = run->device;
    gx_tensor tensor = storage->tensor;
    tensor.data = device->backend->address(device->handle, storage->copies[device->index].span);
    return tensor;
}

static gx_status gather_inputs(routine_run *run, gx_error *error) {
    const gx_task *task = run->task;
    gx_arena *scratch = run->call.scratch;
    const gx_tensor **inputs = GX_NEW_ARRAY(scratch, const gx_tensor *, task->input_count);
    for (size_t input = 0; input < task->input_count; input++) {
        const gx_runtime_value *runtime = gx_task_runtime_input(task, input);
        const gx_tensor_storage *storage =
            runtime ? run->invocation->frame->storages[runtime->slot] : NULL;
        if (!storage || storage->is_on_host || !storage->copies[run->device->index].span.block)
            continue;
        gx_tensor tensor = in_block(run, storage);
        inputs[input] = gx_arena_copy(scratch, &tensor, 1, sizeof tensor);
    }
    run->call.inputs = inputs;
    GX_TRY(gx_task_gather(run->invocation->frame, task, inputs, error));
    return gx_task_complete(run->algebra, task, inputs, scratch, error);
}

static gx_tensor_storage *storage_of(const routine_run *run, size_t output) {
    return run->invocation->frame->storages[run->task->outputs[output]->runtime->slot];
}

/* For an output whose shape the rule gave. */
static gx_status make_output(const routine_run *run, size_t output, gx_error *error) {
    gx_tensor_storage *storage = storage_of(run, output);
    gx_tensor *out = &run->call.outputs[output];
    GX_TRY(gx_storage_reshape_to_fact(storage, run->algebra, &run->task->facts[output], error));
    gx_tensor wanted = storage->tensor;
    if (!gx_dtype_is_flat(wanted.type))
        return gx_tensor_make(output == 0 ? run->call.home : run->call.scratch, wanted.type,
                              wanted.rank, wanted.shape, out, error);
    uint64_t capacity = (uint64_t)gx_bucket_high((int64_t)storage->bytes);
    if (gx_take_offer(run->invocation, run->task->segment, run->task->outputs[output], storage)) {
        *out = storage->tensor;
    } else {
        GX_TRY(gx_storage_place_on_device(storage, run->device, capacity, error));
        *out = in_block(run, storage);
    }
    if (run->poisons)
        memset(out->data, GX_POISON_BYTE, storage->bytes);
    /* Packed elements may not fill their last byte. */
    if (storage->bytes > 0 && gx_dtype_bits(wanted.type) < 8)
        ((unsigned char *)out->data)[storage->bytes - 1] = 0;
    return GX_OK;
}

static gx_status deliver_output(const routine_run *run, size_t output, gx_error *error) {
    const gx_tensor *made = &run->call.outputs[output];
    bool is_flat = gx_dtype_is_flat(made->type);
    if (is_flat && !run->task->facts[output].is_open)
        return GX_OK;
    return output == 0 && !is_flat ? gx_storage_borrow(storage_of(run, output), made, error)
                                   : gx_storage_assign(storage_of(run, output), made, error);
}

static gx_status run_guarded(void *context, gx_error *error) {
    routine_run *run = context;
    const gx_task *task = run->task;
    size_t count = task->node->output_count;
    GX_TRY(gather_inputs(run, error));
    run->call.outputs = GX_NEW_ARRAY(run->call.scratch, gx_tensor, count);
    bool has_work = false;
    for (size_t output = 0; output < count; output++) {
        if (!task->outputs[output])
            continue;
        if (!task->facts[output].is_open)
            GX_TRY(make_output(run, output, error));
        has_work |= task->facts[output].is_open || gx_tensor_count(&run->call.outputs[output]) > 0;
    }
    if (has_work)
        GX_TRY(task->routine->run(&run->call));
    for (size_t output = 0; output < count; output++)
        if (task->outputs[output])
            GX_TRY(deliver_output(run, output, error));
    return GX_OK;
}

gx_status gx_routine_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error) {
    gx_plan_context *context = &call->executor->planning;
    gx_device_context *device = &context->devices->items[task->device];
    gx_arena *scratch = &context->scratch;
    routine_run run = {task,
                       call,
                       algebra,
                       device,
                       context->poisons,
                       {device->handle, task->node, task->tables, .scratch = scratch,
                        .draws = context->draws, .error = error}};
    run.call.home = task->outputs[0] ? &storage_of(&run, 0)->arena : scratch;
    gx_arena_reset(scratch);
    gx_arena_reset(run.call.home);
    gx_status status = gx_arena_guard_both(scratch, run.call.home, run_guarded, &run, error);
    return status == GX_OK ? GX_OK : gx_node_blame(task->node, status, error);
}
