/* Continuous batching: one language model serves requests that come and go. */
#ifndef GRAPHEXEC_SCHEDULER_H
#define GRAPHEXEC_SCHEDULER_H

#include <graphexec.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A decoder and a queue of requests. Any thread may call anything here at any time, even from a
 * callback; but one thread at a time runs it, and none may be using it when it is closed. */
typedef struct gx_scheduler gx_scheduler;

/* As gx_decoder_open(), but `batch` is the most requests that run at once (0: 64), `chunk` is the
 * most prompt tokens that are read between two steps, and the cache is "paged". GX_UNSUPPORTED
 * says why a model or a cache cannot be scheduled. */
GX_API gx_status gx_scheduler_open(const char *path, const gx_decoder_options *options,
                                   gx_scheduler **out, gx_error *error);

/* The requests that are left end with GX_CANCELLED, on this thread. */
GX_API void gx_scheduler_close(gx_scheduler *scheduler);

/* As gx_decoder_fill_generation(). */
GX_API gx_status gx_scheduler_fill_generation(const gx_scheduler *scheduler,
                                              gx_generation *generation, gx_error *error);

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_request {
    size_t size;
    gx_token_ids prompt;

    /* May be NULL. Its callbacks get the request's id as their `sequence`, and false ends only
     * this request. `on_bias` may be asked twice about one token. */
    const gx_generation *generation;

    /* Optional. Is called once, after all other callbacks, with the generation's `context`. The
     * outcome is GX_OK, GX_CANCELLED, GX_CONTEXT_FULL, GX_POOL_EMPTY if this request alone has
     * outgrown the pool, or the error that it met. */
    void (*on_end)(void *context, size_t id, const gx_error *outcome);
} gx_request;

/* Copies a request, with all its lists, to the end of the queue. `id` may be NULL; it is set
 * before any callback, and is never 0. A request that is refused gets no callback. */
GX_API gx_status gx_scheduler_submit(gx_scheduler *scheduler, const gx_request *request, size_t *id,
                                     gx_error *error);

/* Ends a request with GX_CANCELLED, unless it has ended. From another thread, one more token may
 * still come. */
GX_API void gx_scheduler_cancel(gx_scheduler *scheduler, size_t id);

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_serving {
    size_t size;
    bool returns_when_idle; /* else it waits for more requests */

    /* Optional. Follows each burst of `on_token` and `on_end`, before the model runs again: the
     * time to send on what those have gathered. */
    void (*on_flush)(void *context);
    void *context;
} gx_serving;

/* Serves requests, and makes all their callbacks, on this thread until it is stopped. `serving` may
 * be NULL. The errors of requests go to their `on_end`, and it goes on. */
GX_API gx_status gx_scheduler_run(gx_scheduler *scheduler, const gx_serving *serving,
                                  gx_error *error);

/* Makes the present gx_scheduler_run(), or else the next, return. A later one loses nothing. */
GX_API void gx_scheduler_stop(gx_scheduler *scheduler);

typedef struct gx_scheduler_counts {
    uint64_t steps;
    uint64_t step_tokens;   /* one for each request in each step */
    uint64_t prompt_tokens; /* that were read to fill the cache, not those found in it */
    uint64_t packed_tokens; /* those of them that a step took along */
    uint64_t preemptions;   /* the times that a request gave up its pages, to go on later */
} gx_scheduler_counts;

/* Since it was opened. */
GX_API gx_scheduler_counts gx_scheduler_count(gx_scheduler *scheduler);

#ifdef __cplusplus
}
#endif

#endif
