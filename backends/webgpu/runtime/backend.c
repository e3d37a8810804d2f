/* The WebGPU backend's table, and which nodes it takes. */
#include "backends/webgpu/runtime/program.h"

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

static const char *describe(const gx_program *program) {
    return ((const gx_webgpu_program *)program)->shader.variant;
}

/* ---- Forks ----
 * A child has its parent's locks but not its driver's threads, so any call might never return. If a
 * device was open at the fork, the child never calls WebGPU, not even to free. */

static gx_use_count open_devices;

static gx_status refuse_fork(gx_error *error) {
    return gx_fail(error, GX_UNAVAILABLE,
                   "WebGPU does not survive a fork, and this process's parent had a device open: "
                   "fork earlier, or spawn");
}

static gx_status open_device(const gx_device_options *options, gx_device **out, gx_error *error) {
    *out = NULL;
    if (!gx_use_begin(&open_devices))
        return refuse_fork(error);
    gx_status status = gx_webgpu_open(options, out, error);
    if (status != GX_OK)
        gx_use_end(&open_devices);
    return status;
}

static void close_device(gx_device *device) {
    if (!device || gx_use_is_inherited(&open_devices))
        return;
    gx_webgpu_close(device);
    gx_use_end(&open_devices);
}

#define LIST(...) __VA_ARGS__
#define GUARD(name, arguments, ...)                                                                \
    static gx_status guarded_##name(gx_device *device, __VA_ARGS__, gx_error *error) {             \
        return gx_use_is_inherited(&open_devices)                                                  \
                   ? refuse_fork(error)                                                            \
                   : gx_webgpu_##name(device, LIST arguments, error);                              \
    }
#define GUARD_RELEASE(name, type)                                                                  \
    static void guarded_##name(gx_device *device, type object) {                                   \
        if (!gx_use_is_inherited(&open_devices))                                                   \
            gx_webgpu_##name(device, object);                                                      \
    }

GUARD(compile, (algebra, kernels, count, programs, declined), gx_algebra *algebra,
      const gx_kernel *kernels, size_t count, gx_program **programs, size_t *declined)
GUARD(build, (job), const gx_build *job)
GUARD(alloc, (size, out), uint64_t size, gx_block **out)
GUARD(write, (to, bytes), gx_span to, const void *bytes)
GUARD(read, (from, bytes), gx_span from, void *bytes)
GUARD(copy, (to, from), gx_span to, gx_span from)
GUARD(launch, (launches, count), const gx_launch *launches, size_t count)
GUARD(wait, (fault), gx_fault *fault)
GUARD(capture, (launches, count, out), const gx_launch *launches, size_t count, gx_recording **out)
GUARD(replay, (recording), gx_recording *recording)
GUARD(import, (address, size, block), void *address, uint64_t size, gx_block **block)
GUARD(convert_blocks, (job), const gx_blockwise_job *job)
GUARD(record_event, (event, from), size_t event, gx_span from)
GUARD(read_at_event, (event, from, bytes, has_fault), size_t event, gx_span from, void *bytes,
      bool *has_fault)
GUARD(time_launches, (launches, count, microseconds), const gx_launch *launches, size_t count,
      double *microseconds)
GUARD_RELEASE(release, gx_program *)
GUARD_RELEASE(free, gx_block *)
GUARD_RELEASE(discard, gx_recording *)

const gx_backend gx_webgpu_backend = {
    .name = "webgpu",
    .memory = GX_MEMORY_WEBGPU,
    .shares_by_donor = true,
    .open = open_device,
    .close = close_device,
    .info = device_info,
    .claim = claim,
    .compile = guarded_compile,
    .build = guarded_build,
    .estimate_build = gx_webgpu_estimate_build,
    .release = guarded_release,
    .describe = describe,
    .alloc = guarded_alloc,
    .free = guarded_free,
    .write = guarded_write,
    .read = guarded_read,
    .copy = guarded_copy,
    .launch = guarded_launch,
    .wait = guarded_wait,
    .capture = guarded_capture,
    .replay = guarded_replay,
    .discard = guarded_discard,
    .import = guarded_import,
    .address = gx_webgpu_address,
    .convert_blocks = guarded_convert_blocks,
    .record_event = guarded_record_event,
    .read_at_event = guarded_read_at_event,
    .time_launches = guarded_time_launches,
    .lose = gx_webgpu_lose,
};
