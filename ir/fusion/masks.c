/* Takes the mask out of attention's score, and says instead which keys each query sees. A mask is
 * taken apart into conditions that must all hold. One that compares positions gives its bounds as
 * formulas. The others are *summarised*: a table has the first key that they leave, the last, and
 * how many they leave, so that a query whose keys have no holes can be told. */
#include "base/dtype.h"
#include "ir/analysis/key_range.h"
#include "ir/analysis/reads.h"
#include "ir/external_weights.h"
#include "ir/fusion/scores.h"

#include <math.h>

/* A score as low as float16's lowest weighs nothing beside an ordinary one. */
#define HIDING (-65000.0)
#define LEAST_ORDINARY (-30000.0)

/* Expressions share their parts, so a walk can be far longer than one is large. */
#define MOST_STEPS 256

/* Conditions of one kind share a summary, which is then no larger than any of them needs. */
typedef enum summary_kind {
    SUMMARY_CONSTANT, /* made at set-up */
    SUMMARY_OF_KEYS,  /* the same for all of a sequence's queries, as with padding */
    SUMMARY_OF_PAIRS,
    SUMMARY_KINDS
} summary_kind;

enum {
    COLUMN_START,
    COLUMN_END,
    COLUMN_PLAIN_KEYS,
    SUMMARY_COLUMNS
};

/* Of a key. A mask of numbers may neither hide it nor leave its score as it is. */
typedef struct verdict {
    const gx_expr *is_plain;
    const gx_expr *is_hidden;
} verdict;

/* What has been taken out so far. */
typedef struct mask {
    gx_key_span span;
    const gx_expr *sees_keys;         /* of the query */
    verdict summaries[SUMMARY_KINDS]; /* NULL for none */
    bool is_finite;                   /* some of it hides by a value above -inf */
} mask;

typedef struct walk {
    gx_scores *scores;
    gx_algebra *algebra;
    gx_axis key;
    mask taken;
    size_t steps;
} walk;

static const gx_expr *truth(const walk *look, bool value) {
    return gx_expr_integer(look->algebra, GX_BOOL, value);
}

static const gx_expr *both(const walk *look, const gx_expr *left, const gx_expr *right) {
    return gx_expr_binary(look->algebra, GX_EXPR_AND, left, right);
}

static const gx_expr *negated(const walk *look, const gx_expr *condition) {
    return gx_expr_unary(look->algebra, GX_EXPR_NOT, condition);
}

static gx_key_span overlap(const walk *look, gx_key_span first, gx_key_span second) {
    const gx_key_range all = gx_key_range_all(look->algebra, look->key);
    if (first.start == all.start || first.start == second.start)
        first.start = second.start;
    else if (second.start != all.start)
        first.start = gx_expr_binary(look->algebra, GX_EXPR_MAX, first.start, second.start);
    if (first.end == all.end || first.end == second.end)
        first.end = second.end;
    else if (second.end != all.end)
        first.end = gx_expr_binary(look->algebra, GX_EXPR_MIN, first.end, second.end);
    return first;
}

/* Whether `expr` can be computed apart from the score. */
static bool stands_alone(const walk *look, const gx_expr *expr) {
    gx_survey survey = gx_survey_expr(look->scores->fusion, expr);
    return !survey.has_faults && !survey.has_loops &&
           !gx_reads_of(look->algebra, expr).has_argument;
}

/* What a stored map is made of, if `expr` loads one that is plain and small; else NULL. */
static const gx_expr *opened(const walk *look, const gx_expr *expr) {
    if (expr->op != GX_EXPR_LOAD || expr->prim->kind != GX_PRIM_MAP ||
        !look->scores->may_add_tables)
        return NULL;
    const gx_expr *body = gx_load_expand(look->scores->fusion, expr);
    gx_survey survey = gx_survey_expr(look->scores->fusion, body);
    return survey.size <= GX_KERNEL_SIZE_LIMIT / 4 && stands_alone(look, body) ? body : NULL;
}

/* ---- Conditions ---- */

