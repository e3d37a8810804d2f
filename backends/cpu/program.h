/* Kernels as the CPU runs them: graphs of nodes that are evaluated a *run* at a time.
 *
 * One loop variable, the lane variable, takes up to GX_CPU_LANES neighbouring values at once. Each
 * index is then a base and a stride. Where that would not hold, at a quotient's step or a
 * condition's change, the run is cut short. So a branch goes one way for a whole run, and a read
 * of neighbouring floats is just a pointer. A node is evaluated again only after a variable that it
 * depends on has changed, which keeps a row's folds out of the loop over its columns. */
#ifndef GX_BACKENDS_CPU_PROGRAM_H
#define GX_BACKENDS_CPU_PROGRAM_H

#include "backends/cpu/simd.h"
#include "ir/kernel.h"

#define GX_CPU_LANES 512
#define GX_CPU_MOST_VARIABLES 64

/* Variable 0 stands for the kernel's argument, and for the buffers that it writes. */
#define GX_CPU_MEMORY 0

/* Runs shorter than this cost more to set up than to compute. */
#define GX_CPU_SHORT_RUN 16

typedef enum gx_cpu_node_kind {
    /* Indices. */
    GX_CPU_SUM,      /* `constant` and the `terms` */
    GX_CPU_SYMBOL,   /* number `constant` */
    GX_CPU_VARIABLE, /* `variable`, whose stride is `constant` */
    GX_CPU_PRODUCT,
    GX_CPU_QUOTIENT,
    GX_CPU_REMAINDER,
    GX_CPU_LEAST,
    GX_CPU_GREATEST,
    GX_CPU_FROM_DATA,

    /* Values. A fold's operands are what it folds and its extent; its loop is `variable`. */
    GX_CPU_VALUE,       /* any `expr` but a fold */
    GX_CPU_FOLD_ALONE,  /* the same for all lanes, so it has runs of its own */
    GX_CPU_FOLD_ACROSS, /* all lanes take each step together */
    GX_CPU_FOLD_EACH    /* as if alone, with `outer_scalar` at each lane of `outer_lanes` */
} gx_cpu_node_kind;

typedef struct gx_cpu_node gx_cpu_node;

typedef struct gx_cpu_term {
    int64_t coefficient;
    const gx_cpu_node *node;
} gx_cpu_term;

struct gx_cpu_node {
    gx_cpu_node_kind kind;
    size_t id;
    size_t group;       /* of the nodes that depend on the same `variables` */
    uint64_t variables; /* a bit for each */
    const gx_cpu_node *operands[3];
    const gx_expr *expr;
    size_t lanes_offset; /* of the room for its values */
    int64_t constant;
    GX_ARRAY(gx_cpu_term) terms;
    size_t variable;
    size_t outer_lanes;
    size_t outer_scalar;
};

typedef struct gx_cpu_store {
    size_t slot;
    gx_dtype stored;
    const gx_cpu_node *condition; /* NULL for always */
    const gx_cpu_node *offset;
    const gx_cpu_node *value;
} gx_cpu_store;

typedef struct gx_cpu_stores {
    const gx_cpu_store *items;
    size_t count;
} gx_cpu_stores;

/* A kernel's axis: the variables that stand for it in runs and one value at a time. */
typedef struct gx_cpu_axis {
    size_t lanes;
    size_t scalar;
    const gx_cpu_node *extent;
} gx_cpu_axis;

/* An operand of a matmul, whose lines are its rows or its columns. */
typedef struct gx_cpu_operand {
    const gx_cpu_node *value;
    bool runs_along_depth;

    /* Set where tiles can read it in place. */
    const gx_cpu_node *start;
    const gx_cpu_node *stride;
    size_t slot;
} gx_cpu_operand;

typedef struct gx_cpu_program {
    const gx_kernel *kernel;
    size_t node_count;
    size_t lanes_bytes;
    GX_ARRAY(uint64_t) groups; /* the variables of each */
    bool is_serial;            /* threads would get in each other's way */

    gx_cpu_axis batch;
    gx_cpu_axis row;
    gx_cpu_axis step;
    gx_cpu_axis column;
    gx_cpu_axis depth;
    GX_ARRAY(const gx_cpu_node *) fold_extents; /* those that are sizes, to estimate the work */

    bool runs_along_rows;
    gx_cpu_stores row_stores;
    gx_cpu_stores stores;
    const gx_cpu_node *value;
    gx_cpu_operand left;
    gx_cpu_operand right;
} gx_cpu_program;

/* The program lives in the algebra's arena. GX_UNSUPPORTED declines the kernel. */
gx_status gx_cpu_compile(gx_algebra *algebra, const gx_cpu_simd *simd, const gx_kernel *kernel,
                         gx_cpu_program **out, gx_error *error);

#endif
