/* gx_spell(): reading the notation of spelling.h. The text is our own, so a slip is an assertion.
 */
#include "base/os/locale.h"
#include "ir/composites/spelling.h"
#include "ir/ops/auxiliary.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum {
    OPSET = 25
};

typedef struct parser {
    gx_spelling *spelling;
    gx_arena *arena; /* the model's */
    const char *next;
} parser;

typedef GX_ARRAY(gx_attribute) attribute_list;

static bool skip(parser *text, const char *word) {
    text->next += strspn(text->next, " ");
    bool is_there = strncmp(text->next, word, strlen(word)) == 0;
    text->next += is_there ? strlen(word) : 0;
    return is_there;
}

static void expect(parser *text, const char *word) {
    if (!skip(text, word))
        assert(!"a composite is misspelt");
}

/* A name or a number. */
static const char *take_word(parser *text) {
    text->next += strspn(text->next, " ");
    int length = (int)strcspn(text->next, " ,;=/<>()[]");
    text->next += length;
    return gx_arena_printf(text->spelling->scratch, "%.*s", length, text->next - length);
}

/* A literal, with no name yet. False if none comes next. */
static bool take_literal(parser *text, gx_attribute *out) {
    *out = (gx_attribute){.kind = GX_ATTRIBUTE_INTS, .count = 1, .is_list = skip(text, "[")};
    if (skip(text, "\"")) {
        gx_string *string = GX_NEW(text->arena, gx_string);
        string->size = strcspn(text->next, "\"");
        string->bytes = gx_arena_printf(text->arena, "%.*s", (int)string->size, text->next);
        text->next += string->size + 1;
        *out = (gx_attribute){.kind = GX_ATTRIBUTE_STRINGS, .count = 1, .strings = string};
        return true;
    }
    if (!out->is_list && strspn(text->next, "-0123456789") == 0)
        return false;
    GX_ARRAY(int64_t) numbers = {0};
    while (out->is_list ? !skip(text, "]") : numbers.count == 0) {
        const char *word = take_word(text);
        double real = 0;
        if (strchr(word, '.') && gx_parse_real(word, &real)) {
            out->kind = GX_ATTRIBUTE_FLOATS;
            out->floats = gx_arena_copy(text->arena, &(float){(float)real}, 1, sizeof(float));
            return true;
        }
        GX_PUSH(text->spelling->scratch, numbers, strtoll(word, NULL, 10));
        (void)(out->is_list && skip(text, ","));
    }
    out->count = numbers.count;
    out->ints = gx_arena_copy(text->arena, numbers.items, numbers.count, sizeof(int64_t));
    return true;
}

static const gx_attribute *own_attribute(const parser *text, const char *name) {
    const gx_node *node = text->spelling->node;
    for (size_t index = 0; index < node->attribute_count; index++)
        if (strcmp(node->attributes[index].name, name) == 0)
            return &node->attributes[index];
    return NULL;
}

static void take_attribute(parser *text, attribute_list *list) {
    const gx_node *node = text->spelling->node;
    if (skip(text, "*")) {
        for (size_t index = 0; index < node->attribute_count; index++)
            GX_PUSH(text->arena, *list, node->attributes[index]);
        return;
    }
    bool is_own = skip(text, "@");
    const char *name = take_word(text);
    gx_attribute literal;
    const gx_attribute *source = &literal;
    if (!is_own)
        expect(text, "=");
    if (is_own || skip(text, "@"))
        source = own_attribute(text, is_own ? name : take_word(text));
    else
        (void)take_literal(text, &literal);
    if (!source)
        return;
    GX_PUSH(text->arena, *list, *source);
    list->items[list->count - 1].name = gx_arena_printf(text->arena, "%s", name);
}

/* A name that no text has, and no value yet. */
static const char *fresh_name(const parser *text) {
    return gx_arena_printf(text->arena, "#%zu", text->spelling->writer.model->value_count);
}

