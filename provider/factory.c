/* What the library exports: a factory for each of its two providers, and their devices. */
#include "provider/provider.h"

#include <stdio.h>

enum {
    MOST_GPUS = 8 /* as many devices as the host takes from one factory */
};

typedef struct factory {
    OrtEpFactory base;
    const OrtApi *ort;
    const char *name;
    bool seeks_gpu;
    bool repeats_names; /* as in ep_session */
    bool has_cuda;
    const char *backends;
    OrtMemoryInfo *memories[MOST_GPUS];
} factory;

typedef struct hardware {
    const OrtHardwareDevice *cpu;
    const OrtHardwareDevice *any_gpu;
    const OrtHardwareDevice *nvidia[MOST_GPUS];
    size_t nvidia_count;
} hardware;

/* ---- Devices ---- */

static hardware sort_hardware(const OrtApi *ort, const OrtHardwareDevice *const *devices,
                              size_t count) {
    hardware found = {0};
    for (size_t index = 0; index < count; index++) {
        OrtHardwareDeviceType type = ort->HardwareDevice_Type(devices[index]);
        if (type == OrtHardwareDeviceType_CPU)
            found.cpu = devices[index];
        if (type != OrtHardwareDeviceType_GPU)
            continue;
        found.any_gpu = devices[index];
        if (ort->HardwareDevice_VendorId(devices[index]) == EP_NVIDIA &&
            found.nvidia_count < MOST_GPUS)
            found.nvidia[found.nvidia_count++] = devices[index];
    }
    return found;
}

/* A probe starts a backend's driver, so none is made past the one that is asked for. */
static bool has_backend(const char *name) {
    gx_backend_report report;
    for (size_t index = 0; gx_backend_probe(index, &report); index++)
        if (strcmp(report.name, name) == 0)
            return report.is_default;
    return false;
}

static OrtStatus *add_device(factory *own, const OrtHardwareDevice *device, int gpu,
                             OrtEpDevice **out) {
    const OrtApi *ort = own->ort;
    OrtKeyValuePairs *metadata = NULL;
    char number[16];
    (void)snprintf(number, sizeof number, "%d", gpu);
    ort->CreateKeyValuePairs(&metadata);
    ort->AddKeyValuePair(metadata, "backends", own->backends);
    if (gpu != EP_ON_HOST)
        ort->AddKeyValuePair(metadata, "device_id", number);
    OrtStatus *status = ort->GetEpApi()->CreateEpDevice(&own->base, device, metadata, NULL, out);
    ort->ReleaseKeyValuePairs(metadata);
    if (status || gpu == EP_ON_HOST)
        return status;
    if (!own->memories[gpu])
        EP_TRY(ort->CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, EP_NVIDIA, gpu,
                                        OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator,
                                        &own->memories[gpu]));
    return ort->GetEpApi()->EpDevice_AddAllocatorInfo(*out, own->memories[gpu]);
}

static OrtStatus *list_devices(OrtEpFactory *self, const OrtHardwareDevice *const *devices,
                               size_t device_count, OrtEpDevice **out, size_t room, size_t *count) {
    factory *own = (factory *)self;
    hardware found = sort_hardware(own->ort, devices, device_count);
    *count = 0;
    if (!found.cpu || room == 0)
        return NULL;
    own->has_cuda = own->seeks_gpu && has_backend("cuda");
    if (!own->has_cuda) {
        bool has_webgpu = own->seeks_gpu && found.any_gpu && has_backend("webgpu");
        own->backends = has_webgpu ? "webgpu,cpu" : "cpu";
        EP_TRY(add_device(own, has_webgpu ? found.any_gpu : found.cpu, EP_ON_HOST, out));
        *count = 1;
        return NULL;
    }
    own->backends = "cuda,cpu";
    /* In a container the host may see no GPU, although CUDA has one. */
    if (found.nvidia_count == 0)
        found.nvidia[found.nvidia_count++] = found.cpu;
    for (; *count < found.nvidia_count && *count < room; (*count)++)
        EP_TRY(add_device(own, found.nvidia[*count], (int)*count, &out[*count]));
    return NULL;
}

/* ---- Sessions ---- */

static const char *session_name(const OrtEp *ep) {
    return ((const ep_session *)ep)->name;
}

static void release_session(OrtEpFactory *self, OrtEp *ep) {
    (void)self;
    ep_session *session = (ep_session *)ep;
    if (session && session->settings)
        session->ort->ReleaseKeyValuePairs(session->settings);
    free(session);
}

