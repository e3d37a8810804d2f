/* Running a graph: its cache of plans, and the way down a plan's tree of segments. */
#include "core/executor/executor.h"

/* Segments share their plan's arena, so a plan that has forked too often goes as a whole. */
enum {
    MOST_ROOTS = 32,
    MOST_FORKS = 256
};

static void free_root(gx_executor *executor, gx_root *root) {
    gx_lanes *lanes = &executor->lanes;
    (void)gx_lanes_settle(lanes, NULL); /* a device that has failed says so at its next use */
    for (size_t index = 0; index < lanes->count; index++)
        gx_lane_discard_owned(&lanes->items[index], root);
    for (size_t index = 0; index < root->compiled.count; index++) {
        const gx_compiled *compiled = &root->compiled.items[index];
        const gx_lane *lane = compiled->lane;
        for (size_t program = 0; program < compiled->count; program++)
            if (compiled->programs[program])
                lane->backend->release(lane->device, compiled->programs[program]);
    }
    gx_arena_free(&root->arena);
    gx_release(lanes->allocator, root);
}

static void drop_root(gx_executor *executor, gx_root **link) {
    gx_root *root = *link;
    *link = root->next;
    free_root(executor, root);
}

void gx_routine_init(gx_executor *executor, gx_routine *routine, const gx_graph *graph,
                     size_t capture_count) {
    gx_lanes *lanes = &executor->lanes;
    routine->graph = graph;
    routine->frame = (gx_frame){lanes, graph->input_count + capture_count};
    routine->arguments = (gx_frame){lanes};
    gx_arena_init(&routine->arena, lanes->allocator);
    for (size_t turn = 0; turn < GX_COUNT(routine->turn_arenas); turn++)
        gx_arena_init(&routine->turn_arenas[turn], lanes->allocator);
}

void gx_routine_free(gx_executor *executor, gx_routine *routine) {
    while (routine->roots)
        drop_root(executor, &routine->roots);
    gx_frame_clear(&routine->frame);
    gx_frame_clear(&routine->arguments);
    gx_arena_free(&routine->arena);
    for (size_t turn = 0; turn < GX_COUNT(routine->turn_arenas); turn++)
        gx_arena_free(&routine->turn_arenas[turn]);
}

/* The plan in use is always its routine's first. */
static gx_status plan_or_drop(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                              gx_error *error) {
    gx_status status = gx_segment_plan(call, call->routine->roots, parent, out, error);
    if (status != GX_OK)
        drop_root(call->executor, &call->routine->roots);
    return status;
}

static gx_status make_root(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_routine *routine = call->routine;
    const gx_allocator *allocator = call->executor->lanes.allocator;
    gx_root *root = gx_allocate(allocator, 1, sizeof *root);
    if (!root)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_arena_init(&root->arena, allocator);
    root->wiring = call->executor->wiring;
    root->next = routine->roots;
    routine->roots = root;
    GX_TRY(plan_or_drop(call, NULL, out, error));
    root->segment = *out;
    gx_root **link = &routine->roots;
    for (size_t count = 0; *link && count < MOST_ROOTS; count++)
        link = &(*link)->next;
    if (*link)
        drop_root(call->executor, link);
    return GX_OK;
}

static gx_status find_first_segment(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_routine *routine = call->routine;
    if (routine->roots && routine->roots->fork_count > MOST_FORKS)
        drop_root(call->executor, &routine->roots);
    for (gx_root **link = &routine->roots; *link; link = &(*link)->next) {
        gx_root *root = *link;
        bool fits = false;
        if (call->caller || gx_hash_equal(root->wiring, call->executor->wiring))
            GX_TRY(gx_segment_fits(call, root->segment, &fits, error));
        if (!fits)
            continue;
        *link = root->next;
        root->next = routine->roots;
        routine->roots = root;
        *out = root->segment;
        return GX_OK;
    }
    return make_root(call, out, error);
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
            parent->root->fork_count++;
    }
    (*out)->sibling = parent->children;
    parent->children = *out;
    return GX_OK;
}

static gx_status run_stage(const gx_invocation *call, gx_stage *stage, gx_error *error) {
    GX_TRY(gx_limits_check(call->executor, error));
    if (stage->lane && stage->lane->info->is_absent)
        return gx_stage_emulate(call, stage, error);
    if (stage->lane)
        return gx_stage_launch(call, stage, error);
    for (size_t index = 0; index < stage->tasks.count; index++) {
        const gx_task *task = stage->tasks.items[index];
        if (index > 0)
            GX_TRY(gx_limits_check(call->executor, error));
        gx_algebra *algebra = stage->segment->root->algebra;
        GX_TRY(call->executor->is_profiling ? gx_task_profile(call, algebra, task, error)
                                            : gx_task_run(call, algebra, task, error));
        GX_TRY(gx_task_keep_values(call, task, error));
    }
    return GX_OK;
}

/* The stages up to the last that has a body, whose plans exist only once it has run. */
static size_t count_stages_to_rehearse(const gx_segment *segment) {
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
    bool is_rehearsing = call->executor->is_rehearsing;
    if (is_rehearsing)
        GX_TRY(gx_report_segment(call, segment, error));
    bool ends_rehearsal = is_rehearsing && segment->results && !call->caller;
    size_t count = ends_rehearsal ? count_stages_to_rehearse(segment) : segment->stages.count;
    for (size_t index = 0; index < count; index++)
        GX_TRY(run_stage(call, segment->stages.items[index], error));
    if (!segment->results || ends_rehearsal)
        return GX_OK;
    for (size_t output = 0; output < call->routine->graph->output_count; output++)
        if (segment->results[output].is_copy)
            GX_TRY(gx_result_copy(call, segment->root->algebra, &segment->results[output], error));
    return GX_OK;
}

gx_status gx_routine_run(const gx_invocation *call, const gx_result **results, gx_error *error) {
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
