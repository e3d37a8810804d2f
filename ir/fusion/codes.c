/* Takes quantised weights apart, whatever the operator that they came from, into small codes and
 * what is the same for a block of them. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <math.h>

#define BOOK_LENGTH 16

static gx_bounds bounds_of_type(gx_dtype type) {
    return (gx_bounds){gx_dtype_lowest(type), gx_dtype_highest(type)};
}

/* As if the result could not wrap. */
static gx_bounds bounds_of_operation(const gx_expr *expr) {
    const gx_expr *const *operands = expr->operands;
    if (expr->op == GX_EXPR_CONSTANT)
        return (gx_bounds){(double)expr->integer, (double)expr->integer};
    if (expr->op == GX_EXPR_LOAD)
        return bounds_of_type(expr->prim->type);
    if (expr->op == GX_EXPR_CAST && !gx_dtype_is_float(operands[0]->type))
        return gx_integer_bounds(operands[0]);
    if (expr->op == GX_EXPR_AND && operands[1]->op == GX_EXPR_CONSTANT && operands[1]->integer >= 0)
        return (gx_bounds){0, (double)operands[1]->integer};
    if (expr->op == GX_EXPR_SUB) {
        gx_bounds left = gx_integer_bounds(operands[0]);
        gx_bounds right = gx_integer_bounds(operands[1]);
        return (gx_bounds){left.low - right.high, left.high - right.low};
    }
    if (expr->op == GX_EXPR_BRANCH && operands[2]->op == GX_EXPR_CONSTANT) {
        gx_bounds then = gx_integer_bounds(operands[1]);
        double otherwise = (double)operands[2]->integer;
        return (gx_bounds){fmin(then.low, otherwise), fmax(then.high, otherwise)};
    }
    return bounds_of_type(expr->type);
}

gx_bounds gx_integer_bounds(const gx_expr *expr) {
    gx_bounds found = bounds_of_operation(expr);
    gx_bounds whole = bounds_of_type(expr->type);
    return found.low >= whole.low && found.high <= whole.high ? found : whole;
}

typedef struct analysis {
    gx_algebra *algebra;
    const gx_dim *depth;
    const gx_dim *in_blocks; /* the depth as a block and a step within it */
    const gx_dim *within;
    gx_coded *out;
} analysis;

static bool is_steady(const analysis *look, const gx_expr *expr) {
    return !gx_expr_uses(
        look->algebra, gx_expr_at(look->algebra, expr, look->depth, look->in_blocks), look->within);
}

static bool take_code(const analysis *look, const gx_expr *expr) {
    gx_algebra *algebra = look->algebra;
    if (!gx_dtype_is_integer(expr->type))
        return false;
    gx_bounds bounds = gx_integer_bounds(expr);
    if (bounds.high - bounds.low > UINT8_MAX || fabs(bounds.low) > UINT8_MAX)
        return false;
    look->out->bits = bounds.high - bounds.low < BOOK_LENGTH ? 4 : 8;
    look->out->zero = -bounds.low;
    look->out->code = gx_expr_binary(algebra, GX_EXPR_SUB, gx_expr_cast(algebra, GX_I32, expr),
                                     gx_expr_integer(algebra, GX_I32, (int64_t)bounds.low));
    return true;
}

static bool take_codebook(const analysis *look, const gx_expr *load) {
    if (load->prim->type != GX_F32 || load->prim->rank != 1 ||
        !gx_dim_is(load->prim->shape[0], BOOK_LENGTH) || load->coordinates[0]->term_count != 1)
        return false;
    const gx_atom *atom = load->coordinates[0]->terms[0].factors[0];
    if (atom->kind != GX_ATOM_DATA || gx_atom_dim(atom) != load->coordinates[0])
        return false;
    look->out->bits = 4;
    look->out->codebook = load->prim;
    look->out->code = gx_expr_cast(look->algebra, GX_I32, atom->data);
    return true;
}

static void apply(const analysis *look, gx_expr_op op, const gx_expr *operand) {
    gx_algebra *algebra = look->algebra;
    gx_coded *out = look->out;
    operand = gx_expr_cast(algebra, GX_F32, operand);
    bool is_unscaled = out->scale == gx_expr_real(algebra, GX_F32, 1);
    if (op == GX_EXPR_MUL) {
        out->scale = gx_expr_binary(algebra, op, out->scale, operand);
        out->offset = out->offset ? gx_expr_binary(algebra, op, out->offset, operand) : NULL;
    } else if (is_unscaled && operand->op == GX_EXPR_CONSTANT && fabs(operand->real) <= UINT8_MAX) {
        out->zero += op == GX_EXPR_SUB ? operand->real : -operand->real;
    } else {
        const gx_expr *so_far = out->offset ? out->offset : gx_expr_real(algebra, GX_F32, 0);
        out->offset = gx_expr_binary(algebra, op, so_far, operand);
    }
}

/* Only sums that cannot wrap are taken apart. */
static bool take_apart(const analysis *look, const gx_expr *expr) {
    gx_expr_op op = expr->op;
    if (op == GX_EXPR_CAST && expr->type == GX_F32 && gx_dtype_is_integer(expr->operands[0]->type))
        return take_apart(look, expr->operands[0]);
    if (op == GX_EXPR_LOAD && expr->type == GX_F32)
        return take_codebook(look, expr);
    bool is_exact =
        expr->type == GX_F32 || (expr->type == GX_I32 && gx_integer_bounds(expr).high < INT16_MAX);
    if (!is_exact || (op != GX_EXPR_MUL && op != GX_EXPR_ADD && op != GX_EXPR_SUB))
        return take_code(look, expr);
    size_t steady = op == GX_EXPR_SUB || is_steady(look, expr->operands[1]);
    if (!is_steady(look, expr->operands[steady]) || !take_apart(look, expr->operands[1 - steady]))
        return false;
    apply(look, op, expr->operands[steady]);
    return true;
}

bool gx_weights_as_codes(gx_algebra *algebra, const gx_expr *weight, gx_axis depth, int64_t block,
                         gx_coded *out) {
    const gx_dim *size = gx_dim_constant(algebra, block);
    gx_axis blocks = gx_axis_new(algebra, gx_dim_ceil_div(algebra, depth.extent, size));
    gx_axis within = gx_axis_new(algebra, gx_dim_min(algebra, size, depth.extent));
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_mul(algebra, blocks.index, size), within.index);
    *out = (gx_coded){.scale = gx_expr_real(algebra, GX_F32, 1)};
    return take_apart(&(analysis){algebra, depth.index, position, within.index, out}, weight);
}
