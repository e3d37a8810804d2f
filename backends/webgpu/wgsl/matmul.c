/* Matmuls and convolutions: see kernels/matmul.wgsl. The inner loop is printed unrolled, because
 * wgpu adds a counter to every loop, which keeps drivers from unrolling it. */
#include "backends/webgpu/wgsl/writer.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    QUAD = 4,
    MOST_LINES = 8, /* rows or columns in a block */
    THREADS = 128,
    SOFTWARE_THREADS = 32,
    MOST_TEAM = 32,
    BUSY_THREADS = 1 << 16, /* that keep a large GPU occupied */
    FEW_ROWS = 512
};

typedef struct tiling {
    int64_t rows;    /* of a block */
    int64_t columns; /* 4 or 8 */
    int64_t band;
    int64_t team;
    int64_t threads;
    gx_lanes depth;
} tiling;

/* What one turn of the inner loop reads: each lane of each row, then of each column. */
typedef struct inner_loop {
    gx_wgsl_writer *writer;
    gx_lanes depth;
    GX_ARRAY(const gx_expr *) elements;
    gx_table outer_indices; /* the variables that are bound before the loop */
} inner_loop;

static gx_dtype sum_type(const gx_kernel *kernel) {
    return gx_dtype_is_float(kernel->matmul.operand_type) ? GX_F32 : GX_I32;
}

/* `wanted`, or less where the extent is a smaller constant. */
static int64_t at_most_extent(const gx_dim *extent, int64_t wanted) {
    int64_t value = 0;
    return gx_dim_is_constant(extent, &value) ? gx_max(gx_min(value, wanted), 1) : wanted;
}

/* ---- Choosing a tiling ---- */

/* A word of the narrowest operand should be read once, not once for each of its elements. */
static size_t depth_lanes_wanted(const gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    size_t narrowest = 32;
    for (size_t i = 0; i < kernel->slot_count; i++) {
        size_t bits = gx_dtype_bits(kernel->slots[i].buffer->type);
        if (!kernel->slots[i].is_written && bits < narrowest)
            narrowest = bits;
    }
    if (writer->target->favours_cpu && !writer->spreads_widely)
        return narrowest < 32 ? 2 : 1;
    return narrowest < 32 ? 8 : 4;
}

/* The least team that fills the device, while each member still has a few turns. Open sizes count
 * as typical ones, so that they need no further plans. */
static int64_t team_to_fill(const gx_wgsl_writer *writer, const tiling *tiles, int64_t rows) {
    const gx_kernel *kernel = writer->kernel;
    int64_t turns = at_most_extent(tiles->depth.group.extent, 1 << 20);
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

static tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    gx_algebra *algebra = writer->algebra;
    tiling tiles = {.depth =
                        gx_lanes_split(algebra, kernel->matmul.depth, depth_lanes_wanted(writer))};
    if (writer->target->favours_cpu && !writer->spreads_widely) {
        tiles.rows = at_most_extent(kernel->row.extent, MOST_LINES);
        tiles.columns =
            at_most_extent(kernel->column.extent, MOST_LINES) > QUAD ? MOST_LINES : QUAD;
        tiles.band = tiles.team = 1;
        tiles.threads = SOFTWARE_THREADS;
        return tiles;
    }
    int64_t rows = 0;
    if (!gx_dim_is_constant(kernel->row.extent, &rows))
        rows = gx_dim_at_most(algebra, kernel->row.extent, FEW_ROWS) ? FEW_ROWS / 4 : FEW_ROWS * 8;
    tiles.rows = at_most_extent(kernel->row.extent, rows > FEW_ROWS ? MOST_LINES : QUAD);
    tiles.columns = QUAD;
    tiles.band = rows >= 4 * tiles.rows ? 4 : 1;
    tiles.team = writer->spreads_widely ? THREADS : team_to_fill(writer, &tiles, rows);
    tiles.threads = THREADS;
    return tiles;
}

