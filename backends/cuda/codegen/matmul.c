/* Generates the kernel for a matmul or convolution, from kernels/matmul.cu or persistent_gemm.cu.
 */
#include "backends/cuda/codegen/tuned.h"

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

#define OWN_EPILOGUE_THREADS 256
#define BARRIER_BYTES 256
#define RESERVED_BYTES_PER_BLOCK 1024

static void define_tiling(gx_cuda_source *source, const gx_cuda_tiling *tiling) {
    source->shared_bytes = tiling->shared_bytes + BARRIER_BYTES;
    bool two_fit =
        2 * source->shared_bytes + RESERVED_BYTES_PER_BLOCK <= source->machine->shared_bytes;
    int sums = tiling->rows * tiling->columns;
    int multipliers = 32 * tiling->warps_down * tiling->warps_across;

    /* Two blocks of the largest tile leave registers for only two more warps each. */
    int own_producers = two_fit && sums >= 128 * 128 ? 64 : 128;
    int threads = multipliers + (tiling->uses_warp_groups ? own_producers : 0);
    source->threads = (unsigned)(threads + (tiling->is_streamed ? OWN_EPILOGUE_THREADS : 0));
    gx_cuda_define(source, "PRODUCERS", tiling->uses_warp_groups ? own_producers : multipliers);
    gx_cuda_define(source, "EPILOGUE_THREADS",
                   tiling->is_streamed ? OWN_EPILOGUE_THREADS : threads);
    gx_cuda_define(source, "TILE_ROWS", tiling->rows);
    gx_cuda_define(source, "TILE_COLUMNS", tiling->columns);
    gx_cuda_define(source, "WARPS_DOWN", tiling->warps_down);
    gx_cuda_define(source, "WARPS_ACROSS", tiling->warps_across);
    gx_cuda_define(source, "STAGES", tiling->stages);
    gx_cuda_define(source, "BARRIER_OFFSET", (int64_t)tiling->shared_bytes);
    gx_cuda_define(source, "EXCHANGE_BARRIER_OFFSET",
                   (int64_t)(source->shared_bytes - sizeof(uint64_t)));
    gx_cuda_define(source, "BLOCKS_PER_SM", two_fit ? 2 : 1);
    gx_cuda_define(source, "SUMS_OFFSET", (int64_t)tiling->sums_offset);
    gx_cuda_define_macro(source, "SPLIT_K", tiling->split);
    gx_cuda_define_macro(source, "OPERAND", tiling->arithmetic);
}

static void set_launch(gx_cuda_source *source, const gx_cuda_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    const gx_dim *tiles[] = {kernel->batch.extent,
                             gx_cuda_ceil_div(source, kernel->row.extent, tiling->rows),
                             gx_cuda_ceil_div(source, kernel->column.extent, tiling->columns)};
    source->grid[0] = gx_dim_product(source->algebra, tiles, GX_COUNT(tiles));
    if (tiling->is_streamed)
        source->grid[0] = gx_dim_min(source->algebra, source->grid[0],
                                     gx_dim_constant(source->algebra, source->machine->sm_count));
    source->grid[2] = gx_dim_constant(source->algebra, tiling->split);
    source->cluster_depth = (unsigned)tiling->split;
}

static void set_templates(gx_cuda_source *source, const gx_cuda_tiling *tiling,
                          bool has_int4_weights) {
    bool uses_groups = tiling->uses_warp_groups;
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
    gx_cuda_add_template(source,
                         tiling->is_streamed ? gx_source_persistent_gemm_cu : gx_source_matmul_cu);
    source->wants_arch_features = uses_groups;
}

gx_status gx_cuda_generate_matmul(gx_cuda_source *source, gx_error *error) {
    const gx_kernel *kernel = source->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_dtype type = matmul->operand_type;
    bool has_int4_weights = gx_cuda_print_dequant_int4(source, true);
    gx_cuda_tiling tiling = gx_cuda_choose_tiling(source, has_int4_weights);
    if (tiling.rows == 0)
        return gx_fail(error, GX_UNSUPPORTED, "this GPU has too little shared memory for a matmul");

    define_tiling(source, &tiling);
    if (has_int4_weights)
        gx_cuda_print_weight_prefetches(source);
    else
        gx_cuda_print_prefetches(source);
    set_launch(source, &tiling);
    set_templates(source, &tiling, has_int4_weights);
    gx_cuda_define(source, "HAS_BATCHES", !gx_dim_is(kernel->batch.extent, 1));
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    gx_cuda_size_method(source, "depth", matmul->depth.extent);
    gx_cuda_print_operand(source, &(gx_cuda_operand){"left", "LEFT", matmul->left.value, type,
                                                     kernel->row, matmul->depth});
    gx_cuda_print_operand(source, &(gx_cuda_operand){"right", "RIGHT", matmul->right.value, type,
                                                     kernel->column, matmul->depth});
    gx_cuda_print_epilogue(source, gx_computing_type(type), GX_MAX_LANES);
    return GX_OK;
}
