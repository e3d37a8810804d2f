/* RNN, GRU and LSTM: one matmul for all the inputs, and then a recurrence.
 *
 * A row of the recurrence is one sample in one direction. Its even steps hold the state: the
 * hidden values and, for an LSTM, the cells after them. Each odd step holds the gates that lead
 * from one state to the next, so that each of their long sums is computed once. */
#include "ir/ops/recurrent.h"
#include "ir/ops/families.h"
#include "ir/ops/named_activation.h"
#include "ir/ops/product.h"
#include "ir/ops/statistics.h"

#include <string.h>

enum {
    SEQUENCE,
    INPUT_WEIGHTS,
    STATE_WEIGHTS,
    BIASES,
    LENGTHS,
    INITIAL_STATE, /* and for an LSTM the cells after it */
    PEEPHOLES = INITIAL_STATE + 2
};

enum {
    FORWARD,
    REVERSE,
    BIDIRECTIONAL
};

enum {
    MOST_ACTIVATIONS = 3
};

typedef struct network network;

typedef struct cell_kind {
    const char *name;
    int64_t gate_count;
    size_t state_count;
    size_t activation_count;
    const char *activations[MOST_ACTIVATIONS];
    const gx_expr *(*gate)(const network *net, const gx_dim *column);
    const gx_expr *(*state)(const network *net, const gx_dim *column);
} cell_kind;

struct network {
    const cell_kind *kind;
    size_t direction;
    bool is_batch_first;
    const gx_dim *directions;
    const gx_dim *batch;
    const gx_dim *length;
    const gx_dim *hidden;
    gx_named_activation activations[2][MOST_ACTIVATIONS];

    /* The rest is for the lowering. */
    gx_lowering *lowering;
    gx_algebra *algebra;
    gx_prim *input_weights;
    gx_prim *state_weights;
    gx_prim *lengths;   /* checked; NULL if every sample is whole */
    gx_prim *projected; /* [time, batch, direction, gates] */
    gx_prim *steps;
    const gx_dim *at[3]; /* the time, sample and direction of a step */
};

/* Where part `part` of the gates or of the state has the entry for a hidden unit. */
static const gx_dim *column_of(const network *net, int64_t part, const gx_dim *unit) {
    return gx_dim_add(net->algebra, gx_dim_affine(net->algebra, net->hidden, part, 0), unit);
}

static const gx_expr *earlier(const network *net, int64_t steps_back, const gx_dim *column) {
    const gx_dim *at[] = {net->steps->index[0],
                          gx_dim_affine(net->algebra, net->steps->index[1], 1, -steps_back),
                          column};
    return gx_expr_load(net->algebra, net->steps, at);
}

/* An entry of the step's direction in [directions, columns]; 0 if the input is left out. */
static const gx_expr *vector_entry(const network *net, size_t input, const gx_dim *column) {
    gx_prim *source = gx_lower_source(net->lowering, input);
    const gx_dim *at[] = {net->at[2], column};
    return source ? gx_expr_load(net->algebra, source, at)
                  : gx_expr_real(net->algebra, net->steps->type, 0);
}

static const gx_expr *from_input(const network *net, const gx_dim *column) {
    return gx_add(net->algebra,
                  gx_lower_load_along(net->lowering, net->projected, net->at, 3, column),
                  vector_entry(net, BIASES, column));
}

/* The weighted sum of `value` over `unit`, with its bias. */
static const gx_expr *weigh(const network *net, const gx_dim *column, gx_axis unit,
                            const gx_expr *value) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *at[] = {net->at[2], column, unit.index};
    const gx_expr *weight = gx_expr_load(algebra, net->state_weights, at);
    return gx_add(algebra,
                  gx_expr_reduce(algebra, GX_EXPR_ADD, unit, gx_mul(algebra, value, weight)),
                  vector_entry(net, BIASES, column_of(net, net->kind->gate_count, column)));
}

static const gx_expr *from_state(const network *net, const gx_dim *column) {
    gx_axis unit = gx_axis_new(net->algebra, net->hidden);
    return weigh(net, column, unit, earlier(net, 1, unit.index));
}

static const gx_expr *activate(const network *net, size_t which, const gx_expr *value) {
    gx_algebra *algebra = net->algebra;
    const gx_expr *first = gx_activate(algebra, &net->activations[0][which], value);
    if (net->direction != BIDIRECTIONAL)
        return first;
    return gx_expr_select(algebra,
                          gx_expr_index_less(algebra, net->at[2], gx_dim_constant(algebra, 1)),
                          first, gx_activate(algebra, &net->activations[1][which], value));
}

