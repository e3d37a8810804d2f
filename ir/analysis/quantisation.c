#include "ir/analysis/quantisation.h"

#include "base/checked.h"
#include "base/codebooks.h"
#include "base/dtype.h"
#include "ir/prim.h"

#include <math.h>

#define LEAST_BLOCK 16
#define GREATEST_BLOCK 256
#define INT32_BITS 32

/* ---- Bounds ---- */

static bool is_access(const gx_expr *expr) {
    return expr->op == GX_EXPR_LOAD || expr->op == GX_EXPR_READ;
}

static gx_dtype stored_type(const gx_expr *access) {
    return access->op == GX_EXPR_LOAD ? access->prim->type : access->stored;
}

static gx_bounds bounds_of_type(gx_dtype type) {
    return (gx_bounds){gx_dtype_lowest(type), gx_dtype_highest(type)};
}

static bool is_within(gx_bounds inner, gx_bounds outer) {
    return inner.low >= outer.low && inner.high <= outer.high;
}

/* The right operand of `op` if that is a constant and not negative; else -1. */
static int64_t constant_of(const gx_expr *expr, gx_expr_op op) {
    bool has_one = expr->op == op && expr->operands[1]->op == GX_EXPR_CONSTANT;
    return has_one ? gx_max(expr->operands[1]->integer, -1) : -1;
}

/* As if the result could not wrap. */
static gx_bounds bounds_of_operation(const gx_expr *expr) {
    const gx_expr *const *operands = expr->operands;
    int64_t shift = constant_of(expr, GX_EXPR_SHIFT_RIGHT);
    if (expr->op == GX_EXPR_CONSTANT)
        return (gx_bounds){(double)expr->integer, (double)expr->integer};
    if (is_access(expr))
        return bounds_of_type(stored_type(expr));
    if (expr->op == GX_EXPR_CAST && !gx_dtype_is_float(operands[0]->type))
        return gx_integer_bounds(operands[0]);
    if (constant_of(expr, GX_EXPR_AND) >= 0)
        return (gx_bounds){0, (double)operands[1]->integer};
    if (expr->type == GX_I32 && shift >= 0 && shift < INT32_BITS) {
        gx_bounds shifted = gx_integer_bounds(operands[0]);
        return (gx_bounds){floor(ldexp(shifted.low, (int)-shift)),
                           floor(ldexp(shifted.high, (int)-shift))};
    }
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
    return is_within(found, whole) ? found : whole;
}

/* ---- Codes ---- */

typedef struct analysis {
    gx_algebra *algebra;
    gx_axis along;
    gx_quantisation *out;
} analysis;

static const gx_expr *skip_widening(const gx_expr *expr) {
    while (expr->op == GX_EXPR_CAST && (expr->type == GX_I32 || expr->type == GX_I64) &&
           gx_dtype_is_integer(expr->operands[0]->type) &&
           gx_dtype_bits(expr->operands[0]->type) <= INT32_BITS)
        expr = expr->operands[0];
    return expr;
}

/* Whether `shift` is `first`, `first` + `step` and so on, over each `count` codes of a line. */
static bool shifts_by(const analysis *look, const gx_expr *shift, int64_t count, int64_t first,
                      int64_t step) {
    gx_algebra *algebra = look->algebra;
    gx_axis element = gx_axis_new(
        algebra, gx_dim_ceil_div(algebra, look->along.extent, gx_dim_constant(algebra, count)));
    for (int64_t i = 0; i < count; i++) {
        const gx_dim *at = gx_dim_affine(algebra, element.index, count, i);
        if (gx_expr_at(algebra, shift, look->along.index, at) !=
            gx_expr_integer(algebra, shift->type, first + i * step))
            return false;
    }
    return true;
}

/* The digit of `number` that counts in `weight`s up to `base`, times `scale`. */
static const gx_dim *digit(gx_algebra *algebra, const gx_dim *number, int64_t weight, int64_t base,
                           int64_t scale) {
    const gx_dim *quotient = gx_dim_div(algebra, number, gx_dim_constant(algebra, weight));
    return gx_dim_affine(algebra, gx_dim_mod(algebra, quotient, gx_dim_constant(algebra, base)),
                         scale, 0);
}

