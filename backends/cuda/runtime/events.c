/* Events in the stream, and reads that wait for an event but not for the work after it. */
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
