/* Tells a kernel the format of weights that it decodes in registers: see ../kernels/dequant.cuh.
 * A weight is (level - zero) * scale + offset, where the level is a code or a codebook's entry. */
#include "backends/cuda/codegen/products.h"

#include "base/checked.h"
#include "base/codebooks.h"
#include "base/dtype.h"

#include <inttypes.h>

#define MOST_LANES 8

static void define_words(gx_cuda_source *source, const char *name, const uint32_t *words,
                         size_t count) {
    gx_text_printf(&source->constants, "#define %s", name);
    for (size_t i = 0; i < count; i++)
        gx_text_printf(&source->constants, " 0x%08" PRIx32 "u,", words[i]);
    gx_text_append(&source->constants, "\n");
}

/* As 16-bit operands, the entries have all their low bytes first, and then all their high ones. */
static void define_codebook(gx_cuda_source *source, const gx_tensor *codebook) {
    if (!source->problem.codes.decodes_in_pairs) {
        define_words(source, "CODEBOOK_ENTRIES", codebook->data, GX_CODEBOOK_SIZE);
        return;
    }
    uint32_t words[2 * GX_CODEBOOK_SIZE / 4] = {0};
    for (int code = 0; code < GX_CODEBOOK_SIZE; code++) {
        uint16_t entry = 0;
        gx_element_set_real(source->kernel->matmul.operand_type, &entry, 0,
                            gx_element_real(codebook->type, codebook->data, code));
        words[code / 4] |= (entry & 0xffU) << code % 4 * 8;
        words[(GX_CODEBOOK_SIZE + code) / 4] |= (uint32_t)(entry >> 8) << code % 4 * 8;
    }
    define_words(source, "CODEBOOK_BYTES", words, GX_COUNT(words));
}

static void bind_line(gx_cuda_source *source) {
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, source->kernel->column.index, "column");
}

static void print_scalings(gx_cuda_source *source, int64_t block, size_t most_lanes) {
    gx_algebra *algebra = source->algebra;
    gx_axis depth = source->kernel->matmul.depth;
    const gx_quantisation *form = &source->kernel->matmul.right.quantisation;
    const char *const names[] = {"scales", "zeros", "offsets"};
    const gx_expr *terms[] = {form->scale, source->problem.codes.has_zeros ? form->zero : NULL,
                              form->offset};
    gx_axis blocks = gx_axis_new(algebra, gx_cuda_ceil_div(source, depth.extent, block));
    gx_vector_axis lanes = gx_vector_axis_split(algebra, blocks, most_lanes);
    gx_cuda_define(source, "SCALING_DEPTH", block);
    gx_cuda_define(source, "SCALING_LANES", (int64_t)lanes.count);
    gx_cuda_open_method(source, "void scalings(index_t batch, index_t column, index_t group, "
                                "float *scales, float *zeros, float *offsets)");
    bind_line(source);
    gx_printer_bind_index(source->printer, lanes.group.index, "group");
    for (size_t i = 0; i < GX_COUNT(terms); i++) {
        if (!terms[i])
            continue;
        const char *values[GX_MAX_LANES];
        const gx_dim *first = gx_dim_affine(algebra, blocks.index, block, 0);
        gx_print_lanes(source->printer, &lanes, gx_expr_at(algebra, terms[i], depth.index, first),
                       values);
        for (size_t lane = 0; lane < lanes.count; lane++)
            gx_print_line(source->printer, "%s[%zu] = %s;", names[i], lane, values[lane]);
    }
    gx_cuda_close_method(source);
}

static void print_lines(gx_cuda_source *source) {
    const gx_operand *right = &source->kernel->matmul.right;
    gx_cuda_open_method(source, "const char *codes(index_t batch, index_t column)");
    bind_line(source);
    gx_print_line(source->printer, "return (const char *)address_of(b%zu, (index_t)%s);",
                  right->read->slot, gx_print_dim(source->printer, right->line_start));
    gx_cuda_close_method(source);

    int64_t pitch = source->problem.codes.pitch;
    if (pitch == 0)
        return;
    const gx_dim *line =
        gx_dim_div(source->algebra, right->line_start, gx_dim_constant(source->algebra, pitch));
    gx_cuda_open_method(source, "index_t code_line(index_t batch, index_t column)");
    bind_line(source);
    gx_print_line(source->printer, "return %s;", gx_print_dim(source->printer, line));
    gx_cuda_close_method(source);
}

void gx_cuda_print_dequant(gx_cuda_source *source, int64_t most_block, int64_t span) {
    const gx_kernel *kernel = source->kernel;
    const gx_quantisation *form = &kernel->matmul.right.quantisation;
    const gx_cuda_codes *codes = &source->problem.codes;
    int64_t block = gx_min(form->block, most_block);
    gx_cuda_define_macro(source, "CODE_BITS", codes->bits);
    gx_cuda_define_macro(source, "DECODES_IN_PAIRS", codes->decodes_in_pairs);
    gx_cuda_define(source, "CODES_ARE_SIGNED", form->bounds.low < 0);
    gx_cuda_define(source, "HAS_HIGH_CODE_FIRST", form->packing == GX_PACKING_HIGH_FIRST);
    gx_cuda_define(source, "CODES_ARE_SHUFFLED", form->packing == GX_PACKING_SHUFFLED);
    gx_cuda_define(source, "LEVELS_ARE_WHOLE", !form->codebook && form->has_code_zero);
    gx_cuda_define(source, "FIXED_ZERO",
                   form->zero && !codes->has_zeros ? (int64_t)form->zero->real : 0);
    gx_cuda_define(source, "HAS_ZEROS", codes->has_zeros);
    gx_cuda_define(source, "HAS_OFFSETS", form->offset != NULL);
    gx_cuda_define(source, "HAS_WIDE_SCALES", codes->has_wide_scales);
    if (form->codebook)
        define_codebook(source, kernel->slots[form->codebook->slot].buffer->prim->constant);
    print_lines(source);
    print_scalings(source, block, (size_t)gx_min(gx_ceil_div(span, block), MOST_LANES));
}
