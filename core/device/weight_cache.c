#include "core/device/weight_cache.h"

#include "base/os/threads.h"

gx_weight_caches *gx_weight_caches_new(const gx_allocator *allocator) {
    gx_weight_caches *caches = gx_allocate(allocator, 1, sizeof *caches);
    if (!caches)
        return NULL;
    caches->allocator = allocator;
    gx_mutex_init(&caches->lock);
    return caches;
}

void gx_weight_caches_free(gx_weight_caches *caches) {
    if (!caches)
        return;
    gx_mutex_destroy(&caches->lock);
    gx_release(caches->allocator, caches);
}

static gx_weight_cache *find_or_make(gx_weight_caches *caches, const gx_backend *backend,
                                     uintptr_t domain, gx_precision precision) {
    for (gx_weight_cache *cache = caches->first; cache && domain != 0; cache = cache->next)
        if (cache->backend == backend && cache->memory_domain == domain &&
            cache->precision == precision && !gx_mutex_was_abandoned(&cache->lock))
            return cache;
    gx_weight_cache *made = gx_allocate(caches->allocator, 1, sizeof *made);
    if (!made)
        return NULL;
    *made = (gx_weight_cache){caches->first, backend, domain, precision};
    gx_mutex_init(&made->lock);
    gx_arena_init(&made->arena, caches->allocator);
    gx_meter_init(&made->table_meter, caches->allocator, 0);
    caches->first = made;
    return made;
}

gx_weight_cache *gx_weight_cache_join(gx_weight_caches *caches, const gx_backend *backend,
                                      const gx_device_info *info, gx_precision precision) {
    gx_mutex_lock(&caches->lock);
    gx_weight_cache *cache = find_or_make(caches, backend, info->memory_domain, precision);
    if (cache)
        cache->users++;
    gx_mutex_unlock(&caches->lock);
    return cache;
}

/* Returns whether that was its last user. */
static bool drop_user(gx_weight_caches *caches, gx_weight_cache *cache) {
    gx_mutex_lock(&caches->lock);
    bool is_last = --cache->users == 0;
    gx_weight_cache **link = &caches->first;
    while (*link != cache)
        link = &(*link)->next;
    if (is_last)
        *link = cache->next;
    gx_mutex_unlock(&caches->lock);
    return is_last;
}

void gx_weight_cache_leave(gx_weight_caches *caches, gx_weight_cache *cache, gx_device *device) {
    if (!cache || !drop_user(caches, cache))
        return;
    for (size_t index = 0; index < cache->blocks.count; index++)
        if (cache->blocks.items[index])
            cache->backend->free(device, cache->blocks.items[index]);
    for (gx_routine_tables *tables = cache->tables; tables; tables = tables->next)
        gx_arena_free(&tables->arena);
    gx_arena_free(&cache->arena);
    gx_mutex_destroy(&cache->lock);
    gx_release(caches->allocator, cache);
}
