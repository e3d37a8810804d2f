/* Generates the kernel for a matmul or convolution, from kernels/matmul.cu or persistent_gemm.cu.
 */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

#include "base/checked.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_tma_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_k_tiles_cuh[];
extern const char gx_source_conv_patches_cuh[];
extern const char gx_source_matmul_pipeline_cuh[];
extern const char gx_source_matmul_weights_cuh[];
extern const char gx_source_matmul_mma_cuh[];
extern const char gx_source_matmul_wgmma_cuh[];
extern const char gx_source_matmul_roles_cuh[];
extern const char gx_source_matmul_epilogue_cuh[];
extern const char gx_source_fragment_epilogue_cuh[];
extern const char gx_source_stream_k_cuh[];
extern const char gx_source_persistent_gemm_cu[];
extern const char gx_source_matmul_cu[];

#define GEMM_LANES 8 /* the most in an epilogue that goes through shared memory */

static void print_products(gx_cuda_source *source, int64_t columns) {
    gx_cuda_arithmetic arithmetic = source->config->arithmetic;
    if (arithmetic != GX_CUDA_SPLIT_F32) {
        gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_tiles", arithmetic, columns});
        return;
    }
    columns = gx_cuda_part_columns(columns);
    gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_high", GX_CUDA_TF32, columns, true});
    gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_corrections", GX_CUDA_BF16, columns, true});
}

static void define_tiles(gx_cuda_source *source, const gx_cuda_gemm_config *gemm) {
    gx_cuda_define(source, "PRODUCERS", gemm->producers);
    gx_cuda_define(source, "CONVERTERS", gemm->converters);
    gx_cuda_define(source, "IS_PRESPLIT", gemm->presplit);
    gx_cuda_define(source, "DEFERS", gemm->defers);
    gx_cuda_define(source, "TILE_ROWS", gemm->rows);
    gx_cuda_define(source, "TILE_COLUMNS", gemm->columns);
    gx_cuda_define(source, "PART_COLUMNS", gx_cuda_part_columns(gemm->columns));
    gx_cuda_define(source, "COLUMN_RUN", gx_max(gemm->column_run, 2));
    gx_cuda_define(source, "WARPS_DOWN", gemm->warps_down);
    gx_cuda_define(source, "WARPS_ACROSS", gemm->warps_across);
    gx_cuda_define(source, "STAGES", gemm->stages);
    gx_cuda_define(source, "PATCH_STAGES", gx_max(gemm->patch_stages, 1));
    gx_cuda_define(source, "BARRIER_OFFSET", gemm->barrier_offset);
    gx_cuda_define(source, "HAS_BATCHES", !gx_dim_is(source->kernel->batch.extent, 1));
    gx_cuda_define_macro(source, "READS_PATCHES", gemm->tile_width > 0);
    gx_cuda_define_macro(source, "SPLIT_K", gemm->split_k);
    gx_cuda_define_macro(source, "IS_IN_CLUSTER", gemm->split_k > 1 || gemm->multicast > 1);
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
    source->grid[2] = gx_dim_constant(source->algebra, gemm->split_k);
    source->cluster[2] = gemm->split_k;
}

static void print_padding(gx_cuda_source *source, const gx_expr *padding) {
    gx_cuda_define_macro(source, "IS_PADDED", padding != NULL);
    if (!padding)
        return;
    gx_cuda_open_method(source, "int padding()");
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, padding));
    gx_cuda_close_method(source);
}

