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

/* Appends the value named `rows`, which is by heads, and gives that name to all that is cached. */
void gx_write_cached_rows(gx_rewriter *work, const gx_cache_use *use, const char *rows);

#endif
