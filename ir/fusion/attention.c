/* Finds matmul, softmax, matmul, however it is spelt, and makes the last matmul do all three.
 * The units that it looks through stay as they are, and die if nothing else loads them. */
#include "ir/fusion/codes.h"

#include <string.h>

/* The most maps that are looked through on either side of the softmax. */
#define MAX_STEPS 8
#define SCORE_SIZE_LIMIT 160
#define MAX_GROUP 32

typedef struct match {
    gx_fusion *fusion;
    gx_unit *unit; /* the second matmul */
    gx_axis key;
    bool zeroes_empty_rows;
    gx_units passed;
} match;

static bool is_plain_map(const gx_expr *expr) {
    return expr->op == GX_EXPR_LOAD && expr->prim->kind == GX_PRIM_MAP &&
           !gx_loaded_unit(expr)->softmax_input;
}

static const gx_expr *pass_through(match *found, const gx_expr *load) {
    GX_PUSH(found->fusion->arena, found->passed, gx_loaded_unit(load));
    return gx_load_expand(found->fusion, load);
}

/* ---- From the second matmul back to the softmax ---- */

/* Looks through maps and through rounding to 16 bits. */
static const gx_expr *uncover(match *found, const gx_expr *expr) {
    for (size_t step = 0; step < MAX_STEPS; step++) {
        if (expr->op == GX_EXPR_NARROW && gx_dtype_bits(expr->stored) == 16) {
            expr = expr->operands[0];
        } else if (is_plain_map(expr)) {
            expr = pass_through(found, expr);
        } else {
            break;
        }
    }
    return expr;
}

static bool is_only_used_inside(const match *found, const gx_unit *unit) {
    for (size_t i = 0; i < unit->consumers.count; i++) {
        bool is_inside = unit->consumers.items[i] == found->unit;
        for (size_t j = 0; j < found->passed.count; j++)
            is_inside |= unit->consumers.items[i] == found->passed.items[j];
        if (!is_inside)
            return false;
    }
    return !unit->is_output;
}

/* Whether nothing else needs the softmax, or the maps after it. */
static bool takes_over(match *found, const gx_expr *softmax) {
    GX_PUSH(found->fusion->arena, found->passed, gx_loaded_unit(softmax));
    for (size_t i = 0; i < found->passed.count; i++)
        if (found->passed.items[i]->sources.count > 0 &&
            !is_only_used_inside(found, found->passed.items[i]))
            return false;
    return true;
}

/* The load of the softmax that the left operand is, or NULL. */
static const gx_expr *find_softmax(match *found) {
    const gx_expr *weights = uncover(found, found->unit->parts[GX_PART_LEFT]);
    if (weights->op == GX_EXPR_SELECT) {
        const gx_expr *test = uncover(found, weights->operands[0]);
        const gx_expr *zero = uncover(found, weights->operands[1]);
        weights = uncover(found, weights->operands[2]);
        if (test->op != GX_EXPR_IS_NAN || uncover(found, test->operands[0]) != weights ||
            zero->op != GX_EXPR_CONSTANT || zero->real != 0)
            return NULL;
        found->zeroes_empty_rows = true;
    }
    return weights->op == GX_EXPR_LOAD && gx_loaded_unit(weights)->softmax_input ? weights : NULL;
}

static bool runs_along_keys(const match *found, const gx_expr *softmax) {
    size_t rank = softmax->prim->rank;
    if (rank == 0 || softmax->coordinates[rank - 1] != found->key.index)
        return false;
    for (size_t i = 0; i + 1 < rank; i++)
        if (gx_dim_uses(found->fusion->algebra, softmax->coordinates[i], found->key.index))
            return false;
    return gx_sizes_match(found->fusion, softmax->prim->shape[rank - 1], found->key.extent);
}

/* ---- From the softmax back to the first matmul ---- */

static bool is_plain_matmul(const gx_unit *unit) {
    return unit->product && !gx_unit_is_attention(unit) &&
           gx_computing_type(unit->prim.type) == GX_F32;
}

static bool has_folds(gx_fusion *fusion, const gx_unit *unit) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    return survey.has_loops || survey.folds.count > 0;
}

/* `steps_left` is shared by all the paths that are tried. */
static bool leads_to_matmul(gx_fusion *fusion, const gx_unit *unit, int *steps_left) {
    if (is_plain_matmul(unit))
        return true;
    if (unit->prim.kind != GX_PRIM_MAP || unit->is_output || (*steps_left)-- <= 0 ||
        has_folds(fusion, unit))
        return false;
    for (size_t i = 0; i < unit->sources.count; i++) {
        const gx_unit *source = unit->sources.items[i];
        if (source->consumers.count <= 3 && leads_to_matmul(fusion, source, steps_left))
            return true;
    }
    return false;
}

