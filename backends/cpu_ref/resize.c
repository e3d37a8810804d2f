/* Resize and Upsample. Coordinates are float32, as in ONNX Runtime, because their last bit can
 * decide which pixel is the nearest. */
#include "backends/cpu_ref/interpolation.h"
#include "backends/cpu_ref/matmul.h"

#include <string.h>

typedef struct resized_axis {
    int64_t from;
    int64_t to;
    float scale;
    float length; /* `to` before it was made whole */
    float start;  /* of the region of interest */
    float end;
    bool is_kept;
    float *sources; /* where in the input each output lies */
} resized_axis;

typedef struct resizing {
    const gx_node *node;
    bool is_early; /* Upsample, or Resize of opset 10 */
    const char *transform;
    resized_axis axes[GX_MAX_RANK];
} resizing;

static bool transform_is(const resizing *resize, const char *name) {
    return strcmp(resize->transform, name) == 0;
}

static float find_source(const resizing *resize, const resized_axis *axis, float place) {
    float last = (float)(axis->from - 1);
    float steps = (float)(axis->to - 1);
    if (transform_is(resize, "asymmetric"))
        return place / axis->scale;
    if (transform_is(resize, "align_corners"))
        return axis->to == 1 ? 0 : place * last / steps;
    if (transform_is(resize, "tf_crop_and_resize") && axis->to == 1)
        return (axis->start + axis->end) / 2 * last;
    if (transform_is(resize, "tf_crop_and_resize"))
        return axis->start * last + place * (axis->end - axis->start) * last / steps;
    if (transform_is(resize, "pytorch_half_pixel") && axis->to == 1)
        return 0;
    float center = (place + 0.5F) / axis->scale;
    if (transform_is(resize, "half_pixel_symmetric"))
        center += (float)axis->from / 2 * (1 - (float)axis->to / axis->length);
    return transform_is(resize, "tf_half_pixel_for_nn") ? center : center - 0.5F;
}

/* The scale that `sizes` gives all the listed axes, or 0 if each has its own. */
static float common_scale(const gx_ref_call *call, const size_t *listed, size_t count) {
    if (gx_node_string_is(call->node, "keep_aspect_ratio_policy", "stretch", "stretch"))
        return 0;
    bool is_least = gx_node_string_is(call->node, "keep_aspect_ratio_policy", "", "not_larger");
    float scale = is_least ? INFINITY : 0;
    for (size_t entry = 0; entry < count; entry++) {
        float own = (float)gx_ref_integer(call->inputs[3], (int64_t)entry) /
                    (float)call->inputs[0]->shape[listed[entry]];
        scale = (own < scale) == is_least ? own : scale;
    }
    return scale;
}

/* The scale of entry `entry` of the listed axes, or 0 if it follows from the sizes. */
static float stated_scale(const gx_ref_call *call, bool is_early, const size_t *listed,
                          size_t count, size_t entry) {
    const gx_tensor *sizes = gx_ref_input(call, 3);
    const gx_tensor *scales = gx_ref_input(call, is_early ? 1 : 2);
    if (sizes && gx_tensor_count(sizes) > 0)
        return common_scale(call, listed, count);
    if (scales)
        return (float)gx_ref_real(scales, (int64_t)entry);
    return gx_node_attribute(call->node, "scales", GX_ATTRIBUTE_FLOATS)->floats[entry];
}

