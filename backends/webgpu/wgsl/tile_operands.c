/* The way of a tile's operands: from memory to registers, and on to workgroup memory. Float16 stays
 * packed in the registers, so that nothing waits for a read until its chunk's turn has come. */
#include "backends/webgpu/wgsl/chunks.h"
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

enum {
    QUAD = GX_WGSL_QUAD,
    HALVES = GX_WGSL_HALVES
};

/* `lines` neighbouring points of `line`, by a chunk of the depth. Lines past the end repeat the
 * last. Each thread takes the same run of `count` lines, `step` apart. */
typedef struct operand_tile {
    const char *name;
    const gx_operand *operand;
    gx_axis line;
    int64_t lines;
    bool is_right;

    int64_t length; /* of a run */
    int64_t per_line;
    int64_t step;
    int64_t count;
    bool is_packed; /* its share is vectors of float16 */
} operand_tile;

static void share_tile(operand_tile *tile, const gx_wgsl_tiling *tiles) {
    int64_t length = gx_min(gx_wgsl_widest_run(tile->operand), tiles->chunk);
    tile->length = gx_max(gx_min(length, tile->lines * tiles->chunk / tiles->threads),
                          gx_wgsl_tiling_lanes(tiles));
    tile->per_line = tiles->chunk / tile->length;
    tile->step = tiles->threads / tile->per_line;
    tile->count = gx_ceil_div(tile->lines, tile->step);
    tile->is_packed = tiles->is_half ||
                      (tile->length == HALVES && gx_operand_is_stored_as(tile->operand, GX_F16));
}

static int64_t share_vectors(const operand_tile *tile) {
    return tile->count * tile->length / (tile->is_packed ? HALVES : QUAD);
}

static void print_place(gx_printer *printer, const operand_tile *tile) {
    gx_print_line(printer, "let line = quotient(thread, %" PRId64 ");", tile->per_line);
    gx_print_line(printer, "let run = modulo(thread, %" PRId64 ");", tile->per_line);
}

/* Gives the thread's line number `number` a variable, and returns that. */
static const gx_dim *print_line_index(gx_wgsl_writer *writer, const operand_tile *tile,
                                      int64_t number) {
    gx_printer *printer = writer->printer;
    gx_axis own = gx_axis_new(writer->algebra, tile->line.extent);
    const char *line =
        gx_arena_printf(writer->arena, "first_line + line + %" PRId64, number * tile->step);
    if (tile->step > tile->lines || gx_dim_divisor(own.extent) % tile->lines != 0)
        line = gx_arena_printf(writer->arena, "min(%s, %s - 1)", line,
                               gx_print_dim(printer, own.extent));
    gx_printer_bind_index(printer, own.index, gx_print_constant(printer, GX_NONE, line));
    return own.index;
}

static void print_vectors(gx_wgsl_runs *runs, const operand_tile *tile, gx_dtype type,
                          gx_wgsl_vector *vectors) {
    gx_wgsl_writer *writer = runs->writer;
    const gx_expr *value = gx_expr_cast(writer->algebra, type, tile->operand->value);
    const gx_expr **lines = GX_NEW_ARRAY(writer->arena, const gx_expr *, (size_t)tile->count);
    const gx_dim **indices = GX_NEW_ARRAY(writer->arena, const gx_dim *, (size_t)tile->count);
    for (int64_t i = 0; i < tile->count; i++) {
        indices[i] = print_line_index(writer, tile, i);
        lines[i] = gx_expr_at(writer->algebra, value, tile->line.index, indices[i]);
    }
    gx_wgsl_lines_of stored = {tile->operand, tile->line.index, indices, (size_t)tile->count,
                               tile->is_packed ? GX_F16 : type};
    if (gx_wgsl_runs_print_stored(runs, &stored, "turn", "run", vectors))
        return;
    gx_wgsl_runs_add(runs, lines, (size_t)tile->count, "turn", "run");
    const char **values = gx_wgsl_runs_print(runs);
    for (int64_t i = 0; i < share_vectors(tile); i++) {
        const char *const *first = values + i * (tile->is_packed ? HALVES : QUAD);
        vectors[i] = (gx_wgsl_vector){gx_wgsl_quad_of(writer->arena, first), "true"};
        if (tile->is_packed)
            vectors[i].words =
                gx_arena_printf(writer->arena, "pack_quads(%s, %s)", vectors[i].words,
                                gx_wgsl_quad_of(writer->arena, first + QUAD));
    }
}

