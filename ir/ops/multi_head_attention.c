/* MultiHeadAttention of com.microsoft with its twin for decoding, and Attention and QAttention,
 * which project first. */
#include "ir/ops/families.h"
#include "ir/ops/heads.h"
#include "ir/ops/product.h"
#include "ir/ops/quantize.h"
#include "ir/ops/shared_cache.h"
#include "ir/ops/statistics.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    PARTS
};

/* Where an operator has its inputs. */
typedef struct input_layout {
    size_t bias;
    size_t mask;
    size_t attention_bias;
    size_t past;
    size_t past_length; /* of a cache that is shared with the output */
    size_t beams;
} input_layout;

static const input_layout separate_inputs = {3, 4, 5, 6, 8, 9};
static const input_layout decoder_inputs = {10, 3, 4, 5, 7, 9};
static const input_layout projected_inputs = {2, 3, 5, 4, 6, GX_NO_INPUT};
static const input_layout quantized_inputs = {2, 5, GX_NO_INPUT, 8, GX_NO_INPUT, GX_NO_INPUT};

enum {
    WEIGHTS = 1,
    QUANTIZED_SCALES = 3,     /* of the input, and then of the weights */
    QUANTIZED_ZERO_POINTS = 6 /* likewise */
};

static const input_layout *layout_of(const gx_node *node) {
    if (gx_node_is(node, "Attention") || gx_node_is(node, "QAttention"))
        return gx_node_is(node, "QAttention") ? &quantized_inputs : &projected_inputs;
    return gx_node_is(node, "MultiHeadAttention") ? &separate_inputs : &decoder_inputs;
}

static gx_status check_supported(const gx_inference *inference, const input_layout *layout) {
    static const char *const names[] = {"do_rotary", "past_present_share_buffer"};
    for (size_t name = 0; name < GX_COUNT(names); name++)
        if (gx_node_int(inference->node, names[name], 0) != 0)
            return gx_fail(inference->error, GX_UNSUPPORTED, "%s is not supported", names[name]);
    if (gx_rule_input(inference, layout->past_length))
        return gx_fail(inference->error, GX_UNSUPPORTED, "past_sequence_length is not supported");
    return GX_OK;
}

/* A mask of one axis holds the end of each sample's keys; one twice as long then has the starts. */
static gx_status check_mask(const gx_inference *inference, size_t input, const gx_shape *scores) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *mask = gx_rule_input(inference, input);
    const gx_dim *batch = scores->dims[GX_BATCH];
    GX_TRY(gx_rule_type_is(inference, input, GX_I32));
    GX_TRY(gx_rule_rank(inference, input, 1, 3));
    if (!mask)
        return GX_OK;
    if (mask->rank > 1) {
        const gx_dim *shape[] = {batch, scores->dims[GX_TOKEN], scores->dims[GX_KEY]};
        shape[mask->rank - 1] = scores->dims[GX_KEY];
        return gx_rule_broadcasts_to(inference, input, mask->rank, shape);
    }
    if (gx_dim_equal(algebra, mask->shape[0], gx_dim_affine(algebra, batch, 2, 0)) ||
        gx_dim_equal(algebra, mask->shape[0], gx_dim_affine(algebra, batch, 3, 2)))
        return GX_OK;
    return gx_rule_shape_is(inference, input, 1, &batch);
}

/* `heads` include the cache. Sets output 0, and gives the shape of the scores. */
static gx_status infer_attended(const gx_inference *inference, const input_layout *layout,
                                gx_dtype type, const gx_shape *heads, gx_shape *scores) {
    GX_TRY(gx_rule_attention(inference, &heads[QUERIES], &heads[KEYS], &heads[VALUES]));
    *scores = heads[QUERIES];
    scores->dims[GX_KEY] = heads[KEYS].dims[GX_TOKEN];
    GX_TRY(check_mask(inference, layout->mask, scores));
    GX_TRY(gx_rule_type_is(inference, layout->bias, type));
    GX_TRY(gx_rule_type_is(inference, layout->past, type));
    GX_TRY(gx_rule_type_is(inference, layout->attention_bias, type));
    GX_TRY(gx_rule_broadcasts_to(inference, layout->attention_bias, scores->rank, scores->dims));
    return gx_rule_heads_output(inference, type, &heads[QUERIES], heads[VALUES].dims[GX_CHANNEL]);
}

