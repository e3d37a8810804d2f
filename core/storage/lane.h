/* A lane is an open device and what an executor keeps on it for all of its plans: weights, working
 * blocks, the parameter block and recordings. */
#ifndef GX_CORE_STORAGE_LANE_H
#define GX_CORE_STORAGE_LANE_H

#include "backends/registry.h"
#include "core/storage/weight_pool.h"
#include "core/tools.h"

#define GX_MAX_WORKING_BLOCKS 256
#define GX_MAX_RECORDINGS 512

/* Kernels may load and store this many bytes at once. */
#define GX_WIDEST_ACCESS 16

/* Where a value is on a device. An imported block stays the same while its address changes. */
typedef struct gx_residence {
    gx_span span;
    const void *address;
} gx_residence;

/* A stage's use of one set of addresses, and its recording once it has one. */
typedef struct gx_replay {
    const void *owner;
    size_t residence_count;
    gx_residence *residences; /* of the stage's inputs and outputs */
    uint64_t last_use;        /* on the lane's clock; 0 for never */
    gx_recording *recording;
} gx_replay;

typedef struct gx_lane {
    const gx_backend *backend;
    gx_device *device;
    const gx_device_info *info;
    size_t index;
    gx_statistics *statistics;
    bool is_busy;     /* work has been queued since the last wait */
    bool runs_ahead;  /* in this run: replays are not waited for, and their faults are read later */
    bool has_faulted; /* any wait has found a fault, and so cleared it */
    uint64_t clock;

    const struct gx_lanes *lanes;
    struct gx_lane *next_donor;
    gx_weight_pool *pool;  /* NULL until it has weights */
    uint64_t held_bytes;   /* in blocks other than the pool's */
    uint64_t pinned_bytes; /* in blocks on the host, which those leave out */

    gx_span working[GX_MAX_WORKING_BLOCKS];

    gx_span zeros;
    gx_span parameters;
    int64_t *parameter_values; /* what the block holds */
    size_t parameter_count;

    size_t recorded_count;
    gx_replay *recorded[GX_MAX_RECORDINGS];
} gx_lane;

typedef struct gx_lanes {
    const gx_allocator *allocator;
    gx_weight_pools *pools;
    gx_precision precision;
    uint64_t memory_limit; /* for each lane; 0 for none */
    size_t count;
    gx_lane items[GX_MAX_DEVICES];
} gx_lanes;

/* Sizes fall into buckets: exact up to 8, then four for each doubling. */
int64_t gx_bucket_low(int64_t value);
int64_t gx_bucket_high(int64_t value);

static inline uint64_t gx_round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

/* Opens the devices as gx_registry_open() does. The members before `count` must be set. */
gx_status gx_lanes_open(gx_lanes *lanes, const char *names, const gx_backend *substitute,
                        gx_device_options options, gx_statistics *statistics, gx_error *error);
void gx_lanes_close(gx_lanes *lanes);

/* Opens another device of the lane's backend. */
gx_status gx_lane_open_device(const gx_lane *lane, gx_device_options options, gx_device **out,
                              gx_error *error);

/* Frees all that is on the lane's device and closes it. No plan or holder may still use it. */
void gx_lane_replace_device(gx_lane *lane, gx_device *device);

/* Waits for every lane that is busy. */
gx_status gx_lanes_settle(gx_lanes *lanes, gx_error *error);

/* The most bytes that one span can have. */
uint64_t gx_lane_span_limit(const gx_lane *lane);

/* The aligned room that a span of `bytes`, at most the limit, takes in a block. */
uint64_t gx_lane_room(const gx_lane *lane, uint64_t bytes);

/* The bytes in all of its blocks, those of its pool included. */
uint64_t gx_lane_held_bytes(const gx_lane *lane);

/* A new block, within the memory limit. The caller counts its bytes. */
gx_status gx_lane_alloc(gx_lane *lane, uint64_t bytes, gx_block **out, gx_error *error);

/* Makes `whole`, which is zeroed or spans a whole block, hold at least `bytes`. Growing loses its
 * contents, and the recordings that use it. */
gx_status gx_lane_reserve(gx_lane *lane, gx_span *whole, uint64_t bytes, gx_error *error);
void gx_lane_free(gx_lane *lane, gx_span *whole);

/* The same two for pinned host memory, if the backend has that. The limit holds for it apart. */
gx_status gx_lane_reserve_pinned(gx_lane *lane, gx_span *whole, uint64_t bytes, gx_error *error);
void gx_lane_free_pinned(gx_lane *lane, gx_span *whole);

/* Frees a block that was imported. */
void gx_lane_let_go(gx_lane *lane, gx_span *whole);

/* Frees the working blocks and the recordings. */
void gx_lane_trim(gx_lane *lane);

/* Working memory is one range of offsets, cut into blocks at multiples of the span limit. */
gx_status gx_lane_reserve_working(gx_lane *lane, uint64_t bytes, gx_error *error);
gx_span gx_lane_working_span(const gx_lane *lane, uint64_t offset, uint64_t size);

/* Each moves `bytes` bytes at the start of its spans. */
gx_status gx_lane_upload(gx_lane *lane, gx_span to, const void *from, size_t bytes,
                         gx_error *error);
gx_status gx_lane_download(gx_lane *lane, gx_span from, void *to, size_t bytes, gx_error *error);
gx_status gx_lane_copy(gx_lane *lane, gx_span to, gx_span from, size_t bytes, gx_error *error);

gx_status gx_lane_clear(gx_lane *lane, gx_span span, gx_error *error);

/* Makes the parameter block begin with these values; it is written only if it does not. */
gx_status gx_lane_set_parameters(gx_lane *lane, const int64_t *values, size_t count,
                                 gx_error *error);

gx_status gx_lane_wait(gx_lane *lane, gx_fault *fault, gx_error *error);

/* ---- Recordings ---- */

/* Records the launches, making way if the lane has too many recordings. */
gx_status gx_lane_record(gx_lane *lane, gx_replay *replay, const gx_launch *launches, size_t count,
                         gx_error *error);
void gx_lane_discard(gx_lane *lane, gx_replay *replay);
void gx_lane_discard_owned(gx_lane *lane, const void *owner);
void gx_lane_discard_using(gx_lane *lane, const gx_block *block);
void gx_lane_discard_all(gx_lane *lane);

#endif
