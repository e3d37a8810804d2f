#include "ir/ops/cells.h"

#include <string.h>

const gx_dim *gx_rnn_column(const gx_rnn *net, int64_t part, const gx_dim *unit) {
    return gx_dim_add(net->algebra, gx_dim_affine(net->algebra, net->hidden, part, 0), unit);
}

static const gx_expr *earlier(const gx_rnn *net, int64_t steps_back, const gx_dim *column) {
    const gx_dim *at[] = {net->steps->index[0],
                          gx_dim_affine(net->algebra, net->steps->index[1], 1, -steps_back),
                          column};
    return gx_expr_load(net->algebra, net->steps, at);
}

/* What the next state is made from. */
static const gx_expr *gate_at(const gx_rnn *net, const gx_dim *column) {
    return net->is_fused ? net->kind->gate(net, column) : earlier(net, 1, column);
}

static const gx_expr *old_state(const gx_rnn *net, const gx_dim *column) {
    return earlier(net, net->is_fused ? 1 : 2, column);
}

/* An entry of the step's direction in [directions, columns]; 0 if the input is left out. */
static const gx_expr *vector_entry(const gx_rnn *net, size_t input, const gx_dim *column) {
    gx_prim *source = gx_lower_source(net->lowering, input);
    const gx_dim *at[] = {net->at[2], column};
    return source ? gx_expr_load(net->algebra, source, at)
                  : gx_expr_real(net->algebra, net->steps->type, 0);
}

static const gx_expr *from_input(const gx_rnn *net, const gx_dim *column) {
    return gx_add(net->algebra,
                  gx_lower_load_along(net->lowering, net->projected, net->at, 3, column),
                  vector_entry(net, GX_RNN_BIASES, column));
}

/* The weighted sum of `value` over `unit`, with its bias. */
static const gx_expr *weigh(const gx_rnn *net, const gx_dim *column, gx_axis unit,
                            const gx_expr *value) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *at[] = {net->at[2], column, unit.index};
    const gx_expr *weight = gx_expr_load(algebra, net->state_weights, at);
    return gx_add(
        algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, unit, gx_mul(algebra, value, weight)),
        vector_entry(net, GX_RNN_BIASES, gx_rnn_column(net, net->kind->gate_count, column)));
}

static const gx_expr *from_state(const gx_rnn *net, const gx_dim *column) {
    gx_axis unit = gx_axis_new(net->algebra, net->hidden);
    return weigh(net, column, unit, earlier(net, 1, unit.index));
}

static const gx_expr *activate(const gx_rnn *net, size_t which, const gx_expr *value) {
    gx_algebra *algebra = net->algebra;
    const gx_expr *first = gx_activate(algebra, &net->activations[0][which], value);
    if (net->direction != GX_RNN_BIDIRECTIONAL)
        return first;
    return gx_expr_select(algebra,
                          gx_expr_index_less(algebra, net->at[2], gx_dim_constant(algebra, 1)),
                          first, gx_activate(algebra, &net->activations[1][which], value));
}

static const gx_expr *open_gate(const gx_rnn *net, size_t activation, const gx_expr *value) {
    double clip = gx_node_float(net->lowering->node, "clip", 0);
    return activate(net, activation, clip > 0 ? gx_clamp(net->algebra, value, -clip, clip) : value);
}

static const gx_expr *plain_gate(const gx_rnn *net, const gx_dim *column) {
    return gx_add(net->algebra, from_input(net, column), from_state(net, column));
}

static const gx_expr *rnn_state(const gx_rnn *net, const gx_dim *column) {
    return open_gate(net, 0, gate_at(net, column));
}

enum {
    GRU_UPDATE,
    GRU_RESET,
    GRU_CANDIDATE
};

/* The candidate's entry is only the part that the reset gate may scale. */
static const gx_expr *gru_gate(const gx_rnn *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_expr *recalled = from_state(net, column);
    const gx_dim *first_candidate = gx_dim_affine(algebra, net->hidden, GRU_CANDIDATE, 0);
    return gx_expr_select(algebra, gx_expr_index_less(algebra, column, first_candidate),
                          open_gate(net, 0, gx_add(algebra, from_input(net, column), recalled)),
                          recalled);
}

static bool resets_before_weights(const gx_rnn *net) {
    return net->kind->gate == gru_gate &&
           !gx_node_int(net->lowering->node, "linear_before_reset", 0);
}

static const gx_expr *gru_blend(const gx_rnn *net, const gx_dim *unit, const gx_expr *recalled,
                                const gx_expr *update, const gx_expr *old) {
    gx_algebra *algebra = net->algebra;
    const gx_expr *given = from_input(net, gx_rnn_column(net, GRU_CANDIDATE, unit));
    const gx_expr *candidate = open_gate(net, 1, gx_add(algebra, given, recalled));
    return gx_add(algebra, gx_mul(algebra, gx_affine(algebra, update, -1, 1), candidate),
                  gx_mul(algebra, update, old));
}

static const gx_expr *gru_state(const gx_rnn *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *own = gx_rnn_column(net, GRU_CANDIDATE, column);
    const gx_expr *recalled =
        gx_mul(algebra, gate_at(net, gx_rnn_column(net, GRU_RESET, column)), gate_at(net, own));
    if (resets_before_weights(net)) {
        gx_axis unit = gx_axis_new(algebra, net->hidden);
        const gx_expr *reset = gate_at(net, gx_rnn_column(net, GRU_RESET, unit.index));
        recalled = weigh(net, own, unit, gx_mul(algebra, reset, old_state(net, unit.index)));
    }
    return gru_blend(net, column, recalled, gate_at(net, gx_rnn_column(net, GRU_UPDATE, column)),
                     old_state(net, column));
}

