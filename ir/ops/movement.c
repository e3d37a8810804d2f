/* Operators that reorder, join or repeat elements. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <inttypes.h>

static gx_status read_order(const gx_inference *inference, gx_axes *order) {
    size_t rank = inference->inputs[0]->rank;
    GX_TRY(gx_rule_axes(inference, GX_NO_INPUT, "perm", rank, order));
    if (order->count > 0 && order->count != rank)
        return gx_rule_refuse(inference, "'perm' has %zu axes, but the input has %zu", order->count,
                              rank);
    for (size_t axis = order->count; axis < rank; axis++)
        order->items[axis] = rank - 1 - axis;
    return GX_OK;
}

static gx_status infer_transpose(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    gx_axes order;
    GX_TRY(gx_infer_same(inference));
    GX_TRY(read_order(inference, &order));
    for (size_t axis = 0; axis < data->rank; axis++)
        inference->outputs[0].shape[axis] = data->shape[order.items[axis]];
    return GX_OK;
}

static gx_status lower_transpose(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_axes order;
    GX_TRY(read_order(&inference, &order));
    return gx_lower_finish(lowering, 0,
                           gx_lower_transpose(lowering, lowering->sources[0], order.items));
}

static gx_status read_concat_axis(const gx_inference *inference, size_t *out) {
    const gx_node *node = inference->node;
    if (node->opset >= 4 && !gx_node_attribute(node, "axis", GX_ATTRIBUTE_INTS))
        return gx_rule_refuse(inference, "the attribute 'axis' is missing");
    return gx_rule_axis(inference, gx_node_int(node, "axis", 1), inference->inputs[0]->rank, out);
}

static gx_status infer_concat(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(gx_rule_all_given(inference));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_TENSOR));
    GX_TRY(read_concat_axis(inference, &axis));
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    const gx_dim *total = gx_dim_constant(inference->algebra, 0);
    for (size_t input = 0; input < inference->node->input_count; input++) {
        GX_TRY(gx_rule_rank(inference, input, shape.rank, shape.rank));
        const gx_fact *part = inference->inputs[input];
        /* A part that adds nothing, such as an empty cache, need not fit in its other sizes. */
        if (gx_dim_equal_to(inference->algebra, part->shape[axis], 0))
            continue;
        if (gx_dim_is(total, 0))
            shape = gx_shape_of(part);
        shape.dims[axis] = part->shape[axis];
        GX_TRY(gx_rule_shape_is(inference, input, shape.rank, shape.dims));
        total = gx_dim_add(inference->algebra, total, part->shape[axis]);
        for (size_t other = 0; other < shape.rank; other++)
            if (gx_dim_is_constant(part->shape[other], NULL))
                shape.dims[other] = part->shape[other];
    }
    shape.dims[axis] = total;
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_status lower_concat(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    size_t axis = 0;
    GX_TRY(read_concat_axis(&inference, &axis));
    return gx_lower_finish(
        lowering, 0,
        gx_lower_concat(lowering, lowering->sources, lowering->node->input_count, axis));
}

static gx_status infer_expand(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    gx_sizes wanted;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_sizes(inference, 1, NULL, &wanted));
    GX_TRY(gx_rule_broadcast(inference, &shape, wanted.count, wanted.items));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_status lower_expand(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_lower_operand(lowering, 0, result);
    return GX_OK;
}

static gx_status infer_tile(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    gx_sizes repeats;
    GX_TRY(gx_infer_same(inference));
    GX_TRY(gx_rule_sizes(inference, 1, NULL, &repeats));
    if (repeats.count != data->rank)
        return gx_rule_refuse(inference, "there are %zu repeats for %zu axes", repeats.count,
                              data->rank);
    for (size_t axis = 0; axis < data->rank; axis++)
        inference->outputs[0].shape[axis] =
            gx_dim_mul(algebra, data->shape[axis], repeats.items[axis]);
    return GX_OK;
}

static gx_status lower_tile(gx_lowering *lowering) {
    gx_prim *source = lowering->sources[0];
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < source->rank; axis++)
        at[axis] = gx_dim_mod(lowering->algebra, result->index[axis], source->shape[axis]);
    result->body = gx_expr_load(lowering->algebra, source, at);
    return GX_OK;
}