/* A mask that no two heads share would be read as often by its summary as by attention. */
static bool summarise(walk *look, verdict added) {
    gx_scores *scores = look->scores;
    if (!scores->may_add_tables || !stands_alone(look, added.is_plain))
        return false;
    summary_kind kind = gx_scores_have_constant_table(scores, added.is_plain) ? SUMMARY_CONSTANT
                        : gx_scores_use_rows(scores, added.is_plain)          ? SUMMARY_OF_PAIRS
                                                                              : SUMMARY_OF_KEYS;
    if ((kind == SUMMARY_OF_PAIRS && gx_scores_repeat(scores, added.is_plain) <= 1) ||
        !gx_scores_are_many(scores) || !gx_dim_at_most(look->algebra, look->key.extent, INT32_MAX))
        return false;
    scores->summarised_keys = look->key.extent;
    verdict *all = &look->taken.summaries[kind];
    if (all->is_plain)
        added =
            (verdict){both(look, all->is_plain, added.is_plain),
                      gx_expr_binary(look->algebra, GX_EXPR_OR, all->is_hidden, added.is_hidden)};
    *all = added;
    return true;
}

static bool take_term(walk *look, const gx_expr *term) {
    if (!stands_alone(look, term))
        return false;
    if (!gx_expr_uses(look->algebra, term, look->key.index)) {
        look->taken.sees_keys = both(look, look->taken.sees_keys, term);
        return true;
    }
    gx_key_span span = gx_keys_where(look->algebra, term, look->key);
    if (span.is_exact)
        look->taken.span = overlap(look, look->taken.span, span);
    return span.is_exact || summarise(look, (verdict){term, negated(look, term)});
}

static const gx_expr *take_condition(walk *look, const gx_expr *condition, bool holds);

/* A stored condition is worth opening if none of its own needs a summary of pairs. */
static bool take_opened(walk *look, const gx_expr *load, bool holds) {
    const gx_expr *body = opened(look, load);
    if (!body || gx_loaded_unit(load)->is_constant || !gx_scores_use_rows(look->scores, load))
        return false;
    const mask before = look->taken;
    if (take_condition(look, body, holds) == truth(look, true) &&
        look->taken.summaries[SUMMARY_OF_PAIRS].is_plain ==
            before.summaries[SUMMARY_OF_PAIRS].is_plain)
        return true;
    look->taken = before;
    return false;
}

/* A key is seen where `condition` is as `holds` says. Returns what must still be true for that. */
static const gx_expr *take_condition(walk *look, const gx_expr *condition, bool holds) {
    const gx_expr *term = holds ? condition : negated(look, condition);
    if (condition->op == GX_EXPR_CONSTANT || look->steps++ >= MOST_STEPS)
        return term;
    if (condition->op == GX_EXPR_NOT)
        return take_condition(look, condition->operands[0], !holds);
    if (condition->op == (holds ? GX_EXPR_AND : GX_EXPR_OR)) {
        const gx_expr *first = take_condition(look, condition->operands[0], holds);
        return both(look, first, take_condition(look, condition->operands[1], holds));
    }
    return take_opened(look, condition, holds) || take_term(look, term) ? truth(look, true) : term;
}

/* ---- Scores. The whole score has each part `scale` times. ---- */

static const gx_expr *take_score(walk *look, const gx_expr *score, double scale);

static bool hides(const gx_expr *expr, double scale) {
    return expr->op == GX_EXPR_CONSTANT && expr->type == GX_F32 && expr->real * scale <= HIDING;
}

