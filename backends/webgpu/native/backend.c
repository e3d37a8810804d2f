/* The WebGPU backend's table, and which nodes it takes. */
#include "backends/webgpu/native/program.h"

static const gx_device_info *device_info(const gx_device *device) {
    return &((const gx_webgpu_device *)device)->info;
}

static void refuse_expr(void *context, const gx_expr *expr) {
    const char **reason = context;
    if (!*reason)
        *reason = gx_wgsl_refuse_type(expr->type);
}

/* Sizes are judged when kernels are compiled: fusion may keep a large tensor out of memory. */
static const char *claim(gx_device *device, const gx_offer *offer) {
    (void)device;
    const char *reason = NULL;
    for (size_t i = 0; i < offer->prim_count && !reason; i++) {
        const gx_prim *prim = offer->prims[i];
        if (!prim || prim->node != offer->node)
            continue;
        reason = gx_wgsl_refuse_type(prim->type);
        gx_prim_visit(offer->algebra, prim, refuse_expr, (void *)&reason);
    }
    return reason;
}

const gx_backend gx_webgpu_backend = {
    .name = "webgpu",
    .memory = GX_MEMORY_WEBGPU,
    .shares_by_donor = true,
    .open = gx_webgpu_open,
    .close = gx_webgpu_close,
    .info = device_info,
    .claim = claim,
    .compile = gx_webgpu_compile,
    .release = gx_webgpu_release,
    .alloc = gx_webgpu_alloc,
    .free = gx_webgpu_free,
    .write = gx_webgpu_write,
    .read = gx_webgpu_read,
    .copy = gx_webgpu_copy,
    .launch = gx_webgpu_launch,
    .wait = gx_webgpu_wait,
    .capture = gx_webgpu_capture,
    .replay = gx_webgpu_replay,
    .discard = gx_webgpu_discard,
    .import = gx_webgpu_import,
    .address = gx_webgpu_address,
    .convert_blocks = gx_webgpu_convert_blocks,
    .record_event = gx_webgpu_record_event,
    .read_at_event = gx_webgpu_read_at_event,
    .time_launches = gx_webgpu_time_launches,
    .lose = gx_webgpu_lose,
};
