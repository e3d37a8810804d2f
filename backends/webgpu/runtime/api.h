/* The functions of WebGPU that we call, as wgpu-native declares them. api.c finds them in that
 * library at run time, and browser/api.c gives them on top of a page's GPUDevice. */
#ifndef GX_BACKENDS_WEBGPU_RUNTIME_API_H
#define GX_BACKENDS_WEBGPU_RUNTIME_API_H

#include "base/error.h"

#include <wgpu.h>

#define GX_WGPU_FUNCTIONS(X)                                                                       \
    X(AdapterAddRef)                                                                               \
    X(AdapterGetInfo)                                                                              \
    X(AdapterGetLimits)                                                                            \
    X(AdapterHasFeature)                                                                           \
    X(AdapterInfoFreeMembers)                                                                      \
    X(AdapterRelease)                                                                              \
    X(AdapterRequestDevice)                                                                        \
    X(BindGroupAddRef)                                                                             \
    X(BindGroupLayoutRelease)                                                                      \
    X(BindGroupRelease)                                                                            \
    X(BufferAddRef)                                                                                \
    X(BufferGetConstMappedRange)                                                                   \
    X(BufferDestroy)                                                                               \
    X(BufferGetMappedRange)                                                                        \
    X(BufferGetSize)                                                                               \
    X(BufferGetUsage)                                                                              \
    X(BufferMapAsync)                                                                              \
    X(BufferRelease)                                                                               \
    X(BufferUnmap)                                                                                 \
    X(CommandBufferRelease)                                                                        \
    X(CommandEncoderBeginComputePass)                                                              \
    X(CommandEncoderCopyBufferToBuffer)                                                            \
    X(CommandEncoderFinish)                                                                        \
    X(CommandEncoderRelease)                                                                       \
    X(CommandEncoderResolveQuerySet)                                                               \
    X(ComputePassEncoderDispatchWorkgroups)                                                        \
    X(ComputePassEncoderEnd)                                                                       \
    X(ComputePassEncoderRelease)                                                                   \
    X(ComputePassEncoderSetBindGroup)                                                              \
    X(ComputePassEncoderSetPipeline)                                                               \
    X(ComputePassEncoderWriteTimestamp)                                                            \
    X(ComputePipelineRelease)                                                                      \
    X(CreateInstance)                                                                              \
    X(DeviceAddRef)                                                                                \
    X(DeviceCreateBindGroup)                                                                       \
    X(DeviceCreateBindGroupLayout)                                                                 \
    X(DeviceCreateBuffer)                                                                          \
    X(DeviceCreateCommandEncoder)                                                                  \
    X(DeviceCreateComputePipeline)                                                                 \
    X(DeviceCreatePipelineLayout)                                                                  \
    X(DeviceCreateQuerySet)                                                                        \
    X(DeviceCreateShaderModule)                                                                    \
    X(DeviceDestroy)                                                                               \
    X(DeviceGetLimits)                                                                             \
    X(DeviceGetQueue)                                                                              \
    X(DeviceHasFeature)                                                                            \
    X(DevicePoll)                                                                                  \
    X(DevicePopErrorScope)                                                                         \
    X(DevicePushErrorScope)                                                                        \
    X(DeviceRelease)                                                                               \
    X(GetVersion)                                                                                  \
    X(InstanceRelease)                                                                             \
    X(InstanceRequestAdapter)                                                                      \
    X(PipelineLayoutRelease)                                                                       \
    X(QuerySetRelease)                                                                             \
    X(QueueGetTimestampPeriod)                                                                     \
    X(QueueOnSubmittedWorkDone)                                                                    \
    X(QueueRelease)                                                                                \
    X(QueueSubmitForIndex)                                                                         \
    X(QueueWriteBuffer)                                                                            \
    X(ShaderModuleRelease)

#define GX_WGPU_SUBGROUPS ((WGPUFeatureName)WGPUNativeFeature_Subgroup)
#define GX_WGPU_STAMPS_IN_PASSES ((WGPUFeatureName)WGPUNativeFeature_TimestampQueryInsidePasses)

#define GX_WGPU_MEMBER(name) __typeof__(wgpu##name) *(name);

typedef struct gx_wgpu {
    void *library;
    bool checks_uniformity; /* as in gx_wgsl_target */
    GX_WGPU_FUNCTIONS(GX_WGPU_MEMBER)
} gx_wgpu;

/* Opens $GX_WGPU_LIBRARY if it is set, else the build's library, else the loader's. */
gx_status gx_wgpu_load(gx_wgpu *wgpu, gx_error *error);
void gx_wgpu_unload(gx_wgpu *wgpu);

WGPUStringView gx_wgpu_text(const char *text);

/* Copies a message on one line, cut to fit. */
void gx_wgpu_copy_text(char *to, size_t capacity, WGPUStringView text);

#endif