static const gx_expr *open_gate(const network *net, size_t activation, const gx_expr *value) {
    double clip = gx_node_float(net->lowering->node, "clip", 0);
    return activate(net, activation, clip > 0 ? gx_clamp(net->algebra, value, -clip, clip) : value);
}

static const gx_expr *plain_gate(const network *net, const gx_dim *column) {
    return gx_add(net->algebra, from_input(net, column), from_state(net, column));
}

static const gx_expr *rnn_state(const network *net, const gx_dim *column) {
    return open_gate(net, 0, earlier(net, 1, column));
}

enum {
    GRU_UPDATE,
    GRU_RESET,
    GRU_CANDIDATE
};

/* The candidate's entry is only the part that the reset gate may scale. */
static const gx_expr *gru_gate(const network *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_expr *recalled = from_state(net, column);
    const gx_dim *first_candidate = gx_dim_affine(algebra, net->hidden, GRU_CANDIDATE, 0);
    return gx_expr_select(algebra, gx_expr_index_less(algebra, column, first_candidate),
                          open_gate(net, 0, gx_add(algebra, from_input(net, column), recalled)),
                          recalled);
}

static const gx_expr *gru_state(const network *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *own = column_of(net, GRU_CANDIDATE, column);
    const gx_expr *recalled =
        gx_mul(algebra, earlier(net, 1, column_of(net, GRU_RESET, column)), earlier(net, 1, own));
    if (!gx_node_int(net->lowering->node, "linear_before_reset", 0)) {
        gx_axis unit = gx_axis_new(algebra, net->hidden);
        const gx_expr *reset = earlier(net, 1, column_of(net, GRU_RESET, unit.index));
        recalled = weigh(net, own, unit, gx_mul(algebra, reset, earlier(net, 2, unit.index)));
    }
    const gx_expr *candidate = open_gate(net, 1, gx_add(algebra, from_input(net, own), recalled));
    const gx_expr *update = earlier(net, 1, column_of(net, GRU_UPDATE, column));
    return gx_add(algebra, gx_mul(algebra, gx_affine(algebra, update, -1, 1), candidate),
                  gx_mul(algebra, update, earlier(net, 2, column)));
}

enum {
    LSTM_INPUT,
    LSTM_OUTPUT,
    LSTM_FORGET,
    LSTM_CANDIDATE
};

static const gx_expr *lstm_gate(const network *net, int64_t gate, const gx_dim *unit,
                                const gx_expr *cell) {
    const gx_dim *column = column_of(net, gate, unit);
    const gx_expr *sum = earlier(net, 1, column);
    if (gx_lower_source(net->lowering, PEEPHOLES))
        sum = gx_add(net->algebra, sum,
                     gx_mul(net->algebra, vector_entry(net, PEEPHOLES, column), cell));
    return open_gate(net, 0, sum);
}

static const gx_expr *lstm_state(const network *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *unit = gx_dim_mod(algebra, column, net->hidden);
    const gx_expr *old = earlier(net, 2, column_of(net, 1, unit));
    const gx_expr *input = lstm_gate(net, LSTM_INPUT, unit, old);
    const gx_expr *forget = gx_node_int(net->lowering->node, "input_forget", 0)
                                ? gx_affine(algebra, input, -1, 1)
                                : lstm_gate(net, LSTM_FORGET, unit, old);
    const gx_expr *candidate =
        open_gate(net, 1, earlier(net, 1, column_of(net, LSTM_CANDIDATE, unit)));
    const gx_expr *cell =
        gx_add(algebra, gx_mul(algebra, forget, old), gx_mul(algebra, input, candidate));
    const gx_expr *hidden =
        gx_mul(algebra, lstm_gate(net, LSTM_OUTPUT, unit, cell), activate(net, 2, cell));
    return gx_expr_select(algebra, gx_expr_index_less(algebra, column, net->hidden), hidden, cell);
}

static const cell_kind kinds[] = {
    {"RNN", 1, 1, 1, {"Tanh"}, plain_gate, rnn_state},
    {"GRU", 3, 1, 2, {"Sigmoid", "Tanh"}, gru_gate, gru_state},
    {"LSTM", 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}, plain_gate, lstm_state},
};

