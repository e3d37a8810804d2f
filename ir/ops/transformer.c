/* The fused norms and activations that ONNX Runtime's optimiser writes into transformers. */
#include "ir/ops/families.h"
#include "ir/ops/quantize.h"
#include "ir/ops/statistics.h"

/* Normalises the rows of `sum` into output 0. */
static gx_moments normalize(gx_lowering *lowering, gx_prim *sum, bool is_centered, gx_prim *scale,
                            gx_prim *bias) {
    gx_moments moments = gx_lower_moments(lowering, sum, GX_AXIS(sum->rank - 1), is_centered,
                                          gx_node_float(lowering->node, "epsilon", 1e-12F));
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_scale_and_shift(
        lowering, gx_standardized(lowering, sum, &moments, result->index), scale, bias, result);
    return moments;
}

/* ---- SkipLayerNormalization and SkipSimplifiedLayerNormalization ---- */

enum {
    SKIP = 1,
    SKIP_SCALE,
    SKIP_SUM_OUTPUT = 3
};

static gx_status infer_skip_norm(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    GX_TRY(gx_rule_broadcasts_to(inference, SKIP, input->rank, input->shape));
    for (size_t vector = SKIP_SCALE; vector < inference->node->input_count; vector++)
        GX_TRY(gx_rule_shape_is(inference, vector, 1, &input->shape[input->rank - 1]));
    gx_shape rows = gx_shape_of(input);
    rows.dims[rows.rank - 1] = gx_dim_constant(inference->algebra, 1);
    gx_rule_output(inference, 1, GX_F32, rows.rank, rows.dims);
    gx_rule_output(inference, 2, GX_F32, rows.rank, rows.dims);
    gx_rule_output_like(inference, SKIP_SUM_OUTPUT, input);
    return gx_rule_output_like(inference, 0, input);
}

static gx_status lower_skip(gx_lowering *lowering, bool is_centered) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *input = lowering->sources[0];
    gx_prim *shift = is_centered ? gx_lower_source(lowering, SKIP_SCALE + 1) : NULL;
    gx_prim *bias = gx_lower_source(lowering, SKIP_SCALE + (is_centered ? 2 : 1));
    gx_prim *sum = gx_lower_map(lowering, input->type, input->rank, input->shape);
    const gx_expr *pair =
        gx_add(algebra, gx_lower_operand(lowering, 0, sum), gx_lower_operand(lowering, SKIP, sum));
    sum->body = gx_scale_and_shift(lowering, pair, NULL, bias, sum);
    gx_moments moments =
        normalize(lowering, sum, is_centered, lowering->sources[SKIP_SCALE], shift);
    if (is_centered)
        gx_lower_optional(lowering, 1, moments.mean);
    else if (gx_node_has_output(lowering->node, 1))
        gx_lower_result(lowering, 1)->body = gx_expr_real(algebra, GX_F32, 0);
    gx_lower_optional(lowering, 2, moments.inverse_deviation);
    gx_lower_optional(lowering, SKIP_SUM_OUTPUT, sum);
    return GX_OK;
}

static gx_status lower_skip_layer_norm(gx_lowering *lowering) {
    return lower_skip(lowering, true);
}

static gx_status lower_skip_rms_norm(gx_lowering *lowering) {
    return lower_skip(lowering, false);
}

/* ---- EmbedLayerNormalization and QEmbedLayerNormalization ---- */

enum {
    WORD_IDS,
    SEGMENT_IDS,
    WORDS,
    POSITIONS,
    SEGMENTS,
    EMBED_SCALE,
    EMBED_BIAS,
    EMBED_MASK,
    POSITION_IDS,

    /* The quantised form has no positions, but a scale and a zero point for each table. */
    TABLE_COUNT = EMBED_MASK - WORDS,
    TO_TABLE_SCALE = POSITION_IDS - WORDS,
    TO_TABLE_ZERO_POINT = TO_TABLE_SCALE + TABLE_COUNT
};

static bool is_quantized(const gx_node *node) {
    return node->op_type[0] == 'Q';
}

static size_t position_ids_of(const gx_node *node) {
    return is_quantized(node) ? GX_NO_INPUT : POSITION_IDS;
}