/* Side `seen` of the choice is the score, and the other hides. Under a branch, loads stay. */
static const gx_expr *take_choice(walk *look, const gx_expr *choice, size_t seen, double scale) {
    const gx_expr *condition = choice->operands[0];
    const gx_expr *score = choice->operands[seen];
    const gx_expr *hidden = choice->operands[3 - seen];
    gx_reads reads = gx_reads_of(look->algebra, score);
    if (choice->op == GX_EXPR_BRANCH && (reads.count > 0 || reads.has_faults))
        return choice;
    const gx_expr *left = take_condition(look, condition, seen == 1);
    bool is_unchanged = left == (seen == 1 ? condition : negated(look, condition));
    look->taken.is_finite |= !is_unchanged && isfinite(hidden->real);
    bool is_zero = seen == 2 && condition->op == GX_EXPR_CAST && condition->operands[0] == score;
    const gx_expr *rest =
        is_zero ? gx_expr_real(look->algebra, GX_F32, 0) : take_score(look, score, scale);
    return is_unchanged && (is_zero || rest == score)
               ? choice
               : gx_expr_select(look->algebra, left, rest, hidden);
}

static bool constant_hides(gx_scores *scores, const gx_prim *prim) {
    bool *known = gx_table_get_by_address(&scores->masks, prim);
    if (known)
        return *known;
    known = GX_NEW(scores->fusion->arena, bool);
    const void *data = gx_weight_contents(scores->fusion->arena, prim->constant);
    int64_t count = gx_tensor_count(prim->constant);
    for (int64_t i = 0; i < count && !*known; i++)
        *known = gx_element_real(prim->type, data, i) <= HIDING;
    gx_table_put_by_address(&scores->masks, scores->fusion->arena, prim, known);
    return *known;
}

static void note_hiding(void *context, const gx_expr *expr) {
    *(bool *)context |= hides(expr, 1);
}

/* Whether an addend may well be a mask of numbers. What comes from outside may be anything. */
static bool may_be_mask(const walk *look, const gx_expr *addend) {
    if (addend->op == GX_EXPR_LOAD && addend->prim->kind == GX_PRIM_CONSTANT)
        return constant_hides(look->scores, addend->prim);
    if (addend->op == GX_EXPR_LOAD)
        return addend->prim->kind == GX_PRIM_INPUT || addend->prim->kind == GX_PRIM_SCATTER;
    bool has_hiding = false;
    gx_expr_visit(look->algebra, addend, note_hiding, &has_hiding);
    return has_hiding;
}

static bool take_numbers(walk *look, const gx_expr *addend, double scale) {
    gx_algebra *algebra = look->algebra;
    if (!look->scores->may_add_tables || !gx_expr_uses(algebra, addend, look->key.index) ||
        !may_be_mask(look, addend))
        return false;
    const verdict numbers = {
        gx_expr_binary(algebra, GX_EXPR_EQUAL, addend, gx_expr_real(algebra, GX_F32, 0)),
        gx_expr_binary(algebra, GX_EXPR_LESS_EQUAL, addend,
                       gx_expr_real(algebra, GX_F32, HIDING / scale))};
    if (!summarise(look, numbers))
        return false;
    look->taken.is_finite = true;
    return true;
}

/* A stored sum of a mask and a bias leaves the bias, which needs a table unless it has one. */
static const gx_expr *take_stored(walk *look, const gx_expr *load, const gx_expr *body,
                                  double scale) {
    const mask before = look->taken;
    const gx_expr *rest = take_score(look, body, scale);
    if (rest != body && rest->operand_count == 0)
        return rest;
    if (rest != body && gx_scores_are_many(look->scores))
        return gx_scores_line(look->scores, rest, load->prim->type);
    look->taken = before;
    return load;
}

/* Returns the score of a key that all that has been taken out leaves as it is. */
static const gx_expr *take_score(walk *look, const gx_expr *score, double scale) {
    gx_algebra *algebra = look->algebra;
    gx_expr_op op = score->op;
    const gx_expr *const *operands = score->operands;
    if (score->type != GX_F32 || look->steps++ >= MOST_STEPS)
        return score;
    for (size_t seen = 1; seen <= 2 && (op == GX_EXPR_SELECT || op == GX_EXPR_BRANCH); seen++)
        if (hides(operands[3 - seen], scale))
            return take_choice(look, score, seen, scale);
    if (op == GX_EXPR_ADD) {
        const gx_expr *first = take_score(look, operands[0], scale);
        return gx_score_sum(algebra, first, take_score(look, operands[1], scale));
    }
    if (op == GX_EXPR_MUL && gx_score_is_factor(operands[1]))
        return gx_expr_binary(algebra, op, take_score(look, operands[0], scale * operands[1]->real),
                              operands[1]);
    if (op == GX_EXPR_NARROW && gx_dtype_bits(score->stored) == 16)
        return gx_expr_narrow(algebra, score->stored, take_score(look, operands[0], scale));
    const gx_expr *body = opened(look, score);
    if (body)
        return take_stored(look, score, body, scale);
    return take_numbers(look, score, scale) ? gx_expr_real(algebra, GX_F32, 0) : score;
}

