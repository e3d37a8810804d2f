/* Kernels in which a team of threads shares each row: folds, scans, sorts, recurrences and greedy
 * choices. */
#include "backends/webgpu/wgsl/folds.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    WARP = 32,
    USUAL_THREADS = 256,
    SOFTWARE_THREADS = 32,
    SOFTWARE_SOLO_LENGTH = 4096, /* on a CPU, barriers cost more than a row this long */
    LONG_SHARE = 16              /* items for one thread that call for a larger team */
};

void gx_wgsl_write_teams(gx_wgsl_writer *writer, const gx_dim *rows, int64_t size, int64_t threads,
                         bool rows_are_adjacent) {
    gx_wgsl_set_grid(writer, threads, rows, threads / size);
    gx_wgsl_define(writer, "TEAM", size);
    gx_wgsl_define_size(writer, "row_count", rows);
    gx_print_line(writer->printer, "const ROWS_ARE_ADJACENT = %s;",
                  rows_are_adjacent ? "true" : "false");
    gx_text_append(&writer->text, gx_source_team_wgsl);
}

/* The team that gives each member about `share` of `length` items. An open length has few
 * classes, since each needs a plan of its own. */
static int64_t team_for(gx_wgsl_writer *writer, const gx_dim *length, int64_t share) {
    gx_algebra *algebra = writer->algebra;
    int64_t most = writer->target->max_threads;
    if (writer->spreads_widely)
        return most;
    if (writer->target->favours_cpu)
        return gx_dim_is_small(algebra, length, SOFTWARE_SOLO_LENGTH) ? 1 : SOFTWARE_THREADS;
    if (gx_dim_is_large(algebra, length, USUAL_THREADS * share * (share > 1 ? LONG_SHARE : 1)))
        return most;
    int64_t items = 0;
    if (!gx_dim_is_constant(length, &items))
        return gx_dim_is_small(algebra, length, (int64_t)WARP * LONG_SHARE) ? WARP : USUAL_THREADS;
    int64_t size = 1;
    while (size < USUAL_THREADS && size * share < items)
        size *= 2;
    return size;
}

/* Returns the size of the teams. */
static int64_t start_teams(gx_wgsl_writer *writer, const gx_dim *length, int64_t share) {
    const gx_kernel *kernel = writer->kernel;
    const gx_wgsl_target *target = writer->target;
    int64_t size = team_for(writer, length, share);
    int64_t threads = gx_max(size, target->favours_cpu ? SOFTWARE_THREADS : USUAL_THREADS / 2);
    bool is_across = gx_wgsl_works_across_rows(writer);
    if (is_across) {
        threads = size > USUAL_THREADS ? target->max_threads : USUAL_THREADS;
        size = gx_min(size, threads / WARP);
    }
    writer->shader->variant = gx_arena_printf(writer->arena, "teams of %" PRId64, size);
    gx_wgsl_write_teams(writer, kernel->row.extent, size, threads, is_across);
    return size;
}

/* ---- Folds along rows ---- */

static void print_row_stores(gx_wgsl_writer *writer, const gx_wgsl_folds *folds,
                             size_t most_lanes) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    if (kernel->rowwise.stores.count > 0) {
        gx_vector_axis single = gx_vector_axis_split(writer->algebra, kernel->row, 1);
        gx_print_open(printer, "if (is_stored & (member == 0))");
        gx_print_stores(printer, &single, kernel->rowwise.stores);
        gx_print_close(printer);
    }
    if (kernel->stores.count > 0) {
        gx_print_open(printer, "if (is_stored)");
        gx_wgsl_print_team_stores(writer, folds, most_lanes);
        gx_print_close(printer);
    }
}

static const gx_dim *longest_loop(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *length = kernel->column.extent;
    for (size_t i = 0; i < kernel->fold_count; i++)
        length = gx_dim_max(writer->algebra, length,
                            gx_wgsl_bound(writer, kernel->folds[i]->axis.extent));
    return length;
}

