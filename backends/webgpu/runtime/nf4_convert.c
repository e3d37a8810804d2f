/* Runs kernels/nf4_convert.wgsl on an application's buffers, in pieces that fit a binding. */
#include "backends/webgpu/runtime/program.h"
#include "backends/webgpu/wgsl/writer.h"

#include "base/checked.h"

#include <string.h>

extern const char gx_source_nf4_convert_wgsl[];

enum {
    WORD = 4,
    TILE = 4096,             /* the values of a workgroup */
    LARGEST_PIECE = 1 << 27, /* whose workgroups fit one dimension of a grid */
    BOOKS_OFFSET = 256,
    NO_LIMIT = 2
};

/* The shader's structs. Both are written to the device's buffer for symbols. */
typedef struct piece_uniform {
    uint32_t count;
    uint32_t block_size;
    uint32_t block_count;
    uint32_t first_group;
    uint32_t group_count;
    float group_weight;
    uint32_t is_nested;
    uint32_t zero;
} piece_uniform;

typedef struct books_uniform {
    float entries[GX_CODEBOOK_SIZE];
    float limits[GX_CODEBOOK_SIZE];
    uint64_t ranked_codes;
    uint64_t has_sign_bit;
    float nested[GX_NESTED_CODES];
} books_uniform;

typedef enum step_reach {
    BY_TILE,
    BY_GROUP,
    AT_ONCE
} step_reach;

static const struct {
    const char *name;
    step_reach reach;
} steps[] = {{"dequantize", BY_TILE},
             {"quantize", BY_TILE},
             {"sum_groups", BY_GROUP},
             {"find_offset", AT_ONCE},
             {"nest_groups", BY_GROUP}};

typedef struct conversion {
    gx_webgpu_device *device;
    const gx_blockwise_job *job;
    gx_arena arena;
    size_t first_step;
    size_t end_step;
    gx_webgpu_pipeline *pipelines[GX_COUNT(steps)];
} conversion;

/* The steps on statistics read no values, and so need one shader for all types. */
static gx_status prepare(conversion *work, size_t step, gx_error *error) {
    gx_text source = {.arena = &work->arena};
    gx_text_printf(&source,
                   "const VALUES_F32 = %d;\nconst VALUES_F16 = %d;\nconst VALUE_TYPE = %d;\n\n"
                   "fn run_step(group: u32, thread: u32) {\n    %s(group, thread);\n}\n\n%s",
                   GX_F32, GX_F16, (int)(steps[step].reach == BY_TILE ? work->job->type : GX_F32),
                   steps[step].name, gx_source_nf4_convert_wgsl);
    gx_wgsl_link(&source);
    gx_webgpu_program *program = GX_NEW(&work->arena, gx_webgpu_program);
    program->shader =
        (gx_wgsl_shader){source.bytes, steps[step].name, .range_count = GX_BLOCKWISE_ARRAYS};
    program->pipeline = work->pipelines[step] = gx_webgpu_pipeline_take(work->device, source.bytes);
    if (!program->pipeline)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a pipeline");
    return program->pipeline->handle ? GX_OK
                                     : gx_webgpu_pipelines_build(work->device, &program, 1, error);
}

static gx_status write_uniform(gx_webgpu_device *device, uint64_t offset, const void *bytes,
                               size_t size, gx_error *error) {
    gx_webgpu_enter(device);
    device->wgpu.QueueWriteBuffer(device->queue, device->symbols, offset, bytes, size);
    return gx_webgpu_leave(device, "write a buffer", error);
}

static gx_status write_books(const conversion *work, gx_error *error) {
    const gx_codebook *book = gx_codebook_of(work->job->packed.book);
    books_uniform books = {.has_sign_bit = book->has_sign_bit};
    memcpy(books.entries, book->values, sizeof books.entries);
    memcpy(books.nested, work->job->nested_book, sizeof books.nested);
    for (size_t rank = 0; rank < GX_CODEBOOK_SIZE; rank++) {
        books.limits[rank] = rank < book->limit_count ? book->limits[rank] : NO_LIMIT;
        books.ranked_codes |= (uint64_t)book->codes[rank] << 4 * rank;
    }
    return write_uniform(work->device, BOOKS_OFFSET, &books, sizeof books, error);
}

/* The part of an array that belongs to the values from `first` to `end`. */
static WGPUBindGroupEntry bind_array(const conversion *work, gx_blockwise_array array,
                                     int64_t first, int64_t end) {
    const gx_blockwise_job *job = work->job;
    WGPUBindGroupEntry entry = {.binding = GX_WGSL_FIRST_RANGE_BINDING + array,
                                .buffer = gx_blockwise_address(job, array)};
    if (array >= GX_ARRAY_NESTED_ABSMAX) {
        first = 0;
        end = job->packed.count;
    }
    if (entry.buffer) {
        entry.offset = gx_blockwise_bytes(job, array, first);
        entry.size = gx_webgpu_round_up(gx_blockwise_bytes(job, array, end) - entry.offset, WORD);
    } else {
        entry.buffer = work->device->placeholder;
        entry.size = WORD;
    }
    return entry;
}

