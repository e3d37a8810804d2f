/* A scheduler's public calls, and its queue. */
#include "core/generate/scheduler.h"

#include <string.h>

enum {
    USUAL_BATCH = 64
};

/* ---- Opening and closing ---- */

/* What the other caches give depends on the chunks or on the batch, or is too slow to serve from.
 */
static gx_status read_options(const gx_decoder_options *given, gx_decoder_options *out,
                              gx_error *error) {
    GX_TRY(gx_options_copy(out, sizeof *out, given, error));
    if (out->kv_cache && strcmp(out->kv_cache, "paged") != 0)
        return gx_fail(error, GX_UNSUPPORTED, "a scheduler needs the paged cache, not '%.100s'",
                       out->kv_cache);
    out->size = sizeof *out;
    out->kv_cache = "paged";
    out->batch = out->batch > 0 ? out->batch : USUAL_BATCH;
    return GX_OK;
}

static gx_status check_model(const gx_decoder *decoder, gx_error *error) {
    const gx_embeddings *embeddings = &decoder->companions.embeddings;
    if (decoder->wrapped.states.count > 0)
        return gx_fail(error, GX_UNSUPPORTED,
                       "a scheduler cannot serve a model with fixed-size states, such as '%.300s'",
                       decoder->wrapped.states.items[0].past.name);
    if (embeddings->width > 0 && !embeddings->embedder)
        return gx_fail(error, GX_UNSUPPORTED,
                       "a scheduler takes token ids, but the model takes embeddings, and its "
                       "folder has no embedding model");
    return GX_OK;
}

typedef struct opening {
    gx_decoder *decoder;
    gx_scheduler **out;
} opening;

/* It lives in its decoder's arena. */
static gx_status make_scheduler(void *context, gx_error *error) {
    const opening *work = context;
    gx_decoder *decoder = work->decoder;
    GX_TRY(check_model(decoder, error));
    gx_scheduler *scheduler = GX_NEW(&decoder->arena, gx_scheduler);
    scheduler->decoder = decoder;
    scheduler->paged = (gx_paged_cache *)decoder->kv;
    scheduler->seats = GX_NEW_ARRAY(&decoder->arena, gx_seat, decoder->kv->batch);
    scheduler->seat_count = decoder->kv->batch;
    GX_TRY(gx_paged_clear(scheduler->paged, error));
    gx_mutex_init(&scheduler->lock);
    gx_condvar_init(&scheduler->wakes);
    *work->out = scheduler;
    return GX_OK;
}

gx_status gx_scheduler_open_for_tools(const char *path, const gx_decoder_options *options,
                                      const gx_tool_options *tools, gx_scheduler **out,
                                      gx_error *error) {
    if (out)
        *out = NULL;
    if (!path || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_scheduler_open: `path` or `out` is NULL");
    gx_decoder_options own;
    gx_decoder *decoder = NULL;
    GX_TRY(read_options(options, &own, error));
    GX_TRY(gx_decoder_open_for_scheduler(path, &own, tools, &decoder, error));
    gx_status status =
        gx_arena_guard(&decoder->arena, make_scheduler, &(opening){decoder, out}, error);
    if (status != GX_OK)
        gx_decoder_close(decoder);
    return status;
}

gx_status gx_scheduler_open(const char *path, const gx_decoder_options *options, gx_scheduler **out,
                            gx_error *error) {
    return gx_scheduler_open_for_tools(path, options, &(gx_tool_options){0}, out, error);
}

void gx_scheduler_close(gx_scheduler *scheduler) {
    if (!scheduler)
        return;
    while (scheduler->oldest)
        gx_scheduler_end_job(scheduler, scheduler->oldest);
    gx_condvar_destroy(&scheduler->wakes);
    gx_mutex_destroy(&scheduler->lock);
    gx_decoder_close(scheduler->decoder);
}

gx_status gx_scheduler_fill_generation(const gx_scheduler *scheduler, gx_generation *generation,
                                       gx_error *error) {
    return gx_decoder_fill_generation(scheduler ? scheduler->decoder : NULL, generation, error);
}

/* ---- The queue ---- */

static void announce_and_unlock(gx_scheduler *scheduler) {
    scheduler->has_news = true;
    gx_condvar_broadcast(&scheduler->wakes);
    gx_mutex_unlock(&scheduler->lock);
}

gx_status gx_scheduler_submit(gx_scheduler *scheduler, const gx_request *request, size_t *id,
                              gx_error *error) {
    if (id)
        *id = 0;
    if (!scheduler || !request)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the scheduler and the request cannot be NULL");
    gx_job *job = NULL;
    GX_TRY(gx_job_new(scheduler->decoder, request, &job, error));
    gx_mutex_lock(&scheduler->lock);
    job->task.number = ++scheduler->last_id;
    if (id)
        *id = job->task.number;
    job->older = scheduler->youngest;
    *(job->older ? &job->older->younger : &scheduler->oldest) = job;
    scheduler->youngest = job;
    announce_and_unlock(scheduler);
    return GX_OK;
}

void gx_scheduler_cancel(gx_scheduler *scheduler, size_t id) {
    if (!scheduler)
        return;
    gx_mutex_lock(&scheduler->lock);
    gx_job *job = scheduler->oldest;
    while (job && job->task.number < id)
        job = job->younger;
    if (job && job->task.number == id) {
        job->is_cancelled = true;
        scheduler->has_cancelled = true;
    }
    announce_and_unlock(scheduler);
}

void gx_scheduler_stop(gx_scheduler *scheduler) {
    if (!scheduler)
        return;
    gx_mutex_lock(&scheduler->lock);
    scheduler->is_stopping = true;
    announce_and_unlock(scheduler);
}

gx_scheduler_counts gx_scheduler_count(gx_scheduler *scheduler) {
    if (!scheduler)
        return (gx_scheduler_counts){0};
    gx_mutex_lock(&scheduler->lock);
    gx_scheduler_counts counts = scheduler->counts;
    gx_mutex_unlock(&scheduler->lock);
    return counts;
}

/* ---- Running ---- */

/* False ends the run. */
static bool wait_for_work(gx_scheduler *scheduler) {
    gx_mutex_lock(&scheduler->lock);
    if (!scheduler->oldest)
        scheduler->seat_count = scheduler->decoder->kv->batch;
    while (!scheduler->oldest && !scheduler->is_stopping && !scheduler->serving.returns_when_idle)
        gx_condvar_wait(&scheduler->wakes, &scheduler->lock);
    bool goes_on = scheduler->oldest && !scheduler->is_stopping;
    if (!goes_on)
        scheduler->serving = (gx_serving){0};
    scheduler->is_running = goes_on;
    scheduler->is_stopping = false;
    scheduler->has_news = false;
    gx_mutex_unlock(&scheduler->lock);
    return goes_on;
}

gx_status gx_scheduler_run(gx_scheduler *scheduler, const gx_serving *serving, gx_error *error) {
    if (!scheduler)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the scheduler cannot be NULL");
    gx_serving own;
    GX_TRY(gx_options_copy(&own, sizeof own, serving, error));
    gx_mutex_lock(&scheduler->lock);
    bool was_running = scheduler->is_running;
    scheduler->is_running = true;
    gx_mutex_unlock(&scheduler->lock);
    if (was_running)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the scheduler is already running");
    scheduler->serving = own;
    while (wait_for_work(scheduler))
        gx_scheduler_run_round(scheduler);
    return GX_OK;
}
