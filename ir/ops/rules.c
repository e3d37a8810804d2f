#include "ir/ops/rules.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

gx_shape_text gx_rule_shape_text(const gx_inference *inference, size_t rank,
                                 const gx_dim *const *dims) {
    int64_t values[GX_MAX_RANK];
    for (size_t axis = 0; axis < rank; axis++)
        values[axis] = gx_dim_value(inference->algebra, dims[axis]);
    return gx_shape_format(rank, values);
}

const gx_fact *gx_rule_input(const gx_inference *inference, size_t input) {
    return input < inference->node->input_count ? inference->inputs[input] : NULL;
}

gx_status gx_rule_all_given(const gx_inference *inference) {
    for (size_t input = 0; input < inference->node->input_count; input++)
        if (!inference->inputs[input])
            return gx_rule_refuse(inference, "input %zu cannot be left out", input);
    return GX_OK;
}

static unsigned class_of(gx_dtype type) {
    if (gx_dtype_is_float(type))
        return GX_TYPES_FLOAT;
    if (gx_dtype_is_integer(type))
        return gx_dtype_is_signed(type) ? GX_TYPES_SIGNED : GX_TYPES_UNSIGNED;
    switch (type) {
    case GX_BOOL:
        return GX_TYPES_BOOL;
    case GX_STRING:
        return GX_TYPES_STRING;
    case GX_COMPLEX64:
    case GX_COMPLEX128:
        return GX_TYPES_COMPLEX;
    case GX_SEQUENCE:
        return GX_TYPES_SEQUENCE;
    case GX_MAP:
        return GX_TYPES_MAP;
    default:
        return 0;
    }
}

gx_status gx_rule_type(const gx_inference *inference, size_t input, unsigned classes) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact || (class_of(fact->type) & classes))
        return GX_OK;
    return gx_rule_refuse(inference, "input %zu has the type %s, which the operator does not take",
                          input, gx_dtype_name(fact->type));
}

gx_status gx_rule_type_is(const gx_inference *inference, size_t input, gx_dtype type) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact || fact->type == type)
        return GX_OK;
    return gx_rule_refuse(inference, "input %zu has the type %s, but must be %s", input,
                          gx_dtype_name(fact->type), gx_dtype_name(type));
}

gx_status gx_rule_rank(const gx_inference *inference, size_t input, size_t least, size_t most) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact || (fact->rank >= least && fact->rank <= most))
        return GX_OK;
    bool is_low = fact->rank < least;
    const char *bound = is_low ? "at least " : "at most ";
    return gx_rule_refuse(inference, "input %zu has rank %zu, but its rank must be %s%zu", input,
                          fact->rank, least == most ? "" : bound, is_low ? least : most);
}

gx_status gx_rule_one_type(const gx_inference *inference, size_t first, size_t last,
                           unsigned classes) {
    const gx_fact *leader = NULL;
    for (size_t input = first; input <= last && input < inference->node->input_count; input++) {
        GX_TRY(gx_rule_type(inference, input, classes));
        if (leader)
            GX_TRY(gx_rule_type_is(inference, input, leader->type));
        else
            leader = inference->inputs[input];
    }
    return GX_OK;
}

gx_status gx_rule_single(const gx_inference *inference, size_t input) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact || gx_dim_equal_to(inference->algebra, gx_fact_count(inference->algebra, fact), 1))
        return GX_OK;
    return gx_rule_refuse(inference, "input %zu has the shape %s, but must hold one element", input,
                          gx_rule_shape_text(inference, fact->rank, fact->shape).text);
}

gx_status gx_rule_shape_is(const gx_inference *inference, size_t input, size_t rank,
                           const gx_dim *const *dims) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact)
        return GX_OK;
    bool fits = fact->rank == rank;
    for (size_t axis = 0; fits && axis < rank; axis++)
        fits = gx_dim_equal(inference->algebra, fact->shape[axis], dims[axis]);
    if (fits)
        return GX_OK;
    return gx_rule_refuse(inference, "input %zu has the shape %s, but must have %s", input,
                          gx_rule_shape_text(inference, fact->rank, fact->shape).text,
                          gx_rule_shape_text(inference, rank, dims).text);
}

gx_status gx_rule_broadcasts_to(const gx_inference *inference, size_t input, size_t rank,
                                const gx_dim *const *dims) {
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact)
        return GX_OK;
    bool fits = fact->rank <= rank;
    for (size_t axis = 0; fits && axis < fact->rank; axis++) {
        const gx_dim *own = fact->shape[axis];
        const gx_dim *wanted = dims[rank - fact->rank + axis];
        fits = own == wanted || gx_dim_equal_to(inference->algebra, own, 1) ||
               gx_dim_equal(inference->algebra, own, wanted);
    }
    if (fits)
        return GX_OK;
    return gx_rule_refuse(inference, "input %zu has the shape %s, which does not broadcast to %s",
                          input, gx_rule_shape_text(inference, fact->rank, fact->shape).text,
                          gx_rule_shape_text(inference, rank, dims).text);
}

