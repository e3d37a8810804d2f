/* Chooses the tiles of ../kernels/delta_rule.cu. */
#include "backends/cuda/tuning/choices.h"

enum {
    TEAM = 8,
    LOADERS = 128,
    DEPTH_STEP = 4 * TEAM,
    TILE_ELEMENTS = 2048,
    MOST_TOKENS = 16,
    WIDEST_TILE = 32,
    NARROWEST_TILE = 16
};

/* The size of the kernel's struct Shared. */
static int64_t shared_bytes(const gx_cuda_delta_rule_config *rule) {
    int64_t stage = rule->tokens * (2 * rule->padded_depth + rule->columns + 2);
    int64_t state = rule->columns * (rule->padded_depth + 4);
    int64_t outputs = 2 * rule->tokens * rule->columns;
    return (stage + gx_max(stage, state) + outputs) * (int64_t)sizeof(float);
}

/* A token takes as long as the SM with the most columns needs to issue their arithmetic. Columns
 * that share a team share its reads of keys and queries, but a step needs more threads to load the
 * state quickly. */
void gx_cuda_offer_delta_rule(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    int64_t depth = gx_ceil_div(kernel->delta_rule.depth.extent->constant, DEPTH_STEP) * DEPTH_STEP;
    int64_t batches = gx_cuda_size_class(problem->algebra, kernel->batch.extent, 256, 256);
    int64_t width = gx_cuda_size_class(problem->algebra, kernel->column.extent, 128, 128);
    int64_t tokens = depth * MOST_TOKENS <= TILE_ELEMENTS ? MOST_TOKENS : MOST_TOKENS / 2;
    bool is_step = gx_dim_is(kernel->row.extent, 1);
    for (int64_t columns = WIDEST_TILE; columns >= NARROWEST_TILE; columns /= 2) {
        int64_t blocks_per_sm =
            gx_ceil_div(batches * gx_ceil_div(width, columns), problem->gpu->sm_count);
        for (int64_t shared = 1; shared <= 2; shared++) {
            gx_cuda_delta_rule_config rule = {columns, tokens, depth, shared};
            bool suits = (shared == 1) == (is_step || columns == NARROWEST_TILE);
            double time = (double)(blocks_per_sm * (columns + 4)) * (suits ? 1 : 1.5);
            gx_cuda_offer(problem, list,
                          (gx_cuda_config){GX_CUDA_DELTA_RULE, TEAM * columns / shared + LOADERS,
                                           shared_bytes(&rule), .microseconds = time,
                                           .delta_rule = rule});
        }
    }
}
