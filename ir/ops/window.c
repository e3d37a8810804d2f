#include "ir/ops/window.h"

#include <inttypes.h>

typedef enum padding_rule {
    PAD_EXPLICIT,
    PAD_VALID,
    PAD_SAME_UPPER,
    PAD_SAME_LOWER
} padding_rule;

/* Entries are bounded so that no product of two of them overflows. */
static gx_status check_list(const gx_inference *inference, const char *name, size_t count,
                            int64_t least) {
    const gx_attribute *list = gx_node_attribute(inference->node, name, GX_ATTRIBUTE_INTS);
    if (!list)
        return GX_OK;
    if (list->count != count)
        return gx_rule_refuse(inference, "%s has %zu entries, but must have %zu", name, list->count,
                              count);
    for (size_t entry = 0; entry < count; entry++)
        if (list->ints[entry] < least || list->ints[entry] > INT32_MAX)
            return gx_rule_refuse(inference,
                                  "%s holds %" PRId64 ", which is not from %" PRId64 " to %d", name,
                                  list->ints[entry], least, INT32_MAX);
    return GX_OK;
}

static gx_status read_kernel(const gx_inference *inference, const gx_dim *const *kernel,
                             gx_window *window) {
    gx_algebra *algebra = inference->algebra;
    GX_TRY(check_list(inference, "kernel_shape", window->rank, 1));
    int64_t taps = 1;
    for (size_t axis = 0; axis < window->rank; axis++) {
        int64_t stated = gx_node_int_at(inference->node, "kernel_shape", axis, 0);
        if (!kernel && stated == 0)
            return gx_rule_refuse(inference, "the attribute kernel_shape is missing");
        int64_t size = kernel ? gx_dim_pin(algebra, kernel[axis]) : stated;
        if (stated != 0 && stated != size)
            return gx_rule_refuse(inference,
                                  "kernel_shape does not match the shape of the weights");
        if (size < 1 || !gx_checked_mul(taps, size, &taps) || taps > INT32_MAX)
            return gx_rule_refuse(inference, "the kernel must have from 1 to %d elements",
                                  INT32_MAX);
        window->kernel[axis] = gx_dim_constant(algebra, size);
    }
    return GX_OK;
}

static gx_status read_attributes(const gx_inference *inference, const gx_dim *const *kernel,
                                 gx_window *window, padding_rule *rule) {
    static const char *const rules[] = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", NULL};
    const gx_node *node = inference->node;
    size_t rank = window->rank;
    size_t choice = PAD_EXPLICIT;
    if (!gx_node_string_is(node, "auto_pad", "", ""))
        GX_TRY(gx_rule_choice(inference, "auto_pad", rules, &choice));
    *rule = (padding_rule)choice;
    GX_TRY(read_kernel(inference, kernel, window));
    GX_TRY(check_list(inference, "strides", rank, 1));
    GX_TRY(check_list(inference, "dilations", rank, 1));
    GX_TRY(check_list(inference, "pads", 2 * rank, 0));

    for (size_t axis = 0; axis < rank; axis++) {
        int64_t before = *rule == PAD_EXPLICIT ? gx_node_int_at(node, "pads", axis, 0) : 0;
        int64_t after = *rule == PAD_EXPLICIT ? gx_node_int_at(node, "pads", rank + axis, 0) : 0;
        window->before[axis] = gx_dim_constant(inference->algebra, before);
        window->after[axis] = gx_dim_constant(inference->algebra, after);
        window->stride[axis] = gx_node_int_at(node, "strides", axis, 1);
        window->dilation[axis] = gx_node_int_at(node, "dilations", axis, 1);
    }
    return GX_OK;
}

const gx_dim *gx_window_span(gx_algebra *algebra, const gx_window *window, size_t axis) {
    int64_t dilation = window->dilation[axis];
    return gx_dim_affine(algebra, window->kernel[axis], dilation, 1 - dilation);
}

