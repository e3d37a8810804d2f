/* Generates greedy choices. */
#include "backends/cuda/codegen/generators.h"

extern const char gx_source_greedy_cu[];

static void open_method(gx_cuda_source *source, const char *signature) {
    gx_cuda_open_method(source, "%s", signature);
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_printer_bind_index(source->printer, source->kernel->column.index, "column");
    gx_printer_bind_index(source->printer, source->kernel->greedy.earlier.index, "earlier");
}

static void add_value_method(gx_cuda_source *source, const char *signature, const gx_expr *value) {
    open_method(source, signature);
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, value));
    gx_cuda_close_method(source);
}

void gx_cuda_generate_greedy(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_store *store = &kernel->stores.items[0];
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    add_value_method(source, "index_t limit(index_t row)", kernel->greedy.limit);
    add_value_method(source, "bool is_candidate(index_t row, index_t column)",
                     kernel->greedy.is_candidate);
    add_value_method(source, "bool conflicts(index_t row, index_t column, index_t earlier)",
                     kernel->greedy.conflict);
    add_value_method(source, "index_t chosen(index_t row, index_t column)",
                     gx_expr_read(source->algebra, GX_I32, store->slot, store->offset));

    open_method(source, "void finish(index_t row, index_t column, i32 result)");
    gx_printer_bind(source->printer, store->value, "result");
    gx_vector_axis one_lane = gx_vector_axis_split(source->algebra, kernel->column, 1);
    gx_print_stores(source->printer, &one_lane, kernel->stores);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_greedy_cu);
    source->wants_cache = true;
    int64_t blocks = source->config->greedy.blocks;
    gx_cuda_define_macro(source, "BLOCKS", blocks);
    source->grid[0] = gx_dim_affine(source->algebra, kernel->row.extent, blocks, 0);
    source->cluster[0] = blocks;
    source->strides_over_grid = blocks == 1;
}
