/* The device's pipelines: one for each distinct source. */
#include "backends/webgpu/runtime/program.h"
#include "base/os/threads.h"

#include <string.h>

typedef struct build_job {
    gx_webgpu_device *device;
    gx_webgpu_program *const *programs;
} build_job;

gx_webgpu_pipeline *gx_webgpu_pipeline_take(gx_webgpu_device *device, const char *source) {
    gx_hash hash = gx_hash_bytes((gx_hash){0}, source, strlen(source));
    gx_webgpu_pipeline **link = &device->pipelines;
    while (*link && !gx_hash_equal((*link)->source, hash))
        link = &(*link)->next;

    gx_webgpu_pipeline *pipeline = *link;
    if (pipeline)
        *link = pipeline->next;
    else
        pipeline = gx_allocate(device->allocator, 1, sizeof(*pipeline));
    if (!pipeline)
        return NULL;
    pipeline->source = hash;
    pipeline->users++;
    pipeline->next = device->pipelines;
    device->pipelines = pipeline;
    return pipeline;
}

/* Lavapipe puts the released pipelines of all a device's threads on one list. */
static void unbuild(gx_webgpu_device *device, gx_webgpu_pipeline *pipeline) {
    gx_mutex_lock(device->shared->lock);
    if (pipeline->handle)
        device->wgpu.ComputePipelineRelease(pipeline->handle);
    if (pipeline->joiner)
        device->wgpu.ComputePipelineRelease(pipeline->joiner);
    if (pipeline->layout)
        device->wgpu.BindGroupLayoutRelease(pipeline->layout);
    gx_mutex_unlock(device->shared->lock);
    pipeline->handle = NULL;
    pipeline->joiner = NULL;
    pipeline->layout = NULL;
}

void gx_webgpu_pipelines_trim(gx_webgpu_device *device, size_t kept) {
    size_t idle = 0;
    gx_webgpu_pipeline **link = &device->pipelines;
    while (*link) {
        gx_webgpu_pipeline *pipeline = *link;
        if (pipeline->users > 0 || ++idle <= kept) {
            link = &pipeline->next;
            continue;
        }
        *link = pipeline->next;
        unbuild(device, pipeline);
        gx_release(device->allocator, pipeline);
    }
}

/* All storage is writable: tensors share blocks, and a dispatch may not see one buffer both as
 * read-only and as writable. */
static WGPUBindGroupLayout make_layout(gx_webgpu_device *device, const gx_wgsl_shader *shader) {
    WGPUBindGroupLayoutEntry entries[GX_WGSL_FIRST_RANGE_BINDING + GX_WGSL_MAX_STORAGE_BINDINGS];
    size_t count = gx_wgsl_binding_count(shader);
    for (uint32_t i = 0; i < count; i++) {
        bool is_uniform = i < GX_WGSL_FIRST_RANGE_BINDING;
        entries[i] =
            (WGPUBindGroupLayoutEntry){.binding = i,
                                       .visibility = WGPUShaderStage_Compute,
                                       .buffer.type = is_uniform ? WGPUBufferBindingType_Uniform
                                                                 : WGPUBufferBindingType_Storage};
    }
    WGPUBindGroupLayoutDescriptor descriptor = {.entryCount = count, .entries = entries};
    return device->wgpu.DeviceCreateBindGroupLayout(device->handle, &descriptor);
}

static void build_into(gx_webgpu_device *device, const gx_wgsl_shader *shader,
                       gx_webgpu_pipeline *pipeline) {
    const gx_wgpu *wgpu = &device->wgpu;
    WGPUStringView label = gx_wgpu_text(shader->variant);
    WGPUShaderSourceWGSL source = {.chain.sType = WGPUSType_ShaderSourceWGSL,
                                   .code = gx_wgpu_text(shader->source)};
    WGPUShaderModule module = wgpu->DeviceCreateShaderModule(
        device->handle, &(WGPUShaderModuleDescriptor){&source.chain, label});
    pipeline->layout = make_layout(device, shader);
    WGPUPipelineLayout layout = wgpu->DeviceCreatePipelineLayout(
        device->handle, &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1,
                                                        .bindGroupLayouts = &pipeline->layout});
    WGPUComputePipelineDescriptor descriptor = {
        .label = label,
        .layout = layout,
        .compute = {.module = module, .entryPoint = gx_wgpu_text("main")}};
    pipeline->handle = wgpu->DeviceCreateComputePipeline(device->handle, &descriptor);
    if (shader->joining_groups) {
        descriptor.compute.entryPoint = gx_wgpu_text("join");
        pipeline->joiner = wgpu->DeviceCreateComputePipeline(device->handle, &descriptor);
    }
    wgpu->PipelineLayoutRelease(layout);
    wgpu->ShaderModuleRelease(module);
}

static void build_one(void *context, size_t index) {
    const build_job *job = context;
    build_into(job->device, &job->programs[index]->shader, job->programs[index]->pipeline);
}

void gx_webgpu_pipeline_build_apart(gx_webgpu_device *device, const gx_webgpu_program *program) {
    gx_webgpu_pipeline made = {0};
    gx_webgpu_pipeline *pipeline = program->pipeline;
    build_into(device, &program->shader, &made);
    gx_mutex_lock(device->shared->lock);
    if (pipeline->handle) { /* the other thread was quicker */
        unbuild(device, &made);
    } else {
        pipeline->layout = made.layout;
        pipeline->joiner = made.joiner;
        pipeline->handle = made.handle;
        device->info.kernels_compiled++;
        device->info.kernels_loaded++;
    }
    gx_mutex_unlock(device->shared->lock);
}

static gx_status build_together(gx_webgpu_device *device, gx_webgpu_program *const *programs,
                                size_t count, gx_error *error) {
    gx_webgpu_enter(device);
    gx_parallel_for(count, device->threads, build_one, &(build_job){device, programs});
    gx_status status = gx_webgpu_leave(device, "compile it", error);
    if (status != GX_OK) {
        for (size_t i = 0; i < count; i++)
            unbuild(device, programs[i]->pipeline);
        return status;
    }
    device->info.kernels_compiled += count;
    device->info.kernels_loaded += count;
    return GX_OK;
}

gx_status gx_webgpu_pipelines_build(gx_webgpu_device *device, gx_webgpu_program *const *programs,
                                    size_t count, gx_error *error) {
    if (count == 0 || build_together(device, programs, count, NULL) == GX_OK)
        return GX_OK;

    /* Threads share the error scope, so only building them one by one shows which is at fault. */
    for (size_t i = 0; i < count; i++) {
        gx_status status = build_together(device, &programs[i], 1, error);
        if (status != GX_OK)
            return gx_webgpu_blame(programs[i], status, error);
    }
    return GX_OK;
}
