/* Operators that add to or cut from the ends of axes: Pad and CenterCropPad. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

enum {
    PAD_CONSTANT,
    PAD_EDGE,
    PAD_REFLECT,
    PAD_WRAP
};

/* A negative amount cuts. Cutting comes first, so the other modes see only what is kept. */
typedef struct padding {
    size_t mode;
    const gx_dim *before[GX_MAX_RANK];
    const gx_dim *after[GX_MAX_RANK];
} padding;

typedef gx_status (*padding_reader)(const gx_inference *inference, padding *out);

/* Also sets every amount to 0. Without `axes`, the node means all of them. */
static gx_status read_padded_axes(const gx_inference *inference, padding *pads, gx_axes *axes) {
    size_t rank = inference->inputs[0]->rank;
    *pads = (padding){0};
    GX_TRY(gx_rule_axes(inference, 3, "axes", rank, axes));
    for (size_t axis = 0; axis < rank; axis++) {
        pads->before[axis] = gx_dim_constant(inference->algebra, 0);
        pads->after[axis] = pads->before[axis];
        if (!axes->is_given)
            axes->items[axes->count++] = axis;
    }
    return GX_OK;
}

static gx_status read_pad(const gx_inference *inference, padding *out) {
    static const char *const modes[] = {"constant", "edge", "reflect", "wrap", NULL};
    gx_axes axes;
    gx_sizes amounts;
    GX_TRY(read_padded_axes(inference, out, &axes));
    GX_TRY(gx_rule_choice(inference, "mode", modes, &out->mode));
    GX_TRY(gx_rule_sizes(inference, 1, "pads", &amounts));
    if (amounts.count != 2 * axes.count)
        return gx_rule_refuse(inference, "there are %zu pads for %zu axes", amounts.count,
                              axes.count);
    for (size_t i = 0; i < axes.count; i++) {
        out->before[axes.items[i]] = amounts.items[i];
        out->after[axes.items[i]] = amounts.items[axes.count + i];
    }
    return GX_OK;
}

/* An odd element is added at, or cut from, the end. */
static gx_status read_center_crop_pad(const gx_inference *inference, padding *out) {
    gx_algebra *algebra = inference->algebra;
    gx_axes axes;
    gx_sizes sizes;
    GX_TRY(read_padded_axes(inference, out, &axes));
    GX_TRY(gx_rule_sizes(inference, 1, NULL, &sizes));
    if (sizes.count != axes.count)
        return gx_rule_refuse(inference, "there are %zu sizes for %zu axes", sizes.count,
                              axes.count);
    const gx_dim *two = gx_dim_constant(algebra, 2);
    for (size_t i = 0; i < axes.count; i++) {
        size_t axis = axes.items[i];
        const gx_dim *size = inference->inputs[0]->shape[axis];
        const gx_dim *growth = gx_dim_sub(algebra, sizes.items[i], size);
        bool shrinks = gx_dim_less(algebra, sizes.items[i], size);
        out->before[axis] =
            shrinks ? gx_dim_ceil_div(algebra, growth, two) : gx_dim_div(algebra, growth, two);
        out->after[axis] = gx_dim_sub(algebra, growth, out->before[axis]);
    }
    return GX_OK;
}

/* The part of an amount that cuts: 0 or negative. */
static const gx_dim *cut_of(gx_algebra *algebra, const gx_dim *amount) {
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    return gx_dim_less(algebra, amount, zero) ? amount : zero;
}

static const gx_dim *kept_size(gx_algebra *algebra, const padding *pads, size_t axis,
                               const gx_dim *size) {
    return gx_dim_add(algebra, size,
                      gx_dim_add(algebra, cut_of(algebra, pads->before[axis]),
                                 cut_of(algebra, pads->after[axis])));
}

static gx_status infer_padded(const gx_inference *inference, padding_reader read) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *data = inference->inputs[0];
    padding pads;
    GX_TRY(gx_infer_same(inference));
    GX_TRY(read(inference, &pads));
    for (size_t axis = 0; axis < data->rank; axis++) {
        const gx_dim *size = gx_dim_add(algebra, data->shape[axis],
                                        gx_dim_add(algebra, pads.before[axis], pads.after[axis]));
        if (pads.mode != PAD_CONSTANT &&
            gx_dim_at_most(algebra, kept_size(algebra, &pads, axis, data->shape[axis]), 0) &&
            !gx_dim_at_most(algebra, size, 0))
            return gx_rule_refuse(inference, "axis %zu keeps no element to pad with", axis);
        inference->outputs[0].shape[axis] = size;
    }
    return GX_OK;
}

