/* RNN, GRU and LSTM: one matmul for all the inputs, and then a recurrence: see cells.h. */
#include "ir/ops/recurrent.h"
#include "ir/ops/cells.h"
#include "ir/ops/families.h"
#include "ir/ops/product.h"
#include "ir/ops/statistics.h"

/* Each activation that takes a parameter takes the next in the list. */
static void take_parameter(const gx_node *node, const char *name, size_t *next, float *out) {
    const gx_attribute *list = gx_node_attribute(node, name, GX_ATTRIBUTE_FLOATS);
    if (list && *next < list->count)
        *out = list->floats[(*next)++];
}

static gx_status read_activations(const gx_inference *inference, gx_rnn *net) {
    const gx_node *node = inference->node;
    const gx_attribute *names = gx_node_attribute(node, "activations", GX_ATTRIBUTE_STRINGS);
    size_t each = net->kind->activation_count;
    size_t count = each * (net->direction == GX_RNN_BIDIRECTIONAL ? 2 : 1);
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

static gx_status read_network(const gx_inference *inference, gx_rnn *out) {
    static const char *const directions[] = {"forward", "reverse", "bidirectional", NULL};
    gx_algebra *algebra = inference->algebra;
    *out = (gx_rnn){gx_rnn_kind_of(inference->node),
                    .is_batch_first = gx_node_int(inference->node, "layout", 0) != 0};
    GX_TRY(gx_rule_choice(inference, "direction", directions, &out->direction));
    GX_TRY(gx_rule_rank(inference, GX_RNN_SEQUENCE, 3, 3));
    GX_TRY(gx_rule_rank(inference, GX_RNN_STATE_WEIGHTS, 3, 3));
    out->directions = gx_dim_constant(algebra, out->direction == GX_RNN_BIDIRECTIONAL ? 2 : 1);
    out->length = inference->inputs[GX_RNN_SEQUENCE]->shape[out->is_batch_first ? 1 : 0];
    out->batch = inference->inputs[GX_RNN_SEQUENCE]->shape[out->is_batch_first ? 0 : 1];
    int64_t hidden = gx_dim_pin(algebra, inference->inputs[GX_RNN_STATE_WEIGHTS]->shape[2]);
    out->hidden = gx_dim_constant(algebra, hidden);
    GX_TRY(gx_rule_size_is(
        inference, "hidden_size",
        gx_dim_constant(algebra, gx_node_int(inference->node, "hidden_size", hidden)),
        out->hidden));
    return read_activations(inference, out);
}

static gx_status check_weights(const gx_inference *inference, const gx_rnn *net) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *gates = gx_dim_affine(algebra, net->hidden, net->kind->gate_count, 0);
    const gx_dim *shape[] = {net->directions, gates, inference->inputs[GX_RNN_SEQUENCE]->shape[2]};
    GX_TRY(gx_rule_one_type(inference, GX_RNN_SEQUENCE, GX_RNN_BIASES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_shape_is(inference, GX_RNN_INPUT_WEIGHTS, 3, shape));
    shape[2] = net->hidden;
    GX_TRY(gx_rule_shape_is(inference, GX_RNN_STATE_WEIGHTS, 3, shape));
    shape[1] = gx_dim_affine(algebra, gates, 2, 0);
    GX_TRY(gx_rule_shape_is(inference, GX_RNN_BIASES, 2, shape));
    shape[1] = gx_dim_affine(algebra, net->hidden, 3, 0);
    GX_TRY(gx_rule_type_is(inference, GX_RNN_PEEPHOLES, inference->inputs[GX_RNN_SEQUENCE]->type));
    return gx_rule_shape_is(inference, GX_RNN_PEEPHOLES, 2, shape);
}

gx_status gx_infer_recurrent(const gx_inference *inference) {
    gx_dtype type = inference->inputs[GX_RNN_SEQUENCE]->type;
    gx_rnn net;
    GX_TRY(read_network(inference, &net));
    GX_TRY(check_weights(inference, &net));
    GX_TRY(gx_rule_type_is(inference, GX_RNN_LENGTHS, GX_I32));
    GX_TRY(gx_rule_shape_is(inference, GX_RNN_LENGTHS, 1, &net.batch));
    const gx_dim *time_first[] = {net.length, net.directions, net.batch, net.hidden};
    const gx_dim *batch_first[] = {net.batch, net.length, net.directions, net.hidden};
    const gx_dim *batch_first_state[] = {net.batch, net.directions, net.hidden};
    const gx_dim *const *state = net.is_batch_first ? batch_first_state : time_first + 1;
    for (size_t part = 0; part < net.kind->state_count; part++) {
        GX_TRY(gx_rule_type_is(inference, GX_RNN_INITIAL_STATE + part, type));
        GX_TRY(gx_rule_shape_is(inference, GX_RNN_INITIAL_STATE + part, 3, state));
        gx_rule_output(inference, 1 + part, type, 3, state);
    }
    return gx_rule_output(inference, 0, type, 4, net.is_batch_first ? batch_first : time_first);
}

static gx_prim *check_lengths(const gx_rnn *net) {
    gx_algebra *algebra = net->algebra;
    gx_prim *given = gx_lower_source(net->lowering, GX_RNN_LENGTHS);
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

static const gx_dim *length_of(const gx_rnn *net, const gx_dim *sample) {
    if (!net->lengths)
        return net->length;
    return gx_dim_from_data(net->algebra, gx_expr_load(net->algebra, net->lengths, &sample),
                            gx_dim_affine(net->algebra, net->length, 1, 1));
}

/* Turns a time into its place in a direction's order, or back. */
static const gx_dim *in_order(const gx_rnn *net, const gx_dim *time, const gx_dim *sample,
                              const gx_dim *direction) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *is_reversed =
        gx_dim_affine(algebra, direction, 1, net->direction == GX_RNN_REVERSE);
    const gx_dim *flip =
        gx_dim_add(algebra, length_of(net, sample), gx_dim_affine(algebra, time, -2, -1));
    return gx_dim_add(algebra, time, gx_dim_mul(algebra, is_reversed, flip));
}

static gx_prim *project_inputs(const gx_rnn *net) {
    gx_lowering *lowering = net->lowering;
    gx_prim *weights = net->input_weights;
    gx_prim *sequence =
        gx_lower_move_axis(lowering, lowering->sources[GX_RNN_SEQUENCE], net->is_batch_first, 0);
    const gx_dim *shape[] = {net->length, net->batch, net->directions, weights->shape[1]};
    gx_prim *product = gx_product_begin(lowering, gx_computing_type(weights->type), 4, shape);
    const gx_dim *feature = gx_product_depth(lowering, product, weights->shape[2]);
    gx_product_end(
        lowering, product, gx_lower_load_along(lowering, sequence, product->index, 2, feature),
        gx_lower_load_along(lowering, weights, product->index + 2, 2, feature), weights->type);
    return product;
}

/* `at` is the sample, the direction and the column. */
static const gx_expr *given_state(const gx_rnn *net, const gx_dim *const *at) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *place[] = {at[!net->is_batch_first], at[net->is_batch_first],
                             gx_dim_mod(algebra, at[2], net->hidden)};
    const gx_expr *parts[2];
    for (size_t part = 0; part < GX_COUNT(parts); part++) {
        gx_prim *source = gx_lower_source(net->lowering, GX_RNN_INITIAL_STATE + part);
        parts[part] = source ? gx_expr_load(algebra, source, place)
                             : gx_expr_real(algebra, net->projected->type, 0);
    }
    return gx_expr_select(algebra, gx_expr_index_less(algebra, at[2], net->hidden), parts[0],
                          parts[1]);
}

