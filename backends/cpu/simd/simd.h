/* The loops that vector instructions speed up. This folder is compiled once for each instruction
 * set, and a *path* is one choice among them. */
#ifndef GX_BACKENDS_CPU_SIMD_SIMD_H
#define GX_BACKENDS_CPU_SIMD_SIMD_H

#include "ir/algebra/expr.h"

/* The 32-bit lanes of the widest vector. A loop may read up to a vector past a row's end. */
#define GX_CPU_VECTOR 16
#define GX_CPU_WIDEST_PANEL 64
#define GX_CPU_TILE_ROWS 6

/* The most rows that are multiplied by weights as these are decoded, or as they lie. */
#define GX_CPU_GEMV_ROWS 4

/* Such as a bias and a residual. */
#define GX_CPU_ADDENDS 2

#define GX_CPU_OP_COUNT (GX_EXPR_LESS_EQUAL + 1)
#define GX_CPU_TYPE_COUNT (GX_BF16 + 1)

/* Elements in rows. Strides count elements, and one of 0 repeats. */
typedef struct gx_cpu_grid {
    void *data;
    int64_t step;  /* from lane to lane */
    int64_t pitch; /* from row to row */
} gx_cpu_grid;

typedef struct gx_cpu_work {
    int64_t length;
    int64_t height;
    gx_cpu_grid out;
    gx_cpu_grid in[3];
} gx_cpu_work;

typedef void (*gx_cpu_loop)(const gx_cpu_work *work);

/* A softmax's row so far. */
typedef struct gx_cpu_softmax {
    float greatest;
    float total;
} gx_cpu_softmax;

/* Lanes are floats or int32. A table has NULL for what it lacks. */
typedef struct gx_cpu_loops {
    /* These take three inputs with steps of 0 or 1, and write whole vectors. */
    gx_cpu_loop floats[GX_CPU_OP_COUNT];
    gx_cpu_loop integers[GX_CPU_OP_COUNT];
    gx_cpu_loop select;
    gx_cpu_loop multiply_add;
    gx_cpu_loop wrap; /* to the bits of input 1, of which input 2 is the sign */
    gx_cpu_loop integer_to_float;
    gx_cpu_loop integer_to_bool;
    gx_cpu_loop float_to_integer;
    gx_cpu_loop float_to_bool;
    gx_cpu_loop round_to_f16;
    gx_cpu_loop round_to_bf16;

    /* Between lanes and a type in memory, with any strides. They write no more than asked. */
    gx_cpu_loop load[GX_CPU_TYPE_COUNT];
    gx_cpu_loop store[GX_CPU_TYPE_COUNT];

    /* Each folds a row of floats with a step of 1 into that row's double. */
    gx_cpu_loop folds[GX_CPU_OP_COUNT];
    gx_cpu_loop fold_products;

    /* Turns more scores of a row into weights, in whole vectors. Returns the factor by which the
     * earlier weights have to shrink. */
    float (*soften)(gx_cpu_softmax *row, float *weights, const float *scores, int64_t count);
} gx_cpu_loops;

/* The commonest end of a matmul of floats, done while the sums are in registers. Steps are 1. */
typedef struct gx_cpu_finish {
    gx_cpu_grid out;
    gx_cpu_grid addends[GX_CPU_ADDENDS]; /* in order; one with no data is passed over */
    bool is_rectified;
} gx_cpu_finish;

/* Rows times one panel. All elements have 32 bits; `sums` is written in whole vectors. */
typedef struct gx_cpu_panel {
    int64_t rows;
    int64_t columns;
    int64_t segments; /* of the depth; a row's may lie anywhere */
    int64_t depth;    /* of each segment */

    const void *const *left; /* the start of each row, for one segment after another */
    const void *right;
    int64_t right_pitch;
    void *sums;
    int64_t sums_pitch;
    bool is_start; /* what `sums` holds is not added to */

    /* Fetched into the cache meanwhile. */
    const char *ahead;
    int64_t ahead_bytes;

    const gx_cpu_finish *finish; /* if not NULL, the sums go there; the columns fill vectors */
} gx_cpu_panel;

/* Folds of a few taps, for each row and column. `out` is written in whole vectors. */
typedef struct gx_cpu_window {
    gx_expr_op fold; /* ADD or MAX */
    int64_t rows;
    int64_t columns;
    int64_t taps;
    const void *const *starts;  /* of each row, for one tap after another */
    const void *const *weights; /* of each tap; NULL for none */
    gx_cpu_grid out;
} gx_cpu_window;

typedef struct gx_cpu_products {
    int64_t panel_columns;
    void (*floats)(const gx_cpu_panel *panel);
    void (*integers)(const gx_cpu_panel *panel);

    /* It takes one segment and few rows. `right` lists where each column starts, and there may be
     * any number. */
    void (*lines)(const gx_cpu_panel *panel);

    void (*windows)(const gx_cpu_window *window);
} gx_cpu_products;

typedef struct gx_cpu_path {
    const char *name;
    const gx_cpu_loops *loops;
    const gx_cpu_products *products;
    const struct gx_cpu_code_loops *codes; /* see quantized.h */
} gx_cpu_path;

/* The widest path that the processor has, unless $GX_CPU_PATH names another. */
gx_status gx_cpu_choose_path(const gx_cpu_path **out, gx_error *error);

#endif
