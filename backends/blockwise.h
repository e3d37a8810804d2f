/* One call of gx_quantize() or gx_dequantize(), checked and with at least one element. Backends
 * give the same bytes, so they add the nested offset up in the same order:
 *
 *   1. For each group of GX_NESTED_BLOCKS statistics, 32 sums in double take every 32nd. They are
 *      added in halves, and the total / GX_NESTED_BLOCKS is rounded to a float.
 *   2. GX_OFFSET_SUMS sums in double take every GX_OFFSET_SUMS-th of those, and are added in turn.
 */
#ifndef GX_BACKENDS_BLOCKWISE_H
#define GX_BACKENDS_BLOCKWISE_H

#include "base/books.h"

#define GX_OFFSET_SUMS 1024

typedef struct gx_blockwise_job {
    bool quantizes;
    gx_dtype type;
    void *values;
    gx_blockwise packed;
    int64_t block_count;
    int64_t group_count; /* of nested statistics */
    const float *nested_book;
    void *stream;
} gx_blockwise_job;

/* The oracle's, on the host. */
void gx_ref_convert_blocks(const gx_blockwise_job *job, size_t threads);

#endif
