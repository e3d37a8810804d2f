/* The operators of ai.onnx.ml that prepare features and present results. */
#include "backends/cpu_ref/support.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static gx_status run_binarizer(const gx_ref_call *call) {
    double threshold = gx_node_float(call->node, "threshold", 0);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_integer(call->outputs, i, gx_ref_real(call->inputs[0], i) > threshold);
    return GX_OK;
}

static gx_status run_scaler(const gx_ref_call *call) {
    gx_tensor offsets = gx_ref_attribute(call, "offset", GX_F32);
    gx_tensor scales = gx_ref_attribute(call, "scale", GX_F32);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        double centred =
            gx_ref_real(call->inputs[0], i) - gx_ref_real(&offsets, i % offsets.shape[0]);
        /* Trees often follow, whose thresholds were fitted to features rounded at each step. */
        if (call->inputs[0]->type != GX_F64)
            centred = (float)centred;
        gx_ref_set_real(call->outputs, i, centred * gx_ref_real(&scales, i % scales.shape[0]));
    }
    return GX_OK;
}

static gx_status run_imputer(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    bool is_float = gx_dtype_is_float(data->type);
    gx_tensor fillers = gx_ref_attribute(call, "imputed_value", is_float ? GX_F32 : GX_I64);
    double real_gap = gx_node_float(call->node, "replaced_value_float", 0);
    int64_t integer_gap = gx_node_int(call->node, "replaced_value_int64", 0);
    int64_t count = gx_tensor_count(data);
    gx_ref_copy(call->outputs, 0, data, 0, count);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        double value = gx_ref_real(data, i);
        if (is_float && (value == real_gap || (isnan(value) && isnan(real_gap))))
            gx_ref_set_real(call->outputs, i, gx_ref_real(&fillers, i % fillers.shape[0]));
        else if (!is_float && gx_ref_integer(data, i) == integer_gap)
            gx_ref_set_integer(call->outputs, i, gx_ref_integer(&fillers, i % fillers.shape[0]));
    }
    return GX_OK;
}

static double norm_of(const char *kind, const double *row, int64_t width) {
    double greatest = -INFINITY;
    double sum = 0;
    double squares = 0;
    for (int64_t i = 0; i < width; i++) {
        greatest = fmax(greatest, row[i]);
        sum += fabs(row[i]);
        squares += row[i] * row[i];
    }
    if (strcmp(kind, "MAX") == 0)
        return greatest;
    return strcmp(kind, "L1") == 0 ? sum : sqrt(squares);
}

static gx_status run_normalizer(const gx_ref_call *call) {
    const double *values = gx_ref_widen(call, call->inputs[0]);
    int64_t width = call->outputs->shape[call->outputs->rank - 1];
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t start = 0; start < count; start += width) {
        double norm = norm_of(gx_node_string(call->node, "norm", "MAX"), values + start, width);
        for (int64_t i = start; i < start + width; i = gx_ref_next(call, i))
            gx_ref_set_real(call->outputs, i, norm == 0 ? values[i] : values[i] / norm);
    }
    return GX_OK;
}

static gx_status run_extractor(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    int64_t width = data->shape[data->rank - 1];
    int64_t picks = gx_tensor_count(call->inputs[1]);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        int64_t column = 0;
        GX_TRY(
            gx_ref_index(call, gx_ref_integer(call->inputs[1], i % picks), width, false, &column));
        gx_ref_copy(call->outputs, i, data, i / picks * width + column, 1);
    }
    return GX_OK;
}

/* An input with more features than its stated width is cut, and one with fewer is padded. */
static gx_status run_vectorizer(const gx_ref_call *call) {
    const gx_tensor *output = call->outputs;
    int64_t written = 0;
    for (int64_t row = 0; row < output->shape[0]; row++) {
        for (size_t input = 0; input < call->node->input_count; input++) {
            const gx_tensor *data = call->inputs[input];
            int64_t given = gx_tensor_count(data) / output->shape[0];
            int64_t width = gx_node_int_at(call->node, "inputdimensions", input, 0);
            for (int64_t i = 0; i < width; i = gx_ref_next(call, i))
                gx_ref_set_real(output, written++,
                                i < given ? gx_ref_real(data, row * given + i) : 0);
        }
    }
    return GX_OK;
}

