/* Has the matmuls that make attention's queries and keys also turn them, as RoPE does. Each channel
 * is mixed with one other, so the weights' columns are put in an order that makes the two
 * neighbours. Queries and keys stay in that order, on which their product does not depend. */
#include "ir/fusion/passes.h"

/* The most maps in a row that are looked through, and in all. */
#define MAX_STEPS 10
#define MAX_PASSED 48

/* Neighbouring columns that one thread stores must belong to one head. */
#define CHANNEL_ALIGNMENT 8

typedef struct match {
    gx_fusion *fusion;
    gx_unit *attention;
    gx_units passed; /* maps and matmuls, which all die if the match is taken */
} match;

/* An operand as a matmul of its own, in the attention's loops. */
typedef struct projection {
    const gx_unit *source;
    gx_axis channel;
    const gx_expr *left;
    const gx_expr *right;
    const gx_expr *body;
    bool has_pairs;
} projection;

/* ---- From an operand back to its matmul ---- */

static bool is_projection(const gx_unit *unit) {
    const gx_expr *weights = unit->parts[GX_PART_RIGHT];
    return unit->product && !gx_unit_is_attention(unit) && unit->product->origin == unit &&
           unit->original && unit->product->depth_count == 1 && !unit->is_constant &&
           !unit->product->matmul.is_convolution && weights->op == GX_EXPR_LOAD &&
           weights->type == GX_F32 && weights->prim->kind == GX_PRIM_CONSTANT;
}

/* `steps_left` is shared by all the paths that are tried. */
static bool follows_projection(gx_fusion *fusion, const gx_unit *unit, int *steps_left) {
    if (unit->prim.kind != GX_PRIM_MAP || unit->is_constant || (*steps_left)-- <= 0)
        return is_projection(unit);
    gx_survey survey = gx_survey_unit(fusion, unit);
    for (size_t i = 0; i < unit->sources.count && !survey.has_loops && !survey.folds.count; i++)
        if (follows_projection(fusion, unit->sources.items[i], steps_left))
            return true;
    return false;
}

static bool is_passed(const match *found, const gx_unit *unit) {
    for (size_t i = 0; i < found->passed.count; i++)
        if (found->passed.items[i] == unit)
            return true;
    return false;
}

static const gx_expr *open_load(void *context, const gx_expr *expr) {
    match *found = context;
    int steps_left = MAX_PASSED;
    if (expr->op != GX_EXPR_LOAD || found->passed.count == MAX_PASSED ||
        !follows_projection(found->fusion, gx_loaded_unit(expr), &steps_left))
        return expr;
    if (!is_passed(found, gx_loaded_unit(expr)))
        GX_PUSH(found->fusion->arena, found->passed, gx_loaded_unit(expr));
    return expr->prim->kind == GX_PRIM_MAP ? gx_load_expand(found->fusion, expr) : expr;
}

/* The operand in terms of its matmul, or NULL if that takes too much. */
static const gx_expr *open_operand(match *found, gx_part part) {
    const gx_rewrite rewrite = {.replace = open_load, .context = found};
    const gx_expr *operand = found->attention->parts[part];
    for (size_t step = 0; step < MAX_STEPS; step++) {
        const gx_expr *opened = gx_expr_rewrite(found->fusion->algebra, operand, &rewrite);
        gx_survey survey = gx_survey_expr(found->fusion, opened);
        if (survey.size > GX_KERNEL_SIZE_LIMIT / 4 || survey.depth > GX_INDEX_DEPTH_LIMIT / 2 ||
            gx_survey_source_count(found->fusion, &survey) + 2 > found->fusion->policy->max_slots)
            return NULL;
        if (opened == operand)
            return operand;
        operand = opened;
    }
    return NULL;
}

static bool is_always_within(gx_fusion *fusion, const gx_expr *load) {
    bool within = !gx_survey_expr(fusion, load).has_data;
    for (size_t i = 0; i < load->rank; i++)
        within &=
            gx_expr_index_within(fusion->algebra, load->coordinates[i], load->prim->shape[i]) ==
            gx_expr_integer(fusion->algebra, GX_BOOL, true);
    return within;
}

/* Whether `expr` loads exactly `count` sums of one matmul, and nothing else that was passed. */
static bool find_sums(const match *found, const gx_expr *expr, const gx_expr **sums, size_t count) {
    gx_survey survey = gx_survey_expr(found->fusion, expr);
    size_t seen = 0;
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_use *use = &survey.uses.items[i];
        if (!is_passed(found, gx_loaded_unit(use->load)))
            continue;
        if (seen == count || !is_projection(gx_loaded_unit(use->load)) ||
            (seen > 0 && use->load->prim != sums[0]->prim) ||
            (use->is_guarded && !is_always_within(found->fusion, use->load)))
            return false;
        sums[seen++] = use->load;
    }
    return seen == count;
}

