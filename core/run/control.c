/* Loop, Scan and SequenceMap. The oracle's driver turns them on the host, and each turn runs the
 * body by plans of its own. What the body captures, and the state that it carries from turn to
 * turn, stay on their devices: the driver sees empty optionals in the place of that state. */
#include "backends/cpu_ref/control.h"
#include "core/plan/evaluate.h"
#include "core/run/host.h"

typedef struct control_run {
    const gx_invocation *outer;
    gx_algebra *algebra;
    gx_invocation body;
    size_t first_state_output; /* of the body */
} control_run;

static const gx_tensor nothing = {GX_NONE};

/* State has the same position among the node's inputs as among the body's. Opset 8 scans each row
 * of a batch afresh, which is left to the driver. So is a node that it will refuse. */
static void find_state(control_run *run) {
    const gx_task *task = run->body.caller;
    const gx_node *node = task->node;
    gx_plan_cache *plans = run->body.plans;
    int64_t count = 0;
    if (gx_node_is(node, "Loop")) {
        plans->body.carried.first = 2;
        run->first_state_output = 1;
        count = (int64_t)node->input_count - 2;
    } else if (gx_node_is(node, "Scan") && node->opset >= 9) {
        int64_t scanned = gx_node_int(node, "num_scan_inputs", 0);
        count = scanned > 0 ? (int64_t)node->input_count - scanned : 0;
    }
    bool is_sound = count > 0 && plans->graph->input_count == node->input_count;
    for (int64_t state = 0; is_sound && state < count; state++)
        is_sound = task->inputs[plans->body.carried.first + (size_t)state] != NULL;
    plans->body.carried.count = is_sound ? (size_t)count : 0;
}

static gx_status lend_tensor(gx_plan_cache *plans, size_t slot, const gx_tensor *tensor,
                             gx_error *error) {
    plans->frame.storages[slot] = plans->body.arguments.storages[slot];
    return gx_storage_borrow(plans->frame.storages[slot], tensor, error);
}

static gx_status lend_value(const control_run *run, size_t slot, const gx_value_info *info,
                            gx_error *error) {
    gx_plan_cache *plans = run->body.plans;
    if (!info || gx_value_is_computed(info)) {
        plans->frame.storages[slot] =
            info ? run->outer->frame->storages[info->runtime->slot] : NULL;
        return GX_OK;
    }
    gx_tensor tensor;
    GX_TRY(gx_fact_tensor(run->algebra, &info->fact, &plans->body.arena, &tensor, error));
    return lend_tensor(plans, slot, &tensor, error);
}

static gx_status lend_state_and_captures(const control_run *run, const gx_tensor **inputs,
                                         gx_error *error) {
    const gx_task *task = run->body.caller;
    const gx_plan_cache *plans = run->body.plans;
    for (size_t input = 0; input < task->node->input_count; input++) {
        if (!gx_is_carried(plans->body.carried, input))
            continue;
        GX_TRY(lend_value(run, input, task->inputs[input], error));
        inputs[input] = &nothing;
    }
    for (size_t capture = 0; capture < task->node->capture_count; capture++)
        GX_TRY(lend_value(run, plans->graph->input_count + capture,
                          task->inputs[task->node->input_count + capture], error));
    return GX_OK;
}

/* Makes a result the next turn's input by trading storages with the one before. */
static void carry(gx_plan_cache *plans, size_t input, size_t result_slot) {
    gx_tensor_storage *result = plans->frame.storages[result_slot];
    plans->frame.storages[result_slot] = plans->body.arguments.storages[input];
    plans->body.arguments.storages[input] = result;
    plans->frame.storages[input] = result;
}

