/* Makes quantising cheap in the kernels of an 8-bit model, whose epilogues may round each sum
 * several times over.
 *
 * - A code that is at once decoded again stays a float, and is rounded by two additions.
 * - Between a sum and its rounding, scales and biases become one multiply-add for each term. That
 *   moves a value no further than another order of the sum would. Other values keep their division.
 * - Scales and zero points are marked as uniform, so that layers can share a kernel. */
#include "ir/analysis/reads.h"
#include "ir/fusion/codes.h"

#include <math.h>

/* Adding this rounds a float32 below 2^22 to a whole number, halves to even. */
#define ROUNDER 0x1.8p23

#define MOST_TERMS 4
#define MOST_LEVELS 12

/* Folded with a few others, a scale within this factor of 1 neither overflows nor loses digits. */
#define USUAL_SCALE 0x1p40

typedef struct requantiser {
    gx_fusion *fusion;
    gx_algebra *algebra;
    gx_unit *unit;
    gx_survey survey; /* of the unit as it was */
    gx_table codes;   /* the rounding behind each that has been rewritten */
    gx_table levels;
} requantiser;

/* code = saturate(round(value) + zero) */
typedef struct rounding {
    const gx_expr *value;
    double zero;
} rounding;

/* offset + the sum of each term times its factor. The offset and the factors are constants. */
typedef struct linear_form {
    size_t count;
    const gx_expr *terms[MOST_TERMS];
    const gx_expr *factors[MOST_TERMS];
    const gx_expr *offset; /* NULL for none */
} linear_form;

static const gx_expr *uniform(gx_algebra *algebra, const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT ? gx_expr_unary(algebra, GX_EXPR_UNIFORM, expr) : expr;
}

static const gx_expr *with_real(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                double right) {
    return gx_expr_binary(algebra, op, left, gx_expr_real(algebra, GX_F32, right));
}

static const gx_expr *with_uniform(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                   double right) {
    return gx_expr_binary(algebra, op, left,
                          uniform(algebra, gx_expr_real(algebra, GX_F32, right)));
}

/* ---- Constants for each channel ---- */

static size_t list_axes(const requantiser *pass, const gx_expr *expr, gx_axis *out) {
    const gx_product *product = pass->unit->product;
    if (!product)
        return gx_unit_axes_in(pass->fusion, pass->unit, expr, out);
    size_t count = 0;
    for (size_t i = 0; i < product->axis_count; i++)
        if (gx_expr_uses(pass->algebra, expr, product->axes[i].index))
            out[count++] = product->axes[i];
    return count;
}

/* Whether the unit surely loads it at each of its own points, so that a table may too. */
static bool is_safe(const requantiser *pass, const gx_expr *load) {
    const gx_unit *unit = pass->unit;
    if (gx_unit_is_attention(unit) &&
        gx_expr_uses(pass->algebra, load, unit->product->attention.key.index))
        return false;
    for (size_t i = 0; i < pass->survey.uses.count; i++) {
        const gx_use *use = &pass->survey.uses.items[i];
        if (use->load == load && !use->is_guarded && !use->along && use->part >= GX_PART_SCORE)
            return true;
    }
    return false;
}

/* A number, or made of constants that move along at most one axis: the channels. */
static bool is_fixed(const requantiser *pass, const gx_expr *expr) {
    if (expr->op == GX_EXPR_CONSTANT)
        return expr->real == 0 ||
               (fabs(expr->real) > 1 / USUAL_SCALE && fabs(expr->real) < USUAL_SCALE);
    if (expr->op == GX_EXPR_UNIFORM)
        return is_fixed(pass, expr->operands[0]);
    gx_survey survey = gx_survey_expr(pass->fusion, expr);
    if (!gx_survey_is_constant(&survey) || survey.has_loops || survey.uses.count == 0 ||
        gx_reads_of(pass->algebra, expr).has_argument)
        return false;
    for (size_t i = 0; i < survey.uses.count; i++)
        if (!is_safe(pass, survey.uses.items[i].load))
            return false;
    gx_axis axes[GX_MAX_PRIM_RANK];
    size_t count = list_axes(pass, expr, axes);
    double entries = 1;
    for (size_t i = 0; i < count; i++)
        entries *=
            gx_dim_is_constant(axes[i].extent, NULL) ? (double)axes[i].extent->constant : INFINITY;
    return entries <= gx_typical_elements(pass->fusion, gx_loaded_unit(survey.uses.items[0].load));
}

static const gx_expr *mark_factors(void *context, const gx_expr *expr) {
    gx_algebra *algebra = context;
    if (expr->type != GX_F32 || expr->op < GX_EXPR_ADD || expr->op > GX_EXPR_DIV)
        return expr;
    return gx_expr_binary(algebra, expr->op, uniform(algebra, expr->operands[0]),
                          uniform(algebra, expr->operands[1]));
}