/* ---- Blocks of pixels to channels, and back ---- */

static gx_status read_block(const gx_inference *inference, const gx_dim **out) {
    static const char *const modes[] = {"DCR", "CRD", NULL};
    size_t mode = 0;
    GX_TRY(gx_rule_choice(inference, "mode", modes, &mode));
    int64_t block = gx_node_int(inference->node, "blocksize", 0);
    *out = gx_dim_constant(inference->algebra, block);
    if (block < 1 || block > INT32_MAX)
        return gx_rule_refuse(inference, "the attribute 'blocksize' must be positive");
    GX_TRY(gx_rule_rank(inference, 0, 4, 4));
    return gx_infer_same(inference);
}

static gx_status divide_axis(const gx_inference *inference, size_t axis, const gx_dim *divisor) {
    const gx_dim **size = &inference->outputs[0].shape[axis];
    if (!gx_dim_multiple_of(inference->algebra, *size, divisor->constant))
        return gx_rule_refuse(inference,
                              "axis %zu has size %" PRId64 ", which is no multiple of %" PRId64,
                              axis, gx_dim_value(inference->algebra, *size), divisor->constant);
    *size = gx_dim_div(inference->algebra, *size, divisor);
    return GX_OK;
}

static gx_status infer_depth_to_space(const gx_inference *inference) {
    const gx_dim **shape = inference->outputs[0].shape;
    const gx_dim *block = NULL;
    GX_TRY(read_block(inference, &block));
    shape[2] = gx_dim_mul(inference->algebra, shape[2], block);
    shape[3] = gx_dim_mul(inference->algebra, shape[3], block);
    return divide_axis(inference, 1, gx_dim_mul(inference->algebra, block, block));
}

static gx_status infer_space_to_depth(const gx_inference *inference) {
    const gx_dim **shape = inference->outputs[0].shape;
    const gx_dim *block = NULL;
    GX_TRY(read_block(inference, &block));
    shape[1] =
        gx_dim_mul(inference->algebra, shape[1], gx_dim_mul(inference->algebra, block, block));
    GX_TRY(divide_axis(inference, 2, block));
    return divide_axis(inference, 3, block);
}

static gx_status shuffle(gx_lowering *lowering, const gx_dim *const *parts, const size_t *order) {
    gx_prim *split = gx_lower_reshape(lowering, lowering->sources[0], 6, parts);
    return gx_lower_finish(lowering, 0, gx_lower_transpose(lowering, split, order));
}

static gx_status lower_depth_to_space(gx_lowering *lowering) {
    const gx_dim *const *from = lowering->inputs[0]->shape;
    const gx_dim *channels = lowering->outputs[0].shape[1];
    const gx_dim *block =
        gx_dim_constant(lowering->algebra, gx_node_int(lowering->node, "blocksize", 1));
    if (gx_node_string_is(lowering->node, "mode", "DCR", "CRD")) {
        const gx_dim *parts[] = {from[0], channels, block, block, from[2], from[3]};
        return shuffle(lowering, parts, (const size_t[]){0, 1, 4, 2, 5, 3});
    }
    const gx_dim *parts[] = {from[0], block, block, channels, from[2], from[3]};
    return shuffle(lowering, parts, (const size_t[]){0, 3, 4, 1, 5, 2});
}

static gx_status lower_space_to_depth(gx_lowering *lowering) {
    const gx_dim *const *to = lowering->outputs[0].shape;
    const gx_dim *block =
        gx_dim_constant(lowering->algebra, gx_node_int(lowering->node, "blocksize", 1));
    const gx_dim *parts[] = {to[0], lowering->inputs[0]->shape[1], to[2], block, to[3], block};
    if (gx_node_string_is(lowering->node, "mode", "DCR", "CRD"))
        return shuffle(lowering, parts, (const size_t[]){0, 1, 3, 5, 2, 4});
    return shuffle(lowering, parts, (const size_t[]){0, 3, 5, 1, 2, 4});
}

/* ---- ReverseSequence and Trilu ---- */

