/* Operators on strings. They run on the host. */
#include "ir/list.h"
#include "ir/ops/families.h"
#include "ir/ops/rules.h"

#include <string.h>

static gx_status infer_concat(const gx_inference *inference) {
    const gx_fact *right = inference->inputs[1];
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    GX_TRY(gx_rule_one_type(inference, 0, 1, GX_TYPES_STRING));
    GX_TRY(gx_rule_broadcast(inference, &shape, right->rank, right->shape));
    return gx_rule_output(inference, 0, GX_STRING, shape.rank, shape.dims);
}

static gx_status infer_split(const gx_inference *inference) {
    const gx_fact *text = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_STRING));
    GX_TRY(gx_rule_rank(inference, 0, 0, GX_MAX_RANK - 1));
    inference->outputs[0].is_open = true;
    return gx_rule_output(inference, 1, GX_I64, text->rank, text->shape);
}

static gx_status infer_match(const gx_inference *inference) {
    const gx_fact *text = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_STRING));
    return gx_rule_output(inference, 0, GX_BOOL, text->rank, text->shape);
}

static gx_status infer_normalizer(const gx_inference *inference) {
    static const char *const actions[] = {"NONE", "LOWER", "UPPER", NULL};
    const gx_fact *text = inference->inputs[0];
    size_t action = 0;
    const char *locale = gx_node_string(inference->node, "locale", "");
    if (strncmp(locale, "tr", 2) == 0 || strncmp(locale, "az", 2) == 0)
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "the locale '%.80s', with its own cases of i, is not supported", locale);
    GX_TRY(gx_rule_choice(inference, "case_change_action", actions, &action));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_STRING));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    if (text->rank == 2)
        GX_TRY(gx_rule_size_is(inference, "the number of rows", text->shape[0],
                               gx_dim_constant(inference->algebra, 1)));
    inference->outputs[0].is_open = true;
    return GX_OK;
}

/* The pool holds all n-grams of length 1, then of length 2, and so on. */
static gx_status check_pool(const gx_inference *inference, int64_t pool_size, int64_t gram_count) {
    const gx_node *node = inference->node;
    int64_t lengths = gx_node_list_of(node, "ngram_counts", GX_I64).count;
    int64_t found = 0;
    for (int64_t length = 1; length <= lengths; length++) {
        int64_t start = gx_node_int_at(node, "ngram_counts", (size_t)length - 1, 0);
        int64_t end = gx_node_int_at(node, "ngram_counts", (size_t)length, pool_size);
        if (start < 0 || end < start || end > pool_size || (end - start) % length != 0)
            return gx_rule_refuse(inference, "'ngram_counts' does not fit the pool");
        found += (end - start) / length;
    }
    if (found > gram_count)
        return gx_rule_refuse(inference, "'ngram_indexes' is shorter than the pool");
    return GX_OK;
}

static gx_status infer_tf_idf(const gx_inference *inference) {
    static const char *const modes[] = {"TF", "IDF", "TFIDF", NULL};
    const gx_node *node = inference->node;
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    size_t mode = 0;
    GX_TRY(gx_rule_choice(inference, "mode", modes, &mode));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_STRING | GX_TYPES_SIGNED));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    gx_list pool =
        gx_node_list_of(node, "pool", inference->inputs[0]->type == GX_STRING ? GX_STRING : GX_I64);
    gx_list columns = gx_node_list_of(node, "ngram_indexes", GX_I64);
    if (pool.count == 0)
        return gx_rule_refuse(inference, "it has no pool of the input's type");
    GX_TRY(check_pool(inference, pool.count, columns.count));
    int64_t width = 0;
    for (int64_t i = 0; i < columns.count; i++) {
        int64_t column = ((const int64_t *)columns.data)[i];
        if (column < 0 || column == INT64_MAX)
            return gx_rule_refuse(inference, "'ngram_indexes' has an index out of range");
        width = gx_max(width, column + 1);
    }
    shape.dims[shape.rank - 1] = gx_dim_constant(inference->algebra, width);
    return gx_rule_output(inference, 0, GX_F32, shape.rank, shape.dims);
}

static bool has_text(const gx_node *node, const char *name) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_STRINGS);
    return attribute && attribute->count > 0;
}

static gx_status infer_tokenizer(const gx_inference *inference) {
    const gx_node *node = inference->node;
    bool splits = gx_node_attribute(node, "separators", GX_ATTRIBUTE_STRINGS) != NULL;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_STRING));
    GX_TRY(gx_rule_rank(inference, 0, 1, 2));
    if (!has_text(node, splits ? "separators" : "tokenexp") || !has_text(node, "pad_value"))
        return gx_rule_refuse(inference, "it needs 'pad_value', and 'separators' or 'tokenexp'");
    if (gx_node_int(node, "mincharnum", 1) < 1)
        return gx_rule_refuse(inference, "'mincharnum' must be at least 1");
    inference->outputs[0].is_open = true;
    return GX_OK;
}

static const gx_op ops[] = {
    {"StringConcat", 20, {2, 2}, 0, infer_concat, NULL},
    {"StringSplit", 20, {1, 1}, 0, infer_split, NULL},
    {"RegexFullMatch", 20, {1, 1}, 0, infer_match, NULL},
    {"StringNormalizer", 10, {1, 1}, 0, infer_normalizer, NULL},
    {"TfIdfVectorizer", 9, {1, 1}, 0, infer_tf_idf, NULL},
};

const gx_op_family gx_ops_text = {"", ops, GX_COUNT(ops)};

static const gx_op microsoft_ops[] = {{"Tokenizer", 1, {1, 1}, 0, infer_tokenizer, NULL}};

const gx_op_family gx_ops_tokenizer = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