gx_status gx_rule_size_is(const gx_inference *inference, const char *what, const gx_dim *size,
                          const gx_dim *expected) {
    if (gx_dim_equal(inference->algebra, size, expected))
        return GX_OK;
    return gx_rule_refuse(inference, "%s is %" PRId64 ", but must be %" PRId64, what,
                          gx_dim_value(inference->algebra, size),
                          gx_dim_value(inference->algebra, expected));
}

gx_status gx_rule_axis(const gx_inference *inference, int64_t axis, size_t rank, size_t *out) {
    *out = 0;
    if (axis < -(int64_t)rank || axis >= (int64_t)rank)
        return gx_rule_refuse(inference, "axis %" PRId64 " is out of range for rank %zu", axis,
                              rank);
    *out = (size_t)(axis < 0 ? axis + (int64_t)rank : axis);
    return GX_OK;
}

static gx_status sizes_of_input(const gx_inference *inference, size_t input, gx_sizes *out) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *fact = inference->inputs[input];
    GX_TRY(gx_rule_type(inference, input, GX_TYPES_INTEGER));
    if (!fact->elements && !fact->data)
        return gx_fail(inference->error, GX_INTERNAL, "the contents of input %zu are not known",
                       input);
    size_t count = (size_t)gx_dim_pin(algebra, gx_fact_count(algebra, fact));
    const gx_dim **items = GX_NEW_ARRAY(gx_algebra_arena(algebra), const gx_dim *, count + 1);
    for (size_t i = 0; i < count; i++) {
        if (fact->elements)
            items[i] = fact->elements[i];
        else
            items[i] = gx_dim_constant(
                algebra, gx_element_integer(fact->type, fact->data->data, (int64_t)i));
    }
    *out = (gx_sizes){true, count, items};
    return GX_OK;
}

gx_status gx_rule_sizes(const gx_inference *inference, size_t input, const char *attribute,
                        gx_sizes *out) {
    *out = (gx_sizes){0};
    if (gx_rule_input(inference, input))
        return sizes_of_input(inference, input, out);
    const gx_attribute *list =
        attribute ? gx_node_attribute(inference->node, attribute, GX_ATTRIBUTE_INTS) : NULL;
    if (!list)
        return GX_OK;
    const gx_dim **items =
        GX_NEW_ARRAY(gx_algebra_arena(inference->algebra), const gx_dim *, list->count + 1);
    for (size_t i = 0; i < list->count; i++)
        items[i] = gx_dim_constant(inference->algebra, list->ints[i]);
    *out = (gx_sizes){true, list->count, items};
    return GX_OK;
}

gx_status gx_rule_ints(const gx_inference *inference, size_t input, const char *attribute,
                       gx_ints *out) {
    *out = (gx_ints){0};
    gx_sizes sizes;
    GX_TRY(gx_rule_sizes(inference, input, attribute, &sizes));
    int64_t *items = GX_NEW_ARRAY(gx_algebra_arena(inference->algebra), int64_t, sizes.count + 1);
    for (size_t i = 0; i < sizes.count; i++)
        items[i] = gx_dim_pin(inference->algebra, sizes.items[i]);
    *out = (gx_ints){sizes.is_given, sizes.count, items};
    return GX_OK;
}

static gx_status read_axes(const gx_inference *inference, const gx_ints *list, size_t rank,
                           gx_axes *out) {
    *out = (gx_axes){.is_given = list->is_given};
    for (size_t i = 0; i < list->count; i++) {
        size_t axis = 0;
        GX_TRY(gx_rule_axis(inference, list->items[i], rank, &axis));
        if (!out->has[axis])
            out->items[out->count++] = axis;
        out->has[axis] = true;
    }
    return GX_OK;
}

gx_status gx_rule_axis_set(const gx_inference *inference, size_t input, const char *attribute,
                           size_t rank, gx_axes *out) {
    gx_ints list;
    GX_TRY(gx_rule_ints(inference, input, attribute, &list));
    return read_axes(inference, &list, rank, out);
}

gx_status gx_rule_axes(const gx_inference *inference, size_t input, const char *attribute,
                       size_t rank, gx_axes *out) {
    gx_ints list;
    GX_TRY(gx_rule_ints(inference, input, attribute, &list));
    GX_TRY(read_axes(inference, &list, rank, out));
    return out->count == list.count ? GX_OK : gx_rule_refuse(inference, "an axis is named twice");
}

gx_status gx_rule_size(const gx_inference *inference, size_t input, const gx_dim **out) {
    gx_sizes sizes = {0};
    GX_TRY(gx_rule_single(inference, input));
    GX_TRY(gx_rule_sizes(inference, input, NULL, &sizes));
    if (sizes.count != 1)
        return gx_rule_refuse(inference, "input %zu cannot be left out", input);
    *out = sizes.items[0];
    return GX_OK;
}

