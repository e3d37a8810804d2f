/* Pieces of prompts that a scheduler's step takes along, so that one pass over the weights serves
 * both. To the model each of their tokens is one more sequence of the step, after its live ones.
 * Only attention tells them apart: it takes them in *tiles* of neighbouring tokens, once all keys
 * and values are in the cache. With nothing packed, all of this vanishes from the plan. */
#ifndef GX_CORE_GENERATE_KV_PACKING_H
#define GX_CORE_GENERATE_KV_PACKING_H

#include "core/generate/kv/kv_cache.h"

/* Its inputs are int32, but for the tokens. Each tier also has its slots, and the tiles' tables. */
#define GX_PACKED_TOKENS "gx.packed_tokens" /* [packed] */
#define GX_PACKED_GAPS "gx.packed_gaps"     /* [packed] */
#define GX_PACKED_PLACES                                                                           \
    "gx.packed_places"              /* [packed]: where each lies among the tiles' queries          \
                                     */
#define GX_TILE_ROWS "gx.tile_rows" /* [tiles, tile]: the row of each query */
#define GX_TILE_GAPS "gx.tile_gaps" /* [tiles, 1] */

enum {
    GX_MOST_PIECES = 64
};

typedef struct gx_pack {
    size_t tile;                     /* in tokens; 0 if the model cannot take a pack */
    gx_chunk pieces[GX_MOST_PIECES]; /* each of one sequence, from where that is cached */
    size_t piece_count;
    size_t token_count;

    /* What the inputs are bound to. */
    int64_t *tokens;
    int32_t *gaps;
    int32_t *places;
    int32_t *tile_rows;
    int32_t *tile_gaps;
} gx_pack;

struct gx_paged_cache;

/* Allocates in the cache's arena, once the tiers have their tables. */
void gx_pack_open(struct gx_paged_cache *paged);

/* The sequence is not among the step's `rows`, and has the pages for these tokens. */
void gx_pack_add(gx_pack *pack, size_t row, size_t count);

/* The least length of the cache at which a step can take the pack. */
size_t gx_pack_least_length(const struct gx_paged_cache *paged);

/* Before any run, once the tables are bound. */
gx_status gx_pack_bind(struct gx_paged_cache *paged, gx_error *error);

/* Notes that the pieces are cached if they `were_read`, and empties the pack. */
void gx_pack_finish(struct gx_paged_cache *paged, bool were_read);

#endif
