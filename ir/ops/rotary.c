/* RotaryEmbedding, in ai.onnx and in com.microsoft. */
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

static gx_status infer_rotary(const gx_inference *inference) {
    rotary_form form;
    GX_TRY(read_rotary(inference, &form));
    const gx_fact *table = inference->inputs[form.cosines];
    const gx_dim *tokens[] = {form.heads.dims[GX_BATCH], form.heads.dims[GX_TOKEN],
                              table->shape[table->rank - 1]};
    GX_TRY(gx_rule_type_is(inference, form.cosines, inference->inputs[0]->type));
    GX_TRY(gx_rule_type_is(inference, form.cosines + 1, table->type));
    GX_TRY(gx_rule_shape_is(inference, form.cosines + 1, table->rank, table->shape));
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

static const gx_op standard_ops[] = {
    {"RotaryEmbedding", 23, {3, 4}, 0, infer_rotary, lower_rotary},
};

static const gx_op microsoft_ops[] = {
    {"RotaryEmbedding", 1, {4, 4}, 0, infer_rotary, lower_rotary},
};

const gx_op_family gx_ops_rotary = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_microsoft_rotary = {"com.microsoft", microsoft_ops,
                                              GX_COUNT(microsoft_ops)};
