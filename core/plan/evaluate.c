#include "core/plan/evaluate.h"

#include "core/plan/layout.h"

#include <string.h>

static void current_shape(gx_algebra *algebra, const gx_fact *fact, int64_t *shape) {
    for (size_t axis = 0; axis < fact->rank; axis++)
        shape[axis] = gx_dim_value(algebra, fact->shape[axis]);
}

size_t gx_fact_bytes(gx_algebra *algebra, const gx_fact *fact) {
    if (fact->is_open)
        return 0;
    int64_t shape[GX_MAX_RANK];
    current_shape(algebra, fact, shape);
    size_t bytes = 0;
    return gx_tensor_measure(fact->type, fact->rank, shape, &bytes, NULL) == GX_OK ? bytes : 0;
}

gx_status gx_storage_reshape_to_fact(gx_tensor_storage *storage, gx_algebra *algebra,
                                     const gx_fact *fact, gx_error *error) {
    int64_t shape[GX_MAX_RANK];
    current_shape(algebra, fact, shape);
    return gx_storage_reshape(storage, fact->type, fact->rank, shape, error);
}

static gx_status make_tensor(gx_algebra *algebra, const gx_fact *fact, gx_arena *arena,
                             gx_tensor *out, gx_error *error) {
    int64_t shape[GX_MAX_RANK];
    current_shape(algebra, fact, shape);
    return gx_tensor_make(arena, fact->type, fact->rank, shape, out, error);
}

void gx_fact_write_elements(gx_algebra *algebra, const gx_fact *fact, const gx_tensor *tensor) {
    int64_t count = gx_tensor_count(tensor);
    for (int64_t index = 0; index < count; index++)
        gx_element_set_integer(tensor->type, tensor->data, index,
                               gx_dim_value(algebra, fact->elements[index]));
}

gx_status gx_fact_tensor(gx_algebra *algebra, const gx_fact *fact, gx_arena *arena, gx_tensor *out,
                         gx_error *error) {
    if (fact->data) {
        *out = *fact->data;
    } else if (fact->elements) {
        GX_TRY(make_tensor(algebra, fact, arena, out, error));
        gx_fact_write_elements(algebra, fact, out);
    } else {
        int64_t *shape = GX_NEW_ARRAY(arena, int64_t, fact->rank);
        current_shape(algebra, fact, shape);
        *out = (gx_tensor){.type = fact->type, .rank = fact->rank, .shape = shape};
    }
    return GX_OK;
}

gx_status gx_task_gather(const gx_frame *frame, const gx_task *task, const gx_tensor **inputs,
                         gx_error *error) {
    for (size_t input = 0; input < task->node->input_count; input++) {
        const gx_runtime_value *runtime = gx_task_runtime_input(task, input);
        if (!runtime || inputs[input])
            continue;
        GX_TRY(gx_storage_to_host(frame->storages[runtime->slot], error));
        inputs[input] = &frame->storages[runtime->slot]->tensor;
    }
    return GX_OK;
}

gx_status gx_task_complete(gx_algebra *algebra, const gx_task *task, const gx_tensor **inputs,
                           gx_arena *arena, gx_error *error) {
    for (size_t input = 0; input < task->node->input_count; input++) {
        if (inputs[input] || !task->inputs[input])
            continue;
        gx_tensor *tensor = GX_NEW(arena, gx_tensor);
        GX_TRY(gx_fact_tensor(algebra, &task->inputs[input]->fact, arena, tensor, error));
        inputs[input] = tensor;
    }
    return GX_OK;
}

typedef struct task_tensors {
    gx_algebra *algebra;
    const gx_task *task;
    const gx_tensor **inputs;
    gx_tensor *outputs;
    gx_arena *arena;
} task_tensors;

static gx_status make_missing(void *context, gx_error *error) {
    const task_tensors *own = context;
    const gx_task *task = own->task;
    GX_TRY(gx_task_complete(own->algebra, task, own->inputs, own->arena, error));
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output] && !task->facts[output].is_open && !own->outputs[output].data)
            GX_TRY(make_tensor(own->algebra, &task->facts[output], own->arena,
                               &own->outputs[output], error));
    return GX_OK;
}

