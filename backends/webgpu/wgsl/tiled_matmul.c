/* The tiling of a matmul with many rows, and what kernels/tiled_matmul.wgsl needs of it. */
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_matmul_wgsl[];

#include <stdio.h>
#include <stdlib.h>

enum {
    BUSY_GROUPS = 96,       /* that keep a large GPU occupied */
    BUSY_HALF_GROUPS = 256, /* which have fewer threads */
    LEAST_HALF_DEPTH = 64,
    TYPICAL_BATCHES = 8,
    BAND = 8,
    FLAG_BYTES = 32 /* of workgroup memory, in half_tiles.wgsl */
};

/* From the most to the least reuse of what is read. */
static const gx_wgsl_tiling tilings[] = {
    {128, 64, 8, 8, 32, 256}, {64, 64, 8, 4, 32, 256},  {64, 32, 4, 4, 64, 256},
    {32, 32, 4, 4, 64, 256},  {32, 16, 4, 4, 128, 256}, {16, 16, 4, 4, 128, 256},
};

static const gx_wgsl_tiling half_tilings[] = {
    {64, 64, 4, 8, 64, 128, true},
    {128, 32, 4, 8, 32, 128, true},
};

/* ---- Choosing a tiling ---- */

/* Every slice keeps a vector of the chunk, and the memory keeps room for a quad of every thread. */
static void halve_chunk(gx_wgsl_tiling *tiles) {
    tiles->chunk /= 2;
    if (tiles->chunk < gx_wgsl_tiling_lanes(tiles) * gx_wgsl_tiling_slices(tiles) ||
        gx_wgsl_tiling_vectors(tiles) < tiles->threads)
        tiles->threads /= 2;
}

static bool can_halve_chunk(gx_wgsl_tiling tiles) {
    halve_chunk(&tiles);
    return tiles.chunk >= 2 * gx_wgsl_tiling_lanes(&tiles) && gx_wgsl_tiling_slices(&tiles) > 0;
}

/* The first tiling that gives so many workgroups, and is not mostly empty; or NULL. */
static const gx_wgsl_tiling *first_busy(gx_wgsl_writer *writer, const gx_wgsl_tiling *choices,
                                        size_t count, double least_groups) {
    const gx_kernel *kernel = writer->kernel;
    int64_t rows = gx_wgsl_size_class(writer, kernel->row.extent);
    int64_t columns = gx_wgsl_size_class(writer, kernel->column.extent);
    int64_t batches = TYPICAL_BATCHES;
    gx_dim_is_constant(kernel->batch.extent, &batches);
    for (const gx_wgsl_tiling *tiles = choices; tiles < choices + count; tiles++) {
        double groups = (double)batches * (double)gx_ceil_div(rows, tiles->rows) *
                        (double)gx_ceil_div(columns, tiles->columns);
        if (groups >= least_groups && tiles->rows < 2 * rows && tiles->columns < 2 * columns)
            return tiles;
    }
    return NULL;
}

static bool may_use_halves(const gx_wgsl_writer *writer) {
    const gx_matmul *matmul = &writer->kernel->matmul;
    return writer->target->has_halves && matmul->operand_type == GX_F16 &&
           gx_dim_is_large(writer->algebra, matmul->depth.extent, LEAST_HALF_DEPTH - 1);
}

static gx_wgsl_tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_wgsl_tiling *chosen = NULL;
    if (may_use_halves(writer))
        chosen = first_busy(writer, half_tilings, GX_COUNT(half_tilings), BUSY_HALF_GROUPS);
    if (!chosen)
        chosen = first_busy(writer, tilings, GX_COUNT(tilings), BUSY_GROUPS);
    gx_wgsl_tiling tiles = chosen ? *chosen : tilings[GX_COUNT(tilings) - 1];
    if (getenv("GX_X_TILE")) {
        int half = 0;
        sscanf(getenv("GX_X_TILE"), "%ld:%ld:%ld:%ld:%ld:%ld:%d", &tiles.rows, &tiles.columns,
               &tiles.block_rows, &tiles.block_columns, &tiles.chunk, &tiles.threads, &half);
        tiles.is_half = half;
    }
    int64_t depth = gx_wgsl_at_most_extent(writer->kernel->matmul.depth.extent, tiles.chunk);
    while (gx_wgsl_tiling_bytes(&tiles) + FLAG_BYTES >
               writer->target->shared_bytes ||
           (tiles.chunk >= 2 * depth && can_halve_chunk(tiles)))
        halve_chunk(&tiles);
    return tiles;
}

/* ---- What the template calls ---- */

static void define_grid(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles) {
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles->rows);
    const gx_dim *across = gx_wgsl_divide_up(writer, kernel->column.extent, tiles->columns);
    const gx_dim *factors[] = {kernel->batch.extent, down, across};
    gx_wgsl_set_grid(writer, tiles->threads,
                     gx_dim_product(writer->algebra, factors, GX_COUNT(factors)), 1);
    gx_wgsl_define_size(writer, "tiles_down", down);
    gx_wgsl_define_size(writer, "tiles_across", across);
    gx_wgsl_define(writer, "BAND", BAND);
}

void gx_wgsl_write_tiled_matmul(gx_wgsl_writer *writer, gx_dtype type) {
    const gx_kernel *kernel = writer->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_wgsl_tiling tiles = choose_tiling(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " tiles%s", tiles.rows, tiles.columns,
                        tiles.is_half ? " in float16" : "");
    define_grid(writer, &tiles);
    gx_wgsl_operands operands = {&matmul->left, &matmul->right, kernel->column, matmul->depth,
                                 type};
    gx_wgsl_note_loop(writer, matmul->depth.index, gx_wgsl_write_tiles(writer, &tiles, &operands));
    gx_wgsl_write_store_tile(writer, &tiles, type);
    const char *multiply = tiles.is_half ? "multiply_in_float16" : "multiply_tile";
    gx_text_append(&writer->text,
                   gx_wgsl_fill(writer->arena, gx_source_tiled_matmul_wgsl, &multiply));
}
