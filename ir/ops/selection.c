#include "ir/ops/selection.h"

#include "ir/ops/auxiliary.h"

enum {
    WORDS,
    TOTALS,
    COUNT,
    SHAPE
};

enum {
    WORD_LEVELS = 5,
    USUAL_HALVINGS = 22,
    MOST_HALVINGS = 62
};

/* The halvings that a search needs. Those for an open length do not change until it is vast, so
 * that a count which came from data needs no other kernel. */
static int count_halvings(gx_algebra *algebra, const gx_dim *length) {
    if (!gx_dim_is_constant(length, NULL))
        return gx_dim_at_most(algebra, length, INT64_C(1) << USUAL_HALVINGS) ? USUAL_HALVINGS
                                                                             : MOST_HALVINGS;
    int halvings = 0;
    while (halvings < MOST_HALVINGS && INT64_C(1) << halvings < length->constant)
        halvings++;
    return halvings;
}

const gx_expr *gx_lower_search(gx_lowering *lowering, gx_prim *totals, const gx_dim *const *row,
                               const gx_expr *value) {
    gx_algebra *algebra = lowering->algebra;
    size_t axis = totals->rank - 1;
    const gx_dim *length = totals->shape[axis];
    int halvings = count_halvings(algebra, length);
    gx_dtype type = halvings < 31 ? GX_I32 : GX_I64;
    const gx_expr *last = gx_expr_index(algebra, type, gx_dim_affine(algebra, length, 1, -1));
    const gx_expr *below = gx_expr_integer(algebra, type, 0);
    while (halvings-- > 0) {
        const gx_expr *probe = gx_minimum(
            algebra,
            gx_add(algebra, below, gx_expr_integer(algebra, type, (INT64_C(1) << halvings) - 1)),
            last);
        const gx_expr *total = gx_lower_load_along(lowering, totals, row, axis,
                                                   gx_dim_from_data(algebra, probe, length));
        below = gx_expr_select(algebra, gx_less_equal(algebra, total, value),
                               gx_affine(algebra, probe, 1, 1), below);
    }
    return gx_expr_cast(algebra, totals->type, below);
}

/* ---- Tally and Places ---- */

static const gx_expr *with_word(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                int64_t right) {
    return gx_expr_binary(algebra, op, left, gx_expr_integer(algebra, GX_U32, right));
}

/* Level k has, in each run of 2^k bits, the number of those that the word has set. */
static void count_in_runs(gx_algebra *algebra, const gx_expr *word, const gx_expr **levels) {
    static const int64_t masks[] = {0x55555555, 0x33333333, 0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
    levels[0] = word;
    for (int64_t level = 0; level < WORD_LEVELS; level++) {
        const gx_expr *high =
            with_word(algebra, GX_EXPR_SHIFT_RIGHT, levels[level], INT64_C(1) << level);
        levels[level + 1] =
            gx_add(algebra, with_word(algebra, GX_EXPR_AND, levels[level], masks[level]),
                   with_word(algebra, GX_EXPR_AND, high, masks[level]));
    }
}

static const gx_expr *count_bits(gx_algebra *algebra, const gx_expr *word) {
    const gx_expr *levels[WORD_LEVELS + 1];
    count_in_runs(algebra, word, levels);
    return levels[WORD_LEVELS];
}

/* The position of the set bit that has `below` others under it. */
static const gx_expr *find_bit(gx_algebra *algebra, const gx_expr *word, const gx_expr *below) {
    const gx_expr *levels[WORD_LEVELS + 1];
    count_in_runs(algebra, word, levels);
    const gx_expr *bit = gx_expr_integer(algebra, GX_U32, 0);
    for (int64_t level = WORD_LEVELS; level-- > 0;) {
        int64_t run = INT64_C(1) << level;
        const gx_expr *passed = with_word(
            algebra, GX_EXPR_AND, gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, levels[level], bit),
            (INT64_C(1) << run) - 1);
        const gx_expr *is_further = gx_less_equal(algebra, passed, below);
        bit = gx_expr_select(algebra, is_further, with_word(algebra, GX_EXPR_ADD, bit, run), bit);
        below = gx_expr_select(algebra, is_further, gx_sub(algebra, below, passed), below);
    }
    return bit;
}

