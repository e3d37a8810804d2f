#include "backends/codegen/key_limit.h"

#include <math.h>

typedef struct limit_search {
    gx_algebra *algebra;
    const gx_dim *key;
    const gx_expr *limit; /* int64; no key from here on is seen */
    bool is_found;
} limit_search;

static void lower_limit(limit_search *search, const gx_expr *bound, bool is_included) {
    gx_algebra *algebra = search->algebra;
    if (gx_expr_uses(algebra, bound, search->key))
        return;
    const gx_expr *end =
        gx_expr_binary(algebra, GX_EXPR_MIN, search->limit, gx_expr_cast(algebra, GX_I64, bound));
    end = gx_expr_binary(algebra, GX_EXPR_ADD, end, gx_expr_integer(algebra, GX_I64, is_included));
    search->limit = gx_expr_binary(algebra, GX_EXPR_MIN, search->limit, end);
    search->is_found = true;
}

static bool is_key(const limit_search *search, const gx_expr *expr) {
    return expr->op == GX_EXPR_INDEX && expr->dim == search->key &&
           (expr->type == GX_I32 || expr->type == GX_I64);
}

/* `condition` holds for every key that is seen. */
static void search_condition(limit_search *search, const gx_expr *condition) {
    gx_algebra *algebra = search->algebra;
    gx_expr_op op = condition->op;
    if (op == GX_EXPR_AND) {
        search_condition(search, condition->operands[0]);
        search_condition(search, condition->operands[1]);
    } else if (op == GX_EXPR_NOT_NEGATIVE) {
        const gx_dim *last = gx_dim_add(algebra, condition->dim, search->key);
        lower_limit(search, gx_expr_index(algebra, GX_I64, last), true);
    } else if ((op == GX_EXPR_LESS || op == GX_EXPR_LESS_EQUAL) &&
               is_key(search, condition->operands[0])) {
        lower_limit(search, condition->operands[1], op == GX_EXPR_LESS_EQUAL);
    }
}

static void note_argument(void *context, const gx_expr *expr) {
    *(bool *)context |= expr->op == GX_EXPR_ARGUMENT;
}

static bool uses_product(gx_algebra *algebra, const gx_expr *expr) {
    bool is_used = false;
    gx_expr_visit(algebra, expr, note_argument, &is_used);
    return is_used;
}

gx_key_limit gx_key_limit_find(gx_algebra *algebra, const gx_attention *attention, bool is_wanted) {
    const gx_expr *score = attention->score;
    limit_search search = {algebra, attention->key.index,
                           gx_expr_index(algebra, GX_I64, attention->key.extent)};
    bool chooses = score->op == GX_EXPR_SELECT || score->op == GX_EXPR_BRANCH;
    if (is_wanted && chooses && score->operands[2]->op == GX_EXPR_CONSTANT &&
        score->operands[2]->real == -INFINITY && !uses_product(algebra, score->operands[0]))
        search_condition(&search, score->operands[0]);
    const gx_expr *limit =
        gx_expr_binary(algebra, GX_EXPR_MAX, search.limit, gx_expr_integer(algebra, GX_I64, 0));
    return (gx_key_limit){limit, search.is_found};
}