/* The channels of the parts before `end`, over all their heads. */
static const gx_dim *width_before(gx_algebra *algebra, const gx_shape *heads, size_t end) {
    const gx_dim *width = gx_dim_constant(algebra, 0);
    for (size_t part = 0; part < end; part++)
        width = gx_dim_add(
            algebra, width,
            gx_dim_mul(algebra, heads[part].dims[GX_HEAD], heads[part].dims[GX_CHANNEL]));
    return width;
}

static const gx_expr *is_kept(gx_lowering *lowering, gx_prim *mask, const gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *batch = scores->shape[GX_BATCH];
    const gx_dim *at[] = {scores->index[GX_BATCH], scores->index[GX_TOKEN], scores->index[GX_KEY]};
    if (mask->rank > 1) {
        at[mask->rank - 1] = scores->index[GX_KEY];
        return gx_less(algebra, gx_expr_integer(algebra, GX_I32, 0),
                       gx_lower_load_broadcast(lowering, mask, mask->rank, at));
    }
    const gx_expr *key = gx_expr_index(algebra, GX_I32, scores->index[GX_KEY]);
    const gx_expr *is_before_end = gx_less(algebra, key, gx_expr_load(algebra, mask, at));
    if (!gx_dim_equal(algebra, mask->shape[0], gx_dim_affine(algebra, batch, 2, 0)))
        return is_before_end;
    const gx_expr *start = gx_lower_load_flat(lowering, mask, gx_dim_add(algebra, batch, at[0]));
    return gx_and(algebra, is_before_end, gx_less_equal(algebra, start, key));
}

/* `heads` include `past_count` tokens of cache. Returns the scores before the softmax. */
static gx_prim *attend(gx_lowering *lowering, const input_layout *layout, gx_prim *const *heads,
                       const gx_dim *past_count) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *mask = gx_lower_source(lowering, layout->mask);
    gx_prim *scores =
        gx_lower_rescore(lowering, gx_lower_scores(lowering, heads[QUERIES], heads[KEYS]));
    if (gx_lower_source(lowering, layout->attention_bias))
        scores->body = gx_add(algebra, scores->body,
                              gx_lower_operand(lowering, layout->attention_bias, scores));
    if (mask) {
        double filter = gx_node_float(lowering->node, "mask_filter_value", -10000);
        scores->body = gx_expr_select(algebra, is_kept(lowering, mask, scores), scores->body,
                                      gx_affine(algebra, scores->body, 1, filter));
    }
    if (gx_node_int(lowering->node, "unidirectional", 0) &&
        !gx_dim_equal_to(algebra, scores->shape[GX_TOKEN], 1)) {
        const gx_dim *end =
            gx_dim_add(algebra, past_count, gx_dim_affine(algebra, scores->index[GX_TOKEN], 1, 1));
        gx_mask_scores(algebra, scores, gx_expr_index_less(algebra, scores->index[GX_KEY], end));
    }
    gx_prim *weights = gx_lower_softmax(lowering, heads[VALUES]->type, scores, false);
    gx_lower_finish_heads(lowering, gx_lower_mix(lowering, weights, heads[VALUES]));
    return scores;
}

/* ---- MultiHeadAttention ---- */

/* Parts may be packed into one input as [batch, tokens, heads, parts, channels]. */
enum {
    PACKED_RANK = 5,
    PACKED_AXIS = 3
};

static size_t input_of_part(const gx_fact *const *inputs, size_t part) {
    if (inputs[QUERIES]->rank == PACKED_RANK || part == QUERIES)
        return QUERIES;
    return inputs[KEYS]->rank == PACKED_RANK ? KEYS : part;
}

static gx_status read_part(const gx_inference *inference, size_t part, gx_shape *out) {
    if (part == KEYS && inference->inputs[QUERIES]->rank != PACKED_RANK &&
        !gx_rule_input(inference, KEYS))
        return gx_rule_refuse(inference, "the keys are missing");
    size_t input = input_of_part(inference->inputs, part);
    const gx_fact *fact = gx_rule_input(inference, input);
    if (!fact)
        return gx_rule_refuse(inference, "the values are missing");
    if (fact->rank != PACKED_RANK)
        return gx_rule_heads(inference, input, "num_heads", out);
    *out =
        (gx_shape){GX_HEADS_RANK, {fact->shape[0], fact->shape[2], fact->shape[1], fact->shape[4]}};
    return gx_rule_size_is(inference, "the number of packed parts", fact->shape[PACKED_AXIS],
                           gx_dim_constant(inference->algebra, (int64_t)(PARTS - input)));
}

