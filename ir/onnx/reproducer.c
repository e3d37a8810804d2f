/* Writing some nodes of a loaded model as a model of their own, with a data set. */
#include "base/os/files.h"
#include "ir/onnx/tensors.h"

#include <string.h>

enum {
    IR_VERSION = 10,
    DEFAULT_OPSET = 21
};

typedef struct writer {
    gx_arena *arena;
    gx_table names; /* gx_value -> its name in the new file */
    gx_table taken; /* those names */
    GX_ARRAY(GxOnnx__Tensor *) constants;
    GX_ARRAY(GxOnnx__Opset *) opsets;
} writer;

static void *new_message(writer *out, const ProtobufCMessageDescriptor *type) {
    void *message = gx_arena_alloc(out->arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

/* Values of different scopes may share a name, and here they meet. All constants go to the main
 * graph as they are first named. */
static char *name_of(writer *out, const gx_value *value) {
    if (!value)
        return "";
    char *name = gx_table_get_by_address(&out->names, value);
    if (name)
        return name;
    name = gx_arena_printf(out->arena, "%s", value->name);
    while (gx_table_get(&out->taken, name, strlen(name)))
        name = gx_arena_printf(out->arena, "%s_%zu", name, value->id);
    gx_table_put(&out->taken, out->arena, name, strlen(name), name);
    gx_table_put_by_address(&out->names, out->arena, value, name);
    if (value->constant && !value->is_input)
        GX_PUSH(out->arena, out->constants, gx_tensor_encode(out->arena, name, value->constant));
    return name;
}

static char **names_of(writer *out, const gx_value *const *values, size_t count) {
    char **names = GX_NEW_ARRAY(out->arena, char *, count);
    for (size_t index = 0; index < count; index++)
        names[index] = name_of(out, values[index]);
    return names;
}

static void import_opset(writer *out, const char *domain, int64_t version) {
    for (size_t index = 0; index < out->opsets.count; index++)
        if (strcmp(out->opsets.items[index]->domain, domain) == 0)
            return;
    GxOnnx__Opset *opset = new_message(out, &gx_onnx__opset__descriptor);
    opset->domain = (char *)domain;
    opset->has_version = true;
    opset->version = version;
    GX_PUSH(out->arena, out->opsets, opset);
}

static GxOnnx__Shape *encode_shape(writer *out, size_t rank, const int64_t *sizes) {
    GxOnnx__Shape *shape = new_message(out, &gx_onnx__shape__descriptor);
    shape->n_dims = rank;
    shape->dims = GX_NEW_ARRAY(out->arena, GxOnnx__Dimension *, rank);
    for (size_t axis = 0; axis < rank; axis++) {
        shape->dims[axis] = new_message(out, &gx_onnx__dimension__descriptor);
        shape->dims[axis]->has_size = sizes[axis] >= 0;
        shape->dims[axis]->size = sizes[axis];
    }
    return shape;
}

/* The loader does not keep the types of a container's members, so they stay open. */
static GxOnnx__Type *encode_type(writer *out, const gx_port *port) {
    GxOnnx__Type *type = new_message(out, &gx_onnx__type__descriptor);
    if (port->type == GX_SEQUENCE) {
        type->sequence = new_message(out, &gx_onnx__member_type__descriptor);
    } else if (port->type == GX_MAP) {
        type->map = new_message(out, &gx_onnx__map_type__descriptor);
    } else if (port->type != GX_NONE) {
        type->tensor = new_message(out, &gx_onnx__tensor_type__descriptor);
        type->tensor->has_element_type = true;
        type->tensor->element_type = (int32_t)port->type;
        type->tensor->shape = port->has_shape ? encode_shape(out, port->rank, port->shape) : NULL;
    }
    if (port->is_required)
        return type;
    GxOnnx__Type *optional = new_message(out, &gx_onnx__type__descriptor);
    optional->maybe = new_message(out, &gx_onnx__member_type__descriptor);
    optional->maybe->member = type;
    return optional;
}

static GxOnnx__Port **encode_ports(writer *out, const gx_value *const *values, const gx_port *ports,
                                   size_t count) {
    GxOnnx__Port **messages = GX_NEW_ARRAY(out->arena, GxOnnx__Port *, count);
    for (size_t index = 0; index < count; index++) {
        messages[index] = new_message(out, &gx_onnx__port__descriptor);
        messages[index]->name = name_of(out, values[index]);
        messages[index]->type = encode_type(out, &ports[index]);
    }
    return messages;
}

static GxOnnx__Graph *encode_graph(writer *out, const gx_graph *graph);

static void encode_list(writer *out, const gx_attribute *from, GxOnnx__Attribute *to) {
    if (from->kind == GX_ATTRIBUTE_INTS) {
        to->kind = GX_ONNX_INTEGERS;
        to->n_integers = from->count;
        to->integers = (int64_t *)from->ints;
    } else if (from->kind == GX_ATTRIBUTE_FLOATS) {
        to->kind = GX_ONNX_REALS;
        to->n_reals = from->count;
        to->reals = (float *)from->floats;
    } else {
        to->kind = GX_ONNX_TEXTS;
        to->n_texts = from->count;
        to->texts = gx_strings_encode(out->arena, from->strings, from->count);
    }
}

static void encode_single(writer *out, const gx_attribute *from, GxOnnx__Attribute *to) {
    switch (from->kind) {
    case GX_ATTRIBUTE_INTS:
        to->kind = GX_ONNX_INTEGER;
        to->has_integer = true;
        to->integer = from->ints[0];
        break;
    case GX_ATTRIBUTE_FLOATS:
        to->kind = GX_ONNX_REAL;
        to->has_real = true;
        to->real = from->floats[0];
        break;
    case GX_ATTRIBUTE_STRINGS:
        to->kind = GX_ONNX_TEXT;
        to->has_text = true;
        to->text = *gx_strings_encode(out->arena, from->strings, 1);
        break;
    case GX_ATTRIBUTE_TENSOR:
        to->kind = GX_ONNX_TENSOR;
        to->tensor = gx_tensor_encode(out->arena, NULL, from->tensor);
        break;
    case GX_ATTRIBUTE_GRAPH:
        to->kind = GX_ONNX_GRAPH;
        to->graph = encode_graph(out, from->graph);
        break;
    case GX_ATTRIBUTE_TYPE:
        to->kind = GX_ONNX_TYPE;
        to->type = encode_type(out, &(gx_port){.type = from->type, .is_required = true});
        break;
    }
}

static GxOnnx__Node *encode_node(writer *out, const gx_node *node) {
    GxOnnx__Node *message = new_message(out, &gx_onnx__node__descriptor);
    import_opset(out, node->domain, node->opset);
    message->name = (char *)node->name;
    message->op_type = (char *)node->op_type;
    message->domain = (char *)node->domain;
    message->n_inputs = node->input_count;
    message->inputs = names_of(out, node->inputs, node->input_count);
    message->n_outputs = node->output_count;
    message->outputs = names_of(out, node->outputs, node->output_count);
    message->n_attributes = node->attribute_count;
    message->attributes = GX_NEW_ARRAY(out->arena, GxOnnx__Attribute *, node->attribute_count);
    for (size_t index = 0; index < node->attribute_count; index++) {
        const gx_attribute *from = &node->attributes[index];
        GxOnnx__Attribute *to = new_message(out, &gx_onnx__attribute__descriptor);
        to->name = (char *)from->name;
        to->has_kind = true;
        (from->is_list ? encode_list : encode_single)(out, from, to);
        message->attributes[index] = to;
    }
    return message;
}

static GxOnnx__Graph *encode_graph(writer *out, const gx_graph *graph) {
    GxOnnx__Graph *message = new_message(out, &gx_onnx__graph__descriptor);
    message->name = "piece";
    message->n_inputs = graph->input_count;
    message->inputs = encode_ports(out, graph->inputs, graph->input_ports, graph->input_count);
    message->n_nodes = graph->node_count;
    message->nodes = GX_NEW_ARRAY(out->arena, GxOnnx__Node *, graph->node_count);
    for (size_t index = 0; index < graph->node_count; index++)
        message->nodes[index] = encode_node(out, graph->nodes[index]);
    message->n_outputs = graph->output_count;
    message->outputs = encode_ports(out, graph->outputs, graph->output_ports, graph->output_count);
    return message;
}

static gx_port port_of(const gx_tensor *tensor) {
    return (gx_port){.type = tensor->type,
                     .has_shape = true,
                     .is_required = tensor->type != GX_NONE,
                     .rank = tensor->rank,
                     .shape = tensor->shape};
}

static GxOnnx__Model *encode_reproducer(writer *out, const gx_reproducer *reproducer) {
    gx_port *input_ports = GX_NEW_ARRAY(out->arena, gx_port, reproducer->inputs.count);
    gx_port output_port = port_of(&reproducer->output.tensor);
    const gx_value *output = reproducer->output.value;
    gx_graph graph = {.node_count = reproducer->nodes.count,
                      .nodes = reproducer->nodes.items,
                      .input_count = reproducer->inputs.count,
                      .inputs =
                          GX_NEW_ARRAY(out->arena, const gx_value *, reproducer->inputs.count),
                      .input_ports = input_ports,
                      .output_count = 1,
                      .outputs = &output,
                      .output_ports = &output_port};
    for (size_t index = 0; index < reproducer->inputs.count; index++) {
        graph.inputs[index] = reproducer->inputs.items[index].value;
        input_ports[index] = port_of(&reproducer->inputs.items[index].tensor);
    }
    for (size_t index = 0; index < reproducer->fixed.count; index++) {
        const gx_reproducer_port *fixed = &reproducer->fixed.items[index];
        GxOnnx__Tensor *constant =
            gx_tensor_encode(out->arena, name_of(out, fixed->value), &fixed->tensor);
        GX_PUSH(out->arena, out->constants, constant);
    }
    GxOnnx__Model *model = new_message(out, &gx_onnx__model__descriptor);
    model->has_ir_version = true;
    model->ir_version = IR_VERSION;
    model->producer_name = "graphexec";
    model->graph = encode_graph(out, &graph);
    model->graph->n_initializers = out->constants.count;
    model->graph->initializers = out->constants.items;
    import_opset(out, "", DEFAULT_OPSET);
    model->n_opsets = out->opsets.count;
    model->opsets = out->opsets.items;
    return model;
}

static gx_status write_port(writer *out, const char *data_set, const char *stem, size_t index,
                            const gx_reproducer_port *port, gx_error *error) {
    const char *path = gx_arena_printf(out->arena, "%s/%s_%zu.pb", data_set, stem, index);
    return gx_onnx_write_value(out->arena, path, name_of(out, port->value), &port->tensor, false,
                               error);
}

gx_status gx_onnx_check_vacant(gx_arena *arena, const char *folder, gx_error *error) {
    if (!*folder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the folder for the test has no name");
    if (!gx_path_exists(gx_arena_printf(arena, "%s/model.onnx", folder)) &&
        !gx_path_exists(gx_arena_printf(arena, "%s/test_data_set_0", folder)))
        return GX_OK;
    return gx_fail(error, GX_INVALID_ARGUMENT,
                   "'%s' already holds a model or a test; name another folder", folder);
}

gx_status gx_onnx_write_test(gx_arena *arena, const char *folder, const gx_reproducer *reproducer,
                             gx_error *error) {
    writer out = {.arena = arena};
    const char *model_path = gx_arena_printf(arena, "%s/model.onnx", folder);
    const char *data_set = gx_arena_printf(arena, "%s/test_data_set_0", folder);
    GX_TRY(gx_folder_make(data_set, error));
    GX_TRY(gx_wire_write(arena, model_path, &encode_reproducer(&out, reproducer)->base, error));
    for (size_t index = 0; index < reproducer->inputs.count; index++)
        GX_TRY(write_port(&out, data_set, "input", index, &reproducer->inputs.items[index], error));
    return write_port(&out, data_set, "output", 0, &reproducer->output, error);
}
