/* Kernels from a file, and NVRTC only where that falls short. */
#include "backends/cuda/runtime/device.h"

#include <string.h>

static gx_status need_compiler(gx_cuda_device *device, gx_error *error) {
    if (!device->has_compiler)
        GX_TRY(gx_cuda_compiler_load(&device->compiler, device->real_arch, device->driver_major,
                                     error));
    device->has_compiler = true;
    return GX_OK;
}

/* A grid that is made for too many SMs takes a second wave, so too few are the lesser evil. */
static bool is_closer(int sm_count, int best, int own) {
    if (best == 0)
        return true;
    return best > own ? sm_count < best : sm_count > best && sm_count <= own;
}

/* Kernels are chosen for the file's GPU of this architecture, whatever the card's own count of
 * SMs. No kernel waits for a block outside its cluster, so any count gives the right results. */
static gx_status follow_file(gx_cuda_device *device, gx_error *error) {
    const gx_kernel_file *file = &device->own_file;
    gx_cuda_gpu best = {0};
    for (size_t index = 0; index < file->targets.count; index++) {
        gx_cuda_gpu gpu;
        if (gx_cuda_parse_target(file->targets.items[index], &gpu) &&
            gpu.arch == device->real_arch && gpu.shared_bytes <= device->gpu.shared_bytes &&
            is_closer(gpu.sm_count, best.sm_count, device->real_sm_count))
            best = gpu;
    }
    if (best.arch == 0)
        return gx_fail(error, GX_IO_ERROR, "'%.300s' has no kernels for this GPU",
                       device->file_path);
    for (size_t index = 0; index < file->codes.count; index++) {
        uint64_t major = file->codes.items[index]->record.compiler;
        if (major > (uint64_t)device->driver_major)
            return gx_fail(error, GX_IO_ERROR,
                           "'%.300s' was compiled by NVRTC %u, and the driver takes only %d",
                           device->file_path, (unsigned)major, device->driver_major);
    }
    device->gpu = best;
    device->file = &device->own_file;
    return GX_OK;
}

/* A failure is not GX_UNAVAILABLE, which would send a model that was meant for the GPU to the CPU
 * without a word. */
static gx_status open_file(gx_cuda_device *device, gx_error *error) {
    gx_error cause = {0};
    gx_status status = gx_kernel_file_read(&device->own_file, device->file_path, &cause);
    if (status == GX_OK)
        status = follow_file(device, &cause);
    if (status == GX_NO_MEMORY)
        return gx_fail(error, status, "%s", cause.message);
    if (status == GX_OK || need_compiler(device, error) == GX_OK)
        return GX_OK;
    return gx_error_prefix(error, GX_IO_ERROR,
                           "%.450s; make the file again with `gx compile --target sm_%d`, or else",
                           cause.message, device->real_arch);
}

gx_status gx_cuda_open_kernels(gx_cuda_device *device, const gx_device_options *options,
                               gx_error *error) {
    device->file = options->collected;
    device->file_path = options->kernel_file;
    GX_TRY(options->kernel_file && !options->collected ? open_file(device, error)
                                                       : need_compiler(device, error));
    device->identity = device->file ? gx_cuda_portable_identity() : device->compiler.identity;
    return GX_OK;
}

gx_status gx_cuda_replace_missing(gx_cuda_device *device, gx_error *error) {
    if (need_compiler(device, error) == GX_OK)
        return GX_OK;
    return gx_error_prefix(
        error, GX_UNAVAILABLE,
        "'%.300s' lacks a kernel for this run; make it again with `gx compile --target sm_%d` of "
        "this release, for this model, these options and ranges that hold these sizes, or else",
        device->file_path, device->real_arch);
}

bool gx_cuda_fetch_precompiled(const gx_cuda_device *device, gx_hash key, gx_cubin *out) {
    const gx_kernel_code *code = device->file ? gx_kernel_file_find(device->file, key) : NULL;
    if (!code)
        return false;
    /* The driver needs it aligned. */
    *out = (gx_cubin){gx_allocate(device->allocator, code->record.size, 1), code->record.size};
    if (out->bytes)
        memcpy(out->bytes, code->bytes, out->size);
    return true;
}

gx_status gx_cuda_collect(gx_cuda_device *device, gx_hash key, const gx_cubin *cubin,
                          gx_error *error) {
    if (!device->file || device->file == &device->own_file)
        return GX_OK;
    gx_kernel_record record = {key, (uint64_t)device->compiler.major, cubin->size};
    return gx_kernel_file_add(device->file, (gx_kernel_code){record, (uint8_t *)cubin->bytes},
                              error);
}
