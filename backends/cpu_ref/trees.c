/* Ensembles of decision trees. Both ways of writing them down are read into one form. */
#include "backends/cpu_ref/scores.h"
#include "base/table.h"

#include <math.h>
#include <string.h>

typedef enum test {
    AT_MOST,
    BELOW,
    AT_LEAST,
    ABOVE,
    EQUAL,
    UNEQUAL,
    MEMBER,
    LEAF
} test;
typedef enum aggregate {
    AVERAGE,
    SUM,
    LEAST,
    GREATEST
} aggregate;

typedef struct vote {
    int64_t target;
    double weight;
    const struct vote *next;
} vote;

typedef struct tree_node {
    test test;
    int64_t feature;
    double threshold;
    const double *members; /* they end in NaN */
    bool missing_is_true;
    const struct tree_node *next[2]; /* if false, if true */
    const vote *votes;
} tree_node;

typedef struct forest {
    const gx_ref_call *call;
    gx_ref_samples samples;
    int64_t target_count;
    tree_node *nodes;
    int64_t node_count;
    GX_ARRAY(const tree_node *) roots;
    gx_tensor base;
    aggregate aggregate;
    int64_t only_target; /* the one that all votes are for, or -1 */
    int64_t vote_count;
    bool has_negative_votes;
} forest;

static gx_status refuse(const forest *trees, const char *why) {
    return gx_fail(trees->call->error, GX_INVALID_MODEL, "%s", why);
}

/* The attribute `prefix` + `name`, which must hold `count` numbers. */
static gx_status read_numbers(const forest *trees, const char *prefix, const char *name,
                              int64_t count, gx_tensor *out) {
    const char *full_name = gx_arena_printf(trees->call->arena, "%s_%s", prefix, name);
    *out = gx_ref_attribute(trees->call, full_name, GX_NONE);
    if (out->shape[0] == count && (count == 0 || gx_dtype_is_numeric(out->type)))
        return GX_OK;
    return gx_fail(trees->call->error, GX_INVALID_MODEL, "'%s' has the wrong length or type",
                   full_name);
}

static gx_status add_vote(forest *trees, tree_node *leaf, int64_t target, double weight) {
    if (target < 0 || target >= trees->target_count)
        return refuse(trees, "a leaf votes for a class or target that does not exist");
    vote *added = GX_NEW(trees->call->arena, vote);
    *added = (vote){target, weight, leaf->votes};
    leaf->votes = added;
    trees->only_target = trees->vote_count++ == 0 || trees->only_target == target ? target : -1;
    trees->has_negative_votes = trees->has_negative_votes || weight < 0;
    return GX_OK;
}

static test test_of(const gx_tensor *modes, int64_t position) {
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE", "BRANCH_GT",
                                        "BRANCH_EQ",  "BRANCH_NEQ", "",           "LEAF"};
    if (modes->type != GX_STRING) {
        int64_t number = gx_ref_integer(modes, position);
        return number >= AT_MOST && number <= MEMBER ? (test)number : LEAF + 1;
    }
    gx_string name = ((const gx_string *)modes->data)[position];
    test found = AT_MOST;
    while (found <= LEAF && (name.size == 0 || name.size != strlen(names[found]) ||
                             memcmp(name.bytes, names[found], name.size) != 0))
        found++;
    return found;
}

/* Reads what each node tests. `extra` zeroed nodes follow them. */
static gx_status read_tests(forest *trees, const char *thresholds_name, int64_t extra) {
    gx_tensor modes = gx_ref_attribute(trees->call, "nodes_modes", GX_NONE);
    gx_tensor missing = gx_ref_attribute(trees->call, "nodes_missing_value_tracks_true", GX_I64);
    gx_tensor features;
    gx_tensor thresholds;
    trees->node_count = modes.shape[0];
    trees->nodes =
        GX_NEW_ARRAY(trees->call->arena, tree_node, (size_t)(trees->node_count + extra + 1));
    GX_TRY(read_numbers(trees, "nodes", "featureids", trees->node_count, &features));
    GX_TRY(read_numbers(trees, "nodes", thresholds_name, trees->node_count, &thresholds));
    for (int64_t i = 0; i < trees->node_count; i++) {
        tree_node *node = &trees->nodes[i];
        *node = (tree_node){test_of(&modes, i), gx_ref_integer(&features, i),
                            gx_ref_real(&thresholds, i)};
        node->missing_is_true = i < missing.shape[0] && gx_ref_integer(&missing, i);
        if (node->test > LEAF)
            return refuse(trees, "'nodes_modes' has an unknown mode");
        if (node->test != LEAF && (node->feature < 0 || node->feature >= trees->samples.width))
            return refuse(trees, "a tree tests a feature that the input lacks");
    }
    return GX_OK;
}

