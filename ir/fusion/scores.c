/* Makes attention's scores cheap, since they are computed for every query and key. */
#include "ir/fusion/scores.h"
#include "base/dtype.h"
#include "ir/analysis/reads.h"
#include "ir/external_weights.h"

#include <math.h>

/* How far into a score its terms are looked for. */
#define MOST_LEVELS 10

/* A table of biases may repeat what it is made of, but not without bound. */
#define TABLE_GROWTH 16
#define TABLE_SLACK 65536

/* ---- Factors ---- */

bool gx_score_is_factor(const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT && expr->type == GX_F32 && expr->real > 0 &&
           isnormal((float)expr->real);
}

/* Positive constants that multiply or divide become one factor, on the right. */
static const gx_expr *merge_factors(gx_algebra *algebra, const gx_expr *expr) {
    if (expr->op != GX_EXPR_MUL && expr->op != GX_EXPR_DIV)
        return expr;
    size_t side = expr->op == GX_EXPR_DIV || gx_score_is_factor(expr->operands[1]);
    const gx_expr *scaled = expr->operands[!side];
    if (!gx_score_is_factor(expr->operands[side]))
        return expr;
    double factor = expr->operands[side]->real;
    factor = expr->op == GX_EXPR_DIV ? 1 / factor : factor;
    if (scaled->op == GX_EXPR_MUL && gx_score_is_factor(scaled->operands[1])) {
        factor *= scaled->operands[1]->real;
        scaled = scaled->operands[0];
    }
    const gx_expr *merged = gx_expr_real(algebra, GX_F32, factor);
    return gx_score_is_factor(merged) ? gx_expr_binary(algebra, GX_EXPR_MUL, scaled, merged) : expr;
}

static bool is_all_zeros(gx_algebra *algebra, const gx_prim *prim) {
    if (prim->kind != GX_PRIM_CONSTANT)
        return false;
    const void *data = gx_weight_contents(gx_algebra_arena(algebra), prim->constant);
    int64_t count = gx_tensor_count(prim->constant);
    for (int64_t i = 0; i < count; i++)
        if (gx_element_real(prim->type, data, i) != 0)
            return false;
    return true;
}

/* Only along the way from the product to the score: what is rounded to an index must not move. */
static const gx_expr *with_plain_factors(gx_algebra *algebra, const gx_expr *score, int levels) {
    gx_expr_op op = score->op;
    if (levels == 0)
        return score;
    if (op == GX_EXPR_LOAD && is_all_zeros(algebra, score->prim))
        return gx_expr_real(algebra, score->type, 0);
    if (op == GX_EXPR_SELECT || op == GX_EXPR_BRANCH)
        return (op == GX_EXPR_BRANCH ? gx_expr_branch : gx_expr_select)(
            algebra, score->operands[0],
            with_plain_factors(algebra, score->operands[1], levels - 1),
            with_plain_factors(algebra, score->operands[2], levels - 1));
    if (op == GX_EXPR_TANH)
        return gx_expr_unary(algebra, op,
                             with_plain_factors(algebra, score->operands[0], levels - 1));
    if (op < GX_EXPR_ADD || op > GX_EXPR_DIV)
        return score;
    const gx_expr *left = with_plain_factors(algebra, score->operands[0], levels - 1);
    const gx_expr *right = with_plain_factors(algebra, score->operands[1], levels - 1);
    if (op == GX_EXPR_ADD)
        return gx_score_sum(algebra, left, right);
    return merge_factors(algebra, gx_expr_binary(algebra, op, left, right));
}

/* ---- Gathers ---- */

static bool is_smaller_than_scores(const gx_scores *scores, const gx_expr *expr) {
    return gx_expr_uses(scores->fusion->algebra, expr, gx_scores_key(scores).index) &&
           gx_scores_repeat(scores, expr) > 1;
}

/* An index that is the same for many scores is checked, wrapped and narrowed once. */
static const gx_expr *with_narrow_index(gx_scores *scores, const gx_expr *use, const gx_expr *index,
                                        const gx_expr *checked, const gx_dim *extent) {
    gx_algebra *algebra = scores->fusion->algebra;
    gx_dtype type = gx_dim_is_constant(extent, NULL) && extent->constant <= INT16_MAX ? GX_I16
                    : gx_dim_at_most(algebra, extent, INT32_MAX)                      ? GX_I32
                                                                                      : GX_I64;
    const gx_expr *table = gx_scores_line(scores, gx_expr_cast(algebra, type, checked), type);
    return gx_expr_replace(scores->fusion, use, index, gx_expr_cast(algebra, GX_I64, table));
}