/* An LSTM that has every input would need a ninth buffer, which WebGPU does not promise, so its
 * hidden values and cells are joined beforehand. NULL for any other layer. */
static gx_prim *join_given_state(const gx_rnn *net) {
    if (!net->lengths || !gx_lower_source(net->lowering, GX_RNN_PEEPHOLES))
        return NULL;
    gx_prim *map = gx_lower_map(net->lowering, net->projected->type, 3, net->projected->shape + 1);
    map->body = given_state(net, map->index);
    return map;
}

/* Every step but the first. Past the end of a sample, nothing is read again. Fused steps go on
 * there all the same, so that their reads can be made early. */
static const gx_expr *later_step(gx_rnn *net) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *turn = gx_dim_div(algebra, gx_dim_affine(algebra, net->steps->index[1], 1, -1),
                                    gx_dim_constant(algebra, gx_rnn_turn_steps(net)));
    net->at[0] = in_order(net, turn, net->at[1], net->at[2]);
    if (net->lengths && net->is_fused)
        net->at[0] = gx_dim_max(algebra, net->at[0], gx_dim_constant(algebra, 0));
    const gx_expr *step = gx_rnn_step(net);
    if (!net->lengths || net->is_fused)
        return step;
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, turn, length_of(net, net->at[1])),
                          step, gx_like(algebra, step, 0));
}

