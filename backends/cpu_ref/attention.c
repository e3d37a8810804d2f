/* Attention and RotaryEmbedding of ai.onnx, the two ends of FlexAttention, and the rotary
 * embeddings of com.microsoft. */
#include "backends/cpu_ref/heads.h"

#include <math.h>

static double apply_mask(const gx_tensor *mask, const int64_t *at, double score) {
    int64_t length = mask->rank > 0 ? mask->shape[mask->rank - 1] : 1;
    if (length != 1 && at[3] >= length)
        return -INFINITY;
    double entry = gx_ref_real(mask, gx_ref_broadcast(mask, 4, at));
    if (mask->type == GX_BOOL)
        return entry != 0 ? score : -INFINITY;
    return score + entry;
}

typedef struct window {
    bool is_causal;
    int64_t left;
    int64_t right;
} window;

static double mask_score(const gx_ref_attention *attention, const int64_t *at, double score) {
    const gx_ref_call *call = attention->call;
    const gx_tensor *mask = gx_ref_input(call, 3);
    const gx_tensor *past = gx_ref_input(call, 4);
    const gx_tensor *counts = gx_ref_input(call, 6);
    int64_t offset = past ? past->shape[2] : 0;
    if (counts) {
        int64_t count = gx_ref_integer(counts, at[0]);
        if (at[3] >= count)
            return -INFINITY;
        offset = count - attention->queries.tokens;
    }
    const window *seen = attention->context;
    int64_t ahead = at[3] - at[2] - offset;
    if ((seen->is_causal && ahead > 0) || (seen->right >= 0 && ahead > seen->right) ||
        (seen->left >= 0 && -ahead > seen->left))
        return -INFINITY;
    return mask ? apply_mask(mask, at, score) : score;
}

/* Keys or values after their cache; they are also the output of the same number. */
static gx_ref_heads with_cache(const gx_ref_call *call, size_t input) {
    const gx_tensor *past = gx_ref_input(call, input + 3);
    gx_ref_heads heads =
        gx_ref_heads_of(call, call->inputs[input], gx_node_int(call->node, "kv_num_heads", 1));
    gx_ref_heads cache = past ? gx_ref_heads_of(call, past, 1) : heads;
    gx_ref_heads joined = gx_ref_append_cache(call, past ? &cache : NULL, &heads);
    gx_ref_store(gx_ref_output(call, input), joined.data);
    return joined;
}

static gx_status run_attention(const gx_ref_call *call) {
    const gx_node *node = call->node;
    window seen = {gx_node_int(node, "is_causal", 0) != 0,
                   gx_node_int(node, "left_window_size", -1),
                   gx_node_int(node, "right_window_size", -1)};
    gx_ref_attention attention = {
        .call = call,
        .queries = gx_ref_heads_of(call, call->inputs[0], gx_node_int(node, "q_num_heads", 1)),
        .keys = with_cache(call, 1),
        .values = with_cache(call, 2),
        .softcap = gx_node_float(node, "softcap", 0),
        .mask = mask_score,
        .context = &seen,
        .empty_rows_are_zero = true,
        .trace = gx_ref_output(call, 3),
        .traced_stage = (gx_ref_score_stage)gx_node_int(node, "qk_matmul_output_mode", 0)};
    gx_ref_attend(&attention);
    return GX_OK;
}

static gx_status run_flex_half(const gx_ref_call *call, bool mixes) {
    const gx_tensor *output = &call->outputs[0];
    gx_ref_attention attention = {call, gx_ref_heads_of(call, call->inputs[0], 1),
                                  gx_ref_heads_of(call, call->inputs[1], 1)};
    attention.values = attention.keys;
    double *out = gx_ref_doubles(call, output).data;
    for (gx_ref_walk row = gx_ref_walk_shape(3, output->shape); !row.done;
         gx_ref_walk_on(call, &row)) {
        double *own = out + row.position * output->shape[3];
        if (mixes)
            gx_ref_mix_values(&attention, row.at,
                              gx_ref_head(&attention.queries, row.at[0], row.at[1], row.at[2]),
                              own);
        else
            gx_ref_score_keys(&attention, row.at, own);
    }
    gx_ref_store(output, out);
    return GX_OK;
}

static gx_status run_flex_scores(const gx_ref_call *call) {
    return run_flex_half(call, false);
}

static gx_status run_flex_mix(const gx_ref_call *call) {
    return run_flex_half(call, true);
}

/* The row of the tables for a sample's token. */
static int64_t angle_row(const gx_tensor *positions, const gx_tensor *table, bool counts_up,
                         const int64_t *at) {
    if (!positions)
        return gx_ref_broadcast(&(gx_tensor){.rank = 2, .shape = table->shape}, 2, at);
    uint64_t position = (uint64_t)gx_ref_integer(positions, gx_ref_broadcast(positions, 2, at));
    return (int64_t)(counts_up ? position + (uint64_t)at[1] : position);
}

