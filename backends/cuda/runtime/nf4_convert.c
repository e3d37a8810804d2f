/* Launches kernels/nf4_convert.cu on an application's stream. */
#include "backends/cuda/runtime/device.h"

#include "base/checked.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

extern const char gx_source_nf4_convert_cu[];

enum {
    WARP = 32,
    THREADS = 128,
    CHUNK = 8,
    LEAST_CHUNKS = 4, /* of a lane, so that it has several loads in flight */
    CELL_SCALE = 15,
    WIDE_BYTES = 16,
    PREAMBLE_BYTES = 512,
    NARROW_COUNT = INT32_MAX - (1 << 20) /* with room to round up to tiles */
};

/* The kernel's struct Arguments. */
typedef struct kernel_arguments {
    void *arrays[GX_BLOCKWISE_ARRAYS];
    int64_t count;
    int64_t block_count;
    int64_t group_count;
    int64_t aligned_count;
    float book[GX_CODEBOOK_SIZE];
    float cell_limits[WARP];
    uint32_t cell_codes[WARP];
    float nested_book[GX_NESTED_CODES];
} kernel_arguments;

typedef struct kernel_step {
    const char *name;
    unsigned threads;
    int64_t warps;

    /* The steps on statistics leave these as they are, and so need one kernel for all formats. */
    gx_dtype type;
    int64_t block_size;
    int64_t chunks;
    bool has_sign_bit;
    bool is_narrow; /* 32-bit indices are enough */
} kernel_step;

static long cell_of(float limit) {
    return lrintf(fmaf(limit, CELL_SCALE, 0x1p23F + CELL_SCALE) - 0x1p23F);
}

static void fill_cells(const gx_codebook *book, kernel_arguments *arguments) {
    size_t rank = 0;
    for (long cell = 0; cell < WARP; cell++) {
        bool has_limit = rank < book->limit_count && cell_of(book->limits[rank]) == cell;
        arguments->cell_limits[cell] = has_limit ? book->limits[rank] : INFINITY;
        arguments->cell_codes[cell] = book->codes[rank] | book->codes[rank + has_limit] << 4;
        rank += has_limit;
    }
}

static kernel_arguments arguments_of(const gx_blockwise_job *job) {
    const gx_blockwise *packed = &job->packed;
    const gx_codebook *book = gx_codebook_of(packed->book);
    bool is_aligned = (uintptr_t)job->values % WIDE_BYTES == 0 &&
                      (uintptr_t)packed->codes % sizeof(uint32_t) == 0;
    kernel_arguments arguments = {.count = packed->count,
                                  .block_count = job->block_count,
                                  .group_count = job->group_count,
                                  .aligned_count = is_aligned ? packed->count : 0};
    for (gx_blockwise_array array = 0; array < GX_BLOCKWISE_ARRAYS; array++)
        arguments.arrays[array] = gx_blockwise_address(job, array);
    memcpy(arguments.book, book->values, sizeof arguments.book);
    memcpy(arguments.nested_book, job->nested_book, sizeof arguments.nested_book);
    fill_cells(book, &arguments);
    return arguments;
}

static gx_status prepare(gx_cuda_device *device, const kernel_step *step, cu_function *out,
                         gx_error *error) {
    char preamble[PREAMBLE_BYTES];
    (void)snprintf(preamble, sizeof preamble,
                   "\n#define ENTRY_NAME gx_blockwise\n#define STEP %s\nusing Element = %s;\n"
                   "constexpr int THREADS = %u, BLOCK = %d, CHUNKS = %d, HAS_SIGN_BIT = %d;\n"
                   "constexpr float CELL_SCALE = %d;\nusing index_t = %s;\n\n",
                   step->name, gx_cuda_element_type(step->type), step->threads,
                   (int)step->block_size, (int)step->chunks, step->has_sign_bit, CELL_SCALE,
                   step->is_narrow ? "i32" : "i64");
    return gx_cuda_fixed_kernel(device, preamble, gx_source_nf4_convert_cu, "gx_blockwise", out,
                                error);
}

static gx_status launch_step(gx_cuda_device *device, const kernel_step *step, cu_function function,
                             kernel_arguments *arguments, cu_stream stream, gx_error *error) {
    int64_t blocks = gx_min(gx_ceil_div(step->warps, step->threads / WARP), INT32_MAX);
    cu_launch_config config = {
        .grid = {(unsigned)blocks, 1, 1}, .block = {step->threads, 1, 1}, .stream = stream};
    void *pointers[] = {arguments};
    GX_TRY(gx_cuda_enter(device, error));
    return gx_cuda_leave(device, device->driver.launch(&config, function, pointers, NULL),
                         "launch a kernel", error);
}

gx_status gx_cuda_convert_blocks(gx_device *handle, const gx_blockwise_job *job, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    const gx_blockwise *packed = &job->packed;
    int64_t row = (int64_t)WARP * CHUNK;
    int64_t chunks = job->quantizes ? gx_max(packed->block_size / row, LEAST_CHUNKS) : LEAST_CHUNKS;
    const kernel_step steps[] = {
        {job->quantizes ? "quantize" : "dequantize", THREADS,
         gx_ceil_div(packed->count, chunks * row), job->type, packed->block_size, chunks,
         job->quantizes && gx_codebook_of(packed->book)->has_sign_bit,
         packed->count <= NARROW_COUNT},
        {"sum_groups", THREADS, job->group_count, GX_F32, row, 1},
        {"find_offset", GX_OFFSET_SUMS, 1, GX_F32, row, 1},
        {"nest_groups", THREADS, job->group_count, GX_F32, row, 1},
    };
    size_t step_count = job->quantizes && packed->is_nested ? GX_COUNT(steps) : 1;
    cu_function functions[GX_COUNT(steps)] = {0};
    for (size_t i = 0; i < step_count; i++)
        GX_TRY(prepare(device, &steps[i], &functions[i], error));

    kernel_arguments arguments = arguments_of(job);
    for (size_t i = 0; i < GX_COUNT(arguments.arrays); i++) {
        cu_address found = 0;
        if (arguments.arrays[i])
            GX_TRY(gx_cuda_find_on_device(device, arguments.arrays[i], &found, error));
    }
    for (size_t i = 0; i < step_count; i++)
        GX_TRY(launch_step(device, &steps[i], functions[i], &arguments, job->stream, error));
    return GX_OK;
}
