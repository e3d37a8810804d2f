/* Rules that make an operation simpler and keep every bit of its result. */
#include "base/dtype.h"
#include "ir/algebra/internal.h"

#include <math.h>

/* Larger constants stay out of indices, which a device may hold in 32 bits. */
#define INDEX_CONSTANT_LIMIT (1 << 20)

static bool is_constant(const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT;
}

static bool is_number(const gx_expr *expr, int value) {
    if (!is_constant(expr))
        return false;
    if (gx_dtype_is_float(expr->type))
        return expr->real == value && (value != 0 || !signbit(expr->real));
    return expr->integer == value;
}

static const gx_expr *truth(gx_algebra *algebra, bool value) {
    return gx_expr_integer(algebra, GX_BOOL, value);
}

/* ---- One operand ---- */

static const gx_expr *fold_real_unary(gx_algebra *algebra, gx_expr_op op, const gx_expr *operand) {
    switch (op) {
    case GX_EXPR_NEG:
        return gx_expr_real(algebra, operand->type, -operand->real);
    case GX_EXPR_ABS:
        return gx_expr_real(algebra, operand->type, fabs(operand->real));
    case GX_EXPR_FLOOR:
        return gx_expr_real(algebra, operand->type, floor(operand->real));
    case GX_EXPR_CEIL:
        return gx_expr_real(algebra, operand->type, ceil(operand->real));
    case GX_EXPR_SQRT:
        return gx_expr_real(algebra, operand->type, sqrt(operand->real));
    case GX_EXPR_IS_NAN:
        return truth(algebra, isnan(operand->real));
    default:
        return NULL;
    }
}

const gx_expr *gx_simplify_unary(gx_algebra *algebra, gx_expr_op op, const gx_expr *operand) {
    if ((op == GX_EXPR_NOT || op == GX_EXPR_NEG) && operand->op == op)
        return operand->operands[0];
    if (op == GX_EXPR_NOT && operand->op == GX_EXPR_NOT_NEGATIVE)
        return gx_expr_not_negative(algebra, gx_dim_affine(algebra, operand->dim, -1, -1));
    if (gx_dtype_is_float(operand->type))
        return is_constant(operand) ? fold_real_unary(algebra, op, operand) : NULL;
    if (op == GX_EXPR_IS_NAN)
        return truth(algebra, false);
    if (is_constant(operand) && op == GX_EXPR_NOT)
        return gx_expr_integer(algebra, operand->type,
                               operand->type == GX_BOOL ? !operand->integer : ~operand->integer);
    if (is_constant(operand) && op == GX_EXPR_NEG)
        return gx_expr_integer(algebra, operand->type, (int64_t)(0 - (uint64_t)operand->integer));
    return NULL;
}

/* ---- Two operands ---- */

/* Computing in double and rounding again gives the same float for each of these. */
static const gx_expr *fold_reals(gx_algebra *algebra, gx_expr_op op, gx_dtype type, double left,
                                 double right) {
    switch (op) {
    case GX_EXPR_ADD:
        return gx_expr_real(algebra, type, left + right);
    case GX_EXPR_SUB:
        return gx_expr_real(algebra, type, left - right);
    case GX_EXPR_MUL:
        return gx_expr_real(algebra, type, left * right);
    case GX_EXPR_DIV:
        return gx_expr_real(algebra, type, left / right);
    case GX_EXPR_EQUAL:
        return truth(algebra, left == right);
    case GX_EXPR_LESS:
        return truth(algebra, left < right);
    case GX_EXPR_LESS_EQUAL:
        return truth(algebra, left <= right);
    default:
        return NULL;
    }
}

static const gx_expr *fold_integers(gx_algebra *algebra, gx_expr_op op, gx_dtype type, int64_t left,
                                    int64_t right) {
    uint64_t left_bits = (uint64_t)left;
    uint64_t right_bits = (uint64_t)right;
    bool less = type == GX_U64 ? left_bits < right_bits : left < right;
    switch (op) {
    case GX_EXPR_ADD:
        return gx_expr_integer(algebra, type, (int64_t)(left_bits + right_bits));
    case GX_EXPR_SUB:
        return gx_expr_integer(algebra, type, (int64_t)(left_bits - right_bits));
    case GX_EXPR_MUL:
        return gx_expr_integer(algebra, type, (int64_t)(left_bits * right_bits));
    case GX_EXPR_MIN:
    case GX_EXPR_MAX:
        return gx_expr_integer(algebra, type, less == (op == GX_EXPR_MIN) ? left : right);
    case GX_EXPR_AND:
        return gx_expr_integer(algebra, type, left & right);
    case GX_EXPR_OR:
        return gx_expr_integer(algebra, type, left | right);
    case GX_EXPR_XOR:
        return gx_expr_integer(algebra, type, left ^ right);
    case GX_EXPR_EQUAL:
        return truth(algebra, left == right);
    case GX_EXPR_LESS:
        return truth(algebra, less);
    case GX_EXPR_LESS_EQUAL:
        return truth(algebra, less || left == right);
    default:
        return NULL;
    }
}

