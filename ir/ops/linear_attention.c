/* LinearAttention and CausalConvWithState: layers that carry a state of fixed size. */
#include "ir/ops/delta_rule.h"
#include "ir/ops/families.h"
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

static bool is_standard(const gx_node *node) {
    return node->domain[0] == '\0';
}

/* Refuses the first of these attributes that is set to something else than `usual`. */
static gx_status check_unset(const gx_inference *inference, const char *const *names,
                             int64_t usual) {
    for (; *names; names++)
        if (gx_node_int(inference->node, *names, usual) != usual)
            return gx_fail(inference->error, GX_UNSUPPORTED, "%s is not supported", *names);
    return GX_OK;
}

/* In com.microsoft, `kv_num_heads` counts the states. The keys have as many heads as fit. */
static gx_status read_microsoft_heads(const gx_inference *inference, gx_shape *heads) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *keys = inference->inputs[KEYS];
    GX_TRY(check_unset(inference, (const char *[]){"state_window", NULL}, 0));
    GX_TRY(gx_rule_heads(inference, QUERIES, "q_num_heads", &heads[QUERIES]));
    GX_TRY(gx_rule_heads(inference, VALUES, "kv_num_heads", &heads[VALUES]));
    int64_t channels = gx_max(heads[QUERIES].dims[GX_CHANNEL]->constant, 1);
    int64_t counts[] = {heads[QUERIES].dims[GX_HEAD]->constant,
                        gx_dim_pin(algebra, keys->shape[2]) / channels,
                        heads[VALUES].dims[GX_HEAD]->constant};
    GX_TRY(gx_rule_split_heads(inference, keys, keys->shape[2],
                               gx_dim_constant(algebra, counts[KEYS]), &heads[KEYS]));
    if (counts[VALUES] % counts[KEYS] != 0 ||
        gx_max(counts[QUERIES], counts[VALUES]) % gx_min(counts[QUERIES], counts[VALUES]) != 0)
        return gx_rule_refuse(inference,
                              "kv_num_heads must be a multiple of the keys' heads, and a "
                              "multiple or a divisor of q_num_heads");
    gx_shape alike[] = {heads[QUERIES], heads[KEYS], heads[VALUES]};
    for (size_t input = QUERIES; input <= VALUES; input++)
        alike[input].dims[GX_HEAD] = heads[VALUES].dims[GX_HEAD];
    return gx_rule_attention(inference, &alike[QUERIES], &alike[KEYS], &alike[VALUES]);
}

/* Several heads of queries may share a state, or with `v_num_heads` several states one head of
 * queries and keys. Each head of values has a state. */
static gx_status read_standard_heads(const gx_inference *inference, gx_shape *heads) {
    bool has_own_count = gx_node_int(inference->node, "v_num_heads", 0) != 0;
    const char *const names[] = {"q_num_heads", "kv_num_heads",
                                 has_own_count ? "v_num_heads" : "kv_num_heads"};
    for (size_t input = QUERIES; input <= VALUES; input++)
        GX_TRY(gx_rule_heads(inference, input, names[input], &heads[input]));
    gx_shape values = heads[VALUES];
    values.dims[GX_HEAD] = heads[KEYS].dims[GX_HEAD];
    if (has_own_count && (heads[QUERIES].dims[GX_HEAD] != values.dims[GX_HEAD] ||
                          !gx_dim_multiple_of(inference->algebra, heads[VALUES].dims[GX_HEAD],
                                              values.dims[GX_HEAD]->constant)))
        return gx_rule_refuse(
            inference, "v_num_heads must be a multiple of q_num_heads, and that be kv_num_heads");
    return gx_rule_attention(inference, &heads[QUERIES], &heads[KEYS], &values);
}

static gx_status read_heads(const gx_inference *inference, gx_shape *heads) {
    for (size_t input = QUERIES; input <= VALUES; input++)
        GX_TRY(gx_rule_rank(inference, input, 3, 3));
    GX_TRY(gx_rule_size_is(inference, "the number of keys", inference->inputs[KEYS]->shape[1],
                           inference->inputs[QUERIES]->shape[1]));
    return is_standard(inference->node) ? read_standard_heads(inference, heads)
                                        : read_microsoft_heads(inference, heads);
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

static gx_prim *gate_by_heads(gx_lowering *lowering, size_t input, gx_shape heads) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *gate = gx_lower_source(lowering, input);
    if (!gate)
        return NULL;
    if (gx_dim_equal_to(algebra, gate->shape[2], 1))
        heads.dims[GX_HEAD] = gx_dim_constant(algebra, 1);
    heads.dims[GX_CHANNEL] = gx_dim_constant(algebra, gx_dim_pin(algebra, gate->shape[2]) /
                                                          heads.dims[GX_HEAD]->constant);
    return gx_lower_split_heads(lowering, gate, &heads);
}

