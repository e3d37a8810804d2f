/* The shape of a matmul with few rows, and what kernels/gemv.wgsl needs of it. */
#include "backends/webgpu/wgsl/chunks.h"
#include "backends/webgpu/wgsl/folds.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_gemv_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    THREADS = 256,
    WARP = 32,
    LONGEST_RUN = 32,
    MANY_COLUMNS = 1 << 14,
    FOLDING_BYTES = 20 /* for each thread: a float and a quad */
};

typedef struct gemv_shape {
    int64_t rows;
    int64_t columns; /* of a team */
    int64_t run;
    int64_t team;
    int64_t row_team;
    int64_t threads;
} gemv_shape;

static int64_t chunk_of(const gemv_shape *shape) {
    return shape->team * shape->run;
}

static bool fits(const gx_wgsl_target *target, const gemv_shape *shape) {
    int64_t left_bytes = shape->rows * shape->run * (shape->team + 1) * (int64_t)sizeof(float);
    return left_bytes + FOLDING_BYTES * shape->threads <=
           target->shared_bytes;
}

/* One turn should cover the depth, so that all of a thread's reads are under way at once. */
static gemv_shape choose_shape(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t depth = gx_wgsl_at_most_extent(kernel->matmul.depth.extent, INT32_MAX);
    gemv_shape shape = {.rows = gx_wgsl_at_most_extent(kernel->row.extent, GX_WGSL_GEMV_ROWS),
                        .columns = QUAD,
                        .run = gx_min(2 * gx_wgsl_widest_run(&kernel->matmul.right), LONGEST_RUN),
                        .threads = THREADS};
    if (shape.rows == 1 &&
        gx_wgsl_at_most_extent(kernel->column.extent, MANY_COLUMNS) == MANY_COLUMNS)
        shape.columns *= 2;
    while (shape.run > QUAD && (depth % shape.run != 0 || shape.run * WARP > 2 * depth))
        shape.run /= 2;
    shape.team = gx_min(gx_wgsl_power_of_two(gx_ceil_div(depth, shape.run)), shape.threads);
    shape.row_team = shape.threads / gx_wgsl_power_of_two(shape.rows);
    while (!fits(writer->target, &shape)) {
        if (shape.team > WARP)
            shape.team /= 2;
        else
            shape.run /= 2;
    }
    return shape;
}

static const char *fold_name(gx_wgsl_writer *writer, size_t number) {
    return gx_arena_printf(writer->arena, "fold%zu", number);
}

static void write_compute_folds(gx_wgsl_writer *writer, const gemv_shape *shape) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_folds folds = {kernel->folds, kernel->fold_count, shape->row_team};
    gx_wgsl_write_team_folds(writer, &folds);
    for (size_t i = 0; i < kernel->fold_count; i++)
        gx_print_line(printer, "var<private> %s: f32;", fold_name(writer, i));
    gx_print_open(printer, "fn compute_folds(row: i32, member: i32, thread: i32)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    gx_wgsl_print_team_folds(writer, &folds, (size_t)2 * QUAD);
    for (size_t i = 0; i < kernel->fold_count; i++)
        gx_print_line(printer, "%s = %s;", fold_name(writer, i),
                      gx_print_expr(printer, kernel->folds[i]));
    gx_print_close(printer);
}

static void write_stage_left(gx_wgsl_writer *writer, const gemv_shape *shape) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_expr *left = gx_expr_cast(writer->algebra, GX_F32, kernel->matmul.left.value);
    int64_t chunk = chunk_of(shape);
    gx_wgsl_runs runs = {writer, kernel->matmul.depth, chunk,
                         chunk > QUAD * shape->row_team ? 2 * QUAD : QUAD};
    gx_print_open(printer, "fn stage_left(row: i32, member: i32, turn: i32)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    for (size_t i = 0; i < kernel->fold_count; i++)
        gx_printer_bind(printer, kernel->folds[i], fold_name(writer, i));
    if (chunk < runs.length * shape->row_team)
        gx_print_line(printer, "if (member >= %" PRId64 ") { return; }", chunk / runs.length);
    for (int64_t first = 0; first < chunk / runs.length; first += shape->row_team)
        gx_wgsl_runs_add(&runs, &left, 1, "turn",
                         gx_arena_printf(writer->arena, "(member + %" PRId64 ")", first));
    const char **values = gx_wgsl_runs_print(&runs);
    int64_t quads = runs.length / QUAD;
    for (int64_t i = 0; i < (int64_t)runs.elements.count / QUAD; i++)
        gx_print_line(printer, "put_left_quad(row, member * %" PRId64 " + %" PRId64 ", %s);", quads,
                      i / quads * shape->row_team * quads + i % quads,
                      gx_wgsl_quad_of(writer->arena, values + i * QUAD));
    gx_print_close(printer);
}

