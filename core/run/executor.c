/* Opening, running and closing an executor. */
#include "core/run/executor.h"

#include "base/os/machine.h"
#include "core/options.h"
#include "core/run/background.h"
#include "core/run/report.h"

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

static void make_body_caches(gx_executor *executor, const gx_graph *graph) {
    for (size_t index = 0; index < graph->node_count; index++) {
        const gx_node *node = graph->nodes[index];
        for (size_t attribute = 0; attribute < node->attribute_count; attribute++)
            if (node->attributes[attribute].kind == GX_ATTRIBUTE_GRAPH)
                make_body_caches(executor, node->attributes[attribute].graph);
        const gx_graph *body = gx_node_graph(node, "body");
        if (body) {
            executor->bodies[node->id] = GX_NEW(&executor->arena, gx_plan_cache);
            gx_plan_cache_init(executor->bodies[node->id], executor, body, node->capture_count);
        }
    }
}

void gx_executor_visit_plan_caches(gx_executor *executor, void (*visit)(gx_plan_cache *plans)) {
    visit(&executor->main);
    for (size_t node = 0; executor->bodies && node < executor->model->node_count; node++)
        if (executor->bodies[node])
            visit(executor->bodies[node]);
}

void gx_executor_forget_results(gx_executor *executor) {
    for (size_t output = 0; output < executor->model->graph->output_count; output++)
        executor->results[output] = NULL;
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
    gx_options_keep_texts(options, &executor->arena);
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
                                  .watch = &executor->watch,
                                  .trial = tools->trial,
                                  .kernel_file = options->kernel_file,
                                  .collected = tools->collected};
    gx_device_options first = *wanted;
    for (size_t index = 0; tools->donor && index < tools->donor->devices.count; index++)
        if (tools->donor->devices.items[index].backend->shares_by_donor)
            first.donor = tools->donor->devices.items[index].handle;
    GX_TRY(gx_device_set_open(&executor->devices, options->backends, tools->backend, first, error));
    return check_capture(executor, error);
}

static gx_status open_executor(void *context, gx_error *error) {
    const opening *asked = context;
    gx_executor *executor = asked->executor;
    const gx_model *model = executor->model;
    const gx_graph *graph = model->graph;
    gx_arena *arena = &executor->arena;
    executor->counts_work = asked->tools->counts_work;
    GX_TRY(open_devices(executor, asked->tools, error));
    GX_TRY(gx_choice_init(executor, asked->tools, error));
    executor->inputs = GX_NEW_ARRAY(arena, gx_input, graph->input_count);
    executor->results = GX_NEW_ARRAY(arena, gx_tensor_storage *, graph->output_count);
    executor->offers = GX_NEW_ARRAY(arena, gx_offer_of_memory, graph->output_count);
    executor->started.targets = GX_NEW_ARRAY(arena, void *, graph->output_count);
    gx_wiring_init(&executor->wiring, model, arena);
    executor->bodies = GX_NEW_ARRAY(arena, gx_plan_cache *, model->node_count);
    gx_plan_cache_init(&executor->main, executor, graph, 0);
    make_body_caches(executor, graph);
    for (size_t input = 0; input < graph->input_count; input++)
        GX_TRY(gx_storage_ensure(&executor->devices, &executor->inputs[input].storage, error));
    return GX_OK;
}

static void init_planning(gx_executor *executor, const gx_tool_options *tools) {
    executor->planning = (gx_plan_context){
        .model = executor->model,
        .options = &executor->options,
        .devices = &executor->devices,
        .wiring = &executor->wiring,
        .watch = &executor->watch,
        .keeps_values = tools->keep_values,
        .draws = {tools->draw_counts ? tools->draw_counts : executor->model->draw_counts,
                  tools->draw_counts != NULL, executor->model->seed},
        .poisons = tools->poison};
    gx_arena_init(&executor->planning.scratch, executor->devices.allocator);
    gx_arena_init(&executor->planning.constants, executor->devices.allocator);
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
    executor->devices.statistics = &executor->statistics;
    executor->devices.precision = settings.precision;
    executor->devices.memory_limit = settings.memory_limit;
    gx_arena_init(&executor->arena, allocator);
    gx_arena_init(&executor->kept_arena, allocator);
    opening asked = {executor, tools ? tools : &(gx_tool_options){0}};
    init_planning(executor, asked.tools);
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
    gx_executor_drop_started(executor);
    gx_report_free(executor);
    gx_executor_visit_plan_caches(executor, gx_plan_cache_clear);
    gx_background_free(executor);
    for (size_t input = 0; executor->inputs && input < model->graph->input_count; input++)
        gx_storage_free(executor->inputs[input].storage);
    gx_state *states = executor->wiring.states;
    for (size_t output = 0; states && output < model->graph->output_count; output++)
        gx_storage_free(states[output].storage);
    gx_device_set_close(&executor->devices);
    gx_executor_free_zeros(executor);
    gx_arena_free(&executor->kept_arena);
    gx_arena_free(&executor->planning.scratch);
    gx_arena_free(&executor->planning.constants);
    gx_arena_free(&executor->arena);
    gx_release(&model->allocator, executor);
}

