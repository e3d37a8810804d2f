/* A plug-in that adds the operator com.example.MovingAverage: the means of each `window`
 * neighbours along the last axis of a float32 tensor, which so becomes `window` - 1 shorter.
 *
 *     cc -shared -fPIC moving_average.c $(pkg-config --cflags graphexec) -o moving_average.so
 *     gx exec model.onnx --plugin moving_average.so
 */
#include <graphexec_plugin.h>
#include <string.h>

enum {
    MOST_AXES = 16
};

/* 0 where the attribute is missing or is not one int. */
static int64_t window_of(const gx_plugin_node *node) {
    for (size_t index = 0; index < node->attribute_count; index++) {
        const gx_plugin_attribute *attribute = node->attributes[index];
        if (strcmp(attribute->name, "window") == 0 && attribute->value.type == GX_I64 &&
            attribute->value.rank == 0)
            return *(const int64_t *)attribute->value.data;
    }
    return 0;
}

/* Models come from anywhere, so check all that `run` relies on. A plan shows these reasons. */
static const char *claim(const gx_plugin_node *node) {
    if (strcmp(node->domain, "com.example") != 0 || strcmp(node->op, "MovingAverage") != 0)
        return "it runs only MovingAverage";
    if (node->input_count != 1 || node->output_count != 1)
        return "MovingAverage has one input and one output";
    if (node->input_types[0] != GX_F32)
        return "the input must be float32";
    if (window_of(node) < 1)
        return "the attribute 'window' must be an int above 0";
    return NULL;
}

static void average_row(const float *values, int64_t window, float *means, int64_t count) {
    for (int64_t first = 0; first < count; first++) {
        double sum = 0;
        for (int64_t offset = 0; offset < window; offset++)
            sum += values[first + offset];
        means[first] = (float)(sum / (double)window);
    }
}

static const char *run(const gx_plugin_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t window = window_of(call->node);
    if (input->rank == 0 || input->rank > MOST_AXES)
        return "the input must have from 1 to 16 axes";
    size_t last = input->rank - 1;
    int64_t length = input->shape[last];
    if (length < window)
        return "the last axis is shorter than the window";

    int64_t shape[MOST_AXES];
    int64_t rows = 1;
    for (size_t axis = 0; axis < last; axis++) {
        shape[axis] = input->shape[axis];
        rows *= shape[axis];
    }
    shape[last] = length - window + 1;
    float *means = call->make_output(call, 0, GX_F32, input->rank, shape);
    if (!means)
        return NULL; /* the run fails with its own reason */

    const float *values = input->data;
    for (int64_t row = 0; row < rows; row++)
        average_row(values + row * length, window, means + row * shape[last], shape[last]);
    return NULL;
}

GX_PLUGIN_ENTRY {
    static const gx_plugin plugin = {GX_PLUGIN_VERSION, "example", claim, run};
    return &plugin;
}
