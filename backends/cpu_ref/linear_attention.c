/* LinearAttention and CausalConvWithState: layers that carry a state of fixed size. */
#include "backends/cpu_ref/heads.h"

#include <math.h>

typedef struct linear_layer {
    gx_ref_heads queries;
    gx_ref_heads keys;
    gx_ref_heads values;
    gx_ref_heads out;
    const gx_tensor *decay;
    const gx_tensor *rate;
    double scale;
} linear_layer;

/* `at` is a sample, a head of values and a token. A gate's row is spread over all the states' rows.
 */
static double gate_at(const linear_layer *layer, const gx_tensor *gate, const int64_t *at,
                      int64_t channel) {
    int64_t channels = layer->values.count * layer->keys.width;
    int64_t entry = (at[1] * layer->keys.width + channel) / (channels / gate->shape[2]);
    return gx_ref_real(gate, (at[0] * gate->shape[1] + at[2]) * gate->shape[2] + entry);
}

/* `state` is [channels of keys, channels of values]. */
static void update_state(const linear_layer *layer, const int64_t *at, double *state) {
    const double *key =
        gx_ref_head(&layer->keys, at[0], at[1] * layer->keys.count / layer->values.count, at[2]);
    const double *value = gx_ref_head(&layer->values, at[0], at[1], at[2]);
    int64_t width = layer->values.width;
    for (int64_t row = 0; layer->decay && row < layer->keys.width; row++) {
        double kept = exp(gate_at(layer, layer->decay, at, row));
        for (int64_t column = 0; column < width; column++)
            state[row * width + column] *= kept;
    }
    for (int64_t column = 0; layer->keys.width > 0 && column < width; column++) {
        double written = value[column];
        for (int64_t row = 0; layer->rate && row < layer->keys.width; row++)
            written -= key[row] * state[row * width + column];
        written *= layer->rate ? gate_at(layer, layer->rate, at, 0) : 1;
        for (int64_t row = 0; row < layer->keys.width; row++)
            state[row * width + column] += key[row] * written;
    }
}

static void read_state(const linear_layer *layer, const int64_t *at, const double *state) {
    int64_t group = layer->out.count / layer->values.count;
    for (int64_t head = at[1] * group; head < (at[1] + 1) * group; head++) {
        const double *query = gx_ref_head(&layer->queries, at[0],
                                          head * layer->queries.count / layer->out.count, at[2]);
        double *out = gx_ref_head(&layer->out, at[0], head, at[2]);
        for (int64_t row = 0; row < layer->keys.width; row++)
            for (int64_t column = 0; column < layer->out.width; column++)
                out[column] += layer->scale * query[row] * state[row * layer->out.width + column];
    }
}

static gx_status run_linear(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *past = gx_ref_input(call, 3);
    int64_t heads = gx_node_int(call->node, "q_num_heads", 1);
    int64_t shared = gx_node_int(call->node, "kv_num_heads", 1);
    int64_t state_count = gx_max(gx_node_int(call->node, "v_num_heads", 0), shared);
    linear_layer layer = {
        gx_ref_heads_of(call, call->inputs[0], heads),
        gx_ref_heads_of(call, call->inputs[1], shared),
        gx_ref_heads_of(call, call->inputs[2], state_count),
        gx_ref_heads_view(gx_ref_doubles(call, output).data, output, gx_max(heads, state_count)),
        gx_ref_input(call, 4),
        gx_ref_input(call, 5)};
    layer.scale = gx_ref_attention_scale(call->node, layer.keys.width);
    gx_ref_heads states = past ? gx_ref_heads_of(call, past, 1)
                               : gx_ref_heads_like(call, &layer.values, layer.keys.width);
    const int64_t shape[] = {layer.keys.batch, state_count, layer.keys.tokens};
    const gx_tensor *trajectory = gx_ref_output(call, 2);
    int64_t state_size = layer.keys.width * layer.values.width;
    for (gx_ref_walk step = gx_ref_walk_shape(3, shape); !step.done; gx_ref_walk_next(&step)) {
        double *state = gx_ref_head(&states, step.at[0], step.at[1], 0);
        gx_ref_spend(call, heads / shared * state_size);
        update_state(&layer, step.at, state);
        read_state(&layer, step.at, state);
        int64_t snapshot = (step.at[0] * layer.keys.tokens + step.at[2]) * state_count + step.at[1];
        for (int64_t entry = 0; trajectory && entry < state_size; entry++)
            gx_ref_set_real(trajectory, snapshot * state_size + entry, state[entry]);
    }
    gx_ref_store(output, layer.out.data);
    gx_ref_store(gx_ref_output(call, 1), states.data);
    return GX_OK;
}

/* A channel of the input at `time`; before time 0 lies the past state. */
static double history_at(const gx_ref_call *call, const int64_t *channel, int64_t time) {
    const gx_tensor *source = time < 0 ? gx_ref_input(call, 3) : call->inputs[0];
    if (!source)
        return 0;
    int64_t row = channel[0] * source->shape[1] + channel[1];
    return gx_ref_real(source, (row + (time < 0)) * source->shape[2] + time);
}

static gx_status run_causal_conv(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *weights = call->inputs[1];
    const gx_tensor *bias = gx_ref_input(call, 2);
    const gx_tensor *state = gx_ref_output(call, 1);
    int64_t taps = weights->shape[2];
    int64_t dilation = gx_node_int(call->node, "dilation", 1);
    bool is_linear = gx_node_string_is(call->node, "activation", "none", "none");
    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_next(&walk)) {
        double sum = bias ? gx_ref_real(bias, walk.at[1]) : 0;
        gx_ref_spend(call, taps);
        for (int64_t age = 0; age < taps; age++)
            sum += gx_ref_real(weights, (walk.at[1] + 1) * taps - 1 - age) *
                   history_at(call, walk.at, walk.at[2] - age * dilation);
        gx_ref_set_real(output, walk.position, is_linear ? sum : sum / (1 + exp(-sum)));
    }
    if (!state)
        return GX_OK;
    for (gx_ref_walk walk = gx_ref_walk_of(state); !walk.done; gx_ref_walk_next(&walk))
        gx_ref_set_real(state, walk.position,
                        history_at(call, walk.at, output->shape[2] - state->shape[2] + walk.at[2]));
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"LinearAttention", run_linear},
    {"CausalConvWithState", run_causal_conv},
};

const gx_ref_family gx_ref_linear_attention = {"", ops, GX_COUNT(ops)};
