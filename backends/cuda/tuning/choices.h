/* Each kind of kernel's candidates for a configuration, and what they share. */
#ifndef GX_BACKENDS_CUDA_TUNING_CHOICES_H
#define GX_BACKENDS_CUDA_TUNING_CHOICES_H

#include "backends/cuda/tuning/config.h"
#include "base/checked.h"

#define GX_CUDA_WARP INT64_C(32)
/* Only the device knows how much of a packed batch is padding. So a configuration is judged by the
 * geometric mean of its times for all of the tokens, and for one in this many. */
#define GX_CUDA_SPARSE_BATCH 3

#define GX_CUDA_BARRIER_BYTES 512 /* at the end of a block's shared memory */

/* The least power of two, from `least` to `most`, that is at least `size`; guarded. A constant is
 * returned as it is. Tile shapes are chosen from this, so a range of sizes shares a kernel. A
 * general plan gets `most` for any size, so what is chosen for `most` must be right for all. */
int64_t gx_cuda_size_class(gx_algebra *algebra, const gx_dim *size, int64_t least, int64_t most);

/* The fastest that keeps the precision asked for. */
gx_cuda_arithmetic gx_cuda_arithmetic_for(const gx_cuda_problem *problem, gx_dtype operand_type);

/* Whether 32 bits hold every index of the kernel. It records the guards that keep this true. */
bool gx_cuda_indices_are_narrow(gx_algebra *algebra, const gx_kernel *kernel);

gx_cuda_codes gx_cuda_find_codes(const gx_cuda_problem *problem);

/* Whether TMA can fetch a matmul's left operand. */
bool gx_cuda_maps_left(const gx_cuda_problem *problem);

/* Adds a candidate in its place by time, unless the GPU lacks the resources for it. */
void gx_cuda_offer(const gx_cuda_problem *problem, gx_cuda_configs *list, gx_cuda_config config);

/* The most points along `axis` for which one of the reads in a row kernel's fold is one access. */
int64_t gx_cuda_vector_lanes(const gx_cuda_problem *problem, const gx_expr *fold, gx_axis axis);

void gx_cuda_offer_map(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_row(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_column(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_scan(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_sort(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_recurrence(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_delta_rule(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_greedy(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_gemv(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_mixed_gemm(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_gemm(const gx_cuda_problem *problem, gx_cuda_configs *list);
void gx_cuda_offer_attention(const gx_cuda_problem *problem, gx_cuda_configs *list);

/* A matmul's sizes, or their classes. */
typedef struct gx_cuda_gemm_size {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    int64_t k_tiles;
} gx_cuda_gemm_size;

void gx_cuda_offer_persistent_gemm(const gx_cuda_problem *problem, gx_cuda_gemm_size size,
                                   gx_cuda_arithmetic arithmetic, gx_cuda_configs *list);

/* Attention's sizes, or their classes. */
typedef struct gx_cuda_attention_size {
    int64_t batches;
    int64_t queries;
    int64_t keys;
    int64_t depth;
    int64_t width;
} gx_cuda_attention_size;

void gx_cuda_offer_flash_attention(const gx_cuda_problem *problem, gx_cuda_attention_size size,
                                   gx_cuda_configs *list);

#endif
