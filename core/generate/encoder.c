/* The sequences' sources, and running the encoder on them. */
#include "core/generate/encoder.h"

#include "base/checked.h"
#include "core/generate/given.h"
#include "core/generate/sampling_graph.h"

#include <inttypes.h>
#include <string.h>

gx_status gx_encoder_connect(gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error) {
    if (!encoder->model)
        return GX_OK;
    encoder->sources = GX_NEW_ARRAY(kv->arena, gx_tensor, kv->batch);
    for (size_t index = 0; index < encoder->results.count; index++) {
        const gx_encoded *result = &encoder->results.items[index];
        const char *output = gx_model_output(kv->model->model, result->output)->name;
        GX_TRY(gx_executor_feed_back(kv->executor, output, result->port.name, error));
    }
    return GX_OK;
}

/* A source's shape and data are one allocation, which starts with the shape. */
static void release_source(const gx_kv_cache *kv, const gx_tensor *source) {
    gx_release(kv->arena->allocator, (void *)source->shape);
}

void gx_encoder_close(gx_encoder *encoder, const gx_kv_cache *kv) {
    for (size_t row = 0; encoder->sources && row < kv->batch; row++)
        release_source(kv, &encoder->sources[row]);
    gx_arena_free(&encoder->arena);
    gx_model_free(encoder->model);
}

/* The model would take a negative id from the end of its table. */
static gx_status check_elements(const gx_tensor *source, gx_dtype type, gx_error *error) {
    if (gx_tensor_count(source) == 0)
        return gx_fail(error, GX_INVALID_INPUT, "the source is empty");
    bool are_ids = source->rank == 1 && gx_dtype_is_integer(type);
    for (int64_t index = 0; are_ids && index < source->shape[0]; index++) {
        int64_t id = gx_element_integer(source->type, source->data, index);
        if (id < 0 || id > INT32_MAX)
            return gx_fail(error, GX_INVALID_INPUT, "%" PRId64 " is no token id", id);
    }
    return GX_OK;
}

gx_status gx_encoder_set_source(gx_encoder *encoder, gx_kv_cache *kv, size_t row,
                                const gx_tensor *source, gx_error *error) {
    gx_tensor given;
    GX_TRY(gx_given_check(&encoder->source, source, &given, error));
    GX_TRY(check_elements(&given, encoder->source.type, error));
    gx_tensor own = {encoder->source.type, GX_MEMORY_HOST, given.rank, given.shape};
    size_t shape_bytes = own.rank * sizeof *own.shape;
    int64_t *shape = gx_allocate(kv->arena->allocator, 1, shape_bytes + gx_tensor_bytes(&own));
    if (!shape)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory for the source");
    own.shape = memcpy(shape, given.shape, shape_bytes);
    own.data = shape + own.rank;
    gx_given_convert(&given, own.type, own.data);
    release_source(kv, &encoder->sources[row]);
    encoder->sources[row] = own;
    encoder->is_current = false;
    return GX_OK;
}

/* The shape of all sources together. Short ones are padded at the end of their first axis. */
static gx_status measure_batch(const gx_encoder *encoder, size_t batch, int64_t *shape,
                               gx_error *error) {
    const gx_tensor *first = &encoder->sources[0];
    shape[0] = (int64_t)batch;
    for (size_t row = 0; row < batch; row++) {
        const gx_tensor *source = &encoder->sources[row];
        if (source->type == GX_NONE)
            return gx_fail(error, GX_INVALID_INPUT, "sequence %zu has no source for the encoder",
                           row);
        for (size_t axis = 0; axis < source->rank; axis++) {
            if (source->shape[axis] != first->shape[axis] && (axis > 0 || !encoder->takes_padding))
                return gx_fail(error, GX_INVALID_INPUT,
                               "the sources of sequences 0 and %zu differ in shape, %s and %s, and "
                               "the model has no mask for that",
                               row, gx_shape_format(first->rank, first->shape).text,
                               gx_shape_format(source->rank, source->shape).text);
            shape[axis + 1] = gx_max(shape[axis + 1], source->shape[axis]);
        }
    }
    return GX_OK;
}

typedef struct binding {
    gx_encoder *encoder;
    const gx_kv_cache *kv;
    int64_t positions; /* of the results */
    bool is_for_plan;
} binding;

