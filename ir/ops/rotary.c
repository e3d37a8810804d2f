/* RotaryEmbedding, in ai.onnx and in com.microsoft, and MRotaryEmbedding. */
#include "ir/ops/families.h"
#include "ir/ops/heads.h"

#include <inttypes.h>

/* One channel of a turned pair. `row` is the rest of the coordinates in the tables of angles. */
static const gx_expr *turn(gx_lowering *lowering, gx_prim *heads, const gx_rotation *rotation,
                           const gx_prim *map, const gx_dim **row) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *channel = map->index[GX_CHANNEL];
    const gx_dim *period = rotation->is_interleaved ? gx_dim_constant(algebra, 2) : rotation->pairs;
    const gx_dim *quotient = gx_dim_div(algebra, channel, period);
    const gx_dim *remainder = gx_dim_mod(algebra, channel, period);
    const gx_dim *member = rotation->is_interleaved ? remainder : quotient;
    row[rotation->cosines->rank - 1] = rotation->is_interleaved ? quotient : remainder;

    const gx_dim *toward = gx_dim_affine(algebra, member, -2, 1);
    const gx_dim *step = rotation->is_interleaved ? toward : gx_dim_mul(algebra, toward, period);
    const gx_expr *partner = gx_lower_load_along(lowering, heads, map->index, GX_CHANNEL,
                                                 gx_dim_add(algebra, channel, step));
    const gx_expr *cosine =
        gx_lower_load_broadcast(lowering, rotation->cosines, rotation->cosines->rank, row);
    const gx_expr *sine =
        gx_lower_load_broadcast(lowering, rotation->sines, rotation->sines->rank, row);
    const gx_expr *is_first = gx_expr_index_less(algebra, member, gx_dim_constant(algebra, 1));
    return gx_add(
        algebra, gx_mul(algebra, gx_expr_load(algebra, heads, map->index), cosine),
        gx_mul(algebra, partner, gx_expr_select(algebra, is_first, gx_neg(algebra, sine), sine)));
}

gx_prim *gx_lower_rotate(gx_lowering *lowering, gx_prim *heads, const gx_rotation *rotation) {
    gx_algebra *algebra = lowering->algebra;
    if (gx_dim_equal_to(algebra, rotation->pairs, 0))
        return heads;
    gx_prim *map = gx_lower_map(lowering, heads->type, heads->rank, heads->shape);
    const gx_dim *row[3] = {map->index[GX_BATCH], map->index[GX_TOKEN]};
    if (rotation->positions) {
        gx_data_index position = gx_lower_data_index(
            lowering, gx_lower_load_broadcast(lowering, rotation->positions, 2, row),
            rotation->cosines->shape[0], false);
        row[0] = position.index;
        map->body =
            gx_lower_checked(lowering, &position, turn(lowering, heads, rotation, map, row));
    } else {
        map->body = turn(lowering, heads, rotation, map, row);
    }
    const gx_expr *turns = gx_expr_index_less(algebra, map->index[GX_CHANNEL],
                                              gx_dim_affine(algebra, rotation->pairs, 2, 0));
    map->body = gx_expr_branch(algebra, turns, map->body, gx_expr_load(algebra, heads, map->index));
    return map;
}

gx_prim *gx_lower_count_from(gx_lowering *lowering, gx_prim *start, const gx_shape *heads) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {heads->dims[GX_BATCH], heads->dims[GX_TOKEN]};
    gx_prim *map = gx_lower_map(lowering, start->type, GX_COUNT(shape), shape);
    map->body = gx_add(algebra, gx_lower_load_broadcast(lowering, start, map->rank, map->index),
                       gx_expr_index(algebra, map->type, map->index[1]));
    return map;
}

typedef struct rotary_form {
    size_t cosines; /* the input; the sines are the next */
    size_t positions;
    bool counts_up; /* the one position is that of the first token */
    gx_shape heads;
    const gx_dim *pairs;
} rotary_form;

