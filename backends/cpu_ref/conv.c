/* Conv, FusedConv and ConvTranspose. */
#include "backends/cpu_ref/matmul.h"
#include "backends/cpu_ref/named_activation.h"
#include "backends/cpu_ref/window.h"

#include <math.h>

double *gx_ref_channel_biases(const gx_ref_call *call, const gx_tensor *bias,
                              const gx_tensor *like) {
    double *sums = gx_ref_doubles(call, like).data;
    int64_t plane = gx_ref_span(like, 2, like->rank);
    int64_t count = bias ? gx_tensor_count(like) : 0;
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position))
        sums[position] = gx_ref_real(bias, position / plane % like->shape[1]);
    return sums;
}

/* Room for one sample of the image with its padding, as [channels, spatial...]. */
static gx_status make_padded(const gx_ref_call *call, const gx_ref_window *window, int64_t channels,
                             gx_tensor *out) {
    int64_t shape[GX_MAX_RANK] = {channels};
    for (size_t axis = 0; axis < window->rank; axis++)
        shape[1 + axis] = window->before[axis] + window->image[axis] + window->after[axis];
    return gx_tensor_make(call->arena, GX_F64, window->rank + 1, shape, out, call->error);
}

static void pad_sample(const gx_ref_window *window, const gx_tensor *image, int64_t sample,
                       const gx_tensor *padded) {
    int64_t start = sample * gx_ref_span(image, 1, image->rank);
    for (gx_ref_walk walk = gx_ref_walk_shape(padded->rank, image->shape + 1); !walk.done;
         gx_ref_walk_next(&walk)) {
        int64_t at[GX_MAX_RANK] = {walk.at[0]};
        for (size_t axis = 0; axis < window->rank; axis++)
            at[1 + axis] = walk.at[1 + axis] + window->before[axis];
        ((double *)padded->data)[gx_ref_position(padded, at)] =
            gx_ref_real(image, start + walk.position);
    }
}

/* The offsets in `padded` of a grid of [channels, spatial...] points, `steps` apart in space. */
static const int64_t *grid_offsets(const gx_ref_call *call, const gx_tensor *padded,
                                   int64_t channels, const int64_t *spatial, const int64_t *steps) {
    int64_t shape[GX_MAX_RANK] = {channels};
    for (size_t axis = 1; axis < padded->rank; axis++)
        shape[axis] = spatial[axis - 1];
    gx_tensor grid = {.rank = padded->rank, .shape = shape};
    int64_t *offsets = GX_NEW_ARRAY(call->arena, int64_t, (size_t)gx_tensor_count(&grid));
    for (gx_ref_walk walk = gx_ref_walk_of(&grid); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t at[GX_MAX_RANK] = {walk.at[0]};
        for (size_t axis = 1; axis < padded->rank; axis++)
            at[axis] = walk.at[axis] * steps[axis - 1];
        offsets[walk.position] = gx_ref_position(padded, at);
    }
    return offsets;
}

gx_status gx_ref_convolve(const gx_ref_call *call, const gx_tensor *image, const gx_tensor *weights,
                          const gx_tensor *bias, const gx_tensor *like, double **out) {
    gx_ref_window window = gx_ref_window_of(call->node, image->rank - 2, image->shape + 2,
                                            like->shape + 2, weights->shape + 2);
    gx_tensor padded;
    GX_TRY(make_padded(call, &window, image->shape[1], &padded));
    int64_t groups = gx_node_int(call->node, "group", 1);
    gx_ref_product product = {
        .rows = weights->shape[0] / groups,
        .depth = gx_ref_span(weights, 1, weights->rank),
        .columns = gx_ref_span(like, 2, like->rank),
        .right = &padded,
        .depth_offsets =
            grid_offsets(call, &padded, weights->shape[1], window.kernel, window.dilation),
        .column_offsets = grid_offsets(call, &padded, 1, window.places, window.stride)};
    const double *filters = gx_ref_widen(call, weights);
    *out = gx_ref_channel_biases(call, bias, like);
    product.sums = *out;
    for (int64_t sample = 0; sample < image->shape[0]; sample++) {
        pad_sample(&window, image, sample, &padded);
        for (int64_t group = 0; group < groups; group = gx_ref_next(call, group)) {
            product.left = filters + group * product.rows * product.depth;
            product.origin = group * (gx_tensor_count(&padded) / groups);
            gx_ref_multiply(call, &product);
            product.sums += product.rows * product.columns;
        }
    }
    return GX_OK;
}

