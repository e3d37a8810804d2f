/* Memory in a GPU's primary context that belongs to no executor. It needs only the driver. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_LOOSE_MEMORY_H
#define GX_BACKENDS_CUDA_RUNTIME_LOOSE_MEMORY_H

#include "base/error.h"

gx_status gx_cuda_loose_alloc(int ordinal, size_t size, void **out, gx_error *error);

/* Waits for the GPU's work first, which may still use the memory. */
void gx_cuda_loose_free(int ordinal, void *address);

/* Copies `size` bytes on the legacy default stream, and waits. One of the two may be the host's. */
gx_status gx_cuda_loose_copy(int ordinal, const gx_tensor *to, const gx_tensor *from, size_t size,
                             gx_error *error);

#endif
