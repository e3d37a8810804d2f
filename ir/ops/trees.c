/* The lowering of tree ensembles: every sample takes a step down every tree, as often as the
 * deepest needs, and the weights of the leaves that it reaches are folded over the trees. */
#include "ir/forest/forest.h"
#include "ir/ops/scores.h"

#include <math.h>

enum {
    DEEPEST_TREE = 64,
    MOST_WEIGHTS = 1 << 24
};

/* The words of a gx_forest_node. */
enum {
    THRESHOLD,
    COLUMN,
    CHILD,
    NODE_WORDS
};

typedef struct ensemble {
    gx_lowering *lowering;
    gx_algebra *algebra;
    gx_arena *arena;
    gx_arena *scratch;
    gx_forest forest;
    gx_prim *samples;
    gx_prim *nodes;   /* in which a leaf's threshold is its row of `weights` */
    gx_prim *weights; /* [leaf, target] */
    double quantum;   /* any sum of its multiples, one near a weight of each tree, is exact */
} ensemble;

/* ---- Tables ---- */

static void put_votes(const gx_forest *forest, const gx_forest_vote *vote, float *row) {
    do {
        float *weight = &row[vote->target];
        if (forest->aggregate == GX_AGGREGATE_MIN)
            *weight = (float)fmin(*weight, vote->weight);
        else if (forest->aggregate == GX_AGGREGATE_MAX)
            *weight = (float)fmax(*weight, vote->weight);
        else
            *weight += (float)vote->weight;
    } while (!vote++->is_last);
}

/* The weight of no vote. */
static float silence(const gx_forest *forest) {
    if (!gx_forest_picks(forest))
        return 0;
    return forest->aggregate == GX_AGGREGATE_MIN ? INFINITY : -INFINITY;
}

static gx_status tabulate_weights(ensemble *trees) {
    const gx_forest *forest = &trees->forest;
    const gx_forest_vote *votes = forest->votes.items;
    int32_t *rows = GX_NEW_ARRAY(trees->scratch, int32_t, forest->votes.count);
    int32_t leaves = 0;
    double greatest = 0;
    for (size_t i = 0; i < forest->votes.count; i++) {
        rows[i] = leaves;
        leaves += votes[i].is_last;
        greatest = fmax(greatest, fabs(votes[i].weight));
    }
    if ((double)forest->targets * leaves > MOST_WEIGHTS || greatest > 0x1p100)
        return gx_lower_decline(trees->lowering, "its leaves' weights are too many or too large");
    size_t count = (size_t)(leaves * forest->targets);
    float *weights = GX_NEW_ARRAY(trees->arena, float, count);
    for (size_t i = 0; i < count; i++)
        weights[i] = silence(forest);
    for (size_t i = 0; i < forest->votes.count; i++)
        if (i == 0 || votes[i - 1].is_last)
            put_votes(forest, &votes[i], weights + rows[i] * forest->targets);
    trees->weights = gx_lower_table(trees->lowering, GX_F32, leaves, forest->targets, weights);
    trees->quantum = ldexp(1, ilogb(fmax(greatest, 0x1p-80) * (double)forest->trees.count) - 22);

    gx_forest_node *nodes =
        gx_arena_copy(trees->arena, forest->nodes.items, forest->nodes.count, sizeof *nodes);
    for (size_t i = 0; i < forest->nodes.count; i++)
        if (nodes[i].column == GX_LEAF_COLUMN)
            nodes[i].threshold = rows[nodes[i].threshold];
    trees->nodes =
        gx_lower_table(trees->lowering, GX_I32, (int64_t)forest->nodes.count, NODE_WORDS, nodes);
    return GX_OK;
}

/* ---- Walking ---- */

static const gx_expr *integer(gx_algebra *algebra, int64_t value) {
    return gx_expr_integer(algebra, GX_I32, value);
}

