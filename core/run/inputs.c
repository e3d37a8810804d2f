/* Binding an executor's inputs. */
#include "core/run/executor.h"

#include <stdio.h>
#include <string.h>

gx_device_context *gx_device_for_memory(gx_executor *executor, gx_memory memory) {
    for (size_t index = 0; index < executor->devices.count; index++) {
        gx_device_context *device = &executor->devices.items[index];
        if (device->info->memory == memory && !device->info->is_absent && device->backend->import &&
            device->backend->address)
            return device;
    }
    return NULL;
}

gx_status gx_port_find(const gx_port *ports, size_t count, const char *kind, const char *name,
                       size_t *out, gx_error *error) {
    for (*out = 0; *out < count; (*out)++)
        if (ports[*out].name == name) /* the port's own, as bindings pass for each run */
            return GX_OK;
    for (*out = 0; *out < count; (*out)++)
        if (strcmp(ports[*out].name, name) == 0)
            return GX_OK;
    char names[500] = "none";
    size_t length = 0;
    for (size_t index = 0; index < count && length < sizeof names; index++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s'%s'",
                                   index > 0 ? ", " : "", ports[index].name);
    return gx_fail(error, GX_INVALID_INPUT, "the model has no %s '%.300s'; it has %s%s", kind, name,
                   names, length < sizeof names ? "" : "...");
}

static gx_status check_memory(gx_executor *executor, const char *name, const gx_tensor *tensor,
                              gx_error *error) {
    if (tensor->memory == GX_MEMORY_HOST)
        return GX_OK;
    if (!gx_device_for_memory(executor, tensor->memory))
        return gx_fail(
            error, GX_INVALID_INPUT,
            "input '%.300s' is in a device's memory, but the executor has no such device", name);
    if (!gx_dtype_is_flat(tensor->type))
        return gx_fail(error, GX_INVALID_INPUT, "input '%.300s' of type %s must be on the host",
                       name, gx_dtype_name(tensor->type));
    return GX_OK;
}

static bool lies_in(const gx_tensor *tensor, const gx_device_context *device,
                    const gx_tensor_storage *result) {
    const void *start = result->is_on_host ? result->tensor.data : NULL;
    if (device) {
        gx_span span = result->copies[device->index].span;
        start = span.block ? device->backend->address(device->handle, span) : NULL;
    }
    if (device && device->info->has_handles)
        return start && start == tensor->data;
    return start && (uintptr_t)tensor->data - (uintptr_t)start < result->bytes;
}

/* The next run overwrites the last one's outputs, so an input that is one of them gets a copy,
 * unless the memory is the caller's own. */
static gx_status copy_if_output(gx_executor *executor, gx_input *input, gx_error *error) {
    gx_memory memory = input->tensor.memory;
    gx_device_context *device =
        memory == GX_MEMORY_HOST ? NULL : gx_device_for_memory(executor, memory);
    for (size_t index = 0; index < executor->model->graph->output_count; index++) {
        const gx_tensor_storage *result = executor->results[index];
        const gx_offer_of_memory *offer = &executor->offers[index];
        if (!result || !lies_in(&input->tensor, device, result) ||
            (!device && !offer->is_for_next_run && result->tensor.data == offer->tensor.data))
            continue;
        if (device) {
            input->is_kept = true;
            return gx_storage_import(input->storage, device, &input->tensor, true, error);
        }
        GX_TRY(gx_storage_assign(input->storage, &input->tensor, error));
        input->tensor.data = input->storage->tensor.data;
        return GX_OK;
    }
    return GX_OK;
}

gx_status gx_executor_set_input(gx_executor *executor, const char *name, const gx_tensor *tensor,
                                gx_error *error) {
    if (!executor || !name)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and the name cannot be NULL");
    const gx_graph *graph = executor->model->graph;
    size_t index = 0;
    GX_TRY(gx_port_find(graph->input_ports, graph->input_count, "input", name, &index, error));
    gx_input *input = &executor->inputs[index];
    if (!tensor) {
        *input = (gx_input){.storage = input->storage};
        return GX_OK;
    }
    GX_TRY(check_memory(executor, name, tensor, error));
    GX_TRY(gx_port_check(&graph->input_ports[index], tensor, error));
    for (size_t axis = 0; axis < tensor->rank; axis++)
        input->shape[axis] = tensor->shape[axis];
    input->tensor = *tensor;
    input->tensor.shape = input->shape;
    input->is_kept = false;
    input->reads_state = false;
    gx_status status = copy_if_output(executor, input, error);
    input->is_bound = status == GX_OK;
    return status;
}

static gx_status refresh(gx_executor *executor, gx_input *input, gx_error *error) {
    if (input->is_kept)
        return GX_OK;
    if (input->tensor.memory == GX_MEMORY_HOST)
        return gx_storage_borrow(input->storage, &input->tensor, error);
    return gx_storage_import(input->storage, gx_device_for_memory(executor, input->tensor.memory),
                             &input->tensor, false, error);
}

static gx_status lend(gx_executor *executor, size_t index, gx_tensor_storage **out,
                      gx_error *error) {
    const gx_graph *graph = executor->model->graph;
    const gx_port *port = &graph->input_ports[index];
    gx_input *input = &executor->inputs[index];
    if (input->reads_state) {
        *out = executor->wiring.sources[index]->storage;
        if (!gx_storage_has_value(*out))
            return gx_fail(error, GX_DEVICE_LOST,
                           "the state in input '%.300s' was lost with its device; set it again",
                           port->name);
        gx_tensor state = (*out)->tensor;
        if (!(*out)->is_on_host)
            state.data = *out; /* the check asks only that there is some */
        return gx_port_check(port, &state, error);
    }
    *out = NULL;
    if (!input->is_bound && graph->inputs[index]->constant)
        return GX_OK;
    if (!input->is_bound && port->is_required)
        return gx_fail(error, GX_INVALID_INPUT, "input '%.300s' is not set", port->name);
    *out = input->storage; /* an optional that is not bound holds nothing */
    gx_status status = refresh(executor, input, error);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "input '%.300s'", port->name);
}

gx_status gx_inputs_lend(gx_executor *executor, gx_frame *frame, gx_error *error) {
    GX_TRY(gx_frame_reserve(frame, frame->input_count, error));
    for (size_t index = 0; index < frame->input_count; index++)
        GX_TRY(lend(executor, index, &frame->storages[index], error));
    return GX_OK;
}

gx_status gx_executor_keep_inputs_on_device(gx_executor *executor, gx_error *error) {
    gx_device_context *device = &executor->devices.items[0];
    if (executor->devices.count == 0 || device->info->is_absent)
        return GX_OK;
    GX_TRY(gx_executor_recover(executor, error));
    for (size_t index = 0; index < executor->model->graph->input_count; index++) {
        gx_input *input = &executor->inputs[index];
        if (!input->is_bound || input->reads_state || input->tensor.memory != GX_MEMORY_HOST ||
            !gx_dtype_is_numeric(input->tensor.type))
            continue;
        input->is_kept = false;
        GX_TRY(refresh(executor, input, error));
        if (input->storage->bytes <= gx_device_span_limit(device))
            GX_TRY(gx_storage_to_device(input->storage, device, 0, error));
        input->is_kept = true;
    }
    return gx_device_set_settle(&executor->devices, error);
}
