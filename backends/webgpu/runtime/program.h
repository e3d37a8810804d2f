/* Programs, the pipelines that they share, and their bind groups. */
#ifndef GX_BACKENDS_WEBGPU_RUNTIME_PROGRAM_H
#define GX_BACKENDS_WEBGPU_RUNTIME_PROGRAM_H

#include "backends/webgpu/runtime/device.h"

/* State alternates between two blocks, and a plan serves several buckets. */
#define GX_WEBGPU_GROUPS_KEPT 4

typedef struct gx_webgpu_pipeline {
    struct gx_webgpu_pipeline *next;
    gx_hash source;
    size_t users;
    WGPUBindGroupLayout layout;
    WGPUComputePipeline handle; /* NULL until it is built */
    WGPUComputePipeline joiner; /* for a shader that has `joining_groups` */
} gx_webgpu_pipeline;

typedef struct gx_webgpu_group {
    WGPUBindGroup handle; /* NULL for a free entry */
    uint32_t first_site;
    gx_span
        bound[GX_WGSL_MAX_STORAGE_BINDINGS]; /* for each binding range; zeroed for an empty one */
} gx_webgpu_group;

typedef struct gx_webgpu_program {
    struct gx_webgpu_program *previous;
    struct gx_webgpu_program *next;
    const gx_webgpu_device *device;
    gx_kernel kernel;
    gx_wgsl_shader shader;
    gx_webgpu_pipeline *pipeline;
    bool is_builder; /* the first to use that among those compiled with it */
    gx_webgpu_group groups[GX_WEBGPU_GROUPS_KEPT];
    size_t oldest_group;
} gx_webgpu_program;

/* ---- program.c ---- */

gx_status gx_webgpu_compile(gx_device *opaque, gx_algebra *algebra, const gx_kernel *kernels,
                            size_t count, gx_program **programs, size_t *declined, gx_error *error);
gx_status gx_webgpu_build(gx_device *opaque, const gx_build *job, gx_error *error);
double gx_webgpu_estimate_build(gx_device *opaque, gx_program *const *programs, size_t count);
void gx_webgpu_release(gx_device *opaque, gx_program *program);

/* Prefixes the error with the program's node, kernel and variant, and returns `status`. */
gx_status gx_webgpu_blame(const gx_webgpu_program *program, gx_status status, gx_error *error);

/* ---- pipelines.c ---- */

/* The cache's entry for a source, with one more user; NULL if memory runs out. */
gx_webgpu_pipeline *gx_webgpu_pipeline_take(gx_webgpu_device *device, const char *source);

/* Builds the pipeline of each program, side by side; no two may share one. */
gx_status gx_webgpu_pipelines_build(gx_webgpu_device *device, gx_webgpu_program *const *programs,
                                    size_t count, gx_error *error);

/* The same for one, without holding up the device's other threads. A failure shows at its launch.
 */
void gx_webgpu_pipeline_build_apart(gx_webgpu_device *device, const gx_webgpu_program *program);

/* Frees the pipelines that have no user, but for the `kept` most recent ones. */
void gx_webgpu_pipelines_trim(gx_webgpu_device *device, size_t kept);

/* ---- bindings.c ---- */

/* Checks a launch's spans and finds or makes their bind group, which the program owns. */
gx_status gx_webgpu_bind(gx_webgpu_device *device, const gx_launch *launch, WGPUBindGroup *out,
                         gx_error *error);
void gx_webgpu_group_drop(gx_webgpu_device *device, gx_webgpu_group *group);

/* Drops each bind group that would keep the block's memory alive. */
void gx_webgpu_unbind(gx_webgpu_device *device, const gx_block *block);

#endif