/* Gives the length of the longest. */
static gx_status bind_sources(const binding *work, int64_t *length, gx_error *error) {
    gx_encoder *encoder = work->encoder;
    const gx_kv_cache *kv = work->kv;
    int64_t shape[GX_MAX_RANK] = {0};
    gx_tensor all;
    gx_tensor mask;
    GX_TRY(measure_batch(encoder, kv->batch, shape, error));
    GX_TRY(gx_tensor_make(&encoder->arena, encoder->source.type, encoder->source.rank + 1, shape,
                          &all, error));
    GX_TRY(gx_tensor_make(&encoder->arena, GX_I32, 2, shape, &mask, error));
    *length = shape[1];
    for (size_t row = 0; row < kv->batch; row++) {
        const gx_tensor *source = &encoder->sources[row];
        memcpy((char *)all.data + row * (gx_tensor_bytes(&all) / kv->batch), source->data,
               gx_tensor_bytes(source));
        for (int64_t index = 0; index < source->shape[0]; index++)
            ((int32_t *)mask.data)[(int64_t)row * *length + index] = 1;
    }
    GX_TRY(gx_executor_set_input(kv->executor, encoder->source.name, &all, error));
    return gx_executor_set_input(kv->executor, GX_ENCODER_MASK, &mask, error);
}

/* No run reads these zeros, so results share them. */
static gx_status bind_results(const binding *work, int64_t length, gx_error *error) {
    gx_encoder *encoder = work->encoder;
    void *zeros = NULL;
    size_t zero_bytes = 0;
    for (size_t index = 0; index < encoder->results.count; index++) {
        const gx_port *port = &encoder->results.items[index].port;
        int64_t shape[GX_MAX_RANK] = {(int64_t)work->kv->batch};
        for (size_t axis = 1; axis < port->rank; axis++)
            shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : length;
        size_t bytes = 0;
        GX_TRY(gx_tensor_measure(port->type, port->rank, shape, &bytes, error));
        if (bytes > zero_bytes) {
            zeros = gx_arena_alloc_bulk(&encoder->arena, bytes);
            zero_bytes = bytes;
            memset(zeros, 0, bytes);
        }
        gx_tensor result = {port->type, GX_MEMORY_HOST, port->rank, shape, zeros};
        GX_TRY(gx_executor_set_input(work->kv->executor, port->name, &result, error));
    }
    return GX_OK;
}

static gx_status bind_inputs(void *context, gx_error *error) {
    const binding *work = context;
    int64_t length = 0;
    GX_TRY(bind_sources(work, &length, error));
    length = work->positions > 0 ? work->positions : length;
    return bind_results(work, work->is_for_plan ? length : 0, error);
}

gx_status gx_encoder_begin(gx_encoder *encoder, gx_kv_cache *kv, const gx_decoder_config *config,
                           bool is_for_plan, gx_error *error) {
    if (!encoder->model)
        return GX_OK;
    encoder->is_current &= !is_for_plan;
    if (!encoder->is_current) {
        gx_kv_cache_forget(kv, 0);
        gx_arena_reset(&encoder->arena);
        binding work = {encoder, kv, config->source_positions, is_for_plan};
        GX_TRY(gx_arena_guard(&encoder->arena, bind_inputs, &work, error));
    }
    for (size_t row = 0; row < kv->batch && config->start_token >= 0; row++) {
        gx_sequence *sequence = &kv->sequences[row];
        if (sequence->count == 0)
            sequence->tokens[sequence->count++] = config->start_token;
    }
    return GX_OK;
}

gx_status gx_encoder_want_results(const gx_encoder *encoder, const gx_kv_cache *kv,
                                  bool is_encoding, gx_error *error) {
    size_t count = gx_model_output_count(kv->model->model);
    for (size_t output = GX_SAMPLING_OUTPUTS; output < count && encoder->results.count > 0;
         output++) {
        size_t result = output - encoder->results.items[0].output;
        bool is_wanted = !is_encoding;
        if (result < encoder->results.count)
            is_wanted = encoder->results.items[result].is_late ? !is_encoding && kv->length == 0
                                                               : is_encoding;
        GX_TRY(gx_executor_want_output(kv->executor, output, is_wanted, error));
    }
    return GX_OK;
}

gx_status gx_encoder_run(gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error) {
    if (encoder->results.count == 0 || encoder->is_current)
        return GX_OK;
    GX_TRY(gx_encoder_want_results(encoder, kv, true, error));
    GX_TRY(gx_executor_run(kv->executor, error));
    encoder->is_current = true;
    return GX_OK;
}

gx_status gx_encoder_want(const gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error) {
    return gx_encoder_want_results(encoder, kv, false, error);
}
