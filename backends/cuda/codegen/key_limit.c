/* Tells attention's kernel where a query's keys end. */
#include "backends/codegen/key_limit.h"
#include "backends/cuda/codegen/products.h"

void gx_cuda_print_key_limit(gx_cuda_source *source, bool is_wanted) {
    gx_key_limit limit = gx_key_limit_find(source->algebra, &source->kernel->attention, is_wanted);
    gx_cuda_define(source, "LIMITS_KEYS", limit.is_found);
    gx_cuda_open_method(source, "index_t key_limit(index_t batch, index_t row)");
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_print_line(source->printer, "return (index_t)%s;",
                  gx_print_expr(source->printer, limit.end));
    gx_cuda_close_method(source);
}
