/* One call of gx_quantize() or gx_dequantize(), checked and with at least one element. CUDA and
 * the host give the same bytes, so they add the nested offset up in the same order:
 *
 *   1. For each group of GX_NESTED_BLOCKS statistics, 32 sums in double take every 32nd. They are
 *      added in halves, and the total / GX_NESTED_BLOCKS is rounded to a float.
 *   2. GX_OFFSET_SUMS sums in double take every GX_OFFSET_SUMS-th of those, and are added in turn.
 */
#ifndef GX_BACKENDS_NF4_CONVERT_H
#define GX_BACKENDS_NF4_CONVERT_H

#include "base/codebooks.h"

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

typedef enum gx_blockwise_array {
    GX_ARRAY_VALUES,
    GX_ARRAY_CODES,
    GX_ARRAY_ABSMAX,
    GX_ARRAY_ABSMAX_CODES,
    GX_ARRAY_NESTED_ABSMAX,
    GX_ARRAY_NESTED_OFFSET,
    GX_BLOCKWISE_ARRAYS
} gx_blockwise_array;

const char *gx_blockwise_array_name(gx_blockwise_array array);
bool gx_blockwise_uses(const gx_blockwise_job *job, gx_blockwise_array array);

/* NULL for an array that the job does not use. */
void *gx_blockwise_address(const gx_blockwise_job *job, gx_blockwise_array array);

/* What the first `count` values need of an array. */
uint64_t gx_blockwise_bytes(const gx_blockwise_job *job, gx_blockwise_array array, int64_t count);

/* ---- On the host ---- */

float gx_blockwise_absmax(const gx_blockwise_job *job, int64_t block);

/* The oracle's loops and the fast ones. Both leave it to the last function to nest statistics. */
void gx_ref_convert_blocks(const gx_blockwise_job *job, size_t threads);
gx_status gx_cpu_convert_blocks(const gx_blockwise_job *job, size_t threads, gx_error *error);
void gx_ref_nest_statistics(const gx_blockwise_job *job, size_t threads);

#endif
