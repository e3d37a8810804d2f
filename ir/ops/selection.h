/* Auxiliary operators, for the device forms of those whose size depends on the data.
 *
 *   words, totals, count = Tally(x)
 *       has a bit in a uint32 for each element that is not 0, lowest first; the number of bits in
 *       the words up to and including each; and that of all, as int64 [1]
 *   Places(words, totals, count, shape)
 *       is NonZero of such an x with this shape
 *   order, is_new = Group<axis>(x)
 *       sorts the slices across the axis, stably, and tells which differ from the one before
 *   Suppress<center_point_box>(...)
 *       takes the inputs of NonMaxSuppression, and has the shape of the scores. For each class it
 *       lists the boxes that are kept, and then -1 */
#ifndef GX_IR_OPS_SELECTION_H
#define GX_IR_OPS_SELECTION_H

#include "ir/ops/lower.h"

#define GX_TALLY_BITS 32

extern const gx_op_family gx_ops_selection;
extern const gx_op_family gx_ops_suppression;

/* A search by halving along the last axis of `totals`, which never fall and end above `value`.
 * Gives how many are at most `value`, in their type. `row` is the other coordinates. */
const gx_expr *gx_lower_search(gx_lowering *lowering, gx_prim *totals, const gx_dim *const *row,
                               const gx_expr *value);

#endif
