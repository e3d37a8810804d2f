/* GatedDeltaNet of com.microsoft, and the gates that go with linear attention. */
#include "ir/ops/delta_rule.h"
#include "ir/ops/families.h"
#include "ir/ops/statistics.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    OFFSETS,
    DECAY,
    RATE,
    STATE, /* [batch, heads, value, key channels] */
    LOG_STEEPNESS,
    DECAY_BIAS,
    INPUT_COUNT = 11
};

#define L2_EPSILON 1e-12

typedef enum decay_gate {
    GATE_NONE,
    GATE_SOFTPLUS,
    GATE_SIGMOID
} decay_gate;

typedef struct delta_form {
    gx_shape heads[VALUES + 1];
    size_t token_rank; /* tokens are [batch, tokens], or one axis for both */
    bool has_decay;
    bool has_rate;
    decay_gate gate;
    bool squashes_rate;
} delta_form;

static gx_status read_attributes(const gx_inference *inference, delta_form *form) {
    static const char *const rules[] = {"gated_delta", "delta", "gated", "linear", NULL};
    static const char *const gates[] = {"none", "softplus", "qwen", "sigmoid", "kda", NULL};
    static const char *const rates[] = {"none", "sigmoid", NULL};
    size_t rule = 0;
    size_t gate = 0;
    size_t rate = 0;
    GX_TRY(gx_rule_choice(inference, "update_rule", rules, &rule));
    GX_TRY(gx_rule_choice(inference, "gate_activation", gates, &gate));
    GX_TRY(gx_rule_choice(inference, "beta_activation", rates, &rate));
    *form = (delta_form){.has_decay = rule % 2 == 0,
                         .has_rate = rule < 2,
                         .gate = (decay_gate)((gate + 1) / 2),
                         .squashes_rate = rate == 1};
    const char *feature = gx_rule_input(inference, OFFSETS) ? "cu_seqlens" : NULL;
    if (gx_node_int(inference->node, "state_update_capacity", 0) != 0 ||
        gx_node_has_output(inference->node, 2))
        feature = "state_update";
    return feature ? gx_fail(inference->error, GX_UNSUPPORTED, "%s is not supported", feature)
                   : GX_OK;
}

/* Packed queries, keys and values get the counts and sizes of their heads from the state. */
static gx_status read_head_sizes(const gx_inference *inference, delta_form *form) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *queries = inference->inputs[QUERIES];
    const gx_fact *state = gx_rule_input(inference, STATE);
    if (gx_rule_input(inference, KEYS) && gx_rule_input(inference, VALUES)) {
        GX_TRY(gx_rule_rank(inference, QUERIES, 3, 4));
        form->token_rank = queries->rank - 2;
        for (size_t part = QUERIES; part <= VALUES; part++) {
            GX_TRY(gx_rule_rank(inference, part, queries->rank, queries->rank));
            const gx_dim *const *sizes = inference->inputs[part]->shape + form->token_rank;
            form->heads[part].dims[GX_HEAD] =
                gx_dim_constant(algebra, gx_dim_pin(algebra, sizes[0]));
            form->heads[part].dims[GX_CHANNEL] =
                gx_dim_constant(algebra, gx_dim_pin(algebra, sizes[1]));
        }
        return GX_OK;
    }
    if (!state || gx_rule_input(inference, KEYS) || gx_rule_input(inference, VALUES))
        return gx_rule_refuse(inference, "it needs keys and values, or neither and initial_state");
    GX_TRY(gx_rule_rank(inference, QUERIES, 2, 3));
    form->token_rank = queries->rank - 1;
    const gx_dim **values = form->heads[VALUES].dims;
    values[GX_HEAD] = gx_dim_constant(algebra, gx_dim_pin(algebra, state->shape[1]));
    values[GX_CHANNEL] = gx_dim_constant(algebra, gx_dim_pin(algebra, state->shape[2]));
    int64_t channels = gx_dim_pin(algebra, state->shape[3]);
    int64_t rest = gx_dim_pin(algebra, gx_dim_sub(algebra, queries->shape[form->token_rank],
                                                  gx_dim_product(algebra, state->shape + 1, 2)));
    if (channels < 1 || rest < 1 || rest % 2 != 0 || rest / 2 % channels != 0)
        return gx_rule_refuse(inference, "the packed input does not fit the heads of the state");
    form->heads[QUERIES].dims[GX_HEAD] = gx_dim_constant(algebra, rest / 2 / channels);
    form->heads[QUERIES].dims[GX_CHANNEL] = gx_dim_constant(algebra, channels);
    form->heads[KEYS] = form->heads[QUERIES];
    return GX_OK;
}