static gx_ref_activation activation_of(const gx_node *node) {
    const gx_attribute *given = gx_node_attribute(node, "activation_params", GX_ATTRIBUTE_FLOATS);
    return gx_ref_activation_named(gx_node_string(node, "activation", ""),
                                   given ? given->floats[0] : NAN,
                                   given && given->count > 1 ? given->floats[1] : NAN);
}

static gx_status run_conv(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *addend = gx_ref_input(call, 3);
    gx_ref_activation activation = activation_of(call->node);
    double *sums = NULL;
    GX_TRY(gx_ref_convolve(call, call->inputs[0], call->inputs[1], gx_ref_input(call, 2), output,
                           &sums));
    int64_t count = gx_tensor_count(output);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position)) {
        double sum = sums[position] + (addend ? gx_ref_real(addend, position) : 0);
        gx_ref_set_real(output, position, gx_ref_activate(&activation, sum));
    }
    return GX_OK;
}

/* Adds what one tap sends from each place, as [channels, places], to those channels of `sums`. */
static void spread_tap(const gx_ref_window *window, const int64_t *tap,
                       const gx_ref_product *product, int64_t plane, double *sums) {
    for (gx_ref_walk place = gx_ref_walk_shape(window->rank, window->places); !place.done;
         gx_ref_walk_next(&place)) {
        int64_t pixel = gx_ref_window_position(window, place.at, tap);
        for (int64_t channel = 0; channel < product->rows; channel++) {
            double *sent = &product->sums[channel * product->columns + place.position];
            if (pixel >= 0)
                sums[channel * plane + pixel] += *sent;
            *sent = 0;
        }
    }
}

/* One tap of one group's weights, as [output channels, input channels]. */
static void gather_tap(const gx_tensor *weights, int64_t group, int64_t tap,
                       const gx_ref_product *product, double *out) {
    int64_t taps = gx_ref_span(weights, 2, weights->rank);
    for (int64_t to = 0; to < product->rows; to++) {
        for (int64_t from = 0; from < product->depth; from++) {
            int64_t filter = (group * product->depth + from) * product->rows + to;
            out[to * product->depth + from] = gx_ref_real(weights, filter * taps + tap);
        }
    }
}

static gx_status run_conv_transpose(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    const gx_tensor *weights = call->inputs[1];
    const gx_tensor *output = &call->outputs[0];
    gx_ref_window window = gx_ref_window_of(call->node, input->rank - 2, output->shape + 2,
                                            input->shape + 2, weights->shape + 2);
    int64_t groups = gx_node_int(call->node, "group", 1);
    int64_t plane = gx_ref_span(output, 2, output->rank);
    gx_ref_product product = {.rows = weights->shape[1],
                              .depth = weights->shape[0] / groups,
                              .columns = gx_ref_span(input, 2, input->rank),
                              .right = input};
    product.depth_offsets = gx_ref_steps(call, product.depth, product.columns);
    product.column_offsets = gx_ref_steps(call, product.columns, 1);
    size_t row_bytes = (size_t)product.rows * sizeof(double);
    double *matrix = gx_arena_alloc(call->arena, (size_t)product.depth, row_bytes);
    product.left = matrix;
    product.sums = gx_arena_alloc(call->arena, (size_t)product.columns, row_bytes);

    double *sums = gx_ref_channel_biases(call, gx_ref_input(call, 2), output);
    for (int64_t part = 0; part < input->shape[0] * groups; part++) {
        product.origin = part * product.depth * product.columns;
        for (gx_ref_walk tap = gx_ref_walk_shape(window.rank, window.kernel); !tap.done;
             gx_ref_walk_next(&tap)) {
            gx_ref_spend(call, product.rows * product.columns);
            gather_tap(weights, part % groups, tap.position, &product, matrix);
            gx_ref_multiply(call, &product);
            spread_tap(&window, tap.at, &product, plane, sums + part * product.rows * plane);
        }
    }
    gx_ref_store(output, sums);
    return GX_OK;
}

static const gx_ref_op standard_ops[] = {
    {"Conv", run_conv},
    {"ConvTranspose", run_conv_transpose},
};

static const gx_ref_op microsoft_ops[] = {
    {"FusedConv", run_conv},
};

const gx_ref_family gx_ref_convs = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_ref_family gx_ref_fused_convs = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
