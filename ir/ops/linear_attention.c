/* LinearAttention and CausalConvWithState: layers that carry a state of fixed size. */
#include "ir/ops/families.h"
#include "ir/ops/heads.h"
#include "ir/ops/statistics.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    PAST_STATE,
    DECAY,
    RATE
};

enum {
    PRESENT_STATE = 1,
    ALL_STATES
};

/* Several heads of queries may share a state, or with `v_num_heads` several states one head of
 * queries and keys. Each head of values has a state. */
static gx_status read_heads(const gx_inference *inference, gx_shape *heads) {
    bool has_own_count = gx_node_int(inference->node, "v_num_heads", 0) != 0;
    const char *const names[] = {"q_num_heads", "kv_num_heads",
                                 has_own_count ? "v_num_heads" : "kv_num_heads"};
    for (size_t input = QUERIES; input <= VALUES; input++) {
        GX_TRY(gx_rule_rank(inference, input, 3, 3));
        GX_TRY(gx_rule_heads(inference, input, names[input], &heads[input]));
    }
    GX_TRY(gx_rule_size_is(inference, "the number of keys", heads[KEYS].dims[GX_TOKEN],
                           heads[QUERIES].dims[GX_TOKEN]));
    gx_shape values = heads[VALUES];
    values.dims[GX_HEAD] = heads[KEYS].dims[GX_HEAD];
    if (has_own_count && (heads[QUERIES].dims[GX_HEAD] != values.dims[GX_HEAD] ||
                          !gx_dim_multiple_of(inference->algebra, heads[VALUES].dims[GX_HEAD],
                                              values.dims[GX_HEAD]->constant)))
        return gx_rule_refuse(
            inference, "v_num_heads must be a multiple of q_num_heads, and that be kv_num_heads");
    return gx_rule_attention(inference, &heads[QUERIES], &heads[KEYS], &values);
}

/* The keys as the states see them: with a head for each. */
static gx_shape keys_by_state(const gx_shape *heads) {
    gx_shape keys = heads[KEYS];
    keys.dims[GX_HEAD] = heads[VALUES].dims[GX_HEAD];
    return keys;
}

static gx_shape output_heads(gx_algebra *algebra, const gx_shape *heads) {
    gx_shape shape = heads[VALUES];
    shape.dims[GX_HEAD] = gx_dim_max(algebra, shape.dims[GX_HEAD], heads[QUERIES].dims[GX_HEAD]);
    return shape;
}

/* A gate has a value for each token and head, or else `other_width` values for each token. */
static gx_status check_gate(const gx_inference *inference, size_t input, bool is_needed,
                            const gx_shape *keys, const gx_dim *other_width) {
    const gx_fact *gate = gx_rule_input(inference, input);
    if (is_needed != (gate != NULL))
        return gx_rule_refuse(inference, "this update_rule %s the input %s",
                              is_needed ? "needs" : "does not take",
                              input == DECAY ? "decay" : "beta");
    GX_TRY(gx_rule_type_is(inference, input, inference->inputs[QUERIES]->type));
    GX_TRY(gx_rule_rank(inference, input, 3, 3));
    const gx_dim *shape[] = {keys->dims[GX_BATCH], keys->dims[GX_TOKEN], keys->dims[GX_HEAD]};
    if (gate && gx_dim_equal(inference->algebra, gate->shape[2], other_width))
        shape[2] = other_width;
    return gx_rule_shape_is(inference, input, 3, shape);
}