/* ---- Nodes that are named by a tree's number and their own ---- */

static gx_status find_node(const forest *trees, const gx_table *names, const gx_tensor *tree_ids,
                           const gx_tensor *node_ids, int64_t position, tree_node **out) {
    const int64_t key[] = {gx_ref_integer(tree_ids, position), gx_ref_integer(node_ids, position)};
    *out = gx_table_get(names, key, sizeof(key));
    return *out ? GX_OK : refuse(trees, "a branch or a weight names a node that does not exist");
}

static gx_status link_named_nodes(forest *trees, gx_table *names) {
    gx_arena *arena = trees->call->arena;
    gx_tensor tree_ids;
    gx_tensor node_ids;
    gx_tensor branches[2];
    GX_TRY(read_numbers(trees, "nodes", "treeids", trees->node_count, &tree_ids));
    GX_TRY(read_numbers(trees, "nodes", "nodeids", trees->node_count, &node_ids));
    GX_TRY(read_numbers(trees, "nodes", "falsenodeids", trees->node_count, &branches[0]));
    GX_TRY(read_numbers(trees, "nodes", "truenodeids", trees->node_count, &branches[1]));
    for (int64_t i = 0; i < trees->node_count; i++) {
        const int64_t key[] = {gx_ref_integer(&tree_ids, i), gx_ref_integer(&node_ids, i)};
        gx_table_put(names, arena, key, sizeof(key), &trees->nodes[i]);
        if (gx_table_get(names, key, sizeof(key[0])))
            continue;
        gx_table_put(names, arena, key, sizeof(key[0]), &trees->nodes[i]);
        GX_PUSH(arena, trees->roots, &trees->nodes[i]); /* a tree's first node is its root */
    }
    for (int64_t i = 0; i < trees->node_count; i++) {
        for (size_t side = 0; side < 2 && trees->nodes[i].test != LEAF; side++) {
            tree_node *child = NULL;
            GX_TRY(find_node(trees, names, &tree_ids, &branches[side], i, &child));
            trees->nodes[i].next[side] = child;
        }
    }
    return GX_OK;
}

/* `prefix` is "class" or "target". */
static gx_status read_named_forest(forest *trees, const char *prefix) {
    gx_table names = {0};
    GX_TRY(read_tests(trees, "values", 0));
    GX_TRY(link_named_nodes(trees, &names));
    const char *ids_name = gx_arena_printf(trees->call->arena, "%s_ids", prefix);
    gx_tensor targets = gx_ref_attribute(trees->call, ids_name, GX_I64);
    gx_tensor tree_ids;
    gx_tensor node_ids;
    gx_tensor weights;
    GX_TRY(read_numbers(trees, prefix, "treeids", targets.shape[0], &tree_ids));
    GX_TRY(read_numbers(trees, prefix, "nodeids", targets.shape[0], &node_ids));
    GX_TRY(read_numbers(trees, prefix, "weights", targets.shape[0], &weights));
    for (int64_t i = 0; i < targets.shape[0]; i++) {
        tree_node *leaf = NULL;
        GX_TRY(find_node(trees, &names, &tree_ids, &node_ids, i, &leaf));
        GX_TRY(add_vote(trees, leaf, gx_ref_integer(&targets, i), gx_ref_real(&weights, i)));
    }
    return GX_OK;
}

/* ---- Nodes and leaves that are named by their positions ---- */

