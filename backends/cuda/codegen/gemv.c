/* Generates the kernel for a matmul of a few rows with constant weights. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_dequant_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_gemv_products_cuh[];
extern const char gx_source_gemv_loads_cuh[];
extern const char gx_source_gemv_ring_cuh[];
extern const char gx_source_gemv_cu[];

/* The elements of the operand type in a chunk. */
static size_t chunk_of(const gx_kernel *kernel) {
    return (size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(kernel->matmul.operand_type);
}

static void bind_fold(gx_printer *printer, size_t number) {
    gx_printer_bind(printer, printer->kernel->folds[number],
                    gx_arena_printf(printer->arena, "folds[%zu]", number));
}

static void print_fold(gx_printer *printer, size_t number) {
    const gx_expr *fold = printer->kernel->folds[number];
    const gx_expr *identity = gx_expr_identity(printer->algebra, fold->fold, fold->type);
    gx_vector_axis lanes =
        gx_vector_axis_split(printer->algebra, fold->axis, chunk_of(printer->kernel));
    const char *share = gx_print_variable(printer, fold->type, gx_print_expr(printer, identity));
    const char *groups = gx_print_dim(printer, lanes.group.extent);
    gx_print_line(printer, "#pragma unroll 8");
    gx_print_open(printer, "for (index_t first = 0; first < %s; first += FOLD_THREADS)", groups);
    gx_print_open(printer, "if (%s %% FOLD_THREADS == 0 || first + lane < %s)", groups, groups);
    gx_printer_bind_index(printer, lanes.group.index, "(first + lane)");
    const char *part = gx_cuda_print_group_fold(printer, fold, &lanes);
    gx_print_line(printer, "%s = %s;", share,
                  gx_spell_fold(printer, fold->fold, fold->type, share, part));
    gx_print_close(printer);
    gx_print_close(printer);
    gx_print_line(printer, "folds[%zu] = fold_row<%s>(%s, %zu);", number,
                  gx_cuda_fold_name(fold->fold), share, number);
    bind_fold(printer, number);
}

static void bind_row(gx_printer *printer) {
    gx_printer_bind_index(printer, printer->kernel->batch.index, "own_batch()");
    gx_printer_bind_index(printer, printer->kernel->row.index, "row");
}

/* Each batch has blocks of its own. Weights that data chooses cannot be loaded early. */
static void print_batches(gx_cuda_source *source) {
    const gx_dim *batches = source->kernel->batch.extent;
    gx_cuda_batches_method(source);
    gx_cuda_open_method(source, "index_t own_batch()");
    gx_print_line(source->printer, "return %s;", gx_dim_is(batches, 1) ? "0" : "blockIdx.y");
    gx_cuda_close_method(source);
    source->grid[1] = batches;
    source->waits_first |= !source->kernel->matmul.right.is_constant;
}

static void print_left(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    gx_printer *printer = source->printer;
    gx_text_append(&source->constants, "template <Fold> INLINE float fold_row(float, int);\n");
    gx_cuda_open_method(source, "void compute_folds(index_t row, index_t lane, float *folds)");
    bind_row(printer);
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_fold(printer, i);
    gx_cuda_close_method(source);

    gx_vector_axis lanes =
        gx_vector_axis_split(source->algebra, kernel->matmul.depth, chunk_of(kernel));
    gx_cuda_open_method(source,
                        "void left(index_t row, index_t group, const float *folds, float *to)");
    bind_row(printer);
    for (size_t i = 0; i < kernel->fold_count; i++)
        bind_fold(printer, i);
    gx_cuda_print_values(source, &lanes,
                         gx_expr_cast(source->algebra, GX_F32, kernel->matmul.left.value));
    gx_cuda_close_method(source);
    gx_cuda_define(source, "FOLDS", (int64_t)kernel->fold_count);
    gx_cuda_define(source, "LEFT_LANES", (int64_t)lanes.count);
}

void gx_cuda_generate_gemv(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    const gx_cuda_gemv_config *config = &source->config->gemv;
    bool has_codes = source->problem.codes.bits > 0;
    gx_cuda_define_macro(source, "HAS_CODES", has_codes);
    if (has_codes)
        gx_cuda_print_dequant(source, GX_CUDA_GEMV_BLOCK,
                              config->ring ? GX_CUDA_GEMV_BLOCK : GX_CUDA_RUN_CODES);
    else
        gx_cuda_print_operand(source, &(gx_cuda_operand){"right", "RIGHT", &matmul->right,
                                                         matmul->operand_type, kernel->column});
    source->grid[0] = gx_dim_constant(algebra, config->blocks);
    const char *const templates[] = {gx_source_tile_cuh,
                                     gx_source_mma_cuh,
                                     config->ring ? gx_source_barriers_cuh : NULL,
                                     has_codes ? gx_source_dequant_cuh : NULL,
                                     gx_source_gemv_products_cuh,
                                     config->ring ? gx_source_gemv_ring_cuh
                                                  : gx_source_gemv_loads_cuh,
                                     gx_source_gemv_cu};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));

    gx_cuda_define(source, "BLOCKS_PER_SM", config->blocks_per_sm);
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
    gx_cuda_define(source, "MOST_ROWS", config->most_rows);
    gx_cuda_define(source, "DEPTH", gx_dim_pin(algebra, matmul->depth.extent));
    gx_cuda_define(source, "RUN_CHUNKS", config->run_chunks);
    gx_cuda_define(source, "ROUND_STEPS", config->round_steps);
    gx_cuda_define(source, "TILES", config->tiles);
    gx_cuda_define(source, "WARPS_DEEP", config->warps_deep);
    gx_cuda_define_macro(source, "SCALES_SUMS", config->scales_sums);
    gx_cuda_define(source, "SLOTS", config->slots);
    gx_cuda_define(source, "FOLD_THREADS", config->fold_threads);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    print_batches(source);
    print_left(source);
    gx_cuda_print_prefetches(source);
    source->prefetches_weights = true;
    source->prefetches_at_end = config->ring;
    gx_cuda_print_epilogue(source, GX_F32, matmul->has_pairs ? 2 : 1);
}
