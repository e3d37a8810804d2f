/* Reading the two ways in which ONNX writes trees down. */
#include "ir/forest/splits.h"

#include "base/checked.h"
#include "base/table.h"

#include <math.h>
#include <stdlib.h>

/* In TreeEnsemble's own order. */
typedef enum test {
    AT_MOST,
    BELOW,
    AT_LEAST,
    ABOVE,
    EQUAL,
    UNEQUAL,
    MEMBER,
    LEAF,
    UNKNOWN
} test;

typedef struct reader {
    gx_splits *splits;
    gx_list modes;
    gx_list features;
    gx_list thresholds;
    gx_list missing;
    gx_list branches[2]; /* if false, if true */
    gx_list members;
    int64_t next_member;
} reader;

static gx_status refuse(const gx_splits *splits, const char *why) {
    return gx_fail(splits->error, GX_INVALID_MODEL, "%s", why);
}

static int64_t integer_at(gx_list list, int64_t index) {
    return list.type == GX_I64 ? ((const int64_t *)list.data)[index]
                               : gx_element_integer(list.type, list.data, index);
}

/* The attribute `prefix`_`name`, which must hold `count` numbers. */
static gx_status read_list(const gx_splits *splits, const char *prefix, const char *name,
                           int64_t count, gx_list *out) {
    const char *stem = gx_arena_printf(splits->arena, "%s_%s", prefix, name);
    *out = gx_node_list(splits->node, stem);
    if (out->count == count && (count == 0 || gx_dtype_is_numeric(out->type)))
        return GX_OK;
    return gx_fail(splits->error, GX_INVALID_MODEL, "'%s' has the wrong length or type", stem);
}

static test test_at(gx_list modes, int64_t index) {
    static const gx_string names[] = {
        {"BRANCH_LEQ", 10}, {"BRANCH_LT", 9},   {"BRANCH_GTE", 10},  {"BRANCH_GT", 9},
        {"BRANCH_EQ", 9},   {"BRANCH_NEQ", 10}, [LEAF] = {"LEAF", 4}};
    if (modes.type != GX_STRING) {
        int64_t number = gx_dtype_is_numeric(modes.type) ? integer_at(modes, index) : -1;
        return number >= AT_MOST && number <= MEMBER ? (test)number : UNKNOWN;
    }
    gx_string name = ((const gx_string *)modes.data)[index];
    for (test found = AT_MOST; found <= LEAF && name.size > 0; found++)
        if (name.size == names[found].size &&
            memcmp(name.bytes, names[found].bytes, name.size) == 0)
            return found;
    return UNKNOWN;
}

/* ---- Tests ---- */

/* value < bound is value <= just_below(bound). */
static double just_below(double bound) {
    return bound == -INFINITY ? NAN : nextafter(bound, -INFINITY);
}

static int32_t add_split(gx_splits *splits, gx_split split) {
    GX_PUSH(splits->arena, splits->all, split);
    return (int32_t)splits->all.count - 1;
}

/* Where a test of membership leads. */
typedef struct membership {
    int64_t feature;
    int32_t outside;
    int32_t inside;
    bool has_nan;
} membership;

/* Searches rising members by halving. NaN is led to the first of them. */
static gx_split search(gx_splits *splits, const membership *set, const double *members,
                       int64_t count) {
    if (count == 1) {
        gx_split is_equal = {
            just_below(members[0]), set->feature, {set->outside, set->inside}, set->has_nan};
        return (gx_split){members[0], set->feature, {add_split(splits, is_equal), set->outside}};
    }
    int64_t half = count / 2;
    int32_t lower = add_split(splits, search(splits, set, members, half));
    int32_t upper = add_split(splits, search(splits, set, members + half, count - half));
    return (gx_split){members[half - 1], set->feature, {lower, upper}};
}

static int compare_members(const void *left, const void *right) {
    double first = *(const double *)left;
    double second = *(const double *)right;
    return (first > second) - (first < second);
}

/* The sets follow one another in one list, and each ends in NaN. */
static gx_split search_next_set(reader *from, const membership *set) {
    GX_ARRAY(double) members = {0};
    while (from->next_member < from->members.count) {
        double member =
            gx_element_real(from->members.type, from->members.data, from->next_member++);
        if (isnan(member))
            break;
        GX_PUSH(from->splits->arena, members, member);
    }
    if (members.count == 0)
        return search(from->splits, set, &(double){NAN}, 1);
    qsort(members.items, members.count, sizeof(double), compare_members);
    return search(from->splits, set, members.items, (int64_t)members.count);
}

