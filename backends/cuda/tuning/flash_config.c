/* Lists the configurations of ../kernels/flash_attention.cu, and estimates the time of each. */
#include "backends/cuda/tuning/choices.h"

#include <math.h>

enum {
    GROUP_THREADS = 128,
    GROUP_QUERIES = 64,
    PANEL_CHANNELS = 64,
    SPARE_REGISTERS = 40, /* for addresses and the softmax's state */
    RESERVED_BYTES_PER_BLOCK = 1024
};

/* How a block's registers are shared out, by its number of consumer groups. */
static const struct block_shape {
    int64_t groups;
    int64_t blocks_per_sm;
    int64_t consumer_registers;
    int64_t producer_registers;
} block_shapes[] = {{1, 2, 200, 56}, {2, 1, 224, 56}, {3, 1, 152, 56}};

static const int64_t tile_keys[] = {128, 96, 64};

static int64_t line_bytes(int64_t channels) {
    return gx_ceil_div(channels, PANEL_CHANNELS) * GX_CUDA_LINE_BYTES;
}

/* Gives the bytes of the kernel's struct Shared, with as many stages as help and fit. */
static int64_t fit_stages(const gx_cuda_gpu *gpu, gx_cuda_flash_config *flash) {
    int64_t room = (gpu->shared_bytes + RESERVED_BYTES_PER_BLOCK) / flash->blocks_per_sm -
                   RESERVED_BYTES_PER_BLOCK - GX_CUDA_BARRIER_BYTES;
    int64_t queries = flash->queries * line_bytes(flash->depth);
    int64_t stage = flash->keys * (line_bytes(flash->depth) + line_bytes(flash->width));
    flash->query_stages = 2 * queries + 2 * stage <= room ? 2 : 1;
    flash->stages = gx_min((room - flash->query_stages * queries) / stage, 3);
    return flash->query_stages * queries + flash->stages * stage + GX_CUDA_BARRIER_BYTES;
}

/* Fitted to measurements on Hopper, in nanoseconds. Narrow heads are bound by the softmax, and
 * fewer than three groups cannot always keep both it and the products going. */
static double estimate_time(const gx_cuda_problem *problem, const gx_cuda_flash_config *flash,
                            gx_cuda_attention_size size) {
    int64_t groups = flash->queries / GROUP_QUERIES * flash->blocks_per_sm;
    double channels = (double)(flash->padded_depth + flash->padded_width);
    double stalls = groups > 2 ? (flash->overlaps ? 0.96 : 1) : (flash->overlaps ? 1.03 : 1.17);
    stalls *= flash->blocks_per_sm > 1 ? 1.07 : 1;
    double tile = (double)flash->keys * fmax(0.0244 * channels, 2.7 + 0.0148 * channels) + 30;
    double item = (double)groups * ((double)gx_ceil_div(size.keys, flash->keys) * tile * stalls +
                                    2.4 * (double)flash->padded_width) +
                  530;
    double items = (double)size.batches * (double)gx_ceil_div(size.queries, flash->queries);
    return 2000 + item * ceil(items / (double)(problem->gpu->sm_count * flash->blocks_per_sm));
}

static void consider(const gx_cuda_problem *problem, gx_cuda_attention_size size,
                     gx_cuda_flash_config flash, gx_cuda_configs *list) {
    int64_t registers = flash.padded_width / 2 + flash.keys / 2 + flash.overlaps * flash.keys / 4;
    int64_t shared_bytes = fit_stages(problem->gpu, &flash);
    if (registers + SPARE_REGISTERS > flash.consumer_registers || flash.stages < 2)
        return;
    double time = estimate_time(problem, &flash, size);
    if (problem->kernel->stores.items[0].condition) {
        size.queries = gx_ceil_div(size.queries, GX_CUDA_SPARSE_BATCH);
        size.keys = gx_ceil_div(size.keys, GX_CUDA_SPARSE_BATCH);
        time = sqrt(time * estimate_time(problem, &flash, size));
    }
    gx_cuda_offer(
        problem, list,
        (gx_cuda_config){GX_CUDA_FLASH_ATTENTION,
                         (flash.queries / GROUP_QUERIES + 1) * GROUP_THREADS, shared_bytes,
                         gx_cuda_arithmetic_for(problem, problem->kernel->attention.operand_type),
                         time / 1000, .flash = flash});
}

/* A box takes whole panels, so narrower ones would read past the tensor's end. */
static bool suits_tma(const gx_cuda_problem *problem, const gx_operand *operand) {
    const int64_t chunk = GX_CUDA_CHUNK_BYTES / 2;
    return operand->line_stride > 0 && operand->reads.count == 1 &&
           gx_operand_is_stored_as(operand, problem->kernel->attention.operand_type) &&
           gx_dim_divisor(operand->line_start) % chunk == 0 &&
           gx_dim_divisor(operand->along.extent) % PANEL_CHANNELS == 0;
}

void gx_cuda_offer_flash_attention(const gx_cuda_problem *problem, gx_cuda_attention_size size,
                                   gx_cuda_configs *list) {
    const gx_attention *attention = &problem->kernel->attention;
    bool has_strides =
        suits_tma(problem, &attention->keys) && suits_tma(problem, &attention->values);
    for (size_t i = 0; i < GX_COUNT(block_shapes) * GX_COUNT(tile_keys) * 2; i++) {
        const struct block_shape *shape = &block_shapes[i / 2 / GX_COUNT(tile_keys)];
        gx_cuda_flash_config flash = {.depth = size.depth,
                                      .width = size.width,
                                      .padded_depth = gx_ceil_div(size.depth, 16) * 16,
                                      .padded_width = gx_ceil_div(size.width, 32) * 32,
                                      .queries = shape->groups * GROUP_QUERIES,
                                      .keys = tile_keys[i / 2 % GX_COUNT(tile_keys)],
                                      .overlaps = i % 2 == 0,
                                      .blocks_per_sm = shape->blocks_per_sm,
                                      .consumer_registers = shape->consumer_registers,
                                      .producer_registers = shape->producer_registers};
        for (flash.tma = has_strides; flash.tma >= 0; flash.tma--)
            consider(problem, size, flash, list);
    }
}
