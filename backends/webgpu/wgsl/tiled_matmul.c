/* The tiling of a matmul with many rows, and what kernels/tiled_matmul.wgsl needs of it. */
#include "backends/webgpu/wgsl/chunks.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_matmul_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    BUSY_GROUPS = 96, /* that keep a large GPU occupied */
    TYPICAL_BATCHES = 8
};

typedef struct tiling {
    int64_t rows;
    int64_t columns;
    int64_t block_rows; /* of a thread: 4 or 8 */
    int64_t block_columns;
    int64_t chunk;
    int64_t threads;
} tiling;

/* From the most to the least reuse of what is read. */
static const tiling tilings[] = {
    {128, 64, 8, 8, 32, 256}, {64, 64, 8, 4, 32, 256},  {64, 32, 4, 4, 64, 256},
    {32, 32, 4, 4, 64, 256},  {32, 16, 4, 4, 128, 256}, {16, 16, 4, 4, 128, 256},
};

static int64_t seats(const tiling *tiles) {
    return tiles->rows / tiles->block_rows * (tiles->columns / tiles->block_columns);
}

static int64_t slices(const tiling *tiles) {
    return tiles->threads / seats(tiles);
}

static int64_t steps(const tiling *tiles) {
    return tiles->chunk / (QUAD * slices(tiles));
}

static int64_t parts(const tiling *tiles) {
    return tiles->block_rows * tiles->block_columns / QUAD;
}

static int64_t shared_quads(const tiling *tiles) {
    return tiles->chunk * ((tiles->rows + tiles->columns) / QUAD + 1);
}

static int64_t round_parts(const tiling *tiles) {
    int64_t count = parts(tiles);
    while (count * tiles->threads > shared_quads(tiles))
        count /= 2;
    return count;
}

/* ---- Choosing a tiling ---- */

/* Every slice keeps a quad of the chunk, and the memory keeps room for a part of every thread. */
static void halve_chunk(tiling *tiles) {
    tiles->chunk /= 2;
    if (steps(tiles) == 0 || shared_quads(tiles) < tiles->threads)
        tiles->threads /= 2;
}

static bool can_halve_chunk(tiling tiles) {
    halve_chunk(&tiles);
    return tiles.chunk >= 2 * QUAD && tiles.threads >= seats(&tiles);
}

static tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t rows = gx_wgsl_size_class(writer, kernel->row.extent);
    int64_t columns = gx_wgsl_size_class(writer, kernel->column.extent);
    int64_t batches = TYPICAL_BATCHES;
    gx_dim_is_constant(kernel->batch.extent, &batches);
    tiling tiles = tilings[0];
    for (size_t i = 0; i < GX_COUNT(tilings); i++) {
        tiles = tilings[i];
        double groups = (double)batches * (double)gx_ceil_div(rows, tiles.rows) *
                        (double)gx_ceil_div(columns, tiles.columns);
        if (groups >= BUSY_GROUPS && tiles.rows < 2 * rows && tiles.columns < 2 * columns)
            break;
    }
    int64_t depth = gx_wgsl_at_most_extent(kernel->matmul.depth.extent, tiles.chunk);
    while (shared_quads(&tiles) * GX_WGSL_WIDEST_ACCESS > writer->target->shared_bytes ||
           (tiles.chunk >= 2 * depth && can_halve_chunk(tiles)))
        halve_chunk(&tiles);
    return tiles;
}

/* ---- What the template calls ---- */

static void print_lines(gx_printer *printer, const tiling *tiles, const char *name,
                        const char *spacing, int64_t count, int64_t step) {
    for (int64_t line = 0; line < count; line++)
        gx_print_line(printer, "let %s%" PRId64 " = tiles[%" PRId64 "][%s + %" PRId64 " * %s];",
                      name, line, line % QUAD * steps(tiles) + step, name, line / QUAD, spacing);
}

