/* Operators that take parts of a tensor: Slice and Split. */
#include "ir/ops/slice.h"

#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <inttypes.h>

/* Beyond any real size, yet safe to add to one. Exporters write INT64_MAX for "to the end". */
#define FAR_BOUND (INT64_C(1) << 61)

/* Counts a negative bound from the end, then keeps it from `low` to `high`. Guards, rather than
 * min and max, keep the usual case a plain size. But a count may be on either side in any run. */
static const gx_dim *place_bound(gx_algebra *algebra, const gx_dim *bound, const gx_dim *size,
                                 const gx_dim *low, const gx_dim *high) {
    int64_t value = gx_dim_value(algebra, bound);
    if (value >= FAR_BOUND || value <= -FAR_BOUND)
        return gx_dim_pin(algebra, bound) > 0 ? high : low;
    if (gx_dim_less(algebra, bound, gx_dim_constant(algebra, 0)))
        bound = gx_dim_add(algebra, bound, size);
    if (gx_dim_less(algebra, bound, low))
        return low;
    if (gx_dim_has_count(high) && gx_dim_is_constant(bound, NULL))
        return gx_dim_min(algebra, high, bound);
    return gx_dim_less(algebra, high, bound) ? high : bound;
}

static void slice_axis(gx_algebra *algebra, gx_slice *slice, size_t axis, const gx_dim *start,
                       const gx_dim *end) {
    const gx_dim *size = slice->shape.dims[axis];
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    int64_t step = slice->step[axis];
    if (gx_dim_equal_to(algebra, size, 0))
        return;
    const gx_dim *high = step > 0 ? size : gx_dim_affine(algebra, size, 1, -1);
    start = place_bound(algebra, start, size, zero, high);
    end = place_bound(algebra, end, size, gx_dim_constant(algebra, step > 0 ? 0 : -1), high);
    const gx_dim *span =
        step > 0 ? gx_dim_sub(algebra, end, start) : gx_dim_sub(algebra, start, end);
    if (gx_dim_less(algebra, span, zero))
        span = zero;
    slice->start[axis] = start;
    int64_t stride = step > 0 ? step : -step;
    /* A stride too long for 32-bit indices nearly always takes one element, and can then be left
     * out. */
    if (stride >= INT32_MAX && gx_dim_at_most(algebra, span, stride))
        slice->shape.dims[axis] = gx_dim_constant(algebra, !gx_dim_equal_to(algebra, span, 0));
    else
        slice->shape.dims[axis] = gx_dim_ceil_div(algebra, span, gx_dim_constant(algebra, stride));
}

gx_status gx_slice_read(const gx_inference *inference, gx_slice *out) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    *out = (gx_slice){.shape = gx_shape_of(data)};
    for (size_t axis = 0; axis < data->rank; axis++) {
        out->start[axis] = gx_dim_constant(algebra, 0);
        out->step[axis] = 1;
    }
    gx_sizes starts;
    gx_sizes ends;
    gx_axes axes;
    gx_ints steps;
    GX_TRY(gx_rule_sizes(inference, 1, "starts", &starts));
    GX_TRY(gx_rule_sizes(inference, 2, "ends", &ends));
    GX_TRY(gx_rule_axes(inference, 3, "axes", data->rank, &axes));
    GX_TRY(gx_rule_ints(inference, 4, NULL, &steps));
    if (ends.count != starts.count || (axes.count > 0 && axes.count != starts.count) ||
        (steps.count > 0 && steps.count != starts.count) || starts.count > data->rank)
        return gx_rule_refuse(inference,
                              "starts, ends, axes and steps must have one length, of at most %zu",
                              data->rank);
    for (size_t i = 0; i < starts.count; i++) {
        size_t axis = axes.count > 0 ? axes.items[i] : i;
        if (steps.count > 0)
            out->step[axis] = gx_max(-FAR_BOUND, gx_min(steps.items[i], FAR_BOUND));
        if (out->step[axis] == 0)
            return gx_rule_refuse(inference, "the step along axis %zu is 0", axis);
        slice_axis(algebra, out, axis, starts.items[i], ends.items[i]);
    }
    return GX_OK;
}

