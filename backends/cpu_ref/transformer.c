/* The fused norms and activations that ONNX Runtime's optimiser writes into transformers. */
#include "backends/cpu_ref/statistics.h"

#include <math.h>

/* Adds `addend`, unless it is NULL, to doubles in the shape of output 0. */
static void add_broadcast(const gx_ref_call *call, double *values, const gx_tensor *addend) {
    for (gx_ref_walk walk = gx_ref_walk_of(&call->outputs[0]); addend && !walk.done;
         gx_ref_walk_on(call, &walk))
        values[walk.position] += gx_ref_real(addend, gx_ref_broadcast(addend, walk.rank, walk.at));
}

typedef struct row_norm {
    bool is_centered;
    const gx_tensor *scale;
    const gx_tensor *bias;  /* this and the rest may be NULL */
    const gx_tensor *means; /* outputs */
    const gx_tensor *inverses;
} row_norm;

static gx_status normalize(const gx_ref_call *call, double *values, const row_norm *norm) {
    const gx_tensor *output = &call->outputs[0];
    int64_t width = output->shape[output->rank - 1];
    double epsilon = gx_node_float(call->node, "epsilon", 1e-12F);
    for (int64_t row = 0; row < gx_ref_span(output, 0, output->rank - 1); row++) {
        double *own = values + row * width;
        gx_ref_moments moments = gx_ref_standardize(own, width, norm->is_centered, epsilon);
        for (int64_t channel = 0; channel < width; channel = gx_ref_next(call, channel))
            own[channel] *= gx_ref_real(norm->scale, channel);
        if (norm->means)
            gx_ref_set_real(norm->means, row, moments.mean);
        if (norm->inverses)
            gx_ref_set_real(norm->inverses, row, moments.inverse_deviation);
    }
    add_broadcast(call, values, norm->bias);
    gx_ref_store(output, values);
    return GX_OK;
}

static gx_status normalize_sum(const gx_ref_call *call, bool is_centered) {
    double *values = gx_ref_widen(call, call->inputs[0]);
    add_broadcast(call, values, call->inputs[1]);
    add_broadcast(call, values, gx_ref_input(call, is_centered ? 4 : 3));
    gx_ref_store(gx_ref_output(call, 3), values);
    row_norm norm = {is_centered, call->inputs[2], is_centered ? gx_ref_input(call, 3) : NULL,
                     gx_ref_output(call, 1), gx_ref_output(call, 2)};
    return normalize(call, values, &norm);
}

static gx_status run_skip_layer_norm(const gx_ref_call *call) {
    return normalize_sum(call, true);
}

static gx_status run_skip_rms_norm(const gx_ref_call *call) {
    return normalize_sum(call, false);
}

/* Without `ids`, each token takes the row of its position. */
static gx_status add_rows(const gx_ref_call *call, const gx_tensor *table, const gx_tensor *ids,
                          double *values) {
    int64_t width = table->shape[1];
    for (gx_ref_walk token = gx_ref_walk_of(call->inputs[0]); !token.done;
         gx_ref_walk_on(call, &token)) {
        int64_t row = ids ? gx_ref_integer(ids, gx_ref_broadcast(ids, 2, token.at)) : token.at[1];
        GX_TRY(gx_ref_index(call, row, table->shape[0], false, &row));
        for (int64_t channel = 0; channel < width; channel = gx_ref_next(call, channel))
            values[token.position * width + channel] += gx_ref_real(table, row * width + channel);
    }
    return GX_OK;
}

static gx_status run_embed_norm(const gx_ref_call *call) {
    const gx_tensor *const *inputs = call->inputs;
    const gx_tensor *mask = gx_ref_input(call, 7);
    double *counts = GX_NEW_ARRAY(call->arena, double, (size_t)inputs[0]->shape[0]);
    for (gx_ref_walk token = gx_ref_walk_of(inputs[0]); mask && !token.done;
         gx_ref_walk_on(call, &token))
        counts[token.at[0]] += gx_ref_integer(mask, gx_ref_broadcast(mask, 2, token.at)) == 1;
    gx_ref_store(gx_ref_output(call, 1), counts);

    double *values = gx_ref_doubles(call, &call->outputs[0]).data;
    GX_TRY(add_rows(call, inputs[2], inputs[0], values));
    GX_TRY(add_rows(call, inputs[3], gx_ref_input(call, 8), values));
    if (inputs[4])
        GX_TRY(add_rows(call, inputs[4], inputs[1], values));
    gx_ref_store(gx_ref_output(call, 2), values);
    return normalize(call, values, &(row_norm){true, inputs[5], inputs[6]});
}

/* Inputs 2 to 6 are codes, 8 to 12 their scales and 13 to 17 their zero points. */
static gx_status run_quantized_embed_norm(const gx_ref_call *call) {
    gx_tensor tables[7];
    const gx_tensor *inputs[9] = {call->inputs[0], call->inputs[1], [7] = call->inputs[7]};
    for (size_t input = 2; input < GX_COUNT(tables); input++) {
        const gx_tensor *codes = call->inputs[input];
        if (!codes)
            continue;
        tables[input] = gx_ref_doubles(call, codes);
        inputs[input] = &tables[input];
        double scale = gx_ref_real(call->inputs[input + 6], 0);
        double zero_point = gx_ref_real_or(call, input + 11, 0);
        for (int64_t at = gx_tensor_count(codes); at-- > 0; gx_ref_spend(call, 0))
            gx_ref_set_real(inputs[input], at, (gx_ref_real(codes, at) - zero_point) * scale);
    }
    gx_ref_call plain = *call;
    plain.inputs = inputs;
    return run_embed_norm(&plain);
}

/* Each Gelu scales a value by a gate from 0 to 1. */
static gx_status gate_values(const gx_ref_call *call, double (*gate)(double), double steepness) {
    double *values = gx_ref_widen(call, call->inputs[0]);
    add_broadcast(call, values, gx_ref_input(call, 1));
    for (int64_t position = gx_tensor_count(call->inputs[0]); position-- > 0; gx_ref_spend(call, 0))
        values[position] *= gate(steepness * values[position]);
    gx_ref_store(&call->outputs[0], values);
    return GX_OK;
}

static double normal_gate(double value) {
    return erfc(-value * M_SQRT1_2) / 2;
}

static double logistic_gate(double value) {
    return 1 / (1 + exp(-value));
}

static double cubic_gate(double value) {
    return logistic_gate(sqrt(8 / M_PI) * (value + 0.044715 * value * value * value));
}

static gx_status run_gelu(const gx_ref_call *call) {
    return gate_values(call, normal_gate, 1);
}

static gx_status run_fast_gelu(const gx_ref_call *call) {
    return gate_values(call, cubic_gate, 1);
}

static gx_status run_quick_gelu(const gx_ref_call *call) {
    return gate_values(call, logistic_gate, gx_node_float(call->node, "alpha", 1.702F));
}

static const gx_ref_op ops[] = {
    {"SkipLayerNormalization", run_skip_layer_norm},
    {"SkipSimplifiedLayerNormalization", run_skip_rms_norm},
    {"EmbedLayerNormalization", run_embed_norm},
    {"QEmbedLayerNormalization", run_quantized_embed_norm},
    {"Gelu", run_gelu},
    {"BiasGelu", run_gelu},
    {"FastGelu", run_fast_gelu},
    {"QuickGelu", run_quick_gelu},
};

const gx_ref_family gx_ref_transformer = {"com.microsoft", ops, GX_COUNT(ops)};
