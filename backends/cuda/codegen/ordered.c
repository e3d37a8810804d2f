/* Generates the kernels that work along each row in some order: scans, sorts and recurrences. */
#include "backends/cuda/codegen/generators.h"

extern const char gx_source_recurrence_cu[];
extern const char gx_source_scan_cu[];
extern const char gx_source_sort_cu[];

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

void gx_cuda_generate_scan(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_expr *identity =
        gx_expr_identity(source->algebra, kernel->scan.fold, kernel->scan.value->type);
    int64_t team = source->config->row.team;
    gx_cuda_define(source, "TEAM", team);
    gx_text_printf(&source->constants, "constexpr Fold FOLD = %s;\n",
                   gx_cuda_fold_name(kernel->scan.fold));
    add_row_methods(source, kernel->scan.value, kernel->scan.value->type);
    gx_cuda_open_method(source, "Value identity()");
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, identity));
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_scan_cu);
    gx_cuda_cover(source, kernel->row.extent, source->config->threads / team);
}

void gx_cuda_generate_sort(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_store *store = &kernel->stores.items[0];
    gx_dtype stored = kernel->slots[store->slot].buffer->type;
    gx_cuda_define(source, "DESCENDING", kernel->sort.descending);
    add_row_methods(source, kernel->sort.value, GX_I64);
    add_value_method(source, "index_t placed(index_t row, index_t column)",
                     gx_expr_read(source->algebra, stored, store->slot, store->offset));

    gx_cuda_add_template(source, gx_source_sort_cu);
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

    gx_cuda_add_template(source, gx_source_recurrence_cu);
    source->wants_cache = true;
    gx_cuda_cover(source, kernel->row.extent, 1);
}
