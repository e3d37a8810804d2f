/* The caches of GroupQueryAttention: how new keys or values go in, and how attention reads them. */
#ifndef GX_IR_OPS_GROUPED_CACHE_H
#define GX_IR_OPS_GROUPED_CACHE_H

#include "ir/ops/heads.h"

/* Each sample's valid tokens and how many of them are past, as int32 [batch, 1]. */
typedef struct gx_token_counts {
    gx_prim *valid;
    gx_prim *past;
} gx_token_counts;

typedef struct gx_grouped_cache {
    size_t output;
    gx_prim *past;  /* may be NULL */
    gx_prim *scale; /* of the codes that it holds; NULL for floats */
    gx_token_counts counts;
    const gx_dim *total;  /* the most valid tokens that any sample has */
    bool is_first_prompt; /* no sample has a past, and short ones are padded at the end */
    int64_t window;       /* under `sliding_window_cache`, which holds only the latest; else 0 */
} gx_grouped_cache;

/* Checks a cache's scale, and gives the type and the channels that it stores for `heads`. */
gx_status gx_rule_cache_format(const gx_inference *inference, size_t past, size_t scale,
                               const char *attribute, gx_shape *heads, gx_dtype *type);

/* The counts, in the rows of what gx_lower_grouped_cache() returns. */
gx_token_counts gx_lower_resident_counts(gx_lowering *lowering, const gx_grouped_cache *cache,
                                         const gx_dim *new_tokens);

/* Sets the cache's output, and returns what attention reads. A layer that borrows another's cache
 * has no new `heads`, and passes NULL. */
gx_prim *gx_lower_grouped_cache(gx_lowering *lowering, const gx_grouped_cache *cache,
                                gx_prim *heads);

#endif
