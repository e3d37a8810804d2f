/* Prints how attention finds keys and values that it can fetch by whole lines, perhaps through a
 * page table: each line is zeros, lies in memory just as it is needed, or is codes with one scale.
 */
#include "backends/cuda/codegen/products.h"

static void print_line(gx_printer *printer, const gx_operand *operand);

static void print_unmasked_line(gx_printer *printer, const gx_operand *operand) {
    const gx_expr *scale = operand->quantisation.scale;
    if (operand->kind == GX_OPERAND_CHOICE) {
        gx_print_open(printer, "if (%s)", gx_print_expr(printer, operand->condition));
        print_line(printer, operand->then);
        gx_print_close(printer);
        print_line(printer, operand->otherwise);
        return;
    }
    if (operand->kind == GX_OPERAND_QUANTISED)
        gx_print_line(printer, "scale = b%zu + %s;", scale->slot,
                      gx_print_dim(printer, scale->dim));
    if (operand->read)
        gx_print_line(printer, "return b%zu + %s;", operand->read->slot,
                      gx_print_dim(printer, operand->line_start));
    else
        gx_print_line(printer, "return nullptr;");
}

static void print_line(gx_printer *printer, const gx_operand *operand) {
    if (operand->mask)
        gx_print_open(printer, "if (%s)", gx_print_expr(printer, operand->mask));
    print_unmasked_line(printer, operand);
    if (operand->mask) {
        gx_print_close(printer);
        gx_print_line(printer, "return nullptr;");
    }
}

static void print_finder(gx_cuda_source *source, const char *method, const gx_operand *operand) {
    const gx_kernel *kernel = source->kernel;
    gx_cuda_open_method(source, "const void *%s(index_t batch, index_t key, const F16 *&scale)",
                        method);
    gx_printer_bind_index(source->printer, kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, kernel->attention.key.index, "key");
    print_line(source->printer, operand);
    gx_cuda_close_method(source);
}

void gx_cuda_print_lines(gx_cuda_source *source, const gx_cuda_lines *lines) {
    const gx_attention *attention = &source->kernel->attention;
    gx_cuda_define(source, "KEY_CODE_BITS", lines->key_bits);
    gx_cuda_define(source, "VALUE_CODE_BITS", lines->value_bits);
    print_finder(source, "key_line", &attention->keys);
    print_finder(source, "value_line", &attention->values);
}
