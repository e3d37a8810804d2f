/* From splits to the tables that are walked. */
#include "ir/forest/splits.h"

#include "base/checked.h"
#include "base/table.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum {
    REMEMBERED_VOTES = 256
};

typedef struct builder {
    gx_splits splits;
    gx_forest *forest;
    gx_arena *arena;
    gx_forest_node *records; /* for each split: what every node that stands for it holds */
} builder;

static bool is_leaf(const builder *build, size_t split) {
    return build->splits.all.items[split].feature < 0;
}

/* ---- Trees ---- */

/* Measures what lies under a split, children first. While that goes on, its depth is -1. */
static gx_status measure(const builder *build, int32_t root, gx_forest_tree *sizes,
                         int32_t *stack) {
    size_t height = 0;
    if (sizes[root].paths == 0)
        stack[height++] = root;
    while (height > 0) {
        int32_t at = stack[height - 1];
        const int32_t *next = build->splits.all.items[at].next;
        int32_t unmeasured = next[sizes[next[0]].paths > 0];
        sizes[at].depth = -1;
        if (sizes[unmeasured].depth < 0)
            return gx_fail(build->splits.error, GX_INVALID_MODEL, "a tree has a cycle");
        if (sizes[unmeasured].paths == 0) {
            stack[height++] = unmeasured;
            continue;
        }
        int64_t paths = (int64_t)sizes[next[0]].paths + sizes[next[1]].paths;
        sizes[at] =
            (gx_forest_tree){1 + (int32_t)gx_max(sizes[next[0]].depth, sizes[next[1]].depth),
                             (int32_t)gx_min(paths, INT32_MAX)};
        height--;
    }
    return GX_OK;
}

static gx_status measure_trees(const builder *build) {
    const gx_splits *splits = &build->splits;
    gx_forest_tree *sizes = GX_NEW_ARRAY(splits->arena, gx_forest_tree, splits->all.count);
    int32_t *stack = gx_arena_alloc_bulk(splits->arena, splits->all.count * sizeof *stack);
    for (size_t i = 0; i < splits->all.count; i++)
        sizes[i].paths = is_leaf(build, i);
    for (size_t i = 0; i < splits->roots.count; i++) {
        GX_TRY(measure(build, splits->roots.items[i], sizes, stack));
        GX_PUSH(build->arena, build->forest->trees, sizes[splits->roots.items[i]]);
    }
    return GX_OK;
}

/* ---- Votes ---- */

static double weight_at(const gx_splits *splits, int64_t vote) {
    return gx_element_real(splits->weights.type, splits->weights.data, vote);
}

static void read_bases(const builder *build, int64_t first_target) {
    gx_forest *forest = build->forest;
    gx_list given = gx_node_list(build->splits.node, "base_values");
    double *bases = GX_NEW_ARRAY(build->arena, double, (size_t)forest->targets);
    for (int64_t i = 0; i < forest->targets && gx_dtype_is_numeric(given.type); i++)
        bases[i] =
            gx_element_real(given.type, given.data, gx_min(first_target + i, given.count - 1));
    forest->bases = bases;
}

/* A score that two classes share is a probability if it is not squashed and no weight is negative.
 * Otherwise it is a margin. */
static gx_status survey_votes(const builder *build) {
    gx_forest *forest = build->forest;
    const gx_splits *splits = &build->splits;
    const int64_t *targets = splits->targets.data;
    gx_transform transform = forest->scoring.transform;
    forest->is_shared = forest->scoring.labels.count == 2 && splits->targets.count > 0;
    forest->total = transform == GX_TRANSFORM_NONE || transform == GX_TRANSFORM_PROBIT;
    for (int64_t i = 0; i < splits->targets.count; i++) {
        if (targets[i] < 0 || targets[i] >= gx_min(forest->targets, INT32_MAX))
            return gx_fail(splits->error, GX_INVALID_MODEL,
                           "a leaf votes for a class or target that does not exist");
        forest->is_shared &= targets[i] == targets[0];
        if (forest->is_shared && weight_at(splits, i) < 0)
            forest->total = 0;
    }
    if (forest->is_shared)
        forest->targets = 1;
    read_bases(build, forest->is_shared ? targets[0] : 0);
    return GX_OK;
}

