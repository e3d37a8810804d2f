/* Making, viewing and loading primitives. */
#include "ir/ops/lower.h"

#include <stdio.h>

/* The most parts that one map of a concatenation reads, so that fusion can keep to a limit. */
enum {
    CONCAT_FAN = 4
};

gx_status gx_lower_decline(const gx_lowering *lowering, const char *format, ...) {
    char message[sizeof(lowering->error->message)];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    return gx_fail(lowering->error, GX_UNSUPPORTED, "%s", message);
}

gx_inference gx_lower_inference(const gx_lowering *lowering) {
    return (gx_inference){.algebra = lowering->algebra,
                          .node = lowering->node,
                          .inputs = lowering->inputs,
                          .error = lowering->error};
}

gx_prim *gx_lower_source(const gx_lowering *lowering, size_t input) {
    return input < lowering->node->input_count ? lowering->sources[input] : NULL;
}

gx_prim *gx_lower_prim(gx_lowering *lowering, gx_prim_kind kind, gx_dtype type, size_t rank,
                       const gx_dim *const *shape) {
    gx_prim *prim = gx_prim_new(lowering->algebra, kind, type, rank, shape);
    prim->node = lowering->node;
    GX_PUSH(gx_algebra_arena(lowering->algebra), lowering->made, prim);
    return prim;
}

gx_prim *gx_lower_map(gx_lowering *lowering, gx_dtype type, size_t rank,
                      const gx_dim *const *shape) {
    return gx_lower_prim(lowering, GX_PRIM_MAP, type, rank, shape);
}

gx_prim *gx_lower_result(gx_lowering *lowering, size_t output) {
    const gx_fact *fact = &lowering->outputs[output];
    lowering->results[output] = gx_lower_map(lowering, fact->type, fact->rank, fact->shape);
    return lowering->results[output];
}

static bool has_shape(const gx_prim *prim, size_t rank, const gx_dim *const *shape) {
    bool is_same = prim->rank == rank;
    for (size_t axis = 0; is_same && axis < rank; axis++)
        is_same = prim->shape[axis] == shape[axis];
    return is_same;
}

/* Finds the shortest runs of axes, after `*view_end` and `*source_end`, that surely hold equally
 * many elements. Failing that, it takes all that are left. */
static void match_axes(gx_algebra *algebra, const gx_prim *view, const gx_prim *source,
                       size_t *view_end, size_t *source_end) {
    size_t view_first = *view_end;
    size_t source_first = *source_end;
    for (*view_end = view_first + 1; *view_end < view->rank; ++*view_end) {
        const gx_dim *count =
            gx_dim_product(algebra, view->shape + view_first, *view_end - view_first);
        for (*source_end = source_first; *source_end <= source->rank; ++*source_end)
            if (count ==
                gx_dim_product(algebra, source->shape + source_first, *source_end - source_first))
                return;
    }
    *source_end = source->rank;
}

gx_prim *gx_lower_reshape(gx_lowering *lowering, gx_prim *source, size_t rank,
                          const gx_dim *const *shape) {
    if (has_shape(source, rank, shape))
        return source;
    gx_algebra *algebra = lowering->algebra;
    gx_prim *view = gx_lower_map(lowering, source->type, rank, shape);
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < source->rank; axis++)
        at[axis] = gx_dim_constant(algebra, 0);

    size_t view_end = 0;
    size_t source_end = 0;
    while (view_end < rank) {
        size_t view_first = view_end;
        size_t source_first = source_end;
        match_axes(algebra, view, source, &view_end, &source_end);
        const gx_dim *position = gx_dim_flatten(algebra, view->index + view_first,
                                                shape + view_first, view_end - view_first);
        if (source_end > source_first)
            gx_dim_unflatten(algebra, position, source->shape + source_first,
                             source_end - source_first, at + source_first);
    }
    view->body = gx_expr_load(algebra, source, at);
    return view;
}

gx_prim *gx_lower_transpose(gx_lowering *lowering, gx_prim *source, const size_t *order) {
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {0};
    bool moves = false;
    for (size_t axis = 0; axis < source->rank; axis++) {
        shape[axis] = source->shape[order[axis]];
        moves = moves || order[axis] != axis;
    }
    if (!moves)
        return source;
    gx_prim *view = gx_lower_map(lowering, source->type, source->rank, shape);
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < source->rank; axis++)
        at[order[axis]] = view->index[axis];
    view->body = gx_expr_load(lowering->algebra, source, at);
    return view;
}

