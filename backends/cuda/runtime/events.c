/* Events: for reads that do not wait for the work after them, and for working beside the
 * application's stream. */
#include "backends/cuda/runtime/device.h"

static cu_result open_events(gx_cuda_device *device) {
    cu_result result = CU_SUCCESS;
    for (size_t event = 0; event < GX_EVENTS && result == CU_SUCCESS; event++)
        if (!device->events[event])
            result = device->driver.event_create(&device->events[event], CU_EVENT_IS_UNTIMED);
    if (result == CU_SUCCESS && !device->side_stream)
        result = device->driver.stream_create(&device->side_stream, CU_STREAM_IS_NON_BLOCKING);
    return result;
}

void gx_cuda_events_close(gx_cuda_device *device) {
    for (size_t event = 0; event < GX_EVENTS; event++)
        if (device->events[event])
            device->driver.event_destroy(device->events[event]);
    if (device->link)
        device->driver.event_destroy(device->link);
    if (device->side_stream)
        device->driver.stream_destroy(device->side_stream);
}

gx_status gx_cuda_record_event(gx_device *handle, size_t event, gx_span from, gx_error *error) {
    (void)from;
    gx_cuda_device *device = gx_cuda_device_of(handle);
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = open_events(device);
    if (result == CU_SUCCESS)
        result = device->driver.event_record(device->events[event], device->stream);
    return gx_cuda_leave(device, result, "mark its work", error);
}

gx_status gx_cuda_read_at_event(gx_device *handle, size_t event, gx_span from, void *bytes,
                                bool *has_fault, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    const gx_cuda_driver *driver = &device->driver;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = driver->event_wait(device->events[event]);
    if (result == CU_SUCCESS)
        result =
            driver->download(bytes, gx_cuda_span_address(from), from.size, device->side_stream);
    if (result == CU_SUCCESS)
        result = driver->stream_wait(device->side_stream);
    *has_fault = device->fault_report->site != 0;
    return gx_cuda_leave(device, result, "copy from the device", error);
}

/* Makes later work on `follower` wait for what `leader` has been given so far. */
static gx_status link_streams(gx_cuda_device *device, cu_stream leader, cu_stream follower,
                              gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    if (leader == follower)
        return GX_OK;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result =
        device->link ? CU_SUCCESS : driver->event_create(&device->link, CU_EVENT_IS_UNTIMED);
    if (result == CU_SUCCESS)
        result = driver->event_record(device->link, leader);
    if (result == CU_SUCCESS)
        result = driver->stream_follow(follower, device->link, 0);
    return gx_cuda_leave(device, result, "order its work with the application's", error);
}

gx_status gx_cuda_detach(gx_device *handle, bool follows, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (follows)
        GX_TRY(link_streams(device, device->home_stream, device->own_stream, error));
    device->stream = device->own_stream;
    device->is_detached = true;
    return GX_OK;
}

gx_status gx_cuda_signal(gx_device *handle, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    return link_streams(device, device->own_stream, device->home_stream, error);
}

void gx_cuda_attach(gx_device *handle) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    device->stream = device->home_stream;
    device->is_detached = false;
}

bool gx_cuda_is_idle(gx_device *handle) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (gx_cuda_enter(device, NULL) != GX_OK)
        return true;
    cu_result result = device->driver.stream_query(device->stream);
    gx_cuda_leave(device, CU_SUCCESS, "", NULL);
    return result != CU_NOT_READY;
}