static const gx_expr *operand_of(gx_fusion *fusion, const gx_expr *sum, gx_part part) {
    return gx_expr_at_load(fusion, gx_loaded_unit(sum)->parts[part], sum);
}

static bool project_plainly(const match *found, const gx_expr *operand, projection *out) {
    gx_fusion *fusion = found->fusion;
    const gx_expr *sum;
    if (!find_sums(found, operand, &sum, 1))
        return false;
    *out = (projection){
        gx_loaded_unit(sum), out->channel, operand_of(fusion, sum, GX_PART_LEFT),
        operand_of(fusion, sum, GX_PART_RIGHT),
        gx_expr_replace(fusion, operand, sum, gx_expr_argument(fusion->algebra, GX_F32, 0))};
    return true;
}

/* Channel p * `stride` and the one `distance` after it become channels 2 p and 2 p + 1. */
static bool project_in_pairs(const match *found, const gx_expr *operand, int64_t stride,
                             int64_t distance, projection *out) {
    gx_fusion *fusion = found->fusion;
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *two = gx_dim_constant(algebra, 2);
    gx_axis channel = out->channel;
    gx_axis pair = gx_axis_new(algebra, gx_dim_div(algebra, channel.extent, two));
    const gx_expr *members[2];
    for (size_t i = 0; i < 2; i++)
        members[i] = gx_expr_at(algebra, operand, channel.index,
                                gx_dim_affine(algebra, pair.index, stride, i ? distance : 0));
    const gx_expr *sums[2];
    if (!find_sums(found, members[0], sums, 2) ||
        !find_sums(found, gx_expr_binary(algebra, GX_EXPR_ADD, members[0], members[1]), sums, 2) ||
        operand_of(fusion, sums[0], GX_PART_LEFT) != operand_of(fusion, sums[1], GX_PART_LEFT))
        return false;
    const gx_expr *weights[2];
    for (size_t i = 0; i < 2; i++) {
        for (size_t j = 0; j < 2; j++)
            members[i] = gx_expr_replace(fusion, members[i], sums[j],
                                         gx_expr_argument(algebra, GX_F32, i != j));
        weights[i] = operand_of(fusion, sums[i], GX_PART_RIGHT);
    }
    const gx_expr *is_even = gx_expr_index_less(algebra, gx_dim_mod(algebra, channel.index, two),
                                                gx_dim_constant(algebra, 1));
    const gx_dim *half = gx_dim_div(algebra, channel.index, two);
    *out = (projection){
        gx_loaded_unit(sums[0]),
        channel,
        gx_expr_at(algebra, operand_of(fusion, sums[0], GX_PART_LEFT), pair.index, half),
        gx_expr_at(algebra, gx_expr_branch(algebra, is_even, weights[0], weights[1]), pair.index,
                   half),
        gx_expr_at(algebra, gx_expr_branch(algebra, is_even, members[0], members[1]), pair.index,
                   half),
        true};
    return true;
}

/* ---- The new matmuls ---- */

/* The loops that the operand uses, its channel last. Returns 0 unless each is a row or a column. */
static size_t find_loops(const match *found, const projection *made, gx_axis *axes,
                         gx_role *roles) {
    gx_algebra *algebra = found->fusion->algebra;
    const gx_product *product = found->attention->product;
    size_t count = 0;
    for (size_t i = 0; i < product->axis_count + 2; i++) {
        gx_axis axis = i < product->axis_count    ? product->axes[i]
                       : i == product->axis_count ? product->attention.key
                                                  : made->channel;
        bool is_row = gx_expr_uses(algebra, made->left, axis.index);
        bool is_column = gx_expr_uses(algebra, made->right, axis.index);
        if ((i <= product->axis_count && axis.index == made->channel.index) ||
            (!is_row && !is_column && !gx_expr_uses(algebra, made->body, axis.index)))
            continue;
        if (is_row == is_column || count == GX_MAX_PRIM_RANK ||
            (is_column && !gx_dim_is_constant(axis.extent, NULL)))
            return 0;
        roles[count] = is_row ? GX_ROLE_ROW : GX_ROLE_COLUMN;
        axes[count++] = axis;
    }
    bool ends_in_channel = count > 0 && axes[count - 1].index == made->channel.index &&
                           roles[count - 1] == GX_ROLE_COLUMN;
    return ends_in_channel ? count : 0;
}

