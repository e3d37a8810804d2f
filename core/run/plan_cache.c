#include "core/run/plan_cache.h"

#include "core/run/background.h"
#include "core/run/executor.h"

/* Segments share their plan's arena, so a plan that has forked too often goes as a whole. */
enum {
    FEWEST_TREES = 32,
    MOST_TREES = 128,
    MOST_BYTES = 1 << 30, /* a plan may take 100 MB */
    MOST_FORKS = 256
};

gx_plan_tree *gx_plan_tree_new(const gx_allocator *allocator, gx_hash wiring) {
    gx_plan_tree *tree = gx_allocate(allocator, 1, sizeof *tree);
    if (!tree)
        return NULL;
    gx_arena_init(&tree->arena, allocator);
    tree->wiring = wiring;
    return tree;
}

static void free_tree(gx_executor *executor, gx_plan_tree *tree) {
    gx_device_set *devices = &executor->devices;
    gx_background_abandon(executor, tree);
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
    free_tree(plans->executor, tree);
}

void gx_plan_cache_init(gx_plan_cache *plans, gx_executor *executor, const gx_graph *graph,
                        size_t capture_count) {
    gx_device_set *devices = &executor->devices;
    plans->executor = executor;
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
    if (!plans->executor)
        return;
    gx_background_abandon(plans->executor, NULL);
    gx_plan_cache_update(plans);
    while (plans->trees)
        drop_tree(plans, &plans->trees);
    gx_frame_clear(&plans->frame);
    gx_frame_clear(&plans->body.arguments);
    free_arenas(&plans->body);
}

static void push_tree(gx_plan_cache *plans, gx_plan_tree *tree) {
    tree->next = plans->trees;
    plans->trees = tree;
}

static gx_plan_tree **link_to(gx_plan_cache *plans, const gx_plan_tree *tree) {
    gx_plan_tree **link = &plans->trees;
    while (*link != tree)
        link = &(*link)->next;
    return link;
}

/* Drops the plans that were used longest ago. General ones are counted apart, and a new plan never
 * pushes out one of the other kind, which its maker may be holding. */
static void make_room(gx_plan_cache *plans, bool is_general) {
    bool is_sweep = plans->executor->planning.guards_hunches;
    size_t count = 0;
    size_t bytes = 0;
    for (gx_plan_tree **link = &plans->trees; *link;) {
        if ((*link)->segment->is_general != is_general) {
            link = &(*link)->next;
            continue;
        }
        bool is_few = count < FEWEST_TREES && !is_sweep; /* a sweep fills the cache at once */
        bool stays = is_few || (count < MOST_TREES && bytes < MOST_BYTES);
        count++;
        bytes += (*link)->arena.bytes;
        if (stays)
            link = &(*link)->next;
        else
            drop_tree(plans, link);
    }
}

void gx_plan_cache_update(gx_plan_cache *plans) {
    gx_executor *executor = plans->executor;
    if (plans->trees && plans->trees->fork_count > MOST_FORKS)
        drop_tree(plans, &plans->trees);
    gx_plan_tree *tree = plans == &executor->main ? gx_background_take_plans(executor) : NULL;
    if (!tree)
        return;
    while (tree) {
        gx_plan_tree *next = tree->next;
        executor->statistics.plans_made += tree->segment != NULL;
        if (tree->segment)
            push_tree(plans, tree);
        else
            free_tree(executor, tree);
        tree = next;
    }
    make_room(plans, false);
    make_room(plans, true);
}

static gx_segment *root_of(const gx_plan_tree *tree) {
    return tree ? tree->segment : NULL;
}

gx_status gx_plan_cache_search(const gx_invocation *call, const gx_segment *parent, bool is_general,
                               gx_segment **out, gx_error *error) {
    bool fits = false;
    for (*out = parent ? parent->children : root_of(call->plans->trees); *out;
         *out = parent ? (*out)->sibling : root_of((*out)->tree->next)) {
        bool is_wired = parent || call->caller ||
                        gx_hash_equal((*out)->tree->wiring, call->executor->wiring.hash);
        if (is_wired && (*out)->is_general == is_general)
            GX_TRY(gx_segment_fits(&call->executor->planning, *out, call->frame, &fits, error));
        if (fits)
            break;
    }
    return GX_OK;
}

gx_status gx_plan_cache_add(const gx_invocation *call, gx_segment *parent, bool is_general,
                            gx_segment **out, gx_error *error) {
    gx_plan_cache *plans = call->plans;
    gx_executor *executor = call->executor;
    gx_plan_tree *tree = parent
                             ? parent->tree
                             : gx_plan_tree_new(executor->devices.allocator, executor->wiring.hash);
    if (!tree)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    if (!parent)
        push_tree(plans, tree);
    gx_plan_request request = {plans->graph, call->frame, call->caller, plans->body.carried,
                               is_general};
    gx_status status = gx_segment_plan(&executor->planning, &request, tree, parent, out, error);
    if (status != GX_OK) {
        drop_tree(plans, link_to(plans, tree));
        return status;
    }
    executor->statistics.plans_made++;
    if (parent) {
        tree->fork_count += parent->children != NULL;
        (*out)->sibling = parent->children;
        parent->children = *out;
    } else {
        tree->segment = *out;
        make_room(plans, is_general);
    }
    return GX_OK;
}

/* The plan in use is always the cache's first. */
void gx_plan_cache_choose(gx_plan_cache *plans, gx_segment *segment) {
    if (!segment->parent) {
        *link_to(plans, segment->tree) = segment->tree->next;
        push_tree(plans, segment->tree);
        return;
    }
    gx_segment **link = &segment->parent->children;
    while (*link != segment)
        link = &(*link)->sibling;
    *link = segment->sibling;
    segment->sibling = segment->parent->children;
    segment->parent->children = segment;
}