static gx_status infer_linear(const gx_inference *inference) {
    enum {
        NOT_GATED = 1,
        NOT_DELTA = 2
    };
    static const char *const rules[] = {"gated_delta", "delta", "gated", "linear", NULL};
    gx_algebra *algebra = inference->algebra;
    gx_dtype type = inference->inputs[QUERIES]->type;
    const gx_fact *past = gx_rule_input(inference, PAST_STATE);
    gx_shape heads[VALUES + 1];
    size_t rule = 0;
    GX_TRY(gx_rule_choice(inference, "update_rule", rules, &rule));
    GX_TRY(gx_rule_one_type(inference, QUERIES, VALUES, GX_TYPES_FLOAT));
    GX_TRY(read_heads(inference, heads));
    gx_shape keys = keys_by_state(heads);
    GX_TRY(check_gate(inference, DECAY, !(rule & NOT_GATED), &keys,
                      gx_dim_mul(algebra, keys.dims[GX_HEAD], keys.dims[GX_CHANNEL])));
    GX_TRY(check_gate(inference, RATE, !(rule & NOT_DELTA), &keys, gx_dim_constant(algebra, 1)));

    gx_shape state = heads[VALUES];
    state.dims[GX_TOKEN] = heads[KEYS].dims[GX_CHANNEL];
    GX_TRY(gx_rule_type(inference, PAST_STATE, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_shape_is(inference, PAST_STATE, state.rank, state.dims));
    gx_dtype state_type = past ? past->type : type;
    gx_rule_output(inference, PRESENT_STATE, state_type, state.rank, state.dims);
    gx_shape states = {2, {keys.dims[GX_BATCH], keys.dims[GX_TOKEN]}};
    GX_TRY(gx_rule_append(inference, &states, state.rank - 1, state.dims + 1));
    gx_rule_output(inference, ALL_STATES, state_type, states.rank, states.dims);
    gx_shape output = output_heads(algebra, heads);
    return gx_rule_heads_output(inference, type, &output, state.dims[GX_CHANNEL]);
}

/* Each column of a head's state evolves alone, so it is a row of the recurrence. Step 0 is the
 * past state, and step t + 1 follows token t. */
typedef struct evolution {
    gx_lowering *lowering;
    gx_prim *inputs[RATE + 1]; /* by heads */
    gx_prim *states;
    const gx_dim *row_shape[3];      /* batch, heads and channels of values */
    const gx_dim *at[GX_HEADS_RANK]; /* of the step's value */
} evolution;

/* Which of `shared` heads serves `head` of `count`. */
static const gx_dim *shared_head(gx_algebra *algebra, const gx_dim *head, const gx_dim *count,
                                 const gx_dim *shared) {
    return gx_dim_div(algebra, head, gx_dim_div(algebra, count, shared));
}

static const gx_expr *load_input(const evolution *run, size_t input, const gx_dim *channel) {
    const gx_dim *head = shared_head(run->lowering->algebra, run->at[GX_HEAD],
                                     run->row_shape[GX_HEAD], run->inputs[input]->shape[GX_HEAD]);
    const gx_dim *at[] = {run->at[GX_BATCH], head, run->at[GX_TOKEN], channel};
    return gx_lower_load_broadcast(run->lowering, run->inputs[input], GX_HEADS_RANK, at);
}

static const gx_expr *decayed_state(const evolution *run, const gx_dim *channel) {
    gx_algebra *algebra = run->lowering->algebra;
    const gx_dim *at[] = {run->states->index[0], run->at[GX_TOKEN], channel};
    const gx_expr *state = gx_expr_load(algebra, run->states, at);
    if (!run->inputs[DECAY])
        return state;
    return gx_mul(algebra, state, gx_exp(algebra, load_input(run, DECAY, channel)));
}

static const gx_expr *next_state(const evolution *run) {
    gx_algebra *algebra = run->lowering->algebra;
    const gx_dim *channel = run->states->index[2];
    const gx_expr *written = load_input(run, VALUES, run->at[GX_CHANNEL]);
    if (run->inputs[RATE]) {
        gx_axis other = gx_axis_new(algebra, run->states->shape[2]);
        const gx_expr *recalled = gx_expr_reduce(
            algebra, GX_EXPR_ADD, other,
            gx_mul(algebra, decayed_state(run, other.index), load_input(run, KEYS, other.index)));
        written = gx_mul(algebra, load_input(run, RATE, NULL), gx_sub(algebra, written, recalled));
    }
    return gx_add(algebra, decayed_state(run, channel),
                  gx_mul(algebra, load_input(run, KEYS, channel), written));
}

static void evolve(evolution *run, const gx_shape *heads) {
    gx_lowering *lowering = run->lowering;
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {gx_dim_product(algebra, run->row_shape, 3),
                             gx_dim_affine(algebra, heads[KEYS].dims[GX_TOKEN], 1, 1),
                             heads[KEYS].dims[GX_CHANNEL]};
    gx_dtype type = gx_computing_type(lowering->outputs[0].type);
    gx_prim *states = run->states = gx_lower_prim(lowering, GX_PRIM_RECURRENCE, type, 3, shape);
    gx_dim_unflatten(algebra, states->index[0], run->row_shape, 3, run->at);
    run->at[GX_CHANNEL] = run->at[GX_TOKEN];
    run->at[GX_TOKEN] = gx_dim_affine(algebra, states->index[1], 1, -1);

    gx_prim *past = gx_lower_source(lowering, PAST_STATE);
    states->body = gx_expr_real(algebra, type, 0);
    if (past)
        states->body =
            gx_expr_cast(algebra, type,
                         gx_lower_load_along(lowering, past, run->at, GX_TOKEN, states->index[2]));
    if (!gx_dim_is(shape[1], 1))
        states->body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, states->index[1], gx_dim_constant(algebra, 1)),
            states->body, next_state(run));
}

