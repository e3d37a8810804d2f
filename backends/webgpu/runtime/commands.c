/* Error scopes, and the one way in which commands reach the queue. */
#include "backends/webgpu/runtime/device.h"
#include "base/os/threads.h"

#include <string.h>

typedef struct caught_error {
    bool is_set;
    char message[800];
} caught_error;

static void catch_error(WGPUPopErrorScopeStatus status, WGPUErrorType type, WGPUStringView message,
                        void *context, void *unused) {
    (void)unused;
    caught_error *caught = context;
    caught->is_set = status != WGPUPopErrorScopeStatus_Success || type != WGPUErrorType_NoError;
    gx_wgpu_copy_text(caught->message, sizeof(caught->message), message);
}

static bool pop_scope(gx_webgpu_device *device, caught_error *caught) {
    WGPUPopErrorScopeCallbackInfo callback = {
        .mode = WGPUCallbackMode_AllowSpontaneous, .callback = catch_error, .userdata1 = caught};
    caught->is_set = false;
    device->wgpu.DevicePopErrorScope(device->handle, callback);
    return caught->is_set;
}

void gx_webgpu_enter(gx_webgpu_device *device) {
    gx_mutex_lock(device->shared->lock);
    device->wgpu.DevicePushErrorScope(device->handle, WGPUErrorFilter_Validation);
    device->wgpu.DevicePushErrorScope(device->handle, WGPUErrorFilter_OutOfMemory);
}

gx_status gx_webgpu_leave(gx_webgpu_device *device, const char *what, gx_error *error) {
    caught_error memory;
    caught_error validation;
    bool lacks_memory = pop_scope(device, &memory);
    bool is_invalid = pop_scope(device, &validation);
    gx_mutex_unlock(device->shared->lock);

    /* Most calls on a lost device say so only in the text of a validation error. */
    if (is_invalid && strstr(validation.message, "device is lost"))
        device->shared->is_lost = true;
    GX_TRY(gx_webgpu_check_alive(device, error));
    if (lacks_memory)
        return gx_fail(error, GX_NO_MEMORY, "the WebGPU device has no memory to %s", what);
    if (is_invalid)
        return gx_fail(error, GX_DEVICE_ERROR, "WebGPU could not %s: %s", what, validation.message);
    return GX_OK;
}

gx_status gx_webgpu_check_alive(gx_webgpu_device *device, gx_error *error) {
    device->info.is_lost = device->shared->is_lost;
    if (device->info.is_lost)
        return gx_fail(error, GX_DEVICE_LOST, "the WebGPU device was lost, with all that it held");
    return GX_OK;
}

WGPUCommandEncoder gx_webgpu_begin(gx_webgpu_device *device) {
    gx_webgpu_enter(device);
    return device->wgpu.DeviceCreateCommandEncoder(device->handle, NULL);
}

gx_status gx_webgpu_finish(gx_webgpu_device *device, WGPUCommandEncoder encoder, const char *what,
                           WGPUCommandBuffer *out, gx_error *error) {
    *out = device->wgpu.CommandEncoderFinish(encoder, NULL);
    gx_status status = gx_webgpu_leave(device, what, error);
    if (status != GX_OK)
        gx_webgpu_commands_drop(device, out);
    device->wgpu.CommandEncoderRelease(encoder);
    return status;
}

void gx_webgpu_commands_drop(gx_webgpu_device *device, WGPUCommandBuffer *commands) {
    if (*commands)
        device->wgpu.CommandBufferRelease(*commands);
    *commands = NULL;
}

void gx_webgpu_send(gx_webgpu_device *device, WGPUCommandBuffer *commands) {
    gx_mutex_lock(device->shared->lock);
    device->submission = device->wgpu.QueueSubmitForIndex(device->queue, 1, commands);
    gx_mutex_unlock(device->shared->lock);
    device->unsent_bytes = 0;
    gx_webgpu_commands_drop(device, commands);
}

gx_status gx_webgpu_submit(gx_webgpu_device *device, WGPUCommandEncoder encoder, const char *what,
                           gx_error *error) {
    WGPUCommandBuffer commands = NULL;
    GX_TRY(gx_webgpu_finish(device, encoder, what, &commands, error));
    gx_webgpu_send(device, &commands);
    return GX_OK;
}

/* Making an encoder is what reports a loss. */
gx_status gx_webgpu_probe(gx_webgpu_device *device, gx_error *error) {
    device->wgpu.CommandEncoderRelease(gx_webgpu_begin(device));
    return gx_webgpu_leave(device, "do the work queued so far", error);
}