/* As gx_forest_key() makes them. Comparing integers is exact even where subnormals are flushed. */
static gx_prim *lower_keys(const ensemble *trees) {
    gx_algebra *algebra = trees->algebra;
    int64_t count = (int64_t)trees->forest.columns.count;
    int32_t *words = GX_NEW_ARRAY(trees->arena, int32_t, 2 * (size_t)count);
    for (int64_t i = 0; i < count; i++) {
        words[i] = (int32_t)trees->forest.columns.items[i].feature;
        words[count + i] = trees->forest.columns.items[i].nan_key;
    }
    gx_prim *columns = gx_lower_table(trees->lowering, GX_I32, 2, count, words);
    const gx_dim *shape[] = {trees->samples->shape[0], columns->shape[1]};
    gx_prim *keys = gx_lower_map(trees->lowering, GX_I32, 2, shape);
    const gx_dim *one = gx_dim_constant(algebra, 1);
    const gx_dim *feature = gx_dim_from_data(
        algebra, gx_load_at(algebra, columns, gx_dim_constant(algebra, 0), keys->index[1]),
        trees->samples->shape[1]);
    const gx_expr *value = gx_load_at(algebra, trees->samples, keys->index[0], feature);
    const gx_expr *bits = gx_expr_bitcast(algebra, GX_I32, gx_expr_cast(algebra, GX_F32, value));
    const gx_expr *size = gx_and(algebra, bits, integer(algebra, INT32_MAX));
    const gx_expr *key = gx_expr_select(algebra, gx_less(algebra, bits, integer(algebra, 0)),
                                        gx_neg(algebra, size), size);
    key = gx_expr_select(algebra, gx_less(algebra, integer(algebra, 0x7f800000), size),
                         gx_load_at(algebra, columns, one, keys->index[1]), key);
    keys->body = gx_expr_select(algebra, gx_expr_index_less(algebra, keys->index[1], one),
                                integer(algebra, INT32_MIN), key);
    return keys;
}

/* A word of the node where a sample is in a tree. With no `places`, it is at the root. */
static const gx_expr *node_word(const ensemble *trees, gx_prim *places, const gx_prim *map,
                                int word) {
    gx_algebra *algebra = trees->algebra;
    const gx_dim *at = places ? gx_dim_from_data(algebra, gx_expr_load(algebra, places, map->index),
                                                 trees->nodes->shape[0])
                              : map->index[1];
    return gx_load_at(algebra, trees->nodes, at, gx_dim_constant(algebra, word));
}

/* [sample, tree]: the row of weights that is reached. */
static gx_prim *lower_walk(const ensemble *trees, int32_t depth) {
    gx_algebra *algebra = trees->algebra;
    const gx_dim *shape[] = {trees->samples->shape[0],
                             gx_dim_constant(algebra, (int64_t)trees->forest.trees.count)};
    gx_prim *keys = lower_keys(trees);
    gx_prim *places = NULL;
    for (int32_t step = 0; step < depth; step++) {
        gx_prim *next = gx_lower_map(trees->lowering, GX_I32, 2, shape);
        const gx_dim *column =
            gx_dim_from_data(algebra, node_word(trees, places, next, COLUMN), keys->shape[1]);
        const gx_expr *is_above = gx_less(algebra, node_word(trees, places, next, THRESHOLD),
                                          gx_load_at(algebra, keys, next->index[0], column));
        next->body = gx_add(algebra, node_word(trees, places, next, CHILD),
                            gx_expr_cast(algebra, GX_I32, is_above));
        places = next;
    }
    gx_prim *leaves = gx_lower_map(trees->lowering, GX_I32, 2, shape);
    leaves->body = node_word(trees, places, leaves, THRESHOLD);
    return leaves;
}

/* ---- Scores ---- */

static const gx_expr *weight_at(const ensemble *trees, gx_prim *leaves, const gx_prim *scores,
                                gx_axis tree) {
    gx_algebra *algebra = trees->algebra;
    const gx_expr *leaf = gx_load_at(algebra, leaves, scores->index[0], tree.index);
    return gx_load_at(algebra, trees->weights,
                      gx_dim_from_data(algebra, leaf, trees->weights->shape[0]), scores->index[1]);
}

/* The weights' whole quanta are summed exactly, and apart from the little that is left of each. So
 * classes with equal votes tie, in whatever order a device adds. */
