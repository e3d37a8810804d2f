/* The generator of each form, and the dialect that they all print in. */
#ifndef GX_BACKENDS_CUDA_CODEGEN_GENERATORS_H
#define GX_BACKENDS_CUDA_CODEGEN_GENERATORS_H

#include "backends/cuda/codegen/source.h"

/* Its context is the gx_cuda_source. */
extern const gx_dialect gx_cuda_dialect;

/* A faster spelling of the operation, or NULL. */
const char *gx_cuda_spell_shortcut(gx_printer *printer, const gx_expr *expr,
                                   const char *const *operands);

/* A constant becomes one of the launch's `uniforms`, while there is room. */
const char *gx_cuda_spell_uniform(gx_printer *printer, const gx_expr *expr, const char *operand);
uint32_t gx_cuda_uniform_bits(const gx_expr *uniform);

/* The float32 that `code` clamps and converts to `type`, if one instruction does both; or NULL. */
const gx_expr *gx_cuda_saturated_value(const gx_expr *code, gx_dtype type);

/* Prints the write of such codes, and says whether all that are `written` are. */
bool gx_cuda_print_saturated_write(gx_printer *printer, size_t slot, const char *offset,
                                   size_t count);

/* "Fold::ADD" and so on. */
const char *gx_cuda_fold_name(gx_expr_op fold);

/* The operand of a fold at every lane, folded into one value. */
const char *gx_cuda_print_group_fold(gx_printer *printer, const gx_expr *fold,
                                     const gx_vector_axis *lanes);

void gx_cuda_generate_map(gx_cuda_source *source); /* scatters too */
void gx_cuda_generate_row(gx_cuda_source *source);
void gx_cuda_generate_column(gx_cuda_source *source);
void gx_cuda_generate_scan(gx_cuda_source *source);
void gx_cuda_generate_sort(gx_cuda_source *source);
void gx_cuda_generate_recurrence(gx_cuda_source *source);
void gx_cuda_generate_delta_rule(gx_cuda_source *source);
void gx_cuda_generate_persistent_rnn(gx_cuda_source *source);
void gx_cuda_generate_greedy(gx_cuda_source *source);
void gx_cuda_generate_gemv(gx_cuda_source *source);
void gx_cuda_generate_gemm(gx_cuda_source *source);
void gx_cuda_generate_persistent_gemm(gx_cuda_source *source);
void gx_cuda_generate_mixed_gemm(gx_cuda_source *source);
void gx_cuda_generate_attention(gx_cuda_source *source);
void gx_cuda_generate_flash_attention(gx_cuda_source *source);

#endif
