#include "backends/cpu_ref/window.h"

gx_ref_window gx_ref_window_of(const gx_node *node, size_t rank, const int64_t *image,
                               const int64_t *places, const int64_t *kernel) {
    gx_ref_window window = {.rank = rank, .image = image, .places = places, .kernel = kernel};
    if (!kernel)
        window.kernel = gx_node_attribute(node, "kernel_shape", GX_ATTRIBUTE_INTS)->ints;
    bool is_transposed = gx_node_is(node, "ConvTranspose");
    bool is_valid = gx_node_string_is(node, "auto_pad", "", "VALID");
    bool is_upper = gx_node_string_is(node, "auto_pad", "", "SAME_UPPER");
    bool is_automatic =
        is_upper || gx_node_string_is(node, "auto_pad", "", "SAME_LOWER") ||
        (is_transposed && gx_node_attribute(node, "output_shape", GX_ATTRIBUTE_INTS));
    for (size_t axis = 0; axis < rank; axis++) {
        window.stride[axis] = gx_node_int_at(node, "strides", axis, 1);
        window.dilation[axis] = gx_node_int_at(node, "dilations", axis, 1);
        if (is_automatic) {
            int64_t last =
                gx_ref_window_pixel(&window, axis, places[axis] - 1, window.kernel[axis] - 1);
            int64_t extra = is_transposed ? gx_node_int_at(node, "output_padding", axis, 0) : 0;
            int64_t total = gx_max(last + 1 + extra - image[axis], 0);
            window.before[axis] = (total + (is_upper ? 0 : 1)) / 2;
            window.after[axis] = total - window.before[axis];
        } else if (!is_valid) {
            window.before[axis] = gx_node_int_at(node, "pads", axis, 0);
            window.after[axis] = gx_node_int_at(node, "pads", rank + axis, 0);
        }
    }
    return window;
}

int64_t gx_ref_window_position(const gx_ref_window *window, const int64_t *place,
                               const int64_t *tap) {
    int64_t position = 0;
    for (size_t axis = 0; axis < window->rank; axis++) {
        int64_t pixel = gx_ref_window_pixel(window, axis, place[axis], tap[axis]);
        if (pixel < 0 || pixel >= window->image[axis])
            return -1;
        position = position * window->image[axis] + pixel;
    }
    return position;
}
