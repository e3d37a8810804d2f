/* The tiling of a matmul with many rows, and what kernels/tiled_matmul.wgsl needs of it. */
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_matmul_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    BUSY_GROUPS = 96, /* that keep a large GPU occupied */
    TYPICAL_BATCHES = 8
};

/* From the most to the least reuse of what is read. */
static const gx_wgsl_tiling tilings[] = {
    {128, 64, 8, 8, 32, 256}, {64, 64, 8, 4, 32, 256},  {64, 32, 4, 4, 64, 256},
    {32, 32, 4, 4, 64, 256},  {32, 16, 4, 4, 128, 256}, {16, 16, 4, 4, 128, 256},
};

static int64_t parts(const gx_wgsl_tiling *tiles) {
    return tiles->block_rows * tiles->block_columns / QUAD;
}

static int64_t round_parts(const gx_wgsl_tiling *tiles) {
    int64_t count = parts(tiles);
    while (count * tiles->threads > gx_wgsl_tiling_quads(tiles))
        count /= 2;
    return count;
}

/* ---- Choosing a tiling ---- */

/* Every slice keeps a quad of the chunk, and the memory keeps room for a part of every thread. */
static void halve_chunk(gx_wgsl_tiling *tiles) {
    tiles->chunk /= 2;
    if (tiles->chunk < QUAD * gx_wgsl_tiling_slices(tiles) ||
        gx_wgsl_tiling_quads(tiles) < tiles->threads)
        tiles->threads /= 2;
}

static bool can_halve_chunk(gx_wgsl_tiling tiles) {
    halve_chunk(&tiles);
    return tiles.chunk >= 2 * QUAD && gx_wgsl_tiling_slices(&tiles) > 0;
}

static gx_wgsl_tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t rows = gx_wgsl_size_class(writer, kernel->row.extent);
    int64_t columns = gx_wgsl_size_class(writer, kernel->column.extent);
    int64_t batches = TYPICAL_BATCHES;
    gx_dim_is_constant(kernel->batch.extent, &batches);
    gx_wgsl_tiling tiles = tilings[0];
    for (size_t i = 0; i < GX_COUNT(tilings); i++) {
        tiles = tilings[i];
        double groups = (double)batches * (double)gx_ceil_div(rows, tiles.rows) *
                        (double)gx_ceil_div(columns, tiles.columns);
        if (groups >= BUSY_GROUPS && tiles.rows < 2 * rows && tiles.columns < 2 * columns)
            break;
    }
    int64_t depth = gx_wgsl_at_most_extent(kernel->matmul.depth.extent, tiles.chunk);
    while (gx_wgsl_tiling_quads(&tiles) * GX_WGSL_WIDEST_ACCESS > writer->target->shared_bytes ||
           (tiles.chunk >= 2 * depth && can_halve_chunk(tiles)))
        halve_chunk(&tiles);
    return tiles;
}

/* ---- What the template calls ---- */

static void write_partials(gx_printer *printer, const gx_wgsl_tiling *tiles) {
    int64_t at_once = round_parts(tiles);
    gx_print_open(printer, "fn put_partials(sums: Sums, round: i32, place: i32)");
    for (int64_t first = 0; first < parts(tiles); first += at_once) {
        gx_print_open(printer, "if (round == %" PRId64 ")", first / at_once);
        for (int64_t i = 0; i < at_once; i++)
            gx_print_line(printer, "put_partial(%" PRId64 " * THREADS + place, sums[%" PRId64 "]);",
                          i, first + i);
        gx_print_close(printer);
    }
    gx_print_close(printer);

    gx_print_open(printer, "fn sum_slices(place: i32) -> vec4<Sum>");
    gx_print_line(printer, "var total = partial_at(place);");
    for (int64_t slice = 1; slice < gx_wgsl_tiling_slices(tiles); slice++)
        gx_print_line(printer, "total += partial_at(place + %" PRId64 " * SEATS);", slice);
    gx_print_line(printer, "return total;");
    gx_print_close(printer);
}

static void define_grid(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles) {
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles->rows);
    const gx_dim *across = gx_wgsl_divide_up(writer, kernel->column.extent, tiles->columns);
    const gx_dim *factors[] = {kernel->batch.extent, down, across};
    gx_wgsl_set_grid(writer, tiles->threads,
                     gx_dim_product(writer->algebra, factors, GX_COUNT(factors)), 1);
    gx_wgsl_define_size(writer, "tiles_down", down);
    gx_wgsl_define_size(writer, "tiles_across", across);
    gx_wgsl_define_size(writer, "matrix_rows", kernel->row.extent);
    gx_wgsl_define(writer, "ROUND_PARTS", round_parts(tiles));
}

void gx_wgsl_write_tiled_matmul(gx_wgsl_writer *writer, gx_dtype type) {
    const gx_kernel *kernel = writer->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_wgsl_tiling tiles = choose_tiling(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " tiles", tiles.rows, tiles.columns);
    define_grid(writer, &tiles);
    gx_wgsl_operands operands = {&matmul->left, &matmul->right, kernel->column, matmul->depth,
                                 type};
    gx_wgsl_note_loop(writer, matmul->depth.index, gx_wgsl_write_tiles(writer, &tiles, &operands));
    write_partials(writer->printer, &tiles);
    gx_wgsl_write_store_sums(writer, type);
    gx_text_append(&writer->text, gx_source_tiled_matmul_wgsl);
    gx_wgsl_note_stores(writer, 2 * parts(&tiles));
}
