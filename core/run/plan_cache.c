#include "core/run/plan_cache.h"

#include "core/run/executor.h"

/* Segments share their plan's arena, so a plan that has forked too often goes as a whole. */
enum {
    MOST_TREES = 32,
    MOST_FORKS = 256,
    MOST_SWEPT_BYTES = 1 << 30 /* a sweep fills the cache at once, and a plan may take 100 MB */
};

static void free_tree(gx_device_set *devices, gx_plan_tree *tree) {
    (void)gx_device_set_settle(devices, NULL); /* one that has failed says so at its next use */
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

static void drop_tree(const gx_plan_cache *plans, gx_plan_tree **link) {
    gx_plan_tree *tree = *link;
    *link = tree->next;
    free_tree(plans->frame.devices, tree);
}

void gx_plan_cache_init(gx_plan_cache *plans, gx_device_set *devices, const gx_graph *graph,
                        size_t capture_count) {
    plans->graph = graph;
    plans->frame = (gx_frame){devices, graph->input_count + capture_count};
    gx_body_memory *body = &plans->body;
    body->arguments = (gx_frame){devices};
    gx_arena_init(&body->arena, devices->allocator);
    for (size_t turn = 0; turn < GX_COUNT(body->turn_arenas); turn++)
        gx_arena_init(&body->turn_arenas[turn], devices->allocator);
}

static void free_arenas(gx_body_memory *body) {
    gx_arena_free(&body->arena);
    for (size_t turn = 0; turn < GX_COUNT(body->turn_arenas); turn++)
        gx_arena_free(&body->turn_arenas[turn]);
}

static void empty_frame(gx_frame *frame) {
    for (size_t slot = frame->input_count; slot < frame->count; slot++)
        gx_storage_empty(frame->storages[slot]);
}

void gx_plan_cache_trim(gx_plan_cache *plans) {
    empty_frame(&plans->frame);
    empty_frame(&plans->body.arguments);
    free_arenas(&plans->body);
}

void gx_plan_cache_clear(gx_plan_cache *plans) {
    while (plans->trees)
        drop_tree(plans, &plans->trees);
    gx_frame_clear(&plans->frame);
    gx_frame_clear(&plans->body.arguments);
    free_arenas(&plans->body);
}

/* The plan in use is always the cache's first. */
static gx_status plan_or_drop(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                              gx_error *error) {
    gx_plan_cache *plans = call->plans;
    gx_plan_request request = {plans->graph, call->frame, call->caller, plans->body.carried};
    gx_status status =
        gx_segment_plan(&call->executor->planning, &request, plans->trees, parent, out, error);
    if (status != GX_OK)
        drop_tree(plans, &plans->trees);
    return status;
}

static gx_status make_tree(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_plan_cache *plans = call->plans;
    const gx_allocator *allocator = call->executor->devices.allocator;
    gx_plan_tree *tree = gx_allocate(allocator, 1, sizeof *tree);
    if (!tree)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_arena_init(&tree->arena, allocator);
    tree->wiring = call->executor->wiring.hash;
    tree->next = plans->trees;
    plans->trees = tree;
    GX_TRY(plan_or_drop(call, NULL, out, error));
    tree->segment = *out;
    gx_plan_tree **link = &plans->trees;
    size_t bytes = 0;
    for (size_t count = 0; *link && count < MOST_TREES && bytes < MOST_SWEPT_BYTES; count++) {
        bytes += call->executor->planning.guards_hunches ? (*link)->arena.bytes : 0;
        link = &(*link)->next;
    }
    while (*link)
        drop_tree(plans, link);
    return GX_OK;
}

static gx_status find_first_segment(const gx_invocation *call, gx_segment **out, gx_error *error) {
    gx_plan_cache *plans = call->plans;
    if (plans->trees && plans->trees->fork_count > MOST_FORKS)
        drop_tree(plans, &plans->trees);
    for (gx_plan_tree **link = &plans->trees; *link; link = &(*link)->next) {
        gx_plan_tree *tree = *link;
        bool fits = false;
        if (call->caller || gx_hash_equal(tree->wiring, call->executor->wiring.hash))
            GX_TRY(gx_segment_fits(&call->executor->planning, tree->segment, call->frame, &fits,
                                   error));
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
        GX_TRY(gx_segment_fits(&call->executor->planning, *link, call->frame, &fits, error));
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

gx_status gx_plan_cache_find(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                             gx_error *error) {
    return parent ? find_next_segment(call, parent, out, error)
                  : find_first_segment(call, out, error);
}
