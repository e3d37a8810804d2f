/* What the routines of classifiers and regressors share. Scores are doubles, row by row. */
#ifndef GX_BACKENDS_CPU_ROUTINES_SCORES_H
#define GX_BACKENDS_CPU_ROUTINES_SCORES_H

#include "backends/cpu/routines/routines.h"
#include "backends/cpu/simd/estimators.h"
#include "ir/estimator.h"

/* One run of such a node. A vector is one sample. */
typedef struct gx_cpu_estimate {
    const gx_routine_call *call;
    const gx_cpu_estimators *loops;
    const gx_scoring *scoring;
    const gx_tensor *samples;
    int64_t rows;
    int64_t width;
} gx_cpu_estimate;

gx_cpu_estimate gx_cpu_estimate_of(const gx_routine_call *call, const gx_scoring *scoring);

/* The doubles that so many rows need, with their slack. */
static inline size_t gx_cpu_doubles_for(int64_t rows, int64_t width) {
    return (size_t)(rows * width + GX_CPU_DOUBLE_SLACK);
}

static inline size_t gx_cpu_scores_for(int64_t rows, int64_t width) {
    return gx_cpu_doubles_for(rows + GX_CPU_SCORED_ROWS, width);
}

/* Reads rows of the samples. */
void gx_cpu_read_samples(const gx_cpu_estimate *run, gx_cpu_range rows, double *out);

/* [count, width] as [width, count], followed by slack. */
const float *gx_cpu_transposed(gx_arena *arena, const float *rows, int64_t count, int64_t width);

/* Turns one score for each row into two: `total` less it, and itself. */
void gx_cpu_spread_scores(double *scores, int64_t rows, double total);

void gx_cpu_put_label(const gx_cpu_estimate *run, int64_t row, int64_t chosen);

/* Adds `addends`, unless NULL, to each row of scores, transforms them, and writes them if the node
 * has that output. If it `chooses`, a classifier also gives each row the label of the first of its
 * greatest. The scores must have the room of gx_cpu_scores_for(). */
void gx_cpu_put_scores(const gx_cpu_estimate *run, gx_cpu_range rows, int64_t width, double *scores,
                       const double *addends, bool chooses);

/* linear.c: also serves machines that have no support vectors. */
gx_status gx_cpu_prepare_lines(const gx_routine_setup *setup, const void **tables);
gx_status gx_cpu_run_lines(const gx_routine_call *call);

#endif
