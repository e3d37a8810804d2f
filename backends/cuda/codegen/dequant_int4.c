/* Tells a kernel the format of 4-bit weights that it can decode 32 at a time with 16-bit
 * instructions. Any other form is computed element by element.
 *
 *   (code - zero) * scale      low nibble first, in float16 or bfloat16: MatMulNBits
 *   code * scale - drop        low nibble first, in float16: Q4_K
 *   codebook[code] * scale     high nibble first, in float16: NF4 and FP4 */
#include "backends/cuda/codegen/products.h"

#include "base/codebooks.h"
#include "base/dtype.h"

#include <inttypes.h>

/* The entries as halves: all their low bytes, then all their high ones, four in a word. */
static void define_codebook(gx_cuda_source *source, const gx_tensor *codebook) {
    uint32_t words[2 * GX_CODEBOOK_SIZE / 4] = {0};
    for (int code = 0; code < GX_CODEBOOK_SIZE; code++) {
        uint16_t half = 0;
        gx_element_set_real(GX_F16, &half, 0,
                            gx_element_real(codebook->type, codebook->data, code));
        words[code / 4] |= (half & 0xffU) << code % 4 * 8;
        words[(GX_CODEBOOK_SIZE + code) / 4] |= (uint32_t)(half >> 8) << code % 4 * 8;
    }
    gx_text_append(&source->constants, "#define INT4_CODEBOOK");
    for (size_t i = 0; i < GX_COUNT(words); i++)
        gx_text_printf(&source->constants, " 0x%08" PRIx32 "u,", words[i]);
    gx_text_append(&source->constants, "\n");
}

static const char *print_term(gx_cuda_source *source, const gx_vector_axis *run,
                              const gx_expr *term) {
    return gx_print_expr(source->printer, gx_vector_axis_expr(source->algebra, run, term, 0));
}

static void print_dequant_int4(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    gx_printer *printer = source->printer;
    const gx_matmul *matmul = &source->kernel->matmul;
    const gx_quantisation *form = &matmul->right.quantisation;
    gx_vector_axis run = gx_vector_axis_of(algebra, matmul->depth, GX_CUDA_INT4_RUN);

    /* Flipping the sign bit of a signed code adds 8 to it. */
    int signs = form->bounds.low < 0 ? 8 : 0;
    const gx_expr *zero = form->zero ? form->zero : gx_expr_real(algebra, GX_F32, 0);
    const gx_expr *drop = form->offset ? gx_expr_unary(algebra, GX_EXPR_NEG, form->offset) : NULL;
    const gx_expr *codes = matmul->right.read;
    gx_cuda_define(source, "INT4_SIGNS", signs);
    if (form->codebook)
        define_codebook(source, source->kernel->slots[form->codebook->slot].buffer->prim->constant);
    else if (!drop && form->scale_type != matmul->operand_type)
        gx_cuda_define_macro(source, "INT4_WIDE_SCALES", 1);
    gx_cuda_open_method(
        source, "const void *nibbles(index_t batch, index_t column, index_t run, float &zero, "
                "float &scale, float &drop)");
    gx_printer_bind_index(printer, source->kernel->column.index, "column");
    gx_printer_bind_index(printer, source->kernel->batch.index, "batch");
    source->waits_first |= !matmul->right.is_constant;
    gx_printer_bind_index(printer, run.group.index, "run");
    gx_print_line(printer, "zero = %s + %d;", print_term(source, &run, zero), signs);
    gx_print_line(printer, "scale = %s;", print_term(source, &run, form->scale));
    gx_print_line(printer, "drop = %s;", drop ? print_term(source, &run, drop) : "0.0f");
    gx_print_line(printer, "return address_of(b%zu, (index_t)%s);", codes->slot,
                  gx_print_dim(printer, gx_vector_axis_dim(algebra, &run, codes->dim, 0)));
    gx_cuda_close_method(source);
}

void gx_cuda_print_dequant_int4(gx_cuda_source *source, bool needs_order) {
    gx_cuda_define_macro(source, "WEIGHTS_ARE_INT4", source->problem.has_int4_weights);
    if (!source->problem.has_int4_weights)
        return;
    print_dequant_int4(source);
    gx_cuda_define(source, "NEEDS_INT4_IN_ORDER", needs_order);
}
