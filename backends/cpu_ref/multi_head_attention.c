/* MultiHeadAttention of com.microsoft with its twin for decoding, and Attention and QAttention,
 * which project first. */
#include "backends/cpu_ref/heads.h"

#include <math.h>
#include <string.h>

typedef struct masking {
    const gx_tensor *mask;
    const gx_tensor *bias;
    int64_t past;
    bool is_causal;
    double filter;
} masking;

static bool is_masked(const gx_tensor *mask, int64_t batch, const int64_t *at) {
    if (mask->rank == 2)
        return gx_ref_integer(mask, gx_ref_broadcast(mask, 2, (int64_t[]){at[0], at[3]})) <= 0;
    if (mask->rank == 3)
        return gx_ref_integer(mask, gx_ref_broadcast(mask, 3, (int64_t[]){at[0], at[2], at[3]})) <=
               0;
    bool has_starts = mask->shape[0] == 2 * batch;
    return at[3] >= gx_ref_integer(mask, at[0]) ||
           (has_starts && at[3] < gx_ref_integer(mask, batch + at[0]));
}

static double mask_score(const gx_ref_attention *attention, const int64_t *at, double score) {
    const masking *rules = attention->context;
    if (rules->is_causal && attention->queries.tokens > 1 && at[3] > rules->past + at[2])
        return -INFINITY;
    if (rules->bias)
        score += gx_ref_real(rules->bias, gx_ref_broadcast(rules->bias, 4, at));
    if (rules->mask && is_masked(rules->mask, attention->queries.batch, at))
        score += rules->filter;
    return score;
}

/* `heads` are the queries, keys and values, the last two after `past` tokens of cache. */
static gx_status attend(const gx_ref_call *call, const gx_ref_heads *heads, masking rules) {
    rules.is_causal = gx_node_int(call->node, "unidirectional", 0) != 0;
    rules.filter = gx_node_float(call->node, "mask_filter_value", -10000);
    gx_ref_attention attention = {call,
                                  heads[0],
                                  heads[1],
                                  heads[2],
                                  .mask = mask_score,
                                  .context = &rules,
                                  .trace = gx_ref_output(call, 3),
                                  .traced_stage = GX_REF_MASKED};
    gx_ref_attend(&attention);
    return GX_OK;
}

/* The input that holds a part. One of five axes packs it with the parts after it. */
static size_t holder_of(const gx_ref_call *call, size_t part) {
    size_t input = 0;
    while (input < part && call->inputs[input]->rank != 5)
        input++;
    return input;
}

static gx_ref_heads read_part(const gx_ref_call *call, size_t part) {
    size_t input = holder_of(call, part);
    const gx_tensor *tensor = call->inputs[input];
    if (tensor->rank != 5)
        return gx_ref_heads_of(call, tensor, gx_node_int(call->node, "num_heads", 1));
    gx_ref_heads heads = gx_ref_heads_of(call, tensor, tensor->shape[2]);
    heads.width = tensor->shape[4];
    heads.data += (int64_t)(part - input) * heads.width;
    return heads;
}

static void add_bias(const gx_ref_heads *heads, const gx_tensor *bias, int64_t start) {
    const int64_t shape[] = {heads->batch, heads->count, heads->tokens, heads->width};
    for (gx_ref_walk walk = gx_ref_walk_shape(4, shape); !walk.done; gx_ref_walk_next(&walk))
        gx_ref_head(heads, walk.at[0], walk.at[1], walk.at[2])[walk.at[3]] +=
            gx_ref_real(bias, start + walk.at[1] * heads->width + walk.at[3]);
}

/* Writes `heads` into `cache` after its first `used` tokens, and makes them each beam's history. */
static gx_status share_cache(const gx_ref_call *call, const gx_ref_heads *cache, int64_t used,
                             gx_ref_heads *heads) {
    const gx_tensor *beams = gx_ref_input(call, 9);
    int64_t width = beams ? beams->shape[1] : 1;
    for (int64_t sample = 0; sample < heads->batch; sample = gx_ref_next(call, sample))
        gx_ref_copy_tokens(cache, used, heads, sample, heads->tokens);
    *heads = gx_ref_heads_like(call, heads, used + heads->tokens);
    const int64_t shape[] = {heads->batch, heads->count, heads->tokens};
    for (gx_ref_walk row = gx_ref_walk_shape(3, shape); !row.done; gx_ref_walk_on(call, &row)) {
        int64_t beam = row.at[0] % width;
        if (width > 1 && row.at[2] < used)
            GX_TRY(gx_ref_index(call, gx_ref_integer(beams, row.at[0] * cache->tokens + row.at[2]),
                                width, false, &beam));
        memcpy(gx_ref_head(heads, row.at[0], row.at[1], row.at[2]),
               gx_ref_head(cache, row.at[0] / width * width + beam, row.at[1], row.at[2]),
               (size_t)heads->width * sizeof(double));
    }
    return GX_OK;
}

