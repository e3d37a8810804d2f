#include "core/generate/job.h"

#include "base/checked.h"
#include "core/generate/kv/paged.h"

#include <string.h>

bool gx_job_is_over(const gx_job *job) {
    return job->is_finished || job->outcome.status != GX_OK || job->is_cancelled;
}

/* ---- Callbacks. False would stop the whole loop, so these end their own sequence instead. ---- */

static bool stop_if_over(gx_job *job) {
    if (gx_job_is_over(job))
        job->sequence->goal = job->sequence->count;
    return true;
}

static bool pass_token(void *context, const gx_token *token) {
    gx_job *job = context;
    const gx_generation *given = &job->given;
    if (job->is_cancelled)
        return stop_if_over(job);
    bool goes_on = !given->on_token || given->on_token(given->context, token);
    job->is_finished = !goes_on || job->sequence->count == job->sequence->goal;
    if (!job->is_finished && job->sequence->count == job->context)
        gx_fail(&job->outcome, GX_CONTEXT_FULL, "the context of %zu tokens is full", job->context);
    return stop_if_over(job);
}

static bool pass_bias(void *context, size_t id, float *bias, size_t count) {
    gx_job *job = context;
    if (!job->is_cancelled)
        job->is_finished = !job->given.on_bias(job->given.context, id, bias, count);
    if (gx_job_is_over(job))
        memset(bias, 0, count * sizeof *bias);
    return stop_if_over(job);
}

/* ---- Copying ---- */

static gx_status check_prompt(const gx_decoder *decoder, gx_token_ids prompt,
                              const gx_generation *asked, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    size_t pool = gx_paged_longest_prompt((const gx_paged_cache *)kv);
    if (prompt.count == 0 || !prompt.ids)
        return gx_fail(error, GX_INVALID_INPUT, "the request has no token to continue");
    if (prompt.count >= kv->context)
        return gx_fail(error, GX_CONTEXT_FULL,
                       "a prompt of %zu tokens leaves no room in the context of %zu", prompt.count,
                       kv->context);
    if (prompt.count >= gx_generation_goal(decoder, asked, prompt.count))
        return gx_fail(error, GX_CONTEXT_FULL,
                       "the prompt has reached the max_length of %zu tokens", asked->max_length);
    if (prompt.count > pool)
        return gx_fail(error, GX_POOL_EMPTY,
                       "a prompt of %zu tokens does not fit the cache's pool of %zu", prompt.count,
                       pool);
    return gx_tokens_check(prompt.ids, prompt.count, error);
}

static void copy_ids(gx_arena *arena, gx_token_ids *list) {
    list->ids = gx_arena_copy(arena, list->ids, list->count, sizeof *list->ids);
}

static gx_status copy_lists(void *context, gx_error *error) {
    (void)error;
    gx_job *job = context;
    gx_arena *arena = &job->arena;
    gx_generation *given = &job->given;
    copy_ids(arena, &given->suppressed);
    copy_ids(arena, &given->suppressed_first);
    copy_ids(arena, &given->forced);
    gx_token_ids *stops = gx_arena_copy(arena, given->stops, given->stop_count, sizeof *stops);
    for (size_t index = 0; index < given->stop_count; index++)
        copy_ids(arena, &stops[index]);
    given->stops = stops;
    given->biases = gx_arena_copy(arena, given->biases, given->bias_count, sizeof *given->biases);
    return GX_OK;
}

static gx_status keep_tokens(gx_job *job, const int64_t *tokens, size_t count, gx_error *error) {
    int64_t *copy = gx_allocate(job->arena.allocator, count, sizeof *copy);
    if (!copy)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_release(job->arena.allocator, job->tokens);
    job->tokens = memcpy(copy, tokens, count * sizeof *copy);
    job->count = count;
    return GX_OK;
}

static gx_status fill(gx_job *job, const gx_decoder *decoder, const gx_request *given,
                      gx_error *error) {
    gx_request request;
    GX_TRY(gx_options_copy(&request, sizeof request, given, error));
    GX_TRY(gx_options_copy(&job->given, sizeof job->given, request.generation, error));
    GX_TRY(gx_generation_check(decoder, &job->given, error));
    GX_TRY(check_prompt(decoder, request.prompt, &job->given, error));
    GX_TRY(gx_arena_guard(&job->arena, copy_lists, job, error));
    job->asked = job->given;
    job->asked.on_token = pass_token;
    job->asked.on_bias = job->given.on_bias ? pass_bias : NULL;
    job->asked.context = job;
    job->on_end = request.on_end;
    job->task = (gx_task){.asked = &job->asked,
                          .prompt_length = request.prompt.count,
                          .stream = gx_sampler_stream(gx_sampler_seed(&job->given), 0),
                          .failure = &job->outcome};
    job->goal = gx_generation_goal(decoder, &job->given, request.prompt.count);
    job->context = decoder->kv->context;
    return keep_tokens(job, request.prompt.ids, request.prompt.count, error);
}

static void free_job(gx_job *job) {
    const gx_allocator *allocator = job->arena.allocator;
    gx_arena_free(&job->arena);
    gx_release(allocator, job->tokens);
    gx_release(allocator, job);
}

gx_status gx_job_new(const gx_decoder *decoder, const gx_request *request, gx_job **out,
                     gx_error *error) {
    gx_job *job = gx_allocate(&decoder->allocator, 1, sizeof *job);
    if (!job)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_arena_init(&job->arena, &decoder->allocator);
    gx_status status = fill(job, decoder, request, error);
    if (status == GX_OK)
        *out = job;
    else
        free_job(job);
    return status;
}

gx_status gx_job_save(gx_job *job, gx_error *error) {
    const gx_sequence *sequence = job->sequence;
    return sequence->count > job->count ? keep_tokens(job, sequence->tokens, sequence->count, error)
                                        : GX_OK;
}

void gx_job_end(gx_job *job) {
    if (!job->is_finished && job->outcome.status == GX_OK)
        gx_fail(&job->outcome, GX_CANCELLED, "the request was cancelled");
    if (job->on_end)
        job->on_end(job->given.context, job->task.number, &job->outcome);
    free_job(job);
}
