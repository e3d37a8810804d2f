/* A pool has a model's weights in one device's memory. The lanes of all its executors share one
 * where their devices can use each other's blocks; any other lane has one to itself. */
#ifndef GX_CORE_STORAGE_WEIGHT_POOL_H
#define GX_CORE_STORAGE_WEIGHT_POOL_H

#include "backends/backend.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct gx_weight_pool {
    struct gx_weight_pool *next;
    const gx_backend *backend;
    uintptr_t kind; /* as `pool` in gx_device_info */
    gx_precision precision;
    size_t users;           /* changed under the lock of its list */
    _Atomic uint64_t bytes; /* of its blocks */

    pthread_mutex_t lock; /* for the rest. Work that fills a weight has ended when it is released */
    gx_arena arena;
    gx_table weights; /* by identity */
    GX_ARRAY(gx_block *) blocks;
} gx_weight_pool;

/* The pools of one model. */
typedef struct gx_weight_pools {
    const gx_allocator *allocator;
    pthread_mutex_t lock;
    gx_weight_pool *first;
    struct gx_lane *donors; /* open WebGPU lanes, which can share only by using one WGPUDevice */
} gx_weight_pools;

/* NULL when memory runs out. */
gx_weight_pools *gx_weight_pools_new(const gx_allocator *allocator);
void gx_weight_pools_free(gx_weight_pools *pools);

/* Finds or makes the pool for a device; NULL when memory runs out. */
gx_weight_pool *gx_weight_pool_join(gx_weight_pools *pools, const gx_backend *backend,
                                    const gx_device_info *info, gx_precision precision);

/* The last to leave frees the weights, through its own device. */
void gx_weight_pool_leave(gx_weight_pools *pools, gx_weight_pool *pool, gx_device *device);

#endif
