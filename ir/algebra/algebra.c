/* The algebra's own state, its atoms, and the sets and maps that its walks use. */
#include "ir/algebra/internal.h"

gx_algebra *gx_algebra_new(gx_arena *arena) {
    gx_algebra *algebra = GX_NEW(arena, gx_algebra);
    algebra->arena = arena;
    return algebra;
}

gx_arena *gx_algebra_arena(const gx_algebra *algebra) {
    return algebra->arena;
}

size_t gx_algebra_next_prim_id(gx_algebra *algebra) {
    return algebra->prim_count++;
}

int64_t *gx_algebra_symbols(gx_algebra *algebra, size_t *count) {
    if (count)
        *count = algebra->symbols.count;
    return algebra->symbols.items;
}

bool gx_algebra_take_overflow(gx_algebra *algebra) {
    bool overflowed = algebra->overflowed;
    algebra->overflowed = false;
    return overflowed;
}

bool gx_attempt_begin(gx_algebra *algebra) {
    return gx_algebra_take_overflow(algebra);
}

bool gx_attempt_end(gx_algebra *algebra, bool begun) {
    bool stayed_in_range = !algebra->overflowed;
    algebra->overflowed = begun;
    return stayed_in_range;
}

/* ---- Sets of loop variables ---- */

/* Returns the size of the union, and writes it to `out` unless that is NULL. */
static size_t merge_variables(gx_variables left, gx_variables right, const gx_atom **out) {
    size_t count = 0;
    for (size_t i = 0, j = 0; i < left.count || j < right.count; count++) {
        bool from_left =
            j == right.count || (i < left.count && left.axes[i]->id <= right.axes[j]->id);
        const gx_atom *next = from_left ? left.axes[i] : right.axes[j];
        i += from_left;
        j += j < right.count && right.axes[j] == next;
        if (out)
            out[count] = next;
    }
    return count;
}

gx_variables gx_variables_join(gx_algebra *algebra, gx_variables left, gx_variables right) {
    size_t count = merge_variables(left, right, NULL);
    if (count == left.count)
        return left;
    if (count == right.count)
        return right;
    const gx_atom **axes = GX_NEW_ARRAY(algebra->arena, const gx_atom *, count);
    merge_variables(left, right, axes);
    return (gx_variables){count, axes};
}

bool gx_variables_have(gx_variables variables, const gx_dim *index) {
    for (size_t i = 0; i < variables.count; i++)
        if (gx_atom_inside(variables.axes[i])->dim == index)
            return true;
    return false;
}

gx_variables gx_variables_without(gx_algebra *algebra, gx_variables all, const gx_dim *index) {
    if (!gx_variables_have(all, index))
        return all;
    const gx_atom **axes = GX_NEW_ARRAY(algebra->arena, const gx_atom *, all.count);
    size_t count = 0;
    for (size_t i = 0; i < all.count; i++)
        if (gx_atom_inside(all.axes[i])->dim != index)
            axes[count++] = all.axes[i];
    return (gx_variables){count, axes};
}

bool gx_dim_uses(gx_algebra *algebra, const gx_dim *dim, const gx_dim *index) {
    (void)algebra;
    return gx_variables_have(gx_dim_inside(dim)->variables, index);
}

bool gx_expr_uses(gx_algebra *algebra, const gx_expr *expr, const gx_dim *index) {
    (void)algebra;
    return gx_variables_have(gx_expr_variables(expr), index);
}

/* ---- Memos ---- */

struct gx_memo_entry {
    const void *key;
    const void *value;
    uint64_t walk; /* an entry of an earlier walk is empty */
};

gx_memo *gx_memo_open(gx_algebra *algebra) {
    gx_memo *memo = algebra->spare_memos;
    if (memo)
        algebra->spare_memos = memo->next_spare;
    else
        memo = GX_NEW(algebra->arena, gx_memo);
    memo->walk++;
    memo->count = 0;
    return memo;
}

void gx_memo_close(gx_algebra *algebra, gx_memo *memo) {
    memo->next_spare = algebra->spare_memos;
    algebra->spare_memos = memo;
}

static struct gx_memo_entry *memo_place(const gx_memo *memo, const void *key) {
    size_t at = (size_t)(((uint64_t)(uintptr_t)key * UINT64_C(0x9e3779b97f4a7c15)) >> 32);
    for (;; at++) {
        struct gx_memo_entry *entry = &memo->entries[at & (memo->capacity - 1)];
        if (entry->walk != memo->walk || entry->key == key)
            return entry;
    }
}

const void *gx_memo_get(const gx_memo *memo, const void *key) {
    if (memo->count == 0)
        return NULL;
    const struct gx_memo_entry *entry = memo_place(memo, key);
    return entry->walk == memo->walk ? entry->value : NULL;
}

static void memo_grow(gx_algebra *algebra, gx_memo *memo) {
    gx_memo grown = *memo;
    grown.capacity = memo->capacity ? memo->capacity * 2 : 64;
    grown.entries = GX_NEW_ARRAY(algebra->arena, struct gx_memo_entry, grown.capacity);
    for (size_t i = 0; i < memo->capacity; i++)
        if (memo->entries[i].walk == memo->walk)
            *memo_place(&grown, memo->entries[i].key) = memo->entries[i];
    *memo = grown;
}