/* What both forms have, up to the templates of their own. */
static void print_common(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    const gx_cuda_gemm_config *gemm = &source->config->gemm;
    gx_dtype type = matmul->operand_type;
    define_tiles(source, gemm);
    gx_cuda_print_prefetches(source);
    gx_cuda_batches_method(source);
    gx_cuda_rows_method(source);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    gx_cuda_size_method(source, "depth", matmul->depth.extent);
    gx_cuda_print_operand(source,
                          &(gx_cuda_operand){"left", "LEFT", &matmul->left, type, kernel->row});
    gx_cuda_print_operand(source, &(gx_cuda_operand){"right", "RIGHT", &matmul->right,
                                                     gx_right_operand_type(type), kernel->column});
    print_padding(source, matmul->left.padding);
    gx_cuda_print_epilogue(source, gx_sum_type(type),
                           (size_t)(gemm->column_run > 0 ? gemm->column_run : GEMM_LANES));
    if (gemm->wgmma)
        print_products(source, gemm->columns);

    const char *const templates[] = {gx_source_tile_cuh,
                                     gx_source_barriers_cuh,
                                     gemm->wgmma ? gx_source_wgmma_cuh : gx_source_mma_cuh,
                                     gx_source_k_tiles_cuh,
                                     gx_source_matmul_pipeline_cuh,
                                     gemm->wgmma ? gx_source_matmul_wgmma_cuh : NULL,
                                     gemm->tile_width > 0 ? gx_source_conv_patches_cuh : NULL,
                                     gx_source_matmul_weights_cuh};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));
}

static const gx_dim *count_tiles(gx_cuda_source *source, const gx_dim *down) {
    const gx_kernel *kernel = source->kernel;
    const gx_dim *tiles[] = {
        kernel->batch.extent, down,
        gx_cuda_ceil_div(source, kernel->column.extent, source->config->gemm.columns)};
    return gx_dim_product(source->algebra, tiles, GX_COUNT(tiles));
}

void gx_cuda_generate_gemm(gx_cuda_source *source) {
    const gx_cuda_gemm_config *gemm = &source->config->gemm;
    print_common(source);
    gx_cuda_define(source, "EPILOGUE_THREADS", source->config->threads);
    gx_cuda_define(source, "EXCHANGE_BARRIER_OFFSET",
                   source->config->shared_bytes - (int64_t)sizeof(uint64_t));
    gx_cuda_define(source, "BLOCKS_PER_SM", gemm->blocks_per_sm);
    gx_cuda_define(source, "WARPS_DEEP", 1);
    gx_cuda_define(source, "SUMS_OFFSET", gemm->sums_offset);
    gx_cuda_add_template(source,
                         gemm->wgmma ? gx_source_matmul_roles_cuh : gx_source_matmul_mma_cuh);
    gx_cuda_add_template(source, gx_source_matmul_epilogue_cuh);
    gx_cuda_add_template(source, gx_source_matmul_cu);
    source->grid[0] =
        count_tiles(source, gx_cuda_ceil_div(source, source->kernel->row.extent, gemm->rows));
}

/* Adds what kernels/conv_patches.cuh needs, and returns the number of tiles down the rows. */
static const gx_dim *print_patches(gx_cuda_source *source, const gx_cuda_gemm_config *gemm) {
    const gx_convolution *conv = source->kernel->matmul.convolution;
    gx_cuda_define(source, "TILE_WIDTH", gemm->tile_width);
    gx_cuda_define(source, "PATCH_HEIGHT", gemm->patch_height);
    gx_cuda_define(source, "PATCH_WIDTH", gemm->patch_width);
    gx_cuda_define(source, "PATCH_BYTES", gemm->patch_bytes);
    gx_cuda_define(source, "PATCH_OFFSET", gemm->patch_offset);
    gx_cuda_define(source, "CHANNELS", conv->pixel.along.extent->constant);
    gx_cuda_define(source, "TAPS_DOWN", conv->down.taps);
    gx_cuda_define(source, "TAPS_ACROSS", conv->across.taps);
    gx_cuda_define(source, "DILATION_DOWN", conv->down.dilation);
    gx_cuda_define(source, "DILATION_ACROSS", conv->across.dilation);
    gx_text_append(&source->constants, "struct Pixel { index_t image, y, x, plane; };\n");
    gx_cuda_size_method(source, "images", conv->image.extent);
    gx_cuda_size_method(source, "height", conv->down.places);
    gx_cuda_size_method(source, "width", conv->across.places);
    gx_cuda_size_method(source, "planes", conv->plane.extent);
    gx_cuda_print_operand(source, &(gx_cuda_operand){"patch", "PATCH", &conv->pixel,
                                                     source->kernel->matmul.operand_type,
                                                     .convolution = conv});
    const gx_dim *tiles[] = {
        conv->image.extent,
        gx_cuda_ceil_div(source, conv->down.places, gemm->rows / gemm->tile_width),
        gx_cuda_ceil_div(source, conv->across.places, gemm->tile_width)};
    return gx_dim_product(source->algebra, tiles, GX_COUNT(tiles));
}

