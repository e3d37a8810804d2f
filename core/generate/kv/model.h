/* What a KV cache needs to know of the model that a decoder has wrapped. */
#ifndef GX_CORE_GENERATE_KV_MODEL_H
#define GX_CORE_GENERATE_KV_MODEL_H

#include "ir/graph.h"

/* The wrapped model's inputs that say which tokens a run reads, and where they belong. */
#define GX_DECODER_TOKENS "gx.tokens" /* int64 [batch, new] */
#define GX_DECODER_GAPS "gx.gaps"     /* int32 [batch, 1]: the cache's length less a sequence's */
#define GX_DECODER_ROPE_OFFSETS "gx.rope_offsets" /* int32 [batch, 1]; only under Long RoPE */

/* The inputs of GroupQueryAttention. */
enum {
    GX_GROUPED_QUERIES,
    GX_GROUPED_KEYS,
    GX_GROUPED_VALUES,
    GX_GROUPED_PAST_KEYS,
    GX_GROUPED_PAST_VALUES,
    GX_GROUPED_LAST_POSITIONS,
    GX_GROUPED_TOTAL_LENGTH,
    GX_GROUPED_COSINES,
    GX_GROUPED_SINES,
    GX_GROUPED_POSITIONS,
    GX_GROUPED_BIAS,
    GX_GROUPED_SINKS,
    GX_GROUPED_KEY_SCALE,
    GX_GROUPED_VALUE_SCALE,
    GX_GROUPED_NORMS
};

static inline bool gx_is_grouped_attention(const gx_node *node) {
    return node && gx_node_is(node, "GroupQueryAttention");
}

/* The earlier layer whose keys and values a GroupQueryAttention takes as its past, or NULL. */
static inline const gx_node *gx_lender_of(const gx_node *node) {
    if (!gx_is_grouped_attention(node) || !gx_node_has_input(node, GX_GROUPED_PAST_KEYS) ||
        !gx_node_has_input(node, GX_GROUPED_PAST_VALUES))
        return NULL;
    const gx_node *lender = node->inputs[GX_GROUPED_PAST_KEYS]->producer;
    bool lends = gx_is_grouped_attention(lender) && lender->output_count > 2 &&
                 lender->outputs[1] == node->inputs[GX_GROUPED_PAST_KEYS] &&
                 lender->outputs[2] == node->inputs[GX_GROUPED_PAST_VALUES];
    return lends ? lender : NULL;
}

/* A state that holds keys or values. */
typedef struct gx_cache {
    const char *past;
    const char *present;
    size_t axis; /* of its tokens */
    gx_tensor empty;
    bool is_pinned; /* it belongs in host memory, where the device can read that */
} gx_cache;

/* A state of a fixed size, such as a convolution's last inputs or a recurrence's sum. It starts as
 * zeros. */
typedef struct gx_fixed_state {
    gx_port past; /* whose first axis is the batch */
    size_t output;
    size_t row_bytes; /* of one sequence */
} gx_fixed_state;

/* Long RoPE: a sequence of more than `threshold` tokens rotates all of them by the rows of the
 * tables from `threshold` on. */
typedef struct gx_long_rope {
    size_t threshold;                  /* 0: the model has no such switch */
    const gx_value *grouped_positions; /* that GroupQueryAttention was given for it, or NULL */
} gx_long_rope;

typedef struct gx_kv_model {
    gx_model *model;
    const gx_graph *own; /* before it was wrapped */
    size_t first_cache;  /* among the wrapped model's outputs */
    GX_ARRAY(gx_cache) caches;
    GX_ARRAY(gx_fixed_state) states;
    size_t vocabulary;      /* 0 where it is not known */
    size_t position_axes;   /* 0: a position is one number */
    size_t embedding_bytes; /* of a token; 0: it takes no embeddings */
    const gx_value *tokens; /* these three are inputs of `own` that a node now supplies, or NULL */
    const gx_value *mask;
    const gx_value *positions;
    const gx_value
        *axis_positions; /* that input, if it has axes; `positions` then lies before it */
    gx_long_rope rope;
    bool has_encoder;
    bool is_scheduled;       /* the number of sequences differs from step to step */
    bool allows_gaps;        /* each sequence may have a length of its own in the caches */
    bool starts_with_one;    /* it takes one new token a run on an empty cache */
    bool continues_by_one;   /* and on one that is not */
    bool chooses_after_many; /* its own outputs allow more than one new token */
} gx_kv_model;

#endif
