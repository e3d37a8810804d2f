/* Sums of products: what matmuls, convolutions, Einsum and attention are built from. */
#ifndef GX_IR_OPS_PRODUCT_H
#define GX_IR_OPS_PRODUCT_H

#include "ir/ops/lower.h"

/* Begin a product, add the axes that it sums over, and end it with its two operands. */
gx_prim *gx_product_begin(gx_lowering *lowering, gx_dtype type, size_t rank,
                          const gx_dim *const *shape);
const gx_dim *gx_product_depth(gx_lowering *lowering, gx_prim *product, const gx_dim *extent);

/* The role of each axis follows from the operands that use it. */
void gx_product_end(gx_lowering *lowering, gx_prim *product, const gx_expr *left,
                    const gx_expr *right, gx_dtype operand_type);

/* For a product too thin to fill a tile: makes it a map with one fold. */
void gx_product_end_as_map(gx_lowering *lowering, gx_prim *product, const gx_expr *left,
                           const gx_expr *right, gx_dtype operand_type);

/* The shape of NumPy's matmul of two inputs, after the transpositions that the node's attributes
 * ask for: `transA`, `transB`, `transBatchA` and `transBatchB`. */
gx_status gx_rule_matmul(const gx_inference *inference, size_t left, size_t right, gx_shape *out);

/* That matmul of two primitives of one type, summed in `type`, in the shape of output 0. */
gx_prim *gx_lower_matmul(gx_lowering *lowering, gx_dtype type, gx_prim *left, gx_prim *right);

#endif
