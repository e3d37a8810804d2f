/* Tiles of a product in workgroup memory, which matmul and attention share: see kernels/tiles.wgsl.
 */
#ifndef GX_BACKENDS_WEBGPU_WGSL_TILES_H
#define GX_BACKENDS_WEBGPU_WGSL_TILES_H

#include "backends/webgpu/wgsl/product.h"

/* All are powers of two. */
typedef struct gx_wgsl_tiling {
    int64_t rows;
    int64_t columns;
    int64_t block_rows; /* of a thread: 4 or 8 */
    int64_t block_columns;
    int64_t
        chunk; /* of the depth: a quad or more for each slice, and at most one for each thread */
    int64_t threads;
} gx_wgsl_tiling;

typedef struct gx_wgsl_operands {
    const gx_operand *left;  /* of the kernel's batch and row, and of `depth` */
    const gx_operand *right; /* of the batch, `column` and `depth` */
    gx_axis column;
    gx_axis depth;
    gx_dtype type; /* of the sums */
} gx_wgsl_operands;

int64_t gx_wgsl_tiling_slices(const gx_wgsl_tiling *tiles);

/* Of workgroup memory. */
int64_t gx_wgsl_tiling_quads(const gx_wgsl_tiling *tiles);

/* Writes `multiply_tile`, and returns the trips of its loop. */
const gx_dim *gx_wgsl_write_tiles(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                  const gx_wgsl_operands *operands);

#endif