static gx_status infer_pad(const gx_inference *inference) {
    GX_TRY(gx_rule_type_is(inference, 2, inference->inputs[0]->type));
    GX_TRY(gx_rule_single(inference, 2));
    return infer_padded(inference, read_pad);
}

static gx_status infer_center_crop_pad(const gx_inference *inference) {
    return infer_padded(inference, read_center_crop_pad);
}

static const gx_dim *reflect(gx_algebra *algebra, const padding *pads, size_t axis,
                             const gx_dim *index, const gx_dim *size) {
    if (gx_dim_equal_to(algebra, size, 1))
        return gx_dim_constant(algebra, 0);
    const gx_dim *period = gx_dim_affine(algebra, size, 2, -2);
    if (gx_dim_less(algebra, pads->before[axis], size) &&
        gx_dim_less(algebra, pads->after[axis], size))
        index = gx_dim_max(algebra, index, gx_dim_affine(algebra, index, -1, 0));
    else
        index = gx_dim_mod(algebra, index, period);
    return gx_dim_min(algebra, index, gx_dim_sub(algebra, period, index));
}

/* Brings an index that may lie outside the axis back into what is kept of it. */
static const gx_dim *fold_back(gx_algebra *algebra, const padding *pads, size_t axis,
                               const gx_dim *index, const gx_dim *size) {
    const gx_dim *cut = cut_of(algebra, pads->before[axis]);
    const gx_dim *kept = kept_size(algebra, pads, axis, size);
    index = gx_dim_add(algebra, index, cut);
    if (pads->mode == PAD_REFLECT)
        index = reflect(algebra, pads, axis, index, kept);
    else if (pads->mode == PAD_WRAP)
        index = gx_dim_mod(algebra, index, kept);
    else
        index = gx_dim_min(algebra, gx_dim_max(algebra, index, gx_dim_constant(algebra, 0)),
                           gx_dim_affine(algebra, kept, 1, -1));
    return gx_dim_sub(algebra, index, cut);
}

static gx_status lower_padded(gx_lowering *lowering, padding_reader read) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    padding pads;
    GX_TRY(read(&inference, &pads));
    gx_prim *source = lowering->sources[0];
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_prim *given = gx_lower_source(lowering, 2);
    result->body = given ? gx_lower_scalar(lowering, given)
                         : gx_like(algebra, gx_expr_identity(algebra, GX_EXPR_ADD, result->type),
                                   gx_node_float(lowering->node, "value", 0));
    if (gx_dim_equal_to(algebra, gx_fact_count(algebra, lowering->inputs[0]), 0))
        return GX_OK;

    const gx_expr *is_inside = gx_expr_integer(algebra, GX_BOOL, 1);
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < source->rank; axis++) {
        at[axis] = gx_dim_sub(algebra, result->index[axis], pads.before[axis]);
        if (gx_dim_is(pads.before[axis], 0) && gx_dim_is(pads.after[axis], 0))
            continue;
        if (pads.mode == PAD_CONSTANT)
            is_inside = gx_and(algebra, is_inside,
                               gx_expr_index_within(algebra, at[axis], source->shape[axis]));
        else
            at[axis] = fold_back(algebra, &pads, axis, at[axis], source->shape[axis]);
    }
    result->body =
        gx_expr_branch(algebra, is_inside, gx_expr_load(algebra, source, at), result->body);
    return GX_OK;
}

static gx_status lower_pad(gx_lowering *lowering) {
    return lower_padded(lowering, read_pad);
}

static gx_status lower_center_crop_pad(gx_lowering *lowering) {
    return lower_padded(lowering, read_center_crop_pad);
}

static const gx_op ops[] = {
    {"Pad", 2, {1, 1}, 0, infer_pad, lower_pad},
    {"Pad", 11, {2, 3}, GX_INPUT(1), infer_pad, lower_pad},
    {"Pad", 18, {2, 4}, GX_INPUT(1) | GX_INPUT(3), infer_pad, lower_pad},
    {"CenterCropPad", 18, {2, 2}, GX_INPUT(1), infer_center_crop_pad, lower_center_crop_pad},
};

const gx_op_family gx_ops_pad = {"", ops, GX_COUNT(ops)};
