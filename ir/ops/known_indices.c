#include "ir/ops/known_indices.h"

#include "base/checked.h"

/* The most operations that are looked through for an index's bounds. */
#define MOST_BOUND_STEPS 32

typedef struct interval {
    int64_t low;
    int64_t high;
} interval;

/* A load at one place along the last axis, as of an index tuple, meets only those elements. */
static interval bounds_of_constant(const gx_expr *load) {
    const gx_tensor *tensor = load->prim->constant;
    int64_t count = gx_tensor_count(tensor);
    int64_t first = 0;
    bool is_column = gx_dim_is_constant(load->coordinates[load->rank - 1], &first);
    int64_t step = is_column ? load->prim->shape[load->rank - 1]->constant : 1;
    interval found = {INT64_MAX, INT64_MIN};
    for (int64_t i = is_column ? gx_max(first, 0) : 0; i < count; i += step) {
        int64_t element = gx_element_integer(tensor->type, tensor->data, i);
        found = (interval){gx_min(found.low, element), gx_max(found.high, element)};
    }
    return found;
}

/* What is known of an index before any run: it may be constant, or have been clipped. */
static interval bounds_of(const gx_expr *index, int *steps_left) {
    const interval any = {INT64_MIN, INT64_MAX};
    gx_expr_op op = index->op;
    if ((index->type != GX_I64 && index->type != GX_I32) || (*steps_left)-- <= 0)
        return any;
    if (op == GX_EXPR_CONSTANT)
        return (interval){index->integer, index->integer};
    if (op == GX_EXPR_LOAD && index->prim->kind == GX_PRIM_CONSTANT)
        return bounds_of_constant(index);
    if (op == GX_EXPR_LOAD && index->prim->kind == GX_PRIM_MAP && index->prim->body)
        return bounds_of(index->prim->body, steps_left);
    if (op == GX_EXPR_CAST && index->type == GX_I64)
        return bounds_of(index->operands[0], steps_left);
    if (op != GX_EXPR_MIN && op != GX_EXPR_MAX)
        return any;
    interval right = bounds_of(index->operands[1], steps_left);
    interval left = bounds_of(index->operands[0], steps_left);
    if (op == GX_EXPR_MIN)
        return (interval){gx_min(left.low, right.low), gx_min(left.high, right.high)};
    return (interval){gx_max(left.low, right.low), gx_max(left.high, right.high)};
}

/* The load of a constant as a sum of multiples of its coordinates, or NULL. Its elements must be
 * from 0 to GX_MAX_ELEMENTS. */
static const gx_dim *as_formula(gx_algebra *algebra, const gx_expr *load) {
    const gx_tensor *tensor = load->prim->constant;
    int64_t first = 0;
    bool is_column = gx_dim_is_constant(load->coordinates[load->rank - 1], &first);
    size_t rank = load->rank - is_column;
    int64_t pitch = is_column ? load->prim->shape[rank]->constant : 1;
    int64_t start = gx_element_integer(tensor->type, tensor->data, is_column ? first : 0);
    const gx_dim *formula = gx_dim_constant(algebra, start);
    for (size_t axis = rank; axis-- > 0; pitch *= load->prim->shape[axis]->constant) {
        if (load->prim->shape[axis]->constant == 1)
            continue;
        int64_t end = pitch * load->prim->shape[axis]->constant;
        int64_t place = is_column ? first : 0;
        int64_t step = gx_element_integer(tensor->type, tensor->data, pitch + place) - start;
        for (; place + pitch < end; place += is_column ? load->prim->shape[rank]->constant : 1)
            if (gx_element_integer(tensor->type, tensor->data, place + pitch) !=
                gx_element_integer(tensor->type, tensor->data, place) + step)
                return NULL;
        formula =
            gx_dim_add(algebra, formula, gx_dim_affine(algebra, load->coordinates[axis], step, 0));
    }
    return formula;
}

const gx_dim *gx_index_needing_no_check(gx_algebra *algebra, const gx_expr *load,
                                        const gx_dim *extent) {
    int steps_left = MOST_BOUND_STEPS;
    interval bounds = bounds_of(load, &steps_left);
    if (bounds.low < 0 || bounds.low > bounds.high || bounds.high >= GX_MAX_ELEMENTS ||
        !gx_dim_never_negative(algebra, gx_dim_affine(algebra, extent, 1, -bounds.high - 1)))
        return NULL;
    const gx_dim *formula = load->prim->kind == GX_PRIM_CONSTANT ? as_formula(algebra, load) : NULL;
    return formula ? formula
                   : gx_dim_from_data(algebra, gx_expr_cast(algebra, GX_I64, load), extent);
}
