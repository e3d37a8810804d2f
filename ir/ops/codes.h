/* Reading codes that are packed into bytes, and the numbers that they stand for. */
#ifndef GX_IR_OPS_CODES_H
#define GX_IR_OPS_CODES_H

#include "ir/ops/lower.h"

/* A code of up to 8 bits as an int32. The last coordinate counts codes, from a row's lowest bit. */
const gx_expr *gx_load_code(gx_lowering *lowering, gx_prim *bytes, const gx_dim *const *at,
                            int64_t bits);

/* The uint8 that holds `code` at 8 / `bits` neighbouring values of `place`: those of byte `byte`.
 */
const gx_expr *gx_pack_codes(gx_algebra *algebra, const gx_expr *code, const gx_dim *place,
                             const gx_dim *byte, int64_t bits);

/* A float32 table of what each bit pattern means in a float type of 4 or 8 bits. */
gx_prim *gx_lower_minifloat_table(gx_lowering *lowering, gx_dtype type);
const gx_expr *gx_look_up_code(gx_algebra *algebra, gx_prim *table, const gx_expr *code);

#endif
