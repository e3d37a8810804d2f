/* MoE and QMoE of com.microsoft: each token goes through the feed-forward layers of k experts. */
#include "ir/ops/expert_weights.h"
#include "ir/ops/families.h"
#include "ir/ops/routing.h"
#include "ir/ops/statistics.h"

#include <inttypes.h>
#include <math.h>

enum {
    TOKENS,
    LOGITS,
    ROUTER_WEIGHTS = 14,
    ACTIVATION_SCALES = 17,
    QUANTIZED_INPUTS = 21
};

typedef enum activation {
    RELU,
    GELU,
    SILU,
    IDENTITY,
    RELU2,
    SWIGLU,
    GEGLU
} activation;

/* Where the values come from that the activation is multiplied by. */
typedef enum gating {
    UNGATED,
    INTERLEAVED, /* fc1's odd columns */
    HALVES,      /* the second half of fc1's columns */
    SEPARATE     /* fc3 */
} gating;

typedef struct experts_form {
    activation activation;
    gating gating;
    gx_projection projections[GX_FC3 + 1];
    const gx_dim *tokens[2]; /* their count, and their channels */
} experts_form;

static gx_status read_activation(const gx_inference *inference, experts_form *form) {
    static const char *const names[] = {"relu",  "gelu",   "silu",  "identity",
                                        "relu2", "swiglu", "geglu", NULL};
    size_t choice = 0;
    GX_TRY(gx_rule_choice(inference, "activation_type", names, &choice));
    form->activation = (activation)choice;
    int64_t fusion = gx_node_int(inference->node, "swiglu_fusion", 0);
    if (fusion < 0 || fusion > HALVES)
        return gx_rule_refuse(inference, "swiglu_fusion must be 0, 1 or 2");
    bool has_third = gx_rule_input(inference, form->projections[GX_FC3].weights) != NULL;
    bool is_gated = form->activation == SWIGLU || form->activation == GEGLU;
    if (has_third && is_gated && fusion != 0)
        return gx_rule_refuse(inference, "swiglu_fusion puts fc3 into fc1, but fc3 is given");
    if (has_third)
        form->gating = SEPARATE;
    else if (is_gated) /* files from before swiglu_fusion are interleaved */
        form->gating = fusion == HALVES ? HALVES : INTERLEAVED;
    return GX_OK;
}

static gx_status read_sizes(const gx_inference *inference, experts_form *form) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *tokens = inference->inputs[TOKENS];
    const gx_projection *down = &form->projections[GX_FC2];
    GX_TRY(gx_rule_rank(inference, down->weights, 3, 3));
    const gx_dim *const *shape = inference->inputs[down->weights]->shape;
    int64_t hidden = gx_dim_pin(algebra, tokens->shape[tokens->rank - 1]);
    const int64_t sizes[] = {gx_dim_pin(algebra, shape[0]), gx_dim_pin(algebra, shape[1]),
                             gx_dim_pin(algebra, shape[2]), hidden};
    for (size_t i = 0; i < GX_COUNT(sizes); i++)
        if (sizes[i] < 1 || sizes[i] > INT32_MAX)
            return gx_rule_refuse(inference, "the sizes of the experts must be from 1 to %d",
                                  INT32_MAX);
    int64_t inner = sizes[1] == hidden ? sizes[2] * 8 / down->bits : sizes[1];
    bool is_fused = form->gating == INTERLEAVED || form->gating == HALVES;
    for (size_t number = GX_FC1; number <= GX_FC3; number++) {
        gx_projection *projection = &form->projections[number];
        projection->experts = sizes[0];
        projection->columns = number == GX_FC2 ? hidden : is_fused ? 2 * inner : inner;
        projection->depth = number == GX_FC2 ? inner : hidden;
    }
    form->tokens[0] = gx_dim_product(algebra, tokens->shape, tokens->rank - 1);
    form->tokens[1] = gx_dim_constant(algebra, hidden);
    return GX_OK;
}

static gx_status read_experts(const gx_inference *inference, experts_form *out) {
    *out = (experts_form){0};
    GX_TRY(gx_rule_rank(inference, TOKENS, 2, 3));
    for (size_t number = GX_FC1; number <= GX_FC3; number++) {
        gx_projection *projection = &out->projections[number];
        GX_TRY(gx_rule_find_projection(inference, (gx_projection_number)number, projection));
        if (number != GX_FC3 && !gx_rule_input(inference, projection->weights))
            return gx_rule_refuse(inference, "the weights of fc%zu must be given", number + 1);
    }
    GX_TRY(read_activation(inference, out));
    GX_TRY(read_sizes(inference, out));
    return gx_rule_projections(inference, out->projections, out->gating == SEPARATE ? 3 : 2);
}

static gx_status infer_experts(const gx_inference *inference) {
    experts_form form;
    GX_TRY(gx_rule_one_type(inference, TOKENS, LOGITS, GX_TYPES_FLOAT));
    for (size_t input = ACTIVATION_SCALES; input < QUANTIZED_INPUTS; input++)
        if (gx_rule_input(inference, input))
            return gx_fail(inference->error, GX_UNSUPPORTED,
                           "input %zu, a scale for FP8 activations, is not supported", input);
    GX_TRY(read_experts(inference, &form));
    int64_t experts = form.projections[GX_FC1].experts;
    int64_t chosen = gx_node_int(inference->node, "k", 1);
    if (chosen < 1 || chosen > experts)
        return gx_rule_refuse(inference, "k is %" PRId64 ", but there are %" PRId64 " experts",
                              chosen, experts);
    if (gx_node_int(inference->node, "use_sparse_mixer", 0) == 1 && chosen != 2)
        return gx_rule_refuse(inference, "use_sparse_mixer needs a k of 2");
    const gx_dim *routes[] = {form.tokens[0], gx_dim_constant(inference->algebra, experts)};
    GX_TRY(gx_rule_shape_is(inference, LOGITS, 2, routes));
    GX_TRY(gx_rule_type_is(inference, ROUTER_WEIGHTS, inference->inputs[TOKENS]->type));
    GX_TRY(gx_rule_shape_is(inference, ROUTER_WEIGHTS, 2, routes));
    return gx_rule_output_like(inference, 0, inference->inputs[TOKENS]);
}

