/* Choosing how each tree is evaluated, and making the tables of those that are swept. */
#include "backends/cpu/routines/trees.h"

enum {
    MOST_SWEPT_LEAVES = 256,
    MOST_SWEPT_TARGETS = 32,
    STEPS_AT_A_LEAF = 2 /* what it costs to notice one, and to count a vote */
};

typedef struct unfolding {
    const gx_forest *forest;
    gx_cpu_test tests[MOST_SWEPT_LEAVES];
    int32_t test_count;
    const gx_forest_vote *votes[MOST_SWEPT_LEAVES]; /* the first of each leaf */
    int32_t leaves;
} unfolding;

static void unfold(unfolding *tree, uint32_t at) {
    const gx_forest_node *node = &tree->forest->nodes.items[at];
    if (node->column == GX_LEAF_COLUMN) {
        tree->votes[tree->leaves++] = &tree->forest->votes.items[node->threshold];
        return;
    }
    gx_cpu_test *test = &tree->tests[tree->test_count++];
    *test =
        (gx_cpu_test){node->threshold, (int32_t)node->column * GX_CPU_TILE_SAMPLES, tree->leaves};
    unfold(tree, node->child);
    test->to = tree->leaves;
    unfold(tree, node->child + 1);
}

/* The targets for which some leaf says something. */
static gx_cpu_range targets_of(const unfolding *tree) {
    gx_cpu_range targets = {INT32_MAX, 0};
    for (int32_t leaf = 0; leaf < tree->leaves; leaf++) {
        for (const gx_forest_vote *vote = tree->votes[leaf]; vote->weight != 0; vote++) {
            targets.first = gx_min(targets.first, vote->target);
            targets.end = gx_max(targets.end, vote->target + 1);
            if (vote->is_last)
                break;
        }
    }
    targets.first = gx_min(targets.first, targets.end);
    return targets;
}

static gx_cpu_swept_tree swept_tree(gx_arena *arena, const unfolding *tree, gx_cpu_range targets) {
    int64_t count = targets.end - targets.first;
    double *weights = GX_NEW_ARRAY(arena, double, (size_t)(count * tree->leaves));
    for (int32_t leaf = 0; leaf < tree->leaves; leaf++) {
        for (const gx_forest_vote *vote = tree->votes[leaf]; vote->weight != 0; vote++) {
            weights[(vote->target - targets.first) * tree->leaves + leaf] += vote->weight;
            if (vote->is_last)
                break;
        }
    }
    return (gx_cpu_swept_tree){
        gx_arena_copy(arena, tree->tests, (size_t)tree->test_count, sizeof(gx_cpu_test)),
        tree->leaves, (int32_t)targets.first, (int32_t)count, weights};
}

/* Returns whether sweeping the tree takes less time than `steps` would. */
static bool try_sweeping(const gx_routine_setup *setup, gx_cpu_forest *tables, uint32_t root,
                         int64_t steps) {
    const gx_forest *forest = &tables->forest;
    int64_t per_step = ((const gx_cpu_device *)setup->device)->path->estimators->tests_per_step;
    int64_t leaves = forest->trees.items[root].paths;
    if (gx_forest_picks(forest) || forest->columns.count > GX_CPU_MOST_TILED_COLUMNS ||
        leaves > gx_min(steps * per_step, MOST_SWEPT_LEAVES))
        return false;
    unfolding tree = {forest};
    unfold(&tree, root);
    gx_cpu_range targets = targets_of(&tree);
    if (targets.end - targets.first > MOST_SWEPT_TARGETS)
        return false;
    GX_PUSH(setup->arena, tables->swept, swept_tree(setup->arena, &tree, targets));
    return true;
}

/* The depth that a balanced tree with as many leaves would have. */
static int32_t balanced_depth(gx_forest_tree tree) {
    int32_t depth = 0;
    while (depth < tree.depth && INT64_C(1) << depth < tree.paths)
        depth++;
    return depth;
}

gx_status gx_cpu_prepare_forest(const gx_routine_setup *setup, const void **tables) {
    gx_cpu_forest *made = GX_NEW(setup->arena, gx_cpu_forest);
    GX_TRY(gx_forest_read(setup->node, setup->inputs[0]->type, setup->arena, setup->scratch,
                          &made->forest, setup->error));
    for (uint32_t root = 0; root < made->forest.trees.count; root++) {
        gx_forest_tree size = made->forest.trees.items[root];
        int32_t balanced = balanced_depth(size);
        gx_cpu_walked_tree tree = {root, size.depth <= balanced + 2 ? size.depth : balanced};
        int64_t steps = (tree.steps + size.depth) / 2 + STEPS_AT_A_LEAF;
        GX_PUSH(setup->arena, made->all, tree);
        if (!try_sweeping(setup, made, root, steps))
            GX_PUSH(setup->arena, made->unswept, tree);
        made->cost += steps;
    }
    *tables = made;
    return GX_OK;
}
