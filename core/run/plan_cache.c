/* Running a graph: its cache of plans, and the way down a plan's tree of segments. */
#include "core/run/executor.h"

/* Segments share their plan's arena, so a plan that has forked too often goes as a whole. */
enum {
    MOST_TREES = 32,
    MOST_FORKS = 256
};

static void free_tree(gx_executor *executor, gx_plan_tree *tree) {
    gx_device_set *devices = &executor->devices;
    (void)gx_device_set_settle(devices,
                               NULL); /* a device that has failed says so at its next use */
    for (size_t index = 0; index < devices->count; index++)
        gx_device_discard_owned(&devices->items[index], tree);
    for (size_t index = 0; index < tree->compiled.count; index++) {
        const gx_compiled *compiled = &tree->compiled.items[index];
        const gx_device_context *device = compiled->device;
        for (size_t program = 0; program < compiled->count; program++)
            if (compiled->programs[program])
                device->backend->release(device->handle, compiled->programs[program]);
    }
    gx_arena_free(&tree->arena);
    gx_release(devices->allocator, tree);
}

static void drop_tree(gx_executor *executor, gx_plan_tree **link) {
    gx_plan_tree *tree = *link;
    *link = tree->next;
    free_tree(executor, tree);
}

void gx_plan_cache_init(gx_executor *executor, gx_plan_cache *plans, const gx_graph *graph,
                        size_t capture_count) {
    gx_device_set *devices = &executor->devices;
    plans->graph = graph;
    plans->frame = (gx_frame){devices, graph->input_count + capture_count};
    plans->arguments = (gx_frame){devices};
    gx_arena_init(&plans->arena, devices->allocator);
    for (size_t turn = 0; turn < GX_COUNT(plans->turn_arenas); turn++)
        gx_arena_init(&plans->turn_arenas[turn], devices->allocator);
}

void gx_plan_cache_free(gx_executor *executor, gx_plan_cache *plans) {
    while (plans->trees)
        drop_tree(executor, &plans->trees);
    gx_frame_clear(&plans->frame);
    gx_frame_clear(&plans->arguments);
    gx_arena_free(&plans->arena);
    for (size_t turn = 0; turn < GX_COUNT(plans->turn_arenas); turn++)
        gx_arena_free(&plans->turn_arenas[turn]);
}

/* The plan in use is always its plan cache's first. */
static gx_status plan_or_drop(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                              gx_error *error) {
    gx_status status = gx_segment_plan(call, call->plans->trees, parent, out, error);
    if (status != GX_OK)
        drop_tree(call->executor, &call->plans->trees);
    return status;
}

static gx_status make_tree(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_plan_cache *plans = call->plans;
    const gx_allocator *allocator = call->executor->devices.allocator;
    gx_plan_tree *tree = gx_allocate(allocator, 1, sizeof *tree);
    if (!tree)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_arena_init(&tree->arena, allocator);
    tree->wiring = call->executor->wiring;
    tree->next = plans->trees;
    plans->trees = tree;
    GX_TRY(plan_or_drop(call, NULL, out, error));
    tree->segment = *out;
    gx_plan_tree **link = &plans->trees;
    for (size_t count = 0; *link && count < MOST_TREES; count++)
        link = &(*link)->next;
    if (*link)
        drop_tree(call->executor, link);
    return GX_OK;
}

static gx_status find_first_segment(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_plan_cache *plans = call->plans;
    if (plans->trees && plans->trees->fork_count > MOST_FORKS)
        drop_tree(call->executor, &plans->trees);
    for (gx_plan_tree **link = &plans->trees; *link; link = &(*link)->next) {
        gx_plan_tree *tree = *link;
        bool fits = false;
        if (call->caller || gx_hash_equal(tree->wiring, call->executor->wiring))
            GX_TRY(gx_segment_fits(call, tree->segment, &fits, error));
        if (!fits)
            continue;
        *link = tree->next;
        tree->next = plans->trees;
        plans->trees = tree;
        *out = tree->segment;
        return GX_OK;
    }
    return make_tree(call, out, error);
}

static gx_status find_next_segment(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                                   gx_error *error) {
    gx_segment **link = &parent->children;
    for (; *link; link = &(*link)->sibling) {
        bool fits = false;
        GX_TRY(gx_segment_fits(call, *link, &fits, error));
        if (fits)
            break;
    }
    if (*link) {
        *out = *link;
        *link = (*out)->sibling;
    } else {
        GX_TRY(plan_or_drop(call, parent, out, error));
        if (parent->children)
            parent->tree->fork_count++;
    }
    (*out)->sibling = parent->children;
    parent->children = *out;
    return GX_OK;
}

static gx_status run_stage(const gx_invocation *call, gx_stage *stage, gx_error *error) {
    GX_TRY(gx_limits_check(call->executor, error));
    if (stage->device && stage->device->info->is_absent)
        return gx_stage_emulate(call, stage, error);
    if (stage->device)
        return gx_stage_launch(call, stage, error);
    for (size_t index = 0; index < stage->tasks.count; index++) {
        const gx_task *task = stage->tasks.items[index];
        if (index > 0)
            GX_TRY(gx_limits_check(call->executor, error));
        gx_algebra *algebra = stage->segment->tree->algebra;
        GX_TRY(call->executor->is_profiling ? gx_task_profile(call, algebra, task, error)
                                            : gx_task_run(call, algebra, task, error));
        GX_TRY(gx_task_keep_values(call, task, error));
    }
    return GX_OK;
}

/* The stages up to the last that has a body, whose plans exist only once it has run. */
static size_t count_dry_run_stages(const gx_segment *segment) {
    for (size_t count = segment->stages.count; count > 0; count--) {
        const gx_stage *stage = segment->stages.items[count - 1];
        for (size_t index = 0; index < stage->tasks.count; index++)
            if (gx_task_is_control(stage->tasks.items[index]))
                return count;
    }
    return 0;
}

static gx_status run_segment(const gx_invocation *call, const gx_segment *segment,
                             gx_error *error) {
    bool is_dry_run = call->executor->is_dry_run;
    if (is_dry_run)
        GX_TRY(gx_report_segment(call, segment, error));
    bool ends_dry_run = is_dry_run && segment->results && !call->caller;
    size_t count = ends_dry_run ? count_dry_run_stages(segment) : segment->stages.count;
    for (size_t index = 0; index < count; index++)
        GX_TRY(run_stage(call, segment->stages.items[index], error));
    if (!segment->results || ends_dry_run)
        return GX_OK;
    for (size_t output = 0; output < call->plans->graph->output_count; output++)
        if (segment->results[output].is_copy)
            GX_TRY(gx_result_copy(call, segment->tree->algebra, &segment->results[output], error));
    return GX_OK;
}

gx_status gx_plan_cache_run(const gx_invocation *call, const gx_result **results, gx_error *error) {
    gx_segment *segment = NULL;
    GX_TRY(gx_limits_check(call->executor, error)); /* a loop's body may have no stage */
    GX_TRY(find_first_segment(call, &segment, error));
    GX_TRY(run_segment(call, segment, error));
    while (!segment->results) {
        GX_TRY(find_next_segment(call, segment, &segment, error));
        GX_TRY(run_segment(call, segment, error));
    }
    *results = segment->results;
    return GX_OK;
}