static gx_split split_for(reader *from, int64_t index, test mode, const int32_t *next) {
    int64_t feature = integer_at(from->features, index);
    double bound = gx_element_real(from->thresholds.type, from->thresholds.data, index);
    bool passes_nan = index < from->missing.count && integer_at(from->missing, index) != 0;
    if (mode == AT_MOST || mode == BELOW)
        return (gx_split){
            mode == BELOW ? just_below(bound) : bound, feature, {next[1], next[0]}, !passes_nan};
    if (mode == AT_LEAST || mode == ABOVE) {
        double threshold = mode == AT_LEAST ? just_below(bound) : bound;
        return (gx_split){
            isnan(bound) ? INFINITY : threshold, feature, {next[0], next[1]}, passes_nan};
    }
    if (mode == UNEQUAL)
        return search(from->splits, &(membership){feature, next[1], next[0]}, &bound, 1);
    membership set = {feature, next[0], next[1], passes_nan};
    return mode == EQUAL ? search(from->splits, &set, &bound, 1) : search_next_set(from, &set);
}

static gx_status set_split(reader *from, int64_t index, test mode, const int32_t *next) {
    if (mode == UNKNOWN)
        return refuse(from->splits, "'nodes_modes' has an unknown mode");
    if (integer_at(from->features, index) < 0)
        return refuse(from->splits, "a tree tests a feature that the input lacks");
    gx_split split = split_for(from, index, mode, next);
    from->splits->all.items[index] = split;
    return GX_OK;
}

/* Begins with a leaf for each of the lists' nodes, and `extra` more. */
static gx_status begin_reading(gx_splits *splits, const char *thresholds, int64_t extra,
                               reader *out) {
    const gx_node *node = splits->node;
    *out = (reader){splits, gx_node_list(node, "nodes_modes"),
                    .missing = gx_node_list_of(node, "nodes_missing_value_tracks_true", GX_I64),
                    .members = gx_node_list(node, "membership_values")};
    int64_t count = out->modes.count;
    GX_TRY(read_list(splits, "nodes", "featureids", count, &out->features));
    GX_TRY(read_list(splits, "nodes", thresholds, count, &out->thresholds));
    GX_TRY(read_list(splits, "nodes", "falsenodeids", count, &out->branches[0]));
    GX_TRY(read_list(splits, "nodes", "truenodeids", count, &out->branches[1]));
    GX_TRY(read_list(splits, "membership", "values", out->members.count, &out->members));
    if (2 * count + extra + 3 * out->members.count + splits->targets.count > GX_MOST_SPLITS)
        return gx_fail(splits->error, GX_UNSUPPORTED, "the trees have too many nodes");
    splits->all.count = splits->all.capacity = (size_t)(count + extra);
    splits->all.items = GX_NEW_ARRAY(splits->arena, gx_split, splits->all.count);
    for (size_t i = 0; i < splits->all.count; i++)
        splits->all.items[i].feature = -1;
    splits->voters = GX_NEW_ARRAY(splits->arena, int32_t, (size_t)splits->targets.count);
    return GX_OK;
}

/* ---- Nodes that are named by a tree's number and their own ---- */

typedef struct names {
    gx_splits *splits;
    gx_list trees;
    gx_list nodes;
    gx_table places;  /* made once a guess has failed */
    int64_t previous; /* the place that was found last */
} names;

static bool has_name(const names *known, uint64_t place, const int64_t *name) {
    return place < (uint64_t)known->nodes.count &&
           integer_at(known->trees, (int64_t)place) == name[0] &&
           integer_at(known->nodes, (int64_t)place) == name[1];
}

static void list_places(names *known) {
    for (int64_t i = 0; i < known->nodes.count; i++) {
        const int64_t name[] = {integer_at(known->trees, i), integer_at(known->nodes, i)};
        gx_table_put(&known->places, known->splits->arena, name, sizeof name,
                     (int64_t *)known->nodes.data + i);
    }
}

/* Nodes are mostly listed in the order of their numbers, so the last one found tells where to look:
 * in its own tree, or else a little further on. */
static gx_status find_node(names *known, int64_t tree, int64_t number, int32_t *out) {
    const int64_t name[] = {tree, number};
    int64_t near = known->previous;
    if (known->places.count == 0) {
        while (near < known->nodes.count && integer_at(known->trees, near) != tree)
            near++;
        uint64_t guess = near < known->nodes.count ? (uint64_t)near + (uint64_t)number -
                                                         (uint64_t)integer_at(known->nodes, near)
                                                   : UINT64_MAX;
        if (has_name(known, guess, name)) {
            known->previous = *out = (int32_t)guess;
            return GX_OK;
        }
        list_places(known);
    }
    const int64_t *found = gx_table_get(&known->places, name, sizeof name);
    if (!found)
        return refuse(known->splits, "a branch or a weight names a node that does not exist");
    *out = (int32_t)(found - (const int64_t *)known->nodes.data);
    return GX_OK;
}

