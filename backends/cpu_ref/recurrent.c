/* RNN, GRU and LSTM. */
#include "backends/cpu_ref/matmul.h"
#include "backends/cpu_ref/named_activation.h"

#include <inttypes.h>
#include <math.h>

/* One sample on its way through one direction. */
typedef struct cell {
    const gx_node *node;
    int64_t size;
    int64_t features;
    int64_t gate_rows;
    const double *input_weights; /* this direction's */
    const double *state_weights;
    const double *biases;
    const double *peepholes;
    gx_ref_activation activations[3];
    double clip;

    const double *input;
    double *states[2]; /* the hidden values, and an LSTM's cells */
    double *scratch;   /* as long as the gates */
} cell;

static double dot(const double *left, const double *right, int64_t count) {
    double sum = 0;
    for (int64_t step = 0; step < count; step++)
        sum += left[step] * right[step];
    return sum;
}

static double input_term(const cell *own, int64_t row) {
    return dot(own->input_weights + row * own->features, own->input, own->features) +
           own->biases[row];
}

static double state_term(const cell *own, int64_t row, const double *state) {
    return dot(own->state_weights + row * own->size, state, own->size) +
           own->biases[own->gate_rows + row];
}

static double gate(const cell *own, size_t activation, double value) {
    if (own->clip > 0 && fabs(value) > own->clip)
        value = copysign(own->clip, value);
    return gx_ref_activate(&own->activations[activation], value);
}

static void sum_gates(const cell *own, int64_t rows) {
    for (int64_t row = 0; row < rows; row++)
        own->scratch[row] = input_term(own, row) + state_term(own, row, own->states[0]);
}

static void step_rnn(const cell *own) {
    sum_gates(own, own->size);
    for (int64_t unit = 0; unit < own->size; unit++)
        own->states[0][unit] = gate(own, 0, own->scratch[unit]);
}

static void step_gru(const cell *own) {
    int64_t size = own->size;
    double *hidden = own->states[0];
    double *reset = own->scratch + size;
    double *candidate = own->scratch + 2 * size;
    bool resets_last = gx_node_int(own->node, "linear_before_reset", 0) != 0;
    sum_gates(own, 2 * size);
    for (int64_t unit = 0; unit < size; unit++)
        reset[unit] = gate(own, 0, reset[unit]) * (resets_last ? 1 : hidden[unit]);
    for (int64_t unit = 0; unit < size; unit++) {
        int64_t row = 2 * size + unit;
        double recalled =
            resets_last ? reset[unit] * state_term(own, row, hidden) : state_term(own, row, reset);
        candidate[unit] = gate(own, 1, input_term(own, row) + recalled);
    }
    for (int64_t unit = 0; unit < size; unit++) {
        double update = gate(own, 0, own->scratch[unit]);
        hidden[unit] = (1 - update) * candidate[unit] + update * hidden[unit];
    }
}

static double peeping_gate(const cell *own, int64_t which, int64_t unit) {
    int64_t row = which * own->size + unit;
    return gate(own, 0, own->scratch[row] + own->peepholes[row] * own->states[1][unit]);
}

static void step_lstm(const cell *own) {
    bool is_coupled = gx_node_int(own->node, "input_forget", 0) != 0;
    double *cells = own->states[1];
    sum_gates(own, 4 * own->size);
    for (int64_t unit = 0; unit < own->size; unit++) {
        double input = peeping_gate(own, 0, unit);
        double forget = is_coupled ? 1 - input : peeping_gate(own, 2, unit);
        cells[unit] =
            forget * cells[unit] + input * gate(own, 1, own->scratch[3 * own->size + unit]);
        own->states[0][unit] =
            peeping_gate(own, 1, unit) * gx_ref_activate(&own->activations[2], cells[unit]);
    }
}

typedef struct cell_kind {
    void (*step)(const cell *own);
    size_t activation_count;
    const char *activations[3];
} cell_kind;

static double list_entry(const gx_node *node, const char *name, size_t index) {
    const gx_attribute *list = gx_node_attribute(node, name, GX_ATTRIBUTE_FLOATS);
    return list && index < list->count ? list->floats[index] : NAN;
}

