/* Prints Hopper's warp group products, whose every width has a list of registers of its own. */
#include "backends/cuda/codegen/products.h"

static const char *const shapes[] = {
    [GX_CUDA_F16] = "k16.f32.f16.f16",   [GX_CUDA_BF16] = "k16.f32.bf16.bf16",
    [GX_CUDA_TF32] = "k8.f32.tf32.tf32", [GX_CUDA_U8] = "k32.s32.u8.s8",
    [GX_CUDA_I8] = "k32.s32.s8.s8",      [GX_CUDA_E4M3] = "k32.f32.e4m3.e4m3",
    [GX_CUDA_E5M2] = "k32.f32.e5m2.e5m2"};

/* What follows the signs: whether each operand in shared memory is transposed. */
static const char *transposes(const gx_cuda_wgmma *product) {
    if (product->arithmetic > GX_CUDA_BF16)
        return "";
    if (!product->has_left_in_registers)
        return ", 0, 0";
    return product->reads_down_lines ? ", 1" : ", 0";
}

void gx_cuda_print_wgmma(gx_cuda_source *source, const gx_cuda_wgmma *product) {
    gx_text *text = &source->constants;
    bool in_registers = product->has_left_in_registers;
    bool is_integer = product->arithmetic == GX_CUDA_U8 || product->arithmetic == GX_CUDA_I8;
    int sums = (int)product->columns / 2;
    int right = sums + (in_registers ? 4 : 1);
    source->wants_arch_features = true;
    gx_text_printf(text,
                   "\nINLINE void %s(%s (*sums)[4], %s, u64 right, bool adds) {\n"
                   "    asm volatile(\"{ .reg .pred adds; setp.ne.b32 adds, %%%d, 0; \"\n"
                   "        \"wgmma.mma_async.sync.aligned.m64n%d%s {",
                   product->name, is_integer ? "int" : "float",
                   in_registers ? "const u32 (&left)[4]" : "u64 left", right + 1, 2 * sums,
                   shapes[product->arithmetic]);
    for (int i = 0; i < sums; i++)
        gx_text_printf(text, "%s%%%d", i ? ", " : "", i);
    if (in_registers)
        gx_text_printf(text, "}, {%%%d, %%%d, %%%d, %%%d}", sums, sums + 1, sums + 2, sums + 3);
    else
        gx_text_printf(text, "}, %%%d", sums);
    gx_text_printf(text, ", %%%d, adds%s%s; }\"\n        :", right, is_integer ? "" : ", 1, 1",
                   transposes(product));
    for (int i = 0; i < sums; i++)
        gx_text_printf(text, "%s \"+%c\"(sums[%d][%d])", i ? "," : "", is_integer ? 'r' : 'f',
                       i / 4, i % 4);
    gx_text_printf(text, "\n        : %s, \"l\"(right), \"r\"((int)adds));\n}\n",
                   in_registers ? "\"r\"(left[0]), \"r\"(left[1]), \"r\"(left[2]), \"r\"(left[3])"
                                : "\"l\"(left)");
}
