/* What kernels on 8-bit codes need of the dialect: their scales as arguments, and conversions that
 * saturate by themselves. */
#include "backends/cuda/codegen/generators.h"

#include "base/dtype.h"

#include <string.h>

const char *gx_cuda_spell_uniform(gx_printer *printer, const gx_expr *expr, const char *operand) {
    gx_cuda_source *source = printer->context;
    const gx_expr *constant = expr->operands[0];
    size_t at = 0;
    while (at < source->uniform_count && source->uniforms[at] != expr)
        at++;
    if (constant->op != GX_EXPR_CONSTANT || at == GX_CUDA_MAX_UNIFORMS)
        return operand;
    source->uniforms[at] = expr;
    source->uniform_count += at == source->uniform_count;
    if (constant->type == GX_F32)
        return gx_arena_printf(printer->arena, "bit_cast<float>(uniforms[%zu])", at);
    return gx_arena_printf(printer->arena, "(%s)uniforms[%zu]", gx_cuda_value_type(expr->type), at);
}

uint32_t gx_cuda_uniform_bits(const gx_expr *uniform) {
    const gx_expr *constant = uniform->operands[0];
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

bool gx_cuda_print_saturated_write(gx_printer *printer, size_t slot, const char *offset,
                                   size_t count) {
    gx_dtype type = printer->kernel->slots[slot].buffer->type;
    const gx_expr *values[GX_MAX_LANES] = {0};
    bool rounds = gx_dtype_is_integer(type);
    for (size_t i = 0; i < count; i++) {
        values[i] = printer->written ? gx_cuda_saturated_value(printer->written[i], type) : NULL;
        if (!values[i])
            return false;
        rounds &= values[i]->op == GX_EXPR_ROUND;
    }
    gx_text list = {.arena = printer->arena};
    for (size_t i = 0; i < count; i++)
        gx_text_printf(&list, "%s%s", i ? ", " : "",
                       gx_print_expr(printer, rounds ? values[i]->operands[0] : values[i]));
    gx_print_line(printer, "store_saturated<%zu, %s>(b%zu, %s, {%s});", count,
                  rounds ? "true" : "false", slot, offset, list.bytes);
    return true;
}
