/* The recurrence of linear attention. Each head of values has a state S of [key, value channels]:
 *     S = exp(decay) S;   S += k (rate (v - S' k))'  or, with no rate,  S += k v';   o = S' q */
#ifndef GX_IR_OPS_DELTA_RULE_H
#define GX_IR_OPS_DELTA_RULE_H

#include "ir/ops/heads.h"

/* All are by heads. One with fewer heads than another shares each among neighbours. */
typedef struct gx_delta_layer {
    gx_prim *queries;
    gx_prim *keys;
    gx_prim *values;
    gx_prim *past;        /* the state; this and the rest may be NULL */
    gx_prim *decay;       /* of one channel, or of the keys' */
    gx_prim *rate;        /* of one channel */
    bool is_state_turned; /* the last state is wanted as [batch, heads, value, key channels] */
} gx_delta_layer;

typedef struct gx_delta_results {
    gx_prim *outputs; /* times the node's scale */
    gx_prim *state;
    gx_prim *history; /* [batch, tokens, heads, key, value channels], if it is asked for */
} gx_delta_results;

/* The outputs are [batch, tokens, heads, channels]. They and the state have the types of the node's
 * first two outputs. */
gx_delta_results gx_lower_delta_rule(gx_lowering *lowering, const gx_delta_layer *layer,
                                     bool wants_history);

/* ---- What its forms share ---- */

/* Each gives the outputs by heads, and all results in the computing type of the queries. */

/* The form for long prompts, which needs one decay for each head: see delta_chunks.c. */
gx_delta_results gx_lower_delta_chunks(gx_lowering *lowering, const gx_delta_layer *layer);

const gx_dim *gx_delta_output_heads(gx_algebra *algebra, const gx_delta_layer *layer);

/* Which head of `source` serves `head` of `count`. */
const gx_dim *gx_shared_head(gx_algebra *algebra, const gx_prim *source, const gx_dim *head,
                             const gx_dim *count);

#endif