static const gx_expr *open_toward_matmul(void *context, const gx_expr *expr) {
    match *found = context;
    int steps_left = 4 * MAX_STEPS;
    if (is_plain_map(expr) && gx_expr_uses(found->fusion->algebra, expr, found->key.index) &&
        leads_to_matmul(found->fusion, gx_loaded_unit(expr), &steps_left))
        return pass_through(found, expr);
    return expr;
}

static const gx_expr *open_score(match *found, const gx_expr *score) {
    const gx_rewrite rewrite = {.replace = open_toward_matmul, .context = found};
    for (size_t step = 0; step < MAX_STEPS; step++) {
        const gx_expr *opened = gx_expr_rewrite(found->fusion->algebra, score, &rewrite);
        if (opened == score || gx_survey_expr(found->fusion, opened).size > SCORE_SIZE_LIMIT)
            break;
        score = opened;
    }
    return score;
}

static bool is_scalar(gx_fusion *fusion, const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT ||
           (expr->op == GX_EXPR_LOAD && gx_typical_elements(fusion, gx_loaded_unit(expr)) == 1);
}

/* Moves scalar factors from an operand to the sum, so that the operand becomes a plain load. */
static const gx_expr *move_factors(match *found, const gx_expr *operand, const gx_expr **sum) {
    for (size_t step = 0; step < MAX_STEPS; step++) {
        const gx_expr *inside =
            is_plain_map(operand) ? gx_load_expand(found->fusion, operand) : operand;
        if (inside->op != GX_EXPR_MUL && inside->op != GX_EXPR_DIV)
            break;
        size_t factor = inside->op == GX_EXPR_DIV || is_scalar(found->fusion, inside->operands[1]);
        if (!is_scalar(found->fusion, inside->operands[factor]) ||
            inside->operands[!factor]->op != GX_EXPR_LOAD)
            break;
        if (inside != operand)
            GX_PUSH(found->fusion->arena, found->passed, gx_loaded_unit(operand));
        *sum = gx_expr_binary(found->fusion->algebra, inside->op, *sum, inside->operands[factor]);
        operand = inside->operands[!factor];
    }
    return operand;
}

static bool is_narrow_enough(const gx_fusion *fusion, const gx_product *first,
                             const gx_product *second) {
    int64_t most = fusion->policy->max_attention_width;
    if (fusion->policy->max_float32_attention_width > 0 &&
        (first->operand_type != second->operand_type ||
         gx_product_operand_type(fusion, first) == GX_F32))
        most = fusion->policy->max_float32_attention_width;
    int64_t widths[] = {1, 1};
    for (size_t i = 0; i < first->depth_count + second->axis_count; i++) {
        bool is_depth = i < first->depth_count;
        size_t axis = is_depth ? i : i - first->depth_count;
        int64_t extent;
        if (!is_depth && second->roles[axis] != GX_ROLE_COLUMN)
            continue;
        if (!gx_dim_is_constant((is_depth ? first->depth : second->axes)[axis].extent, &extent) ||
            extent > most / widths[is_depth])
            return false;
        widths[is_depth] *= extent;
    }
    return true;
}

static bool keys_use(gx_fusion *fusion, const gx_unit *unit, const gx_rewrite *split,
                     const gx_dim *index) {
    for (gx_part part = GX_PART_RIGHT; part <= GX_PART_VALUES; part++)
        if (gx_expr_uses(fusion->algebra,
                         gx_expr_rewrite(fusion->algebra, unit->parts[part], split), index))
            return true;
    return false;
}

/* Neighbouring heads with the same keys and values become rows, so that these are read once. */
static void share_keys_along(gx_fusion *fusion, gx_unit *unit, size_t axis) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    gx_axis heads = product->axes[axis];
    for (int64_t size = MAX_GROUP; size > 1 && gx_dim_is_constant(heads.extent, NULL); size--) {
        if (heads.extent->constant % size != 0)
            continue;
        gx_axis group =
            gx_axis_new(algebra, gx_dim_constant(algebra, heads.extent->constant / size));
        gx_axis member = gx_axis_new(algebra, gx_dim_constant(algebra, size));
        const gx_dim *head =
            gx_dim_add(algebra, gx_dim_affine(algebra, group.index, size, 0), member.index);
        const gx_rewrite split = {.count = 1, .from = &heads.index, .to = &head};
        if (keys_use(fusion, unit, &split, member.index))
            continue;
        gx_unit_rewrite(fusion, unit, &split);
        product->axes[axis] = group;
        product->roles[product->axis_count] = GX_ROLE_ROW;
        product->axes[product->axis_count++] = member;
        return;
    }
}

