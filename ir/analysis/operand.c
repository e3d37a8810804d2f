#include "ir/analysis/operand.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "ir/analysis/convolution.h"
#include "ir/analysis/quantisation.h"
#include "ir/analysis/reads.h"

/* Choices may share their parts, so a tree of them can be far larger than its expression. */
#define MOST_CHOICES 64

typedef struct describer {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    gx_axis along;
    size_t choices;
} describer;

static bool is_zero(const gx_expr *expr) {
    if (expr->op != GX_EXPR_CONSTANT)
        return false;
    return gx_dtype_is_float(expr->type) ? expr->real == 0 : expr->integer == 0;
}

bool gx_expr_is_masked(const gx_expr *expr) {
    return (expr->op == GX_EXPR_BRANCH || expr->op == GX_EXPR_SELECT) && is_zero(expr->operands[2]);
}

bool gx_expr_is_padded(const gx_expr *expr) {
    return expr->op == GX_EXPR_BRANCH && expr->operands[2]->op == GX_EXPR_UNIFORM;
}

int64_t gx_operand_per_read(const gx_operand *operand) {
    if (operand->kind != GX_OPERAND_QUANTISED)
        return 1;
    return (int64_t)gx_dtype_bits(operand->read->stored) / operand->quantisation.bits;
}

/* Returns what lies under the masks and the rounding. An inner condition that reads memory may be
 * safe only where the outer one holds, so the two are not joined. */
static const gx_expr *peel(gx_algebra *algebra, gx_operand *out) {
    const gx_expr *expr = out->value;
    if (gx_expr_is_padded(expr)) {
        out->mask = expr->operands[0];
        out->padding = expr->operands[2];
        return expr->operands[1];
    }
    for (;;) {
        const gx_expr *first = expr->operands[0];
        if (gx_expr_is_masked(expr) && (!out->mask || gx_reads_of(algebra, first).count == 0)) {
            out->mask = out->mask ? gx_expr_binary(algebra, GX_EXPR_AND, out->mask, first) : first;
            expr = expr->operands[1];
        } else if (expr->op == GX_EXPR_NARROW && gx_operand_rounds_as(out, expr->stored)) {
            out->rounding = expr->stored;
            expr = first;
        } else {
            return expr;
        }
    }
}

static void locate(gx_algebra *algebra, gx_operand *out) {
    const gx_dim *along = out->along.index;
    const gx_dim *per_read = gx_dim_constant(algebra, gx_operand_per_read(out));
    const gx_dim *place = out->quantisation.packing == GX_PACKING_SHUFFLED
                              ? gx_shuffled_word(algebra, along)
                              : gx_dim_div(algebra, along, per_read);
    const gx_dim *start = gx_dim_sub(algebra, out->read->dim, place);
    out->line_start = gx_dim_uses(algebra, start, along) ? NULL : start;
    out->page_table = gx_reads_of_dim(algebra, out->read->dim).last;
}

static gx_operand describe(describer *work, const gx_expr *value);

static const gx_operand *describe_part(describer *work, const gx_expr *value) {
    gx_operand *part = GX_NEW(gx_algebra_arena(work->algebra), gx_operand);
    *part = describe(work, value);
    return part;
}

static gx_operand describe(describer *work, const gx_expr *value) {
    gx_algebra *algebra = work->algebra;
    gx_operand out = {.value = value,
                      .along = work->along,
                      .reads = gx_reads_of(algebra, value),
                      .is_constant = gx_reads_only_constants(algebra, work->kernel, value),
                      .rounding = GX_NONE};
    const gx_expr *core = peel(algebra, &out);
    gx_quantisation quantisation;
    if (is_zero(core)) {
        out.kind = GX_OPERAND_ZEROS;
    } else if (core->op == GX_EXPR_READ) {
        out.kind = GX_OPERAND_PLAIN;
        out.read = core;
    } else if (core->op == GX_EXPR_BRANCH && work->choices++ < MOST_CHOICES) {
        out.kind = GX_OPERAND_CHOICE;
        out.condition = core->operands[0];
        out.then = describe_part(work, core->operands[1]);
        out.otherwise = describe_part(work, core->operands[2]);
    } else if (out.reads.has_integers &&
               gx_quantisation_find(algebra, core, work->along, &quantisation)) {
        out.kind = GX_OPERAND_QUANTISED;
        out.quantisation = quantisation;
        if (quantisation.packing != GX_PACKING_OTHER)
            out.read = gx_reads_of(algebra, quantisation.code).last;
    }
    if (out.read)
        locate(algebra, &out);
    return out;
}

