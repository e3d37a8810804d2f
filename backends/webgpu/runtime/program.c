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
    program->next = device->programs;
    if (program->next)
        program->next->previous = program;
    device->programs = program;
    program->pipeline = gx_webgpu_pipeline_take(device, shader->source);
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

/* Builds each pipeline that the programs want and the cache lacks. */
static gx_status build_missing(gx_webgpu_device *device, gx_arena *arena,
                               gx_program *const *programs, size_t count, gx_error *error) {
    GX_ARRAY(gx_webgpu_program *) missing = {0};
    gx_table listed = {0};
    for (size_t i = 0; i < count; i++) {
        gx_webgpu_program *program = (gx_webgpu_program *)programs[i];
        if (program->pipeline->handle || gx_table_get_by_address(&listed, program->pipeline))
            continue;
        gx_table_put_by_address(&listed, arena, program->pipeline, program);
        GX_PUSH(arena, missing, program);
        GX_TRY(dump_source(arena, program, error));
    }
    return gx_webgpu_pipelines_build(device, missing.items, missing.count, error);
}

gx_status gx_webgpu_compile(gx_device *opaque, gx_algebra *algebra, const gx_kernel *kernels,
                            size_t count, gx_program **programs, size_t *declined,
                            gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    for (size_t i = 0; i < count; i++)
        programs[i] = NULL;
    GX_TRY(gx_webgpu_check_alive(device, error));
    gx_webgpu_pipelines_trim(device, IDLE_PIPELINES_KEPT);
    for (size_t i = 0; i < count; i++) {
        gx_wgsl_shader shader;
        const char *reason = gx_wgsl_generate(algebra, &device->target, &kernels[i], &shader);
        if (reason) {
            *declined = i;
            return gx_fail(error, GX_UNSUPPORTED, "%s", reason);
        }
        GX_TRY(program_new(device, &kernels[i], &shader, &programs[i], error));
    }
    return build_missing(device, gx_algebra_arena(algebra), programs, count, error);
}

void gx_webgpu_release(gx_device *opaque, gx_program *program) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    gx_webgpu_program *released = (gx_webgpu_program *)program;
    if (!released)
        return;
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
    gx_release(device->allocator, released);
}