const gx_dim *gx_shuffled_word(gx_algebra *algebra, const gx_dim *step) {
    const gx_dim *run = gx_dim_div(algebra, step, gx_dim_constant(algebra, 32));
    return gx_dim_add(algebra, gx_dim_affine(algebra, run, 4, 0), digit(algebra, step, 2, 4, 1));
}

const gx_dim *gx_shuffled_bit(gx_algebra *algebra, const gx_dim *step) {
    return gx_dim_add(algebra, digit(algebra, step, 8, 4, 4), digit(algebra, step, 1, 2, 16));
}

/* An unsigned code is (element >> shift) & mask, and a signed one (element << shift) >> rest. */
static gx_packing packing_of(const analysis *look, const gx_expr *code, int64_t bits) {
    code = skip_widening(code);
    if (is_access(code))
        return (int64_t)gx_dtype_bits(stored_type(code)) == bits ? GX_PACKING_LOW_FIRST
                                                                 : GX_PACKING_OTHER;
    bool is_signed =
        code->type == GX_I32 && constant_of(code, GX_EXPR_SHIFT_RIGHT) == INT32_BITS - bits;
    if (!is_signed && constant_of(code, GX_EXPR_AND) != (1 << bits) - 1)
        return GX_PACKING_OTHER;
    const gx_expr *shifted = code->operands[0];
    if (shifted->op != (is_signed ? GX_EXPR_SHIFT_LEFT : GX_EXPR_SHIFT_RIGHT) ||
        !is_access(skip_widening(shifted->operands[0])))
        return GX_PACKING_OTHER;
    int64_t count = (int64_t)gx_dtype_bits(stored_type(skip_widening(shifted->operands[0]))) / bits;
    int64_t lowest = is_signed ? INT32_BITS - bits : 0;
    int64_t step = is_signed ? -bits : bits;
    if (count == 0)
        return GX_PACKING_OTHER;
    if (!is_signed && bits == 4 && count == 8 &&
        shifted->operands[1] ==
            gx_expr_index(look->algebra, GX_I32, gx_shuffled_bit(look->algebra, look->along.index)))
        return GX_PACKING_SHUFFLED;
    if (shifts_by(look, shifted->operands[1], count, lowest, step))
        return GX_PACKING_LOW_FIRST;
    return shifts_by(look, shifted->operands[1], count, lowest + (count - 1) * step, -step)
               ? GX_PACKING_HIGH_FIRST
               : GX_PACKING_OTHER;
}

static bool take_code(const analysis *look, const gx_expr *code, gx_bounds bounds) {
    if (bounds.high - bounds.low > UINT8_MAX || fabs(bounds.low) > UINT8_MAX)
        return false;
    look->out->code = code;
    look->out->bounds = bounds;
    look->out->bits = bounds.high - bounds.low < GX_CODEBOOK_SIZE ? 4 : 8;
    if (bounds.high - bounds.low < 4 && packing_of(look, code, 2) != GX_PACKING_OTHER)
        look->out->bits = 2;
    look->out->packing = packing_of(look, code, look->out->bits);
    return true;
}

static bool take_codebook(const analysis *look, const gx_expr *entry) {
    bool is_load = entry->op == GX_EXPR_LOAD;
    if (stored_type(entry) != GX_F32 ||
        (is_load &&
         (entry->prim->rank != 1 || !gx_dim_is(entry->prim->shape[0], GX_CODEBOOK_SIZE))))
        return false;
    const gx_dim *index = is_load ? entry->coordinates[0] : entry->dim;
    const gx_atom *atom = index->term_count == 1 ? index->terms[0].factors[0] : NULL;
    if (!atom || atom->kind != GX_ATOM_DATA || gx_atom_dim(atom) != index ||
        !gx_dim_is(atom->left, GX_CODEBOOK_SIZE))
        return false;
    look->out->codebook = entry;
    return take_code(look, atom->data, (gx_bounds){0, GX_CODEBOOK_SIZE - 1});
}

/* ---- Terms ---- */

