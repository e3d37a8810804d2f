/* The steps that make a segment. */
#include "core/plan/planner.h"

static void inherit(gx_planner *planner, const gx_segment *parent) {
    gx_segment *segment = planner->segment;
    for (size_t index = 0; index < parent->symbols.count; index++)
        GX_PUSH(planner->arena, segment->symbols, parent->symbols.items[index]);
    for (size_t slot = 0; slot < parent->slot_bytes.count; slot++)
        GX_PUSH(planner->arena, segment->slot_bytes, parent->slot_bytes.items[slot]);
    segment->frame_size = segment->slot_bytes.count;

    /* The latest definition of a value knows the most about it. */
    for (const gx_segment *ancestor = parent; ancestor; ancestor = ancestor->parent) {
        for (size_t index = ancestor->definitions.count; index-- > 0;) {
            const gx_definition *definition = &ancestor->definitions.items[index];
            if (!planner->values[definition->value_id])
                planner->values[definition->value_id] = definition->info;
        }
    }
}

static void begin(gx_planner *planner) {
    gx_segment *segment = planner->segment;
    segment->frame_size = planner->request->frame->input_count;
    for (size_t slot = 0; slot < segment->frame_size; slot++)
        GX_PUSH(planner->arena, segment->slot_bytes, 0);
    gx_planner_read_inputs(planner);
}

static gx_status find_results(gx_planner *planner) {
    const gx_graph *graph = planner->request->graph;
    gx_result *results = GX_NEW_ARRAY(planner->arena, gx_result, graph->output_count);
    for (size_t output = 0; output < graph->output_count; output++) {
        if (!gx_wiring_wants(planner->context->wiring, graph, output))
            continue;
        gx_value_info *info = gx_planner_find(planner, graph->outputs[output]);
        if (!info)
            return gx_fail(planner->error, GX_INTERNAL, "output %zu has no value", output);
        GX_TRY(gx_planner_force(planner, info));
        results[output].info = info;
    }
    planner->segment->results = results;
    return GX_OK;
}

/* Mode capture promises a recording, unless the run has nothing to compute. */
static gx_status check_capture(const gx_planner *planner) {
    if (planner->context->options->mode != GX_MODE_CAPTURE || planner->request->caller ||
        !planner->segment->results)
        return GX_OK;
    const gx_task *uncaptured = NULL;
    for (const gx_segment *segment = planner->segment; segment; segment = segment->parent) {
        for (size_t index = segment->stages.count; index-- > 0;) {
            const gx_stage *stage = segment->stages.items[index];
            if (stage->device && stage->device->backend->capture)
                return GX_OK;
            for (size_t task = 0; task < stage->tasks.count; task++)
                if (gx_task_is_control(stage->tasks.items[task]))
                    return GX_OK;
            uncaptured = stage->tasks.items[0];
        }
    }
    if (!uncaptured)
        return GX_OK;
    const char *backend = planner->context->devices->items[0].backend->name;
    if (uncaptured->offered.plugin)
        gx_fail(planner->error, GX_UNSUPPORTED, "a plug-in runs it");
    else if (uncaptured->declines[0])
        gx_fail(planner->error, GX_UNSUPPORTED, "%s declines it: %s", backend,
                uncaptured->declines[0]);
    else if (uncaptured->routine)
        gx_fail(planner->error, GX_UNSUPPORTED, "%s runs it whole, with no launch", backend);
    else
        gx_fail(planner->error, GX_UNSUPPORTED, "%s cannot record", backend);
    gx_node_blame(uncaptured->node, GX_UNSUPPORTED, planner->error);
    return gx_error_prefix(planner->error, GX_UNSUPPORTED, "nothing can be captured");
}

static gx_status make_stages(gx_planner *planner) {
    gx_planner_prune(planner);
    for (bool is_declined = true; is_declined;) {
        GX_TRY(gx_planner_place(planner));
        GX_TRY(check_capture(planner));
        GX_TRY(gx_planner_build_stages(planner, &is_declined));
    }
    gx_planner_assign_slots(planner);
    return GX_OK;
}

