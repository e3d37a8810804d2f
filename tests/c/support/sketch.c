#include "tests/c/support/sketch.h"

#include "base/tensor.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    OPSET = 17,
    IR_VERSION = 8,
    ATTRIBUTE_INT = 2,
    ATTRIBUTE_STRING = 3,
    ATTRIBUTE_GRAPH = 5,
    ATTRIBUTE_FLOATS = 6,
    ATTRIBUTE_INTS = 7,
    ATTRIBUTE_STRINGS = 8
};

/* A protobuf message. The numbers of the fields below are those of onnx.proto. */
typedef struct message {
    gx_arena *arena;
    GX_ARRAY(uint8_t) bytes;
} message;

struct gx_sketch {
    message graph;
    message node; /* still open to attributes */
};

static void put_varint(message *to, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        GX_PUSH(to->arena, to->bytes, (uint8_t)(value | 0x80));
    GX_PUSH(to->arena, to->bytes, (uint8_t)value);
}

static void put_integer(message *to, unsigned field, int64_t value) {
    put_varint(to, field << 3);
    put_varint(to, (uint64_t)value);
}

static void put_bytes(message *to, unsigned field, const void *bytes, size_t size) {
    put_varint(to, field << 3 | 2);
    put_varint(to, size);
    for (size_t index = 0; index < size; index++)
        GX_PUSH(to->arena, to->bytes, ((const uint8_t *)bytes)[index]);
}

static void put_text(message *to, unsigned field, const char *text) {
    put_bytes(to, field, text, strlen(text));
}

static void put_message(message *to, unsigned field, const message *inner) {
    put_bytes(to, field, inner->bytes.items, inner->bytes.count);
}

/* Takes the next item off a list; false at its end. */
static bool next_item(const char **list, gx_string *item) {
    if (**list == '\0')
        return false;
    *item = (gx_string){*list, strcspn(*list, ",")};
    *list += item->size + ((*list)[item->size] == ',');
    return true;
}

gx_sketch *gx_sketch_new(gx_arena *arena) {
    gx_sketch *sketch = GX_NEW(arena, gx_sketch);
    *sketch = (gx_sketch){{arena}, {arena}};
    put_text(&sketch->graph, 2, "sketch");
    return sketch;
}

static void put_shape(message *tensor_type, const char *sizes) {
    message shape = {tensor_type->arena};
    for (gx_string size; next_item(&sizes, &size);) {
        message dimension = {shape.arena};
        if (isdigit((unsigned char)size.bytes[0]))
            put_integer(&dimension, 1, strtoll(size.bytes, NULL, 10));
        else if (size.bytes[0] != '?')
            put_bytes(&dimension, 2, size.bytes, size.size);
        put_message(&shape, 1, &dimension);
    }
    put_message(tensor_type, 2, &shape);
}

static void put_port(message *graph, unsigned field, const char *name, gx_dtype element,
                     const char *shape) {
    message tensor_type = {graph->arena};
    message type = {graph->arena};
    message port = {graph->arena};
    put_integer(&tensor_type, 1, element);
    if (shape)
        put_shape(&tensor_type, shape);
    put_message(&type, 1, &tensor_type);
    put_text(&port, 1, name);
    put_message(&port, 2, &type);
    put_message(graph, field, &port);
}

void gx_sketch_input(gx_sketch *sketch, const char *name, gx_dtype type, const char *shape) {
    put_port(&sketch->graph, 11, name, type, shape);
}

void gx_sketch_output(gx_sketch *sketch, const char *name, gx_dtype type) {
    put_port(&sketch->graph, 12, name, type, NULL);
}

void gx_sketch_constant(gx_sketch *sketch, const char *name, gx_tensor tensor) {
    message constant = {sketch->graph.arena};
    for (size_t axis = 0; axis < tensor.rank; axis++)
        put_integer(&constant, 1, tensor.shape[axis]);
    put_integer(&constant, 2, tensor.type);
    put_text(&constant, 8, name);
    put_bytes(&constant, 9, tensor.data, gx_tensor_bytes(&tensor));
    put_message(&sketch->graph, 5, &constant);
}

