/* The QLinear operators of com.microsoft. A quantised tensor is three inputs: codes, scale and an
 * optional zero point. */
#include "backends/cpu_ref/quantize.h"
#include "backends/cpu_ref/statistics.h"
#include "backends/cpu_ref/window.h"

#include <math.h>

static gx_tensor dequantized(const gx_ref_call *call, size_t input) {
    gx_tensor values = gx_ref_doubles(call, call->inputs[input]);
    double scale = gx_ref_real_or(call, input + 1, 1);
    double zero_point = gx_ref_real_or(call, input + 2, 0);
    int64_t count = gx_tensor_count(&values);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position))
        ((double *)values.data)[position] =
            (float)((gx_ref_real(call->inputs[input], position) - zero_point) * scale);
    return values;
}

/* The output's scale is the input `scale_input`, and its zero point the next. */
static gx_status requantize(const gx_ref_call *call, const double *values, size_t scale_input) {
    float scale = (float)gx_ref_real_or(call, scale_input, 1);
    double zero_point = gx_ref_real_or(call, scale_input + 1, 0);
    int64_t count = gx_tensor_count(&call->outputs[0]);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position)) {
        float level = (float)values[position] / scale;
        gx_ref_set_code(&call->outputs[0], position, level * (1 + call->level_error), zero_point,
                        true);
    }
    return GX_OK;
}

static gx_status run_sigmoid(const gx_ref_call *call) {
    double *values = dequantized(call, 0).data;
    for (int64_t position = gx_tensor_count(call->inputs[0]); position-- > 0; gx_ref_spend(call, 0))
        values[position] = 1 / (1 + exp(-values[position]));
    return requantize(call, values, 3);
}

static gx_status run_leaky_relu(const gx_ref_call *call) {
    double *values = dequantized(call, 0).data;
    double alpha = gx_node_float(call->node, "alpha", 0.01F);
    for (int64_t position = gx_tensor_count(call->inputs[0]); position-- > 0; gx_ref_spend(call, 0))
        values[position] *= values[position] < 0 ? alpha : 1;
    return requantize(call, values, 3);
}

static gx_status run_softmax(const gx_ref_call *call) {
    const gx_tensor *codes = call->inputs[0];
    double *values = dequantized(call, 0).data;
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", -1), codes->rank);
    gx_ref_log_softmax(call, values, codes, axis,
                       gx_node_int(call->node, "opset", 13) < 13 ? codes->rank : axis + 1);
    for (int64_t position = gx_tensor_count(codes); position-- > 0; gx_ref_spend(call, 0))
        values[position] = exp(values[position]);
    return requantize(call, values, 3);
}

static double broadcast_real(const gx_tensor *tensor, const gx_ref_walk *walk) {
    return gx_ref_real(tensor, gx_ref_broadcast(tensor, walk->rank, walk->at));
}

typedef enum combination {
    ADD,
    MULTIPLY,
    CHOOSE
} combination;

static gx_status combine(const gx_ref_call *call, combination how) {
    size_t first = how == CHOOSE ? 1 : 0;
    gx_tensor lefts = dequantized(call, first);
    gx_tensor rights = dequantized(call, first + 3);
    double *values = gx_ref_doubles(call, &call->outputs[0]).data;
    for (gx_ref_walk walk = gx_ref_walk_of(&call->outputs[0]); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        double left = broadcast_real(&lefts, &walk);
        double right = broadcast_real(&rights, &walk);
        if (how == CHOOSE)
            values[walk.position] = broadcast_real(call->inputs[0], &walk) != 0 ? left : right;
        else
            values[walk.position] = how == ADD ? left + right : left * right;
    }
    return requantize(call, values, first + 6);
}

static gx_status run_add(const gx_ref_call *call) {
    return combine(call, ADD);
}

static gx_status run_mul(const gx_ref_call *call) {
    return combine(call, MULTIPLY);
}

static gx_status run_where(const gx_ref_call *call) {
    return combine(call, CHOOSE);
}

static gx_status run_concat(const gx_ref_call *call) {
    gx_tensor joined = gx_ref_doubles(call, &call->outputs[0]);
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", -1), joined.rank);
    int64_t row_length = gx_ref_span(&joined, axis, joined.rank);
    int64_t start = 0;
    for (size_t input = 2; input < call->node->input_count; input += 3) {
        gx_tensor part = dequantized(call, input);
        int64_t length = gx_ref_span(&part, axis, part.rank);
        for (int64_t row = 0; row < gx_ref_span(&joined, 0, axis); row = gx_ref_next(call, row))
            gx_ref_copy(&joined, row * row_length + start, &part, row * length, length);
        start += length;
    }
    return requantize(call, joined.data, 0);
}

/* The shape of `tensor` with its last axis moved to be the second. */
static gx_tensor channels_first(const gx_ref_call *call, const gx_tensor *tensor) {
    int64_t *shape = gx_arena_copy(call->arena, tensor->shape, tensor->rank, sizeof(*shape));
    shape[1] = tensor->shape[tensor->rank - 1];
    for (size_t axis = 2; axis < tensor->rank; axis++)
        shape[axis] = tensor->shape[axis - 1];
    return (gx_tensor){.type = GX_F64, .rank = tensor->rank, .shape = shape};
}

/* Transposes each sample, a matrix of `rows` rows. */
static double *transpose_samples(const gx_ref_call *call, const double *values,
                                 const gx_tensor *like, int64_t rows) {
    double *transposed = gx_ref_doubles(call, like).data;
    int64_t size = gx_ref_span(like, 1, like->rank);
    for (int64_t position = gx_tensor_count(like); position-- > 0; gx_ref_spend(call, 0)) {
        int64_t within = position % size;
        int64_t columns = size / rows;
        transposed[position - within + within % columns * rows + within / columns] =
            values[position];
    }
    return transposed;
}

static gx_status pool(const gx_ref_call *call, bool is_global) {
    gx_tensor image = dequantized(call, 0);
    if (!gx_node_int(call->node, "channels_last", 0))
        return requantize(call, gx_ref_average_windows(call, &image, &call->outputs[0], is_global),
                          3);
    gx_tensor planes = channels_first(call, &image);
    gx_tensor pooled = channels_first(call, &call->outputs[0]);
    planes.data = transpose_samples(call, image.data, &image, gx_ref_span(&planes, 2, planes.rank));
    const double *means = gx_ref_average_windows(call, &planes, &pooled, is_global);
    return requantize(call, transpose_samples(call, means, &pooled, pooled.shape[1]), 3);
}

static gx_status run_average_pool(const gx_ref_call *call) {
    return pool(call, false);
}

static gx_status run_global_pool(const gx_ref_call *call) {
    return pool(call, true);
}

static const gx_ref_op ops[] = {
    {"QLinearSigmoid", run_sigmoid},
    {"QLinearLeakyRelu", run_leaky_relu},
    {"QLinearAdd", run_add},
    {"QLinearMul", run_mul},
    {"QLinearWhere", run_where},
    {"QLinearSoftmax", run_softmax},
    {"QLinearConcat", run_concat},
    {"QLinearAveragePool", run_average_pool},
    {"QLinearGlobalAveragePool", run_global_pool},
};

const gx_ref_family gx_ref_qlinear = {"com.microsoft", ops, GX_COUNT(ops)};