static gx_status blame_unless_ok(const gx_task *task, gx_status status, gx_error *error) {
    return status == GX_OK ? GX_OK : gx_node_blame(task->node, status, error);
}

gx_status gx_task_evaluate(gx_plan_context *context, gx_algebra *algebra, const gx_task *task,
                           const gx_tensor **inputs, gx_tensor *outputs, gx_arena *arena,
                           gx_error *error) {
    const gx_node *node = task->node;
    if (!task->loop) {
        gx_fail(error, GX_UNSUPPORTED, "%s has no loop for this operator", GX_ORACLE_NAME);
        return gx_node_blame(node, GX_UNSUPPORTED, error);
    }
    task_tensors own = {algebra, task, inputs, outputs, arena};
    GX_TRY(blame_unless_ok(task, gx_arena_guard(arena, make_missing, &own, error), error));
    if (task->offered.plugin) {
        gx_status status = gx_plugin_run(task->offered.plugin, node, inputs, outputs,
                                         context->options->threads, arena, error);
        return blame_unless_ok(task, status, error);
    }
    gx_ref_call call = {node,           inputs, outputs,       arena, context->options->threads,
                        context->draws, error,  context->watch};
    return gx_ref_run_node(task->loop, &call);
}

gx_status gx_task_deliver(const gx_frame *frame, const gx_task *task, const gx_tensor *outputs,
                          gx_error *error) {
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_value_info *info = task->outputs[output];
        if (!info || !info->runtime || !info->runtime->has_slot)
            continue;
        gx_tensor_storage *storage = frame->storages[info->runtime->slot];
        if (outputs[output].shape != storage->shape || outputs[output].data != storage->buffer)
            GX_TRY(
                blame_unless_ok(task, gx_storage_assign(storage, &outputs[output], error), error));
    }
    return GX_OK;
}

typedef struct host_run {
    gx_plan_context *context;
    gx_algebra *algebra;
    const gx_task *task;
    const gx_frame *frame;
    gx_arena *arena;
} host_run;

static gx_status make_output_in_slot(const host_run *run, size_t output, gx_tensor *out,
                                     gx_error *error) {
    gx_tensor_storage *storage = run->frame->storages[run->task->outputs[output]->runtime->slot];
    GX_TRY(gx_storage_reshape_to_fact(storage, run->algebra, &run->task->facts[output], error));
    GX_TRY(gx_storage_place_on_host(storage, error));
    unsigned char *bytes = storage->buffer;
    if (run->context->poisons)
        memset(bytes, GX_POISON_BYTE, storage->bytes);
    /* Packed elements may not fill their last byte. */
    if (storage->bytes > 0 && gx_dtype_bits(storage->tensor.type) < 8)
        bytes[storage->bytes - 1] = 0;
    *out = storage->tensor;
    return GX_OK;
}

static gx_status run_task(void *context, gx_error *error) {
    const host_run *run = context;
    const gx_task *task = run->task;
    const gx_tensor **inputs = GX_NEW_ARRAY(run->arena, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(run->arena, gx_tensor, task->node->output_count);
    GX_TRY(gx_task_gather(run->frame, task, inputs, error));
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_fact *fact = &task->facts[output];
        if (task->outputs[output] && !fact->is_open && gx_dtype_is_flat(fact->type))
            GX_TRY(blame_unless_ok(task, make_output_in_slot(run, output, &outputs[output], error),
                                   error));
    }
    GX_TRY(gx_task_evaluate(run->context, run->algebra, task, inputs, outputs, run->arena, error));
    return gx_task_deliver(run->frame, task, outputs, error);
}

gx_status gx_task_evaluate_in_frame(gx_plan_context *context, gx_algebra *algebra,
                                    const gx_task *task, const gx_frame *frame, gx_error *error) {
    host_run run = {context, algebra, task, frame, &context->scratch};
    gx_arena_reset(run.arena);
    return gx_arena_guard(run.arena, run_task, &run, error);
}