/* The first index from data in the coordinates of `expr`, if that is a load; or NULL. */
static const gx_atom *gathering_index(const gx_expr *expr) {
    for (size_t i = 0; expr->op == GX_EXPR_LOAD && i < expr->rank; i++)
        for (size_t j = 0; j < expr->coordinates[i]->term_count; j++)
            if (expr->coordinates[i]->terms[j].factors[0]->kind == GX_ATOM_DATA)
                return expr->coordinates[i]->terms[j].factors[0];
    return NULL;
}

/* A bad index faults in the table's kernel, and reads the first element in attention's. */
static const gx_expr *plain_gather(gx_scores *scores, const gx_expr *gather) {
    gx_algebra *algebra = scores->fusion->algebra;
    const gx_expr *fault = gather->op == GX_EXPR_BRANCH ? gather->operands[2] : NULL;
    const gx_expr *load = fault ? gather->operands[1] : gather;
    const gx_atom *atom = gathering_index(load);
    if (!atom || (fault && fault->op != GX_EXPR_FAULT))
        return gather;
    const gx_expr *index = atom->data;
    gx_survey survey = gx_survey_expr(scores->fusion, index);
    if (fault) {
        const gx_expr *zero = gx_expr_integer(algebra, index->type, 0);
        const gx_expr *size = gx_expr_index(algebra, index->type, atom->left);
        const gx_expr *is_valid = gx_expr_binary(
            algebra, GX_EXPR_AND, gx_expr_binary(algebra, GX_EXPR_LESS_EQUAL, zero, index),
            gx_expr_binary(algebra, GX_EXPR_LESS, index, size));
        if (is_valid != gather->operands[0] || gx_dim_at_most(algebra, atom->left, 0))
            return gather;
        index =
            gx_expr_branch(algebra, is_valid, index,
                           gx_expr_fault(algebra, index->type, fault->site, fault->operands[0]));
    } else if (!gx_survey_is_constant(&survey)) {
        return gather;
    }
    if (index->type != GX_I64 || survey.has_loops || !is_smaller_than_scores(scores, index) ||
        gx_reads_of(algebra, index).has_argument)
        return gather;
    return with_narrow_index(scores, load, atom->data, index, atom->left);
}

/* Looks only at what every score computes, since a branch may be what makes a load safe. */
static const gx_expr *with_plain_gathers(gx_scores *scores, const gx_expr *whole,
                                         const gx_expr *part, int levels) {
    if (part->op == GX_EXPR_BRANCH || part->op == GX_EXPR_LOAD) {
        const gx_expr *plain = plain_gather(scores, part);
        return plain == part ? whole : gx_expr_replace(scores->fusion, whole, part, plain);
    }
    for (size_t i = 0; i < part->operand_count && levels > 0 && part->op != GX_EXPR_REDUCE; i++)
        if (gx_dtype_is_float(part->operands[i]->type))
            whole = with_plain_gathers(scores, whole, part->operands[i], levels - 1);
    return whole;
}

/* ---- Constant biases ---- */

typedef struct addends {
    const gx_expr *constant; /* the sum of those that are, and that move with the key */
    const gx_expr *rest;
} addends;

static void sort_addends(const gx_scores *scores, const gx_expr *sum, addends *out, int levels) {
    gx_algebra *algebra = scores->fusion->algebra;
    gx_survey survey = gx_survey_expr(scores->fusion, sum);
    if (survey.uses.count > 0 && gx_survey_is_constant(&survey) && !survey.has_loops &&
        !gx_reads_of(algebra, sum).has_argument &&
        gx_expr_uses(algebra, sum, gx_scores_key(scores).index)) {
        out->constant = gx_score_sum(algebra, out->constant, sum);
    } else if (sum->op == GX_EXPR_ADD && levels > 0) {
        sort_addends(scores, sum->operands[0], out, levels - 1);
        sort_addends(scores, sum->operands[1], out, levels - 1);
    } else {
        out->rest = gx_score_sum(algebra, out->rest, sum);
    }
}

static bool lies_along_keys(const gx_scores *scores, const gx_expr *bias) {
    gx_axis key = gx_scores_key(scores);
    return bias->op == GX_EXPR_LOAD && bias->prim->kind == GX_PRIM_CONSTANT &&
           bias->coordinates[bias->rank - 1] == key.index &&
           bias->prim->shape[bias->rank - 1]->constant % GX_SCORE_LINE_ALIGNMENT == 0;
}