static gx_status dispatch(const conversion *work, size_t step, int64_t first, int64_t count,
                          gx_error *error) {
    gx_webgpu_device *device = work->device;
    const gx_wgpu *wgpu = &device->wgpu;
    const gx_blockwise_job *job = work->job;
    int64_t block_size = job->packed.block_size;
    piece_uniform piece = {(uint32_t)count,
                           (uint32_t)block_size,
                           (uint32_t)gx_ceil_div(count, block_size),
                           (uint32_t)(first / block_size / GX_NESTED_BLOCKS),
                           (uint32_t)job->group_count,
                           (float)(GX_NESTED_BLOCKS / (double)job->block_count),
                           job->packed.is_nested};
    GX_TRY(write_uniform(device, 0, &piece, sizeof piece, error));
    WGPUBindGroupEntry entries[GX_WGSL_FIRST_RANGE_BINDING + GX_BLOCKWISE_ARRAYS] = {
        {.binding = 0, .buffer = device->symbols, .size = sizeof piece},
        {.binding = 1,
         .buffer = device->symbols,
         .offset = BOOKS_OFFSET,
         .size = sizeof(books_uniform)}};
    for (gx_blockwise_array array = 0; array < GX_BLOCKWISE_ARRAYS; array++)
        entries[GX_WGSL_FIRST_RANGE_BINDING + array] =
            bind_array(work, array, first, first + count);
    const int64_t groups[] = {[BY_TILE] = gx_ceil_div(count, TILE),
                              [BY_GROUP] = gx_ceil_div(piece.block_count, GX_NESTED_BLOCKS),
                              [AT_ONCE] = 1};

    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    WGPUBindGroupDescriptor descriptor = {.layout = work->pipelines[step]->layout,
                                          .entryCount = GX_COUNT(entries),
                                          .entries = entries};
    WGPUBindGroup group = wgpu->DeviceCreateBindGroup(device->handle, &descriptor);
    WGPUComputePassEncoder pass = wgpu->CommandEncoderBeginComputePass(encoder, NULL);
    wgpu->ComputePassEncoderSetPipeline(pass, work->pipelines[step]->handle);
    wgpu->ComputePassEncoderSetBindGroup(pass, 0, group, 0, NULL);
    wgpu->ComputePassEncoderDispatchWorkgroups(pass, (uint32_t)groups[steps[step].reach], 1, 1);
    wgpu->ComputePassEncoderEnd(pass);
    wgpu->ComputePassEncoderRelease(pass);
    gx_status status = gx_webgpu_submit(device, encoder, steps[step].name, error);
    wgpu->BindGroupRelease(group);
    return status;
}

static gx_status check_buffers(const conversion *work, gx_error *error) {
    gx_device *device = (gx_device *)work->device;
    const gx_blockwise_job *job = work->job;
    for (gx_blockwise_array array = 0; array < GX_BLOCKWISE_ARRAYS; array++) {
        void *buffer = gx_blockwise_address(job, array);
        uint64_t size = gx_blockwise_bytes(job, array, job->packed.count);
        gx_block *block = NULL;
        gx_status status = buffer ? gx_webgpu_import(device, buffer, size, &block, error) : GX_OK;
        gx_webgpu_free(device, block);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "`%s`", gx_blockwise_array_name(array));
    }
    return GX_OK;
}

/* A piece is a power of two, and at least 2^20 values with WebGPU's least limits. So it is whole
 * groups, and each array's part starts where a binding may. */
static gx_status convert(void *context, gx_error *error) {
    conversion *work = context;
    int64_t count = work->job->packed.count;
    GX_TRY(check_buffers(work, error));
    for (size_t step = work->first_step; step < work->end_step; step++)
        GX_TRY(prepare(work, step, error));
    GX_TRY(write_books(work, error));
    int64_t piece = LARGEST_PIECE;
    while ((uint64_t)piece * sizeof(float) > work->device->target.binding_limit)
        piece /= 2;
    for (size_t step = work->first_step; step < work->end_step; step++) {
        int64_t end = steps[step].reach == AT_ONCE ? 1 : count;
        for (int64_t first = 0; first < end; first += piece)
            GX_TRY(dispatch(work, step, first, gx_min(piece, end - first), error));
    }
    return GX_OK;
}

gx_status gx_webgpu_convert_blocks(gx_device *opaque, const gx_blockwise_job *job,
                                   gx_error *error) {
    conversion work = {gx_webgpu_device_of(opaque), job, .first_step = job->quantizes};
    work.end_step = job->quantizes && job->packed.is_nested ? GX_COUNT(steps) : work.first_step + 1;
    GX_TRY(gx_webgpu_check_alive(work.device, error));
    gx_arena_init(&work.arena, work.device->allocator);
    gx_status status = gx_arena_guard(&work.arena, convert, &work, error);
    gx_arena_free(&work.arena);
    for (size_t step = 0; step < GX_COUNT(steps); step++)
        if (work.pipelines[step])
            work.pipelines[step]->users--;
    return status;
}
