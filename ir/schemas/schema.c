/* Checking a node's attributes against its operator's row. */
#include "ir/schemas/schema.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const gx_schema preview_schemas[] = {
    {"FlexAttention", "scale:float softmax_precision:int"}, /* the loader takes its graphs */
};

static const gx_schema_table preview = {"ai.onnx.preview", preview_schemas,
                                        GX_COUNT(preview_schemas)};

static const gx_schema_table *const tables[] = {&gx_schemas_standard, &gx_schemas_ml,
                                                &gx_schemas_microsoft, &preview};

static int compare_op_type(const void *op_type, const void *schema) {
    return strcmp(op_type, ((const gx_schema *)schema)->op_type);
}

static const char *words_of(const gx_node *node) {
    const gx_schema *schema = NULL;
    for (size_t index = 0; index < GX_COUNT(tables); index++)
        if (strcmp(tables[index]->domain, node->domain) == 0)
            schema = bsearch(node->op_type, tables[index]->schemas, tables[index]->count,
                             sizeof(gx_schema), compare_op_type);
    return schema ? schema->attributes : "";
}

typedef struct declaration {
    gx_string name;
    gx_string type;
    bool is_required;
    int64_t first_opset;
    int64_t last_opset;
} declaration;

static bool spells(gx_string text, const char *word) {
    return strncmp(text.bytes, word, text.size) == 0 && word[text.size] == '\0';
}

static bool skip(const char **cursor, char mark) {
    bool is_there = **cursor == mark;
    *cursor += is_there;
    return is_there;
}

static gx_string take_name(const char **cursor) {
    gx_string name = {*cursor, strcspn(*cursor, ":!@ ")};
    *cursor += name.size;
    return name;
}

static int64_t take_opset(const char **cursor, int64_t otherwise) {
    int64_t opset = 0;
    for (; **cursor >= '0' && **cursor <= '9'; ++*cursor)
        opset = 10 * opset + (**cursor - '0');
    return opset > 0 ? opset : otherwise;
}

/* Reads on to the next word that holds in `opset`; false if there is none. */
static bool next_declaration(const char **cursor, int64_t opset, declaration *out) {
    while (**cursor) {
        out->name = take_name(cursor);
        skip(cursor, ':');
        out->type = take_name(cursor);
        out->is_required = skip(cursor, '!');
        skip(cursor, '@');
        out->first_opset = take_opset(cursor, INT64_MIN);
        skip(cursor, '-');
        out->last_opset = take_opset(cursor, INT64_MAX);
        skip(cursor, ' ');
        if (out->first_opset <= opset && opset <= out->last_opset)
            return true;
    }
    return false;
}

static const char *type_of(const gx_attribute *attribute) {
    static const char *const names[][2] = {
        [GX_ATTRIBUTE_INTS] = {"int", "ints"},
        [GX_ATTRIBUTE_FLOATS] = {"float", "floats"},
        [GX_ATTRIBUTE_STRINGS] = {"string", "strings"},
        [GX_ATTRIBUTE_TENSOR] = {"tensor"},
        [GX_ATTRIBUTE_GRAPH] = {"graph"},
        [GX_ATTRIBUTE_TYPE] = {"type"},
    };
    return names[attribute->kind][attribute->is_list];
}

static gx_status check_declared(const gx_node *node, const declaration *declared, gx_error *error) {
    const gx_attribute *given = NULL;
    for (size_t index = 0; index < node->attribute_count; index++) {
        if (!spells(declared->name, node->attributes[index].name))
            continue;
        if (given)
            return gx_fail(error, GX_INVALID_MODEL, "the attribute '%s' is given twice",
                           given->name);
        given = &node->attributes[index];
    }
    if (!given && declared->is_required)
        return gx_fail(error, GX_INVALID_MODEL, "the attribute '%.*s' must be given",
                       (int)declared->name.size, declared->name.bytes);
    if (given && !spells(declared->type, type_of(given)))
        return gx_fail(error, GX_INVALID_MODEL,
                       "the attribute '%s' has the type %s, but must have %.*s", given->name,
                       type_of(given), (int)declared->type.size, declared->type.bytes);
    return GX_OK;
}

static bool is_declared(const char *words, int64_t opset, const char *name) {
    for (declaration declared; next_declaration(&words, opset, &declared);)
        if (spells(declared.name, name) || spells(declared.name, "*"))
            return true;
    return false;
}

/* Many operators once took this hint about reusing memory. */
static bool is_legacy_hint(const gx_node *node, const char *name) {
    return !*node->domain && node->opset < 6 && strcmp(name, "consumed_inputs") == 0;
}

gx_status gx_schema_check(const gx_node *node, gx_error *error) {
    const char *words = words_of(node);
    for (size_t index = 0; index < node->attribute_count; index++) {
        const char *name = node->attributes[index].name;
        if (!is_declared(words, node->opset, name) && !is_legacy_hint(node, name))
            return gx_fail(error, GX_UNSUPPORTED,
                           "the operator has no attribute '%.80s' in opset %" PRId64, name,
                           node->opset);
    }
    for (declaration declared; next_declaration(&words, node->opset, &declared);)
        if (!spells(declared.name, "*"))
            GX_TRY(check_declared(node, &declared, error));
    return GX_OK;
}
