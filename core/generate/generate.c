/* Prefill and steps. Where the caches allow gaps, every prompt is prefilled whole, the short ones
 * with padding that their steps then overwrite. Elsewhere prefill stops with the shortest prompt,
 * and the longer ones go on a token a step while the others generate. */
#include "base/checked.h"
#include "base/table.h"
#include "core/generate/decoder.h"

#include <float.h>
#include <math.h>

static gx_status bind(gx_decoder *decoder, const char *name, gx_dtype type, size_t rank,
                      const int64_t *shape, void *data, gx_error *error) {
    gx_tensor tensor = {.type = type, .rank = rank, .shape = shape, .data = data};
    return gx_executor_set_input(decoder->executor, name, &tensor, error);
}

/* Feeds `count` tokens of each sequence from where its cache ends, and zeros past its own end. */
static gx_status bind_tokens(gx_decoder *decoder, size_t count, gx_error *error) {
    for (size_t row = 0; row < decoder->batch; row++) {
        const gx_sequence *sequence = &decoder->sequences[row];
        size_t start = decoder->length - (size_t)decoder->gaps[row];
        for (size_t index = 0; index < count; index++)
            decoder->fed[row * count + index] =
                start + index < sequence->count ? sequence->tokens[start + index] : 0;
    }
    int64_t shape[] = {(int64_t)decoder->batch, (int64_t)count};
    return bind(decoder, GX_DECODER_TOKENS, GX_I64, 2, shape, decoder->fed, error);
}

static gx_status bind_settings(gx_decoder *decoder, gx_error *error) {
    int64_t shape[] = {GX_DECODER_DRAW_ROWS, (int64_t)decoder->batch, 1};
    GX_TRY(bind(decoder, GX_DECODER_DRAWS, GX_F32, 3, shape, decoder->draws, error));
    GX_TRY(bind(decoder, GX_DECODER_GAPS, GX_I32, 2, shape + 1, decoder->gaps, error));
    GX_TRY(bind(decoder, GX_DECODER_TOP_K, GX_I64, 1, shape + 2, &decoder->top_k, error));
    GX_TRY(bind(decoder, GX_DECODER_TOP_P, GX_F32, 0, NULL, &decoder->top_p, error));
    return bind(decoder, GX_DECODER_INVERSE_TEMPERATURE, GX_F32, 0, NULL,
                &decoder->inverse_temperature, error);
}

/* `choice` is GX_DECODER_OWN_OUTPUTS for none. */
static gx_status want_outputs(gx_decoder *decoder, gx_decoder_output choice, bool wants_logits,
                              gx_error *error) {
    for (size_t output = 0; output < GX_DECODER_OWN_OUTPUTS; output++)
        GX_TRY(gx_executor_want_output(
            decoder->executor, output,
            output == GX_DECODER_LOGITS ? wants_logits : output == choice, error));
    return GX_OK;
}

static void forget_after(gx_decoder *decoder, size_t length) {
    decoder->length = length;
    for (size_t row = 0; row < decoder->batch; row++)
        decoder->sequences[row].cached = gx_size_min(decoder->sequences[row].cached, length);
}

/* Should this fail halfway, the caches count as empty. */
static gx_status truncate_caches(gx_decoder *decoder, size_t length, gx_error *error) {
    if (length == decoder->length && length > 0)
        return GX_OK;
    gx_status status = GX_OK;
    for (size_t index = 0; status == GX_OK && index < decoder->wrapping.caches.count; index++) {
        const gx_cache *cache = &decoder->wrapping.caches.items[index];
        status = decoder->length == 0
                     ? gx_executor_set_input(decoder->executor, cache->past, &cache->empty, error)
                     : gx_executor_truncate_state(decoder->executor, cache->past, cache->axis,
                                                  (int64_t)length, error);
    }
    forget_after(decoder, status == GX_OK ? length : 0);
    return status;
}

static void note_cached(gx_decoder *decoder, size_t length) {
    for (size_t row = 0; row < decoder->batch; row++) {
        gx_sequence *sequence = &decoder->sequences[row];
        sequence->cached = gx_size_min(length - (size_t)decoder->gaps[row], sequence->count);
    }
}

