#include "ir/list.h"

#include <string.h>

static bool has_stem(const char *name, const char *stem) {
    static const char *const endings[] = {"",        "_as_tensor", "_tensor", "_strings", "_string",
                                          "_int64s", "_int64",     "_ints",   "_floats",  "_float"};
    size_t length = strlen(stem);
    for (size_t i = 0; i < GX_COUNT(endings) && strncmp(name, stem, length) == 0; i++)
        if (strcmp(name + length, endings[i]) == 0)
            return true;
    return false;
}

static gx_list list_of(const gx_attribute *attribute) {
    switch (attribute->kind) {
    case GX_ATTRIBUTE_INTS:
        return (gx_list){GX_I64, (int64_t)attribute->count, attribute->ints};
    case GX_ATTRIBUTE_FLOATS:
        return (gx_list){GX_F32, (int64_t)attribute->count, attribute->floats};
    case GX_ATTRIBUTE_STRINGS:
        return (gx_list){GX_STRING, (int64_t)attribute->count, attribute->strings};
    case GX_ATTRIBUTE_TENSOR:
        return (gx_list){attribute->tensor->type, gx_tensor_count(attribute->tensor),
                         attribute->tensor->data};
    default:
        return (gx_list){0};
    }
}

gx_list gx_node_list_of(const gx_node *node, const char *stem, gx_dtype type) {
    for (size_t i = 0; i < node->attribute_count; i++) {
        gx_list list = list_of(&node->attributes[i]);
        if (list.count > 0 && (type == GX_NONE || list.type == type) &&
            has_stem(node->attributes[i].name, stem))
            return list;
    }
    return (gx_list){0};
}

gx_list gx_node_list(const gx_node *node, const char *stem) {
    return gx_node_list_of(node, stem, GX_NONE);
}