static const gx_dim *as_index(gx_algebra *algebra, const gx_expr *expr) {
    if (expr->type != GX_I64)
        return NULL;
    if (is_constant(expr) && expr->integer > -INDEX_CONSTANT_LIMIT &&
        expr->integer < INDEX_CONSTANT_LIMIT)
        return gx_dim_constant(algebra, expr->integer);
    return expr->op == GX_EXPR_INDEX ? expr->dim : NULL;
}

/* Arithmetic on positions, such as a Range's, joins the algebra, where ranges can settle it. */
static const gx_expr *fold_indices(gx_algebra *algebra, gx_expr_op op, const gx_dim *left,
                                   const gx_dim *right) {
    switch (op) {
    case GX_EXPR_ADD:
    case GX_EXPR_SUB:
        if (left->term_count > 0 && right->term_count > 0 && left->is_size == right->is_size)
            return NULL;
        return gx_expr_index(algebra, GX_I64,
                             gx_poly_add(algebra, left, right, op == GX_EXPR_ADD ? 1 : -1));
    case GX_EXPR_MIN:
        return gx_expr_index(algebra, GX_I64, gx_dim_min(algebra, left, right));
    case GX_EXPR_MAX:
        return gx_expr_index(algebra, GX_I64, gx_dim_max(algebra, left, right));
    case GX_EXPR_LESS:
        return gx_expr_index_less(algebra, left, right);
    case GX_EXPR_LESS_EQUAL:
        return gx_expr_index_less(algebra, left, gx_dim_affine(algebra, right, 1, 1));
    default:
        return NULL;
    }
}

/* `other` combined with `constant` by an operation whose operands may change places. */
static const gx_expr *fold_neutral(gx_expr_op op, const gx_expr *other, const gx_expr *constant) {
    if (op == GX_EXPR_MUL && is_number(constant, 1))
        return other;
    if (op == GX_EXPR_ADD && is_number(constant, 0) && !gx_dtype_is_float(other->type))
        return other;
    if (other->type == GX_BOOL && is_constant(constant) && (op == GX_EXPR_AND || op == GX_EXPR_OR))
        return constant->integer == (op == GX_EXPR_AND) ? other : constant;
    return NULL;
}

const gx_expr *gx_simplify_binary(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                  const gx_expr *right) {
    if (is_constant(left) && is_constant(right))
        return gx_dtype_is_float(left->type)
                   ? fold_reals(algebra, op, left->type, left->real, right->real)
                   : fold_integers(algebra, op, left->type, left->integer, right->integer);
    if ((op == GX_EXPR_SUB && is_number(right, 0)) || (op == GX_EXPR_DIV && is_number(right, 1)))
        return left;
    if ((op == GX_EXPR_AND || op == GX_EXPR_OR) && left == right)
        return left;
    if (op == GX_EXPR_POW && is_number(right, 2))
        return gx_expr_binary(algebra, GX_EXPR_MUL, left, left);
    const gx_expr *simpler = fold_neutral(op, left, right);
    if (!simpler)
        simpler = fold_neutral(op, right, left);
    if (simpler)
        return simpler;
    const gx_dim *left_index = as_index(algebra, left);
    const gx_dim *right_index = as_index(algebra, right);
    if (!left_index || !right_index)
        return NULL;
    bool attempt = gx_attempt_begin(algebra);
    simpler = fold_indices(algebra, op, left_index, right_index);
    return gx_attempt_end(algebra, attempt) ? simpler : NULL;
}

/* ---- Conversions ---- */

static const gx_expr *fold_cast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    if (!gx_dtype_is_float(operand->type)) {
        uint64_t bits = (uint64_t)operand->integer;
        if (operand->type == GX_U64 && gx_dtype_is_float(type))
            return gx_expr_real(algebra, type, type == GX_F32 ? (double)(float)bits : (double)bits);
        return gx_expr_integer(algebra, type, operand->integer);
    }
    if (gx_dtype_is_float(type))
        return gx_expr_real(algebra, type, operand->real);
    if (type == GX_BOOL)
        return truth(algebra, operand->real != 0);
    return gx_expr_integer(algebra, type, gx_element_integer(GX_F64, &operand->real, 0));
}

const gx_expr *gx_simplify_cast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    if (operand->type == type)
        return operand;
    if (is_constant(operand))
        return fold_cast(algebra, type, operand);
    if (operand->op == GX_EXPR_INDEX && operand->type == GX_I64 && gx_dtype_is_float(type))
        return gx_expr_index(algebra, type, operand->dim);
    if (operand->op == GX_EXPR_CAST && operand->operands[0]->type == GX_BOOL)
        return gx_expr_cast(algebra, type, operand->operands[0]);
    return NULL;
}

const gx_expr *gx_simplify_narrow(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    if (operand->type == type)
        return operand;
    if ((operand->op == GX_EXPR_READ || operand->op == GX_EXPR_NARROW) && operand->stored == type)
        return operand;
    if (!is_constant(operand))
        return NULL;
    int64_t element = 0;
    gx_element_set_real(type, &element, 0,
                        gx_dtype_is_float(type) ? operand->real : (double)operand->integer);
    return gx_expr_real(algebra, type, gx_element_real(type, &element, 0));
}
