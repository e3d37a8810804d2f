/* The generators of the tensor-core kernels, and what they share. */
#ifndef GX_BACKENDS_CUDA_CODEGEN_TUNED_H
#define GX_BACKENDS_CUDA_CODEGEN_TUNED_H

#include "backends/cuda/codegen/generate.h"

#define GX_CUDA_MAX_ATTENTION_WIDTH 128
#define GX_CUDA_DECODE_QUERIES 16
#define GX_CUDA_GEMV_ROWS 8
#define GX_CUDA_GEMV_ELEMENTS 49152 /* of the left operand, which stays in shared memory */
#define GX_CUDA_LARGEST_CLUSTER 8
#define GX_CUDA_CHUNK_BYTES 16

gx_status gx_cuda_generate_matmul(gx_cuda_source *source, gx_error *error);
void gx_cuda_generate_gemv(gx_cuda_source *source);
gx_status gx_cuda_generate_attention(gx_cuda_source *source, gx_error *error);

/* ---- Operands: see kernels/tile.cuh ---- */

/* A matrix for each batch, whose lines run `along` the axis that is contiguous in a tile. */
typedef struct gx_cuda_operand {
    const char *method; /* "left" */
    const char *prefix; /* of its constants: "LEFT" */
    const gx_expr *value;
    gx_dtype type;
    gx_axis line;
    gx_axis along;
} gx_cuda_operand;

/* A constant for the preprocessor to test. */
void gx_cuda_define_macro(gx_cuda_source *source, const char *name, int64_t value);

/* How operands are multiplied. The order is that of the OPERAND_ macros. */
typedef enum gx_cuda_arithmetic {
    GX_CUDA_F16,
    GX_CUDA_BF16,
    GX_CUDA_TF32,
    GX_CUDA_SPLIT_F32, /* float32 accuracy from three tf32 products */
    GX_CUDA_PLAIN_F32,
    GX_CUDA_PLAIN_I32
} gx_cuda_arithmetic;

/* The fastest that keeps the precision asked for. */
gx_cuda_arithmetic gx_cuda_arithmetic_for(const gx_cuda_machine *machine, gx_dtype operand_type);

/* Adds the operand's method and its constants _LANES, _IS_CONSTANT and _LINES_ARE_ADJACENT. */
void gx_cuda_print_operand(gx_cuda_source *source, const gx_cuda_operand *operand);

/* Prints `value` at every lane into `to`, in a method whose `group` says which lanes. */
void gx_cuda_print_values(gx_cuda_source *source, const gx_vector_axis *lanes,
                          const gx_expr *value);

/* Whether `expr` may be computed before the kernel's inputs are ready. */
bool gx_cuda_is_constant(const gx_cuda_source *source, const gx_expr *expr);

/* Adds what kernels/dequant_int4.cuh needs, if a matmul's weights are 4-bit codes that it can
 * decode. */
bool gx_cuda_print_dequant_int4(gx_cuda_source *source, bool needs_order);

/* Adds prefetch_constants(), for the small ones. */
void gx_cuda_print_prefetches(gx_cuda_source *source);

/* Adds prefetch_weights(), which the whole grid shares, and PREFETCHES_ALL_WEIGHTS. */
void gx_cuda_print_weight_prefetches(gx_cuda_source *source);

/* Adds what kernels/fused_append.cuh needs. */
void gx_cuda_print_fused_appends(gx_cuda_source *source);

/* How attention's keys and values lie in memory. */
typedef struct gx_cuda_lines {
    bool are_whole; /* each is zeros, a run of elements, or a run of codes; else all this is 0 */
    bool are_paged;
    int64_t key_bits; /* of a code; 0 where none has codes */
    int64_t value_bits;
    bool has_twin_codes; /* a key and its value are coded alike, and start at whole chunks */
} gx_cuda_lines;

gx_cuda_lines gx_cuda_match_lines(const gx_cuda_source *source);

/* Adds key_line() and value_line(), for lines that are whole. */
void gx_cuda_print_lines(gx_cuda_source *source, const gx_cuda_lines *lines);

/* The least power of two, from `least` to `most`, that is at least `size`; guarded. A constant is
 * returned as it is. Tile shapes are chosen from this, so a range of sizes shares a kernel. */
int64_t gx_cuda_size_class(gx_algebra *algebra, const gx_dim *size, int64_t least, int64_t most);

/* ---- Epilogues. A side input is a part that reads memory but does not need the sum, so it can
 * be fetched while the product is still being computed. ---- */

/* Adds fetch_side_inputs() and store_results(), with RESULT_LANES, SIDE_INPUTS and
 * ROW_SIDE_INPUTS, those of them that are fetched anew for each row. */
void gx_cuda_print_epilogue(gx_cuda_source *source, gx_dtype sum_type, size_t most_lanes);

/* Adds fetch_score_inputs() and score(), with SCORE_INPUTS. */
void gx_cuda_print_score(gx_cuda_source *source);

/* Adds key_limit(), past which a query's scores are all masked, and LIMITS_KEYS if that helps. */
void gx_cuda_print_key_limit(gx_cuda_source *source, bool is_wanted);

/* ---- A matmul's tiles: see kernels/matmul.cu ---- */

typedef struct gx_cuda_tiling {
    int rows;
    int columns;
    int warps_down;
    int warps_across;
    gx_cuda_arithmetic arithmetic;
    bool uses_warp_groups;
    int split;
    bool is_streamed; /* a block for each SM works through the tiles */
    int stages;
    size_t sums_offset;  /* 0 where they take the ring's place */
    size_t shared_bytes; /* of the ring and the sums */
} gx_cuda_tiling;

/* It may record guards. */
gx_cuda_tiling gx_cuda_choose_tiling(const gx_cuda_source *source, bool has_int4_weights);

#endif