static gx_status lower_linear(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_shape heads[VALUES + 1];
    GX_TRY(read_heads(&inference, heads));
    gx_delta_layer layer = {.past = gx_lower_source(lowering, PAST_STATE)};
    layer.queries = gx_lower_heads(lowering, QUERIES, &heads[QUERIES]);
    layer.keys = gx_lower_heads(lowering, KEYS, &heads[KEYS]);
    layer.values = gx_lower_heads(lowering, VALUES, &heads[VALUES]);
    layer.decay = gate_by_heads(lowering, DECAY, keys_by_state(heads));
    layer.rate = gate_by_heads(lowering, RATE, keys_by_state(heads));
    gx_delta_results results =
        gx_lower_delta_rule(lowering, &layer, gx_node_has_output(lowering->node, ALL_STATES));
    gx_lower_optional(lowering, PRESENT_STATE, results.state);
    gx_lower_optional(lowering, ALL_STATES, results.history);
    gx_lower_optional(lowering, 0, results.outputs);
    return GX_OK;
}

/* ---- CausalConvWithState ---- */

enum {
    CONV_WEIGHTS = 1,
    CONV_BIAS,
    CONV_STATE
};

static bool is_channels_last(const gx_node *node) {
    return gx_node_int(node, "channels_last", 0) != 0;
}

/* [batch, channels, time], of an input or a state. Channels that come last may be several axes. */
static gx_shape channels_first(gx_algebra *algebra, const gx_node *node, size_t rank,
                               const gx_dim *const *shape) {
    if (!is_channels_last(node))
        return (gx_shape){3, {shape[0], shape[1], shape[2]}};
    return (gx_shape){3, {shape[0], gx_dim_product(algebra, shape + 2, rank - 2), shape[1]}};
}

static gx_status check_conv_attributes(const gx_inference *inference) {
    static const char *const zeros[] = {"state_window",   "state_update_capacity",
                                        "state_length",   "input_channel_offset",
                                        "input_channels", NULL};
    GX_TRY(check_unset(inference, zeros, 0));
    GX_TRY(check_unset(inference, (const char *[]){"state_channels_last", NULL}, -1));
    if (gx_node_int(inference->node, "ndim", 1) != 1 || gx_node_has_output(inference->node, 2))
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "only an ndim of 1 and two outputs are supported");
    return GX_OK;
}

static gx_status infer_causal_conv(const gx_inference *inference) {
    static const char *const activations[] = {"none", "silu", "swish", NULL};
    gx_algebra *algebra = inference->algebra;
    const gx_fact *input = inference->inputs[0];
    size_t activation = 0;
    GX_TRY(gx_rule_choice(inference, "activation", activations, &activation));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(check_conv_attributes(inference));
    GX_TRY(gx_rule_rank(inference, 0, 3, is_channels_last(inference->node) ? GX_MAX_RANK : 3));
    GX_TRY(gx_rule_rank(inference, CONV_WEIGHTS, 3, 3));
    const gx_dim *taps = inference->inputs[CONV_WEIGHTS]->shape[2];
    if (gx_dim_equal_to(algebra, taps, 0))
        return gx_rule_refuse(inference, "the kernel is empty");
    int64_t dilation = gx_node_int(inference->node, "dilation", 1);
    if (dilation < 1 || dilation > INT32_MAX)
        return gx_rule_refuse(inference, "dilation must be from 1 to %d", INT32_MAX);
    const gx_dim *weights[] = {
        channels_first(algebra, inference->node, input->rank, input->shape).dims[1],
        gx_dim_constant(algebra, 1), taps};
    gx_shape state = gx_shape_of(input);
    state.dims[is_channels_last(inference->node) ? 1 : 2] =
        gx_dim_affine(algebra, taps, dilation, -dilation);
    GX_TRY(gx_rule_shape_is(inference, CONV_WEIGHTS, 3, weights));
    GX_TRY(gx_rule_shape_is(inference, CONV_BIAS, 1, weights));
    GX_TRY(gx_rule_shape_is(inference, CONV_STATE, state.rank, state.dims));
    gx_rule_output(inference, 1, input->type, state.rank, state.dims);
    return gx_rule_output_like(inference, 0, input);
}

