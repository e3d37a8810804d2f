/* Chooses how the warps of ../kernels/gemv.cu share the depth and the columns. */
#include "backends/cuda/tuning/choices.h"

enum {
    CHUNK = 8,
    STEP_RUNS = 4,
    INT4_RUN_CHUNKS = 4,
    TILE_COLUMNS = 16,
    ROUND_CHUNKS = 8, /* of each column of a lane: 64 registers in all */
    LEAST_WARPS = 8,
    MOST_WARPS = 12
};

/* The size of the kernel's struct Shared. */
static int64_t shared_bytes(const gx_cuda_gemv_config *gemv, int64_t steps, int64_t warps) {
    int64_t chunks = steps * STEP_RUNS * gemv->run_chunks;
    int64_t left_bytes = (gx_ceil_div(chunks, 8) * 8 + 4) * GX_CUDA_CHUNK_BYTES;
    int64_t sum_bytes = 2 * warps * (TILE_COLUMNS * gemv->tiles + 4) * (int64_t)sizeof(float);
    return gemv->most_rows * (left_bytes + sum_bytes);
}

/* One round should cover the depth, so that a block has all its first weights before its inputs
 * arrive; and few blocks leave room on the SMs for the next kernel to do the same. */
void gx_cuda_offer_gemv(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    int64_t batches = gx_cuda_size_class(algebra, kernel->batch.extent, 8, 128);
    int64_t sm_count = gx_max(problem->gpu->sm_count / batches, 1); /* for each batch */
    gx_cuda_gemv_config gemv = {kernel->matmul.most_rows,
                                problem->has_int4_weights ? INT4_RUN_CHUNKS : 1};
    int64_t depth = gx_dim_pin(algebra, kernel->matmul.depth.extent);
    int64_t columns = gx_dim_pin(algebra, kernel->column.extent);
    int64_t steps = gx_ceil_div(depth, gemv.run_chunks * STEP_RUNS * CHUNK);
    int64_t most_steps = ROUND_CHUNKS / gemv.run_chunks;
    int64_t warps = gx_ceil_div(steps, most_steps);
    if (warps <= LEAST_WARPS || warps > MOST_WARPS)
        warps = LEAST_WARPS;
    gemv.round_steps = gx_min(most_steps, gx_ceil_div(steps, warps));
    bool has_many_tiles = gx_ceil_div(columns, TILE_COLUMNS) > sm_count;
    gemv.tiles = has_many_tiles && 2 * gemv.round_steps <= most_steps ? 2 : 1;
    gemv.blocks_per_sm = warps == LEAST_WARPS ? 2 : 1;
    int64_t shares = gx_ceil_div(columns, TILE_COLUMNS * gemv.tiles);
    gemv.blocks = gx_ceil_div(shares, gx_ceil_div(shares, gemv.blocks_per_sm * sm_count));
    gx_cuda_offer(problem, list,
                  (gx_cuda_config){
                      GX_CUDA_GEMV, warps * GX_CUDA_WARP, shared_bytes(&gemv, steps, warps),
                      gx_cuda_arithmetic_for(problem, kernel->matmul.operand_type), .gemv = gemv});
}