/* Each activation that takes a parameter takes the next in the list. */
static void take_parameter(const gx_node *node, const char *name, size_t *next, float *out) {
    const gx_attribute *list = gx_node_attribute(node, name, GX_ATTRIBUTE_FLOATS);
    if (list && *next < list->count)
        *out = list->floats[(*next)++];
}

static gx_status read_activations(const gx_inference *inference, network *net) {
    const gx_node *node = inference->node;
    const gx_attribute *names = gx_node_attribute(node, "activations", GX_ATTRIBUTE_STRINGS);
    size_t each = net->kind->activation_count;
    size_t count = each * (net->direction == BIDIRECTIONAL ? 2 : 1);
    if (names && names->count < count)
        return gx_rule_refuse(inference, "activations has %zu entries, but must have %zu",
                              names->count, count);
    size_t alphas = 0;
    size_t betas = 0;
    for (size_t entry = 0; entry < count; entry++) {
        gx_named_activation *own = &net->activations[entry / each][entry % each];
        GX_TRY(gx_rule_activation(
            inference, names ? names->strings[entry].bytes : net->kind->activations[entry % each],
            own));
        if (own->parameter_count > 0)
            take_parameter(node, "activation_alpha", &alphas, &own->alpha);
        if (own->parameter_count > 1)
            take_parameter(node, "activation_beta", &betas, &own->beta);
    }
    return GX_OK;
}

static gx_status read_network(const gx_inference *inference, network *out) {
    static const char *const directions[] = {"forward", "reverse", "bidirectional", NULL};
    gx_algebra *algebra = inference->algebra;
    *out = (network){kinds, .is_batch_first = gx_node_int(inference->node, "layout", 0) != 0};
    while (!strstr(inference->node->op_type, out->kind->name))
        out->kind++;
    GX_TRY(gx_rule_choice(inference, "direction", directions, &out->direction));
    GX_TRY(gx_rule_rank(inference, SEQUENCE, 3, 3));
    GX_TRY(gx_rule_rank(inference, STATE_WEIGHTS, 3, 3));
    out->directions = gx_dim_constant(algebra, out->direction == BIDIRECTIONAL ? 2 : 1);
    out->length = inference->inputs[SEQUENCE]->shape[out->is_batch_first ? 1 : 0];
    out->batch = inference->inputs[SEQUENCE]->shape[out->is_batch_first ? 0 : 1];
    int64_t hidden = gx_dim_pin(algebra, inference->inputs[STATE_WEIGHTS]->shape[2]);
    out->hidden = gx_dim_constant(algebra, hidden);
    GX_TRY(gx_rule_size_is(
        inference, "hidden_size",
        gx_dim_constant(algebra, gx_node_int(inference->node, "hidden_size", hidden)),
        out->hidden));
    return read_activations(inference, out);
}

static gx_status check_weights(const gx_inference *inference, const network *net) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *gates = gx_dim_affine(algebra, net->hidden, net->kind->gate_count, 0);
    const gx_dim *shape[] = {net->directions, gates, inference->inputs[SEQUENCE]->shape[2]};
    GX_TRY(gx_rule_one_type(inference, SEQUENCE, BIASES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_shape_is(inference, INPUT_WEIGHTS, 3, shape));
    shape[2] = net->hidden;
    GX_TRY(gx_rule_shape_is(inference, STATE_WEIGHTS, 3, shape));
    shape[1] = gx_dim_affine(algebra, gates, 2, 0);
    GX_TRY(gx_rule_shape_is(inference, BIASES, 2, shape));
    shape[1] = gx_dim_affine(algebra, net->hidden, 3, 0);
    GX_TRY(gx_rule_type_is(inference, PEEPHOLES, inference->inputs[SEQUENCE]->type));
    return gx_rule_shape_is(inference, PEEPHOLES, 2, shape);
}

gx_status gx_infer_recurrent(const gx_inference *inference) {
    gx_dtype type = inference->inputs[SEQUENCE]->type;
    network net;
    GX_TRY(read_network(inference, &net));
    GX_TRY(check_weights(inference, &net));
    GX_TRY(gx_rule_type_is(inference, LENGTHS, GX_I32));
    GX_TRY(gx_rule_shape_is(inference, LENGTHS, 1, &net.batch));
    const gx_dim *time_first[] = {net.length, net.directions, net.batch, net.hidden};
    const gx_dim *batch_first[] = {net.batch, net.length, net.directions, net.hidden};
    const gx_dim *batch_first_state[] = {net.batch, net.directions, net.hidden};
    const gx_dim *const *state = net.is_batch_first ? batch_first_state : time_first + 1;
    for (size_t part = 0; part < net.kind->state_count; part++) {
        GX_TRY(gx_rule_type_is(inference, INITIAL_STATE + part, type));
        GX_TRY(gx_rule_shape_is(inference, INITIAL_STATE + part, 3, state));
        gx_rule_output(inference, 1 + part, type, 3, state);
    }
    return gx_rule_output(inference, 0, type, 4, net.is_batch_first ? batch_first : time_first);
}