static gx_prim *view_channels_first(gx_lowering *lowering, gx_prim *source) {
    if (!is_channels_last(lowering->node))
        return source;
    gx_shape shape = channels_first(lowering->algebra, lowering->node, source->rank, source->shape);
    const gx_dim *merged[] = {shape.dims[0], shape.dims[2], shape.dims[1]};
    return gx_lower_move_axis(lowering, gx_lower_reshape(lowering, source, 3, merged), 2, 1);
}

static void finish_conv(gx_lowering *lowering, size_t output, gx_prim *source) {
    gx_lower_optional(lowering, output,
                      is_channels_last(lowering->node) ? gx_lower_move_axis(lowering, source, 1, 2)
                                                       : source);
}

/* [taps, channels], since a token's channels lie side by side in the matmul that makes them. */
static gx_prim *weights_by_tap(gx_lowering *lowering) {
    gx_prim *given = lowering->sources[CONV_WEIGHTS];
    const gx_dim *shape[] = {given->shape[2], given->shape[0]};
    gx_prim *map = gx_lower_map(lowering, given->type, GX_COUNT(shape), shape);
    const gx_dim *at[] = {map->index[1], gx_dim_constant(lowering->algebra, 0), map->index[0]};
    map->body = gx_expr_load(lowering->algebra, given, at);
    map->is_repacked = given->kind == GX_PRIM_CONSTANT;
    return map;
}

static gx_status lower_causal_conv(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *state = &lowering->outputs[1];
    gx_prim *weights = weights_by_tap(lowering);
    gx_prim *bias = gx_lower_source(lowering, CONV_BIAS);
    gx_prim *parts[] = {gx_lower_source(lowering, CONV_STATE), lowering->sources[0]};
    if (!parts[0]) {
        parts[0] = gx_lower_map(lowering, state->type, state->rank, state->shape);
        parts[0]->body = gx_expr_real(algebra, state->type, 0);
    }
    for (size_t part = 0; part < GX_COUNT(parts); part++)
        parts[part] = view_channels_first(lowering, parts[part]);
    gx_prim *joined = gx_lower_concat(lowering, parts, GX_COUNT(parts), 2);
    finish_conv(lowering, 1,
                gx_lower_slice(lowering, joined, 2, parts[1]->shape[2], parts[0]->shape[2]));

    gx_prim *result = gx_lower_map(lowering, state->type, 3, parts[1]->shape);
    gx_axis tap = gx_axis_new(algebra, weights->shape[0]);
    const gx_dim *at[] = {tap.index, result->index[1]};
    const gx_dim *offset =
        gx_dim_affine(algebra, tap.index, gx_node_int(lowering->node, "dilation", 1), 0);
    const gx_expr *element = gx_lower_load_along(lowering, joined, result->index, 2,
                                                 gx_dim_add(algebra, result->index[2], offset));
    const gx_expr *sum =
        gx_short_sum(algebra, tap, gx_mul(algebra, element, gx_expr_load(algebra, weights, at)));
    if (bias)
        sum = gx_add(algebra, sum, gx_expr_load(algebra, bias, &at[1]));
    bool is_linear = gx_node_string_is(lowering->node, "activation", "none", "none");
    result->body = is_linear ? sum : gx_mul(algebra, sum, gx_sigmoid(algebra, sum));
    finish_conv(lowering, 0, result);
    return GX_OK;
}

static const gx_op ops[] = {
    {"LinearAttention", 27, {3, 6}, 0, infer_linear, lower_linear},
    {"CausalConvWithState", 27, {2, 4}, 0, infer_causal_conv, lower_causal_conv},
};

static const gx_op microsoft_ops[] = {
    {"LinearAttention", 1, {3, 6}, 0, infer_linear, lower_linear},
    {"CausalConvWithState", 1, {2, 4}, 0, infer_causal_conv, lower_causal_conv},
};

const gx_op_family gx_ops_microsoft_linear_attention = {"com.microsoft", microsoft_ops,
                                                        GX_COUNT(microsoft_ops)};
const gx_op_family gx_ops_linear_attention = {"", ops, GX_COUNT(ops)};