static gx_status run_body(void *context, const gx_graph *graph, const gx_tensor *inputs,
                          gx_tensor *outputs, gx_error *error) {
    const control_run *run = context;
    gx_plan_cache *plans = run->body.plans;
    for (size_t input = 0; input < graph->input_count; input++)
        if (!gx_is_carried(plans->body.carried, input))
            GX_TRY(lend_tensor(plans, input, &inputs[input], error));
    const gx_result *results = NULL;
    GX_TRY(gx_invocation_run(&run->body, &results, error));
    for (size_t output = 0; output < graph->output_count; output++) {
        size_t input = plans->body.carried.first + output - run->first_state_output;
        if (gx_is_carried(plans->body.carried, input)) {
            carry(plans, input, results[output].slot);
            outputs[output] = nothing;
        } else {
            gx_tensor_storage *storage = plans->frame.storages[results[output].slot];
            GX_TRY(gx_storage_to_host(storage, error));
            outputs[output] = storage->tensor;
        }
    }
    return GX_OK;
}

static gx_status deliver(const control_run *run, const gx_tensor *outputs, gx_error *error) {
    const gx_task *task = run->body.caller;
    const gx_plan_cache *plans = run->body.plans;
    for (size_t output = 0; output < task->node->output_count; output++) {
        if (!task->outputs[output])
            continue;
        gx_tensor_storage *storage =
            run->outer->frame->storages[task->outputs[output]->runtime->slot];
        size_t input = plans->body.carried.first + output;
        GX_TRY(gx_is_carried(plans->body.carried, input)
                   ? gx_storage_copy(storage, plans->frame.storages[input], error)
                   : gx_storage_assign(storage, &outputs[output], error));
    }
    return GX_OK;
}

/* What gx_ref_body says of the state and the captures, once they have been lent. */
static const gx_tensor *describe_reads(const control_run *run) {
    const gx_node *node = run->body.caller->node;
    gx_plan_cache *plans = run->body.plans;
    gx_tensor *reads = GX_NEW_ARRAY(&plans->body.arena, gx_tensor, gx_node_read_count(node));
    for (size_t index = 0; index < gx_node_read_count(node); index++) {
        bool is_capture = index >= node->input_count;
        if (!is_capture && !gx_is_carried(plans->body.carried, index))
            continue;
        size_t slot = is_capture ? plans->graph->input_count + index - node->input_count : index;
        if (plans->frame.storages[slot])
            reads[index] = plans->frame.storages[slot]->tensor;
    }
    return reads;
}

static gx_status drive(void *context, gx_error *error) {
    control_run *run = context;
    const gx_task *task = run->body.caller;
    gx_executor *executor = run->body.executor;
    gx_plan_cache *plans = run->body.plans;
    gx_arena *arena = &plans->body.arena;
    const gx_tensor **inputs = GX_NEW_ARRAY(arena, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(arena, gx_tensor, task->node->output_count);
    GX_TRY(lend_state_and_captures(run, inputs, error));
    GX_TRY(gx_task_gather(run->outer->frame, task, inputs, error));
    GX_TRY(gx_task_complete(run->algebra, task, inputs, arena, error));
    gx_ref_call call = {
        task->node, inputs, outputs, arena, executor->options.threads, executor->planning.draws,
        error};
    gx_ref_body body = {run_body, run, describe_reads(run), plans->body.turn_arenas};
    GX_TRY(gx_ref_run_control(&call, &body));
    return deliver(run, outputs, error);
}

gx_status gx_control_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error) {
    gx_plan_cache *plans = call->executor->bodies[task->node->id];
    if (!plans) {
        gx_fail(error, GX_INVALID_MODEL, "the attribute 'body' is missing");
        return gx_node_blame(task->node, GX_INVALID_MODEL, error);
    }
    GX_TRY(gx_frame_reserve(&plans->frame, plans->frame.input_count, error));
    GX_TRY(gx_frame_reserve(&plans->body.arguments, plans->frame.input_count, error));
    control_run run = {call, algebra, {call->executor, plans, &plans->frame, task}};
    find_state(&run);
    gx_arena_reset(&plans->body.arena);
    return gx_arena_guard(&plans->body.arena, drive, &run, error);
}
