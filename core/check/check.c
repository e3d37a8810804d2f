/* gx_model_check(): the runs that it compares, and the verdict. */
#include "backends/cpu_ref/cpu_ref.h"
#include "core/check/walk.h"
#include "core/tools.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct report {
    gx_check check;
    gx_allocator allocator;
    gx_arena arena;
} report;

typedef struct checker {
    gx_check_walk walk;
    const gx_options *options;
    gx_tool_options tools;
    const char *folder;
    gx_meter meter; /* of `arena`, which keeps every value: only the machine bounds that */
    gx_arena arena;
    report *report;
    gx_executor *executor;
    const char **backends; /* for each node of the file */
    gx_tensor *kept;       /* the outputs of the run that kept its values */
    gx_tensor *shipped;    /* those of a run that reused memory, as a user's does */
    bool uses_device;
} checker;

/* Every run of a check draws the same random numbers, so that loops and branches go alike. */
static gx_status run_from_first_draws(checker *work, gx_error *error) {
    for (size_t id = 0; id < work->walk.model->node_count; id++)
        work->tools.draw_counts[id] = 0;
    return gx_executor_run(work->executor, error);
}

/* Leaves the executor open, after a run that replays whatever the mode records. */
static gx_status run_warm(checker *work, bool keeps_values, gx_error *error) {
    const gx_model *model = work->walk.model;
    gx_executor_close(work->executor);
    work->tools.keep_values = keeps_values;
    work->tools.draw_counts = GX_NEW_ARRAY(&work->arena, _Atomic uint64_t, model->node_count);
    GX_TRY(gx_executor_open_for_tools(model, work->options, &work->tools, &work->executor, error));
    for (size_t index = 0; index < gx_model_input_count(model); index++)
        if (work->walk.inputs[index])
            GX_TRY(gx_executor_set_input(work->executor, gx_model_input(model, index)->name,
                                         work->walk.inputs[index], error));
    GX_TRY(run_from_first_draws(work, error));
    gx_statistics statistics = gx_executor_statistics(work->executor);
    work->uses_device = statistics.eager_launches + statistics.replays > 0;
    if (statistics.eager_launches > 0 && gx_executor_options(work->executor)->mode != GX_MODE_EAGER)
        return run_from_first_draws(work, error);
    return GX_OK;
}

static gx_status copy_outputs(checker *work, gx_tensor **out, gx_error *error) {
    size_t count = gx_model_output_count(work->walk.model);
    *out = GX_NEW_ARRAY(&work->arena, gx_tensor, count);
    for (size_t index = 0; index < count; index++) {
        gx_tensor output = {0};
        GX_TRY(gx_executor_output(work->executor, index, GX_MEMORY_HOST, &output, error));
        (*out)[index] = gx_tensor_clone(&work->arena, &output);
    }
    return GX_OK;
}

typedef struct sighting {
    checker *work;
    const gx_value *value;
    const gx_tensor *tensor;
} sighting;

static gx_status store_guarded(void *context, gx_error *error) {
    (void)error;
    const sighting *seen = context;
    gx_tensor *copy = GX_NEW(&seen->work->arena, gx_tensor);
    *copy = gx_tensor_clone(&seen->work->arena, seen->tensor);
    seen->work->walk.traces[seen->value->id].stored = copy;
    return GX_OK;
}

static gx_status store_value(void *context, const gx_value *value, const gx_tensor *tensor,
                             gx_error *error) {
    sighting seen = {context, value, tensor};
    if (!value->producer || !gx_dtype_is_numeric(tensor->type))
        return GX_OK;
    return gx_arena_guard(&seen.work->arena, store_guarded, &seen, error);
}

static gx_status gather_runs(checker *work, gx_error *error) {
    const gx_graph *graph = work->walk.model->graph;
    GX_TRY(run_warm(work, true, error));
    work->walk.options = *gx_executor_options(work->executor);
    work->walk.has_narrow_sums = gx_executor_has_narrow_sums(work->executor);
    GX_TRY(gx_executor_visit_values(work->executor, store_value, work, error));
    GX_TRY(copy_outputs(work, &work->kept, error));
    for (size_t index = 0; index < graph->output_count; index++)
        work->walk.traces[graph->outputs[index]->id].stored = &work->kept[index];
    const gx_plan *plan = NULL;
    GX_TRY(gx_executor_plan(work->executor, &plan, error));
    work->backends = GX_NEW_ARRAY(&work->arena, const char *, plan->node_count);
    for (size_t index = 0; index < plan->node_count; index++)
        work->backends[index] = gx_arena_printf(&work->arena, "%s", plan->nodes[index]->backend);
    work->shipped = work->kept;
    if (!work->uses_device)
        return GX_OK;
    GX_TRY(run_warm(work, false, error));
    return copy_outputs(work, &work->shipped, error);
}