/* ---- Categories ---- */

static void put_default(const gx_tensor *output, int64_t position, const gx_tensor *given) {
    if (given->shape[0] > 0)
        gx_ref_copy(output, position, given, 0, 1);
    else if (output->type == GX_STRING)
        ((gx_string *)output->data)[position] = (gx_string){"_Unused", strlen("_Unused")};
    else
        gx_ref_set_real(output, position, gx_dtype_is_float(output->type) ? -0.0 : -1);
}

static gx_status translate(const gx_ref_call *call, gx_tensor keys, gx_tensor values) {
    gx_ref_lookup lookup = gx_ref_lookup_of(call, &keys);
    gx_tensor otherwise = gx_ref_attribute(call, "default", call->outputs->type);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        int64_t found = gx_ref_lookup_find(&lookup, call->inputs[0], i);
        if (found >= 0)
            gx_ref_copy(call->outputs, i, &values, found, 1);
        else
            put_default(call->outputs, i, &otherwise);
    }
    return GX_OK;
}

static gx_status run_label_encoder(const gx_ref_call *call) {
    if (call->node->opset >= 2)
        return translate(call, gx_ref_attribute(call, "keys", GX_NONE),
                         gx_ref_attribute(call, "values", GX_NONE));
    gx_tensor classes = gx_ref_attribute(call, "classes", GX_STRING);
    gx_tensor numbers;
    GX_TRY(gx_tensor_make(call->arena, GX_I64, 1, classes.shape, &numbers, call->error));
    for (int64_t i = 0; i < classes.shape[0]; i = gx_ref_next(call, i))
        gx_ref_set_integer(&numbers, i, i);
    return call->outputs->type == GX_STRING ? translate(call, numbers, classes)
                                            : translate(call, classes, numbers);
}

static gx_status run_category_mapper(const gx_ref_call *call) {
    return translate(call, gx_ref_attribute(call, "cats", call->inputs[0]->type),
                     gx_ref_attribute(call, "cats", call->outputs->type));
}

static gx_status run_one_hot_encoder(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    gx_tensor categories =
        gx_ref_attribute(call, "cats", data->type == GX_STRING ? GX_STRING : GX_I64);
    gx_ref_lookup lookup = gx_ref_lookup_of(call, &categories);
    int64_t count = gx_tensor_count(data);
    gx_ref_clear(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        bool is_missing = gx_dtype_is_float(data->type) && isnan(gx_ref_real(data, i));
        int64_t found = is_missing ? -1 : gx_ref_lookup_find(&lookup, data, i);
        if (found >= 0)
            gx_ref_set_real(call->outputs, i * categories.shape[0] + found, 1);
        else if (!gx_node_int(call->node, "zeros", 1))
            return gx_fail(call->error, GX_FAULT, "element %" PRId64 " is of no known category", i);
    }
    return GX_OK;
}

/* ---- Maps ---- */

static gx_status read_map(const gx_ref_call *call, const gx_tensor **keys,
                          const gx_tensor **values) {
    *keys = call->inputs[0]->data;
    *values = *keys + 1;
    if (((*keys)->type != GX_STRING && !gx_dtype_is_integer((*keys)->type)) ||
        ((*values)->type != GX_STRING && !gx_dtype_is_numeric((*values)->type)) ||
        gx_tensor_count(*keys) != gx_tensor_count(*values))
        return gx_fail(call->error, GX_INVALID_INPUT,
                       "the map needs one number or string for each key");
    return GX_OK;
}