static const char *name_constant(const parser *text, const gx_attribute *numbers) {
    if (!numbers)
        return "_";
    const char *name = fresh_name(text);
    bool is_real = numbers->kind == GX_ATTRIBUTE_FLOATS;
    int64_t count = (int64_t)numbers->count;
    gx_write_tensor(&text->spelling->writer, name,
                    (gx_tensor){is_real ? GX_F32 : GX_I64, GX_MEMORY_HOST, numbers->is_list, &count,
                                is_real ? (void *)numbers->floats : (void *)numbers->ints});
    return name;
}

static void find_operator(gx_spelling *spelling, gx_node *node) {
    if (node->domain == gx_ops_auxiliary.domain)
        node->op = gx_auxiliary_find(node);
    if (!node->op && spelling->status == GX_OK)
        spelling->status = gx_op_find(node, &node->op, spelling->error);
}

/* Reports show the node as a part of the file's own. */
static void add_node(const parser *text, const gx_node *head, const char *outputs,
                     const char *inputs) {
    gx_spelling *spelling = text->spelling;
    gx_write_node(&spelling->writer, outputs, head->op_type, inputs);
    gx_node *node = spelling->writer.last;
    for (size_t output = 0; output < node->output_count; output++)
        ((gx_value *)node->outputs[output])->name = node->name;
    node->name = spelling->writer.scope;
    node->domain = head->domain;
    node->opset = head->opset;
    node->file_index = spelling->node->file_index;
    node->attribute_count = head->attribute_count;
    node->attributes = head->attributes;
    find_operator(spelling, node);
}

static const char *take_expression(parser *text, const char *outputs);

static const char *take_call(parser *text, const char *outputs) {
    gx_node head = {.domain = "", .opset = OPSET};
    if (skip(text, "ms."))
        head = (gx_node){.domain = "com.microsoft", .opset = 1};
    else if (skip(text, "gx."))
        head = (gx_node){.domain = gx_ops_auxiliary.domain, .opset = 1};
    head.op_type = gx_arena_printf(text->arena, "%s", take_word(text));
    if (skip(text, "/"))
        head.opset = strtoll(take_word(text), NULL, 10);
    attribute_list attributes = {0};
    for (bool has_more = skip(text, "<"); has_more; has_more = skip(text, ",") || !skip(text, ">"))
        take_attribute(text, &attributes);
    head.attribute_count = attributes.count;
    head.attributes = attributes.items;

    const char *inputs = "";
    expect(text, "(");
    do
        inputs =
            gx_arena_printf(text->spelling->scratch, "%s%s ", inputs, take_expression(text, NULL));
    while (skip(text, ","));
    expect(text, ")");
    outputs = outputs ? outputs : fresh_name(text);
    add_node(text, &head, outputs, inputs);
    return outputs;
}

/* Returns the value's name. A call gives its results the names `outputs`, unless that is NULL. */
static const char *take_expression(parser *text, const char *outputs) {
    gx_attribute literal;
    if (skip(text, "@"))
        return name_constant(text, own_attribute(text, take_word(text)));
    if (take_literal(text, &literal))
        return name_constant(text, &literal);
    parser ahead = *text;
    const char *word = take_word(&ahead);
    if (strspn(ahead.next, "/<(") > 0)
        return take_call(text, outputs);
    *text = ahead;
    return word;
}

static void take_statement(parser *text) {
    const char *outputs = take_word(text);
    while (skip(text, ","))
        outputs = gx_arena_printf(text->spelling->scratch, "%s %s", outputs, take_word(text));
    expect(text, "=");
    const char *name = take_expression(text, outputs);
    if (name != outputs)
        gx_writer_alias(&text->spelling->writer, outputs, name);
    expect(text, ";");
}

void gx_spell(gx_spelling *spelling, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    parser text = {spelling, spelling->writer.arena,
                   gx_arena_vprintf(spelling->scratch, format, arguments)};
    va_end(arguments);
    while (*text.next)
        take_statement(&text);
}