/* Backends look at whether a stride is 1 or 2 with no guard, as either answer gives right code. */
static void guard_small_sizes(gx_algebra *algebra, gx_value_info *const *values, size_t count) {
    for (size_t index = 0; index < count; index++) {
        const gx_fact *fact = values[index] ? &values[index]->fact : NULL;
        for (size_t axis = 0; fact && !fact->is_open && axis < fact->rank; axis++)
            if (gx_dim_at_most(algebra, fact->shape[axis], 2))
                gx_dim_pin(algebra, fact->shape[axis]);
    }
}

/* This comes last, since the order in which sizes are built shows in the kernels. */
static void guard_hunches(gx_planner *planner) {
    gx_algebra_guard_hunches(planner->algebra);
    for (size_t index = 0; index < planner->tasks.count; index++) {
        const gx_task *task = planner->tasks.items[index];
        guard_small_sizes(planner->algebra, task->inputs, task->input_count);
        guard_small_sizes(planner->algebra, task->outputs, task->node->output_count);
    }
}

typedef struct planning {
    gx_planner planner;
    gx_segment *parent;
} planning;

static gx_status plan_segment(void *context, gx_error *error) {
    planning *asked = context;
    gx_planner *planner = &asked->planner;
    gx_plan_tree *tree = planner->tree;
    if (!tree->algebra)
        tree->algebra = gx_algebra_new(planner->arena);
    planner->algebra = tree->algebra;
    gx_segment *segment = GX_NEW(planner->arena, gx_segment);
    *segment = (gx_segment){
        .tree = tree, .parent = asked->parent, .is_general = planner->request->is_general};
    gx_algebra_set_general(tree->algebra, segment->is_general);
    planner->segment = segment;
    planner->values =
        GX_NEW_ARRAY(&planner->scratch, gx_value_info *, planner->context->model->value_count);
    if (asked->parent)
        inherit(planner, asked->parent);
    else
        begin(planner);

    GX_TRY(gx_planner_walk(planner));
    if (gx_planner_ends_graph(planner))
        GX_TRY(find_results(planner));
    GX_TRY(make_stages(planner));
    if (planner->context->guards_hunches)
        guard_hunches(planner);
    if (gx_algebra_take_overflow(planner->algebra))
        return gx_fail(error, GX_NO_MEMORY, "the sizes of the tensors overflow 64 bits");
    gx_planner_take_guards(planner);
    gx_algebra_symbols(planner->algebra, &segment->symbol_count);
    return gx_frame_reserve(planner->request->frame, segment->frame_size, error);
}

gx_status gx_segment_plan(gx_plan_context *context, const gx_plan_request *request,
                          gx_plan_tree *tree, gx_segment *parent, gx_segment **out,
                          gx_error *error) {
    gx_error reason = {0}; /* the planner reads declines from it, so it cannot be NULL */
    planning asked = {{.context = context,
                       .request = request,
                       .tree = tree,
                       .arena = &tree->arena,
                       .error = &reason},
                      parent};
    gx_wiring_survey(context->wiring);
    gx_arena *scratch = &asked.planner.scratch;
    gx_arena_init(scratch, tree->arena.allocator);
    gx_status status = gx_arena_guard_both(&tree->arena, scratch, plan_segment, &asked, &reason);
    gx_arena_free(scratch);
    if (status != GX_OK)
        return gx_fail(error, status, "%s", reason.message);
    *out = asked.planner.segment;
    return GX_OK;
}

gx_status gx_segment_build(gx_segment *segment, size_t threads, const gx_watch *background,
                           gx_error *error) {
    for (size_t index = 0; index < GX_MAX_DEVICES; index++) {
        const gx_compiled *compiled = &segment->compiled[index];
        gx_build job = {compiled->programs, compiled->count, threads, background};
        if (compiled->count > 0 && compiled->device->backend->build)
            GX_TRY(compiled->device->backend->build(compiled->device->handle, &job, error));
    }
    segment->readiness = GX_BUILT;
    return GX_OK;
}

double gx_segment_estimate_build(const gx_segment *segment, size_t threads) {
    double seconds = 0;
    for (size_t index = 0; index < GX_MAX_DEVICES; index++) {
        const gx_compiled *compiled = &segment->compiled[index];
        if (compiled->count > 0 && compiled->device->backend->build)
            seconds += compiled->device->backend->estimate_build(
                compiled->device->handle, compiled->programs, compiled->count);
    }
    return seconds / (double)threads;
}