static gx_status link_side(forest *trees, size_t side, int64_t leaf_count) {
    gx_tensor children;
    gx_tensor are_leaves;
    GX_TRY(read_numbers(trees, "nodes", side ? "truenodeids" : "falsenodeids", trees->node_count,
                        &children));
    GX_TRY(read_numbers(trees, "nodes", side ? "trueleafs" : "falseleafs", trees->node_count,
                        &are_leaves));
    for (int64_t i = 0; i < trees->node_count; i++) {
        int64_t child = gx_ref_integer(&children, i);
        bool is_leaf = gx_ref_integer(&are_leaves, i) != 0;
        if (child < 0 || child >= (is_leaf ? leaf_count : trees->node_count))
            return refuse(trees, "a branch names a node that does not exist");
        trees->nodes[i].next[side] = &trees->nodes[is_leaf ? trees->node_count + child : child];
    }
    return GX_OK;
}

static void share_out_members(forest *trees) {
    gx_tensor given = gx_ref_attribute(trees->call, "membership_values", GX_NONE);
    double *members = gx_ref_widen(trees->call, &given);
    int64_t next = 0;
    members[given.shape[0]] = NAN;
    for (int64_t i = 0; i < trees->node_count; i++) {
        if (trees->nodes[i].test != MEMBER)
            continue;
        trees->nodes[i].members = members + next;
        while (!isnan(members[next]))
            next++;
        next = gx_min(next + 1, given.shape[0]);
    }
}

static gx_status read_numbered_forest(forest *trees) {
    gx_tensor targets = gx_ref_attribute(trees->call, "leaf_targetids", GX_I64);
    gx_ref_list roots = gx_ref_ints(trees->call, SIZE_MAX, "tree_roots");
    gx_tensor weights;
    GX_TRY(read_tests(trees, "splits", targets.shape[0]));
    GX_TRY(read_numbers(trees, "leaf", "weights", targets.shape[0], &weights));
    for (int64_t i = 0; i < targets.shape[0]; i++) {
        tree_node *leaf = &trees->nodes[trees->node_count + i];
        leaf->test = LEAF;
        GX_TRY(add_vote(trees, leaf, gx_ref_integer(&targets, i), gx_ref_real(&weights, i)));
    }
    GX_TRY(link_side(trees, 0, targets.shape[0]));
    GX_TRY(link_side(trees, 1, targets.shape[0]));
    share_out_members(trees);
    for (size_t i = 0; i < roots.count; i++) {
        if (roots.items[i] < 0 || roots.items[i] >= trees->node_count)
            return refuse(trees, "a root does not exist");
        GX_PUSH(trees->call->arena, trees->roots, &trees->nodes[roots.items[i]]);
    }
    return GX_OK;
}

/* ---- Scoring ---- */

static bool passes(const tree_node *node, double value) {
    if (isnan(value))
        return node->missing_is_true || node->test == UNEQUAL;
    switch (node->test) {
    case AT_MOST:
        return value <= node->threshold;
    case BELOW:
        return value < node->threshold;
    case AT_LEAST:
        return value >= node->threshold;
    case ABOVE:
        return value > node->threshold;
    case MEMBER:
        for (const double *member = node->members; !isnan(*member); member++)
            if (*member == value)
                return true;
        return false;
    default:
        return (value == node->threshold) == (node->test == EQUAL);
    }
}

/* The least and the greatest start from NaN, which fmin() and fmax() pass over. */
static double count_vote(aggregate how, double score, double weight) {
    if (how == LEAST || how == GREATEST)
        return how == LEAST ? fmin(score, weight) : fmax(score, weight);
    return score + weight;
}

