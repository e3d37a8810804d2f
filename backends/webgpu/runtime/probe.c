/* Finds out whether a device's float16 is that of IEEE 754. WGSL lets it round either way, take
 * subnormal numbers as zero, and give anything for an overflow. */
#include "backends/webgpu/runtime/device.h"

extern const char gx_source_probe_wgsl[];

typedef struct probe_case {
    uint32_t single;    /* the bits of a float32 */
    uint16_t converted; /* and of the nearest float16 */
    uint16_t left;
    uint16_t right;
    uint16_t addend;
    uint16_t sum; /* left * right + addend, whether or not the product is rounded */
} probe_case;

static const probe_case cases[] = {
    {0x3f801000, 0x3c00, 0x1000, 0x3c00, 0x3c00, 0x3c00}, /* ties go down to even, */
    {0x3f803000, 0x3c02, 0x1000, 0x3c00, 0x3c01, 0x3c02}, /* and up to even */
    {0x3f801001, 0x3c01, 0x1001, 0x3c00, 0x3c00, 0x3c01}, /* just above a tie */
    {0x33c00000, 0x0002, 0x0003, 0x6400, 0x0000, 0x0a00}, /* subnormal operands, */
    {0x33000001, 0x0001, 0x0400, 0x3400, 0x0001, 0x0101}, /* and results */
    {0x33000000, 0x0000, 0x0000, 0x3c00, 0x0000, 0x0000},
    {0x477fefff, 0x7bff, 0x7bff, 0x3c00, 0x0000, 0x7bff}, /* the greatest, */
    {0x477ff000, 0x7c00, 0x7bff, 0x4000, 0x0000, 0x7c00}, /* and overflows, */
    {0x7f800000, 0x7c00, 0x7bff, 0xbc00, 0x7c00, 0x7c00}, /* which stay */
};

enum {
    CASE_COUNT = GX_COUNT(cases),
    CASE_WORDS = 4,
    BOTH_HALVES = 0x10001
};

typedef struct probe {
    WGPUBuffer buffer;
    WGPUComputePipeline pipeline;
    WGPUBindGroup group;
} probe;

static gx_status build(gx_webgpu_device *device, probe *objects) {
    const gx_wgpu *wgpu = &device->wgpu;
    gx_webgpu_enter(device);
    WGPUShaderSourceWGSL source = {.chain.sType = WGPUSType_ShaderSourceWGSL,
                                   .code = gx_wgpu_text(gx_source_probe_wgsl)};
    WGPUShaderModule module = wgpu->DeviceCreateShaderModule(
        device->handle, &(WGPUShaderModuleDescriptor){&source.chain});
    WGPUBindGroupLayoutEntry entry = {.visibility = WGPUShaderStage_Compute,
                                      .buffer.type = WGPUBufferBindingType_Storage};
    WGPUBindGroupLayout group_layout = wgpu->DeviceCreateBindGroupLayout(
        device->handle, &(WGPUBindGroupLayoutDescriptor){.entryCount = 1, .entries = &entry});
    WGPUPipelineLayout layout = wgpu->DeviceCreatePipelineLayout(
        device->handle, &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1,
                                                        .bindGroupLayouts = &group_layout});
    objects->pipeline = wgpu->DeviceCreateComputePipeline(
        device->handle,
        &(WGPUComputePipelineDescriptor){
            .layout = layout, .compute = {.module = module, .entryPoint = gx_wgpu_text("main")}});
    WGPUBindGroupEntry bound = {.buffer = objects->buffer, .size = WGPU_WHOLE_SIZE};
    objects->group = wgpu->DeviceCreateBindGroup(
        device->handle,
        &(WGPUBindGroupDescriptor){.layout = group_layout, .entryCount = 1, .entries = &bound});
    wgpu->PipelineLayoutRelease(layout);
    wgpu->BindGroupLayoutRelease(group_layout);
    wgpu->ShaderModuleRelease(module);
    return gx_webgpu_leave(device, "compile the probe", NULL);
}

static gx_status run(gx_webgpu_device *device, probe *objects, uint32_t *words, size_t size) {
    const gx_wgpu *wgpu = &device->wgpu;
    GX_TRY(gx_webgpu_buffer_new(
        device, size, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst,
        &objects->buffer, NULL));
    GX_TRY(build(device, objects));
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    wgpu->QueueWriteBuffer(device->queue, objects->buffer, 0, words, size);
    WGPUComputePassEncoder pass = wgpu->CommandEncoderBeginComputePass(encoder, NULL);
    wgpu->ComputePassEncoderSetPipeline(pass, objects->pipeline);
    wgpu->ComputePassEncoderSetBindGroup(pass, 0, objects->group, 0, NULL);
    wgpu->ComputePassEncoderDispatchWorkgroups(pass, CASE_COUNT, 1, 1);
    wgpu->ComputePassEncoderEnd(pass);
    wgpu->ComputePassEncoderRelease(pass);
    GX_TRY(gx_webgpu_submit(device, encoder, "run the probe", NULL));
    return gx_webgpu_buffer_read(device, objects->buffer, 0, words, size, NULL);
}

bool gx_webgpu_has_ieee_halves(gx_webgpu_device *device) {
    if (!device->wgpu.DeviceHasFeature(device->handle, WGPUFeatureName_ShaderF16))
        return false;
    uint32_t words[CASE_COUNT][CASE_WORDS];
    for (size_t i = 0; i < CASE_COUNT; i++) {
        words[i][0] = cases[i].single;
        words[i][1] = (uint32_t)cases[i].left * BOTH_HALVES;
        words[i][2] = (uint32_t)cases[i].right * BOTH_HALVES;
        words[i][3] = (uint32_t)cases[i].addend * BOTH_HALVES;
    }
    probe objects = {0};
    bool agrees = run(device, &objects, (uint32_t *)words, sizeof(words)) == GX_OK;
    for (size_t i = 0; i < CASE_COUNT; i++)
        agrees &= words[i][0] == ((uint32_t)cases[i].converted * BOTH_HALVES | 0x80000000U) &&
                  words[i][1] == (uint32_t)cases[i].sum * BOTH_HALVES;
    gx_mutex_lock(device->shared->lock);
    if (objects.group)
        device->wgpu.BindGroupRelease(objects.group);
    if (objects.pipeline)
        device->wgpu.ComputePipelineRelease(objects.pipeline);
    gx_mutex_unlock(device->shared->lock);
    gx_webgpu_buffer_drop(device, &objects.buffer);
    return agrees;
}
