/* Generates the kernels that work along each row in some order: scans, sorts and recurrences. */
#include "backends/cuda/codegen/generators.h"

#include "base/checked.h"

extern const char gx_source_recurrence_cu[];
extern const char gx_source_scan_cu[];
extern const char gx_source_sort_cu[];

enum {
    WARP = 32,
    SCAN_THREADS = 128,
    LONG_SCAN_THREADS = 512,
    LONGEST_SCAN_BY_THREAD = 16,
    LONGEST_SCAN_BY_WARP = 1024,
    SORT_THREADS = 128,
    LONG_SORT_THREADS = 1024,
    RECURRENCE_THREADS = 512
};

static void bind_place(gx_cuda_source *source) {
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_printer_bind_index(source->printer, source->kernel->column.index, "column");
}

static void print_stores(gx_cuda_source *source) {
    gx_vector_axis one_lane = gx_vector_axis_split(source->algebra, source->kernel->column, 1);
    gx_print_stores(source->printer, &one_lane, source->kernel->stores);
}

static void add_size_methods(gx_cuda_source *source) {
    gx_cuda_size_method(source, "rows", source->kernel->row.extent);
    gx_cuda_size_method(source, "columns", source->kernel->column.extent);
}

static void add_value_method(gx_cuda_source *source, const char *signature, const gx_expr *value) {
    gx_cuda_open_method(source, "%s", signature);
    bind_place(source);
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, value));
    gx_cuda_close_method(source);
}

/* What scans and sorts share: `value` gives an element, and `finish` stores a result. */
static void add_row_methods(gx_cuda_source *source, const gx_expr *value, gx_dtype result_type) {
    gx_cuda_define_type(source, "Value", gx_cuda_value_type(value->type));
    add_size_methods(source);
    add_value_method(source, "Value value(index_t row, index_t column)", value);

    gx_cuda_open_method(source, "void finish(index_t row, index_t column, %s result)",
                        gx_cuda_value_type(result_type));
    bind_place(source);
    gx_printer_bind(source->printer, gx_expr_argument(source->algebra, result_type, 0), "result");
    print_stores(source);
    gx_cuda_close_method(source);
}

static unsigned scan_team(gx_cuda_source *source) {
    const gx_dim *columns = source->kernel->column.extent;
    int64_t count = 0;
    if (gx_dim_is_constant(columns, &count) && count <= LONGEST_SCAN_BY_THREAD)
        return 1;
    return gx_dim_at_most(source->algebra, columns, LONGEST_SCAN_BY_WARP) ? WARP
                                                                          : LONG_SCAN_THREADS;
}

void gx_cuda_generate_scan(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_expr *identity =
        gx_expr_identity(source->algebra, kernel->scan.fold, kernel->scan.value->type);
    unsigned team = scan_team(source);
    gx_cuda_define(source, "TEAM", team);
    gx_text_printf(&source->constants, "constexpr Fold FOLD = %s;\n",
                   gx_cuda_fold_name(kernel->scan.fold));
    add_row_methods(source, kernel->scan.value, kernel->scan.value->type);
    gx_cuda_open_method(source, "Value identity()");
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, identity));
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_scan_cu);
    source->threads = team > WARP ? team : SCAN_THREADS;
    gx_cuda_cover(source, kernel->row.extent, source->threads / team);
}

void gx_cuda_generate_sort(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_store *store = &kernel->stores.items[0];
    gx_dtype stored = kernel->slots[store->slot].buffer->type;
    gx_cuda_define(source, "DESCENDING", kernel->sort.descending);
    add_row_methods(source, kernel->sort.value, GX_I64);
    add_value_method(source, "index_t placed(index_t row, index_t column)",
                     gx_expr_read(source->algebra, stored, store->slot, store->offset));

    bool is_short = gx_dim_at_most(source->algebra, kernel->column.extent, 2L * SORT_THREADS);
    gx_cuda_add_template(source, gx_source_sort_cu);
    source->threads = is_short ? SORT_THREADS : LONG_SORT_THREADS;
    source->wants_cache = true;
    gx_cuda_cover(source, kernel->row.extent, 1);
}

void gx_cuda_generate_recurrence(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    add_size_methods(source);
    gx_cuda_size_method(source, "steps", kernel->recurrence.step.extent);
    gx_cuda_open_method(source, "void store_column(index_t row, index_t step, index_t column)");
    bind_place(source);
    gx_printer_bind_index(source->printer, kernel->recurrence.step.index, "step");
    print_stores(source);
    gx_cuda_close_method(source);

    int64_t columns = 0;
    if (!gx_dim_is_constant(kernel->column.extent, &columns) || columns > RECURRENCE_THREADS)
        columns = RECURRENCE_THREADS;
    gx_cuda_add_template(source, gx_source_recurrence_cu);
    source->threads = (unsigned)gx_ceil_div(gx_max(columns, 1), WARP) * WARP;
    source->wants_cache = true;
    gx_cuda_cover(source, kernel->row.extent, 1);
}
