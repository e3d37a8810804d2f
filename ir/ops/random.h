/* What the host's loops and the device forms share with the random operators.
 *
 * The auxiliary operator Key<seed>() gives the uint32 [2] of one run: see ir/draws.h. Each random
 * operator has an auxiliary twin of its name, which takes that as one more input. */
#ifndef GX_IR_OPS_RANDOM_H
#define GX_IR_OPS_RANDOM_H

#include "ir/op.h"

/* The share of its elements that a Dropout node drops; 0 unless it is training. */
double gx_dropped_share(gx_algebra *algebra, const gx_node *node, const gx_fact *const *inputs);

/* The shape rule of any of them. */
gx_status gx_infer_draws(const gx_inference *inference);

extern const gx_op_family gx_ops_keyed_draws;

#endif
