#include "ir/ops/heads.h"

#include "ir/ops/product.h"

#include <inttypes.h>
#include <math.h>

/* Kernels are specialised for the number and size of heads, even where a file leaves them open. */
static const gx_dim *fixed(gx_algebra *algebra, const gx_dim *size) {
    return gx_dim_constant(algebra, gx_dim_pin(algebra, size));
}

gx_status gx_rule_head_count(const gx_inference *inference, const char *name, const gx_dim **out) {
    int64_t count = gx_node_int(inference->node, name, 0);
    *out = gx_dim_constant(inference->algebra, count);
    if (count < 1 || count > INT32_MAX)
        return gx_rule_refuse(inference, "%s must be given, and from 1 to %d", name, INT32_MAX);
    return GX_OK;
}

gx_status gx_rule_split_heads(const gx_inference *inference, const gx_fact *tokens,
                              const gx_dim *width, const gx_dim *heads, gx_shape *out) {
    gx_algebra *algebra = inference->algebra;
    int64_t count = gx_dim_pin(algebra, heads);
    if (count < 1 || !gx_dim_multiple_of(algebra, width, count))
        return gx_rule_refuse(inference, "%" PRId64 " channels do not split into %" PRId64 " heads",
                              gx_dim_value(algebra, width), count);
    const gx_dim *channels = gx_dim_constant(algebra, gx_dim_pin(algebra, width) / count);
    *out = (gx_shape){GX_HEADS_RANK, {tokens->shape[0], heads, tokens->shape[1], channels}};
    return GX_OK;
}

gx_status gx_rule_heads(const gx_inference *inference, size_t input, const char *name,
                        gx_shape *out) {
    const gx_fact *fact = inference->inputs[input];
    GX_TRY(gx_rule_rank(inference, input, 3, GX_HEADS_RANK));
    *out = gx_shape_of(fact);
    if (fact->rank == GX_HEADS_RANK)
        return GX_OK;
    const gx_dim *heads = NULL;
    GX_TRY(gx_rule_head_count(inference, name, &heads));
    return gx_rule_split_heads(inference, fact, fact->shape[2], heads, out);
}

gx_status gx_rule_attention(const gx_inference *inference, const gx_shape *queries,
                            const gx_shape *keys, const gx_shape *values) {
    static const char *const names[] = {"the batch size of the values",
                                        "the number of heads of values", "the number of values"};
    gx_algebra *algebra = inference->algebra;
    for (size_t axis = 0; axis < GX_CHANNEL; axis++)
        GX_TRY(gx_rule_size_is(inference, names[axis], values->dims[axis], keys->dims[axis]));
    GX_TRY(gx_rule_size_is(inference, "the batch size of the keys", keys->dims[GX_BATCH],
                           queries->dims[GX_BATCH]));
    GX_TRY(gx_rule_size_is(inference, "the head size of the keys", keys->dims[GX_CHANNEL],
                           queries->dims[GX_CHANNEL]));
    int64_t shared = gx_dim_pin(algebra, keys->dims[GX_HEAD]);
    if (shared < 1 || !gx_dim_multiple_of(algebra, queries->dims[GX_HEAD], shared))
        return gx_rule_refuse(inference,
                              "%" PRId64 " heads of queries cannot share %" PRId64 " heads of keys",
                              gx_dim_value(algebra, queries->dims[GX_HEAD]), shared);
    return GX_OK;
}

gx_status gx_rule_append_cache(const gx_inference *inference, size_t cache, gx_shape *heads) {
    const gx_fact *past = gx_rule_input(inference, cache);
    if (!past)
        return GX_OK;
    GX_TRY(gx_rule_rank(inference, cache, GX_HEADS_RANK, GX_HEADS_RANK));
    gx_shape expected = *heads;
    expected.dims[GX_TOKEN] = past->shape[GX_TOKEN];
    const gx_dim *added = heads->dims[GX_TOKEN];
    *heads = gx_shape_of(past);
    heads->dims[GX_TOKEN] = gx_dim_add(inference->algebra, past->shape[GX_TOKEN], added);
    return gx_rule_shape_is(inference, cache, expected.rank, expected.dims);
}

