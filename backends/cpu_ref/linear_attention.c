/* Layers that carry a state of fixed size, and the gates that go with them. */
#include "backends/cpu_ref/heads.h"

#include <math.h>
#include <string.h>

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

/* Takes `states` through all tokens. `trajectory` may be NULL. */
static void evolve(const gx_ref_call *call, const linear_layer *layer, const gx_ref_heads *states,
                   const gx_tensor *trajectory) {
    const int64_t shape[] = {layer->keys.batch, states->count, layer->keys.tokens};
    int64_t state_size = layer->keys.width * layer->values.width;
    for (gx_ref_walk step = gx_ref_walk_shape(3, shape); !step.done; gx_ref_walk_next(&step)) {
        double *state = gx_ref_head(states, step.at[0], step.at[1], 0);
        gx_ref_spend(call, layer->out.count / states->count * state_size);
        update_state(layer, step.at, state);
        read_state(layer, step.at, state);
        int64_t snapshot = (step.at[0] * shape[2] + step.at[2]) * states->count + step.at[1];
        for (int64_t entry = 0; trajectory && entry < state_size; entry++)
            gx_ref_set_real(trajectory, snapshot * state_size + entry, state[entry]);
    }
    gx_ref_store(&call->outputs[0], layer->out.data);
}

static gx_status run_linear(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *past = gx_ref_input(call, 3);
    int64_t heads = gx_node_int(call->node, "q_num_heads", 1);
    int64_t shared = gx_node_int(call->node, "kv_num_heads", 1);
    int64_t state_count = gx_max(gx_node_int(call->node, "v_num_heads", 0), shared);
    if (call->node->domain[0] != '\0')
        shared = call->inputs[1]->shape[2] / gx_max(call->inputs[0]->shape[2] / heads, 1);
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
    evolve(call, &layer, &states, gx_ref_output(call, 2));
    gx_ref_store(gx_ref_output(call, 1), states.data);
    return GX_OK;
}

/* ---- GatedDeltaNet ---- */

static double logistic(double value) {
    return 1 / (1 + exp(-value));
}

static double softplus(double value) {
    return (value > 0 ? value : 0) + log1p(exp(-fabs(value)));
}

/* Views doubles of [batch, tokens, `row`] by heads. `sizes` are batch, heads, tokens and width. */
static gx_ref_heads view_tokens(double *data, int64_t row, const int64_t *sizes) {
    return (gx_ref_heads){data,     sizes[0],       sizes[1], sizes[2],
                          sizes[3], sizes[2] * row, sizes[3], row};
}

static void read_delta_heads(const gx_ref_call *call, linear_layer *layer) {
    const gx_tensor *queries = call->inputs[0];
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *state = gx_ref_input(call, 6);
    bool is_packed = !gx_ref_input(call, 1);
    int64_t batch = output->rank == 4 ? output->shape[0] : state->shape[0];
    int64_t tokens = output->rank == 4 ? output->shape[1] : output->shape[0] / batch;
    const int64_t values[] = {batch, output->shape[output->rank - 2], tokens,
                              output->shape[output->rank - 1]};
    int64_t value_row = values[1] * values[3];
    int64_t row = gx_ref_span(queries, output->rank - 2, queries->rank);
    int64_t key_row = is_packed ? (row - value_row) / 2 : row;
    int64_t width = is_packed ? state->shape[3] : queries->shape[queries->rank - 1];
    const int64_t keys[] = {batch, is_packed ? key_row / width : queries->shape[queries->rank - 2],
                            tokens, width};
    double *data = gx_ref_widen(call, queries);
    layer->queries = view_tokens(data, row, keys);
    layer->keys =
        view_tokens(is_packed ? data + key_row : gx_ref_widen(call, call->inputs[1]), row, keys);
    layer->values = is_packed ? view_tokens(data + 2 * key_row, row, values)
                              : view_tokens(gx_ref_widen(call, call->inputs[2]), value_row, values);
    layer->out = view_tokens(gx_ref_doubles(call, output).data, value_row, values);
}

static void make_unit_length(const gx_ref_call *call, const gx_ref_heads *heads) {
    const int64_t shape[] = {heads->batch, heads->count, heads->tokens};
    for (gx_ref_walk row = gx_ref_walk_shape(3, shape); !row.done; gx_ref_walk_on(call, &row)) {
        double *channels = gx_ref_head(heads, row.at[0], row.at[1], row.at[2]);
        double sum = 1e-12;
        for (int64_t channel = 0; channel < heads->width; channel++)
            sum += channels[channel] * channels[channel];
        for (int64_t channel = 0; channel < heads->width; channel++)
            channels[channel] /= sqrt(sum);
    }
}

