/* Opening and closing a device. */
#include "backends/webgpu/runtime/device.h"

#include "backends/webgpu/runtime/program.h"
#include "base/checked.h"
#include "base/os/environment.h"
#include "base/os/locale.h"
#include "base/os/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Mesa's software driver leaves every loop once a thread has run this many iterations. */
    SOFTWARE_LOOP_LIMIT = 65535,
    MOST_THREADS = 1024,
    SHARED_BYTES_PER_THREAD =
        24 /* a row kernel may fold one value of each type; wgpu does not check */
};

/* A desktop resets a GPU that is busy with one submission for two seconds. At 20 and 200 billion
 * multiply-adds in a second, which the weakest of each kind should reach, these take under one. */
#define MOST_WORK 0x1p33
#define MOST_WORK_IF_DISCRETE 0x1p37

/* A thread that sleeps on a GPU wakes up late, so a wait spins first: only briefly where the two
 * share their power. */
#define SPIN_MS 2.0
#define SPIN_MS_IF_DISCRETE 50.0

static void share_device(gx_webgpu_device *device, WGPUAdapter adapter, WGPUDevice handle) {
    device->adapter = adapter;
    device->handle = handle;
    device->wgpu.AdapterAddRef(adapter);
    device->wgpu.DeviceAddRef(handle);
    device->queue = device->wgpu.DeviceGetQueue(handle);
}

/* Only the adapter tells whether this is the software driver, which needs care with loops. */
static gx_status adopt_device(gx_webgpu_device *device, const gx_device_options *options,
                              gx_error *error) {
    if (!options->webgpu_adapter)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`webgpu_device` needs its `webgpu_adapter`");
    device->info.is_adopted = true;
    share_device(device, options->webgpu_adapter, options->webgpu_device);
    return GX_OK;
}

static gx_status describe_adapter(gx_webgpu_device *device, bool is_plain, gx_error *error) {
    WGPUAdapterInfo adapter = {0};
    if (device->wgpu.AdapterGetInfo(device->adapter, &adapter) != WGPUStatus_Success)
        return gx_fail(error, GX_UNAVAILABLE, "the WebGPU adapter does not describe itself");
    char name[120];
    gx_wgpu_copy_text(name, sizeof(name), adapter.device);
    (void)snprintf(device->info.description, sizeof(device->info.description), "%s%s", name,
                   is_plain ? ", default limits" : "");
    device->info.is_software = adapter.adapterType == WGPUAdapterType_CPU;
    bool is_discrete = adapter.adapterType == WGPUAdapterType_DiscreteGPU;
    device->most_work = is_discrete ? MOST_WORK_IF_DISCRETE : MOST_WORK;
    device->spin_ms = is_discrete ? SPIN_MS_IF_DISCRETE : SPIN_MS;
    device->wgpu.AdapterInfoFreeMembers(adapter);
    return GX_OK;
}

static gx_status read_most_work(gx_webgpu_device *device, gx_error *error) {
    const char *text = gx_env("GX_WEBGPU_SUBMISSION");
    if (text && !(gx_parse_real(text, &device->most_work) && device->most_work >= 1))
        return gx_fail(error, GX_UNAVAILABLE,
                       "GX_WEBGPU_SUBMISSION is '%.40s'; set it to a number of multiply-adds, or "
                       "leave it out",
                       text);
    return GX_OK;
}

static bool has_default_limits(const WGPULimits *limits) {
    return limits->maxComputeInvocationsPerWorkgroup >= 256 &&
           limits->maxComputeWorkgroupSizeX >= 256 &&
           limits->maxComputeWorkgroupStorageSize >= 16 << 10 &&
           limits->maxStorageBuffersPerShaderStage >= 8 &&
           limits->maxStorageBufferBindingSize >= 128 << 20 && limits->maxBufferSize >= 256 << 20;
}

