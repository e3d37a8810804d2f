/* The shape of a matmul with few rows, and what kernels/gemv.wgsl needs of it. */
#include "backends/webgpu/wgsl/gemv.h"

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

static int64_t chunk_of(const gx_wgsl_gemv *shape) {
    return shape->team * shape->run;
}

static bool fits(const gx_wgsl_target *target, const gx_wgsl_gemv *shape) {
    int64_t left_bytes = shape->rows * shape->run * (shape->team + 1) * (int64_t)sizeof(float);
    return left_bytes + FOLDING_BYTES * shape->threads <= target->shared_bytes;
}

/* One turn should cover the depth, so that all of a thread's reads are under way at once. */
static gx_wgsl_gemv choose_shape(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t depth = gx_wgsl_at_most_extent(kernel->matmul.depth.extent, INT32_MAX);
    gx_wgsl_gemv shape = {.rows = gx_wgsl_at_most_extent(kernel->row.extent, GX_WGSL_GEMV_ROWS),
                          .columns = QUAD,
                          .run = gx_min(2 * gx_wgsl_widest_run(&kernel->matmul.right), LONGEST_RUN),
                          .threads = THREADS};
    if (shape.rows == 1 &&
        gx_wgsl_at_most_extent(kernel->column.extent, MANY_COLUMNS) == MANY_COLUMNS)
        shape.columns *= 2;
    while (shape.run > QUAD && (depth % shape.run != 0 || shape.run * WARP > 2 * depth))
        shape.run /= 2;
    if (gx_wgsl_gemv_coded_run(&kernel->matmul) > 0)
        shape.run = gx_wgsl_gemv_coded_run(&kernel->matmul);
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

/* The left operand's reads start before the folds that it needs. The barrier keeps a driver from
 * putting off those and the weights' until the folds' have arrived. */
static void print_folds(const gx_wgsl_runs *runs, gx_wgsl_folds *folds) {
    gx_wgsl_writer *writer = runs->writer;
    gx_printer *printer = writer->printer;
    gx_wgsl_print_early_reads(printer, runs->elements.items, runs->elements.count);
    if (folds->count > 0)
        gx_print_line(printer, "workgroupBarrier();");
    gx_wgsl_print_team_folds(writer, folds, (size_t)2 * QUAD);
    for (size_t i = 0; i < folds->count; i++)
        gx_print_line(printer, "%s = %s;", fold_name(writer, i),
                      gx_print_expr(printer, folds->items[i]));
}

/* With `folds` it computes those too, so all threads run it. Members to spare repeat the last run.
 */
static void write_staging(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape, const char *name,
                          gx_wgsl_folds *folds) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_expr *left = gx_expr_cast(writer->algebra, GX_F32, kernel->matmul.left.value);
    int64_t chunk = chunk_of(shape);
    gx_wgsl_runs runs = {writer, kernel->matmul.depth, chunk,
                         chunk > QUAD * shape->row_team ? 2 * QUAD : QUAD};
    int64_t count = chunk / runs.length;
    gx_print_open(printer, "fn %s(own_row: i32, member: i32, turn: i32, thread: i32)", name);
    gx_print_line(printer, "let row = min(own_row, matrix_rows() - 1);");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    for (size_t i = 0; !folds && i < kernel->fold_count; i++)
        gx_printer_bind(printer, kernel->folds[i], fold_name(writer, i));
    for (int64_t first = 0; first < count; first += shape->row_team)
        gx_wgsl_runs_add(&runs, &left, 1, "turn",
                         gx_arena_printf(writer->arena, "min(member + %" PRId64 ", %" PRId64 ")",
                                         first, count - 1));
    if (folds)
        print_folds(&runs, folds);
    gx_print_open(printer, "if ((row == own_row) & (member < %" PRId64 "))", count);
    const char **values = gx_wgsl_runs_print(&runs);
    int64_t quads = runs.length / QUAD;
    for (int64_t i = 0; i < (int64_t)runs.elements.count / QUAD; i++)
        gx_print_line(printer, "put_left_quad(row, member * %" PRId64 " + %" PRId64 ", %s);", quads,
                      i / quads * shape->row_team * quads + i % quads,
                      gx_wgsl_quad_of(writer->arena, values + i * QUAD));
    gx_print_close(printer);
    gx_print_close(printer);
}

static void write_left(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape, bool has_one_turn) {
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_folds folds = {kernel->folds, kernel->fold_count, shape->row_team};
    gx_wgsl_write_team_folds(writer, &folds);
    for (size_t i = 0; i < kernel->fold_count; i++)
        gx_print_line(writer->printer, "var<private> %s: f32;", fold_name(writer, i));
    write_staging(writer, shape, "stage_first", &folds);
    if (has_one_turn)
        gx_print_line(writer->printer,
                      "fn stage_next(own_row: i32, member: i32, turn: i32, thread: i32) {}");
    else
        write_staging(writer, shape, "stage_next", NULL);
}

static void write_sum_over_team(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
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
    gx_wgsl_gemv shape = choose_shape(writer);
    writer->shader->variant = gx_arena_printf(
        writer->arena, "gemv%s, teams of %" PRId64,
        gx_wgsl_gemv_coded_run(&kernel->matmul) == shape.run ? " of codes" : "", shape.team);
    const gx_dim *turns = gx_wgsl_divide_up(writer, kernel->matmul.depth.extent, chunk_of(&shape));
    gx_wgsl_write_teams(writer, gx_wgsl_divide_up(writer, kernel->column.extent, shape.columns),
                        shape.team, shape.threads, false);
    gx_wgsl_define_size(writer, "matrix_rows", kernel->row.extent);
    gx_wgsl_define_size(writer, "turn_count", turns);
    gx_wgsl_define(writer, "ROWS", shape.rows);
    gx_wgsl_define(writer, "ROW_TEAM", shape.row_team);
    gx_wgsl_define(writer, "RUN_QUADS", shape.run / QUAD);
    gx_wgsl_define(writer, "BLOCK_QUADS", shape.columns / QUAD);
    write_left(writer, &shape, gx_dim_is(turns, 1));
    gx_wgsl_write_gemv_products(writer, &shape);
    write_sum_over_team(writer, &shape);
    gx_wgsl_write_store_sums(writer, GX_F32);
    gx_text_append(&writer->text, gx_source_gemv_wgsl);
    gx_wgsl_note_loop(writer, kernel->matmul.depth.index,
                      gx_dim_affine(writer->algebra, turns, 1, 1));
}
