/* Getting a device of our own from wgpu-native. */
#include "backends/webgpu/runtime/device.h"

#include "base/os/library.h"

/* What a request for an adapter or a device gave. Its callback runs before the request returns. */
typedef struct answer {
    WGPUAdapter adapter;
    WGPUDevice device;
    char message[400];
} answer;

static void take_adapter(WGPURequestAdapterStatus status, WGPUAdapter adapter,
                         WGPUStringView message, void *context, void *unused) {
    (void)unused;
    answer *given = context;
    given->adapter = status == WGPURequestAdapterStatus_Success ? adapter : NULL;
    gx_wgpu_copy_text(given->message, sizeof(given->message), message);
}

static void take_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message,
                        void *context, void *unused) {
    (void)unused;
    answer *given = context;
    given->device = status == WGPURequestDeviceStatus_Success ? device : NULL;
    gx_wgpu_copy_text(given->message, sizeof(given->message), message);
}

static void note_loss(const WGPUDevice *handle, WGPUDeviceLostReason reason, WGPUStringView message,
                      void *context, void *unused) {
    (void)handle, (void)reason, (void)message, (void)unused;
    gx_webgpu_shared *shared = context;
    shared->is_lost = true;
}

/* Scopes catch all errors but the driver's internal ones, after which no result can be trusted. */
static void note_stray_error(const WGPUDevice *handle, WGPUErrorType type, WGPUStringView message,
                             void *context, void *unused) {
    (void)type;
    note_loss(handle, WGPUDeviceLostReason_Unknown, message, context, unused);
}

static gx_status find_adapter(gx_webgpu_device *device, gx_error *error) {
    /* OpenGL is left out: probing it is slow and prints. */
    WGPUInstanceExtras extras = {.chain.sType = (WGPUSType)WGPUSType_InstanceExtras,
                                 .backends = WGPUInstanceBackend_Primary,
                                 .flags = WGPUInstanceFlag_DiscardHalLabels};
    device->instance =
        device->wgpu.CreateInstance(&(WGPUInstanceDescriptor){.nextInChain = &extras.chain});
    if (!device->instance)
        return gx_fail(error, GX_UNAVAILABLE, "wgpu-native could not start");

    answer given = {0};
    WGPURequestAdapterOptions options = {.featureLevel = WGPUFeatureLevel_Core,
                                         .powerPreference = WGPUPowerPreference_HighPerformance};
    WGPURequestAdapterCallbackInfo callback = {
        .mode = WGPUCallbackMode_AllowSpontaneous, .callback = take_adapter, .userdata1 = &given};
    device->wgpu.InstanceRequestAdapter(device->instance, &options, callback);
    device->adapter = given.adapter;
    /* Keeps the Vulkan loader and Mesa's drivers that are now mapped for the life of the process.
     * They are slow to load again, and leak what they allocate once each time that they are
     * unloaded. */
    gx_libraries_keep("libvulkan");
    if (!device->adapter)
        return gx_fail(error, GX_UNAVAILABLE,
                       "no WebGPU adapter was found; install libvulkan1 and your GPU's Vulkan "
                       "driver (NVIDIA's also needs libegl1), or mesa-vulkan-drivers");
    return GX_OK;
}

/* NULL `limits` asks for the defaults, which every adapter has, and for no feature. */
static gx_status request_device(gx_webgpu_device *device, const WGPULimits *limits,
                                gx_error *error) {
    WGPUFeatureName features[] = {GX_WGPU_SUBGROUPS, WGPUFeatureName_ShaderF16,
                                  WGPUFeatureName_TimestampQuery, GX_WGPU_STAMPS_IN_PASSES};
    size_t offered = 0;
    for (size_t i = 0; limits && i < GX_COUNT(features); i++)
        if (device->wgpu.AdapterHasFeature(device->adapter, features[i]))
            features[offered++] = features[i];
    WGPUDeviceDescriptor descriptor = {
        .label = gx_wgpu_text("graphexec"),
        .requiredFeatureCount = offered,
        .requiredFeatures = features,
        .requiredLimits = limits,
        .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous,
                                   .callback = note_loss,
                                   .userdata1 = device->shared},
        .uncapturedErrorCallbackInfo = {.callback = note_stray_error, .userdata1 = device->shared}};
    answer given = {0};
    WGPURequestDeviceCallbackInfo callback = {
        .mode = WGPUCallbackMode_AllowSpontaneous, .callback = take_device, .userdata1 = &given};
    device->wgpu.AdapterRequestDevice(device->adapter, &descriptor, callback);
    device->handle = given.device;
    if (!device->handle)
        return gx_fail(error, GX_UNAVAILABLE, "the WebGPU adapter gave no device: %s",
                       given.message);
    device->queue = device->wgpu.DeviceGetQueue(device->handle);
    return GX_OK;
}

gx_status gx_webgpu_request_device(gx_webgpu_device *device, bool is_plain, gx_error *error) {
    GX_TRY(find_adapter(device, error));
    WGPULimits limits = {0};
    if (!is_plain &&
        device->wgpu.AdapterGetLimits(device->adapter, &limits) == WGPUStatus_Success &&
        request_device(device, &limits, NULL) == GX_OK)
        return GX_OK;
    return request_device(device, NULL, error);
}