static gx_status infer_reverse_sequence(const gx_inference *inference) {
    int64_t batch_axis = gx_node_int(inference->node, "batch_axis", 1);
    int64_t time_axis = gx_node_int(inference->node, "time_axis", 0);
    if ((batch_axis != 0 && batch_axis != 1) || time_axis != 1 - batch_axis)
        return gx_rule_refuse(inference,
                              "'batch_axis' and 'time_axis' must be 0 and 1, in either order");
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_INTEGER));
    GX_TRY(gx_rule_shape_is(inference, 1, 1, &inference->inputs[0]->shape[batch_axis]));
    return gx_infer_same(inference);
}

static gx_status lower_reverse_sequence(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    size_t time_axis = (size_t)gx_node_int(lowering->node, "time_axis", 0);
    gx_prim *source = lowering->sources[0];
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *steps = result->shape[time_axis];
    const gx_dim *time = result->index[time_axis];
    const gx_expr *given =
        gx_expr_load(algebra, lowering->sources[1], &result->index[1 - time_axis]);
    gx_data_index length =
        gx_lower_data_index(lowering, given, gx_dim_affine(algebra, steps, 1, 1), false);
    length.site =
        gx_lower_site(lowering, "sequence length", "is out of range for an axis of size", steps);
    const gx_dim *mirrored = gx_dim_sub(algebra, length.index, gx_dim_affine(algebra, time, 1, 1));
    const gx_expr *step = gx_expr_select(algebra, gx_expr_index_less(algebra, time, length.index),
                                         gx_expr_index(algebra, GX_I64, mirrored),
                                         gx_expr_index(algebra, GX_I64, time));
    const gx_expr *value = gx_lower_load_along(lowering, source, result->index, time_axis,
                                               gx_dim_from_data(algebra, step, steps));
    result->body = gx_lower_checked(lowering, &length, value);
    return GX_OK;
}

static gx_status infer_trilu(const gx_inference *inference) {
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_single(inference, 1));
    return gx_infer_same(inference);
}

/* Whether an element `offset` columns right of the main diagonal is in the triangle. */
static const gx_expr *in_triangle(gx_lowering *lowering, const gx_dim *offset) {
    gx_algebra *algebra = lowering->algebra;
    bool is_upper = gx_node_int(lowering->node, "upper", 1) != 0;
    const gx_dim *known = gx_dim_constant(algebra, 0);
    gx_prim *source = gx_lower_source(lowering, 1);
    if (source)
        known = lowering->inputs[1]->elements ? lowering->inputs[1]->elements[0] : NULL;
    int64_t now = known ? gx_dim_value(algebra, known) : INT64_MAX;
    if (now > INT32_MIN && now < INT32_MAX)
        return is_upper ? gx_expr_index_less(algebra, known, gx_dim_affine(algebra, offset, 1, 1))
                        : gx_expr_index_less(algebra, offset, gx_dim_affine(algebra, known, 1, 1));
    const gx_expr *diagonal = gx_expr_cast(algebra, GX_I64, gx_lower_scalar(lowering, source));
    const gx_expr *own = gx_expr_index(algebra, GX_I64, offset);
    return is_upper ? gx_less_equal(algebra, diagonal, own) : gx_less_equal(algebra, own, diagonal);
}

static gx_status lower_trilu(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *offset =
        gx_dim_sub(algebra, result->index[result->rank - 1], result->index[result->rank - 2]);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    result->body =
        gx_expr_select(algebra, in_triangle(lowering, offset), value, gx_like(algebra, value, 0));
    return GX_OK;
}

static const gx_op ops[] = {
    {"Transpose", 1, {1, 1}, 0, infer_transpose, lower_transpose},
    {"Concat", 1, {1, GX_VARIADIC}, 0, infer_concat, lower_concat},
    {"Expand", 8, {2, 2}, GX_INPUT(1), infer_expand, lower_expand},
    {"Tile", 6, {2, 2}, GX_INPUT(1), infer_tile, lower_tile},
    {"DepthToSpace", 1, {1, 1}, 0, infer_depth_to_space, lower_depth_to_space},
    {"SpaceToDepth", 1, {1, 1}, 0, infer_space_to_depth, lower_space_to_depth},
    {"ReverseSequence", 10, {2, 2}, 0, infer_reverse_sequence, lower_reverse_sequence},
    {"Trilu", 14, {1, 2}, 0, infer_trilu, lower_trilu},
};

const gx_op_family gx_ops_movement = {"", ops, GX_COUNT(ops)};
