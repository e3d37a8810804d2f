/* Attention of ai.onnx, and the two ends of FlexAttention. */
#include "ir/ops/families.h"
#include "ir/ops/heads.h"
#include "ir/ops/statistics.h"

#include <math.h>

enum {
    QUERIES,
    KEYS,
    VALUES,
    MASK,
    PAST_KEYS,
    PAST_VALUES,
    KEY_COUNTS
};

enum {
    PRESENT_KEYS = 1,
    PRESENT_VALUES,
    TRACE
};

/* The scores that `qk_matmul_output_mode` chooses from. */
enum {
    SCALED,
    CAPPED,
    MASKED,
    NORMALIZED,
    STAGE_COUNT
};

static gx_status read_heads(const gx_inference *inference, gx_shape *heads) {
    size_t rank = inference->inputs[QUERIES]->rank;
    for (size_t input = QUERIES; input <= VALUES; input++) {
        GX_TRY(gx_rule_rank(inference, input, rank, rank));
        GX_TRY(gx_rule_heads(inference, input, input == QUERIES ? "q_num_heads" : "kv_num_heads",
                             &heads[input]));
    }
    return GX_OK;
}

/* The mask may be shorter than the keys. */
static gx_status check_mask(const gx_inference *inference, gx_shape scores) {
    const gx_fact *mask = gx_rule_input(inference, MASK);
    GX_TRY(gx_rule_type(inference, MASK, GX_TYPES_NUMERIC));
    if (mask && mask->rank > 0 &&
        gx_dim_less(inference->algebra, mask->shape[mask->rank - 1], scores.dims[GX_KEY]))
        scores.dims[GX_KEY] = mask->shape[mask->rank - 1];
    GX_TRY(gx_rule_broadcasts_to(inference, MASK, scores.rank, scores.dims));
    GX_TRY(gx_rule_type_is(inference, KEY_COUNTS, GX_I64));
    return gx_rule_shape_is(inference, KEY_COUNTS, 1, scores.dims);
}

static gx_status infer_attention(const gx_inference *inference) {
    gx_dtype type = inference->inputs[QUERIES]->type;
    int64_t stage = gx_node_int(inference->node, "qk_matmul_output_mode", SCALED);
    if (stage < SCALED || stage >= STAGE_COUNT)
        return gx_rule_refuse(inference, "qk_matmul_output_mode must be from 0 to 3");
    if (gx_node_float(inference->node, "scale", 1) == 0)
        return gx_rule_refuse(inference, "scale cannot be 0");
    if (gx_node_int(inference->node, "left_window_size", -1) < -1 ||
        gx_node_int(inference->node, "right_window_size", -1) < -1)
        return gx_rule_refuse(inference,
                              "left_window_size and right_window_size must be at least -1");
    gx_shape heads[VALUES + 1];
    GX_TRY(gx_rule_one_type(inference, QUERIES, VALUES, GX_TYPES_FLOAT));
    GX_TRY(read_heads(inference, heads));
    for (size_t input = KEYS; input <= VALUES; input++) {
        GX_TRY(gx_rule_type_is(inference, PAST_KEYS + input - KEYS, type));
        GX_TRY(gx_rule_append_cache(inference, PAST_KEYS + input - KEYS, &heads[input]));
        gx_rule_output(inference, PRESENT_KEYS + input - KEYS, type, GX_HEADS_RANK,
                       heads[input].dims);
    }
    GX_TRY(gx_rule_attention(inference, &heads[QUERIES], &heads[KEYS], &heads[VALUES]));

    gx_shape shape = heads[QUERIES];
    shape.dims[GX_KEY] = heads[KEYS].dims[GX_TOKEN];
    GX_TRY(check_mask(inference, shape));
    gx_rule_output(inference, TRACE, type, shape.rank, shape.dims);
    return gx_rule_heads_output(inference, type, &shape, heads[VALUES].dims[GX_CHANNEL]);
}

