/* What the files that rewrite a model for a pool share. */
#ifndef GX_CORE_GENERATE_KV_REWRITER_H
#define GX_CORE_GENERATE_KV_REWRITER_H

#include "core/generate/kv/kv_cache.h"
#include "core/generate/writer.h"
#include "ir/op.h"

#include <string.h>

/* The inputs of GroupQueryAttention. */
enum {
    GX_GROUPED_QUERIES,
    GX_GROUPED_KEYS,
    GX_GROUPED_VALUES,
    GX_GROUPED_PAST_KEYS,
    GX_GROUPED_PAST_VALUES,
    GX_GROUPED_COSINES = 7,
    GX_GROUPED_SINES,
    GX_GROUPED_POSITIONS,
    GX_GROUPED_BIAS,
    GX_GROUPED_SINKS,
    GX_GROUPED_KEY_SCALE,
    GX_GROUPED_VALUE_SCALE,
    GX_GROUPED_NORMS
};

static inline bool gx_is_grouped_attention(const gx_node *node) {
    return node && strcmp(node->op_type, "GroupQueryAttention") == 0;
}

typedef struct gx_rewriter {
    gx_writer graph;
    gx_kv_cache *kv;
    const gx_cache_survey *survey;
} gx_rewriter;

/* ---- stores.c ---- */

/* A node of ir/ops/cache.h. */
void gx_write_cache_node(gx_writer *graph, const char *outputs, const gx_op *op,
                         const char *inputs);
void gx_write_permutation(gx_writer *graph, const char *output, const char *input,
                          const int64_t *order);

/* Appends the value named `rows`, which is by heads, and gives that name to all that is cached. */
void gx_write_cached_rows(gx_rewriter *work, const gx_cache_use *use, const char *rows);

#endif
