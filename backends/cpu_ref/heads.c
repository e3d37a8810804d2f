#include "backends/cpu_ref/heads.h"

#include <math.h>
#include <string.h>

static gx_ref_heads dense(double *data, const int64_t *shape) {
    return (gx_ref_heads){data,
                          shape[0],
                          shape[1],
                          shape[2],
                          shape[3],
                          shape[1] * shape[2] * shape[3],
                          shape[2] * shape[3],
                          shape[3]};
}

gx_ref_heads gx_ref_heads_view(double *data, const gx_tensor *like, int64_t count) {
    if (like->rank == 4)
        return dense(data, like->shape);
    int64_t row = gx_ref_span(like, 2, like->rank);
    gx_ref_heads heads =
        dense(data, (int64_t[]){like->shape[0], count, like->shape[1], row / count});
    heads.head_stride = heads.width;
    heads.token_stride = row;
    return heads;
}

gx_ref_heads gx_ref_heads_of(const gx_ref_call *call, const gx_tensor *tensor, int64_t count) {
    return gx_ref_heads_view(gx_ref_widen(call, tensor), tensor, count);
}

gx_ref_heads gx_ref_heads_like(const gx_ref_call *call, const gx_ref_heads *heads, int64_t tokens) {
    const int64_t shape[] = {heads->batch, heads->count, tokens, heads->width};
    return dense(gx_ref_doubles(call, &(gx_tensor){.rank = 4, .shape = shape}).data, shape);
}

void gx_ref_copy_tokens(const gx_ref_heads *to, int64_t start, const gx_ref_heads *from,
                        int64_t sample, int64_t tokens) {
    for (int64_t head = 0; head < to->count; head++)
        for (int64_t token = 0; token < tokens; token++)
            memcpy(gx_ref_head(to, sample, head, start + token),
                   gx_ref_head(from, sample, head, token), (size_t)to->width * sizeof(double));
}

gx_ref_heads gx_ref_append_cache(const gx_ref_call *call, const gx_ref_heads *cache,
                                 const gx_ref_heads *heads) {
    int64_t past = cache ? cache->tokens : 0;
    gx_ref_heads joined = gx_ref_heads_like(call, heads, past + heads->tokens);
    for (int64_t sample = 0; sample < heads->batch; sample = gx_ref_next(call, sample)) {
        if (cache)
            gx_ref_copy_tokens(&joined, 0, cache, sample, past);
        gx_ref_copy_tokens(&joined, past, heads, sample, heads->tokens);
    }
    return joined;
}

double gx_ref_attention_scale(const gx_node *node, int64_t width) {
    double scale = gx_node_float(node, "scale", 0);
    return scale == 0 ? pow((double)width, -0.5) : scale;
}

const double *gx_ref_sinks(const gx_ref_call *call, size_t input, int64_t heads) {
    if (gx_ref_input(call, input))
        return gx_ref_widen(call, call->inputs[input]);
    bool is_smooth = gx_node_int(call->node, "smooth_softmax", 0) == 1;
    return is_smooth ? GX_NEW_ARRAY(call->arena, double, (size_t)heads) : NULL;
}

static const double *shared_head(const gx_ref_attention *attention, const gx_ref_heads *shared,
                                 const int64_t *at, int64_t token) {
    return gx_ref_head(shared, at[0], at[1] * shared->count / attention->queries.count, token);
}

void gx_ref_score_keys(const gx_ref_attention *attention, const int64_t *at, double *scores) {
    const double *query = gx_ref_head(&attention->queries, at[0], at[1], at[2]);
    double scale = gx_ref_attention_scale(attention->call->node, attention->queries.width);
    for (int64_t token = 0; token < attention->keys.tokens; token++) {
        gx_ref_spend(attention->call, attention->keys.width);
        const double *key = shared_head(attention, &attention->keys, at, token);
        double sum = 0;
        for (int64_t channel = 0; channel < attention->keys.width; channel++)
            sum += query[channel] * key[channel];
        scores[token] = sum * scale;
    }
}