/* How many tokens a cache holds that is shared with the output; NULL for any other. */
static gx_status read_past_length(const gx_inference *inference, const gx_dim **out) {
    const input_layout *layout = layout_of(inference->node);
    bool has_length = gx_rule_input(inference, layout->past_length) != NULL;
    *out = NULL;
    if (!gx_rule_input(inference, layout->past))
        return GX_OK;
    if (gx_node_int(inference->node, "past_present_share_buffer",
                    layout == &separate_inputs && has_length) == 0)
        return gx_rule_input(inference, layout->beams)
                   ? gx_rule_refuse(inference, "cache_indirection needs a shared cache")
                   : GX_OK;
    if (!has_length)
        return gx_rule_refuse(inference, "past_present_share_buffer needs past_sequence_length");
    return gx_rule_size(inference, layout->past_length, out);
}

static gx_status infer_multi_head(const gx_inference *inference) {
    const input_layout *layout = layout_of(inference->node);
    const gx_dim *used = NULL;
    GX_TRY(read_past_length(inference, &used));
    gx_dtype type = inference->inputs[QUERIES]->type;
    gx_shape heads[PARTS] = {0};
    GX_TRY(gx_rule_one_type(inference, QUERIES, VALUES, GX_TYPES_FLOAT));
    for (size_t part = QUERIES; part < PARTS; part++)
        GX_TRY(read_part(inference, part, &heads[part]));
    const gx_dim *width = width_before(inference->algebra, heads, PARTS);
    GX_TRY(gx_rule_shape_is(inference, layout->bias, 1, &width));
    GX_TRY(gx_rule_type_is(inference, layout->past + 1, type));
    for (size_t part = KEYS; part < PARTS; part++) {
        size_t cache = layout->past + part - KEYS;
        GX_TRY(used ? gx_rule_shared_cache(inference, cache, layout->beams, used, &heads[part])
                    : gx_rule_append_cache(inference, cache, &heads[part]));
        gx_rule_output(inference, part, type, GX_HEADS_RANK,
                       used ? inference->inputs[cache]->shape : heads[part].dims);
    }
    gx_shape scores;
    GX_TRY(infer_attended(inference, layout, type, heads, &scores));
    return gx_rule_output(inference, PARTS, type, scores.rank, scores.dims);
}

/* One part by heads, with its bias. Keys and values that come by heads have had theirs. */
static gx_prim *lower_part(gx_lowering *lowering, const gx_shape *shapes, size_t part) {
    gx_algebra *algebra = lowering->algebra;
    size_t input = input_of_part(lowering->inputs, part);
    gx_prim *source = lowering->sources[input];
    gx_prim *bias = gx_lower_source(lowering, layout_of(lowering->node)->bias);
    if (source->rank == GX_HEADS_RANK)
        return source;
    if (source->rank == PACKED_RANK)
        source = gx_lower_slice(lowering, source, PACKED_AXIS,
                                gx_dim_constant(algebra, (int64_t)(part - input)),
                                gx_dim_constant(algebra, 1));
    gx_prim *heads = gx_lower_split_heads(lowering, source, &shapes[part]);
    if (!bias)
        return heads;
    gx_prim *map = gx_lower_rescore(lowering, heads);
    const gx_dim *within =
        gx_dim_add(algebra, gx_dim_mul(algebra, map->index[GX_HEAD], map->shape[GX_CHANNEL]),
                   map->index[GX_CHANNEL]);
    const gx_dim *entry = gx_dim_add(algebra, width_before(algebra, shapes, part), within);
    map->body = gx_add(algebra, map->body, gx_expr_load(algebra, bias, &entry));
    return map;
}

static gx_status lower_multi_head(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_shape shapes[PARTS] = {0};
    const input_layout *layout = layout_of(lowering->node);
    const gx_dim *used = NULL;
    GX_TRY(read_past_length(&inference, &used));
    gx_prim *heads[PARTS];
    for (size_t part = QUERIES; part < PARTS; part++) {
        GX_TRY(read_part(&inference, part, &shapes[part]));
        heads[part] = lower_part(lowering, shapes, part);
    }
    for (size_t part = KEYS; part < PARTS; part++) {
        gx_prim *past = gx_lower_source(lowering, layout->past + part - KEYS);
        heads[part] = used ? gx_lower_write_cache(lowering, past, used, heads[part])
                           : gx_lower_append_cache(lowering, past, heads[part]);
        gx_lower_optional(lowering, part, heads[part]);
        if (used)
            heads[part] =
                gx_lower_read_cache(lowering, heads[part], gx_lower_source(lowering, layout->beams),
                                    used, shapes[part].dims[GX_TOKEN]);
    }
    const gx_dim *past_count =
        gx_dim_sub(lowering->algebra, heads[KEYS]->shape[GX_TOKEN], shapes[KEYS].dims[GX_TOKEN]);
    gx_lower_optional(lowering, PARTS, attend(lowering, layout, heads, past_count));
    return GX_OK;
}

