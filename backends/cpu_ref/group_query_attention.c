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
    SCALES,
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
    bool is_windowed; /* the cache holds only the latest tokens */
} decoding;

static gx_status read_decoding(const gx_ref_call *call, decoding *out) {
    int64_t batch = call->inputs[0]->shape[0];
    int64_t tokens = call->inputs[0]->shape[1];
    *out = (decoding){.total = gx_ref_integer(call->inputs[TOTAL_LENGTH], 0),
                      .capacity = call->inputs[PAST] ? call->inputs[PAST]->shape[2] : 0,
                      .valid = GX_NEW_ARRAY(call->arena, int64_t, (size_t)batch),
                      .past = GX_NEW_ARRAY(call->arena, int64_t, (size_t)batch),
                      .window = gx_node_int(call->node, "local_window_size", -1),
                      .is_causal = gx_node_int(call->node, "causal", 1) != 0,
                      .is_windowed = gx_node_int(call->node, "sliding_window_cache", 0) != 0};
    out->is_first_prompt = out->total == tokens;
    int64_t room = out->is_windowed ? out->total : gx_min(out->total, out->capacity + tokens);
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

/* Of the first `count` tokens, how many the cache no longer holds. */
static int64_t evicted(const decoding *step, int64_t count) {
    if (!step->is_windowed || count <= step->capacity)
        return 0;
    int64_t stride = step->capacity - step->window + 1;
    return gx_ceil_div(count - step->capacity, stride) * stride;
}

/* How a cache stores its elements: as floats, or as levels of a scale. */
typedef struct cache_format {
    gx_dtype type;
    const gx_tensor *scale;
    int64_t width;
} cache_format;

static float scale_at(const cache_format *format, int64_t head, int64_t channel) {
    bool is_shared = gx_tensor_count(format->scale) == 1;
    return (float)gx_ref_real(format->scale, is_shared ? 0 : head * format->width + channel);
}

static double level_of(const cache_format *format, double value, float scale) {
    double level = (float)value / scale;
    double highest = format->type == GX_U8 ? 7 : format->type == GX_I8 ? 127 : 448;
    if (format->type != GX_F8E4M3FN)
        return isnan(level) ? 0 : fmin(fmax(nearbyint(level), -highest - 1), highest);
    uint8_t code = 0;
    gx_element_set_real(format->type, &code, 0,
                        fabs(level) > highest ? copysign(highest, level) : level);
    return gx_element_real(format->type, &code, 0);
}

/* Turns values into levels, or back. */
static void convert(const gx_ref_call *call, const cache_format *format, const gx_ref_heads *heads,
                    bool to_levels) {
    const int64_t shape[] = {heads->batch, heads->count, heads->tokens, heads->width};
    for (gx_ref_walk walk = gx_ref_walk_shape(4, shape); format->scale && !walk.done;
         gx_ref_walk_on(call, &walk)) {
        double *own = gx_ref_head(heads, walk.at[0], walk.at[1], walk.at[2]) + walk.at[3];
        float scale = scale_at(format, walk.at[1], walk.at[3]);
        *own = to_levels ? level_of(format, *own, scale) : *own * scale;
    }
}

/* Moves one row between a cache and its doubles. A uint8 holds two levels, each plus 8. */
static void move_row(const gx_tensor *cache, const int64_t *at, double *row, bool stores) {
    bool is_packed = cache->type == GX_U8;
    gx_dtype type = is_packed ? GX_U4 : cache->type;
    int64_t width = cache->shape[3] * (is_packed ? 2 : 1);
    int64_t start = ((at[0] * cache->shape[1] + at[1]) * cache->shape[2] + at[2]) * width;
    for (int64_t channel = 0; channel < width; channel++) {
        if (stores)
            gx_element_set_real(type, cache->data, start + channel,
                                is_packed ? row[channel] + 8 : row[channel]);
        else
            row[channel] =
                gx_element_real(type, cache->data, start + channel) - (is_packed ? 8 : 0);
    }
}

/* Writes the cache's output, and returns each sample's tokens from the first that its past holds.
 */
static gx_ref_heads update_cache(const gx_ref_call *call, const decoding *step, size_t part,
                                 const gx_ref_heads *heads) {
    const gx_tensor *past = call->inputs[PAST + part - 1];
    const gx_tensor *present = gx_ref_output(call, part);
    cache_format format = {past ? past->type : GX_NONE, gx_ref_input(call, SCALES + part - 1),
                           heads->width};
    gx_ref_heads all = gx_ref_heads_like(
        call, heads, step->is_windowed ? step->capacity + heads->tokens : step->total);
    convert(call, &format, heads, true);
    if (present)
        gx_ref_clear(present);
    for (int64_t sample = 0; sample < heads->batch; sample++) {
        int64_t first = evicted(step, step->past[sample]);
        int64_t held = (heads->tokens > 0 ? step->past : step->valid)[sample] - first;
        int64_t dropped = evicted(step, step->valid[sample]) - first;
        int64_t end = step->is_windowed ? step->valid[sample] - first : held + heads->tokens;
        gx_ref_copy_tokens(&all, held, heads, sample, heads->tokens);
        const int64_t shape[] = {heads->count, end};
        for (gx_ref_walk walk = gx_ref_walk_shape(2, shape); !walk.done; gx_ref_walk_next(&walk)) {
            double *row = gx_ref_head(&all, sample, walk.at[0], walk.at[1]);
            gx_ref_spend(call, heads->width);
            if (past && walk.at[1] < held)
                move_row(past, (int64_t[]){sample, walk.at[0], walk.at[1]}, row, false);
            if (present && walk.at[1] >= dropped)
                move_row(present, (int64_t[]){sample, walk.at[0], walk.at[1] - dropped}, row, true);
        }
    }
    convert(call, &format, &all, false);
    return all;
}

static double mask_score(const gx_ref_attention *attention, const int64_t *at, double score) {
    const decoding *step = attention->context;
    const gx_tensor *bias = gx_ref_input(attention->call, BIAS);
    int64_t position = at[3] + evicted(step, step->past[at[0]]);
    int64_t age = step->past[at[0]] + at[2] - position;
    if (position >= step->valid[at[0]] || (step->is_causal && age < 0) ||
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
