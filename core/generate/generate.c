/* The decoder's loop: prefill, and then steps. */
#include "core/generate/generate.h"

#include "base/checked.h"
#include "core/generate/compile.h"
#include "core/generate/kv/states.h"

/* Feeds each sequence's tokens from where its cache ends, and zeros past its own end. */
static gx_status bind_tokens(gx_decoder *decoder, gx_chunk chunk, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    int64_t *fed = decoder->fed;
    for (size_t row = chunk.first; row < chunk.end; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        size_t start = kv->length - (size_t)kv->gaps[row];
        for (size_t index = start; index < start + chunk.count; index++)
            *fed++ = index < sequence->count ? sequence->tokens[index] : 0;
    }
    GX_TRY(gx_embeddings_bind(&decoder->companions.embeddings, kv, chunk, error));
    return gx_bind_matrix(decoder->executor, GX_DECODER_TOKENS, GX_I64, chunk.end - chunk.first,
                          chunk.count, decoder->fed, error);
}

static gx_status check_cancelled(const gx_decoder *decoder, gx_error *error) {
    return decoder->is_cancelled ? gx_fail(error, GX_CANCELLED, "generating was cancelled") : GX_OK;
}

/* Adds a chunk to the cache. A bad token leaves that as it was. After any other failure it may be
 * lost, and the next call makes it again. */
static gx_status advance(gx_decoder *decoder, gx_chunk chunk, gx_error *error) {
    gx_kv_cache *kv = decoder->kv;
    GX_TRY(check_cancelled(decoder, error));
    GX_TRY(gx_encoder_want(&decoder->companions.encoder, kv, error));
    gx_status status = gx_executor_run(decoder->executor, error);
    if (status == GX_OK) {
        kv->length += chunk.count;
        gx_kv_cache_commit(kv, chunk, kv->length);
        return gx_states_note_run(kv, chunk, error);
    }
    if (status != GX_FAULT)
        gx_kv_cache_forget(kv, 0);
    return status;
}

/* The encoder's run needs all inputs bound, so it waits for the first chunk. */
static gx_status encode(gx_decoder *decoder, gx_chunk chunk, gx_error *error) {
    gx_encoder *encoder = &decoder->companions.encoder;
    if (!encoder->model || encoder->is_current)
        return GX_OK;
    GX_TRY(bind_tokens(decoder, chunk, error));
    return gx_encoder_run(encoder, decoder->kv, error);
}

gx_status gx_loop_take(gx_loop *work, gx_chunk chunk, gx_error *error) {
    GX_TRY(gx_sampler_want(work->sampler, false, error));
    GX_TRY(gx_kv_cache_bind_rows(work->kv, chunk, error));
    GX_TRY(encode(work->decoder, chunk, error));
    if (chunk.is_step) {
        work->step = chunk;
        return gx_sampler_line_up(work->sampler, error);
    }
    GX_TRY(bind_tokens(work->decoder, chunk, error));
    return advance(work->decoder, chunk, error);
}

/* Caches all that the first step does not read. */
static gx_status prefill(gx_loop *work, size_t max_tokens, gx_error *error) {
    gx_kv_cache *kv = work->kv;
    work->needs_prefill = false;
    gx_kv_cache_review(kv, max_tokens);
    GX_TRY(kv->operations->begin_prefill(kv, error));
    for (gx_chunk chunk = {0}; !chunk.is_step;) {
        GX_TRY(kv->operations->prepare_chunk(kv, &chunk, error));
        GX_TRY(gx_loop_take(work, chunk, error));
    }
    return GX_OK;
}

/* ---- Steps ---- */

static gx_token_ids end_tokens_of(const gx_decoder *decoder) {
    return (gx_token_ids){decoder->config.end_tokens.items, decoder->config.end_tokens.count};
}