/* ---- Attention and QAttention; their cache is [2, batch, heads, tokens, channels] ---- */

static gx_status read_projection(const gx_inference *inference, gx_shape *heads) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *input = inference->inputs[0];
    const gx_fact *weights = inference->inputs[WEIGHTS];
    const gx_dim *count = NULL;
    GX_TRY(gx_rule_rank(inference, 0, 3, 3));
    GX_TRY(gx_rule_rank(inference, WEIGHTS, 2, 2));
    GX_TRY(gx_rule_head_count(inference, "num_heads", &count));
    int64_t third = gx_dim_pin(algebra, weights->shape[1]) / PARTS;
    for (size_t part = QUERIES; part < PARTS; part++) {
        int64_t width = gx_node_int_at(inference->node, "qkv_hidden_sizes", part, third);
        if (width < 0 || width > INT32_MAX)
            return gx_rule_refuse(inference, "qkv_hidden_sizes must be from 0 to %d", INT32_MAX);
        GX_TRY(gx_rule_split_heads(inference, input, gx_dim_constant(algebra, width), count,
                                   &heads[part]));
    }
    const gx_dim *shape[] = {input->shape[2], width_before(algebra, heads, PARTS)};
    GX_TRY(gx_rule_shape_is(inference, WEIGHTS, 2, shape));
    return gx_rule_shape_is(inference, layout_of(inference->node)->bias, 1, &shape[1]);
}

static gx_status infer_stacked_cache(const gx_inference *inference, size_t input, gx_dtype type,
                                     gx_shape *heads) {
    const gx_fact *past = gx_rule_input(inference, input);
    if (!past && !gx_node_has_output(inference->node, 1))
        return gx_rule_output(inference, 1, type, GX_HEADS_RANK, heads[KEYS].dims);
    GX_TRY(gx_rule_size_is(inference, "the head size of cached values",
                           heads[VALUES].dims[GX_CHANNEL], heads[KEYS].dims[GX_CHANNEL]));
    gx_shape stacked = {1, {gx_dim_constant(inference->algebra, 2)}};
    GX_TRY(gx_rule_append(inference, &stacked, GX_HEADS_RANK, heads[KEYS].dims));
    if (past) {
        GX_TRY(gx_rule_rank(inference, input, stacked.rank, stacked.rank));
        const gx_dim **tokens = &stacked.dims[1 + GX_TOKEN];
        *tokens = past->shape[1 + GX_TOKEN];
        GX_TRY(gx_rule_shape_is(inference, input, stacked.rank, stacked.dims));
        *tokens = gx_dim_add(inference->algebra, *tokens, heads[KEYS].dims[GX_TOKEN]);
        heads[KEYS].dims[GX_TOKEN] = heads[VALUES].dims[GX_TOKEN] = *tokens;
    }
    return gx_rule_output(inference, 1, type, stacked.rank, stacked.dims);
}

static gx_status infer_projected_as(const gx_inference *inference, gx_dtype type) {
    const input_layout *layout = layout_of(inference->node);
    gx_shape heads[PARTS] = {0};
    gx_shape scores;
    GX_TRY(check_supported(inference, layout));
    GX_TRY(read_projection(inference, heads));
    GX_TRY(infer_stacked_cache(inference, layout->past, type, heads));
    return infer_attended(inference, layout, type, heads, &scores);
}

static gx_status infer_projected(const gx_inference *inference) {
    GX_TRY(gx_rule_one_type(inference, 0, WEIGHTS, GX_TYPES_FLOAT));
    return infer_projected_as(inference, inference->inputs[0]->type);
}

static gx_status infer_quantized(const gx_inference *inference) {
    GX_TRY(infer_projected_as(inference, inference->inputs[quantized_inputs.bias]->type));
    GX_TRY(
        gx_rule_one_type(inference, quantized_inputs.bias, QUANTIZED_SCALES + 1, GX_TYPES_FLOAT));
    for (size_t input = 0; input <= WEIGHTS; input++) {
        const gx_dim *count = input == WEIGHTS ? inference->inputs[WEIGHTS]->shape[1]
                                               : gx_dim_constant(inference->algebra, 1);
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_INTEGER));
        GX_TRY(gx_rule_codes(inference, input, QUANTIZED_ZERO_POINTS + input));
        GX_TRY(gx_rule_broadcasts_to(inference, QUANTIZED_SCALES + input, 1, &count));
        GX_TRY(gx_rule_broadcasts_to(inference, QUANTIZED_ZERO_POINTS + input, 1, &count));
    }
    return GX_OK;
}

