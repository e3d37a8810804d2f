/* Linear quantisation to 8 bits, as expressions have it. A *level* is a code less its zero point.
 */
#ifndef GX_IR_ANALYSIS_LEVELS_H
#define GX_IR_ANALYSIS_LEVELS_H

#include "ir/algebra/expr.h"

/* mask ? (code - zero) * scale : 0 */
typedef struct gx_levels {
    const gx_expr *mask;  /* the constant true for none */
    const gx_expr *code;  /* a uint8 or an int8 */
    const gx_expr *zero;  /* an int32 within the range of the code's type */
    const gx_expr *scale; /* a float32; NULL where the whole is an int32 */
} gx_levels;

bool gx_levels_find(gx_algebra *algebra, const gx_expr *expr, gx_levels *out);

/* The int32 that they are without their scale. */
const gx_expr *gx_levels_unscaled(gx_algebra *algebra, const gx_levels *levels);

/* The code, with the zero point where it is masked. */
const gx_expr *gx_levels_padded(gx_algebra *algebra, const gx_levels *levels);

/* saturate(round(value / scale) + zero), all of float32 */
typedef struct gx_encoding {
    const gx_expr *value;
    const gx_expr *scale;
    const gx_expr *zero;
} gx_encoding;

bool gx_encoding_find(gx_algebra *algebra, const gx_expr *code, gx_encoding *out);

static inline bool gx_is_byte(gx_dtype type) {
    return type == GX_U8 || type == GX_I8;
}

#endif
