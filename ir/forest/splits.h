/* A forest as it is read from a node's attributes, with every test made of one kind. */
#ifndef GX_IR_FOREST_SPLITS_H
#define GX_IR_FOREST_SPLITS_H

#include "ir/forest/forest.h"

/* So that positions, and twice their count, fit an int32. */
#define GX_MOST_SPLITS (INT32_MAX / 4)

/* A value goes to `next[0]` if it is at most the threshold, which no value is if that is NaN. */
typedef struct gx_split {
    double threshold;
    int64_t feature; /* negative for a leaf */
    int32_t next[2];
    bool nan_is_above;
} gx_split;

typedef struct gx_splits {
    const gx_node *node;
    gx_arena *arena;
    gx_error *error;

    GX_ARRAY(gx_split) all;
    GX_ARRAY(int32_t) roots;

    gx_list targets; /* of each vote; int64 */
    gx_list weights;
    int32_t *voters; /* the split that casts each */
} gx_splits;

/* Fills in all but the first three members. Trees may yet have cycles. */
gx_status gx_splits_read(gx_splits *splits);

#endif
