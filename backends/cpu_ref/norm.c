/* The normalisations of ai.onnx. */
#include "backends/cpu_ref/statistics.h"

#include <math.h>

gx_ref_moments gx_ref_standardize(double *row, int64_t count, bool is_centered, double epsilon) {
    double sum = 0;
    for (int64_t step = 0; is_centered && step < count; step++)
        sum += row[step];
    double mean = sum / (double)count;
    double squares = 0;
    for (int64_t step = 0; step < count; step++)
        squares += (row[step] - mean) * (row[step] - mean);
    double deviation = sqrt(squares / (double)count + epsilon);
    for (int64_t step = 0; step < count; step++)
        row[step] = (row[step] - mean) / deviation;
    return (gx_ref_moments){mean, 1 / deviation};
}

static double epsilon_of(const gx_ref_call *call) {
    return gx_node_float(call->node, "epsilon", 1e-5F);
}

static gx_status normalize_rows(const gx_ref_call *call, bool is_centered) {
    const gx_tensor *input = call->inputs[0];
    const gx_tensor *means = is_centered ? gx_ref_output(call, 1) : NULL;
    const gx_tensor *inverses = gx_ref_output(call, is_centered ? 2 : 1);
    size_t first = gx_ref_axis(gx_node_int(call->node, "axis", -1), input->rank);
    int64_t length = gx_ref_span(input, first, input->rank);
    double *values = gx_ref_widen(call, input);
    for (int64_t row = 0; row < gx_ref_span(input, 0, first); row = gx_ref_next(call, row)) {
        gx_ref_moments moments =
            gx_ref_standardize(values + row * length, length, is_centered, epsilon_of(call));
        if (means)
            gx_ref_set_real(means, row, moments.mean);
        if (inverses)
            gx_ref_set_real(inverses, row, moments.inverse_deviation);
    }

    const gx_tensor *scale = call->inputs[1];
    const gx_tensor *bias = gx_ref_input(call, 2);
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk)) {
        values[walk.position] *= gx_ref_real(scale, gx_ref_broadcast(scale, walk.rank, walk.at));
        if (bias)
            values[walk.position] += gx_ref_real(bias, gx_ref_broadcast(bias, walk.rank, walk.at));
    }
    gx_ref_store(gx_ref_output(call, 0), values);
    return GX_OK;
}

static gx_status run_layer_norm(const gx_ref_call *call) {
    return normalize_rows(call, true);
}

static gx_status run_rms_norm(const gx_ref_call *call) {
    return normalize_rows(call, false);
}

/* Multiplies by input 1 and adds input 2, whose entries take turns along the axes after the batch.
 */
static gx_status scale_channels(const gx_ref_call *call, double *values) {
    const gx_tensor *input = call->inputs[0];
    int64_t count = gx_tensor_count(input);
    int64_t entries = gx_tensor_count(call->inputs[1]);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position)) {
        int64_t entry = position / (count / input->shape[0] / entries) % entries;
        values[position] = values[position] * gx_ref_real(call->inputs[1], entry) +
                           gx_ref_real(call->inputs[2], entry);
    }
    gx_ref_store(gx_ref_output(call, 0), values);
    return GX_OK;
}

static gx_status normalize_groups(const gx_ref_call *call, int64_t groups) {
    const gx_tensor *input = call->inputs[0];
    int64_t length = gx_ref_span(input, 1, input->rank) / groups;
    double *values = gx_ref_widen(call, input);
    for (int64_t row = 0; row < input->shape[0] * groups; row = gx_ref_next(call, row))
        gx_ref_standardize(values + row * length, length, true, epsilon_of(call));
    return scale_channels(call, values);
}

static gx_status run_instance_norm(const gx_ref_call *call) {
    return normalize_groups(call, call->inputs[0]->shape[1]);
}

static gx_status run_group_norm(const gx_ref_call *call) {
    return normalize_groups(call, gx_node_int(call->node, "num_groups", 1));
}

/* Statistics of input 0 that broadcast to it. */
typedef struct statistics {
    int64_t shape[GX_MAX_RANK];
    double *means;
    double *variances;
} statistics;

static int64_t statistic_at(const statistics *kept, const gx_ref_walk *walk) {
    gx_tensor like = {.rank = walk->rank, .shape = kept->shape};
    return gx_ref_broadcast(&like, walk->rank, walk->at);
}

/* Measures along the axes where `kept->shape` is 1. */
static void measure(const gx_ref_call *call, const double *values, statistics *kept) {
    const gx_tensor *input = call->inputs[0];
    gx_tensor like = {.rank = input->rank, .shape = kept->shape};
    double count = (double)gx_tensor_count(input) / (double)gx_tensor_count(&like);
    kept->means = gx_ref_doubles(call, &like).data;
    kept->variances = gx_ref_doubles(call, &like).data;
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk))
        kept->means[statistic_at(kept, &walk)] += values[walk.position];
    for (int64_t own = 0; own < gx_tensor_count(&like); own = gx_ref_next(call, own))
        kept->means[own] /= count;
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t own = statistic_at(kept, &walk);
        kept->variances[own] += pow(values[walk.position] - kept->means[own], 2) / count;
    }
}

