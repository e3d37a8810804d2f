#include "ir/analysis/key_range.h"

#include "base/dtype.h"
#include "ir/analysis/reads.h"

#include <math.h>

/* Beyond every key, and yet a sum of many such numbers fits an int64. */
#define FAR (INT64_C(1) << 48)

/* Expressions share their parts, so a walk can be far longer than one is large. */
#define MOST_STEPS 1024

typedef struct search {
    gx_algebra *algebra;
    const gx_dim *key;
    double hiding; /* a score this low hides its key */
    size_t steps;
    size_t branches; /* round the part at hand, whose reads are then not safe elsewhere */
} search;

/* Holds every key that is seen. Its bounds are int64s, and may cross. */
typedef struct span {
    const gx_expr *start;
    const gx_expr *end;
    bool is_empty;
    bool is_loose; /* it may hold other keys too */
} span;

static span loosely(span within) {
    within.is_loose = true;
    return within;
}

static const gx_expr *number(const search *look, int64_t value) {
    return gx_expr_integer(look->algebra, GX_I64, value);
}

static span hull(const search *look, span within, span first, span second) {
    if (first.is_empty || second.is_empty)
        return first.is_empty ? second : first;
    within.is_loose = true;
    if (first.start != within.start && second.start != within.start)
        within.start = gx_expr_binary(look->algebra, GX_EXPR_MIN, first.start, second.start);
    if (first.end != within.end && second.end != within.end)
        within.end = gx_expr_binary(look->algebra, GX_EXPR_MAX, first.end, second.end);
    return within;
}

/* ---- Comparisons ---- */

/* `keys` * key + `rest`, where `rest` is an int64 that does not use the key. */
typedef struct linear {
    int64_t keys;
    const gx_expr *rest;
    size_t clamped; /* terms of any size: one still decides a comparison as it did, but not two */
} linear;

static void add_term(const search *look, linear *sum, const gx_expr *term, int64_t sign) {
    sum->rest =
        gx_expr_binary(look->algebra, sign > 0 ? GX_EXPR_ADD : GX_EXPR_SUB, sum->rest, term);
}

static bool add_index(const search *look, linear *sum, const gx_dim *index, int64_t sign) {
    gx_algebra *algebra = look->algebra;
    for (int64_t keys = -1; keys <= 1; keys++) {
        const gx_dim *rest = gx_dim_sub(algebra, index, gx_dim_affine(algebra, look->key, keys, 0));
        if (gx_dim_uses(algebra, rest, look->key))
            continue;
        sum->keys += sign * keys;
        add_term(look, sum, gx_expr_index(algebra, GX_I64, rest), sign);
        return true;
    }
    return false;
}

static const gx_expr *widened(const search *look, linear *sum, const gx_expr *term) {
    gx_algebra *algebra = look->algebra;
    bool is_small = term->op == GX_EXPR_CONSTANT && term->integer > -FAR && term->integer < FAR;
    if (term->type != GX_I64 || is_small)
        return gx_expr_cast(algebra, GX_I64, term);
    sum->clamped++;
    return gx_expr_binary(algebra, GX_EXPR_MAX,
                          gx_expr_binary(algebra, GX_EXPR_MIN, term, number(look, FAR)),
                          number(look, -FAR));
}

static bool add_expr(search *look, linear *sum, const gx_expr *expr, int64_t sign) {
    gx_expr_op op = expr->op;
    if ((expr->type != GX_I32 && expr->type != GX_I64) || look->steps++ >= MOST_STEPS)
        return false;
    if (op == GX_EXPR_INDEX)
        return add_index(look, sum, expr->dim, sign);
    bool uses_key = gx_expr_uses(look->algebra, expr, look->key);
    if ((op == GX_EXPR_ADD || op == GX_EXPR_SUB) && (uses_key || expr->type == GX_I64))
        return add_expr(look, sum, expr->operands[0], sign) &&
               add_expr(look, sum, expr->operands[1], op == GX_EXPR_ADD ? sign : -sign);
    if (uses_key)
        return (op == GX_EXPR_NEG || op == GX_EXPR_CAST) &&
               add_expr(look, sum, expr->operands[0], op == GX_EXPR_NEG ? -sign : sign);
    add_term(look, sum, widened(look, sum, expr), sign);
    return true;
}

