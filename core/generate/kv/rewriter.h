/* What the files that rewrite a model for a paged cache share. */
#ifndef GX_CORE_GENERATE_KV_REWRITER_H
#define GX_CORE_GENERATE_KV_REWRITER_H

#include "core/generate/kv/paged.h"
#include "ir/op.h"
#include "ir/rewrite/writer.h"

typedef struct gx_rewriter {
    gx_writer graph;
    gx_paged_cache *paged;
    const gx_cache_survey *survey;
} gx_rewriter;

/* ---- stores.c ---- */

/* A node of ir/ops/cache.h. */
void gx_write_cache_node(gx_writer *graph, const char *outputs, const gx_op *op,
                         const char *inputs);

/* Appends the value named `rows`, which is by heads, and gives that name to all that is cached.
 * What the tiles of a pack see gets that name after "tile_". */
void gx_write_cached_rows(gx_rewriter *work, const gx_cache_use *use, const char *rows);

/* ---- packing_graph.c ---- */

/* Decides whether the model takes packs, and gives it their tokens. Either way it names "row_gaps"
 * and "[rows]", which stand for "gaps" and "[batch]" with those tokens too. */
void gx_write_packed_rows(gx_rewriter *work);

/* Does the same to a new tier's slots. */
void gx_write_packed_slots(gx_rewriter *work, gx_tier *tier);

/* Takes "tile_queries" out of "queries", and later puts "tile_mixed" into "mixed". */
void gx_write_tile_queries(gx_writer *graph);
void gx_write_joined_results(gx_writer *graph);

#endif