static gx_prim *check_lengths(const network *net) {
    gx_algebra *algebra = net->algebra;
    gx_prim *given = gx_lower_source(net->lowering, LENGTHS);
    if (!given)
        return NULL;
    gx_prim *map = gx_lower_map(net->lowering, GX_I32, 1, given->shape);
    const gx_expr *value = gx_expr_load(algebra, given, map->index);
    gx_data_index length =
        gx_lower_data_index(net->lowering, value, gx_dim_affine(algebra, net->length, 1, 1), false);
    length.site =
        gx_lower_site(net->lowering, "length", "does not fit a sequence of length", net->length);
    map->body = gx_lower_checked(net->lowering, &length, value);
    return map;
}

static const gx_dim *length_of(const network *net, const gx_dim *sample) {
    if (!net->lengths)
        return net->length;
    return gx_dim_from_data(net->algebra, gx_expr_load(net->algebra, net->lengths, &sample),
                            gx_dim_affine(net->algebra, net->length, 1, 1));
}

/* Turns a time into its place in a direction's order, or back. */
static const gx_dim *in_order(const network *net, const gx_dim *time, const gx_dim *sample,
                              const gx_dim *direction) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *is_reversed = gx_dim_affine(algebra, direction, 1, net->direction == REVERSE);
    const gx_dim *flip =
        gx_dim_add(algebra, length_of(net, sample), gx_dim_affine(algebra, time, -2, -1));
    return gx_dim_add(algebra, time, gx_dim_mul(algebra, is_reversed, flip));
}

static gx_prim *project_inputs(const network *net) {
    gx_lowering *lowering = net->lowering;
    gx_prim *weights = net->input_weights;
    gx_prim *sequence =
        gx_lower_move_axis(lowering, lowering->sources[SEQUENCE], net->is_batch_first, 0);
    const gx_dim *shape[] = {net->length, net->batch, net->directions, weights->shape[1]};
    gx_prim *product = gx_product_begin(lowering, gx_computing_type(weights->type), 4, shape);
    const gx_dim *feature = gx_product_depth(lowering, product, weights->shape[2]);
    gx_product_end(
        lowering, product, gx_lower_load_along(lowering, sequence, product->index, 2, feature),
        gx_lower_load_along(lowering, weights, product->index + 2, 2, feature), weights->type);
    return product;
}

/* `at` is the sample, the direction and the column. */
static const gx_expr *given_state(const network *net, const gx_dim *const *at) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *place[] = {at[!net->is_batch_first], at[net->is_batch_first],
                             gx_dim_mod(algebra, at[2], net->hidden)};
    const gx_expr *parts[2];
    for (size_t part = 0; part < GX_COUNT(parts); part++) {
        gx_prim *source = gx_lower_source(net->lowering, INITIAL_STATE + part);
        parts[part] = source ? gx_expr_load(algebra, source, place)
                             : gx_expr_real(algebra, net->projected->type, 0);
    }
    return gx_expr_select(algebra, gx_expr_index_less(algebra, at[2], net->hidden), parts[0],
                          parts[1]);
}

/* An LSTM that has every input would need a ninth buffer, which WebGPU does not promise, so its
 * hidden values and cells are joined beforehand. NULL for any other layer. */
static gx_prim *join_given_state(const network *net) {
    if (!net->lengths || !gx_lower_source(net->lowering, PEEPHOLES))
        return NULL;
    gx_prim *map = gx_lower_map(net->lowering, net->projected->type, 3, net->projected->shape + 1);
    map->body = given_state(net, map->index);
    return map;
}

