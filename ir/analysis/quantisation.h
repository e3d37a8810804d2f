/* Takes quantised data apart, whatever operator it came from, into small codes and what is the
 * same for a block of them. It serves expressions of loads and of reads alike. */
#ifndef GX_IR_ANALYSIS_QUANTISATION_H
#define GX_IR_ANALYSIS_QUANTISATION_H

#include "ir/operand.h"

gx_bounds gx_integer_bounds(const gx_expr *expr);

/* Whether `element` has the form of gx_quantisation, with blocks that run `along`. */
bool gx_quantisation_find(gx_algebra *algebra, const gx_expr *element, gx_axis along,
                          gx_quantisation *out);

#endif
