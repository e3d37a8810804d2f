/* What kernels on 8-bit codes need of the dialect: their scales as arguments, and conversions that
 * saturate by themselves. */
#include "backends/cuda/codegen/generators.h"

#include "base/dtype.h"

#include <string.h>

const char *gx_cuda_spell_uniform(gx_printer *printer, const gx_expr *expr, const char *operand) {
    gx_cuda_source *source = printer->context;
    const gx_expr *constant = expr->operands[0];
    size_t at = 0;
    while (at < source->uniform_count && source->uniforms[at] != constant)
        at++;
    if (constant->op != GX_EXPR_CONSTANT || at == GX_CUDA_MAX_UNIFORMS)
        return operand;
    source->uniforms[at] = constant;
    source->uniform_count += at == source->uniform_count;
    if (constant->type == GX_F32)
        return gx_arena_printf(printer->arena, "bit_cast<float>(uniforms[%zu])", at);
    return gx_arena_printf(printer->arena, "(%s)uniforms[%zu]", gx_cuda_value_type(expr->type), at);
}

uint32_t gx_cuda_uniform_bits(const gx_expr *constant) {
    if (constant->type != GX_F32)
        return (uint32_t)constant->integer;
    float value = (float)constant->real;
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static const gx_expr *within(const gx_expr *expr, gx_expr_op op, double bound) {
    bool matches = expr && expr->op == op && expr->type == GX_F32 &&
                   expr->operands[1]->op == GX_EXPR_CONSTANT && expr->operands[1]->real == bound;
    return matches ? expr->operands[0] : NULL;
}

const gx_expr *gx_cuda_saturated_value(const gx_expr *code, gx_dtype type) {
    bool converts = code->op == GX_EXPR_CAST
                        ? code->type == type && (type == GX_I8 || type == GX_U8)
                        : code->op == GX_EXPR_NARROW && code->stored == type &&
                              (type == GX_F8E4M3FN || type == GX_F8E5M2);
    if (!converts)
        return NULL;
    return within(within(code->operands[0], GX_EXPR_MIN, gx_dtype_highest(type)), GX_EXPR_MAX,
                  gx_dtype_lowest(type));
}