static void apply_mask(gx_lowering *lowering, gx_prim *mask, gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *entry = gx_lower_operand(lowering, MASK, scores);
    const gx_expr *hidden = gx_like(algebra, scores->body, -INFINITY);
    const gx_expr *bias =
        mask->type == GX_BOOL
            ? gx_expr_select(algebra, entry, gx_like(algebra, scores->body, 0), hidden)
            : gx_expr_cast(algebra, scores->type, entry);
    const gx_dim *length = mask->rank > 0 ? mask->shape[mask->rank - 1] : scores->shape[GX_KEY];
    if (!gx_dim_equal_to(algebra, length, 1) && gx_dim_less(algebra, length, scores->shape[GX_KEY]))
        bias = gx_expr_branch(algebra, gx_expr_index_less(algebra, scores->index[GX_KEY], length),
                              bias, hidden);
    scores->body = gx_add(algebra, scores->body, bias);
}

/* How many keys before and after its own position a query sees; negative for all. */
typedef struct window {
    int64_t left;
    int64_t right;
} window;

/* Exporters write a huge size for "no bound", and that must not overflow a kernel's indices. */
static int64_t window_size(const gx_node *node, const char *name) {
    int64_t size = gx_node_int(node, name, -1);
    return size > INT32_MAX / 2 ? -1 : size;
}

static window window_of(const gx_node *node) {
    return (window){window_size(node, "left_window_size"),
                    gx_node_int(node, "is_causal", 0) ? 0 : window_size(node, "right_window_size")};
}

/* With counts of keys, the last query has the position of the last key. */
static const gx_expr *is_in_counted_window(gx_algebra *algebra, window seen, gx_prim *counts,
                                           const gx_prim *scores) {
    const gx_expr *count = gx_expr_load(algebra, counts, scores->index);
    const gx_dim *key = scores->index[GX_KEY];
    const gx_dim *later_queries = gx_dim_sub(
        algebra, gx_dim_affine(algebra, scores->shape[GX_TOKEN], 1, -1), scores->index[GX_TOKEN]);
    const gx_dim *aligned = gx_dim_add(algebra, key, later_queries);
    const gx_expr *visible =
        gx_less(algebra, gx_expr_index(algebra, GX_I64, seen.right == 0 ? aligned : key), count);
    if (seen.right > 0) {
        const gx_dim *needed = gx_dim_affine(algebra, aligned, 1, -seen.right);
        visible = gx_and(algebra, visible,
                         gx_less(algebra, gx_expr_index(algebra, GX_I64, needed), count));
    }
    if (seen.left >= 0) {
        const gx_dim *most = gx_dim_affine(algebra, aligned, 1, seen.left + 1);
        visible = gx_and(algebra, visible,
                         gx_less_equal(algebra, count, gx_expr_index(algebra, GX_I64, most)));
    }
    return visible;
}

static const gx_expr *is_in_window(gx_algebra *algebra, window seen, const gx_prim *past,
                                   const gx_prim *scores) {
    const gx_dim *key = scores->index[GX_KEY];
    const gx_dim *position = scores->index[GX_TOKEN];
    position = past ? gx_dim_add(algebra, position, past->shape[GX_TOKEN]) : position;
    const gx_expr *is_before_end =
        gx_expr_index_less(algebra, key, gx_dim_affine(algebra, position, 1, seen.right + 1));
    const gx_expr *is_after_start =
        gx_expr_index_less(algebra, position, gx_dim_affine(algebra, key, 1, seen.left + 1));
    if (seen.left < 0)
        return is_before_end;
    return seen.right < 0 ? is_after_start : gx_and(algebra, is_before_end, is_after_start);
}

static gx_prim *mask_scores(gx_lowering *lowering, gx_prim *capped) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *mask = gx_lower_source(lowering, MASK);
    gx_prim *past = gx_lower_source(lowering, PAST_KEYS);
    gx_prim *counts = gx_lower_source(lowering, KEY_COUNTS);
    window seen = window_of(lowering->node);
    gx_prim *scores = gx_lower_rescore(lowering, capped);
    if (mask)
        apply_mask(lowering, mask, scores);
    if (counts)
        gx_mask_scores(algebra, scores, is_in_counted_window(algebra, seen, counts, scores));
    else if (seen.left >= 0 || seen.right >= 0)
        gx_mask_scores(algebra, scores, is_in_window(algebra, seen, past, scores));
    return scores;
}

