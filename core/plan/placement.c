/* Where each task runs, and in which stage. */
#include "core/plan/planner.h"

/* An island of at most so many tasks, on tensors of at most so many elements, takes the host less
 * time than the two copies and the launch take a device. */
enum {
    MOST_ISLAND_TASKS = 8,
    MOST_ISLAND_ELEMENTS = 256,
    MOST_HOST_FEATURES = 1 << 15 /* that a tabular node is left to the host with */
};

static const char island_reason[] =
    "it is tiny and lies between nodes on the host, so copying would cost more than it saves";

static const char few_samples_reason[] = "the host scores so few samples sooner";

static bool is_made_here(const gx_planner *planner, const gx_runtime_value *runtime) {
    return runtime && runtime->producer && runtime->producer->segment == planner->segment;
}

/* ---- Choosing a device ---- */

static gx_status refuse_fallback(const gx_planner *planner, const gx_task *task) {
    gx_fail(planner->error, GX_UNSUPPORTED, "%s declines it, and fallback is off: %s",
            planner->context->devices->items[0].backend->name, task->declines[0]);
    return gx_node_blame(task->node, GX_UNSUPPORTED, planner->error);
}

static gx_status offer_to_plugins(gx_planner *planner, gx_task *task) {
    const gx_plugins *plugins = planner->context->model->plugins;
    const gx_node *node = task->node;
    if (!plugins || task->offered.declines || gx_task_belongs_on_host(task) ||
        !gx_task_reads_contents(task))
        return GX_OK;
    gx_dtype *types = GX_NEW_ARRAY(&planner->scratch, gx_dtype, node->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        types[input] = task->inputs[input] ? task->inputs[input]->fact.type : GX_NONE;
    gx_status status =
        gx_plugins_offer(plugins, node, types, planner->arena, &task->offered, planner->error);
    return status == GX_OK ? GX_OK : gx_node_blame(node, status, planner->error);
}

gx_status gx_planner_weigh_device_form(gx_planner *planner, gx_task *task, bool *out) {
    gx_device_set *devices = planner->context->devices;
    *out = false;
    if (!task->node->device_form || devices->count == 0 || devices->items[0].info->is_host ||
        gx_task_is_constant(task) ||
        (task->input_count > 0 && task->inputs[0] &&
         !gx_dtype_is_numeric(task->inputs[0]->fact.type)))
        return GX_OK;
    GX_TRY(offer_to_plugins(planner, task));
    if (!task->offered.plugin)
        GX_TRY(gx_planner_offer(planner, task, &devices->items[0]));
    *out = task->declines[0] != NULL;
    return GX_OK;
}

/* Whether the user has left the choice of backends to the planner. */
static bool may_prefer_host(const gx_planner *planner) {
    const gx_options *options = planner->context->options;
    return !options->backends && !options->no_fallback && options->mode != GX_MODE_CAPTURE;
}

static void keep_on_host(const gx_planner *planner, gx_task *task, const char *reason) {
    const gx_device_set *devices = planner->context->devices;
    for (size_t device = 0; device < devices->count; device++)
        if (!task->declines[device] && !devices->items[device].info->is_host)
            task->declines[device] = reason;
}

static bool has_few_samples(const gx_planner *planner, const gx_task *task) {
    const gx_device_set *devices = planner->context->devices;
    return (task->node->op->traits & GX_OP_TABULAR) && may_prefer_host(planner) &&
           devices->count > 1 &&
           gx_dim_is_small(planner->algebra,
                           gx_fact_count(planner->algebra, &task->inputs[0]->fact),
                           MOST_HOST_FEATURES);
}

static gx_status choose_device(gx_planner *planner, gx_task *task) {
    gx_device_set *devices = planner->context->devices;
    GX_TRY(offer_to_plugins(planner, task));
    if (has_few_samples(planner, task))
        keep_on_host(planner, task, few_samples_reason);
    task->device = gx_task_belongs_on_host(task) || task->offered.plugin ? devices->count : 0;
    for (; task->device < devices->count; task->device++) {
        gx_device_context *device = &devices->items[task->device];
        if (!task->declines[task->device])
            GX_TRY(gx_planner_find_routine(planner, task, device));
        if (!task->declines[task->device] && !task->routine)
            GX_TRY(gx_planner_offer(planner, task, device));
        if (!task->declines[task->device])
            return GX_OK;
        if (planner->context->options->no_fallback)
            return refuse_fallback(planner, task);
    }
    return GX_OK;
}

/* ---- Grouping ---- */

/* The device whose stages the task joins. A routine runs among the host's tasks. */
static size_t stage_device(const gx_planner *planner, const gx_task *task) {
    return task->routine ? planner->context->devices->count : task->device;
}

/* Phases go round the host and then the devices. A task joins the first phase of its own kind that
 * has all that it reads, so nothing splits a stage that it does not depend on. */
static size_t earliest_phase(const gx_planner *planner, const gx_task *task) {
    size_t phase = 0;
    for (size_t input = 0; input < task->input_count; input++) {
        const gx_runtime_value *runtime = gx_task_runtime_input(task, input);
        if (is_made_here(planner, runtime) && runtime->producer->phase > phase)
            phase = runtime->producer->phase;
    }
    size_t round = planner->context->devices->count + 1;
    while (phase % round != (stage_device(planner, task) + 1) % round)
        phase++;
    return phase;
}

static void group(gx_planner *planner) {
    size_t phase_count = 0;
    for (size_t index = 0; index < planner->tasks.count; index++) {
        gx_task *task = planner->tasks.items[index];
        task->phase = earliest_phase(planner, task);
        if (task->phase >= phase_count)
            phase_count = task->phase + 1;
    }
    gx_device_set *devices = planner->context->devices;
    gx_stage **stages = GX_NEW_ARRAY(&planner->scratch, gx_stage *, phase_count);
    for (size_t index = 0; index < planner->tasks.count; index++) {
        gx_task *task = planner->tasks.items[index];
        if (!stages[task->phase]) {
            stages[task->phase] = GX_NEW(planner->arena, gx_stage);
            stages[task->phase]->segment = planner->segment;
            size_t device = stage_device(planner, task);
            stages[task->phase]->device = device < devices->count ? &devices->items[device] : NULL;
        }
        GX_PUSH(planner->arena, stages[task->phase]->tasks, task);
    }
    planner->segment->stages.count = 0;
    for (size_t phase = 0; phase < phase_count; phase++)
        if (stages[phase])
            GX_PUSH(planner->arena, planner->segment->stages, stages[phase]);
}

static bool are_tiny(gx_algebra *algebra, gx_value_info *const *values, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (values[index] && !gx_dim_is_small(algebra, gx_fact_count(algebra, &values[index]->fact),
                                              MOST_ISLAND_ELEMENTS))
            return false;
    return true;
}

static bool is_tiny(gx_algebra *algebra, const gx_stage *stage) {
    if (stage->tasks.count > MOST_ISLAND_TASKS)
        return false;
    for (size_t index = 0; index < stage->tasks.count; index++) {
        const gx_task *task = stage->tasks.items[index];
        if (!are_tiny(algebra, task->inputs, task->input_count) ||
            !are_tiny(algebra, task->outputs, task->node->output_count))
            return false;
    }
    return true;
}

static bool is_on_host(const gx_stage *stage) {
    return !stage->device || stage->device->info->is_host;
}

static gx_status sink_islands(gx_planner *planner, bool *has_moved) {
    gx_stage *const *stages = planner->segment->stages.items;
    for (size_t index = 1; index + 1 < planner->segment->stages.count; index++) {
        const gx_stage *stage = stages[index];
        if (!is_on_host(stages[index - 1]) || !is_on_host(stages[index + 1]) || is_on_host(stage) ||
            !is_tiny(planner->algebra, stage))
            continue;
        for (size_t member = 0; member < stage->tasks.count; member++) {
            keep_on_host(planner, stage->tasks.items[member], island_reason);
            GX_TRY(choose_device(planner, stage->tasks.items[member]));
        }
        *has_moved = true;
    }
    return GX_OK;
}

/* ---- What the host and the frame must hold ---- */

static gx_status prepare_task(gx_planner *planner, const gx_task *task) {
    bool needs_host = stage_device(planner, task) == planner->context->devices->count;
    for (size_t output = 0; output < task->node->output_count; output++) {
        gx_runtime_value *runtime = task->outputs[output] ? task->outputs[output]->runtime : NULL;
        if (runtime)
            runtime->has_slot = needs_host || runtime->outlives_segment;
    }
    for (size_t input = 0; gx_task_reads_contents(task) && input < task->input_count; input++) {
        gx_runtime_value *runtime = gx_task_runtime_input(task, input);
        if (is_made_here(planner, runtime) && runtime->producer->phase != task->phase)
            runtime->has_slot = true;
        if (needs_host)
            GX_TRY(gx_planner_force(planner, task->inputs[input]));
    }
    return GX_OK;
}

gx_status gx_planner_place(gx_planner *planner) {
    for (size_t index = 0; index < planner->tasks.count; index++)
        GX_TRY(choose_device(planner, planner->tasks.items[index]));
    group(planner);
    bool has_moved = false;
    if (may_prefer_host(planner))
        GX_TRY(sink_islands(planner, &has_moved));
    if (has_moved)
        group(planner);
    for (size_t index = 0; index < planner->tasks.count; index++)
        GX_TRY(prepare_task(planner, planner->tasks.items[index]));
    return GX_OK;
}
