/* Prints how a warp makes a query, the newest key or value, or a cold append, in a step of
 * attention.
 */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

#include "base/checked.h"

enum {
    WARP = 32
};

typedef struct line_writer {
    gx_printer *printer;
    const gx_store *store;
    gx_vector_axis lanes;
    bool is_operand; /* it also goes `to` the kernel's own tiles */
} line_writer;

typedef GX_ARRAY(const gx_expr *) expr_list;

typedef struct fold_finder {
    gx_arena *arena;
    expr_list folds;
} fold_finder;

static void note_fold(void *context, const gx_expr *expr) {
    fold_finder *finder = context;
    if (expr->op == GX_EXPR_REDUCE)
        GX_PUSH(finder->arena, finder->folds, expr);
}

/* Inner ones come first. */
static expr_list folds_in(gx_printer *printer, const gx_expr *expr) {
    fold_finder finder = {printer->arena};
    gx_expr_visit(printer->algebra, expr, note_fold, &finder);
    return finder.folds;
}

static gx_vector_axis lanes_of_warp(gx_algebra *algebra, gx_axis channel) {
    size_t most = 1;
    while ((int64_t)most * WARP < gx_dim_pin(algebra, channel.extent))
        most *= 2;
    return gx_vector_axis_split(algebra, channel, most);
}

static int64_t group_count(const line_writer *writer, gx_vector_axis lanes) {
    return gx_dim_pin(writer->printer->algebra, lanes.group.extent);
}

/* Lanes past the end repeat the last group, since they must take part in the folds. */
static void bind_group(const line_writer *writer, gx_vector_axis lanes) {
    gx_printer *printer = writer->printer;
    const char *group =
        gx_arena_printf(printer->arena, "min(lane, %d)", (int)group_count(writer, lanes) - 1);
    gx_printer_bind_index(printer, lanes.group.index, gx_print_constant(printer, GX_NONE, group));
}

/* Where a fold is as long as the line, each lane folds the channels that it makes. */
static gx_vector_axis lanes_of_fold(const line_writer *writer, const gx_expr *fold) {
    gx_vector_axis lanes = writer->lanes;
    if (fold->axis.extent != lanes.axis.extent) {
        lanes = lanes_of_warp(writer->printer->algebra, fold->axis);
        bind_group(writer, lanes);
    }
    lanes.axis = fold->axis;
    return lanes;
}

static void list_at_lanes(gx_printer *printer, gx_vector_axis lanes, const gx_expr *expr,
                          expr_list *list) {
    for (size_t lane = 0; lane < lanes.count; lane++)
        GX_PUSH(printer->arena, *list, gx_vector_axis_expr(printer->algebra, &lanes, expr, lane));
}

static bool needs_no_fold(void *context, const gx_expr *read) {
    return folds_in(context, read).count == 0;
}

static void print_fold(const line_writer *writer, const gx_expr *fold, gx_vector_axis lanes) {
    gx_printer *printer = writer->printer;
    const char *share = gx_cuda_print_group_fold(printer, fold, &lanes);
    const char *identity =
        gx_print_expr(printer, gx_expr_identity(printer->algebra, fold->fold, fold->type));
    const char *whole = gx_arena_printf(printer->arena, "fold_warp<%s>(lane < %d ? %s : %s)",
                                        gx_cuda_fold_name(fold->fold),
                                        (int)group_count(writer, lanes), share, identity);
    gx_printer_bind(printer, fold, gx_print_constant(printer, fold->type, whole));
}

static void print_operand(const line_writer *writer, const gx_expr *value) {
    gx_printer *printer = writer->printer;
    const char *values[GX_MAX_LANES];
    gx_dtype stored = printer->kernel->slots[writer->store->slot].buffer->type;
    gx_print_lanes(printer, &writer->lanes, gx_expr_narrow(printer->algebra, stored, value),
                   values);
    for (size_t lane = 0; lane < writer->lanes.count; lane++)
        gx_print_line(printer, "to[%zu] = %s;", lane, values[lane]);
}

