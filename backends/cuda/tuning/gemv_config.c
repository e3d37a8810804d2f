/* Chooses how the warps of ../kernels/gemv.cu share the depth and the columns. */
#include "backends/cuda/tuning/choices.h"

#include "base/dtype.h"

enum {
    STEP_RUNS = 4,
    TILE_COLUMNS = 16,
    ROUND_CHUNKS = 8, /* of each column of a lane: 64 registers in all */
    LEAST_WARPS = 8,
    MOST_WARPS = 12,
    LEAST_SLOTS = 3,
    MOST_SLOTS = 8,
    ROUND_BYTES = 32, /* of each column of a lane, in a slot of a ring */
    STREAMED_BYTES = 6 << 20
};

typedef struct gemv_size {
    int64_t columns;
    int64_t steps;
    int64_t run_bytes;
    int64_t sm_count; /* for each batch */
} gemv_size;

/* The size of the kernel's struct Shared. */
static int64_t shared_bytes(const gx_kernel *kernel, const gx_cuda_gemv_config *gemv, int64_t steps,
                            int64_t warps) {
    int64_t chunks = steps * STEP_RUNS * gemv->run_chunks;
    int64_t left_bytes = (gx_ceil_div(chunks, 8) * 8 + 4) * GX_CUDA_CHUNK_BYTES;
    int64_t sums = gemv->most_rows * 2 * gemv->warps_deep * (gemv->columns + 4);
    int64_t folds = warps * gx_max((int64_t)kernel->fold_count, 1);
    int64_t zeros = gemv->scales_sums ? STEP_RUNS * gemv->run_chunks : 1;
    return gemv->most_rows * left_bytes +
           (zeros + gx_ceil_div(sums + folds, 4)) * GX_CUDA_CHUNK_BYTES;
}

/* The size of its struct Slot, and of two barriers. */
static int64_t slot_bytes(const gx_cuda_problem *problem, gemv_size size,
                          const gx_cuda_gemv_config *gemv) {
    int64_t runs = STEP_RUNS * gemv->warps_deep * gemv->round_steps;
    int64_t padding = size.run_bytes > GX_CUDA_CHUNK_BYTES ? 16 : 4 * size.run_bytes;
    int64_t bytes = runs * size.run_bytes + padding;
    if (problem->codes.bits > 0) {
        int64_t block =
            gx_min(problem->kernel->matmul.right.quantisation.block, GX_CUDA_GEMV_BLOCK);
        bytes += (runs * GX_CUDA_RUN_CODES / block + 8) * problem->codes.term_bytes;
    }
    return gemv->columns * bytes + 2 * (int64_t)sizeof(uint64_t);
}

/* Warps that a short depth would leave idle take other columns, as far as there is a thread to
 * finish each. Blocks are the fewest that need no more turns than `most_blocks` would. */
static void share_columns(gemv_size size, int64_t warps, int64_t most_blocks,
                          gx_cuda_gemv_config *gemv) {
    gemv->warps_deep = warps;
    gemv->columns = TILE_COLUMNS * gemv->tiles;
    while (gemv->warps_deep % 4 == 0 && gemv->warps_deep / 2 * gemv->round_steps >= size.steps &&
           2 * gemv->columns * gemv->most_rows <= warps * GX_CUDA_WARP &&
           gemv->columns * most_blocks < size.columns) {
        gemv->warps_deep /= 2;
        gemv->columns *= 2;
    }
    int64_t shares = gx_ceil_div(size.columns, gemv->columns);
    gemv->blocks = gx_ceil_div(shares, gx_ceil_div(shares, most_blocks));
}

/* One round should cover the depth, so that a block has all its first weights before its inputs
 * arrive; and few blocks leave room on the SMs for the next kernel to do the same. */
static void offer_loads(const gx_cuda_problem *problem, gemv_size size, gx_cuda_config config,
                        gx_cuda_configs *list) {
    gx_cuda_gemv_config *gemv = &config.gemv;
    int64_t most_steps = ROUND_CHUNKS / gemv->run_chunks;
    int64_t warps = gx_ceil_div(size.steps, most_steps);
    if (warps <= LEAST_WARPS || warps > MOST_WARPS)
        warps = LEAST_WARPS;
    gemv->round_steps = gx_min(most_steps, gx_ceil_div(size.steps, warps));
    bool has_many_tiles = gx_ceil_div(size.columns, TILE_COLUMNS) > size.sm_count;
    gemv->tiles = has_many_tiles && 2 * gemv->round_steps <= most_steps ? 2 : 1;
    gemv->blocks_per_sm = warps == LEAST_WARPS ? 2 : 1;
    share_columns(size, warps, gemv->blocks_per_sm * size.sm_count, gemv);
    gemv->fold_threads = GX_CUDA_WARP;
    config.threads = warps * GX_CUDA_WARP;
    config.shared_bytes = shared_bytes(problem->kernel, gemv, size.steps, warps);
    gx_cuda_offer(problem, list, config);
}