static void read_activations(const cell_kind *kind, int64_t direction, cell *own) {
    const gx_attribute *names = gx_node_attribute(own->node, "activations", GX_ATTRIBUTE_STRINGS);
    size_t alphas = 0;
    size_t betas = 0;
    for (size_t entry = 0; entry < (size_t)(direction + 1) * kind->activation_count; entry++) {
        size_t slot = entry % kind->activation_count;
        own->activations[slot] =
            gx_ref_activation_named(names ? names->strings[entry].bytes : kind->activations[slot],
                                    list_entry(own->node, "activation_alpha", alphas),
                                    list_entry(own->node, "activation_beta", betas));
        alphas += own->activations[slot].parameter_count > 0;
        betas += own->activations[slot].parameter_count > 1;
    }
}

/* A direction's `count` entries of an input; zeros if it is left out. */
static const double *share_of(const gx_ref_call *call, size_t input, int64_t direction,
                              int64_t count) {
    const gx_tensor *tensor = gx_ref_input(call, input);
    double *values = GX_NEW_ARRAY(call->arena, double, (size_t)count);
    for (int64_t entry = 0; tensor && entry < count; entry = gx_ref_next(call, entry))
        values[entry] = gx_ref_real(tensor, direction * count + entry);
    return values;
}

static cell make_cell(const gx_ref_call *call, const cell_kind *kind, int64_t direction) {
    cell own = {call->node, call->inputs[2]->shape[2], call->inputs[1]->shape[2],
                call->inputs[1]->shape[1], .clip = gx_node_float(call->node, "clip", 0)};
    own.input_weights = share_of(call, 1, direction, own.gate_rows * own.features);
    own.state_weights = share_of(call, 2, direction, own.gate_rows * own.size);
    own.biases = share_of(call, 3, direction, 2 * own.gate_rows);
    own.peepholes = share_of(call, 7, direction, 3 * own.size);
    own.scratch = GX_NEW_ARRAY(call->arena, double, (size_t)own.gate_rows);
    for (size_t part = 0; part < GX_COUNT(own.states); part++)
        own.states[part] = GX_NEW_ARRAY(call->arena, double, (size_t)own.size);
    read_activations(kind, direction, &own);
    return own;
}

/* Where one sample in one direction has its rows in the node's tensors. */
typedef struct lane {
    bool is_reversed;
    int64_t length;
    int64_t state_row;
    int64_t first_input;
    int64_t input_stride;
    int64_t first_output;
    int64_t output_stride;
} lane;

static gx_status find_lane(const gx_ref_call *call, int64_t direction, int64_t sample, lane *out) {
    bool is_batch_first = gx_node_int(call->node, "layout", 0) != 0;
    int64_t directions = call->inputs[1]->shape[0];
    int64_t longest = call->inputs[0]->shape[is_batch_first ? 1 : 0];
    int64_t batch = call->inputs[0]->shape[is_batch_first ? 0 : 1];
    const gx_tensor *lengths = gx_ref_input(call, 4);
    *out = (lane){direction == 1 || gx_node_string_is(call->node, "direction", "", "reverse"),
                  lengths ? gx_ref_integer(lengths, sample) : longest};
    if (out->length < 0 || out->length > longest)
        return gx_fail(call->error, GX_FAULT,
                       "length %" PRId64 " does not fit a sequence of length %" PRId64, out->length,
                       longest);
    out->state_row = is_batch_first ? sample * directions + direction : direction * batch + sample;
    out->first_input = is_batch_first ? sample * longest : sample;
    out->input_stride = is_batch_first ? 1 : batch;
    out->first_output = is_batch_first ? sample * longest * directions + direction : out->state_row;
    out->output_stride = out->input_stride * directions;
    return GX_OK;
}

static void store_row(const gx_tensor *output, int64_t row, const double *values, int64_t size) {
    for (int64_t unit = 0; output && unit < size; unit++)
        gx_ref_set_real(output, row * size + unit, values[unit]);
}