/* The type of all the floats that are loaded, if they have one; else float32. */
static gx_dtype type_of_biases(const gx_survey *survey) {
    gx_dtype common = GX_NONE;
    for (size_t i = 0; i < survey->uses.count; i++) {
        gx_dtype type = survey->uses.items[i].load->prim->type;
        if (gx_dtype_is_float(type))
            common = common == GX_NONE || common == type ? type : GX_F32;
    }
    return common == GX_F16 || common == GX_BF16 ? common : GX_F32;
}

static bool only_adds_loads(const gx_expr *sum, int levels) {
    return sum->op == GX_EXPR_LOAD ||
           (sum->op == GX_EXPR_ADD && levels > 0 && only_adds_loads(sum->operands[0], levels - 1) &&
            only_adds_loads(sum->operands[1], levels - 1));
}

static const gx_expr *with_one_bias(gx_scores *scores, const gx_expr *score) {
    gx_fusion *fusion = scores->fusion;
    const gx_expr *zero = gx_expr_real(fusion->algebra, GX_F32, 0);
    addends sorted = {zero, zero};
    sort_addends(scores, score, &sorted, MOST_LEVELS);
    const gx_expr *bias = sorted.constant;
    if (bias == zero || lies_along_keys(scores, bias))
        return score;
    gx_survey survey = gx_survey_expr(fusion, bias);
    double sources = 0;
    for (size_t i = 0; i < survey.uses.count; i++)
        sources += gx_typical_elements(fusion, gx_loaded_unit(survey.uses.items[i].load));
    if (!gx_scores_have_constant_table(scores, bias) ||
        gx_scores_count(scores) / gx_scores_repeat(scores, bias) >
            sources * TABLE_GROWTH + TABLE_SLACK)
        return score;
    gx_dtype type = only_adds_loads(bias, MOST_LEVELS) ? type_of_biases(&survey) : GX_F32;
    return gx_score_sum(fusion->algebra, sorted.rest, gx_scores_line(scores, bias, type));
}

/* A bias that each run makes should lie along the keys too. */
static void order_biases(const gx_scores *scores) {
    gx_fusion *fusion = scores->fusion;
    const gx_dim *key = gx_scores_key(scores).index;
    gx_survey survey = gx_survey_expr(fusion, scores->attention->parts[GX_PART_DENSE_SCORE]);
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_expr *load = survey.uses.items[i].load;
        gx_unit *bias = gx_loaded_unit(load);
        if (bias->prim.kind != GX_PRIM_MAP || !gx_unit_is_optional(bias) ||
            bias->layout.is_chosen || bias->reduction.has_folds || bias->sharing.whole ||
            !gx_expr_uses(fusion->algebra, load, key))
            continue;
        gx_order_for_loops(fusion, load->coordinates, load->rank, &key, 1, bias->layout.order);
        bias->layout.is_chosen = true;
    }
}

/* ---- The pass ---- */

static bool fits_slots(gx_fusion *fusion, const gx_unit *unit) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    return gx_survey_source_count(fusion, &survey) < fusion->policy->max_slots;
}

static void prepare(gx_scores *scores, const gx_expr *score) {
    const gx_expr **parts = scores->attention->parts;
    if (scores->may_add_tables)
        score = with_plain_gathers(scores, score, score, MOST_LEVELS);
    parts[GX_PART_SCORE] = score;
    gx_scores_take_out_mask(scores);
    bool has_mask = parts[GX_PART_DENSE_SCORE] != score;
    if (scores->may_add_tables)
        parts[GX_PART_DENSE_SCORE] = with_one_bias(scores, parts[GX_PART_DENSE_SCORE]);
    if (!has_mask)
        parts[GX_PART_SCORE] = parts[GX_PART_DENSE_SCORE];
}

void gx_fusion_prepare_scores(gx_fusion *fusion) {
    gx_scores scores = {fusion};
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = scores.attention = fusion->units.items[i];
        if (!gx_unit_is_attention(unit))
            continue;
        const gx_expr *score =
            with_plain_factors(fusion->algebra, unit->parts[GX_PART_SCORE], MOST_LEVELS);
        scores.may_add_tables = gx_scores_have_many_queries(&scores);
        prepare(&scores, score);
        if (scores.may_add_tables && !fits_slots(fusion, unit)) {
            scores.may_add_tables = false;
            prepare(&scores, score);
        }
        if (scores.may_add_tables)
            order_biases(&scores);
    }
}
