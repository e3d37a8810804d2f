/* The functions of api.h on a page's GPUDevice. web/src/webgpu.mjs holds the objects, and a handle
 * is a number in its table. Here descriptors become plain arguments.
 *
 * The page has found the device, and a browser has no timestamps within a pass, so the functions
 * for those stay NULL. */
#include "backends/webgpu/runtime/api.h"

#include "base/os/browser/page.h"

#include <stdlib.h>
#include <string.h>

/* These take only numbers and handles, so the page has them as they are. */
#define DIRECT_FUNCTIONS(X)                                                                        \
    X(BufferGetConstMappedRange)                                                                   \
    X(BufferGetSize)                                                                               \
    X(BufferGetUsage)                                                                              \
    X(BufferUnmap)                                                                                 \
    X(CommandEncoderBeginComputePass)                                                              \
    X(CommandEncoderCopyBufferToBuffer)                                                            \
    X(CommandEncoderFinish)                                                                        \
    X(ComputePassEncoderDispatchWorkgroups)                                                        \
    X(ComputePassEncoderEnd)                                                                       \
    X(ComputePassEncoderSetBindGroup)                                                              \
    X(ComputePassEncoderSetPipeline)                                                               \
    X(DeviceCreateCommandEncoder)                                                                  \
    X(DeviceGetQueue)                                                                              \
    X(DevicePushErrorScope)                                                                        \
    X(QueueSubmitForIndex)                                                                         \
    X(QueueWriteBuffer)

#define HELD_KINDS(X) X(Adapter) X(BindGroup) X(Buffer) X(Device)
#define RELEASED_KINDS(X)                                                                          \
    HELD_KINDS(X)                                                                                  \
    X(BindGroupLayout)                                                                             \
    X(CommandBuffer)                                                                               \
    X(CommandEncoder)                                                                              \
    X(ComputePassEncoder)                                                                          \
    X(ComputePipeline)                                                                             \
    X(PipelineLayout)                                                                              \
    X(Queue)                                                                                       \
    X(ShaderModule)

#define DECLARE_DIRECT(name) GX_FROM_PAGE(webgpu, name) __typeof__(wgpu##name) page_##name;
#define DECLARE_HOLD(kind) GX_FROM_PAGE(webgpu, hold) void page_hold_##kind(WGPU##kind object);
#define DECLARE_RELEASE(kind)                                                                      \
    GX_FROM_PAGE(webgpu, release) void page_release_##kind(WGPU##kind object);
DIRECT_FUNCTIONS(DECLARE_DIRECT)
HELD_KINDS(DECLARE_HOLD)
RELEASED_KINDS(DECLARE_RELEASE)

enum {
    NAME_SIZE = 120,
    MESSAGE_SIZE = 800
};

/* ---- What the device is ---- */

/* Returns whether it is a software adapter. */
GX_FROM_PAGE(webgpu, describe) bool page_describe(WGPUAdapter adapter, char *name, size_t room);
GX_FROM_PAGE(webgpu, limit) double page_limit(WGPUDevice device, const char *name);
GX_FROM_PAGE(webgpu, hasHalves) bool page_has_halves(WGPUDevice device);

static WGPUStatus get_info(WGPUAdapter adapter, WGPUAdapterInfo *info) {
    char *name = malloc(NAME_SIZE);
    if (!name)
        return WGPUStatus_Error;
    bool is_software = page_describe(adapter, name, NAME_SIZE);
    info->device = gx_wgpu_text(name);
    info->adapterType = is_software ? WGPUAdapterType_CPU : WGPUAdapterType_Unknown;
    return WGPUStatus_Success;
}

static void free_info(WGPUAdapterInfo info) {
    free((void *)info.device.data);
}

static WGPUStatus get_limits(WGPUDevice device, WGPULimits *limits) {
#define GET(name) limits->name = (__typeof__(limits->name))page_limit(device, #name)
    GET(maxBufferSize);
    GET(maxComputeInvocationsPerWorkgroup);
    GET(maxComputeWorkgroupSizeX);
    GET(maxComputeWorkgroupStorageSize);
    GET(maxStorageBufferBindingSize);
    GET(maxStorageBuffersPerShaderStage);
    GET(minStorageBufferOffsetAlignment);
    return WGPUStatus_Success;
}

