/* Operators that only composites use, for what ONNX cannot say. No file can name them.
 *
 *     Require<complaint>(x, condition)  is x, and refuses the node unless the condition holds
 *     Widen(x)                          is x in a type of its kind with at least 32 bits */
#ifndef GX_IR_OPS_AUXILIARY_H
#define GX_IR_OPS_AUXILIARY_H

#include "ir/op.h"

#define GX_AUXILIARY_DOMAIN "graphexec.auxiliary"

extern const gx_op_family gx_ops_auxiliary;

/* Among these, and those of selection.h and random.h. */
const gx_op *gx_auxiliary_find(const gx_node *node);

#endif