static gx_status measure_outputs(checker *work, gx_error *error) {
    const gx_check_walk *walk = &work->walk;
    size_t count = gx_model_output_count(walk->model);
    gx_ref_run run = gx_check_oracle_run(walk, walk->inputs);
    const gx_tensor *pure = run.outputs;
    GX_TRY(gx_ref_run_model(&run, error));
    double *worst = &work->report->check.output_error;
    for (size_t index = 0; index < count; index++) {
        const gx_tensor *actual = &work->shipped[index];
        if (gx_dtype_is_numeric(pure[index].type))
            *worst = fmax(*worst, gx_tensor_is_like(actual, &pure[index])
                                      ? gx_relative_l2(actual, &pure[index])
                                      : INFINITY);
    }
    return GX_OK;
}

static const char *copy_text(checker *work, const char *text) {
    return gx_arena_printf(&work->report->arena, "%s", text);
}

static gx_finding *new_finding(checker *work, const gx_node *node, double error,
                               const char *reason) {
    const gx_file_node *own = &work->walk.model->file_nodes[node->file_index];
    gx_finding *finding = GX_NEW(&work->report->arena, gx_finding);
    if (strcmp(own->name, node->name) != 0)
        reason = gx_arena_printf(&work->arena, "at '%s' (%s) inside it, %s", node->name,
                                 node->op_type, reason);
    *finding = (gx_finding){copy_text(work, own->name), copy_text(work, own->op_type),
                            copy_text(work, work->backends[node->file_index]),
                            copy_text(work, reason), error};
    return finding;
}

static gx_finding *describe_non_finite(checker *work, const gx_witness *origin) {
    static const char *const names[] = {
        [GX_MINUS_INFINITY] = "-infinity", [GX_INFINITY] = "infinity", [GX_NAN] = "NaN"};
    gx_dtype type = origin->expected.type;
    const char *reason =
        origin->finiteness == GX_NAN || !gx_dtype_is_float(type)
            ? gx_arena_printf(&work->arena, "it makes %s in '%s' from inputs that hold none",
                              names[origin->finiteness], origin->value->name)
            : gx_arena_printf(&work->arena,
                              "it makes %s in '%s' from finite inputs (%s ends at %g)",
                              names[origin->finiteness], origin->value->name, gx_dtype_name(type),
                              gx_dtype_highest(type));
    return new_finding(work, origin->value->producer, INFINITY, reason);
}

static const char *describe_difference(checker *work, const gx_witness *wrong) {
    const gx_tensor *actual = work->walk.traces[wrong->value->id].stored;
    const gx_tensor *expected = &wrong->expected;
    if (!gx_dtype_is_numeric(actual->type) || !gx_tensor_same_shape(actual, expected))
        return gx_arena_printf(
            &work->arena, "'%s' is %s %s, and the oracle's is %s %s", wrong->value->name,
            gx_dtype_name(actual->type), gx_shape_format(actual->rank, actual->shape).text,
            gx_dtype_name(expected->type), gx_shape_format(expected->rank, expected->shape).text);
    int64_t at = wrong->distance.worst_at;
    return gx_arena_printf(
        &work->arena,
        "%" PRId64 " of %" PRId64 " elements of '%s' differ from the oracle's by more than %.2g; "
        "element %" PRId64 " is %.9g and should be %.9g",
        wrong->distance.count_above, gx_tensor_count(expected), wrong->value->name,
        wrong->tolerance, at, gx_element_real(actual->type, actual->data, at),
        gx_element_real(expected->type, expected->data, at));
}

static void list_fused(checker *work, const gx_reproducer *reproducer, const gx_node *named,
                       gx_finding *finding) {
    const gx_model *model = work->walk.model;
    const char **names = GX_NEW_ARRAY(&work->report->arena, const char *, reproducer->nodes.count);
    bool *is_listed = GX_NEW_ARRAY(&work->arena, bool, model->file_node_count);
    is_listed[named->file_index] = true;
    finding->fused = names;
    for (size_t index = 0; index < reproducer->nodes.count; index++) {
        size_t own = reproducer->nodes.items[index]->file_index;
        if (!is_listed[own])
            names[finding->fused_count++] = copy_text(work, model->file_nodes[own].name);
        is_listed[own] = true;
    }
}

static size_t position_of(const checker *work, const gx_witness *witness) {
    return witness ? work->walk.positions[witness->value->producer->id] : SIZE_MAX;
}

/* The first NaN or infinity that reaches an output, or NULL. */
static const gx_witness *harmful_origin(const checker *work) {
    const gx_graph *graph = work->walk.model->graph;
    const gx_witness *first = NULL;
    for (size_t index = 0; index < graph->output_count; index++) {
        const gx_witness *origin = work->walk.traces[graph->outputs[index]->id].origin;
        if (position_of(work, origin) < position_of(work, first))
            first = origin;
    }
    return first;
}

/* The same kernels must give the same outputs when their buffers share memory. The margin is for
 * sums whose order the device does not fix. */
