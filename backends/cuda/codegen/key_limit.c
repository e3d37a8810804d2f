/* Tells attention's kernel where a query's keys start and end. */
#include "backends/cuda/codegen/products.h"

#include "ir/analysis/key_range.h"

void gx_cuda_print_for_query(gx_cuda_source *source, const char *type, const char *method,
                             const gx_expr *value) {
    gx_cuda_open_method(source, "%s %s(index_t batch, index_t row)", type, method);
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_print_line(source->printer, "return (%s)%s;", type, gx_print_expr(source->printer, value));
    gx_cuda_close_method(source);
}

void gx_cuda_print_key_limit(gx_cuda_source *source, bool is_wanted) {
    const gx_attention *attention = &source->kernel->attention;
    gx_key_range range =
        is_wanted ? attention->key_range : gx_key_range_all(source->algebra, attention->key);
    gx_cuda_define(source, "LIMITS_KEYS", range.has_end);
    gx_cuda_define(source, "HAS_KEY_START", range.has_start);
    gx_cuda_print_for_query(source, "bool", "is_dense", range.is_dense);
    gx_cuda_print_for_query(source, "index_t", "key_limit", range.end);
    gx_cuda_print_for_query(source, "index_t", "key_start", range.start);
}