void gx_memo_put(gx_algebra *algebra, gx_memo *memo, const void *key, const void *value) {
    if (memo->count * 2 >= memo->capacity)
        memo_grow(algebra, memo);
    *memo_place(memo, key) = (struct gx_memo_entry){key, value, memo->walk};
    memo->count++;
}

bool gx_memo_add(gx_algebra *algebra, gx_memo *memo, const void *key) {
    if (gx_memo_get(memo, key))
        return false;
    gx_memo_put(algebra, memo, key, key);
    return true;
}

/* ---- Atoms ---- */

static gx_atom_node *atom_new(gx_algebra *algebra, gx_atom_kind kind) {
    gx_atom_node *node = GX_NEW(algebra->arena, gx_atom_node);
    node->atom.kind = kind;
    node->atom.id = algebra->atom_count++;
    node->algebra = algebra;
    return node;
}

static const gx_dim *atom_finish(gx_algebra *algebra, gx_atom_node *node) {
    const gx_atom *atom = &node->atom;
    node->dim = gx_dim_of_term(algebra, gx_term_make(algebra, 1, &atom, 1));
    return node->dim;
}

static const gx_dim *new_symbol(gx_algebra *algebra, int64_t value, gx_interval range,
                                bool is_count) {
    gx_atom_node *node = atom_new(algebra, GX_ATOM_SYMBOL);
    node->atom.symbol = algebra->symbols.count;
    node->range = range;
    node->is_size = true;
    node->has_count = is_count;
    GX_PUSH(algebra->arena, algebra->symbols, value);
    return atom_finish(algebra, node);
}

const gx_dim *gx_dim_symbol(gx_algebra *algebra, int64_t value, int64_t minimum) {
    return new_symbol(algebra, value, (gx_interval){minimum, INT64_MAX}, false);
}

const gx_dim *gx_dim_count(gx_algebra *algebra, int64_t value, int64_t minimum,
                           const gx_dim *among) {
    return new_symbol(algebra, value, (gx_interval){minimum, gx_dim_inside(among)->range.high},
                      true);
}

bool gx_dim_has_count(const gx_dim *dim) {
    return gx_dim_inside(dim)->has_count;
}

gx_axis gx_axis_new(gx_algebra *algebra, const gx_dim *extent) {
    if (gx_dim_is(extent, 0) || gx_dim_is(extent, 1))
        return (gx_axis){gx_dim_constant(algebra, 0), extent};
    gx_atom_node *node = atom_new(algebra, GX_ATOM_AXIS);
    const gx_atom *atom = &node->atom;
    gx_interval extents = gx_dim_inside(extent)->range;
    node->atom.left = extent;
    node->range = gx_interval_of_atom(GX_ATOM_AXIS, extents, extents);
    node->variables = (gx_variables){1, gx_arena_copy(algebra->arena, &atom, 1, sizeof(atom))};
    return (gx_axis){atom_finish(algebra, node), extent};
}

static size_t deepest_atom(const gx_dim *dim) {
    size_t depth = 0;
    for (size_t i = 0; i < dim->term_count; i++)
        for (size_t j = 0; j < dim->terms[i].factor_count; j++)
            if (depth < dim->terms[i].factors[j]->depth)
                depth = dim->terms[i].factors[j]->depth;
    return depth;
}

const gx_dim *gx_dim_of_atom(gx_algebra *algebra, gx_atom_kind kind, const gx_dim *left,
                             const gx_dim *right, const gx_expr *data) {
    const uintptr_t key[] = {kind, (uintptr_t)left, (uintptr_t)right, (uintptr_t)data};
    gx_atom_node *node = gx_table_get(&algebra->atoms, key, sizeof(key));
    if (node)
        return node->dim;
    const gx_dim_node *first = gx_dim_inside(left);
    const gx_dim_node *second = right ? gx_dim_inside(right) : first;
    node = atom_new(algebra, kind);
    node->atom.left = left;
    node->atom.right = right;
    node->atom.data = data;
    node->range = gx_interval_of_atom(kind, first->range, second->range);
    node->variables = gx_variables_join(algebra, first->variables,
                                        data ? gx_expr_variables(data) : second->variables);
    node->is_size = !data && first->dim.is_size && second->dim.is_size;
    node->has_count = first->has_count || second->has_count;
    node->has_data = data || first->has_data || second->has_data;
    if (!node->is_size)
        node->atom.depth = deepest_atom(left) + (kind == GX_ATOM_DIV || kind == GX_ATOM_MOD);
    atom_finish(algebra, node);
    gx_table_put(&algebra->atoms, algebra->arena, key, sizeof(key), node);
    return node->dim;
}

const gx_dim *gx_dim_from_data(gx_algebra *algebra, const gx_expr *value, const gx_dim *extent) {
    if (value->op == GX_EXPR_INDEX && value->type == GX_I64)
        return value->dim;
    if (value->op == GX_EXPR_CONSTANT && value->integer >= 0 && value->integer <= INT32_MAX &&
        value->integer < gx_dim_inside(extent)->range.high)
        return gx_dim_constant(algebra, value->integer);
    return gx_dim_of_atom(algebra, GX_ATOM_DATA, extent, NULL, value);
}

const gx_dim *gx_atom_dim(const gx_atom *atom) {
    return gx_atom_inside(atom)->dim;
}
