#include "tests/fuzz/sources.h"

#include "backends/backend.h"
#include "backends/cuda/codegen/generate.h"
#include "backends/webgpu/wgsl/shader.h"

#include <string.h>

enum {
    KIB = 1024
};

typedef struct source_target {
    const char *name;
    int arch; /* 0 for WebGPU */
    gx_precision precision;
    gx_wgsl_target wgsl;
} source_target;

static const source_target targets[] = {
    {"sm_90", 90},
    {"sm_86", 86},
#ifdef GX_HAS_WEBGPU
    {"wgsl", .wgsl = {.max_threads = 1024,
                      .storage_bindings = GX_WGSL_MAX_STORAGE_BINDINGS,
                      .shared_bytes = 48 * KIB,
                      .binding_limit = (uint64_t)1 << 31,
                      .buffer_limit = (uint64_t)1 << 36,
                      .has_subgroups = true}},
    {"least wgsl", .wgsl = {.max_threads = 256,
                            .storage_bindings = 8,
                            .shared_bytes = 16 * KIB,
                            .binding_limit = (uint64_t)1 << 27,
                            .buffer_limit = (uint64_t)1 << 28}},
    {"software wgsl", .wgsl = {.max_threads = 256,
                               .storage_bindings = 8,
                               .shared_bytes = 16 * KIB,
                               .binding_limit = (uint64_t)1 << 27,
                               .buffer_limit = (uint64_t)1 << 31,
                               .loop_limit = UINT16_MAX,
                               .divides_exactly = true,
                               .favours_cpu = true}},
#endif
};

struct gx_device {
    const gx_allocator *allocator;
    gx_device_info info;
    source_target target;
};

const char *fuzz_source_target(uint64_t choice) {
    return targets[choice % GX_COUNT(targets)].name;
}

static gx_fusion_policy policy_of(const source_target *target) {
#ifdef GX_HAS_WEBGPU
    if (!target->arch)
        return gx_wgsl_fusion_policy(&target->wgsl);
#endif
    gx_cuda_gpu gpu = gx_cuda_gpu_of(target->arch);
    return gx_cuda_fusion_policy(&gpu, target->precision);
}

static gx_status open_device(const gx_device_options *options, gx_device **out, gx_error *error) {
    gx_device *device = gx_allocate(options->allocator, 1, sizeof *device);
    *out = device;
    if (!device)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the device");
    for (size_t index = 0; index < GX_COUNT(targets); index++)
        if (strcmp(targets[index].name, options->target) == 0)
            device->target = targets[index];
    device->allocator = options->allocator;
    device->target.precision = options->precision;
    uint64_t limit = device->target.wgsl.buffer_limit;
    device->info = (gx_device_info){.is_absent = true,
                                    .alignment = 256,
                                    .block_limit = limit ? limit : (uint64_t)1 << 46,
                                    .fusion = policy_of(&device->target)};
    return GX_OK;
}

static void close_device(gx_device *device) {
    gx_release(device->allocator, device);
}

static const gx_device_info *device_info(const gx_device *device) {
    return &device->info;
}

static const char *claim(gx_device *device, const gx_offer *offer) {
    return (device->target.arch ? &gx_cuda_backend : &gx_webgpu_backend)->claim(device, offer);
}

static gx_status print_kernel(const source_target *target, gx_algebra *algebra,
                              const gx_kernel *kernel, gx_error *error) {
#ifdef GX_HAS_WEBGPU
    if (!target->arch) {
        const char *reason = gx_wgsl_generate(algebra, &target->wgsl, kernel, &(gx_wgsl_shader){0});
        return reason ? gx_fail(error, GX_UNSUPPORTED, "%s", reason) : GX_OK;
    }
#endif
    gx_cuda_code code;
    gx_cuda_gpu gpu = gx_cuda_gpu_of(target->arch);
    gx_cuda_problem problem = gx_cuda_problem_of(algebra, kernel, &gpu, target->precision);
    return gx_cuda_generate(&problem, "", &code, &(gx_text){.arena = gx_algebra_arena(algebra)},
                            error);
}

static gx_status compile(gx_device *device, gx_algebra *algebra, const gx_kernel *kernels,
                         size_t count, gx_program **programs, size_t *declined, gx_error *error) {
    for (size_t index = 0; index < count; index++)
        programs[index] = (gx_program *)device;
    for (*declined = 0; *declined < count; ++*declined)
        GX_TRY(print_kernel(&device->target, algebra, &kernels[*declined], error));
    return GX_OK;
}

static void release(gx_device *device, gx_program *program) {
    (void)device;
    (void)program;
}

const gx_backend fuzz_source_backend = {
    .name = "cuda",
    .open = open_device,
    .close = close_device,
    .info = device_info,
    .claim = claim,
    .compile = compile,
    .release = release,
};
