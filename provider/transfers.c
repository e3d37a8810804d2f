/* Copies to and from a GPU, and the stream that they and all runs are on. Each of them is queued
 * behind the application's work there, and has finished when it returns. So the host's requests to
 * flush the stream or to wait for it are already met. */
#include "provider/provider.h"

/* ---- Copies ---- */

typedef struct transfer {
    OrtDataTransferImpl base;
    const OrtApi *ort;
} transfer;

static int gpu_of_device(const OrtEpApi *api, const OrtMemoryDevice *device) {
    bool is_on_host = api->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
                      api->MemoryDevice_GetMemoryType(device) != OrtDeviceMemoryType_DEFAULT;
    return is_on_host ? EP_ON_HOST : (int)api->MemoryDevice_GetDeviceId(device);
}

int ep_gpu_of(const OrtApi *ort, const OrtValue *value) {
    const OrtEpApi *api = ort->GetEpApi();
    return gpu_of_device(api, api->Value_GetMemoryDevice(value));
}

static bool is_reachable(const OrtEpApi *api, const OrtMemoryDevice *device) {
    return gpu_of_device(api, device) == EP_ON_HOST ||
           (api->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
            api->MemoryDevice_GetVendorId(device) == EP_NVIDIA);
}

static bool can_copy(const OrtDataTransferImpl *self, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
    const OrtEpApi *api = ((const transfer *)self)->ort->GetEpApi();
    int source = gpu_of_device(api, from);
    int target = gpu_of_device(api, to);
    if (!is_reachable(api, from) || !is_reachable(api, to))
        return false;
    return source == EP_ON_HOST ? target != EP_ON_HOST : target == EP_ON_HOST || target == source;
}

/* As bytes, since the host also moves types that we do not exchange with it. */
static OrtStatus *view_bytes(const OrtApi *ort, const OrtValue *value, int64_t *size,
                             gx_tensor *out) {
    size_t bytes = 0;
    EP_TRY(ort->GetTensorSizeInBytes(value, &bytes));
    *size = (int64_t)bytes;
    bool is_on_host = ep_gpu_of(ort, value) == EP_ON_HOST;
    *out = (gx_tensor){GX_U8, is_on_host ? GX_MEMORY_HOST : GX_MEMORY_CUDA, 1, size};
    return ort->GetTensorData(value, (const void **)&out->data);
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *self, const OrtValue **sources,
                               OrtValue **targets, OrtSyncStream **streams, size_t count) {
    (void)streams;
    const OrtApi *ort = ((const transfer *)self)->ort;
    for (size_t index = 0; index < count; index++) {
        int64_t sizes[2];
        gx_tensor from = {0};
        gx_tensor to = {0};
        gx_error error;
        EP_TRY(view_bytes(ort, sources[index], &sizes[0], &from));
        EP_TRY(view_bytes(ort, targets[index], &sizes[1], &to));
        int gpu = ep_gpu_of(ort, from.memory == GX_MEMORY_CUDA ? sources[index] : targets[index]);
        EP_TRY(ep_status(ort, gx_tensor_copy(&to, &from, gpu, &error), &error));
    }
    return NULL;
}

static void release_transfer(OrtDataTransferImpl *self) {
    free(self);
}

OrtStatus *ep_transfer_new(const OrtApi *ort, OrtDataTransferImpl **out) {
    transfer *own = malloc(sizeof *own);
    if (!own)
        return ep_no_memory(ort);
    *own = (transfer){{EP_API_VERSION, release_transfer, can_copy, copy_tensors}, ort};
    *out = &own->base;
    return NULL;
}

/* ---- The stream ---- */

static void release_notification(OrtSyncNotificationImpl *self) {
    (void)self;
}

static OrtStatus *already_signalled(OrtSyncNotificationImpl *self) {
    (void)self;
    return NULL;
}

static OrtStatus *wait_on_device(OrtSyncNotificationImpl *self, OrtSyncStream *consumer) {
    (void)consumer;
    return already_signalled(self);
}

static OrtStatus *create_notification(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **out) {
    static OrtSyncNotificationImpl stateless = {
        EP_API_VERSION, release_notification, already_signalled, wait_on_device, already_signalled};
    (void)self;
    *out = &stateless;
    return NULL;
}

static void *handle_of(OrtSyncStreamImpl *self) {
    (void)self;
    return EP_STREAM;
}

static OrtStatus *already_flushed(OrtSyncStreamImpl *self) {
    (void)self;
    return NULL;
}

static void release_stream(OrtSyncStreamImpl *self) {
    free(self);
}

OrtStatus *ep_stream_new(const OrtApi *ort, OrtSyncStreamImpl **out) {
    *out = malloc(sizeof **out);
    if (!*out)
        return ep_no_memory(ort);
    **out = (OrtSyncStreamImpl){EP_API_VERSION,      release_stream,  handle_of,
                                create_notification, already_flushed, already_flushed};
    return NULL;
}
