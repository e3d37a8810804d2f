/* The stores of a matmul or of attention, from quads of sums. */
#include "backends/webgpu/wgsl/product.h"

void gx_wgsl_note_stores(gx_wgsl_writer *writer, int64_t calls) {
    const gx_dim *trips = gx_dim_constant(writer->algebra, (calls + 1) * GX_WGSL_QUAD);
    gx_wgsl_note_loop(writer, writer->kernel->row.index, trips);
    gx_wgsl_note_loop(writer, writer->kernel->column.index, trips);
}

/* Opens a scope for each run of lanes that exists among the four columns from `column` on. */
static gx_vector_axis open_columns(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_vector_axis lanes = gx_vector_axis_split(writer->algebra, kernel->column, GX_WGSL_QUAD);
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    const char *columns = gx_print_dim(printer, kernel->column.extent);
    if (lanes.count == GX_WGSL_QUAD) {
        gx_print_line(printer, "const lane = 0;");
        gx_print_open(printer, "if (column < %s)", columns);
    } else {
        gx_print_open(printer, "for (var lane = 0; lane < min(4, %s - column); lane += %zu)",
                      columns, lanes.count);
    }
    gx_print_line(printer, "let group = quotient(column + lane, %zu);", lanes.count);
    gx_printer_bind_index(printer, lanes.group.index, "group");
    return lanes;
}

static void print_stores_of_sums(gx_wgsl_writer *writer, const gx_vector_axis *lanes, gx_dtype type,
                                 gx_stores stores) {
    for (size_t lane = 0; lane < lanes->count; lane++) {
        const char *sum = gx_arena_printf(writer->arena, "sums[lane + %zu]", lane);
        gx_printer_bind(writer->printer, gx_expr_argument(writer->algebra, type, lane),
                        gx_print_constant(writer->printer, type, sum));
    }
    gx_print_stores(writer->printer, lanes, stores);
}

void gx_wgsl_write_store_sums(gx_wgsl_writer *writer, gx_dtype type) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer, "fn store_sums(batch: i32, row: i32, column: i32, sums: vec4<%s>)",
                  gx_wgsl_type(type));
    gx_printer_bind_index(printer, writer->kernel->row.index, "row");
    gx_vector_axis lanes = open_columns(writer);
    print_stores_of_sums(writer, &lanes, type, writer->kernel->stores);
    gx_print_close(printer);
    gx_print_close(printer);
}

/* A driver cannot move a read ahead of a store, since any two bindings may be one buffer. */
static void print_early_reads(gx_wgsl_writer *writer, const gx_vector_axis *lanes,
                              const gx_stores *rows) {
    GX_ARRAY(const gx_expr *) values = {0};
    for (size_t row = 0; row < GX_WGSL_QUAD; row++) {
        for (size_t i = 0; i < rows[row].count; i++) {
            const gx_store *store = &rows[row].items[i];
            for (size_t lane = 0; lane < lanes->count && !store->condition; lane++)
                GX_PUSH(writer->arena, values,
                        gx_vector_axis_expr(writer->algebra, lanes, store->value, lane));
        }
    }
    gx_wgsl_print_early_reads(writer->printer, values.items, values.count);
}

/* The kernel's stores at a row of their own, which repeats the last where it is past the end. */
static gx_stores stores_at_row(gx_wgsl_writer *writer, size_t number, const char *rows) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *row = gx_axis_new(algebra, kernel->row.extent).index;
    const char *value = gx_arena_printf(writer->arena, "min(row + %zu, %s - 1)", number, rows);
    gx_printer_bind_index(writer->printer, row, gx_print_constant(writer->printer, GX_NONE, value));
    gx_store *stores = GX_NEW_ARRAY(writer->arena, gx_store, kernel->stores.count);
    for (size_t i = 0; i < kernel->stores.count; i++) {
        gx_store store = kernel->stores.items[i];
        store.offset = gx_dim_at(algebra, store.offset, kernel->row.index, row);
        store.value = gx_expr_at(algebra, store.value, kernel->row.index, row);
        if (store.condition)
            store.condition = gx_expr_at(algebra, store.condition, kernel->row.index, row);
        stores[i] = store;
    }
    return (gx_stores){stores, kernel->stores.count};
}

void gx_wgsl_write_store_block(gx_wgsl_writer *writer, gx_dtype type) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    gx_print_open(printer, "fn store_block(batch: i32, row: i32, column: i32, block: Block)");
    const char *count = gx_print_dim(printer, kernel->row.extent);
    gx_stores rows[GX_WGSL_QUAD];
    for (size_t row = 0; row < GX_WGSL_QUAD; row++)
        rows[row] = stores_at_row(writer, row, count);
    gx_vector_axis lanes = open_columns(writer);
    print_early_reads(writer, &lanes, rows);
    for (size_t row = 0; row < GX_WGSL_QUAD; row++) {
        gx_print_open(printer, "if (row + %zu < %s)", row, count);
        gx_print_line(printer, "let sums = block[%zu];", row);
        print_stores_of_sums(writer, &lanes, type, rows[row]);
        gx_print_close(printer);
    }
    gx_print_close(printer);
    gx_print_close(printer);
}