/* ---- The range ---- */

static const gx_expr *fold_over_keys(const walk *look, size_t column, const gx_expr *condition) {
    static const gx_expr_op folds[] = {GX_EXPR_MIN, GX_EXPR_MAX, GX_EXPR_ADD};
    gx_algebra *algebra = look->algebra;
    gx_axis key = gx_scores_axis(look->scores, -1 - (int64_t)column, look->key.extent);
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *const where_true[] = {key.extent, zero, gx_dim_constant(algebra, 1)};
    const gx_dim *const where_false[] = {key.index, gx_dim_affine(algebra, key.index, 1, 1), zero};
    return gx_expr_reduce(algebra, folds[column], key,
                          gx_expr_select(algebra,
                                         gx_expr_at(algebra, condition, look->key.index, key.index),
                                         gx_expr_index(algebra, GX_I32, where_true[column]),
                                         gx_expr_index(algebra, GX_I32, where_false[column])));
}

/* Narrows the span to a summary's, and returns whether that has no holes. */
static const gx_expr *apply_summary(walk *look, verdict keys) {
    gx_algebra *algebra = look->algebra;
    gx_axis column = gx_axis_new(algebra, gx_dim_constant(algebra, SUMMARY_COLUMNS));
    const gx_expr *body = fold_over_keys(look, COLUMN_PLAIN_KEYS, keys.is_plain);
    for (size_t i = COLUMN_PLAIN_KEYS; i-- > 0;)
        body = gx_expr_select(
            algebra,
            gx_expr_index_less(algebra, column.index, gx_dim_constant(algebra, (int64_t)i + 1)),
            fold_over_keys(look, i, keys.is_hidden), body);
    const gx_expr *load = gx_scores_table(look->scores, body, column, GX_I32);
    const gx_expr *entries[SUMMARY_COLUMNS];
    for (size_t i = 0; i < SUMMARY_COLUMNS; i++)
        entries[i] = gx_expr_cast(
            algebra, GX_I64,
            gx_expr_at(algebra, load, column.index, gx_dim_constant(algebra, (int64_t)i)));
    look->taken.span =
        overlap(look, look->taken.span, (gx_key_span){entries[COLUMN_START], entries[COLUMN_END]});
    return gx_expr_binary(
        algebra, GX_EXPR_LESS_EQUAL,
        gx_expr_binary(algebra, GX_EXPR_SUB, entries[COLUMN_END], entries[COLUMN_START]),
        entries[COLUMN_PLAIN_KEYS]);
}

typedef struct test_finder {
    gx_algebra *algebra;
    bool tests_product;
} test_finder;

static void note_test(void *context, const gx_expr *expr) {
    test_finder *finder = context;
    finder->tests_product |=
        expr->type == GX_BOOL && gx_reads_of(finder->algebra, expr).has_argument;
}

/* Whether a product of 0 tells what becomes of any other, and can be tried with no harm. */
static bool can_be_tried(const walk *look, const gx_expr *score) {
    test_finder finder = {look->algebra};
    gx_expr_visit(look->algebra, score, note_test, &finder);
    return !finder.tests_product && !gx_reads_of(look->algebra, score).has_faults;
}

