/* The one loop that generates tokens. A decoder's call runs it from the prompts to the end, and a
 * scheduler a piece at a time. */
#ifndef GX_CORE_GENERATE_GENERATE_H
#define GX_CORE_GENERATE_GENERATE_H

#include "core/generate/decoder.h"
#include "core/generate/steering.h"

typedef struct gx_loop {
    gx_decoder *decoder;
    gx_kv_cache *kv;
    gx_sampler *sampler;

    /* A scheduler's, or NULL. The steps pause when this is set, or when any sequence stops. */
    const atomic_bool *has_news;
    void (*on_step)(void *context); /* after a step's tokens were delivered */
    void *context;

    gx_steering steering;
    gx_chunk step; /* the next one; the first may take the end of the prompts along */
    bool is_stopped;
    bool needs_tokens;  /* the next step's input is not what the last one chose */
    bool needs_prefill; /* the fixed-size states have gone too far */
    bool may_run_ahead;
} gx_loop;

gx_status gx_generation_check(const gx_decoder *decoder, const gx_generation *asked,
                              gx_error *error);

/* The count at which a sequence with this prompt stops, which may be beyond the context. */
size_t gx_generation_goal(const gx_decoder *decoder, const gx_generation *asked, size_t prompt);

/* Binds what the tasks of the cache's `rows` ask. */
gx_status gx_loop_begin(gx_loop *work, gx_error *error);

/* Takes a chunk that the cache has prepared: reads a piece of the prompts, or makes it the next
 * step. */
gx_status gx_loop_take(gx_loop *work, gx_chunk chunk, gx_error *error);

/* Has the tokens that those settings choose be the next step's input. */
gx_status gx_loop_feed_back(const gx_loop *work, gx_error *error);

/* Steps until no sequence wants more, one needs another prefill, or it must pause. */
gx_status gx_loop_run_steps(gx_loop *work, gx_error *error);

#endif
