/* Blocks, transfers and waiting.
 *
 * A write to the queue lands before all commands that are not yet submitted, so every call here and
 * in launch.c submits its commands before it returns. WebGPU moves whole words: a span owns the
 * bytes up to the end of its last word, where no aligned span can start. */
#include "backends/webgpu/runtime/program.h"

#include <inttypes.h>
#include <string.h>

enum {
    WORD = 4,
    CHUNK = 32 << 20 /* bounds the staging memory of a transfer */
};

gx_status gx_webgpu_buffer_new(gx_webgpu_device *device, uint64_t size, WGPUBufferUsage usage,
                               WGPUBuffer *out, gx_error *error) {
    gx_webgpu_enter(device);
    *out = device->wgpu.DeviceCreateBuffer(device->handle,
                                           &(WGPUBufferDescriptor){.usage = usage, .size = size});
    gx_status status = gx_webgpu_leave(device, "make a buffer", error);
    if (status != GX_OK)
        gx_webgpu_buffer_drop(device, out);
    return status;
}

void gx_webgpu_buffer_drop(gx_webgpu_device *device, WGPUBuffer *buffer) {
    if (*buffer)
        device->wgpu.BufferRelease(*buffer);
    *buffer = NULL;
}

gx_status gx_webgpu_reserve(gx_webgpu_device *device, gx_webgpu_spare *spare, uint64_t size,
                            WGPUBufferUsage usage, gx_error *error) {
    if (spare->buffer && spare->size >= size)
        return GX_OK;
    gx_webgpu_buffer_drop(device, &spare->buffer);
    spare->size = 4096;
    while (spare->size < size)
        spare->size *= 2;
    return gx_webgpu_buffer_new(device, spare->size, usage, &spare->buffer, error);
}

gx_status gx_webgpu_alloc(gx_device *opaque, uint64_t size, gx_block **out, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    *out = NULL;
    if (size > device->info.block_limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "%" PRIu64 " bytes exceed the WebGPU device's largest buffer, of %" PRIu64,
                       size, device->info.block_limit);
    gx_webgpu_block *block = gx_allocate(device->allocator, 1, sizeof(*block));
    if (!block)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a block");
    block->owner = device->shared;
    block->size = size;
    block->room = gx_webgpu_round_up(size ? size : 1, GX_WGSL_WIDEST_ACCESS);
    gx_status status = gx_webgpu_buffer_new(device, block->room,
                                            WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc |
                                                WGPUBufferUsage_CopyDst,
                                            &block->buffer, error);
    if (status == GX_OK)
        *out = (gx_block *)block;
    else
        gx_release(device->allocator, block);
    return status;
}

void gx_webgpu_free(gx_device *opaque, gx_block *block) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    if (!block)
        return;
    gx_webgpu_unbind(device, block);
    gx_webgpu_buffer_drop(device, &gx_webgpu_block_of(block)->buffer);
    gx_release(device->allocator, block);
}

gx_status gx_webgpu_check_span(const gx_webgpu_device *device, gx_span span, gx_error *error) {
    const gx_webgpu_block *block = gx_webgpu_block_of(span.block);
    if (span.size == 0)
        return GX_OK;
    if (!block)
        return gx_fail(error, GX_INVALID_ARGUMENT, "it has no buffer");
    if (block->owner != device->shared)
        return gx_fail(error, GX_INVALID_ARGUMENT, "its buffer belongs to another device");
    if (span.offset % device->info.alignment != 0)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "its offset %" PRIu64 " is not a multiple of %" PRIu64, span.offset,
                       device->info.alignment);
    if (span.offset > block->size || span.size > block->size - span.offset)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "its %" PRIu64 " bytes at offset %" PRIu64 " overrun a buffer of %" PRIu64,
                       span.size, span.offset, block->size);
    return GX_OK;
}

static gx_status check_transfer(gx_webgpu_device *device, gx_span span, const char *role,
                                gx_error *error) {
    GX_TRY(gx_webgpu_check_alive(device, error));
    gx_status status = gx_webgpu_check_span(device, span, error);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "the %s of a transfer", role);
}

static uint64_t chunk_at(gx_span span, uint64_t done) {
    return span.size - done < CHUNK ? span.size - done : CHUNK;
}