static gx_status read_delta(const gx_inference *inference, delta_form *out) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *const *shape = inference->inputs[QUERIES]->shape;
    const gx_fact *state = gx_rule_input(inference, STATE);
    GX_TRY(read_attributes(inference, out));
    GX_TRY(gx_rule_rank(inference, STATE, GX_HEADS_RANK, GX_HEADS_RANK));
    GX_TRY(read_head_sizes(inference, out));
    const gx_dim *tokens[] = {shape[0], shape[1]};
    if (out->token_rank == 1) {
        int64_t batch = state ? gx_dim_pin(algebra, state->shape[0]) : 0;
        if (batch < 1 || !gx_dim_multiple_of(algebra, shape[0], batch))
            return gx_rule_refuse(inference,
                                  "initial_state must give a batch that divides the tokens");
        tokens[0] = gx_dim_constant(algebra, batch);
        tokens[1] = gx_dim_div(algebra, shape[0], tokens[0]);
    }
    for (size_t part = QUERIES; part <= VALUES; part++) {
        out->heads[part].rank = GX_HEADS_RANK;
        out->heads[part].dims[GX_BATCH] = tokens[0];
        out->heads[part].dims[GX_TOKEN] = tokens[1];
    }
    int64_t shared = out->heads[QUERIES].dims[GX_HEAD]->constant;
    int64_t count = out->heads[VALUES].dims[GX_HEAD]->constant;
    if (shared < 1 || count < 1 || count % shared != 0)
        return gx_rule_refuse(inference, "the heads of values must be a multiple of the queries'");
    return GX_OK;
}

/* The shape of the tokens, then the heads of `part`, then `channels` unless that is NULL. */
static gx_shape per_token(const gx_inference *inference, const delta_form *form, size_t part,
                          const gx_dim *channels) {
    gx_shape shape = gx_shape_of(inference->inputs[QUERIES]);
    shape.rank = form->token_rank;
    shape.dims[shape.rank++] = form->heads[part].dims[GX_HEAD];
    if (channels)
        shape.dims[shape.rank++] = channels;
    return shape;
}

static gx_status check_gates(const gx_inference *inference, const delta_form *form) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *decay = gx_rule_input(inference, DECAY);
    const gx_fact *bias = gx_rule_input(inference, DECAY_BIAS);
    if ((form->has_decay && !decay) || (form->has_rate && !gx_rule_input(inference, RATE)))
        return gx_rule_refuse(inference, "this update_rule needs the input %s",
                              form->has_decay && !decay ? "decay" : "beta");
    if (form->gate != GATE_NONE && (!bias || !gx_rule_input(inference, LOG_STEEPNESS)))
        return gx_rule_refuse(inference, "this gate_activation needs a_log and dt_bias");
    for (size_t input = DECAY; input <= DECAY_BIAS; input++)
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_FLOAT));
    const gx_dim *heads = form->heads[VALUES].dims[GX_HEAD];
    const gx_dim *channels = form->heads[KEYS].dims[GX_CHANNEL];
    bool is_by_channel = decay && decay->rank == form->token_rank + 2;
    gx_shape shape = per_token(inference, form, VALUES, is_by_channel ? channels : NULL);
    GX_TRY(gx_rule_shape_is(inference, DECAY, shape.rank, shape.dims));
    GX_TRY(gx_rule_shape_is(inference, RATE, form->token_rank + 1, shape.dims));
    GX_TRY(gx_rule_shape_is(inference, LOG_STEEPNESS, 1, &heads));
    if (!bias || gx_dim_equal(algebra, gx_fact_count(algebra, bias), heads))
        return GX_OK;
    return gx_rule_size_is(inference, "the size of dt_bias", gx_fact_count(algebra, bias),
                           is_by_channel ? gx_dim_mul(algebra, heads, channels) : heads);
}

