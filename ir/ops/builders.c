/* Short names for arithmetic on expressions, and the activations that operators share. */
#include "ir/ops/lower.h"

#include <math.h>

gx_dtype gx_real_type(gx_dtype type) {
    return type == GX_F32 || gx_dtype_bits(type) <= 16 ? GX_F32 : GX_F64;
}

const gx_expr *gx_like(gx_algebra *algebra, const gx_expr *like, double value) {
    if (gx_dtype_is_float(like->type))
        return gx_expr_real(algebra, like->type, value);
    return gx_expr_integer(algebra, like->type, gx_element_integer(GX_F64, &value, 0));
}

const gx_expr *gx_first_element(gx_algebra *algebra, const gx_tensor *tensor) {
    if (gx_dtype_is_float(tensor->type))
        return gx_expr_real(algebra, tensor->type, gx_element_real(tensor->type, tensor->data, 0));
    return gx_expr_integer(algebra, tensor->type,
                           gx_element_integer(tensor->type, tensor->data, 0));
}

const gx_expr *gx_add(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_ADD, left, right);
}

const gx_expr *gx_sub(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_SUB, left, right);
}

const gx_expr *gx_mul(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_MUL, left, right);
}

const gx_expr *gx_div(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_DIV, left, right);
}

const gx_expr *gx_minimum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_MIN, left, right);
}

const gx_expr *gx_maximum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_MAX, left, right);
}

const gx_expr *gx_equal(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_EQUAL, left, right);
}

const gx_expr *gx_less(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_LESS, left, right);
}

const gx_expr *gx_less_equal(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_LESS_EQUAL, left, right);
}

const gx_expr *gx_and(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_AND, left, right);
}

const gx_expr *gx_or(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(algebra, GX_EXPR_OR, left, right);
}

const gx_expr *gx_not(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_NOT, operand);
}

const gx_expr *gx_neg(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_NEG, operand);
}

const gx_expr *gx_abs(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_ABS, operand);
}

const gx_expr *gx_exp(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_EXP, operand);
}

const gx_expr *gx_log(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_LOG, operand);
}

const gx_expr *gx_sqrt(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_SQRT, operand);
}

const gx_expr *gx_tanh(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_unary(algebra, GX_EXPR_TANH, operand);
}

const gx_expr *gx_affine(gx_algebra *algebra, const gx_expr *operand, double scale, double offset) {
    if (scale != 1)
        operand = gx_mul(algebra, operand, gx_like(algebra, operand, scale));
    if (offset != 0)
        operand = gx_add(algebra, operand, gx_like(algebra, operand, offset));
    return operand;
}

const gx_expr *gx_clamp(gx_algebra *algebra, const gx_expr *operand, double low, double high) {
    const gx_expr *raised = gx_maximum(algebra, operand, gx_like(algebra, operand, low));
    return gx_minimum(algebra, raised, gx_like(algebra, operand, high));
}

const gx_expr *gx_relu(gx_algebra *algebra, const gx_expr *operand) {
    return gx_maximum(algebra, operand, gx_like(algebra, operand, 0));
}

/* exp(-|x|), which cannot overflow. */
static const gx_expr *decay(gx_algebra *algebra, const gx_expr *operand) {
    return gx_exp(algebra, gx_neg(algebra, gx_abs(algebra, operand)));
}

const gx_expr *gx_sigmoid(gx_algebra *algebra, const gx_expr *operand) {
    const gx_expr *small = decay(algebra, operand);
    const gx_expr *is_negative = gx_less(algebra, operand, gx_like(algebra, operand, 0));
    const gx_expr *numerator =
        gx_expr_select(algebra, is_negative, small, gx_like(algebra, operand, 1));
    return gx_div(algebra, numerator, gx_affine(algebra, small, 1, 1));
}

const gx_expr *gx_softplus(gx_algebra *algebra, const gx_expr *operand) {
    return gx_add(algebra, gx_relu(algebra, operand),
                  gx_expr_unary(algebra, GX_EXPR_LOG1P, decay(algebra, operand)));
}

const gx_expr *gx_gelu(gx_algebra *algebra, const gx_expr *operand) {
    const gx_expr *spread =
        gx_expr_unary(algebra, GX_EXPR_ERF, gx_affine(algebra, operand, M_SQRT1_2, 0));
    return gx_mul(algebra, operand, gx_affine(algebra, spread, 0.5, 0.5));
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u. */
const gx_expr *gx_gelu_tanh(gx_algebra *algebra, const gx_expr *operand) {
    const double scale = 2 * sqrt(M_2_PI);
    const gx_expr *slope =
        gx_affine(algebra, gx_mul(algebra, operand, operand), 0.044715 * scale, scale);
    return gx_mul(algebra, operand, gx_sigmoid(algebra, gx_mul(algebra, operand, slope)));
}
