/* The way of a tile's sums from the registers to the kernel's stores. */
#include "backends/webgpu/wgsl/tiles.h"

#include <inttypes.h>

extern const char gx_source_whole_tile_wgsl[];
extern const char gx_source_sliced_tile_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD
};

/* The quads of a thread's sums. */
static int64_t parts(const gx_wgsl_tiling *tiles) {
    return tiles->block_rows * tiles->block_columns / QUAD;
}

/* Registers have no index that can vary. */
static void write_block_at(gx_printer *printer, const gx_wgsl_tiling *tiles) {
    gx_print_open(printer, "fn block_at(sums: Sums, block: i32) -> Block");
    for (int64_t block = 1; block < parts(tiles) / QUAD; block++)
        gx_print_line(printer, "if (block == %" PRId64 ") { return sums[%" PRId64 "]; }", block,
                      block);
    gx_print_line(printer, "return sums[0];");
    gx_print_close(printer);
}

static void write_partials(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles) {
    gx_printer *printer = writer->printer;
    int64_t at_once = parts(tiles);
    while (at_once * tiles->threads > gx_wgsl_tiling_vectors(tiles))
        at_once /= 2;
    gx_wgsl_define(writer, "ROUND_PARTS", at_once);
    gx_print_open(printer, "fn put_partials(sums: Sums, round: i32, place: i32)");
    for (int64_t first = 0; first < parts(tiles); first += at_once) {
        gx_print_open(printer, "if (round == %" PRId64 ")", first / at_once);
        for (int64_t i = 0; i < at_once; i++)
            gx_print_line(printer,
                          "put_partial(%" PRId64 " * THREADS + place, sums[%" PRId64 "][%" PRId64
                          "]);",
                          i, (first + i) / QUAD, (first + i) % QUAD);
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

void gx_wgsl_write_store_tile(gx_wgsl_writer *writer, const gx_wgsl_tiling *tiles, gx_dtype type) {
    gx_wgsl_note_stores(writer, 2 * parts(tiles));
    if (gx_wgsl_tiling_slices(tiles) == 1) {
        write_block_at(writer->printer, tiles);
        gx_wgsl_write_store_block(writer, type);
        gx_text_append(&writer->text, gx_source_whole_tile_wgsl);
        return;
    }
    gx_wgsl_define_size(writer, "matrix_rows", writer->kernel->row.extent);
    write_partials(writer, tiles);
    gx_wgsl_write_store_sums(writer, type);
    gx_text_append(&writer->text, gx_source_sliced_tile_wgsl);
}