gx_prim *gx_lower_move_axis(gx_lowering *lowering, gx_prim *source, size_t from, size_t to) {
    size_t order[GX_MAX_PRIM_RANK] = {0};
    size_t next = 0;
    for (size_t axis = 0; axis < source->rank; axis++) {
        if (next == from)
            next++;
        order[axis] = axis == to ? from : next++;
    }
    return gx_lower_transpose(lowering, source, order);
}

/* A map like `source`, but with another size along `axis`. */
static gx_prim *resized_map(gx_lowering *lowering, const gx_prim *source, size_t axis,
                            const gx_dim *size) {
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    for (size_t k = 0; k < source->rank; k++)
        shape[k] = k == axis ? size : source->shape[k];
    return gx_lower_map(lowering, source->type, source->rank, shape);
}

gx_prim *gx_lower_slice(gx_lowering *lowering, gx_prim *source, size_t axis, const gx_dim *start,
                        const gx_dim *length) {
    if (length == source->shape[axis])
        return source;
    gx_prim *view = resized_map(lowering, source, axis, length);
    const gx_dim *index = gx_dim_add(lowering->algebra, view->index[axis], start);
    view->body = gx_lower_load_along(lowering, source, view->index, axis, index);
    return view;
}

static gx_prim *concat_few(gx_lowering *lowering, gx_prim *const *parts, size_t count,
                           size_t axis) {
    if (count == 1)
        return parts[0];
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *end = gx_dim_constant(algebra, 0);
    for (size_t part = 0; part < count; part++)
        end = gx_dim_add(algebra, end, parts[part]->shape[axis]);

    gx_prim *whole = resized_map(lowering, parts[0], axis, end);
    const gx_dim *index = whole->index[axis];
    for (size_t part = count; part-- > 0;) {
        const gx_dim *start = gx_dim_sub(algebra, end, parts[part]->shape[axis]);
        const gx_expr *value = gx_lower_load_along(lowering, parts[part], whole->index, axis,
                                                   gx_dim_sub(algebra, index, start));
        if (whole->body)
            value = gx_expr_branch(algebra, gx_expr_index_less(algebra, index, end), value,
                                   whole->body);
        whole->body = value;
        end = start;
    }
    return whole;
}

void gx_lower_mark_append(gx_lowering *lowering, gx_prim *map, gx_prim_append append) {
    map->append = gx_arena_copy(gx_algebra_arena(lowering->algebra), &append, 1, sizeof append);
}

/* It is a map of its own even where the base is empty, so that it can bear the mark. */
static gx_prim *append_rows(gx_lowering *lowering, gx_prim *const *parts, size_t axis) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *start = parts[0]->shape[axis];
    gx_prim *whole = NULL;
    if (gx_dim_equal_to(algebra, start, 0)) {
        whole = resized_map(lowering, parts[1], axis, parts[1]->shape[axis]);
        whole->body = gx_expr_load(algebra, parts[1], whole->index);
    } else {
        whole = concat_few(lowering, parts, 2, axis);
    }
    gx_lower_mark_append(
        lowering, whole,
        (gx_prim_append){parts[0], parts[1], axis, gx_expr_index(algebra, GX_I64, start)});
    return whole;
}

gx_prim *gx_lower_concat(gx_lowering *lowering, gx_prim *const *parts, size_t count, size_t axis) {
    if (count == 2 && parts[0]->kind == GX_PRIM_INPUT &&
        !gx_dim_equal_to(lowering->algebra, parts[1]->shape[axis], 0))
        return append_rows(lowering, parts, axis);
    gx_prim **level = GX_NEW_ARRAY(gx_algebra_arena(lowering->algebra), gx_prim *, count);
    size_t left = 0;
    for (size_t part = 0; part < count; part++)
        if (!gx_dim_equal_to(lowering->algebra, parts[part]->shape[axis], 0))
            level[left++] = parts[part];
    if (left == 0)
        return parts[0];

    while (left > 1) {
        size_t joined = 0;
        for (size_t first = 0; first < left; first += CONCAT_FAN) {
            size_t few = left - first < CONCAT_FAN ? left - first : CONCAT_FAN;
            level[joined++] = concat_few(lowering, level + first, few, axis);
        }
        left = joined;
    }
    return level[0];
}