static const gx_finding *find_reuse_fault(checker *work) {
    const gx_graph *graph = work->walk.model->graph;
    for (size_t index = 0; index < graph->output_count && work->walk.values_random == 0; index++) {
        const gx_tensor *kept = &work->kept[index];
        const gx_tensor *shipped = &work->shipped[index];
        if (!gx_dtype_is_numeric(kept->type) || !graph->outputs[index]->producer)
            continue;
        double error = gx_tensor_is_like(shipped, kept) ? gx_relative_l2(shipped, kept) : INFINITY;
        double spacing = fmax(gx_spacing_of_type(GX_F16), gx_spacing_of_type(kept->type));
        if (error > gx_tolerance_for(spacing))
            return new_finding(work, graph->outputs[index]->producer, error,
                               "every kernel agrees with the oracle, but this output changes when "
                               "buffers share memory: a fault at or before this node");
    }
    return NULL;
}

static gx_status give_verdict(checker *work, const gx_witness *wrong, gx_error *error) {
    gx_check *check = &work->report->check;
    const gx_witness *origin = harmful_origin(work);
    const gx_witness *cause = wrong ? work->walk.traces[wrong->value->id].cause : NULL;
    if (position_of(work, cause) < position_of(work, origin))
        origin = cause;
    if (!wrong && !origin) {
        check->first_divergence = find_reuse_fault(work);
        return GX_OK;
    }
    bool is_overflow =
        position_of(work, origin) < position_of(work, wrong) || (origin && origin == cause);
    gx_reproducer reproducer = gx_check_walk_reproducer(&work->walk, is_overflow ? origin : wrong);
    const gx_node *node = reproducer.output.value->producer;
    gx_finding *finding = is_overflow ? describe_non_finite(work, origin)
                                      : new_finding(work, node, wrong->distance.worst,
                                                    describe_difference(work, wrong));
    if (!is_overflow)
        list_fused(work, &reproducer, node, finding);
    check->first_divergence = finding;
    check->wrote_test = work->folder != NULL;
    return work->folder ? gx_onnx_write_test(&work->arena, work->folder, &reproducer, error)
                        : GX_OK;
}

static gx_status run_check(void *context, gx_error *error) {
    checker *work = context;
    gx_check_walk *walk = &work->walk;
    if (work->folder)
        GX_TRY(gx_onnx_check_vacant(&work->arena, work->folder, error));
    walk->traces = GX_NEW_ARRAY(&work->arena, gx_trace, walk->model->value_count);
    const gx_witness *wrong = NULL;
    GX_TRY(gather_runs(work, error));
    GX_TRY(gx_check_walk_run(walk, &wrong, error));
    GX_TRY(measure_outputs(work, error));
    gx_check *check = &work->report->check;
    check->values_compared = walk->values_compared;
    check->values_random = walk->values_random;
    check->worst_error = walk->worst_error;
    if (walk->first_non_finite)
        check->first_non_finite = describe_non_finite(work, walk->first_non_finite);
    return give_verdict(work, wrong, error);
}

static gx_status check_arguments(const gx_model *model, const gx_tensor *const *inputs,
                                 gx_error *error) {
    if (!model || (!inputs && model->graph->input_count > 0))
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_model_check: `model` or `inputs` is NULL");
    for (size_t index = 0; index < model->graph->input_count; index++)
        if (inputs[index] && inputs[index]->memory != GX_MEMORY_HOST)
            return gx_fail(error, GX_INVALID_INPUT, "input '%s' must be on the host to be checked",
                           gx_model_input(model, index)->name);
    return GX_OK;
}

gx_status gx_model_check_for_tools(const gx_model *model, const gx_options *options,
                                   const gx_tool_options *tools, const gx_tensor *const *inputs,
                                   const char *folder, gx_check **out, gx_error *error) {
    if (!out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_model_check: `out` is NULL");
    *out = NULL;
    GX_TRY(check_arguments(model, inputs, error));
    checker work = {.walk = {model, inputs, &work.arena},
                    .options = options,
                    .tools = *tools,
                    .folder = folder};
    work.report = gx_allocate(&model->allocator, 1, sizeof *work.report);
    if (!work.report)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    work.report->allocator = model->allocator;
    gx_arena_init(&work.report->arena, &work.report->allocator);
    gx_arena_init(&work.arena, gx_meter_init(&work.meter, &model->allocator, 0));
    gx_status status =
        gx_arena_guard_both(&work.arena, &work.report->arena, run_check, &work, error);
    gx_executor_close(work.executor);
    gx_arena_free(&work.arena);
    if (status == GX_OK)
        *out = &work.report->check;
    else
        gx_check_free(&work.report->check);
    return gx_meter_explain(&work.meter, status, error);
}

gx_status gx_model_check(const gx_model *model, const gx_options *options,
                         const gx_tensor *const *inputs, const char *folder, gx_check **out,
                         gx_error *error) {
    return gx_model_check_for_tools(model, options, &(gx_tool_options){0}, inputs, folder, out,
                                    error);
}

void gx_check_free(gx_check *check) {
    if (!check)
        return;
    report *whole = (report *)check;
    gx_allocator allocator = whole->allocator;
    gx_arena_free(&whole->arena);
    gx_release(&allocator, whole);
}