static void read_axes(const gx_ref_call *call, resizing *resize) {
    size_t rank = call->inputs[0]->rank;
    gx_ref_list given = gx_ref_ints(call, SIZE_MAX, "axes");
    size_t count = given.count > 0 ? given.count : rank;
    size_t listed[GX_MAX_RANK] = {0};
    for (size_t entry = 0; entry < count; entry++)
        listed[entry] = given.count > 0 ? gx_ref_axis(given.items[entry], rank) : entry;
    for (size_t axis = 0; axis < rank; axis++)
        resize->axes[axis] = (resized_axis){
            call->inputs[0]->shape[axis], call->outputs[0].shape[axis], .end = 1, .is_kept = true};
    for (size_t entry = 0; entry < count; entry++) {
        resized_axis *axis = &resize->axes[listed[entry]];
        float stated = stated_scale(call, resize->is_early, listed, count, entry);
        axis->scale = stated != 0 ? stated : (float)axis->to / (float)axis->from;
        axis->length = stated != 0 ? stated * (float)axis->from : (float)axis->to;
        if (transform_is(resize, "tf_crop_and_resize")) {
            axis->start = (float)gx_ref_real(call->inputs[1], (int64_t)entry);
            axis->end = (float)gx_ref_real(call->inputs[1], (int64_t)(count + entry));
        }
        axis->is_kept =
            axis->from == axis->to && axis->scale == 1 && axis->start == 0 && axis->end == 1;
        axis->sources = GX_NEW_ARRAY(call->arena, float, (size_t)axis->to);
        for (int64_t place = 0; place < axis->to; place = gx_ref_next(call, place))
            axis->sources[place] = find_source(resize, axis, (float)place);
    }
}

static int64_t clamp_pixel(const resized_axis *axis, double pixel) {
    return (int64_t)fmin(fmax(pixel, 0), (double)(axis->from - 1));
}

static int64_t nearest_pixel(const resizing *resize, const resized_axis *axis, int64_t place) {
    const char *otherwise = axis->scale < 1 ? "ceil" : "floor";
    const char *mode =
        resize->is_early ? otherwise : gx_node_string(resize->node, "nearest_mode", "");
    double below = floorf(axis->sources[place]);
    double fraction = axis->sources[place] - below;
    bool is_tie = fabs(fraction - 0.5) <= 1e-6; /* as near as ONNX Runtime takes for one */
    bool goes_up = fraction > 0.5 && !is_tie;
    if (strcmp(mode, "round_prefer_ceil") == 0)
        goes_up = fraction > 0.5 || is_tie;
    else if (strcmp(mode, "ceil") == 0)
        goes_up = fraction > 0;
    else if (strcmp(mode, "floor") == 0)
        goes_up = false;
    return clamp_pixel(axis, below + goes_up);
}

static void copy_nearest(const gx_ref_call *call, const resizing *resize) {
    const gx_tensor *output = &call->outputs[0];
    int64_t *pixels[GX_MAX_RANK] = {0};
    for (size_t along = 0; along < output->rank; along++) {
        const resized_axis *axis = &resize->axes[along];
        pixels[along] = GX_NEW_ARRAY(call->arena, int64_t, (size_t)axis->to);
        for (int64_t place = 0; place < axis->to; place = gx_ref_next(call, place))
            pixels[along][place] = axis->is_kept ? place : nearest_pixel(resize, axis, place);
    }
    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t at[GX_MAX_RANK] = {0};
        for (size_t along = 0; along < output->rank; along++)
            at[along] = pixels[along][walk.at[along]];
        gx_ref_copy(output, walk.position, call->inputs[0], gx_ref_position(call->inputs[0], at),
                    1);
    }
}

/* Adds `weight` times one slice of `from` along an axis to one slice of `to`. */
static void add_slice(const gx_tensor *to, int64_t place, const gx_tensor *from, int64_t pixel,
                      size_t along, double weight) {
    int64_t inner = gx_ref_span(to, along + 1, to->rank);
    for (int64_t outer = gx_ref_span(to, 0, along); outer-- > 0;) {
        double *sums = (double *)to->data + (outer * to->shape[along] + place) * inner;
        const double *values = (double *)from->data + (outer * from->shape[along] + pixel) * inner;
        for (int64_t step = 0; step < inner; step++)
            sums[step] += weight * values[step];
    }
}

