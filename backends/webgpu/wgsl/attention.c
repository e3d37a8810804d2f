/* Which kernel runs attention, what they all need, and what kernels/attention.wgsl needs on a CPU.
 */
#include "backends/webgpu/wgsl/attention.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_softmax_wgsl[];

enum {
    MOST_DECODE_QUERIES = 16,
    THREADS = 128,
    SOFTWARE_THREADS = 16
};

/* Lanes that have no line of their own repeat the first. */
static void close_with_quad(gx_printer *printer, const gx_expr *const *lanes, size_t count) {
    const char *values[GX_WGSL_QUAD];
    gx_print_exprs(printer, lanes, count, values);
    for (size_t i = count; i < GX_WGSL_QUAD; i++)
        values[i] = values[0];
    gx_print_line(printer, "return %s;",
                  gx_wgsl_fill(printer->arena, "vec4($0, $1, $2, $3)", values));
    gx_print_close(printer);
}

typedef struct score_lane {
    gx_algebra *algebra;
    size_t lane;
} score_lane;

static const gx_expr *number_argument(void *context, const gx_expr *expr) {
    const score_lane *at = context;
    return expr->op == GX_EXPR_ARGUMENT ? gx_expr_argument(at->algebra, GX_F32, at->lane) : expr;
}

static void write_scores_of(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_product product = {writer, GX_F32};
    gx_print_open(
        printer,
        "fn scores_of(batch: i32, first_row: i32, key: i32, products: vec4<f32>) -> vec4<f32>");
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_printer_bind_index(printer, kernel->attention.key.index, "key");
    gx_wgsl_lines rows = gx_wgsl_product_lines(&product, kernel->row, "first_row", GX_WGSL_QUAD);
    const gx_expr *scores[GX_WGSL_QUAD];
    for (size_t i = 0; i < rows.count; i++) {
        gx_printer_bind(printer, gx_expr_argument(writer->algebra, GX_F32, i),
                        gx_arena_printf(writer->arena, "products[%zu]", i));
        score_lane at = {writer->algebra, i};
        gx_rewrite rewrite = {1, &kernel->row.index, &rows.indices[i], number_argument, &at};
        scores[i] = gx_expr_rewrite(writer->algebra, kernel->attention.score, &rewrite);
    }
    close_with_quad(printer, scores, rows.count);
}

static void write_scores(gx_wgsl_writer *writer, gx_vector_axis depth) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_wgsl_product product = {writer, GX_F32, depth};
    gx_print_open(printer, "fn scores_at(batch: i32, first_row: i32, key: i32) -> vec4<f32>");
    gx_wgsl_product_bind(&product, kernel->batch.index, "batch");
    gx_wgsl_product_bind(&product, attention->key.index, "key");
    gx_wgsl_lines rows = gx_wgsl_product_lines(&product, kernel->row, "first_row", GX_WGSL_QUAD);
    gx_wgsl_product_add(&product, attention->queries.value, kernel->row, &rows);
    gx_wgsl_product_add(&product, attention->keys.value, attention->key,
                        &(gx_wgsl_lines){1, {attention->key.index}});
    gx_wgsl_product_print(&product, rows.count, 1, "0", "1");

    const char *sums[GX_WGSL_QUAD];
    for (size_t i = 0; i < GX_WGSL_QUAD; i++)
        sums[i] = gx_arena_printf(writer->arena, "sum%zu_0", i < rows.count ? i : 0);
    gx_print_line(printer, "return scores_of(batch, first_row, key, %s);",
                  gx_wgsl_fill(writer->arena, "vec4($0, $1, $2, $3)", sums));
    gx_print_close(printer);
}

void gx_wgsl_write_values(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_product product = {writer, GX_F32};
    gx_print_open(printer, "fn values_at(batch: i32, key: i32, column: i32) -> vec4<f32>");
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_printer_bind_index(printer, kernel->attention.key.index, "key");
    gx_wgsl_lines columns = gx_wgsl_product_lines(&product, kernel->column, "column", GX_WGSL_QUAD);
    const gx_expr *values[GX_WGSL_QUAD];
    for (size_t i = 0; i < columns.count; i++)
        values[i] = gx_expr_at(writer->algebra, kernel->attention.values.value,
                               kernel->column.index, columns.indices[i]);
    close_with_quad(printer, values, columns.count);
}

/* Each thread stores a few channels of each line, and computes the line's folds for itself. Lines
 * start at different quarters of the workgroup, so that their folds run side by side. */
static void write_fused_append(gx_wgsl_writer *writer, const gx_store *store, gx_axis channel,
                               const char *rows, int quarter) {
    gx_printer *printer = writer->printer;
    if (!store->value)
        return;
    gx_vector_axis lanes = gx_vector_axis_split(writer->algebra, channel, GX_WGSL_QUAD);
    const char *groups = gx_print_dim(printer, lanes.group.extent);
    gx_print_open(printer,
                  "for (var item = thread ^ (%d * THREADS / 4); item < %s * %s; item += THREADS)",
                  quarter, rows, groups);
    gx_print_line(printer, "let row = quotient(item, %s);", groups);
    gx_print_line(printer, "let group = modulo(item, %s);", groups);
    gx_printer_bind_index(printer, writer->kernel->row.index, "row");
    gx_printer_bind_index(printer, lanes.group.index, "group");
    gx_print_stores(printer, &lanes, (gx_stores){store, 1});
    gx_print_close(printer);
}

