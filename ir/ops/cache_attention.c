/* What is left of GroupQueryAttention once its cache is paged. */
#include "ir/ops/cache.h"
#include "ir/ops/heads.h"
#include "ir/ops/statistics.h"

const gx_dim *gx_cache_column(gx_algebra *algebra, const gx_prim *map, size_t axis,
                              const gx_dim *total) {
    return gx_dim_add(algebra, gx_dim_sub(algebra, total, map->shape[axis]), map->index[axis]);
}

/* Only the gap is data, so a backend can see that positions count up along a page. */
const gx_dim *gx_cache_position(gx_lowering *lowering, size_t gaps, const gx_prim *map,
                                const gx_dim *column, const gx_dim *total) {
    const gx_expr *gap =
        gx_lower_load_flat(lowering, lowering->sources[gaps], map->index[GX_BATCH]);
    return gx_dim_sub(lowering->algebra, column, gx_dim_from_data(lowering->algebra, gap, total));
}

/* ---- CacheRotate ---- */

static gx_status infer_rotate(const gx_inference *inference) {
    const gx_fact *heads = inference->inputs[GX_ROTATE_HEADS];
    const gx_fact *cosines = inference->inputs[GX_ROTATE_COSINES];
    GX_TRY(gx_rule_one_type(inference, GX_ROTATE_HEADS, GX_ROTATE_SINES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, GX_ROTATE_COSINES, 2, 2));
    GX_TRY(gx_rule_shape_is(inference, GX_ROTATE_SINES, 2, cosines->shape));
    GX_TRY(gx_rule_size_is(inference, "the batch size", heads->shape[GX_BATCH],
                           inference->inputs[GX_ROTATE_GAPS]->shape[0]));
    if (gx_dim_equal_to(inference->algebra, cosines->shape[0], 0) ||
        gx_dim_less(inference->algebra, heads->shape[GX_CHANNEL],
                    gx_dim_affine(inference->algebra, cosines->shape[1], 2, 0)))
        return gx_rule_refuse(inference, "cos_cache is empty, or wider than half a head");
    return gx_infer_same(inference);
}

/* Of an element of a map that is [batch, tokens, ...]; 0 in the gap. */
static const gx_dim *position_of(gx_lowering *lowering, const gx_prim *map, const gx_dim *total) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *column = gx_cache_column(algebra, map, 1, total);
    return gx_dim_max(algebra, gx_cache_position(lowering, GX_ROTATE_GAPS, map, column, total),
                      gx_dim_constant(algebra, 0));
}

/* A table's row for each token. The queries have checked these positions before. */
static gx_prim *fetch_angles(gx_lowering *lowering, gx_prim *table, const gx_dim *total) {
    gx_algebra *algebra = lowering->algebra;
    const gx_prim *heads = lowering->sources[GX_ROTATE_HEADS];
    const gx_dim *shape[] = {heads->shape[GX_BATCH], heads->shape[GX_TOKEN], table->shape[1]};
    gx_prim *angles = gx_lower_map(lowering, table->type, GX_COUNT(shape), shape);
    const gx_dim *at[] = {gx_dim_min(algebra, position_of(lowering, angles, total),
                                     gx_dim_affine(algebra, table->shape[0], 1, -1)),
                          angles->index[2]};
    angles->body = gx_expr_load(algebra, table, at);
    return angles;
}

static gx_status lower_rotate(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *heads = lowering->sources[GX_ROTATE_HEADS];
    const gx_dim *total = NULL;
    GX_TRY(gx_rule_size(&inference, GX_ROTATE_TOTAL, &total));
    gx_rotation rotation = {lowering->sources[GX_ROTATE_COSINES]->shape[1],
                            gx_node_int(lowering->node, "interleaved", 0) != 0,
                            lowering->sources[GX_ROTATE_COSINES],
                            lowering->sources[GX_ROTATE_SINES]};
    if (heads->is_paged_view) {
        rotation.cosines = fetch_angles(lowering, rotation.cosines, total);
        rotation.sines = fetch_angles(lowering, rotation.sines, total);
    } else {
        const gx_dim *tokens[] = {heads->shape[GX_BATCH], heads->shape[GX_TOKEN]};
        rotation.positions = gx_lower_map(lowering, GX_I32, GX_COUNT(tokens), tokens);
        rotation.positions->body = gx_expr_index(lowering->algebra, GX_I32,
                                                 position_of(lowering, rotation.positions, total));
    }
    lowering->results[0] = gx_lower_rotate(lowering, heads, &rotation);
    for (size_t index = 0; index < lowering->made.count; index++)
        lowering->made.items[index]->is_paged_view = heads->is_paged_view;
    return GX_OK;
}

