/* Finds what the operands of a matmul or of attention are: see ir/operand.h. */
#ifndef GX_IR_ANALYSIS_OPERAND_H
#define GX_IR_ANALYSIS_OPERAND_H

#include "ir/kernel.h"

/* Fills in each operand from its `value`. The kernel's expressions
 * and slots must be final. It records no guard. */
void gx_kernel_describe(gx_algebra *algebra, gx_kernel *kernel);

/* Whether `expr` is condition ? operand 1 : 0. */
bool gx_expr_is_masked(const gx_expr *expr);

/* Whether it is condition ? a code : its zero point, and that may not be 0. */
bool gx_expr_is_padded(const gx_expr *expr);

/* How many of a line's elements one element of the operand's `read` holds. */
int64_t gx_operand_per_read(const gx_operand *operand);

/* Whether each run of a line, from `length` * `run` on, lies side by side in `read`, is aligned to
 * its own size, and has one mask. */
bool gx_operand_lies_in_runs(gx_algebra *algebra, const gx_operand *operand, const gx_dim *run,
                             int64_t length);

#endif
