/* Opening, running and closing an executor. */
#include "core/run/executor.h"

#include "base/os/machine.h"
#include "core/options.h"

#include <string.h>

static gx_status read_options(const gx_options *given, gx_options *out, gx_error *error) {
    GX_TRY(gx_options_copy(out, sizeof *out, given, error));
    if ((unsigned)out->mode > GX_MODE_CAPTURE)
        return gx_fail(error, GX_INVALID_ARGUMENT, "mode %d is unknown", (int)out->mode);
    if ((unsigned)out->precision > GX_PRECISION_BF16)
        return gx_fail(error, GX_INVALID_ARGUMENT, "precision %d is unknown", (int)out->precision);
    if (out->threads == 0)
        out->threads = gx_cpu_count();
    return GX_OK;
}

static void need_value(gx_executor *executor, const gx_value *value) {
    if (value && value->producer)
        executor->needed_nodes[value->producer->id] = true;
}

/* Finds the nodes that the graph's outputs need, and makes a plan cache for each body among them.
 */
static void survey(gx_executor *executor, const gx_graph *graph) {
    for (size_t output = 0; output < graph->output_count; output++)
        if (gx_output_is_wanted(executor, graph, output))
            need_value(executor, graph->outputs[output]);
    for (size_t index = graph->node_count; index-- > 0;) {
        const gx_node *node = graph->nodes[index];
        if (!executor->needed_nodes[node->id])
            continue;
        for (size_t input = 0; input < node->input_count; input++)
            need_value(executor, node->inputs[input]);
        for (size_t capture = 0; capture < node->capture_count; capture++)
            need_value(executor, node->captures[capture]);
        for (size_t attribute = 0; attribute < node->attribute_count; attribute++)
            if (node->attributes[attribute].kind == GX_ATTRIBUTE_GRAPH)
                survey(executor, node->attributes[attribute].graph);
        const gx_graph *body = gx_node_graph(node, "body");
        if (body && !executor->bodies[node->id]) {
            executor->bodies[node->id] = GX_NEW(&executor->arena, gx_plan_cache);
            gx_plan_cache_init(executor, executor->bodies[node->id], body, node->capture_count);
        }
    }
}

void gx_executor_rewire(gx_executor *executor) {
    const gx_graph *graph = executor->model->graph;
    gx_hash wiring = {0};
    for (size_t output = 0; output < graph->output_count; output++)
        if (executor->outputs[output].is_left_out)
            wiring = gx_hash_integer(wiring, output);
    for (size_t input = 0; input < graph->input_count; input++)
        if (executor->inputs[input].source)
            wiring = gx_hash_integer(gx_hash_integer(wiring, ~input),
                                     (uintptr_t)executor->inputs[input].source);
    executor->wiring = wiring;
    executor->is_surveyed = false;
}

/* Every plan cache was made when all outputs were wanted, so this allocates nothing. */
void gx_executor_survey(gx_executor *executor) {
    if (!executor->is_surveyed) {
        memset(executor->needed_nodes, 0, executor->model->node_count * sizeof(bool));
        survey(executor, executor->model->graph);
    }
    executor->is_surveyed = true;
}

static gx_status check_capture(const gx_executor *executor, gx_error *error) {
    if (executor->options.mode != GX_MODE_CAPTURE)
        return GX_OK;
    for (size_t index = 0; index < executor->devices.count; index++)
        if (executor->devices.items[index].backend->capture)
            return GX_OK;
    return gx_fail(error, GX_UNSUPPORTED,
                   "nothing can be captured: the model runs on %s, which cannot record launches",
                   executor->devices.count ? executor->devices.items[0].backend->name
                                           : GX_ORACLE_NAME);
}

typedef struct opening {
    gx_executor *executor;
    const gx_tool_options *tools;
} opening;

static const char *keep_text(gx_executor *executor, const char *text) {
    return text ? gx_arena_printf(&executor->arena, "%s", text) : NULL;
}

