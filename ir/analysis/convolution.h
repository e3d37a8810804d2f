/* Finds a matmul whose left operand is a window that slides over an image with a stride of 1. */
#ifndef GX_IR_ANALYSIS_CONVOLUTION_H
#define GX_IR_ANALYSIS_CONVOLUTION_H

#include "ir/kernel.h"

/* NULL for any other. Of `pixel` it sets only `value` and `along`. It records no guard. */
gx_convolution *gx_convolution_find(gx_algebra *algebra, const gx_kernel *kernel);

#endif
