/* The public functions of graphexec_blockwise.h. */
#include "backends/blockwise.h"
#include "backends/registry.h"
#include "base/checked.h"
#include "base/dtype.h"
#include "base/system.h"

#include <inttypes.h>
#include <string.h>

enum {
    SMALLEST_BLOCK = 32,
    LARGEST_BLOCK = 4096,
    COUNT_BITS = 60 /* so that bytes fit too, with room to round up */
};

struct gx_quantizer {
    gx_allocator allocator;
    size_t threads;
    gx_device_list devices; /* none for the host */
    float nested_book[GX_NESTED_CODES];
};

static gx_status open_quantizer(gx_quantizer *quantizer, gx_memory memory, const gx_options *given,
                                gx_error *error) {
    gx_options options = {0};
    if (given && given->size < sizeof given->size)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the options' `size` is not set");
    if (given)
        memcpy(&options, given, given->size < sizeof options ? given->size : sizeof options);
    quantizer->threads = options.threads ? options.threads : gx_cpu_count();
    gx_nested_book(quantizer->nested_book);
    if (memory == GX_MEMORY_HOST)
        return GX_OK;
    if (memory != GX_MEMORY_CUDA)
        return gx_fail(error, GX_UNSUPPORTED, "only host and CUDA memory can be quantised");
    gx_device_options device_options = {.allocator = &quantizer->allocator,
                                        .threads = quantizer->threads,
                                        .cache_folder = options.cache_folder,
                                        .cuda_device = options.cuda_device};
    return gx_registry_open("cuda", NULL, &device_options, &quantizer->devices, error);
}

gx_status gx_quantizer_open(gx_memory memory, const gx_options *options,
                            const gx_allocator *allocator, gx_quantizer **out, gx_error *error) {
    if (!out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`out` cannot be NULL");
    *out = NULL;
    allocator = allocator ? allocator : gx_allocator_default();
    if (!allocator->allocate || !allocator->release)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the allocator lacks a function");
    gx_quantizer *quantizer = gx_allocate(allocator, 1, sizeof *quantizer);
    if (!quantizer)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    quantizer->allocator = *allocator;
    gx_status status = open_quantizer(quantizer, memory, options, error);
    if (status == GX_OK)
        *out = quantizer;
    else
        gx_quantizer_close(quantizer);
    return status;
}

void gx_quantizer_close(gx_quantizer *quantizer) {
    if (!quantizer)
        return;
    if (quantizer->devices.count > 0)
        quantizer->devices.items[0].backend->close(quantizer->devices.items[0].device);
    gx_allocator allocator = quantizer->allocator;
    gx_release(&allocator, quantizer);
}

static gx_status check_format(const gx_blockwise_job *job, gx_error *error) {
    const gx_blockwise *packed = &job->packed;
    int64_t block = packed->block_size;
    if (job->type != GX_F32 && job->type != GX_F16 && job->type != GX_BF16)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "values of %s cannot be quantised; use float32, float16 or bfloat16",
                       gx_dtype_name(job->type));
    if ((unsigned)packed->book > GX_BOOK_NF4)
        return gx_fail(error, GX_INVALID_ARGUMENT, "book %d is unknown", (int)packed->book);
    if (block < SMALLEST_BLOCK || block > LARGEST_BLOCK || (block & (block - 1)) != 0)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the block size %" PRId64 " is not a power of two from %d to %d", block,
                       SMALLEST_BLOCK, LARGEST_BLOCK);
    if (packed->count < 0 || packed->count >> COUNT_BITS != 0)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the count %" PRId64 " is out of range",
                       packed->count);
    return GX_OK;
}

static gx_status check_arrays(const gx_blockwise_job *job, gx_error *error) {
    const gx_blockwise *packed = &job->packed;
    const struct {
        const char *name;
        const void *address;
        size_t alignment;
        bool is_used;
    } arrays[] = {
        {"values", job->values, gx_dtype_bits(job->type) / 8, true},
        {"codes", packed->codes, 1, true},
        {"absmax", packed->absmax, sizeof(float), job->quantizes || !packed->is_nested},
        {"absmax_codes", packed->absmax_codes, 1, packed->is_nested},
        {"nested_absmax", packed->nested_absmax, sizeof(float), packed->is_nested},
        {"nested_offset", packed->nested_offset, sizeof(float), packed->is_nested},
    };
    for (size_t i = 0; i < GX_COUNT(arrays); i++) {
        uintptr_t address = (uintptr_t)arrays[i].address;
        if (arrays[i].is_used && (address == 0 || address % arrays[i].alignment != 0))
            return gx_fail(error, GX_INVALID_ARGUMENT, "`%s` is %s", arrays[i].name,
                           address == 0 ? "NULL" : "not aligned to its elements");
    }
    return GX_OK;
}

static gx_status convert(gx_quantizer *quantizer, const gx_blockwise *packed, gx_blockwise_job job,
                         gx_error *error) {
    if (!quantizer || !packed)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the quantizer and the tensor cannot be NULL");
    if (packed->size < sizeof packed->size)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tensor's `size` is not set");
    memcpy(&job.packed, packed, packed->size < sizeof *packed ? packed->size : sizeof *packed);
    GX_TRY(check_format(&job, error));
    if (job.packed.count == 0)
        return GX_OK;
    GX_TRY(check_arrays(&job, error));
    job.block_count = gx_ceil_div(job.packed.count, job.packed.block_size);
    job.group_count = gx_ceil_div(job.block_count, GX_NESTED_BLOCKS);
    job.nested_book = quantizer->nested_book;
    const gx_opened_device *opened = &quantizer->devices.items[0];
    if (quantizer->devices.count > 0)
        return opened->backend->convert_blocks(opened->device, &job, error);
    gx_ref_convert_blocks(&job, quantizer->threads);
    return GX_OK;
}

gx_status gx_quantize(gx_quantizer *quantizer, gx_dtype type, const void *values,
                      const gx_blockwise *to, void *stream, gx_error *error) {
    gx_blockwise_job job = {
        .quantizes = true, .type = type, .values = (void *)values, .stream = stream};
    return convert(quantizer, to, job, error);
}

gx_status gx_dequantize(gx_quantizer *quantizer, const gx_blockwise *from, gx_dtype type,
                        void *values, void *stream, gx_error *error) {
    gx_blockwise_job job = {.type = type, .values = values, .stream = stream};
    return convert(quantizer, from, job, error);
}
