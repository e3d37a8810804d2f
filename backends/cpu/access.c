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

bool gx_cpu_counts_with(const gx_dim *dim, const gx_dim *index) {
    for (size_t i = 0; i < dim->term_count && index->term_count > 0; i++) {
        const gx_atom *atom = dim->terms[i].factors[0];
        if (dim->terms[i].coefficient != 1 || dim->terms[i].factor_count != 1)
            continue;
        if (atom == index->terms[0].factors[0] ||
            (atom->kind == GX_ATOM_MOD && !gx_cpu_is_short(atom->right) &&
             gx_cpu_counts_with(atom->left, index)))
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
    int64_t piece;       /* if not 0, a period is wanted that is a few times this */
    const gx_dim *below; /* if not NULL, one is wanted that is a greater multiple of this */
} search;

void gx_cpu_visit_stores(gx_algebra *algebra, gx_stores stores,
                         void (*visit)(void *context, const gx_expr *expr), void *context) {
    for (size_t i = 0; i < stores.count; i++) {
        const gx_store *store = &stores.items[i];
        visit(context, &(gx_expr){.op = GX_EXPR_READ, .dim = store->offset});
        gx_expr_visit(algebra, store->value, visit, context);
        if (store->condition)
            gx_expr_visit(algebra, store->condition, visit, context);
    }
}

static void look_for_run(void *context, const gx_expr *expr) {
    search *look = context;
    if (expr->op == GX_EXPR_READ && gx_cpu_counts_with(expr->dim, look->axis.index) &&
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
    if (expr->op == GX_EXPR_READ && !gx_cpu_counts_with(expr->dim, look->other))
        look_for_run(context, expr);
}

bool gx_cpu_transposes(gx_algebra *algebra, gx_stores stores, gx_axis lanes, gx_axis rows) {
    search look = {algebra, rows, lanes.index};
    gx_cpu_visit_stores(algebra, stores, look_for_transpose, &look);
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
    if (look->below && (period == look->below || !divides(look->algebra, look->below, period)))
        return false;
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
    gx_cpu_visit_stores(algebra, stores, look_for_period, &look);
    if (look.period && !gx_cpu_is_short(look.period) &&
        gx_dim_is_constant(look.period, &look.piece))
        gx_cpu_visit_stores(algebra, stores, look_for_period, &look);
    return look.period;
}

size_t gx_cpu_periods(gx_algebra *algebra, gx_stores stores, gx_axis axis,
                      const gx_dim *out[GX_CPU_MOST_PERIODS]) {
    for (size_t count = 0; count < GX_CPU_MOST_PERIODS; count++) {
        search look = {algebra, axis, .below = count > 0 ? out[count - 1] : NULL};
        gx_cpu_visit_stores(algebra, stores, look_for_period, &look);
        if (!look.period || look.period == axis.extent)
            return count;
        out[count] = look.period;
    }
    return GX_CPU_MOST_PERIODS;
}

static void look_for_branch(void *context, const gx_expr *expr) {
    search *look = context;
    look->is_found |=
        expr->op == GX_EXPR_NOT_NEGATIVE && gx_cpu_counts_with(expr->dim, look->axis.index);
    if (expr->op == GX_EXPR_NOT_NEGATIVE && !look->is_found)
        look->is_found =
            gx_cpu_counts_with(gx_dim_affine(look->algebra, expr->dim, -1, 0), look->axis.index);
}

bool gx_cpu_branches_along(gx_algebra *algebra, gx_stores stores, gx_axis axis) {
    search look = {algebra, axis};
    gx_cpu_visit_stores(algebra, stores, look_for_branch, &look);
    return look.is_found;
}

/* ---- Folds ---- */

static int64_t extent_now(gx_algebra *algebra, gx_axis axis) {
    return axis.index && axis.extent->is_size ? gx_dim_value(algebra, axis.extent) : 1;
}

/* A right factor that lies the wrong way has to be transposed, which only several rows repay. */
static bool is_matmul(gx_algebra *algebra, const gx_expr *fold, gx_axis lanes, gx_axis rows) {
    const gx_expr *term = fold->operands[0];
    if (fold->fold != GX_EXPR_ADD || !gx_cpu_is_real(fold->type) || term->op != GX_EXPR_MUL ||
        gx_cpu_is_short(fold->axis.extent) || gx_cpu_is_short(lanes.extent))
        return false;
    size_t side = gx_expr_uses(algebra, term->operands[0], lanes.index);
    const gx_expr *right = term->operands[1 - side];
    if (gx_expr_uses(algebra, term->operands[side], lanes.index) ||
        (rows.index && gx_expr_uses(algebra, right, rows.index)))
        return false;
    return gx_cpu_runs_well(algebra, right, lanes, fold->axis.index) ||
           extent_now(algebra, rows) >= SHORT_LOOP;
}

gx_cpu_node_kind gx_cpu_fold_kind(gx_algebra *algebra, const gx_expr *fold, gx_axis lanes,
                                  gx_axis rows) {
    enum {
        FEW_LANES = 4,
        LEAST_DOWN = 32,
        LONG_FOLD = 128,
        FULL_ENOUGH = GX_CPU_TILE / 4
    };
    const gx_expr *operand = fold->operands[0];
    if (!lanes.index)
        return GX_CPU_FOLD_ALONE;
    if (gx_dim_uses(algebra, fold->axis.extent, lanes.index) ||
        (rows.index && gx_dim_uses(algebra, fold->axis.extent, rows.index)))
        return GX_CPU_FOLD_EACH;
    if (is_matmul(algebra, fold, lanes, rows))
        return GX_CPU_FOLD_PRODUCT;
    if (!gx_cpu_is_short(fold->axis.extent) &&
        !gx_cpu_runs_well(algebra, operand, lanes, fold->axis.index) &&
        gx_cpu_runs_well(algebra, operand, fold->axis, NULL))
        return GX_CPU_FOLD_EACH;
    int64_t steps = extent_now(algebra, fold->axis);
    if (gx_dim_is_constant(lanes.extent, NULL) && lanes.extent->constant <= FEW_LANES &&
        steps >= LONG_FOLD)
        return GX_CPU_FOLD_EACH;
    bool has_full_steps = extent_now(algebra, lanes) * extent_now(algebra, rows) >= FULL_ENOUGH;
    bool is_long = !gx_dim_is_constant(fold->axis.extent, NULL) ||
                   steps >= (rows.index && has_full_steps ? LONG_FOLD : LEAST_DOWN);
    return is_long && fold->axis.extent->is_size ? GX_CPU_FOLD_DOWN : GX_CPU_FOLD_ACROSS;
}

int64_t gx_cpu_longest_run(gx_algebra *algebra, const gx_expr *expr, gx_axis axis) {
    const gx_dim *period = axis.extent->is_size ? gx_cpu_period(algebra, expr, axis) : NULL;
    int64_t run = period ? gx_dim_value(algebra, period) : 0;
    return run >= SHORT_LOOP ? gx_min(run, GX_CPU_TILE) : GX_CPU_TILE;
}

typedef struct row_search {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    bool may_cut;
} row_search;

static bool moves_along_rows(const row_search *look, const gx_dim *dim) {
    bool moves = gx_dim_uses(look->algebra, dim, look->kernel->column.index);
    for (size_t i = 0; i < look->kernel->fold_count; i++)
        moves |= gx_dim_uses(look->algebra, dim, look->kernel->folds[i]->axis.index);
    return moves;
}

static void look_for_cut(void *context, const gx_expr *expr) {
    row_search *look = context;
    bool is_listed = false;
    for (size_t i = 0; i < look->kernel->fold_count; i++)
        is_listed |= expr == look->kernel->folds[i];
    if (expr->op == GX_EXPR_REDUCE)
        look->may_cut |= !is_listed || expr->axis.extent != look->kernel->column.extent;
    if (expr->op == GX_EXPR_BRANCH)
        look->may_cut |= !gx_expr_is_index_condition(expr->operands[0]);
    if (expr->op == GX_EXPR_NOT_NEGATIVE)
        look->may_cut |= moves_along_rows(look, expr->dim);
    for (size_t i = 0; expr->dim && i < expr->dim->term_count; i++) {
        for (size_t j = 0; j < expr->dim->terms[i].factor_count; j++) {
            const gx_atom *atom = expr->dim->terms[i].factors[j];
            look->may_cut |= atom->right && moves_along_rows(look, gx_atom_dim(atom));
        }
    }
}

bool gx_cpu_keeps_rows_whole(gx_algebra *algebra, const gx_kernel *kernel, gx_stores stores) {
    row_search look = {algebra, kernel, gx_cpu_is_short(kernel->column.extent)};
    for (size_t i = 0; i < stores.count; i++)
        look.may_cut |= stores.items[i].condition != NULL;
    gx_cpu_visit_stores(algebra, stores, look_for_cut, &look);
    return !look.may_cut && gx_dim_at_most(algebra, kernel->column.extent, GX_CPU_TILE);
}

/* ---- Windows ---- */

static bool is_window(gx_algebra *algebra, const gx_expr *fold, gx_axis row, gx_axis column) {
    const gx_expr *pixel = fold->operands[0];
    int64_t taps = 0;
    if (fold->type != GX_F32 || (fold->fold != GX_EXPR_ADD && fold->fold != GX_EXPR_MAX) ||
        !gx_dim_is_constant(fold->axis.extent, &taps) || taps < 2 || taps > GX_CPU_MOST_TAPS)
        return false;
    if (pixel->op == GX_EXPR_MUL && fold->fold == GX_EXPR_ADD &&
        !gx_expr_uses(algebra, pixel->operands[1], row.index))
        pixel = pixel->operands[0];
    if (pixel->op == GX_EXPR_BRANCH && pixel->operands[2]->op == GX_EXPR_CONSTANT &&
        !gx_expr_uses(algebra, pixel->operands[0], column.index))
        pixel = pixel->operands[1];
    return pixel->op == GX_EXPR_READ && gx_dim_uses(algebra, pixel->dim, row.index) &&
           gx_dim_uses(algebra, pixel->dim, fold->axis.index) &&
           gx_cpu_counts_with(pixel->dim, column.index) &&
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