static gx_status read_heads(const gx_inference *inference, rotary_form *form) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *input = inference->inputs[0];
    const gx_fact *table = inference->inputs[form->cosines];
    if (input->rank != 3 || gx_node_int(inference->node, "num_heads", 0) != 0)
        return gx_rule_heads(inference, 0, "num_heads", &form->heads);
    int64_t pairs = gx_dim_pin(algebra, table->shape[table->rank - 1]);
    int64_t width = gx_dim_pin(algebra, input->shape[2]);
    if (pairs == 0 || width / 2 % pairs != 0 || width % 2 != 0)
        return gx_rule_refuse(inference, "num_heads is missing, and the cosines do not tell it");
    return gx_rule_split_heads(inference, input, input->shape[2],
                               gx_dim_constant(algebra, width / 2 / pairs), &form->heads);
}

static gx_status read_rotary(const gx_inference *inference, rotary_form *out) {
    gx_algebra *algebra = inference->algebra;
    bool is_standard = inference->node->domain[0] == '\0';
    *out = (rotary_form){.cosines = is_standard ? 1 : 2, .positions = is_standard ? 3 : 1};
    const gx_fact *positions = gx_rule_input(inference, out->positions);
    size_t table_rank = positions ? 2 : 3;
    out->counts_up = !is_standard && gx_dim_equal_to(algebra, gx_fact_count(algebra, positions), 1);
    GX_TRY(gx_rule_rank(inference, out->cosines, table_rank, table_rank));
    GX_TRY(read_heads(inference, out));

    int64_t channels = gx_dim_pin(algebra, out->heads.dims[GX_CHANNEL]);
    int64_t turned = gx_node_int(inference->node, "rotary_embedding_dim", 0);
    turned = turned == 0 ? channels : turned;
    const gx_dim *columns = inference->inputs[out->cosines]->shape[table_rank - 1];
    out->pairs = gx_dim_constant(algebra, turned / 2);
    if (turned < 0 || turned > channels || turned % 2 != 0 ||
        gx_dim_less(algebra, columns, out->pairs))
        return gx_rule_refuse(inference,
                              "%" PRId64 " of a head's %" PRId64
                              " channels cannot be turned in pairs by %" PRId64 " cosines",
                              turned, channels, gx_dim_value(algebra, columns));
    return GX_OK;
}

static gx_status check_tables(const gx_inference *inference, const rotary_form *form) {
    const gx_fact *table = inference->inputs[form->cosines];
    GX_TRY(gx_rule_type_is(inference, form->cosines, inference->inputs[0]->type));
    GX_TRY(gx_rule_type_is(inference, form->cosines + 1, table->type));
    return gx_rule_shape_is(inference, form->cosines + 1, table->rank, table->shape);
}

