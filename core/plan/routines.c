/* Offering a task to a backend's routines, and finding or making their tables. */
#include "core/plan/planner.h"

typedef struct preparation {
    const gx_routine *routine;
    gx_routine_setup setup;
    gx_weight_cache *cache;
    gx_routine_tables made; /* which the cache takes over only once they are whole */
    const void *root;
} preparation;

static gx_hash key_of(const preparation *work) {
    const gx_routine_setup *setup = &work->setup;
    gx_hash key = gx_hash_integer((gx_hash){0}, (uintptr_t)work->routine);
    key = gx_hash_integer(gx_hash_integer(key, setup->node->id), setup->variant);
    for (size_t input = 0; input < setup->node->input_count; input++)
        key = gx_hash_integer(key, setup->inputs[input] ? setup->inputs[input]->type : GX_NONE);
    return key;
}

static gx_status prepare(void *context, gx_error *error) {
    (void)error;
    preparation *work = context;
    return work->routine->prepare(&work->setup, &work->made.root);
}

static gx_status find_or_prepare(void *context, gx_error *error) {
    preparation *work = context;
    gx_weight_cache *cache = work->cache;
    gx_hash key = key_of(work);
    gx_routine_tables *tables = gx_table_get(&cache->prepared, &key, sizeof key);
    if (!tables) {
        GX_TRY(gx_arena_guard_both(work->setup.arena, work->setup.scratch, prepare, work, error));
        tables = gx_arena_copy(&cache->arena, &work->made, 1, sizeof *tables);
        gx_table_put(&cache->prepared, &cache->arena, &key, sizeof key, tables);
        tables->next = cache->tables;
        cache->tables = tables;
        cache->bytes += tables->arena.bytes;
        work->made = (gx_routine_tables){0};
    }
    work->root = tables->root;
    return GX_OK;
}

static gx_status find_tables(gx_device_context *device, const gx_inference *node,
                             gx_routine_choice choice, const void **out) {
    GX_TRY(gx_device_join_weight_cache(device, node->error));
    gx_weight_cache *cache = device->weight_cache;
    gx_arena scratch;
    preparation work = {choice.routine,
                        {device->handle, node->node, node->inputs, choice.variant, &work.made.arena,
                         &scratch, node->error},
                        cache};
    gx_arena_init(&scratch, device->set->allocator);
    gx_arena_init(&work.made.arena, &cache->table_meter.allocator);
    gx_mutex_lock(&cache->lock);
    cache->table_meter.limit = device->set->memory_limit;
    gx_status status = gx_arena_guard(&cache->arena, find_or_prepare, &work, node->error);
    status = gx_meter_explain(&cache->table_meter, status, node->error);
    gx_arena_free(&work.made.arena);
    gx_mutex_unlock(&cache->lock);
    gx_arena_free(&scratch);
    *out = work.root;
    return status == GX_OK ? GX_OK : gx_node_blame(node->node, status, node->error);
}

gx_status gx_planner_find_routine(gx_planner *planner, gx_task *task, gx_device_context *device) {
    if (!device->backend->find_routine)
        return GX_OK;
    const gx_node *node = task->node;
    const gx_fact **inputs = GX_NEW_ARRAY(&planner->scratch, const gx_fact *, node->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        inputs[input] = task->inputs[input] ? &task->inputs[input]->fact : NULL;
    gx_inference asked = {planner->algebra, node, inputs, task->facts, planner->error};
    gx_routine_choice choice = device->backend->find_routine(device->handle, &asked);
    task->routine = choice.routine;
    if (choice.routine && choice.routine->prepare)
        return find_tables(device, &asked, choice, &task->tables);
    return GX_OK;
}
