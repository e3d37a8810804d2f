/* gx_executor_plan(): a dry run, which reports each segment that it reaches. */
#include "core/run/report.h"

#include <math.h>

typedef struct reporting {
    const gx_invocation *call;
    const gx_segment *segment;
    gx_report *report;
    gx_device_set *devices;
} reporting;

static const char *device_name(const gx_device_set *devices, size_t device) {
    return device < devices->count ? devices->items[device].backend->name : GX_ORACLE_NAME;
}

static const char *runner_name(const gx_device_set *devices, const gx_task *task, size_t device) {
    return task->offered.plugin ? task->offered.plugin->name : device_name(devices, device);
}

static void list_declines(const reporting *context, const gx_task *task, size_t device_count,
                          gx_placement *placement) {
    gx_arena *arena = &context->report->arena;
    size_t first = task->offered.decline_count;
    gx_decline *declines = GX_NEW_ARRAY(arena, gx_decline, first + device_count);
    for (size_t index = 0; index < first + device_count; index++) {
        declines[index] = index < first ? task->offered.declines[index]
                                        : (gx_decline){device_name(context->devices, index - first),
                                                       task->declines[index - first]};
        declines[index].reason = gx_arena_printf(arena, "%s", declines[index].reason);
    }
    placement->decline_count = first + device_count;
    placement->declines = declines;
}

/* A node of the file that stands for many, such as a function, shows its worst placement. */
static void place_node(const reporting *context, const gx_task *task, size_t device) {
    gx_placed_node *node = &context->report->nodes[task->node->file_index];
    size_t declined = task->offered.plugin ? 0 : device;
    if (node->computes && (node->devices_declined >= declined || gx_task_belongs_on_host(task)))
        return;
    node->placement.backend = runner_name(context->devices, task, device);
    if (gx_task_belongs_on_host(task))
        return;
    list_declines(context, task, declined, &node->placement);
    node->computes = true;
    node->devices_declined = declined;
    node->placement.is_fallback = declined > 0;
}

static gx_step *add_step(const reporting *context, const gx_stage *stage, const char *kind,
                         const gx_node *const *nodes, size_t node_count) {
    gx_report *report = context->report;
    size_t *positions = GX_NEW_ARRAY(&report->arena, size_t, node_count);
    gx_step step = {.stage = report->plan.stages,
                    .backend = stage->device ? stage->device->backend->name : GX_ORACLE_NAME,
                    .kind = kind,
                    .is_captured = gx_stage_is_captured(context->call->executor, stage),
                    .nodes = positions};
    for (size_t index = 0; index < node_count; index++)
        if (step.node_count == 0 || positions[step.node_count - 1] != nodes[index]->file_index)
            positions[step.node_count++] = nodes[index]->file_index;
    GX_PUSH(&report->arena, report->steps, step);
    report->plan.launches++;
    return &report->steps.items[report->steps.count - 1];
}

static void count_slot(const reporting *context, const gx_value_info *info) {
    gx_report *report = context->report;
    const uintptr_t key[] = {(uintptr_t)context->call->plans, info->runtime->slot};
    uint64_t *most = gx_table_get(&report->slot_bytes, key, sizeof key);
    if (!most) {
        most = GX_NEW(&report->arena, uint64_t);
        gx_table_put(&report->slot_bytes, &report->arena, key, sizeof key, most);
    }
    uint64_t bytes = gx_fact_bytes(context->segment->tree->algebra, &info->fact);
    if (bytes > *most) {
        report->plan.working_bytes += bytes - *most;
        *most = bytes;
    }
}

static void count_weights(gx_report *report, const gx_stage *stage) {
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_buffer *buffer = stage->schedule.buffers[index];
        gx_hash key = gx_hash_integer(buffer->identity, stage->device->index);
        if (!stage->is_weight[index] || gx_table_get(&report->weights, &key, sizeof key))
            continue;
        gx_table_put(&report->weights, &report->arena, &key, sizeof key, report);
        report->plan.weight_bytes += gx_buffer_bytes(stage->segment->tree->algebra, buffer);
    }
}