/* The mask is input `first`; the bias of the scores, the two pasts and their length follow it. */
static gx_status attend_separate(const gx_ref_call *call, const gx_tensor *bias, size_t first,
                                 bool shares_cache) {
    masking rules = {gx_ref_input(call, first), gx_ref_input(call, first + 1)};
    gx_ref_heads heads[3];
    int64_t start = 0;
    for (size_t part = 0; part < 3; part++) {
        heads[part] = read_part(call, part);
        if (bias && call->inputs[holder_of(call, part)]->rank != 4)
            add_bias(&heads[part], bias, start);
        start += heads[part].count * heads[part].width;
    }
    for (size_t part = 1; part < 3; part++) {
        const gx_tensor *past = gx_ref_input(call, first + 1 + part);
        gx_ref_heads cache = past ? gx_ref_heads_of(call, past, 1) : (gx_ref_heads){0};
        if (past && shares_cache && gx_ref_input(call, first + 2)) {
            rules.past = gx_ref_integer(call->inputs[first + 4], 0);
            GX_TRY(share_cache(call, &cache, rules.past, &heads[part]));
        } else {
            rules.past = cache.tokens;
            cache = heads[part] = gx_ref_append_cache(call, past ? &cache : NULL, &heads[part]);
        }
        gx_ref_store(gx_ref_output(call, part), cache.data);
    }
    return attend(call, heads, rules);
}

static gx_status run_multi_head(const gx_ref_call *call) {
    return attend_separate(call, gx_ref_input(call, 3), 4, gx_ref_input(call, 8) != NULL);
}

static gx_status run_decoder_masked(const gx_ref_call *call) {
    return attend_separate(call, gx_ref_input(call, 10), 3,
                           gx_node_int(call->node, "past_present_share_buffer", 0) != 0);
}

/* [batch, tokens, features] times [features, columns]. */
static double *project(const gx_ref_call *call, const gx_tensor *input, const gx_tensor *weights) {
    gx_ref_product product = {gx_ref_span(input, 0, 2), weights->shape[0], weights->shape[1],
                              gx_ref_widen(call, input), weights};
    product.depth_offsets = gx_ref_steps(call, product.depth, product.columns);
    product.column_offsets = gx_ref_steps(call, product.columns, 1);
    product.sums =
        gx_arena_alloc(call->arena, (size_t)product.rows, (size_t)product.columns * sizeof(double));
    gx_ref_multiply(call, &product);
    return product.sums;
}

/* Appends keys or values to their half of the stacked cache, and writes that half of the output. */
static gx_ref_heads update_stack(const gx_ref_call *call, const gx_tensor *past, int64_t half,
                                 const gx_ref_heads *heads) {
    gx_ref_heads cache = {0};
    if (past) {
        cache = gx_ref_heads_view(gx_ref_widen(call, past),
                                  &(gx_tensor){.rank = 4, .shape = past->shape + 1}, 1);
        cache.data += half * gx_tensor_count(past) / 2;
    }
    gx_ref_heads joined = gx_ref_append_cache(call, past ? &cache : NULL, heads);
    const gx_tensor *present = gx_ref_output(call, 1);
    int64_t count = present ? gx_tensor_count(present) / 2 : 0;
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position))
        gx_ref_set_real(present, half * count + position, joined.data[position]);
    return joined;
}

static gx_status attend_projected(const gx_ref_call *call, double *projected, const gx_tensor *past,
                                  masking rules) {
    const gx_tensor *bias = gx_ref_input(call, 2);
    const int64_t *shape = call->inputs[0]->shape;
    int64_t row = call->inputs[1]->shape[1];
    int64_t count = gx_node_int(call->node, "num_heads", 1);
    gx_ref_heads heads[3];
    int64_t start = 0;
    for (size_t part = 0; part < 3; part++) {
        int64_t width = gx_node_int_at(call->node, "qkv_hidden_sizes", part, row / 3) / count;
        heads[part] = (gx_ref_heads){projected + start, shape[0], count, shape[1], width,
                                     shape[1] * row,    width,    row};
        if (bias)
            add_bias(&heads[part], bias, start);
        if (part > 0)
            heads[part] = update_stack(call, past, (int64_t)part - 1, &heads[part]);
        start += count * width;
    }
    rules.past = past ? past->shape[3] : 0;
    return attend(call, heads, rules);
}

static gx_status run_projected(const gx_ref_call *call) {
    return attend_projected(call, project(call, call->inputs[0], call->inputs[1]),
                            gx_ref_input(call, 4),
                            (masking){gx_ref_input(call, 3), gx_ref_input(call, 5)});
}

/* Input 0 or 1 of QAttention; a scale and a zero point may vary along the last axis. */
static gx_tensor dequantized(const gx_ref_call *call, size_t input) {
    const gx_tensor *codes = call->inputs[input];
    const gx_tensor *scale = call->inputs[3 + input];
    const gx_tensor *zero = gx_ref_input(call, 6 + input);
    gx_tensor values = gx_ref_doubles(call, codes);
    for (gx_ref_walk walk = gx_ref_walk_of(codes); !walk.done; gx_ref_walk_on(call, &walk)) {
        double level = gx_ref_real(codes, walk.position);
        level -= zero ? gx_ref_real(zero, gx_ref_broadcast(zero, walk.rank, walk.at)) : 0;
        ((double *)values.data)[walk.position] =
            level * gx_ref_real(scale, gx_ref_broadcast(scale, walk.rank, walk.at));
    }
    return values;
}

static gx_status run_quantized(const gx_ref_call *call) {
    gx_tensor input = dequantized(call, 0);
    gx_tensor weights = dequantized(call, 1);
    return attend_projected(call, project(call, &input, &weights), gx_ref_input(call, 8),
                            (masking){gx_ref_input(call, 5)});
}

static const gx_ref_op ops[] = {
    {"MultiHeadAttention", run_multi_head},
    {"DecoderMaskedMultiHeadAttention", run_decoder_masked},
    {"Attention", run_projected},
    {"QAttention", run_quantized},
};

const gx_ref_family gx_ref_multi_head_attention = {"com.microsoft", ops, GX_COUNT(ops)};