/* The longest block over which `term` stays the same; 0 for none. */
static int64_t block_of(const analysis *look, const gx_expr *term) {
    gx_algebra *algebra = look->algebra;
    gx_axis along = look->along;
    if (!gx_expr_uses(algebra, term, along.index))
        return GX_WHOLE_LINE;
    for (int64_t block = GREATEST_BLOCK; block >= LEAST_BLOCK; block /= 2) {
        const gx_dim *size = gx_dim_constant(algebra, block);
        gx_axis blocks = gx_axis_new(algebra, gx_dim_ceil_div(algebra, along.extent, size));
        gx_axis within = gx_axis_new(algebra, gx_dim_min(algebra, size, along.extent));
        const gx_dim *position =
            gx_dim_add(algebra, gx_dim_mul(algebra, blocks.index, size), within.index);
        if (!gx_expr_uses(algebra, gx_expr_at(algebra, term, along.index, position), within.index))
            return block;
    }
    return 0;
}

static const gx_expr *plus(gx_algebra *algebra, const gx_expr *sum, const gx_expr *term,
                           bool subtracts) {
    if (!sum)
        return subtracts ? gx_expr_unary(algebra, GX_EXPR_NEG, term) : term;
    return gx_expr_binary(algebra, subtracts ? GX_EXPR_SUB : GX_EXPR_ADD, sum, term);
}

static void apply(const analysis *look, gx_expr_op op, const gx_expr *term) {
    gx_algebra *algebra = look->algebra;
    gx_quantisation *out = look->out;
    term = gx_expr_cast(algebra, GX_F32, term);
    if (op == GX_EXPR_MUL) {
        out->scale = gx_expr_binary(algebra, op, out->scale, term);
        out->offset = out->offset ? gx_expr_binary(algebra, op, out->offset, term) : NULL;
    } else if (out->scale == gx_expr_real(algebra, GX_F32, 1)) {
        out->zero = plus(algebra, out->zero, term, op == GX_EXPR_ADD);
    } else {
        out->offset = plus(algebra, out->offset, term, op == GX_EXPR_SUB);
    }
}

/* Only sums that cannot wrap are taken apart. */
static bool take_apart(const analysis *look, const gx_expr *expr) {
    gx_expr_op op = expr->op;
    if (op == GX_EXPR_CAST && expr->type == GX_F32 && gx_dtype_is_integer(expr->operands[0]->type))
        return take_apart(look, expr->operands[0]);
    if (is_access(expr) && expr->type == GX_F32)
        return take_codebook(look, expr);
    bool is_exact =
        expr->type == GX_F32 || (expr->type == GX_I32 && gx_integer_bounds(expr).high < INT16_MAX);
    if (!is_exact || (op != GX_EXPR_MUL && op != GX_EXPR_ADD && op != GX_EXPR_SUB))
        return gx_dtype_is_integer(expr->type) && take_code(look, expr, gx_integer_bounds(expr));
    size_t term = 1;
    int64_t block = block_of(look, expr->operands[term]);
    if (block == 0 && op != GX_EXPR_SUB) {
        term = 0;
        block = block_of(look, expr->operands[term]);
    }
    if (block == 0 || !take_apart(look, expr->operands[1 - term]))
        return false;
    look->out->block = gx_min(look->out->block, block);
    apply(look, op, expr->operands[term]);
    return true;
}

static bool is_code(const gx_expr *number, gx_bounds bounds) {
    if (number->op == GX_EXPR_CONSTANT)
        return number->real == floor(number->real) &&
               is_within((gx_bounds){number->real, number->real}, bounds);
    return number->op == GX_EXPR_CAST && gx_dtype_is_integer(number->operands[0]->type) &&
           is_within(gx_integer_bounds(number->operands[0]), bounds);
}

bool gx_quantisation_find(gx_algebra *algebra, const gx_expr *element, gx_axis along,
                          gx_quantisation *out) {
    *out = (gx_quantisation){.scale = gx_expr_real(algebra, GX_F32, 1), .block = GX_WHOLE_LINE};
    if (!take_apart(&(analysis){algebra, along, out}, element))
        return false;
    out->has_code_zero = !out->zero || is_code(out->zero, out->bounds);
    out->scale_type = is_access(out->scale) ? stored_type(out->scale) : GX_F32;
    return true;
}