/* Adds `count` tokens to the caches. A bad token leaves them as they were. After any other failure
 * they may be lost, and the next call makes them again. */
static gx_status advance(gx_decoder *decoder, size_t count, gx_error *error) {
    if (decoder->is_cancelled)
        return gx_fail(error, GX_CANCELLED, "generating was cancelled");
    gx_status status = gx_executor_run(decoder->executor, error);
    if (status != GX_OK) {
        forget_after(decoder, status == GX_FAULT ? decoder->length : 0);
        return status;
    }
    decoder->length += count;
    note_cached(decoder, decoder->length);
    return GX_OK;
}

/* The length of the caches at the first step. */
static size_t prefill_end(const gx_decoder *decoder) {
    size_t end = decoder->sequences[0].count - 1;
    for (size_t row = 1; row < decoder->batch; row++) {
        size_t own = decoder->sequences[row].count - 1;
        if (decoder->wrapping.allows_gaps ? own > end : own < end)
            end = own;
    }
    return end;
}

/* The most tokens that the next run can take. */
static size_t most_at_once(const gx_decoder *decoder) {
    const gx_wrapping *wrapping = &decoder->wrapping;
    bool takes_one = decoder->length > 0 ? wrapping->continues_by_one : wrapping->starts_with_one;
    return takes_one ? 1 : decoder->chunk;
}

/* The first step takes the last chunk of the prompts along, unless they end in different places. */
static size_t most_in_first_step(const gx_decoder *decoder) {
    for (size_t row = 1; row < decoder->batch && decoder->wrapping.allows_gaps; row++)
        if (decoder->sequences[row].count != decoder->sequences[0].count)
            return 1;
    return decoder->wrapping.chooses_after_many && !decoder->kv ? most_at_once(decoder) : 1;
}

typedef struct generating {
    gx_decoder *decoder;
    gx_generation asked;
    gx_decoder_output choice;
    bool is_stopped;
    size_t prompt_left; /* the tokens that the next step takes before its own */
    bool needs_tokens;  /* the next step's input is not what this one chose */
    bool may_run_ahead;
    size_t draws_end; /* the place in the caches up to which the device has draws */
} generating;

static gx_status prefill(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    size_t end = prefill_end(decoder);
    size_t start = end;
    for (size_t row = 0; row < decoder->batch; row++) {
        const gx_sequence *sequence = &decoder->sequences[row];
        decoder->gaps[row] = 0;
        if (sequence->cached < sequence->count - 1)
            start = gx_size_min(start, sequence->cached);
    }
    GX_TRY(truncate_caches(decoder, start, error));
    GX_TRY(bind_settings(decoder, error));
    GX_TRY(want_outputs(decoder, GX_DECODER_OWN_OUTPUTS, false, error));
    while (decoder->length + most_in_first_step(decoder) <= end) {
        size_t count = gx_size_min(most_at_once(decoder), end - decoder->length);
        GX_TRY(bind_tokens(decoder, count, error));
        GX_TRY(advance(decoder, count, error));
    }
    work->prompt_left = end - decoder->length;
    for (size_t row = 0; row < decoder->batch && decoder->wrapping.allows_gaps; row++)
        decoder->gaps[row] = (int32_t)(end - (decoder->sequences[row].count - 1));
    return GX_OK;
}

/* A draw depends on the seed, the sequence and the place in it, so neither the backend nor
 * rewinding changes it. Settings stay on the device, and steps upload nothing. */
static gx_status refresh_settings(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    size_t first = decoder->length + work->prompt_left;
    if (first < work->draws_end)
        return GX_OK;
    bool draws = work->choice != GX_DECODER_LIKELIEST;
    work->draws_end = draws ? first + GX_DECODER_DRAW_ROWS : SIZE_MAX;
    gx_hash seed = gx_hash_integer((gx_hash){0}, work->asked.seed);
    for (size_t length = first; draws && length < work->draws_end; length++) {
        for (size_t row = 0; row < decoder->batch; row++) {
            size_t place = length - (size_t)decoder->gaps[row];
            uint64_t bits = gx_hash_integer(gx_hash_integer(seed, row), place).low;
            decoder->draws[length % GX_DECODER_DRAW_ROWS * decoder->batch + row] =
                (float)(bits >> 41) * 0x1p-23F;
        }
    }
    GX_TRY(bind_settings(decoder, error));
    return gx_executor_keep_inputs_on_device(decoder->executor, error);
}

