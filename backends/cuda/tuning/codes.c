/* Finds whether a matmul's weights can be decoded in registers, and how: see
 * ../kernels/dequant.cuh. Any others are computed element by element. */
#include "backends/cuda/tuning/choices.h"

#include "base/codebooks.h"
#include "base/dtype.h"
#include "ir/analysis/operand.h"

/* Only the tables of lowerings will do, whose entries are known and near 1. */
static const gx_tensor *known_codebook(const gx_kernel *kernel, const gx_expr *entry) {
    const gx_buffer *buffer = kernel->slots[entry->slot].buffer;
    bool is_known = buffer->role == GX_BUFFER_CONSTANT && buffer->prim->node &&
                    gx_dim_is(buffer->count, GX_CODEBOOK_SIZE);
    return is_known ? buffer->prim->constant : NULL;
}

static bool holds_entries(gx_dtype type, const gx_tensor *codebook) {
    bool holds = true;
    for (int code = 0; code < GX_CODEBOOK_SIZE; code++) {
        double entry = gx_element_real(codebook->type, codebook->data, code);
        uint16_t rounded = 0;
        gx_element_set_real(type, &rounded, 0, entry);
        holds &= gx_element_real(type, &rounded, 0) == entry;
    }
    return holds;
}

/* A level must be exact in 16 bits, or else as near as float16 makes it. The scale of 8-bit codes
 * is so small that what rounding takes from it would underflow. */
static bool decodes_in_pairs(const gx_cuda_problem *problem) {
    const gx_matmul *matmul = &problem->kernel->matmul;
    const gx_quantisation *form = &matmul->right.quantisation;
    gx_dtype type = matmul->operand_type;
    if (type == GX_F32 || (type == GX_BF16 && problem->gpu->is_turing))
        return false;
    if (form->codebook)
        return !form->zero && !form->offset &&
               (type == GX_F16 ||
                holds_entries(type, known_codebook(problem->kernel, form->codebook)));
    if (form->packing == GX_PACKING_HIGH_FIRST || !form->has_code_zero)
        return false;
    if (form->offset)
        return type == GX_F16 && !form->zero && form->bits <= 4;
    return form->bits <= 4 || (type == GX_F16 && form->scale_type == GX_F16);
}

static bool lies_in_chunks(const gx_operand *weights) {
    int64_t chunk_bits = (int64_t)GX_CUDA_CHUNK_BYTES * 8;
    int64_t depth = 0;
    return weights->line_start && gx_dim_is_constant(weights->along.extent, &depth) && depth > 0 &&
           depth % GX_CUDA_RUN_CODES == 0 && depth * weights->quantisation.bits % chunk_bits == 0 &&
           gx_dim_divisor(weights->line_start) %
                   (chunk_bits / (int64_t)gx_dtype_bits(weights->read->stored)) ==
               0;
}

static bool can_decode(const gx_kernel *kernel) {
    const gx_matmul *matmul = &kernel->matmul;
    const gx_operand *weights = &matmul->right;
    const gx_expr *codebook = weights->quantisation.codebook;
    gx_dtype type = matmul->operand_type;
    return weights->kind == GX_OPERAND_QUANTISED &&
           (type == GX_F16 || type == GX_BF16 || type == GX_F32) && !weights->mask &&
           !weights->reads.has_faults && gx_operand_rounds_as(weights, type) &&
           (!codebook || known_codebook(kernel, codebook)) && lies_in_chunks(weights) &&
           gx_dim_is_constant(kernel->column.extent, NULL);
}

static int64_t find_pitch(gx_algebra *algebra, const gx_kernel *kernel) {
    const gx_operand *weights = &kernel->matmul.right;
    const gx_dim *column = kernel->column.index;
    const gx_dim *first =
        gx_dim_at(algebra, weights->line_start, column, gx_dim_constant(algebra, 0));
    const gx_dim *rest = gx_dim_sub(algebra, weights->line_start, first);
    int64_t pitch = gx_dim_divisor(rest);
    bool is_regular = pitch * gx_operand_per_read(weights) >= weights->along.extent->constant &&
                      rest == gx_dim_affine(algebra, column, pitch, 0) &&
                      gx_dim_divisor(first) % pitch == 0;
    return is_regular ? pitch : 0;
}

gx_cuda_codes gx_cuda_find_codes(const gx_cuda_problem *problem) {
    const gx_kernel *kernel = problem->kernel;
    if (kernel->kind != GX_KERNEL_MATMUL || !can_decode(kernel))
        return (gx_cuda_codes){0};
    const gx_quantisation *form = &kernel->matmul.right.quantisation;
    gx_dtype type = kernel->matmul.operand_type;
    bool in_pairs = decodes_in_pairs(problem);
    gx_cuda_codes codes = {
        .bits = form->bits,
        .pitch = find_pitch(problem->algebra, kernel),
        .has_run_factors = form->block >= GX_CUDA_RUN_CODES && !form->offset,
        .decodes_in_pairs = in_pairs,
        .has_zeros = form->zero && !(form->has_code_zero && form->zero->op == GX_EXPR_CONSTANT),
        .has_wide_scales = in_pairs && !form->offset && form->scale_type != type &&
                           !(form->codebook && type == GX_F16)};
    codes.term_bytes = (int64_t)(1 + codes.has_zeros + (codes.has_wide_scales || form->offset)) *
                       (in_pairs ? 2 : 4);
    return codes;
}