static gx_ref_heads heads_to_rotate(const gx_ref_call *call, const gx_tensor *table) {
    const gx_tensor *input = call->inputs[0];
    int64_t count = gx_node_int(call->node, "num_heads", 0);
    if (count == 0 && input->rank == 3)
        count = input->shape[2] / (2 * table->shape[table->rank - 1]);
    return gx_ref_heads_of(call, input, count);
}

static gx_status rotate(const gx_ref_call *call, size_t cosines, const gx_tensor *positions,
                        bool counts_up) {
    const gx_tensor *table = call->inputs[cosines];
    gx_ref_heads heads = heads_to_rotate(call, table);
    int64_t turned = gx_node_int(call->node, "rotary_embedding_dim", 0);
    gx_ref_rotation rotation = {table, call->inputs[cosines + 1],
                                (turned ? turned : heads.width) / 2,
                                gx_node_int(call->node, "interleaved", 0) != 0};
    const int64_t shape[] = {heads.batch, heads.tokens};
    for (gx_ref_walk token = gx_ref_walk_shape(2, shape); !token.done; gx_ref_walk_on(call, &token))
        GX_TRY(gx_ref_rotate(call, &rotation, &heads, token.at,
                             angle_row(positions, table, counts_up, token.at)));
    gx_ref_store(&call->outputs[0], heads.data);
    return GX_OK;
}

static gx_status run_rotary(const gx_ref_call *call) {
    return rotate(call, 1, gx_ref_input(call, 3), false);
}

static gx_status run_microsoft_rotary(const gx_ref_call *call) {
    return rotate(call, 2, call->inputs[1], gx_tensor_count(call->inputs[1]) == 1);
}

/* Which of a token's three positions turns a pair. */
static int64_t stream_of(const gx_node *node, const int64_t *sections, int64_t pair) {
    if (gx_node_int(node, "mrope_layout", 0) == 1)
        return pair < 3 * sections[pair % 3] ? pair % 3 : 0;
    return (pair >= sections[0]) + (pair >= sections[0] + sections[1]);
}

static gx_status run_multimodal_rotary(const gx_ref_call *call) {
    const gx_tensor *table = call->inputs[2];
    const int64_t *sections = gx_ref_ints(call, SIZE_MAX, "mrope_section").items;
    const int64_t own_shape[] = {1, sections[0] + sections[1] + sections[2]};
    const gx_tensor like = {.rank = 2, .shape = own_shape};
    gx_tensor own[] = {gx_ref_doubles(call, &like), gx_ref_doubles(call, &like)};
    gx_ref_rotation rotation = {&own[0], &own[1], own_shape[1],
                                gx_node_int(call->node, "interleaved", 0) != 0};
    gx_ref_heads heads = heads_to_rotate(call, table);
    double scale = gx_node_float(call->node, "scale", 1);
    const int64_t shape[] = {heads.batch, heads.tokens};
    for (gx_ref_walk token = gx_ref_walk_shape(2, shape); !token.done; gx_ref_walk_next(&token)) {
        for (int64_t pair = 0; pair < rotation.pairs; pair = gx_ref_next(call, pair)) {
            int64_t stream = stream_of(call->node, sections, pair);
            int64_t row =
                gx_ref_integer(call->inputs[1], stream * shape[0] * shape[1] + token.position);
            GX_TRY(gx_ref_index(call, row, table->shape[0], false, &row));
            for (size_t i = 0; i < GX_COUNT(own); i++)
                gx_ref_set_real(&own[i], pair,
                                scale *
                                    gx_ref_real(call->inputs[2 + i], row * table->shape[1] + pair));
        }
        GX_TRY(gx_ref_rotate(call, &rotation, &heads, token.at, 0));
    }
    gx_ref_store(&call->outputs[0], heads.data);
    return GX_OK;
}

static const gx_ref_op standard_ops[] = {
    {"Attention", run_attention},
    {"RotaryEmbedding", run_rotary},
};

static const gx_ref_op flex_ops[] = {
    {"FlexAttention.Scores", run_flex_scores},
    {"FlexAttention.Mix", run_flex_mix},
};

static const gx_ref_op microsoft_ops[] = {
    {"RotaryEmbedding", run_microsoft_rotary},
    {"MRotaryEmbedding", run_multimodal_rotary},
};

const gx_ref_family gx_ref_attentions = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_ref_family gx_ref_flex_attention = {"ai.onnx.preview", flex_ops, GX_COUNT(flex_ops)};
const gx_ref_family gx_ref_microsoft_rotary = {"com.microsoft", microsoft_ops,
                                               GX_COUNT(microsoft_ops)};
