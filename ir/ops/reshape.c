/* Operators that keep the elements in their order, and those that read a shape. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <inttypes.h>

static gx_status give_shape(const gx_inference *inference, const gx_shape *shape) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape->rank, shape->dims);
}

static gx_status infer_identity(const gx_inference *inference) {
    gx_dtype type = inference->inputs[0]->type;
    if (type == GX_NONE || gx_dtype_is_container(type))
        return gx_infer_open(inference);
    return gx_infer_same(inference);
}

/* Puts in the sizes that 0 stands for, and 1 at the axis of a -1, which `*open_axis` gets. */
static gx_status read_new_shape(const gx_inference *inference, gx_shape *shape, size_t *open_axis) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    bool copies_at_zero = !gx_node_int(inference->node, "allowzero", 0);
    gx_sizes wanted;
    GX_TRY(gx_rule_sizes(inference, 1, "shape", &wanted));
    GX_TRY(gx_rule_append(inference, shape, wanted.count, wanted.items));
    for (size_t axis = 0; axis < shape->rank; axis++) {
        const gx_dim *size = shape->dims[axis];
        if (gx_dim_less(algebra, size, gx_dim_constant(algebra, 0))) {
            if (!gx_dim_equal_to(algebra, size, -1) || *open_axis != SIZE_MAX)
                return gx_rule_refuse(inference,
                                      "the new shape may have one -1, and no other negative size");
            *open_axis = axis;
            shape->dims[axis] = gx_dim_constant(algebra, 1);
        } else if (copies_at_zero && gx_dim_equal_to(algebra, size, 0)) {
            if (axis >= data->rank)
                return gx_rule_refuse(inference,
                                      "the new shape copies axis %zu, which the input lacks", axis);
            shape->dims[axis] = data->shape[axis];
        }
    }
    return GX_OK;
}

/* The size that a -1 stands for. Sizes that both shapes have cancel first, even empty ones. */
static const gx_dim *remaining_size(gx_algebra *algebra, gx_shape from, gx_shape to) {
    const gx_dim *one = gx_dim_constant(algebra, 1);
    for (size_t axis = 0; axis < to.rank; axis++) {
        for (size_t own = 0; own < from.rank; own++) {
            if (from.dims[own] == to.dims[axis]) {
                from.dims[own] = one;
                to.dims[axis] = one;
            }
        }
    }
    const gx_dim *known = gx_dim_product(algebra, to.dims, to.rank);
    if (gx_dim_equal_to(algebra, known, 0))
        return NULL;
    return gx_dim_div(algebra, gx_dim_product(algebra, from.dims, from.rank), known);
}

static gx_status infer_reshape(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    gx_shape shape = {0};
    size_t open_axis = SIZE_MAX;
    GX_TRY(read_new_shape(inference, &shape, &open_axis));
    if (open_axis != SIZE_MAX) {
        shape.dims[open_axis] = remaining_size(algebra, gx_shape_of(data), shape);
        if (!shape.dims[open_axis])
            return gx_rule_refuse(inference, "beside a size of 0, the -1 could stand for any size");
    }
    if (gx_dim_equal(algebra, gx_dim_product(algebra, shape.dims, shape.rank),
                     gx_fact_count(algebra, data)))
        return give_shape(inference, &shape);
    if (open_axis != SIZE_MAX)
        shape.dims[open_axis] = gx_dim_constant(algebra, -1);
    return gx_rule_refuse(inference, "the shape %s cannot become %s",
                          gx_rule_shape_text(inference, data->rank, data->shape).text,
                          gx_rule_shape_text(inference, shape.rank, shape.dims).text);
}

static gx_status infer_flatten(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    int64_t given = gx_node_int(inference->node, "axis", 1);
    size_t axis = data->rank;
    if (given != (int64_t)data->rank)
        GX_TRY(gx_rule_axis(inference, given, data->rank, &axis));
    gx_shape shape = {2,
                      {gx_dim_product(inference->algebra, data->shape, axis),
                       gx_dim_product(inference->algebra, data->shape + axis, data->rank - axis)}};
    return give_shape(inference, &shape);
}

static gx_status infer_squeeze(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    gx_axes axes;
    GX_TRY(gx_rule_axis_set(inference, 1, "axes", data->rank, &axes));
    gx_shape shape = {0};
    for (size_t axis = 0; axis < data->rank; axis++) {
        bool may_go = axes.count == 0 || axes.has[axis];
        if (may_go && gx_dim_equal_to(inference->algebra, data->shape[axis], 1))
            continue;
        if (axes.has[axis])
            return gx_rule_refuse(inference,
                                  "axis %zu has size %" PRId64 ", so it cannot be squeezed", axis,
                                  gx_dim_value(inference->algebra, data->shape[axis]));
        shape.dims[shape.rank++] = data->shape[axis];
    }
    return give_shape(inference, &shape);
}

static gx_status infer_unsqueeze(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    gx_shape shape = gx_shape_of(data);
    gx_sizes added;
    gx_axes axes;
    GX_TRY(gx_rule_sizes(inference, 1, "axes", &added));
    if (!added.is_given)
        return gx_rule_refuse(inference, "the attribute 'axes' is missing");
    GX_TRY(gx_rule_append(inference, &shape, added.count, added.items));
    GX_TRY(gx_rule_axes(inference, 1, "axes", shape.rank, &axes));
    size_t next = 0;
    for (size_t axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] =
            axes.has[axis] ? gx_dim_constant(inference->algebra, 1) : data->shape[next++];
    return give_shape(inference, &shape);
}

static int64_t shape_bound(const gx_inference *inference, const char *name, int64_t otherwise) {
    int64_t rank = (int64_t)inference->inputs[0]->rank;
    int64_t bound = gx_node_int(inference->node, name, otherwise);
    return bound < 0 ? gx_max(bound + rank, 0) : gx_min(bound, rank);
}

static gx_status infer_shape(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    int64_t length = shape_bound(inference, "end", INT64_MAX) - shape_bound(inference, "start", 0);
    const gx_dim *size = gx_dim_constant(inference->algebra, gx_max(length, 0));
    return gx_rule_output(inference, 0, GX_I64, 1, &size);
}

static gx_status infer_size(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    return gx_rule_output(inference, 0, GX_I64, 0, NULL);
}

static const gx_op ops[] = {
    {"Identity", 1, {1, 1}, 0, infer_identity, gx_lower_alias},
    {"Reshape", 1, {1, 1}, 0, infer_reshape, gx_lower_alias},
    {"Reshape", 5, {2, 2}, GX_INPUT(1), infer_reshape, gx_lower_alias},
    {"Flatten", 1, {1, 1}, 0, infer_flatten, gx_lower_alias},
    {"Squeeze", 1, {1, 1}, 0, infer_squeeze, gx_lower_alias},
    {"Squeeze", 13, {1, 2}, GX_INPUT(1), infer_squeeze, gx_lower_alias},
    {"Unsqueeze", 1, {1, 1}, 0, infer_unsqueeze, gx_lower_alias},
    {"Unsqueeze", 13, {2, 2}, GX_INPUT(1), infer_unsqueeze, gx_lower_alias},
    {"Shape", 1, {1, 1}, 0, infer_shape, NULL, GX_OP_SHAPE_ONLY},
    {"Size", 1, {1, 1}, 0, infer_size, NULL, GX_OP_SHAPE_ONLY},
};

const gx_op_family gx_ops_reshape = {"", ops, GX_COUNT(ops)};
