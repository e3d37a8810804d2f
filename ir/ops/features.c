/* The operators of ai.onnx.ml that prepare features and present results. */
#include "ir/ops/families.h"
#include "ir/ops/scores.h"
#include "ir/ops/statistics.h"

#include <inttypes.h>
#include <math.h>

static gx_status give_same_shape(const gx_inference *inference, gx_dtype type) {
    return gx_rule_output(inference, 0, type, inference->inputs[0]->rank,
                          inference->inputs[0]->shape);
}

static gx_status give_row(const gx_inference *inference, gx_dtype type, int64_t width) {
    const gx_dim *shape[] = {gx_dim_constant(inference->algebra, 1),
                             gx_dim_constant(inference->algebra, width)};
    return gx_rule_output(inference, 0, type, 2, shape);
}

/* The list has one value, or one for each place along the input's last axis. */
static gx_status check_per_feature(const gx_inference *inference, const char *name, gx_dtype type) {
    const gx_fact *data = inference->inputs[0];
    int64_t count = gx_node_list_of(inference->node, name, type).count;
    if (count == 1 ||
        (data->rank > 0 && gx_dim_equal_to(inference->algebra, data->shape[data->rank - 1], count)))
        return GX_OK;
    return gx_rule_refuse(inference,
                          "'%s' has %" PRId64 " values, but needs 1, or one for each feature", name,
                          count);
}

static const gx_expr *for_feature(gx_algebra *algebra, gx_prim *list, const gx_prim *map,
                                  gx_dtype type) {
    const gx_dim *feature = map->rank > 0 ? map->index[map->rank - 1] : NULL;
    return gx_expr_cast(algebra, type, gx_load_entry(algebra, list, feature));
}

static const gx_expr *real_operand(gx_lowering *lowering, const gx_prim *map) {
    return gx_expr_cast(lowering->algebra, gx_real_type(lowering->inputs[0]->type),
                        gx_lower_operand(lowering, 0, map));
}

static gx_status lower_binarizer(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = real_operand(lowering, result);
    const gx_expr *threshold =
        gx_like(algebra, value, gx_node_float(lowering->node, "threshold", 0));
    result->body = gx_expr_cast(algebra, result->type, gx_less(algebra, threshold, value));
    return GX_OK;
}

static gx_status infer_scaler(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(check_per_feature(inference, "offset", GX_F32));
    GX_TRY(check_per_feature(inference, "scale", GX_F32));
    return give_same_shape(inference, GX_F32);
}

/* Trees often follow, whose thresholds were fitted to features rounded at each step. */
static gx_status lower_scaler(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *offsets = gx_lower_list(lowering, gx_node_list_of(lowering->node, "offset", GX_F32));
    gx_prim *scales = gx_lower_list(lowering, gx_node_list_of(lowering->node, "scale", GX_F32));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = real_operand(lowering, result);
    value = gx_sub(algebra, value, for_feature(algebra, offsets, result, value->type));
    if (lowering->inputs[0]->type != GX_F64)
        value = gx_expr_cast(algebra, GX_F32, value);
    value = gx_mul(algebra, value, for_feature(algebra, scales, result, value->type));
    result->body = gx_expr_cast(algebra, GX_F32, value);
    return GX_OK;
}

static gx_status infer_imputer(const gx_inference *inference) {
    GX_TRY(check_per_feature(inference, "imputed_value",
                             gx_dtype_is_float(inference->inputs[0]->type) ? GX_F32 : GX_I64));
    return gx_infer_same_number(inference);
}

static gx_status lower_imputer(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    bool is_float = gx_dtype_is_float(lowering->inputs[0]->type);
    gx_prim *fillers =
        gx_lower_list(lowering, gx_node_list_of(node, "imputed_value", is_float ? GX_F32 : GX_I64));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    double gap = gx_node_float(node, "replaced_value_float", 0);
    const gx_expr *is_gap = NULL;
    if (!is_float)
        is_gap = gx_equal(
            algebra, gx_expr_cast(algebra, GX_I64, value),
            gx_expr_integer(algebra, GX_I64, gx_node_int(node, "replaced_value_int64", 0)));
    else if (isnan(gap))
        is_gap = gx_expr_unary(algebra, GX_EXPR_IS_NAN, value);
    else
        is_gap = gx_equal(algebra, value, gx_like(algebra, value, gap));
    result->body =
        gx_expr_select(algebra, is_gap, for_feature(algebra, fillers, result, value->type), value);
    return GX_OK;
}

static gx_status infer_normalizer(const gx_inference *inference) {
    static const char *const norms[] = {"MAX", "L1", "L2", NULL};
    size_t norm = 0;
    GX_TRY(gx_rule_choice(inference, "norm", norms, &norm));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    return give_same_shape(inference, GX_F32);
}