static void close_node(gx_sketch *sketch) {
    if (sketch->node.bytes.count > 0)
        put_message(&sketch->graph, 1, &sketch->node);
    sketch->node.bytes.count = 0;
}

void gx_sketch_node(gx_sketch *sketch, const char *op, const char *inputs, const char *outputs) {
    close_node(sketch);
    put_bytes(&sketch->node, 3, outputs, strcspn(outputs, ","));
    const char *colon = strchr(op, ':');
    put_text(&sketch->node, 4, colon ? colon + 1 : op);
    if (colon)
        put_bytes(&sketch->node, 7, op, (size_t)(colon - op));
    for (gx_string name; next_item(&inputs, &name);)
        put_bytes(&sketch->node, 1, name.bytes, name.size);
    for (gx_string name; next_item(&outputs, &name);)
        put_bytes(&sketch->node, 2, name.bytes, name.size);
}

static message new_attribute(const gx_sketch *sketch, const char *name, int kind) {
    message attribute = {sketch->graph.arena};
    put_text(&attribute, 1, name);
    put_integer(&attribute, 20, kind);
    return attribute;
}

void gx_sketch_int(gx_sketch *sketch, const char *name, int64_t value) {
    message attribute = new_attribute(sketch, name, ATTRIBUTE_INT);
    put_integer(&attribute, 3, value);
    put_message(&sketch->node, 5, &attribute);
}

void gx_sketch_ints(gx_sketch *sketch, const char *name, const char *values) {
    message attribute = new_attribute(sketch, name, ATTRIBUTE_INTS);
    for (gx_string value; next_item(&values, &value);)
        put_integer(&attribute, 8, strtoll(value.bytes, NULL, 10));
    put_message(&sketch->node, 5, &attribute);
}

void gx_sketch_floats(gx_sketch *sketch, const char *name, const char *values) {
    message attribute = new_attribute(sketch, name, ATTRIBUTE_FLOATS);
    for (gx_string value; next_item(&values, &value);)
        put_bytes(&attribute, 7, &(float){strtof(value.bytes, NULL)}, sizeof(float));
    put_message(&sketch->node, 5, &attribute);
}

void gx_sketch_string(gx_sketch *sketch, const char *name, const char *value) {
    message attribute = new_attribute(sketch, name, ATTRIBUTE_STRING);
    put_text(&attribute, 4, value);
    put_message(&sketch->node, 5, &attribute);
}

void gx_sketch_strings(gx_sketch *sketch, const char *name, const char *values) {
    message attribute = new_attribute(sketch, name, ATTRIBUTE_STRINGS);
    for (gx_string value; next_item(&values, &value);)
        put_bytes(&attribute, 9, value.bytes, value.size);
    put_message(&sketch->node, 5, &attribute);
}

void gx_sketch_graph(gx_sketch *sketch, const char *name, gx_sketch *graph) {
    close_node(graph);
    message attribute = new_attribute(sketch, name, ATTRIBUTE_GRAPH);
    put_message(&attribute, 6, &graph->graph);
    put_message(&sketch->node, 5, &attribute);
}

gx_mapping gx_sketch_model(gx_sketch *sketch) {
    close_node(sketch);
    message model = {sketch->graph.arena};
    message opset = {model.arena};
    put_integer(&opset, 2, OPSET);
    put_integer(&model, 1, IR_VERSION);
    put_message(&model, 7, &sketch->graph);
    put_message(&model, 8, &opset);
    static const char *const domains[] = {"com.microsoft", "ai.onnx.ml"};
    for (size_t index = 0; index < GX_COUNT(domains); index++) {
        opset.bytes.count = 0;
        put_text(&opset, 1, domains[index]);
        put_integer(&opset, 2, 1);
        put_message(&model, 8, &opset);
    }
    return (gx_mapping){model.bytes.items, model.bytes.count};
}