double gx_fact_real(gx_algebra *algebra, const gx_fact *fact, int64_t index) {
    if (fact->data)
        return gx_element_real(fact->type, fact->data->data, index);
    return (double)gx_dim_pin(algebra, fact->elements[index]);
}

gx_status gx_rule_type_attribute(const gx_inference *inference, const char *name,
                                 gx_dtype otherwise, gx_dtype *out) {
    *out = otherwise;
    int64_t number = gx_node_int(inference->node, name, otherwise);
    if (number <= GX_NONE || number >= GX_SEQUENCE || gx_dtype_bits((gx_dtype)number) == 0)
        return gx_rule_refuse(inference, "the attribute '%s' must name an element type", name);
    *out = (gx_dtype)number;
    return GX_OK;
}

gx_status gx_rule_choice(const gx_inference *inference, const char *name,
                         const char *const *choices, size_t *out) {
    const char *text = gx_node_string(inference->node, name, choices[0]);
    for (*out = 0; choices[*out]; ++*out)
        if (strcmp(choices[*out], text) == 0)
            return GX_OK;
    *out = 0;
    return gx_rule_refuse(inference, "the attribute '%s' cannot be '%s'", name, text);
}

gx_shape gx_shape_of(const gx_fact *fact) {
    gx_shape shape = {.rank = fact->rank};
    for (size_t axis = 0; axis < fact->rank; axis++)
        shape.dims[axis] = fact->shape[axis];
    return shape;
}

static gx_status check_rank(const gx_inference *inference, size_t rank) {
    if (rank <= GX_MAX_RANK)
        return GX_OK;
    return gx_fail(inference->error, GX_UNSUPPORTED,
                   "the result has rank %zu, and the most that is supported is %d", rank,
                   GX_MAX_RANK);
}

gx_status gx_rule_append(const gx_inference *inference, gx_shape *shape, size_t count,
                         const gx_dim *const *dims) {
    GX_TRY(check_rank(inference, shape->rank + count));
    for (size_t i = 0; i < count; i++)
        shape->dims[shape->rank++] = dims[i];
    return GX_OK;
}

/* NULL where the sizes clash. Of two equal ones the simpler wins, so that sizes converge. */
static const gx_dim *broadcast_size(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (left == right || gx_dim_is(right, 1))
        return left;
    if (gx_dim_is(left, 1))
        return right;
    /* Equal sizes broadcast whether they are 1 or not, so that needs no guard. */
    bool are_open = left->term_count > 0 && right->term_count > 0;
    bool are_equal = are_open && gx_dim_value(algebra, left) == gx_dim_value(algebra, right);
    if (!are_equal && gx_dim_equal_to(algebra, left, 1))
        return right;
    if (!are_equal && gx_dim_equal_to(algebra, right, 1))
        return left;
    if (!gx_dim_equal(algebra, left, right))
        return NULL;
    if (left->term_count != right->term_count)
        return left->term_count < right->term_count ? left : right;
    return left->id < right->id ? left : right;
}

gx_status gx_rule_broadcast(const gx_inference *inference, gx_shape *shape, size_t rank,
                            const gx_dim *const *dims) {
    GX_TRY(check_rank(inference, rank));
    const gx_dim *one = gx_dim_constant(inference->algebra, 1);
    gx_shape result = {.rank = rank > shape->rank ? rank : shape->rank};
    for (size_t back = 1; back <= result.rank; back++) {
        const gx_dim *left = back <= shape->rank ? shape->dims[shape->rank - back] : one;
        const gx_dim *right = back <= rank ? dims[rank - back] : one;
        const gx_dim *size = broadcast_size(inference->algebra, left, right);
        if (!size)
            return gx_rule_refuse(inference, "the shapes %s and %s do not broadcast",
                                  gx_rule_shape_text(inference, shape->rank, shape->dims).text,
                                  gx_rule_shape_text(inference, rank, dims).text);
        result.dims[result.rank - back] = size;
    }
    *shape = result;
    return GX_OK;
}

gx_status gx_rule_output(const gx_inference *inference, size_t output, gx_dtype type, size_t rank,
                         const gx_dim *const *dims) {
    gx_fact fact = {.type = type, .rank = rank};
    for (size_t axis = 0; axis < rank; axis++)
        fact.shape[axis] = dims[axis];
    inference->outputs[output] = fact;
    return GX_OK;
}

gx_status gx_rule_output_like(const gx_inference *inference, size_t output, const gx_fact *fact) {
    return gx_rule_output(inference, output, fact->type, fact->rank, fact->shape);
}

gx_status gx_infer_same(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    return gx_rule_output_like(inference, 0, inference->inputs[0]);
}

gx_status gx_infer_same_float(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    return gx_infer_same(inference);
}

gx_status gx_infer_same_number(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    return gx_infer_same(inference);
}

gx_status gx_infer_open(const gx_inference *inference) {
    for (size_t output = 0; output < inference->node->output_count; output++)
        inference->outputs[output].is_open = true;
    return GX_OK;
}
