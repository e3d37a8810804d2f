/* Generates the kernel for a matmul by quantised weights, from kernels/mixed_gemm.cu. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_tma_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_dequant_cuh[];
extern const char gx_source_k_tiles_cuh[];
extern const char gx_source_mixed_tiles_cuh[];
extern const char gx_source_mixed_mma_cuh[];
extern const char gx_source_mixed_copies_cuh[];
extern const char gx_source_mixed_tma_cuh[];
extern const char gx_source_matmul_epilogue_cuh[];
extern const char gx_source_mixed_gemm_cu[];

static void define_tiles(gx_cuda_source *source, const gx_cuda_mixed_config *mixed) {
    gx_cuda_define(source, "TILE_ROWS", mixed->rows);
    gx_cuda_define(source, "TILE_COLUMNS", mixed->columns);
    gx_cuda_define(source, "WARPS_ACROSS", mixed->warps_across);
    gx_cuda_define(source, "WARPS_DEEP", mixed->warps_deep);
    gx_cuda_define(source, "STAGES", mixed->stages);
    gx_cuda_define(source, "LEFT_STAGES", mixed->left_stages);
    gx_cuda_define(source, "TERM_STAGES", mixed->term_stages);
    gx_cuda_define(source, "BAND_TILES", mixed->band);
    gx_cuda_define(source, "BLOCKS_PER_SM", mixed->blocks_per_sm);
    gx_cuda_define(source, "PRODUCERS", source->config->threads);
    gx_cuda_define(source, "EPILOGUE_THREADS", 32 * mixed->warps_across * mixed->warps_deep);
    gx_cuda_define(source, "SUMS_OFFSET", 0);
    gx_cuda_define(source, "BARRIER_OFFSET", mixed->barrier_offset);
    gx_cuda_define(source, "EXCHANGE_BARRIER_OFFSET",
                   source->config->shared_bytes - (int64_t)sizeof(uint64_t));
    gx_cuda_define(source, "HAS_BATCHES", !gx_dim_is(source->kernel->batch.extent, 1));
    gx_cuda_define_macro(source, "SPLIT_K", mixed->split_k);
    gx_cuda_define_macro(source, "IS_IN_CLUSTER", mixed->split_k > 1);
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
}

static void print_fetches(gx_cuda_source *source, const gx_cuda_mixed_config *mixed) {
    const gx_matmul *matmul = &source->kernel->matmul;
    gx_cuda_define(source, "RIGHT_IS_CONSTANT", matmul->right.is_constant);
    gx_cuda_define(source, "PREFETCHES_AT_END", mixed->prefetches_at_end);
    source->prefetches_weights = true;
    source->prefetches_at_end = mixed->prefetches_at_end;
    if (!mixed->tma) {
        gx_cuda_print_operand(source,
                              &(gx_cuda_operand){"left", "LEFT", &matmul->left,
                                                 matmul->operand_type, source->kernel->row});
        return;
    }
    gx_cuda_define(source, "CONSUMER_REGISTERS", mixed->consumer_registers);
    gx_cuda_define(source, "PRODUCER_REGISTERS", mixed->producer_registers);
    gx_cuda_define(source, "RUNS_TOGETHER", mixed->runs_together);
    gx_cuda_define(source, "SLOT_K_TILES", mixed->slot_k_tiles);
    gx_cuda_define_macro(source, "USES_WGMMA", mixed->wgmma);
    gx_cuda_add_mixed_maps(source);
    if (mixed->wgmma)
        gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_weights", source->config->arithmetic,
                                                     mixed->rows, true});
}

void gx_cuda_generate_mixed_gemm(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_mixed_config *mixed = &source->config->mixed;
    int64_t stage_depth = (int64_t)GX_CUDA_LINE_BYTES * 8 / source->problem.codes.bits;
    define_tiles(source, mixed);
    gx_cuda_define(source, "DEPTH", kernel->matmul.depth.extent->constant);
    gx_cuda_batches_method(source);
    gx_cuda_rows_method(source);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    gx_cuda_size_method(source, "depth", kernel->matmul.depth.extent);
    gx_cuda_print_dequant(source, stage_depth, stage_depth);
    gx_cuda_print_prefetches(source);
    source->prefetches_cache = true;
    print_fetches(source, mixed);
    gx_cuda_print_epilogue(source, GX_F32, GX_MAX_LANES);

    const char *const templates[] = {gx_source_tile_cuh,
                                     gx_source_barriers_cuh,
                                     mixed->wgmma ? NULL : gx_source_mma_cuh,
                                     mixed->tma ? gx_source_wgmma_cuh : NULL,
                                     mixed->tma ? gx_source_tma_cuh : NULL,
                                     gx_source_dequant_cuh,
                                     gx_source_k_tiles_cuh,
                                     gx_source_mixed_tiles_cuh,
                                     mixed->wgmma ? NULL : gx_source_mixed_mma_cuh,
                                     mixed->tma ? gx_source_mixed_tma_cuh
                                                : gx_source_mixed_copies_cuh,
                                     gx_source_matmul_epilogue_cuh,
                                     gx_source_mixed_gemm_cu};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));
    const gx_dim *tiles[] = {kernel->batch.extent,
                             gx_cuda_ceil_div(source, kernel->row.extent, mixed->rows),
                             gx_cuda_ceil_div(source, kernel->column.extent, mixed->columns)};
    source->grid[0] = gx_dim_product(algebra, tiles, GX_COUNT(tiles));
    source->grid[2] = gx_dim_constant(algebra, mixed->split_k);
    source->cluster[2] = mixed->split_k;
}
