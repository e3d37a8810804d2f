/* The start of an epilogue that takes integer sums to floats or to codes, which is done in
 * registers: see gx_cpu_rescaling. The evaluator does whatever follows it. */
#ifndef GX_BACKENDS_CPU_RESCALING_H
#define GX_BACKENDS_CPU_RESCALING_H

#include "backends/cpu/job.h"
#include "backends/cpu/nodes.h"
#include "backends/cpu/simd/quantized.h"

typedef struct gx_cpu_rescaler gx_cpu_rescaler;

/* The sums, as a store of a kernel with these loops has them. */
typedef struct gx_cpu_integer_sums {
    const gx_expr *sum;
    const gx_expr *offset; /* an int32 of the column that the loops have yet to add */
    gx_axis row;
    gx_axis column;
} gx_cpu_integer_sums;

/* Takes as much of the store's value as it can, and leaves argument 0 in its place. */
const gx_cpu_rescaler *gx_cpu_compile_rescaler(gx_cpu_builder *build, gx_cpu_integer_sums sums,
                                               gx_store *store);

#define GX_CPU_RESCALED_ROWS 240

/* A thread's memory for it. */
typedef struct gx_cpu_rescaler_room {
    int32_t offsets[GX_CPU_SUMS_PITCH];
    float factors[GX_CPU_STAGES][GX_CPU_SUMS_PITCH];
    float addends[GX_CPU_STAGES][GX_CPU_SUMS_PITCH];
    float residual_factors[GX_CPU_SUMS_PITCH];
    float results[GX_CPU_RESCALED_ROWS * GX_CPU_SUMS_PITCH];
    float residuals[GX_CPU_RESCALED_ROWS * GX_CPU_SUMS_PITCH];
    gx_cpu_rescaling rescaling;
} gx_cpu_rescaler_room;

/* Writes a value that is the same in all rows, for each of these columns. */
void gx_cpu_fill_columns(gx_cpu_worker *worker, const gx_cpu_node *value, gx_cpu_range columns,
                         void *out);

/* In this order: once for a task's columns, and then before and after each block of its rows. */
void gx_cpu_begin_rescaling(gx_cpu_worker *worker, const gx_cpu_rescaler *rescaler,
                            gx_cpu_range columns, gx_cpu_rescaler_room *room);
void gx_cpu_aim_rescaling(gx_cpu_worker *worker, const gx_cpu_rescaler *rescaler, gx_cpu_part block,
                          gx_cpu_rescaler_room *room);
void gx_cpu_end_rescaling(gx_cpu_worker *worker, gx_cpu_part block, gx_cpu_rescaler_room *room);

#endif