/* Returns the load that equals the operand, or NULL. A unit that nothing comes to load dies. */
static const gx_expr *make_matmul(const match *found, const projection *made) {
    gx_fusion *fusion = found->fusion;
    gx_product *product = gx_arena_copy(fusion->arena, made->source->product, 1, sizeof(*product));
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_dim *from[GX_MAX_PRIM_RANK];
    size_t count = product->axis_count = find_loops(found, made, axes, product->roles);
    if (count == 0)
        return NULL;
    const gx_expr *load;
    gx_unit *unit = gx_unit_outline(fusion, made->body, axes, count, &load);
    for (size_t i = 0; i < count; i++) {
        from[i] = axes[i].index;
        product->axes[i] = (gx_axis){unit->prim.index[i], axes[i].extent};
        product->place[i] = unit->prim.index[i];
    }
    const gx_rewrite rename = {count, from, unit->prim.index};
    unit->parts[GX_PART_LEFT] = gx_expr_rewrite(fusion->algebra, made->left, &rename);
    unit->parts[GX_PART_RIGHT] = gx_expr_rewrite(fusion->algebra, made->right, &rename);
    unit->prim.kind = GX_PRIM_MATMUL;
    unit->prim.type = unit->layout.stored = found->attention->product->operand_type;
    unit->product = product;
    product->matmul.has_pairs = made->has_pairs;
    gx_unit_credit(unit, made->source);
    return load;
}

/* Whether all that was passed serves only this attention, and has no fewer sums than `loads`. */
static bool can_replace(const match *found, const gx_expr *const *loads, size_t count) {
    double sums = 0;
    for (size_t i = 0; i < found->passed.count; i++) {
        const gx_unit *unit = found->passed.items[i];
        for (size_t j = 0; j < unit->consumers.count; j++)
            if (unit->consumers.items[j] != found->attention &&
                !is_passed(found, unit->consumers.items[j]))
                return false;
        if (!gx_unit_is_optional(unit))
            return false;
        sums += unit->product ? gx_typical_elements(found->fusion, unit) : 0;
    }
    for (size_t i = 0; i < count; i++) {
        if (!loads[i])
            return false;
        sums -= gx_typical_elements(found->fusion, gx_loaded_unit(loads[i]));
    }
    return sums >= 0 && find_sums(found, found->attention->parts[GX_PART_SCORE], NULL, 0);
}

static bool project_both(const match *found, const gx_expr *const *operands, int64_t stride,
                         int64_t distance, projection *made) {
    return project_in_pairs(found, operands[0], stride, distance, &made[0]) &&
           project_in_pairs(found, operands[1], stride, distance, &made[1]);
}

/* The values get a matmul too, since they may be the rest of the same one's columns. */
static void try_turning(gx_fusion *fusion, gx_unit *attention) {
    const gx_product *product = attention->product;
    gx_axis depth = product->depth[0];
    match found = {fusion, attention};
    const gx_expr *operands[] = {open_operand(&found, GX_PART_LEFT),
                                 open_operand(&found, GX_PART_RIGHT),
                                 open_operand(&found, GX_PART_VALUES)};
    projection made[] = {{.channel = depth}, {.channel = depth}, {.channel = depth}};
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_COLUMN)
            made[GX_PART_VALUES].channel = product->axes[i];
    if (!operands[0] || !operands[1] || !operands[2] ||
        !(project_both(&found, operands, 1, depth.extent->constant / 2, made) ||
          project_both(&found, operands, 2, 1, made)) ||
        !project_plainly(&found, operands[GX_PART_VALUES], &made[GX_PART_VALUES]))
        return;
    const gx_expr *loads[GX_COUNT(made)];
    for (size_t i = 0; i < GX_COUNT(made); i++)
        loads[i] = make_matmul(&found, &made[i]);
    if (!can_replace(&found, loads, GX_COUNT(loads)))
        return;
    for (size_t i = 0; i < GX_COUNT(loads); i++)
        attention->parts[i] = loads[i];
    for (size_t i = 0; i < found.passed.count; i++)
        gx_unit_absorb(fusion, gx_loaded_unit(loads[0]), found.passed.items[i]);
}

void gx_fusion_turn_in_epilogues(gx_fusion *fusion) {
    size_t count = fusion->policy->has_gated_matmul ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (gx_unit_is_attention(unit) && unit->product->depth_count == 1 &&
            unit->product->depth[0].extent->constant % CHANNEL_ALIGNMENT == 0)
            try_turning(fusion, unit);
    }
}
