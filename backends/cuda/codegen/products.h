/* What the generators of matmuls and attention share: operands, epilogues and scores. */
#ifndef GX_BACKENDS_CUDA_CODEGEN_PRODUCTS_H
#define GX_BACKENDS_CUDA_CODEGEN_PRODUCTS_H

#include "backends/cuda/codegen/source.h"

/* ---- Operands: see kernels/tile.cuh ---- */

/* A matrix for each batch, whose lines are contiguous in a tile. */
typedef struct gx_cuda_operand {
    const char *method; /* "left" */
    const char *prefix; /* of its constants: "LEFT" */
    const gx_operand *source;
    gx_dtype type;
    gx_axis line;
    const gx_convolution *convolution; /* if set, a line is a Pixel instead */
} gx_cuda_operand;

/* Adds the operand's method and its constants _LANES, _IS_CONSTANT and _LINES_ARE_ADJACENT. */
void gx_cuda_print_operand(gx_cuda_source *source, const gx_cuda_operand *operand);

/* The same for queries, keys and values, with OPERAND and the methods that give their counts. */
void gx_cuda_print_attention_operands(gx_cuda_source *source);

/* Prints `value` at every lane into `to`, in a method whose `group` says which lanes. */
void gx_cuda_print_values(gx_cuda_source *source, const gx_vector_axis *lanes,
                          const gx_expr *value);

/* Adds what kernels/dequant.cuh needs. A scaling serves at most `most_block` steps of the depth,
 * and those of up to `span` steps are loaded together. */
void gx_cuda_print_dequant(gx_cuda_source *source, int64_t most_block, int64_t span);

/* Describe the operands that a persistent GEMM, and a mixed one, fetch by TMA. */
void gx_cuda_add_tensor_maps(gx_cuda_source *source);
void gx_cuda_add_mixed_maps(gx_cuda_source *source);

/* The same for attention's keys and values, in tiles of `keys` that are ordered for runs of `run`.
 */
void gx_cuda_add_key_maps(gx_cuda_source *source, int64_t keys, int64_t run);

/* A function `name(sums, left, right, adds)` that starts a product of 64 rows. */
typedef struct gx_cuda_wgmma {
    const char *name;
    gx_cuda_arithmetic arithmetic; /* of 8 or 16 bits, or tf32 */
    int64_t columns;
    bool has_left_in_registers;
    bool reads_down_lines; /* the right operand's lines hold columns, rather than depth */
} gx_cuda_wgmma;

void gx_cuda_print_wgmma(gx_cuda_source *source, const gx_cuda_wgmma *product);

/* Adds prefetch_constants(), for the small ones. */
void gx_cuda_print_prefetches(gx_cuda_source *source);

/* Adds what kernels/fused_append.cuh needs. */
void gx_cuda_print_fused_appends(gx_cuda_source *source);

/* Adds key_line() and value_line(), for lines that are whole. */
void gx_cuda_print_lines(gx_cuda_source *source, const gx_cuda_lines *lines);

/* ---- Epilogues. A side input is a part that reads memory but does not need the sum, so it can
 * be fetched while the product is still being computed. ---- */

/* Adds fetch_side_inputs(), prefetch_side_inputs() and store_results(), with RESULT_LANES,
 * SIDE_INPUTS and ROW_SIDE_INPUTS, those of them that are fetched anew for each row. */
void gx_cuda_print_epilogue(gx_cuda_source *source, gx_dtype sum_type, size_t most_lanes);

/* Adds TILE_PARTS and is_in_part(), for merged matmuls whose tiles of so many columns each belong
 * to one of them. Otherwise TILE_PARTS is 0. */
void gx_cuda_print_tile_parts(gx_cuda_source *source, int64_t columns);

/* Adds fetch_score_inputs() and score(), with SCORE_INPUTS. */
void gx_cuda_print_score(gx_cuda_source *source);

/* Adds `method(batch, row)`, which gives `value` as a `type`. */
void gx_cuda_print_for_query(gx_cuda_source *source, const char *type, const char *method,
                             const gx_expr *value);

/* Adds key_start() and key_limit(), outside which a query's scores are all masked. HAS_KEY_START
 * and LIMITS_KEYS say whether each helps, and is_dense() is as in gx_key_range; unless `is_wanted`
 * they leave all keys. */
void gx_cuda_print_key_limit(gx_cuda_source *source, bool is_wanted);

#endif
