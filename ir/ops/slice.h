/* What a Slice node takes, for its shape rule, its lowering and the folding of sizes. */
#ifndef GX_IR_OPS_SLICE_H
#define GX_IR_OPS_SLICE_H

#include "ir/ops/rules.h"

/* Along each axis of the input: `shape.dims` elements, from `start`, `step` apart. */
typedef struct gx_slice {
    gx_shape shape;
    const gx_dim *start[GX_MAX_RANK];
    int64_t step[GX_MAX_RANK];
} gx_slice;

gx_status gx_slice_read(const gx_inference *inference, gx_slice *out);

#endif