static void write_fetch(gx_wgsl_runs *runs, const operand_tile *tile, gx_dtype type) {
    gx_printer *printer = runs->writer->printer;
    int64_t count = share_vectors(tile);
    gx_print_line(printer, "alias %s_vector = vec4<%s>;", tile->name,
                  tile->is_packed ? "u32" : gx_wgsl_type(type));
    gx_print_line(printer,
                  "struct %s_share { vectors: array<%s_vector, %" PRId64
                  ">, are_kept: array<bool, %" PRId64 "> }",
                  tile->name, tile->name, count, count);
    gx_print_open(printer,
                  "fn fetch_%s(batch: i32, first_line: i32, turn: i32, thread: i32) -> %s_share",
                  tile->name, tile->name);
    print_place(printer, tile);
    gx_printer_bind_index(printer, printer->kernel->batch.index, "batch");
    gx_wgsl_vector *vectors = GX_NEW_ARRAY(printer->arena, gx_wgsl_vector, (size_t)count);
    print_vectors(runs, tile, type, vectors);
    gx_print_line(printer, "var share: %s_share;", tile->name);
    for (int64_t i = 0; i < count; i++) {
        gx_print_line(printer, "share.vectors[%" PRId64 "] = bitcast<%s_vector>(%s);", i,
                      tile->name, vectors[i].words);
        gx_print_line(printer, "share.are_kept[%" PRId64 "] = %s;", i, vectors[i].is_kept);
    }
    gx_print_line(printer, "return share;");
    gx_print_close(printer);
}

/* Vector number `number` of those that a thread puts. */
static const char *vector_to_put(gx_arena *arena, const operand_tile *tile, bool is_half,
                                 int64_t number) {
    bool is_unpacked = tile->is_packed && !is_half;
    int64_t own = is_unpacked ? number / 2 : number;
    const char *vector = gx_arena_printf(
        arena, "select(%s_vector(), share.vectors[%" PRId64 "], share.are_kept[%" PRId64 "])",
        tile->name, own, own);
    if (is_unpacked)
        return gx_arena_printf(arena, "unpack_quad(%s.%s)", vector, number % 2 ? "zw" : "xy");
    return is_half && tile->is_right ? gx_arena_printf(arena, "scale_vector(%s, is_scaled)", vector)
                                     : vector;
}

static void write_put(gx_printer *printer, const operand_tile *tile, const gx_wgsl_tiling *tiles) {
    int64_t per_run = tile->length / gx_wgsl_tiling_lanes(tiles);
    gx_print_open(printer, "fn put_%s(thread: i32, share: %s_share%s)", tile->name, tile->name,
                  tile->is_right ? ", is_scaled: bool" : "");
    print_place(printer, tile);
    if (tile->step > tile->lines)
        gx_print_line(printer, "if (line >= %" PRId64 ") { return; }", tile->lines);
    for (int64_t i = 0; i < tile->count * per_run; i++)
        gx_print_line(printer,
                      "put_%s_vector(line, %" PRId64 ", run * %" PRId64 " + %" PRId64 ", %s);",
                      tile->name, i / per_run * tile->step, per_run, i % per_run,
                      vector_to_put(printer->arena, tile, tiles->is_half, i));
    gx_print_close(printer);
}

void gx_wgsl_write_tile_operands(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                 const gx_wgsl_operands *operands) {
    operand_tile sides[] = {{"left", operands->left, writer->kernel->row, tiles->rows},
                            {"right", operands->right, operands->column, tiles->columns, true}};
    for (operand_tile *tile = sides; tile < sides + GX_COUNT(sides); tile++) {
        share_tile(tile, tiles);
        gx_wgsl_runs runs = {writer, operands->depth, tiles->chunk, tile->length};
        write_fetch(&runs, tile, operands->type);
        write_put(writer->printer, tile, tiles);
    }
}
