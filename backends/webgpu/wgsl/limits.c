/* What a shader cannot do: 64-bit floats, indices beyond 32 bits, on some drivers long loops, and
 * too much work at once. */
#include "backends/webgpu/wgsl/writer.h"

enum {
    /* Iterations of the checking loop, and of the library's loops outside any other. */
    LOOP_MARGIN = 256,

    /* In multiply-adds of a matmul: an element that goes through memory, a step of a plain fold,
     * and an element in all the passes of a sort. */
    ELEMENT_WORK = 16,
    STEP_WORK = 4,
    SORTING_WORK = 1024
};

/* ---- Indices ---- */

static const gx_dim *atom_bound(gx_wgsl_writer *writer, const gx_atom *atom) {
    gx_algebra *algebra = writer->algebra;
    const gx_dim *whole = gx_atom_dim(atom);
    if (whole->is_size && gx_dim_never_negative(algebra, whole))
        return whole;
    if (whole->is_size)
        return gx_dim_max(algebra, whole, gx_dim_affine(algebra, whole, -1, 0));
    if (atom->kind == GX_ATOM_MOD)
        return gx_wgsl_bound(writer, atom->right);

    const gx_dim *left = gx_wgsl_bound(writer, atom->left);
    if (atom->kind == GX_ATOM_MIN || atom->kind == GX_ATOM_MAX) {
        const gx_dim *right = gx_wgsl_bound(writer, atom->right);
        bool is_capped = atom->kind == GX_ATOM_MIN && gx_dim_never_negative(algebra, whole);
        return is_capped ? gx_dim_min(algebra, left, right) : gx_dim_max(algebra, left, right);
    }
    if (atom->kind == GX_ATOM_DIV && atom->right->is_size)
        return gx_dim_ceil_div(algebra, left,
                               gx_dim_max(algebra, atom->right, gx_dim_constant(algebra, 1)));
    return left;
}

/* Anything above the cap is refused anyway, and must not overflow before it is. */
static int64_t capped_magnitude(int64_t value) {
    if (value < -INT32_MAX || value > INT32_MAX)
        return INT32_MAX;
    return value < 0 ? -value : value;
}

const gx_dim *gx_wgsl_bound(gx_wgsl_writer *writer, const gx_dim *dim) {
    gx_algebra *algebra = writer->algebra;
    if (dim->is_size && gx_dim_never_negative(algebra, dim))
        return dim;
    const gx_dim *sum = gx_dim_constant(algebra, capped_magnitude(dim->constant));
    for (const gx_term *term = dim->terms; term < dim->terms + dim->term_count; term++) {
        const gx_dim *product = gx_dim_constant(algebra, capped_magnitude(term->coefficient));
        for (size_t i = 0; i < term->factor_count; i++)
            product = gx_dim_mul(algebra, product, atom_bound(writer, term->factors[i]));
        sum = gx_dim_add(algebra, sum, product);
    }
    return sum;
}

/* Sums and products may wrap on the way to a result that fits. What is divided or compared must fit
 * itself. */
static void check_atoms(gx_wgsl_writer *writer, const gx_dim *dim) {
    for (const gx_term *term = dim->terms; term < dim->terms + dim->term_count; term++) {
        for (size_t i = 0; i < term->factor_count; i++) {
            const gx_atom *atom = term->factors[i];
            if (atom->kind != GX_ATOM_SYMBOL && atom->kind != GX_ATOM_AXIS &&
                atom->kind != GX_ATOM_DATA) {
                gx_wgsl_check_index(writer, atom->left);
                gx_wgsl_check_index(writer, atom->right);
            }
        }
    }
}

void gx_wgsl_check_index(gx_wgsl_writer *writer, const gx_dim *dim) {
    if (writer->refusal || gx_table_get_by_address(&writer->checked, dim))
        return;
    gx_table_put_by_address(&writer->checked, writer->arena, dim, writer);
    check_atoms(writer, dim);
    if (!writer->refusal &&
        !gx_dim_at_most(writer->algebra, gx_wgsl_bound(writer, dim), GX_WGSL_MAX_INDEX))
        gx_wgsl_refuse(writer, "its sizes or indices need more than the 32 bits that WGSL has");
}

static void check_type(gx_wgsl_writer *writer, gx_dtype type) {
    if (!writer->refusal)
        writer->refusal = gx_wgsl_refuse_type(type);
}

static void check_expr(void *context, const gx_expr *expr) {
    gx_wgsl_writer *writer = context;
    check_type(writer, expr->type);
    if (expr->op == GX_EXPR_REDUCE)
        gx_wgsl_check_index(writer, expr->axis.extent);
    else if (expr->op == GX_EXPR_READ)
        check_atoms(writer, expr->dim);
    else if (expr->op == GX_EXPR_INDEX || expr->op == GX_EXPR_NOT_NEGATIVE)
        gx_wgsl_check_index(writer, expr->dim);
}