/* ---- The inner loop ---- */

static void bind_outer(inner_loop *loop, const gx_dim *index, const char *name) {
    gx_printer_bind_index(loop->writer->printer, index, name);
    gx_table_put_by_address(&loop->outer_indices, loop->writer->arena, index, loop);
}

static void add_line(inner_loop *loop, const gx_expr *line) {
    gx_wgsl_writer *writer = loop->writer;
    line = gx_expr_cast(writer->algebra, sum_type(writer->kernel), line);
    for (size_t lane = 0; lane < loop->depth.count; lane++)
        GX_PUSH(writer->arena, loop->elements,
                gx_lanes_expr(writer->algebra, &loop->depth, line, lane));
}

/* Lines past the edge repeat the last ones, so no read needs a test. Each run of lanes gets a
 * variable of its own, and the printer merges reads along whichever axis is dense. */
static size_t add_lines(inner_loop *loop, const gx_expr *operand, gx_axis axis, const char *first,
                        int64_t wanted) {
    gx_printer *printer = loop->writer->printer;
    size_t count = (size_t)at_most_extent(axis.extent, wanted);
    for (size_t done = 0; done < count;) {
        gx_lanes lanes = gx_lanes_split(printer->algebra, axis, QUAD);
        if (lanes.count == 1)
            lanes.group = gx_axis_new(printer->algebra, axis.extent);
        const char *group =
            gx_arena_printf(printer->arena, "min(quotient(%s + %zu, %zu), %s - 1)", first, done,
                            lanes.count, gx_print_dim(printer, lanes.group.extent));
        bind_outer(loop, lanes.group.index, gx_print_constant(printer, GX_NONE, group));
        for (size_t lane = 0; lane < lanes.count; lane++, done++)
            add_line(loop, gx_lanes_expr(printer->algebra, &lanes, operand, lane));
    }
    return count;
}

/* Prints the quotients and remainders in `dim` that the loop does not change, which not every
 * driver would move out of it. Returns whether that is so of all of `dim`. */
static bool hoist_atoms(inner_loop *loop, const gx_dim *dim) {
    bool is_invariant = true;
    for (const gx_term *term = dim->terms; term < dim->terms + dim->term_count; term++) {
        for (size_t i = 0; i < term->factor_count; i++) {
            const gx_atom *atom = term->factors[i];
            const gx_dim *whole = gx_atom_dim(atom);
            bool is_ready = whole->is_size || gx_table_get_by_address(&loop->outer_indices, whole);
            if (!is_ready && atom->kind != GX_ATOM_AXIS && atom->kind != GX_ATOM_DATA)
                is_ready = hoist_atoms(loop, atom->left) && hoist_atoms(loop, atom->right);
            if (is_ready)
                gx_print_dim(loop->writer->printer, whole);
            is_invariant &= is_ready;
        }
    }
    return is_invariant;
}

static void hoist_from(void *context, const gx_expr *expr) {
    if (expr->op == GX_EXPR_READ || expr->op == GX_EXPR_NOT_NEGATIVE)
        hoist_atoms(context, expr->dim);
}

static void print_products(inner_loop *loop, size_t rows, size_t columns) {
    gx_printer *printer = loop->writer->printer;
    size_t lanes = loop->depth.count;
    const char **values = GX_NEW_ARRAY(printer->arena, const char *, loop->elements.count);
    gx_print_exprs(printer, loop->elements.items, loop->elements.count, values);
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = 0; column < columns; column++) {
            gx_text terms = {.arena = printer->arena};
            for (size_t lane = 0; lane < lanes; lane++)
                gx_text_printf(&terms, " + %s * %s", values[row * lanes + lane],
                               values[(rows + column) * lanes + lane]);
            gx_print_line(printer, "sum%zu_%zu = sum%zu_%zu%s;", row, column, row, column,
                          terms.bytes);
        }
    }
}