/* Our shaders for subgroups have barriers that a browser cannot prove uniform. */
static WGPUBool has_feature(WGPUDevice device, WGPUFeatureName feature) {
    return feature == WGPUFeatureName_ShaderF16 && page_has_halves(device);
}

/* ---- Making objects ---- */

GX_FROM_PAGE(webgpu, makeBuffer)
WGPUBuffer page_make_buffer(WGPUDevice device, double size, uint32_t usage);
GX_FROM_PAGE(webgpu, makeModule)
WGPUShaderModule page_make_module(WGPUDevice device, const char *code, size_t size);
GX_FROM_PAGE(webgpu, makePipelineLayout)
WGPUPipelineLayout page_make_pipeline_layout(WGPUDevice device, WGPUBindGroupLayout layout);
GX_FROM_PAGE(webgpu, makePipeline)
WGPUComputePipeline page_make_pipeline(WGPUDevice device, WGPUPipelineLayout layout,
                                       WGPUShaderModule module, const char *entry, size_t size);

/* A layout or a group has the entries that were added since the last one. */
GX_FROM_PAGE(webgpu, addLayoutEntry) void page_add_layout_entry(uint32_t binding, bool is_uniform);
GX_FROM_PAGE(webgpu, makeLayout) WGPUBindGroupLayout page_make_layout(WGPUDevice device);
GX_FROM_PAGE(webgpu, addGroupEntry)
void page_add_group_entry(uint32_t binding, WGPUBuffer buffer, double offset, double size);
GX_FROM_PAGE(webgpu, makeGroup)
WGPUBindGroup page_make_group(WGPUDevice device, WGPUBindGroupLayout layout);

static WGPUBuffer make_buffer(WGPUDevice device, const WGPUBufferDescriptor *wanted) {
    return page_make_buffer(device, (double)wanted->size, (uint32_t)wanted->usage);
}

static WGPUShaderModule make_module(WGPUDevice device, const WGPUShaderModuleDescriptor *wanted) {
    WGPUStringView code = ((const WGPUShaderSourceWGSL *)wanted->nextInChain)->code;
    return page_make_module(device, code.data, code.length);
}

static WGPUPipelineLayout make_pipeline_layout(WGPUDevice device,
                                               const WGPUPipelineLayoutDescriptor *wanted) {
    return page_make_pipeline_layout(device, wanted->bindGroupLayouts[0]);
}

static WGPUComputePipeline make_pipeline(WGPUDevice device,
                                         const WGPUComputePipelineDescriptor *wanted) {
    WGPUStringView entry = wanted->compute.entryPoint;
    return page_make_pipeline(device, wanted->layout, wanted->compute.module, entry.data,
                              entry.length);
}

static WGPUBindGroupLayout make_layout(WGPUDevice device,
                                       const WGPUBindGroupLayoutDescriptor *wanted) {
    for (size_t i = 0; i < wanted->entryCount; i++)
        page_add_layout_entry(wanted->entries[i].binding,
                              wanted->entries[i].buffer.type == WGPUBufferBindingType_Uniform);
    return page_make_layout(device);
}

static WGPUBindGroup make_group(WGPUDevice device, const WGPUBindGroupDescriptor *wanted) {
    for (size_t i = 0; i < wanted->entryCount; i++) {
        const WGPUBindGroupEntry *entry = &wanted->entries[i];
        uint64_t size =
            entry->size == WGPU_WHOLE_SIZE ? page_BufferGetSize(entry->buffer) : entry->size;
        page_add_group_entry(entry->binding, entry->buffer, (double)entry->offset, (double)size);
    }
    return page_make_group(device, wanted->layout);
}

/* ---- Waiting ---- */