static gx_status read_limits(gx_webgpu_device *device, bool acts_as_gpu, gx_error *error) {
    WGPULimits limits = {0};
    if (device->wgpu.DeviceGetLimits(device->handle, &limits) != WGPUStatus_Success)
        return gx_fail(error, GX_UNAVAILABLE, "the WebGPU device does not give its limits");
    if (!has_default_limits(&limits))
        return gx_fail(error, GX_UNAVAILABLE, "the WebGPU device has less than the default limits");
    uint32_t threads = MOST_THREADS;
    while (threads > limits.maxComputeInvocationsPerWorkgroup ||
           threads > limits.maxComputeWorkgroupSizeX ||
           threads * SHARED_BYTES_PER_THREAD > limits.maxComputeWorkgroupStorageSize)
        threads /= 2;

    const uint64_t whole_accesses = ~(uint64_t)(GX_WGSL_WIDEST_ACCESS - 1);
    bool is_software = device->info.is_software;
    bool may_be_mesa = is_software && !strstr(device->info.description, "SwiftShader");
    device->target = (gx_wgsl_target){
        .max_threads = threads,
        .storage_bindings =
            (uint32_t)gx_min(limits.maxStorageBuffersPerShaderStage, GX_WGSL_MAX_STORAGE_BINDINGS),
        .shared_bytes = limits.maxComputeWorkgroupStorageSize,
        .binding_limit = limits.maxStorageBufferBindingSize & whole_accesses,
        .buffer_limit = limits.maxBufferSize & whole_accesses & INT64_MAX,
        .loop_limit = may_be_mesa ? SOFTWARE_LOOP_LIMIT : 0,
        .divides_exactly = is_software && !acts_as_gpu,
        .has_subgroups = device->wgpu.DeviceHasFeature(device->handle, GX_WGPU_SUBGROUPS),
        .favours_cpu = is_software && !acts_as_gpu,
        .checks_uniformity = device->wgpu.checks_uniformity};

    device->info.memory = device->info.is_adopted ? GX_MEMORY_WEBGPU : GX_MEMORY_HOST;
    device->info.has_handles = true;
    /* A build outside the lock has no error scope, and an application's device may abort then. */
    device->info.builds_in_background = !device->info.is_adopted;
    device->info.alignment = limits.minStorageBufferOffsetAlignment;
    if (device->info.alignment < GX_WGSL_WIDEST_ACCESS)
        device->info.alignment = GX_WGSL_WIDEST_ACCESS;
    device->info.has_clock =
        device->wgpu.DeviceHasFeature(device->handle, WGPUFeatureName_TimestampQuery) &&
        device->wgpu.DeviceHasFeature(device->handle, GX_WGPU_STAMPS_IN_PASSES);
    device->info.block_limit = device->target.buffer_limit;
    device->info.fusion = gx_wgsl_fusion_policy(&device->target);
    return GX_OK;
}

static gx_status make_own_buffers(gx_webgpu_device *device, gx_error *error) {
    GX_TRY(gx_webgpu_buffer_new(device, sizeof(gx_wgsl_fault_word),
                                WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc |
                                    WGPUBufferUsage_CopyDst,
                                &device->fault_word, error));
    GX_TRY(gx_webgpu_buffer_new(device, GX_WGSL_SYMBOL_BYTES,
                                WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst, &device->symbols,
                                error));
    return gx_webgpu_buffer_new(device, GX_WGSL_WIDEST_ACCESS,
                                WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc,
                                &device->placeholder, error);
}

static bool can_lend(const gx_webgpu_device *donor, const gx_device_options *options) {
    if (!donor || donor->shared->is_lost)
        return false;
    return options->webgpu_device ? options->webgpu_device == donor->handle
                                  : !donor->info.is_adopted;
}

/* Executors of different models know nothing of each other, and may be given the same WGPUDevice.
 * Without one lock for all, each could take the other's errors, and miss its own. */
static gx_mutex lock_of_adopted = GX_MUTEX_INITIALIZER;