static gx_status infer_tally(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *count = gx_fact_count(algebra, inference->inputs[0]);
    const gx_dim *words = gx_dim_ceil_div(algebra, count, gx_dim_constant(algebra, GX_TALLY_BITS));
    const gx_dim *one = gx_dim_constant(algebra, 1);
    gx_rule_output(inference, WORDS, GX_U32, 1, &words);
    gx_rule_output(inference, TOTALS, gx_dim_at_most(algebra, count, INT32_MAX) ? GX_I32 : GX_I64,
                   1, &words);
    return gx_rule_output(inference, COUNT, GX_I64, 1, &one);
}

static const gx_expr *bit_of(gx_lowering *lowering, const gx_dim *first, const gx_dim *bit) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *element =
        gx_lower_load_flat(lowering, lowering->sources[0], gx_dim_add(algebra, first, bit));
    return gx_expr_binary(algebra, GX_EXPR_SHIFT_LEFT,
                          gx_expr_cast(algebra, GX_U32, gx_expr_cast(algebra, GX_BOOL, element)),
                          gx_expr_index(algebra, GX_U32, bit));
}

/* A whole word is spelt out, so that its reads are wide and all under way at once. */
static const gx_expr *pack_word(gx_lowering *lowering, const gx_dim *word, const gx_dim *length) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *first = gx_dim_affine(algebra, word, GX_TALLY_BITS, 0);
    const gx_expr *none = gx_expr_integer(algebra, GX_U32, 0);
    const gx_expr *whole = none;
    for (int64_t bit = 0; bit < GX_TALLY_BITS; bit++)
        whole = gx_add(algebra, whole, bit_of(lowering, first, gx_dim_constant(algebra, bit)));
    gx_axis bit = gx_axis_new(algebra, gx_dim_constant(algebra, GX_TALLY_BITS));
    const gx_expr *exists =
        gx_expr_index_less(algebra, gx_dim_add(algebra, first, bit.index), length);
    const gx_expr *part =
        gx_expr_reduce(algebra, GX_EXPR_ADD, bit,
                       gx_expr_branch(algebra, exists, bit_of(lowering, first, bit.index), none));
    return gx_expr_branch(
        algebra,
        gx_expr_index_less(algebra, gx_dim_affine(algebra, first, 1, GX_TALLY_BITS - 1), length),
        whole, part);
}

static gx_status lower_tally(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *length = gx_fact_count(algebra, lowering->inputs[0]);
    bool is_empty = gx_dim_equal_to(algebra, length, 0);
    gx_prim *words = gx_lower_result(lowering, WORDS);
    words->body = is_empty ? gx_expr_integer(algebra, GX_U32, 0)
                           : pack_word(lowering, words->index[0], length);

    gx_prim *totals =
        gx_lower_prim(lowering, GX_PRIM_SCAN, lowering->outputs[TOTALS].type, 1, words->shape);
    totals->body = gx_expr_cast(algebra, totals->type,
                                count_bits(algebra, gx_expr_load(algebra, words, totals->index)));
    totals->fold = GX_EXPR_ADD;
    lowering->results[TOTALS] = totals;

    const gx_dim *last = gx_dim_affine(algebra, words->shape[0], 1, -1);
    gx_lower_result(lowering, COUNT)->body =
        is_empty ? gx_expr_integer(algebra, GX_I64, 0)
                 : gx_expr_cast(algebra, GX_I64, gx_expr_load(algebra, totals, &last));
    return GX_OK;
}

static gx_status infer_places(const gx_inference *inference) {
    const gx_dim *shape[] = {gx_dim_max(inference->algebra, inference->inputs[SHAPE]->shape[0],
                                        gx_dim_constant(inference->algebra, 1)),
                             NULL};
    GX_TRY(gx_rule_size(inference, COUNT, &shape[1]));
    return gx_rule_output(inference, 0, GX_I64, 2, shape);
}

