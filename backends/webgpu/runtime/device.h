/* The WebGPU device, and what the files that drive it share.
 *
 * wgpu-native aborts on a command buffer that failed validation, on a null or empty binding and on
 * the range of a buffer that is not mapped. So every call runs in an error scope, and nothing is
 * submitted or read until its scope has come back clean. */
#ifndef GX_BACKENDS_WEBGPU_RUNTIME_DEVICE_H
#define GX_BACKENDS_WEBGPU_RUNTIME_DEVICE_H

#include "backends/backend.h"
#include "backends/webgpu/runtime/api.h"
#include "backends/webgpu/wgsl/shader.h"
#include "base/os/threads.h"

#include <stdatomic.h>

/* What the devices that use one WGPUDevice have in common. They can use each other's blocks. */
typedef struct gx_webgpu_shared {
    const gx_allocator *allocator;
    atomic_size_t users;
    gx_mutex *lock; /* for error scopes, which all threads share, the queue and the lists */
    gx_mutex own_lock;
    atomic_bool is_lost; /* callbacks set it, on any thread */
} gx_webgpu_shared;

/* A buffer of the device's own, which grows on demand. */
typedef struct gx_webgpu_spare {
    WGPUBuffer buffer;
    uint64_t size;
} gx_webgpu_spare;

/* A buffer that the host maps, and the read that is under way in it. */
typedef struct gx_webgpu_readback {
    gx_webgpu_spare spare;
    uint64_t size;                  /* being read; 0 while the buffer is idle */
    WGPUSubmissionIndex submission; /* that fills it */
    atomic_int mapping;             /* a WGPUMapAsyncStatus, or 0 until the callback has run */
} gx_webgpu_readback;

typedef struct gx_webgpu_device {
    gx_device_info info;
    gx_wgsl_target target;
    const gx_allocator *allocator;
    size_t threads;
    double spin_ms;   /* before a wait sleeps */
    double most_work; /* in one submission, counted as gx_wgsl_shader does */

    gx_wgpu wgpu;
    WGPUInstance instance;
    WGPUAdapter adapter;
    WGPUDevice handle;
    WGPUQueue queue;
    gx_webgpu_shared *shared;

    WGPUBuffer fault_word;
    WGPUBuffer symbols;     /* the parameters of the launches that run next */
    WGPUBuffer placeholder; /* bound in place of an empty span */
    gx_webgpu_readback readback;
    gx_webgpu_readback upload; /* mapped for writing, between uploads */
    gx_webgpu_readback events[GX_EVENTS];
    WGPUSubmissionIndex submission; /* the last */
    atomic_int work_done;           /* a WGPUQueueWorkDoneStatus, or 0 until the callback has run */
    gx_webgpu_spare detour;         /* for copies within one buffer */
    gx_webgpu_spare scratch;        /* between the two dispatches of a shader */
    uint64_t unsent_bytes;          /* written to the queue since the last submission */
    bool may_have_faulted;

    struct gx_webgpu_pipeline *pipelines; /* the most recently wanted first */
    struct gx_webgpu_program *programs;
} gx_webgpu_device;

typedef struct gx_webgpu_block {
    const gx_webgpu_shared *owner;
    WGPUBuffer buffer;
    uint64_t size;
    uint64_t room; /* in the buffer, which a binding must not overrun */
    atomic_bool was_bound;
    bool is_imported;
} gx_webgpu_block;

static inline gx_webgpu_device *gx_webgpu_device_of(gx_device *device) {
    return (gx_webgpu_device *)device;
}

static inline gx_webgpu_block *gx_webgpu_block_of(gx_block *block) {
    return (gx_webgpu_block *)block;
}

/* For a power of two `multiple`, and sizes that a buffer can have. */
static inline uint64_t gx_webgpu_round_up(uint64_t size, uint64_t multiple) {
    return (size + multiple - 1) & ~(multiple - 1);
}

/* ---- device.c ---- */

gx_status gx_webgpu_open(const gx_device_options *options, gx_device **out, gx_error *error);
void gx_webgpu_close(gx_device *opaque);
void gx_webgpu_lose(gx_device *opaque);

/* ---- adapter.c ---- */

/* Sets the device's handles. Unless it `is_plain`, the adapter's own limits are asked for first. */
gx_status gx_webgpu_request_device(gx_webgpu_device *device, bool is_plain, gx_error *error);

/* ---- probe.c ---- */

/* Runs a small shader. A device on which that fails has none. */
bool gx_webgpu_has_ieee_halves(gx_webgpu_device *device);

/* ---- commands.c ---- */

