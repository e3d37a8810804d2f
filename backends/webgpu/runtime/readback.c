/* Waiting for the queue, and the buffers that the host maps: to read back, and for large uploads.
 *
 * There is one queue, so a read that must not wait for later work is queued with its event. */
#include "backends/webgpu/runtime/device.h"

#include "base/checked.h"
#include "base/os/clock.h"
#include "base/os/threads.h"

#include <string.h>

enum {
    WORD = 4,
    UNANSWERED = 0,

    /* One core copies far slower than the bus. Starting a thread pays from this share on. */
    THREAD_BYTES = 1 << 20,
    PIECE_BYTES = 1 << 18,
    COPYING_THREADS = 4
};

typedef struct region {
    WGPUBuffer buffer;
    uint64_t offset;
    uint64_t size;
} region;

static size_t copying_threads(const gx_webgpu_device *device, uint64_t size) {
    return (size_t)gx_min(gx_min(device->threads, COPYING_THREADS), size / THREAD_BYTES);
}

static void copy_bytes(const gx_webgpu_device *device, void *to, const void *from, uint64_t size) {
    gx_parallel_copy(to, from, (size_t)size, PIECE_BYTES, copying_threads(device, size));
}

/* A poll calls back for every thread's mappings. What it returns is of no use: one that does not
 * wait says that the queue is empty while work is still running. */
static void poll_queue(gx_webgpu_device *device, bool waits, const WGPUSubmissionIndex *last) {
    gx_mutex_lock(device->shared->lock);
    device->wgpu.DevicePoll(device->handle, waits, last);
    gx_mutex_unlock(device->shared->lock);
}

/* Polls until a callback has answered. `last` is the submission that it waits for, or NULL for all.
 */
static gx_status await(gx_webgpu_device *device, const atomic_int *answer,
                       const WGPUSubmissionIndex *last, bool is_urgent, gx_error *error) {
    double deadline = is_urgent && !device->target.favours_cpu ? gx_now_ms() + device->spin_ms : 0;
    while (*answer == UNANSWERED && gx_now_ms() < deadline)
        poll_queue(device, false, NULL);
    if (*answer == UNANSWERED)
        poll_queue(device, true, last);
    return gx_webgpu_probe(device, error); /* polling a lost device succeeds */
}

static void note_done(WGPUQueueWorkDoneStatus status, void *context, void *unused) {
    (void)unused;
    gx_webgpu_device *device = context;
    device->work_done = (int)status;
}

gx_status gx_webgpu_finish_queue(gx_webgpu_device *device, gx_error *error) {
    GX_TRY(gx_webgpu_probe(device, error));
    if (device->unsent_bytes > 0)
        GX_TRY(gx_webgpu_submit(device, gx_webgpu_begin(device), "send data", error));
    WGPUQueueWorkDoneCallbackInfo callback = {
        .mode = WGPUCallbackMode_AllowSpontaneous, .callback = note_done, .userdata1 = device};
    device->work_done = UNANSWERED;
    gx_mutex_lock(device->shared->lock);
    device->wgpu.QueueOnSubmittedWorkDone(device->queue, callback);
    gx_mutex_unlock(device->shared->lock);
    return await(device, &device->work_done, NULL, true, error);
}

static void note_mapping(WGPUMapAsyncStatus status, WGPUStringView message, void *context,
                         void *unused) {
    (void)message, (void)unused;
    gx_webgpu_readback *read = context;
    read->mapping = (int)status;
}

/* Unmapping cancels a mapping that is pending. wgpu still has that one listed, and would grant the
 * buffer's next too early. */
static gx_status end_read(gx_webgpu_device *device, gx_webgpu_readback *read, gx_error *error) {
    if (read->size == 0)
        return GX_OK;
    bool is_pending = read->mapping == UNANSWERED;
    read->size = 0;
    gx_webgpu_enter(device);
    device->wgpu.BufferUnmap(read->spare.buffer);
    gx_status status = gx_webgpu_leave(device, "unmap a buffer", error);
    if (status != GX_OK || is_pending)
        gx_webgpu_buffer_drop(device, &read->spare.buffer);
    return status;
}

static gx_status start_mapping(gx_webgpu_device *device, gx_webgpu_readback *read, WGPUMapMode mode,
                               uint64_t size, gx_error *error) {
    WGPUBufferMapCallbackInfo callback = {
        .mode = WGPUCallbackMode_AllowSpontaneous, .callback = note_mapping, .userdata1 = read};
    read->size = size;
    read->submission = device->submission;
    read->mapping = UNANSWERED;
    gx_webgpu_enter(device);
    device->wgpu.BufferMapAsync(read->spare.buffer, mode, 0, size, callback);
    return gx_webgpu_leave(device, "map a buffer", error);
}