static gx_status infer_delta(const gx_inference *inference) {
    delta_form form;
    GX_TRY(gx_rule_one_type(inference, QUERIES, VALUES, GX_TYPES_FLOAT));
    GX_TRY(read_delta(inference, &form));
    GX_TRY(check_gates(inference, &form));
    const gx_dim *const *values = form.heads[VALUES].dims;
    gx_shape keys = per_token(inference, &form, QUERIES, form.heads[QUERIES].dims[GX_CHANNEL]);
    gx_shape output = per_token(inference, &form, VALUES, values[GX_CHANNEL]);
    const gx_dim *state[] = {values[GX_BATCH], values[GX_HEAD], values[GX_CHANNEL],
                             form.heads[QUERIES].dims[GX_CHANNEL]};
    GX_TRY(gx_rule_shape_is(inference, KEYS, keys.rank, keys.dims));
    GX_TRY(gx_rule_shape_is(inference, VALUES, output.rank, output.dims));
    GX_TRY(gx_rule_type_is(inference, STATE, GX_F32));
    GX_TRY(gx_rule_shape_is(inference, STATE, GX_HEADS_RANK, state));
    gx_rule_output(inference, 1, GX_F32, GX_HEADS_RANK, state);
    return gx_rule_output(inference, 0, inference->inputs[QUERIES]->type, output.rank, output.dims);
}

static gx_prim *part_by_heads(gx_lowering *lowering, const delta_form *form, size_t part) {
    gx_algebra *algebra = lowering->algebra;
    const gx_shape *shape = &form->heads[part];
    gx_prim *source = lowering->sources[gx_lower_source(lowering, KEYS) ? part : QUERIES];
    if (!gx_lower_source(lowering, KEYS)) {
        const gx_dim *const *keys = form->heads[KEYS].dims;
        const gx_dim *width = gx_dim_mul(algebra, keys[GX_HEAD], keys[GX_CHANNEL]);
        source = gx_lower_slice(lowering, source, form->token_rank,
                                gx_dim_affine(algebra, width, (int64_t)part, 0),
                                gx_dim_mul(algebra, shape->dims[GX_HEAD], shape->dims[GX_CHANNEL]));
    }
    gx_prim *heads = gx_lower_split_heads(lowering, source, shape);
    if (part == VALUES || gx_node_int(lowering->node, "qk_l2_norm", 0) == 0)
        return heads;
    gx_prim *unit =
        gx_lower_map(lowering, gx_computing_type(heads->type), heads->rank, heads->shape);
    gx_axis channel = gx_axis_new(algebra, heads->shape[GX_CHANNEL]);
    const gx_expr *other =
        gx_lower_load_along(lowering, heads, unit->index, GX_CHANNEL, channel.index);
    const gx_expr *sum =
        gx_expr_reduce(algebra, GX_EXPR_ADD, channel, gx_mul(algebra, other, other));
    unit->body = gx_div(algebra, gx_expr_load(algebra, heads, unit->index),
                        gx_sqrt(algebra, gx_affine(algebra, sum, 1, L2_EPSILON)));
    return unit;
}

/* A map that loads a gate by heads, in float32, for the caller to build on. */
static gx_prim *begin_gate(gx_lowering *lowering, const delta_form *form, size_t input) {
    gx_prim *given = lowering->sources[input];
    gx_shape shape = form->heads[VALUES];
    shape.dims[GX_CHANNEL] = given->rank == form->token_rank + 2
                                 ? form->heads[KEYS].dims[GX_CHANNEL]
                                 : gx_dim_constant(lowering->algebra, 1);
    gx_prim *heads = gx_lower_split_heads(lowering, given, &shape);
    gx_prim *map = gx_lower_map(lowering, GX_F32, shape.rank, shape.dims);
    map->body =
        gx_expr_cast(lowering->algebra, GX_F32, gx_expr_load(lowering->algebra, heads, map->index));
    return map;
}

