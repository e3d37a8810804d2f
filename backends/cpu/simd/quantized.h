/* The vector loops of quantised models. */
#ifndef GX_BACKENDS_CPU_SIMD_QUANTIZED_H
#define GX_BACKENDS_CPU_SIMD_QUANTIZED_H

#include "backends/cpu/simd/simd.h"

/* ---- Floats times codes ---- */

#define GX_CPU_ROUNDED_BLOCK 32

/* Up to that many floats of a row, rounded to int8. */
typedef struct gx_cpu_rounded_block {
    float scale;
    float total;   /* of what the codes stand for */
    int32_t start; /* of a sum: what the weights' zero takes from it */
} gx_cpu_rounded_block;

typedef struct gx_cpu_rounded {
    int8_t *codes;
    int64_t pitch;                /* which leaves room for a vector after a row */
    gx_cpu_rounded_block *blocks; /* of each row, for one block after another */
} gx_cpu_rounded;

/* How the words of a panel become weights: see gx_panels. */
typedef struct gx_cpu_codes {
    int64_t bits;
    int64_t block;
    float zero;
    const float *codebook;  /* may be NULL */
    const float *scales;    /* a row for each block, with the panel's pitch */
    const float *offsets;   /* likewise; may be NULL */
    const float *totals;    /* of the left operand in each block, GX_CPU_GEMV_ROWS to a block */
    gx_cpu_rounded rounded; /* the left operand, for the loops that take it so */
} gx_cpu_codes;

/* Both take one segment, whose `depth` counts codes. */
typedef struct gx_cpu_code_loops {
    void (*multiply)(const gx_cpu_panel *panel, const gx_cpu_codes *codes); /* few rows */

    /* Writes the panel's right operand as floats, with the same pitch. */
    void (*decode)(const gx_cpu_panel *panel, const gx_cpu_codes *codes, float *out);
} gx_cpu_code_loops;

/* ---- Bytes times bytes ---- */

#define GX_CPU_STAGES 4

/* value = clamp(value * factors[column] + addends[column], low, high) */
typedef struct gx_cpu_stage {
    const float *factors;
    const float *addends;
    float low;
    float high;
} gx_cpu_stage;

/* What becomes of integer sums while they are in registers. They go through each stage as floats,
 * and are rounded to whole numbers between two stages, and at the end if they are to be codes. */
typedef struct gx_cpu_rescaling {
    const int32_t *offsets; /* of each column, added first */
    size_t stage_count;
    gx_cpu_stage stages[GX_CPU_STAGES];

    /* This stage, if there is one, adds (residual - zero) * residual_factors[column] too. */
    size_t residual_stage;
    gx_dtype residual_type; /* float32, which has no zero, or bytes */
    int32_t residual_zero;
    const float *residual_factors;
    gx_cpu_grid residuals;

    gx_dtype type;   /* int32 if there are no stages; else float32 or bytes */
    int32_t shift;   /* added to a code */
    gx_cpu_grid out; /* no more is written than is asked for */
} gx_cpu_rescaling;

/* A block of a matmul, whose rows have `run` codes at each tap; or of windows, whose rows have a
 * code for each column there. */
typedef struct gx_cpu_byte_product {
    int64_t first_row; /* of windows, among those of the rescaling */
    int64_t rows;
    int64_t columns;
    int64_t taps;
    int64_t run;
    gx_dtype type;
    int32_t zero;        /* windows take it off their codes */
    const void **starts; /* of each row, for one tap after another; a matmul may change them */

    /* A matmul's panels. For windows, an int16 for each tap and column, or NULL for a maximum. */
    const int32_t *weights;
    int64_t weight_pitch;
    const int32_t *weight_zeros; /* of a matmul's columns; NULL if all are 0 */

    /* Aligned. A matmul needs gx_cpu_panel_room(), and gx_cpu_byte_room() for each row; windows
     * need room for a row of weights more than they have. */
    char *room;
    const gx_cpu_rescaling *rescaling;
} gx_cpu_byte_product;

/* For two copies of a panel, and a line of the cache for each of its words. */
static inline int64_t gx_cpu_panel_room(int64_t taps, int64_t run) {
    return taps * ((run + 3) / 4) * (2 * GX_CPU_WIDEST_PANEL + GX_CPU_VECTOR) *
           (int64_t)sizeof(int32_t);
}

/* For a row's total and for its codes as int16, which are written in whole vectors. */
static inline int64_t gx_cpu_byte_room(int64_t taps, int64_t run) {
    const int64_t line = GX_CPU_VECTOR * sizeof(int32_t);
    return (2 * (taps * (run + 3) / line + 2) + 1) * line;
}

/* Square windows along one line, of at least GX_CPU_WINDOW_TILE places. The product's `starts` are
 * those of the pixels, for one line of the window after another. */
typedef struct gx_cpu_slide {
    int64_t side; /* 3 or 5 */
    int64_t step; /* 1 or 2 */
    int64_t span; /* from one line's starts to the next's */

    /* Set by `begin_slides`, once for a product's weights. */
    int64_t lines_in_lane;
    uint32_t flip;
} gx_cpu_slide;

/* code = clamp(round(value / scale) + zero, lowest, lowest + 255) */
typedef struct gx_cpu_code_range {
    float scale;
    float zero;
    float lowest;
} gx_cpu_code_range;

typedef struct gx_cpu_byte_loops {
    int64_t panel_columns;
    gx_dtype left_type; /* a matmul moves codes of the other type into this one's range */
    void (*multiply)(const gx_cpu_byte_product *product);
    void (*fold)(const gx_cpu_byte_product *product);
    void (*begin_slides)(const gx_cpu_byte_product *product, gx_cpu_slide *slide);
    void (*slide)(const gx_cpu_byte_product *product, const gx_cpu_slide *slide);

    /* From floats to bytes, with steps of 1. It writes no more than asked. */
    void (*encode)(const gx_cpu_work *work, gx_cpu_code_range range);

    /* For weights in blocks with a whole zero and no codebook. With more bits than this, floats are
     * as fast. */
    int64_t rounded_bits;
    void (*round_rows)(const gx_cpu_panel *panel, const gx_cpu_codes *codes);
    void (*multiply_rounded)(const gx_cpu_panel *panel, const gx_cpu_codes *codes);
} gx_cpu_byte_loops;

#endif