void gx_wgsl_write_row(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    size_t most_lanes = writer->spreads_widely ? 8 : gx_wgsl_lanes_wanted(writer, kernel->stores);
    int64_t team = start_teams(writer, longest_loop(writer), 8);
    gx_wgsl_folds folds = {kernel->folds, kernel->fold_count, team};
    gx_wgsl_write_team_folds(writer, &folds);

    gx_print_open(printer, "fn run_row(row: i32, member: i32, thread: i32, is_stored: bool)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    gx_wgsl_print_team_folds(writer, &folds, most_lanes);
    print_row_stores(writer, &folds, most_lanes);
    gx_print_close(printer);
}

/* ---- Functions that the templates call ---- */

static void open_function(gx_wgsl_writer *writer, const char *signature) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer, "fn %s", signature);
    gx_printer_bind_index(printer, writer->kernel->row.index, "row");
    gx_printer_bind_index(printer, writer->kernel->column.index, "column");
}

/* Ends a function by returning `pattern` with `expr` in place of $0. */
static void close_with_value(gx_wgsl_writer *writer, const char *pattern, const gx_expr *expr) {
    const char *value = gx_print_expr(writer->printer, expr);
    gx_print_line(writer->printer, "return %s;", gx_wgsl_fill(writer->arena, pattern, &value));
    gx_print_close(writer->printer);
}

static void close_with_stores(gx_wgsl_writer *writer) {
    gx_vector_axis single = gx_vector_axis_split(writer->algebra, writer->kernel->column, 1);
    gx_print_stores(writer->printer, &single, writer->kernel->stores);
    gx_print_close(writer->printer);
}

static void write_store_of_argument(gx_wgsl_writer *writer, gx_dtype type) {
    open_function(writer,
                  gx_arena_printf(writer->arena, "store_at(row: i32, column: i32, argument: %s)",
                                  gx_wgsl_type(type)));
    gx_printer_bind(writer->printer, gx_expr_argument(writer->algebra, type, 0), "argument");
    close_with_stores(writer);
    gx_wgsl_define_size(writer, "column_count", writer->kernel->column.extent);
}

void gx_wgsl_write_scan(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_dtype type = kernel->scan.value->type;
    int64_t team = start_teams(writer, kernel->column.extent, 16);
    const gx_dim *trips = gx_wgsl_shared_trips(writer, kernel->column.extent, team);
    gx_wgsl_note_loop(writer, kernel->column.index,
                      gx_dim_affine(writer->algebra, trips, team > 1 ? 2 : 1, 0));
    gx_wgsl_note_loop(writer, NULL, gx_dim_constant(writer->algebra, team));

    gx_print_line(printer, "alias Value = %s;", gx_wgsl_type(type));
    open_function(writer, "identity() -> Value");
    close_with_value(writer, "$0", gx_expr_identity(writer->algebra, kernel->scan.fold, type));
    gx_print_line(printer, "fn fold(total: Value, next: Value) -> Value { return %s; }",
                  gx_spell_fold(printer, kernel->scan.fold, type, "total", "next"));
    open_function(writer, "value_at(row: i32, column: i32) -> Value");
    close_with_value(writer, "$0", kernel->scan.value);
    write_store_of_argument(writer, type);
    gx_text_append(&writer->text, gx_source_scan_wgsl);
}

/* A pair of words whose unsigned order is that of the values. */
static const char *sort_key(gx_dtype type) {
    if (gx_dtype_is_float(type))
        return "wide(order_f32($0), 0u)";
    if (gx_dtype_bits(type) == 64)
        return gx_dtype_is_signed(type) ? "flip_sign($0)" : "$0";
    return gx_dtype_is_signed(type) ? "flip_sign(wide_from_i32($0))" : "wide(u32($0), 0u)";
}

