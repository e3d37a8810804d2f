#include "core/generate/steering.h"

#include "core/generate/sampling_graph.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static gx_status check_lists(const gx_generation *asked, gx_error *error) {
    if ((asked->stop_count > 0 && !asked->stops) || (asked->bias_count > 0 && !asked->biases) ||
        (asked->forced.count > 0 && !asked->forced.ids))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the stop sequences, the biases and the forced tokens cannot be NULL");
    for (size_t index = 0; index < asked->stop_count; index++)
        if (asked->stops[index].count == 0 || !asked->stops[index].ids)
            return gx_fail(error, GX_INVALID_ARGUMENT, "stop sequence %zu is empty", index);
    for (size_t index = 0; index < asked->forced.count; index++)
        if (asked->forced.ids[index] < -1 || asked->forced.ids[index] > INT32_MAX)
            return gx_fail(error, GX_INVALID_ARGUMENT, "%" PRId64 " is no token id to force",
                           asked->forced.ids[index]);
    return GX_OK;
}

static gx_status check_biases(const gx_steering *steering, gx_error *error) {
    if (steering->vocabulary == 0)
        return gx_fail(error, GX_UNSUPPORTED,
                       "a bias needs the size of the vocabulary, which neither the model's logits "
                       "nor a vocab_size in its configuration gives");
    for (size_t index = 0; index < steering->asked->bias_count; index++) {
        int64_t id = steering->asked->biases[index].id;
        if (id < 0 || (uint64_t)id >= steering->vocabulary)
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "%" PRId64 " is no token id to bias: the vocabulary has %zu", id,
                           steering->vocabulary);
    }
    return GX_OK;
}

static float *bias_of(const gx_steering *steering, size_t row) {
    return steering->bias + row * steering->vocabulary;
}

static void spread_biases(const gx_steering *steering, size_t row) {
    float *bias = bias_of(steering, row);
    memset(bias, 0, steering->vocabulary * sizeof *bias);
    for (size_t index = 0; index < steering->asked->bias_count; index++)
        bias[steering->asked->biases[index].id] += steering->asked->biases[index].bias;
}

static gx_status check_bias(const gx_steering *steering, size_t row, gx_error *error) {
    const float *bias = bias_of(steering, row);
    for (size_t id = 0; id < steering->vocabulary; id++)
        if (!(bias[id] < INFINITY))
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "token %zu has the bias %g; it must be finite or -infinity", id,
                           (double)bias[id]);
    return GX_OK;
}

static gx_status bind_bias(const gx_steering *steering, gx_error *error) {
    int64_t count = (int64_t)(steering->kv->batch * steering->vocabulary);
    gx_tensor bias = {GX_F32, GX_MEMORY_HOST, 1, &count, steering->bias};
    return gx_executor_set_input(steering->kv->executor, GX_SAMPLING_BIAS, &bias, error);
}

typedef struct beginning {
    gx_steering *steering;
    gx_arena *arena;
} beginning;

static gx_status begin(void *context, gx_error *error) {
    const beginning *work = context;
    gx_steering *steering = work->steering;
    const gx_kv_cache *kv = steering->kv;
    steering->prompt_lengths = GX_NEW_ARRAY(work->arena, size_t, kv->batch);
    for (size_t row = 0; row < kv->batch; row++)
        steering->prompt_lengths[row] = kv->sequences[row].count;
    if (steering->asked->bias_count == 0 && !steering->asked->on_bias)
        return GX_OK;
    GX_TRY(check_biases(steering, error));
    steering->bias = gx_arena_alloc(work->arena, steering->vocabulary, kv->batch * sizeof(float));
    for (size_t row = 0; row < kv->batch; row++)
        spread_biases(steering, row);
    GX_TRY(check_bias(steering, 0, error));
    return bind_bias(steering, error);
}

gx_status gx_steering_begin(gx_steering *steering, gx_arena *arena, const gx_kv_cache *kv,
                            const gx_generation *asked, gx_error *error) {
    *steering = (gx_steering){kv, asked, .vocabulary = kv->model->vocabulary};
    GX_TRY(check_lists(asked, error));
    return gx_arena_guard(arena, begin, &(beginning){steering, arena}, error);
}

gx_status gx_steering_ask(const gx_steering *steering, size_t length, bool *stops,
                          gx_error *error) {
    const gx_kv_cache *kv = steering->kv;
    const gx_generation *asked = steering->asked;
    if (!asked->on_bias)
        return GX_OK;
    for (size_t row = 0; row < kv->batch && !*stops; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        if (sequence->count >= sequence->goal || length - (size_t)kv->gaps[row] < sequence->count)
            continue;
        spread_biases(steering, row);
        *stops = !asked->on_bias(asked->context, row, bias_of(steering, row), steering->vocabulary);
        if (!*stops)
            GX_TRY(check_bias(steering, row, error));
    }
    return bind_bias(steering, error);
}

bool gx_steering_is_pending(const gx_steering *steering) {
    for (size_t row = 0; row < steering->kv->batch; row++) {
        const gx_sequence *sequence = &steering->kv->sequences[row];
        if (sequence->count < sequence->goal && sequence->count < steering->asked->forced.count)
            return true;
    }
    return steering->asked->on_bias != NULL;
}

static bool completes(const gx_steering *steering, const gx_token *token, gx_token_ids stop) {
    const gx_sequence *sequence = &steering->kv->sequences[token->sequence];
    size_t before = stop.count - 1;
    return stop.ids[before] == token->id &&
           before <= sequence->count - steering->prompt_lengths[token->sequence] &&
           memcmp(sequence->tokens + sequence->count - before, stop.ids,
                  before * sizeof *stop.ids) == 0;
}

gx_status gx_steering_settle(const gx_steering *steering, gx_token *token, gx_error *error) {
    const gx_generation *asked = steering->asked;
    size_t position = steering->kv->sequences[token->sequence].count;
    if (position < asked->forced.count && asked->forced.ids[position] >= 0) {
        token->id = asked->forced.ids[position];
        token->logprob = NAN;
    } else if (steering->bias && ((uint64_t)token->id >= steering->vocabulary ||
                                  bias_of(steering, token->sequence)[token->id] == -INFINITY)) {
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the bias and the bans leave sequence %zu no token to choose",
                       token->sequence);
    }
    for (size_t index = 0; index < asked->stop_count; index++)
        token->is_stop |= completes(steering, token, asked->stops[index]);
    return GX_OK;
}