static void update_running(const gx_ref_call *call, size_t output, const double *current) {
    const gx_tensor *running = gx_ref_output(call, output);
    double momentum = gx_node_float(call->node, "momentum", 0.9F);
    for (int64_t entry = 0; running && entry < gx_tensor_count(running);
         entry = gx_ref_next(call, entry)) {
        double old = gx_ref_real(call->inputs[2 + output], entry);
        gx_ref_set_real(running, entry, old * momentum + current[entry] * (1 - momentum));
    }
    gx_ref_store(gx_ref_output(call, output + 2), current);
}

static gx_status run_batch_norm(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    double *values = gx_ref_widen(call, input);
    statistics kept = {.means = gx_ref_widen(call, call->inputs[3]),
                       .variances = gx_ref_widen(call, call->inputs[4])};
    for (size_t axis = 0; axis < input->rank; axis++)
        kept.shape[axis] = axis > 0 && axis <= call->inputs[1]->rank ? input->shape[axis] : 1;

    bool is_training = call->node->opset < 7 ? !gx_node_int(call->node, "is_test", 0)
                                             : gx_node_int(call->node, "training_mode", 0) != 0;
    for (size_t output = 1; output < call->node->output_count; output++)
        is_training = is_training || gx_ref_output(call, output);
    if (is_training) {
        measure(call, values, &kept);
        update_running(call, 1, kept.means);
        update_running(call, 2, kept.variances);
    }
    double epsilon = epsilon_of(call);
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t own = statistic_at(&kept, &walk);
        values[walk.position] =
            (values[walk.position] - kept.means[own]) / sqrt(kept.variances[own] + epsilon);
    }
    return scale_channels(call, values);
}

static gx_status run_variance_norm(const gx_ref_call *call) {
    static const int64_t default_axes[] = {0, 2, 3};
    const gx_tensor *input = call->inputs[0];
    gx_ref_list axes = gx_ref_ints(call, SIZE_MAX, "axes");
    if (!gx_node_has_attribute(call->node, "axes"))
        axes = (gx_ref_list){GX_COUNT(default_axes), default_axes};
    statistics kept = {0};
    for (size_t axis = 0; axis < input->rank; axis++)
        kept.shape[axis] = axes.count > 0 ? input->shape[axis] : 1;
    for (size_t entry = 0; entry < axes.count; entry++)
        kept.shape[gx_ref_axis(axes.items[entry], input->rank)] = 1;

    const double *values = gx_ref_widen(call, input);
    double epsilon = gx_node_float(call->node, "epsilon", 1e-9F);
    measure(call, values, &kept);
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t own = statistic_at(&kept, &walk);
        double centered = values[walk.position] - kept.means[own];
        gx_ref_set_real(&call->outputs[0], walk.position,
                        centered / (sqrt(kept.variances[own]) + epsilon));
    }
    return GX_OK;
}

static gx_status run_lp_norm(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", -1), input->rank);
    double power = (double)gx_node_int(call->node, "p", 2);
    int64_t length = input->shape[axis];
    int64_t stride = gx_ref_span(input, axis + 1, input->rank);
    double *values = gx_ref_widen(call, input);
    for (int64_t row = 0; row < gx_tensor_count(input) / length; row++) {
        double *start = values + row / stride * length * stride + row % stride;
        double sum = 0;
        for (int64_t step = 0; step < length; step = gx_ref_next(call, step))
            sum += pow(fabs(start[step * stride]), power);
        for (int64_t step = 0; step < length; step = gx_ref_next(call, step))
            start[step * stride] = sum == 0 ? 0 : start[step * stride] / pow(sum, 1 / power);
    }
    gx_ref_store(&call->outputs[0], values);
    return GX_OK;
}

static gx_status run_response_norm(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t size = gx_node_int(call->node, "size", 1);
    double alpha = gx_node_float(call->node, "alpha", 1e-4F);
    double beta = gx_node_float(call->node, "beta", 0.75F);
    double bias = gx_node_float(call->node, "bias", 1);
    int64_t plane = gx_ref_span(input, 2, input->rank);
    const double *values = gx_ref_widen(call, input);
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_next(&walk)) {
        int64_t channel = walk.at[1];
        int64_t last = gx_min(channel + size / 2, input->shape[1] - 1);
        double squares = 0;
        gx_ref_spend(call, gx_min(size, input->shape[1]));
        for (int64_t other = gx_max(channel - (size - 1) / 2, 0); other <= last; other++)
            squares += pow(values[walk.position + (other - channel) * plane], 2);
        gx_ref_set_real(&call->outputs[0], walk.position,
                        values[walk.position] / pow(bias + alpha / (double)size * squares, beta));
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"LayerNormalization", run_layer_norm},
    {"RMSNormalization", run_rms_norm},
    {"SimplifiedLayerNormalization", run_rms_norm},
    {"BatchNormalization", run_batch_norm},
    {"InstanceNormalization", run_instance_norm},
    {"GroupNormalization", run_group_norm},
    {"MeanVarianceNormalization", run_variance_norm},
    {"LpNormalization", run_lp_norm},
    {"LRN", run_response_norm},
};

const gx_ref_family gx_ref_norms = {"", ops, GX_COUNT(ops)};