void gx_wgsl_check_kernel(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    for (size_t i = 0; i < kernel->slot_count; i++) {
        check_type(writer, kernel->slots[i].buffer->type);
        gx_wgsl_check_index(writer, kernel->slots[i].buffer->count);
    }
    gx_wgsl_check_index(writer, kernel->row.extent);
    gx_wgsl_check_index(writer, kernel->column.extent);
    gx_kernel_visit(writer->algebra, kernel, check_expr, writer);
}

/* ---- Loops ---- */

typedef struct fold_list {
    gx_wgsl_writer *writer;
    GX_ARRAY(const gx_expr *) folds; /* inner ones first */
} fold_list;

void gx_wgsl_note_loop(gx_wgsl_writer *writer, const gx_dim *index, const gx_dim *trips) {
    GX_PUSH(writer->arena, writer->loops, ((gx_wgsl_loop){index, trips}));
}

static void list_fold(void *context, const gx_expr *expr) {
    fold_list *list = context;
    const gx_kernel *kernel = list->writer->kernel;
    if (expr->op != GX_EXPR_REDUCE)
        return;
    for (size_t i = 0; i < kernel->fold_count; i++)
        if (kernel->folds[i] == expr)
            return;
    for (size_t i = 0; i < list->folds.count; i++)
        if (list->folds.items[i] == expr)
            return;
    GX_PUSH(list->writer->arena, list->folds, expr);
}

/* The printer computes a fold inside the loops whose variables it uses, and outside the others. */
static const gx_dim *times_computed(gx_wgsl_writer *writer, const gx_expr *fold) {
    gx_algebra *algebra = writer->algebra;
    const gx_dim *times = gx_dim_constant(algebra, 1);
    for (size_t i = 0; i < writer->loops.count; i++) {
        gx_wgsl_loop loop = writer->loops.items[i];
        if (loop.index && gx_expr_uses(algebra, fold, loop.index))
            times = gx_dim_max(algebra, times, loop.trips);
    }
    return times;
}

/* A loop's last test counts too, and a long sum has a second loop over its runs. */
static void note_plain_folds(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    fold_list list = {writer};
    gx_kernel_visit(algebra, writer->kernel, list_fold, &list);
    for (size_t i = list.folds.count; i-- > 0;) {
        const gx_expr *fold = list.folds.items[i];
        const gx_dim *length = gx_wgsl_bound(writer, fold->axis.extent);
        const gx_dim *tests = gx_dim_affine(algebra, gx_wgsl_divide_up(writer, length, 64), 1, 2);
        const gx_dim *trips = gx_dim_add(algebra, length, tests);
        gx_wgsl_note_loop(writer, fold->axis.index,
                          gx_dim_mul(algebra, times_computed(writer, fold), trips));
    }
}

bool gx_wgsl_loops_fit(gx_wgsl_writer *writer) {
    if (writer->target->loop_limit == 0)
        return true;
    note_plain_folds(writer);
    const gx_dim *total = gx_dim_constant(writer->algebra, LOOP_MARGIN);
    for (size_t i = 0; i < writer->loops.count; i++)
        total = gx_dim_add(writer->algebra, total, writer->loops.items[i].trips);
    return gx_dim_at_most(writer->algebra, total, writer->target->loop_limit);
}

/* ---- Work ---- */

static const gx_dim *total_length(gx_wgsl_writer *writer, const gx_expr *const *folds,
                                  size_t count) {
    const gx_dim *total = gx_dim_constant(writer->algebra, 0);
    for (size_t i = 0; i < count; i++)
        total = gx_dim_add(writer->algebra, total, gx_wgsl_bound(writer, folds[i]->axis.extent));
    return total;
}

void gx_wgsl_estimate_work(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_dim *columns = kernel->column.extent;
    const gx_dim *repeats = gx_dim_constant(algebra, 1);
    const gx_dim *each = NULL;
    if (kernel->kind == GX_KERNEL_MATMUL) {
        repeats = kernel->batch.extent;
        each = gx_dim_affine(algebra, kernel->matmul.depth.extent, 1, ELEMENT_WORK);
    } else if (kernel->kind == GX_KERNEL_ATTENTION) {
        repeats = kernel->batch.extent;
        each = kernel->attention.key.extent;
        columns = gx_dim_add(algebra, columns, kernel->attention.depth.extent);
    } else {
        fold_list plain = {writer};
        gx_kernel_visit(algebra, kernel, list_fold, &plain);
        each =
            gx_dim_affine(algebra, total_length(writer, plain.folds.items, plain.folds.count),
                          STEP_WORK, kernel->kind == GX_KERNEL_SORT ? SORTING_WORK : ELEMENT_WORK);
        columns =
            gx_dim_add(algebra, columns, total_length(writer, kernel->folds, kernel->fold_count));
        if (kernel->kind == GX_KERNEL_RECURRENCE)
            repeats = kernel->recurrence.step.extent;
        if (kernel->kind == GX_KERNEL_GREEDY)
            repeats = kernel->column.extent;
    }
    const gx_dim *factors[GX_WGSL_WORK_FACTORS] = {repeats, kernel->row.extent, columns, each};
    for (size_t i = 0; i < GX_WGSL_WORK_FACTORS; i++)
        writer->shader->work[i] = factors[i];
}