/* Chains each leaf's votes that say something, in their order. A link is a position plus 1. */
static size_t chain_votes(const builder *build, int32_t *links) {
    const gx_splits *splits = &build->splits;
    size_t count = 0;
    for (int64_t i = splits->targets.count; i-- > 0;) {
        gx_forest_node *leaf = &build->records[splits->voters[i]];
        if (weight_at(splits, i) == 0 && !gx_forest_picks(build->forest))
            continue;
        links[i] = leaf->threshold;
        leaf->threshold = (int32_t)i + 1;
        count++;
    }
    return count;
}

/* The pure leaves of a random forest all cast one of a few votes, which they share. */
static void list_votes(const builder *build) {
    gx_forest *forest = build->forest;
    const gx_splits *splits = &build->splits;
    int32_t *links = GX_NEW_ARRAY(splits->arena, int32_t, (size_t)splits->targets.count);
    gx_forest_vote *votes =
        gx_arena_alloc_bulk(splits->arena, (chain_votes(build, links) + 1) * sizeof *votes);
    int32_t count = 0;
    int32_t remembered[REMEMBERED_VOTES] = {0};
    votes[count++] = (gx_forest_vote){gx_forest_picks(forest) ? NAN : 0, 0, true};
    for (size_t i = 0; i < splits->all.count; i++) {
        int32_t *first = &build->records[i].threshold;
        if (!is_leaf(build, i) || *first == 0)
            continue;
        int32_t link = *first;
        for (*first = count; link != 0; link = links[link - 1]) {
            int64_t target = ((const int64_t *)splits->targets.data)[link - 1];
            votes[count++] =
                (gx_forest_vote){weight_at(splits, link - 1),
                                 forest->is_shared ? 0 : (int32_t)target, links[link - 1] == 0};
        }
        const gx_forest_vote *own = &votes[*first];
        int32_t *same = &remembered[own->target % REMEMBERED_VOTES];
        if (own->is_last && votes[*same].target == own->target &&
            votes[*same].weight == own->weight) {
            *first = *same;
            count--;
        } else if (own->is_last) {
            *same = *first;
        }
    }
    forest->votes.items = gx_arena_copy(build->arena, votes, (size_t)count, sizeof *votes);
    forest->votes.count = (size_t)count;
}

/* ---- Columns and thresholds ---- */

static void assign_columns(const builder *build) {
    gx_forest *forest = build->forest;
    gx_arena *scratch = build->splits.arena;
    gx_table numbers = {0};
    GX_PUSH(build->arena, forest->columns, (gx_forest_column){0});
    for (size_t i = 0; i < build->splits.all.count; i++) {
        const gx_split *split = &build->splits.all.items[i];
        if (is_leaf(build, i))
            continue;
        uint64_t key = (uint64_t)split->feature << 1 | split->nan_is_above;
        uint32_t *number = gx_table_get(&numbers, &key, sizeof key);
        if (!number) {
            number = GX_NEW(scratch, uint32_t);
            *number = (uint32_t)forest->columns.count;
            gx_table_put(&numbers, scratch, &key, sizeof key, number);
            gx_forest_column column = {split->feature, split->nan_is_above ? INT32_MAX : INT32_MIN};
            GX_PUSH(build->arena, forest->columns, column);
            forest->width = gx_max(forest->width, gx_min(split->feature, INT64_MAX - 1) + 1);
        }
        build->records[i].column = *number;
    }
}

/* The key of the greatest float that is at most the threshold. */
static int32_t key_of_threshold(double threshold) {
    if (isnan(threshold))
        return INT32_MIN;
    float near =
        isinf(threshold) ? (float)threshold : (float)fmin(fmax(threshold, -FLT_MAX), FLT_MAX);
    return gx_forest_key(near, 0) - (near > threshold);
}

typedef struct bound {
    double threshold;
    uint32_t column;
    uint32_t split;
} bound;

static int compare_bounds(const void *first, const void *second) {
    const bound *left = first;
    const bound *right = second;
    if (left->column != right->column)
        return left->column < right->column ? -1 : 1;
    return (left->threshold > right->threshold) - (left->threshold < right->threshold);
}

