/* A matmul with few rows: see kernels/gemv.wgsl. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_GEMV_H
#define GX_BACKENDS_WEBGPU_WGSL_GEMV_H

#include "backends/webgpu/wgsl/product.h"

typedef struct gx_wgsl_gemv {
    int64_t rows;
    int64_t columns; /* of a team */
    int64_t run;     /* of the depth, which a member reads from each column */
    int64_t team;
    int64_t row_team;
    int64_t threads;
} gx_wgsl_gemv;

/* The run that is one vector of the weights' codes, if they can be decoded a word at a time; or 0.
 */
int64_t gx_wgsl_gemv_coded_run(const gx_matmul *matmul);

/* Writes `fetch_weights` and `add_products`. */
void gx_wgsl_write_gemv_products(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape);

#endif
