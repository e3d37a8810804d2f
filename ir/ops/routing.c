#include "ir/ops/routing.h"

#include "ir/ops/ranking.h"
#include "ir/ops/statistics.h"

/* The sparse mixer weighs an expert against those whose logits are within this fraction of its. */
#define MIXER_MARGIN 0.02F

static const gx_expr *load_at(gx_algebra *algebra, gx_prim *matrix, const gx_dim *row,
                              const gx_dim *column) {
    return gx_expr_load(algebra, matrix, (const gx_dim *[]){row, column});
}

static const gx_expr *index_of(gx_algebra *algebra, const gx_dim *dim) {
    return gx_expr_index(algebra, GX_I32, dim);
}

/* ---- Choosing ---- */

/* What a table of [tokens, experts] has for one of a token's choices. */
static const gx_expr *at_choice(gx_algebra *algebra, gx_prim *table, gx_prim *chosen,
                                const gx_dim *token, const gx_dim *choice) {
    const gx_expr *expert = load_at(algebra, chosen, token, choice);
    return load_at(algebra, table, token, gx_dim_from_data(algebra, expert, table->shape[1]));
}

static const gx_expr *mixer_weight(gx_algebra *algebra, gx_prim *logits, gx_prim *chosen,
                                   const gx_dim *const *at) {
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    gx_axis expert = gx_axis_new(algebra, logits->shape[1]);
    const gx_expr *own = at_choice(algebra, logits, chosen, at[0], at[1]);
    const gx_expr *other = load_at(algebra, logits, at[0], expert.index);
    const gx_expr *margin =
        gx_affine(algebra, gx_maximum(algebra, gx_abs(algebra, other), own), MIXER_MARGIN, 0);
    const gx_expr *is_taken = gx_and(algebra, gx_expr_index_less(algebra, zero, at[1]),
                                     gx_equal(algebra, load_at(algebra, chosen, at[0], zero),
                                              gx_expr_index(algebra, GX_I64, expert.index)));
    const gx_expr *term = gx_expr_select(
        algebra, gx_or(algebra, is_taken, gx_less(algebra, margin, gx_sub(algebra, own, other))),
        gx_like(algebra, own, 0), gx_exp(algebra, gx_sub(algebra, other, own)));
    return gx_div(algebra, gx_like(algebra, own, 1),
                  gx_expr_reduce(algebra, GX_EXPR_ADD, expert, term));
}

static const gx_expr *softmax_weight(gx_algebra *algebra, gx_prim *logits, gx_prim *chosen,
                                     const gx_dim *const *at, bool among_chosen) {
    gx_axis rival = gx_axis_new(algebra, (among_chosen ? chosen : logits)->shape[1]);
    const gx_expr *peak = at_choice(algebra, logits, chosen, at[0], gx_dim_constant(algebra, 0));
    const gx_expr *own = at_choice(algebra, logits, chosen, at[0], at[1]);
    const gx_expr *other = among_chosen ? at_choice(algebra, logits, chosen, at[0], rival.index)
                                        : load_at(algebra, logits, at[0], rival.index);
    return gx_div(algebra, gx_exp(algebra, gx_sub(algebra, own, peak)),
                  gx_short_sum(algebra, rival, gx_exp(algebra, gx_sub(algebra, other, peak))));
}

static const gx_expr *given_weight(gx_algebra *algebra, gx_prim *given, gx_prim *chosen,
                                   const gx_dim *const *at, bool is_normalized) {
    const gx_expr *own = at_choice(algebra, given, chosen, at[0], at[1]);
    if (!is_normalized)
        return own;
    gx_axis rival = gx_axis_new(algebra, chosen->shape[1]);
    const gx_expr *sum =
        gx_short_sum(algebra, rival, at_choice(algebra, given, chosen, at[0], rival.index));
    const gx_expr *zero = gx_like(algebra, sum, 0);
    return gx_expr_select(algebra, gx_equal(algebra, sum, zero), zero, gx_div(algebra, own, sum));
}

gx_choices gx_lower_choices(gx_lowering *lowering, gx_prim *logits, gx_prim *given_weights) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    bool is_normalized = gx_node_int(node, "normalize_routing_weights", 0) == 1;
    gx_prim *chosen = gx_lower_best_places(
        lowering, logits, gx_dim_constant(algebra, gx_node_int(node, "k", 1)), true);
    gx_prim *weights = gx_lower_map(lowering, gx_computing_type(logits->type), 2, chosen->shape);
    bool uses_mixer = gx_node_int(node, "use_sparse_mixer", 0) == 1;
    if (given_weights)
        weights->body = given_weight(algebra, given_weights, chosen, weights->index, is_normalized);
    else if (uses_mixer)
        weights->body = mixer_weight(algebra, logits, chosen, weights->index);
    else
        weights->body = softmax_weight(algebra, logits, chosen, weights->index, is_normalized);
    return (gx_choices){chosen, weights, given_weights || (is_normalized && !uses_mixer)};
}

