/* What Dropout's lowering and its routine share. */
#ifndef GX_IR_OPS_RANDOM_H
#define GX_IR_OPS_RANDOM_H

#include "ir/op.h"

/* The share of elements that the node drops: 0 unless it is training. */
double gx_dropped_share(gx_algebra *algebra, const gx_node *node, const gx_fact *const *inputs);

#endif
