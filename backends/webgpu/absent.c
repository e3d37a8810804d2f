/* The WebGPU backend of a build that found no wgpu-native. */
#include "backends/backend.h"

static gx_status open_absent(const gx_device_options *options, gx_device **out, gx_error *error) {
    (void)options;
    *out = NULL;
    return gx_fail(error, GX_UNAVAILABLE,
                   "this build has no WebGPU; run scripts/run, or configure CMake with "
                   "GX_WGPU_ROOT set to a folder that holds wgpu-native 27 and its headers");
}

const gx_backend gx_webgpu_backend = {
    .name = "webgpu",
    .memory = GX_MEMORY_WEBGPU,
    .open = open_absent,
};