static bool is_end_token(const gx_decoder *decoder, int64_t id) {
    for (size_t index = 0; index < decoder->config.end_tokens.count; index++)
        if (decoder->config.end_tokens.items[index] == id)
            return true;
    return false;
}

static void deliver(generating *work, gx_token token) {
    gx_sequence *sequence = &work->decoder->sequences[token.sequence];
    token.is_end = is_end_token(work->decoder, token.id);
    sequence->tokens[sequence->count++] = token.id;
    if (token.is_end && !work->asked.ignores_end)
        sequence->goal = sequence->count;
    if (work->asked.on_token && !work->asked.on_token(work->asked.context, &token))
        work->is_stopped = true;
}

/* `logits` has no data unless they are wanted. */
static void deliver_step(generating *work, const int64_t *chosen, const gx_tensor *logits) {
    gx_decoder *decoder = work->decoder;
    size_t vocabulary = logits->data ? (size_t)logits->shape[1] : 0;
    work->needs_tokens = false;
    for (size_t row = 0; row < decoder->batch && !work->is_stopped; row++) {
        const gx_sequence *sequence = &decoder->sequences[row];
        const float *own = logits->data ? (const float *)logits->data + row * vocabulary : NULL;
        if (sequence->cached < sequence->count)
            work->needs_tokens = true;
        else if (sequence->count < sequence->goal)
            deliver(work, (gx_token){row, chosen[row], false, own, vocabulary});
    }
}

static gx_status step(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    gx_tensor chosen = {0};
    gx_tensor logits = {0};
    GX_TRY(refresh_settings(work, error));
    if (decoder->kv)
        GX_TRY(gx_kv_cache_prepare_step(decoder, error));
    if (work->needs_tokens)
        GX_TRY(bind_tokens(decoder, work->prompt_left + 1, error));
    GX_TRY(advance(decoder, work->prompt_left + 1, error));
    work->prompt_left = 0;
    GX_TRY(gx_executor_output(decoder->executor, work->choice, GX_MEMORY_HOST, &chosen, error));
    if (work->asked.wants_logits)
        GX_TRY(gx_executor_output(decoder->executor, GX_DECODER_LOGITS, GX_MEMORY_HOST, &logits,
                                  error));
    deliver_step(work, chosen.data, &logits);
    return GX_OK;
}

/* Whether a sequence will want another token when `under_way` more steps have been delivered. */
static bool wants_more(const generating *work, size_t under_way) {
    const gx_decoder *decoder = work->decoder;
    for (size_t row = 0; row < decoder->batch && !work->is_stopped; row++)
        if (decoder->sequences[row].count + under_way < decoder->sequences[row].goal)
            return true;
    return false;
}

static bool is_full(const generating *work) {
    return work->decoder->length + work->prompt_left + 1 >= work->decoder->context;
}

/* Starts each step before the tokens of the one before it are read. `delivered` follows the length
 * of the caches that those delivered account for. */
static gx_status overlap_steps(generating *work, size_t *delivered, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    while (wants_more(work, 0) && !decoder->is_cancelled) {
        size_t under_way = decoder->length - *delivered;
        if (under_way < 2 && wants_more(work, under_way) && !is_full(work) &&
            (!decoder->kv || gx_kv_cache_is_ready(decoder))) {
            GX_TRY(refresh_settings(work, error));
            GX_TRY(gx_executor_run_ahead(decoder->executor, work->choice, error));
            decoder->length++;
            continue;
        }
        if (under_way == 0)
            break;
        GX_TRY(gx_executor_collect(decoder->executor, decoder->fed, error));
        note_cached(decoder, ++*delivered);
        deliver_step(work, decoder->fed, &(gx_tensor){0});
    }
    return GX_OK;
}

