#include "ir/ops/delta_rule.h"

/* Up to so many tokens, keeping each one's state costs less than a chunk does. */
#define FEW_TOKENS 8

const gx_dim *gx_delta_output_heads(gx_algebra *algebra, const gx_delta_layer *layer) {
    return gx_dim_max(algebra, layer->queries->shape[GX_HEAD], layer->values->shape[GX_HEAD]);
}

const gx_dim *gx_shared_head(gx_algebra *algebra, const gx_prim *source, const gx_dim *head,
                             const gx_dim *count) {
    return gx_dim_div(algebra, head, gx_dim_div(algebra, count, source->shape[GX_HEAD]));
}

/* A token, in one of `heads` heads. */
typedef struct moment {
    gx_lowering *lowering;
    const gx_delta_layer *layer;
    const gx_dim *heads;
    const gx_dim *sample;
    const gx_dim *head;
    const gx_dim *token;
} moment;

static gx_dtype working_type(const gx_delta_layer *layer) {
    return gx_computing_type(layer->queries->type);
}

static bool decays_by_channel(const gx_delta_layer *layer) {
    return layer->decay && !gx_dim_is(layer->decay->shape[GX_CHANNEL], 1);
}

static const gx_expr *load_row(const moment *now, gx_prim *source, const gx_dim *row,
                               const gx_dim *channel) {
    gx_algebra *algebra = now->lowering->algebra;
    const gx_dim *at[] = {now->sample, gx_shared_head(algebra, source, now->head, now->heads), row,
                          channel};
    return gx_expr_cast(algebra, working_type(now->layer),
                        gx_lower_load_broadcast(now->lowering, source, GX_HEADS_RANK, at));
}

static const gx_expr *load_input(const moment *now, gx_prim *source, const gx_dim *channel) {
    return load_row(now, source, now->token, channel);
}

static const gx_expr *load_past(const moment *now, const gx_dim *row, const gx_dim *column) {
    return now->layer->past ? load_row(now, now->layer->past, row, column)
                            : gx_expr_real(now->lowering->algebra, working_type(now->layer), 0);
}

/* The row `row` of a column of the state, once it has decayed. */
static const gx_expr *decayed(const moment *now, const gx_expr *state, const gx_dim *row) {
    gx_algebra *algebra = now->lowering->algebra;
    gx_prim *decay = now->layer->decay;
    return decay ? gx_mul(algebra, state, gx_exp(algebra, load_input(now, decay, row))) : state;
}

/* What the key is multiplied by in one column. `state` is that column, along `rows`. */
static const gx_expr *written(const moment *now, const gx_expr *state, gx_axis rows,
                              const gx_dim *column) {
    gx_algebra *algebra = now->lowering->algebra;
    const gx_delta_layer *layer = now->layer;
    const gx_expr *value = load_input(now, layer->values, column);
    if (!layer->rate)
        return value;
    const gx_expr *key = load_input(now, layer->keys, rows.index);
    if (decays_by_channel(layer))
        key = decayed(now, key, rows.index);
    const gx_expr *recalled =
        gx_expr_reduce(algebra, GX_EXPR_ADD, rows, gx_mul(algebra, state, key));
    if (!decays_by_channel(layer))
        recalled = decayed(now, recalled, NULL);
    return gx_mul(algebra, load_input(now, layer->rate, NULL), gx_sub(algebra, value, recalled));
}

static const gx_expr *updated(const moment *now, const gx_expr *state, const gx_dim *row,
                              const gx_expr *write) {
    gx_algebra *algebra = now->lowering->algebra;
    return gx_add(algebra, decayed(now, state, row),
                  gx_mul(algebra, load_input(now, now->layer->keys, row), write));
}

static moment moment_of(gx_lowering *lowering, const gx_delta_layer *layer, const gx_prim *map,
                        const gx_dim *token) {
    return (moment){lowering, layer, map->shape[GX_HEAD], map->index[GX_BATCH], map->index[GX_HEAD],
                    token};
}

static gx_prim *begin_state(gx_lowering *lowering, const gx_delta_layer *layer) {
    const gx_dim *const *values = layer->values->shape;
    const gx_dim *shape[] = {values[GX_BATCH], values[GX_HEAD], layer->keys->shape[GX_CHANNEL],
                             values[GX_CHANNEL]};
    return gx_lower_map(lowering, working_type(layer), GX_HEADS_RANK, shape);
}