static gx_status deliver(gx_loop *work, const gx_sampled *sampled, size_t row, gx_error *error) {
    gx_sequence *sequence = &work->kv->sequences[row];
    const gx_generation *asked = sequence->task.asked;
    gx_token token = gx_sampled_token(sampled, row, &sequence->task);
    int64_t chosen = token.id;
    GX_TRY(gx_steering_settle(&work->steering, row, &token, error));
    if (sequence->count == sequence->goal) /* it has failed alone */
        return GX_OK;
    work->needs_tokens |= token.id != chosen;
    gx_token_ids ends = end_tokens_of(work->decoder);
    for (size_t index = 0; index < ends.count; index++)
        token.is_end |= ends.ids[index] == token.id;
    sequence->tokens[sequence->count++] = token.id;
    if (token.is_stop || (token.is_end && !asked->ignores_end))
        sequence->goal = sequence->count;
    if (asked->on_token && !asked->on_token(asked->context, &token))
        work->is_stopped = true;
    return GX_OK;
}

static gx_status deliver_step(gx_loop *work, const gx_sampled *sampled, gx_error *error) {
    work->needs_tokens = work->decoder->companions.embeddings.must_rebind;
    for (size_t row = 0; row < work->kv->rows && !work->is_stopped; row++) {
        const gx_sequence *sequence = &work->kv->sequences[row];
        if (sequence->cached < sequence->count && !sequence->is_idle)
            work->needs_tokens = true;
        else if (sequence->count < sequence->goal)
            GX_TRY(deliver(work, sampled, row, error));
    }
    if (work->on_step)
        work->on_step(work->context);
    return GX_OK;
}

/* The length of the cache after the next step. */
static size_t next_length(const gx_loop *work) {
    return work->kv->length + work->step.count;
}

static gx_status step(gx_loop *work, gx_error *error) {
    gx_sampled sampled;
    GX_TRY(gx_sampler_prepare_step(work->sampler, next_length(work) - 1, error));
    GX_TRY(work->kv->operations->prepare_step(work->kv, error));
    if (work->needs_tokens)
        GX_TRY(bind_tokens(work->decoder, work->step, error));
    GX_TRY(gx_steering_ask(&work->steering, next_length(work), &work->is_stopped, error));
    if (work->is_stopped)
        return GX_OK;
    GX_TRY(advance(work->decoder, work->step, error));
    work->step.count = 1;
    GX_TRY(gx_sampler_read(work->sampler, &sampled, error));
    return deliver_step(work, &sampled, error);
}

/* Whether a sequence will want another token when `under_way` more steps have been delivered. */
static bool wants_more(const gx_loop *work, size_t under_way) {
    for (size_t row = 0; row < work->kv->rows && !work->is_stopped; row++)
        if (work->kv->sequences[row].count + under_way < work->kv->sequences[row].goal)
            return true;
    return false;
}

/* Whether one that does will then have crossed the switch of Long RoPE. */
static bool is_stale(const gx_loop *work, size_t under_way) {
    const gx_kv_cache *kv = work->kv;
    for (size_t row = 0; row < kv->rows; row++)
        if (kv->sequences[row].count + under_way < kv->sequences[row].goal &&
            gx_kv_cache_is_stale(kv, row, under_way))
            return true;
    return false;
}

static bool is_full(const gx_loop *work) {
    return next_length(work) >= work->kv->context;
}

static bool must_pause(const gx_loop *work) {
    for (size_t row = 0; work->has_news && row < work->kv->rows; row++)
        if (work->kv->sequences[row].count >= work->kv->sequences[row].goal)
            return true;
    return work->has_news && *work->has_news;
}

static bool can_start_early(const gx_loop *work, size_t under_way) {
    return under_way < 2 && wants_more(work, under_way) && !is_full(work) && !must_pause(work) &&
           !is_stale(work, under_way) && work->kv->operations->is_ready(work->kv);
}

/* Starts each step before the tokens of the one before it are read. `delivered` follows the length
 * of the cache that those delivered account for. */
static gx_status overlap_steps(gx_loop *work, size_t *delivered, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    gx_kv_cache *kv = work->kv;
    GX_TRY(gx_encoder_want(&decoder->companions.encoder, kv, error));
    while (wants_more(work, 0) && !decoder->is_cancelled) {
        size_t under_way = kv->length - *delivered;
        if (can_start_early(work, under_way)) {
            GX_TRY(gx_sampler_prepare_step(work->sampler, kv->length, error));
            GX_TRY(gx_executor_run_ahead(decoder->executor, work->sampler->output, error));
            kv->length++;
            GX_TRY(gx_states_note_run(kv, work->step, error));
            continue;
        }
        if (under_way == 0)
            break;
        GX_TRY(gx_executor_collect(decoder->executor, decoder->fed, error));
        gx_kv_cache_commit(kv, work->step, ++*delivered);
        GX_TRY(deliver_step(work, &(gx_sampled){.chosen.data = decoder->fed}, error));
    }
    return GX_OK;
}

