/* Prints requests to the L2 cache for a kernel's constants, made before its inputs are ready. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"

enum {
    SMALL_CONSTANT_BYTES = 32 << 10,
    SMALL_WEIGHT_BYTES = 4 << 20
};

/* Returns whether no constant was too large. */
static bool print_method(gx_cuda_source *source, const char *name, const char *request,
                         size_t most_bytes) {
    const gx_kernel *kernel = source->kernel;
    bool has_all = true;
    gx_cuda_open_method(source, "void %s()", name);
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        const gx_buffer *buffer = kernel->slots[slot].buffer;
        int64_t count = 0;
        size_t bytes = 0;
        if (!gx_slot_is_constant(kernel, slot))
            continue;
        if (!source->problem.takes_literals && gx_dim_is_constant(buffer->count, &count) &&
            gx_dtype_bytes(buffer->type, count, &bytes) && bytes <= most_bytes)
            gx_print_line(source->printer, "%s(b%zu, %zu);", request, slot, bytes);
        else
            has_all = false;
    }
    gx_cuda_close_method(source);
    return has_all;
}

/* A norm's scale or a bias would otherwise come from DRAM after the wait. */
void gx_cuda_print_prefetches(gx_cuda_source *source) {
    print_method(source, "prefetch_constants", "prefetch_by_first_block", SMALL_CONSTANT_BYTES);
}

void gx_cuda_print_weight_prefetches(gx_cuda_source *source) {
    bool has_all = print_method(source, "prefetch_weights", "prefetch_by_grid", SMALL_WEIGHT_BYTES);
    gx_cuda_define(source, "PREFETCHES_ALL_WEIGHTS", has_all);
}
