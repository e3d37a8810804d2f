/* The loops on lanes of 64 bits, and those on narrower lanes that compute in doubles. */
#ifndef GX_BACKENDS_CPU_SIMD_WIDE_H
#define GX_BACKENDS_CPU_SIMD_WIDE_H

#include "backends/cpu/simd/simd.h"

/* As in gx_cpu_loops, inputs have steps of 0 or 1, whole vectors are written, and a table has NULL
 * for what it lacks. */
typedef struct gx_cpu_wide_loops {
    gx_cpu_loop longs[GX_CPU_OP_COUNT];
    gx_cpu_loop doubles[GX_CPU_OP_COUNT];
    gx_cpu_loop floats[GX_CPU_OP_COUNT];
    gx_cpu_loop integers[GX_CPU_OP_COUNT];
    gx_cpu_loop select;
    gx_cpu_loop casts[GX_F64 + 1][GX_F64 + 1]; /* by the types to and from */

    /* For indices. A divisor below 1 counts as 1. */
    gx_cpu_loop multiply_add;
    gx_cpu_loop floor_quotient;
    gx_cpu_loop floor_remainder;

    /* Writes `first` + row * `strides.pitch` + lane * `strides.step`, as int64. */
    void (*count)(const gx_cpu_work *work, int64_t first, gx_cpu_grid strides);

    /* How many int32 from the start equal `value`. */
    int64_t (*count_equal)(const int32_t *lanes, int64_t count, int32_t value);

    /* Each folds a row with a step of 1 into that row's double or int64. */
    gx_cpu_loop fold_doubles[GX_CPU_OP_COUNT];
    gx_cpu_loop fold_longs[GX_CPU_OP_COUNT];
    gx_cpu_loop fold_integers[GX_CPU_OP_COUNT];

    /* For a panel of doubles, with one segment and any number of columns. */
    void (*multiply)(const gx_cpu_panel *panel);
} gx_cpu_wide_loops;

#endif