/* A state that has not grown in place trades storages with its slot, so the two take turns and
 * nothing is copied. */
static gx_tensor_storage *hand_out_one(gx_executor *executor, gx_state *state,
                                       const gx_result *result) {
    if (result->growth) {
        gx_storage_set_length(state->storage,
                              gx_dim_value(executor->main.trees->algebra, result->growth->length));
        return state->storage;
    }
    gx_tensor_storage **slot = &executor->main.frame.storages[result->slot];
    gx_tensor_storage *computed = *slot;
    if (state->storage) {
        *slot = state->storage;
        state->storage = computed;
    }
    return computed;
}

static void hand_out(gx_executor *executor, const gx_result *results) {
    const gx_graph *graph = executor->model->graph;
    const gx_wiring *wiring = &executor->wiring;
    for (size_t index = 0; index < graph->output_count; index++)
        if (results[index].info)
            executor->results[index] =
                hand_out_one(executor, &wiring->states[index], &results[index]);
    for (size_t index = 0; index < graph->input_count; index++)
        if (wiring->sources[index] && executor->results[wiring->sources[index] - wiring->states])
            executor->inputs[index].reads_state = true;
}

static gx_status run_once(gx_executor *executor, gx_error *error) {
    gx_forget_values(executor);
    GX_TRY(gx_executor_recover(executor, error));
    gx_invocation call = {executor, &executor->main, &executor->main.frame};
    const gx_result *results = NULL;
    gx_status status = gx_inputs_lend(executor, call.frame, error);
    if (status == GX_OK)
        status = gx_invocation_run(&call, &results, error);
    bool waits = !executor->ahead.device && !executor->started.device;
    gx_status settled =
        waits ? gx_device_set_settle(&executor->devices, status == GX_OK ? error : NULL) : GX_OK;
    GX_TRY(status);
    GX_TRY(settled);
    GX_TRY(gx_watch_check(&executor->watch, error)); /* the last step may have overrun */
    hand_out(executor, results);
    gx_choice_end_call(executor);
    return GX_OK;
}

gx_status gx_executor_launch(gx_executor *executor, gx_error *error) {
    if (executor->devices.count > 0 && executor->devices.items[0].info->is_absent)
        return gx_fail(error, GX_UNAVAILABLE, "a target can be planned for, but not run on");
    gx_executor_forget_results(executor);
    gx_watch_start(&executor->watch, &executor->options);
    for (size_t output = 0; output < executor->model->graph->output_count; output++) {
        gx_offer_of_memory *offer = &executor->offers[output];
        offer->tensor.data = offer->is_for_next_run ? offer->tensor.data : NULL;
        offer->is_for_next_run = false;
    }
    gx_status status = run_once(executor, error);
    if (status == GX_NO_MEMORY) /* what this run got must not keep a smaller one from fitting */
        gx_executor_trim(executor);
    return gx_meter_explain(&executor->meter, status, error);
}

gx_status gx_executor_run(gx_executor *executor, gx_error *error) {
    if (!executor)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor cannot be NULL");
    gx_executor_drop_started(executor);
    return gx_executor_launch(executor, error);
}

const gx_model *gx_executor_model(const gx_executor *executor) {
    return executor->model;
}

const gx_options *gx_executor_options(const gx_executor *executor) {
    return &executor->options;
}

size_t gx_executor_ample_rows(const gx_executor *executor) {
    const gx_device_set *devices = &executor->devices;
    return devices->count > 0 ? (size_t)devices->items[0].info->fusion.ample_rows : 0;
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
