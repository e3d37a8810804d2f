#include "backends/cpu/access.h"

#include "base/checked.h"

enum {
    SHORT_LOOP = 12,
    FEWEST_CHANNELS = 5,
    FEW_PIECES = 4,
    WIDEST_JOINED = 512
};

bool gx_cpu_is_short(const gx_dim *extent) {
    return gx_dim_is_constant(extent, NULL) && extent->constant < SHORT_LOOP;
}

/* Whether `dim` goes up by one with the variable `index`, for long at a time. */
static bool counts_with(const gx_dim *dim, const gx_dim *index) {
    for (size_t i = 0; i < dim->term_count && index->term_count > 0; i++) {
        const gx_atom *atom = dim->terms[i].factors[0];
        if (dim->terms[i].coefficient != 1 || dim->terms[i].factor_count != 1)
            continue;
        if (atom == index->terms[0].factors[0] ||
            (atom->kind == GX_ATOM_MOD && !gx_cpu_is_short(atom->right) &&
             counts_with(atom->left, index)))
            return true;
    }
    return false;
}

typedef struct search {
    gx_algebra *algebra;
    gx_axis axis;
    const gx_dim *other;
    bool is_found;
    const gx_dim *period;
    int64_t piece; /* if not 0, a period is wanted that is a few times this */
} search;

/* Shows each offset as if it were a read. */
static void visit_stores(gx_stores stores, void (*visit)(void *, const gx_expr *), search *look) {
    for (size_t i = 0; i < stores.count; i++) {
        const gx_store *store = &stores.items[i];
        visit(look, &(gx_expr){.op = GX_EXPR_READ, .dim = store->offset});
        gx_expr_visit(look->algebra, store->value, visit, look);
        if (store->condition)
            gx_expr_visit(look->algebra, store->condition, visit, look);
    }
}

static void look_for_run(void *context, const gx_expr *expr) {
    search *look = context;
    if (expr->op == GX_EXPR_READ && counts_with(expr->dim, look->axis.index) &&
        (!look->other || gx_dim_uses(look->algebra, expr->dim, look->other)))
        look->is_found = true;
}

bool gx_cpu_runs_well(gx_algebra *algebra, const gx_expr *expr, gx_axis axis, const gx_dim *other) {
    search look = {algebra, axis, other};
    if (!gx_cpu_is_short(axis.extent))
        gx_expr_visit(algebra, expr, look_for_run, &look);
    return look.is_found;
}

static void look_for_transpose(void *context, const gx_expr *expr) {
    search *look = context;
    if (expr->op == GX_EXPR_READ && !counts_with(expr->dim, look->other))
        look_for_run(context, expr);
}

bool gx_cpu_transposes(gx_algebra *algebra, gx_stores stores, gx_axis lanes, gx_axis rows) {
    search look = {algebra, rows, lanes.index};
    visit_stores(stores, look_for_transpose, &look);
    return look.is_found;
}

static bool divides(gx_algebra *algebra, const gx_dim *divisor, const gx_dim *size) {
    return gx_dim_is(gx_dim_mod(algebra, size, divisor), 0);
}

/* Of a quotient or remainder of the variable, or of a quotient of it; else NULL. */
static const gx_dim *period_of(const search *look, const gx_atom *atom) {
    if ((atom->kind != GX_ATOM_DIV && atom->kind != GX_ATOM_MOD) || !atom->right->is_size)
        return NULL;
    if (gx_dim_sub(look->algebra, atom->left, look->axis.index)->is_size)
        return atom->right;
    const gx_atom *inner = atom->left->terms[0].factors[0];
    const gx_dim *period = inner->kind == GX_ATOM_DIV && gx_atom_dim(inner) == atom->left
                               ? period_of(look, inner)
                               : NULL;
    return period ? gx_dim_mul(look->algebra, period, atom->right) : NULL;
}

static bool is_better(const search *look, const gx_dim *period) {
    if (look->piece > 0)
        return gx_dim_is_constant(period, NULL) && period->constant > look->period->constant &&
               period->constant <= gx_min(FEW_PIECES * look->piece, WIDEST_JOINED);
    if (!look->period)
        return true;
    return divides(look->algebra, period, look->period);
}

static void look_at_divisors(search *look, const gx_dim *dim) {
    gx_algebra *algebra = look->algebra;
    for (size_t i = 0; i < dim->term_count; i++) {
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            if (!atom->right || !gx_dim_uses(algebra, atom->left, look->axis.index))
                continue;
            look_at_divisors(look, atom->left);
            const gx_dim *period = period_of(look, atom);
            if (period && divides(algebra, period, look->axis.extent) && is_better(look, period))
                look->period = period;
        }
    }
}

static void look_for_period(void *context, const gx_expr *expr) {
    if (expr->dim)
        look_at_divisors(context, expr->dim);
}

const gx_dim *gx_cpu_period(gx_algebra *algebra, const gx_expr *expr, gx_axis axis) {
    search look = {algebra, axis};
    gx_expr_visit(algebra, expr, look_for_period, &look);
    return look.period;
}

const gx_dim *gx_cpu_period_of_stores(gx_algebra *algebra, gx_stores stores, gx_axis axis) {
    search look = {algebra, axis};
    visit_stores(stores, look_for_period, &look);
    if (look.period && !gx_cpu_is_short(look.period) &&
        gx_dim_is_constant(look.period, &look.piece))
        visit_stores(stores, look_for_period, &look);
    return look.period;
}

static bool is_window(gx_algebra *algebra, const gx_expr *fold, gx_axis row, gx_axis column) {
    const gx_expr *pixel = fold->operands[0];
    int64_t taps = 0;
    if (fold->type != GX_F32 || (fold->fold != GX_EXPR_ADD && fold->fold != GX_EXPR_MAX) ||
        !gx_dim_is_constant(fold->axis.extent, &taps) || taps < 2 || taps > GX_CPU_MOST_TAPS)
        return false;
    if (pixel->op == GX_EXPR_MUL && fold->fold == GX_EXPR_ADD &&
        !gx_expr_uses(algebra, pixel->operands[1], row.index))
        pixel = pixel->operands[0];
    if (pixel->op == GX_EXPR_BRANCH && pixel->operands[2]->op == GX_EXPR_CONSTANT)
        pixel = pixel->operands[1];
    return pixel->op == GX_EXPR_READ && gx_dim_uses(algebra, pixel->dim, row.index) &&
           gx_dim_uses(algebra, pixel->dim, fold->axis.index) &&
           counts_with(pixel->dim, column.index) &&
           (!gx_dim_is_constant(column.extent, NULL) || column.extent->constant >= FEWEST_CHANNELS);
}

/* `steps_left` bounds the search, which meets shared parts again and again. */
static const gx_expr *window_in(gx_algebra *algebra, const gx_expr *expr, gx_axis row,
                                gx_axis column, int *steps_left) {
    if (expr->op == GX_EXPR_REDUCE)
        return is_window(algebra, expr, row, column) ? expr : NULL;
    const gx_expr *found = NULL;
    for (size_t i = 0; expr->op != GX_EXPR_BRANCH && i < expr->operand_count && !found; i++)
        if ((*steps_left)-- > 0)
            found = window_in(algebra, expr->operands[i], row, column, steps_left);
    return found;
}

const gx_expr *gx_cpu_find_window(gx_algebra *algebra, gx_stores stores, gx_axis row,
                                  gx_axis column) {
    int steps_left = 256;
    if (stores.count != 1 || stores.items[0].condition)
        return NULL;
    return window_in(algebra, stores.items[0].value, row, column, &steps_left);
}
