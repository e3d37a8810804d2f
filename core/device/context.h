/* A device is an open device and what an executor keeps on it for all of its plans: weights,
 * working blocks, the parameter block and recordings. */
#ifndef GX_CORE_DEVICE_CONTEXT_H
#define GX_CORE_DEVICE_CONTEXT_H

#include "backends/registry.h"
#include "core/device/weight_cache.h"
#include "core/tools.h"

#define GX_MAX_WORKING_BLOCKS 256
#define GX_MAX_RECORDINGS 512

/* Kernels may load and store this many bytes at once. */
#define GX_WIDEST_ACCESS 16

/* Where a value is on a device. An imported block stays the same while its address changes. */
typedef struct gx_device_copy {
    gx_span span;
    const void *address;
} gx_device_copy;

/* A stage's use of one set of addresses, and its recording once it has one. */
typedef struct gx_replay {
    const void *owner;
    size_t copy_count;
    gx_device_copy *copies; /* of the stage's inputs and outputs */
    uint64_t last_use;      /* on the device's clock; 0 for never */
    gx_recording *recording;
} gx_replay;

typedef struct gx_device_context {
    const gx_backend *backend;
    gx_device *handle;
    const gx_device_info *info;
    size_t index;
    gx_statistics *statistics;
    bool is_busy;     /* work has been queued since the last wait */
    bool runs_ahead;  /* in this run: replays are not waited for, and their faults are read later */
    bool has_faulted; /* any wait has found a fault, and so cleared it */
    uint64_t clock;

    const struct gx_device_set *devices;
    struct gx_device_context *next_donor;
    gx_weight_cache *weight_cache; /* NULL until it has weights */
    uint64_t held_bytes;           /* in blocks other than the weight cache's */
    uint64_t pinned_bytes;         /* in blocks on the host, which those leave out */

    gx_span working[GX_MAX_WORKING_BLOCKS];

    gx_span zeros;
    gx_span parameters;
    int64_t *parameter_values; /* what the block holds */
    size_t parameter_count;

    size_t recorded_count;
    gx_replay *recorded[GX_MAX_RECORDINGS];
} gx_device_context;

typedef struct gx_device_set {
    const gx_allocator *allocator;
    gx_weight_caches *weight_caches;
    gx_precision precision;
    uint64_t memory_limit; /* for each device; 0 for none */
    size_t count;
    gx_device_context items[GX_MAX_DEVICES];
} gx_device_set;

/* Sizes fall into buckets: exact up to 8, then four for each doubling. */
int64_t gx_bucket_low(int64_t value);
int64_t gx_bucket_high(int64_t value);

static inline uint64_t gx_round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

/* Opens the devices as gx_registry_open() does. The members before `count` must be set. */
gx_status gx_device_set_open(gx_device_set *devices, const char *names,
                             const gx_backend *substitute, gx_device_options options,
                             gx_statistics *statistics, gx_error *error);
void gx_device_set_close(gx_device_set *devices);

/* Opens another device of the device's backend. */
gx_status gx_device_open_again(const gx_device_context *device, gx_device_options options,
                               gx_device **out, gx_error *error);

/* Frees all that is on the device's device and closes it. No plan or storage may still use it. */
void gx_device_replace(gx_device_context *device, gx_device *handle);

/* Waits for every device that is busy. */
gx_status gx_device_set_settle(gx_device_set *devices, gx_error *error);

/* The most bytes that one span can have. */
uint64_t gx_device_span_limit(const gx_device_context *device);

/* The aligned room that a span of `bytes`, at most the limit, takes in a block. */
uint64_t gx_device_room(const gx_device_context *device, uint64_t bytes);

/* The bytes in all of its blocks, those of its weight cache included. */
uint64_t gx_device_held_bytes(const gx_device_context *device);

/* A new block, within the memory limit. The caller counts its bytes. */
gx_status gx_device_alloc(gx_device_context *device, uint64_t bytes, gx_block **out,
                          gx_error *error);

/* Makes `whole`, which is zeroed or spans a whole block, hold at least `bytes`. Growing loses its
 * contents, and the recordings that use it. */
gx_status gx_device_reserve(gx_device_context *device, gx_span *whole, uint64_t bytes,
                            gx_error *error);
void gx_device_free(gx_device_context *device, gx_span *whole);

/* The same two for pinned host memory, if the backend has that. The limit holds for it apart. */
gx_status gx_device_reserve_pinned(gx_device_context *device, gx_span *whole, uint64_t bytes,
                                   gx_error *error);
void gx_device_free_pinned(gx_device_context *device, gx_span *whole);

/* Frees a block that was imported. */
void gx_device_free_import(gx_device_context *device, gx_span *whole);

/* Frees the working blocks and the recordings. */
void gx_device_trim(gx_device_context *device);

/* Working memory is one range of offsets, cut into blocks at multiples of the span limit. */
gx_status gx_device_reserve_working(gx_device_context *device, uint64_t bytes, gx_error *error);
gx_span gx_device_working_span(const gx_device_context *device, uint64_t offset, uint64_t size);

/* Each moves `bytes` bytes at the start of its spans. */
gx_status gx_device_upload(gx_device_context *device, gx_span to, const void *from, size_t bytes,
                           gx_error *error);
gx_status gx_device_download(gx_device_context *device, gx_span from, void *to, size_t bytes,
                             gx_error *error);
gx_status gx_device_copy_span(gx_device_context *device, gx_span to, gx_span from, size_t bytes,
                              gx_error *error);

gx_status gx_device_clear(gx_device_context *device, gx_span span, gx_error *error);

/* Makes the parameter block begin with these values; it is written only if it does not. */
gx_status gx_device_write_parameters(gx_device_context *device, const int64_t *values, size_t count,
                                     gx_error *error);

gx_status gx_device_wait(gx_device_context *device, gx_fault *fault, gx_error *error);

/* ---- Recordings ---- */

/* Records the launches, making way if the device has too many recordings. */
gx_status gx_device_record(gx_device_context *device, gx_replay *replay, const gx_launch *launches,
                           size_t count, gx_error *error);
void gx_device_discard(gx_device_context *device, gx_replay *replay);
void gx_device_discard_owned(gx_device_context *device, const void *owner);
void gx_device_discard_using(gx_device_context *device, const gx_block *block);
void gx_device_discard_all(gx_device_context *device);

#endif
