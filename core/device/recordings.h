/* The recordings of a device: bounded in number, and discarded before anything that they use. */
#ifndef GX_CORE_DEVICE_RECORDINGS_H
#define GX_CORE_DEVICE_RECORDINGS_H

#include "backends/backend.h"

#define GX_MAX_RECORDINGS 512

typedef struct gx_device_context gx_device_context;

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
    uint64_t last_use;      /* by its device's `recordings.clock`; 0 for never */
    gx_recording *recording;
} gx_replay;

typedef struct gx_recordings {
    uint64_t clock; /* counts the uses of replays */
    size_t count;
    gx_replay *items[GX_MAX_RECORDINGS];
} gx_recordings;

/* Records the launches, making way if the device has too many recordings. */
gx_status gx_device_record(gx_device_context *device, gx_replay *replay, const gx_launch *launches,
                           size_t count, gx_error *error);
void gx_device_discard(gx_device_context *device, gx_replay *replay);
void gx_device_discard_owned(gx_device_context *device, const void *owner);
void gx_device_discard_using(gx_device_context *device, const gx_block *block);
void gx_device_discard_all(gx_device_context *device);

#endif