/* Every step but the first. Past the end of a sample, nothing is computed or read again. */
static const gx_expr *later_step(network *net) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *column = net->steps->index[2];
    const gx_dim *two = gx_dim_constant(algebra, 2);
    const gx_dim *after_first = gx_dim_affine(algebra, net->steps->index[1], 1, -1);
    const gx_dim *turn = gx_dim_div(algebra, after_first, two);
    net->at[0] = in_order(net, turn, net->at[1], net->at[2]);

    const gx_expr *zero = gx_expr_real(algebra, net->steps->type, 0);
    const gx_dim *width = gx_dim_affine(algebra, net->hidden, (int64_t)net->kind->state_count, 0);
    const gx_expr *state = gx_expr_branch(algebra, gx_expr_index_less(algebra, column, width),
                                          net->kind->state(net, column), zero);
    const gx_expr *is_gates = gx_expr_index_less(algebra, gx_dim_mod(algebra, after_first, two),
                                                 gx_dim_constant(algebra, 1));
    const gx_expr *step = gx_expr_branch(algebra, is_gates, net->kind->gate(net, column), state);
    if (!net->lengths)
        return step;
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, turn, length_of(net, net->at[1])),
                          step, zero);
}

static void recur(network *net) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *shape[] = {gx_dim_mul(algebra, net->batch, net->directions),
                             gx_dim_affine(algebra, net->length, 2, 1), net->projected->shape[3]};
    gx_prim *joined = join_given_state(net);
    gx_prim *steps =
        gx_lower_prim(net->lowering, GX_PRIM_RECURRENCE, net->projected->type, 3, shape);
    net->steps = steps;
    gx_dim_unflatten(algebra, steps->index[0], net->projected->shape + 1, 2, net->at + 1);
    const gx_dim *first[] = {net->at[1], net->at[2], steps->index[2]};
    steps->body = joined ? gx_expr_load(algebra, joined, first) : given_state(net, first);
    if (!gx_dim_is(net->length, 0))
        steps->body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, steps->index[1], gx_dim_constant(algebra, 1)),
            steps->body, later_step(net));
}

/* A part of the state after `turns` turns, where `time` is within the sample, and else 0. `at` is
 * the direction, the sample and the hidden unit. */
static const gx_expr *read_state(const network *net, size_t part, const gx_dim *const *at,
                                 const gx_dim *time, const gx_dim *turns) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *row = gx_dim_add(algebra, gx_dim_mul(algebra, at[1], net->directions), at[0]);
    const gx_dim *place[] = {row, gx_dim_affine(algebra, turns, 2, 0),
                             column_of(net, (int64_t)part, at[2])};
    const gx_expr *state = gx_expr_load(algebra, net->steps, place);
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, time, length_of(net, at[1])), state,
                          gx_like(algebra, state, 0));
}

gx_status gx_lower_recurrent(gx_lowering *lowering, const gx_inference *inference,
                             gx_prim *input_weights, gx_prim *state_weights) {
    gx_algebra *algebra = lowering->algebra;
    network net;
    GX_TRY(read_network(inference, &net));
    net.input_weights = input_weights;
    net.state_weights = state_weights;
    net.lowering = lowering;
    net.algebra = algebra;
    net.lengths = check_lengths(&net);
    net.projected = project_inputs(&net);
    recur(&net);

    gx_dtype type = lowering->outputs[0].type;
    const gx_dim *shape[] = {net.length, net.directions, net.batch, net.hidden};
    gx_prim *all = gx_lower_map(lowering, type, 4, shape);
    const gx_dim *turn = in_order(&net, all->index[0], all->index[2], all->index[1]);
    all->body =
        read_state(&net, 0, all->index + 1, all->index[0], gx_dim_affine(algebra, turn, 1, 1));
    gx_lower_optional(lowering, 0,
                      gx_lower_move_axis(lowering, all, 2, net.is_batch_first ? 0 : 2));
    for (size_t part = 0; part < net.kind->state_count; part++) {
        gx_prim *last = gx_lower_map(lowering, type, 3, shape + 1);
        last->body = read_state(&net, part, last->index, gx_dim_constant(algebra, 0),
                                length_of(&net, last->index[1]));
        gx_lower_optional(lowering, 1 + part,
                          gx_lower_move_axis(lowering, last, 1, net.is_batch_first ? 0 : 1));
    }
    return GX_OK;
}

static gx_status lower_recurrent(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    return gx_lower_recurrent(lowering, &inference, lowering->sources[INPUT_WEIGHTS],
                              lowering->sources[STATE_WEIGHTS]);
}

static const gx_op ops[] = {
    {"RNN", 1, {3, 6}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
    {"GRU", 1, {3, 6}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
    {"LSTM", 1, {3, 8}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
};

const gx_op_family gx_ops_recurrent = {"", ops, GX_COUNT(ops)};