void gx_ref_mix_values(const gx_ref_attention *attention, const int64_t *at, const double *weights,
                       double *out) {
    for (int64_t token = 0; token < attention->values.tokens; token++) {
        gx_ref_spend(attention->call, attention->values.width);
        const double *value = shared_head(attention, &attention->values, at, token);
        for (int64_t channel = 0; channel < attention->values.width; channel++)
            out[channel] += weights[token] * value[channel];
    }
}

static void trace(const gx_ref_attention *attention, gx_ref_score_stage stage, int64_t row,
                  const double *scores) {
    if (!attention->trace || attention->traced_stage != stage)
        return;
    for (int64_t key = 0; key < attention->keys.tokens; key++)
        gx_ref_set_real(attention->trace, row * attention->keys.tokens + key, scores[key]);
}

/* `scores` has room for the sink after the keys. */
static void normalize(const gx_ref_attention *attention, int64_t head, double *scores) {
    int64_t count = attention->keys.tokens + 1;
    scores[count - 1] = attention->sinks ? attention->sinks[head] : -INFINITY;
    bool is_empty = attention->empty_rows_are_zero;
    for (int64_t key = 0; key < count; key++)
        is_empty = is_empty && scores[key] == -INFINITY;
    if (!is_empty)
        gx_ref_log_softmax(attention->call, scores, &(gx_tensor){.rank = 1, .shape = &count}, 0, 1);
    for (int64_t key = 0; key < count; key++)
        scores[key] = exp(scores[key]);
}

void gx_ref_attend(const gx_ref_attention *attention) {
    const gx_ref_call *call = attention->call;
    const gx_ref_heads *queries = &attention->queries;
    const gx_tensor *output = &call->outputs[0];
    int64_t keys = attention->keys.tokens;
    gx_ref_heads out = gx_ref_heads_view(gx_ref_doubles(call, output).data, output, queries->count);
    double *scores = GX_NEW_ARRAY(call->arena, double, (size_t)keys + 1);
    const int64_t shape[] = {queries->batch, queries->count, queries->tokens};
    for (gx_ref_walk row = gx_ref_walk_shape(3, shape); !row.done; gx_ref_walk_next(&row)) {
        gx_ref_spend(call, 1);
        gx_ref_score_keys(attention, row.at, scores);
        trace(attention, GX_REF_SCALED, row.position, scores);
        for (int64_t key = 0; attention->softcap > 0 && key < keys; key++)
            scores[key] = attention->softcap * tanh(scores[key] / attention->softcap);
        trace(attention, GX_REF_CAPPED, row.position, scores);
        for (int64_t key = 0; key < keys; key++)
            scores[key] = attention->mask(
                attention, (int64_t[]){row.at[0], row.at[1], row.at[2], key}, scores[key]);
        trace(attention, GX_REF_MASKED, row.position, scores);
        normalize(attention, row.at[1], scores);
        trace(attention, GX_REF_NORMALIZED, row.position, scores);
        gx_ref_mix_values(attention, row.at, scores,
                          gx_ref_head(&out, row.at[0], row.at[1], row.at[2]));
    }
    gx_ref_store(output, out.data);
}

gx_status gx_ref_rotate(const gx_ref_call *call, const gx_ref_rotation *rotation,
                        const gx_ref_heads *heads, const int64_t *sample_and_token, int64_t row) {
    const gx_tensor *table = rotation->cosines;
    GX_TRY(gx_ref_index(call, row, gx_ref_span(table, 0, table->rank - 1), false, &row));
    for (int64_t pair = 0; pair < rotation->pairs; pair++) {
        int64_t angle = row * table->shape[table->rank - 1] + pair;
        double cosine = gx_ref_real(rotation->cosines, angle);
        double sine = gx_ref_real(rotation->sines, angle);
        for (int64_t head = 0; head < heads->count; head++) {
            double *channels = gx_ref_head(heads, sample_and_token[0], head, sample_and_token[1]);
            double *first = channels + (rotation->is_interleaved ? 2 * pair : pair);
            double *second = first + (rotation->is_interleaved ? 1 : rotation->pairs);
            double turned = *first * cosine - *second * sine;
            *second = *second * cosine + *first * sine;
            *first = turned;
        }
    }
    return GX_OK;
}
