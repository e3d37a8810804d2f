#include "backends/webgpu/wgsl/tiles.h"

#include "backends/webgpu/wgsl/chunks.h"
#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiles_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD
};

int64_t gx_wgsl_tiling_slices(const gx_wgsl_tiling *tiles) {
    return tiles->threads * tiles->block_rows * tiles->block_columns /
           (tiles->rows * tiles->columns);
}

int64_t gx_wgsl_tiling_quads(const gx_wgsl_tiling *tiles) {
    return tiles->chunk * ((tiles->rows + tiles->columns) / QUAD + 1);
}

/* ---- From memory to registers, and on to workgroup memory ---- */

/* `lines` neighbouring points of `line`, by a chunk of `depth`. Lines past the end repeat the last.
 */
typedef struct operand_tile {
    const char *name;
    const gx_expr *operand;
    gx_axis line;
    gx_axis depth;
    int64_t lines;
    int64_t chunk;
    int64_t widest_run;
} operand_tile;

/* How the threads share a tile: each takes the same run of `count` lines, `step` apart. */
typedef struct sharing {
    int64_t length;
    int64_t per_line;
    int64_t step;
    int64_t count;
} sharing;

static sharing share_tile(const operand_tile *tile, int64_t threads) {
    int64_t length = gx_min(tile->widest_run, tile->chunk);
    length = gx_max(gx_min(length, tile->lines * tile->chunk / threads), QUAD);
    int64_t per_line = tile->chunk / length;
    int64_t step = threads / per_line;
    return (sharing){length, per_line, step, gx_ceil_div(tile->lines, step)};
}

static void print_place(gx_printer *printer, const sharing *shares) {
    gx_print_line(printer, "let line = quotient(thread, %" PRId64 ");", shares->per_line);
    gx_print_line(printer, "let run = modulo(thread, %" PRId64 ");", shares->per_line);
}

static void write_fetch(gx_wgsl_writer *writer, const operand_tile *tile, const sharing *shares) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer,
                  "fn fetch_%s(batch: i32, first_line: i32, turn: i32, thread: i32) -> %s_share",
                  tile->name, tile->name);
    print_place(printer, shares);
    gx_printer_bind_index(printer, writer->kernel->batch.index, "batch");
    const gx_expr **lines = GX_NEW_ARRAY(writer->arena, const gx_expr *, (size_t)shares->count);
    for (int64_t i = 0; i < shares->count; i++) {
        gx_axis own = gx_axis_new(writer->algebra, tile->line.extent);
        const char *line =
            gx_arena_printf(writer->arena, "min(first_line + line + %" PRId64 ", %s - 1)",
                            i * shares->step, gx_print_dim(printer, own.extent));
        gx_printer_bind_index(printer, own.index, gx_print_constant(printer, GX_NONE, line));
        lines[i] = gx_expr_at(writer->algebra, tile->operand, tile->line.index, own.index);
    }
    gx_wgsl_runs runs = {writer, tile->depth, tile->chunk, shares->length};
    gx_wgsl_runs_add(&runs, lines, (size_t)shares->count, "turn", "run");
    const char **values = gx_wgsl_runs_print(&runs);
    gx_print_line(printer, "return %s_share(", tile->name);
    for (size_t i = 0; i < runs.elements.count; i += QUAD)
        gx_print_line(printer, "    %s,", gx_wgsl_quad_of(writer->arena, values + i));
    gx_print_line(printer, ");");
    gx_print_close(printer);
}

static void write_put(gx_printer *printer, const operand_tile *tile, const sharing *shares) {
    int64_t quads = shares->length / QUAD;
    gx_print_open(printer, "fn put_%s(thread: i32, share: %s_share)", tile->name, tile->name);
    print_place(printer, shares);
    if (shares->step > tile->lines)
        gx_print_line(printer, "if (line >= %" PRId64 ") { return; }", tile->lines);
    for (int64_t i = 0; i < shares->count * quads; i++)
        gx_print_line(printer,
                      "put_%s_quad(line + %" PRId64 ", run * %" PRId64 " + %" PRId64
                      ", share[%" PRId64 "]);",
                      tile->name, i / quads * shares->step, quads, i % quads, i);
    gx_print_close(printer);
}

static void write_operand(gx_wgsl_writer *writer, const operand_tile *tile, int64_t threads) {
    sharing shares = share_tile(tile, threads);
    int64_t elements = shares.count * shares.length;
    gx_print_line(writer->printer, "alias %s_share = array<vec4<%s>, %" PRId64 ">;", tile->name,
                  gx_wgsl_type(tile->operand->type), elements / QUAD);
    write_fetch(writer, tile, &shares);
    write_put(writer->printer, tile, &shares);
}

/* ---- Multiplying ---- */

static int64_t steps(const gx_wgsl_tiling *tiles) {
    return tiles->chunk / (QUAD * gx_wgsl_tiling_slices(tiles));
}

static void print_lines(gx_printer *printer, const gx_wgsl_tiling *tiles, const char *name,
                        const char *spacing, int64_t count, int64_t step) {
    for (int64_t line = 0; line < count; line++)
        gx_print_line(printer, "let %s%" PRId64 " = tiles[%" PRId64 "][%s + %" PRId64 " * %s];",
                      name, line, line % QUAD * steps(tiles) + step, name, line / QUAD, spacing);
}

static void write_add_products(gx_printer *printer, const gx_wgsl_tiling *tiles) {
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

const gx_dim *gx_wgsl_write_tiles(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                  const gx_wgsl_operands *operands) {
    gx_algebra *algebra = writer->algebra;
    const gx_dim *turns = gx_wgsl_divide_up(writer, operands->depth.extent, tiles->chunk);
    gx_wgsl_define_size(writer, "turn_count", turns);
    gx_wgsl_define(writer, "TILE_ROWS", tiles->rows);
    gx_wgsl_define(writer, "TILE_COLUMNS", tiles->columns);
    gx_wgsl_define(writer, "CHUNK", tiles->chunk);
    gx_wgsl_define(writer, "DOWN", tiles->rows / tiles->block_rows);
    gx_wgsl_define(writer, "ACROSS", tiles->columns / tiles->block_columns);
    gx_wgsl_define(writer, "BLOCK_QUADS", tiles->block_columns / QUAD);
    gx_wgsl_define(writer, "PARTS", tiles->block_rows * tiles->block_columns / QUAD);
    gx_print_line(writer->printer, "alias Sum = %s;", gx_wgsl_type(operands->type));
    gx_print_line(writer->printer, "alias Sums = array<vec4<Sum>, PARTS>;");

    const gx_expr *left = gx_expr_cast(algebra, operands->type, operands->left->value);
    const gx_expr *right = gx_expr_cast(algebra, operands->type, operands->right->value);
    operand_tile sides[] = {{"left", left, writer->kernel->row, operands->depth, tiles->rows,
                             tiles->chunk, gx_wgsl_widest_run(operands->left)},
                            {"right", right, operands->column, operands->depth, tiles->columns,
                             tiles->chunk, gx_wgsl_widest_run(operands->right)}};
    for (size_t i = 0; i < GX_COUNT(sides); i++)
        write_operand(writer, &sides[i], tiles->threads);
    write_add_products(writer->printer, tiles);
    gx_text_append(&writer->text, gx_source_tiles_wgsl);
    return gx_dim_affine(algebra, turns, 1, 1);
}