/* The blocks fill every SM. Fewer would let the next kernel start sooner, but then two of its
 * blocks land on some SMs, and all wait for those. */
static void offer_ring(const gx_cuda_problem *problem, gemv_size size, gx_cuda_config config,
                       gx_cuda_configs *list) {
    gx_cuda_gemv_config *gemv = &config.gemv;
    int64_t runs = ROUND_BYTES / size.run_bytes;
    gemv->ring = true;
    gemv->scales_sums =
        gemv->most_rows <= 2 && problem->codes.decodes_in_pairs && problem->codes.has_run_factors;
    gemv->round_steps = gx_min(runs, gx_ceil_div(size.steps, LEAST_WARPS));
    gemv->tiles = 2 * gemv->round_steps <= runs ? 2 : 1;
    gemv->fold_threads = LEAST_WARPS / gemv->most_rows * GX_CUDA_WARP;
    for (gemv->blocks_per_sm = 2; gemv->blocks_per_sm > 0; gemv->blocks_per_sm--) {
        share_columns(size, LEAST_WARPS, gemv->blocks_per_sm * size.sm_count, gemv);
        int64_t fixed = shared_bytes(problem->kernel, gemv, size.steps, LEAST_WARPS);
        int64_t each = slot_bytes(problem, size, gemv);
        int64_t room = gx_cuda_shared_share(problem->gpu, gemv->blocks_per_sm);
        gemv->slots = gx_min((room - fixed) / each, MOST_SLOTS);
        config.threads = (LEAST_WARPS + gemv->slots) * GX_CUDA_WARP;
        config.shared_bytes = fixed + gemv->slots * each;
        if (gemv->slots >= LEAST_SLOTS) {
            gx_cuda_offer(problem, list, config);
            return;
        }
    }
}

static bool lies_in_lines(const gx_cuda_problem *problem, int64_t chunk) {
    const gx_matmul *matmul = &problem->kernel->matmul;
    const gx_operand *weights = &matmul->right;
    return problem->codes.bits > 0 ||
           (gx_operand_is_stored_as(weights, matmul->operand_type) && !weights->mask &&
            weights->reads.count == 1 && weights->line_start &&
            gx_dim_divisor(weights->line_start) % chunk == 0 &&
            gx_dim_divisor(matmul->depth.extent) % chunk == 0);
}

void gx_cuda_offer_gemv(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    gx_dtype type = kernel->matmul.operand_type;
    int64_t bits = problem->codes.bits;
    int64_t chunk = (int64_t)((size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(type));
    int64_t run = bits > 0 ? GX_CUDA_RUN_CODES : chunk;
    int64_t depth = gx_dim_pin(problem->algebra, kernel->matmul.depth.extent);
    int64_t batches = gx_cuda_size_class(problem->algebra, kernel->batch.extent, 8, 128);
    gemv_size size = {gx_dim_pin(problem->algebra, kernel->column.extent),
                      gx_ceil_div(depth, run * STEP_RUNS),
                      bits > 0 ? run * bits / 8 : GX_CUDA_CHUNK_BYTES,
                      gx_max(problem->gpu->sm_count / batches, 1)};
    gx_cuda_config config = {GX_CUDA_GEMV,
                             .arithmetic = type == GX_F32 ? GX_CUDA_PLAIN_F32
                                                          : gx_cuda_arithmetic_for(problem, type),
                             .microseconds = 1, .gemv = {kernel->matmul.most_rows, run / chunk}};
    offer_loads(problem, size, config, list);
    double bytes =
        (double)batches * (double)size.columns * (double)(size.steps * STEP_RUNS * size.run_bytes);
    config.microseconds = bytes >= STREAMED_BYTES ? 0 : 2;
    if (problem->gpu->has_clusters && size.steps > 0 && lies_in_lines(problem, chunk))
        offer_ring(problem, size, config, list);
}