static const gx_expr *swiglu(gx_lowering *lowering, const gx_expr *gate, const gx_expr *linear) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    double limit = gx_node_float(node, "swiglu_limit", INFINITY);
    bool limits_after = gx_node_int(node, "swiglu_limit_after_activation", 0) == 1;
    if (limit != INFINITY)
        linear = gx_clamp(algebra, linear, -limit, limit);
    if (limit != INFINITY && !limits_after)
        gate = gx_minimum(algebra, gate, gx_like(algebra, gate, limit));
    const gx_expr *steep = gx_affine(algebra, gate, gx_node_float(node, "activation_alpha", 1), 0);
    gate = gx_mul(algebra, gate, gx_sigmoid(algebra, steep));
    if (limit != INFINITY && limits_after)
        gate = gx_minimum(algebra, gate, gx_like(algebra, gate, limit));
    return gx_mul(algebra, gate,
                  gx_affine(algebra, linear, 1, gx_node_float(node, "activation_beta", 0)));
}

static const gx_expr *activate(gx_algebra *algebra, activation kind, const gx_expr *value) {
    if (kind == GELU || kind == GEGLU)
        return gx_gelu_tanh(algebra, value);
    if (kind == SILU)
        return gx_mul(algebra, value, gx_sigmoid(algebra, value));
    if (kind == IDENTITY)
        return value;
    value = gx_relu(algebra, value);
    return kind == RELU2 ? gx_mul(algebra, value, value) : value;
}

static gx_prim *inner_layer(gx_lowering *lowering, const experts_form *form,
                            const gx_groups *groups) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *first =
        gx_lower_projection(lowering, &form->projections[GX_FC1], groups->rows, groups);
    gx_prim *second =
        form->gating != SEPARATE
            ? first
            : gx_lower_projection(lowering, &form->projections[GX_FC3], groups->rows, groups);
    int64_t inner = form->projections[GX_FC2].depth;
    const gx_dim *shape[] = {first->shape[0], first->shape[1], gx_dim_constant(algebra, inner)};
    gx_prim *map = gx_lower_map(lowering, groups->rows->type, GX_COUNT(shape), shape);
    const gx_dim *column =
        gx_dim_affine(algebra, map->index[2], form->gating == INTERLEAVED ? 2 : 1, 0);
    int64_t distance = form->gating == HALVES ? inner : form->gating == INTERLEAVED;
    const gx_expr *gate = gx_lower_load_along(lowering, first, map->index, 2, column);
    const gx_expr *linear = gx_lower_load_along(lowering, second, map->index, 2,
                                                gx_dim_affine(algebra, column, 1, distance));
    if (form->activation == SWIGLU)
        map->body = swiglu(lowering, gate, linear);
    else if (form->gating == UNGATED)
        map->body = activate(algebra, form->activation, gate);
    else
        map->body = gx_mul(algebra, activate(algebra, form->activation, gate), linear);
    return map;
}

static gx_status lower_experts(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    experts_form form;
    GX_TRY(read_experts(&inference, &form));
    const gx_projection *down = &form.projections[GX_FC2];
    gx_prim *tokens = gx_lower_reshape(lowering, lowering->sources[TOKENS], 2, form.tokens);
    const gx_dim *routes[] = {form.tokens[0], gx_dim_constant(algebra, down->experts)};
    gx_choices choices =
        gx_lower_choices(lowering, gx_lower_reshape(lowering, lowering->sources[LOGITS], 2, routes),
                         gx_lower_source(lowering, ROUTER_WEIGHTS));
    gx_groups groups = gx_lower_groups(lowering, tokens, choices.experts, down->experts);
    gx_prim *rows =
        gx_lower_projection(lowering, down, inner_layer(lowering, &form, &groups), &groups);
    const gx_dim *flat[] = {gx_dim_product(algebra, rows->shape, 2), form.tokens[1]};
    rows = gx_lower_reshape(lowering, rows, GX_COUNT(flat), flat);

    gx_prim *mixed = gx_lower_map(lowering, tokens->type, 2, form.tokens);
    gx_axis choice = gx_axis_new(algebra, choices.weights->shape[1]);
    const gx_dim *at[] = {mixed->index[0], choice.index};
    const gx_dim *place =
        gx_dim_from_data(algebra, gx_expr_load(algebra, groups.places, at), flat[0]);
    const gx_expr *weight = gx_expr_load(algebra, choices.weights, at);

    /* In a step, a few exponentials for each channel cost less than a launch. */
    if (!groups.counts && choices.are_weights_short)
        weight = gx_expr_rewrite(algebra, choices.weights->body,
                                 &(gx_rewrite){GX_COUNT(at), choices.weights->index, at});
    mixed->body = gx_short_sum(
        algebra, choice,
        gx_mul(algebra, weight, gx_lower_load_along(lowering, rows, mixed->index, 0, place)));
    return gx_lower_finish(lowering, 0, mixed);
}

static const gx_op ops[] = {
    {"MoE", 1, {3, 8}, 0, infer_experts, lower_experts},
    {"QMoE", 1, {3, QUANTIZED_INPUTS}, 0, infer_experts, lower_experts},
};

const gx_op_family gx_ops_experts = {"com.microsoft", ops, GX_COUNT(ops)};