static gx_status open_devices(gx_executor *executor, const gx_tool_options *tools,
                              gx_error *error) {
    gx_options *options = &executor->options;
    options->backends = keep_text(executor, options->backends);
    options->cache_folder = keep_text(executor, options->cache_folder);
    gx_device_options *wanted = &executor->device_options;
    *wanted = (gx_device_options){&executor->model->allocator,
                                  options->precision,
                                  options->threads,
                                  options->cache_folder,
                                  keep_text(executor, tools->target),
                                  options->webgpu_device,
                                  options->webgpu_adapter,
                                  options->cuda_device,
                                  options->cuda_stream,
                                  .watch = &executor->watch};
    gx_device_options first = *wanted;
    for (size_t index = 0; tools->donor && index < tools->donor->devices.count; index++)
        if (tools->donor->devices.items[index].backend == &gx_webgpu_backend)
            first.webgpu_donor = tools->donor->devices.items[index].handle;
    GX_TRY(gx_device_set_open(&executor->devices, options->backends, tools->backend, first,
                              &executor->statistics, error));
    return check_capture(executor, error);
}

static gx_status open_executor(void *context, gx_error *error) {
    const opening *asked = context;
    gx_executor *executor = asked->executor;
    const gx_model *model = executor->model;
    const gx_graph *graph = model->graph;
    gx_arena *arena = &executor->arena;
    executor->keeps_values = asked->tools->keep_values;
    executor->counts_work = asked->tools->counts_work;
    executor->poisons = asked->tools->poison;
    GX_TRY(open_devices(executor, asked->tools, error));
    executor->inputs = GX_NEW_ARRAY(arena, gx_input, graph->input_count);
    executor->outputs = GX_NEW_ARRAY(arena, gx_output, graph->output_count);
    executor->needed_nodes = GX_NEW_ARRAY(arena, bool, model->node_count);
    executor->bodies = GX_NEW_ARRAY(arena, gx_plan_cache *, model->node_count);
    gx_plan_cache_init(executor, &executor->main, graph, 0);
    gx_executor_survey(executor);
    for (size_t input = 0; input < graph->input_count; input++)
        GX_TRY(gx_storage_ensure(&executor->devices, &executor->inputs[input].storage, error));
    return GX_OK;
}