/* After a fault the steps are taken again one at a time, which tells whose it was and why. */
static gx_status run_ahead(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    size_t delivered = decoder->length;
    gx_status status = overlap_steps(work, &delivered, error);
    bool is_sound = status == GX_OK || status == GX_FAULT;
    gx_status waited = gx_executor_catch_up(decoder->executor, is_sound ? error : NULL);
    if (!is_sound || waited != GX_OK) {
        forget_after(decoder, 0);
        return is_sound ? waited : status;
    }
    work->may_run_ahead = decoder->kv && status == GX_OK; /* it has only come to a new page */
    work->needs_tokens = true;
    work->draws_end = 0;
    if (status != GX_FAULT)
        return GX_OK;
    if (decoder->kv)
        GX_TRY(gx_kv_cache_bind_past(decoder, delivered, error));
    return truncate_caches(decoder, delivered, error);
}

static gx_status run_steps(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    const char *source = gx_model_output(decoder->model, work->choice)->name;
    GX_TRY(want_outputs(decoder, work->choice, work->asked.wants_logits, error));
    GX_TRY(gx_executor_feed_back(decoder->executor, source, GX_DECODER_TOKENS, error));
    work->needs_tokens = true;
    work->may_run_ahead = !work->asked.wants_logits;
    while (wants_more(work, 0)) {
        if (decoder->is_cancelled)
            return gx_fail(error, GX_CANCELLED, "generating was cancelled");
        if (is_full(work))
            return gx_fail(error, GX_CONTEXT_FULL, "the context of %zu tokens is full",
                           decoder->context);
        bool overlaps = work->may_run_ahead && !work->needs_tokens &&
                        gx_executor_can_run_ahead(decoder->executor, work->choice);
        GX_TRY(overlaps ? run_ahead(work, error) : step(work, error));
    }
    return GX_OK;
}

static gx_status choose_sampling(generating *work, gx_error *error) {
    const gx_generation *asked = &work->asked;
    gx_decoder *decoder = work->decoder;
    if (!(asked->temperature >= 0 && asked->temperature <= FLT_MAX) ||
        !(asked->top_p >= 0 && asked->top_p <= 1))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the temperature must be at least 0, and top-p from 0 to 1");
    /* Below this, scaled logits could overflow, and only the likeliest token has any chance. */
    const double coldest = 1e-12;
    bool has_top_p = asked->top_p > 0 && asked->top_p < 1;
    work->choice = asked->top_k > 0 || has_top_p ? GX_DECODER_DRAWN_FROM_TOP : GX_DECODER_DRAWN;
    if (asked->temperature < coldest || asked->top_k == 1)
        work->choice = GX_DECODER_LIKELIEST;
    decoder->inverse_temperature = (float)(1 / fmax(asked->temperature, coldest));
    decoder->top_p = has_top_p ? (float)asked->top_p : 2;
    decoder->top_k = asked->top_k > 0 ? (int64_t)gx_size_min(asked->top_k, INT32_MAX) : INT32_MAX;
    return GX_OK;
}

/* A cache that outgrows its room is copied, and its steps are recorded again. */
static gx_status reserve_caches(gx_decoder *decoder, size_t max_tokens, gx_error *error) {
    enum {
        ROUNDING = 256,
        FURTHEST_AHEAD = 4096
    };
    size_t ahead = max_tokens > 0 ? gx_size_min(max_tokens, FURTHEST_AHEAD) : ROUNDING;
    size_t room = 0;
    for (size_t row = 0; row < decoder->batch; row++)
        if (decoder->sequences[row].count > room)
            room = decoder->sequences[row].count;
    room = gx_size_min((room + ahead + ROUNDING - 1) / ROUNDING * ROUNDING, decoder->context);
    for (size_t index = 0; index < decoder->wrapping.caches.count; index++)
        GX_TRY(gx_executor_reserve_state(
            decoder->executor, decoder->wrapping.caches.items[index].past, (int64_t)room, error));
    return GX_OK;
}

static gx_status generate_with_pool(generating *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    GX_TRY(bind_settings(decoder, error));
    GX_TRY(want_outputs(decoder, GX_DECODER_OWN_OUTPUTS, false, error));
    gx_status status = gx_kv_cache_prefill(decoder, error);
    for (bool goes_on = status == GX_OK; goes_on;) {
        work->draws_end = 0;
        status = run_steps(work, error);
        goes_on = status == GX_CONTEXT_FULL && gx_kv_cache_close_gaps(decoder);
    }
    return gx_kv_cache_finish(decoder, status, error);
}

