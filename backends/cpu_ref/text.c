/* Operators on strings. */
#include "backends/cpu_ref/regex.h"
#include "backends/cpu_ref/support.h"
#include "base/table.h"

#include <math.h>
#include <string.h>

typedef GX_ARRAY(gx_string) string_list;

static gx_string *strings_of(const gx_tensor *tensor) {
    return tensor->data;
}

static gx_string string_attribute(const gx_ref_call *call, const char *name) {
    const gx_attribute *attribute = gx_node_attribute(call->node, name, GX_ATTRIBUTE_STRINGS);
    return attribute ? attribute->strings[0] : (gx_string){"", 0};
}

static gx_status run_concat(const gx_ref_call *call) {
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        gx_string left =
            strings_of(call->inputs[0])[gx_ref_broadcast(call->inputs[0], walk.rank, walk.at)];
        gx_string right =
            strings_of(call->inputs[1])[gx_ref_broadcast(call->inputs[1], walk.rank, walk.at)];
        char *bytes = gx_arena_alloc(call->arena, left.size + right.size + 1, 1);
        if (left.size > 0)
            memcpy(bytes, left.bytes, left.size);
        if (right.size > 0)
            memcpy(bytes + left.size, right.bytes, right.size);
        strings_of(call->outputs)[walk.position] = (gx_string){bytes, left.size + right.size};
    }
    return GX_OK;
}

static gx_status run_match(const gx_ref_call *call) {
    const gx_pattern *pattern = NULL;
    gx_regex *regex = NULL;
    GX_TRY(gx_pattern_parse(call->arena, string_attribute(call, "pattern"), &pattern, call->error));
    GX_TRY(gx_regex_compile(call, pattern, &regex));
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_integer(call->outputs, i,
                           gx_regex_matches(regex, strings_of(call->inputs[0])[i]));
    return GX_OK;
}

/* ---- StringSplit ---- */

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static gx_string after(gx_string text, size_t count) {
    return (gx_string){text.bytes + count, text.size - count};
}

static gx_string trimmed(gx_string text) {
    while (text.size > 0 && is_space(text.bytes[0]))
        text = after(text, 1);
    while (text.size > 0 && is_space(text.bytes[text.size - 1]))
        text.size--;
    return text;
}

/* The length of the text before the delimiter, or before white space if that is empty. */
static size_t piece_length(const gx_ref_call *call, gx_string text, gx_string delimiter) {
    for (size_t length = 0; length < text.size && delimiter.size <= text.size - length; length++) {
        gx_ref_spend(call, (int64_t)delimiter.size / 16);
        if (delimiter.size ? memcmp(text.bytes + length, delimiter.bytes, delimiter.size) == 0
                           : is_space(text.bytes[length]))
            return length;
    }
    return text.size;
}

static string_list split(const gx_ref_call *call, gx_string text) {
    gx_string delimiter = string_attribute(call, "delimiter");
    int64_t most = gx_node_int(call->node, "maxsplit", -1);
    string_list pieces = {0};
    if (delimiter.size == 0)
        text = trimmed(text);
    for (bool goes_on = text.size > 0; goes_on;) {
        gx_string piece = {text.bytes, (int64_t)pieces.count == most
                                           ? text.size
                                           : piece_length(call, text, delimiter)};
        GX_PUSH(call->arena, pieces, piece);
        goes_on = piece.size < text.size;
        if (goes_on)
            text = delimiter.size ? after(text, piece.size + delimiter.size)
                                  : trimmed(after(text, piece.size));
    }
    return pieces;
}

static gx_status run_split(const gx_ref_call *call) {
    const gx_tensor *text = call->inputs[0];
    const gx_tensor *counts = gx_ref_output(call, 1);
    int64_t count = gx_tensor_count(text);
    string_list *rows = GX_NEW_ARRAY(call->arena, string_list, (size_t)count + 1);
    int64_t width = 0;
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        rows[i] = split(call, strings_of(text)[i]);
        width = gx_max(width, (int64_t)rows[i].count);
        if (counts)
            gx_ref_set_integer(counts, i, (int64_t)rows[i].count);
    }
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis <= text->rank; axis++)
        shape[axis] = axis < text->rank ? text->shape[axis] : width;
    GX_TRY(gx_ref_make(call, 0, GX_STRING, text->rank + 1, shape));
    gx_ref_clear(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        for (size_t piece = 0; piece < rows[i].count; piece++)
            strings_of(call->outputs)[i * width + (int64_t)piece] = rows[i].items[piece];
    return GX_OK;
}

/* ---- StringNormalizer ---- */

static gx_status in_case(const gx_ref_call *call, const gx_tensor *text, const char *action,
                         const gx_string **out) {
    *out = text->data;
    if (strcmp(action, "NONE") == 0)
        return GX_OK;
    bool is_ascii = gx_node_string_is(call->node, "locale", "", "C") ||
                    gx_node_string_is(call->node, "locale", "", "POSIX");
    return gx_utf8_change_case(call->arena, text->data, gx_tensor_count(text),
                               strcmp(action, "UPPER") == 0, is_ascii, out, call->error);
}

static const char *bytes_of(gx_string text) {
    return text.size > 0 ? text.bytes : "";
}

