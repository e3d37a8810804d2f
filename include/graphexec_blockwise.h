/* Blockwise 4-bit quantisation in bitsandbytes' NF4 and FP4 formats, with 64-bit counts. */
#ifndef GRAPHEXEC_BLOCKWISE_H
#define GRAPHEXEC_BLOCKWISE_H

#include <graphexec.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gx_book {
    GX_BOOK_FP4 = 0,
    GX_BOOK_NF4 = 1
} gx_book;

/* The blocks whose statistics share one `nested_absmax`. */
#define GX_NESTED_BLOCKS 256

/* A quantised tensor, whose element i is book[code i] * absmax[i / block_size]. Zero it, set `size`
 * to its sizeof, then set what you need. All counts below round up. On WebGPU, each pointer is a
 * WGPUBuffer. */
typedef struct gx_blockwise {
    size_t size;
    gx_book book;
    int64_t count;      /* of elements */
    int64_t block_size; /* a power of two from 32 to 4096 */
    void *codes;        /* count / 2 bytes; an even element is in the high nibble */
    float *absmax;      /* for each block */

    /* With nested statistics, `absmax` is only scratch for quantising, and then may be NULL. */
    bool is_nested;
    uint8_t *absmax_codes; /* for each block */
    float *nested_absmax;  /* for each GX_NESTED_BLOCKS blocks */
    float *nested_offset;  /* one */
} gx_blockwise;

/* It converts arrays in one kind of memory, and serves one thread at a time. */
typedef struct gx_quantizer gx_quantizer;

/* Of `options` only `threads`, `cache_folder` and the devices count: WebGPU memory needs
 * `webgpu_device`. On the host, `backends` may be "cpu_ref" for plain loops. `options` and
 * `allocator` may be NULL. */
GX_API gx_status gx_quantizer_open(gx_memory memory, const gx_options *options,
                                   const gx_allocator *allocator, gx_quantizer **out,
                                   gx_error *error);

/* Work that was queued on a stream must have finished. It frees the arrays that it still has. */
GX_API void gx_quantizer_close(gx_quantizer *quantizer);

/* `values` has `count` elements of float32, float16 or bfloat16. On CUDA the work is queued on
 * `stream`, a CUstream of the primary context (NULL for the default), and is not waited for; the
 * first call for a type, book and block size compiles a kernel. On WebGPU it is submitted
 * to the device's queue. Only CUDA looks at `stream`. */
GX_API gx_status gx_quantize(gx_quantizer *quantizer, gx_dtype type, const void *values,
                             const gx_blockwise *to, void *stream, gx_error *error);
GX_API gx_status gx_dequantize(gx_quantizer *quantizer, const gx_blockwise *from, gx_dtype type,
                               void *values, void *stream, gx_error *error);

/* The same, but they first allocate each array of the result that is NULL, and on failure none.
 * Its length is padded to a multiple of 16 bytes, so `codes` may be viewed as any wider type. */
GX_API gx_status gx_quantize_new(gx_quantizer *quantizer, gx_dtype type, const void *values,
                                 gx_blockwise *to, void *stream, gx_error *error);
GX_API gx_status gx_dequantize_new(gx_quantizer *quantizer, const gx_blockwise *from, gx_dtype type,
                                   void **values, void *stream, gx_error *error);

/* Frees one such array, which no work on a stream may still use. It passes over any other. */
GX_API void gx_quantizer_free(gx_quantizer *quantizer, void *array);

#ifdef __cplusplus
}
#endif

#endif
