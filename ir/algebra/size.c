/* Sizes: their current values, and the guards that keep answers about them true. */
#include "ir/algebra/internal.h"

/* ---- Evaluating. An atom remembers its result, so a shared one is computed once. ---- */

static int64_t evaluate(gx_algebra *algebra, const gx_dim *dim);

static int64_t compute_atom(gx_algebra *algebra, const gx_atom *atom) {
    if (atom->kind == GX_ATOM_SYMBOL)
        return algebra->symbols.items[atom->symbol];
    if (!atom->right)
        return 0;
    int64_t left = evaluate(algebra, atom->left);
    int64_t right = evaluate(algebra, atom->right);
    if (atom->kind == GX_ATOM_MIN)
        return gx_min(left, right);
    if (atom->kind == GX_ATOM_MAX)
        return gx_max(left, right);
    if (right <= 0) {
        algebra->overflowed = true;
        return 0;
    }
    return atom->kind == GX_ATOM_DIV ? gx_floor_div(left, right) : gx_floor_mod(left, right);
}

static int64_t evaluate(gx_algebra *algebra, const gx_dim *dim) {
    int64_t sum = dim->constant;
    for (size_t i = 0; i < dim->term_count; i++) {
        int64_t product = dim->terms[i].coefficient;
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            gx_atom_node *node = gx_atom_inside(dim->terms[i].factors[j]);
            if (node->evaluation != algebra->evaluation) {
                node->evaluated.low = compute_atom(algebra, &node->atom);
                node->evaluation = algebra->evaluation;
            }
            algebra->overflowed |= !gx_checked_mul(product, node->evaluated.low, &product);
        }
        algebra->overflowed |= !gx_checked_add(sum, product, &sum);
    }
    return sum;
}

int64_t gx_dim_value(gx_algebra *algebra, const gx_dim *dim) {
    algebra->evaluation++;
    return evaluate(algebra, dim);
}

bool gx_guard_holds(gx_algebra *algebra, const gx_guard *guard) {
    bool attempt = gx_attempt_begin(algebra);
    int64_t value = gx_dim_value(algebra, guard->dim);
    if (!gx_attempt_end(algebra, attempt))
        return false;
    if (guard->kind == GX_GUARD_NOT_NEGATIVE)
        return value >= 0;
    return (value == 0) == (guard->kind == GX_GUARD_ZERO);
}

typedef struct symbol_ranges {
    const int64_t *low;
    const int64_t *high;
} symbol_ranges;

static gx_interval atom_within(const void *context, const gx_atom *atom) {
    const symbol_ranges *ranges = context;
    if (atom->kind == GX_ATOM_SYMBOL)
        return (gx_interval){ranges->low[atom->symbol], ranges->high[atom->symbol]};
    gx_atom_node *node = gx_atom_inside(atom);
    if (node->evaluation != node->algebra->evaluation) {
        gx_interval left = gx_interval_of_dim(atom->left, atom_within, ranges);
        gx_interval right =
            atom->right ? gx_interval_of_dim(atom->right, atom_within, ranges) : left;
        node->evaluated = gx_interval_of_atom(atom->kind, left, right);
        node->evaluation = node->algebra->evaluation;
    }
    return node->evaluated;
}

static gx_interval bounds_of(const gx_dim *dim, const int64_t *low, const int64_t *high) {
    if (dim->term_count > 0)
        gx_atom_inside(dim->terms[0].factors[0])->algebra->evaluation++;
    const symbol_ranges ranges = {low, high};
    return gx_interval_of_dim(dim, atom_within, &ranges);
}

int64_t gx_dim_capacity(const gx_dim *dim, const int64_t *low, const int64_t *high) {
    return bounds_of(dim, low, high).high;
}

int64_t gx_dim_least(const gx_dim *dim, const int64_t *low, const int64_t *high) {
    return bounds_of(dim, low, high).low;
}

/* ---- Guards ---- */

static void record(gx_algebra *algebra, gx_guard_kind kind, const gx_dim *dim) {
    const uintptr_t key[] = {kind, (uintptr_t)dim};
    if (dim->term_count == 0 || gx_table_get(&algebra->guarded, key, sizeof(key)))
        return;
    GX_PUSH(algebra->arena, algebra->guards, ((gx_guard){kind, dim}));
    gx_table_put(&algebra->guarded, algebra->arena, key, sizeof(key), algebra);
}

const gx_guard *gx_algebra_take_guards(gx_algebra *algebra, size_t *count) {
    const gx_guard *guards = algebra->guards.items;
    *count = algebra->guards.count;
    algebra->guards.items = NULL;
    algebra->guards.count = algebra->guards.capacity = 0;
    algebra->guarded = (gx_table){0};
    return guards;
}