static gx_status infer_slice(const gx_inference *inference) {
    gx_slice slice;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_slice_read(inference, &slice));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, slice.shape.rank,
                          slice.shape.dims);
}

static gx_status lower_slice(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_slice slice;
    GX_TRY(gx_slice_read(&inference, &slice));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < result->rank; axis++) {
        at[axis] = slice.start[axis];
        if (slice.step[axis] == 1 || !gx_dim_equal_to(algebra, result->shape[axis], 1))
            at[axis] = gx_dim_add(algebra, at[axis],
                                  gx_dim_affine(algebra, result->index[axis], slice.step[axis], 0));
    }
    result->body = gx_expr_load(algebra, lowering->sources[0], at);
    return GX_OK;
}

/* Equal parts; from opset 18, the last may be shorter. */
static gx_status split_evenly(const gx_inference *inference, const gx_dim *size, gx_sizes *out) {
    gx_algebra *algebra = inference->algebra;
    const gx_node *node = inference->node;
    int64_t count = (int64_t)node->output_count;
    if (count == 0 || gx_node_int(node, "num_outputs", count) != count)
        return gx_rule_refuse(inference, "'num_outputs' differs from the number of outputs");
    if (node->opset < 18 && !gx_dim_multiple_of(algebra, size, count))
        return gx_rule_refuse(inference,
                              "an axis of size %" PRId64 " has no %" PRId64 " equal parts",
                              gx_dim_value(algebra, size), count);
    const gx_dim **parts = GX_NEW_ARRAY(gx_algebra_arena(algebra), const gx_dim *, (size_t)count);
    const gx_dim *part = gx_dim_ceil_div(algebra, size, gx_dim_constant(algebra, count));
    for (int64_t i = 0; i < count; i++)
        parts[i] = part;
    if (node->opset >= 18)
        parts[count - 1] = gx_dim_sub(algebra, size, gx_dim_affine(algebra, part, count - 1, 0));
    *out = (gx_sizes){true, (size_t)count, parts};
    return GX_OK;
}

static gx_status infer_split(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    size_t axis = 0;
    gx_sizes parts;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_axis(inference, gx_node_int(inference->node, "axis", 0), data->rank, &axis));
    GX_TRY(gx_rule_sizes(inference, 1, "split", &parts));
    if (parts.count == 0)
        GX_TRY(split_evenly(inference, data->shape[axis], &parts));
    if (parts.count != inference->node->output_count)
        return gx_rule_refuse(inference, "it has %zu outputs, but the sizes of %zu parts",
                              inference->node->output_count, parts.count);
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *total = zero;
    for (size_t part = 0; part < parts.count; part++) {
        if (gx_dim_less(algebra, parts.items[part], zero))
            return gx_rule_refuse(inference, "part %zu would have a negative size", part);
        GX_TRY(gx_rule_output_like(inference, part, data));
        inference->outputs[part].shape[axis] = parts.items[part];
        total = gx_dim_add(algebra, total, parts.items[part]);
    }
    return gx_rule_size_is(inference, "the sum of the parts", total, data->shape[axis]);
}

static gx_status lower_split(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *source = lowering->sources[0];
    size_t axis = 0;
    GX_TRY(gx_rule_axis(&inference, gx_node_int(lowering->node, "axis", 0), source->rank, &axis));
    const gx_dim *start = gx_dim_constant(lowering->algebra, 0);
    for (size_t part = 0; part < lowering->node->output_count; part++) {
        const gx_dim *length = lowering->outputs[part].shape[axis];
        lowering->results[part] = gx_lower_slice(lowering, source, axis, start, length);
        start = gx_dim_add(lowering->algebra, start, length);
    }
    return GX_OK;
}

#define SLICE_BOUNDS (GX_INPUT(1) | GX_INPUT(2) | GX_INPUT(3) | GX_INPUT(4))

static const gx_op ops[] = {
    {"Slice", 1, {1, 1}, 0, infer_slice, lower_slice},
    {"Slice", 10, {3, 5}, SLICE_BOUNDS, infer_slice, lower_slice},
    {"Split", 2, {1, 1}, 0, infer_split, lower_split},
    {"Split", 13, {1, 2}, GX_INPUT(1), infer_split, lower_split},
};

const gx_op_family gx_ops_slice = {"", ops, GX_COUNT(ops)};
