/* Average pooling, for its float and quantised forms. */
#ifndef GX_IR_OPS_POOL_H
#define GX_IR_OPS_POOL_H

#include "ir/ops/window.h"

/* The means of the windows over [batch, channels, spatial...], in the image's computing type. */
gx_prim *gx_lower_average_pool(gx_lowering *lowering, const gx_window *window, gx_prim *image);

#endif