/* After a fault the steps are taken again one at a time, which tells whose it was and why. */
static gx_status run_ahead(gx_loop *work, gx_error *error) {
    gx_kv_cache *kv = work->kv;
    size_t delivered = kv->length;
    gx_status status = overlap_steps(work, &delivered, error);
    bool is_sound = status == GX_OK || status == GX_FAULT;
    gx_status waited = gx_executor_catch_up(kv->executor, is_sound ? error : NULL);
    if (!is_sound || waited != GX_OK) {
        gx_kv_cache_forget(kv, 0);
        return is_sound ? waited : status;
    }
    work->needs_tokens = true;
    if (status == GX_OK)
        return GX_OK;
    work->may_run_ahead = false;
    work->needs_prefill = kv->model->states.count > 0;
    GX_TRY(kv->operations->truncate(kv, delivered, error));
    return gx_sampler_line_up(work->sampler, error);
}

/* Whether lining the sequences up anew makes room, because the longest have stopped. */
static bool can_close_gaps(const gx_loop *work) {
    const gx_kv_cache *kv = work->kv;
    for (size_t row = 0; row < kv->rows; row++)
        if (kv->sequences[row].count < kv->sequences[row].goal && kv->gaps[row] == 0)
            return false;
    return kv->operations->is_paged;
}

gx_status gx_loop_feed_back(const gx_loop *work, gx_error *error) {
    const char *source = gx_model_output(work->decoder->model, work->sampler->output)->name;
    return gx_executor_feed_back(work->decoder->executor, source, GX_DECODER_TOKENS, error);
}

gx_status gx_loop_run_steps(gx_loop *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    size_t output = work->sampler->output;
    GX_TRY(gx_sampler_want(work->sampler, true, error));
    GX_TRY(gx_loop_feed_back(work, error));
    work->needs_tokens = true;
    while (wants_more(work, 0) && !is_stale(work, 0) && !work->needs_prefill) {
        GX_TRY(check_cancelled(decoder, error));
        if (is_full(work) && can_close_gaps(work))
            break;
        if (is_full(work))
            return gx_fail(error, GX_CONTEXT_FULL, "the context of %zu tokens is full",
                           work->kv->context);
        bool overlaps = work->may_run_ahead && !work->needs_tokens &&
                        !gx_steering_is_pending(&work->steering) &&
                        gx_executor_can_run_ahead(decoder->executor, output);
        GX_TRY(overlaps ? run_ahead(work, error) : step(work, error));
        if (must_pause(work))
            break;
    }
    return GX_OK;
}

gx_status gx_loop_begin(gx_loop *work, gx_error *error) {
    gx_sampler *sampler = work->sampler;
    GX_TRY(gx_sampler_begin(sampler, end_tokens_of(work->decoder), error));
    work->may_run_ahead = !sampler->wants_logits && !sampler->wants_logprobs;
    return gx_steering_begin(&work->steering, &sampler->arena, work->kv, error);
}

gx_status gx_generation_check(const gx_decoder *decoder, const gx_generation *asked,
                              gx_error *error) {
    GX_TRY(gx_sampler_check(asked, error));
    return gx_steering_check(&decoder->wrapped, asked, error);
}

size_t gx_generation_goal(const gx_decoder *decoder, const gx_generation *asked, size_t prompt) {
    size_t most = asked->max_tokens > 0 ? asked->max_tokens : SIZE_MAX;
    return gx_size_min(prompt + gx_size_min(most, decoder->kv->context),
                       asked->max_length > 0 ? asked->max_length : SIZE_MAX);
}

/* ---- A decoder's call ---- */

static gx_status prefill_and_step(gx_loop *work, size_t max_tokens, gx_error *error) {
    do {
        GX_TRY(prefill(work, max_tokens, error));
        GX_TRY(gx_loop_run_steps(work, error));
    } while (wants_more(work, 0));
    return GX_OK;
}

