/* Panels of floats times weights of 4 or 8 bits, which stay that small in memory. */
#ifndef GX_BACKENDS_CPU_CODES_H
#define GX_BACKENDS_CPU_CODES_H

#include "backends/cpu/worker.h"

/* Where a panel starts among the weights, and room for the work on it. */
typedef struct gx_cpu_coded {
    int64_t column;
    int64_t step;
    const float *totals; /* from gx_cpu_total_blocks() */
    float *decoded;      /* for the whole panel, unless it has few rows */
} gx_cpu_coded;

/* For a panel of few rows, adds up the left operand in each block of codes. */
void gx_cpu_total_blocks(const gx_cpu_worker *worker, const gx_cpu_panel *panel, float *totals);

void gx_cpu_multiply_codes(gx_cpu_worker *worker, gx_cpu_panel *panel, gx_cpu_coded at);

#endif
