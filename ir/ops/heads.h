/* The steps that every attention operator is made of. Tensors here are
 * [batch, heads, tokens, channels], and scores are [batch, heads, queries, keys]. */
#ifndef GX_IR_OPS_HEADS_H
#define GX_IR_OPS_HEADS_H

#include "ir/ops/lower.h"

enum {
    GX_BATCH,
    GX_HEAD,
    GX_TOKEN,
    GX_CHANNEL,
    GX_HEADS_RANK,
    GX_KEY = GX_CHANNEL
};

/* A positive count of heads in the attribute `name`. */
gx_status gx_rule_head_count(const gx_inference *inference, const char *name, const gx_dim **out);

/* The shape by heads of [batch, tokens, `width`]. */
gx_status gx_rule_split_heads(const gx_inference *inference, const gx_fact *tokens,
                              const gx_dim *width, const gx_dim *heads, gx_shape *out);

/* The shape by heads of an input that has it already, or that the attribute `name` splits. */
gx_status gx_rule_heads(const gx_inference *inference, size_t input, const char *name,
                        gx_shape *out);

/* Checks that the three fit together. Several heads of queries may share one of keys. */
gx_status gx_rule_attention(const gx_inference *inference, const gx_shape *queries,
                            const gx_shape *keys, const gx_shape *values);

/* Checks an optional cache against new keys or values, and adds its tokens to theirs. */
gx_status gx_rule_append_cache(const gx_inference *inference, size_t cache, gx_shape *heads);

/* Sets output 0: by heads if input 0 is, and else [batch, tokens, heads * channels]. */
gx_status gx_rule_heads_output(const gx_inference *inference, gx_dtype type,
                               const gx_shape *queries, const gx_dim *channels);

/* The attribute `scale`, or 1 / sqrt(`channels`) if that is absent or 0. */
double gx_attention_scale(gx_lowering *lowering, const gx_dim *channels);

/* Views `source`, which holds [batch, tokens, heads, channels] in any grouping, by heads. */
gx_prim *gx_lower_split_heads(gx_lowering *lowering, gx_prim *source, const gx_shape *heads);

/* Likewise for an input that passed gx_rule_heads(). */
gx_prim *gx_lower_heads(gx_lowering *lowering, size_t input, const gx_shape *heads);

/* Makes heads the result for output 0, merging them if that has three axes. */
gx_status gx_lower_finish_heads(gx_lowering *lowering, gx_prim *heads);

/* `cache`, which may be NULL, and then `heads`. */
gx_prim *gx_lower_append_cache(gx_lowering *lowering, gx_prim *cache, gx_prim *heads);

/* A sink is one more key, with a value of zeros. Its score is in `sinks`, or 0 if that is NULL. */
gx_prim *gx_lower_append_sink(gx_lowering *lowering, gx_prim *heads);
void gx_score_sink(gx_algebra *algebra, gx_prim *scores, gx_prim *sinks);

/* Queries times keys times the node's scale, in the computing type. */
gx_prim *gx_lower_scores(gx_lowering *lowering, gx_prim *queries, gx_prim *keys);

/* A map whose body loads `scores`, for the caller to build on. */
gx_prim *gx_lower_rescore(gx_lowering *lowering, gx_prim *scores);

/* Applies the node's `softcap`. */
gx_prim *gx_lower_softcap(gx_lowering *lowering, gx_prim *scores);

/* Sets the scores of a map from gx_lower_rescore() to -inf where the key is not visible. */
void gx_mask_scores(gx_algebra *algebra, gx_prim *scores, const gx_expr *is_visible);

/* Weights times values, in the type of the values. */
gx_prim *gx_lower_mix(gx_lowering *lowering, gx_prim *weights, gx_prim *values);

/* ---- Rotary position embedding ---- */

typedef struct gx_rotation {
    const gx_dim *pairs; /* of channels that turn; the rest are copied */
    bool is_interleaved;
    gx_prim *cosines; /* [positions, pairs or more]; [batch, tokens, pairs] without `positions` */
    gx_prim *sines;
    gx_prim *positions; /* integers that broadcast to [batch, tokens]; may be NULL */
} gx_rotation;

gx_prim *gx_lower_rotate(gx_lowering *lowering, gx_prim *heads, const gx_rotation *rotation);

/* Positions that count up from `start`, which broadcasts to [batch, 1]. */
gx_prim *gx_lower_count_from(gx_lowering *lowering, gx_prim *start, const gx_shape *heads);

#endif