static gx_status infer_rotary(const gx_inference *inference) {
    rotary_form form;
    GX_TRY(read_rotary(inference, &form));
    const gx_fact *table = inference->inputs[form.cosines];
    const gx_dim *tokens[] = {form.heads.dims[GX_BATCH], form.heads.dims[GX_TOKEN],
                              table->shape[table->rank - 1]};
    GX_TRY(check_tables(inference, &form));
    GX_TRY(gx_rule_type(inference, form.positions, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_broadcasts_to(inference, form.positions, 2, tokens));
    if (!gx_rule_input(inference, form.positions))
        GX_TRY(gx_rule_broadcasts_to(inference, form.cosines, 3, tokens));
    return gx_infer_same_float(inference);
}

static gx_status lower_rotary(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    rotary_form form;
    GX_TRY(read_rotary(&inference, &form));
    gx_rotation rotation = {form.pairs, gx_node_int(lowering->node, "interleaved", 0) != 0,
                            lowering->sources[form.cosines], lowering->sources[form.cosines + 1],
                            gx_lower_source(lowering, form.positions)};
    if (form.counts_up)
        rotation.positions = gx_lower_count_from(lowering, rotation.positions, &form.heads);
    gx_prim *heads = gx_lower_heads(lowering, 0, &form.heads);
    return gx_lower_finish_heads(lowering, gx_lower_rotate(lowering, heads, &rotation));
}

/* ---- MRotaryEmbedding: each pair turns by a token's position in time, height or width ---- */

enum {
    STREAMS = 3
};

static gx_status infer_multimodal(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    rotary_form form;
    gx_ints sections;
    GX_TRY(read_rotary(inference, &form));
    GX_TRY(gx_rule_ints(inference, GX_NO_INPUT, "mrope_section", &sections));
    int64_t rest = form.pairs->constant;
    for (size_t i = 0; i < sections.count && rest >= 0; i++)
        rest = sections.items[i] < 0 ? -1 : rest - sections.items[i];
    if (sections.count != STREAMS || rest != 0)
        return gx_rule_refuse(inference,
                              "mrope_section must be three counts that add up to %" PRId64,
                              form.pairs->constant);
    int64_t layout = gx_node_int(inference->node, "mrope_layout", 0);
    if (layout != 0 && layout != 1)
        return gx_rule_refuse(inference, "mrope_layout must be 0 or 1");
    const gx_dim *positions[] = {gx_dim_constant(algebra, STREAMS), form.heads.dims[GX_BATCH],
                                 form.heads.dims[GX_TOKEN]};
    GX_TRY(gx_rule_type(inference, form.positions, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_shape_is(inference, form.positions, GX_COUNT(positions), positions));
    GX_TRY(check_tables(inference, &form));
    return gx_infer_same_float(inference);
}

/* Whether a pair turns by the position in height (stream 1) or width (2). */
static const gx_expr *is_of_stream(gx_lowering *lowering, const gx_dim *pair, size_t stream) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    int64_t count = gx_node_int_at(node, "mrope_section", stream, 0);
    if (gx_node_int(node, "mrope_layout", 0) == 0) {
        int64_t start = 0;
        for (size_t earlier = 0; earlier < stream; earlier++)
            start += gx_node_int_at(node, "mrope_section", earlier, 0);
        return gx_expr_index_within(algebra, gx_dim_affine(algebra, pair, 1, -start),
                                    gx_dim_constant(algebra, count));
    }
    const gx_dim *turn = gx_dim_mod(algebra, pair, gx_dim_constant(algebra, STREAMS));
    return gx_and(algebra,
                  gx_equal(algebra, gx_expr_index(algebra, GX_I32, turn),
                           gx_expr_integer(algebra, GX_I32, (int64_t)stream)),
                  gx_expr_index_less(algebra, pair, gx_dim_constant(algebra, STREAMS * count)));
}

/* Each token's own row of a table, as [batch, tokens, pairs]. */
static gx_prim *gather_angles(gx_lowering *lowering, const rotary_form *form, gx_prim *table) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {form->heads.dims[GX_BATCH], form->heads.dims[GX_TOKEN], form->pairs};
    gx_prim *map = gx_lower_map(lowering, table->type, GX_COUNT(shape), shape);
    for (size_t stream = 0; stream < STREAMS; stream++) {
        const gx_dim *token[] = {gx_dim_constant(algebra, (int64_t)stream), map->index[0],
                                 map->index[1]};
        gx_data_index row = gx_lower_data_index(
            lowering, gx_expr_load(algebra, lowering->sources[form->positions], token),
            table->shape[0], false);
        const gx_dim *at[] = {row.index, map->index[2]};
        const gx_expr *own = gx_lower_checked(lowering, &row, gx_expr_load(algebra, table, at));
        map->body = stream == 0 ? own
                                : gx_expr_select(algebra, is_of_stream(lowering, at[1], stream),
                                                 own, map->body);
    }
    map->body = gx_affine(algebra, map->body, gx_node_float(lowering->node, "scale", 1), 0);
    return map;
}

static gx_status lower_multimodal(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    rotary_form form;
    GX_TRY(read_rotary(&inference, &form));
    gx_rotation rotation = {form.pairs, gx_node_int(lowering->node, "interleaved", 0) != 0};
    rotation.cosines = gather_angles(lowering, &form, lowering->sources[form.cosines]);
    rotation.sines = gather_angles(lowering, &form, lowering->sources[form.cosines + 1]);
    gx_prim *heads = gx_lower_heads(lowering, 0, &form.heads);
    return gx_lower_finish_heads(lowering, gx_lower_rotate(lowering, heads, &rotation));
}

static const gx_op standard_ops[] = {
    {"RotaryEmbedding", 23, {3, 4}, 0, infer_rotary, lower_rotary},
};

static const gx_op microsoft_ops[] = {
    {"RotaryEmbedding", 1, {4, 4}, 0, infer_rotary, lower_rotary},
    {"MRotaryEmbedding", 1, {4, 4}, 0, infer_multimodal, lower_multimodal},
};

const gx_op_family gx_ops_rotary = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_microsoft_rotary = {"com.microsoft", microsoft_ops,
                                              GX_COUNT(microsoft_ops)};
