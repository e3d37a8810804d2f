/* The vector loops of quantised models. */
#ifndef GX_BACKENDS_CPU_SIMD_QUANTIZED_H
#define GX_BACKENDS_CPU_SIMD_QUANTIZED_H

#include "backends/cpu/simd/simd.h"

/* How the words of a panel become weights: see gx_panels. */
typedef struct gx_cpu_codes {
    int64_t bits;
    int64_t block;
    float zero;
    const float *codebook; /* may be NULL */
    const float *scales;   /* a row for each block, with the panel's pitch */
    const float *offsets;  /* likewise; may be NULL */
    const float *totals;   /* of the left operand in each block, GX_CPU_GEMV_ROWS to a block */
} gx_cpu_codes;

/* Both take one segment, whose `depth` counts codes. */
typedef struct gx_cpu_code_loops {
    void (*multiply)(const gx_cpu_panel *panel, const gx_cpu_codes *codes); /* few rows */

    /* Writes the panel's right operand as floats, with the same pitch. */
    void (*decode)(const gx_cpu_panel *panel, const gx_cpu_codes *codes, float *out);
} gx_cpu_code_loops;

#endif