static gx_status write_chunk(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t offset,
                             const uint8_t *bytes, uint64_t size, gx_error *error) {
    uint64_t whole = size - size % WORD;
    bool is_sent = false;
    GX_TRY(gx_webgpu_try_upload(device, buffer, offset, bytes, whole, &is_sent, error));
    gx_webgpu_enter(device);
    if (whole > 0 && !is_sent)
        device->wgpu.QueueWriteBuffer(device->queue, buffer, offset, bytes, whole);
    if (whole < size) {
        uint8_t last[WORD] = {0};
        memcpy(last, bytes + whole, size - whole);
        device->wgpu.QueueWriteBuffer(device->queue, buffer, offset + whole, last, WORD);
    }
    GX_TRY(gx_webgpu_leave(device, "write a buffer", error));
    device->unsent_bytes += is_sent ? size - whole : size;
    return device->unsent_bytes >= CHUNK ? gx_webgpu_finish_queue(device, error) : GX_OK;
}

gx_status gx_webgpu_write(gx_device *opaque, gx_span to, const void *bytes, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    GX_TRY(check_transfer(device, to, "target", error));
    for (uint64_t done = 0; done < to.size; done += CHUNK)
        GX_TRY(write_chunk(device, gx_webgpu_block_of(to.block)->buffer, to.offset + done,
                           (const uint8_t *)bytes + done, chunk_at(to, done), error));
    return GX_OK;
}

gx_status gx_webgpu_read(gx_device *opaque, gx_span from, void *bytes, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    GX_TRY(check_transfer(device, from, "source", error));
    for (uint64_t done = 0; done < from.size; done += CHUNK)
        GX_TRY(gx_webgpu_buffer_read(device, gx_webgpu_block_of(from.block)->buffer,
                                     from.offset + done, (uint8_t *)bytes + done,
                                     chunk_at(from, done), error));
    return GX_OK;
}

/* WebGPU copies only between different buffers. */
static gx_status copy_within(gx_webgpu_device *device, gx_span to, gx_span from, gx_error *error) {
    const gx_wgpu *wgpu = &device->wgpu;
    GX_TRY(gx_webgpu_reserve(device, &device->detour, chunk_at(from, 0),
                             WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst, error));
    WGPUBuffer buffer = gx_webgpu_block_of(from.block)->buffer;
    WGPUBuffer detour = device->detour.buffer;
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    for (uint64_t done = 0; done < from.size; done += CHUNK) {
        uint64_t size = gx_webgpu_round_up(chunk_at(from, done), WORD);
        wgpu->CommandEncoderCopyBufferToBuffer(encoder, buffer, from.offset + done, detour, 0,
                                               size);
        wgpu->CommandEncoderCopyBufferToBuffer(encoder, detour, 0, buffer, to.offset + done, size);
    }
    return gx_webgpu_submit(device, encoder, "copy within a buffer", error);
}

gx_status gx_webgpu_copy(gx_device *opaque, gx_span to, gx_span from, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    to.size = from.size = to.size < from.size ? to.size : from.size;
    GX_TRY(check_transfer(device, to, "target", error));
    GX_TRY(check_transfer(device, from, "source", error));
    if (from.size == 0)
        return GX_OK;
    if (to.block == from.block)
        return copy_within(device, to, from, error);
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    device->wgpu.CommandEncoderCopyBufferToBuffer(encoder, gx_webgpu_block_of(from.block)->buffer,
                                                  from.offset, gx_webgpu_block_of(to.block)->buffer,
                                                  to.offset, gx_webgpu_round_up(from.size, WORD));
    return gx_webgpu_submit(device, encoder, "copy a buffer", error);
}

static gx_status clear_fault_word(gx_webgpu_device *device, gx_error *error) {
    const gx_wgsl_fault_word clear = {0};
    return write_chunk(device, device->fault_word, 0, (const uint8_t *)&clear, sizeof(clear),
                       error);
}

gx_status gx_webgpu_wait(gx_device *opaque, gx_fault *fault, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    *fault = (gx_fault){0};
    if (!device->may_have_faulted)
        return gx_webgpu_finish_queue(device, error);

    gx_wgsl_fault_word word = {0};
    GX_TRY(gx_webgpu_buffer_read(device, device->fault_word, 0, &word, sizeof(word), error));
    if (word.is_claimed || word.has_cut_loop)
        GX_TRY(clear_fault_word(device, error));
    device->may_have_faulted = false;
    if (word.has_cut_loop)
        return gx_fail(error, GX_DEVICE_ERROR,
                       "the software WebGPU driver ended a kernel's loop after %" PRId64
                       " iterations, so its results are void; use a GPU or another backend",
                       device->target.loop_limit);
    *fault = (gx_fault){word.site, word.value};
    return GX_OK;
}
