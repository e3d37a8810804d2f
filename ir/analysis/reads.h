/* Whether an expression reads memory, or needs a product's sum. */
#ifndef GX_IR_ANALYSIS_READS_H
#define GX_IR_ANALYSIS_READS_H

#include "ir/kernel.h"

gx_reads gx_reads_of(gx_algebra *algebra, const gx_expr *expr);
gx_reads gx_reads_of_dim(gx_algebra *algebra, const gx_dim *dim);

/* Whether `expr` may be computed before the kernel's inputs are ready. */
bool gx_reads_only_constants(gx_algebra *algebra, const gx_kernel *kernel, const gx_expr *expr);

#endif