static gx_status lower_attention(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_shape shapes[VALUES + 1];
    gx_prim *heads[VALUES + 1];
    GX_TRY(read_heads(&inference, shapes));
    heads[QUERIES] = gx_lower_heads(lowering, QUERIES, &shapes[QUERIES]);
    for (size_t input = KEYS; input <= VALUES; input++) {
        heads[input] =
            gx_lower_append_cache(lowering, gx_lower_source(lowering, PAST_KEYS + input - KEYS),
                                  gx_lower_heads(lowering, input, &shapes[input]));
        gx_lower_optional(lowering, PRESENT_KEYS + input - KEYS, heads[input]);
    }

    gx_prim *stages[STAGE_COUNT];
    stages[SCALED] = gx_lower_scores(lowering, heads[QUERIES], heads[KEYS]);
    stages[CAPPED] = gx_lower_softcap(lowering, stages[SCALED]);
    stages[MASKED] = mask_scores(lowering, stages[CAPPED]);
    stages[NORMALIZED] = gx_lower_softmax(lowering, heads[VALUES]->type, stages[MASKED], true);
    gx_lower_optional(lowering, TRACE,
                      stages[gx_node_int(lowering->node, "qk_matmul_output_mode", SCALED)]);
    return gx_lower_finish_heads(lowering,
                                 gx_lower_mix(lowering, stages[NORMALIZED], heads[VALUES]));
}

/* ---- FlexAttention: the loader puts its two graphs and a Softmax between these ---- */

static gx_status infer_flex_scores(const gx_inference *inference) {
    gx_shape queries = gx_shape_of(inference->inputs[QUERIES]);
    gx_shape keys = gx_shape_of(inference->inputs[KEYS]);
    gx_dtype type = GX_NONE;
    GX_TRY(gx_rule_one_type(inference, QUERIES, KEYS, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, QUERIES, GX_HEADS_RANK, GX_HEADS_RANK));
    GX_TRY(gx_rule_rank(inference, KEYS, GX_HEADS_RANK, GX_HEADS_RANK));
    GX_TRY(gx_rule_attention(inference, &queries, &keys, &keys));
    GX_TRY(gx_rule_type_attribute(inference, "softmax_precision",
                                  inference->inputs[QUERIES]->type == GX_F64 ? GX_F64 : GX_F32,
                                  &type));
    if (!gx_dtype_is_float(type))
        return gx_rule_refuse(inference, "softmax_precision must be a float type");
    queries.dims[GX_KEY] = keys.dims[GX_TOKEN];
    return gx_rule_output(inference, 0, type, queries.rank, queries.dims);
}

static gx_status lower_flex_scores(gx_lowering *lowering) {
    gx_lower_optional(
        lowering, 0,
        gx_lower_scores(lowering, lowering->sources[QUERIES], lowering->sources[KEYS]));
    return GX_OK;
}

static gx_status infer_flex_mix(const gx_inference *inference) {
    gx_shape weights = gx_shape_of(inference->inputs[0]);
    gx_shape values = gx_shape_of(inference->inputs[1]);
    for (size_t input = 0; input < 2; input++) {
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_FLOAT));
        GX_TRY(gx_rule_rank(inference, input, GX_HEADS_RANK, GX_HEADS_RANK));
    }
    GX_TRY(gx_rule_size_is(inference, "the number of values", values.dims[GX_TOKEN],
                           weights.dims[GX_KEY]));
    weights.dims[GX_CHANNEL] = values.dims[GX_CHANNEL];
    GX_TRY(gx_rule_attention(inference, &weights, &values, &values));
    return gx_rule_heads_output(inference, inference->inputs[1]->type, &weights,
                                values.dims[GX_CHANNEL]);
}

static gx_status lower_flex_mix(gx_lowering *lowering) {
    return gx_lower_finish(lowering, 0,
                           gx_lower_mix(lowering, lowering->sources[0], lowering->sources[1]));
}

static const gx_op standard_ops[] = {
    {"Attention", 23, {3, 6}, 0, infer_attention, lower_attention},
    {"Attention", 24, {3, 7}, 0, infer_attention, lower_attention},
};

static const gx_op flex_ops[] = {
    {"FlexAttention.Scores", 1, {2, 2}, 0, infer_flex_scores, lower_flex_scores},
    {"FlexAttention.Mix", 1, {2, 2}, 0, infer_flex_mix, lower_flex_mix},
};

const gx_op_family gx_ops_attention = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_flex_attention = {"ai.onnx.preview", flex_ops, GX_COUNT(flex_ops)};
