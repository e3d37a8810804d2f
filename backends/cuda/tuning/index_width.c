/* Decides whether a kernel can index with 32 bits, which takes far fewer instructions than 64. */
#include "backends/cuda/tuning/choices.h"

#include <stdlib.h>

/* Half of what fits, which leaves room for rounding up to tiles and for stepping past an end. */
#define NARROW_LIMIT (((int64_t)1 << 30) - 1)

typedef struct survey {
    gx_algebra *algebra;
    gx_table magnitudes; /* of the dimensions seen */
    bool is_narrow;
} survey;

static const gx_dim *bounded_magnitude(survey *seen, const gx_dim *dim);

static const gx_dim *atom_magnitude(survey *seen, const gx_atom *atom) {
    gx_algebra *algebra = seen->algebra;
    if (atom->kind == GX_ATOM_SYMBOL) {
        const gx_dim *symbol = gx_atom_dim(atom);
        return gx_dim_max(algebra, symbol, gx_dim_affine(algebra, symbol, -1, 0));
    }
    const gx_dim *left = bounded_magnitude(seen, atom->left);
    if (atom->kind == GX_ATOM_AXIS || atom->kind == GX_ATOM_DATA)
        return left;
    const gx_dim *right = bounded_magnitude(seen, atom->right);
    if (atom->kind == GX_ATOM_MOD)
        return right;
    if (atom->kind != GX_ATOM_DIV)
        return gx_dim_max(algebra, left, right);
    bool divides_safely =
        atom->right->is_size &&
        gx_dim_never_negative(algebra, gx_dim_affine(algebra, atom->right, 1, -1));
    return divides_safely ? gx_dim_ceil_div(algebra, left, atom->right) : left;
}

static int64_t literal_magnitude(survey *seen, int64_t literal) {
    if (literal < -NARROW_LIMIT || literal > NARROW_LIMIT)
        seen->is_narrow = false;
    return seen->is_narrow ? llabs(literal) : 0;
}

/* A size that is no less than the absolute value of `dim`, or of any partial sum of it. */
static const gx_dim *magnitude_of(survey *seen, const gx_dim *dim) {
    gx_algebra *algebra = seen->algebra;
    const gx_dim *sum = gx_table_get_by_address(&seen->magnitudes, dim);
    if (sum)
        return sum;
    sum = gx_dim_constant(algebra, literal_magnitude(seen, dim->constant));
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_term *term = &dim->terms[i];
        const gx_dim *product =
            gx_dim_constant(algebra, literal_magnitude(seen, term->coefficient));
        for (size_t j = 0; j < term->factor_count && seen->is_narrow; j++)
            product = gx_dim_mul(algebra, product, atom_magnitude(seen, term->factors[j]));
        sum = gx_dim_add(algebra, sum, product);
    }
    gx_table_put_by_address(&seen->magnitudes, gx_algebra_arena(algebra), dim, (void *)sum);
    return sum;
}

static const gx_dim *bounded_magnitude(survey *seen, const gx_dim *dim) {
    const gx_dim *magnitude = magnitude_of(seen, dim);
    seen->is_narrow = seen->is_narrow && gx_dim_at_most(seen->algebra, magnitude, NARROW_LIMIT);
    return seen->is_narrow ? magnitude : gx_dim_constant(seen->algebra, 0);
}

/* An offset is below its buffer's count wherever it is used, so only its parts need bounds. */
static void survey_expr(void *context, const gx_expr *expr) {
    survey *seen = context;
    if (expr->op == GX_EXPR_READ)
        magnitude_of(seen, expr->dim);
    else if (expr->op == GX_EXPR_INDEX || expr->op == GX_EXPR_NOT_NEGATIVE)
        bounded_magnitude(seen, expr->dim);
    else if (expr->op == GX_EXPR_REDUCE)
        bounded_magnitude(seen, expr->axis.extent);
}

bool gx_cuda_indices_are_narrow(gx_algebra *algebra, const gx_kernel *kernel) {
    survey seen = {.algebra = algebra, .is_narrow = true};
    gx_axis axes[GX_MAX_KERNEL_AXES];
    size_t axis_count = gx_kernel_axes(kernel, axes);
    for (size_t i = 0; i < axis_count; i++)
        bounded_magnitude(&seen, axes[i].extent);
    for (size_t i = 0; i < kernel->slot_count; i++) {
        const gx_dim *count = kernel->slots[i].buffer->count;
        seen.is_narrow = seen.is_narrow && gx_dim_at_most(algebra, count, NARROW_LIMIT);
    }
    const gx_stores stores = gx_kernel_all_stores(gx_algebra_arena(algebra), kernel);
    for (size_t i = 0; i < stores.count; i++)
        magnitude_of(&seen, stores.items[i].offset);
    gx_kernel_visit(algebra, kernel, survey_expr, &seen);
    return seen.is_narrow;
}