/* The input `decay` or `beta` after its activation, as [batch, tokens, width]. */
static const gx_tensor *activate_gate(const gx_ref_call *call, const linear_layer *layer,
                                      size_t input) {
    const gx_tensor *given = call->inputs[input];
    const char *name =
        gx_node_string(call->node, input == 4 ? "gate_activation" : "beta_activation", "none");
    int64_t width = gx_ref_span(given, call->outputs[0].rank - 2, given->rank);
    const int64_t shape[] = {layer->values.batch, layer->values.tokens, width};
    double *values = gx_ref_widen(call, given);
    for (int64_t at = gx_tensor_count(given); strcmp(name, "none") != 0 && at-- > 0;
         gx_ref_spend(call, 0)) {
        if (input != 4) {
            values[at] = logistic(values[at]);
            continue;
        }
        int64_t head = at % width / (width / layer->values.count);
        bool is_by_channel = gx_tensor_count(call->inputs[8]) == width;
        double biased =
            values[at] + gx_ref_real(call->inputs[8], is_by_channel ? at % width : head);
        double steepness = exp(gx_ref_real(call->inputs[7], head));
        values[at] =
            strcmp(name, "sigmoid") == 0 || strcmp(name, "kda") == 0
                ? gx_node_float(call->node, "gate_lower_bound", -5) * logistic(steepness * biased)
                : -steepness * softplus(biased);
    }
    gx_tensor *gate = GX_NEW(call->arena, gx_tensor);
    *gate = (gx_tensor){.type = GX_F64,
                        .rank = 3,
                        .data = values,
                        .shape = gx_arena_copy(call->arena, shape, 3, sizeof(*shape))};
    return gate;
}

static gx_status run_delta_net(const gx_ref_call *call) {
    const char *rule = gx_node_string(call->node, "update_rule", "gated_delta");
    const gx_tensor *past = gx_ref_input(call, 6);
    const gx_tensor *present = gx_ref_output(call, 1);
    linear_layer layer = {0};
    read_delta_heads(call, &layer);
    layer.decay = strstr(rule, "gated") ? activate_gate(call, &layer, 4) : NULL;
    layer.rate = strstr(rule, "delta") ? activate_gate(call, &layer, 5) : NULL;
    layer.scale = gx_ref_attention_scale(call->node, layer.keys.width);
    if (gx_node_int(call->node, "qk_l2_norm", 0) != 0) {
        make_unit_length(call, &layer.queries);
        make_unit_length(call, &layer.keys);
    }
    gx_ref_heads states = gx_ref_heads_like(call, &layer.values, layer.keys.width);
    const int64_t turned[] = {states.batch, states.count, states.width, states.tokens};
    for (gx_ref_walk walk = gx_ref_walk_shape(4, turned); past && !walk.done;
         gx_ref_walk_on(call, &walk))
        gx_ref_head(&states, walk.at[0], walk.at[1], walk.at[3])[walk.at[2]] =
            gx_ref_real(past, walk.position);
    evolve(call, &layer, &states, NULL);
    for (gx_ref_walk walk = gx_ref_walk_shape(4, turned); present && !walk.done;
         gx_ref_walk_on(call, &walk))
        gx_ref_set_real(present, walk.position,
                        gx_ref_head(&states, walk.at[0], walk.at[1], walk.at[3])[walk.at[2]]);
    return GX_OK;
}

/* ---- Gates ---- */

static gx_status run_gate(const gx_ref_call *call) {
    const gx_tensor *const *inputs = call->inputs;
    const gx_tensor *rate = gx_ref_output(call, 1);
    for (int64_t at = gx_tensor_count(inputs[0]); at-- > 0; gx_ref_spend(call, 0)) {
        int64_t head = at % inputs[1]->shape[0];
        double biased = gx_ref_real(inputs[0], at) + gx_ref_real(inputs[1], head);
        gx_ref_set_real(&call->outputs[0], at, gx_ref_real(inputs[2], head) * softplus(biased));
        if (rate)
            gx_ref_set_real(rate, at, logistic(gx_ref_real(inputs[3], at)));
    }
    return GX_OK;
}