/* The input or the weights; if they are codes, less their zero point. */
static const gx_expr *load_factor(gx_lowering *lowering, size_t input, const gx_dim *const *at) {
    gx_prim *source = lowering->sources[input];
    const gx_expr *element = gx_expr_load(lowering->algebra, source, at);
    if (gx_dtype_is_float(source->type))
        return element;
    gx_prim *zero_point = gx_lower_source(lowering, QUANTIZED_ZERO_POINTS + input);
    return gx_level_of(lowering->algebra, element,
                       zero_point ? gx_lower_load_broadcast(lowering, zero_point, source->rank, at)
                                  : NULL);
}

static gx_prim *project(gx_lowering *lowering, const input_layout *layout) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *input = lowering->sources[0];
    bool is_quantized = layout == &quantized_inputs;
    gx_dtype operand_type = is_quantized ? GX_I32 : input->type;
    const gx_dim *shape[] = {input->shape[0], input->shape[1],
                             lowering->sources[WEIGHTS]->shape[1]};
    gx_prim *product = gx_product_begin(lowering, gx_computing_type(operand_type), 3, shape);
    const gx_dim *at[] = {product->index[0], product->index[1],
                          gx_product_depth(lowering, product, input->shape[2]), product->index[2]};
    gx_product_end(lowering, product, load_factor(lowering, 0, at),
                   load_factor(lowering, WEIGHTS, at + 2), operand_type);

    gx_prim *map = gx_lower_map(lowering, lowering->outputs[0].type, 3, shape);
    const gx_expr *sum =
        gx_expr_cast(algebra, map->type, gx_expr_load(algebra, product, map->index));
    if (is_quantized)
        sum = gx_mul(algebra, sum,
                     gx_mul(algebra, gx_lower_operand(lowering, QUANTIZED_SCALES, map),
                            gx_lower_operand(lowering, QUANTIZED_SCALES + 1, map)));
    map->body =
        gx_scale_and_shift(lowering, sum, NULL, gx_lower_source(lowering, layout->bias), map);
    return map;
}

static gx_prim *unstack(gx_lowering *lowering, gx_prim *stack, size_t part) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *layer =
        gx_lower_slice(lowering, stack, 0, gx_dim_constant(algebra, (int64_t)(part - KEYS)),
                       gx_dim_constant(algebra, 1));
    return gx_lower_reshape(lowering, layer, GX_HEADS_RANK, stack->shape + 1);
}

static gx_status lower_projected(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    const input_layout *layout = layout_of(lowering->node);
    gx_prim *past = gx_lower_source(lowering, layout->past);
    gx_shape shapes[PARTS] = {0};
    GX_TRY(read_projection(&inference, shapes));
    gx_prim *projected = project(lowering, layout);
    gx_prim *heads[PARTS];
    for (size_t part = QUERIES; part < PARTS; part++) {
        gx_prim *own = gx_lower_slice(lowering, projected, 2, width_before(algebra, shapes, part),
                                      width_before(algebra, shapes + part, 1));
        heads[part] = gx_lower_split_heads(lowering, own, &shapes[part]);
        if (past && part != QUERIES)
            heads[part] =
                gx_lower_append_cache(lowering, unstack(lowering, past, part), heads[part]);
    }
    if (gx_node_has_output(lowering->node, 1))
        gx_lower_finish(lowering, 1, gx_lower_concat(lowering, heads + KEYS, 2, GX_BATCH));
    attend(lowering, layout, heads, past ? past->shape[1 + GX_TOKEN] : gx_dim_constant(algebra, 0));
    return GX_OK;
}

static const gx_op ops[] = {
    {"MultiHeadAttention", 1, {1, 10}, GX_INPUT(8), infer_multi_head, lower_multi_head},
    {"DecoderMaskedMultiHeadAttention",
     1,
     {1, 11},
     GX_INPUT(7),
     infer_multi_head,
     lower_multi_head},
    {"Attention", 1, {2, 7}, 0, infer_projected, lower_projected},
    {"QAttention", 1, {5, 9}, 0, infer_quantized, lower_projected},
};

const gx_op_family gx_ops_multi_head_attention = {"com.microsoft", ops, GX_COUNT(ops)};
