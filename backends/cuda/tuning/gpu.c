#include "backends/cuda/tuning/gpu.h"

#include "base/checked.h"

#define KIB INT64_C(1024)

/* A GEMV keeps its 16-bit left operand in shared memory, and for each row up to this many bytes of
 * padding and partial sums. */
#define GEMV_ROW_OVERHEAD (4 * KIB)
#define MOST_GEMV_ELEMENTS 49152

/* Beyond these, a plain float32 matmul gains more than decoding its weights first costs. */
#define FLOAT32_CODED_ROWS 128

/* With four channels each, a thread then has 32 sums in registers. */
#define WINDOW_TILE 8

/* What a team of 32 keeps in registers. */
#define PARTIAL_LENGTH 256

/* A worker of ../kernels/delta_rule.cu then keeps 32 elements of the state. */
#define MAX_DELTA_RULE_DEPTH 256

/* Two tiles of 16 keys and values, and the queries, then fit in 64 KB. */
#define TURING_FLOAT32_HEAD 192

/* A recurrent layer's hidden values fit in shared memory, and its units among the blocks. */
#define WIDEST_LAYER 8192
#define MOST_BLOCK_UNITS INT64_C(128)

/* What float32 weights may take a second time. */
#define CORRECTION_BYTES (2048 * KIB * KIB)

static const gx_cuda_gpu gpus[] = {
    {75, 40, 64 * KIB, 0, 1024, .is_turing = true},
    {80, 108, 163 * KIB, 2048, 2048},
    {86, 84, 99 * KIB, 0, 1024},
    {87, 16, 163 * KIB, 0, 2048},
    {89, 142, 99 * KIB, 0, 1024},
    {90, 132, 227 * KIB, 4096, 2048, .has_dependent_launch = true, .has_clusters = true,
     .has_wgmma = true},
    {100, 148, 227 * KIB, 0, 2048, .has_dependent_launch = true, .has_clusters = true},
    {103, 148, 227 * KIB, 0, 2048, .has_dependent_launch = true, .has_clusters = true},
    {120, 188, 99 * KIB, 0, 1024, .has_dependent_launch = true, .has_clusters = true},
    {121, 48, 99 * KIB, 0, 1024, .has_dependent_launch = true, .has_clusters = true},
};

gx_cuda_gpu gx_cuda_gpu_of(int arch) {
    for (size_t i = 0; i < GX_COUNT(gpus); i++) {
        if (gpus[i].arch == arch)
            return gpus[i];
    }
    return (gx_cuda_gpu){arch, 128, 99 * KIB, 0, 1024};
}

static gx_dtype f32_operand_type(gx_precision precision) {
    if (precision == GX_PRECISION_FP16)
        return GX_F16;
    return precision == GX_PRECISION_BF16 ? GX_BF16 : GX_F32;
}

/* Tiles of 128 by 256 then give each SM work, even in a matmul of 1,024 columns. */
static int64_t ample_rows(const gx_cuda_gpu *gpu) {
    int64_t rows = 512;
    while (2 * rows <= (int64_t)32 * gpu->sm_count)
        rows *= 2;
    return rows;
}

gx_fusion_policy gx_cuda_fusion_policy(const gx_cuda_gpu *gpu, gx_precision precision) {
    bool splits_weights = gpu->has_wgmma && precision == GX_PRECISION_MODEL;
    int64_t fitting = (gpu->shared_bytes - GX_CUDA_GEMV_ROWS * GEMV_ROW_OVERHEAD) / 2;
    int64_t widest_layer = gx_min(WIDEST_LAYER, gpu->sm_count * MOST_BLOCK_UNITS);
    return (gx_fusion_policy){.has_matmul = true,
                              .max_attention_width = GX_CUDA_MAX_ATTENTION_WIDTH,
                              .max_float32_attention_width =
                                  gpu->is_turing ? TURING_FLOAT32_HEAD : 0,
                              .max_slots = GX_CUDA_MAX_SLOTS,
                              .depth_step = 16,
                              .has_byte_products = true,
                              .has_code_products = true,
                              .has_float8_products = gpu->has_wgmma,
                              .correction_bytes = splits_weights ? CORRECTION_BYTES : 0,
                              .few_scores = 1 << 20,
                              .packed_tokens = 4096,
                              .has_gated_matmul = true,
                              .has_expert_matmuls = true,
                              .chains_norms = true,
                              .max_delta_rule_depth = MAX_DELTA_RULE_DEPTH,
                              .decode_queries = GX_CUDA_DECODE_QUERIES,
                              .decodes_in_pages = true,
                              .ample_rows = ample_rows(gpu),
                              .window_tile = WINDOW_TILE,
                              .widest_layer = widest_layer,
                              .partial_length = PARTIAL_LENGTH,
                              .splits_orders = true,
                              .shares_work = true,
                              .depth_blocks = 2 * (int64_t)gpu->sm_count,
                              .f32_operand_type = f32_operand_type(precision),
                              .rounds_to_tf32 = precision == GX_PRECISION_TF32,
                              .has_float32_gemv = true,
                              .wants_code_lines = true,
                              .float32_coded_rows = FLOAT32_CODED_ROWS,
                              .gemv_rows = GX_CUDA_GEMV_ROWS,
                              .gemv_elements = gx_min(fitting, MOST_GEMV_ELEMENTS)};
}

/* The driver takes 1 KiB more for each. */
int64_t gx_cuda_shared_share(const gx_cuda_gpu *gpu, int64_t blocks_per_sm) {
    return (gpu->shared_bytes + KIB) / blocks_per_sm - KIB;
}

int64_t gx_cuda_usable_sms(const gx_cuda_gpu *gpu, int64_t cluster, int64_t blocks_per_sm) {
    if (cluster <= 2)
        return gpu->sm_count;
    return gx_max(blocks_per_sm > 1 ? gpu->sm_count * 10 / 11 : gpu->sm_count * 6 / 7, 1);
}