static void write_fused_appends(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    const gx_fused_append *appends = kernel->attention.appends;
    gx_axis depth = kernel->attention.depth;
    gx_print_open(writer->printer, "fn store_fused_appends(batch: i32, thread: i32)");
    gx_printer_bind_index(writer->printer, kernel->batch.index, "batch");
    write_fused_append(writer, &appends[GX_APPEND_QUERIES].store, depth, "query_count()", 0);
    write_fused_append(writer, &appends[GX_APPEND_KEY].store, depth, "1", 2);
    write_fused_append(writer, &appends[GX_APPEND_VALUE].store, kernel->column, "1", 3);
    if (kernel->attention.is_decode)
        gx_print_line(writer->printer, "storageBarrier();");
    gx_print_close(writer->printer);
}

static void note_loops(gx_wgsl_writer *writer, gx_vector_axis depth, int64_t threads,
                       int64_t quads) {
    gx_algebra *algebra = writer->algebra;
    const gx_attention *attention = &writer->kernel->attention;
    const gx_dim *chunks = gx_wgsl_divide_up(writer, attention->key.extent, threads);
    const gx_dim *turns = gx_dim_affine(algebra, depth.group.extent, 1, 2);
    gx_wgsl_note_loop(writer, attention->depth.index, gx_dim_mul(algebra, chunks, turns));
    gx_wgsl_note_loop(writer, attention->key.index,
                      gx_dim_affine(algebra, chunks, 2 * (quads + 2), 0));
    gx_wgsl_note_loop(writer, writer->kernel->column.index,
                      gx_dim_constant(algebra, GX_WGSL_QUAD * (__builtin_ctzll(threads) + 8)));
}

static void write_key_range(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_key_range *range = &kernel->attention.key_range;
    gx_print_line(printer, "const LIMITS_KEYS = %s;",
                  range->has_start || range->has_end ? "true" : "false");
    gx_print_open(printer, "fn key_range(batch: i32, row: i32) -> vec2<i32>");
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_printer_bind_index(printer, kernel->row.index, "min(row, query_count() - 1)");
    const char *start = gx_print_expr(printer, gx_expr_cast(writer->algebra, GX_I32, range->start));
    const char *end = gx_print_expr(printer, gx_expr_cast(writer->algebra, GX_I32, range->end));
    gx_print_line(printer, "return vec2<i32>(%s, %s);", start, end);
    gx_print_close(printer);
}

/* A loop over keys has barriers, so its range must be known to be the same in all threads. */
static void write_uniform_range(gx_wgsl_writer *writer) {
    const gx_key_range *range = &writer->kernel->attention.key_range;
    bool is_broadcast = writer->target->checks_uniformity && (range->has_start || range->has_end);
    const char *body = "range";
    if (is_broadcast)
        body = "broadcast_range(range, thread)";
    else if (writer->target->checks_uniformity)
        body = "vec2(0, key_count())";
    gx_print_line(writer->printer,
                  "fn uniform_range(range: vec2<i32>, thread: i32) -> vec2<i32> { return %s; }",
                  body);
}

int64_t gx_wgsl_runs_to_cover(gx_wgsl_writer *writer, const gx_dim *size, int64_t length) {
    int64_t runs = 1;
    while (!gx_dim_at_most(writer->algebra, size, runs * length))
        runs *= 2;
    return runs;
}

static void write_software_attention(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    int64_t quads = gx_wgsl_runs_to_cover(writer, kernel->column.extent, GX_WGSL_QUAD);
    bool is_narrow = !writer->spreads_widely;
    int64_t threads = is_narrow ? gx_max(SOFTWARE_THREADS, quads) : THREADS;

    /* A decoding step has one workgroup for each head, so each must be large to keep its loops
     * short. */
    if (!is_narrow && gx_wgsl_at_most_extent(kernel->row.extent, INT64_MAX) <= GX_WGSL_QUAD)
        threads = writer->target->max_threads;
    gx_vector_axis depth = gx_vector_axis_split(algebra, attention->depth, is_narrow ? 2 : 8);
    writer->shader->variant = gx_arena_printf(writer->arena, "chunks of %" PRId64 " keys", threads);
    note_loops(writer, depth, threads, quads);

    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, GX_WGSL_QUAD);
    gx_wgsl_set_grid(writer, threads, gx_dim_mul(algebra, kernel->batch.extent, down), 1);
    gx_wgsl_define(writer, "CHANNEL_QUADS", quads);
    gx_wgsl_define_size(writer, "blocks_down", down);
    write_fused_appends(writer);
    write_scores(writer, depth);
    gx_wgsl_write_values(writer);
    gx_wgsl_write_store_sums(writer, GX_F32);
    gx_text_append(&writer->text, gx_source_attention_wgsl);
}

void gx_wgsl_write_attention(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_wgsl_check_index(writer, attention->depth.extent);
    gx_print_line(writer->printer, "const EMPTY_ROWS_ARE_ZERO = %s;",
                  attention->empty_rows_are_zero ? "true" : "false");
    gx_wgsl_define_size(writer, "query_count", kernel->row.extent);
    gx_wgsl_define_size(writer, "key_count", attention->key.extent);
    write_key_range(writer);
    write_uniform_range(writer);
    write_scores_of(writer);
    gx_text_append(&writer->text, gx_source_softmax_wgsl);
    if (writer->target->favours_cpu || writer->spreads_widely)
        write_software_attention(writer);
    else if (gx_wgsl_at_most_extent(kernel->row.extent, INT64_MAX) <= MOST_DECODE_QUERIES)
        gx_wgsl_write_decode_attention(writer);
    else
        gx_wgsl_write_tiled_attention(writer);
}
