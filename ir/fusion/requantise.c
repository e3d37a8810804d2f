/* Makes quantising cheap in the kernels of an 8-bit model, whose epilogues may round each sum
 * several times over.
 *
 * - A code that is at once decoded again stays a float, and is rounded by two additions.
 * - Between a sum and its rounding, scales and biases become one multiply-add for each term. That
 *   moves a value no further than another order of the sum would. Other values keep their division.
 * - That multiply-add also takes the zero point and the clamp, unless the scale is a power of two,
 *   where values often lie exactly half way between two codes.
 * - A stored code that is a costly function of one level, as after Gelu, is looked up in a table.
 * - Scales and zero points are marked as uniform, so that layers can share a kernel. */
#include "ir/analysis/reads.h"
#include "ir/fusion/codes.h"

#include <math.h>

/* Adding this rounds a float32 below 2^22 to a whole number, halves to even. */
#define ROUNDER 0x1.8p23

#define CODE_COUNT 256
#define LEAST_TABLE_COST 16 /* in additions */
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
    gx_table levels;  /* the gx_bounds of each that has been rewritten */
    int64_t uniform_count;
} requantiser;

/* offset + the sum of each term times its factor. The offset and the factors are constants. */
typedef struct linear_form {
    size_t count;
    const gx_expr *terms[MOST_TERMS];
    const gx_expr *factors[MOST_TERMS];
    const gx_expr *offset; /* NULL for none */
} linear_form;

/* code = saturate(round(value) + zero) */
typedef struct rounding {
    const gx_expr *value;
    double zero;
    linear_form form; /* of the value; with no terms where ties must be kept */
} rounding;

static const gx_expr *uniform(requantiser *pass, const gx_expr *expr) {
    if (expr->op != GX_EXPR_CONSTANT)
        return expr;
    return gx_expr_uniform(pass->algebra, expr, ++pass->uniform_count);
}

static const gx_expr *with_real(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                double right) {
    return gx_expr_binary(algebra, op, left, gx_expr_real(algebra, GX_F32, right));
}

static const gx_expr *uniform_real(requantiser *pass, double value) {
    return uniform(pass, gx_expr_real(pass->algebra, GX_F32, value));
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
    requantiser *pass = context;
    if (expr->type != GX_F32 || expr->op < GX_EXPR_ADD || expr->op > GX_EXPR_DIV)
        return expr;
    const gx_expr *left = uniform(pass, expr->operands[0]);
    return gx_expr_binary(pass->algebra, expr->op, left, uniform(pass, expr->operands[1]));
}