static gx_status run_normalizer(const gx_ref_call *call) {
    const gx_tensor *text = call->inputs[0];
    gx_tensor stop_words = gx_ref_attribute(call, "stopwords", GX_STRING);
    bool folds = stop_words.shape[0] > 0 && !gx_node_int(call->node, "is_case_sensitive", 0);
    const gx_string *stops = NULL;
    const gx_string *keys = NULL;
    const gx_string *words = NULL;
    GX_TRY(in_case(call, &stop_words, folds ? "LOWER" : "NONE", &stops));
    GX_TRY(in_case(call, text, folds ? "LOWER" : "NONE", &keys));
    GX_TRY(in_case(call, text, gx_node_string(call->node, "case_change_action", "NONE"), &words));

    gx_table stopped = {0};
    for (int64_t i = 0; i < stop_words.shape[0]; i = gx_ref_next(call, i))
        gx_table_put(&stopped, call->arena, bytes_of(stops[i]), stops[i].size, &stopped);
    string_list kept = {0};
    for (int64_t i = 0; i < text->shape[text->rank - 1]; i = gx_ref_next(call, i))
        if (!gx_table_get(&stopped, bytes_of(keys[i]), keys[i].size))
            GX_PUSH(call->arena, kept, words[i]);

    const int64_t shape[] = {1, gx_max((int64_t)kept.count, 1)};
    GX_TRY(gx_ref_make(call, 0, GX_STRING, text->rank, shape + 2 - text->rank));
    gx_ref_clear(call->outputs);
    for (size_t i = 0; i < kept.count; i++)
        strings_of(call->outputs)[i] = kept.items[i];
    return GX_OK;
}

/* ---- TfIdfVectorizer ---- */

/* An n-gram is keyed by where in the pool each of its tokens is found. */
typedef struct vocabulary {
    gx_ref_lookup tokens;
    gx_table columns;
    int64_t longest;
    int64_t *key;
} vocabulary;

static vocabulary read_vocabulary(const gx_ref_call *call) {
    gx_tensor pool =
        gx_ref_attribute(call, "pool", call->inputs[0]->type == GX_STRING ? GX_STRING : GX_I64);
    int64_t *column = gx_ref_attribute(call, "ngram_indexes", GX_I64).data;
    vocabulary words = {gx_ref_lookup_of(call, &pool)};
    words.longest = gx_ref_attribute(call, "ngram_counts", GX_I64).shape[0];
    words.key = GX_NEW_ARRAY(call->arena, int64_t, (size_t)words.longest + 1);
    for (int64_t length = 1; length <= words.longest; length++) {
        int64_t start = gx_node_int_at(call->node, "ngram_counts", (size_t)length - 1, 0);
        int64_t end = gx_node_int_at(call->node, "ngram_counts", (size_t)length, pool.shape[0]);
        for (; start < end; start += length) {
            for (int64_t i = 0; i < length; i = gx_ref_next(call, i))
                words.key[i] = gx_ref_lookup_find(&words.tokens, &pool, start + i);
            gx_table_put(&words.columns, call->arena, words.key, (size_t)length * sizeof(int64_t),
                         column++);
        }
    }
    return words;
}

/* Counts the n-grams that begin at `start` and take every `stride`-th token before `end`. */
static void count_grams(const gx_ref_call *call, const vocabulary *words, int64_t start,
                        int64_t stride, int64_t end, float *counts) {
    int64_t shortest = gx_max(gx_node_int(call->node, "min_gram_length", 1), stride > 1 ? 2 : 1);
    int64_t longest = gx_min(gx_node_int(call->node, "max_gram_length", 1), words->longest);
    for (int64_t length = 1; length <= longest && start < end; length++, start += stride) {
        words->key[length - 1] = gx_ref_lookup_find(&words->tokens, call->inputs[0], start);
        const int64_t *column =
            gx_table_get(&words->columns, words->key, (size_t)length * sizeof(int64_t));
        if (column && length >= shortest)
            counts[*column]++;
    }
}

/* Weights are listed in the pool's order, not the output's. */
static void weigh_counts(const gx_ref_call *call, int64_t width) {
    gx_tensor given = gx_ref_attribute(call, "weights", GX_F32);
    gx_ref_list columns = gx_ref_ints(call, SIZE_MAX, "ngram_indexes");
    double *weights = GX_NEW_ARRAY(call->arena, double, (size_t)width);
    for (int64_t gram = 0; gram < (int64_t)columns.count; gram = gx_ref_next(call, gram))
        weights[columns.items[gram]] = gram < given.shape[0] ? gx_ref_real(&given, gram) : 1;
    double most = gx_node_string_is(call->node, "mode", "TF", "IDF") ? 1 : INFINITY;
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i,
                        weights[i % width] * fmin(gx_ref_real(call->outputs, i), most));
}

static gx_status run_tf_idf(const gx_ref_call *call) {
    const gx_tensor *tokens = call->inputs[0];
    int64_t length = tokens->shape[tokens->rank - 1];
    int64_t width = call->outputs->shape[tokens->rank - 1];
    int64_t most_skipped = gx_min(gx_node_int(call->node, "max_skip_count", 0), length);
    int64_t token_count = gx_tensor_count(tokens);
    vocabulary words = read_vocabulary(call);
    float *counts = call->outputs->data;
    gx_ref_clear(call->outputs);
    for (int64_t start = 0; start < token_count; start++) {
        int64_t row = start / length;
        for (int64_t skipped = 0; skipped <= most_skipped; skipped++) {
            gx_ref_spend(call, words.longest);
            count_grams(call, &words, start, skipped + 1, (row + 1) * length, counts + row * width);
        }
    }
    if (!gx_node_string_is(call->node, "mode", "TF", "TF"))
        weigh_counts(call, width);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"StringConcat", run_concat},    {"RegexFullMatch", run_match},
    {"StringSplit", run_split},      {"StringNormalizer", run_normalizer},
    {"TfIdfVectorizer", run_tf_idf},
};

const gx_ref_family gx_ref_text = {"", ops, GX_COUNT(ops)};
