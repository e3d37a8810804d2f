/* The public functions of graphexec_blockwise.h. */
#include "backends/nf4_convert.h"
#include "backends/registry.h"
#include "base/checked.h"
#include "base/dtype.h"
#include "base/os/machine.h"
#include "core/options.h"

#include <inttypes.h>
#include <string.h>

enum {
    SMALLEST_BLOCK = 32,
    LARGEST_BLOCK = 4096,
    ARRAY_PADDING = 16,
    COUNT_BITS = 60 /* so that bytes fit too, with room to round up */
};

/* An array that was allocated for the caller. */
typedef struct lent_array {
    struct lent_array *next;
    void *address;
    gx_block *block; /* NULL on the host */
} lent_array;

struct gx_quantizer {
    gx_allocator allocator;
    size_t threads;
    gx_device_list devices; /* none for the host */
    bool uses_oracle;
    lent_array *arrays;
    float nested_book[GX_NESTED_CODES];
};

static gx_status open_quantizer(gx_quantizer *quantizer, gx_memory memory, const gx_options *given,
                                gx_error *error) {
    gx_options options;
    GX_TRY(gx_options_copy(&options, sizeof options, given, error));
    quantizer->threads = options.threads ? options.threads : gx_cpu_count();
    gx_nested_codebook(quantizer->nested_book);
    quantizer->uses_oracle = options.backends && strcmp(options.backends, GX_ORACLE_NAME) == 0;
    if (memory == GX_MEMORY_HOST)
        return GX_OK;
    const gx_backend *backend = gx_registry_for_memory(memory);
    if (!backend)
        return gx_fail(error, GX_INVALID_ARGUMENT, "memory %d is unknown", (int)memory);
    if (memory == GX_MEMORY_WEBGPU && !options.webgpu_device)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "WebGPU memory needs the `webgpu_device` that it belongs to");
    gx_device_options device_options = {.allocator = &quantizer->allocator,
                                        .threads = quantizer->threads,
                                        .cache_folder = options.cache_folder,
                                        .webgpu_device = options.webgpu_device,
                                        .webgpu_adapter = options.webgpu_adapter,
                                        .cuda_device = options.cuda_device};
    return gx_registry_open(backend->name, NULL, &device_options, &quantizer->devices, error);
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

void gx_quantizer_free(gx_quantizer *quantizer, void *array) {
    if (!quantizer)
        return;
    lent_array **link = &quantizer->arrays;
    while (*link && (*link)->address != array)
        link = &(*link)->next;
    lent_array *found = *link;
    if (!found)
        return;
    *link = found->next;
    const gx_opened_device *opened = &quantizer->devices.items[0];
    if (found->block)
        opened->backend->free(opened->device, found->block);
    else
        gx_release(&quantizer->allocator, found->address);
    gx_release(&quantizer->allocator, found);
}

void gx_quantizer_close(gx_quantizer *quantizer) {
    if (!quantizer)
        return;
    while (quantizer->arrays)
        gx_quantizer_free(quantizer, quantizer->arrays->address);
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
    for (gx_blockwise_array array = 0; array < GX_BLOCKWISE_ARRAYS; array++) {
        uintptr_t address = (uintptr_t)gx_blockwise_address(job, array);
        if (gx_blockwise_uses(job, array) &&
            (address == 0 || address % gx_blockwise_bytes(job, array, 1) != 0))
            return gx_fail(error, GX_INVALID_ARGUMENT, "`%s` is %s", gx_blockwise_array_name(array),
                           address == 0 ? "NULL" : "not aligned to its elements");
    }
    return GX_OK;
}

static gx_status describe(const gx_quantizer *quantizer, const gx_blockwise *packed,
                          gx_blockwise_job *job, gx_error *error) {
    if (!quantizer || !packed)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the quantizer and the tensor cannot be NULL");
    GX_TRY(gx_options_copy(&job->packed, sizeof job->packed, packed, error));
    GX_TRY(check_format(job, error));
    job->block_count = gx_ceil_div(job->packed.count, job->packed.block_size);
    job->group_count = gx_ceil_div(job->block_count, GX_NESTED_BLOCKS);
    job->nested_book = quantizer->nested_book;
    return GX_OK;
}

static gx_status convert(gx_quantizer *quantizer, const gx_blockwise_job *job, gx_error *error) {
    if (job->packed.count == 0)
        return GX_OK;
    GX_TRY(check_arrays(job, error));
    const gx_opened_device *opened = &quantizer->devices.items[0];
    if (quantizer->devices.count > 0)
        return opened->backend->convert_blocks(opened->device, job, error);
    if (quantizer->uses_oracle)
        gx_ref_convert_blocks(job, quantizer->threads);
    else
        GX_TRY(gx_cpu_convert_blocks(job, quantizer->threads, error));
    if (job->quantizes && job->packed.is_nested)
        gx_ref_nest_statistics(job, quantizer->threads);
    return GX_OK;
}

