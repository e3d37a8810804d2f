/* Choosing and reading an executor's outputs. */
#include "core/run/executor.h"

#include <string.h>

static gx_status check_index(const gx_executor *executor, size_t index, gx_error *error) {
    if (!executor)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor cannot be NULL");
    size_t count = executor->model->graph->output_count;
    if (index < count)
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT, "there is no output %zu: the model has %zu", index,
                   count);
}

gx_status gx_executor_want_output(gx_executor *executor, size_t index, bool is_wanted,
                                  gx_error *error) {
    GX_TRY(check_index(executor, index, error));
    gx_wiring_want(&executor->wiring, index, is_wanted);
    return GX_OK;
}

gx_status gx_executor_offer_output(gx_executor *executor, size_t index, const gx_tensor *memory,
                                   gx_error *error) {
    GX_TRY(check_index(executor, index, error));
    gx_offer_of_memory *offer = &executor->offers[index];
    offer->is_repeated = memory && (uintptr_t)memory->data == offer->last_address;
    offer->last_address = memory ? (uintptr_t)memory->data : 0;
    offer->tensor.data = NULL;
    if (!memory)
        return GX_OK;
    if (!gx_dtype_is_numeric(memory->type) || memory->rank > GX_MAX_RANK ||
        (memory->rank > 0 && !memory->shape))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "memory that is offered must be a tensor of numbers");
    for (size_t axis = 0; axis < memory->rank; axis++)
        offer->shape[axis] = memory->shape[axis];
    offer->is_for_next_run = true;
    offer->tensor = *memory;
    offer->tensor.shape = offer->shape;
    return GX_OK;
}

static gx_status find_result(const gx_executor *executor, size_t index, const gx_tensor *given,
                             gx_tensor_storage **out, gx_error *error) {
    if (!executor || !given)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and the tensor cannot be NULL");
    GX_TRY(check_index(executor, index, error));
    *out = executor->results[index];
    if (*out)
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT, "the last run gave no output '%.300s'",
                   executor->model->graph->output_ports[index].name);
}

static gx_status blame_output(gx_executor *executor, size_t index, gx_status status,
                              gx_error *error) {
    if (status == GX_OK)
        return GX_OK;
    return gx_error_prefix(error, gx_meter_explain(&executor->meter, status, error),
                           "output '%.300s'", executor->model->graph->output_ports[index].name);
}

static gx_status bring_to_device(gx_executor *executor, gx_tensor_storage *storage,
                                 gx_memory memory, gx_device_context **out, gx_error *error) {
    *out = gx_device_for_memory(executor, memory);
    if (!*out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor has no device with that memory");
    if (!gx_dtype_is_flat(storage->tensor.type))
        return gx_fail(error, GX_INVALID_ARGUMENT, "a value of type %s stays on the host",
                       gx_dtype_name(storage->tensor.type));
    return gx_storage_to_device(storage, *out, 0, error);
}

static gx_status find_address(gx_executor *executor, gx_tensor_storage *storage, gx_memory memory,
                              void **address, gx_error *error) {
    if (memory == GX_MEMORY_HOST) {
        GX_TRY(gx_storage_to_host(storage, error));
        *address = storage->tensor.data;
        return GX_OK;
    }
    gx_device_context *device = NULL;
    GX_TRY(bring_to_device(executor, storage, memory, &device, error));
    GX_TRY(gx_device_set_settle(&executor->devices, error));
    *address = device->backend->address(device->handle, storage->copies[device->index].span);
    return GX_OK;
}

gx_status gx_executor_output_shape(const gx_executor *executor, size_t index, gx_tensor *out,
                                   gx_error *error) {
    gx_tensor_storage *storage = NULL;
    if (out)
        *out = (gx_tensor){0};
    GX_TRY(find_result(executor, index, out, &storage, error));
    *out = storage->tensor;
    out->data = NULL;
    return GX_OK;
}

gx_status gx_executor_output(gx_executor *executor, size_t index, gx_memory memory, gx_tensor *out,
                             gx_error *error) {
    gx_tensor_storage *storage = NULL;
    if (out)
        *out = (gx_tensor){0};
    GX_TRY(find_result(executor, index, out, &storage, error));
    GX_TRY(gx_executor_finish(executor, error));
    void *address = NULL;
    gx_status status = find_address(executor, storage, memory, &address, error);
    GX_TRY(blame_output(executor, index, status, error));
    *out = storage->tensor;
    out->memory = memory;
    out->data = address;
    return GX_OK;
}

static gx_status copy_to_host(gx_executor *executor, gx_tensor_storage *storage, void *bytes,
                              gx_error *error) {
    for (size_t index = 0; index < executor->devices.count && !storage->is_on_host; index++)
        if (storage->copies[index].span.block)
            return gx_device_download(&executor->devices.items[index], storage->copies[index].span,
                                      bytes, storage->bytes, error);
    GX_TRY(gx_storage_to_host(storage, error));
    if (bytes != storage->tensor.data)
        memmove(bytes, storage->tensor.data, storage->bytes);
    return GX_OK;
}

static gx_status copy_to_device(gx_executor *executor, gx_tensor_storage *storage,
                                const gx_tensor *into, gx_error *error) {
    gx_device_context *device = NULL;
    GX_TRY(bring_to_device(executor, storage, into->memory, &device, error));
    if (storage->copies[device->index].address == into->data)
        return GX_OK;
    gx_span target = {0};
    GX_TRY(
        device->backend->import(device->handle, into->data, storage->bytes, &target.block, error));
    gx_status status = gx_device_copy_span(device, target, storage->copies[device->index].span,
                                           storage->bytes, error);
    if (status == GX_OK && !executor->started.device)
        status = gx_device_set_settle(&executor->devices, error);
    device->backend->free(device->handle, target.block);
    return status;
}

static gx_status copy_result(gx_executor *executor, gx_tensor_storage *storage,
                             const gx_tensor *into, bool is_later, gx_error *error) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_check_target(into, &storage->tensor, &bytes, error));
    if (bytes == 0 || (is_later && into->memory == GX_MEMORY_HOST))
        return GX_OK;
    return into->memory == GX_MEMORY_HOST ? copy_to_host(executor, storage, into->data, error)
                                          : copy_to_device(executor, storage, into, error);
}

gx_status gx_output_send(gx_executor *executor, size_t index, const gx_tensor *into, bool is_later,
                         gx_error *error) {
    gx_tensor_storage *storage = NULL;
    GX_TRY(find_result(executor, index, into, &storage, error));
    return blame_output(executor, index, copy_result(executor, storage, into, is_later, error),
                        error);
}

gx_status gx_executor_copy_output(gx_executor *executor, size_t index, const gx_tensor *into,
                                  gx_error *error) {
    GX_TRY(gx_executor_finish(executor, error));
    return gx_output_send(executor, index, into, false, error);
}
