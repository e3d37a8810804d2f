/* Which experts each token goes to, and how tokens are grouped by expert. All of it is computed on
 * the device, and no size depends on it. */
#ifndef GX_IR_OPS_ROUTING_H
#define GX_IR_OPS_ROUTING_H

#include "ir/ops/lower.h"

/* Both are [tokens, k], the best first. */
typedef struct gx_choices {
    gx_prim *experts; /* int64 */
    gx_prim *weights;
    bool are_weights_short; /* each is computed from the chosen experts alone */
} gx_choices;

/* Chooses by `logits`, [tokens, experts], and the node's attributes. `given_weights` has the same
 * shape and takes the place of their softmax; it may be NULL. */
gx_choices gx_lower_choices(gx_lowering *lowering, gx_prim *logits, gx_prim *given_weights);

/* Each choice gets a row in a group, all of whose rows have one expert. */
typedef struct gx_groups {
    gx_prim *rows;    /* [groups, rows, channels]: the tokens; unused rows hold any of them */
    gx_prim *experts; /* int64 [groups] */
    gx_prim *counts;  /* int32 [groups]: the rows in use, which come first; NULL for all */
    gx_prim *ends;   /* int32 [experts]: its last element counts the groups in use; with `counts` */
    gx_prim *places; /* int32 [tokens, k]: each choice's row, counted through all groups */
} gx_groups;

/* `tokens` is [tokens, channels]. */
gx_groups gx_lower_groups(gx_lowering *lowering, gx_prim *tokens, gx_prim *chosen,
                          int64_t expert_count);

#endif
