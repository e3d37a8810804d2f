/* Generates the kernels that work along each row in some order: scans, sorts and recurrences. */
#include "backends/cuda/codegen/generators.h"

extern const char gx_source_merge_cu[];
extern const char gx_source_recurrence_cu[];
extern const char gx_source_scan_cu[];
extern const char gx_source_select_cu[];
extern const char gx_source_sort_cu[];
extern const char gx_source_sort_keys_cuh[];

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

/* What scans and sorts share: `values` gives the elements of one group along `axis`. */
static gx_vector_axis add_values_method(gx_cuda_source *source, gx_axis axis,
                                        const gx_expr *value) {
    const gx_cuda_row_config *config = &source->config->row;
    gx_printer *printer = source->printer;
    gx_vector_axis lanes = gx_vector_axis_of(source->algebra, axis, (size_t)config->lanes);
    gx_cuda_define_type(source, "Value", gx_cuda_value_type(value->type));
    gx_cuda_define(source, "TEAM", config->team);
    gx_cuda_define(source, "LANES", config->lanes);
    gx_cuda_define(source, "STEPS", config->steps);
    printer->overlaps_reads = true;
    source->wants_cache = true;
    add_size_methods(source);
    gx_cuda_size_method(source, "groups", lanes.group.extent);
    gx_cuda_open_method(source, "void values(index_t row, index_t group, Value (&out)[LANES])");
    gx_printer_bind_index(printer, source->kernel->row.index, "row");
    gx_printer_bind_index(printer, lanes.group.index, "group");
    const char *values[GX_MAX_LANES];
    gx_print_lanes(printer, &lanes, value, values);
    for (size_t lane = 0; lane < lanes.count; lane++)
        gx_print_line(printer, "out[%zu] = %s;", lane, values[lane]);
    gx_cuda_close_method(source);
    return lanes;
}

void gx_cuda_generate_scan(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_scan *scan = &kernel->scan;
    gx_printer *printer = source->printer;
    gx_dtype type = scan->value->type;
    gx_text_printf(&source->constants, "constexpr Fold FOLD = %s;\n",
                   gx_cuda_fold_name(scan->fold));
    gx_vector_axis lanes = add_values_method(source, kernel->column, scan->value);

    gx_cuda_open_method(source, "Value start(index_t row)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    const gx_expr *start =
        scan->start ? scan->start : gx_expr_identity(source->algebra, scan->fold, type);
    gx_print_line(printer, "return %s;", gx_print_expr(printer, start));
    gx_cuda_close_method(source);

    gx_cuda_open_method(source, "void finish(index_t row, index_t group, const Value *results)");
    gx_printer_bind_index(printer, kernel->row.index, "row");
    gx_printer_bind_index(printer, lanes.group.index, "group");
    for (size_t lane = 0; lane < lanes.count; lane++)
        gx_printer_bind(printer, gx_expr_argument(source->algebra, type, lane),
                        gx_arena_printf(printer->arena, "results[%zu]", lane));
    gx_print_stores(printer, &lanes, kernel->stores);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_scan_cu);
    gx_cuda_cover(source, kernel->row.extent, source->config->threads / source->config->row.team);
}

void gx_cuda_generate_sort(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_config *config = source->config;
    gx_cuda_define(source, "DESCENDING", kernel->sort.descending);
    add_values_method(source, kernel->sort.among, kernel->sort.value);
    gx_cuda_open_method(source, "void finish(index_t row, index_t column, i64 place)");
    bind_place(source);
    gx_printer_bind(source->printer, gx_expr_argument(algebra, GX_I64, 0), "place");
    print_stores(source);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_sort_keys_cuh);
    if (config->form == GX_CUDA_MERGE) {
        const gx_dim *blocks = gx_cuda_ceil_div(source, kernel->sort.among.extent, config->threads);
        gx_cuda_define(source, "WAYS", GX_SORT_MERGED_RUNS);
        gx_cuda_size_method(source, "run", gx_dim_constant(algebra, kernel->sort.run));
        gx_cuda_add_template(source, gx_source_merge_cu);
        gx_cuda_cover(source, gx_dim_mul(algebra, kernel->row.extent, blocks), 1);
        return;
    }
    gx_cuda_define(source, "SLOTS", config->row.slots);
    gx_cuda_add_template(source,
                         config->form == GX_CUDA_SORT ? gx_source_sort_cu : gx_source_select_cu);
    gx_cuda_cover(source, kernel->row.extent, config->threads / config->row.team);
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
