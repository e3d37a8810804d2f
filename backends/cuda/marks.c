/* Marks in the stream, and reads that wait for a mark but not for the work after it. */
#include "backends/cuda/device.h"

static cu_result open_marks(gx_cuda_device *device) {
    cu_result result = CU_SUCCESS;
    for (size_t mark = 0; mark < GX_MARKS && result == CU_SUCCESS; mark++)
        if (!device->marks[mark])
            result = device->driver.event_create(&device->marks[mark], CU_EVENT_IS_UNTIMED);
    if (result == CU_SUCCESS && !device->side_stream)
        result = device->driver.stream_create(&device->side_stream, CU_STREAM_IS_NON_BLOCKING);
    return result;
}

void gx_cuda_marks_close(gx_cuda_device *device) {
    for (size_t mark = 0; mark < GX_MARKS; mark++)
        if (device->marks[mark])
            device->driver.event_destroy(device->marks[mark]);
    if (device->side_stream)
        device->driver.stream_destroy(device->side_stream);
}

gx_status gx_cuda_mark(gx_device *handle, size_t mark, gx_span from, gx_error *error) {
    (void)from;
    gx_cuda_device *device = gx_cuda_device_of(handle);
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = open_marks(device);
    if (result == CU_SUCCESS)
        result = device->driver.event_record(device->marks[mark], device->stream);
    return gx_cuda_leave(device, result, "mark its work", error);
}

gx_status gx_cuda_read_at_mark(gx_device *handle, size_t mark, gx_span from, void *bytes,
                               bool *has_fault, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    const gx_cuda_driver *driver = &device->driver;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = driver->event_wait(device->marks[mark]);
    if (result == CU_SUCCESS)
        result =
            driver->download(bytes, gx_cuda_span_address(from), from.size, device->side_stream);
    if (result == CU_SUCCESS)
        result = driver->stream_wait(device->side_stream);
    *has_fault = device->fault_report->site != 0;
    return gx_cuda_leave(device, result, "copy from the device", error);
}
