/* GroupQueryAttention of com.microsoft. */
#include "backends/cpu_ref/heads.h"

#include <inttypes.h>
#include <math.h>

enum {
    PAST = 3,
    LAST_POSITIONS = 5,
    TOTAL_LENGTH,
    COSINES,
    SINES,
    POSITIONS,
    BIAS,
    SINKS,
    NORMS = 14
};

typedef struct decoding {
    int64_t total;
    int64_t capacity; /* of the past */
    bool is_first_prompt;
    int64_t *valid; /* tokens of each sample, the new ones included */
    int64_t *past;
    int64_t window;
    bool is_causal;
} decoding;

static gx_status read_decoding(const gx_ref_call *call, decoding *out) {
    int64_t batch = call->inputs[0]->shape[0];
    int64_t tokens = call->inputs[0]->shape[1];
    *out = (decoding){.total = gx_ref_integer(call->inputs[TOTAL_LENGTH], 0),
                      .capacity = call->inputs[PAST] ? call->inputs[PAST]->shape[2] : 0,
                      .valid = GX_NEW_ARRAY(call->arena, int64_t, (size_t)batch),
                      .past = GX_NEW_ARRAY(call->arena, int64_t, (size_t)batch),
                      .window = gx_node_int(call->node, "local_window_size", -1),
                      .is_causal = gx_node_int(call->node, "causal", 1) != 0};
    out->is_first_prompt = out->total == tokens;
    int64_t room = gx_min(out->total, out->capacity + tokens);
    for (int64_t sample = 0; sample < batch; sample++) {
        int64_t valid = gx_ref_integer(call->inputs[LAST_POSITIONS], sample) + 1;
        if (valid > room || valid < (out->is_first_prompt ? 1 : tokens))
            return gx_fail(call->error, GX_FAULT,
                           "seqlens_k %" PRId64
                           " does not fit the new tokens and a cache of length %" PRId64,
                           valid - 1, room);
        out->valid[sample] = valid;
        out->past[sample] = out->is_first_prompt ? 0 : valid - tokens;
    }
    return GX_OK;
}

static void read_heads(const gx_ref_call *call, gx_ref_heads *heads) {
    int64_t shared = gx_node_int(call->node, "kv_num_heads", 1);
    const int64_t counts[] = {gx_node_int(call->node, "num_heads", 1), shared, shared};
    if (call->inputs[1]) {
        for (size_t part = 0; part < 3; part++)
            heads[part] = gx_ref_heads_of(call, call->inputs[part], counts[part]);
        return;
    }
    gx_ref_heads packed = gx_ref_heads_of(call, call->inputs[0], counts[0] + 2 * shared);
    for (size_t part = 0; part < 3; part++) {
        heads[part] = packed;
        heads[part].count = counts[part];
        packed.data += counts[part] * packed.width;
    }
}

static void normalize_heads(const gx_ref_call *call, const gx_ref_heads *heads, size_t part) {
    const gx_tensor *scale = call->inputs[NORMS + part];
    double epsilon = gx_node_float(call->node, part == 0 ? "q_norm_epsilon" : "k_norm_epsilon",
                                   gx_node_float(call->node, "qk_norm_epsilon", 1e-6F));
    const int64_t shape[] = {heads->batch, heads->count, heads->tokens};
    for (gx_ref_walk row = gx_ref_walk_shape(3, shape); !row.done; gx_ref_walk_on(call, &row)) {
        double *channels = gx_ref_head(heads, row.at[0], row.at[1], row.at[2]);
        gx_ref_standardize(channels, heads->width, false, epsilon);
        for (int64_t channel = 0; channel < heads->width; channel = gx_ref_next(call, channel))
            channels[channel] *= gx_ref_real(scale, channel);
    }
}

static int64_t position_of(const gx_ref_call *call, const decoding *step, const int64_t *at) {
    const gx_tensor *given = gx_ref_input(call, POSITIONS);
    if (!given)
        return step->past[at[0]] + at[1];
    if (step->is_first_prompt)
        return (int64_t)((uint64_t)gx_ref_integer(given, 0) + (uint64_t)at[1]);
    return gx_ref_integer(given, gx_ref_broadcast(given, 2, at));
}

static gx_status rotate_heads(const gx_ref_call *call, const decoding *step,
                              const gx_ref_heads *heads) {
    gx_ref_rotation rotation = {call->inputs[COSINES], call->inputs[SINES],
                                call->inputs[COSINES]->shape[1],
                                gx_node_int(call->node, "rotary_interleaved", 0) != 0};
    const int64_t shape[] = {heads->batch, heads->tokens};
    for (gx_ref_walk token = gx_ref_walk_shape(2, shape); !token.done; gx_ref_walk_on(call, &token))
        GX_TRY(gx_ref_rotate(call, &rotation, heads, token.at, position_of(call, step, token.at)));
    return GX_OK;
}

static gx_ref_heads update_cache(const gx_ref_call *call, const decoding *step, size_t part,
                                 const gx_ref_heads *heads) {
    const gx_tensor *given = call->inputs[PAST + part - 1];
    gx_ref_heads past = given ? gx_ref_heads_of(call, given, 1) : *heads;
    gx_ref_heads cache = gx_ref_heads_like(call, heads, gx_max(step->capacity, step->total));
    for (int64_t sample = 0; sample < heads->batch; sample++) {
        gx_ref_copy_tokens(&cache, 0, &past, sample, step->past[sample]);
        gx_ref_copy_tokens(&cache, step->past[sample], heads, sample, heads->tokens);
    }
    gx_ref_store(gx_ref_output(call, part), cache.data);
    cache.tokens = step->total;
    return cache;
}

static double mask_score(const gx_ref_attention *attention, const int64_t *at, double score) {
    const decoding *step = attention->context;
    const gx_tensor *bias = gx_ref_input(attention->call, BIAS);
    int64_t age = step->past[at[0]] + at[2] - at[3];
    if (at[3] >= step->valid[at[0]] || (step->is_causal && age < 0) ||
        (step->window >= 0 && age >= step->window))
        return -INFINITY;
    return bias ? score + gx_ref_real(bias, gx_ref_broadcast(bias, 4, at)) : score;
}

static gx_status run_grouped(const gx_ref_call *call) {
    decoding step;
    gx_ref_heads heads[3];
    GX_TRY(read_decoding(call, &step));
    read_heads(call, heads);
    for (size_t part = 0; part < 2; part++) {
        if (gx_ref_input(call, NORMS + part))
            normalize_heads(call, &heads[part], part);
        if (gx_node_int(call->node, "do_rotary", 0))
            GX_TRY(rotate_heads(call, &step, &heads[part]));
    }
    gx_ref_attention attention = {.call = call,
                                  .queries = heads[0],
                                  .keys = update_cache(call, &step, 1, &heads[1]),
                                  .values = update_cache(call, &step, 2, &heads[2]),
                                  .softcap = gx_node_float(call->node, "softcap", 0),
                                  .mask = mask_score,
                                  .context = &step,
                                  .sinks = gx_ref_sinks(call, SINKS, heads[0].count),
                                  .empty_rows_are_zero = true};
    gx_ref_attend(&attention);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"GroupQueryAttention", run_grouped},
};

const gx_ref_family gx_ref_group_query_attention = {"com.microsoft", ops, GX_COUNT(ops)};
