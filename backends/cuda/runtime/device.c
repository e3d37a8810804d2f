/* Opens a GPU or a target, and says which nodes the backend takes. */
#include "backends/cuda/runtime/device.h"
#include "backends/cuda/runtime/loose_memory.h"

#include "base/checked.h"
#include "base/os/environment.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    OLDEST_DRIVER = 12000,
    FIRST_DRIVER_TO_RECORD_DEPENDENT_LAUNCH = 12030,
    SPAN_ALIGNMENT = 256
};

gx_status gx_cuda_enter(gx_cuda_device *device, gx_error *error) {
    if (device->info.is_absent)
        return gx_fail(error, GX_UNAVAILABLE, "a target can be planned for, but cannot run");
    GX_TRY(gx_cuda_check_fork(error));
    return gx_cuda_check(&device->driver, device->driver.context_push(device->context),
                         "make its context current", error);
}

gx_status gx_cuda_leave(gx_cuda_device *device, cu_result result, const char *action,
                        gx_error *error) {
    cu_context popped = NULL;
    device->driver.context_pop(&popped);
    return gx_cuda_check(&device->driver, result, action, error);
}

/* 0 unless the text is just a short number. */
static int parse_number(const char *digits) {
    size_t length = strspn(digits, "0123456789");
    return length <= 3 && digits[length] == '\0' ? (int)strtol(digits, NULL, 10) : 0;
}

/* Runs the kernels of an older architecture, so that one GPU can test them all. */
static gx_status limit_arch(gx_cuda_device *device, gx_error *error) {
    const char *asked = gx_env("GX_CUDA_ARCH");
    if (!asked)
        return GX_OK;
    int arch = parse_number(asked);
    if (arch < GX_CUDA_OLDEST_ARCH || arch > device->real_arch)
        return gx_fail(error, GX_INVALID_ARGUMENT, "GX_CUDA_ARCH is '%.20s', not from %d to %d",
                       asked, GX_CUDA_OLDEST_ARCH, device->real_arch);
    gx_cuda_gpu real = device->gpu;
    device->gpu = gx_cuda_gpu_of(arch);
    device->gpu.sm_count = real.sm_count;
    device->gpu.shared_bytes = gx_min(device->gpu.shared_bytes, real.shared_bytes);
    device->gpu.has_wgmma &= real.has_wgmma;
    size_t length = strlen(device->info.description);
    (void)snprintf(device->info.description + length, sizeof device->info.description - length,
                   ", as sm_%d", arch);
    return GX_OK;
}

bool gx_cuda_parse_target(const char *target, gx_cuda_gpu *out) {
    static const char prefix[] = "sm_";
    if (strncmp(target, prefix, strlen(prefix)) != 0)
        return false;
    const char *rest = target + strlen(prefix);
    size_t length = strcspn(rest, ":");
    char digits[8];
    (void)snprintf(digits, sizeof digits, "%.*s", (int)length, rest);
    *out = gx_cuda_gpu_of(parse_number(digits));
    if (rest[length] == ':')
        out->sm_count = parse_number(rest + length + 1);
    return out->arch >= GX_CUDA_OLDEST_ARCH && out->sm_count >= GX_CUDA_LARGEST_CLUSTER;
}

static gx_status open_target(gx_cuda_device *device, const gx_device_options *options,
                             gx_error *error) {
    if (!gx_cuda_parse_target(options->target, &device->gpu))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the target '%.100s' is not a CUDA architecture from sm_75 on, such as "
                       "sm_90, or sm_90:114 with a count of at least %d SMs",
                       options->target, GX_CUDA_LARGEST_CLUSTER);
    device->info.is_absent = true;
    (void)snprintf(device->info.description, sizeof device->info.description, "target %s",
                   options->target);
    device->real_arch = device->gpu.arch;
    device->real_sm_count = device->gpu.sm_count;
    device->driver_major = INT_MAX;
    return gx_cuda_open_kernels(device, options, error);
}

static cu_result query_gpu(gx_cuda_device *device, int ordinal, int *gpu) {
    const gx_cuda_driver *driver = &device->driver;
    int major = 0;
    int minor = 0;
    int sm_count = 0;
    int shared_bytes = 0;
    const struct {
        int attribute;
        int *value;
    } queries[] = {{CU_DEVICE_MAJOR, &major},
                   {CU_DEVICE_MINOR, &minor},
                   {CU_DEVICE_SM_COUNT, &sm_count},
                   {CU_DEVICE_SHARED_BYTES_OPT_IN, &shared_bytes}};
    cu_result result = driver->device_get(gpu, ordinal);
    for (size_t i = 0; i < GX_COUNT(queries) && result == CU_SUCCESS; i++)
        result = driver->device_attribute(queries[i].value, queries[i].attribute, *gpu);
    device->gpu = gx_cuda_gpu_of(major * 10 + minor);
    device->real_arch = device->gpu.arch;
    device->gpu.sm_count = device->real_sm_count = sm_count;
    device->gpu.shared_bytes = shared_bytes;
    if (result != CU_SUCCESS)
        return result;
    return driver->device_name(device->info.description, sizeof device->info.description - 1, *gpu);
}

/* The primary context is never released: making it anew would cost the next executor 0.2 s. */
static gx_status open_stream(gx_cuda_device *device, int gpu, cu_stream given, gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    GX_TRY(gx_cuda_check(driver, driver->context_retain(&device->context, gpu), "open the GPU",
                         error));
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = driver->stream_create(&device->own_stream, CU_STREAM_IS_NON_BLOCKING);
    device->stream = device->home_stream = given ? given : device->own_stream;
    if (result == CU_SUCCESS)
        result = gx_cuda_memory_open(device);
    return gx_cuda_leave(device, result, "set up a stream", error);
}