/* A fixed value as one number or one load. */
static const gx_expr *prepared(const requantiser *pass, const gx_expr *fixed) {
    if (fixed->op == GX_EXPR_CONSTANT || fixed->op == GX_EXPR_LOAD)
        return uniform(pass->algebra, fixed);
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_rewrite marking = {.replace = mark_factors, .context = pass->algebra};
    const gx_expr *load;
    gx_unit *table = gx_unit_outline(pass->fusion, gx_expr_rewrite(pass->algebra, fixed, &marking),
                                     axes, list_axes(pass, fixed, axes), &load);
    table->layout.is_chosen = table->is_constant = true;
    gx_unit_credit(table, pass->unit);
    return load;
}

/* ---- Linear forms ---- */

static const gx_expr *bare(const gx_expr *expr) {
    return expr->op == GX_EXPR_UNIFORM ? expr->operands[0] : expr;
}

/* Adds `expr` * `factor` to the form. False if that has no room. */
static bool add_terms(const requantiser *pass, linear_form *form, const gx_expr *expr,
                      const gx_expr *factor, int levels) {
    gx_algebra *algebra = pass->algebra;
    if (is_fixed(pass, expr)) {
        const gx_expr *part = gx_expr_binary(algebra, GX_EXPR_MUL, bare(expr), factor);
        form->offset =
            form->offset ? gx_expr_binary(algebra, GX_EXPR_ADD, form->offset, part) : part;
        return true;
    }
    const gx_expr *left = expr->operands[0];
    const gx_expr *right = expr->operands[1];
    bool is_open = levels-- > 0 && !gx_table_get_by_address(&pass->levels, expr);
    if (is_open && expr->op == GX_EXPR_ADD)
        return add_terms(pass, form, left, factor, levels) &&
               add_terms(pass, form, right, factor, levels);
    if (is_open && (expr->op == GX_EXPR_MUL || expr->op == GX_EXPR_DIV) && is_fixed(pass, right))
        return add_terms(pass, form, left, gx_expr_binary(algebra, expr->op, factor, bare(right)),
                         levels);
    if (is_open && expr->op == GX_EXPR_MUL && is_fixed(pass, left))
        return add_terms(pass, form, right,
                         gx_expr_binary(algebra, GX_EXPR_MUL, factor, bare(left)), levels);
    if (form->count == MOST_TERMS)
        return false;
    form->terms[form->count] = expr;
    form->factors[form->count++] = factor;
    return true;
}

static bool follows_sum(const requantiser *pass, const gx_expr *expr) {
    return gx_reads_of(pass->algebra, expr).has_argument ||
           (pass->unit->reduction.has_folds && gx_survey_expr(pass->fusion, expr).has_loops);
}

/* `value` / `scale`, which is about to be rounded to a code. */
static const gx_expr *quotient(const requantiser *pass, const gx_expr *value,
                               const gx_expr *scale) {
    gx_algebra *algebra = pass->algebra;
    linear_form form = {0};
    if (!follows_sum(pass, value) ||
        !add_terms(pass, &form, gx_expr_binary(algebra, GX_EXPR_DIV, value, scale),
                   gx_expr_real(algebra, GX_F32, 1), MOST_LEVELS))
        return gx_expr_binary(algebra, GX_EXPR_DIV, value, uniform(algebra, scale));
    const gx_expr *total = form.offset ? prepared(pass, form.offset) : NULL;
    for (size_t i = form.count; i-- > 0;) {
        const gx_expr *factor = prepared(pass, form.factors[i]);
        total = total ? gx_expr_multiply_add(algebra, form.terms[i], factor, total)
                      : gx_expr_binary(algebra, GX_EXPR_MUL, form.terms[i], factor);
    }
    return total;
}

/* ---- Codes and levels ---- */

/* A value too large for ROUNDER saturates whatever becomes of its last digits. */
static const gx_expr *encode(requantiser *pass, gx_dtype type, const gx_encoding *encoding) {
    gx_algebra *algebra = pass->algebra;
    const gx_expr *value = quotient(pass, encoding->value, encoding->scale);
    const gx_expr *code =
        gx_expr_binary(algebra, GX_EXPR_ADD, with_real(algebra, GX_EXPR_ADD, value, ROUNDER),
                       uniform(algebra, with_real(algebra, GX_EXPR_SUB, encoding->zero, ROUNDER)));
    code = with_real(algebra, GX_EXPR_MAX, code, gx_dtype_lowest(type));
    code =
        gx_expr_cast(algebra, type, with_real(algebra, GX_EXPR_MIN, code, gx_dtype_highest(type)));
    if (encoding->zero->op == GX_EXPR_CONSTANT) {
        const rounding made = {value, encoding->zero->real};
        gx_table_put_by_address(&pass->codes, pass->fusion->arena, code,
                                gx_arena_copy(pass->fusion->arena, &made, 1, sizeof made));
    }
    return code;
}

