/* The CUDA backend of a build for the web. */
#include "backends/backend.h"

static gx_status open_absent(const gx_device_options *options, gx_device **out, gx_error *error) {
    (void)options;
    *out = NULL;
    return gx_fail(error, GX_UNAVAILABLE, "a browser has no CUDA; use webgpu");
}

const gx_backend gx_cuda_backend = {.name = "cuda", .memory = GX_MEMORY_CUDA, .open = open_absent};
