/* Attributes, and the values of Constant nodes. */
#include "ir/onnx/loader.h"
#include "ir/schemas/schema.h"

#include <string.h>

static const GxOnnx__Attribute *find_named(GxOnnx__Attribute *const *attributes, size_t count,
                                           const char *name) {
    for (size_t index = 0; index < count; index++)
        if (strcmp(gx_wire_text(attributes[index]->name), name) == 0)
            return attributes[index];
    return NULL;
}

/* Follows a reference out through the calls, and moves `*scope` to where the value is written.
 * NULL where neither a caller nor a default gives one. */
static const GxOnnx__Attribute *resolve(const GxOnnx__Attribute *attribute,
                                        const gx_scope **scope) {
    const char *reference = gx_wire_text(attribute->reference);
    const gx_call *call = (*scope)->call;
    if (!*reference)
        return attribute;
    if (!call)
        return NULL;
    const GxOnnx__Attribute *given =
        find_named(call->node->attributes, call->node->n_attributes, reference);
    const gx_scope *given_in = call->caller;
    given = given ? resolve(given, &given_in) : NULL;
    if (!given)
        return find_named(call->function->defaults, call->function->n_defaults, reference);
    *scope = given_in;
    return given;
}

/* The oldest files leave the kind to be told from the field that is set. */
static int32_t kind_of(const GxOnnx__Attribute *message) {
    if (message->kind != 0)
        return message->kind;
    const bool is_set[] = {
        [GX_ONNX_REAL] = message->has_real,       [GX_ONNX_INTEGER] = message->has_integer,
        [GX_ONNX_TEXT] = message->has_text,       [GX_ONNX_TENSOR] = message->tensor != NULL,
        [GX_ONNX_GRAPH] = message->graph != NULL, [GX_ONNX_REALS] = message->n_reals > 0,
        [GX_ONNX_TEXTS] = message->n_texts > 0,
    };
    for (int32_t kind = 0; kind < (int32_t)GX_COUNT(is_set); kind++)
        if (is_set[kind])
            return kind;
    return GX_ONNX_INTEGERS;
}

static gx_status decode_tensor(gx_loader *loader, const GxOnnx__Attribute *message,
                               const gx_tensor **out) {
    *out = gx_table_get_by_address(&loader->decoded_tensors, message);
    if (*out)
        return GX_OK;
    gx_tensor *tensor = GX_NEW(loader->arena, gx_tensor);
    if (message->tensor)
        GX_TRY(gx_tensor_decode(&loader->tensors, message->tensor, tensor));
    else if (message->sparse)
        GX_TRY(gx_sparse_decode(&loader->tensors, message->sparse, tensor));
    else
        return gx_fail(loader->error, GX_INVALID_MODEL, "it holds no tensor");
    gx_table_put_by_address(&loader->decoded_tensors, loader->scratch, message, tensor);
    *out = tensor;
    return GX_OK;
}

static gx_status decode(gx_loader *loader, const gx_scope *scope, const GxOnnx__Attribute *message,
                        gx_attribute *out) {
    int32_t kind = kind_of(message);
    bool is_list = kind == GX_ONNX_REALS || kind == GX_ONNX_INTEGERS || kind == GX_ONNX_TEXTS;
    out->is_list = is_list;
    out->count = 1;
    switch (kind) {
    case GX_ONNX_REAL:
    case GX_ONNX_REALS:
        out->kind = GX_ATTRIBUTE_FLOATS;
        out->count = is_list ? message->n_reals : 1;
        out->floats = gx_wire_keep(loader->arena, is_list ? message->reals : &message->real,
                                   out->count * sizeof(float));
        return GX_OK;
    case GX_ONNX_INTEGER:
    case GX_ONNX_INTEGERS:
        out->kind = GX_ATTRIBUTE_INTS;
        out->count = is_list ? message->n_integers : 1;
        out->ints = gx_wire_keep(loader->arena, is_list ? message->integers : &message->integer,
                                 out->count * sizeof(int64_t));
        return GX_OK;
    case GX_ONNX_TEXT:
    case GX_ONNX_TEXTS:
        out->kind = GX_ATTRIBUTE_STRINGS;
        out->count = is_list ? message->n_texts : 1;
        out->strings =
            gx_strings_decode(loader->arena, is_list ? message->texts : &message->text, out->count);
        return GX_OK;
    case GX_ONNX_TENSOR:
    case GX_ONNX_SPARSE:
        out->kind = GX_ATTRIBUTE_TENSOR;
        return decode_tensor(loader, message, &out->tensor);
    case GX_ONNX_GRAPH:
        out->kind = GX_ATTRIBUTE_GRAPH;
        if (!message->graph)
            return gx_fail(loader->error, GX_INVALID_MODEL, "it holds no graph");
        return gx_load_graph(loader, message->graph, scope, &out->graph);
    case GX_ONNX_TYPE:
        out->kind = GX_ATTRIBUTE_TYPE;
        out->type = gx_type_decode(message->type);
        return GX_OK;
    default:
        return gx_fail(loader->error, GX_UNSUPPORTED, "no operator takes one of kind %d", kind);
    }
}

gx_status gx_load_attributes(gx_loader *loader, const gx_scope *scope, const GxOnnx__Node *message,
                             gx_node *node) {
    gx_attribute *attributes = GX_NEW_ARRAY(loader->arena, gx_attribute, message->n_attributes);
    node->attributes = attributes;
    for (size_t index = 0; index < message->n_attributes; index++) {
        const char *name = gx_wire_text(message->attributes[index]->name);
        const gx_scope *written_in = scope;
        const GxOnnx__Attribute *source = resolve(message->attributes[index], &written_in);
        if (!source || strncmp(name, "__", 2) == 0) /* ONNX leaves such names to tools */
            continue;
        gx_attribute *attribute = &attributes[node->attribute_count++];
        attribute->name = gx_arena_printf(loader->arena, "%s", name);
        gx_status status = decode(loader, written_in, source, attribute);
        if (status != GX_OK && loader->is_blamed)
            return status;
        if (status != GX_OK)
            return gx_error_prefix(loader->error, status, "attribute '%.80s'", attribute->name);
    }
    return GX_OK;
}

gx_status gx_load_constant(gx_loader *loader, const gx_node *node, const gx_tensor **out) {
    const gx_attribute *value = node->attributes;
    GX_TRY(gx_schema_check(node, loader->error));
    if (node->attribute_count != 1)
        return gx_fail(loader->error, GX_INVALID_MODEL, "it must have exactly one value");
    if (value->kind == GX_ATTRIBUTE_TENSOR) {
        *out = value->tensor;
        return GX_OK;
    }
    int64_t length = (int64_t)value->count;
    gx_tensor *tensor = GX_NEW(loader->arena, gx_tensor);
    if (value->kind == GX_ATTRIBUTE_INTS)
        *tensor = (gx_tensor){.type = GX_I64, .data = (void *)value->ints};
    else if (value->kind == GX_ATTRIBUTE_FLOATS)
        *tensor = (gx_tensor){.type = GX_F32, .data = (void *)value->floats};
    else
        *tensor = (gx_tensor){.type = GX_STRING, .data = (void *)value->strings};
    tensor->rank = value->is_list ? 1 : 0;
    tensor->shape = gx_arena_copy(loader->arena, &length, 1, sizeof length);
    *out = tensor;
    return GX_OK;
}
