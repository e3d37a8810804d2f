/* Attention whose weights are quantised between the softmax and the values, as ONNX Runtime's
 * quantiser leaves it. Float16 holds every level, so its tensor cores multiply those exactly. */
#include "ir/fusion/codes.h"

#define MOST_STEPS 12
#define WEIGHT_SIZE_LIMIT 96

typedef struct opening {
    gx_fusion *fusion;
    gx_units passed;
} opening;

static const gx_expr *open_map(void *context, const gx_expr *expr) {
    opening *walk = context;
    if (expr->op != GX_EXPR_LOAD || expr->prim->kind != GX_PRIM_MAP ||
        gx_loaded_unit(expr)->softmax_input || gx_loaded_unit(expr)->in_place.state)
        return expr;
    GX_PUSH(walk->fusion->arena, walk->passed, gx_loaded_unit(expr));
    return gx_load_expand(walk->fusion, expr);
}

/* Rewrites `*weight` as a function of one element of a softmax, and returns its load; or NULL. */
static const gx_expr *find_softmax(opening *walk, const gx_expr **weight) {
    const gx_rewrite rewrite = {.replace = open_map, .context = walk};
    for (size_t step = 0; step < MOST_STEPS; step++) {
        *weight = gx_expr_rewrite(walk->fusion->algebra, *weight, &rewrite);
        gx_survey survey = gx_survey_expr(walk->fusion, *weight);
        if (survey.size > WEIGHT_SIZE_LIMIT || survey.has_loops || survey.has_faults)
            return NULL;
        const gx_expr *load = survey.uses.count == 1 ? survey.uses.items[0].load : NULL;
        if (load && gx_loaded_unit(load)->softmax_input)
            return load;
    }
    return NULL;
}

static void note_position(void *context, const gx_expr *expr) {
    *(bool *)context |= expr->dim != NULL;
}

static bool uses_positions(gx_algebra *algebra, const gx_expr *expr) {
    bool found = false;
    gx_expr_visit(algebra, expr, note_position, &found);
    return found;
}

static bool has_one_grid(const gx_levels *levels) {
    return levels->mask->op == GX_EXPR_CONSTANT && levels->zero->op == GX_EXPR_CONSTANT &&
           levels->scale && levels->scale->op == GX_EXPR_CONSTANT;
}

static const gx_expr *level_of(gx_algebra *algebra, const gx_levels *levels) {
    if (!gx_is_byte(levels->code->type))
        return levels->code;
    return gx_expr_cast(algebra, GX_F32, gx_levels_unscaled(algebra, levels));
}

/* The map has the shape of the codes, so that whatever makes those can store it instead. */
static const gx_expr *load_as_halves(gx_fusion *fusion, const gx_unit *served, gx_levels levels) {
    const gx_expr *load = levels.code;
    gx_unit *codes = gx_loaded_unit(load);
    gx_unit *halves = gx_unit_new(fusion, GX_F16, codes->prim.rank, codes->prim.shape);
    levels.code = gx_unit_load(fusion, codes, halves->prim.index);
    halves->parts[GX_PART_BODY] = level_of(fusion->algebra, &levels);
    gx_unit_credit(halves, served);
    return gx_unit_load(fusion, halves, load->coordinates);
}

static const gx_expr *scale_sums(gx_fusion *fusion, const gx_expr *expr, double factor) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr *sum = gx_expr_argument(algebra, GX_F32, 0);
    return gx_expr_replace(
        fusion, expr, sum,
        gx_expr_binary(algebra, GX_EXPR_MUL, sum, gx_expr_real(algebra, GX_F32, factor)));
}

static void multiply_levels(gx_fusion *fusion, gx_unit *unit) {
    gx_attention_form *attention = &unit->product->attention;
    gx_levels weights;
    gx_levels operands[GX_PART_VALUES + 1];
    if (!gx_codes_find(fusion, attention->weight, &weights) || !has_one_grid(&weights))
        return;
    for (gx_part part = GX_PART_LEFT; part <= GX_PART_VALUES; part++)
        if (!gx_operand_codes(fusion, unit->parts[part], &operands[part]) ||
            !has_one_grid(&operands[part]))
            return;
    for (gx_part part = GX_PART_LEFT; part <= GX_PART_VALUES; part++) {
        gx_unit_absorb(fusion, unit, gx_loaded_unit(gx_operand_load(unit->parts[part])));
        unit->parts[part] = load_as_halves(fusion, unit, operands[part]);
    }
    attention->weight = level_of(fusion->algebra, &weights);
    unit->product->operand_type = GX_F16;
    unit->parts[GX_PART_SCORE] =
        scale_sums(fusion, unit->parts[GX_PART_SCORE],
                   operands[GX_PART_LEFT].scale->real * operands[GX_PART_RIGHT].scale->real);
    unit->parts[GX_PART_BODY] =
        scale_sums(fusion, unit->parts[GX_PART_BODY],
                   weights.scale->real * operands[GX_PART_VALUES].scale->real);
}

void gx_try_rounded_attention(gx_fusion *fusion, gx_unit *unit) {
    const gx_expr *weight = unit->parts[GX_PART_LEFT];
    gx_levels levels;
    if (!gx_operand_codes(fusion, weight, &levels) || weight->type != GX_F32 ||
        gx_product_weights(fusion, unit) != GX_WEIGHTS_NONE)
        return;
    opening walk = {fusion};
    const gx_expr *softmax = find_softmax(&walk, &weight);
    if (!softmax)
        return;
    weight = gx_expr_replace(fusion, weight, softmax, gx_expr_argument(fusion->algebra, GX_F32, 0));
    if (uses_positions(fusion->algebra, weight) ||
        !gx_try_attention_on(fusion, unit, softmax, walk.passed))
        return;
    unit->product->attention.weight = weight;
    fusion->has_code_products = true;
    multiply_levels(fusion, unit);
}