/* The keys for which `sum` is above 0, or if not `is_strict` at least 0. */
static span where_positive(const search *look, span within, const linear *sum, bool is_strict) {
    gx_algebra *algebra = look->algebra;
    gx_reads reads = gx_reads_of(algebra, sum->rest);
    if (reads.has_argument || reads.has_faults || (reads.count > 0 && look->branches > 0) ||
        sum->clamped > 1 || (sum->keys != 1 && sum->keys != -1))
        return loosely(within);
    if (sum->keys == -1) {
        const gx_expr *end = gx_expr_binary(algebra, GX_EXPR_MIN, within.end, sum->rest);
        end = gx_expr_binary(algebra, GX_EXPR_ADD, end, number(look, !is_strict));
        within.end = gx_expr_binary(algebra, GX_EXPR_MIN, within.end, end);
    } else {
        const gx_expr *start =
            gx_expr_binary(algebra, GX_EXPR_SUB, number(look, is_strict), sum->rest);
        within.start = gx_expr_binary(algebra, GX_EXPR_MAX, within.start, start);
    }
    return within;
}

static span where_less(search *look, span within, const gx_expr *left, const gx_expr *right,
                       bool is_strict) {
    if (left->op == GX_EXPR_ABS && look->steps++ < MOST_STEPS) {
        const gx_expr *distance = left->operands[0];
        within = where_less(look, within, distance, right, is_strict);
        return where_less(look, within, gx_expr_unary(look->algebra, GX_EXPR_NEG, distance), right,
                          is_strict);
    }
    linear sum = {.rest = number(look, 0)};
    if (!add_expr(look, &sum, right, 1) || !add_expr(look, &sum, left, -1))
        return loosely(within);
    return where_positive(look, within, &sum, is_strict);
}

/* ---- Conditions ---- */

static span where(search *look, span within, const gx_expr *condition, bool holds);
static span where_seen(search *look, span within, const gx_expr *score);

static bool is_choice(const gx_expr *expr) {
    return expr->op == GX_EXPR_SELECT || expr->op == GX_EXPR_BRANCH;
}

/* Each side is a score, or else a condition that is to be as `holds` says. */
static span where_chosen(search *look, span within, const gx_expr *choice, bool holds) {
    span sides[2];
    for (size_t i = 0; i < GX_COUNT(sides); i++) {
        const gx_expr *side = choice->operands[1 + i];
        sides[i] = where(look, within, choice->operands[0], i == 0);
        look->branches += choice->op == GX_EXPR_BRANCH;
        sides[i] = side->type == GX_BOOL ? where(look, sides[i], side, holds)
                                         : where_seen(look, sides[i], side);
        look->branches -= choice->op == GX_EXPR_BRANCH;
    }
    return hull(look, within, sides[0], sides[1]);
}

/* A test of a mask of numbers, such as tril(ones) == 0, as a test of what chose them; or NULL. */
static const gx_expr *test_of_choice(gx_algebra *algebra, const gx_expr *test) {
    bool is_cast = test->op == GX_EXPR_CAST;
    const gx_expr *choice = test->operands[0];
    if ((!is_cast && (test->op != GX_EXPR_EQUAL || test->operands[1]->op != GX_EXPR_CONSTANT)) ||
        !is_choice(choice))
        return NULL;
    const gx_expr *sides[2];
    for (size_t i = 0; i < GX_COUNT(sides); i++) {
        const gx_expr *side = choice->operands[1 + i];
        sides[i] = is_cast ? gx_expr_cast(algebra, GX_BOOL, side)
                           : gx_expr_binary(algebra, GX_EXPR_EQUAL, side, test->operands[1]);
    }
    return (choice->op == GX_EXPR_BRANCH ? gx_expr_branch : gx_expr_select)(
        algebra, choice->operands[0], sides[0], sides[1]);
}