/* How far the windows at all the places reach. */
static const gx_dim *reach(gx_algebra *algebra, const gx_window *window, size_t axis) {
    int64_t stride = window->stride[axis];
    return gx_dim_add(algebra, gx_dim_affine(algebra, window->places[axis], stride, -stride),
                      gx_window_span(algebra, window, axis));
}

/* Splits the padding that the places need between the two ends. */
static void center(gx_algebra *algebra, gx_window *window, size_t axis, const gx_dim *needed,
                   padding_rule rule) {
    const gx_dim *total = gx_dim_max(algebra, gx_dim_sub(algebra, needed, window->image[axis]),
                                     gx_dim_constant(algebra, 0));
    const gx_dim *half = gx_dim_div(algebra, total, gx_dim_constant(algebra, 2));
    window->before[axis] = rule == PAD_SAME_UPPER ? half : gx_dim_sub(algebra, total, half);
    window->after[axis] = gx_dim_sub(algebra, total, window->before[axis]);
}

static gx_status count_places(const gx_inference *inference, gx_window *window, size_t axis,
                              bool is_pool) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *stride = gx_dim_constant(algebra, window->stride[axis]);
    const gx_dim *end = gx_dim_add(algebra, window->image[axis], window->before[axis]);
    const gx_dim *padded = gx_dim_add(algebra, end, window->after[axis]);
    const gx_dim *span = gx_window_span(algebra, window, axis);
    const gx_dim *slack = gx_dim_sub(algebra, padded, span);
    /* A pool that is short by less than two strides has no places, as far as ONNX Runtime runs. */
    if (gx_dim_at_most(algebra, slack, is_pool ? -2 * window->stride[axis] : -1))
        return gx_rule_refuse(inference,
                              "a window of %" PRId64 " does not fit in a padded axis of %" PRId64,
                              gx_dim_value(algebra, span), gx_dim_value(algebra, padded));
    if (!window->may_overhang) {
        window->places[axis] =
            gx_dim_at_most(algebra, slack, -1)
                ? gx_dim_constant(algebra, 0)
                : gx_dim_affine(algebra, gx_dim_div(algebra, slack, stride), 1, 1);
        return GX_OK;
    }
    /* No window starts in the padding at the end. */
    const gx_dim *places = gx_dim_affine(algebra, gx_dim_ceil_div(algebra, slack, stride), 1, 1);
    bool is_surplus = gx_dim_less(algebra, gx_dim_ceil_div(algebra, end, stride), places);
    window->places[axis] = gx_dim_affine(algebra, places, 1, is_surplus ? -1 : 0);
    return GX_OK;
}

gx_status gx_rule_window(const gx_inference *inference, size_t rank, const gx_dim *const *image,
                         const gx_dim *const *kernel, gx_window *out) {
    gx_algebra *algebra = inference->algebra;
    padding_rule rule = PAD_EXPLICIT;
    *out = (gx_window){.rank = rank};
    GX_TRY(read_attributes(inference, kernel, out, &rule));
    out->may_overhang = !kernel && gx_node_int(inference->node, "ceil_mode", 0) != 0;
    for (size_t axis = 0; axis < rank; axis++) {
        out->image[axis] = image[axis];
        if (rule == PAD_EXPLICIT || rule == PAD_VALID) {
            GX_TRY(count_places(inference, out, axis, !kernel));
            continue;
        }
        const gx_dim *stride = gx_dim_constant(algebra, out->stride[axis]);
        out->places[axis] = gx_dim_ceil_div(algebra, image[axis], stride);
        center(algebra, out, axis, reach(algebra, out, axis), rule);
    }
    return GX_OK;
}

/* The entry of `output_shape` for a spatial axis; the list may also name batch and channels. */
static gx_status read_output_size(const gx_inference *inference, size_t rank, size_t axis,
                                  const gx_dim **out) {
    const gx_attribute *list =
        gx_node_attribute(inference->node, "output_shape", GX_ATTRIBUTE_INTS);
    *out = NULL;
    if (!list)
        return GX_OK;
    GX_TRY(check_list(inference, "output_shape", list->count == rank + 2 ? rank + 2 : rank, 0));
    *out = gx_dim_constant(inference->algebra, list->ints[list->count - rank + axis]);
    return GX_OK;
}