/* `states` is [batch, heads, tokens * key channels, value channels]. */
static gx_prim *read_out(gx_lowering *lowering, const gx_delta_layer *layer, gx_prim *states) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *const *values = layer->values->shape;
    const gx_dim *shape[] = {values[GX_BATCH], gx_delta_output_heads(algebra, layer),
                             values[GX_TOKEN], values[GX_CHANNEL]};
    gx_prim *map = gx_lower_map(lowering, states->type, GX_HEADS_RANK, shape);
    moment now = moment_of(lowering, layer, map, map->index[GX_TOKEN]);
    gx_axis rows = gx_axis_new(algebra, layer->keys->shape[GX_CHANNEL]);
    const gx_dim *row =
        gx_dim_add(algebra, gx_dim_mul(algebra, now.token, rows.extent), rows.index);
    const gx_expr *term = gx_mul(algebra, load_row(&now, states, row, map->index[GX_CHANNEL]),
                                 load_input(&now, layer->queries, rows.index));
    map->body = gx_affine(algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, rows, term),
                          gx_attention_scale(lowering, rows.extent), 0);
    return map;
}

/* One token: the state is read as it lies, and written once. */
static gx_delta_results take_step(gx_lowering *lowering, const gx_delta_layer *layer) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    gx_prim *writes =
        gx_lower_map(lowering, working_type(layer), GX_HEADS_RANK, layer->values->shape);
    moment now = moment_of(lowering, layer, writes, zero);
    gx_axis rows = gx_axis_new(algebra, layer->keys->shape[GX_CHANNEL]);
    const gx_dim *column = writes->index[GX_CHANNEL];
    writes->body = written(&now, load_past(&now, rows.index, column), rows, column);

    gx_prim *state = begin_state(lowering, layer);
    const gx_dim *row = state->index[GX_TOKEN];
    column = state->index[GX_CHANNEL];
    now = moment_of(lowering, layer, state, zero);
    state->body =
        updated(&now, load_past(&now, row, column), row, load_input(&now, writes, column));
    return (gx_delta_results){read_out(lowering, layer, state), state};
}

/* Each column of a head's state evolves alone, so it is a row of the recurrence. Step 0 is the past
 * state, and step t + 1 follows token t. The result is [batch, heads, steps, key, value channels].
 */
static gx_prim *evolve(gx_lowering *lowering, const gx_delta_layer *layer) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *const *values = layer->values->shape;
    const gx_dim *split[] = {values[GX_BATCH], values[GX_HEAD], values[GX_CHANNEL],
                             gx_dim_affine(algebra, values[GX_TOKEN], 1, 1),
                             layer->keys->shape[GX_CHANNEL]};
    const gx_dim *shape[] = {gx_dim_product(algebra, split, 3), split[3], split[4]};
    gx_prim *states = gx_lower_prim(lowering, GX_PRIM_RECURRENCE, working_type(layer), 3, shape);
    const gx_dim *line[3];
    gx_dim_unflatten(algebra, states->index[0], split, 3, line);
    moment now = {lowering, layer,   values[GX_HEAD],
                  line[0],  line[1], gx_dim_affine(algebra, states->index[1], 1, -1)};
    const gx_dim *row = states->index[2];
    states->body = load_past(&now, row, line[2]);
    if (!gx_dim_is(shape[1], 1)) {
        gx_axis rows = gx_axis_new(algebra, shape[2]);
        const gx_dim *along[] = {states->index[0], now.token, rows.index};
        const gx_expr *write = written(&now, gx_expr_load(algebra, states, along), rows, line[2]);
        states->body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, states->index[1], gx_dim_constant(algebra, 1)),
            states->body,
            updated(&now, gx_lower_load_along(lowering, states, along, 2, row), row, write));
    }
    return gx_lower_move_axis(lowering, gx_lower_reshape(lowering, states, GX_COUNT(split), split),
                              2, 4);
}

