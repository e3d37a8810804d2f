#include "backends/cuda/tuning/choices.h"

int64_t gx_cuda_size_class(gx_algebra *algebra, const gx_dim *size, int64_t least, int64_t most) {
    int64_t bound = 0;
    if (gx_dim_is_constant(size, &bound))
        return bound;
    bound = least;
    while (bound < most && !gx_dim_is_small(algebra, size, bound))
        bound *= 2;
    return bound;
}

gx_cuda_arithmetic gx_cuda_arithmetic_for(const gx_cuda_problem *problem, gx_dtype operand_type) {
    switch (operand_type) {
    case GX_F16:
        return GX_CUDA_F16;
    case GX_BF16:
        return GX_CUDA_BF16;
    case GX_U8:
        return GX_CUDA_U8;
    case GX_I8:
        return GX_CUDA_I8;
    case GX_F8E4M3FN:
        return GX_CUDA_E4M3;
    case GX_F8E5M2:
        return GX_CUDA_E5M2;
    case GX_I32:
        return GX_CUDA_PLAIN_I32;
    default:
        if (problem->gpu->is_turing)
            return GX_CUDA_PLAIN_F32;
        return problem->precision == GX_PRECISION_TF32 ? GX_CUDA_TF32 : GX_CUDA_SPLIT_F32;
    }
}

/* A first result waits for a general plan, and larger tiles take up to twice as long to compile. */
static bool is_slow_to_compile(const gx_cuda_problem *problem, const gx_cuda_config *config) {
    return gx_algebra_is_general(problem->algebra) && config->form == GX_CUDA_PERSISTENT_GEMM &&
           config->gemm.rows * config->gemm.columns > 128L * 128;
}

void gx_cuda_offer(const gx_cuda_problem *problem, gx_cuda_configs *list, gx_cuda_config config) {
    if (is_slow_to_compile(problem, &config))
        return;
    if (config.threads > GX_CUDA_MOST_THREADS || config.shared_bytes > problem->gpu->shared_bytes)
        return;
    GX_PUSH(gx_algebra_arena(problem->algebra), *list, config);
    size_t at = list->count - 1;
    for (; at > 0 && list->items[at - 1].microseconds > config.microseconds; at--)
        list->items[at] = list->items[at - 1];
    list->items[at] = config;
}