static gx_status score_sample(const forest *trees, int64_t row, double *scores) {
    const double *sample = trees->samples.features + row * trees->samples.width;
    gx_ref_spend(trees->call, trees->node_count + trees->target_count);
    bool picks = trees->aggregate == LEAST || trees->aggregate == GREATEST;
    for (int64_t target = 0; target < trees->target_count; target++)
        scores[target] = picks ? NAN : 0;
    for (size_t tree = 0; tree < trees->roots.count; tree++) {
        const tree_node *node = trees->roots.items[tree];
        for (int64_t depth = 0; node->test != LEAF; depth++) {
            if (depth > trees->node_count)
                return refuse(trees, "a tree has a cycle");
            node = node->next[passes(node, sample[node->feature])];
        }
        for (const vote *cast = node->votes; cast; cast = cast->next)
            scores[cast->target] = count_vote(trees->aggregate, scores[cast->target], cast->weight);
    }
    for (int64_t target = 0; target < trees->target_count; target++) {
        if (picks && isnan(scores[target]))
            scores[target] = 0;
        if (trees->aggregate == AVERAGE)
            scores[target] /= (double)trees->roots.count;
        if (trees->base.shape[0] > 0)
            scores[target] += gx_ref_real(&trees->base, gx_min(target, trees->base.shape[0] - 1));
    }
    return GX_OK;
}

static forest forest_for(const gx_ref_call *call, int64_t target_count) {
    static const char *const aggregates[] = {"AVERAGE", "SUM", "MIN", "MAX"};
    forest trees = {call, gx_ref_samples_of(call), target_count, .only_target = -1};
    trees.base = gx_ref_attribute(call, "base_values", GX_NONE);
    trees.aggregate = (aggregate)gx_node_int(call->node, "aggregate_function", SUM);
    for (size_t i = 0; i < GX_COUNT(aggregates); i++)
        if (gx_node_string_is(call->node, "aggregate_function", "", aggregates[i]))
            trees.aggregate = (aggregate)i;
    return trees;
}

static gx_status run_regressor(const gx_ref_call *call) {
    forest trees = forest_for(call, call->outputs->shape[1]);
    bool is_numbered = gx_node_is(call->node, "TreeEnsemble");
    GX_TRY(is_numbered ? read_numbered_forest(&trees) : read_named_forest(&trees, "target"));
    double *scores = GX_NEW_ARRAY(call->arena, double, (size_t)trees.target_count);
    for (int64_t row = 0; row < trees.samples.count; row = gx_ref_next(call, row)) {
        GX_TRY(score_sample(&trees, row, scores));
        gx_ref_transform_scores(call->node, scores, trees.target_count);
        gx_ref_put_scores(call, 0, row, scores);
    }
    return GX_OK;
}

/* Two classes may share one score, which speaks for the second. Untransformed and made of weights
 * that are not negative, it is a probability; otherwise it is a margin. */
static void spread_over_two_classes(const forest *trees, double *scores) {
    bool is_plain = gx_node_string_is(trees->call->node, "post_transform", "NONE", "NONE") ||
                    gx_node_string_is(trees->call->node, "post_transform", "NONE", "PROBIT");
    scores[1] = scores[trees->only_target];
    scores[0] = (is_plain && !trees->has_negative_votes ? 1 : 0) - scores[1];
}

static gx_status run_classifier(const gx_ref_call *call) {
    forest trees = forest_for(call, gx_ref_attribute(call, "classlabels", GX_NONE).shape[0]);
    GX_TRY(read_named_forest(&trees, "class"));
    double *scores = GX_NEW_ARRAY(call->arena, double, (size_t)trees.target_count);
    for (int64_t row = 0; row < trees.samples.count; row++) {
        GX_TRY(score_sample(&trees, row, scores));
        /* Rounding lets classes tie whose weights differ only by having been stored as float32. */
        for (int64_t target = 0; target < trees.target_count; target = gx_ref_next(call, target))
            scores[target] = (float)scores[target];
        if (trees.target_count == 2 && trees.only_target >= 0)
            spread_over_two_classes(&trees, scores);
        gx_ref_put_label(call, row, gx_ref_best_score(scores, trees.target_count));
        gx_ref_transform_scores(call->node, scores, trees.target_count);
        gx_ref_put_scores(call, 1, row, scores);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"TreeEnsemble", run_regressor},
    {"TreeEnsembleRegressor", run_regressor},
    {"TreeEnsembleClassifier", run_classifier},
};

const gx_ref_family gx_ref_trees = {"ai.onnx.ml", ops, GX_COUNT(ops)};