static gx_status report_device_stage(const reporting *context, gx_stage *stage, gx_error *error) {
    gx_report *report = context->report;
    gx_bucket *bucket = NULL;
    GX_TRY(gx_stage_find_bucket(context->call, stage, &bucket, error));
    const gx_layout *layout = &bucket->layout;
    uint64_t *working = &report->working_bytes[stage->device->index];
    if (layout->working_bytes > *working) {
        report->plan.working_bytes += layout->working_bytes - *working;
        *working = layout->working_bytes;
    }
    count_weights(report, stage);
    for (size_t index = 0; index < stage->input_count; index++)
        count_slot(context, stage->ios.items[index].info);
    for (size_t index = stage->schedule.setup_count; index < stage->schedule.kernel_count;
         index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        gx_step *step = add_step(context, stage, gx_kernel_kind_name(kernel->kind), kernel->nodes,
                                 kernel->node_count);
        if (stage->device->backend->describe)
            step->config = gx_arena_printf(
                &report->arena, "%s", stage->device->backend->describe(stage->programs[index]));
        if (stage->device->backend->choice)
            step->choice = stage->device->backend->choice(stage->programs[index]);
        step->microseconds = gx_step_microseconds(context->call->executor, kernel);
        if (context->call->executor->counts_work)
            step->work = gx_kernel_work(stage->segment->tree->algebra, kernel, &report->arena);
    }
    /* On a later device a constant may have been declined by none of the earlier ones. */
    for (size_t index = 0; stage->device->index == 0 && index < stage->deferred.count; index++)
        place_node(context, stage->deferred.items[index], 0);
    if (gx_stage_is_captured(context->call->executor, stage))
        report->plan.captured_stages++;
    return GX_OK;
}

static void report_task(const reporting *context, const gx_stage *stage, const gx_task *task) {
    place_node(context, task, task->device);
    if (!stage->device) {
        gx_step *step = add_step(context, stage, "node", &task->node, 1);
        step->backend = runner_name(context->devices, task, task->device);
        step->microseconds = gx_step_microseconds(context->call->executor, task);
        step->work = gx_task_work(stage->segment->tree->algebra, task);
    }
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output] && task->outputs[output]->runtime->has_slot)
            count_slot(context, task->outputs[output]);
}

static gx_status report_segment(void *data, gx_error *error) {
    const reporting *context = data;
    gx_report *report = context->report;
    gx_table_put_by_address(&report->segments, &report->arena, context->segment, report);
    for (size_t index = 0; index < context->segment->stages.count; index++) {
        gx_stage *stage = context->segment->stages.items[index];
        size_t first_step = report->steps.count;
        for (size_t task = 0; task < stage->tasks.count; task++)
            report_task(context, stage, stage->tasks.items[task]);
        if (stage->device)
            GX_TRY(report_device_stage(context, stage, error));
        gx_report_stage_flows(context->call, stage, first_step);
        report->plan.stages++;
    }
    gx_report_result_flows(context->call, context->segment);
    return GX_OK;
}

gx_status gx_report_segment(const gx_invocation *call, const gx_segment *segment, gx_error *error) {
    gx_report *report = call->executor->report;
    if (gx_table_get_by_address(&report->segments, segment))
        return GX_OK;
    reporting context = {call, segment, report, &call->executor->devices};
    return gx_arena_guard_both(&report->arena, &segment->tree->arena, report_segment, &context,
                               error);
}

static gx_status begin_report(void *context, gx_error *error) {
    (void)error;
    const gx_executor *executor = context;
    gx_report *report = executor->report;
    size_t count = executor->model->file_node_count;
    report->nodes = GX_NEW_ARRAY(&report->arena, gx_placed_node, count);
    const gx_placement **nodes = GX_NEW_ARRAY(&report->arena, const gx_placement *, count);
    for (size_t index = 0; index < count; index++) {
        const gx_file_node *node = &executor->model->file_nodes[index];
        report->nodes[index].placement = (gx_placement){node->name, node->op_type, "folded"};
        nodes[index] = &report->nodes[index].placement;
    }
    report->plan.node_count = count;
    report->plan.nodes = nodes;
    return GX_OK;
}

