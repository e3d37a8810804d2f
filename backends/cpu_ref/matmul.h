/* The oracle's matrix product, and the tensors of doubles that its layers pass to each other. */
#ifndef GX_BACKENDS_CPU_REF_MATMUL_H
#define GX_BACKENDS_CPU_REF_MATMUL_H

#include "backends/cpu_ref/support.h"

/* Zeroed doubles in the call's arena, in the shape of `like`. */
gx_tensor gx_ref_doubles(const gx_ref_call *call, const gx_tensor *like);

/* Rounds one value for each element into `output`, unless that is NULL. */
void gx_ref_store(const gx_tensor *output, const double *values);

/* 0, `stride`, 2 * `stride` and so on. */
const int64_t *gx_ref_steps(const gx_ref_call *call, int64_t count, int64_t stride);

/* Adds `left` times a matrix whose element (k, c) is `right` at
 * origin + depth_offsets[k] + column_offsets[c] to `sums`. Both arrays of doubles are row-major. */
typedef struct gx_ref_product {
    int64_t rows;
    int64_t depth;
    int64_t columns;
    const double *left;
    const gx_tensor *right;
    int64_t origin;
    const int64_t *depth_offsets;
    const int64_t *column_offsets;
    double *sums;
    const gx_watch *watch; /* set by gx_ref_multiply() */
} gx_ref_product;

void gx_ref_multiply(const gx_ref_call *call, gx_ref_product *product);

/* NumPy's matmul, after the transpositions that the node's attributes ask for, in the shape of
 * `like`. It is of doubles, or of wrapping int64 if the operands are integers. */
gx_tensor gx_ref_matmul(const gx_ref_call *call, const gx_tensor *left, const gx_tensor *right,
                        const gx_tensor *like);

#endif
