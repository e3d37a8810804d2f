/* Threads that share out numbered tasks. They start when first needed and sleep when idle. */
#ifndef GX_BACKENDS_CPU_THREAD_POOL_H
#define GX_BACKENDS_CPU_THREAD_POOL_H

#include "base/memory.h"

#define GX_CPU_MOST_THREADS 64

typedef struct gx_cpu_pool gx_cpu_pool;

/* `thread` is below the pool's size, and no two calls at one time have the same. */
typedef void (*gx_cpu_task)(void *context, size_t thread, int64_t task);

/* `size` counts the caller's thread. NULL when memory runs out. */
gx_cpu_pool *gx_cpu_pool_new(const gx_allocator *allocator, size_t size);
void gx_cpu_pool_free(const gx_allocator *allocator, gx_cpu_pool *pool);

/* Returns when all are done. It cannot fail: without other threads, the caller does them all. */
void gx_cpu_pool_run(gx_cpu_pool *pool, int64_t count, gx_cpu_task work, void *context);

#endif
