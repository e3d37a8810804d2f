/* The tiling of a matmul with many rows, and what kernels/tiled_matmul.wgsl needs of it. */
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_matmul_wgsl[];

enum {
    TYPICAL_BATCHES = 8,
    BAND = 8,
    FLAG_BYTES = 32 /* of workgroup memory, in half_tiles.wgsl */
};

typedef struct candidate {
    gx_wgsl_tiling tiles;
    double busy_groups; /* that keep a large GPU occupied to the end */
    int64_t least_depth;
} candidate;

/* From the most to the least reuse of what is read. Float16 gains nothing on a small product. */
static const candidate candidates[] = {
    {{64, 64, 4, 8, 64, 128, true}, 2048, 1024},
    {{64, 32, 4, 4, 64, 128, true}, 512, 64},
    {{32, 32, 4, 4, 128, 128, true}, 384, 64},
    {{128, 64, 8, 8, 32, 256}, 96},
    {{64, 64, 8, 4, 32, 256}, 96},
    {{64, 32, 4, 4, 64, 256}, 96},
    {{32, 32, 4, 4, 64, 256}, 96},
    {{32, 16, 4, 4, 128, 256}, 96},
    {{16, 16, 4, 4, 128, 256}},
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

static bool suits_operands(const gx_wgsl_writer *writer, const candidate *choice) {
    const gx_matmul *matmul = &writer->kernel->matmul;
    return !choice->tiles.is_half ||
           (writer->target->has_halves && matmul->operand_type == GX_F16 &&
            gx_dim_is_large(writer->algebra, matmul->depth.extent, choice->least_depth - 1));
}

/* The first that keeps the device busy with tiles that are not mostly empty, or else the last. */
static gx_wgsl_tiling first_busy(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t rows = gx_wgsl_size_class(writer, kernel->row.extent);
    int64_t columns = gx_wgsl_size_class(writer, kernel->column.extent);
    int64_t batches = TYPICAL_BATCHES;
    gx_dim_is_constant(kernel->batch.extent, &batches);
    const candidate *next = candidates;
    for (; next < candidates + GX_COUNT(candidates) - 1; next++) {
        gx_wgsl_tiling tiles = next->tiles;
        double groups = (double)batches * (double)gx_ceil_div(rows, tiles.rows) *
                        (double)gx_ceil_div(columns, tiles.columns);
        if (groups >= next->busy_groups && tiles.rows < 2 * rows && tiles.columns < 2 * columns &&
            suits_operands(writer, next))
            break;
    }
    return next->tiles;
}

/* Whether half the chunk would spare a quarter of the work or more. */
static bool is_much_padded(const gx_dim *depth, int64_t chunk) {
    int64_t terms = gx_wgsl_at_most_extent(depth, 2 * chunk);
    return terms <= chunk / 2 || (terms > chunk && terms <= chunk + chunk / 2);
}

static gx_wgsl_tiling choose_tiling(gx_wgsl_writer *writer) {
    gx_wgsl_tiling tiles = first_busy(writer);
    const gx_dim *depth = writer->kernel->matmul.depth.extent;
    while (gx_wgsl_tiling_bytes(&tiles) + FLAG_BYTES > writer->target->shared_bytes ||
           (is_much_padded(depth, tiles.chunk) && can_halve_chunk(tiles)))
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