gx_status gx_executor_open_for_tools(const gx_model *model, const gx_options *options,
                                     const gx_tool_options *tools, gx_executor **out,
                                     gx_error *error) {
    if (out)
        *out = NULL;
    if (!model || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the model and `out` cannot be NULL");
    gx_options settings;
    GX_TRY(read_options(options, &settings, error));
    gx_executor *executor = gx_allocate(&model->allocator, 1, sizeof *executor);
    if (!executor)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    executor->model = model;
    executor->options = settings;
    const gx_allocator *allocator =
        gx_meter_init(&executor->meter, &model->allocator, settings.memory_limit);
    executor->devices.allocator = allocator;
    executor->devices.weight_caches = model->weight_caches;
    executor->devices.precision = settings.precision;
    executor->devices.memory_limit = settings.memory_limit;
    gx_arena_init(&executor->arena, allocator);
    gx_arena_init(&executor->scratch, allocator);
    gx_arena_init(&executor->kept_arena, allocator);
    opening asked = {executor, tools ? tools : &(gx_tool_options){0}};
    gx_status status = gx_arena_guard(&executor->arena, open_executor, &asked, error);
    status = gx_meter_explain(&executor->meter, status, error);
    if (status == GX_OK)
        *out = executor;
    else
        gx_executor_close(executor);
    return status;
}

gx_status gx_executor_open(const gx_model *model, const gx_options *options, gx_executor **out,
                           gx_error *error) {
    return gx_executor_open_for_tools(model, options, NULL, out, error);
}

void gx_executor_close(gx_executor *executor) {
    if (!executor)
        return;
    const gx_model *model = executor->model;
    gx_report_free(executor);
    gx_plan_cache_free(executor, &executor->main);
    for (size_t node = 0; executor->bodies && node < model->node_count; node++)
        if (executor->bodies[node])
            gx_plan_cache_free(executor, executor->bodies[node]);
    for (size_t input = 0; executor->inputs && input < model->graph->input_count; input++)
        gx_storage_free(executor->inputs[input].storage);
    for (size_t output = 0; executor->outputs && output < model->graph->output_count; output++)
        gx_storage_free(executor->outputs[output].state);
    gx_device_set_close(&executor->devices);
    gx_arena_free(&executor->kept_arena);
    gx_arena_free(&executor->scratch);
    gx_arena_free(&executor->arena);
    gx_release(&model->allocator, executor);
}

/* A state that has not grown in place trades storages with its slot, so the two take turns and
 * nothing is copied. */
static void hand_out_one(gx_executor *executor, gx_output *output, const gx_result *result) {
    if (result->growth) {
        gx_storage_set_length(output->state,
                              gx_dim_value(executor->main.trees->algebra, result->growth->length));
        output->result = output->state;
        return;
    }
    gx_tensor_storage **slot = &executor->main.frame.storages[result->slot];
    output->result = *slot;
    if (output->state) {
        *slot = output->state;
        output->state = output->result;
    }
}

static void hand_out(gx_executor *executor, const gx_result *results) {
    const gx_graph *graph = executor->model->graph;
    for (size_t index = 0; index < graph->output_count; index++)
        if (results[index].info)
            hand_out_one(executor, &executor->outputs[index], &results[index]);
    for (size_t index = 0; index < graph->input_count; index++) {
        gx_input *input = &executor->inputs[index];
        if (input->source && input->source->result)
            input->reads_state = true;
    }
}

static gx_status run_once(gx_executor *executor, gx_error *error) {
    gx_forget_values(executor);
    GX_TRY(gx_executor_recover(executor, error));
    gx_invocation call = {executor, &executor->main, &executor->main.frame};
    const gx_result *results = NULL;
    gx_status status = gx_inputs_lend(executor, call.frame, error);
    if (status == GX_OK)
        status = gx_plan_cache_run(&call, &results, error);
    bool waits = executor->devices.count == 0 || !executor->devices.items[0].runs_ahead;
    gx_status settled =
        waits ? gx_device_set_settle(&executor->devices, status == GX_OK ? error : NULL) : GX_OK;
    GX_TRY(status);
    GX_TRY(settled);
    hand_out(executor, results);
    return GX_OK;
}

gx_status gx_executor_run(gx_executor *executor, gx_error *error) {
    if (!executor)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor cannot be NULL");
    if (executor->devices.count > 0 && executor->devices.items[0].info->is_absent)
        return gx_fail(error, GX_UNAVAILABLE, "a target can be planned for, but not run on");
    for (size_t output = 0; output < executor->model->graph->output_count; output++)
        executor->outputs[output].result = NULL;
    gx_limits_begin(executor);
    gx_status status = run_once(executor, error);
    if (status == GX_NO_MEMORY) /* what this run got must not keep a smaller one from fitting */
        gx_executor_trim(executor);
    return gx_meter_explain(&executor->meter, status, error);
}

gx_statistics gx_executor_statistics(const gx_executor *executor) {
    gx_statistics statistics = executor->statistics;
    for (size_t index = 0; index < executor->devices.count; index++) {
        statistics.device_bytes += gx_device_held_bytes(&executor->devices.items[index]);
        statistics.kernels_compiled += executor->devices.items[index].info->kernels_compiled;
        statistics.kernels_loaded += executor->devices.items[index].info->kernels_loaded;
    }
    return statistics;
}

const char *gx_executor_backend(const gx_executor *executor, size_t index) {
    if (!executor || index > executor->devices.count)
        return NULL;
    return index < executor->devices.count ? executor->devices.items[index].backend->name
                                           : GX_ORACLE_NAME;
}

const char *gx_executor_device_name(const gx_executor *executor, const char *backend) {
    for (size_t index = 0; index < executor->devices.count; index++)
        if (strcmp(executor->devices.items[index].backend->name, backend) == 0)
            return executor->devices.items[index].info->description;
    return NULL;
}
