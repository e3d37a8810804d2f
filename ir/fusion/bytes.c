/* Keeps 8-bit models in 8 bits. A sum of dequantised terms becomes an exact sum of their levels,
 * which is scaled once, and maps dequantise what they load themselves. Only codes then reach
 * memory, whether the file has QDQ pairs or operators on codes. */
#include "ir/fusion/codes.h"

/* The most products of two levels whose sum surely fits an int32, and a float32's digits. */
#define MOST_TERMS (INT32_MAX / (UINT8_MAX * UINT8_MAX))
#define MOST_FLOAT_TERMS ((1 << 24) / (UINT8_MAX * UINT8_MAX))

/* A longer fold is no window. */
#define MOST_TAPS 128

typedef struct converter {
    gx_fusion *fusion;
    gx_algebra *algebra;
    gx_unit *unit;
} converter;

static bool is_map(const gx_expr *load) {
    return load && load->op == GX_EXPR_LOAD && load->prim->kind == GX_PRIM_MAP &&
           !gx_loaded_unit(load)->in_place.state;
}

/* What a load, perhaps masked, dequantises. */
static bool find_levels(const converter *pass, const gx_expr *operand, gx_levels *out) {
    const gx_expr *load = gx_operand_load(operand);
    if (!is_map(load))
        return false;
    operand = gx_expr_replace(pass->fusion, operand, load, gx_load_expand(pass->fusion, load));
    return gx_levels_find(pass->algebra, operand, out) && out->code->op == GX_EXPR_LOAD;
}

static void absorb_operand(const converter *pass, const gx_expr *operand) {
    gx_unit_absorb(pass->fusion, pass->unit, gx_loaded_unit(gx_operand_load(operand)));
}

/* Whether the scale and the zero point stay the same along `axis`. A mask may keep their loads
 * from being safe, so under one they must be single values. */
static bool is_steady(const converter *pass, const gx_levels *levels, gx_axis axis) {
    const gx_expr *terms[] = {levels->zero, levels->scale ? levels->scale : levels->zero};
    for (size_t i = 0; i < GX_COUNT(terms); i++)
        if (gx_expr_uses(pass->algebra, terms[i], axis.index) ||
            (levels->mask->op != GX_EXPR_CONSTANT && !gx_expr_is_single(pass->fusion, terms[i])))
            return false;
    return true;
}

static bool is_constant(const converter *pass, const gx_expr *expr) {
    gx_survey survey = gx_survey_expr(pass->fusion, expr);
    return gx_survey_is_constant(&survey);
}

static const gx_expr *scaled(gx_algebra *algebra, const gx_expr *sum, const gx_expr *scale) {
    return gx_expr_binary(algebra, GX_EXPR_MUL, gx_expr_cast(algebra, GX_F32, sum), scale);
}

/* ---- Matmuls and convolutions ---- */

/* The unit becomes a map, which is to finish the sums that a new one makes in `type`. */
static gx_unit *split_off_sums(const converter *pass, gx_dtype type) {
    gx_unit *unit = pass->unit;
    gx_unit *sums = gx_unit_new(pass->fusion, type, unit->prim.rank, unit->prim.shape);
    sums->prim.kind = GX_PRIM_MATMUL;
    sums->product = unit->product;
    sums->product->operand_type = type;
    sums->product->origin = sums;
    sums->parts[GX_PART_BODY] = gx_expr_argument(pass->algebra, type, 0);
    gx_unit_credit(sums, unit);
    unit->prim.kind = GX_PRIM_MAP;
    unit->product = NULL;
    unit->parts[GX_PART_LEFT] = unit->parts[GX_PART_RIGHT] = NULL;
    unit->parts[GX_PART_BODY] = gx_unit_load(pass->fusion, sums, unit->prim.index);
    return sums;
}

static bool has_at_most(const converter *pass, int64_t terms) {
    const gx_product *product = pass->unit->product;
    gx_digits depth = gx_axes_digits(pass->fusion, product->depth, product->depth_count);
    return gx_dim_at_most(pass->algebra, gx_dim_product(pass->algebra, depth.extents, depth.count),
                          terms);
}

/* No layout suits two operands that both come from data as well as that of floats does. */
static void multiply_as_floats(const converter *pass) {
    gx_unit *unit = pass->unit;
    const gx_expr *operands[] = {unit->parts[GX_PART_LEFT], unit->parts[GX_PART_RIGHT]};
    gx_unit *sums = split_off_sums(pass, GX_F32);
    sums->parts[GX_PART_LEFT] = gx_expr_cast(pass->algebra, GX_F32, operands[0]);
    sums->parts[GX_PART_RIGHT] = gx_expr_cast(pass->algebra, GX_F32, operands[1]);
    unit->parts[GX_PART_BODY] = gx_expr_cast(pass->algebra, GX_I32, unit->parts[GX_PART_BODY]);
}

