/* Prints how attention finds keys and values that it can fetch by whole lines, perhaps through a
 * page table: each line is zeros, lies in memory just as it is needed, or is codes with one scale.
 */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"
#include "ir/analysis/operand.h"

/* What the lines of all an operand's tiers have in common. */
typedef struct line_survey {
    gx_algebra *algebra;
    gx_dtype type;
    const gx_attention *attention;
    int64_t code_bits;    /* 0 while no line has codes */
    bool has_loose_codes; /* that do not start at a chunk */
    bool is_paged;
} line_survey;

static int64_t chunk_elements(gx_dtype type) {
    return (int64_t)((size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(type));
}

/* The templates decode signed codes in bytes, times one half for each line. */
static bool has_line_codes(const gx_operand *line) {
    const gx_quantisation *form = &line->quantisation;
    return line->kind == GX_OPERAND_QUANTISED && form->packing == GX_PACKING_LOW_FIRST &&
           gx_dtype_bits(line->read->stored) == 8 && form->bounds.low < 0 && !form->zero &&
           !form->offset && form->block == GX_WHOLE_LINE && form->scale_type == GX_F16;
}

static bool is_whole_line(line_survey *seen, const gx_operand *line) {
    bool has_codes = has_line_codes(line);
    if ((!has_codes && !gx_operand_is_stored_as(line, seen->type)) || !line->line_start)
        return false;
    int64_t alignment = gx_dim_divisor(line->line_start);
    seen->is_paged |= line->page_table &&
                      (seen->attention->is_decode ||
                       gx_expr_uses(seen->algebra, line->page_table, seen->attention->key.index));
    if (has_codes) {
        if (seen->code_bits && seen->code_bits != line->quantisation.bits)
            return false;
        seen->code_bits = line->quantisation.bits;
        seen->has_loose_codes |= alignment % GX_CUDA_CHUNK_BYTES != 0;
    }
    return alignment % (chunk_elements(seen->type) / gx_operand_per_read(line)) == 0;
}

static bool has_whole_lines(line_survey *seen, const gx_operand *operand) {
    const gx_dim *channel = operand->along.index;
    if (gx_dim_divisor(operand->along.extent) % chunk_elements(seen->type) != 0 ||
        !gx_operand_rounds_as(operand, seen->type) ||
        (operand->mask && gx_expr_uses(seen->algebra, operand->mask, channel)))
        return false;
    if (operand->kind == GX_OPERAND_CHOICE)
        return !gx_expr_uses(seen->algebra, operand->condition, channel) &&
               has_whole_lines(seen, operand->then) && has_whole_lines(seen, operand->otherwise);
    return operand->kind == GX_OPERAND_ZEROS || is_whole_line(seen, operand);
}

/* Whether a key has codes just where its value does. */
static bool are_coded_alike(const gx_operand *keys, const gx_operand *values) {
    if (keys->kind != values->kind || keys->mask != values->mask)
        return false;
    return keys->kind != GX_OPERAND_CHOICE ||
           (keys->condition == values->condition && are_coded_alike(keys->then, values->then) &&
            are_coded_alike(keys->otherwise, values->otherwise));
}

gx_cuda_lines gx_cuda_match_lines(const gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    line_survey keys = {source->algebra, attention->operand_type, attention};
    line_survey values = keys;
    if (!has_whole_lines(&keys, &attention->keys) || !has_whole_lines(&values, &attention->values))
        return (gx_cuda_lines){0};
    return (gx_cuda_lines){.are_whole = true,
                           .are_paged = keys.is_paged && values.is_paged,
                           .key_bits = keys.code_bits,
                           .value_bits = values.code_bits,
                           .has_twin_codes = keys.code_bits == values.code_bits &&
                                             !keys.has_loose_codes && !values.has_loose_codes &&
                                             are_coded_alike(&attention->keys, &attention->values)};
}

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