static OrtStatus *create_session(OrtEpFactory *self, const OrtHardwareDevice *const *devices,
                                 const OrtKeyValuePairs *const *metadata, size_t device_count,
                                 const OrtSessionOptions *given, const OrtLogger *logger,
                                 OrtEp **out) {
    (void)devices;
    const factory *own = (const factory *)self;
    *out = NULL;
    if (device_count != 1)
        return ep_fail(own->ort, ORT_INVALID_ARGUMENT,
                       "graphexec: a session runs on one device, but it was given %zu",
                       device_count);
    ep_session *session = malloc(sizeof *session);
    if (!session)
        return ep_no_memory(own->ort);
    const char *number = own->ort->GetKeyValue(metadata[0], "device_id");
    *session = (ep_session){
        .base = {EP_API_VERSION, session_name, ep_get_capability, ep_compile, ep_release_parts},
        .ort = own->ort,
        .logger = logger,
        .name = own->name,
        .repeats_names = own->repeats_names,
        .gpu = number ? (int)strtol(number, NULL, 10) : EP_ON_HOST,
        .options = {.size = sizeof session->options, .backends = own->backends}};
    if (session->gpu != EP_ON_HOST) {
        session->options.cuda_device = session->gpu;
        session->options.cuda_stream = EP_STREAM;
    }
    OrtStatus *status = ep_read_options(session, given);
    if (status)
        release_session(self, &session->base);
    else
        *out = &session->base;
    return status;
}

/* ---- Memory, copies and streams, of which only CUDA has its own ---- */

static OrtStatus *create_allocator(OrtEpFactory *self, const OrtMemoryInfo *memory,
                                   const OrtKeyValuePairs *options, OrtAllocator **out) {
    (void)options;
    const factory *own = (const factory *)self;
    *out = NULL;
    return own->has_cuda && memory ? ep_allocator_new(own->ort, memory, out) : NULL;
}

static void release_allocator(OrtEpFactory *self, OrtAllocator *allocator) {
    (void)self;
    ep_allocator_free(allocator);
}

static OrtStatus *create_transfer(OrtEpFactory *self, OrtDataTransferImpl **out) {
    const factory *own = (const factory *)self;
    *out = NULL;
    return own->has_cuda ? ep_transfer_new(own->ort, out) : NULL;
}

static bool has_streams(const OrtEpFactory *self) {
    return ((const factory *)self)->has_cuda;
}

static OrtStatus *create_stream(OrtEpFactory *self, const OrtMemoryDevice *device,
                                const OrtKeyValuePairs *options, OrtSyncStreamImpl **out) {
    (void)device;
    (void)options;
    *out = NULL;
    return has_streams(self) ? ep_stream_new(((const factory *)self)->ort, out) : NULL;
}

/* ---- The factories ---- */

static const char *factory_name(const OrtEpFactory *self) {
    return ((const factory *)self)->name;
}

static const char *vendor(const OrtEpFactory *self) {
    (void)self;
    return "graphexec";
}

static uint32_t vendor_id(const OrtEpFactory *self) {
    (void)self;
    return 0;
}

static const char *version(const OrtEpFactory *self) {
    (void)self;
    return gx_version();
}

static OrtEpFactory *new_factory(const OrtApiBase *base, const char *name, bool seeks_gpu) {
    factory *own = malloc(sizeof *own);
    if (!own)
        return NULL;
    *own = (factory){{.ort_version_supported = EP_API_VERSION,
                      .GetName = factory_name,
                      .GetVendor = vendor,
                      .GetVendorId = vendor_id,
                      .GetVersion = version,
                      .GetSupportedDevices = list_devices,
                      .CreateEp = create_session,
                      .ReleaseEp = release_session,
                      .CreateAllocator = create_allocator,
                      .ReleaseAllocator = release_allocator,
                      .CreateDataTransfer = create_transfer,
                      .IsStreamAware = has_streams,
                      .CreateSyncStreamForDevice = create_stream},
                     base->GetApi(EP_API_VERSION),
                     name,
                     seeks_gpu,
                     strverscmp(base->GetVersionString(), "1.24.4") < 0};
    return &own->base;
}

/* NOLINTBEGIN(readability-identifier-naming): the host looks these two up by name. */

GX_API OrtStatus *ReleaseEpFactory(OrtEpFactory *self) {
    factory *own = (factory *)self;
    for (size_t gpu = 0; own && gpu < MOST_GPUS; gpu++)
        if (own->memories[gpu])
            own->ort->ReleaseMemoryInfo(own->memories[gpu]);
    free(own);
    return NULL;
}

/* Before 1.23 the arguments after `base` were others, so the version is settled first. */
GX_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base,
                                    const OrtLogger *logger, OrtEpFactory **factories, size_t room,
                                    size_t *count) {
    (void)registered_name;
    (void)logger;
    const OrtApi *ort = base->GetApi(EP_API_VERSION);
    if (!ort)
        return ep_fail(base->GetApi(1), ORT_NOT_IMPLEMENTED,
                       "graphexec's provider needs ONNX Runtime 1.%d or newer, and this is %s",
                       EP_API_VERSION, base->GetVersionString());
    *count = 0;
    if (room < 2)
        return ep_fail(ort, ORT_INVALID_ARGUMENT, "graphexec: there is no room for two factories");
    factories[0] = new_factory(base, "GraphexecExecutionProvider", true);
    factories[1] = new_factory(base, "GraphexecHostExecutionProvider", false);
    if (!factories[0] || !factories[1]) {
        free(factories[0]);
        free(factories[1]);
        return ep_no_memory(ort);
    }
    *count = 2;
    return NULL;
}

/* NOLINTEND(readability-identifier-naming) */