static const gx_expr *decode(requantiser *pass, gx_levels levels) {
    gx_algebra *algebra = pass->algebra;
    const rounding *made = gx_table_get_by_address(&pass->codes, levels.code);
    const gx_expr *level;
    if (made && levels.zero->op == GX_EXPR_CONSTANT) {
        gx_dtype type = levels.code->type;
        level = with_uniform(algebra, GX_EXPR_MAX, made->value, gx_dtype_lowest(type) - made->zero);
        level = with_uniform(algebra, GX_EXPR_MIN, level, gx_dtype_highest(type) - made->zero);
        level = with_real(algebra, GX_EXPR_SUB, with_real(algebra, GX_EXPR_ADD, level, ROUNDER),
                          ROUNDER - made->zero + (double)levels.zero->integer);
    } else {
        levels.zero = uniform(algebra, levels.zero);
        level = gx_expr_cast(algebra, GX_F32, gx_levels_unscaled(algebra, &levels));
    }
    gx_table_put_by_address(&pass->levels, pass->fusion->arena, level, pass);
    return level;
}

/* The division in narrow(clamp(value / scale + zero)), or NULL. */
static const gx_expr *float8_division(const gx_expr *code) {
    static const gx_expr_op wrappers[] = {GX_EXPR_MIN, GX_EXPR_MAX, GX_EXPR_ADD};
    if (code->op != GX_EXPR_NARROW || !gx_is_float8(code->stored))
        return NULL;
    const gx_expr *inside = code->operands[0];
    for (size_t i = 0; i < GX_COUNT(wrappers); i++)
        inside = inside->op == wrappers[i] ? inside->operands[0] : inside;
    return inside->op == GX_EXPR_DIV ? inside : NULL;
}

static bool is_level(const requantiser *pass, const gx_expr *expr) {
    return gx_table_get_by_address(&pass->levels, expr) || expr->op == GX_EXPR_ARGUMENT ||
           gx_is_float8(gx_code_type(expr)) ||
           (expr->op == GX_EXPR_CAST && expr->operands[0]->type == GX_I32);
}

static const gx_expr *requantise(void *context, const gx_expr *expr) {
    requantiser *pass = context;
    gx_algebra *algebra = pass->algebra;
    gx_encoding encoding;
    gx_levels levels;
    if (gx_encoding_find(algebra, expr, &encoding) && encoding.value->type == GX_F32)
        return encode(pass, expr->type, &encoding);
    if (expr->op == GX_EXPR_CAST && expr->type == GX_F32 && gx_levels_find(algebra, expr, &levels))
        return decode(pass, levels);
    const gx_expr *division = float8_division(expr);
    if (division)
        return gx_expr_replace(pass->fusion, expr, division,
                               quotient(pass, division->operands[0], division->operands[1]));
    if (expr->op == GX_EXPR_MUL && expr->type == GX_F32 && is_level(pass, expr->operands[0]))
        return gx_expr_binary(algebra, GX_EXPR_MUL, expr->operands[0],
                              uniform(algebra, expr->operands[1]));
    return expr;
}

static void requantise_unit(gx_fusion *fusion, gx_unit *unit) {
    requantiser pass = {fusion, fusion->algebra, unit, gx_survey_unit(fusion, unit)};
    const gx_rewrite rewrite = {.replace = requantise, .context = &pass};
    const gx_expr **parts = unit->parts;
    /* Tables must not take the last of a kernel's buffers. */
    if (unit->sources.count > fusion->policy->max_slots / 4)
        return;
    parts[GX_PART_BODY] = gx_expr_rewrite(fusion->algebra, parts[GX_PART_BODY], &rewrite);
    const gx_expr **weight = unit->product ? &unit->product->attention.weight : NULL;
    if (!weight || !*weight)
        return;
    *weight = gx_expr_rewrite(fusion->algebra, *weight, &rewrite);
    parts[GX_PART_SCORE] = parts[GX_PART_DENSE_SCORE] =
        gx_expr_rewrite(fusion->algebra, parts[GX_PART_SCORE], &rewrite);
}

void gx_fusion_requantise(gx_fusion *fusion) {
    size_t count = fusion->has_code_products ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if ((unit->product || unit->prim.kind == GX_PRIM_MAP) && !unit->in_place.state)
            requantise_unit(fusion, unit);
    }
}