gx_status gx_rule_window_transposed(const gx_inference *inference, size_t rank,
                                    const gx_dim *const *places, const gx_dim *const *kernel,
                                    gx_window *out) {
    gx_algebra *algebra = inference->algebra;
    padding_rule rule = PAD_EXPLICIT;
    *out = (gx_window){.rank = rank};
    GX_TRY(read_attributes(inference, kernel, out, &rule));
    GX_TRY(check_list(inference, "output_padding", rank, 0));
    for (size_t axis = 0; axis < rank; axis++) {
        out->places[axis] = places[axis];
        int64_t extra = gx_node_int_at(inference->node, "output_padding", axis, 0);
        const gx_dim *full = gx_dim_affine(algebra, reach(algebra, out, axis), 1, extra);
        GX_TRY(read_output_size(inference, rank, axis, &out->image[axis]));
        if (!out->image[axis] && (rule == PAD_SAME_UPPER || rule == PAD_SAME_LOWER))
            out->image[axis] = gx_dim_affine(algebra, places[axis], out->stride[axis], 0);
        if (out->image[axis]) {
            center(algebra, out, axis, full, rule);
            continue;
        }
        const gx_dim *padding = gx_dim_add(algebra, out->before[axis], out->after[axis]);
        out->image[axis] = gx_dim_sub(algebra, full, padding);
        if (gx_dim_at_most(algebra, out->image[axis], -1))
            return gx_rule_refuse(inference, "pads removes more than the whole output");
    }
    return GX_OK;
}

gx_status gx_rule_image_output(const gx_inference *inference, size_t output, gx_dtype type,
                               const gx_dim *channels, size_t rank, const gx_dim *const *spatial) {
    gx_shape shape = {2, {inference->inputs[0]->shape[0], channels}};
    GX_TRY(gx_rule_append(inference, &shape, rank, spatial));
    return gx_rule_output(inference, output, type, shape.rank, shape.dims);
}

const gx_expr *gx_window_locate(gx_algebra *algebra, const gx_window *window,
                                const gx_dim *const *place, const gx_dim *const *tap,
                                const gx_dim **coordinates) {
    const gx_expr *inside = gx_expr_integer(algebra, GX_BOOL, 1);
    for (size_t axis = 0; axis < window->rank; axis++) {
        const gx_dim *padded =
            gx_dim_add(algebra, gx_dim_affine(algebra, place[axis], window->stride[axis], 0),
                       gx_dim_affine(algebra, tap[axis], window->dilation[axis], 0));
        coordinates[axis] = gx_dim_sub(algebra, padded, window->before[axis]);
        bool is_unpadded = gx_dim_is(window->before[axis], 0) && gx_dim_is(window->after[axis], 0);
        if (!is_unpadded || window->may_overhang)
            inside = gx_and(algebra, inside,
                            gx_expr_index_within(algebra, coordinates[axis], window->image[axis]));
    }
    return inside;
}

gx_axis gx_window_taps(gx_algebra *algebra, const gx_window *window, const gx_dim **tap) {
    gx_axis taps = gx_axis_new(algebra, gx_dim_product(algebra, window->kernel, window->rank));
    gx_dim_unflatten(algebra, taps.index, window->kernel, window->rank, tap);
    return taps;
}

const gx_expr *gx_window_divide(gx_algebra *algebra, const gx_dim *distance, int64_t step,
                                const gx_dim *count, const gx_dim **quotient) {
    const gx_dim *divisor = gx_dim_constant(algebra, step);
    const gx_dim *remainder = gx_dim_mod(algebra, distance, divisor);
    *quotient = gx_dim_div(algebra, distance, divisor);
    return gx_and(algebra, gx_expr_index_less(algebra, remainder, gx_dim_constant(algebra, 1)),
                  gx_expr_index_within(algebra, *quotient, count));
}