/* All reads are under way before the first fold waits for one. */
static void print_straight(const line_writer *writer, const gx_expr *value) {
    gx_printer *printer = writer->printer;
    expr_list folds = folds_in(printer, value);
    expr_list needed = {0};
    gx_vector_axis *lanes = GX_NEW_ARRAY(printer->arena, gx_vector_axis, folds.count);
    for (size_t i = 0; i < folds.count; i++) {
        lanes[i] = lanes_of_fold(writer, folds.items[i]);
        list_at_lanes(printer, lanes[i], folds.items[i]->operands[0], &needed);
    }
    list_at_lanes(printer, writer->lanes, value, &needed);
    gx_print_reads(printer, needed.items, needed.count, needs_no_fold, printer);
    for (size_t i = 0; i < folds.count; i++)
        print_fold(writer, folds.items[i], lanes[i]);

    gx_store store = *writer->store;
    store.value = value;
    if (writer->is_operand)
        print_operand(writer, value);
    gx_print_open(printer, "if (lane < %d && is_stored)", (int)group_count(writer, writer->lanes));
    gx_print_stores(printer, &writer->lanes, (gx_stores){&store, 1});
    gx_print_close(printer);
}

/* A check that the whole warp shares goes round the folds, so that it holds up no read. */
static void print_value(const line_writer *writer, const gx_expr *value) {
    gx_printer *printer = writer->printer;
    if (value->op != GX_EXPR_BRANCH || folds_in(printer, value->operands[0]).count > 0 ||
        gx_expr_uses(printer->algebra, value->operands[0], writer->lanes.axis.index)) {
        print_straight(writer, value);
        return;
    }
    gx_print_open(printer, "if (%s)", gx_print_expr(printer, value->operands[0]));
    print_value(writer, value->operands[1]);
    gx_print_close(printer);
    gx_print_open(printer, "else");
    print_value(writer, value->operands[2]);
    gx_print_close(printer);
}

/* Returns the number of channels that a lane makes. */
static size_t print_line(gx_cuda_source *source, const gx_fused_append *line, bool is_operand) {
    gx_printer *printer = source->printer;
    line_writer writer = {printer, &line->store, lanes_of_warp(source->algebra, line->channel),
                          is_operand};
    gx_printer_bind_index(printer, source->kernel->batch.index, "batch");
    bind_group(&writer, writer.lanes);
    if (line->key)
        gx_print_dim(printer, line->key); /* its reads need not wait for the value's */
    if (line->store.value)
        print_value(&writer, line->store.value);
    return writer.lanes.count;
}

static void print_maker(gx_cuda_source *source, const char *method, const char *constant,
                        const gx_fused_append *line) {
    gx_cuda_open_method(
        source, "void %s(index_t batch, index_t row, int lane, bool is_stored, float *to)", method);
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_cuda_define(source, constant, (int64_t)print_line(source, line, true));
    gx_cuda_close_method(source);
}

static void print_cold_appends(gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    gx_cuda_define(source, "COLD_APPENDS", (int64_t)attention->cold_count);
    gx_cuda_open_method(source, "void run_cold_append(int number, index_t batch, int lane)");
    gx_print_line(source->printer, "const bool is_stored = true;");
    for (size_t i = 0; i < attention->cold_count; i++) {
        gx_print_open(source->printer, "if (number == %zu)", i);
        print_line(source, &attention->cold_appends[i], false);
        gx_print_close(source->printer);
    }
    gx_cuda_close_method(source);
}

static void print_place(gx_cuda_source *source, const char *method, const gx_fused_append *line) {
    gx_cuda_open_method(source, "index_t %s(index_t batch)", method);
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    gx_print_line(source->printer, "return %s;", gx_print_dim(source->printer, line->key));
    gx_cuda_close_method(source);
}

void gx_cuda_print_fused_appends(gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    const gx_fused_append *appends = attention->appends;
    gx_cuda_define(source, "MAKES_QUERIES", appends[GX_APPEND_QUERIES].store.value != NULL);
    print_maker(source, "make_query", "QUERY_LANES", &appends[GX_APPEND_QUERIES]);
    print_maker(source, "make_key", "KEY_LANES", &appends[GX_APPEND_KEY]);
    print_maker(source, "make_value", "VALUE_LANES", &appends[GX_APPEND_VALUE]);
    print_cold_appends(source);
    print_place(source, "newest_key", &appends[GX_APPEND_KEY]);
    print_place(source, "newest_value", &appends[GX_APPEND_VALUE]);
    gx_cuda_print_prefetches(source);
}
