/* Fixed-size states beside a KV cache. They cannot be cut short, so a sequence goes on only from a
 * length that it has a copy of them for, and reads the tokens after that again. Steps leave them on
 * the device. For a model without such states, all of this does nothing. */
#ifndef GX_CORE_GENERATE_KV_STATES_H
#define GX_CORE_GENERATE_KV_STATES_H

#include "core/generate/kv/kv_cache.h"

/* The cache's arena is guarded. Checkpoints lie at multiples of `interval`, so that sequences which
 * share one can share the pages before it. */
void gx_states_open(gx_kv_cache *kv, size_t interval);
gx_status gx_states_connect(const gx_kv_cache *kv, gx_error *error);

/* Drops the copies that have read more than is cached of a sequence. */
void gx_states_settle(gx_kv_cache *kv, size_t row);

/* The most tokens, up to `length`, after which a sequence can go on. */
size_t gx_states_usable(const gx_kv_cache *kv, size_t row, size_t length);

/* The same for another sequence that begins as the donor does, and that one's taking the copy. */
size_t gx_states_shareable(const gx_kv_cache *kv, size_t donor, size_t length);
void gx_states_adopt(gx_kv_cache *kv, size_t row, size_t donor);

/* Ends a chunk that starts at `position` at the last checkpoint up to `end`, if it would pass it.
 */
gx_chunk gx_states_cut_chunk(const gx_kv_cache *kv, gx_chunk chunk, size_t position, size_t end);

/* Gives the executor the states of a chunk's sequences, at the cache's length. */
gx_status gx_states_bind(gx_kv_cache *kv, gx_chunk chunk, gx_error *error);

/* After a run has been started that brings a chunk's sequences to the cache's length. */
gx_status gx_states_note_run(gx_kv_cache *kv, gx_chunk chunk, gx_error *error);

#endif