static gx_status check_table_codes(const gx_inference *inference, size_t table) {
    if (!inference->inputs[table])
        return GX_OK;
    if (!gx_rule_input(inference, table + TO_TABLE_SCALE))
        return gx_rule_refuse(inference, "input %zu has no scale", table);
    GX_TRY(gx_rule_type(inference, table, GX_TYPES_INTEGER));
    GX_TRY(gx_rule_codes(inference, table, table + TO_TABLE_ZERO_POINT));
    GX_TRY(gx_rule_type_is(inference, table + TO_TABLE_SCALE, GX_F32));
    GX_TRY(gx_rule_single(inference, table + TO_TABLE_SCALE));
    return gx_rule_single(inference, table + TO_TABLE_ZERO_POINT);
}

static gx_status check_tables(const gx_inference *inference) {
    for (size_t input = WORDS; input <= EMBED_BIAS; input++)
        if (input != SEGMENTS && !gx_rule_input(inference, input))
            return gx_rule_refuse(inference, "input %zu cannot be left out", input);
    if (!inference->inputs[SEGMENT_IDS] != !inference->inputs[SEGMENTS])
        return gx_rule_refuse(inference,
                              "segment_ids and segment_embedding must be given together");
    for (size_t table = WORDS; table <= EMBED_BIAS && is_quantized(inference->node); table++)
        GX_TRY(check_table_codes(inference, table));
    if (!is_quantized(inference->node))
        GX_TRY(gx_rule_one_type(inference, WORDS, EMBED_BIAS, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, EMBED_SCALE, 1, 1));
    const gx_dim *width = inference->inputs[EMBED_SCALE]->shape[0];
    for (size_t table = WORDS; table <= SEGMENTS && inference->inputs[table]; table++) {
        GX_TRY(gx_rule_rank(inference, table, 2, 2));
        GX_TRY(gx_rule_size_is(inference, "the width of an embedding",
                               inference->inputs[table]->shape[1], width));
    }
    return gx_rule_shape_is(inference, EMBED_BIAS, 1, &width);
}

static gx_status infer_embed_norm(const gx_inference *inference) {
    const size_t lists[] = {WORD_IDS, SEGMENT_IDS, EMBED_MASK, position_ids_of(inference->node)};
    const gx_fact *ids = inference->inputs[WORD_IDS];
    GX_TRY(check_tables(inference));
    for (size_t list = 0; list < GX_COUNT(lists); list++) {
        GX_TRY(gx_rule_type(inference, lists[list], GX_TYPES_SIGNED));
        GX_TRY(gx_rule_rank(inference, lists[list], 2, 2));
        GX_TRY(gx_rule_broadcasts_to(inference, lists[list], 2, ids->shape));
    }
    const gx_fact *words = inference->inputs[WORDS];
    const gx_dim *shape[] = {ids->shape[0], ids->shape[1], words->shape[1]};
    gx_rule_output(inference, 1, GX_I32, 1, shape);
    gx_dtype type = is_quantized(inference->node) ? GX_F32 : words->type;
    if (!is_quantized(inference->node))
        gx_rule_output(inference, 2, type, 3, shape);
    return gx_rule_output(inference, 0, type, 3, shape);
}

static gx_prim *table_of(gx_lowering *lowering, size_t input) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *given = lowering->sources[input];
    if (!given || !is_quantized(lowering->node))
        return given;
    gx_prim *table = gx_lower_map(lowering, GX_F32, given->rank, given->shape);
    const gx_expr *level =
        gx_level_of(algebra, gx_expr_load(algebra, given, table->index),
                    gx_lower_scalar_input(lowering, input + TO_TABLE_ZERO_POINT));
    table->body = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, level),
                         gx_lower_scalar_input(lowering, input + TO_TABLE_SCALE));
    return table;
}

/* Without `ids`, each token takes the row of its position. */
static const gx_expr *look_up(gx_lowering *lowering, gx_prim *table, gx_prim *ids,
                              const gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *id = ids ? gx_lower_load_broadcast(lowering, ids, 2, map->index)
                            : gx_expr_index(algebra, GX_I64, map->index[1]);
    const gx_dim *at[] = {map->index[1], map->index[2]};
    if (!ids && !gx_dim_less(algebra, table->shape[0], map->shape[1]))
        return gx_expr_load(algebra, table, at);
    gx_data_index row = gx_lower_data_index(lowering, id, table->shape[0], false);
    at[0] = row.index;
    return gx_lower_checked(lowering, &row, gx_expr_load(algebra, table, at));
}

