/* Generates the kernel for a matmul or convolution, from kernels/matmul.cu. */
#include "backends/cuda/tuned.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_warp_product_cuh[];
extern const char gx_source_group_product_cuh[];
extern const char gx_source_matmul_cu[];

static void define_tiling(gx_cuda_source *source, const gx_cuda_tiling *tiling) {
    bool two_fit = 2 * (tiling->shared_bytes + 1024) <= source->machine->shared_bytes + 1024;
    gx_cuda_define(source, "TILE_ROWS", tiling->rows);
    gx_cuda_define(source, "TILE_COLUMNS", tiling->columns);
    gx_cuda_define(source, "WARPS_DOWN", tiling->warps_down);
    gx_cuda_define(source, "WARPS_ACROSS", tiling->warps_across);
    gx_cuda_define(source, "STAGES", tiling->stages);
    gx_cuda_define(source, "BLOCKS_PER_SM", two_fit ? 2 : 1);
    gx_cuda_define_macro(source, "SPLIT", tiling->split);
    gx_cuda_define_macro(source, "USES_WARP_GROUPS", tiling->uses_warp_groups);
}

static void set_launch(gx_cuda_source *source, const gx_cuda_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    const gx_dim *tiles[] = {kernel->batch.extent,
                             gx_cuda_ceil_div(source, kernel->row.extent, tiling->rows),
                             gx_cuda_ceil_div(source, kernel->column.extent, tiling->columns)};
    source->grid[0] = gx_dim_product(source->algebra, tiles, GX_COUNT(tiles));
    source->grid[2] = gx_dim_constant(source->algebra, tiling->split);
    source->cluster_depth = (unsigned)tiling->split;
    source->threads = 32 * (unsigned)(tiling->warps_down * tiling->warps_across);
    source->shared_bytes = tiling->shared_bytes;
    source->wants_arch_features = tiling->uses_warp_groups;
    source->templates[0] = gx_source_tile_cuh;
    source->templates[1] =
        tiling->uses_warp_groups ? gx_source_group_product_cuh : gx_source_warp_product_cuh;
    source->templates[2] = gx_source_matmul_cu;
}

gx_status gx_cuda_generate_matmul(gx_cuda_source *source, gx_error *error) {
    const gx_kernel *kernel = source->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_dtype type = matmul->operand_type;
    gx_cuda_tiling tiling = gx_cuda_choose_tiling(source);
    if (tiling.rows == 0)
        return gx_fail(error, GX_UNSUPPORTED, "this GPU has too little shared memory for a matmul");

    define_tiling(source, &tiling);
    set_launch(source, &tiling);
    gx_cuda_define_operand_type(source, type, true);
    gx_cuda_define(source, "HAS_BATCHES", !gx_dim_is(kernel->batch.extent, 1));
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    gx_cuda_size_method(source, "depth", matmul->depth.extent);
    gx_cuda_print_operand(
        source, &(gx_cuda_operand){"left", "LEFT", matmul->left, type, kernel->row, matmul->depth});
    gx_cuda_print_operand(source, &(gx_cuda_operand){"right", "RIGHT", matmul->right, type,
                                                     kernel->column, matmul->depth});
    gx_cuda_print_epilogue(source, gx_computing_type(type));
    return GX_OK;
}