gx_unit *gx_product_take_scales(gx_fusion *fusion, gx_unit *unit, const gx_levels *left,
                                const gx_levels *right) {
    const converter pass = {fusion, fusion->algebra, unit};
    bool are_integers = gx_is_byte(left->code->type);
    for (size_t i = 0; i < unit->product->depth_count; i++)
        if (!is_steady(&pass, left, unit->product->depth[i]) ||
            !is_steady(&pass, right, unit->product->depth[i]))
            return NULL;
    if (left->scale && are_integers && !has_at_most(&pass, MOST_TERMS))
        return NULL;
    absorb_operand(&pass, unit->parts[GX_PART_LEFT]);
    absorb_operand(&pass, unit->parts[GX_PART_RIGHT]);
    if (!left->scale)
        return unit;
    gx_unit *sums = split_off_sums(&pass, are_integers ? GX_I32 : GX_F32);
    unit->parts[GX_PART_BODY] =
        scaled(pass.algebra, unit->parts[GX_PART_BODY],
               gx_expr_binary(pass.algebra, GX_EXPR_MUL, left->scale, right->scale));
    return sums;
}

static void convert_product(const converter *pass) {
    gx_algebra *algebra = pass->algebra;
    gx_unit *unit = pass->unit;
    gx_levels left;
    gx_levels right;
    if (!find_levels(pass, unit->parts[GX_PART_LEFT], &left) ||
        !find_levels(pass, unit->parts[GX_PART_RIGHT], &right))
        return;
    if (gx_product_weights(pass->fusion, unit) == GX_WEIGHTS_NONE) {
        if (!left.scale && has_at_most(pass, MOST_FLOAT_TERMS))
            multiply_as_floats(pass);
        return;
    }
    gx_unit *sums = gx_product_take_scales(pass->fusion, unit, &left, &right);
    if (!sums)
        return;
    sums->parts[GX_PART_LEFT] = gx_levels_unscaled(algebra, &left);
    sums->parts[GX_PART_RIGHT] = gx_levels_unscaled(algebra, &right);
}

/* ---- Depthwise convolutions and average pools ---- */

/* A table of the weights' levels with the channels innermost, as those of the pixels are. */
static const gx_expr *prepare_taps(const converter *pass, const gx_expr *levels, gx_axis tap) {
    gx_axis axes[GX_MAX_PRIM_RANK + 1] = {tap};
    size_t count = 1 + gx_unit_axes_in(pass->fusion, pass->unit, levels, axes + 1);
    if (count > GX_MAX_PRIM_RANK)
        return levels;
    const gx_expr *load;
    gx_unit *table = gx_unit_outline(pass->fusion, gx_expr_cast(pass->algebra, GX_I16, levels),
                                     axes, count, &load);
    table->prim.is_repacked = table->layout.is_chosen = true;
    gx_unit_credit(table, pass->unit);
    return gx_expr_cast(pass->algebra, GX_I32, load);
}

static const gx_expr *convert_window(void *context, const gx_expr *fold) {
    const converter *pass = context;
    gx_algebra *algebra = pass->algebra;
    int64_t taps = 0;
    if (fold->op != GX_EXPR_REDUCE || fold->fold != GX_EXPR_ADD ||
        !gx_dim_is_constant(fold->axis.extent, &taps) || taps > MOST_TAPS)
        return fold;
    const gx_expr *term = fold->operands[0];
    const gx_expr *pixel = term->op == GX_EXPR_MUL ? term->operands[0] : term;
    const gx_expr *weight = term->op == GX_EXPR_MUL ? term->operands[1] : NULL;
    gx_levels left;
    gx_levels right;
    if (!find_levels(pass, pixel, &left) || !is_steady(pass, &left, fold->axis) ||
        (weight && (!is_constant(pass, weight) || !find_levels(pass, weight, &right) ||
                    !is_steady(pass, &right, fold->axis))))
        return fold;
    absorb_operand(pass, pixel);
    term = gx_levels_unscaled(algebra, &left);
    if (weight) {
        absorb_operand(pass, weight);
        term = gx_expr_binary(algebra, GX_EXPR_MUL, term,
                              prepare_taps(pass, gx_levels_unscaled(algebra, &right), fold->axis));
    }
    const gx_expr *sum = gx_expr_reduce(algebra, GX_EXPR_ADD, fold->axis, term);
    if (!left.scale)
        return sum;
    return scaled(algebra, sum,
                  weight ? gx_expr_binary(algebra, GX_EXPR_MUL, left.scale, right.scale)
                         : left.scale);
}