static gx_status set_goals(gx_decoder *decoder, const gx_generation *asked, gx_error *error) {
    gx_kv_cache *kv = decoder->kv;
    for (size_t row = 0; row < kv->batch; row++) {
        gx_sequence *sequence = &kv->sequences[row];
        size_t goal = gx_generation_goal(decoder, asked, sequence->count);
        if (sequence->count == 0 && !kv->operations->is_paged)
            return gx_fail(error, GX_INVALID_INPUT, "sequence %zu has no token to continue", row);
        if (sequence->count >= goal)
            return gx_fail(error, GX_CONTEXT_FULL,
                           "sequence %zu has reached the max_length of %zu tokens", row, goal);
        sequence->goal = sequence->count > 0 ? goal : 0;
    }
    return GX_OK;
}

static gx_status begin_call(gx_loop *work, const gx_generation *asked, bool is_for_plan,
                            gx_error *error) {
    gx_decoder *decoder = work->decoder;
    gx_kv_cache *kv = work->kv;
    GX_TRY(
        gx_encoder_begin(&decoder->companions.encoder, kv, &decoder->config, is_for_plan, error));
    GX_TRY(gx_generation_check(decoder, asked, error));
    uint64_t seed = gx_sampler_seed(asked);
    for (size_t row = 0; row < kv->batch; row++)
        kv->sequences[row].task =
            (gx_task){asked, row, kv->sequences[row].count, gx_sampler_stream(seed, row)};
    return gx_loop_begin(work, error);
}

gx_status gx_decoder_generate(gx_decoder *decoder, const gx_generation *generation,
                              gx_error *error) {
    if (!decoder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the decoder cannot be NULL");
    gx_loop work = {decoder, decoder->kv, &decoder->sampler};
    gx_generation asked;
    decoder->is_cancelled = false;
    GX_TRY(gx_options_copy(&asked, sizeof asked, generation, error));
    GX_TRY(begin_call(&work, &asked, false, error));
    GX_TRY(set_goals(decoder, &asked, error));
    GX_TRY(gx_embeddings_check(&decoder->companions.embeddings, work.kv, error));
    if (!decoder->is_prepared) {
        GX_TRY(gx_loop_prepare(&work, error));
        GX_TRY(gx_loop_begin(&work, error));
        decoder->is_prepared = true;
    }
    gx_executor_begin_call(decoder->executor);
    gx_status status = prefill_and_step(&work, asked.max_tokens, error);
    gx_executor_end_call(decoder->executor, status);
    if (status != GX_OK && work.kv->length == 0) /* what lost the cache may have lost these too */
        decoder->companions.encoder.is_current = false;
    return work.kv->operations->finish(work.kv, status, error);
}

/* ---- Plans ---- */

gx_status gx_decoder_plan_step(gx_decoder *decoder, bool is_profiled, const gx_plan **out,
                               gx_error *error) {
    GX_TRY(gx_encoder_want(&decoder->companions.encoder, decoder->kv, error));
    if (is_profiled) {
        gx_kv_cache_forget(decoder->kv, 0);
        GX_TRY(gx_executor_profile(decoder->executor, error));
    }
    return gx_executor_plan(decoder->executor, out, error);
}

static gx_status bind_afresh(gx_decoder *decoder, const gx_generation *generation, bool is_prefill,
                             gx_error *error) {
    gx_kv_cache *kv = decoder->kv;
    gx_chunk chunk = {0};
    GX_TRY(begin_call(&(gx_loop){decoder, kv, &decoder->sampler}, generation, true, error));
    for (size_t row = 0; row < kv->batch; row++)
        kv->sequences[row].goal = kv->sequences[row].count + 1;
    gx_kv_cache_forget(kv, 0);
    gx_kv_cache_review(kv, generation->max_tokens);
    GX_TRY(kv->operations->prepare_plan(kv, is_prefill, &chunk, error));
    GX_TRY(gx_kv_cache_bind_rows(kv, chunk, error));
    GX_TRY(bind_tokens(decoder, chunk, error));
    if (chunk.is_step)
        GX_TRY(gx_sampler_line_up(&decoder->sampler, error));
    GX_TRY(gx_encoder_want(&decoder->companions.encoder, kv, error));
    gx_kv_cache_forget(kv, 0);
    decoder->sampler.wants_logits = false;
    return gx_sampler_want(&decoder->sampler, chunk.is_step, error);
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