/* Gives the second matmul the first one's depth; an axis that the keys move with is no row. */
static void become_attention(match *found, const gx_product *first, const gx_expr **parts) {
    gx_fusion *fusion = found->fusion;
    gx_product *product = found->unit->product;
    memcpy(found->unit->parts, parts, (GX_PART_SCORE + 1) * sizeof(*parts));
    for (size_t i = 0; i < product->axis_count; i++)
        if (gx_expr_uses(fusion->algebra, parts[GX_PART_RIGHT], product->axes[i].index))
            product->roles[i] = GX_ROLE_BATCH;
    product->attention.key = found->key;
    product->depth_count = first->depth_count;
    memcpy(product->depth, first->depth, sizeof(product->depth));
    if (product->operand_type != first->operand_type)
        product->operand_type = GX_F32;
    product->matmul = (gx_matmul_form){0};
    product->attention.empty_rows_are_zero = found->zeroes_empty_rows;
    for (size_t i = product->axis_count; i-- > 0;)
        if (product->roles[i] == GX_ROLE_BATCH && product->axis_count < GX_MAX_PRIM_RANK)
            share_keys_along(fusion, found->unit, i);
    gx_attention_note_pages(fusion, found->unit);
    for (size_t i = 0; i < found->passed.count; i++)
        gx_unit_absorb(fusion, found->unit, found->passed.items[i]);
}

static size_t count_sources(gx_fusion *fusion, const gx_expr **parts) {
    size_t count = 0;
    for (size_t i = 0; i <= GX_PART_SCORE; i++) {
        gx_survey survey = gx_survey_expr(fusion, parts[i]);
        count += gx_survey_source_count(fusion, &survey);
    }
    return count;
}

/* Tries `load`, of a matmul, as the product of queries and keys. */
static bool try_scores(match *found, const gx_expr *score, const gx_expr *load) {
    gx_fusion *fusion = found->fusion;
    gx_unit *first = gx_loaded_unit(load);
    if (!is_plain_matmul(first) || first->is_output ||
        !is_narrow_enough(fusion, first->product, found->unit->product))
        return false;
    const gx_expr *left = gx_expr_at_load(fusion, first->parts[GX_PART_LEFT], load);
    const gx_expr *right = gx_expr_at_load(fusion, first->parts[GX_PART_RIGHT], load);
    bool left_has_keys = gx_expr_uses(fusion->algebra, left, found->key.index);
    if (left_has_keys == gx_expr_uses(fusion->algebra, right, found->key.index))
        return false;
    const gx_expr *sum = gx_expr_argument(fusion->algebra, GX_F32, 0);
    const gx_expr *parts[GX_PART_SCORE + 1];
    parts[GX_PART_LEFT] = move_factors(found, left_has_keys ? right : left, &sum);
    parts[GX_PART_RIGHT] = move_factors(found, left_has_keys ? left : right, &sum);
    parts[GX_PART_VALUES] = found->unit->parts[GX_PART_RIGHT];
    parts[GX_PART_SCORE] = gx_expr_replace(fusion, score, load, sum);
    if (count_sources(fusion, parts) >= fusion->policy->max_slots)
        return false;
    GX_PUSH(fusion->arena, found->passed, first);
    become_attention(found, first->product, parts);
    return true;
}

static bool try_softmax(match *found, const gx_expr *softmax) {
    gx_fusion *fusion = found->fusion;
    if (!softmax || !takes_over(found, softmax) || !runs_along_keys(found, softmax))
        return false;
    found->zeroes_empty_rows |= softmax->prim->empty_rows_are_zero;
    const gx_expr *score = gx_expr_at_load(fusion, gx_loaded_unit(softmax)->softmax_input, softmax);
    score = open_score(found, score);
    gx_survey survey = gx_survey_expr(fusion, score);
    for (size_t i = 0; i < survey.uses.count && score->type == GX_F32; i++)
        if (!survey.uses.items[i].is_guarded && try_scores(found, score, survey.uses.items[i].load))
            return true;
    return false;
}

static bool may_attend(const gx_fusion *fusion, const gx_unit *unit) {
    return fusion->policy->max_attention_width > 0 && is_plain_matmul(unit) &&
           unit->product->depth_count == 1;
}

bool gx_try_attention_on(gx_fusion *fusion, gx_unit *unit, const gx_expr *softmax,
                         gx_units passed) {
    match found = {fusion, unit, unit->product->depth[0], .passed = passed};
    return may_attend(fusion, unit) && try_softmax(&found, softmax);
}

void gx_fusion_find_attention(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (!may_attend(fusion, unit))
            continue;
        match found = {.fusion = fusion, .unit = unit, .key = unit->product->depth[0]};
        try_softmax(&found, find_softmax(&found));
    }
}
