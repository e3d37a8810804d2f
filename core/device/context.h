/* A device context is an open device with what one executor keeps there for all of its plans. A
 * device set is the executor's contexts, in order of preference. */
#ifndef GX_CORE_DEVICE_CONTEXT_H
#define GX_CORE_DEVICE_CONTEXT_H

#include "backends/registry.h"
#include "core/device/blocks.h"
#include "core/device/recordings.h"
#include "core/device/statistics.h"
#include "core/device/transfers.h"
#include "core/device/weight_cache.h"

typedef struct gx_device_set gx_device_set;

struct gx_device_context {
    const gx_backend *backend;
    gx_device *handle;
    const gx_device_info *info;
    const gx_device_set *set;
    size_t index; /* in the set */
    gx_device_context *next_donor;

    bool is_busy;     /* work has been queued since the last wait */
    bool has_faulted; /* some wait has found a fault, and so cleared it */

    gx_weight_cache *weight_cache; /* NULL until it has weights */
    gx_device_blocks blocks;
    gx_parameter_block parameters;
    gx_recordings recordings;
};

struct gx_device_set {
    const gx_allocator *allocator;
    gx_weight_caches *weight_caches;
    gx_statistics *statistics;
    gx_precision precision;
    uint64_t memory_limit; /* for each device; 0 for what it can give */
    size_t count;
    gx_device_context items[GX_MAX_DEVICES];
};

/* Opens the devices as gx_registry_open() does. The members before `count` must be set. */
gx_status gx_device_set_open(gx_device_set *devices, const char *names,
                             const gx_backend *substitute, gx_device_options options,
                             gx_error *error);
void gx_device_set_close(gx_device_set *devices);

/* Waits for every device that is busy. */
gx_status gx_device_set_settle(gx_device_set *devices, gx_error *error);

gx_status gx_device_wait(gx_device_context *device, gx_fault *fault, gx_error *error);

/* Sees to it that the device has a weight cache that can be added to. */
gx_status gx_device_join_weight_cache(gx_device_context *device, gx_error *error);

/* Opens another device of the same backend, to take the place of one that was lost. */
gx_status gx_device_open_again(const gx_device_context *device, gx_device_options options,
                               gx_device **out, gx_error *error);

/* Frees all that the context holds, closes its device, and starts afresh on `handle`. No plan or
 * tensor storage may still use the old one. */
void gx_device_replace(gx_device_context *device, gx_device *handle);

#endif
