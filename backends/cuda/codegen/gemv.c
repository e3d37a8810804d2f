/* Generates the kernel for a matmul of a few rows with constant weights. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/tuned.h"

#include "base/checked.h"
#include "base/dtype.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_dequant_int4_cuh[];
extern const char gx_source_gemv_cu[];

enum {
    CHUNK = 8,
    TILE_COLUMNS = 16,
    ROUND_CHUNKS = 8, /* of each column of a lane: 64 registers in all */
    LEAST_WARPS = 8,
    MOST_WARPS = 12
};

typedef struct gemv_shape {
    int64_t most_rows;
    int64_t depth;
    int64_t columns;
    int64_t run_chunks;
    int64_t warps;
    int64_t round_steps;
    int64_t tiles;
} gemv_shape;

static int64_t count_steps(const gemv_shape *shape) {
    return gx_ceil_div(shape->depth, 4 * shape->run_chunks * CHUNK);
}

/* One round should cover the depth, so that a block has all its first weights before its inputs
 * arrive; and few blocks leave room on the SMs for the next kernel to do the same. */
static void choose_shape(const gx_cuda_source *source, gemv_shape *shape) {
    int64_t most_steps = ROUND_CHUNKS / shape->run_chunks;
    int64_t warps = gx_ceil_div(count_steps(shape), most_steps);
    shape->warps = warps > LEAST_WARPS && warps <= MOST_WARPS ? warps : LEAST_WARPS;
    shape->round_steps = gx_min(most_steps, gx_ceil_div(count_steps(shape), shape->warps));
    bool has_many_tiles = gx_ceil_div(shape->columns, TILE_COLUMNS) > source->machine->sm_count;
    shape->tiles = has_many_tiles && 2 * shape->round_steps <= most_steps ? 2 : 1;
}

static void set_launch(gx_cuda_source *source, const gemv_shape *shape) {
    int64_t chunks = count_steps(shape) * 4 * shape->run_chunks;
    int64_t left_bytes = (gx_ceil_div(chunks, 8) * 8 + 4) * GX_CUDA_CHUNK_BYTES;
    int64_t sum_bytes =
        2 * shape->warps * (TILE_COLUMNS * shape->tiles + 4) * (int64_t)sizeof(float);
    int64_t blocks_per_sm = shape->warps == LEAST_WARPS ? 2 : 1;
    int64_t pieces = gx_ceil_div(shape->columns, TILE_COLUMNS * shape->tiles);
    int64_t turns = gx_ceil_div(pieces, blocks_per_sm * source->machine->sm_count);
    source->grid[0] = gx_dim_constant(source->algebra, gx_ceil_div(pieces, turns));
    source->threads = 32 * (unsigned)shape->warps;
    source->shared_bytes = (size_t)(shape->most_rows * (left_bytes + sum_bytes));
    gx_cuda_add_template(source, gx_source_tile_cuh);
    gx_cuda_add_template(source, gx_source_mma_cuh);
    if (shape->run_chunks > 1)
        gx_cuda_add_template(source, gx_source_dequant_int4_cuh);
    gx_cuda_add_template(source, gx_source_gemv_cu);
    gx_cuda_define(source, "BLOCKS_PER_SM", blocks_per_sm);
}

static void bind_fold(gx_printer *printer, size_t number) {
    gx_printer_bind(printer, printer->kernel->folds[number],
                    gx_arena_printf(printer->arena, "folds[%zu]", number));
}

static void print_fold(gx_printer *printer, size_t number) {
    const gx_expr *fold = printer->kernel->folds[number];
    const gx_expr *identity = gx_expr_identity(printer->algebra, fold->fold, fold->type);
    gx_vector_axis lanes = gx_vector_axis_split(printer->algebra, fold->axis, CHUNK);
    const char *share = gx_print_variable(printer, fold->type, gx_print_expr(printer, identity));
    const char *groups = gx_print_dim(printer, lanes.group.extent);
    gx_print_line(printer, "#pragma unroll 8");
    gx_print_open(printer, "for (index_t first = 0; first < %s; first += WARP)", groups);
    gx_print_open(printer, "if (%s %% WARP == 0 || first + lane < %s)", groups, groups);
    gx_printer_bind_index(printer, lanes.group.index, "(first + lane)");
    const char *part = gx_cuda_print_group_fold(printer, fold, &lanes);
    gx_print_line(printer, "%s = %s;", share,
                  gx_spell_fold(printer, fold->fold, fold->type, share, part));
    gx_print_close(printer);
    gx_print_close(printer);
    gx_print_line(printer, "folds[%zu] = fold_warp<%s>(%s);", number, gx_cuda_fold_name(fold->fold),
                  share);
    bind_fold(printer, number);
}

static void print_left(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    gx_printer *printer = source->printer;
    gx_cuda_open_method(source, "void compute_folds(index_t row, index_t lane, float *folds)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_fold(printer, i);
    gx_cuda_close_method(source);

    gx_vector_axis lanes = gx_vector_axis_split(source->algebra, kernel->matmul.depth, CHUNK);
    gx_cuda_open_method(source,
                        "void left(index_t row, index_t group, const float *folds, float *to)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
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
    bool has_int4_weights = gx_cuda_print_dequant_int4(source, false);
    if (!has_int4_weights)
        gx_cuda_print_operand(source, &(gx_cuda_operand){"right", "RIGHT", matmul->right.value,
                                                         matmul->operand_type, kernel->column,
                                                         matmul->depth});
    gemv_shape shape = {
        gx_cuda_size_class(algebra, kernel->row.extent, GX_CUDA_GEMV_ROWS, GX_CUDA_GEMV_ROWS),
        gx_dim_pin(algebra, matmul->depth.extent), gx_dim_pin(algebra, kernel->column.extent),
        has_int4_weights ? 4 : 1};
    choose_shape(source, &shape);
    set_launch(source, &shape);

    gx_cuda_define_macro(source, "OPERAND",
                         gx_cuda_arithmetic_for(source->machine, matmul->operand_type));
    gx_cuda_define(source, "MOST_ROWS", shape.most_rows);
    gx_cuda_define(source, "DEPTH", shape.depth);
    gx_cuda_define(source, "RUN_CHUNKS", shape.run_chunks);
    gx_cuda_define(source, "ROUND_STEPS", shape.round_steps);
    gx_cuda_define(source, "TILES", shape.tiles);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    print_left(source);
    gx_cuda_print_prefetches(source);
    gx_cuda_print_epilogue(source, GX_F32, matmul->is_gated ? 2 : 1);
}
