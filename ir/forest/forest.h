/* An ensemble of decision trees in the form that lowerings and routines walk.
 *
 * Each feature that is tested becomes a *column* of integer *keys*, which rise with its value. NaN
 * gets the least or the greatest key, so a feature may have two columns. Every test of every mode
 * is then one step, which has no branch, and which leaves a leaf where it is:
 *
 *     at = nodes[at].child + (key[nodes[at].column] > nodes[at].threshold)
 */
#ifndef GX_IR_FOREST_FOREST_H
#define GX_IR_FOREST_FOREST_H

#include "ir/estimator.h"

#include <string.h>

/* The column of leaves. Its key is always INT32_MIN. */
#define GX_LEAF_COLUMN 0

typedef struct gx_forest_node {
    int32_t threshold; /* of a leaf: its first vote */
    uint32_t column;
    uint32_t child;
} gx_forest_node;

typedef struct gx_forest_column {
    int64_t feature;
    int32_t nan_key;
    int32_t bound_count;
    const double *bounds; /* rising. Where `is_ranked`, a key is how many are below the value */
} gx_forest_column;

/* Each leaf has at least one. If it says nothing, its weight is 0, or NaN where one is picked. */
typedef struct gx_forest_vote {
    double weight;
    int32_t target;
    bool is_last;
} gx_forest_vote;

/* Trees may share nodes, and so may the branches of one. */
typedef struct gx_forest_tree {
    int32_t depth;
    int32_t paths; /* from its root to a leaf; at most INT32_MAX */
} gx_forest_tree;

/* In ONNX's own order. */
typedef enum gx_aggregate {
    GX_AGGREGATE_AVERAGE,
    GX_AGGREGATE_SUM,
    GX_AGGREGATE_MIN, /* a target that gets no vote scores 0; so it does for MAX */
    GX_AGGREGATE_MAX
} gx_aggregate;

typedef struct gx_forest {
    GX_ARRAY(gx_forest_tree) trees;
    GX_ARRAY(gx_forest_node) nodes; /* the trees' roots come first */
    GX_ARRAY(gx_forest_column) columns;
    GX_ARRAY(gx_forest_vote) votes;
    int64_t width;  /* the least that a sample can have */
    bool is_ranked; /* float32 cannot hold the samples; otherwise keys are gx_forest_key()'s */

    int64_t targets;
    gx_aggregate aggregate;
    const double *bases; /* for each target, added last */
    gx_scoring scoring;

    /* Two classes share the one target, which speaks for the second. The first has `total` less. */
    bool is_shared;
    double total;
} gx_forest;

/* Reads and checks a node of any of the three operators, for samples of `type`. */
gx_status gx_forest_read(const gx_node *node, gx_dtype type, gx_arena *arena, gx_arena *scratch,
                         gx_forest *out, gx_error *error);

gx_status gx_forest_check_width(const gx_forest *forest, int64_t width, gx_error *error);

static inline bool gx_forest_picks(const gx_forest *forest) {
    return forest->aggregate >= GX_AGGREGATE_MIN;
}

static inline int32_t gx_forest_key(float value, int32_t nan_key) {
    int32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    int32_t size = bits & INT32_MAX;
    int32_t sign = -(bits < 0);
    return size > 0x7f800000 ? nan_key : (size ^ sign) - sign;
}

#endif
