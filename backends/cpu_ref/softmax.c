/* Softmax, LogSoftmax and Hardmax, and the losses on class scores. */
#include "backends/cpu_ref/statistics.h"

#include <math.h>

typedef struct rows {
    int64_t count;
    int64_t length;
    int64_t stride;
} rows;

static rows rows_of(const gx_tensor *tensor, size_t first, size_t end) {
    int64_t stride = gx_ref_span(tensor, end, tensor->rank);
    return (rows){gx_ref_span(tensor, 0, first) * stride, gx_ref_span(tensor, first, end), stride};
}

static int64_t row_start(const rows *layout, int64_t row) {
    return row / layout->stride * layout->length * layout->stride + row % layout->stride;
}

void gx_ref_log_softmax(const gx_ref_call *call, double *values, const gx_tensor *like,
                        size_t first, size_t end) {
    rows layout = rows_of(like, first, end);
    for (int64_t row = 0; row < layout.count; row++) {
        double *start = values + row_start(&layout, row);
        double peak = -INFINITY;
        double ties = -1; /* one peak stays out of the sum, or a tiny `rest` would be lost */
        double rest = 0;
        for (int64_t step = 0; step < layout.length; step = gx_ref_next(call, step))
            peak = fmax(peak, start[step * layout.stride]);
        for (int64_t step = 0; step < layout.length; step = gx_ref_next(call, step)) {
            double shifted = start[step * layout.stride] - peak;
            if (shifted == 0)
                ties++;
            else
                rest += exp(shifted);
        }
        double log_total = log1p(ties + rest);
        for (int64_t step = 0; step < layout.length; step = gx_ref_next(call, step))
            start[step * layout.stride] = start[step * layout.stride] - peak - log_total;
    }
}

/* Before opset 13, a row is every axis from `axis` on. */
static void read_row_axes(const gx_ref_call *call, size_t *first, size_t *end) {
    bool is_flattened = call->node->opset < 13;
    size_t rank = call->inputs[0]->rank;
    *first = gx_ref_axis(gx_node_int(call->node, "axis", is_flattened ? 1 : -1), rank);
    *end = is_flattened ? rank : *first + 1;
}

static double *log_softmax(const gx_ref_call *call) {
    size_t first = 0;
    size_t end = 0;
    read_row_axes(call, &first, &end);
    double *values = gx_ref_widen(call, call->inputs[0]);
    gx_ref_log_softmax(call, values, call->inputs[0], first, end);
    return values;
}

static gx_status run_log_softmax(const gx_ref_call *call) {
    gx_ref_store(&call->outputs[0], log_softmax(call));
    return GX_OK;
}

static gx_status run_softmax(const gx_ref_call *call) {
    const double *logs = log_softmax(call);
    int64_t count = gx_tensor_count(&call->outputs[0]);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position))
        gx_ref_set_real(&call->outputs[0], position, exp(logs[position]));
    return GX_OK;
}

static gx_status run_hardmax(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    size_t first = 0;
    size_t end = 0;
    read_row_axes(call, &first, &end);
    rows layout = rows_of(input, first, end);
    gx_ref_clear(&call->outputs[0]);
    for (int64_t row = 0; row < layout.count; row++) {
        int64_t start = row_start(&layout, row);
        int64_t peak = start;
        for (int64_t step = 1; step < layout.length; step = gx_ref_next(call, step))
            if (gx_ref_compare(input, start + step * layout.stride, input, peak) > 0)
                peak = start + step * layout.stride;
        gx_ref_set_real(&call->outputs[0], peak, 1);
    }
    return GX_OK;
}

static gx_status reduce_losses(const gx_ref_call *call, const double *logs) {
    const gx_tensor *weights = gx_ref_input(call, 2);
    const gx_attribute *ignored = gx_node_attribute(call->node, "ignore_index", GX_ATTRIBUTE_INTS);
    rows layout = rows_of(call->inputs[0], 1, 2);
    double *losses = GX_NEW_ARRAY(call->arena, double, (size_t)layout.count);
    double total = 0;
    double total_weight = 0;
    for (int64_t sample = 0; sample < layout.count; sample = gx_ref_next(call, sample)) {
        int64_t label = gx_ref_integer(call->inputs[1], sample);
        if (ignored && label == ignored->ints[0])
            continue;
        GX_TRY(gx_ref_index(call, label, layout.length, false, &label));
        double weight = weights ? gx_ref_real(weights, label) : 1;
        losses[sample] = -weight * logs[row_start(&layout, sample) + label * layout.stride];
        total += losses[sample];
        total_weight += weight;
    }
    if (gx_node_string_is(call->node, "reduction", "mean", "mean"))
        total /= total_weight;
    bool is_reduced = !gx_node_string_is(call->node, "reduction", "mean", "none");
    gx_ref_store(gx_ref_output(call, 0), is_reduced ? &total : losses);
    return GX_OK;
}

static gx_status run_likelihood_loss(const gx_ref_call *call) {
    return reduce_losses(call, gx_ref_widen(call, call->inputs[0]));
}

static gx_status run_cross_entropy_loss(const gx_ref_call *call) {
    double *logs = gx_ref_widen(call, call->inputs[0]);
    gx_ref_log_softmax(call, logs, call->inputs[0], 1, 2);
    gx_ref_store(gx_ref_output(call, 1), logs);
    return reduce_losses(call, logs);
}

static const gx_ref_op ops[] = {
    {"Softmax", run_softmax},
    {"LogSoftmax", run_log_softmax},
    {"Hardmax", run_hardmax},
    {"NegativeLogLikelihoodLoss", run_likelihood_loss},
    {"SoftmaxCrossEntropyLoss", run_cross_entropy_loss},
};

const gx_ref_family gx_ref_softmaxes = {"", ops, GX_COUNT(ops)};
