/* A weight cache has a model's weights in one device's memory. The model's executors share one
 * where their devices can use each other's blocks; any other device has one to itself. */
#ifndef GX_CORE_DEVICE_WEIGHT_CACHE_H
#define GX_CORE_DEVICE_WEIGHT_CACHE_H

#include "backends/backend.h"
#include "base/limits/meter.h"
#include "base/os/threads.h"

#include <stdatomic.h>

/* What a routine has prepared for one node. */
typedef struct gx_routine_tables {
    struct gx_routine_tables *next;
    gx_arena arena;
    const void *root;
} gx_routine_tables;

typedef struct gx_weight_cache {
    struct gx_weight_cache *next;
    const gx_backend *backend;
    uintptr_t memory_domain; /* as in gx_device_info */
    gx_precision precision;
    size_t users;           /* changed under the lock of its list */
    _Atomic uint64_t bytes; /* of its blocks and tables */

    gx_mutex lock; /* for the rest. Work that fills a weight has ended when it is released */
    gx_arena arena;
    gx_table weights; /* by identity */
    GX_ARRAY(gx_block *) blocks;

    gx_table prepared; /* gx_routine_tables, by what they were made for */
    gx_routine_tables *tables;
    gx_meter table_meter; /* with the limit of whoever prepares */
} gx_weight_cache;

/* The weight caches of one model. */
typedef struct gx_weight_caches {
    const gx_allocator *allocator;
    gx_mutex lock;
    gx_weight_cache *first;
    struct gx_device_context *donors; /* those open whose backend `shares_by_donor` */
} gx_weight_caches;

/* NULL when memory runs out. */
gx_weight_caches *gx_weight_caches_new(const gx_allocator *allocator);
void gx_weight_caches_free(gx_weight_caches *caches);

/* Finds or makes the weight cache for a device; NULL when memory runs out. */
gx_weight_cache *gx_weight_cache_join(gx_weight_caches *caches, const gx_backend *backend,
                                      const gx_device_info *info, gx_precision precision);

/* The last to leave frees the weights, through its own device. */
void gx_weight_cache_leave(gx_weight_caches *caches, gx_weight_cache *cache, gx_device *device);

#endif