gx_status gx_rule_heads_output(const gx_inference *inference, gx_dtype type,
                               const gx_shape *queries, const gx_dim *channels) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *split[] = {queries->dims[GX_BATCH], fixed(algebra, queries->dims[GX_HEAD]),
                             queries->dims[GX_TOKEN], fixed(algebra, channels)};
    if (inference->inputs[0]->rank == GX_HEADS_RANK)
        return gx_rule_output(inference, 0, type, GX_COUNT(split), split);
    const gx_dim *merged[] = {split[GX_BATCH], split[GX_TOKEN],
                              gx_dim_mul(algebra, split[GX_HEAD], split[GX_CHANNEL])};
    return gx_rule_output(inference, 0, type, GX_COUNT(merged), merged);
}

double gx_attention_scale(gx_lowering *lowering, const gx_dim *channels) {
    double scale = gx_node_float(lowering->node, "scale", 0);
    return scale != 0 ? scale : 1 / sqrt((double)gx_dim_pin(lowering->algebra, channels));
}

gx_prim *gx_lower_split_heads(gx_lowering *lowering, gx_prim *source, const gx_shape *heads) {
    const gx_dim *shape[] = {heads->dims[GX_BATCH], heads->dims[GX_TOKEN], heads->dims[GX_HEAD],
                             heads->dims[GX_CHANNEL]};
    return gx_lower_move_axis(lowering, gx_lower_reshape(lowering, source, GX_HEADS_RANK, shape),
                              GX_TOKEN, GX_HEAD);
}

gx_prim *gx_lower_heads(gx_lowering *lowering, size_t input, const gx_shape *heads) {
    gx_prim *source = lowering->sources[input];
    return source->rank == GX_HEADS_RANK ? source : gx_lower_split_heads(lowering, source, heads);
}

gx_status gx_lower_finish_heads(gx_lowering *lowering, gx_prim *heads) {
    if (lowering->outputs[0].rank != GX_HEADS_RANK)
        heads = gx_lower_move_axis(lowering, heads, GX_HEAD, GX_TOKEN);
    return gx_lower_finish(lowering, 0, heads);
}

gx_prim *gx_lower_append_cache(gx_lowering *lowering, gx_prim *cache, gx_prim *heads) {
    gx_prim *parts[] = {cache, heads};
    return cache ? gx_lower_concat(lowering, parts, GX_COUNT(parts), GX_TOKEN) : heads;
}

gx_prim *gx_lower_append_sink(gx_lowering *lowering, gx_prim *heads) {
    const gx_dim *shape[] = {heads->shape[GX_BATCH], heads->shape[GX_HEAD],
                             gx_dim_constant(lowering->algebra, 1), heads->shape[GX_CHANNEL]};
    gx_prim *zeros = gx_lower_map(lowering, heads->type, GX_HEADS_RANK, shape);
    zeros->body = gx_expr_real(lowering->algebra, heads->type, 0);
    return gx_lower_append_cache(lowering, heads, zeros);
}

void gx_score_sink(gx_algebra *algebra, gx_prim *scores, gx_prim *sinks) {
    const gx_dim *tokens = gx_dim_affine(algebra, scores->shape[GX_KEY], 1, -1);
    scores->body = gx_expr_select(
        algebra, gx_expr_index_less(algebra, scores->index[GX_KEY], tokens), scores->body,
        sinks ? gx_expr_load(algebra, sinks, &scores->index[GX_HEAD])
              : gx_like(algebra, scores->body, 0));
}

/* How many heads of `heads` use each one of `shared`. */
static const gx_dim *group_size(gx_algebra *algebra, const gx_prim *heads, const gx_prim *shared) {
    int64_t count = gx_dim_pin(algebra, heads->shape[GX_HEAD]);
    return gx_dim_constant(algebra, count / gx_dim_pin(algebra, shared->shape[GX_HEAD]));
}

