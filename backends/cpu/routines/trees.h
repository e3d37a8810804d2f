/* The tables of a tree ensemble.
 *
 * A small tree is *swept*: vectors of samples meet every one of its tests. Any other, and any tree
 * for a few samples, is *walked*: many paths each take a step in turn, so that none waits for
 * another's loads, and no branch depends on the data. */
#ifndef GX_BACKENDS_CPU_ROUTINES_TREES_H
#define GX_BACKENDS_CPU_ROUTINES_TREES_H

#include "backends/cpu/routines/scores.h"
#include "ir/forest/forest.h"

/* With more, a tile of keys would not stay in the cache. */
#define GX_CPU_MOST_TILED_COLUMNS 2048

typedef struct gx_cpu_swept_tree {
    const gx_cpu_test *tests; /* one fewer than it has leaves */
    int32_t leaves;
    int32_t first_target;
    int32_t targets;
    const double *weights; /* [target, leaf] */
} gx_cpu_swept_tree;

typedef struct gx_cpu_walked_tree {
    uint32_t root;
    int32_t steps; /* that are taken before the first look for paths that have ended */
} gx_cpu_walked_tree;

typedef struct gx_cpu_forest {
    gx_forest forest;
    GX_ARRAY(gx_cpu_walked_tree) all;
    GX_ARRAY(gx_cpu_swept_tree) swept;
    GX_ARRAY(gx_cpu_walked_tree) unswept;
    int64_t cost; /* about how many steps a sample takes */
} gx_cpu_forest;

/* tree_tables.c */
gx_status gx_cpu_prepare_forest(const gx_routine_setup *setup, const void **tables);

#endif
