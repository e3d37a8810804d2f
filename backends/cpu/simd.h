/* The loops that vector instructions speed up. simd.c is compiled once for each instruction set. */
#ifndef GX_BACKENDS_CPU_SIMD_H
#define GX_BACKENDS_CPU_SIMD_H

#include "ir/algebra/expr.h"

/* The most rows of a tile, and the most bytes that it reads past the last column it needs. */
#define GX_CPU_TILE_ROWS 6
#define GX_CPU_OVERREAD 128

/* `sums` += `left` * `right`, or = at the start. Elements are float or int32; strides count them.
 */
typedef struct gx_cpu_tile {
    int64_t rows;
    int64_t columns; /* at most a panel's */
    int64_t depth;
    const void *left;
    int64_t left_row_stride;
    int64_t left_depth_stride;
    const void *right;
    int64_t right_stride;
    void *sums;
    int64_t sums_stride;
    bool is_start;
    const char *ahead; /* `depth` cache lines from here are fetched meanwhile */
} gx_cpu_tile;

/* A function that gives a bool gives false, and does nothing, for an `op` that it lacks. */
typedef struct gx_cpu_simd {
    const char *name;
    int64_t panel_columns;

    bool (*floats)(gx_expr_op op, float *out, const float *left, const float *right, int64_t count);
    bool (*float_tests)(gx_expr_op op, int64_t *out, const float *left, const float *right,
                        int64_t count);

    /* On signed values; the results are not wrapped to a narrower type. */
    bool (*integers)(gx_expr_op op, int64_t *out, const int64_t *left, const int64_t *right,
                     int64_t count);
    void (*wrap)(int64_t *values, size_t bits, bool is_signed, int64_t count);

    void (*select)(float *out, const int64_t *conditions, const float *then, const float *otherwise,
                   int64_t count);
    void (*fill)(float *out, float value, int64_t count);
    bool (*fold)(gx_expr_op op, double *so_far, const float *values, int64_t count);
    void (*add_to_doubles)(double *sums, const float *values, int64_t count);
    void (*to_floats)(float *out, const int64_t *values, int64_t count);

    /* Between neighbouring elements in memory and lanes, which are floats or int64. */
    bool (*load)(gx_dtype stored, void *lanes, const void *data, int64_t first, int64_t count);
    bool (*store)(gx_dtype stored, void *data, int64_t first, const void *lanes, int64_t count);

    void (*multiply_floats)(const gx_cpu_tile *tile);
    void (*multiply_integers)(const gx_cpu_tile *tile);
} gx_cpu_simd;

extern const gx_cpu_simd gx_cpu_portable;
#ifdef __x86_64__
extern const gx_cpu_simd gx_cpu_avx2;
extern const gx_cpu_simd gx_cpu_avx512;
#endif

#endif