static void run_lane(const gx_ref_call *call, const cell_kind *kind, const lane *path,
                     const double *inputs, cell *own) {
    for (size_t part = 0; part < GX_COUNT(own->states); part++) {
        const gx_tensor *initial = gx_ref_input(call, 5 + part);
        for (int64_t unit = 0; unit < own->size; unit++)
            own->states[part][unit] =
                initial ? gx_ref_real(initial, path->state_row * own->size + unit) : 0;
    }
    for (int64_t turn = 0; turn < path->length; turn++) {
        int64_t time = path->is_reversed ? path->length - 1 - turn : turn;
        own->input = inputs + (path->first_input + time * path->input_stride) * own->features;
        gx_ref_spend(call, own->gate_rows * (own->features + own->size));
        kind->step(own);
        store_row(gx_ref_output(call, 0), path->first_output + time * path->output_stride,
                  own->states[0], own->size);
    }
    for (size_t part = 0; path->length > 0 && part < GX_COUNT(own->states); part++)
        store_row(gx_ref_output(call, 1 + part), path->state_row, own->states[part], own->size);
}

static gx_status run_network(const gx_ref_call *call, const cell_kind *kind) {
    const double *inputs = gx_ref_widen(call, call->inputs[0]);
    int64_t batch = call->inputs[0]->shape[gx_node_int(call->node, "layout", 0) ? 0 : 1];
    for (size_t output = 0; output < call->node->output_count; output++)
        if (gx_ref_output(call, output))
            gx_ref_clear(&call->outputs[output]);
    for (int64_t direction = 0; direction < call->inputs[1]->shape[0]; direction++) {
        cell own = make_cell(call, kind, direction);
        for (int64_t sample = 0; sample < batch; sample++) {
            gx_ref_spend(call, own.size);
            lane path;
            GX_TRY(find_lane(call, direction, sample, &path));
            run_lane(call, kind, &path, inputs, &own);
        }
    }
    return GX_OK;
}

static gx_status run_rnn(const gx_ref_call *call) {
    return run_network(call, &(cell_kind){step_rnn, 1, {"Tanh"}});
}

static gx_status run_gru(const gx_ref_call *call) {
    return run_network(call, &(cell_kind){step_gru, 2, {"Sigmoid", "Tanh"}});
}

static gx_status run_lstm(const gx_ref_call *call) {
    return run_network(call, &(cell_kind){step_lstm, 3, {"Sigmoid", "Tanh", "Tanh"}});
}

/* Codes are [directions, features, gates]. Scales are [directions] or [directions, gates]. */
static gx_tensor decoded_weights(const gx_ref_call *call, size_t input, size_t scale_input) {
    const gx_tensor *codes = call->inputs[input];
    const gx_tensor *scales = call->inputs[scale_input];
    const gx_tensor *zero_points = gx_ref_input(call, scale_input + 1);
    const int64_t *sizes = codes->shape;
    int64_t *shape = GX_NEW_ARRAY(call->arena, int64_t, 3);
    shape[0] = sizes[0];
    shape[1] = sizes[2];
    shape[2] = sizes[1];
    gx_tensor weights = gx_ref_doubles(call, codes);
    weights.shape = shape;
    for (gx_ref_walk walk = gx_ref_walk_of(&weights); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t own = gx_ref_position(scales, walk.at);
        double code =
            gx_ref_real(codes, (walk.at[0] * sizes[1] + walk.at[2]) * sizes[2] + walk.at[1]);
        double zero_point = zero_points ? gx_ref_real(zero_points, own) : 0;
        gx_ref_set_real(&weights, walk.position, (code - zero_point) * gx_ref_real(scales, own));
    }
    return weights;
}

static gx_status run_quantized_lstm(const gx_ref_call *call) {
    gx_tensor weights[] = {decoded_weights(call, 1, 8), decoded_weights(call, 2, 10)};
    const gx_tensor *inputs[8] = {call->inputs[0], &weights[0], &weights[1]};
    for (size_t input = 3; input < GX_COUNT(inputs); input++)
        inputs[input] = call->inputs[input];
    gx_ref_call plain = *call;
    plain.inputs = inputs;
    return run_lstm(&plain);
}

static const gx_ref_op ops[] = {
    {"RNN", run_rnn},
    {"GRU", run_gru},
    {"LSTM", run_lstm},
};

const gx_ref_family gx_ref_recurrent = {"", ops, GX_COUNT(ops)};

static const gx_ref_op microsoft_ops[] = {{"DynamicQuantizeLSTM", run_quantized_lstm}};

const gx_ref_family gx_ref_quantized_recurrent = {"com.microsoft", microsoft_ops,
                                                  GX_COUNT(microsoft_ops)};
