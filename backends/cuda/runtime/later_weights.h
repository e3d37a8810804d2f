/* Tells each launch which weights of later ones to have the L2 cache fetch. A kernel with few
 * weights starts about a microsecond before its inputs are there, which is too late for DRAM. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_LATER_WEIGHTS_H
#define GX_BACKENDS_CUDA_RUNTIME_LATER_WEIGHTS_H

#include "backends/cuda/runtime/device.h"

/* As Stretch in kernels/prelude.cuh. */
typedef struct gx_cuda_stretch {
    cu_address start;
    uint32_t bytes;
    uint32_t share;
    uint32_t pitch;
} gx_cuda_stretch;

/* The launches whose weights have not been asked for. */
typedef struct gx_cuda_lookahead {
    const gx_launch *next;
    const gx_launch *end;
} gx_cuda_lookahead;

/* Fills those of the GX_CUDA_STRETCHES in `out` that it needs. */
void gx_cuda_name_later_weights(gx_cuda_lookahead *lookahead, const gx_launch *launch,
                                uint32_t blocks, gx_cuda_stretch *out);

/* Likewise with the first keys and values of each head of the next attention. A batch's small
 * matmuls leave DRAM idle, and its attention is bound by it. */
void gx_cuda_name_later_cache(const gx_cuda_lookahead *lookahead, const gx_launch *launch,
                              gx_cuda_stretch *out);

#endif