/* ---- Other maps ---- */

/* The code that `value` decodes, if the encoding would give just that again; else NULL. */
static const gx_expr *same_code(const converter *pass, const gx_encoding *encoding,
                                const gx_expr *value) {
    const double least_scale = 0x1p-100;
    const gx_expr *scale = encoding->scale;
    gx_levels levels;
    bool is_same = scale->op == GX_EXPR_CONSTANT && scale->real > least_scale &&
                   scale->real < 1 / least_scale && find_levels(pass, value, &levels) &&
                   levels.mask->op == GX_EXPR_CONSTANT && levels.scale == scale &&
                   levels.code->type == pass->unit->prim.type &&
                   gx_expr_cast(pass->algebra, GX_F32, levels.zero) == encoding->zero;
    if (!is_same)
        return NULL;
    absorb_operand(pass, value);
    return levels.code;
}

/* A maximum of decoded values, encoded as they were, is the maximum of their codes. */
static const gx_expr *greatest_code(const converter *pass, const gx_encoding *encoding) {
    gx_algebra *algebra = pass->algebra;
    if (!is_map(encoding->value) || gx_loaded_unit(encoding->value)->consumers.count != 1)
        return NULL;
    const gx_expr *fold = gx_load_expand(pass->fusion, encoding->value);
    if (fold->op != GX_EXPR_REDUCE || fold->fold != GX_EXPR_MAX)
        return NULL;
    const gx_expr *term = fold->operands[0];
    bool is_padded = term->op == GX_EXPR_BRANCH &&
                     term->operands[2] == gx_expr_identity(algebra, GX_EXPR_MAX, GX_F32);
    const gx_expr *code = same_code(pass, encoding, is_padded ? term->operands[1] : term);
    if (!code)
        return NULL;
    if (is_padded)
        code = gx_expr_branch(algebra, term->operands[0], code,
                              gx_expr_identity(algebra, GX_EXPR_MAX, code->type));
    absorb_operand(pass, encoding->value);
    return gx_expr_reduce(algebra, GX_EXPR_MAX, fold->axis, code);
}

static const gx_expr *decode_in_place(void *context, const gx_expr *expr) {
    const converter *pass = context;
    gx_levels levels;
    if (expr->op != GX_EXPR_LOAD || expr->prim->type != GX_F32 ||
        gx_loaded_unit(expr)->is_constant || !find_levels(pass, expr, &levels))
        return expr;
    absorb_operand(pass, expr);
    return gx_load_expand(pass->fusion, expr);
}

static void convert_map(converter *pass) {
    const gx_expr **body = &pass->unit->parts[GX_PART_BODY];
    gx_encoding encoding;
    if (gx_encoding_find(pass->algebra, *body, &encoding)) {
        const gx_expr *code = same_code(pass, &encoding, encoding.value);
        code = code ? code : greatest_code(pass, &encoding);
        *body = code ? code : *body;
    }
    gx_survey survey = gx_survey_unit(pass->fusion, pass->unit);
    bool has_folds = survey.folds.count > 0 || survey.has_loops;
    const gx_rewrite rewrite = {.replace = has_folds ? convert_window : decode_in_place,
                                .context = pass};
    *body = gx_expr_rewrite(pass->algebra, *body, &rewrite);
}

bool gx_fusion_has_codes(const gx_fusion *fusion) {
    bool found = false;
    for (size_t i = 0; i < fusion->units.count && !found; i++) {
        gx_dtype type = fusion->units.items[i]->prim.type;
        found = gx_is_byte(gx_computing_type(type)) || gx_is_float8(type);
    }
    return found;
}

void gx_fusion_keep_bytes(gx_fusion *fusion) {
    if (!fusion->policy->has_byte_products || !gx_fusion_has_codes(fusion))
        return;
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        converter pass = {fusion, fusion->algebra, unit};
        if (unit->is_constant || unit->in_place.state || gx_unit_is_attention(unit))
            continue;
        if (unit->product && !fusion->policy->has_code_products)
            convert_product(&pass);
        else if (unit->prim.kind == GX_PRIM_MAP)
            convert_map(&pass);
    }

    /* Pairs that have cancelled leave views behind. */
    gx_fusion_sort(fusion);
    gx_fusion_dissolve_views(fusion);
}
