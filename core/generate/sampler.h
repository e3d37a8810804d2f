/* Turns the sequences' settings into the inputs of the sampling graph, and picks the output to
 * run. */
#ifndef GX_CORE_GENERATE_SAMPLER_H
#define GX_CORE_GENERATE_SAMPLER_H

#include "core/generate/kv/kv_cache.h"
#include "core/generate/sampling_graph.h"

/* What the sequences of a step need of the nodes that choose. Each combination takes a plan. */
typedef struct gx_sampling_needs {
    unsigned choices; /* a bit for each gx_choice */
    bool penalizes;
    int64_t top_k;
    int64_t tries;
} gx_sampling_needs;

typedef struct gx_sampler {
    const gx_kv_cache *kv;
    gx_arena arena; /* of one call, or one round of a scheduler */
    size_t output;  /* that holds the chosen tokens */
    bool wants_logits;
    bool wants_logprobs;
    size_t draws_end; /* the column up to which the device has draws */

    gx_sampling_needs held; /* a scheduler's recent ones */
    size_t spare_rounds;    /* in a row, in which less would have done */

    /* What the inputs are bound to. */
    uint32_t *draws;
    float *settings;
    gx_sampling_needs needs;
    int64_t ngram_size;
    size_t ban_count;
    int32_t *banned;
    int32_t *banned_below;
    int64_t top_count;
    float no_bias;
} gx_sampler;

/* The cache has its executor, and a guarded arena. */
gx_status gx_sampler_open(gx_sampler *sampler, const gx_kv_cache *kv, gx_error *error);
void gx_sampler_close(gx_sampler *sampler);

gx_status gx_sampler_check(const gx_generation *asked, gx_error *error);

/* The one that is asked for, or else a new one from the system. */
uint64_t gx_sampler_seed(const gx_generation *asked);

/* For the task of a sequence. Sequences that share a seed differ by their `index`. */
gx_hash gx_sampler_stream(uint64_t seed, size_t index);

/* Binds the checked settings of the sequences that the next steps have. */
gx_status gx_sampler_begin(gx_sampler *sampler, gx_token_ids end_tokens, gx_error *error);

/* Leaves only the outputs that a chunk of a prompt needs, or those of a step. */
gx_status gx_sampler_want(const gx_sampler *sampler, bool is_step, gx_error *error);

/* Gives the device the tokens that the cache holds. Call it whenever the length or the gaps have
 * changed other than by a step. */
gx_status gx_sampler_line_up(gx_sampler *sampler, gx_error *error);

/* Before a step whose last token is in this column. Most steps upload nothing. */
gx_status gx_sampler_prepare_step(gx_sampler *sampler, size_t column, gx_error *error);

/* A step's results on the host. Those that are not wanted have no data. */
typedef struct gx_sampled {
    gx_tensor chosen;
    gx_tensor logits;
    gx_tensor logprobs;
    gx_tensor top_ids;
    gx_tensor top_logprobs;
} gx_sampled;

gx_status gx_sampler_read(const gx_sampler *sampler, gx_sampled *out, gx_error *error);

/* With just what its task asks to be told. */
gx_token gx_sampled_token(const gx_sampled *sampled, size_t row, const gx_task *task);

#endif