/* MAX takes the greatest number, whatever its sign. A row whose norm is 0 stays as it is. */
static gx_status lower_normalizer(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *source = lowering->sources[0];
    gx_dtype type = gx_real_type(source->type);
    gx_statistic norms = gx_statistic_begin(lowering, type, source, GX_AXIS(source->rank - 1));
    const gx_expr *term = gx_expr_cast(algebra, type, gx_expr_load(algebra, source, norms.at));
    if (gx_node_string_is(lowering->node, "norm", "MAX", "MAX"))
        norms.map->body =
            gx_expr_reduce(algebra, GX_EXPR_MAX, norms.axis,
                           gx_expr_select(algebra, gx_expr_unary(algebra, GX_EXPR_IS_NAN, term),
                                          gx_like(algebra, term, -INFINITY), term));
    else if (gx_node_string_is(lowering->node, "norm", "MAX", "L1"))
        norms.map->body = gx_short_sum(algebra, norms.axis, gx_abs(algebra, term));
    else
        norms.map->body =
            gx_sqrt(algebra, gx_short_sum(algebra, norms.axis, gx_mul(algebra, term, term)));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *norm = gx_lower_load_broadcast(lowering, norms.map, result->rank, result->index);
    norm = gx_expr_select(algebra, gx_equal(algebra, norm, gx_like(algebra, norm, 0)),
                          gx_like(algebra, norm, 1), norm);
    result->body =
        gx_expr_cast(algebra, GX_F32, gx_div(algebra, real_operand(lowering, result), norm));
    return GX_OK;
}

static gx_status infer_extractor(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    gx_shape shape = data->rank == 1 ? (gx_shape){2, {gx_dim_constant(inference->algebra, 1)}}
                                     : gx_shape_of(data);
    shape.dims[shape.rank - 1] = gx_fact_count(inference->algebra, inference->inputs[1]);
    return gx_rule_output(inference, 0, data->type, shape.rank, shape.dims);
}

static gx_status lower_extractor(gx_lowering *lowering) {
    gx_prim *data = lowering->sources[0];
    if (gx_dim_equal_to(lowering->algebra, data->shape[data->rank - 1], 0))
        return gx_lower_decline(lowering, "it has no features to pick from");
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *named =
        gx_lower_load_flat(lowering, lowering->sources[1], result->index[result->rank - 1]);
    gx_data_index column = gx_lower_data_index(lowering, named, data->shape[data->rank - 1], false);
    result->body = gx_lower_checked(
        lowering, &column,
        gx_lower_load_along(lowering, data, result->index, data->rank - 1, column.index));
    return GX_OK;
}

static gx_status infer_vectorizer(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_dim *one = gx_dim_constant(algebra, 1);
    const gx_dim *shape[] = {one, gx_dim_constant(algebra, 0)};
    GX_TRY(gx_rule_all_given(inference));
    for (size_t input = 0; input < inference->node->input_count; input++) {
        const gx_fact *data = inference->inputs[input];
        const gx_dim *rows = data->rank > 1 ? data->shape[0] : one;
        int64_t width = gx_node_int_at(inference->node, "inputdimensions", input, -1);
        if (width < 0)
            return gx_rule_refuse(inference, "'inputdimensions' has no size for input %zu", input);
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_NUMBER));
        if (input > 0)
            GX_TRY(gx_rule_size_is(inference, "the number of rows", rows, shape[0]));
        shape[0] = rows;
        shape[1] = gx_dim_affine(algebra, shape[1], 1, width);
    }
    return gx_rule_output(inference, 0, GX_F32, 2, shape);
}

/* An input with more features than its stated width is cut, and one with fewer is padded. */
static gx_prim *fit_to_width(gx_lowering *lowering, gx_prim *source, int64_t width) {
    gx_algebra *algebra = lowering->algebra;
    size_t first = source->rank > 1;
    const gx_dim *shape[] = {lowering->outputs[0].shape[0],
                             gx_dim_product(algebra, source->shape + first, source->rank - first)};
    gx_prim *rows =
        gx_dim_equal_to(algebra, shape[1], 0) ? NULL : gx_lower_reshape(lowering, source, 2, shape);
    shape[1] = gx_dim_constant(algebra, width);
    gx_prim *part = gx_lower_map(lowering, GX_F32, 2, shape);
    part->body = gx_expr_real(algebra, GX_F32, 0);
    if (rows)
        part->body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, part->index[1], rows->shape[1]),
            gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, rows, part->index)), part->body);
    return part;
}

static gx_status lower_vectorizer(gx_lowering *lowering) {
    GX_ARRAY(gx_prim *) parts = {0};
    for (size_t input = 0; input < lowering->node->input_count; input++) {
        int64_t width = gx_node_int_at(lowering->node, "inputdimensions", input, 0);
        gx_prim *part = width > 0 ? fit_to_width(lowering, lowering->sources[input], width) : NULL;
        if (part)
            GX_PUSH(gx_algebra_arena(lowering->algebra), parts, part);
    }
    return gx_lower_finish(lowering, 0, gx_lower_concat(lowering, parts.items, parts.count, 1));
}

