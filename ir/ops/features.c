/* The operators of ai.onnx.ml that prepare features and present results. They run on the host. */
#include "ir/list.h"
#include "ir/ops/families.h"
#include "ir/ops/rules.h"

#include <inttypes.h>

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

static gx_status infer_scaler(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(check_per_feature(inference, "offset", GX_F32));
    GX_TRY(check_per_feature(inference, "scale", GX_F32));
    return give_same_shape(inference, GX_F32);
}

static gx_status infer_imputer(const gx_inference *inference) {
    GX_TRY(check_per_feature(inference, "imputed_value",
                             gx_dtype_is_float(inference->inputs[0]->type) ? GX_F32 : GX_I64));
    return gx_infer_same_number(inference);
}

static gx_status infer_normalizer(const gx_inference *inference) {
    static const char *const norms[] = {"MAX", "L1", "L2", NULL};
    size_t norm = 0;
    GX_TRY(gx_rule_choice(inference, "norm", norms, &norm));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    return give_same_shape(inference, GX_F32);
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
    {"Binarizer", 1, {1, 1}, 0, gx_infer_same_number, NULL},
    {"Scaler", 1, {1, 1}, 0, infer_scaler, NULL},
    {"Imputer", 1, {1, 1}, 0, infer_imputer, NULL},
    {"Normalizer", 1, {1, 1}, 0, infer_normalizer, NULL},
    {"ArrayFeatureExtractor", 1, {2, 2}, 0, infer_extractor, NULL},
    {"FeatureVectorizer", 1, {1, GX_VARIADIC}, 0, infer_vectorizer, NULL},
    {"LabelEncoder", 1, {1, 1}, 0, infer_two_way, NULL},
    {"LabelEncoder", 2, {1, 1}, 0, infer_label_encoder, NULL},
    {"CategoryMapper", 1, {1, 1}, 0, infer_category_mapper, NULL},
    {"OneHotEncoder", 1, {1, 1}, 0, infer_one_hot_encoder, NULL},
    {"DictVectorizer", 1, {1, 1}, 0, infer_from_map, NULL},
    {"CastMap", 1, {1, 1}, 0, infer_cast_map, NULL},
    {"ZipMap", 1, {1, 1}, 0, infer_zip_map, NULL},
};

const gx_op_family gx_ops_features = {"ai.onnx.ml", ops, GX_COUNT(ops)};
