/* Compiling kernels into programs. */
#include "backends/webgpu/runtime/program.h"

#include "base/os/environment.h"
#include "base/os/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDLE_PIPELINES_KEPT = 256
};

/* About what a driver takes for a pipeline. */
#define BUILD_SECONDS 0.05

gx_status gx_webgpu_blame(const gx_webgpu_program *program, gx_status status, gx_error *error) {
    const gx_kernel *kernel = &program->kernel;
    gx_error_prefix(error, status, "%s kernel (%s)", gx_kernel_kind_name(kernel->kind),
                    program->shader.variant);
    if (kernel->node_count > 0)
        gx_node_blame(kernel->nodes[kernel->node_count - 1], status, error);
    return status;
}

static gx_status program_new(gx_webgpu_device *device, const gx_kernel *kernel,
                             const gx_wgsl_shader *shader, gx_program **out, gx_error *error) {
    gx_webgpu_program *program = gx_allocate(device->allocator, 1, sizeof(*program));
    if (!program)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a program");
    *out = (gx_program *)program;
    program->device = device;
    program->kernel = *kernel;
    program->shader = *shader;
    gx_mutex_lock(device->shared->lock);
    program->next = device->programs;
    if (program->next)
        program->next->previous = program;
    device->programs = program;
    program->pipeline = gx_webgpu_pipeline_take(device, shader->source);
    gx_mutex_unlock(device->shared->lock);
    if (!program->pipeline)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a pipeline");
    return GX_OK;
}

static gx_status dump_source(gx_arena *arena, const gx_webgpu_program *program, gx_error *error) {
    const char *folder = gx_env("GX_DUMP_KERNELS");
    if (!folder)
        return GX_OK;
    const char *path =
        gx_arena_printf(arena, "%s/%s_%016" PRIx64 ".wgsl", folder,
                        gx_kernel_kind_name(program->kernel.kind), program->pipeline->source.low);
    gx_mapping source = {(const uint8_t *)program->shader.source, strlen(program->shader.source)};
    GX_TRY(gx_folder_make(folder, error));
    return gx_file_write(path, &source, 1, error);
}

static gx_status choose_builders(gx_arena *arena, gx_program *const *programs, size_t count,
                                 gx_error *error) {
    gx_table listed = {0};
    for (size_t i = 0; i < count; i++) {
        gx_webgpu_program *program = (gx_webgpu_program *)programs[i];
        if (gx_table_get_by_address(&listed, program->pipeline))
            continue;
        gx_table_put_by_address(&listed, arena, program->pipeline, program);
        program->is_builder = true;
        GX_TRY(dump_source(arena, program, error));
    }
    return GX_OK;
}

gx_status gx_webgpu_compile(gx_device *opaque, gx_algebra *algebra, const gx_kernel *kernels,
                            size_t count, gx_program **programs, size_t *declined,
                            gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    for (size_t i = 0; i < count; i++)
        programs[i] = NULL;
    GX_TRY(gx_webgpu_check_alive(device, error));
    gx_mutex_lock(device->shared->lock);
    gx_webgpu_pipelines_trim(device, IDLE_PIPELINES_KEPT);
    gx_mutex_unlock(device->shared->lock);
    for (size_t i = 0; i < count; i++) {
        gx_wgsl_shader shader;
        const char *reason = gx_wgsl_generate(algebra, &device->target, &kernels[i], &shader);
        if (reason) {
            *declined = i;
            return gx_fail(error, GX_UNSUPPORTED, "%s", reason);
        }
        GX_TRY(program_new(device, &kernels[i], &shader, &programs[i], error));
    }
    return choose_builders(gx_algebra_arena(algebra), programs, count, error);
}

/* Under the lock. */
static bool is_unbuilt(const gx_program *program) {
    const gx_webgpu_program *own = (const gx_webgpu_program *)program;
    return own->is_builder && !own->pipeline->handle;
}

typedef struct building {
    gx_webgpu_device *device;
    const gx_watch *watch;
    gx_webgpu_program **missing;
} building;

static void build_apart(void *context, size_t index) {
    const building *work = context;
    if (gx_watch_check(work->watch, NULL) == GX_OK)
        gx_webgpu_pipeline_build_apart(work->device, work->missing[index]);
}

gx_status gx_webgpu_build(gx_device *opaque, const gx_build *job, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    building work = {device, job->background};
    work.missing =
        (gx_webgpu_program **)gx_allocate(device->allocator, job->count, sizeof *work.missing);
    if (!work.missing)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for compiling");
    size_t count = 0;
    gx_mutex_lock(device->shared->lock);
    for (size_t i = 0; i < job->count; i++)
        if (is_unbuilt(job->programs[i]))
            work.missing[count++] = (gx_webgpu_program *)job->programs[i];
    gx_status status =
        job->background ? GX_OK : gx_webgpu_pipelines_build(device, work.missing, count, error);
    gx_mutex_unlock(device->shared->lock);
    if (job->background) {
        gx_parallel_for(count, job->threads, build_apart, &work);
        status = gx_watch_check(job->background, error);
    }
    gx_release(device->allocator, (void *)work.missing);
    return status;
}

double gx_webgpu_estimate_build(gx_device *opaque, gx_program *const *programs, size_t count) {
    const gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    double seconds = 0;
    gx_mutex_lock(device->shared->lock);
    for (size_t i = 0; i < count; i++)
        seconds += is_unbuilt(programs[i]) ? BUILD_SECONDS : 0;
    gx_mutex_unlock(device->shared->lock);
    return seconds;
}

void gx_webgpu_release(gx_device *opaque, gx_program *program) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    gx_webgpu_program *released = (gx_webgpu_program *)program;
    if (!released)
        return;
    gx_mutex_lock(device->shared->lock);
    for (size_t i = 0; i < GX_WEBGPU_GROUPS_KEPT; i++)
        gx_webgpu_group_drop(device, &released->groups[i]);
    if (released->pipeline)
        released->pipeline->users--;
    if (released->previous)
        released->previous->next = released->next;
    else
        device->programs = released->next;
    if (released->next)
        released->next->previous = released->previous;
    gx_mutex_unlock(device->shared->lock);
    gx_release(device->allocator, released);
}