gx_status gx_lower_finish(gx_lowering *lowering, size_t output, gx_prim *source) {
    const gx_fact *fact = &lowering->outputs[output];
    lowering->results[output] = gx_lower_reshape(lowering, source, fact->rank, fact->shape);
    return GX_OK;
}

gx_status gx_lower_alias(gx_lowering *lowering) {
    return gx_lower_finish(lowering, 0, lowering->sources[0]);
}

/* Whether the coordinate is a loop over just that size, and so is right even if the size is 1. */
static bool runs_over(gx_algebra *algebra, const gx_dim *coordinate, const gx_dim *size) {
    const gx_atom *loop = coordinate->term_count == 1 ? coordinate->terms[0].factors[0] : NULL;
    return loop && loop->kind == GX_ATOM_AXIS && gx_atom_dim(loop) == coordinate &&
           !gx_dim_is_constant(size, NULL) && loop->left->is_size &&
           gx_dim_value(algebra, loop->left) == gx_dim_value(algebra, size) &&
           gx_dim_equal(algebra, loop->left, size);
}

const gx_expr *gx_lower_load_broadcast(gx_lowering *lowering, gx_prim *source, size_t rank,
                                       const gx_dim *const *coordinates) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < source->rank; axis++) {
        const gx_dim *size = source->shape[axis];
        at[axis] = gx_dim_is(size, 1) ? NULL : coordinates[rank + axis - source->rank];
        if (!at[axis] || (!runs_over(algebra, at[axis], size) && gx_dim_equal_to(algebra, size, 1)))
            at[axis] = gx_dim_constant(algebra, 0);
    }
    return gx_expr_load(algebra, source, at);
}

const gx_expr *gx_lower_operand(gx_lowering *lowering, size_t input, const gx_prim *map) {
    return gx_lower_load_broadcast(lowering, lowering->sources[input], map->rank, map->index);
}

const gx_expr *gx_lower_load_along(gx_lowering *lowering, gx_prim *source,
                                   const gx_dim *const *coordinates, size_t axis,
                                   const gx_dim *index) {
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    for (size_t k = 0; k < source->rank; k++)
        at[k] = k == axis ? index : coordinates[k];
    return gx_expr_load(lowering->algebra, source, at);
}

const gx_expr *gx_lower_load_flat(gx_lowering *lowering, gx_prim *source, const gx_dim *position) {
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    if (source->rank > 0)
        gx_dim_unflatten(lowering->algebra, position, source->shape, source->rank, at);
    return gx_expr_load(lowering->algebra, source, at);
}

const gx_expr *gx_lower_scalar(gx_lowering *lowering, gx_prim *source) {
    return gx_lower_load_flat(lowering, source, gx_dim_constant(lowering->algebra, 0));
}

const gx_fault_site *gx_lower_site(gx_lowering *lowering, const char *subject,
                                   const char *complaint, const gx_dim *limit) {
    gx_fault_site *site = GX_NEW(gx_algebra_arena(lowering->algebra), gx_fault_site);
    *site = (gx_fault_site){lowering->node, subject, complaint, limit};
    return site;
}

gx_data_index gx_lower_data_index(gx_lowering *lowering, const gx_expr *value, const gx_dim *extent,
                                  bool wraps) {
    gx_algebra *algebra = lowering->algebra;
    gx_data_index result = {.value = gx_expr_cast(algebra, GX_I64, value)};
    const gx_expr *size = gx_expr_index(algebra, GX_I64, extent);
    const gx_expr *zero = gx_expr_integer(algebra, GX_I64, 0);
    const gx_expr *index = result.value;
    if (wraps)
        index = gx_expr_select(algebra, gx_less(algebra, index, zero), gx_add(algebra, index, size),
                               index);
    result.is_valid =
        gx_and(algebra, gx_less_equal(algebra, zero, index), gx_less(algebra, index, size));
    result.index = gx_dim_from_data(algebra, index, extent);
    result.site = gx_lower_site(lowering, "index", "is out of range for an axis of size", extent);
    return result;
}

const gx_expr *gx_lower_checked(gx_lowering *lowering, const gx_data_index *index,
                                const gx_expr *use) {
    const gx_expr *fault = gx_expr_fault(lowering->algebra, use->type, index->site, index->value);
    return gx_expr_branch(lowering->algebra, index->is_valid, use, fault);
}
