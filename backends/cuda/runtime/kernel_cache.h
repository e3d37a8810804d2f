/* Compiled kernels on disk, a file for each. Nothing here can fail: a folder or an entry that
 * cannot be used costs only time. Threads and processes may share a folder. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_KERNEL_CACHE_H
#define GX_BACKENDS_CUDA_RUNTIME_KERNEL_CACHE_H

#include "backends/cuda/runtime/nvrtc.h"
#include "base/os/files.h"

#define GX_CUDA_CACHE_BYTES ((uint64_t)256 << 20)

typedef struct gx_cuda_cache {
    char folder[GX_PATH_SIZE]; /* empty for no cache */
} gx_cuda_cache;

/* `folder` is as in gx_options. */
void gx_cuda_cache_open(gx_cuda_cache *cache, const char *folder);

bool gx_cuda_cache_has(const gx_cuda_cache *cache, gx_hash key);

/* False where the entry is absent or damaged. */
bool gx_cuda_cache_read(const gx_cuda_cache *cache, const gx_allocator *allocator, gx_hash key,
                        gx_cubin *out);
void gx_cuda_cache_write(const gx_cuda_cache *cache, gx_hash key, const gx_cubin *cubin);

/* If the entries fill more than `limit` bytes, removes those that were used longest ago. */
void gx_cuda_cache_trim(const gx_cuda_cache *cache, const gx_allocator *allocator, uint64_t limit);

#endif
