/* Splits float32 weights once, for a backend whose kernels would do so for every tile of rows: see
 * `corrections` in gx_matmul. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <math.h>

#define TF32_BITS 0xffffe000
#define DEPTH_ALIGNMENT 4
#define SHALLOW 32 /* is left to plain multiply-adds */
#define SPARE_SLOTS 8

/* With fewer rows, reading twice the bytes costs about what it saves. */
#define MANY_ROWS 1024

static const gx_expr *bfloat16_bits(gx_algebra *algebra, const gx_expr *value) {
    return gx_expr_bitcast(algebra, GX_U32, gx_expr_narrow(algebra, GX_BF16, value));
}

static const gx_expr *with_bits(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                int64_t right) {
    return gx_expr_binary(algebra, op, left, gx_expr_integer(algebra, GX_U32, right));
}

static const gx_expr *correction_of(gx_algebra *algebra, const gx_expr *weight) {
    const gx_expr *high = gx_expr_bitcast(
        algebra, GX_F32,
        with_bits(algebra, GX_EXPR_AND, gx_expr_bitcast(algebra, GX_U32, weight), TF32_BITS));
    const gx_expr *low = bfloat16_bits(algebra, gx_expr_binary(algebra, GX_EXPR_SUB, weight, high));
    const gx_expr *whole = gx_expr_binary(algebra, GX_EXPR_MAX, weight,
                                          gx_expr_real(algebra, GX_F32, gx_dtype_lowest(GX_BF16)));
    whole = gx_expr_binary(algebra, GX_EXPR_MIN, whole,
                           gx_expr_real(algebra, GX_F32, gx_dtype_highest(GX_BF16)));
    const gx_expr *is_finite =
        gx_expr_binary(algebra, GX_EXPR_LESS, gx_expr_unary(algebra, GX_EXPR_ABS, weight),
                       gx_expr_real(algebra, GX_F32, INFINITY));
    return gx_expr_select(algebra, is_finite,
                          gx_expr_binary(algebra, GX_EXPR_OR, bfloat16_bits(algebra, whole),
                                         with_bits(algebra, GX_EXPR_SHIFT_RIGHT, low, 16)),
                          gx_expr_integer(algebra, GX_U32, 0));
}

void gx_prepare_corrections(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    const gx_product *product = unit->product;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    gx_axis axes[] = {product->axes[GX_ROLE_COLUMN], product->depth[0]};
    int64_t depth = axes[1].extent->constant;
    double bytes = (double)axes[0].extent->constant * (double)depth * sizeof(float);
    if (fusion->correction_bytes + bytes > (double)fusion->policy->correction_bytes ||
        gx_product_operand_type(fusion, product) != GX_F32 || unit->is_constant ||
        depth % DEPTH_ALIGNMENT != 0 || depth <= SHALLOW ||
        gx_expr_uses(algebra, right, product->axes[GX_ROLE_BATCH].index) ||
        unit->sources.count + SPARE_SLOTS > fusion->policy->max_slots ||
        !gx_dim_is_large(algebra, product->axes[GX_ROLE_ROW].extent, MANY_ROWS))
        return;
    fusion->correction_bytes += bytes;
    gx_unit_credit(gx_unit_outline(fusion, correction_of(algebra, right), axes, GX_COUNT(axes),
                                   &unit->parts[GX_PART_CORRECTIONS]),
                   product->origin);
}
