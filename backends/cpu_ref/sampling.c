/* Operators that read an image at points given as data: GridSample and DeformConv, and AffineGrid,
 * which makes such points. */
#include "backends/cpu_ref/interpolation.h"
#include "backends/cpu_ref/matmul.h"
#include "backends/cpu_ref/window.h"

typedef struct sampler {
    const gx_ref_call *call;
    const gx_tensor *image;
    int radius; /* 0 for the nearest pixel */
    bool repeats;
    bool reflects;
    bool aligns_corners;
} sampler;

/* The pixel that stands at a whole coordinate, or -1 for a zero. */
static int64_t find_pixel(const sampler *how, double pixel, int64_t size) {
    double last = (double)(size - 1);
    if (how->reflects) {
        double period = how->aligns_corners ? fmax(2 * last, 1) : 2 * (double)size;
        pixel -= floor(pixel / period) * period;
        if (pixel > last)
            pixel = period - pixel - (how->aligns_corners ? 0 : 1);
    }
    if (how->repeats || how->reflects)
        pixel = fmin(fmax(pixel, 0), last);
    return pixel >= 0 && pixel <= last ? (int64_t)pixel : -1;
}

/* Interpolates along the axes from `axis` on, within the part at `position` of those before. */
static double interpolate(const sampler *how, size_t axis, int64_t position, const double *point) {
    if (axis == how->image->rank)
        return gx_ref_real(how->image, position);
    gx_ref_spend(how->call, 1);
    int64_t size = how->image->shape[axis];
    double first = how->radius == 0 ? nearbyint(*point) : floor(*point) + 1 - how->radius;
    double sum = 0;
    for (int tap = 0; tap < (how->radius == 0 ? 1 : 2 * how->radius); tap++) {
        int64_t pixel = find_pixel(how, first + tap, size);
        double weight =
            how->radius == 0 ? 1 : gx_ref_filter_weight(how->radius, first + tap - *point, -0.75);
        if (pixel >= 0)
            sum += weight * interpolate(how, axis + 1, position * size + pixel, point + 1);
    }
    return sum;
}

static int radius_of(const gx_node *node) {
    if (gx_node_string_is(node, "mode", "", "nearest"))
        return 0;
    bool is_cubic = gx_node_string_is(node, "mode", "", "cubic") ||
                    gx_node_string_is(node, "mode", "", "bicubic");
    return is_cubic ? 2 : 1;
}

/* From -1 to 1 into pixels. In float32 unless the data is wider, since rounding breaks ties. */
static double to_pixels(const sampler *how, double place, int64_t size, bool is_double) {
    double span = (double)(how->aligns_corners ? size - 1 : size);
    int shift = how->aligns_corners ? 0 : 1;
    return is_double ? ((place + 1) * span - shift) / 2
                     : (((float)place + 1) * (float)span - (float)shift) / 2;
}

static gx_status run_grid_sample(const gx_ref_call *call) {
    const gx_tensor *grid = call->inputs[1];
    const gx_tensor *output = &call->outputs[0];
    sampler how = {call,
                   call->inputs[0],
                   radius_of(call->node),
                   gx_node_string_is(call->node, "padding_mode", "", "border"),
                   gx_node_string_is(call->node, "padding_mode", "", "reflection"),
                   gx_node_int(call->node, "align_corners", 0) != 0};
    size_t rank = output->rank - 2;
    int64_t places = gx_ref_span(output, 2, output->rank);
    bool is_double = grid->type == GX_F64 || output->type == GX_F64;
    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t end = (walk.at[0] * places + walk.position % places + 1) * (int64_t)rank;
        double point[GX_MAX_RANK] = {0};
        for (size_t axis = 0; axis < rank; axis++)
            point[axis] = to_pixels(&how, gx_ref_real(grid, end - 1 - (int64_t)axis),
                                    how.image->shape[2 + axis], is_double);
        gx_ref_set_real(output, walk.position, interpolate(&how, 2, walk.position / places, point));
    }
    return GX_OK;
}

