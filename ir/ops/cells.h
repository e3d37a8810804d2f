/* The cells of RNN, GRU and LSTM, as steps of a recurrence whose rows are [sample, direction].
 *
 * Its even steps hold the state: the hidden values and, for an LSTM, the cells after them. Each odd
 * step holds the gates that lead from one state to the next, so that each of their long sums is
 * computed once. A backend with a kernel for a gx_prim_layer sees to that itself, and for it the
 * steps are *fused*: they hold only states. */
#ifndef GX_IR_OPS_CELLS_H
#define GX_IR_OPS_CELLS_H

#include "ir/ops/named_activation.h"

/* The node's inputs. */
enum {
    GX_RNN_SEQUENCE,
    GX_RNN_INPUT_WEIGHTS,
    GX_RNN_STATE_WEIGHTS,
    GX_RNN_BIASES,
    GX_RNN_LENGTHS,
    GX_RNN_INITIAL_STATE, /* and for an LSTM the cells after it */
    GX_RNN_PEEPHOLES = GX_RNN_INITIAL_STATE + 2
};

enum {
    GX_RNN_FORWARD,
    GX_RNN_REVERSE,
    GX_RNN_BIDIRECTIONAL
};

#define GX_RNN_MOST_ACTIVATIONS 3

typedef struct gx_rnn gx_rnn;

typedef struct gx_rnn_kind {
    const char *name;
    int64_t gate_count;
    size_t state_count;
    size_t activation_count;
    const char *activations[GX_RNN_MOST_ACTIVATIONS];
    const gx_expr *(*gate)(const gx_rnn *net, const gx_dim *column);
    const gx_expr *(*state)(const gx_rnn *net, const gx_dim *column);
} gx_rnn_kind;

struct gx_rnn {
    const gx_rnn_kind *kind;
    size_t direction;
    bool is_batch_first;
    const gx_dim *directions;
    const gx_dim *batch;
    const gx_dim *length;
    const gx_dim *hidden;
    gx_named_activation activations[2][GX_RNN_MOST_ACTIVATIONS];

    /* The rest is for the lowering. */
    gx_lowering *lowering;
    gx_algebra *algebra;
    gx_prim *input_weights;
    gx_prim *state_weights;
    gx_prim *lengths;   /* checked; NULL if every sample is whole */
    gx_prim *projected; /* [time, batch, direction, gates] */
    bool is_fused;
    gx_prim *steps;
    const gx_dim *at[3]; /* the time, sample and direction of a step */
};

const gx_rnn_kind *gx_rnn_kind_of(const gx_node *node);

/* The steps from one time to the next, and the columns of each. */
int64_t gx_rnn_turn_steps(const gx_rnn *net);
const gx_dim *gx_rnn_width(const gx_rnn *net);

/* Where part `part` of the gates or of the state has the entry for a hidden unit. */
const gx_dim *gx_rnn_column(const gx_rnn *net, int64_t part, const gx_dim *unit);

/* The element of `steps` at its own variables, for any step but the first. */
const gx_expr *gx_rnn_step(const gx_rnn *net);

#endif
