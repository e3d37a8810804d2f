/* Takes quantised data apart, whatever operator it came from, into small codes and what is the
 * same for a block of them. It serves expressions of loads and of reads alike. */
#ifndef GX_IR_ANALYSIS_QUANTISATION_H
#define GX_IR_ANALYSIS_QUANTISATION_H

#include "ir/operand.h"

gx_bounds gx_integer_bounds(const gx_expr *expr);

/* Whether `element` has the form of gx_quantisation, with blocks that run `along`. */
bool gx_quantisation_find(gx_algebra *algebra, const gx_expr *element, gx_axis along,
                          gx_quantisation *out);

/* *Shuffled* codes have 4 bits, and lie as tensor cores want them. Of each 32 along a line, word w
 * has the steps 2 w, 2 w + 8, 2 w + 16 and 2 w + 24 from its lowest bits up, and then their
 * successors. These give the 32-bit word of a step's code within its line, and the bit in that. */
const gx_dim *gx_shuffled_word(gx_algebra *algebra, const gx_dim *step);
const gx_dim *gx_shuffled_bit(gx_algebra *algebra, const gx_dim *step);

#endif