static gx_delta_results take_each_step(gx_lowering *lowering, const gx_delta_layer *layer) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *one = gx_dim_constant(algebra, 1);
    const gx_dim *tokens = layer->values->shape[GX_TOKEN];
    gx_prim *states = evolve(lowering, layer);
    gx_prim *after = gx_lower_slice(lowering, states, GX_TOKEN, one, tokens);
    const gx_dim *shape[] = {states->shape[GX_BATCH], states->shape[GX_HEAD], states->shape[3],
                             states->shape[4]};
    gx_delta_results results = {
        .state = gx_lower_reshape(lowering, gx_lower_slice(lowering, states, GX_TOKEN, tokens, one),
                                  GX_HEADS_RANK, shape),
        .history = gx_lower_move_axis(lowering, after, GX_TOKEN, GX_HEAD)};
    shape[GX_TOKEN] = gx_dim_mul(algebra, tokens, shape[GX_TOKEN]);
    results.outputs =
        read_out(lowering, layer, gx_lower_reshape(lowering, after, GX_HEADS_RANK, shape));
    return results;
}

static gx_delta_results take_best_form(gx_lowering *lowering, const gx_delta_layer *layer,
                                       bool wants_history) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *tokens = layer->values->shape[GX_TOKEN];
    if (!wants_history && gx_dim_is(tokens, 1))
        return take_step(lowering, layer);
    if (wants_history || decays_by_channel(layer) || gx_dim_is_small(algebra, tokens, FEW_TOKENS))
        return take_each_step(lowering, layer);
    return gx_lower_delta_chunks(lowering, layer);
}

/* ---- The whole recurrence, for backends that have a kernel for it ---- */

static gx_prim *convert(gx_lowering *lowering, gx_prim *source, size_t output) {
    gx_dtype type =
        gx_node_has_output(lowering->node, output) ? lowering->outputs[output].type : source->type;
    gx_prim *map = gx_lower_map(lowering, type, source->rank, source->shape);
    map->body =
        gx_expr_cast(lowering->algebra, type, gx_expr_load(lowering->algebra, source, map->index));
    return map;
}

static gx_axis axis_of(const gx_prim *prim, size_t axis) {
    return (gx_axis){prim->index[axis], prim->shape[axis]};
}

/* `rule` has its axes. */
static void describe(gx_lowering *lowering, const gx_delta_layer *layer, gx_prim_delta_rule rule,
                     gx_prim *result, bool has_queries) {
    gx_algebra *algebra = lowering->algebra;
    moment now = {lowering,          layer,           rule.head.extent,
                  rule.sample.index, rule.head.index, rule.token.index};
    if (has_queries)
        rule.query = gx_affine(algebra, load_input(&now, layer->queries, rule.depth.index),
                               gx_attention_scale(lowering, rule.depth.extent), 0);
    rule.key = load_input(&now, layer->keys, rule.depth.index);
    rule.value = load_input(&now, layer->values, rule.column.index);
    rule.decay = layer->decay ? gx_exp(algebra, load_input(&now, layer->decay, NULL))
                              : gx_expr_real(algebra, GX_F32, 1);
    rule.rate = layer->rate ? load_input(&now, layer->rate, NULL) : NULL;
    rule.past = load_past(&now, rule.depth.index, rule.column.index);
    result->delta_rule = gx_arena_copy(gx_algebra_arena(algebra), &rule, 1, sizeof rule);
}

gx_delta_results gx_lower_delta_rule(gx_lowering *lowering, const gx_delta_layer *layer,
                                     bool wants_history) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *tokens = layer->values->shape[GX_TOKEN];
    gx_delta_results results = take_best_form(lowering, layer, wants_history);
    size_t depth = layer->is_state_turned ? GX_CHANNEL : GX_TOKEN;
    size_t column = layer->is_state_turned ? GX_TOKEN : GX_CHANNEL;
    gx_prim *outputs = results.outputs =
        convert(lowering, gx_lower_move_axis(lowering, results.outputs, GX_HEAD, GX_TOKEN), 0);
    gx_prim *state = results.state =
        convert(lowering, gx_lower_move_axis(lowering, results.state, GX_TOKEN, depth), 1);
    if (wants_history || decays_by_channel(layer) || working_type(layer) != GX_F32 ||
        gx_dim_is(tokens, 0))
        return results;
    describe(lowering, layer,
             (gx_prim_delta_rule){axis_of(outputs, 0), axis_of(outputs, 2), axis_of(outputs, 1),
                                  gx_axis_new(algebra, state->shape[depth]), axis_of(outputs, 3)},
             outputs, true);
    describe(lowering, layer,
             (gx_prim_delta_rule){axis_of(state, GX_BATCH), axis_of(state, GX_HEAD),
                                  gx_axis_new(algebra, tokens), axis_of(state, depth),
                                  axis_of(state, column)},
             state, false);
    return results;
}