static gx_status open_gpu(gx_cuda_device *device, const gx_device_options *options,
                          gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    GX_TRY(gx_cuda_driver_load(&device->driver, error));
    int version = 0;
    if (driver->version(&version) != CU_SUCCESS || version < OLDEST_DRIVER)
        return gx_fail(error, GX_UNAVAILABLE,
                       "the driver is for CUDA %d.%d: install version 525 or newer, for CUDA 12",
                       version / 1000, version % 1000 / 10);
    int gpu = 0;
    int ordinal = options->cuda_device;
    if (gx_cuda_check(driver, query_gpu(device, ordinal, &gpu), "find a GPU", error) != GX_OK)
        return gx_error_prefix(error, GX_UNAVAILABLE, "check that nvidia-smi lists GPU %d",
                               ordinal);
    device->number = gpu;
    device->records_dependent_launch = version >= FIRST_DRIVER_TO_RECORD_DEPENDENT_LAUNCH;
    device->info.memory_domain = (uintptr_t)ordinal + 1;
    if (device->gpu.arch < GX_CUDA_OLDEST_ARCH)
        return gx_fail(error, GX_UNAVAILABLE,
                       "%s is sm_%d, and kernels need sm_75 or newer: use the webgpu backend",
                       device->info.description, device->gpu.arch);
    device->driver_major = version / 1000;
    GX_TRY(gx_cuda_open_kernels(device, options, error));
    device->info.builds_in_background = !device->file;
    return open_stream(device, gpu, options->cuda_stream, error);
}

static void start_gpu(const gx_device_options *options) {
    gx_cuda_driver driver;
    cu_context context = NULL;
    int gpu = 0;
    if (gx_cuda_driver_load(&driver, NULL) == GX_OK &&
        driver.device_get(&gpu, options->cuda_device) == CU_SUCCESS)
        driver.context_retain(&context, gpu);
}

static void close_device(gx_device *handle) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (!device)
        return;
    gx_cuda_drop_modules(device, 0);
    if (device->own_stream && gx_cuda_enter(device, NULL) == GX_OK) {
        device->driver.stream_wait(device->stream);
        gx_cuda_events_close(device);
        gx_cuda_memory_close(device);
        gx_cuda_leave(device, device->driver.stream_destroy(device->own_stream), "close", NULL);
    }
    gx_kernel_file_free(&device->own_file);
    gx_mutex_destroy(&device->lock);
    gx_release(device->allocator, device);
}

static gx_status open_device(const gx_device_options *options, gx_device **out, gx_error *error) {
    *out = NULL;
    gx_cuda_device *device = gx_allocate(options->allocator, 1, sizeof *device);
    if (!device)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the CUDA device");
    device->allocator = options->allocator;
    device->threads = options->threads;
    device->trial = options->trial;
    device->info = (gx_device_info){
        .memory = GX_MEMORY_CUDA,
        .alignment = SPAN_ALIGNMENT,
        .block_limit = (uint64_t)1 << 46,
    };
    gx_mutex_init(&device->lock);
    gx_kernel_file_init(&device->own_file, options->allocator);
    gx_cuda_cache_open(&device->cache, options->cache_folder);
    gx_status status =
        options->target ? open_target(device, options, error) : open_gpu(device, options, error);
    device->precision = options->precision;
    if (status == GX_OK)
        status = limit_arch(device, error);
    device->info.fusion = gx_cuda_fusion_policy(&device->gpu, options->precision);
    if (status == GX_OK)
        *out = (gx_device *)device;
    else
        close_device((gx_device *)device);
    return status;
}

static const gx_device_info *device_info(const gx_device *handle) {
    return &((const gx_cuda_device *)handle)->info;
}

/* Kernels compute in every numeric type, so whatever has a lowering can run. */
static const char *claim(gx_device *handle, const gx_offer *offer) {
    (void)handle;
    (void)offer;
    return NULL;
}

const gx_backend gx_cuda_backend = {
    .name = "cuda",
    .memory = GX_MEMORY_CUDA,
    .start = start_gpu,
    .open = open_device,
    .close = close_device,
    .info = device_info,
    .claim = claim,
    .compile = gx_cuda_compile,
    .build = gx_cuda_build,
    .estimate_build = gx_cuda_estimate_build,
    .release = gx_cuda_release,
    .describe = gx_cuda_describe,
    .choice = gx_cuda_choice,
    .record_choice = gx_cuda_record_choice,
    .alloc = gx_cuda_alloc,
    .alloc_pinned = gx_cuda_alloc_pinned,
    .free = gx_cuda_free,
    .alloc_loose = gx_cuda_loose_alloc,
    .free_loose = gx_cuda_loose_free,
    .copy_loose = gx_cuda_loose_copy,
    .write = gx_cuda_write,
    .read = gx_cuda_read,
    .copy = gx_cuda_copy,
    .launch = gx_cuda_launch,
    .wait = gx_cuda_wait,
    .capture = gx_cuda_capture,
    .replay = gx_cuda_replay,
    .discard = gx_cuda_discard,
    .import = gx_cuda_import_block,
    .address = gx_cuda_address,
    .record_event = gx_cuda_record_event,
    .read_at_event = gx_cuda_read_at_event,
    .detach = gx_cuda_detach,
    .signal = gx_cuda_signal,
    .attach = gx_cuda_attach,
    .is_idle = gx_cuda_is_idle,
    .peaks = gx_cuda_peaks,
    .convert_blocks = gx_cuda_convert_blocks,
};