static gx_status make_shared(gx_webgpu_device *device, bool is_adopted, gx_error *error) {
    device->shared = gx_allocate(device->allocator, 1, sizeof(*device->shared));
    if (!device->shared)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the WebGPU device");
    device->shared->allocator = device->allocator;
    gx_mutex_init(&device->shared->own_lock);
    device->shared->lock = is_adopted ? &lock_of_adopted : &device->shared->own_lock;
    return GX_OK;
}

static void leave_shared(gx_webgpu_shared *shared) {
    if (!shared || --shared->users > 0)
        return;
    gx_mutex_destroy(&shared->own_lock);
    gx_release(shared->allocator, shared);
}

static gx_status start(gx_webgpu_device *device, const gx_device_options *options,
                       gx_error *error) {
    const char *limits = gx_env("GX_WEBGPU_LIMITS");
    bool is_set = limits && !options->webgpu_device;
    bool is_plain = is_set && strcmp(limits, "default") == 0;
    if (is_set && !is_plain && strcmp(limits, "adapter") != 0)
        return gx_fail(
            error, GX_UNAVAILABLE,
            "GX_WEBGPU_LIMITS is '%s'; set it to 'default' or 'adapter', or leave it out", limits);
    GX_TRY(gx_wgpu_load(&device->wgpu, error));
    const gx_webgpu_device *donor = (const gx_webgpu_device *)options->donor;
    bool is_lent = can_lend(donor, options);
    if (is_lent)
        device->shared = donor->shared;
    else
        GX_TRY(make_shared(device, options->webgpu_device != NULL, error));
    device->shared->users++;
    device->info.memory_domain = (uintptr_t)device->shared;
    if (options->webgpu_device)
        GX_TRY(adopt_device(device, options, error));
    else if (is_lent)
        share_device(device, donor->adapter, donor->handle);
    else
        GX_TRY(gx_webgpu_request_device(device, is_plain, error));
    GX_TRY(describe_adapter(device, is_plain, error));
    GX_TRY(read_most_work(device, error));
    GX_TRY(read_limits(device, is_set, error));
    if (!device->target.favours_cpu)
        device->target.has_halves =
            is_lent ? donor->target.has_halves : gx_webgpu_has_ieee_halves(device);
    return make_own_buffers(device, error);
}

gx_status gx_webgpu_open(const gx_device_options *options, gx_device **out, gx_error *error) {
    *out = NULL;
    gx_webgpu_device *device = gx_allocate(options->allocator, 1, sizeof(*device));
    if (!device)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the WebGPU device");
    device->allocator = options->allocator;
    device->threads = options->threads;
    gx_status status = start(device, options, error);
    if (status == GX_OK)
        *out = (gx_device *)device;
    else
        gx_webgpu_close((gx_device *)device);
    return status;
}

void gx_webgpu_close(gx_device *opaque) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    if (!device)
        return;
    gx_webgpu_pipelines_trim(device, 0);
    gx_webgpu_buffer_drop(device, &device->fault_word);
    gx_webgpu_buffer_drop(device, &device->symbols);
    gx_webgpu_buffer_drop(device, &device->placeholder);
    gx_webgpu_readbacks_close(device);
    gx_webgpu_buffer_drop(device, &device->detour.buffer);
    gx_webgpu_buffer_drop(device, &device->scratch.buffer);
    if (device->queue)
        device->wgpu.QueueRelease(device->queue);
    if (device->handle)
        device->wgpu.DeviceRelease(device->handle);
    if (device->adapter)
        device->wgpu.AdapterRelease(device->adapter);
    if (device->instance)
        device->wgpu.InstanceRelease(device->instance);
    leave_shared(device->shared);
    gx_wgpu_unload(&device->wgpu);
    gx_release(device->allocator, device);
}

/* wgpu says nothing at this point, so later calls have to find out, as after a real loss. */
void gx_webgpu_lose(gx_device *opaque) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    if (!device->info.is_adopted)
        device->wgpu.DeviceDestroy(device->handle);
}