/* A run of each column; those that the matrix lacks repeat the first. */
static const char **print_weights(gx_wgsl_writer *writer, const gemv_shape *shape) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_product product = {writer, GX_F32};
    gx_wgsl_lines lines =
        gx_wgsl_product_lines(&product, kernel->column, "first_column", shape->columns);
    const gx_expr *right = gx_expr_cast(algebra, GX_F32, kernel->matmul.right.value);
    const gx_expr *columns[GX_MAX_LANES];
    for (size_t i = 0; i < (size_t)shape->columns; i++)
        columns[i] = gx_expr_at(algebra, right, kernel->column.index,
                                lines.indices[i < lines.count ? i : 0]);
    gx_wgsl_runs runs = {writer, kernel->matmul.depth, chunk_of(shape), shape->run};
    gx_wgsl_runs_add(&runs, columns, (size_t)shape->columns, "turn", "member");
    return gx_wgsl_runs_print(&runs);
}

static void write_add_products(gx_wgsl_writer *writer, const gemv_shape *shape) {
    gx_printer *printer = writer->printer;
    gx_print_open(
        printer,
        "fn add_products(before: Sums, first_column: i32, turn: i32, member: i32) -> Sums");
    const char **weights = print_weights(writer, shape);
    gx_print_line(printer, "var sums = before;");
    for (int64_t quad = 0; quad < shape->run / QUAD; quad++) {
        gx_print_open(printer, "%s", "");
        for (int64_t row = 0; row < shape->rows; row++)
            gx_print_line(printer, "let left%" PRId64 " = left_quads[%" PRId64 "][member];", row,
                          row * shape->run / QUAD + quad);
        for (int64_t column = 0; column < shape->columns; column++)
            gx_print_line(
                printer, "let right%" PRId64 " = %s;", column,
                gx_wgsl_quad_of(writer->arena, weights + column * shape->run + quad * QUAD));
        gx_wgsl_print_block_products(printer, shape->rows, shape->columns / QUAD);
        gx_print_close(printer);
    }
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);
}

static void write_sum_over_team(gx_wgsl_writer *writer, const gemv_shape *shape) {
    gx_printer *printer = writer->printer;
    int64_t parts = shape->rows * shape->columns / QUAD;
    gx_wgsl_write_quad_fold(writer, "team_sum", "total + other", shape->team,
                            gx_dim_constant(writer->algebra, parts));
    gx_print_line(printer, "alias Sums = array<vec4<f32>, %" PRId64 ">;", parts);
    gx_print_open(printer, "fn sum_over_team(sums: Sums, member: i32, thread: i32) -> Sums");
    gx_print_line(printer, "return Sums(");
    for (int64_t part = 0; part < parts; part++)
        gx_print_line(printer, "    team_sum(member, thread, sums[%" PRId64 "]),", part);
    gx_print_line(printer, ");");
    gx_print_close(printer);
    gx_wgsl_note_stores(writer, parts);
}

void gx_wgsl_write_gemv(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    gemv_shape shape = choose_shape(writer);
    writer->shader->variant = gx_arena_printf(writer->arena, "gemv, teams of %" PRId64, shape.team);
    const gx_dim *turns = gx_wgsl_divide_up(writer, kernel->matmul.depth.extent, chunk_of(&shape));
    gx_wgsl_write_teams(writer, gx_wgsl_divide_up(writer, kernel->column.extent, shape.columns),
                        shape.team, shape.threads, false);
    gx_wgsl_define_size(writer, "matrix_rows", kernel->row.extent);
    gx_wgsl_define_size(writer, "turn_count", turns);
    gx_wgsl_define(writer, "ROWS", shape.rows);
    gx_wgsl_define(writer, "ROW_TEAM", shape.row_team);
    gx_wgsl_define(writer, "RUN_QUADS", shape.run / QUAD);
    gx_wgsl_define(writer, "BLOCK_QUADS", shape.columns / QUAD);
    write_compute_folds(writer, &shape);
    write_stage_left(writer, &shape);
    write_add_products(writer, &shape);
    write_sum_over_team(writer, &shape);
    gx_wgsl_write_store_sums(writer, GX_F32);
    gx_text_append(&writer->text, gx_source_gemv_wgsl);
    gx_wgsl_note_loop(writer, kernel->matmul.depth.index,
                      gx_dim_affine(writer->algebra, turns, 1, 1));
}