/* `leave` reports the first error since `enter`, as a failure to do `what`. */
void gx_webgpu_enter(gx_webgpu_device *device);
gx_status gx_webgpu_leave(gx_webgpu_device *device, const char *what, gx_error *error);

gx_status gx_webgpu_check_alive(gx_webgpu_device *device, gx_error *error);

/* `begin` enters a scope; `submit` leaves it, and releases the encoder whatever happens. */
WGPUCommandEncoder gx_webgpu_begin(gx_webgpu_device *device);
gx_status gx_webgpu_submit(gx_webgpu_device *device, WGPUCommandEncoder encoder, const char *what,
                           gx_error *error);

/* The halves of `submit`. Commands that have waited may be sent only straight after a `probe`,
 * which finds out whether the device is still there. `send` and `drop` set them to NULL. */
gx_status gx_webgpu_finish(gx_webgpu_device *device, WGPUCommandEncoder encoder, const char *what,
                           WGPUCommandBuffer *out, gx_error *error);
void gx_webgpu_send(gx_webgpu_device *device, WGPUCommandBuffer *commands);
void gx_webgpu_commands_drop(gx_webgpu_device *device, WGPUCommandBuffer *commands);
gx_status gx_webgpu_probe(gx_webgpu_device *device, gx_error *error);

/* ---- memory.c ---- */

/* `*out` is NULL on failure. */
gx_status gx_webgpu_buffer_new(gx_webgpu_device *device, uint64_t size, WGPUBufferUsage usage,
                               WGPUBuffer *out, gx_error *error);
void gx_webgpu_buffer_drop(gx_webgpu_device *device, WGPUBuffer *buffer);

/* Leaves the spare at least `size` bytes large. What it held may be lost. */
gx_status gx_webgpu_reserve(gx_webgpu_device *device, gx_webgpu_spare *spare, uint64_t size,
                            WGPUBufferUsage usage, gx_error *error);

/* That the span is aligned, and inside a block of this device. */
gx_status gx_webgpu_check_span(const gx_webgpu_device *device, gx_span span, gx_error *error);

gx_status gx_webgpu_alloc(gx_device *opaque, uint64_t size, gx_block **out, gx_error *error);
void gx_webgpu_free(gx_device *opaque, gx_block *block);
gx_status gx_webgpu_write(gx_device *opaque, gx_span to, const void *bytes, gx_error *error);
gx_status gx_webgpu_read(gx_device *opaque, gx_span from, void *bytes, gx_error *error);
gx_status gx_webgpu_copy(gx_device *opaque, gx_span to, gx_span from, gx_error *error);
gx_status gx_webgpu_wait(gx_device *opaque, gx_fault *fault, gx_error *error);

/* ---- readback.c ---- */

/* Both wait for all work. `offset` is a multiple of 4, and all `size` bytes are staged at once. */
gx_status gx_webgpu_finish_queue(gx_webgpu_device *device, gx_error *error);
gx_status gx_webgpu_buffer_read(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t offset,
                                void *bytes, uint64_t size, gx_error *error);

/* A large upload of whole words, which several threads copy. It may decline, and leave `*is_sent`
 * false. */
gx_status gx_webgpu_try_upload(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t offset,
                               const void *bytes, uint64_t size, bool *is_sent, gx_error *error);

gx_status gx_webgpu_record_event(gx_device *opaque, size_t event, gx_span from, gx_error *error);
gx_status gx_webgpu_read_at_event(gx_device *opaque, size_t event, gx_span from, void *bytes,
                                  bool *has_fault, gx_error *error);
void gx_webgpu_readbacks_close(gx_webgpu_device *device);

/* ---- import.c ---- */

gx_status gx_webgpu_import(gx_device *opaque, void *address, uint64_t size, gx_block **block,
                           gx_error *error);
void *gx_webgpu_address(gx_device *opaque, gx_span span);

/* ---- blockwise.c ---- */

gx_status gx_webgpu_convert_blocks(gx_device *opaque, const gx_blockwise_job *job, gx_error *error);

/* ---- launch.c ---- */

gx_status gx_webgpu_launch(gx_device *opaque, const gx_launch *launches, size_t count,
                           gx_error *error);
gx_status gx_webgpu_capture(gx_device *opaque, const gx_launch *launches, size_t count,
                            gx_recording **out, gx_error *error);
gx_status gx_webgpu_replay(gx_device *opaque, gx_recording *recording, gx_error *error);
void gx_webgpu_discard(gx_device *opaque, gx_recording *recording);
gx_status gx_webgpu_time_launches(gx_device *opaque, const gx_launch *launches, size_t count,
                                  double *microseconds, gx_error *error);

#endif
