/* Tells a kernel the format of 4-bit weights that it can decode 32 at a time with 16-bit
 * instructions. Any other form is computed element by element.
 *
 *   (code - zero) * scale      low nibble first, in float16 or bfloat16: MatMulNBits
 *   code * scale - drop        low nibble first, in float16: Q4_K
 *   codebook[code] * scale     high nibble first, in float16: NF4 and FP4 */
#include "backends/cuda/codegen/products.h"

#include "base/codebooks.h"
#include "base/dtype.h"
#include "ir/analysis/operand.h"

#include <inttypes.h>

#define RUN 32

/* Only the tables of lowerings will do: their entries are from -1 to 1. */
static const gx_tensor *known_codebook(const gx_kernel *kernel, const gx_expr *entry) {
    const gx_buffer *buffer = kernel->slots[entry->slot].buffer;
    bool is_known = buffer->role == GX_BUFFER_CONSTANT && buffer->prim->node &&
                    gx_dim_is(buffer->count, GX_CODEBOOK_SIZE);
    return is_known ? buffer->prim->constant : NULL;
}

/* A zero that is no code would be rounded when it is added to the decoder's bias. */
static bool has_known_formula(const gx_kernel *kernel) {
    const gx_quantisation *form = &kernel->matmul.right.quantisation;
    gx_dtype type = kernel->matmul.operand_type;
    if (form->codebook)
        return type == GX_F16 && form->packing == GX_PACKING_HIGH_FIRST && !form->zero &&
               !form->offset && known_codebook(kernel, form->codebook);
    if (form->packing != GX_PACKING_LOW_FIRST)
        return false;
    if (form->offset)
        return type == GX_F16 && !form->zero;
    return (type == GX_F16 || type == GX_BF16) && form->has_code_zero;
}

static bool can_decode(const gx_kernel *kernel) {
    const gx_matmul *matmul = &kernel->matmul;
    const gx_operand *weights = &matmul->right;
    return weights->kind == GX_OPERAND_QUANTISED && weights->quantisation.bits == 4 &&
           weights->quantisation.block >= RUN && weights->is_constant && !weights->mask &&
           gx_operand_rounds_as(weights, matmul->operand_type) && has_known_formula(kernel) &&
           gx_dim_divisor(matmul->depth.extent) % RUN == 0 && gx_dim_is(kernel->batch.extent, 1);
}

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

static bool print_dequant_int4(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    gx_printer *printer = source->printer;
    const gx_matmul *matmul = &source->kernel->matmul;
    const gx_quantisation *form = &matmul->right.quantisation;
    if (!can_decode(source->kernel))
        return false;
    const gx_dim *runs = gx_dim_div(algebra, matmul->depth.extent, gx_dim_constant(algebra, RUN));
    gx_vector_axis run = {matmul->depth, gx_axis_new(algebra, runs), RUN};
    if (!gx_operand_lies_in_runs(algebra, &matmul->right, run.group.index, RUN))
        return false;

    /* Flipping the sign bit of a signed code adds 8 to it. */
    int signs = form->bounds.low < 0 ? 8 : 0;
    const gx_expr *zero = form->zero ? form->zero : gx_expr_real(algebra, GX_F32, 0);
    const gx_expr *drop = form->offset ? gx_expr_unary(algebra, GX_EXPR_NEG, form->offset) : NULL;
    const gx_expr *codes = matmul->right.read;
    gx_cuda_define(source, "INT4_SIGNS", signs);
    if (form->codebook)
        define_codebook(source, known_codebook(source->kernel, form->codebook));
    else if (!drop && form->scale_type != matmul->operand_type)
        gx_cuda_define_macro(source, "INT4_WIDE_SCALES", 1);
    gx_cuda_open_method(source, "const void *nibbles(index_t column, index_t run, float &zero, "
                                "float &scale, float &drop)");
    gx_printer_bind_index(printer, source->kernel->column.index, "column");
    gx_printer_bind_index(printer, run.group.index, "run");
    gx_print_line(printer, "zero = %s + %d;", print_term(source, &run, zero), signs);
    gx_print_line(printer, "scale = %s;", print_term(source, &run, form->scale));
    gx_print_line(printer, "drop = %s;", drop ? print_term(source, &run, drop) : "0.0f");
    gx_print_line(printer, "return address_of(b%zu, (index_t)%s);", codes->slot,
                  gx_print_dim(printer, gx_vector_axis_dim(algebra, &run, codes->dim, 0)));
    gx_cuda_close_method(source);
    return true;
}

bool gx_cuda_print_dequant_int4(gx_cuda_source *source, bool needs_order) {
    bool has_int4_weights = print_dequant_int4(source);
    gx_cuda_define_macro(source, "WEIGHTS_ARE_INT4", has_int4_weights);
    if (has_int4_weights)
        gx_cuda_define(source, "NEEDS_INT4_IN_ORDER", needs_order);
    return has_int4_weights;
}
