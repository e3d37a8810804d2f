/* In a browser it is the page that asks for a device. */
#include "backends/webgpu/runtime/device.h"

gx_status gx_webgpu_request_device(gx_webgpu_device *device, bool is_plain, gx_error *error) {
    (void)device, (void)is_plain;
    return gx_fail(error, GX_UNAVAILABLE, "the page gave no GPUDevice");
}