const gx_op gx_op_cache_rotate = {
    "CacheRotate", 1,           {GX_ROTATE_INPUTS, GX_ROTATE_INPUTS}, GX_INPUT(GX_ROTATE_TOTAL),
    infer_rotate,  lower_rotate};

/* ---- CacheAttention ---- */

static gx_status infer_attention(const gx_inference *inference) {
    gx_shape queries = gx_shape_of(inference->inputs[GX_ATTEND_QUERIES]);
    gx_shape keys = gx_shape_of(inference->inputs[GX_ATTEND_KEYS]);
    gx_shape values = gx_shape_of(inference->inputs[GX_ATTEND_VALUES]);
    gx_dtype type = inference->inputs[GX_ATTEND_QUERIES]->type;
    GX_TRY(gx_rule_one_type(inference, GX_ATTEND_QUERIES, GX_ATTEND_VALUES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_attention(inference, &queries, &keys, &values));
    GX_TRY(gx_rule_type_is(inference, GX_ATTEND_SINKS, type));
    GX_TRY(gx_rule_shape_is(inference, GX_ATTEND_SINKS, 1, &queries.dims[GX_HEAD]));
    const gx_dim *merged[] = {
        queries.dims[GX_BATCH], queries.dims[GX_TOKEN],
        gx_dim_mul(inference->algebra, queries.dims[GX_HEAD], values.dims[GX_CHANNEL])};
    return gx_rule_output(inference, 0, type, GX_COUNT(merged), merged);
}

static const gx_expr *is_visible(gx_lowering *lowering, const gx_prim *scores,
                                 const gx_dim *total) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *first =
        gx_dim_sub(algebra, total, lowering->sources[GX_ATTEND_KEYS]->shape[GX_TOKEN]);
    const gx_dim *key = gx_dim_add(algebra, first, scores->index[GX_KEY]);
    const gx_dim *age = gx_dim_sub(algebra, gx_cache_column(algebra, scores, GX_TOKEN, total), key);
    const gx_dim *position = gx_cache_position(lowering, GX_ATTEND_GAPS, scores, key, total);
    int64_t window = gx_node_int(lowering->node, "local_window_size", -1);
    const gx_expr *is_recent =
        window >= 0 && window <= INT32_MAX
            ? gx_expr_index_within(algebra, age, gx_dim_constant(algebra, window))
            : gx_expr_index_less(algebra, gx_dim_constant(algebra, -1), age);
    return gx_and(algebra, is_recent,
                  gx_expr_index_less(algebra, gx_dim_constant(algebra, -1), position));
}

static gx_status lower_attention(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *keys = lowering->sources[GX_ATTEND_KEYS];
    gx_prim *values = lowering->sources[GX_ATTEND_VALUES];
    gx_prim *sinks = gx_lower_source(lowering, GX_ATTEND_SINKS);
    bool has_sink = sinks || gx_node_int(lowering->node, "smooth_softmax", 0) == 1;
    const gx_dim *total = NULL;
    GX_TRY(gx_rule_size(&inference, GX_ATTEND_TOTAL, &total));
    if (has_sink) {
        keys = gx_lower_append_sink(lowering, keys);
        values = gx_lower_append_sink(lowering, values);
    }
    gx_prim *products = gx_lower_scores(lowering, lowering->sources[GX_ATTEND_QUERIES], keys);
    gx_prim *scores = gx_lower_rescore(lowering, gx_lower_softcap(lowering, products));
    gx_mask_scores(lowering->algebra, scores, is_visible(lowering, scores, total));
    if (has_sink)
        gx_score_sink(lowering->algebra, scores, sinks);
    gx_prim *weights = gx_lower_softmax(lowering, values->type, scores, true);
    return gx_lower_finish_heads(lowering, gx_lower_mix(lowering, weights, values));
}

const gx_op gx_op_cache_attention = {"CacheAttention",
                                     1,
                                     {GX_ATTEND_SINKS, GX_ATTEND_INPUTS},
                                     GX_INPUT(GX_ATTEND_TOTAL),
                                     infer_attention,
                                     lower_attention};