static gx_status run_gated_norm(const gx_ref_call *call) {
    int64_t width = call->inputs[1]->shape[0];
    bool is_silu = !gx_node_string_is(call->node, "activation", "silu", "sigmoid");
    double epsilon = gx_node_float(call->node, "epsilon", 1e-5F);
    double *values = gx_ref_widen(call, call->inputs[0]);
    for (int64_t at = 0; at < gx_tensor_count(call->inputs[0]); at = gx_ref_next(call, at)) {
        if (at % width == 0)
            gx_ref_standardize(values + at, width, false, epsilon);
        double gate = gx_ref_real(call->inputs[2], at);
        values[at] *=
            gx_ref_real(call->inputs[1], at % width) * logistic(gate) * (is_silu ? gate : 1);
    }
    gx_ref_store(&call->outputs[0], values);
    return GX_OK;
}

static gx_status run_gated_add(const gx_ref_call *call) {
    const gx_tensor *const *inputs = call->inputs;
    for (gx_ref_walk walk = gx_ref_walk_of(inputs[0]); !walk.done; gx_ref_walk_on(call, &walk)) {
        double gate = gx_ref_real(inputs[2], gx_ref_broadcast(inputs[2], walk.rank, walk.at));
        gx_ref_set_real(&call->outputs[0], walk.position,
                        gx_ref_real(inputs[0], walk.position) +
                            gx_ref_real(inputs[1], walk.position) * gate);
    }
    return GX_OK;
}

/* ---- CausalConvWithState ---- */

static int64_t duration_of(const gx_ref_call *call, const gx_tensor *tensor) {
    return tensor->shape[gx_node_int(call->node, "channels_last", 0) ? 1 : 2];
}

/* Where a sample's channel is at `time`, in an input, an output or a state. */
static int64_t place_in(const gx_ref_call *call, const gx_tensor *tensor, const int64_t *channel,
                        int64_t time) {
    int64_t channels = call->inputs[1]->shape[0];
    int64_t duration = duration_of(call, tensor);
    return gx_node_int(call->node, "channels_last", 0)
               ? (channel[0] * duration + time) * channels + channel[1]
               : (channel[0] * channels + channel[1]) * duration + time;
}

/* A channel of the input at `time`; before time 0 lies the past state. */
static double history_at(const gx_ref_call *call, const int64_t *channel, int64_t time) {
    const gx_tensor *source = time < 0 ? gx_ref_input(call, 3) : call->inputs[0];
    if (!source)
        return 0;
    return gx_ref_real(source, place_in(call, source, channel,
                                        time < 0 ? time + duration_of(call, source) : time));
}

static gx_status run_causal_conv(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *weights = call->inputs[1];
    const gx_tensor *bias = gx_ref_input(call, 2);
    const gx_tensor *state = gx_ref_output(call, 1);
    int64_t taps = weights->shape[2];
    int64_t dilation = gx_node_int(call->node, "dilation", 1);
    bool is_linear = gx_node_string_is(call->node, "activation", "none", "none");
    const int64_t shape[] = {output->shape[0], weights->shape[0], duration_of(call, output)};
    for (gx_ref_walk walk = gx_ref_walk_shape(3, shape); !walk.done; gx_ref_walk_next(&walk)) {
        double sum = bias ? gx_ref_real(bias, walk.at[1]) : 0;
        gx_ref_spend(call, taps);
        for (int64_t age = 0; age < taps; age++)
            sum += gx_ref_real(weights, (walk.at[1] + 1) * taps - 1 - age) *
                   history_at(call, walk.at, walk.at[2] - age * dilation);
        gx_ref_set_real(output, place_in(call, output, walk.at, walk.at[2]),
                        is_linear ? sum : sum * logistic(sum));
    }
    const int64_t kept[] = {shape[0], shape[1], state ? duration_of(call, state) : 0};
    for (gx_ref_walk walk = gx_ref_walk_shape(3, kept); state && !walk.done;
         gx_ref_walk_on(call, &walk))
        gx_ref_set_real(state, place_in(call, state, walk.at, walk.at[2]),
                        history_at(call, walk.at, shape[2] - kept[2] + walk.at[2]));
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"LinearAttention", run_linear},
    {"CausalConvWithState", run_causal_conv},
};

static const gx_ref_op microsoft_ops[] = {
    {"LinearAttention", run_linear},  {"CausalConvWithState", run_causal_conv},
    {"GatedDeltaNet", run_delta_net}, {"LinearAttentionGate", run_gate},
    {"GatedRMSNorm", run_gated_norm}, {"GatedAdd", run_gated_add},
};

const gx_ref_family gx_ref_microsoft_linear_attention = {"com.microsoft", microsoft_ops,
                                                         GX_COUNT(microsoft_ops)};
const gx_ref_family gx_ref_linear_attention = {"", ops, GX_COUNT(ops)};