static gx_status run_dict_vectorizer(const gx_ref_call *call) {
    const gx_tensor *keys = NULL;
    const gx_tensor *values = NULL;
    GX_TRY(read_map(call, &keys, &values));
    gx_tensor words = keys->type == GX_STRING
                          ? gx_ref_attribute(call, "string_vocabulary", GX_STRING)
                          : gx_ref_attribute(call, "int64_vocabulary", GX_I64);
    if (words.shape[0] == 0)
        return gx_fail(call->error, GX_INVALID_MODEL, "it has no vocabulary of the keys' type");
    gx_ref_lookup lookup = gx_ref_lookup_of(call, keys);
    GX_TRY(gx_ref_make(call, 0, values->type, 2, (const int64_t[]){1, words.shape[0]}));
    gx_ref_clear(call->outputs);
    for (int64_t i = 0; i < words.shape[0]; i = gx_ref_next(call, i)) {
        int64_t found = gx_ref_lookup_find(&lookup, &words, i);
        if (found >= 0)
            gx_ref_copy(call->outputs, i, values, found, 1);
    }
    return GX_OK;
}

/* The map's values in the type that the node asks for, by way of the loop of Cast. */
static gx_status cast_values(const gx_ref_call *call, const gx_tensor *values, gx_tensor *out) {
    const char *target = gx_node_string(call->node, "cast_to", "TO_FLOAT");
    gx_dtype type = strcmp(target, "TO_INT64") == 0 ? GX_I64 : GX_F32;
    if (strcmp(target, "TO_STRING") == 0)
        type = GX_STRING;
    GX_TRY(gx_tensor_make(call->arena, type, values->rank, values->shape, out, call->error));
    gx_node cast = {.op_type = "Cast", .domain = ""};
    gx_ref_call inner = {.node = &cast,
                         .inputs = &values,
                         .outputs = out,
                         .arena = call->arena,
                         .error = call->error,
                         .watch = call->watch,
                         .credit = call->credit};
    return gx_ref_find(&cast)->run(&inner);
}

static gx_status run_cast_map(const gx_ref_call *call) {
    const gx_tensor *keys = NULL;
    const gx_tensor *given = NULL;
    gx_tensor values;
    GX_TRY(read_map(call, &keys, &given));
    GX_TRY(cast_values(call, given, &values));
    gx_ref_lookup lookup = gx_ref_lookup_of(call, keys);
    bool is_sparse = gx_node_string_is(call->node, "map_form", "DENSE", "SPARSE");
    if (!is_sparse)
        GX_TRY(gx_ref_make(call, 0, values.type, 2, (const int64_t[]){1, lookup.count}));
    gx_ref_clear(call->outputs);
    for (int64_t i = 0; i < lookup.count; i = gx_ref_next(call, i)) {
        int64_t column = is_sparse ? gx_ref_integer(keys, lookup.order[i]) : i;
        if (column >= 0 && column < call->outputs->shape[1])
            gx_ref_copy(call->outputs, column, &values, lookup.order[i], 1);
    }
    return GX_OK;
}

static gx_status run_zip_map(const gx_ref_call *call) {
    const gx_tensor *scores = call->inputs[0];
    gx_tensor labels = gx_ref_attribute(call, "classlabels", GX_NONE);
    int64_t rows = scores->rank == 2 ? scores->shape[0] : 1;
    GX_TRY(gx_ref_make(call, 0, GX_SEQUENCE, 1, &rows));
    for (int64_t row = 0; row < rows; row = gx_ref_next(call, row)) {
        gx_tensor *map = (gx_tensor *)call->outputs->data + row;
        GX_TRY(gx_tensor_make(call->arena, GX_MAP, 1, (const int64_t[]){2}, map, call->error));
        gx_tensor *halves = map->data;
        halves[0] = labels;
        halves[1] = (gx_tensor){.type = GX_F32,
                                .rank = 1,
                                .shape = labels.shape,
                                .data = (float *)scores->data + row * labels.shape[0]};
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Binarizer", run_binarizer},
    {"Scaler", run_scaler},
    {"Imputer", run_imputer},
    {"Normalizer", run_normalizer},
    {"ArrayFeatureExtractor", run_extractor},
    {"FeatureVectorizer", run_vectorizer},
    {"LabelEncoder", run_label_encoder},
    {"CategoryMapper", run_category_mapper},
    {"OneHotEncoder", run_one_hot_encoder},
    {"DictVectorizer", run_dict_vectorizer},
    {"CastMap", run_cast_map},
    {"ZipMap", run_zip_map},
};

const gx_ref_family gx_ref_features = {"ai.onnx.ml", ops, GX_COUNT(ops)};