/* The state at a step, for the batch and the channel of values of `map`. */
static const gx_expr *load_state(const evolution *run, const gx_prim *map, const gx_dim *head,
                                 const gx_dim *step, const gx_dim *channel) {
    gx_algebra *algebra = run->lowering->algebra;
    const gx_dim *row[] = {map->index[GX_BATCH], head, map->index[map->rank - 1]};
    const gx_dim *at[] = {gx_dim_flatten(algebra, row, run->row_shape, 3), step, channel};
    return gx_expr_load(algebra, run->states, at);
}

static gx_prim *read_out(const evolution *run, const gx_shape *heads) {
    gx_lowering *lowering = run->lowering;
    gx_algebra *algebra = lowering->algebra;
    gx_shape shape = output_heads(algebra, heads);
    gx_prim *map = gx_lower_map(lowering, lowering->outputs[0].type, shape.rank, shape.dims);
    gx_axis channel = gx_axis_new(algebra, heads[KEYS].dims[GX_CHANNEL]);
    const gx_dim *head = map->index[GX_HEAD];
    const gx_dim *count = shape.dims[GX_HEAD];
    const gx_expr *state =
        load_state(run, map, shared_head(algebra, head, count, heads[VALUES].dims[GX_HEAD]),
                   gx_dim_affine(algebra, map->index[GX_TOKEN], 1, 1), channel.index);
    const gx_dim *at[] = {map->index[GX_BATCH],
                          shared_head(algebra, head, count, heads[QUERIES].dims[GX_HEAD]),
                          map->index[GX_TOKEN], channel.index};
    const gx_expr *query = gx_expr_load(algebra, run->inputs[QUERIES], at);
    map->body = gx_affine(
        algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, channel, gx_mul(algebra, query, state)),
        gx_attention_scale(lowering, channel.extent), 0);
    return map;
}

static gx_prim *gate_by_heads(gx_lowering *lowering, size_t input, gx_shape heads) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *gate = gx_lower_source(lowering, input);
    if (!gate)
        return NULL;
    if (gx_dim_equal_to(algebra, gate->shape[2], 1))
        heads.dims[GX_HEAD] = gate->shape[2];
    heads.dims[GX_CHANNEL] = gx_dim_div(algebra, gate->shape[2], heads.dims[GX_HEAD]);
    return gx_lower_split_heads(lowering, gate, &heads);
}

static gx_status lower_linear(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_shape heads[VALUES + 1];
    GX_TRY(read_heads(&inference, heads));
    const gx_dim *const *values = heads[VALUES].dims;
    evolution run = {lowering,
                     .row_shape = {values[GX_BATCH], values[GX_HEAD], values[GX_CHANNEL]}};
    for (size_t input = QUERIES; input <= VALUES; input++)
        run.inputs[input] = gx_lower_heads(lowering, input, &heads[input]);
    for (size_t input = DECAY; input <= RATE; input++)
        run.inputs[input] = gate_by_heads(lowering, input, keys_by_state(heads));
    evolve(&run, heads);

    gx_prim *present = gx_lower_result(lowering, PRESENT_STATE);
    present->body = gx_expr_cast(lowering->algebra, present->type,
                                 load_state(&run, present, present->index[GX_HEAD],
                                            values[GX_TOKEN], present->index[GX_TOKEN]));
    if (gx_node_has_output(lowering->node, ALL_STATES)) {
        gx_prim *all = gx_lower_result(lowering, ALL_STATES);
        const gx_dim *step = gx_dim_affine(lowering->algebra, all->index[1], 1, 1);
        all->body = gx_expr_cast(lowering->algebra, all->type,
                                 load_state(&run, all, all->index[2], step, all->index[3]));
    }
    return gx_lower_finish_heads(lowering, read_out(&run, heads));
}