static void fill_in(gx_algebra *algebra, const gx_kernel *kernel, gx_operand *operand,
                    gx_axis along) {
    *operand = describe(&(describer){algebra, kernel, along}, operand->value);
}

/* -1 unless it is constant. */
static int64_t take_stride(gx_algebra *algebra, const gx_dim **offset, const gx_dim *index) {
    const gx_dim *stride = gx_dim_take_stride(algebra, offset, index);
    return stride && gx_dim_is_constant(stride, NULL) ? stride->constant : -1;
}

static void find_strides(gx_algebra *algebra, gx_operand *operand, gx_axis batch, gx_axis line) {
    const gx_dim *rest = operand->line_start;
    if (operand->kind != GX_OPERAND_PLAIN || operand->mask || !rest)
        return;
    gx_strides strides = {.line = take_stride(algebra, &rest, line.index)};
    strides.batch = take_stride(algebra, &rest, batch.index);
    if (gx_dim_is_constant(rest, &strides.start) && strides.line > 0 && strides.batch >= 0)
        operand->strides = strides;
}

static void find_line_stride(gx_algebra *algebra, gx_operand *operand, gx_axis line) {
    const gx_dim *rest = operand->line_start;
    if (operand->kind != GX_OPERAND_PLAIN || operand->mask || !rest)
        return;
    operand->line_stride = gx_max(take_stride(algebra, &rest, line.index), 0);
}

static void describe_matmul(gx_algebra *algebra, gx_kernel *kernel) {
    gx_matmul *matmul = &kernel->matmul;
    fill_in(algebra, kernel, &matmul->left, matmul->depth);
    fill_in(algebra, kernel, &matmul->right, matmul->depth);
    find_strides(algebra, &matmul->left, kernel->batch, kernel->row);
    find_strides(algebra, &matmul->right, kernel->batch, kernel->column);
    gx_convolution *convolution = gx_convolution_find(algebra, kernel);
    if (convolution)
        fill_in(algebra, kernel, &convolution->pixel, convolution->pixel.along);
    matmul->convolution = convolution;
}

void gx_kernel_describe(gx_algebra *algebra, gx_kernel *kernel) {
    if (kernel->kind == GX_KERNEL_MATMUL) {
        describe_matmul(algebra, kernel);
    } else if (kernel->kind == GX_KERNEL_ATTENTION) {
        gx_attention *attention = &kernel->attention;
        fill_in(algebra, kernel, &attention->queries, attention->depth);
        fill_in(algebra, kernel, &attention->keys, attention->depth);
        fill_in(algebra, kernel, &attention->values, kernel->column);
        find_line_stride(algebra, &attention->keys, attention->key);
        find_line_stride(algebra, &attention->values, attention->key);
    }
}

bool gx_operand_lies_in_runs(gx_algebra *algebra, const gx_operand *operand, const gx_dim *run,
                             int64_t length) {
    if (!operand->read)
        return false;
    const gx_dim *along = operand->along.index;
    const gx_dim *first = gx_dim_affine(algebra, run, length, 0);
    const gx_dim *start = gx_dim_at(algebra, operand->read->dim, along, first);
    const gx_expr *mask = operand->mask ? gx_expr_at(algebra, operand->mask, along, first) : NULL;
    int64_t per_read = gx_operand_per_read(operand);
    for (int64_t i = 1; i < length; i++) {
        const gx_dim *at = gx_dim_affine(algebra, run, length, i);
        if (gx_dim_at(algebra, operand->read->dim, along, at) !=
                gx_dim_affine(algebra, start, 1, i / per_read) ||
            (mask && gx_expr_at(algebra, operand->mask, along, at) != mask))
            return false;
    }
    return length % per_read == 0 && gx_dim_divisor(start) % (length / per_read) == 0;
}
