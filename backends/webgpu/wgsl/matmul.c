/* Matmuls and convolutions: which kernel runs one, and what kernels/matmul.wgsl needs of those that
 * are too small or narrow for the others, or run on a CPU. */
#include "backends/webgpu/wgsl/product.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    QUAD = GX_WGSL_QUAD,
    MOST_LINES = 8, /* rows or columns in a block */
    THREADS = 128,
    SOFTWARE_THREADS = 32,
    MOST_TEAM = 32,
    BUSY_THREADS = 1 << 16, /* that keep a large GPU occupied */
    FEW_ROWS = 512,
    LEAST_GEMV_DEPTH = 64,
    LEAST_TILED = 9,
    SMALL_MATMUL = 1 << 22 /* in products */
};

typedef struct tiling {
    int64_t rows;    /* of a block */
    int64_t columns; /* 4 or 8 */
    int64_t band;
    int64_t team;
    int64_t threads;
    gx_vector_axis depth;
} tiling;

static gx_dtype sum_type(const gx_kernel *kernel) {
    return gx_dtype_is_float(kernel->matmul.operand_type) ? GX_F32 : GX_I32;
}

/* ---- Choosing a tiling ---- */

/* A word of the weights should be read once, not once for each of its elements. */
static size_t depth_lanes_wanted(const gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    size_t narrowest = kernel->matmul.right.reads.narrowest_bits;
    if (writer->target->favours_cpu && !writer->spreads_widely)
        return narrowest < 32 ? 2 : 1;
    if (narrowest <= 8 && gx_dim_is(kernel->row.extent, 1))
        return 16;
    return narrowest < 32 ? 8 : 4;
}

/* The least team that fills the device, while each member still has a few turns. Open sizes count
 * as typical ones, so that they need no further plans. */
static int64_t team_to_fill(const gx_wgsl_writer *writer, const tiling *tiles, int64_t rows) {
    const gx_kernel *kernel = writer->kernel;
    int64_t turns = gx_wgsl_at_most_extent(tiles->depth.group.extent, 1 << 20);
    int64_t columns = 128;
    int64_t batches = 8;
    gx_dim_is_constant(kernel->column.extent, &columns);
    gx_dim_is_constant(kernel->batch.extent, &batches);
    int64_t blocks = gx_min(batches, BUSY_THREADS) * gx_ceil_div(rows, tiles->rows) *
                     gx_ceil_div(gx_min(columns, BUSY_THREADS), tiles->columns);
    int64_t team = 1;
    while (team < MOST_TEAM && team * 4 <= turns && (team < 4 || blocks * team < BUSY_THREADS))
        team *= 2;
    return team;
}

/* The constant factor of a size; its symbols count as typical ones. */
static double typical_size(const gx_dim *size) {
    return size->term_count == 0 ? (double)size->constant : 64.0 * (double)gx_dim_divisor(size);
}

/* On a CPU, compiling a large block takes longer than running a small matmul. */
static void choose_for_cpu(const gx_kernel *kernel, tiling *tiles) {
    double products = typical_size(kernel->batch.extent) * typical_size(kernel->row.extent) *
                      typical_size(kernel->column.extent) *
                      typical_size(kernel->matmul.depth.extent);
    bool is_small = products < SMALL_MATMUL;
    bool is_wide = gx_wgsl_at_most_extent(kernel->column.extent, MOST_LINES) > QUAD;
    tiles->rows = gx_wgsl_at_most_extent(kernel->row.extent, is_small ? 2 : MOST_LINES);
    tiles->columns = is_wide && !is_small ? MOST_LINES : QUAD;
    tiles->band = tiles->team = 1;
    tiles->threads = SOFTWARE_THREADS;
}

static tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    gx_algebra *algebra = writer->algebra;
    tiling tiles = {
        .depth = gx_vector_axis_split(algebra, kernel->matmul.depth, depth_lanes_wanted(writer))};
    if (writer->target->favours_cpu && !writer->spreads_widely) {
        choose_for_cpu(kernel, &tiles);
        return tiles;
    }
    int64_t rows = 0;
    if (!gx_dim_is_constant(kernel->row.extent, &rows))
        rows = gx_dim_is_small(algebra, kernel->row.extent, FEW_ROWS) ? FEW_ROWS / 4 : FEW_ROWS * 8;
    tiles.rows = gx_wgsl_at_most_extent(kernel->row.extent, rows > FEW_ROWS ? MOST_LINES : QUAD);
    tiles.columns = QUAD;
    tiles.band = rows >= 4 * tiles.rows ? 4 : 1;
    tiles.team = writer->spreads_widely ? THREADS : team_to_fill(writer, &tiles, rows);
    tiles.threads = THREADS;
    return tiles;
}

/* ---- What the template calls ---- */

static void print_partials(gx_printer *printer, const tiling *tiles, size_t columns) {
    size_t part = 0;
    for (size_t row = 0; row < (size_t)tiles->rows; row++) {
        for (size_t first = 0; first < (size_t)tiles->columns; first += QUAD) {
            const char *sums[QUAD];
            for (size_t i = 0; i < QUAD; i++)
                sums[i] = first + i < columns
                              ? gx_arena_printf(printer->arena, "sum%zu_%zu", row, first + i)
                              : "0";
            gx_print_line(printer, "partials[%zu * SEATS + seat] = %s;", part++,
                          gx_wgsl_fill(printer->arena, "vec4<Sum>($0, $1, $2, $3)", sums));
        }
    }
}

