/* Recognises 4-bit weights that a kernel can decode 32 at a time with half-precision instructions,
 * and describes their format to it. Any other form is computed element by element.
 *
 *   (code - zero) * scale     low nibble first: MatMulNBits
 *   code * scale - drop       low nibble first: Q4_K
 *   codebook[code] * scale        high nibble first: NF4 and FP4 */
#include "backends/cuda/codegen/products.h"

#include "base/codebooks.h"
#include "base/dtype.h"

#include <inttypes.h>

#define RUN 32

typedef struct nibble {
    const gx_expr *read;
    int64_t shift; /* within a byte that holds two */
    const gx_expr *zero;
    const gx_expr *scale;
    const gx_expr *drop;
    const gx_tensor *codebook;
} nibble;

/* Only conversions that keep every value from -16 to 16, or every byte. */
static const gx_expr *skip_widening(const gx_expr *expr) {
    while (expr->op == GX_EXPR_CAST && gx_dtype_is_integer(expr->operands[0]->type) &&
           (expr->type == GX_F32 || expr->type == GX_I32 || expr->type == GX_I64))
        expr = expr->operands[0];
    return expr;
}

static bool has_constant(const gx_expr *expr, gx_expr_op op, int64_t value) {
    return expr->op == op && expr->operands[1]->op == GX_EXPR_CONSTANT &&
           expr->operands[1]->integer == value;
}

static bool match_code(const gx_expr *expr, nibble *out) {
    expr = skip_widening(expr);
    bool is_masked = has_constant(expr, GX_EXPR_AND, 15);
    if (is_masked) {
        expr = expr->operands[0];
        out->shift = has_constant(expr, GX_EXPR_SHIFT_RIGHT, 4) ? 4 : 0;
        if (has_constant(expr, GX_EXPR_SHIFT_RIGHT, out->shift))
            expr = expr->operands[0];
        expr = skip_widening(expr);
    }
    out->read = expr;
    if (expr->op != GX_EXPR_READ)
        return false;
    return is_masked ? expr->stored == GX_U8 : expr->stored == GX_U4 || expr->stored == GX_I4;
}

/* The zero must be a small integer, or adding it to 1024 in half precision would round. */
static bool is_small_zero(const gx_expr *zero) {
    nibble unused = {0};
    if (zero->op == GX_EXPR_CONSTANT && zero->type == GX_F32)
        return zero->real >= 0 && zero->real <= 15 && zero->real == (int)zero->real;
    if (zero->op == GX_EXPR_CONSTANT)
        return gx_dtype_is_integer(zero->type) && zero->integer >= 0 && zero->integer <= 15;
    return has_constant(skip_widening(zero), GX_EXPR_AND, 15) || match_code(zero, &unused);
}

/* Only the tables of lowerings are taken for books: their entries are from -1 to 1. */
static bool match_entry(const gx_kernel *kernel, const gx_expr *read, nibble *out) {
    const gx_buffer *buffer = kernel->slots[read->slot].buffer;
    if (buffer->role != GX_BUFFER_CONSTANT || !buffer->prim->node ||
        !gx_dim_is(buffer->count, GX_CODEBOOK_SIZE) || read->dim->term_count != 1)
        return false;
    const gx_atom *index = read->dim->terms[0].factors[0];
    out->codebook = buffer->prim->constant;
    return gx_atom_dim(index) == read->dim && index->data && match_code(index->data, out) &&
           out->read->stored == GX_U8;
}

static bool match_nibble(const gx_kernel *kernel, const gx_expr *expr, nibble *out) {
    if (expr->op == GX_EXPR_SUB) {
        out->drop = expr->operands[1];
        expr = expr->operands[0];
    }
    if (expr->op != GX_EXPR_MUL || expr->type != GX_F32)
        return false;
    out->scale = expr->operands[1];
    const gx_expr *level = skip_widening(expr->operands[0]);
    if (out->drop)
        return match_code(level, out);
    if (level->op == GX_EXPR_READ && level->type == GX_F32)
        return match_entry(kernel, level, out);
    if (level->op == GX_EXPR_SUB && (level->type == GX_F32 || level->type == GX_I32)) {
        out->zero = level->operands[1];
        level = level->operands[0];
    }
    bool scale_is_half = out->scale->op == GX_EXPR_READ && out->scale->stored == GX_F16;
    return scale_is_half && (!out->zero || is_small_zero(out->zero)) && match_code(level, out);
}

/* Whether the lanes are 16 aligned bytes of codes, in order, that share all else. */
static bool match_run(const gx_cuda_source *source, const gx_vector_axis *lanes, nibble *first) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    int64_t per_element = 1;
    for (int64_t lane = 0; lane < RUN; lane++) {
        nibble found = {0};
        if (!match_nibble(
                kernel,
                gx_vector_axis_expr(algebra, lanes, kernel->matmul.right.value, (size_t)lane),
                &found))
            return false;
        if (lane == 0) {
            *first = found;
            per_element = found.read->stored == GX_U8 ? 2 : 1;
        }
        int64_t shift = (lane + (first->codebook != NULL)) % per_element * 4;
        if (found.zero != first->zero || found.scale != first->scale || found.drop != first->drop ||
            found.codebook != first->codebook || found.read->slot != first->read->slot ||
            found.shift != shift ||
            found.read->dim != gx_dim_affine(algebra, first->read->dim, 1, lane / per_element))
            return false;
    }
    return gx_dim_divisor(first->read->dim) % (RUN / per_element) == 0;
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

static bool print_dequant_int4(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    gx_printer *printer = source->printer;
    const gx_matmul *matmul = &source->kernel->matmul;
    if (matmul->operand_type != GX_F16 || gx_dim_divisor(matmul->depth.extent) % RUN != 0 ||
        !gx_dim_is(source->kernel->batch.extent, 1) ||
        !gx_cuda_is_constant(source, matmul->right.value))
        return false;
    const gx_dim *runs = gx_dim_div(algebra, matmul->depth.extent, gx_dim_constant(algebra, RUN));
    gx_vector_axis lanes = {matmul->depth, gx_axis_new(algebra, runs), RUN};
    nibble first = {0};
    if (!match_run(source, &lanes, &first))
        return false;

    /* Flipping the sign bit of a signed code adds 8 to it. */
    int signs = first.read->stored == GX_I4 ? 8 : 0;
    const gx_expr *zero = first.zero ? first.zero : gx_expr_real(algebra, GX_F32, 0);
    gx_cuda_define(source, "INT4_SIGNS", signs);
    if (first.codebook)
        define_codebook(source, first.codebook);
    gx_cuda_open_method(source, "const void *nibbles(index_t column, index_t run, float &zero, "
                                "float &scale, float &drop)");
    gx_printer_bind_index(printer, source->kernel->column.index, "column");
    gx_printer_bind_index(printer, lanes.group.index, "run");
    gx_print_line(printer, "zero = %s + %d;",
                  gx_print_expr(printer, gx_expr_cast(algebra, GX_F32, zero)), signs);
    gx_print_line(printer, "scale = %s;", gx_print_expr(printer, first.scale));
    gx_print_line(printer, "drop = %s;", first.drop ? gx_print_expr(printer, first.drop) : "0.0f");
    gx_print_line(printer, "return address_of(b%zu, (index_t)%s);", first.read->slot,
                  gx_print_dim(printer, first.read->dim));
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
