/* Lets one model's graph use the nodes of another, so that one executor runs both. */
#ifndef GX_IR_REWRITE_ABSORB_H
#define GX_IR_REWRITE_ABSORB_H

#include "ir/graph.h"

/* Gives the nodes and values of `other` ids in `model`, which also takes over its files. Nobody
 * else may have seen either, and the arena of `model` is guarded. `other` can then only be freed,
 * and that after `model`. */
void gx_model_absorb(gx_model *model, gx_model *other);

#endif
