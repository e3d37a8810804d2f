/* Where a decoder calls on its pool of pages, which it has unless its caches are contiguous. */
#ifndef GX_CORE_GENERATE_KV_HOOKS_H
#define GX_CORE_GENERATE_KV_HOOKS_H

#include "ir/graph.h"

typedef struct gx_kv_cache gx_kv_cache;

/* Gives the decoder a pool, if its options or its model call for one, and then rewrites the wrapped
 * graph. `own` is the graph as it was loaded. */
gx_status gx_kv_cache_open(gx_decoder *decoder, const gx_graph *own,
                           const gx_decoder_options *options, bool shuffles, gx_error *error);
void gx_kv_cache_close(gx_kv_cache *kv);

/* Feeds the stores back, once there is an executor. */
gx_status gx_kv_cache_connect(gx_decoder *decoder, gx_error *error);

/* After a sequence has been cut short. */
void gx_kv_cache_rewind(gx_decoder *decoder, size_t row);

/* Shares the pages of the sequence that has the longest start in common with this one. */
void gx_kv_cache_adopt(gx_decoder *decoder, size_t row);

/* Caches all but the last token of each sequence, and sets the length and gaps of the first step.
 */
gx_status gx_kv_cache_prefill(gx_decoder *decoder, gx_error *error);

/* Before each step. A sequence for which there is no page has reached its goal. */
gx_status gx_kv_cache_prepare_step(gx_decoder *decoder, gx_error *error);

/* Whether the step at the decoder's length needs no preparing, so that it can be started early. */
bool gx_kv_cache_is_ready(const gx_decoder *decoder);

/* Sets the length of the caches that the next run sees. */
gx_status gx_kv_cache_bind_past(gx_decoder *decoder, size_t past, gx_error *error);

/* If the longest sequences have stopped, lines the others up anew, and says that it has. */
bool gx_kv_cache_close_gaps(gx_decoder *decoder);

/* Ends a call that began with gx_kv_cache_prefill(), and gives its status. */
gx_status gx_kv_cache_finish(gx_decoder *decoder, gx_status status, gx_error *error);

/* Binds what the first chunk of a prompt, or the step after the prompts, would need. */
gx_status gx_kv_cache_bind_for_target(gx_decoder *decoder, bool is_prefill, gx_error *error);

#endif
