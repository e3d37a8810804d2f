/* Prints requests to the L2 cache for a kernel's constants, made before its inputs are ready. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"

#define SMALL_CONSTANT_BYTES (32 << 10)

/* A norm's scale or a bias would otherwise come from DRAM after the wait. */
void gx_cuda_print_prefetches(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    gx_cuda_open_method(source, "void prefetch_constants()");
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        const gx_buffer *buffer = kernel->slots[slot].buffer;
        int64_t count = 0;
        size_t bytes = 0;
        if (!source->problem.takes_literals && gx_slot_is_constant(kernel, slot) &&
            gx_dim_is_constant(buffer->count, &count) &&
            gx_dtype_bytes(buffer->type, count, &bytes) && bytes <= SMALL_CONSTANT_BYTES)
            gx_print_line(source->printer, "prefetch_by_first_block(b%zu, %zu);", slot, bytes);
    }
    gx_cuda_close_method(source);
}