/* The regions are laid end to end, each in whole words. */
static gx_status start_read(gx_webgpu_device *device, gx_webgpu_readback *read,
                            const region *regions, size_t count, gx_error *error) {
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += gx_webgpu_round_up(regions[i].size, WORD);
    GX_TRY(end_read(device, read, error));
    GX_TRY(gx_webgpu_reserve(device, &read->spare, size,
                             WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst, error));
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    for (uint64_t i = 0, done = 0; i < count; i++) {
        uint64_t length = gx_webgpu_round_up(regions[i].size, WORD);
        device->wgpu.CommandEncoderCopyBufferToBuffer(encoder, regions[i].buffer, regions[i].offset,
                                                      read->spare.buffer, done, length);
        done += length;
    }
    GX_TRY(gx_webgpu_submit(device, encoder, "read a buffer", error));
    return start_mapping(device, read, WGPUMapMode_Read, size, error);
}

/* The bytes last until the read is ended. */
static gx_status await_bytes(gx_webgpu_device *device, gx_webgpu_readback *read,
                             const uint8_t **bytes, gx_error *error) {
    bool is_urgent = read->submission == device->submission; /* else the device has more to do */
    GX_TRY(gx_webgpu_check_alive(device, error));
    GX_TRY(await(device, &read->mapping, &read->submission, is_urgent, error));
    if (read->size == 0 || read->mapping != WGPUMapAsyncStatus_Success) {
        end_read(device, read, NULL);
        return gx_fail(error, GX_DEVICE_ERROR, "WebGPU could not map a buffer");
    }
    *bytes = device->wgpu.BufferGetConstMappedRange(read->spare.buffer, 0, read->size);
    if (*bytes)
        return GX_OK;
    end_read(device, read, NULL);
    return gx_fail(error, GX_NO_MEMORY, "out of host memory");
}

gx_status gx_webgpu_buffer_read(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t offset,
                                void *bytes, uint64_t size, gx_error *error) {
    const uint8_t *mapped = NULL;
    GX_TRY(start_read(device, &device->readback, &(region){buffer, offset, size}, 1, error));
    GX_TRY(await_bytes(device, &device->readback, &mapped, error));
    copy_bytes(device, bytes, mapped, size);
    return end_read(device, &device->readback, error);
}

/* `*mapped` is NULL while the device has yet to take the last upload. */
static gx_status find_upload_room(gx_webgpu_device *device, uint64_t size, void **mapped,
                                  gx_error *error) {
    gx_webgpu_readback *upload = &device->upload;
    if (upload->size < size) {
        GX_TRY(end_read(device, upload, error));
        GX_TRY(gx_webgpu_reserve(device, &upload->spare, size,
                                 WGPUBufferUsage_MapWrite | WGPUBufferUsage_CopySrc, error));
        GX_TRY(start_mapping(device, upload, WGPUMapMode_Write, upload->spare.size, error));
    }
    if (upload->mapping == UNANSWERED)
        poll_queue(device, false, NULL);
    GX_TRY(gx_webgpu_probe(device, error));
    if (upload->mapping == WGPUMapAsyncStatus_Success)
        *mapped = device->wgpu.BufferGetMappedRange(upload->spare.buffer, 0, upload->size);
    return GX_OK;
}

gx_status gx_webgpu_try_upload(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t offset,
                               const void *bytes, uint64_t size, bool *is_sent, gx_error *error) {
    gx_webgpu_readback *upload = &device->upload;
    void *mapped = NULL;
    if (copying_threads(device, size) > 1 && device->wgpu.BufferGetMappedRange)
        GX_TRY(find_upload_room(device, size, &mapped, error));
    *is_sent = mapped != NULL;
    if (!mapped)
        return GX_OK;
    copy_bytes(device, mapped, bytes, size);
    GX_TRY(end_read(device, upload, error));
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    device->wgpu.CommandEncoderCopyBufferToBuffer(encoder, upload->spare.buffer, 0, buffer, offset,
                                                  size);
    GX_TRY(gx_webgpu_submit(device, encoder, "write a buffer", error));
    return start_mapping(device, upload, WGPUMapMode_Write, upload->spare.size, error);
}

gx_status gx_webgpu_record_event(gx_device *opaque, size_t event, gx_span from, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    GX_TRY(gx_webgpu_check_alive(device, error));
    GX_TRY(gx_webgpu_check_span(device, from, error));
    region regions[] = {{device->fault_word, 0, sizeof(gx_wgsl_fault_word)},
                        {gx_webgpu_block_of(from.block)->buffer, from.offset, from.size}};
    return start_read(device, &device->events[event], regions, GX_COUNT(regions), error);
}

gx_status gx_webgpu_read_at_event(gx_device *opaque, size_t event, gx_span from, void *bytes,
                                  bool *has_fault, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    const uint8_t *mapped = NULL;
    gx_wgsl_fault_word word;
    GX_TRY(await_bytes(device, &device->events[event], &mapped, error));
    memcpy(&word, mapped, sizeof(word));
    memcpy(bytes, mapped + sizeof(word), from.size);
    *has_fault = word.is_claimed || word.has_cut_loop;
    return end_read(device, &device->events[event], error);
}

static void close_readback(gx_webgpu_device *device, gx_webgpu_readback *read) {
    end_read(device, read, NULL);
    gx_webgpu_buffer_drop(device, &read->spare.buffer);
}

void gx_webgpu_readbacks_close(gx_webgpu_device *device) {
    close_readback(device, &device->readback);
    close_readback(device, &device->upload);
    for (size_t event = 0; event < GX_EVENTS; event++)
        close_readback(device, &device->events[event]);
}
