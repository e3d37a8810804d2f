/* What is known of a gather's or a scatter's indices before any run. */
#ifndef GX_IR_OPS_KNOWN_INDICES_H
#define GX_IR_OPS_KNOWN_INDICES_H

#include "ir/prim.h"

/* The index that `load` gives, if it is surely from 0 to `extent` - 1, as constant or clipped ones
 * may be; else NULL. A constant that counts in even steps becomes a formula, and is not read. */
const gx_dim *gx_index_needing_no_check(gx_algebra *algebra, const gx_expr *load,
                                        const gx_dim *extent);

#endif