/* Each result finds its own element, so nothing is written that is not needed. */
static gx_prim *find_positions(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *totals = lowering->sources[TOTALS];
    gx_prim *found = gx_lower_map(lowering, totals->type, 1, lowering->outputs[0].shape + 1);
    const gx_expr *number = gx_expr_index(algebra, totals->type, found->index[0]);
    const gx_expr *word = gx_lower_search(lowering, totals, found->index, number);
    const gx_dim *at = gx_dim_from_data(algebra, word, totals->shape[0]);
    const gx_expr *above = gx_sub(algebra, gx_expr_load(algebra, totals, &at), number);
    const gx_expr *bits = gx_expr_load(algebra, lowering->sources[WORDS], &at);
    const gx_expr *bit =
        find_bit(algebra, bits,
                 gx_sub(algebra, count_bits(algebra, bits), gx_expr_cast(algebra, GX_U32, above)));
    found->body = gx_add(algebra, gx_affine(algebra, word, GX_TALLY_BITS, 0),
                         gx_expr_cast(algebra, totals->type, bit));
    return found;
}

static gx_status lower_places(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_sizes shape;
    GX_TRY(gx_rule_sizes(&inference, SHAPE, NULL, &shape));
    if (shape.count == 0 || gx_dim_equal_to(algebra, lowering->outputs[0].shape[1], 0)) {
        gx_lower_result(lowering, 0)->body = gx_expr_integer(algebra, GX_I64, 0);
        return GX_OK;
    }
    gx_prim *positions = find_positions(lowering);
    positions->is_repacked = shape.count > 1; /* or each coordinate would search again */
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *position =
        gx_dim_from_data(algebra, gx_expr_load(algebra, positions, result->index + 1),
                         gx_dim_product(algebra, shape.items, shape.count));
    const gx_dim *coordinates[GX_MAX_RANK];
    gx_dim_unflatten(algebra, position, shape.items, shape.count, coordinates);
    result->body = gx_expr_index(algebra, GX_I64, coordinates[shape.count - 1]);
    for (size_t axis = shape.count - 1; axis-- > 0;)
        result->body =
            gx_expr_select(algebra,
                           gx_expr_index_less(algebra, result->index[0],
                                              gx_dim_constant(algebra, (int64_t)axis + 1)),
                           gx_expr_index(algebra, GX_I64, coordinates[axis]), result->body);
    return GX_OK;
}

/* ---- Group ---- */

static gx_status read_axis(const gx_inference *inference, size_t *out) {
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", 0),
                        inference->inputs[0]->rank, out);
}

static gx_status infer_group(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(read_axis(inference, &axis));
    gx_rule_output(inference, 0, GX_I64, 1, &inference->inputs[0]->shape[axis]);
    return gx_rule_output(inference, 1, GX_BOOL, 1, &inference->inputs[0]->shape[axis]);
}

/* Of `keys`, which are [columns, slices], each column on its own. */
typedef struct grouping {
    gx_prim *order;
    gx_prim *is_new;
} grouping;

static const gx_dim *slice_at(gx_lowering *lowering, gx_prim *order, const gx_dim *const *at) {
    return gx_dim_from_data(lowering->algebra, gx_expr_load(lowering->algebra, order, at),
                            order->shape[1]);
}

static grouping group_columns(gx_lowering *lowering, gx_prim *keys) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *order = gx_lower_prim(lowering, GX_PRIM_SORT, GX_I64, 2, keys->shape);
    order->body = gx_expr_load(algebra, keys, order->index);
    gx_prim *is_new = gx_lower_map(lowering, GX_BOOL, 2, keys->shape);
    const gx_dim *const *at = is_new->index;
    const gx_dim *before[] = {at[0], gx_dim_max(algebra, gx_dim_affine(algebra, at[1], 1, -1),
                                                gx_dim_constant(algebra, 0))};
    const gx_expr *own = gx_lower_load_along(lowering, keys, at, 1, slice_at(lowering, order, at));
    const gx_expr *other =
        gx_lower_load_along(lowering, keys, at, 1, slice_at(lowering, order, before));
    const gx_expr *repeats = gx_equal(algebra, own, other);
    if (gx_dtype_is_float(own->type)) /* nothing else follows a NaN */
        repeats = gx_or(algebra, repeats, gx_expr_unary(algebra, GX_EXPR_IS_NAN, other));
    is_new->body = gx_or(algebra, gx_expr_index_less(algebra, at[1], gx_dim_constant(algebra, 1)),
                         gx_not(algebra, repeats));
    return (grouping){order, is_new};
}