static void filter_along(const gx_ref_call *call, const resized_axis *axis, size_t along,
                         const gx_tensor *from, const gx_tensor *to) {
    int radius = gx_node_string_is(call->node, "mode", "", "cubic") ? 2 : 1;
    double slope = gx_node_float(call->node, "cubic_coeff_a", -0.75F);
    double width = gx_node_int(call->node, "antialias", 0) ? fmax(1.0 / axis->scale, 1) : 1;
    bool excludes = gx_node_int(call->node, "exclude_outside", 0) != 0;
    int64_t count = (int64_t)(2 * radius * width) + 2;
    double *weights = GX_NEW_ARRAY(call->arena, double, (size_t)count);
    for (int64_t place = 0; place < axis->to; place++) {
        gx_ref_spend(call, count * (gx_tensor_count(to) / axis->to));
        double first = floor(axis->sources[place] - radius * width);
        double total = 0;
        for (int64_t tap = 0; tap < count; tap++) {
            double pixel = first + (double)tap;
            weights[tap] =
                gx_ref_filter_weight(radius, (pixel - axis->sources[place]) / width, slope);
            if (excludes && (pixel < 0 || pixel >= (double)axis->from))
                weights[tap] = 0;
            total += weights[tap];
        }
        for (int64_t tap = 0; tap < count; tap++)
            if (weights[tap] != 0)
                add_slice(to, place, from, clamp_pixel(axis, first + (double)tap), along,
                          weights[tap] / total);
    }
}

static gx_status filter(const gx_ref_call *call, const resizing *resize) {
    const gx_tensor *output = &call->outputs[0];
    gx_tensor image = {GX_F64, .rank = output->rank, .shape = call->inputs[0]->shape,
                       .data = gx_ref_widen(call, call->inputs[0])};
    int64_t *shape = gx_arena_copy(call->arena, image.shape, image.rank, sizeof(*shape));
    for (size_t along = 0; along < image.rank; along++) {
        if (resize->axes[along].is_kept)
            continue;
        gx_tensor next;
        shape[along] = output->shape[along];
        GX_TRY(gx_tensor_make(call->arena, GX_F64, image.rank, shape, &next, call->error));
        filter_along(call, &resize->axes[along], along, &image, &next);
        image = next;
    }
    double *values = image.data;
    for (int64_t left = gx_tensor_count(output); gx_dtype_is_integer(output->type) && left-- > 0;)
        values[left] = fmin(fmax(nearbyint(values[left]), gx_dtype_lowest(output->type)),
                            gx_dtype_highest(output->type));
    gx_ref_store(output, values);
    return GX_OK;
}

static void extrapolate(const gx_ref_call *call, const resizing *resize) {
    double outside = gx_node_float(call->node, "extrapolation_value", 0);
    for (gx_ref_walk walk = gx_ref_walk_of(&call->outputs[0]); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        for (size_t along = 0; along < walk.rank; along++) {
            const resized_axis *axis = &resize->axes[along];
            float source = axis->is_kept ? 0 : axis->sources[walk.at[along]];
            if (!(source >= 0 && source <= (float)(axis->from - 1)))
                gx_ref_set_real(&call->outputs[0], walk.position, outside);
        }
    }
}

static gx_status resize_as(const gx_ref_call *call, bool is_early) {
    resizing resize = {call->node, is_early, "asymmetric"};
    if (!is_early)
        resize.transform =
            gx_node_string(call->node, "coordinate_transformation_mode", "half_pixel");
    if (gx_tensor_same_shape(call->inputs[0], call->outputs) &&
        !transform_is(&resize, "tf_crop_and_resize")) {
        gx_ref_copy(call->outputs, 0, call->inputs[0], 0, gx_tensor_count(call->outputs));
        return GX_OK;
    }
    read_axes(call, &resize);
    if (gx_node_string_is(call->node, "mode", "nearest", "nearest"))
        copy_nearest(call, &resize);
    else
        GX_TRY(filter(call, &resize));
    if (transform_is(&resize, "tf_crop_and_resize"))
        extrapolate(call, &resize);
    return GX_OK;
}

static gx_status run_resize(const gx_ref_call *call) {
    return resize_as(call, call->node->opset <= 10);
}

static gx_status run_upsample(const gx_ref_call *call) {
    return resize_as(call, true);
}

static const gx_ref_op ops[] = {
    {"Resize", run_resize},
    {"Upsample", run_upsample},
};

const gx_ref_family gx_ref_resize = {"", ops, GX_COUNT(ops)};
