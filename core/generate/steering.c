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

gx_status gx_steering_check(const gx_kv_model *model, const gx_generation *asked, gx_error *error) {
    GX_TRY(check_lists(asked, error));
    if (model->vocabulary == 0 && (asked->bias_count > 0 || asked->on_bias))
        return gx_fail(error, GX_UNSUPPORTED,
                       "a bias needs the size of the vocabulary, which neither the model's logits "
                       "nor a vocab_size in its configuration gives");
    for (size_t index = 0; index < asked->bias_count; index++) {
        int64_t id = asked->biases[index].id;
        if (id < 0 || (uint64_t)id >= model->vocabulary)
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "%" PRId64 " is no token id to bias: the vocabulary has %zu", id,
                           model->vocabulary);
    }
    return GX_OK;
}

static gx_status fail_sequence(gx_sequence *sequence, const gx_error *failure, gx_error *error) {
    if (!sequence->task.failure)
        return gx_fail(error, failure->status, "%s", failure->message);
    *sequence->task.failure = *failure;
    sequence->goal = sequence->count;
    return GX_OK;
}

static float *bias_of(const gx_steering *steering, size_t row) {
    return steering->bias + row * steering->vocabulary;
}

static void add_biases(const gx_steering *steering, size_t row) {
    const gx_generation *asked = steering->kv->sequences[row].task.asked;
    float *bias = bias_of(steering, row);
    for (size_t index = 0; index < asked->bias_count; index++)
        bias[asked->biases[index].id] += asked->biases[index].bias;
}

static gx_status check_bias(const gx_steering *steering, size_t row, gx_error *error) {
    const float *bias = bias_of(steering, row);
    for (size_t id = 0; id < steering->vocabulary; id++) {
        if (bias[id] < INFINITY)
            continue;
        gx_error failure;
        gx_fail(&failure, GX_INVALID_ARGUMENT,
                "token %zu has the bias %g; it must be finite or -infinity", id, (double)bias[id]);
        return fail_sequence(&steering->kv->sequences[row], &failure, error);
    }
    return GX_OK;
}

static gx_status bind_bias(const gx_steering *steering, gx_error *error) {
    int64_t count = (int64_t)(steering->kv->rows * steering->vocabulary);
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
    steering->bias = gx_arena_alloc(work->arena, steering->vocabulary, kv->rows * sizeof(float));
    for (size_t row = 0; row < kv->rows; row++) {
        add_biases(steering, row);
        if (kv->sequences[row].task.asked->bias_count > 0)
            GX_TRY(check_bias(steering, row, error));
    }
    return bind_bias(steering, error);
}

gx_status gx_steering_begin(gx_steering *steering, gx_arena *arena, const gx_kv_cache *kv,
                            gx_error *error) {
    *steering = (gx_steering){kv, kv->model->vocabulary};
    bool has_lists = false;
    for (size_t row = 0; row < kv->rows; row++) {
        has_lists |= kv->sequences[row].task.asked->bias_count > 0;
        steering->has_callbacks |= kv->sequences[row].task.asked->on_bias != NULL;
    }
    if (!has_lists && !steering->has_callbacks)
        return GX_OK;
    return gx_arena_guard(arena, begin, &(beginning){steering, arena}, error);
}

gx_status gx_steering_ask(const gx_steering *steering, size_t length, bool *stops,
                          gx_error *error) {
    const gx_kv_cache *kv = steering->kv;
    if (!steering->has_callbacks)
        return GX_OK;
    for (size_t row = 0; row < kv->rows && !*stops; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        const gx_generation *asked = sequence->task.asked;
        if (!asked->on_bias || sequence->count >= sequence->goal ||
            length - (size_t)kv->gaps[row] < sequence->count)
            continue;
        float *bias = bias_of(steering, row);
        memset(bias, 0, steering->vocabulary * sizeof *bias);
        add_biases(steering, row);
        *stops = !asked->on_bias(asked->context, sequence->task.number, bias, steering->vocabulary);
        if (!*stops)
            GX_TRY(check_bias(steering, row, error));
    }
    return bind_bias(steering, error);
}

bool gx_steering_is_pending(const gx_steering *steering) {
    for (size_t row = 0; row < steering->kv->rows; row++) {
        const gx_sequence *sequence = &steering->kv->sequences[row];
        if (sequence->count < sequence->goal &&
            sequence->count < sequence->task.asked->forced.count)
            return true;
    }
    return steering->has_callbacks;
}

static bool completes(const gx_sequence *sequence, const gx_token *token, gx_token_ids stop) {
    size_t before = stop.count - 1;
    return stop.ids[before] == token->id &&
           before <= sequence->count - sequence->task.prompt_length &&
           memcmp(sequence->tokens + sequence->count - before, stop.ids,
                  before * sizeof *stop.ids) == 0;
}

gx_status gx_steering_settle(const gx_steering *steering, size_t row, gx_token *token,
                             gx_error *error) {
    gx_sequence *sequence = &steering->kv->sequences[row];
    const gx_generation *asked = sequence->task.asked;
    size_t position = sequence->count;
    if (position < asked->forced.count && asked->forced.ids[position] >= 0) {
        token->id = asked->forced.ids[position];
        token->logprob = NAN;
    } else if (steering->bias && ((uint64_t)token->id >= steering->vocabulary ||
                                  bias_of(steering, row)[token->id] == -INFINITY)) {
        gx_error failure;
        gx_fail(&failure, GX_INVALID_ARGUMENT,
                "the bias and the bans leave sequence %zu no token to choose", token->sequence);
        return fail_sequence(sequence, &failure, error);
    }
    for (size_t index = 0; index < asked->stop_count; index++)
        token->is_stop |= completes(sequence, token, asked->stops[index]);
    return GX_OK;
}