static void print_partials(gx_printer *printer, const tiling *tiles) {
    size_t part = 0;
    for (size_t row = 0; row < (size_t)tiles->rows; row++)
        for (size_t first = 0; first < (size_t)tiles->columns; first += QUAD)
            gx_print_line(printer,
                          "partials[%zu * SEATS + seat] = vec4(sum%zu_%zu, sum%zu_%zu, sum%zu_%zu, "
                          "sum%zu_%zu);",
                          part++, row, first, row, first + 1, row, first + 2, row, first + 3);
}

static void write_multiply(gx_wgsl_writer *writer, const tiling *tiles) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    inner_loop loop = {writer, tiles->depth};
    gx_print_open(printer, "fn multiply(batch: i32, first_row: i32, first_column: i32, "
                           "member: i32, seat: i32)");
    bind_outer(&loop, kernel->batch.index, "batch");
    size_t rows = add_lines(&loop, kernel->matmul.left, kernel->row, "first_row", tiles->rows);
    size_t columns =
        add_lines(&loop, kernel->matmul.right, kernel->column, "first_column", tiles->columns);
    for (size_t i = 0; i < loop.elements.count; i++)
        gx_expr_visit(writer->algebra, loop.elements.items[i], hoist_from, &loop);
    for (int64_t i = 0; i < tiles->rows * tiles->columns; i++)
        gx_print_line(printer, "var sum%" PRId64 "_%" PRId64 " = Sum(0);", i / tiles->columns,
                      i % tiles->columns);

    gx_print_open(printer, "for (var turn = member; turn < %s; turn += TEAM)",
                  gx_print_dim(printer, tiles->depth.group.extent));
    gx_printer_bind_index(printer, tiles->depth.group.index, "turn");
    print_products(&loop, rows, columns);
    gx_print_close(printer);
    print_partials(printer, tiles);
    gx_print_close(printer);
}

/* ---- The rest of what the template needs ---- */

static void write_store_sums(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_lanes lanes = gx_lanes_split(writer->algebra, kernel->column, QUAD);
    gx_print_open(printer, "fn store_sums(batch: i32, row: i32, column: i32, sums: vec4<Sum>)");
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    gx_print_open(printer, "for (var lane = 0; lane < min(4, %s - column); lane += %zu)",
                  gx_print_dim(printer, kernel->column.extent), lanes.count);
    gx_print_line(printer, "let group = quotient(column + lane, %zu);", lanes.count);
    gx_printer_bind_index(printer, lanes.group.index, "group");
    for (size_t lane = 0; lane < lanes.count; lane++) {
        const char *sum = lanes.count == QUAD
                              ? gx_arena_printf(writer->arena, "sums[%zu]", lane)
                              : gx_arena_printf(writer->arena, "sums[lane + %zu]", lane);
        gx_printer_bind(printer, gx_expr_argument(writer->algebra, sum_type(kernel), lane),
                        gx_print_constant(printer, sum_type(kernel), sum));
    }
    gx_print_stores(printer, &lanes, kernel->stores);
    gx_print_close(printer);
    gx_print_close(printer);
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
    gx_wgsl_note_loop(writer, kernel->row.index, gx_dim_constant(algebra, parts * QUAD));
    gx_wgsl_note_loop(writer, kernel->column.index, gx_dim_constant(algebra, parts * QUAD));
}

void gx_wgsl_write_matmul(gx_wgsl_writer *writer) {
    gx_wgsl_check_index(writer, writer->kernel->matmul.depth.extent);
    tiling tiles = choose_tiling(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " blocks, teams of %" PRId64,
                        tiles.rows, tiles.columns, tiles.team);
    note_loops(writer, &tiles);
    write_blocks(writer, &tiles);
    write_multiply(writer, &tiles);
    write_store_sums(writer);
    gx_text_append(&writer->text, gx_source_matmul_wgsl);
}