/* ---- Categories ---- */

static gx_status infer_label_encoder(const gx_inference *inference) {
    gx_list keys = gx_node_list(inference->node, "keys");
    gx_list values = gx_node_list(inference->node, "values");
    if (keys.count == 0 || keys.count != values.count)
        return gx_rule_refuse(inference, "it needs equally many keys and values");
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER | GX_TYPES_STRING));
    GX_TRY(gx_rule_type_is(inference, 0, keys.type));
    return give_same_shape(inference, values.type);
}

/* From strings to integers, or back. */
static gx_status infer_two_way(const gx_inference *inference) {
    if (inference->inputs[0]->type == GX_STRING)
        return give_same_shape(inference, GX_I64);
    GX_TRY(gx_rule_type_is(inference, 0, GX_I64));
    return give_same_shape(inference, GX_STRING);
}

static gx_status infer_category_mapper(const gx_inference *inference) {
    if (gx_node_list_of(inference->node, "cats", GX_STRING).count !=
        gx_node_list_of(inference->node, "cats", GX_I64).count)
        return gx_rule_refuse(inference, "it needs equally many strings and integers");
    return infer_two_way(inference);
}

static gx_status infer_one_hot_encoder(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER | GX_TYPES_STRING));
    int64_t count = gx_node_list_of(inference->node, "cats",
                                    inference->inputs[0]->type == GX_STRING ? GX_STRING : GX_I64)
                        .count;
    if (count == 0)
        return gx_rule_refuse(inference, "it has no categories of the input's type");
    const gx_dim *width = gx_dim_constant(inference->algebra, count);
    GX_TRY(gx_rule_append(inference, &shape, 1, &width));
    return gx_rule_output(inference, 0, GX_F32, shape.rank, shape.dims);
}

/* ---- Maps ---- */

static gx_status infer_from_map(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_MAP));
    inference->outputs[0].is_open = true;
    return GX_OK;
}

static gx_status infer_cast_map(const gx_inference *inference) {
    static const char *const targets[] = {"TO_FLOAT", "TO_STRING", "TO_INT64", NULL};
    static const gx_dtype types[] = {GX_F32, GX_STRING, GX_I64};
    static const char *const forms[] = {"DENSE", "SPARSE", NULL};
    size_t target = 0;
    size_t is_sparse = 0;
    GX_TRY(gx_rule_choice(inference, "cast_to", targets, &target));
    GX_TRY(gx_rule_choice(inference, "map_form", forms, &is_sparse));
    GX_TRY(infer_from_map(inference));
    return is_sparse
               ? give_row(inference, types[target], gx_node_int(inference->node, "max_map", 1))
               : GX_OK;
}

static gx_status infer_zip_map(const gx_inference *inference) {
    const gx_fact *scores = inference->inputs[0];
    int64_t labels = gx_node_list(inference->node, "classlabels").count;
    GX_TRY(gx_rule_type_is(inference, 0, GX_F32));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    if (labels == 0)
        return gx_rule_refuse(inference, "it has no labels");
    inference->outputs[0].is_open = true;
    return gx_rule_size_is(inference, "the number of scores", scores->shape[scores->rank - 1],
                           gx_dim_constant(inference->algebra, labels));
}

static const gx_op ops[] = {
    {"Binarizer", 1, {1, 1}, 0, gx_infer_same_number, lower_binarizer, GX_OP_TABULAR},
    {"Scaler", 1, {1, 1}, 0, infer_scaler, lower_scaler, GX_OP_TABULAR},
    {"Imputer", 1, {1, 1}, 0, infer_imputer, lower_imputer, GX_OP_TABULAR},
    {"Normalizer", 1, {1, 1}, 0, infer_normalizer, lower_normalizer, GX_OP_TABULAR},
    {"ArrayFeatureExtractor", 1, {2, 2}, 0, infer_extractor, lower_extractor, GX_OP_TABULAR},
    {"FeatureVectorizer",
     1,
     {1, GX_VARIADIC},
     0,
     infer_vectorizer,
     lower_vectorizer,
     GX_OP_TABULAR},
    {"LabelEncoder", 1, {1, 1}, 0, infer_two_way, NULL},
    {"LabelEncoder", 2, {1, 1}, 0, infer_label_encoder, NULL},
    {"CategoryMapper", 1, {1, 1}, 0, infer_category_mapper, NULL},
    {"OneHotEncoder", 1, {1, 1}, 0, infer_one_hot_encoder, NULL},
    {"DictVectorizer", 1, {1, 1}, 0, infer_from_map, NULL},
    {"CastMap", 1, {1, 1}, 0, infer_cast_map, NULL},
    {"ZipMap", 1, {1, 1}, 0, infer_zip_map, NULL},
};

const gx_op_family gx_ops_features = {"ai.onnx.ml", ops, GX_COUNT(ops)};