static const gx_prim_layer *describe_layer(const gx_rnn *net) {
    gx_dtype type = net->state_weights->type;
    const gx_prim_layer layer = {net->directions->constant, net->hidden->constant,
                                 type == GX_F16 || type == GX_BF16 ? type : GX_F32};
    return gx_arena_copy(gx_algebra_arena(net->algebra), &layer, 1, sizeof layer);
}

static void recur(gx_rnn *net) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *shape[] = {gx_dim_mul(algebra, net->batch, net->directions),
                             gx_dim_affine(algebra, net->length, gx_rnn_turn_steps(net), 1),
                             gx_rnn_width(net)};
    gx_prim *joined = join_given_state(net);
    gx_prim *steps =
        gx_lower_prim(net->lowering, GX_PRIM_RECURRENCE, net->projected->type, 3, shape);
    net->steps = steps;
    steps->layer = net->is_fused ? describe_layer(net) : NULL;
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
static const gx_expr *read_state(const gx_rnn *net, size_t part, const gx_dim *const *at,
                                 const gx_dim *time, const gx_dim *turns) {
    gx_algebra *algebra = net->algebra;
    const gx_dim *row = gx_dim_add(algebra, gx_dim_mul(algebra, at[1], net->directions), at[0]);
    const gx_dim *place[] = {row, gx_dim_affine(algebra, turns, gx_rnn_turn_steps(net), 0),
                             gx_rnn_column(net, (int64_t)part, at[2])};
    const gx_expr *state = gx_expr_load(algebra, net->steps, place);
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, time, length_of(net, at[1])), state,
                          gx_like(algebra, state, 0));
}

gx_status gx_lower_recurrent(gx_lowering *lowering, const gx_inference *inference,
                             gx_prim *input_weights, gx_prim *state_weights) {
    gx_algebra *algebra = lowering->algebra;
    gx_rnn net;
    GX_TRY(read_network(inference, &net));
    net.input_weights = input_weights;
    net.state_weights = state_weights;
    net.lowering = lowering;
    net.algebra = algebra;
    net.lengths = check_lengths(&net);
    net.projected = project_inputs(&net);
    net.is_fused = net.projected->type == GX_F32 && net.hidden->constant > 1 &&
                   net.hidden->constant <= lowering->widest_layer;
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
    return gx_lower_recurrent(lowering, &inference, lowering->sources[GX_RNN_INPUT_WEIGHTS],
                              lowering->sources[GX_RNN_STATE_WEIGHTS]);
}

static const gx_op ops[] = {
    {"RNN", 1, {3, 6}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
    {"GRU", 1, {3, 6}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
    {"LSTM", 1, {3, 8}, 0, gx_infer_recurrent, lower_recurrent, GX_OP_ANY_OUTPUT},
};

const gx_op_family gx_ops_recurrent = {"", ops, GX_COUNT(ops)};