static void rank_thresholds(const builder *build) {
    const gx_splits *splits = &build->splits;
    bound *sorted = gx_arena_alloc_bulk(splits->arena, splits->all.count * sizeof *sorted);
    size_t count = 0;
    for (size_t i = 0; i < splits->all.count; i++)
        if (!is_leaf(build, i) && !isnan(splits->all.items[i].threshold))
            sorted[count++] =
                (bound){splits->all.items[i].threshold, build->records[i].column, (uint32_t)i};
    qsort(sorted, count, sizeof *sorted, compare_bounds);
    double *next = gx_arena_alloc_bulk(build->arena, count * sizeof *next);
    for (size_t i = 0; i < count; i++) {
        gx_forest_column *column = &build->forest->columns.items[sorted[i].column];
        if (!column->bounds)
            column->bounds = next;
        if (i == 0 || compare_bounds(&sorted[i - 1], &sorted[i]) != 0) {
            *next++ = sorted[i].threshold;
            column->bound_count++;
        }
        build->records[sorted[i].split].threshold = column->bound_count - 1;
    }
}

/* ---- Nodes ---- */

static void put_node(const builder *build, size_t place, int32_t split) {
    gx_forest_node *node = &build->forest->nodes.items[place];
    *node = build->records[split];
    if (node->column == GX_LEAF_COLUMN)
        node->child = (uint32_t)place;
}

/* Each test has a pair of places for its children, so one that has two parents is in two places. */
static void lay_out_nodes(const builder *build) {
    gx_forest *forest = build->forest;
    const gx_splits *splits = &build->splits;
    size_t count = splits->roots.count;
    for (size_t i = 0; i < splits->all.count; i++) {
        if (is_leaf(build, i))
            continue;
        build->records[i].threshold = key_of_threshold(splits->all.items[i].threshold);
        build->records[i].child = (uint32_t)count;
        count += 2;
    }
    if (forest->is_ranked)
        rank_thresholds(build);
    forest->nodes.items = gx_arena_alloc_bulk(build->arena, count * sizeof(gx_forest_node));
    forest->nodes.count = count;
    for (size_t i = 0; i < splits->roots.count; i++)
        put_node(build, i, splits->roots.items[i]);
    for (size_t i = 0; i < splits->all.count; i++)
        for (size_t side = 0; side < 2 && !is_leaf(build, i); side++)
            put_node(build, build->records[i].child + side, splits->all.items[i].next[side]);
}

static gx_aggregate aggregate_of(const gx_node *node) {
    static const char *const names[] = {"AVERAGE", "SUM", "MIN", "MAX"};
    for (size_t i = 0; i < GX_COUNT(names); i++)
        if (gx_node_string_is(node, "aggregate_function", "", names[i]))
            return (gx_aggregate)i;
    return (gx_aggregate)gx_node_int(node, "aggregate_function", GX_AGGREGATE_SUM);
}

gx_status gx_forest_read(const gx_node *node, gx_dtype type, gx_arena *arena, gx_arena *scratch,
                         gx_forest *out, gx_error *error) {
    *out = (gx_forest){.is_ranked = type != GX_F32 && gx_dtype_bits(type) > 16,
                       .aggregate = aggregate_of(node),
                       .scoring = gx_scoring_of(node)};
    int64_t classes = out->scoring.labels.count;
    out->targets = classes > 0 ? classes : gx_node_int(node, "n_targets", 1);
    builder build = {{node, scratch, error}, out, arena};
    GX_TRY(gx_splits_read(&build.splits));
    GX_TRY(measure_trees(&build));
    GX_TRY(survey_votes(&build));
    build.records = GX_NEW_ARRAY(scratch, gx_forest_node, build.splits.all.count);
    list_votes(&build);
    assign_columns(&build);
    lay_out_nodes(&build);
    return GX_OK;
}

gx_status gx_forest_check_width(const gx_forest *forest, int64_t width, gx_error *error) {
    if (width >= forest->width)
        return GX_OK;
    return gx_fail(error, GX_INVALID_MODEL, "a tree tests a feature that the input lacks");
}
