/* What a GPU can do. Nothing else in the backend asks for an architecture's number. */
#ifndef GX_BACKENDS_CUDA_TUNING_GPU_H
#define GX_BACKENDS_CUDA_TUNING_GPU_H

#include "ir/fusion/fusion.h"

#define GX_CUDA_OLDEST_ARCH 75
#define GX_CUDA_MOST_THREADS 1024 /* in a block */
#define GX_CUDA_LARGEST_CLUSTER 8
#define GX_CUDA_CHUNK_BYTES 16 /* the widest access */
#define GX_CUDA_LINE_BYTES 128 /* of each row or column in a k-tile */

/* Limits of our kernels on any GPU. */
#define GX_CUDA_MAX_SLOTS 64
#define GX_CUDA_MAX_ATTENTION_WIDTH 256
#define GX_CUDA_DECODE_QUERIES 16
#define GX_CUDA_GEMV_ROWS 8

typedef struct gx_cuda_gpu {
    int arch; /* 80 for sm_80 */
    int sm_count;
    int64_t shared_bytes; /* the most that a block may have */

    /* Dense 16-bit operations of an SM's tensor cores in one clock, with sums in float32; 0 where
     * the GPUs of the architecture differ among themselves. */
    int half_operations;

    /* The same through mma.sync, on its cards for data centres. */
    int mma_operations;

    bool is_turing; /* no cp.async, and tensor cores for float16 and integers only */
    bool has_dependent_launch;
    bool has_clusters; /* and with them bulk copies */
    bool has_wgmma;    /* and with it TMA and setmaxnreg, all compiled for the "a" target */
} gx_cuda_gpu;

/* The largest GPU of an architecture, but the T4 for Turing. An unknown one gets what all from
 * sm_80 on have. */
gx_cuda_gpu gx_cuda_gpu_of(int arch);

gx_fusion_policy gx_cuda_fusion_policy(const gx_cuda_gpu *gpu, gx_precision precision);

/* The shared memory that each of so many blocks on an SM may have. */
int64_t gx_cuda_shared_share(const gx_cuda_gpu *gpu, int64_t blocks_per_sm);

/* A cluster must fit in one group of SMs, so large ones leave some SMs unused. */
int64_t gx_cuda_usable_sms(const gx_cuda_gpu *gpu, int64_t cluster, int64_t blocks_per_sm);

#endif
