/* Every shape that a cache's inputs can have, for compiling ahead of time. */
#ifndef GX_CORE_GENERATE_KV_SIZES_H
#define GX_CORE_GENERATE_KV_SIZES_H

#include "core/generate/kv/kv_cache.h"

/* The most tokens of each sequence in a chunk of the prompts, or in a step. */
size_t gx_kv_most_tokens(const gx_kv_cache *kv, bool is_step, bool is_empty);

/* The sizes of a paged cache's stores are its own, with a range each. Gives how many, and writes as
 * many as there is `room` for. */
size_t gx_kv_list_ranges(const gx_kv_cache *kv, gx_size_range *out, size_t room);
bool gx_kv_sizes_are_possible(const gx_kv_cache *kv, const int64_t *own);

/* Binds zeros for a run at the cache's `length` and `room`. The cache can then only be closed. */
gx_status gx_kv_bind_sizes(gx_kv_cache *kv, gx_chunk chunk, const int64_t *own, gx_error *error);

#endif
