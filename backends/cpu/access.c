#include "backends/cpu/access.h"

enum {
    SHORT_LOOP = 12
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
    visit_stores(stores, look_for_transpose, &look);
    return look.is_found;
}

static bool divides(gx_algebra *algebra, const gx_dim *divisor, const gx_dim *size) {
    return gx_dim_is(gx_dim_mod(algebra, size, divisor), 0);
}

static void look_at_divisors(search *look, const gx_dim *dim) {
    gx_algebra *algebra = look->algebra;
    for (size_t i = 0; i < dim->term_count; i++) {
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            if (!atom->right || !gx_dim_uses(algebra, atom->left, look->axis.index))
                continue;
            look_at_divisors(look, atom->left);
            if ((atom->kind == GX_ATOM_DIV || atom->kind == GX_ATOM_MOD) && atom->right->is_size &&
                gx_dim_sub(algebra, atom->left, look->axis.index)->is_size &&
                divides(algebra, atom->right, look->period ? look->period : look->axis.extent))
                look->period = atom->right;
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
    return look.period;
}
