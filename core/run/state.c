/* Outputs that are fed back to inputs. */
#include "core/run/executor.h"

#include <inttypes.h>

gx_status gx_executor_feed_back(gx_executor *executor, const char *output, const char *input,
                                gx_error *error) {
    if (!executor || !output || !input)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor and the names cannot be NULL");
    const gx_graph *graph = executor->model->graph;
    size_t from = 0;
    size_t to = 0;
    GX_TRY(gx_port_find(graph->output_ports, graph->output_count, "output", output, &from, error));
    GX_TRY(gx_port_find(graph->input_ports, graph->input_count, "input", input, &to, error));
    gx_dtype given = graph->output_ports[from].type;
    gx_dtype taken = graph->input_ports[to].type;
    if (given != GX_NONE && taken != GX_NONE && given != taken)
        return gx_fail(error, GX_INVALID_INPUT,
                       "output '%.300s' has type %s, but input '%.300s' takes %s", output,
                       gx_dtype_name(given), input, gx_dtype_name(taken));
    gx_state *state = &executor->wiring.states[from];
    GX_TRY(gx_storage_ensure(&executor->devices, &state->storage, error));
    if (executor->wiring.sources[to] != state)
        executor->inputs[to].reads_state = false;
    gx_wiring_feed_back(&executor->wiring, from, to);
    return GX_OK;
}

/* The position of an input that some output is fed back to. */
static gx_status find_fed_input(gx_executor *executor, const char *name, size_t *out,
                                gx_error *error) {
    const gx_graph *graph = executor->model->graph;
    GX_TRY(gx_port_find(graph->input_ports, graph->input_count, "input", name, out, error));
    if (executor->wiring.sources[*out])
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT, "no output is fed back to input '%.300s'", name);
}

gx_status gx_executor_reserve_state(gx_executor *executor, const char *input, int64_t length,
                                    gx_error *error) {
    size_t index = 0;
    GX_TRY(find_fed_input(executor, input, &index, error));
    if (length < 0 || length > INT32_MAX)
        return gx_fail(error, GX_INVALID_ARGUMENT, "a state cannot have the length %" PRId64,
                       length);
    executor->wiring.sources[index]->reserved_length = length;
    return GX_OK;
}

gx_status gx_executor_pin_state(gx_executor *executor, const char *input, gx_error *error) {
    size_t index = 0;
    GX_TRY(find_fed_input(executor, input, &index, error));
    executor->wiring.sources[index]->is_pinned = true;
    return GX_OK;
}

gx_status gx_executor_truncate_state(gx_executor *executor, const char *input, size_t axis,
                                     int64_t length, gx_error *error) {
    size_t index = 0;
    GX_TRY(find_fed_input(executor, input, &index, error));
    const gx_input *fed = &executor->inputs[index];
    gx_tensor_storage *state = executor->wiring.sources[index]->storage;
    const gx_tensor *tensor = fed->reads_state ? &state->tensor : &fed->tensor;
    if (axis >= tensor->rank || length < 0 || length > tensor->shape[axis])
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "input '%.300s' of shape %s cannot be cut to %" PRId64 " along axis %zu",
                       input, gx_shape_format(tensor->rank, tensor->shape).text, length, axis);
    if (length == tensor->shape[axis])
        return GX_OK;
    if (!fed->reads_state || !gx_dtype_is_flat(tensor->type) || gx_dtype_bits(tensor->type) < 8)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "input '%.300s' is not a state of whole bytes that a run has made", input);
    return gx_storage_truncate(state, axis, length, error);
}

uint64_t gx_executor_state_bytes(const gx_executor *executor, size_t output) {
    const gx_tensor_storage *state = executor->wiring.states[output].storage;
    if (!state)
        return 0;
    return state->growable.has_value ? state->growable.span.size : state->bytes;
}

uint64_t gx_executor_pinned_bytes(const gx_executor *executor) {
    uint64_t bytes = 0;
    for (size_t output = 0; output < executor->model->graph->output_count; output++) {
        const gx_tensor_storage *state = executor->wiring.states[output].storage;
        if (state && state->growable.has_value && state->growable.is_pinned)
            bytes += state->growable.span.size;
    }
    return bytes;
}
