/* A *chain* is several operations on floats that run without leaving the registers. Each step
 * changes one running value, by way of *terms*: the chain's inputs, and then what it has saved. */
#ifndef GX_BACKENDS_CPU_SIMD_CHAIN_H
#define GX_BACKENDS_CPU_SIMD_CHAIN_H

#include <stddef.h>
#include <stdint.h>

#define GX_CPU_CHAIN_INPUTS 16
#define GX_CPU_CHAIN_OPERATIONS 24

typedef enum gx_cpu_step_kind {
    GX_CPU_STEP_NONE,
    GX_CPU_STEP_LOAD,
    GX_CPU_STEP_SAVE,
    GX_CPU_STEP_ADD,
    GX_CPU_STEP_SUBTRACT,
    GX_CPU_STEP_SUBTRACT_FROM,
    GX_CPU_STEP_MULTIPLY,
    GX_CPU_STEP_DIVIDE,
    GX_CPU_STEP_DIVIDE_INTO,
    GX_CPU_STEP_MIN,
    GX_CPU_STEP_MAX,
    GX_CPU_STEP_KEEP_IF_LESS, /* term 1 < term 2 ? value : term 0 */
    GX_CPU_STEP_WEIGH,        /* term 0 * value, but 0 where that term is */
    GX_CPU_STEP_NEGATE,
    GX_CPU_STEP_ABS,
    GX_CPU_STEP_SQRT,
    GX_CPU_STEP_FLOOR,
    GX_CPU_STEP_ROUND,
    GX_CPU_STEP_EXP,
    GX_CPU_STEP_TANH,
    GX_CPU_STEP_ERF,
    GX_CPU_STEP_COARSE_ERF,
    GX_CPU_STEP_SIGMOID,
    GX_CPU_STEP_SILU,
    GX_CPU_STEP_FROM_INTEGER,    /* the value is an int32 */
    GX_CPU_STEP_FROM_DIFFERENCE, /* of that and another */

    /* The value times a function of it, by the step's `gate`. */
    GX_CPU_STEP_HARD_GATE, /* scale * clamp(slope * value + offset, 0, most), as in HardSwish */
    GX_CPU_STEP_ERF_GATE,  /* scale * (erf(slope * value) + offset), as in GELU */

    /* These take the step's `number`, which is not NaN. */
    GX_CPU_STEP_PLUS,
    GX_CPU_STEP_TIMES,
    GX_CPU_STEP_OVER,
    GX_CPU_STEP_AT_MOST,
    GX_CPU_STEP_AT_LEAST
} gx_cpu_step_kind;

typedef struct gx_cpu_gate {
    float slope;
    float offset;
    float most;
    float scale;
} gx_cpu_gate;

typedef struct gx_cpu_step {
    uint8_t kind;
    uint8_t terms[3];
    float number;
    gx_cpu_gate gate;
} gx_cpu_step;

typedef struct gx_cpu_chain {
    size_t step_count;
    const gx_cpu_step *steps;
    size_t input_count;
    size_t saved_count; /* these terms start at GX_CPU_CHAIN_INPUTS */
} gx_cpu_chain;

#endif