/* ---- Grouping ---- */

/* With so few choices that experts are seldom shared, each is a group of one row. */
static gx_groups group_singly(gx_lowering *lowering, gx_prim *tokens, gx_prim *chosen) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {gx_dim_product(algebra, chosen->shape, 2), gx_dim_constant(algebra, 1),
                             tokens->shape[1]};
    gx_groups groups = {.rows = gx_lower_map(lowering, tokens->type, GX_COUNT(shape), shape),
                        .experts = gx_lower_reshape(lowering, chosen, 1, shape)};
    const gx_dim *const *at = groups.rows->index;
    groups.rows->body =
        load_at(algebra, tokens, gx_dim_div(algebra, at[0], chosen->shape[1]), at[2]);
    groups.places = gx_lower_map(lowering, GX_I32, 2, chosen->shape);
    groups.places->body =
        index_of(algebra, gx_dim_flatten(algebra, groups.places->index, chosen->shape, 2));
    return groups;
}

/* A counting sort of the choices by expert, in which each expert's rows are whole groups. */
typedef struct sorting {
    gx_lowering *lowering;
    gx_prim *chosen;
    int64_t size;    /* of a group */
    gx_prim *seen;   /* [experts, tokens]: how many up to this token have chosen the expert */
    gx_prim *ends;   /* [experts]: the groups of this expert and of those before it */
    gx_prim *starts; /* [experts]: the expert's first row */
} sorting;

static gx_prim *begin_running_sum(gx_lowering *lowering, size_t rank, const gx_dim *const *shape) {
    gx_prim *scan = gx_lower_prim(lowering, GX_PRIM_SCAN, GX_I32, rank, shape);
    scan->fold = GX_EXPR_ADD;
    return scan;
}

static const gx_expr *rows_of_expert(const sorting *sort, const gx_dim *expert) {
    gx_algebra *algebra = sort->lowering->algebra;
    return load_at(algebra, sort->seen, expert,
                   gx_dim_affine(algebra, sort->seen->shape[1], 1, -1));
}

static const gx_expr *groups_of_expert(const sorting *sort, const gx_dim *expert) {
    gx_algebra *algebra = sort->lowering->algebra;
    return gx_div(algebra,
                  gx_affine(algebra, rows_of_expert(sort, expert), 1, (double)(sort->size - 1)),
                  gx_expr_integer(algebra, GX_I32, sort->size));
}

static void count_choices(sorting *sort, const gx_dim *experts) {
    gx_lowering *lowering = sort->lowering;
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {experts, sort->chosen->shape[0]};
    gx_prim *marks = gx_lower_map(lowering, GX_I32, 2, shape);
    gx_axis choice = gx_axis_new(algebra, sort->chosen->shape[1]);
    const gx_expr *expert = load_at(algebra, sort->chosen, marks->index[1], choice.index);
    const gx_expr *is_own = gx_equal(algebra, gx_expr_cast(algebra, GX_I32, expert),
                                     index_of(algebra, marks->index[0]));
    marks->body =
        gx_expr_reduce(algebra, GX_EXPR_ADD, choice, gx_expr_cast(algebra, GX_I32, is_own));
    sort->seen = begin_running_sum(lowering, 2, shape);
    sort->seen->body = gx_expr_load(algebra, marks, sort->seen->index);
    sort->ends = begin_running_sum(lowering, 1, shape);
    sort->ends->body = groups_of_expert(sort, sort->ends->index[0]);
    sort->starts = gx_lower_map(lowering, GX_I32, 1, shape);
    sort->starts->body =
        gx_affine(algebra,
                  gx_sub(algebra, gx_expr_load(algebra, sort->ends, sort->starts->index),
                         groups_of_expert(sort, sort->starts->index[0])),
                  (double)sort->size, 0);
}

static const gx_dim *expert_at(const sorting *sort, gx_prim *experts, const gx_prim *map) {
    gx_algebra *algebra = sort->lowering->algebra;
    return gx_dim_from_data(algebra, gx_expr_load(algebra, experts, map->index),
                            sort->seen->shape[0]);
}