/* Fused, a GRU that resets before its weights still has two steps for each time, since each sum is
 * of state 0. The first leaves there the hidden values as reset, and then those and the update gate
 * as they are. */
static const gx_expr *gru_half_step(const gx_rnn *net, const gx_expr *is_first) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *column = net->steps->index[2];
    const gx_dim *unit = gx_dim_mod(algebra, column, net->hidden);
    const gx_expr *old = old_state(net, unit);
    const gx_expr *kept = gx_expr_select(
        algebra, gx_expr_index_less(algebra, column, gx_dim_affine(algebra, net->hidden, 2, 0)),
        old, gate_at(net, gx_rnn_column(net, GRU_UPDATE, unit)));
    const gx_expr *first = gx_expr_select(
        algebra, gx_expr_index_less(algebra, column, net->hidden),
        gx_mul(algebra, gate_at(net, gx_rnn_column(net, GRU_RESET, unit)), old), kept);
    const gx_expr *second = gru_blend(
        net, unit, from_state(net, gx_rnn_column(net, GRU_CANDIDATE, unit)),
        old_state(net, gx_rnn_column(net, 2, unit)), old_state(net, gx_rnn_column(net, 1, unit)));
    return gx_expr_select(algebra, is_first, first, second);
}

enum {
    LSTM_INPUT,
    LSTM_OUTPUT,
    LSTM_FORGET,
    LSTM_CANDIDATE
};

static const gx_expr *lstm_gate(const gx_rnn *net, int64_t gate, const gx_dim *unit,
                                const gx_expr *cell) {
    const gx_dim *column = gx_rnn_column(net, gate, unit);
    const gx_expr *sum = gate_at(net, column);
    if (gx_lower_source(net->lowering, GX_RNN_PEEPHOLES))
        sum = gx_add(net->algebra, sum,
                     gx_mul(net->algebra, vector_entry(net, GX_RNN_PEEPHOLES, column), cell));
    return open_gate(net, 0, sum);
}

static const gx_expr *lstm_state(const gx_rnn *net, const gx_dim *column) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *unit = gx_dim_mod(algebra, column, net->hidden);
    const gx_expr *old = old_state(net, gx_rnn_column(net, 1, unit));
    const gx_expr *input = lstm_gate(net, LSTM_INPUT, unit, old);
    const gx_expr *forget = gx_node_int(net->lowering->node, "input_forget", 0)
                                ? gx_affine(algebra, input, -1, 1)
                                : lstm_gate(net, LSTM_FORGET, unit, old);
    const gx_expr *candidate =
        open_gate(net, 1, gate_at(net, gx_rnn_column(net, LSTM_CANDIDATE, unit)));
    const gx_expr *cell =
        gx_add(algebra, gx_mul(algebra, forget, old), gx_mul(algebra, input, candidate));
    const gx_expr *hidden =
        gx_mul(algebra, lstm_gate(net, LSTM_OUTPUT, unit, cell), activate(net, 2, cell));
    return gx_expr_select(algebra, gx_expr_index_less(algebra, column, net->hidden), hidden, cell);
}

static const gx_rnn_kind kinds[] = {
    {"RNN", 1, 1, 1, {"Tanh"}, plain_gate, rnn_state},
    {"GRU", 3, 1, 2, {"Sigmoid", "Tanh"}, gru_gate, gru_state},
    {"LSTM", 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}, plain_gate, lstm_state},
};

const gx_rnn_kind *gx_rnn_kind_of(const gx_node *node) {
    const gx_rnn_kind *kind = kinds;
    while (!strstr(node->op_type, kind->name))
        kind++;
    return kind;
}

int64_t gx_rnn_turn_steps(const gx_rnn *net) {
    return net->is_fused && !resets_before_weights(net) ? 1 : 2;
}

const gx_dim *gx_rnn_width(const gx_rnn *net) {
    int64_t parts = resets_before_weights(net) ? 3 : (int64_t)net->kind->state_count;
    return gx_dim_affine(net->algebra, net->hidden, net->is_fused ? parts : net->kind->gate_count,
                         0);
}

const gx_expr *gx_rnn_step(const gx_rnn *net) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *column = net->steps->index[2];
    if (gx_rnn_turn_steps(net) == 1)
        return net->kind->state(net, column);
    const gx_dim *after_first = gx_dim_affine(algebra, net->steps->index[1], 1, -1);
    const gx_expr *is_first =
        gx_expr_index_less(algebra, gx_dim_mod(algebra, after_first, gx_dim_constant(algebra, 2)),
                           gx_dim_constant(algebra, 1));
    if (net->is_fused)
        return gru_half_step(net, is_first);
    const gx_dim *width = gx_dim_affine(algebra, net->hidden, (int64_t)net->kind->state_count, 0);
    const gx_expr *state =
        gx_expr_branch(algebra, gx_expr_index_less(algebra, column, width),
                       net->kind->state(net, column), gx_expr_real(algebra, net->steps->type, 0));
    return gx_expr_branch(algebra, is_first, net->kind->gate(net, column), state);
}