static void count_unmasked(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *mask = gx_lower_source(lowering, EMBED_MASK);
    gx_prim *counts = gx_lower_result(lowering, 1);
    counts->body = gx_expr_integer(algebra, GX_I32, 0);
    if (!mask)
        return;
    gx_axis token = gx_axis_new(algebra, lowering->sources[WORD_IDS]->shape[1]);
    const gx_dim *at[] = {counts->index[0], token.index};
    const gx_expr *entry = gx_lower_load_broadcast(lowering, mask, 2, at);
    const gx_expr *is_one = gx_equal(algebra, entry, gx_like(algebra, entry, 1));
    counts->body =
        gx_expr_reduce(algebra, GX_EXPR_ADD, token, gx_expr_cast(algebra, GX_I32, is_one));
}

static gx_status lower_embed_norm(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *sources[EMBED_MASK];
    for (size_t input = 0; input < GX_COUNT(sources); input++)
        sources[input] = input < WORDS ? lowering->sources[input] : table_of(lowering, input);
    gx_prim *positions = gx_lower_source(lowering, position_ids_of(lowering->node));
    const gx_fact *output = &lowering->outputs[0];
    gx_prim *sum = gx_lower_map(lowering, gx_computing_type(output->type), 3, output->shape);
    sum->body = look_up(lowering, sources[WORDS], sources[WORD_IDS], sum);
    sum->body = gx_add(algebra, sum->body, look_up(lowering, sources[POSITIONS], positions, sum));
    if (sources[SEGMENTS])
        sum->body = gx_add(algebra, sum->body,
                           look_up(lowering, sources[SEGMENTS], sources[SEGMENT_IDS], sum));
    normalize(lowering, sum, true, sources[EMBED_SCALE], sources[EMBED_BIAS]);
    gx_lower_optional(lowering, 2, sum);
    if (gx_node_has_output(lowering->node, 1))
        count_unmasked(lowering);
    return GX_OK;
}

/* ---- Activations, some after a bias ---- */

static gx_status infer_activation(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_broadcasts_to(inference, 1, input->rank, input->shape));
    return gx_rule_output_like(inference, 0, input);
}

static gx_prim *begin_biased(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_scale_and_shift(lowering, gx_lower_operand(lowering, 0, result), NULL,
                                      gx_lower_source(lowering, 1), result);
    return result;
}

static gx_status lower_gelu(gx_lowering *lowering) {
    gx_prim *result = begin_biased(lowering);
    result->body = gx_gelu(lowering->algebra, result->body);
    return GX_OK;
}

static gx_status lower_fast_gelu(gx_lowering *lowering) {
    gx_prim *result = begin_biased(lowering);
    result->body = gx_gelu_tanh(lowering->algebra, result->body);
    return GX_OK;
}

static gx_status lower_quick_gelu(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = begin_biased(lowering);
    const gx_expr *scaled =
        gx_affine(algebra, result->body, gx_node_float(lowering->node, "alpha", 1.702F), 0);
    result->body = gx_mul(algebra, result->body, gx_sigmoid(algebra, scaled));
    return GX_OK;
}

static const gx_op ops[] = {
    {"SkipLayerNormalization", 1, {3, 5}, 0, infer_skip_norm, lower_skip_layer_norm},
    {"SkipSimplifiedLayerNormalization", 1, {3, 4}, 0, infer_skip_norm, lower_skip_rms_norm},
    {"EmbedLayerNormalization", 1, {1, 9}, 0, infer_embed_norm, lower_embed_norm},
    {"QEmbedLayerNormalization", 1, {1, 18}, 0, infer_embed_norm, lower_embed_norm},
    {"Gelu", 1, {1, 1}, 0, infer_activation, lower_gelu},
    {"BiasGelu", 1, {2, 2}, 0, infer_activation, lower_gelu},
    {"FastGelu", 1, {1, 2}, 0, infer_activation, lower_fast_gelu},
    {"QuickGelu", 1, {1, 1}, 0, infer_activation, lower_quick_gelu},
};

const gx_op_family gx_ops_transformer = {"com.microsoft", ops, GX_COUNT(ops)};
