/* Finding the first few elements of each row, in order. */
#ifndef GX_IR_OPS_RANKING_H
#define GX_IR_OPS_RANKING_H

#include "ir/ops/lower.h"

/* The int64 places along the last axis of the `count` greatest or least elements. Ties go to the
 * earlier, and NaN is the greatest. */
gx_prim *gx_lower_best_places(gx_lowering *lowering, gx_prim *rows, const gx_dim *count,
                              bool descending);

#endif
