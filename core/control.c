/* Loop, Scan and SequenceMap. The oracle's driver turns them on the host, and each turn runs the
 * body as a routine of its own. What the body captures stays wherever it is. */
#include "core/executor.h"

#include "backends/cpu_ref/control.h"

typedef struct control_run {
    const gx_invocation *outer;
    gx_algebra *algebra;
    gx_invocation body;
} control_run;

static gx_status lend_tensor(const gx_invocation *body, size_t slot, const gx_tensor *tensor,
                             gx_error *error) {
    gx_holder *holder = body->routine->arguments.holders[slot];
    body->frame->holders[slot] = holder;
    return gx_holder_borrow(holder, tensor, error);
}

static gx_status lend_captures(const control_run *run, gx_error *error) {
    const gx_task *task = run->body.caller;
    gx_routine *routine = run->body.routine;
    for (size_t capture = 0; capture < task->node->capture_count; capture++) {
        const gx_known *known = task->inputs[task->node->input_count + capture];
        size_t slot = routine->graph->input_count + capture;
        gx_tensor tensor;
        if (!known) {
            routine->frame.holders[slot] = NULL;
        } else if (gx_known_is_computed(known)) {
            routine->frame.holders[slot] = run->outer->frame->holders[known->cell->slot];
        } else {
            GX_TRY(gx_fact_tensor(run->algebra, &known->fact, &routine->arena, &tensor, error));
            GX_TRY(lend_tensor(&run->body, slot, &tensor, error));
        }
    }
    return GX_OK;
}

static gx_status run_body(void *context, const gx_graph *graph, const gx_tensor *inputs,
                          gx_tensor *outputs, gx_error *error) {
    const gx_invocation *body = context;
    for (size_t input = 0; input < graph->input_count; input++)
        GX_TRY(lend_tensor(body, input, &inputs[input], error));
    const gx_result *results = NULL;
    GX_TRY(gx_routine_run(body, &results, error));
    for (size_t output = 0; output < graph->output_count; output++) {
        gx_holder *holder = body->frame->holders[results[output].slot];
        GX_TRY(gx_holder_to_host(holder, error));
        outputs[output] = holder->tensor;
    }
    return GX_OK;
}

static gx_status drive(void *context, gx_error *error) {
    control_run *run = context;
    const gx_task *task = run->body.caller;
    gx_executor *executor = run->body.executor;
    gx_arena *arena = &run->body.routine->arena;
    const gx_tensor **inputs = GX_NEW_ARRAY(arena, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(arena, gx_tensor, task->node->output_count);
    GX_TRY(gx_task_gather(run->outer->frame, task, inputs, error));
    GX_TRY(gx_task_complete(run->algebra, task, inputs, arena, error));
    GX_TRY(lend_captures(run, error));
    gx_ref_call call = {task->node,        inputs, outputs, arena, executor->options.threads,
                        &executor->random, error};
    GX_TRY(gx_ref_run_control(&call, &(gx_ref_body){run_body, &run->body}));
    return gx_task_deliver(run->outer->frame, task, outputs, error);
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
    gx_arena_reset(&routine->arena);
    return gx_arena_guard(&routine->arena, drive, &run, error);
}