gx_status gx_quantize(gx_quantizer *quantizer, gx_dtype type, const void *values,
                      const gx_blockwise *to, void *stream, gx_error *error) {
    gx_blockwise_job job = {
        .quantizes = true, .type = type, .values = (void *)values, .stream = stream};
    GX_TRY(describe(quantizer, to, &job, error));
    return convert(quantizer, &job, error);
}

gx_status gx_dequantize(gx_quantizer *quantizer, const gx_blockwise *from, gx_dtype type,
                        void *values, void *stream, gx_error *error) {
    gx_blockwise_job job = {.type = type, .values = values, .stream = stream};
    GX_TRY(describe(quantizer, from, &job, error));
    return convert(quantizer, &job, error);
}

/* ---- Results that are allocated for the caller ---- */

static gx_status lend(gx_quantizer *quantizer, uint64_t size, void **out, gx_error *error) {
    const gx_opened_device *opened = &quantizer->devices.items[0];
    lent_array *lent = gx_allocate(&quantizer->allocator, 1, sizeof *lent);
    gx_span span = {.size = (size + ARRAY_PADDING - 1) / ARRAY_PADDING * ARRAY_PADDING};
    gx_status status = GX_OK;
    if (lent && quantizer->devices.count > 0)
        status = opened->backend->alloc(opened->device, span.size, &span.block, error);
    if (lent && status == GX_OK)
        lent->address = span.block ? opened->backend->address(opened->device, span)
                                   : gx_allocate(&quantizer->allocator, span.size, 1);
    if (!lent || !lent->address) {
        gx_release(&quantizer->allocator, lent);
        return status != GX_OK ? status : gx_fail(error, GX_NO_MEMORY, "out of host memory");
    }
    *lent = (lent_array){quantizer->arrays, lent->address, span.block};
    quantizer->arrays = lent;
    *out = lent->address;
    return GX_OK;
}

static gx_status lend_results(gx_quantizer *quantizer, gx_blockwise_job *job, gx_error *error) {
    void *arrays[GX_BLOCKWISE_ARRAYS] = {0};
    for (gx_blockwise_array array = 0; array < GX_BLOCKWISE_ARRAYS; array++) {
        bool is_result = job->quantizes != (array == GX_ARRAY_VALUES);
        arrays[array] = gx_blockwise_address(job, array);
        if (is_result && !arrays[array] && gx_blockwise_uses(job, array))
            GX_TRY(lend(quantizer, gx_blockwise_bytes(job, array, job->packed.count),
                        &arrays[array], error));
    }
    job->values = arrays[GX_ARRAY_VALUES];
    job->packed.codes = arrays[GX_ARRAY_CODES];
    job->packed.absmax = arrays[GX_ARRAY_ABSMAX];
    if (job->packed.is_nested) {
        job->packed.absmax_codes = arrays[GX_ARRAY_ABSMAX_CODES];
        job->packed.nested_absmax = arrays[GX_ARRAY_NESTED_ABSMAX];
        job->packed.nested_offset = arrays[GX_ARRAY_NESTED_OFFSET];
    }
    return GX_OK;
}

static gx_status convert_into_new(gx_quantizer *quantizer, gx_blockwise_job *job, gx_error *error) {
    const lent_array *older = quantizer->arrays;
    gx_status status = lend_results(quantizer, job, error);
    if (status == GX_OK)
        status = convert(quantizer, job, error);
    while (status != GX_OK && quantizer->arrays != older)
        gx_quantizer_free(quantizer, quantizer->arrays->address);
    return status;
}

gx_status gx_quantize_new(gx_quantizer *quantizer, gx_dtype type, const void *values,
                          gx_blockwise *to, void *stream, gx_error *error) {
    gx_blockwise_job job = {
        .quantizes = true, .type = type, .values = (void *)values, .stream = stream};
    GX_TRY(describe(quantizer, to, &job, error));
    GX_TRY(convert_into_new(quantizer, &job, error));
    job.packed.size = to->size;
    memcpy(to, &job.packed, to->size < sizeof *to ? to->size : sizeof *to);
    return GX_OK;
}

gx_status gx_dequantize_new(gx_quantizer *quantizer, const gx_blockwise *from, gx_dtype type,
                            void **values, void *stream, gx_error *error) {
    if (!values)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`values` cannot be NULL");
    gx_blockwise_job job = {.type = type, .values = *values, .stream = stream};
    GX_TRY(describe(quantizer, from, &job, error));
    GX_TRY(convert_into_new(quantizer, &job, error));
    *values = job.values;
    return GX_OK;
}
