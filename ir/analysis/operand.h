/* An operand of a matmul or of attention. */
#ifndef GX_IR_ANALYSIS_OPERAND_H
#define GX_IR_ANALYSIS_OPERAND_H

#include "ir/algebra/expr.h"

typedef struct gx_operand {
    const gx_expr *value; /* of one element; computing it is always right */
} gx_operand;

#endif
