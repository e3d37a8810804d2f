/* Finds how a map's reads move through memory as its column rises. */
#include "backends/cuda/tuning/choices.h"

#include "backends/codegen/printer.h"
#include "base/dtype.h"

#define MOST_SMALL_STRIDE 4

typedef struct read_survey {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    gx_cuda_map_reads found;
    bool varies_with_data; /* of the read at hand */
} read_survey;

/* The size that the term divides the column by, if it is just such a coordinate. */
static const gx_dim *distance_of(const gx_term *term, const gx_dim *column) {
    if (term->coefficient != 1 || term->factor_count != 1)
        return NULL;
    const gx_atom *atom = term->factors[0];
    if (atom->kind == GX_ATOM_MOD && atom->left->term_count == 1)
        return distance_of(&atom->left->terms[0], column);
    bool is_coordinate = atom->kind == GX_ATOM_DIV && atom->left == column && atom->right->is_size;
    return is_coordinate ? atom->right : NULL;
}

static void note_crossing(read_survey *seen, const gx_expr *read) {
    for (size_t i = 0; i < read->dim->term_count && !seen->found.distance; i++) {
        const gx_term *term = &read->dim->terms[i];
        seen->found.distance = distance_of(term, seen->kernel->column.index);
        seen->found.crossed = read->stored;
        seen->found.lines = seen->found.distance && term->factors[0]->kind == GX_ATOM_MOD
                                ? term->factors[0]->right
                                : NULL;
    }
}

static const gx_dim *first_step(const read_survey *seen, const gx_expr *read) {
    gx_algebra *algebra = seen->algebra;
    const gx_dim *column = seen->kernel->column.index;
    return gx_dim_sub(algebra, gx_dim_at(algebra, read->dim, column, gx_dim_constant(algebra, 1)),
                      gx_dim_at(algebra, read->dim, column, gx_dim_constant(algebra, 0)));
}

static void note_data(void *context, const gx_expr *expr) {
    read_survey *seen = context;
    seen->varies_with_data |= gx_expr_uses(seen->algebra, expr, seen->kernel->column.index);
    seen->found.looks_up |= expr->op == GX_EXPR_READ && !gx_dim_is(first_step(seen, expr), 0);
}

static void note_read(void *context, const gx_expr *read) {
    read_survey *seen = context;
    gx_algebra *algebra = seen->algebra;
    if (read->op != GX_EXPR_READ)
        return;
    const gx_dim *step = first_step(seen, read);
    seen->varies_with_data = false;
    gx_dim_visit(algebra, read->dim, note_data, seen);
    seen->found.has_data |= seen->varies_with_data;
    if (gx_dim_is_constant(step, NULL) && step->constant > 1 && step->constant <= MOST_SMALL_STRIDE)
        seen->found.stride_bits =
            gx_max(seen->found.stride_bits, step->constant * (int64_t)gx_dtype_bits(read->stored));
    if (gx_dim_is(step, 0))
        return;
    if (gx_dim_is(step, 1) || gx_dim_is(step, -1)) {
        seen->found.widest_run_bits =
            gx_max(seen->found.widest_run_bits, (int64_t)gx_dtype_bits(read->stored));
        return;
    }
    seen->found.is_scattered = true;
    seen->found.gathers |= seen->varies_with_data;
    note_crossing(seen, read);
}

gx_cuda_map_reads gx_cuda_survey_map(gx_algebra *algebra, const gx_kernel *kernel) {
    read_survey seen = {algebra, kernel};
    if (kernel->kind == GX_KERNEL_MAP)
        gx_kernel_visit(algebra, kernel, note_read, &seen);
    if (seen.found.distance && !seen.found.lines)
        seen.found.lines = gx_dim_div(algebra, kernel->column.extent, seen.found.distance);
    return seen.found;
}

typedef struct lane_survey {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    gx_vector_axis lanes;
    bool is_regular;
} lane_survey;

static void note_offset(lane_survey *seen, const gx_dim *offset) {
    gx_algebra *algebra = seen->algebra;
    const gx_dim *first = gx_vector_axis_dim(algebra, &seen->lanes, offset, 0);
    int64_t alignment = gx_dim_divisor(gx_dim_affine(algebra, first, 1, -first->constant));
    for (size_t lane = 1; lane < seen->lanes.count; lane++) {
        const gx_dim *own = gx_vector_axis_dim(algebra, &seen->lanes, offset, lane);
        int64_t distance = 0;
        seen->is_regular &= gx_dim_is_constant(gx_dim_sub(algebra, own, first), &distance) &&
                            (distance != 1 || alignment % (int64_t)seen->lanes.count == 0);
    }
}

static void note_lanes(void *context, const gx_expr *read) {
    lane_survey *seen = context;
    if (read->op == GX_EXPR_READ && !gx_slot_is_constant(seen->kernel, read->slot))
        note_offset(seen, read->dim);
}

bool gx_cuda_lanes_are_regular(gx_algebra *algebra, const gx_kernel *kernel, int64_t lanes) {
    lane_survey seen = {algebra, kernel, gx_vector_axis_of(algebra, kernel->column, (size_t)lanes),
                        true};
    gx_kernel_visit(algebra, kernel, note_lanes, &seen);
    for (size_t i = 0; i < kernel->stores.count; i++)
        note_offset(&seen, kernel->stores.items[i].offset);
    return seen.is_regular;
}
