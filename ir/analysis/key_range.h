/* Finds the keys that a causal, sliding, banded or padding mask leaves for each query, so that
 * attention can skip the others. */
#ifndef GX_IR_ANALYSIS_KEY_RANGE_H
#define GX_IR_ANALYSIS_KEY_RANGE_H

#include "ir/kernel.h"

/* `score` has argument 0 as query times key. Positions in a mask are taken not to wrap, and scores
 * before masking to be below 1e30 in size. */
gx_key_range gx_key_range_find(gx_algebra *algebra, const gx_expr *score, gx_axis key);

gx_key_range gx_key_range_all(gx_algebra *algebra, gx_axis key);

#endif