static void write_multiply(gx_wgsl_writer *writer, const tiling *tiles) {
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_product product = {writer, sum_type(kernel), tiles->depth};
    gx_print_open(writer->printer, "fn multiply(batch: i32, first_row: i32, first_column: i32, "
                                   "member: i32, seat: i32)");
    gx_wgsl_product_bind(&product, kernel->batch.index, "batch");
    gx_wgsl_lines rows = gx_wgsl_product_lines(&product, kernel->row, "first_row", tiles->rows);
    gx_wgsl_lines columns =
        gx_wgsl_product_lines(&product, kernel->column, "first_column", tiles->columns);
    gx_wgsl_product_add(&product, kernel->matmul.left.value, kernel->row, &rows);
    gx_wgsl_product_add(&product, kernel->matmul.right.value, kernel->column, &columns);
    gx_wgsl_product_print(&product, rows.count, columns.count, "member", "TEAM");
    print_partials(writer->printer, tiles, columns.count);
    gx_print_close(writer->printer);
}

static void write_blocks(gx_wgsl_writer *writer, const tiling *tiles) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *across = gx_wgsl_divide_up(writer, kernel->column.extent, tiles->columns);
    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles->rows * tiles->band);
    const gx_dim *factors[] = {kernel->batch.extent, down, across,
                               gx_dim_constant(algebra, tiles->band)};
    gx_wgsl_write_teams(writer, gx_dim_product(algebra, factors, GX_COUNT(factors)), tiles->team,
                        tiles->threads, false);
    gx_wgsl_define_size(writer, "blocks_across", across);
    gx_wgsl_define_size(writer, "bands_down", down);
    gx_wgsl_define_size(writer, "matrix_rows", kernel->row.extent);
    gx_wgsl_define(writer, "BAND", tiles->band);
    gx_wgsl_define(writer, "BLOCK_ROWS", tiles->rows);
    gx_wgsl_define(writer, "BLOCK_QUADS", tiles->columns / QUAD);
    gx_wgsl_define(writer, "SEATS", tiles->team > 1 ? tiles->threads : 1);
    gx_print_line(writer->printer, "alias Sum = %s;", gx_wgsl_type(sum_type(kernel)));
    gx_print_line(writer->printer,
                  "var<%s> partials: array<vec4<Sum>, BLOCK_ROWS * BLOCK_QUADS * SEATS>;",
                  tiles->team > 1 ? "workgroup" : "private");
}

static void note_loops(gx_wgsl_writer *writer, const tiling *tiles) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    int64_t parts = gx_ceil_div(tiles->rows * tiles->columns / QUAD, tiles->team) + 1;
    gx_wgsl_note_loop(writer, kernel->matmul.depth.index,
                      gx_wgsl_divide_up(writer, tiles->depth.group.extent, tiles->team));
    gx_wgsl_note_loop(writer, NULL, gx_dim_constant(algebra, parts * (tiles->team + 2)));
    gx_wgsl_note_stores(writer, parts);
}

static void write_block_matmul(gx_wgsl_writer *writer) {
    tiling tiles = choose_tiling(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " blocks, teams of %" PRId64,
                        tiles.rows, tiles.columns, tiles.team);
    note_loops(writer, &tiles);
    write_blocks(writer, &tiles);
    write_multiply(writer, &tiles);
    gx_wgsl_write_store_sums(writer, sum_type(writer->kernel));
    gx_text_append(&writer->text, gx_source_matmul_wgsl);
}

/* ---- Choosing a kernel ---- */

/* Open sizes count as large. */
static bool reaches(const gx_dim *size, int64_t least) {
    return gx_wgsl_at_most_extent(size, least) == least;
}

static bool suits_gemv(const gx_kernel *kernel) {
    const gx_dim *depth = kernel->matmul.depth.extent;
    return sum_type(kernel) == GX_F32 && gx_dim_is(kernel->batch.extent, 1) &&
           !reaches(kernel->row.extent, GX_WGSL_GEMV_ROWS + 1) && gx_dim_is_constant(depth, NULL) &&
           reaches(depth, LEAST_GEMV_DEPTH);
}

static bool suits_tiles(const gx_kernel *kernel) {
    return reaches(kernel->row.extent, LEAST_TILED) &&
           reaches(kernel->column.extent, LEAST_TILED) &&
           reaches(kernel->matmul.depth.extent, LEAST_TILED);
}

void gx_wgsl_write_matmul(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    bool is_for_gpu = !writer->target->favours_cpu && !writer->spreads_widely;
    gx_wgsl_check_index(writer, kernel->matmul.depth.extent);
    if (kernel->matmul.is_gemv || (is_for_gpu && suits_gemv(kernel)))
        gx_wgsl_write_gemv(writer);
    else if (is_for_gpu && suits_tiles(kernel))
        gx_wgsl_write_tiled_matmul(writer, sum_type(kernel));
    else
        write_block_matmul(writer);
}