static bool tiles_fill_rows(const gx_kernel *kernel, const gx_cuda_gemm_config *gemm) {
    const gx_convolution *conv = kernel->matmul.convolution;
    if (gemm->tile_width == 0)
        return !kernel->needed_rows &&
               gx_dim_divisor(kernel->row.extent) % (gemm->rows * gemm->multicast) == 0;
    return gemm->multicast == 1 && gx_dim_divisor(conv->across.places) % gemm->tile_width == 0 &&
           gx_dim_divisor(conv->down.places) % (gemm->rows / gemm->tile_width) == 0;
}

static void add_stream_k(gx_cuda_source *source) {
    source->uses_scratch = true;
    gx_cuda_define(source, "SCRATCH_SLOT", (int64_t)source->kernel->slot_count);
    gx_cuda_define(source, "STREAM_OFFSET", gx_cuda_scratch_bytes(source->gpu));
    gx_cuda_define(source, "FLAG_BYTES", source->gpu->sm_count * GX_CUDA_STREAM_K_FLAG_BYTES);
    gx_cuda_add_template(source, gx_source_stream_k_cuh);
}

void gx_cuda_generate_persistent_gemm(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_gemm_config *gemm = &source->config->gemm;
    print_common(source);
    gx_cuda_add_tensor_maps(source);
    gx_cuda_define(source, "MULTICAST", gemm->multicast);
    gx_cuda_define(source, "BAND_TILES", gemm->band);
    gx_cuda_define(source, "BATCHES_ARE_ADJACENT", kernel->matmul.depth_digits.count > 1);
    gx_cuda_define(source, "TILES_FILL_COLUMNS",
                   gx_dim_divisor(kernel->column.extent) % gemm->columns == 0);
    gx_cuda_define(source, "TILES_FILL_ROWS", tiles_fill_rows(kernel, gemm));
    gx_cuda_print_tile_parts(source, gemm->columns);
    gx_cuda_define(source, "CONSUMER_REGISTERS", gemm->consumer_registers);
    gx_cuda_define(source, "PRODUCER_REGISTERS", gemm->producer_registers);
    gx_cuda_define(source, "CONVERTER_REGISTERS", gemm->converter_registers);
    gx_cuda_define(source, "IS_ROLLED", gemm->rolled);
    gx_cuda_define(source, "SIDE_REGISTERS", gemm->side_registers);
    gx_cuda_add_template(source, gx_source_tma_cuh);
    gx_cuda_add_template(source, gx_source_fragment_epilogue_cuh);
    gx_cuda_define_macro(source, "STREAM_K", gemm->stream_k);
    if (gemm->stream_k)
        add_stream_k(source);
    gx_cuda_add_template(source, gx_source_persistent_gemm_cu);

    const gx_dim *down = gemm->tile_width > 0
                             ? print_patches(source, gemm)
                             : gx_cuda_ceil_div(source, kernel->row.extent, gemm->rows);
    const gx_dim *clusters = count_tiles(source, gx_cuda_ceil_div(source, down, gemm->multicast));
    const gx_dim *most = gx_dim_constant(algebra, source->gpu->sm_count / gemm->multicast);
    if (gemm->split_k == 1)
        clusters = gemm->stream_k ? most : gx_dim_min(algebra, clusters, most);
    source->grid[0] = gx_dim_affine(algebra, clusters, gemm->multicast, 0);
    source->cluster[0] = gemm->multicast;
}
