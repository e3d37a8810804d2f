/* ONNX Runtime's Tokenizer, with which scikit-learn's text vectorisers are exported. */
#include "backends/cpu_ref/regex.h"
#include "backends/cpu_ref/support.h"

typedef GX_ARRAY(gx_string) token_list;

typedef struct tokenizer {
    gx_arena *arena;
    int64_t shortest;                /* in characters */
    gx_regex *token;                 /* NULL where separators are given instead */
    GX_ARRAY(gx_regex *) separators; /* with none, each character is a token */
} tokenizer;

static gx_status compile(const gx_ref_call *call, gx_string text, gx_regex **out) {
    const gx_pattern *pattern = NULL;
    GX_TRY(gx_pattern_parse(call->arena, text, &pattern, call->error));
    return gx_regex_compile(call, pattern, out);
}

static gx_status read_tokenizer(const gx_ref_call *call, tokenizer *out) {
    *out = (tokenizer){call->arena, gx_node_int(call->node, "mincharnum", 1)};
    const gx_attribute *given = gx_node_attribute(call->node, "separators", GX_ATTRIBUTE_STRINGS);
    if (!given) {
        given = gx_node_attribute(call->node, "tokenexp", GX_ATTRIBUTE_STRINGS);
        return compile(call, given->strings[0], &out->token);
    }
    if (given->count == 1 && given->strings[0].size == 0)
        return GX_OK;
    for (size_t i = 0; i < given->count; i++) {
        gx_regex *separator = NULL;
        GX_TRY(compile(call, given->strings[i], &separator));
        GX_PUSH(call->arena, out->separators, separator);
    }
    return GX_OK;
}

static size_t next_character(gx_string text, size_t at) {
    gx_string rest = {text.bytes + at, text.size - at};
    gx_utf8_take(&rest);
    return text.size - rest.size;
}

/* Returns whether the bytes from `start` to `end` were enough for a token. */
static bool keep(const tokenizer *own, gx_string text, size_t start, size_t end, token_list *out) {
    int64_t characters = 0;
    for (size_t at = start; at < end; at = next_character(text, at))
        characters++;
    if (characters < own->shortest)
        return false;
    GX_PUSH(own->arena, *out, ((gx_string){text.bytes + start, end - start}));
    return true;
}

static token_list find_tokens(const tokenizer *own, gx_string text) {
    token_list tokens = {0};
    for (size_t at = 0; at < text.size;) {
        size_t end = own->token ? gx_regex_longest(own->token, text, at) : next_character(text, at);
        at = keep(own, text, at, end, &tokens) ? end : next_character(text, at);
    }
    return tokens;
}

static void split(const tokenizer *own, gx_regex *separator, gx_string text, token_list *out) {
    size_t start = 0;
    for (size_t at = 0; at < text.size;) {
        size_t end = gx_regex_longest(separator, text, at);
        if (end == at) {
            at = next_character(text, at);
            continue;
        }
        keep(own, text, start, at, out);
        start = at = end;
    }
    keep(own, text, start, text.size, out);
}

static token_list tokenize(const tokenizer *own, gx_string text) {
    if (own->separators.count == 0)
        return find_tokens(own, text);
    token_list tokens = {0};
    GX_PUSH(own->arena, tokens, text);
    for (size_t i = 0; i < own->separators.count; i++) {
        token_list finer = {0};
        for (size_t piece = 0; piece < tokens.count; piece++)
            split(own, own->separators.items[i], tokens.items[piece], &finer);
        tokens = finer;
    }
    return tokens;
}

static void write_row(const gx_ref_call *call, token_list tokens, gx_string *row, size_t width) {
    const gx_attribute *pad = gx_node_attribute(call->node, "pad_value", GX_ATTRIBUTE_STRINGS);
    size_t marks = gx_node_int(call->node, "mark", 0) != 0;
    for (size_t i = 0; i < width; i++)
        row[i] = pad->strings[0];
    for (size_t i = 0; i < tokens.count; i++)
        row[marks + i] = tokens.items[i];
    if (marks) {
        row[0] = (gx_string){"\x02", 1};
        row[tokens.count + 1] = (gx_string){"\x03", 1};
    }
}

static gx_status run_tokenizer(const gx_ref_call *call) {
    const gx_tensor *texts = call->inputs[0];
    tokenizer own;
    GX_TRY(read_tokenizer(call, &own));
    size_t count = (size_t)gx_tensor_count(texts);
    token_list *rows = GX_NEW_ARRAY(call->arena, token_list, count + 1);
    int64_t width = 0;
    for (size_t i = 0; i < count; i++) {
        rows[i] = tokenize(&own, ((const gx_string *)texts->data)[i]);
        gx_ref_spend(call, (int64_t)rows[i].count);
        width = gx_max(width, (int64_t)rows[i].count);
    }
    if (width > 0 && gx_node_int(call->node, "mark", 0))
        width += 2;
    int64_t shape[] = {texts->shape[0], texts->shape[texts->rank - 1], 0};
    shape[texts->rank] = width;
    GX_TRY(gx_ref_make(call, 0, GX_STRING, texts->rank + 1, shape));
    for (size_t i = 0; i < count && width > 0; i++)
        write_row(call, rows[i], (gx_string *)call->outputs->data + i * width, (size_t)width);
    return GX_OK;
}

static const gx_ref_op ops[] = {{"Tokenizer", run_tokenizer}};

const gx_ref_family gx_ref_tokenizer = {"com.microsoft", ops, GX_COUNT(ops)};
