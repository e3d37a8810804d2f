/* Linear quantisation, which the quantised operators share. */
#ifndef GX_IR_OPS_QUANTIZE_H
#define GX_IR_OPS_QUANTIZE_H

#include "ir/ops/lower.h"

/* The input holds codes of 8 bits, and `zero_point` has their type. */
gx_status gx_rule_codes(const gx_inference *inference, size_t input, size_t zero_point);

/* The code of `type` for a float that has been divided by its scale. `zero_point` may be NULL. */
const gx_expr *gx_encode(gx_algebra *algebra, gx_dtype type, const gx_expr *level,
                         const gx_expr *zero_point, bool saturates);

/* A code less its zero point, which may be NULL: int32 for an integer, else a float. */
const gx_expr *gx_level_of(gx_algebra *algebra, const gx_expr *code, const gx_expr *zero_point);

/* The only element of an input, or NULL if it is left out. */
const gx_expr *gx_lower_scalar_input(gx_lowering *lowering, size_t input);

/* uint8 codes for a whole tensor, with the scalars that fit its range. */
typedef struct gx_dynamic_codes {
    gx_prim *codes;
    gx_prim *scale;
    gx_prim *zero_point;
} gx_dynamic_codes;

gx_dynamic_codes gx_lower_dynamic_codes(gx_lowering *lowering, gx_prim *source);

#endif