/* Each key as the number of distinct ones up to it in its column. */
static gx_prim *rank_keys(gx_lowering *lowering, grouping sorted) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *const *shape = sorted.order->shape;
    gx_prim *numbers = gx_lower_prim(lowering, GX_PRIM_SCAN, GX_I32, 2, shape);
    numbers->body =
        gx_expr_cast(algebra, GX_I32, gx_expr_load(algebra, sorted.is_new, numbers->index));
    numbers->fold = GX_EXPR_ADD;

    gx_prim_scatter *scatter = GX_NEW(gx_algebra_arena(algebra), gx_prim_scatter);
    const gx_dim *at[2];
    scatter->update_axis = gx_axis_new(algebra, gx_dim_product(algebra, shape, 2));
    gx_dim_unflatten(algebra, scatter->update_axis.index, shape, 2, at);
    scatter->update = gx_expr_load(algebra, numbers, at);
    scatter->target[0] = at[0];
    scatter->target[1] = slice_at(lowering, sorted.order, at);
    gx_prim *ranks = gx_lower_prim(lowering, GX_PRIM_SCATTER, GX_I32, 2, shape);
    ranks->body = gx_expr_integer(algebra, GX_I32, 0);
    ranks->scatter = scatter;
    return ranks;
}

/* Half as many columns, whose keys each order a slice as two did. */
static gx_prim *pair_columns(gx_lowering *lowering, gx_prim *ranks) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *last = gx_dim_affine(algebra, ranks->shape[0], 1, -1);
    const gx_dim *shape[] = {gx_dim_ceil_div(algebra, ranks->shape[0], gx_dim_constant(algebra, 2)),
                             ranks->shape[1]};
    gx_prim *keys = gx_lower_map(lowering, GX_I64, 2, shape);
    const gx_expr *halves[2];
    for (int64_t half = 0; half < 2; half++) {
        const gx_dim *column =
            gx_dim_min(algebra, gx_dim_affine(algebra, keys->index[0], 2, half), last);
        halves[half] = gx_expr_cast(algebra, GX_I64,
                                    gx_lower_load_along(lowering, ranks, keys->index, 0, column));
    }
    keys->body = gx_add(algebra, gx_affine(algebra, halves[0], 0x1p31, 0), halves[1]);
    return keys;
}

static gx_status lower_group(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    size_t axis = 0;
    GX_TRY(read_axis(&inference, &axis));
    size_t last = lowering->inputs[0]->rank - 1;
    gx_prim *slices = gx_lower_move_axis(lowering, lowering->sources[0], axis, last);
    const gx_dim *shape[] = {gx_dim_product(algebra, slices->shape, last), slices->shape[last]};
    if (!gx_dim_at_most(algebra, shape[1], INT32_MAX))
        return gx_lower_decline(lowering, "its slices are too many to count in 32 bits");
    bool are_empty = gx_dim_equal_to(algebra, shape[0], 0);
    shape[0] = are_empty ? gx_dim_constant(algebra, 1) : shape[0];
    gx_prim *columns = are_empty ? NULL : gx_lower_reshape(lowering, slices, 2, shape);
    gx_prim *keys =
        gx_lower_map(lowering, slices->type == GX_BOOL ? GX_U8 : slices->type, 2, shape);
    keys->body = gx_expr_cast(algebra, keys->type,
                              columns ? gx_expr_load(algebra, columns, keys->index)
                                      : gx_expr_integer(algebra, GX_I32, 0));
    grouping sorted = group_columns(lowering, keys);
    while (!gx_dim_equal_to(algebra, sorted.order->shape[0], 1))
        sorted = group_columns(lowering, pair_columns(lowering, rank_keys(lowering, sorted)));
    gx_lower_finish(lowering, 0, sorted.order);
    return gx_lower_finish(lowering, 1, sorted.is_new);
}

static const gx_op ops[] = {
    {"Tally", 1, {1, 1}, 0, infer_tally, lower_tally, GX_OP_COUNTS},
    {"Places", 1, {4, 4}, GX_INPUT(COUNT) | GX_INPUT(SHAPE), infer_places, lower_places},
    {"Group", 1, {1, 1}, 0, infer_group, lower_group},
};

const gx_op_family gx_ops_selection = {GX_AUXILIARY_DOMAIN, ops, GX_COUNT(ops)};
