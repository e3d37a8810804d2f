/* Runs that the host does not wait for, so that the device goes straight from one to the next. */
#include "core/run/executor.h"

bool gx_executor_can_run_ahead(const gx_executor *executor, size_t output) {
    const gx_tensor_storage *result = executor->results[output];
    return executor->devices.count > 0 && executor->devices.items[0].backend->record_event &&
           executor->wiring.states[output].storage && result && result->copies[0].span.block;
}

gx_status gx_executor_run_ahead(gx_executor *executor, size_t output, gx_error *error) {
    gx_device_context *device = &executor->devices.items[0];
    gx_ahead *ahead = &executor->ahead;
    if (ahead->started == ahead->collected)
        device->has_faulted = false;
    ahead->device = device;
    gx_status status = gx_executor_run(executor, error);
    ahead->device = NULL;
    if (status != GX_OK)
        return device->has_faulted ? GX_FAULT : status;

    gx_tensor_storage *result = executor->results[output];
    size_t event = ahead->started++ % GX_EVENTS;
    GX_TRY(gx_storage_to_device(result, device, 0, error));
    ahead->results[event] = result->copies[0].span;
    ahead->results[event].size = result->bytes;
    return device->backend->record_event(device->handle, event, ahead->results[event], error);
}

gx_status gx_executor_collect(gx_executor *executor, void *bytes, gx_error *error) {
    gx_device_context *device = &executor->devices.items[0];
    size_t event = executor->ahead.collected++ % GX_EVENTS;
    gx_span from = executor->ahead.results[event];
    bool has_fault = false;
    GX_TRY(device->backend->read_at_event(device->handle, event, from, bytes, &has_fault, error));
    executor->statistics.bytes_downloaded += from.size;
    if (has_fault || device->has_faulted)
        return gx_fail(error, GX_FAULT, "a run that was not waited for met a bad value");
    return GX_OK;
}

gx_status gx_executor_catch_up(gx_executor *executor, gx_error *error) {
    executor->ahead.collected = executor->ahead.started;
    return gx_device_set_settle(&executor->devices, error);
}