static void note_sort_loops(gx_wgsl_writer *writer, int64_t team) {
    const gx_kernel *kernel = writer->kernel;
    if (writer->target->loop_limit == 0)
        return;
    int64_t levels = 9;
    while (!gx_dim_at_most(writer->algebra, kernel->column.extent, (int64_t)1 << levels))
        levels += 3;
    int64_t passes = levels * (levels + 1) / 2 + 2;
    const gx_dim *pairs = gx_wgsl_shared_trips(writer, kernel->column.extent, team);
    gx_wgsl_note_loop(writer, kernel->column.index,
                      gx_dim_affine(writer->algebra, pairs, passes, 2 * passes));
}

void gx_wgsl_write_sort(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    const gx_store *store = &kernel->stores.items[0];
    gx_dtype stored = kernel->slots[store->slot].buffer->type;
    note_sort_loops(writer, start_teams(writer, kernel->column.extent, 2));

    open_function(writer, "key_at(row: i32, column: i32) -> wide");
    close_with_value(writer,
                     gx_arena_printf(writer->arena, "%s%s", kernel->sort.descending ? "~" : "",
                                     sort_key(kernel->sort.value->type)),
                     kernel->sort.value);
    open_function(writer, "stored_column(row: i32, column: i32) -> i32");
    const gx_expr *column = gx_expr_read(writer->algebra, stored, store->slot, store->offset);
    close_with_value(writer, "$0", gx_expr_cast(writer->algebra, GX_I32, column));
    write_store_of_argument(writer, GX_I64);
    gx_text_append(&writer->text, gx_source_sort_wgsl);
}

void gx_wgsl_write_recurrence(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t team = start_teams(writer, kernel->column.extent, 1);
    const gx_dim *share = gx_wgsl_divide_up(writer, kernel->column.extent, team);
    gx_wgsl_note_loop(writer, NULL,
                      gx_dim_affine(writer->algebra, kernel->recurrence.step.extent, 2, 0));
    const gx_dim *trips = gx_dim_mul(writer->algebra, kernel->recurrence.step.extent, share);
    gx_wgsl_note_loop(writer, kernel->column.index, trips);
    gx_wgsl_note_loop(writer, kernel->recurrence.step.index, trips);

    open_function(writer, "store_at(row: i32, time: i32, column: i32)");
    gx_printer_bind_index(writer->printer, kernel->recurrence.step.index, "time");
    close_with_stores(writer);
    gx_wgsl_define_size(writer, "column_count", kernel->column.extent);
    gx_wgsl_define_size(writer, "step_count", kernel->recurrence.step.extent);
    gx_text_append(&writer->text, gx_source_recurrence_wgsl);
}

void gx_wgsl_write_greedy(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_store *store = &kernel->stores.items[0];
    const gx_dim *length = kernel->column.extent;
    int64_t threads = writer->target->favours_cpu && !writer->spreads_widely
                          ? USUAL_THREADS
                          : writer->target->max_threads;
    writer->shader->variant = gx_arena_printf(writer->arena, "teams of %" PRId64, threads);
    gx_wgsl_set_grid(writer, threads, kernel->row.extent, 1);
    const gx_dim *each = gx_wgsl_divide_up(writer, length, 2 * threads / WARP);
    gx_wgsl_note_loop(writer, NULL,
                      gx_dim_mul(algebra, gx_wgsl_divide_up(writer, length, WARP),
                                 gx_dim_affine(algebra, each, 1, 2 * (int64_t)WARP)));

    open_function(writer, "limit_of(row: i32) -> i32");
    close_with_value(writer, "$0", kernel->greedy.limit);
    open_function(writer, "is_candidate(row: i32, column: i32) -> bool");
    close_with_value(writer, "$0", kernel->greedy.is_candidate);
    open_function(writer, "conflicts(row: i32, column: i32, earlier: i32) -> bool");
    gx_printer_bind_index(writer->printer, kernel->greedy.earlier.index, "earlier");
    close_with_value(writer, "$0", kernel->greedy.conflict);
    open_function(writer, "stored_column(row: i32, column: i32) -> i32");
    close_with_value(writer, "$0", gx_expr_read(algebra, GX_I32, store->slot, store->offset));
    write_store_of_argument(writer, GX_I32);
    gx_text_append(&writer->text, gx_source_greedy_wgsl);
}
