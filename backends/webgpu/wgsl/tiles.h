/* Tiles of a product in workgroup memory, which matmul and attention share: see kernels/tiles.wgsl.
 */
#ifndef GX_BACKENDS_WEBGPU_WGSL_TILES_H
#define GX_BACKENDS_WEBGPU_WGSL_TILES_H

#include "backends/webgpu/wgsl/product.h"

/* All are powers of two. A vector is 16 bytes of a line. */
typedef struct gx_wgsl_tiling {
    int64_t rows;
    int64_t columns;
    int64_t block_rows; /* of a thread: 4 or 8 */
    int64_t block_columns;
    int64_t chunk; /* of the depth: a vector or more for each slice, at most one for each thread */
    int64_t threads;
    bool is_half; /* it multiplies in float16: see kernels/half_tiles.wgsl */
} gx_wgsl_tiling;

typedef struct gx_wgsl_operands {
    const gx_operand *left;  /* of the kernel's batch and row, and of `depth` */
    const gx_operand *right; /* of the batch, `column` and `depth` */
    gx_axis column;
    gx_axis depth;
    gx_dtype type; /* of the sums */
} gx_wgsl_operands;

/* ---- tiles.c ---- */

/* The elements in a vector. */
int64_t gx_wgsl_tiling_lanes(const gx_wgsl_tiling *tiles);

int64_t gx_wgsl_tiling_slices(const gx_wgsl_tiling *tiles);

/* Of workgroup memory: the vectors that can be used, and all that it takes. */
int64_t gx_wgsl_tiling_vectors(const gx_wgsl_tiling *tiles);
int64_t gx_wgsl_tiling_bytes(const gx_wgsl_tiling *tiles);

/* Writes `multiply_tile`, and returns the trips of its loops. */
const gx_dim *gx_wgsl_write_tiles(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                  const gx_wgsl_operands *operands);

/* ---- tile_stores.c ---- */

/* Writes `store_tile`. */
void gx_wgsl_write_store_tile(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles, gx_dtype type);

/* ---- tile_operands.c ---- */

/* Writes `fetch_left` and `fetch_right`, which read a thread's share of a chunk, and `put_left` and
 * `put_right`, which leave it in workgroup memory. */
void gx_wgsl_write_tile_operands(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                 const gx_wgsl_operands *operands);

#endif