/* Whether the last key before `end`, which must be above 0, has an ordinary score. */
static const gx_expr *ends_ordinarily(const walk *look, const gx_expr *score, const gx_expr *end) {
    gx_algebra *algebra = look->algebra;
    const gx_dim *last = gx_dim_from_data(
        algebra, gx_expr_binary(algebra, GX_EXPR_SUB, end, gx_expr_integer(algebra, GX_I64, 1)),
        look->key.extent);
    score = gx_expr_replace(look->scores->fusion, score, gx_expr_argument(algebra, GX_F32, 0),
                            gx_expr_real(algebra, GX_F32, 0));
    return gx_expr_binary(algebra, GX_EXPR_LESS, gx_expr_real(algebra, GX_F32, LEAST_ORDINARY),
                          gx_expr_at(algebra, score, look->key.index, last));
}

static void set_parts(const walk *look, const gx_expr *dense_score, gx_key_span span,
                      const gx_expr *is_dense) {
    const gx_expr **parts = look->scores->attention->parts;
    parts[GX_PART_DENSE_SCORE] = dense_score;
    parts[GX_PART_KEY_START] = span.start;
    parts[GX_PART_KEY_END] = span.end;
    parts[GX_PART_IS_DENSE] = dense_score == parts[GX_PART_SCORE] ? truth(look, true) : is_dense;
}

/* A query whose scores are all near a finite lowest value weighs its masked keys too. So the span
 * then holds only for a query that is seen to have an ordinary score, and `safe` for the others. */
static void set_finite_parts(const walk *look, const gx_expr *dense_score, gx_key_span safe,
                             const gx_expr *is_whole) {
    gx_algebra *algebra = look->algebra;
    const gx_expr *score = look->scores->attention->parts[GX_PART_SCORE];
    gx_key_span span = look->taken.span;
    if (!can_be_tried(look, score)) {
        set_parts(look, score, safe, truth(look, true));
        return;
    }
    const gx_expr *holds = gx_expr_branch(
        algebra,
        both(look, look->taken.sees_keys,
             gx_expr_binary(algebra, GX_EXPR_LESS, span.start, span.end)),
        gx_expr_branch(algebra, is_whole, ends_ordinarily(look, dense_score, span.end),
                       ends_ordinarily(look, score, span.end)),
        truth(look, false));
    span.start = gx_expr_select(algebra, holds, span.start, safe.start);
    span.end = gx_expr_select(algebra, holds, span.end, safe.end);
    set_parts(look, dense_score, span, both(look, holds, is_whole));
}

void gx_scores_take_out_mask(gx_scores *scores) {
    gx_algebra *algebra = scores->fusion->algebra;
    const gx_expr *score = scores->attention->parts[GX_PART_SCORE];
    walk look = {scores, algebra, gx_scores_key(scores)};
    const gx_key_range all = gx_key_range_all(algebra, look.key);
    look.taken = (mask){{all.start, all.end}, truth(&look, true)};
    if (scores->attention->product->attention.weight) {
        set_parts(&look, score, look.taken.span, truth(&look, true));
        return;
    }
    const gx_expr *dense_score = take_score(&look, score, 1);
    const gx_expr *is_whole = truth(&look, true);
    for (size_t i = 0; i < SUMMARY_KINDS; i++)
        if (look.taken.summaries[i].is_plain)
            is_whole = both(&look, is_whole, apply_summary(&look, look.taken.summaries[i]));
    gx_key_span sure = gx_keys_above(algebra, dense_score, look.key, -INFINITY);
    gx_key_span likely = gx_keys_above(algebra, dense_score, look.key, HIDING);
    gx_key_span *span = &look.taken.span;
    *span = overlap(&look, overlap(&look, *span, sure), likely);
    if (look.taken.is_finite || (likely.start != sure.start && likely.start != all.start) ||
        (likely.end != sure.end && likely.end != all.end)) {
        set_finite_parts(&look, dense_score, gx_keys_above(algebra, score, look.key, -INFINITY),
                         is_whole);
        return;
    }
    span->end = gx_expr_select(algebra, look.taken.sees_keys, span->end, all.start);
    set_parts(&look, dense_score, *span, is_whole);
}
