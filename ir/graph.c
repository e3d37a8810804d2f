#include "ir/graph.h"

#include <string.h>

bool gx_node_is(const gx_node *node, const char *op_type) {
    return strcmp(node->op_type, op_type) == 0;
}

bool gx_node_has_attribute(const gx_node *node, const char *name) {
    for (size_t index = 0; index < node->attribute_count; index++)
        if (strcmp(node->attributes[index].name, name) == 0)
            return true;
    return false;
}

const gx_attribute *gx_node_attribute(const gx_node *node, const char *name,
                                      gx_attribute_kind kind) {
    for (size_t index = 0; index < node->attribute_count; index++) {
        const gx_attribute *attribute = &node->attributes[index];
        if (strcmp(attribute->name, name) == 0)
            return attribute->kind == kind && attribute->count > 0 ? attribute : NULL;
    }
    return NULL;
}

int64_t gx_node_int(const gx_node *node, const char *name, int64_t otherwise) {
    return gx_node_int_at(node, name, 0, otherwise);
}

int64_t gx_node_int_at(const gx_node *node, const char *name, size_t index, int64_t otherwise) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_INTS);
    return attribute && index < attribute->count ? attribute->ints[index] : otherwise;
}

float gx_node_float(const gx_node *node, const char *name, float otherwise) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_FLOATS);
    return attribute ? attribute->floats[0] : otherwise;
}

const char *gx_node_string(const gx_node *node, const char *name, const char *otherwise) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_STRINGS);
    return attribute ? attribute->strings[0].bytes : otherwise;
}

const gx_graph *gx_node_graph(const gx_node *node, const char *name) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_GRAPH);
    return attribute ? attribute->graph : NULL;
}

bool gx_node_string_is(const gx_node *node, const char *name, const char *otherwise,
                       const char *text) {
    const char *value = gx_node_string(node, name, otherwise);
    return value && strcmp(value, text) == 0;
}

bool gx_node_has_input(const gx_node *node, size_t index) {
    return index < node->input_count && node->inputs[index];
}

bool gx_node_has_output(const gx_node *node, size_t index) {
    return index < node->output_count && node->outputs[index];
}

size_t gx_node_read_count(const gx_node *node) {
    return node->input_count + node->capture_count;
}

const gx_value *gx_node_read(const gx_node *node, size_t index) {
    return index < node->input_count ? node->inputs[index]
                                     : node->captures[index - node->input_count];
}

gx_status gx_node_blame(const gx_node *node, gx_status status, gx_error *error) {
    return gx_error_prefix(error, status, "node '%.300s' (%.80s)", node->name, node->op_type);
}

static bool shape_fits(const gx_port *port, const gx_tensor *tensor) {
    if (port->rank != tensor->rank)
        return false;
    for (size_t axis = 0; axis < port->rank; axis++)
        if (port->shape[axis] >= 0 && port->shape[axis] != tensor->shape[axis])
            return false;
    return true;
}

static gx_status check_members(const gx_tensor *container, int depth, gx_error *error);

/* Whether the description is sound, whatever the port says. */
static gx_status check_tensor(const gx_tensor *tensor, int depth, gx_error *error) {
    size_t bytes = 0;
    if (tensor->rank > 0 && !tensor->shape)
        return gx_fail(error, GX_INVALID_INPUT, "its shape is NULL");
    GX_TRY(gx_tensor_measure(tensor->type, tensor->rank, tensor->shape, &bytes, error));
    if (bytes > 0 && !tensor->data)
        return gx_fail(error, GX_INVALID_INPUT, "its data is NULL");
    if (gx_dtype_is_container(tensor->type))
        return check_members(tensor, depth, error);
    return GX_OK;
}

static gx_status check_members(const gx_tensor *container, int depth, gx_error *error) {
    enum {
        DEEPEST = 32
    };
    if (depth >= DEEPEST)
        return gx_fail(error, GX_INVALID_INPUT, "its containers nest too deeply");
    if (container->rank != 1 || (container->type == GX_MAP && container->shape[0] != 2) ||
        container->memory != GX_MEMORY_HOST)
        return gx_fail(error, GX_INVALID_INPUT,
                       "a sequence has rank 1, a map has shape [2], and both are on the host");
    const gx_tensor *members = container->data;
    for (int64_t index = 0; index < container->shape[0]; index++)
        GX_TRY(check_tensor(&members[index], depth + 1, error));
    return GX_OK;
}

gx_status gx_port_check(const gx_port *port, const gx_tensor *tensor, gx_error *error) {
    if (check_tensor(tensor, 0, error) != GX_OK)
        return gx_error_prefix(error, GX_INVALID_INPUT, "input '%.300s'", port->name);
    if (tensor->type == GX_NONE && !port->is_required)
        return GX_OK;
    if (port->type != GX_NONE && port->type != tensor->type)
        return gx_fail(error, GX_INVALID_INPUT,
                       "input '%.300s' has type %s, but the model takes %s", port->name,
                       gx_dtype_name(tensor->type), gx_dtype_name(port->type));
    if (port->has_shape && !shape_fits(port, tensor))
        return gx_fail(error, GX_INVALID_INPUT,
                       "input '%.300s' has shape %s, but the model takes %s", port->name,
                       gx_shape_format(tensor->rank, tensor->shape).text,
                       gx_shape_format(port->rank, port->shape).text);
    return GX_OK;
}