static const gx_expr *load_parameter(gx_lowering *lowering, size_t input, const gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *place = map->index[GX_HEAD];
    if (!gx_dim_equal(algebra, gx_fact_count(algebra, lowering->inputs[input]),
                      map->shape[GX_HEAD]))
        place = gx_dim_add(algebra, gx_dim_mul(algebra, place, map->shape[GX_CHANNEL]),
                           map->index[GX_CHANNEL]);
    return gx_expr_cast(algebra, GX_F32,
                        gx_lower_load_flat(lowering, lowering->sources[input], place));
}

static gx_prim *decay_by_heads(gx_lowering *lowering, const delta_form *form) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = begin_gate(lowering, form, DECAY);
    if (form->gate == GATE_NONE)
        return map;
    const gx_expr *steepness = gx_exp(algebra, load_parameter(lowering, LOG_STEEPNESS, map));
    const gx_expr *biased = gx_add(algebra, map->body, load_parameter(lowering, DECAY_BIAS, map));
    map->body = form->gate == GATE_SOFTPLUS
                    ? gx_neg(algebra, gx_mul(algebra, steepness, gx_softplus(algebra, biased)))
                    : gx_affine(algebra, gx_sigmoid(algebra, gx_mul(algebra, steepness, biased)),
                                gx_node_float(lowering->node, "gate_lower_bound", -5), 0);
    return map;
}

static gx_status lower_delta(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    delta_form form;
    GX_TRY(read_delta(&inference, &form));
    gx_delta_layer layer = {.queries = part_by_heads(lowering, &form, QUERIES),
                            .is_state_turned = true};
    layer.keys = part_by_heads(lowering, &form, KEYS);
    layer.values = part_by_heads(lowering, &form, VALUES);
    if (gx_lower_source(lowering, STATE))
        layer.past = gx_lower_move_axis(lowering, lowering->sources[STATE], GX_CHANNEL, GX_TOKEN);
    if (form.has_decay)
        layer.decay = decay_by_heads(lowering, &form);
    if (form.has_rate)
        layer.rate = begin_gate(lowering, &form, RATE);
    if (form.has_rate && form.squashes_rate)
        layer.rate->body = gx_sigmoid(lowering->algebra, layer.rate->body);
    gx_delta_results results = gx_lower_delta_rule(lowering, &layer, false);
    gx_lower_optional(lowering, 0, results.outputs);
    gx_lower_optional(lowering, 1, results.state);
    return GX_OK;
}

/* ---- LinearAttentionGate ---- */

enum {
    GATE_BIAS = 1,
    GATE_SCALE,
    GATE_RATE
};

static gx_status infer_gate(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    for (size_t table = GATE_BIAS; table <= GATE_SCALE; table++) {
        GX_TRY(gx_rule_type_is(inference, table, GX_F32));
        GX_TRY(gx_rule_shape_is(inference, table, 1, &input->shape[input->rank - 1]));
    }
    if (gx_node_has_output(inference->node, 1) && !gx_rule_input(inference, GATE_RATE))
        return gx_rule_refuse(inference, "the output beta needs the input b");
    GX_TRY(gx_rule_type_is(inference, GATE_RATE, input->type));
    GX_TRY(gx_rule_shape_is(inference, GATE_RATE, input->rank, input->shape));
    gx_rule_output_like(inference, 1, input);
    return gx_rule_output_like(inference, 0, input);
}

static gx_status lower_gate(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *decay = gx_lower_result(lowering, 0);
    const gx_expr *operands[GATE_RATE];
    for (size_t input = 0; input < GATE_RATE; input++)
        operands[input] =
            gx_expr_cast(algebra, decay->type, gx_lower_operand(lowering, input, decay));
    decay->body = gx_mul(algebra, operands[GATE_SCALE],
                         gx_softplus(algebra, gx_add(algebra, operands[0], operands[GATE_BIAS])));
    if (gx_node_has_output(lowering->node, 1)) {
        gx_prim *rate = gx_lower_result(lowering, 1);
        rate->body = gx_sigmoid(algebra, gx_lower_operand(lowering, GATE_RATE, rate));
    }
    return GX_OK;
}

