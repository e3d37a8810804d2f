/* MaxUnpool and Col2Im, which put windows back into an image. */
#include "backends/cpu_ref/matmul.h"
#include "backends/cpu_ref/window.h"

/* The indices count in the whole output. */
static gx_status run_unpool(const gx_ref_call *call) {
    const gx_tensor *peaks = call->inputs[0];
    const gx_tensor *output = &call->outputs[0];
    int64_t size = gx_tensor_count(output);
    int64_t count = gx_tensor_count(peaks);
    gx_ref_clear(output);
    for (int64_t peak = 0; peak < count; peak = gx_ref_next(call, peak)) {
        int64_t position = 0;
        GX_TRY(gx_ref_index(call, gx_ref_integer(call->inputs[1], peak), size, false, &position));
        gx_ref_copy(output, position, peaks, peak, 1);
    }
    return GX_OK;
}

static void count_places(const gx_node *node, const gx_tensor *image, const int64_t *kernel,
                         int64_t *places) {
    size_t rank = image->rank - 2;
    for (size_t axis = 0; axis < rank; axis++)
        places[axis] =
            gx_ceil_div(image->shape[2 + axis], gx_node_int_at(node, "strides", axis, 1));
    gx_ref_window window = gx_ref_window_of(node, rank, image->shape + 2, places, kernel);
    for (size_t axis = 0; axis < rank; axis++) {
        int64_t first_end = gx_ref_window_pixel(&window, axis, 0, kernel[axis] - 1) + 1;
        places[axis] =
            (window.image[axis] + window.after[axis] - first_end) / window.stride[axis] + 1;
    }
}

static gx_status run_col2im(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const int64_t *kernel = gx_ref_ints(call, 2, NULL).items;
    int64_t places[GX_MAX_RANK] = {0};
    count_places(call->node, output, kernel, places);
    gx_ref_window window =
        gx_ref_window_of(call->node, output->rank - 2, output->shape + 2, places, kernel);
    int64_t pixels = gx_ref_span(output, 2, output->rank);
    double *sums = gx_ref_doubles(call, output).data;
    int64_t next = 0;
    for (int64_t plane = 0; plane < gx_ref_span(output, 0, 2); plane++) {
        for (gx_ref_walk tap = gx_ref_walk_shape(window.rank, kernel); !tap.done;
             gx_ref_walk_on(call, &tap)) {
            for (gx_ref_walk place = gx_ref_walk_shape(window.rank, places); !place.done;
                 gx_ref_walk_on(call, &place)) {
                double value = gx_ref_real(call->inputs[0], next++);
                int64_t pixel = gx_ref_window_position(&window, place.at, tap.at);
                if (pixel >= 0)
                    sums[plane * pixels + pixel] += value;
            }
        }
    }
    gx_ref_store(output, sums);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"MaxUnpool", run_unpool},
    {"Col2Im", run_col2im},
};

const gx_ref_family gx_ref_unpool = {"", ops, GX_COUNT(ops)};