/* A tree's first node is its root. */
static void find_roots(const names *known) {
    gx_splits *splits = known->splits;
    gx_table seen = {0};
    for (int64_t i = 0; i < known->trees.count; i++) {
        int64_t tree = integer_at(known->trees, i);
        if ((i > 0 && tree == integer_at(known->trees, i - 1)) ||
            gx_table_get(&seen, &tree, sizeof tree))
            continue;
        gx_table_put(&seen, splits->arena, &tree, sizeof tree, &seen);
        GX_PUSH(splits->arena, splits->roots, (int32_t)i);
    }
}

static gx_status find_voters(names *known, const char *prefix) {
    gx_splits *splits = known->splits;
    gx_list trees;
    gx_list nodes;
    GX_TRY(read_list(splits, prefix, "treeids", splits->targets.count, &trees));
    GX_TRY(read_list(splits, prefix, "nodeids", splits->targets.count, &nodes));
    known->previous = 0;
    for (int64_t i = 0; i < splits->targets.count; i++)
        GX_TRY(find_node(known, integer_at(trees, i), integer_at(nodes, i), &splits->voters[i]));
    return read_list(splits, prefix, "weights", splits->targets.count, &splits->weights);
}

/* `prefix` is "class" or "target". */
static gx_status read_named(gx_splits *splits, const char *prefix) {
    splits->targets =
        gx_node_list_of(splits->node, gx_arena_printf(splits->arena, "%s_ids", prefix), GX_I64);
    reader from;
    names known = {splits};
    GX_TRY(begin_reading(splits, "values", 0, &from));
    GX_TRY(read_list(splits, "nodes", "treeids", from.modes.count, &known.trees));
    GX_TRY(read_list(splits, "nodes", "nodeids", from.modes.count, &known.nodes));
    for (int64_t i = 0; i < from.modes.count; i++) {
        test mode = test_at(from.modes, i);
        int32_t next[2] = {0};
        for (size_t side = 0; side < 2 && mode < LEAF; side++) {
            known.previous = i;
            GX_TRY(find_node(&known, integer_at(known.trees, i), integer_at(from.branches[side], i),
                             &next[side]));
        }
        if (mode != LEAF)
            GX_TRY(set_split(&from, i, mode, next));
    }
    find_roots(&known);
    return find_voters(&known, prefix);
}

/* ---- Nodes and leaves that are named by their positions ---- */

static gx_status link_numbered(reader *from, int64_t index, const gx_list *are_leaves) {
    int32_t next[2] = {0};
    for (size_t side = 0; side < 2; side++) {
        int64_t child = integer_at(from->branches[side], index);
        bool is_leaf = integer_at(are_leaves[side], index) != 0;
        if (child < 0 || child >= (is_leaf ? from->splits->targets.count : from->modes.count))
            return refuse(from->splits, "a branch names a node that does not exist");
        next[side] = (int32_t)(is_leaf ? from->modes.count + child : child);
    }
    test mode = test_at(from->modes, index);
    return set_split(from, index, mode == LEAF ? UNKNOWN : mode, next);
}

static gx_status read_numbered(gx_splits *splits) {
    splits->targets = gx_node_list_of(splits->node, "leaf_targetids", GX_I64);
    reader from;
    gx_list are_leaves[2];
    GX_TRY(begin_reading(splits, "splits", splits->targets.count, &from));
    GX_TRY(read_list(splits, "nodes", "falseleafs", from.modes.count, &are_leaves[0]));
    GX_TRY(read_list(splits, "nodes", "trueleafs", from.modes.count, &are_leaves[1]));
    for (int64_t i = 0; i < from.modes.count; i++)
        GX_TRY(link_numbered(&from, i, are_leaves));
    for (int64_t i = 0; i < splits->targets.count; i++)
        splits->voters[i] = (int32_t)(from.modes.count + i);
    gx_list roots = gx_node_list_of(splits->node, "tree_roots", GX_I64);
    for (int64_t i = 0; i < roots.count; i++) {
        if (integer_at(roots, i) < 0 || integer_at(roots, i) >= from.modes.count)
            return refuse(splits, "a root does not exist");
        GX_PUSH(splits->arena, splits->roots, (int32_t)integer_at(roots, i));
    }
    return read_list(splits, "leaf", "weights", splits->targets.count, &splits->weights);
}

gx_status gx_splits_read(gx_splits *splits) {
    if (gx_node_is(splits->node, "TreeEnsemble"))
        return read_numbered(splits);
    return read_named(splits,
                      gx_node_is(splits->node, "TreeEnsembleClassifier") ? "class" : "target");
}
