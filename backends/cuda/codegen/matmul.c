/* Generates the kernel for a matmul or convolution, from kernels/matmul.cu or persistent_gemm.cu.
 */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_matmul_pipeline_cuh[];
extern const char gx_source_dequant_int4_cuh[];
extern const char gx_source_matmul_weights_cuh[];
extern const char gx_source_matmul_mma_cuh[];
extern const char gx_source_matmul_wgmma_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_matmul_epilogue_cuh[];
extern const char gx_source_persistent_gemm_cu[];
extern const char gx_source_matmul_cu[];

static bool is_persistent(const gx_cuda_source *source) {
    return source->config->form == GX_CUDA_PERSISTENT_GEMM;
}

static void define_tiling(gx_cuda_source *source, const gx_cuda_gemm_config *tiling) {
    gx_cuda_define(source, "PRODUCERS", tiling->producers);
    gx_cuda_define(source, "EPILOGUE_THREADS",
                   is_persistent(source) ? 256 : source->config->threads);
    gx_cuda_define(source, "TILE_ROWS", tiling->rows);
    gx_cuda_define(source, "TILE_COLUMNS", tiling->columns);
    gx_cuda_define(source, "WARPS_DOWN", tiling->warps_down);
    gx_cuda_define(source, "WARPS_ACROSS", tiling->warps_across);
    gx_cuda_define(source, "STAGES", tiling->stages);
    gx_cuda_define(source, "BARRIER_OFFSET", tiling->barrier_offset);
    gx_cuda_define(source, "EXCHANGE_BARRIER_OFFSET",
                   source->config->shared_bytes - (int64_t)sizeof(uint64_t));
    gx_cuda_define(source, "BLOCKS_PER_SM", tiling->blocks_per_sm);
    gx_cuda_define(source, "SUMS_OFFSET", tiling->sums_offset);
    gx_cuda_define_macro(source, "SPLIT_K", tiling->split_k);
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
}

static void set_launch(gx_cuda_source *source, const gx_cuda_gemm_config *tiling) {
    const gx_kernel *kernel = source->kernel;
    const gx_dim *tiles[] = {kernel->batch.extent,
                             gx_cuda_ceil_div(source, kernel->row.extent, tiling->rows),
                             gx_cuda_ceil_div(source, kernel->column.extent, tiling->columns)};
    source->grid[0] = gx_dim_product(source->algebra, tiles, GX_COUNT(tiles));
    if (is_persistent(source))
        source->grid[0] = gx_dim_min(source->algebra, source->grid[0],
                                     gx_dim_constant(source->algebra, source->gpu->sm_count));
    source->grid[2] = gx_dim_constant(source->algebra, tiling->split_k);
    source->cluster[2] = tiling->split_k;
}

static void set_templates(gx_cuda_source *source, const gx_cuda_gemm_config *tiling,
                          bool has_int4_weights) {
    bool uses_groups = tiling->wgmma;
    gx_cuda_add_template(source, gx_source_tile_cuh);
    gx_cuda_add_template(source, gx_source_barriers_cuh);
    gx_cuda_add_template(source, uses_groups ? gx_source_wgmma_cuh : gx_source_mma_cuh);
    if (has_int4_weights)
        gx_cuda_add_template(source, gx_source_dequant_int4_cuh);
    gx_cuda_add_template(source, gx_source_matmul_pipeline_cuh);
    gx_cuda_add_template(source, gx_source_matmul_weights_cuh);
    gx_cuda_add_template(source,
                         uses_groups ? gx_source_matmul_wgmma_cuh : gx_source_matmul_mma_cuh);
    gx_cuda_add_template(source, gx_source_matmul_epilogue_cuh);
    gx_cuda_add_template(source, is_persistent(source) ? gx_source_persistent_gemm_cu
                                                       : gx_source_matmul_cu);
    source->wants_arch_features = uses_groups;
}

void gx_cuda_generate_gemm(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_dtype type = matmul->operand_type;
    const gx_cuda_gemm_config *tiling = &source->config->gemm;
    bool has_int4_weights = source->problem.has_int4_weights;
    define_tiling(source, tiling);
    if (has_int4_weights)
        gx_cuda_print_weight_prefetches(source);
    else
        gx_cuda_print_prefetches(source);
    set_launch(source, tiling);
    set_templates(source, tiling, has_int4_weights);
    gx_cuda_define(source, "HAS_BATCHES", !gx_dim_is(kernel->batch.extent, 1));
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_rows_method(source);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    gx_cuda_size_method(source, "depth", matmul->depth.extent);
    gx_cuda_print_operand(source,
                          &(gx_cuda_operand){"left", "LEFT", &matmul->left, type, kernel->row});
    gx_cuda_print_operand(
        source, &(gx_cuda_operand){"right", "RIGHT", &matmul->right, type, kernel->column});
    gx_cuda_print_epilogue(source, gx_computing_type(type), GX_MAX_LANES);
}
