#include "core/storage/weight_pool.h"

gx_weight_pools *gx_weight_pools_new(const gx_allocator *allocator) {
    gx_weight_pools *pools = gx_allocate(allocator, 1, sizeof *pools);
    if (pools)
        *pools = (gx_weight_pools){allocator, PTHREAD_MUTEX_INITIALIZER};
    return pools;
}

void gx_weight_pools_free(gx_weight_pools *pools) {
    if (!pools)
        return;
    pthread_mutex_destroy(&pools->lock);
    gx_release(pools->allocator, pools);
}

static gx_weight_pool *find_or_make(gx_weight_pools *pools, const gx_backend *backend,
                                    uintptr_t kind, gx_precision precision) {
    for (gx_weight_pool *pool = pools->first; pool && kind != 0; pool = pool->next)
        if (pool->backend == backend && pool->kind == kind && pool->precision == precision)
            return pool;
    gx_weight_pool *made = gx_allocate(pools->allocator, 1, sizeof *made);
    if (!made)
        return NULL;
    *made =
        (gx_weight_pool){pools->first, backend, kind, precision, .lock = PTHREAD_MUTEX_INITIALIZER};
    gx_arena_init(&made->arena, pools->allocator);
    pools->first = made;
    return made;
}

gx_weight_pool *gx_weight_pool_join(gx_weight_pools *pools, const gx_backend *backend,
                                    const gx_device_info *info, gx_precision precision) {
    pthread_mutex_lock(&pools->lock);
    gx_weight_pool *pool = find_or_make(pools, backend, info->pool, precision);
    if (pool)
        pool->users++;
    pthread_mutex_unlock(&pools->lock);
    return pool;
}

/* Returns whether that was its last user. */
static bool drop_user(gx_weight_pools *pools, gx_weight_pool *pool) {
    pthread_mutex_lock(&pools->lock);
    bool is_last = --pool->users == 0;
    gx_weight_pool **link = &pools->first;
    while (*link != pool)
        link = &(*link)->next;
    if (is_last)
        *link = pool->next;
    pthread_mutex_unlock(&pools->lock);
    return is_last;
}

void gx_weight_pool_leave(gx_weight_pools *pools, gx_weight_pool *pool, gx_device *device) {
    if (!pool || !drop_user(pools, pool))
        return;
    for (size_t index = 0; index < pool->blocks.count; index++)
        if (pool->blocks.items[index])
            pool->backend->free(device, pool->blocks.items[index]);
    gx_arena_free(&pool->arena);
    pthread_mutex_destroy(&pool->lock);
    gx_release(pools->allocator, pool);
}
