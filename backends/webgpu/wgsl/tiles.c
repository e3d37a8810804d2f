/* The products of a tile: a thread's inner loop, unrolled over a chunk. */
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiles_wgsl[];
extern const char gx_source_half_tiles_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    WORDS = 4, /* in a vector */
    GREATEST_SCALE = 64
};

int64_t gx_wgsl_tiling_lanes(const gx_wgsl_tiling *tiles) {
    return tiles->is_half ? GX_WGSL_HALVES : QUAD;
}

int64_t gx_wgsl_tiling_slices(const gx_wgsl_tiling *tiles) {
    return tiles->threads * tiles->block_rows * tiles->block_columns /
           (tiles->rows * tiles->columns);
}

int64_t gx_wgsl_tiling_vectors(const gx_wgsl_tiling *tiles) {
    return tiles->chunk / gx_wgsl_tiling_lanes(tiles) * (tiles->rows + tiles->columns + QUAD);
}

static int64_t steps(const gx_wgsl_tiling *tiles) {
    return tiles->chunk / (gx_wgsl_tiling_lanes(tiles) * gx_wgsl_tiling_slices(tiles));
}

int64_t gx_wgsl_tiling_bytes(const gx_wgsl_tiling *tiles) {
    return (gx_wgsl_tiling_vectors(tiles) + steps(tiles)) * GX_WGSL_WIDEST_ACCESS;
}

static const char *numeral(gx_printer *printer, int64_t value) {
    return gx_arena_printf(printer->arena, "%" PRId64, value);
}

/* Declares `left<row>` and `right<column>` from a thread's vectors of one step, by a pattern for
 * each side in which $0 is the vector. */
static void print_lines(gx_printer *printer, const gx_wgsl_tiling *tiles, const char *step,
                        const char *left, const char *right) {
    for (int64_t i = 0; i < tiles->block_rows + tiles->block_columns; i++) {
        bool is_column = i >= tiles->block_rows;
        int64_t line = is_column ? i - tiles->block_rows : i;
        const char *side = is_column ? "right" : "left";
        const char *vector =
            gx_arena_printf(printer->arena, "tiles[%s].lines[%" PRId64 "][%s + %" PRId64 " * %s]",
                            step, line % QUAD, side, line / QUAD, is_column ? "ACROSS" : "DOWN");
        gx_print_line(printer, "let %s%" PRId64 " = %s;", side, line,
                      gx_wgsl_fill(printer->arena, is_column ? right : left, &vector));
    }
}

/* A statement for each quad of a thread's sums, in which $0 is that quad, $1 its row, and $2 to $5
 * its columns. */
static void print_for_quads(gx_printer *printer, const gx_wgsl_tiling *tiles, const char *pattern) {
    int64_t quads = tiles->block_columns / QUAD;
    for (int64_t quad = 0; quad < quads; quad++) {
        for (int64_t row = 0; row < tiles->block_rows; row++) {
            const char *arguments[2 + QUAD] = {
                gx_arena_printf(printer->arena, "sums[%" PRId64 "][%" PRId64 "]",
                                row / QUAD * quads + quad, row % QUAD),
                numeral(printer, row)};
            for (int64_t i = 0; i < QUAD; i++)
                arguments[2 + i] = numeral(printer, quad * QUAD + i);
            gx_print_line(printer, "%s", gx_wgsl_fill(printer->arena, pattern, arguments));
        }
    }
}

static void print_products(gx_printer *printer, const gx_wgsl_tiling *tiles, size_t lanes) {
    for (size_t lane = 0; lane < lanes; lane++) {
        char name = "xyzw"[lane];
        print_for_quads(printer, tiles,
                        gx_arena_printf(printer->arena,
                                        "$0 += left$1.%c * "
                                        "vec4(right$2.%c, right$3.%c, right$4.%c, right$5.%c);",
                                        name, name, name, name, name));
    }
}

static void print_full_step(gx_printer *printer, const gx_wgsl_tiling *tiles, int64_t step) {
    print_lines(printer, tiles, numeral(printer, step), "$0", "$0.yxwz");
    print_products(printer, tiles, QUAD);
}

/* ---- Float16 ---- */

/* `pair<row>_<column>` has the sums of the even and of the odd terms. */
static void print_half_step(gx_printer *printer, const gx_wgsl_tiling *tiles, int64_t step) {
    print_lines(printer, tiles, numeral(printer, step), "pairs_of($0)", "pairs_of($0.yxwz)");
    for (int64_t column = 0; column < tiles->block_columns; column++) {
        for (int64_t word = 0; word < WORDS; word++) {
            for (int64_t row = 0; row < tiles->block_rows; row++) {
                const char *arguments[] = {numeral(printer, row), numeral(printer, column),
                                           numeral(printer, word)};
                gx_print_line(printer, "%s",
                              gx_wgsl_fill(printer->arena,
                                           "pair$0_$1 = fma(left$0[$2], right$1[$2], pair$0_$1);",
                                           arguments));
            }
        }
    }
}