/* It has a frame of its own, so that the outputs of the last run stay as they are. */
static gx_status dry_run(gx_executor *executor, gx_error *error) {
    gx_frame frame = {&executor->devices, executor->main.frame.input_count};
    gx_invocation call = {executor, &executor->main, &frame};
    const gx_result *results = NULL;
    gx_draws draws = executor->planning.draws;
    executor->planning.draws = (gx_draws){0}; /* so that no seeded node advances */
    executor->is_dry_run = true;
    gx_status status = gx_inputs_lend(executor, &frame, error);
    if (status == GX_OK)
        status = gx_invocation_run(&call, &results, error);
    gx_status settled = gx_device_set_settle(&executor->devices, status == GX_OK ? error : NULL);
    executor->is_dry_run = false;
    executor->planning.draws = draws;
    gx_frame_clear(&frame);
    GX_TRY(status);
    GX_TRY(settled);
    return gx_watch_check(&executor->watch, error);
}

gx_status gx_executor_plan(gx_executor *executor, const gx_plan **out, gx_error *error) {
    if (!executor || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and `out` cannot be NULL");
    *out = NULL;
    gx_executor_drop_started(executor);
    gx_report_free(executor);
    gx_watch_start(&executor->watch, &executor->options);
    GX_TRY(gx_executor_recover(executor, error));
    gx_report *report = gx_allocate(executor->devices.allocator, 1, sizeof *report);
    if (!report)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    executor->report = report;
    gx_arena_init(&report->arena, executor->devices.allocator);
    gx_status status = gx_arena_guard(&report->arena, begin_report, executor, error);
    if (status == GX_OK)
        status = dry_run(executor, error);
    if (status != GX_OK) {
        gx_report_free(executor);
        return gx_meter_explain(&executor->meter, status, error);
    }
    for (size_t index = 0; index < report->plan.node_count; index++)
        if (report->nodes[index].placement.is_fallback)
            report->plan.fallback_count++;
    *out = &report->plan;
    return GX_OK;
}

static gx_status list_timings(void *context, gx_error *error) {
    (void)error;
    gx_report *report = context;
    const gx_timing **timings =
        GX_NEW_ARRAY(&report->arena, const gx_timing *, report->steps.count);
    for (size_t index = 0; index < report->steps.count; index++) {
        const gx_step *step = &report->steps.items[index];
        if (!step->microseconds)
            continue;
        gx_timing *timing = GX_NEW(&report->arena, gx_timing);
        *timing =
            (gx_timing){step->backend, step->node_count, step->nodes, fmax(*step->microseconds, 0)};
        timings[report->plan.timing_count++] = timing;
    }
    report->plan.timings = timings;
    return GX_OK;
}

/* A segment is reported before it runs, so one dry run takes the times and a second shows them. */
gx_status gx_executor_time(gx_executor *executor, const gx_plan **out, gx_error *error) {
    if (!executor || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and `out` cannot be NULL");
    executor->launch_times = (gx_table){0};
    executor->is_profiling = true;
    gx_status status = gx_executor_plan(executor, out, error);
    executor->is_profiling = false;
    GX_TRY(status);
    GX_TRY(gx_executor_plan(executor, out, error));
    status = gx_arena_guard(&executor->report->arena, list_timings, executor->report, error);
    if (status != GX_OK)
        *out = NULL;
    return gx_meter_explain(&executor->meter, status, error);
}

const gx_step *gx_executor_steps(const gx_executor *executor, size_t *count) {
    *count = executor->report ? executor->report->steps.count : 0;
    return executor->report ? executor->report->steps.items : NULL;
}

const gx_flow *gx_executor_flows(const gx_executor *executor, size_t *count) {
    *count = executor->report ? executor->report->flows.count : 0;
    return executor->report ? executor->report->flows.items : NULL;
}

void gx_report_free(gx_executor *executor) {
    if (!executor->report)
        return;
    gx_arena_free(&executor->report->arena);
    gx_release(executor->devices.allocator, executor->report);
    executor->report = NULL;
}