static void write_add_products(gx_printer *printer, const tiling *tiles) {
    gx_print_open(printer, "fn add_products(before: Sums, left: i32, right: i32) -> Sums");
    gx_print_line(printer, "var sums = before;");
    for (int64_t step = 0; step < steps(tiles); step++) {
        gx_print_open(printer, "%s", "");
        print_lines(printer, tiles, "left", "DOWN", tiles->block_rows, step);
        print_lines(printer, tiles, "right", "ACROSS", tiles->block_columns, step);
        gx_wgsl_print_block_products(printer, tiles->block_rows, tiles->block_columns / QUAD);
        gx_print_close(printer);
    }
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);
}

static void write_partials(gx_printer *printer, const tiling *tiles) {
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
    for (int64_t slice = 1; slice < slices(tiles); slice++)
        gx_print_line(printer, "total += partial_at(place + %" PRId64 " * SEATS);", slice);
    gx_print_line(printer, "return total;");
    gx_print_close(printer);
}

static void define_tiling(gx_wgsl_writer *writer, const tiling *tiles, gx_dtype type) {
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles->rows);
    const gx_dim *across = gx_wgsl_divide_up(writer, kernel->column.extent, tiles->columns);
    const gx_dim *factors[] = {kernel->batch.extent, down, across};
    gx_wgsl_set_grid(writer, tiles->threads,
                     gx_dim_product(writer->algebra, factors, GX_COUNT(factors)), 1);
    gx_wgsl_define_size(writer, "tiles_down", down);
    gx_wgsl_define_size(writer, "tiles_across", across);
    gx_wgsl_define_size(writer, "matrix_rows", kernel->row.extent);
    gx_wgsl_define(writer, "TILE_ROWS", tiles->rows);
    gx_wgsl_define(writer, "TILE_COLUMNS", tiles->columns);
    gx_wgsl_define(writer, "CHUNK", tiles->chunk);
    gx_wgsl_define(writer, "DOWN", tiles->rows / tiles->block_rows);
    gx_wgsl_define(writer, "ACROSS", tiles->columns / tiles->block_columns);
    gx_wgsl_define(writer, "BLOCK_QUADS", tiles->block_columns / QUAD);
    gx_wgsl_define(writer, "PARTS", parts(tiles));
    gx_wgsl_define(writer, "ROUND_PARTS", round_parts(tiles));
    gx_print_line(writer->printer, "alias Sum = %s;", gx_wgsl_type(type));
    gx_print_line(writer->printer, "alias Sums = array<vec4<Sum>, PARTS>;");
}

void gx_wgsl_write_tiled_matmul(gx_wgsl_writer *writer, gx_dtype type) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    tiling tiles = choose_tiling(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " tiles", tiles.rows, tiles.columns);
    const gx_dim *turns = gx_wgsl_divide_up(writer, matmul->depth.extent, tiles.chunk);
    define_tiling(writer, &tiles, type);
    gx_wgsl_define_size(writer, "turn_count", turns);

    gx_wgsl_tile left = {"left",      gx_expr_cast(algebra, type, matmul->left),
                         kernel->row, matmul->depth,
                         tiles.rows,  tiles.chunk};
    gx_wgsl_tile right = {"right",        gx_expr_cast(algebra, type, matmul->right),
                          kernel->column, matmul->depth,
                          tiles.columns,  tiles.chunk};
    gx_wgsl_write_tile(writer, &left, tiles.threads);
    gx_wgsl_write_tile(writer, &right, tiles.threads);
    write_add_products(writer->printer, &tiles);
    write_partials(writer->printer, &tiles);
    gx_wgsl_write_store_sums(writer, type);
    gx_text_append(&writer->text, gx_source_tiled_matmul_wgsl);

    gx_wgsl_note_loop(writer, matmul->depth.index, gx_dim_affine(algebra, turns, 1, 1));
    gx_wgsl_note_stores(writer, 2 * parts(&tiles));
}