static span where(search *look, span within, const gx_expr *condition, bool holds) {
    gx_expr_op op = condition->op;
    const gx_expr *first = condition->operands[0];
    const gx_expr *second = condition->operands[1];
    if (within.is_empty || look->steps++ >= MOST_STEPS)
        return loosely(within);
    if (op == GX_EXPR_CONSTANT) {
        within.is_empty = (condition->integer != 0) != holds;
        return within;
    }
    if (op == GX_EXPR_NOT)
        return where(look, within, first, !holds);
    if (op == (holds ? GX_EXPR_AND : GX_EXPR_OR))
        return where(look, where(look, within, first, holds), second, holds);
    if (op == GX_EXPR_AND || op == GX_EXPR_OR) {
        span some = where(look, within, first, holds);
        return hull(look, within, some, where(look, within, second, holds));
    }
    if (op == GX_EXPR_NOT_NEGATIVE) {
        linear sum = {.rest = number(look, 0)};
        bool is_linear = add_index(look, &sum, condition->dim, holds ? 1 : -1);
        return is_linear ? where_positive(look, within, &sum, !holds) : loosely(within);
    }
    if (op == GX_EXPR_LESS || op == GX_EXPR_LESS_EQUAL)
        return where_less(look, within, holds ? first : second, holds ? second : first,
                          (op == GX_EXPR_LESS) == holds);
    if (is_choice(condition))
        return where_chosen(look, within, condition, holds);
    const gx_expr *plainer = test_of_choice(look->algebra, condition);
    return plainer ? where(look, within, plainer, holds) : loosely(within);
}

/* ---- Scores ---- */

/* Whether a hidden key stays hidden under this operation on operand 0. */
static bool keeps_hidden(const search *look, const gx_expr *score) {
    if (score->op == GX_EXPR_MUL || score->op == GX_EXPR_DIV) {
        const gx_expr *factor = score->operands[1];
        return isinf(look->hiding) && factor->op == GX_EXPR_CONSTANT && factor->real > 0 &&
               isfinite(factor->real);
    }
    return score->op == GX_EXPR_SUB ||
           (score->op == GX_EXPR_NARROW && gx_dtype_bits(score->stored) == 16);
}

static span where_seen(search *look, span within, const gx_expr *score) {
    if (within.is_empty || score->type != GX_F32 || look->steps++ >= MOST_STEPS)
        return within;
    if (score->op == GX_EXPR_CONSTANT) {
        within.is_empty = score->real <= look->hiding;
        return within;
    }
    if (is_choice(score))
        return where_chosen(look, within, score, true);
    if (score->op == GX_EXPR_ADD)
        return where_seen(look, where_seen(look, within, score->operands[0]), score->operands[1]);
    return keeps_hidden(look, score) ? where_seen(look, within, score->operands[0]) : within;
}

static span all_keys(const search *look, gx_axis key) {
    return (span){number(look, 0), gx_expr_index(look->algebra, GX_I64, key.extent)};
}

static gx_key_span clamped(const search *look, gx_axis key, span found) {
    const span all = all_keys(look, key);
    if (found.is_empty || gx_dim_is_constant(key.index, NULL))
        found = loosely(all);
    return (gx_key_span){gx_expr_binary(look->algebra, GX_EXPR_MIN, found.start, all.end),
                         gx_expr_binary(look->algebra, GX_EXPR_MAX, found.end, all.start),
                         !found.is_loose};
}

gx_key_span gx_keys_where(gx_algebra *algebra, const gx_expr *condition, gx_axis key) {
    search look = {algebra, key.index};
    return clamped(&look, key, where(&look, all_keys(&look, key), condition, true));
}

gx_key_span gx_keys_above(gx_algebra *algebra, const gx_expr *score, gx_axis key, double hiding) {
    search look = {algebra, key.index, hiding};
    return clamped(&look, key, loosely(where_seen(&look, all_keys(&look, key), score)));
}

gx_key_range gx_key_range_all(gx_algebra *algebra, gx_axis key) {
    return (gx_key_range){gx_expr_integer(algebra, GX_I64, 0),
                          gx_expr_index(algebra, GX_I64, key.extent),
                          .is_dense = gx_expr_integer(algebra, GX_BOOL, 0)};
}