/* Gives a WGPUErrorType. Most scopes are not waited for, and the next poll collects their errors.
 */
GX_FROM_PAGE(webgpu, popScope) int32_t page_pop_scope(WGPUDevice device, char *text, size_t room);

/* The page passes `callback` and `context` on to the matching function below. */
GX_FROM_PAGE(webgpu, map)
void page_map(WGPUBuffer buffer, size_t size, WGPUBufferMapCallback callback, void *context);
GX_FROM_PAGE(webgpu, whenDone)
void page_when_done(WGPUQueue queue, WGPUQueueWorkDoneCallback callback, void *context);
GX_FROM_PAGE(webgpu, poll) int32_t page_poll(WGPUDevice device, WGPUSubmissionIndex last);

GX_FOR_PAGE(answerMap)
void gx_wgpu_answer_map(WGPUBufferMapCallback callback, void *context, bool is_mapped) {
    callback(is_mapped ? WGPUMapAsyncStatus_Success : WGPUMapAsyncStatus_Error, gx_wgpu_text(""),
             context, NULL);
}

GX_FOR_PAGE(answerDone)
void gx_wgpu_answer_done(WGPUQueueWorkDoneCallback callback, void *context) {
    callback(WGPUQueueWorkDoneStatus_Success, context, NULL);
}

static WGPUFuture pop_scope(WGPUDevice device, WGPUPopErrorScopeCallbackInfo info) {
    char message[MESSAGE_SIZE];
    message[0] = '\0';
    int32_t type = gx_page_await(page_pop_scope(device, message, sizeof message));
    info.callback(WGPUPopErrorScopeStatus_Success, (WGPUErrorType)type, gx_wgpu_text(message),
                  info.userdata1, info.userdata2);
    return (WGPUFuture){0};
}

static WGPUFuture map(WGPUBuffer buffer, WGPUMapMode mode, size_t offset, size_t size,
                      WGPUBufferMapCallbackInfo info) {
    (void)mode;
    page_map(buffer, offset + size, info.callback, info.userdata1);
    return (WGPUFuture){0};
}

static WGPUFuture when_done(WGPUQueue queue, WGPUQueueWorkDoneCallbackInfo info) {
    page_when_done(queue, info.callback, info.userdata1);
    return (WGPUFuture){0};
}

/* Nothing is answered unless the page runs, so every poll waits. */
static WGPUBool poll_device(WGPUDevice device, WGPUBool waits, const WGPUSubmissionIndex *last) {
    (void)waits;
    return (WGPUBool)gx_page_await(page_poll(device, last ? *last : INT64_MAX));
}

#define SET_DIRECT(name) .name = page_##name,
#define SET_HOLD(kind) .kind##AddRef = page_hold_##kind,
#define SET_RELEASE(kind) .kind##Release = page_release_##kind,

gx_status gx_wgpu_load(gx_wgpu *wgpu, gx_error *error) {
    (void)error;
    *wgpu =
        (gx_wgpu){.checks_uniformity = true,
                  .AdapterGetInfo = get_info,
                  .AdapterInfoFreeMembers = free_info,
                  .BufferMapAsync = map,
                  .DeviceCreateBindGroup = make_group,
                  .DeviceCreateBindGroupLayout = make_layout,
                  .DeviceCreateBuffer = make_buffer,
                  .DeviceCreateComputePipeline = make_pipeline,
                  .DeviceCreatePipelineLayout = make_pipeline_layout,
                  .DeviceCreateShaderModule = make_module,
                  .DeviceGetLimits = get_limits,
                  .DeviceHasFeature = has_feature,
                  .DevicePoll = poll_device,
                  .DevicePopErrorScope = pop_scope,
                  .QueueOnSubmittedWorkDone = when_done,
                  DIRECT_FUNCTIONS(SET_DIRECT) HELD_KINDS(SET_HOLD) RELEASED_KINDS(SET_RELEASE)};
    return GX_OK;
}

void gx_wgpu_unload(gx_wgpu *wgpu) {
    (void)wgpu;
}