static void write_add_products(gx_printer *printer, const gx_wgsl_tiling *tiles) {
    gx_print_open(printer, "fn add_products(before: Sums, left: i32, right: i32) -> Sums");
    gx_print_line(printer, "var sums = before;");
    for (int64_t i = 0; tiles->is_half && i < tiles->block_rows * tiles->block_columns; i++)
        gx_print_line(printer, "var pair%" PRId64 "_%" PRId64 " = vec2<f16>();",
                      i / tiles->block_columns, i % tiles->block_columns);
    for (int64_t step = 0; step < steps(tiles); step++) {
        gx_print_open(printer, "%s", "");
        (tiles->is_half ? print_half_step : print_full_step)(printer, tiles, step);
        gx_print_close(printer);
    }
    if (tiles->is_half)
        print_for_quads(printer, tiles,
                        "$0 += join_pairs(pair$1_$2, pair$1_$3, pair$1_$4, pair$1_$5);");
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);
}

/* Each term may underflow, so the errors grow with the root of the depth. */
static int64_t scale_for(const gx_dim *depth) {
    int64_t terms = gx_wgsl_at_most_extent(depth, (int64_t)GREATEST_SCALE * GREATEST_SCALE);
    int64_t scale = 1;
    while (4 * scale * scale < terms)
        scale *= 2;
    return scale;
}

static void write_half_functions(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                 const gx_dim *depth) {
    gx_printer *printer = writer->printer;
    writer->has_halves = true;
    gx_print_line(printer, "const SCALE = %" PRId64 ".0;", scale_for(depth));
    gx_print_open(printer, "fn add_word(before: Sums, left: i32, right: i32, step: i32, word: i32)"
                           " -> Sums");
    gx_print_line(printer, "var sums = before;");
    print_lines(printer, tiles, "step", "unpack2x16float($0[word])",
                "unpack2x16float($0[word ^ 1])");
    print_products(printer, tiles, 2);
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);

    gx_print_open(printer, "fn unscale(scaled: Sums) -> Sums");
    gx_print_line(printer, "var sums = scaled;");
    print_for_quads(printer, tiles, "$0 *= 1.0 / SCALE;");
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);

    gx_print_open(printer, "fn total_of(sums: Sums) -> vec4<f32>");
    gx_print_line(printer, "var total = vec4<f32>();");
    print_for_quads(printer, tiles, "total += $0;");
    gx_print_line(printer, "return total;");
    gx_print_close(printer);
    gx_print_line(printer, "fn uniform_flag(flag: i32, thread: i32) -> i32 { return %s; }",
                  writer->target->checks_uniformity ? "broadcast_range(vec2(flag), thread).x"
                                                    : "flag");
    gx_text_append(&writer->text, gx_source_half_tiles_wgsl);
}

const gx_dim *gx_wgsl_write_tiles(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles,
                                  const gx_wgsl_operands *operands) {
    gx_printer *printer = writer->printer;
    const gx_dim *turns = gx_wgsl_divide_up(writer, operands->depth.extent, tiles->chunk);
    gx_wgsl_define_size(writer, "turn_count", turns);
    gx_wgsl_define(writer, "TILE_ROWS", tiles->rows);
    gx_wgsl_define(writer, "TILE_COLUMNS", tiles->columns);
    gx_wgsl_define(writer, "CHUNK", tiles->chunk);
    gx_wgsl_define(writer, "STEPS", steps(tiles));
    gx_wgsl_define(writer, "DOWN", tiles->rows / tiles->block_rows);
    gx_wgsl_define(writer, "ACROSS", tiles->columns / tiles->block_columns);
    gx_wgsl_define(writer, "BLOCKS_DOWN", tiles->block_rows / QUAD);
    gx_wgsl_define(writer, "BLOCKS_ACROSS", tiles->block_columns / QUAD);
    gx_print_line(printer, "alias Sum = %s;", gx_wgsl_type(operands->type));
    gx_print_line(printer, "alias Word = %s;", tiles->is_half ? "u32" : "Sum");
    gx_wgsl_write_tile_operands(writer, tiles, operands);

    write_add_products(printer, tiles);
    gx_text_append(&writer->text, gx_source_tiles_wgsl);
    if (!tiles->is_half)
        return gx_dim_affine(writer->algebra, turns, 1, 1);
    write_half_functions(writer, tiles, operands->depth.extent);
    return gx_dim_affine(writer->algebra, turns, WORDS * steps(tiles) + 3, 2);
}
