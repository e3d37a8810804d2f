/* Pools over windows and over whole images. */
#include "backends/cpu_ref/matmul.h"
#include "backends/cpu_ref/window.h"

#include <math.h>

/* In a global pool, one window covers the image. */
static gx_ref_window window_of(const gx_node *node, const gx_tensor *image, const gx_tensor *like,
                               bool is_global) {
    if (!is_global)
        return gx_ref_window_of(node, image->rank - 2, image->shape + 2, like->shape + 2, NULL);
    gx_ref_window window = {image->rank - 2, image->shape + 2, like->shape + 2, image->shape + 2};
    for (size_t axis = 0; axis < window.rank; axis++)
        window.dilation[axis] = 1;
    return window;
}

static int64_t channel_start(const gx_tensor *image, const gx_ref_walk *place) {
    return (place->at[0] * image->shape[1] + place->at[1]) * gx_ref_span(image, 2, image->rank);
}

static int64_t to_column_major(const gx_ref_window *window, int64_t position) {
    int64_t transposed = 0;
    for (size_t axis = window->rank; axis-- > 0;) {
        transposed = transposed * window->image[axis] + position % window->image[axis];
        position /= window->image[axis];
    }
    return transposed;
}

/* The position of the first peak in its channel, or -1 for a window of only padding. */
static int64_t find_peak(const gx_ref_call *call, const gx_ref_window *window,
                         const gx_tensor *image, int64_t start, const int64_t *place) {
    int64_t peak = -1;
    for (gx_ref_walk tap = gx_ref_walk_shape(window->rank, window->kernel); !tap.done;
         gx_ref_walk_next(&tap)) {
        gx_ref_spend(call, 1);
        int64_t pixel = gx_ref_window_position(window, place, tap.at);
        if (pixel < 0)
            continue;
        if (peak < 0 || gx_ref_compare(image, start + pixel, image, start + peak) > 0)
            peak = pixel;
    }
    return peak;
}

static gx_status pool_peaks(const gx_ref_call *call, bool is_global) {
    const gx_tensor *image = call->inputs[0];
    const gx_tensor *peaks = gx_ref_output(call, 0);
    const gx_tensor *positions = gx_ref_output(call, 1);
    const gx_tensor *like = peaks ? peaks : positions;
    gx_ref_window window = window_of(call->node, image, like, is_global);
    bool is_column_major = gx_node_int(call->node, "storage_order", 0) != 0;
    double nothing = gx_dtype_is_float(image->type) ? -INFINITY : gx_dtype_lowest(image->type);
    for (gx_ref_walk place = gx_ref_walk_of(like); !place.done; gx_ref_walk_on(call, &place)) {
        int64_t start = channel_start(image, &place);
        int64_t peak = find_peak(call, &window, image, start, place.at + 2);
        if (peaks && peak < 0)
            gx_ref_set_real(peaks, place.position, nothing);
        else if (peaks)
            gx_ref_copy(peaks, place.position, image, start + peak, 1);
        if (positions && peak >= 0)
            peak = start + (is_column_major ? to_column_major(&window, peak) : peak);
        if (positions)
            gx_ref_set_integer(positions, place.position, peak);
    }
    return GX_OK;
}

static bool is_within_padding(const gx_ref_window *window, const int64_t *place,
                              const int64_t *tap) {
    for (size_t axis = 0; axis < window->rank; axis++)
        if (gx_ref_window_pixel(window, axis, place[axis], tap[axis]) >=
            window->image[axis] + window->after[axis])
            return false;
    return true;
}

double *gx_ref_average_windows(const gx_ref_call *call, const gx_tensor *image,
                               const gx_tensor *like, bool is_global) {
    gx_ref_window window = window_of(call->node, image, like, is_global);
    bool counts_padding = gx_node_int(call->node, "count_include_pad", 0) != 0;
    double *means = gx_ref_doubles(call, like).data;
    for (gx_ref_walk place = gx_ref_walk_of(like); !place.done; gx_ref_walk_next(&place)) {
        int64_t start = channel_start(image, &place);
        double sum = 0;
        double count = 0;
        for (gx_ref_walk tap = gx_ref_walk_shape(window.rank, window.kernel); !tap.done;
             gx_ref_walk_next(&tap)) {
            gx_ref_spend(call, 1);
            int64_t pixel = gx_ref_window_position(&window, place.at + 2, tap.at);
            sum += pixel < 0 ? 0 : gx_ref_real(image, start + pixel);
            if (pixel >= 0 || (counts_padding && is_within_padding(&window, place.at + 2, tap.at)))
                count++;
        }
        means[place.position] = count == 0 && !is_global ? 0 : sum / count;
    }
    return means;
}

static gx_status pool_means(const gx_ref_call *call, bool is_global) {
    gx_ref_store(&call->outputs[0],
                 gx_ref_average_windows(call, call->inputs[0], &call->outputs[0], is_global));
    return GX_OK;
}

static gx_status pool_norms(const gx_ref_call *call, bool is_global) {
    const gx_tensor *image = call->inputs[0];
    const gx_tensor *output = &call->outputs[0];
    gx_ref_window window = window_of(call->node, image, output, is_global);
    double power = gx_node_float(call->node, "p", (float)gx_node_int(call->node, "p", 2));
    for (gx_ref_walk place = gx_ref_walk_of(output); !place.done; gx_ref_walk_next(&place)) {
        int64_t start = channel_start(image, &place);
        double sum = 0;
        for (gx_ref_walk tap = gx_ref_walk_shape(window.rank, window.kernel); !tap.done;
             gx_ref_walk_next(&tap)) {
            gx_ref_spend(call, 1);
            int64_t pixel = gx_ref_window_position(&window, place.at + 2, tap.at);
            sum += pixel < 0 ? 0 : pow(fabs(gx_ref_real(image, start + pixel)), power);
        }
        gx_ref_set_real(output, place.position, pow(sum, 1 / power));
    }
    return GX_OK;
}

static gx_status run_max_pool(const gx_ref_call *call) {
    return pool_peaks(call, false);
}

static gx_status run_average_pool(const gx_ref_call *call) {
    return pool_means(call, false);
}

static gx_status run_lp_pool(const gx_ref_call *call) {
    return pool_norms(call, false);
}

static gx_status run_global_max_pool(const gx_ref_call *call) {
    return pool_peaks(call, true);
}

static gx_status run_global_average_pool(const gx_ref_call *call) {
    return pool_means(call, true);
}

static gx_status run_global_lp_pool(const gx_ref_call *call) {
    return pool_norms(call, true);
}

static const gx_ref_op ops[] = {
    {"MaxPool", run_max_pool},
    {"AveragePool", run_average_pool},
    {"LpPool", run_lp_pool},
    {"GlobalMaxPool", run_global_max_pool},
    {"GlobalAveragePool", run_global_average_pool},
    {"GlobalLpPool", run_global_lp_pool},
};

const gx_ref_family gx_ref_pools = {"", ops, GX_COUNT(ops)};