gx_prim *gx_lower_scores(gx_lowering *lowering, gx_prim *queries, gx_prim *keys) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {queries->shape[GX_BATCH], queries->shape[GX_HEAD],
                             queries->shape[GX_TOKEN], keys->shape[GX_TOKEN]};
    gx_prim *product =
        gx_product_begin(lowering, gx_computing_type(queries->type), GX_HEADS_RANK, shape);
    const gx_dim *channel =
        gx_product_depth(lowering, product, fixed(algebra, queries->shape[GX_CHANNEL]));
    const gx_dim *shared =
        gx_dim_div(algebra, product->index[GX_HEAD], group_size(algebra, queries, keys));
    const gx_dim *key_at[] = {product->index[GX_BATCH], shared, product->index[GX_KEY], channel};
    gx_product_end(lowering, product,
                   gx_lower_load_along(lowering, queries, product->index, GX_CHANNEL, channel),
                   gx_expr_load(algebra, keys, key_at), queries->type);
    gx_prim *scores = gx_lower_rescore(lowering, product);
    scores->body = gx_affine(algebra, scores->body,
                             gx_attention_scale(lowering, queries->shape[GX_CHANNEL]), 0);
    return scores;
}

gx_prim *gx_lower_rescore(gx_lowering *lowering, gx_prim *scores) {
    gx_prim *map = gx_lower_map(lowering, scores->type, scores->rank, scores->shape);
    map->body = gx_expr_load(lowering->algebra, scores, map->index);
    return map;
}

gx_prim *gx_lower_softcap(gx_lowering *lowering, gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    double cap = gx_node_float(lowering->node, "softcap", 0);
    if (!(cap > 0))
        return scores;
    gx_prim *map = gx_lower_rescore(lowering, scores);
    map->body =
        gx_affine(algebra, gx_tanh(algebra, gx_affine(algebra, map->body, 1 / cap, 0)), cap, 0);
    return map;
}

void gx_mask_scores(gx_algebra *algebra, gx_prim *scores, const gx_expr *is_visible) {
    scores->body = gx_expr_select(algebra, is_visible, scores->body,
                                  gx_like(algebra, scores->body, -INFINITY));
}

/* The heads of a group are rows, like the tokens, so that they share each read of the values. */
gx_prim *gx_lower_mix(gx_lowering *lowering, gx_prim *weights, gx_prim *values) {
    enum {
        MEMBER = GX_TOKEN + 1,
        CHANNEL,
        RANK
    };
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *group = group_size(algebra, weights, values);
    const gx_dim *grouped[] = {weights->shape[GX_BATCH], fixed(algebra, values->shape[GX_HEAD]),
                               weights->shape[GX_TOKEN], group,
                               fixed(algebra, values->shape[GX_CHANNEL])};
    gx_prim *product = gx_product_begin(lowering, values->type, RANK, grouped);
    const gx_dim *const *own = product->index;
    const gx_dim *key = gx_product_depth(lowering, product, weights->shape[GX_KEY]);
    const gx_dim *head = gx_dim_add(algebra, gx_dim_mul(algebra, own[GX_HEAD], group), own[MEMBER]);
    const gx_dim *weight_at[] = {own[GX_BATCH], head, own[GX_TOKEN], key};
    const gx_dim *value_at[] = {own[GX_BATCH], own[GX_HEAD], key, own[CHANNEL]};
    gx_product_end(lowering, product, gx_expr_load(algebra, weights, weight_at),
                   gx_expr_load(algebra, values, value_at), values->type);

    const gx_dim *shape[] = {grouped[GX_BATCH], fixed(algebra, weights->shape[GX_HEAD]),
                             grouped[GX_TOKEN], grouped[CHANNEL]};
    return gx_lower_reshape(lowering, gx_lower_move_axis(lowering, product, MEMBER, GX_TOKEN),
                            GX_HEADS_RANK, shape);
}
