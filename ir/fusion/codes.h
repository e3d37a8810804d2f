/* What the passes on 8-bit codes share: bytes.c, codes.c, rounded_attention.c and requantise.c. */
#ifndef GX_IR_FUSION_CODES_H
#define GX_IR_FUSION_CODES_H

#include "base/dtype.h"
#include "ir/analysis/levels.h"
#include "ir/fusion/passes.h"

static inline bool gx_is_float8(gx_dtype type) {
    return type == GX_F8E4M3FN || type == GX_F8E4M3FNUZ || type == GX_F8E5M2 ||
           type == GX_F8E5M2FNUZ;
}

/* The type that a value was loaded from or rounded to, or else its own. */
static inline gx_dtype gx_code_type(const gx_expr *code) {
    if (code->op == GX_EXPR_LOAD)
        return code->prim->type;
    return code->op == GX_EXPR_NARROW ? code->stored : code->type;
}

static inline bool gx_unit_is_matmul(const gx_unit *unit) {
    return unit->product && !gx_unit_is_attention(unit);
}

static inline const gx_expr *gx_expr_uniform(gx_algebra *algebra, const gx_expr *value,
                                             int64_t number) {
    return gx_expr_binary(algebra, GX_EXPR_UNIFORM, value,
                          gx_expr_integer(algebra, GX_I32, number));
}

/* Whether any unit holds 8-bit integers or floats. A model without is spared the surveys. */
bool gx_fusion_has_codes(const gx_fusion *fusion);

/* As gx_levels_find(), but the code may also be a float of 8 bits, with a float32 zero of 0. */
bool gx_codes_find(gx_fusion *fusion, const gx_expr *expr, gx_levels *out);

/* The same for what a product's operand dequantises, if that is a plain load. */
bool gx_operand_codes(gx_fusion *fusion, const gx_expr *operand, gx_levels *out);

/* Makes a matmul a map that scales the sums of levels. Returns the matmul that is to make those,
 * which still needs its operands; or NULL, with nothing changed, if no such sums would do. */
gx_unit *gx_product_take_scales(gx_fusion *fusion, gx_unit *unit, const gx_levels *left,
                                const gx_levels *right);

/* Makes attention of a matmul whose left operand is a softmax that has been quantised. */
void gx_try_rounded_attention(gx_fusion *fusion, gx_unit *unit);

/* The same for any function of the load `softmax`, which the `passed` maps compute. Says whether it
 * did. The caller sets the attention's `weight`. */
bool gx_try_attention_on(gx_fusion *fusion, gx_unit *unit, const gx_expr *softmax, gx_units passed);

#endif