int64_t gx_dim_pin(gx_algebra *algebra, const gx_dim *dim) {
    int64_t value = gx_dim_value(algebra, dim);
    if (dim->term_count > 0)
        record(algebra, GX_GUARD_ZERO, gx_dim_sub(algebra, gx_dim_constant(algebra, value), dim));
    return value;
}

/* Guards `upper` - `gap` - `lower`. Sizes too far apart to be subtracted are pinned instead. */
static void record_difference(gx_algebra *algebra, gx_guard_kind kind, const gx_dim *lower,
                              const gx_dim *upper, int64_t gap) {
    bool attempt = gx_attempt_begin(algebra);
    const gx_dim *difference = gx_dim_sub(algebra, gx_dim_affine(algebra, upper, 1, -gap), lower);
    gx_dim_value(algebra, difference);
    if (gx_attempt_end(algebra, attempt)) {
        record(algebra, kind, difference);
    } else {
        gx_dim_pin(algebra, lower);
        gx_dim_pin(algebra, upper);
    }
}

bool gx_dim_equal(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (left == right)
        return true;
    if (gx_dim_surely_below(algebra, left, right, 1) ||
        gx_dim_surely_below(algebra, right, left, 1))
        return false;
    bool equal = gx_dim_value(algebra, left) == gx_dim_value(algebra, right);
    bool in_order = left->id < right->id;
    record_difference(algebra, equal ? GX_GUARD_ZERO : GX_GUARD_NOT_ZERO, in_order ? left : right,
                      in_order ? right : left, 0);
    return equal;
}

bool gx_dim_less(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    bool less = gx_dim_value(algebra, left) < gx_dim_value(algebra, right);
    const gx_dim *lower = less ? left : right;
    const gx_dim *upper = less ? right : left;
    if (!gx_dim_surely_below(algebra, lower, upper, less))
        record_difference(algebra, GX_GUARD_NOT_NEGATIVE, lower, upper, less);
    return less;
}

bool gx_dim_equal_to(gx_algebra *algebra, const gx_dim *dim, int64_t value) {
    if (dim->term_count == 0)
        return dim->constant == value;
    return gx_dim_equal(algebra, dim, gx_dim_constant(algebra, value));
}

bool gx_dim_at_most(gx_algebra *algebra, const gx_dim *dim, int64_t value) {
    if (dim->term_count == 0)
        return dim->constant <= value;
    return !gx_dim_less(algebra, gx_dim_constant(algebra, value), dim);
}

bool gx_dim_multiple_of(gx_algebra *algebra, const gx_dim *dim, int64_t divisor) {
    return gx_dim_equal_to(algebra, gx_dim_mod(algebra, dim, gx_dim_constant(algebra, divisor)), 0);
}

/* ---- Preferences ---- */

void gx_algebra_set_general(gx_algebra *algebra, bool is_general) {
    algebra->is_general = is_general;
}

bool gx_algebra_is_general(const gx_algebra *algebra) {
    return algebra->is_general;
}

bool gx_dim_is_general(const gx_algebra *algebra, const gx_dim *dim) {
    return algebra->is_general || gx_dim_has_count(dim);
}

bool gx_dim_is_small(gx_algebra *algebra, const gx_dim *dim, int64_t bound) {
    if (!gx_dim_is_general(algebra, dim))
        return gx_dim_at_most(algebra, dim, bound);
    return gx_dim_surely_below(algebra, dim, gx_dim_constant(algebra, bound), 0);
}

bool gx_dim_is_large(gx_algebra *algebra, const gx_dim *dim, int64_t bound) {
    if (!gx_dim_is_general(algebra, dim))
        return !gx_dim_at_most(algebra, dim, bound);
    return gx_dim_surely_below(algebra, gx_dim_constant(algebra, bound), dim, 1);
}

void gx_dim_note_hunch(gx_algebra *algebra, gx_hunch_kind kind, const gx_dim *left,
                       const gx_dim *right) {
    GX_PUSH(algebra->arena, algebra->hunches, ((gx_hunch){kind, left, right}));
}

void gx_algebra_guard_hunches(gx_algebra *algebra) {
    for (size_t index = 0; index < algebra->hunches.count; index++) {
        gx_hunch hunch = algebra->hunches.items[index];
        if (hunch.kind == GX_HUNCH_UNEQUAL)
            gx_dim_equal(algebra, hunch.left, hunch.right);
        else
            gx_dim_equal_to(algebra, gx_dim_mod(algebra, hunch.left, hunch.right), 0);
    }
    algebra->hunches.count = 0;
}
