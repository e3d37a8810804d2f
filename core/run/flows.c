/* The values that pass between the steps of a plan's report. */
#include "core/run/report.h"

typedef struct makers {
    const gx_device_context *device; /* NULL for the host */
    GX_ARRAY(size_t) steps;
} makers;

static void add_flows(gx_report *report, const makers *from, const gx_device_context *device,
                      gx_flow flow) {
    for (size_t index = 0; from && index < from->steps.count; index++) {
        flow.from = from->steps.items[index];
        flow.is_copy = from->device != device;
        if (flow.from != flow.to)
            GX_PUSH(&report->arena, report->flows, flow);
    }
}

static makers *made_by(gx_report *report, size_t step) {
    makers *made = GX_NEW(&report->arena, makers);
    GX_PUSH(&report->arena, made->steps, step);
    return made;
}

/* A value from outside the stage. What a body is given seems to come from its loop, and may be on
 * any device. */
static void add_outer_flow(const gx_invocation *call, gx_algebra *algebra,
                           const gx_value_info *info, const gx_device_context *device, size_t to,
                           const char *name) {
    gx_report *report = call->executor->report;
    gx_flow flow = {GX_PORT, to, name, gx_fact_bytes(algebra, &info->fact), device != NULL};
    if (info->runtime->producer)
        add_flows(report, gx_table_get_by_address(&report->makers, info->runtime), device, flow);
    else if (call->caller)
        add_flows(report, gx_table_get_by_address(&report->makers, call->caller), NULL, flow);
    else
        GX_PUSH(&report->arena, report->flows, flow);
}

static void add_task_flows(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                           size_t step) {
    gx_report *report = call->executor->report;
    for (size_t input = 0; input < task->input_count; input++)
        if (gx_task_runtime_input(task, input))
            add_outer_flow(call, algebra, task->inputs[input], NULL, step,
                           task->inputs[input]->value->name);
    makers *made = made_by(report, step);
    gx_table_put_by_address(&report->makers, &report->arena, task, made);
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            gx_table_put_by_address(&report->makers, &report->arena, task->outputs[output]->runtime,
                                    made);
}

typedef struct buffer_origin {
    const gx_value_info *outer; /* of one of the stage's inputs */
    makers written;
} buffer_origin;

static void note_read(void *context, const gx_expr *expr) {
    bool *is_read = context;
    if (expr->op == GX_EXPR_READ)
        is_read[expr->slot] = true;
}

/* A kernel may read one part of a concatenation's buffer, and write another. */
static void add_kernel_flows(const gx_invocation *call, const gx_stage *stage,
                             const gx_kernel *kernel, buffer_origin *origins, size_t step) {
    gx_report *report = call->executor->report;
    gx_algebra *algebra = stage->segment->tree->algebra;
    bool *is_read = GX_NEW_ARRAY(&report->arena, bool, kernel->slot_count);
    gx_kernel_visit(algebra, kernel, note_read, is_read);
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        const gx_buffer *buffer = kernel->slots[slot].buffer;
        buffer_origin *origin = &origins[buffer->id];
        const gx_value *value = buffer->prim ? buffer->prim->value : NULL;
        if (is_read[slot] || !kernel->slots[slot].is_written)
            add_flows(
                report, &origin->written, stage->device,
                (gx_flow){0, step, value ? value->name : "", gx_buffer_bytes(algebra, buffer)});
        if (kernel->slots[slot].is_written) {
            origin->written.device = stage->device;
            GX_PUSH(&report->arena, origin->written.steps, step);
        } else if (origin->outer) {
            add_outer_flow(call, algebra, origin->outer, stage->device, step,
                           origin->outer->value->name);
        }
    }
}

void gx_report_stage_flows(const gx_invocation *call, const gx_stage *stage, size_t first_step) {
    gx_report *report = call->executor->report;
    const gx_schedule *schedule = &stage->schedule;
    for (size_t index = 0; !stage->device && index < stage->tasks.count; index++)
        add_task_flows(call, stage->segment->tree->algebra, stage->tasks.items[index],
                       first_step + index);
    buffer_origin *origins = GX_NEW_ARRAY(&report->arena, buffer_origin, schedule->buffer_count);
    const gx_stage_io *ios = stage->ios.items;
    for (size_t index = 0; index < stage->input_count; index++)
        origins[ios[index].buffer->id].outer = ios[index].info;
    for (size_t index = 0; index < gx_stage_launch_count(stage); index++)
        add_kernel_flows(call, stage, &schedule->kernels[schedule->setup_count + index], origins,
                         first_step + index);
    for (size_t index = stage->input_count; index < stage->ios.count; index++)
        gx_table_put_by_address(&report->makers, &report->arena, ios[index].info->runtime,
                                &origins[ios[index].buffer->id].written);
}

void gx_report_result_flows(const gx_invocation *call, const gx_segment *segment) {
    const gx_graph *graph = call->plans->graph;
    for (size_t output = 0; segment->results && !call->caller && output < graph->output_count;
         output++) {
        const gx_value_info *info = segment->results[output].info;
        if (gx_value_is_computed(info) && info->runtime->producer)
            add_outer_flow(call, segment->tree->algebra, info, NULL, GX_PORT,
                           graph->output_ports[output].name);
    }
}