/* ---- CausalConvWithState ---- */

enum {
    CONV_WEIGHTS = 1,
    CONV_BIAS,
    CONV_STATE
};

static gx_status infer_causal_conv(const gx_inference *inference) {
    static const char *const activations[] = {"none", "silu", "swish", NULL};
    gx_algebra *algebra = inference->algebra;
    const gx_fact *input = inference->inputs[0];
    size_t activation = 0;
    GX_TRY(gx_rule_choice(inference, "activation", activations, &activation));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 3, 3));
    GX_TRY(gx_rule_rank(inference, CONV_WEIGHTS, 3, 3));
    const gx_dim *taps = inference->inputs[CONV_WEIGHTS]->shape[2];
    if (gx_dim_equal_to(algebra, taps, 0))
        return gx_rule_refuse(inference, "the kernel is empty");
    int64_t dilation = gx_node_int(inference->node, "dilation", 1);
    if (dilation < 1 || dilation > INT32_MAX)
        return gx_rule_refuse(inference, "dilation must be from 1 to %d", INT32_MAX);
    const gx_dim *weights[] = {input->shape[1], gx_dim_constant(algebra, 1), taps};
    const gx_dim *state[] = {input->shape[0], input->shape[1],
                             gx_dim_affine(algebra, taps, dilation, -dilation)};
    GX_TRY(gx_rule_shape_is(inference, CONV_WEIGHTS, 3, weights));
    GX_TRY(gx_rule_shape_is(inference, CONV_BIAS, 1, weights));
    GX_TRY(gx_rule_shape_is(inference, CONV_STATE, 3, state));
    gx_rule_output(inference, 1, input->type, 3, state);
    return gx_rule_output_like(inference, 0, input);
}

static gx_status lower_causal_conv(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *state = &lowering->outputs[1];
    gx_prim *weights = lowering->sources[CONV_WEIGHTS];
    gx_prim *bias = gx_lower_source(lowering, CONV_BIAS);
    gx_prim *parts[] = {gx_lower_source(lowering, CONV_STATE), lowering->sources[0]};
    if (!parts[0]) {
        parts[0] = gx_lower_map(lowering, state->type, state->rank, state->shape);
        parts[0]->body = gx_expr_real(algebra, state->type, 0);
    }
    gx_prim *joined = gx_lower_concat(lowering, parts, GX_COUNT(parts), 2);
    gx_lower_optional(lowering, 1,
                      gx_lower_slice(lowering, joined, 2, parts[1]->shape[2], state->shape[2]));

    gx_prim *result = gx_lower_result(lowering, 0);
    gx_axis tap = gx_axis_new(algebra, weights->shape[2]);
    const gx_dim *at[] = {result->index[1], gx_dim_constant(algebra, 0), tap.index};
    const gx_dim *offset =
        gx_dim_affine(algebra, tap.index, gx_node_int(lowering->node, "dilation", 1), 0);
    const gx_expr *element = gx_lower_load_along(lowering, joined, result->index, 2,
                                                 gx_dim_add(algebra, result->index[2], offset));
    const gx_expr *sum = gx_expr_reduce(
        algebra, GX_EXPR_ADD, tap, gx_mul(algebra, element, gx_expr_load(algebra, weights, at)));
    if (bias)
        sum = gx_add(algebra, sum, gx_expr_load(algebra, bias, at));
    bool is_linear = gx_node_string_is(lowering->node, "activation", "none", "none");
    result->body = is_linear ? sum : gx_mul(algebra, sum, gx_sigmoid(algebra, sum));
    return GX_OK;
}

static const gx_op ops[] = {
    {"LinearAttention", 27, {3, 6}, 0, infer_linear, lower_linear},
    {"CausalConvWithState", 27, {2, 4}, 0, infer_causal_conv, lower_causal_conv},
};

const gx_op_family gx_ops_linear_attention = {"", ops, GX_COUNT(ops)};
