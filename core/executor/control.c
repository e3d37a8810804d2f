/* Loop, Scan and SequenceMap. The oracle's driver turns them on the host, and each turn runs the
 * body as a routine of its own. What the body captures, and the state that it carries from turn
 * to turn, stay on their devices: the driver sees empty optionals in the place of that state. */
#include "core/executor/executor.h"

#include "backends/cpu_ref/control.h"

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
    gx_routine *routine = run->body.routine;
    int64_t count = 0;
    if (gx_node_is(node, "Loop")) {
        routine->first_state = 2;
        run->first_state_output = 1;
        count = (int64_t)node->input_count - 2;
    } else if (gx_node_is(node, "Scan") && node->opset >= 9) {
        int64_t scanned = gx_node_int(node, "num_scan_inputs", 0);
        count = scanned > 0 ? (int64_t)node->input_count - scanned : 0;
    }
    bool is_sound = count > 0 && routine->graph->input_count == node->input_count;
    for (int64_t state = 0; is_sound && state < count; state++)
        is_sound = task->inputs[routine->first_state + (size_t)state] != NULL;
    routine->state_count = is_sound ? (size_t)count : 0;
}

static gx_status lend_tensor(gx_routine *routine, size_t slot, const gx_tensor *tensor,
                             gx_error *error) {
    routine->frame.holders[slot] = routine->arguments.holders[slot];
    return gx_holder_borrow(routine->frame.holders[slot], tensor, error);
}

static gx_status lend_value(const control_run *run, size_t slot, const gx_known *known,
                            gx_error *error) {
    gx_routine *routine = run->body.routine;
    if (!known || gx_known_is_computed(known)) {
        routine->frame.holders[slot] = known ? run->outer->frame->holders[known->cell->slot] : NULL;
        return GX_OK;
    }
    gx_tensor tensor;
    GX_TRY(gx_fact_tensor(run->algebra, &known->fact, &routine->arena, &tensor, error));
    return lend_tensor(routine, slot, &tensor, error);
}

static gx_status lend_state_and_captures(const control_run *run, const gx_tensor **inputs,
                                         gx_error *error) {
    const gx_task *task = run->body.caller;
    const gx_routine *routine = run->body.routine;
    for (size_t input = 0; input < task->node->input_count; input++) {
        if (!gx_routine_carries(routine, input))
            continue;
        GX_TRY(lend_value(run, input, task->inputs[input], error));
        inputs[input] = &nothing;
    }
    for (size_t capture = 0; capture < task->node->capture_count; capture++)
        GX_TRY(lend_value(run, routine->graph->input_count + capture,
                          task->inputs[task->node->input_count + capture], error));
    return GX_OK;
}

/* Makes a result the next turn's input by trading holders with the one before. */
static void carry(gx_routine *routine, size_t input, size_t result_slot) {
    gx_holder *result = routine->frame.holders[result_slot];
    routine->frame.holders[result_slot] = routine->arguments.holders[input];
    routine->arguments.holders[input] = result;
    routine->frame.holders[input] = result;
}

static gx_status run_body(void *context, const gx_graph *graph, const gx_tensor *inputs,
                          gx_tensor *outputs, gx_error *error) {
    const control_run *run = context;
    gx_routine *routine = run->body.routine;
    for (size_t input = 0; input < graph->input_count; input++)
        if (!gx_routine_carries(routine, input))
            GX_TRY(lend_tensor(routine, input, &inputs[input], error));
    const gx_result *results = NULL;
    GX_TRY(gx_routine_run(&run->body, &results, error));
    for (size_t output = 0; output < graph->output_count; output++) {
        size_t input = routine->first_state + output - run->first_state_output;
        if (gx_routine_carries(routine, input)) {
            carry(routine, input, results[output].slot);
            outputs[output] = nothing;
        } else {
            gx_holder *holder = routine->frame.holders[results[output].slot];
            GX_TRY(gx_holder_to_host(holder, error));
            outputs[output] = holder->tensor;
        }
    }
    return GX_OK;
}

static gx_status deliver(const control_run *run, const gx_tensor *outputs, gx_error *error) {
    const gx_task *task = run->body.caller;
    const gx_routine *routine = run->body.routine;
    for (size_t output = 0; output < task->node->output_count; output++) {
        if (!task->outputs[output])
            continue;
        gx_holder *holder = run->outer->frame->holders[task->outputs[output]->cell->slot];
        size_t input = routine->first_state + output;
        GX_TRY(gx_routine_carries(routine, input)
                   ? gx_holder_copy(holder, routine->frame.holders[input], error)
                   : gx_holder_assign(holder, &outputs[output], error));
    }
    return GX_OK;
}

static gx_status drive(void *context, gx_error *error) {
    control_run *run = context;
    const gx_task *task = run->body.caller;
    gx_executor *executor = run->body.executor;
    gx_routine *routine = run->body.routine;
    gx_arena *arena = &routine->arena;
    const gx_tensor **inputs = GX_NEW_ARRAY(arena, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(arena, gx_tensor, task->node->output_count);
    GX_TRY(lend_state_and_captures(run, inputs, error));
    GX_TRY(gx_task_gather(run->outer->frame, task, inputs, error));
    GX_TRY(gx_task_complete(run->algebra, task, inputs, arena, error));
    gx_ref_call call = {task->node,        inputs, outputs, arena, executor->options.threads,
                        &executor->random, error};
    GX_TRY(gx_ref_run_control(&call, &(gx_ref_body){run_body, run, routine->turn_arenas}));
    return deliver(run, outputs, error);
}

gx_status gx_control_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error) {
    gx_routine *routine = call->executor->bodies[task->node->id];
    if (!routine) {
        gx_fail(error, GX_INVALID_MODEL, "the attribute 'body' is missing");
        return gx_node_blame(task->node, GX_INVALID_MODEL, error);
    }
    GX_TRY(gx_frame_reserve(&routine->frame, routine->frame.input_count, error));
    GX_TRY(gx_frame_reserve(&routine->arguments, routine->frame.input_count, error));
    control_run run = {call, algebra, {call->executor, routine, &routine->frame, task}};
    find_state(&run);
    gx_arena_reset(&routine->arena);
    return gx_arena_guard(&routine->arena, drive, &run, error);
}
