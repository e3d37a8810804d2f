#include "ir/analysis/reads.h"

#include "base/dtype.h"

#define WIDEST_BITS 64

typedef struct survey {
    const gx_kernel *kernel; /* NULL where slots do not matter */
    gx_reads reads;
    bool reads_variables;
} survey;

static void note(void *context, const gx_expr *expr) {
    survey *seen = context;
    gx_reads *reads = &seen->reads;
    reads->has_argument |= expr->op == GX_EXPR_ARGUMENT;
    reads->has_faults |= expr->op == GX_EXPR_FAULT;
    reads->count += expr->op == GX_EXPR_LOAD;
    if (expr->op != GX_EXPR_READ)
        return;
    reads->count++;
    reads->last = expr;
    reads->has_integers |= gx_dtype_is_integer(expr->stored);
    if (gx_dtype_bits(expr->stored) < reads->narrowest_bits)
        reads->narrowest_bits = gx_dtype_bits(expr->stored);
    seen->reads_variables |= seen->kernel && !gx_slot_is_constant(seen->kernel, expr->slot);
}

gx_reads gx_reads_of(gx_algebra *algebra, const gx_expr *expr) {
    survey seen = {.reads.narrowest_bits = WIDEST_BITS};
    gx_expr_visit(algebra, expr, note, &seen);
    return seen.reads;
}

gx_reads gx_reads_of_dim(gx_algebra *algebra, const gx_dim *dim) {
    survey seen = {.reads.narrowest_bits = WIDEST_BITS};
    gx_dim_visit(algebra, dim, note, &seen);
    return seen.reads;
}

/* The fault word is not to be touched early either. */
bool gx_reads_only_constants(gx_algebra *algebra, const gx_kernel *kernel, const gx_expr *expr) {
    survey seen = {.kernel = kernel};
    gx_expr_visit(algebra, expr, note, &seen);
    return !seen.reads_variables && !seen.reads.has_faults;
}
