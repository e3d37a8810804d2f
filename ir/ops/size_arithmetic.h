/* Arithmetic on sizes: following short integer tensors through nodes without running them. */
#ifndef GX_IR_OPS_SIZE_ARITHMETIC_H
#define GX_IR_OPS_SIZE_ARITHMETIC_H

#include "ir/op.h"

/* Gives `elements` to the outputs of a node whose shape rule has passed, where it can. A node that
 * would fault or wrap around is left to run. */
void gx_fold_sizes(const gx_inference *inference);

#endif
