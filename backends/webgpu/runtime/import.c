/* An application's buffers as blocks, and blocks as buffers for an application. */
#include "backends/webgpu/runtime/program.h"

#include <inttypes.h>

enum {
    WORD = 4
};

/* A buffer that was destroyed after its bind group was made would abort the submission. Binding it
 * anew is the one clean way to find out. */
static gx_status probe_foreign(gx_webgpu_device *device, WGPUBuffer buffer, gx_error *error) {
    const gx_wgpu *wgpu = &device->wgpu;
    WGPUBindGroupLayoutEntry kind = {.visibility = WGPUShaderStage_Compute,
                                     .buffer.type = WGPUBufferBindingType_Storage};
    WGPUBindGroupEntry entry = {.buffer = buffer, .size = WORD};
    gx_webgpu_enter(device);
    WGPUBindGroupLayout layout = wgpu->DeviceCreateBindGroupLayout(
        device->handle, &(WGPUBindGroupLayoutDescriptor){.entryCount = 1, .entries = &kind});
    WGPUBindGroupDescriptor descriptor = {.layout = layout, .entryCount = 1, .entries = &entry};
    wgpu->BindGroupRelease(wgpu->DeviceCreateBindGroup(device->handle, &descriptor));
    wgpu->BindGroupLayoutRelease(layout);
    return gx_webgpu_leave(device, "use the application's buffer", error);
}

static gx_status check_foreign(gx_webgpu_device *device, WGPUBuffer buffer, uint64_t size,
                               gx_error *error) {
    const WGPUBufferUsage usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc;
    uint64_t room = device->wgpu.BufferGetSize(buffer);
    if ((device->wgpu.BufferGetUsage(buffer) & usage) != usage)
        return gx_fail(error, GX_INVALID_INPUT,
                       "a WGPUBuffer needs the usages Storage and CopySrc");
    if (size > room - room % WORD)
        return gx_fail(error, GX_INVALID_INPUT,
                       "a WGPUBuffer of %" PRIu64 " bytes cannot hold %" PRIu64
                       " bytes in whole 4-byte words",
                       room, size);
    return probe_foreign(device, buffer, error);
}

gx_status gx_webgpu_import(gx_device *opaque, void *address, uint64_t size, gx_block **block,
                           gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    WGPUBuffer buffer = address;
    GX_TRY(check_foreign(device, buffer, size, error));
    if (!*block)
        *block = gx_allocate(device->allocator, 1, sizeof(gx_webgpu_block));
    gx_webgpu_block *imported = gx_webgpu_block_of(*block);
    if (!imported)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a block");
    if (imported->buffer != buffer) {
        gx_webgpu_unbind(device, *block);
        gx_webgpu_buffer_drop(device, &imported->buffer);
        device->wgpu.BufferAddRef(buffer);
        uint64_t room = device->wgpu.BufferGetSize(buffer);
        *imported = (gx_webgpu_block){device->shared, buffer, .room = room - room % WORD,
                                      .is_imported = true};
    }
    imported->size = size;
    return GX_OK;
}

/* The executor asks only for spans that are whole blocks. */
void *gx_webgpu_address(gx_device *opaque, gx_span span) {
    (void)opaque;
    return span.block ? gx_webgpu_block_of(span.block)->buffer : NULL;
}