static const gx_expr *sum_weights(const ensemble *trees, gx_prim *leaves, const gx_prim *scores) {
    gx_algebra *algebra = trees->algebra;
    const gx_expr *sums[2];
    for (size_t part = 0; part < 2; part++) {
        gx_axis tree = gx_axis_new(algebra, leaves->shape[1]);
        const gx_expr *quanta =
            gx_affine(algebra, weight_at(trees, leaves, scores, tree), 1 / trees->quantum, 0);
        const gx_expr *whole = gx_expr_unary(algebra, GX_EXPR_ROUND, quanta);
        sums[part] = gx_expr_reduce(algebra, GX_EXPR_ADD, tree,
                                    part == 0 ? whole : gx_sub(algebra, quanta, whole));
    }
    return gx_affine(algebra, gx_add(algebra, sums[0], sums[1]), trees->quantum, 0);
}

static const gx_expr *pick_weight(const ensemble *trees, gx_prim *leaves, const gx_prim *scores) {
    gx_algebra *algebra = trees->algebra;
    gx_axis tree = gx_axis_new(algebra, leaves->shape[1]);
    gx_expr_op fold = trees->forest.aggregate == GX_AGGREGATE_MIN ? GX_EXPR_MIN : GX_EXPR_MAX;
    const gx_expr *picked =
        gx_expr_reduce(algebra, fold, tree, weight_at(trees, leaves, scores, tree));
    const gx_expr *is_silent =
        gx_equal(algebra, picked, gx_like(algebra, picked, silence(&trees->forest)));
    return gx_expr_select(algebra, is_silent, gx_like(algebra, picked, 0), picked);
}

static gx_prim *lower_votes(const ensemble *trees, gx_prim *leaves) {
    gx_algebra *algebra = trees->algebra;
    const gx_forest *forest = &trees->forest;
    float *given = GX_NEW_ARRAY(trees->arena, float, (size_t)forest->targets);
    for (int64_t i = 0; i < forest->targets; i++)
        given[i] = (float)forest->bases[i];
    gx_prim *bases = gx_lower_list(trees->lowering, (gx_list){GX_F32, forest->targets, given});
    const gx_dim *shape[] = {leaves->shape[0], trees->weights->shape[1]};
    gx_prim *scores = gx_lower_map(trees->lowering, GX_F32, 2, shape);
    const gx_expr *score = gx_forest_picks(forest) ? pick_weight(trees, leaves, scores)
                                                   : sum_weights(trees, leaves, scores);
    if (forest->aggregate == GX_AGGREGATE_AVERAGE)
        score = gx_div(algebra, score, gx_like(algebra, score, (double)forest->trees.count));
    scores->body = gx_add(algebra, score, gx_load_entry(algebra, bases, scores->index[1]));
    return forest->is_shared ? gx_lower_two_classes(trees->lowering, scores, forest->total)
                             : scores;
}

static gx_status lower_ensemble(void *context, gx_error *error) {
    ensemble *trees = context;
    gx_lowering *lowering = trees->lowering;
    gx_forest *forest = &trees->forest;
    GX_TRY(gx_forest_read(lowering->node, GX_F32, trees->scratch, trees->scratch, forest, error));
    int64_t width = gx_dim_pin(trees->algebra, trees->samples->shape[1]);
    GX_TRY(gx_forest_check_width(forest, width, error));
    int32_t depth = 0;
    for (size_t i = 0; i < forest->trees.count; i++)
        depth = (int32_t)gx_max(depth, forest->trees.items[i].depth);
    if (depth == 0 || depth > DEEPEST_TREE || width > INT32_MAX)
        return gx_lower_decline(lowering, "its deepest tree must have 1 to %d levels",
                                DEEPEST_TREE);
    GX_TRY(tabulate_weights(trees));
    gx_prim *scores = lower_votes(trees, lower_walk(trees, depth));
    if (forest->scoring.labels.count > 0)
        gx_lower_labels(lowering, &forest->scoring, scores);
    gx_lower_post_transform(lowering, &forest->scoring, scores);
    return GX_OK;
}

gx_status gx_lower_trees(gx_lowering *lowering) {
    gx_arena scratch;
    ensemble trees = {lowering, lowering->algebra, gx_algebra_arena(lowering->algebra), &scratch};
    gx_scoring scoring = gx_scoring_of(lowering->node);
    GX_TRY(gx_lower_samples(lowering, &scoring, &trees.samples));
    gx_arena_init(&scratch, trees.arena->allocator);
    gx_status status =
        gx_arena_guard_both(&scratch, trees.arena, lower_ensemble, &trees, lowering->error);
    gx_arena_free(&scratch);
    return status;
}