/* ---- GatedRMSNorm ---- */

static gx_status infer_gated_norm(const gx_inference *inference) {
    static const char *const activations[] = {"silu", "swish", "sigmoid", NULL};
    const gx_fact *input = inference->inputs[0];
    size_t activation = 0;
    GX_TRY(gx_rule_choice(inference, "activation", activations, &activation));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK - 1));
    GX_TRY(gx_rule_rank(inference, 1, 1, 1));
    GX_TRY(gx_rule_shape_is(inference, 2, input->rank, input->shape));
    int64_t width = gx_dim_pin(inference->algebra, inference->inputs[1]->shape[0]);
    if (width < 1 || !gx_dim_multiple_of(inference->algebra, input->shape[input->rank - 1], width))
        return gx_rule_refuse(inference, "the last axis must be a multiple of the scale's length");
    return gx_rule_output_like(inference, 0, input);
}

static gx_status lower_gated_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_shape shape = gx_shape_of(lowering->inputs[0]);
    const gx_dim *width =
        gx_dim_constant(algebra, gx_dim_pin(algebra, lowering->sources[1]->shape[0]));
    shape.dims[shape.rank - 1] = gx_dim_div(algebra, shape.dims[shape.rank - 1], width);
    shape.dims[shape.rank++] = width;
    gx_prim *rows = gx_lower_reshape(lowering, lowering->sources[0], shape.rank, shape.dims);
    gx_prim *gates = gx_lower_reshape(lowering, lowering->sources[2], shape.rank, shape.dims);
    gx_moments moments = gx_lower_moments(lowering, rows, GX_AXIS(shape.rank - 1), false,
                                          gx_node_float(lowering->node, "epsilon", 1e-5F));
    gx_prim *map = gx_lower_map(lowering, rows->type, shape.rank, shape.dims);
    const gx_expr *gate = gx_expr_load(algebra, gates, map->index);
    const gx_expr *factor = gx_sigmoid(algebra, gate);
    if (!gx_node_string_is(lowering->node, "activation", "silu", "sigmoid"))
        factor = gx_mul(algebra, gate, factor);
    const gx_expr *normal = gx_standardized(lowering, rows, &moments, map->index);
    map->body = gx_mul(
        algebra, gx_scale_and_shift(lowering, normal, lowering->sources[1], NULL, map), factor);
    return gx_lower_finish(lowering, 0, map);
}

/* ---- GatedAdd: x + y * gate ---- */

static gx_status infer_gated_add(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    if (gx_rule_input(inference, 3))
        return gx_fail(inference->error, GX_UNSUPPORTED, "gate_weight is not supported");
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_shape_is(inference, 1, input->rank, input->shape));
    GX_TRY(gx_rule_broadcasts_to(inference, 2, input->rank, input->shape));
    return gx_rule_output_like(inference, 0, input);
}

static gx_status lower_gated_add(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *sum = gx_lower_result(lowering, 0);
    const gx_expr *gated =
        gx_mul(algebra, gx_lower_operand(lowering, 1, sum), gx_lower_operand(lowering, 2, sum));
    sum->body = gx_add(algebra, gx_lower_operand(lowering, 0, sum), gated);
    return GX_OK;
}

static const gx_op ops[] = {
    {"GatedDeltaNet", 1, {1, INPUT_COUNT}, 0, infer_delta, lower_delta},
    {"LinearAttentionGate", 1, {3, 4}, 0, infer_gate, lower_gate},
    {"GatedRMSNorm", 1, {3, 3}, 0, infer_gated_norm, lower_gated_norm},
    {"GatedAdd", 1, {3, 4}, 0, infer_gated_add, lower_gated_add},
};

const gx_op_family gx_ops_gated_delta_net = {"com.microsoft", ops, GX_COUNT(ops)};