static gx_status run_affine_grid(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    int64_t rank = (int64_t)output->rank - 2;
    bool aligns_corners = gx_node_int(call->node, "align_corners", 0) != 0;
    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t row = (walk.at[0] * rank + walk.at[rank + 1]) * (rank + 1);
        double sum = gx_ref_real(call->inputs[0], row + rank);
        for (int64_t axis = 1; axis <= rank; axis = gx_ref_next(call, axis)) {
            double size = (double)output->shape[axis];
            double place = (double)walk.at[axis];
            double fraction = aligns_corners ? place / fmax(size - 1, 1) : (place + 0.5) / size;
            sum += (2 * fraction - 1) * gx_ref_real(call->inputs[0], row + rank - axis);
        }
        gx_ref_set_real(output, walk.position, sum);
    }
    return GX_OK;
}

/* Fills `columns`, [channels, taps, places], with what the window reads in one sample. */
static void gather_columns(const gx_ref_call *call, const gx_ref_window *window, int64_t sample,
                           const gx_tensor *columns) {
    const gx_tensor *mask = gx_ref_input(call, 4);
    sampler how = {call, call->inputs[0], 1};
    int64_t groups = gx_node_int(call->node, "offset_group", 1);
    int64_t channels = columns->shape[0];
    int64_t places = columns->shape[2];
    double *out = columns->data;
    for (int64_t channel = 0; channel < channels; channel++) {
        int64_t group = sample * groups + channel / (channels / groups);
        for (gx_ref_walk tap = gx_ref_walk_shape(window->rank, window->kernel); !tap.done;
             gx_ref_walk_on(call, &tap)) {
            int64_t entry = group * columns->shape[1] + tap.position;
            for (gx_ref_walk place = gx_ref_walk_shape(window->rank, window->places); !place.done;
                 gx_ref_walk_on(call, &place)) {
                double point[GX_MAX_RANK] = {0};
                for (size_t axis = 0; axis < window->rank; axis++) {
                    int64_t plane = entry * (int64_t)window->rank + (int64_t)axis;
                    point[axis] =
                        (double)gx_ref_window_pixel(window, axis, place.at[axis], tap.at[axis]) +
                        gx_ref_real(call->inputs[2], plane * places + place.position);
                }
                *out++ = interpolate(&how, 2, sample * channels + channel, point) *
                         (mask ? gx_ref_real(mask, entry * places + place.position) : 1);
            }
        }
    }
}

static gx_status run_deform_conv(const gx_ref_call *call) {
    const gx_tensor *image = call->inputs[0];
    const gx_tensor *weights = call->inputs[1];
    const gx_tensor *output = &call->outputs[0];
    gx_ref_window window = gx_ref_window_of(call->node, image->rank - 2, image->shape + 2,
                                            output->shape + 2, weights->shape + 2);
    const int64_t shape[] = {image->shape[1], gx_ref_span(weights, 2, weights->rank),
                             gx_ref_span(output, 2, output->rank)};
    gx_tensor columns;
    GX_TRY(gx_tensor_make(call->arena, GX_F64, 3, shape, &columns, call->error));
    int64_t groups = gx_node_int(call->node, "group", 1);
    gx_ref_product product = {weights->shape[0] / groups, gx_ref_span(weights, 1, weights->rank),
                              shape[2], .right = &columns};
    product.depth_offsets = gx_ref_steps(call, product.depth, product.columns);
    product.column_offsets = gx_ref_steps(call, product.columns, 1);
    const double *filters = gx_ref_widen(call, weights);
    double *sums = gx_ref_channel_biases(call, gx_ref_input(call, 3), output);
    for (int64_t part = 0; part < image->shape[0] * groups; part = gx_ref_next(call, part)) {
        if (part % groups == 0)
            gather_columns(call, &window, part / groups, &columns);
        product.left = filters + part % groups * product.rows * product.depth;
        product.origin = part % groups * product.depth * product.columns;
        product.sums = sums + part * product.rows * product.columns;
        gx_ref_multiply(call, &product);
    }
    gx_ref_store(output, sums);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"GridSample", run_grid_sample},
    {"AffineGrid", run_affine_grid},
    {"DeformConv", run_deform_conv},
};

const gx_ref_family gx_ref_sampling = {"", ops, GX_COUNT(ops)};