/* The groups that are left over go to the last expert, and have no rows. */
static void describe_groups(const sorting *sort, const gx_dim *count, gx_groups *groups) {
    gx_lowering *lowering = sort->lowering;
    gx_algebra *algebra = lowering->algebra;
    gx_prim *experts = groups->experts = gx_lower_map(lowering, GX_I64, 1, &count);
    gx_axis earlier = gx_axis_new(algebra, gx_dim_affine(algebra, sort->ends->shape[0], 1, -1));
    const gx_expr *has_ended =
        gx_less_equal(algebra, gx_expr_load(algebra, sort->ends, &earlier.index),
                      index_of(algebra, experts->index[0]));
    experts->body = gx_expr_cast(
        algebra, GX_I64,
        gx_expr_reduce(algebra, GX_EXPR_ADD, earlier, gx_expr_cast(algebra, GX_I32, has_ended)));

    gx_prim *counts = groups->counts = gx_lower_map(lowering, GX_I32, 1, &count);
    const gx_dim *expert = expert_at(sort, experts, counts);
    const gx_expr *end =
        gx_add(algebra, gx_expr_load(algebra, sort->starts, &expert), rows_of_expert(sort, expert));
    const gx_expr *first =
        index_of(algebra, gx_dim_affine(algebra, counts->index[0], sort->size, 0));
    counts->body = gx_clamp(algebra, gx_sub(algebra, end, first), 0, (double)sort->size);
}

static gx_prim *place_choices(const sorting *sort) {
    gx_algebra *algebra = sort->lowering->algebra;
    gx_prim *places = gx_lower_map(sort->lowering, GX_I32, 2, sort->chosen->shape);
    const gx_dim *expert = expert_at(sort, sort->chosen, places);
    places->body =
        gx_add(algebra, gx_expr_load(algebra, sort->starts, &expert),
               gx_affine(algebra, load_at(algebra, sort->seen, expert, places->index[0]), 1, -1));
    return places;
}

/* The token of each row. */
static gx_prim *invert_places(gx_lowering *lowering, gx_prim *places, const gx_dim *rows) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim_scatter *scatter = GX_NEW(gx_algebra_arena(algebra), gx_prim_scatter);
    scatter->update_axis = gx_axis_new(algebra, gx_dim_product(algebra, places->shape, 2));
    const gx_dim *choice = scatter->update_axis.index;
    scatter->update = index_of(algebra, gx_dim_div(algebra, choice, places->shape[1]));
    scatter->target[0] =
        gx_dim_from_data(algebra, gx_lower_load_flat(lowering, places, choice), rows);
    gx_prim *owners = gx_lower_prim(lowering, GX_PRIM_SCATTER, GX_I32, 1, &rows);
    owners->body = gx_expr_integer(algebra, GX_I32, 0);
    owners->scatter = scatter;
    return owners;
}

/* A group has room for about twice an expert's share, so that most experts are read only once. */
static int64_t group_size(gx_algebra *algebra, const gx_dim *choices, int64_t expert_count) {
    if (gx_dim_is_small(algebra, choices, expert_count))
        return 1;
    if (gx_dim_is_small(algebra, choices, 12 * expert_count))
        return 16;
    return gx_dim_is_small(algebra, choices, 48 * expert_count) ? 64 : 128;
}

gx_groups gx_lower_groups(gx_lowering *lowering, gx_prim *tokens, gx_prim *chosen,
                          int64_t expert_count) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *choices = gx_dim_product(algebra, chosen->shape, 2);
    sorting sort = {lowering, chosen, group_size(algebra, choices, expert_count)};
    if (sort.size == 1)
        return group_singly(lowering, tokens, chosen);
    const gx_dim *size = gx_dim_constant(algebra, sort.size);
    const gx_dim *shape[] = {
        gx_dim_div(algebra, gx_dim_affine(algebra, choices, 1, expert_count * (sort.size - 1)),
                   size),
        size, tokens->shape[1]};
    count_choices(&sort, gx_dim_constant(algebra, expert_count));
    gx_groups groups = {.ends = sort.ends, .places = place_choices(&sort)};
    describe_groups(&sort, shape[0], &groups);
    gx_prim *owners = invert_places(lowering, groups.places, gx_dim_product(algebra, shape, 2));
    groups.rows = gx_lower_map(lowering, tokens->type, GX_COUNT(shape), shape);
    const gx_dim *row = gx_dim_flatten(algebra, groups.rows->index, shape, 2);
    const gx_dim *token =
        gx_dim_from_data(algebra, gx_expr_load(algebra, owners, &row), tokens->shape[0]);
    groups.rows->body = load_at(algebra, tokens, token, groups.rows->index[2]);
    return groups;
}