gx_status gx_decoder_generate(gx_decoder *decoder, const gx_generation *generation,
                              gx_error *error) {
    if (!decoder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the decoder cannot be NULL");
    generating work = {.decoder = decoder};
    decoder->is_cancelled = false;
    GX_TRY(gx_options_copy(&work.asked, sizeof work.asked, generation, error));
    GX_TRY(choose_sampling(&work, error));
    size_t most = work.asked.max_tokens > 0 ? work.asked.max_tokens : SIZE_MAX;
    for (size_t row = 0; row < decoder->batch; row++) {
        gx_sequence *sequence = &decoder->sequences[row];
        if (sequence->count == 0 && !decoder->kv)
            return gx_fail(error, GX_INVALID_INPUT, "sequence %zu has no token to continue", row);
        sequence->goal = sequence->count + gx_size_min(most, decoder->context);
        sequence->cached = gx_size_min(sequence->cached, sequence->count - 1);
    }
    if (decoder->kv)
        return generate_with_pool(&work, error);
    GX_TRY(reserve_caches(decoder, work.asked.max_tokens, error));
    GX_TRY(prefill(&work, error));
    return run_steps(&work, error);
}

gx_status gx_decoder_plan_step(gx_decoder *decoder, bool is_profiled, const gx_plan **out,
                               gx_error *error) {
    if (is_profiled) {
        forget_after(decoder, 0);
        GX_TRY(gx_executor_profile(decoder->executor, error));
    }
    return gx_executor_plan(decoder->executor, out, error);
}

/* Sets each cache to as many zeros as the decoder's length says. */
static gx_status bind_zero_caches(void *context, gx_error *error) {
    gx_decoder *decoder = context;
    for (size_t index = 0; index < decoder->wrapping.caches.count; index++) {
        const gx_cache *cache = &decoder->wrapping.caches.items[index];
        gx_tensor zeros = cache->empty;
        int64_t shape[GX_MAX_RANK];
        for (size_t axis = 0; axis < zeros.rank; axis++)
            shape[axis] = axis == cache->axis ? (int64_t)decoder->length : zeros.shape[axis];
        GX_TRY(gx_tensor_make(&decoder->arena, zeros.type, zeros.rank, shape, &zeros, error));
        GX_TRY(gx_executor_set_input(decoder->executor, cache->past, &zeros, error));
    }
    return GX_OK;
}

static gx_status bind_afresh(gx_decoder *decoder, const gx_generation *generation, bool is_prefill,
                             gx_error *error) {
    generating work = {decoder, *generation};
    size_t end = prefill_end(decoder);
    decoder->length = 0;
    is_prefill &= end > 0 && !decoder->wrapping.starts_with_one;
    bool chooses = !is_prefill || end < most_in_first_step(decoder);
    size_t count = is_prefill ? gx_size_min(decoder->chunk, end + chooses) : 1;
    decoder->length = is_prefill ? 0 : end;
    for (size_t row = 0; row < decoder->batch; row++)
        decoder->gaps[row] = 0;
    GX_TRY(choose_sampling(&work, error));
    GX_TRY(reserve_caches(decoder, generation->max_tokens, error));
    GX_TRY(gx_arena_guard(&decoder->arena, bind_zero_caches, decoder, error));
    GX_TRY(bind_settings(decoder, error));
    GX_TRY(bind_tokens(decoder, count, error));
    GX_TRY(want_outputs(decoder, chooses ? work.choice : GX_DECODER_OWN_OUTPUTS, false, error));
    if (decoder->kv)
        GX_TRY(gx_kv_cache_bind_for_target(decoder, is_prefill, error));
    forget_after(decoder, 0);
    return GX_OK;
}

gx_status gx_decoder_plan_afresh(gx_decoder *decoder, const gx_generation *generation,
                                 bool is_prefill, bool is_profiled, const gx_plan **out,
                                 gx_error *error) {
    if (is_profiled) {
        GX_TRY(bind_afresh(decoder, generation, is_prefill, error));
        GX_TRY(gx_executor_profile(decoder->executor, error));
    }
    /* A profile is a run, after which the inputs are those of the next step. */
    GX_TRY(bind_afresh(decoder, generation, is_prefill, error));
    return gx_executor_plan(decoder->executor, out, error);
}