/* A fixed value as one number or one load. */
static const gx_expr *prepared(requantiser *pass, const gx_expr *fixed) {
    if (fixed->op == GX_EXPR_CONSTANT || fixed->op == GX_EXPR_LOAD)
        return uniform(pass, fixed);
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_rewrite marking = {.replace = mark_factors, .context = pass};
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

/* (the form + `shift`) / `divisor` */
static const gx_expr *compute(requantiser *pass, const linear_form *form, const gx_expr *shift,
                              double divisor) {
    gx_algebra *algebra = pass->algebra;
    const gx_expr *total = shift && form->offset
                               ? gx_expr_binary(algebra, GX_EXPR_ADD, form->offset, shift)
                           : shift ? shift
                                   : form->offset;
    total = total ? prepared(pass, with_real(algebra, GX_EXPR_DIV, total, divisor)) : NULL;
    for (size_t i = form->count; i-- > 0;) {
        const gx_expr *factor =
            prepared(pass, with_real(algebra, GX_EXPR_DIV, form->factors[i], divisor));
        total = total ? gx_expr_multiply_add(algebra, form->terms[i], factor, total)
                      : gx_expr_binary(algebra, GX_EXPR_MUL, form->terms[i], factor);
    }
    return total;
}

/* `value` / `scale`, which is about to be rounded to a code. It has no form if it must be exact. */
static const gx_expr *quotient(requantiser *pass, const gx_expr *value, const gx_expr *scale,
                               linear_form *form) {
    gx_algebra *algebra = pass->algebra;
    *form = (linear_form){0};
    if (follows_sum(pass, value) &&
        add_terms(pass, form, gx_expr_binary(algebra, GX_EXPR_DIV, value, scale),
                  gx_expr_real(algebra, GX_F32, 1), MOST_LEVELS))
        return compute(pass, form, NULL, 1);
    *form = (linear_form){0};
    return gx_expr_binary(algebra, GX_EXPR_DIV, value, uniform(pass, scale));
}

/* ---- Codes and levels ---- */

static bool may_lose_ties(const gx_encoding *encoding) {
    int exponent = 0;
    return encoding->scale->op == GX_EXPR_CONSTANT && encoding->zero->op == GX_EXPR_CONSTANT &&
           frexp(encoding->scale->real, &exponent) != 0.5;
}

/* A value too large for ROUNDER saturates whatever becomes of its last digits. */
static const gx_expr *encode(requantiser *pass, gx_dtype type, const gx_encoding *encoding) {
    gx_algebra *algebra = pass->algebra;
    rounding *made = GX_NEW(pass->fusion->arena, rounding);
    made->value = quotient(pass, encoding->value, encoding->scale, &made->form);
    made->form.count = may_lose_ties(encoding) ? made->form.count : 0;
    const gx_expr *code =
        made->form.count > 0
            ? gx_expr_unary(algebra, GX_EXPR_ROUND, compute(pass, &made->form, encoding->zero, 1))
            : gx_expr_binary(
                  algebra, GX_EXPR_ADD, with_real(algebra, GX_EXPR_ADD, made->value, ROUNDER),
                  uniform(pass, with_real(algebra, GX_EXPR_SUB, encoding->zero, ROUNDER)));
    code = with_real(algebra, GX_EXPR_MAX, code, gx_dtype_lowest(type));
    code =
        gx_expr_cast(algebra, type, with_real(algebra, GX_EXPR_MIN, code, gx_dtype_highest(type)));
    if (encoding->zero->op == GX_EXPR_CONSTANT) {
        made->zero = encoding->zero->real;
        gx_table_put_by_address(&pass->codes, pass->fusion->arena, code, made);
    }
    return code;
}

/* Whether the form is a level that rounds to itself, as where a scale has absorbed a factor. */
static bool keeps_level(const requantiser *pass, const linear_form *form, gx_bounds range) {
    const gx_bounds *own =
        form->count == 1 ? gx_table_get_by_address(&pass->levels, form->terms[0]) : NULL;
    return own && !form->offset && form->factors[0]->op == GX_EXPR_CONSTANT &&
           fabs(form->factors[0]->real - 1) < 0.25 / UINT8_MAX && own->low >= range.low &&
           own->high <= range.high;
}

/* The rounded value within `range`, plus ROUNDER. */
static const gx_expr *round_within(requantiser *pass, const rounding *made, gx_bounds range) {
    gx_algebra *algebra = pass->algebra;
    if (made->form.count == 0) {
        const gx_expr *value =
            gx_expr_binary(algebra, GX_EXPR_MAX, made->value, uniform_real(pass, range.low));
        value = gx_expr_binary(algebra, GX_EXPR_MIN, value, uniform_real(pass, range.high));
        return with_real(algebra, GX_EXPR_ADD, value, ROUNDER);
    }
    const gx_expr *share = gx_expr_unary(
        algebra, GX_EXPR_SATURATE,
        compute(pass, &made->form, gx_expr_real(algebra, GX_F32, -range.low), UINT8_MAX));
    return gx_expr_multiply_add(algebra, share, gx_expr_real(algebra, GX_F32, UINT8_MAX),
                                uniform_real(pass, ROUNDER + range.low));
}

static const gx_expr *decode(requantiser *pass, gx_levels levels) {
    gx_algebra *algebra = pass->algebra;
    gx_bounds *range = GX_NEW(pass->fusion->arena, gx_bounds);
    *range = (gx_bounds){-UINT8_MAX, UINT8_MAX};
    const rounding *made = gx_table_get_by_address(&pass->codes, levels.code);
    const gx_expr *level;
    if (made && levels.zero->op == GX_EXPR_CONSTANT && (double)levels.zero->integer == made->zero) {
        gx_dtype type = levels.code->type;
        *range =
            (gx_bounds){gx_dtype_lowest(type) - made->zero, gx_dtype_highest(type) - made->zero};
        if (keeps_level(pass, &made->form, *range))
            return made->form.terms[0];
        level = with_real(algebra, GX_EXPR_SUB, round_within(pass, made, *range), ROUNDER);
    } else {
        levels.zero = uniform(pass, levels.zero);
        level = gx_expr_cast(algebra, GX_F32, gx_levels_unscaled(algebra, &levels));
    }
    gx_table_put_by_address(&pass->levels, pass->fusion->arena, level, range);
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

/* Whether it is a level that SATURATE has made, times a usual scale. */
static bool is_saturated(const requantiser *pass, const gx_expr *expr) {
    if (expr->op != GX_EXPR_MUL || bare(expr->operands[1])->op != GX_EXPR_CONSTANT ||
        !is_fixed(pass, expr->operands[1]))
        return false;
    const gx_expr *level = expr->operands[0];
    return level->op == GX_EXPR_SUB && level->operands[0]->op == GX_EXPR_MULTIPLY_ADD &&
           level->operands[0]->operands[0]->op == GX_EXPR_SATURATE;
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
    linear_form form;
    if (division)
        return gx_expr_replace(pass->fusion, expr, division,
                               quotient(pass, division->operands[0], division->operands[1], &form));
    if (expr->op == GX_EXPR_MUL && expr->type == GX_F32 && is_level(pass, expr->operands[0]))
        return gx_expr_binary(algebra, GX_EXPR_MUL, expr->operands[0],
                              uniform(pass, expr->operands[1]));
    return expr->op == GX_EXPR_IS_NAN && is_saturated(pass, expr->operands[0])
               ? gx_expr_integer(algebra, GX_BOOL, false)
               : expr;
}

/* ---- Tables ---- */

typedef struct table_search {
    requantiser *pass;
    const gx_expr *code;
    const gx_expr *load;
} table_search;

/* The lowest byte of level + ROUNDER is the level modulo 256. */
static void try_table(void *context, const gx_expr *level) {
    table_search *search = context;
    gx_fusion *fusion = search->pass->fusion;
    gx_algebra *algebra = fusion->algebra;
    const gx_bounds *range = gx_table_get_by_address(&search->pass->levels, level);
    if (search->load || !range || level->op != GX_EXPR_SUB)
        return;
    gx_axis entry = gx_axis_new(algebra, gx_dim_constant(algebra, CODE_COUNT));
    const gx_expr *last = gx_expr_integer(algebra, GX_I32, CODE_COUNT - 1);
    const gx_expr *low = uniform(search->pass, gx_expr_real(algebra, GX_I32, range->low));
    const gx_expr *own =
        gx_expr_binary(algebra, GX_EXPR_SUB, gx_expr_index(algebra, GX_I32, entry.index), low);
    own =
        gx_expr_binary(algebra, GX_EXPR_ADD, gx_expr_binary(algebra, GX_EXPR_AND, own, last), low);
    const gx_expr *code =
        gx_expr_replace(fusion, search->code, level, gx_expr_cast(algebra, GX_F32, own));
    gx_survey survey = gx_survey_expr(fusion, code);
    gx_axis axes[GX_MAX_PRIM_RANK];
    if (survey.uses.count > 0 || !gx_survey_is_constant(&survey) ||
        survey.cost < LEAST_TABLE_COST || gx_reads_of(algebra, code).has_argument ||
        list_axes(search->pass, code, axes) > 0)
        return;
    const gx_expr *unused;
    gx_unit *table = gx_unit_outline(fusion, code, &entry, 1, &unused);
    gx_unit_credit(table, search->pass->unit);
    const gx_expr *byte = gx_expr_binary(
        algebra, GX_EXPR_AND, gx_expr_bitcast(algebra, GX_I32, level->operands[0]), last);
    const gx_dim *place =
        gx_dim_from_data(algebra, gx_expr_cast(algebra, GX_I64, byte), entry.extent);
    search->load = gx_unit_load(fusion, table, &place);
}

/* Levels are met from the innermost on, so the table takes as much as it can. */
static const gx_expr *look_up(requantiser *pass, const gx_expr *code) {
    table_search search = {pass, code};
    if (pass->unit->product && gx_is_byte(code->type))
        gx_expr_visit(pass->algebra, code, try_table, &search);
    return search.load ? search.load : code;
}

static void requantise_unit(gx_fusion *fusion, gx_unit *unit) {
    requantiser pass = {fusion, fusion->algebra, unit, gx_survey_unit(fusion, unit)};
    const gx_rewrite rewrite = {.replace = requantise, .context = &pass};
    const gx_expr **parts = unit->parts;
    /* Tables must not take the last of a kernel's buffers. */
    if (unit->sources.count > fusion->policy->max_slots / 4)
        return;
    parts[GX_PART_BODY] =
        look_up(&pass, gx_expr_rewrite(fusion->algebra, parts[GX_PART_BODY], &rewrite));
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
