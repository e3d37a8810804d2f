/* Changes that know ONNX, and libFuzzer's hooks for them. */
#include "base/checked.h"
#include "ir/op.h"
#include "tests/fuzz/mutation.h"

#include <string.h>

#define PICK(work, type) fuzz_pick(work, &gx_onnx__##type##__descriptor)
#define NEW(work, type) fuzz_new_message(work, &gx_onnx__##type##__descriptor)
#define AS(message, type)                                                                          \
    ((message)->descriptor == &gx_onnx__##type##__descriptor ? (void *)(message) : NULL)

enum {
    MOST_STORED_BYTES = 1024
};

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t room, unsigned seed);

/* ---- Tensors ---- */

static bool is_number(int32_t type) {
    return type > GX_NONE && type <= GX_F6E3M2 && gx_dtype_is_numeric((gx_dtype)type);
}

static void refit_strings(fuzz_mutation *work, GxOnnx__Tensor *tensor, size_t count) {
    if (tensor->n_string_data > count)
        tensor->n_string_data = count;
    while (tensor->n_string_data < count)
        FUZZ_APPEND(work, tensor, string_data, ((ProtobufCBinaryData){1, (uint8_t *)"1"}));
}

/* Makes the data fit a new type or shape, with the old values over and over. */
static void refit(fuzz_mutation *work, GxOnnx__Tensor *tensor, int32_t old_type) {
    gx_tensor made = {(gx_dtype)tensor->element_type, .rank = tensor->n_dims,
                      .shape = tensor->dims};
    size_t bytes = 0;
    if (made.type > GX_F6E3M2 || gx_tensor_measure(made.type, made.rank, made.shape, &bytes, NULL))
        return;
    if (bytes > MOST_STORED_BYTES)
        return;
    if (made.type == GX_STRING) {
        refit_strings(work, tensor, bytes / sizeof(gx_string));
        return;
    }
    ProtobufCBinaryData old = tensor->raw_data;
    bool is_convertible = is_number(old_type) && is_number(tensor->element_type);
    int64_t old_count = is_convertible ? (int64_t)(old.len * 8 / gx_dtype_bits(old_type)) : 0;
    made.data = gx_arena_alloc(&work->arena, bytes, 1);
    for (int64_t index = 0; old_count > 0 && index < gx_tensor_count(&made); index++)
        gx_element_set_real(made.type, made.data, index,
                            gx_element_real((gx_dtype)old_type, old.data, index % old_count));
    tensor->has_raw_data = true;
    tensor->raw_data = (ProtobufCBinaryData){bytes, made.data};
    tensor->n_float_data = tensor->n_int32_data = tensor->n_int64_data = 0;
}

static void change_element(fuzz_mutation *work) {
    GxOnnx__Tensor *tensor = PICK(work, tensor);
    if (!tensor || !is_number(tensor->element_type))
        return;
    gx_dtype type = (gx_dtype)tensor->element_type;
    uint8_t *data = tensor->raw_data.data;
    size_t count = tensor->raw_data.len * 8 / gx_dtype_bits(type);
    if (count == 0)
        return;
    size_t first = fuzz_below(work, count);
    double real = fuzz_real(work, gx_element_real(type, data, (int64_t)first));
    int64_t integer = fuzz_integer(work, gx_element_integer(type, data, (int64_t)first));
    size_t end = fuzz_below(work, 4) ? first + 1 : count;
    for (size_t index = first; index < end; index++) {
        if (gx_dtype_is_float(type))
            gx_element_set_real(type, data, (int64_t)index, real);
        else
            gx_element_set_integer(type, data, (int64_t)index, integer);
    }
}

static void replace(int64_t *items, size_t count, int64_t old, int64_t fresh) {
    for (size_t index = 0; index < count; index++)
        if (items[index] == old)
            items[index] = fresh;
}

/* Sizes that had to agree still do. They may become one open size. */
static void replace_size(fuzz_mutation *work) {
    GxOnnx__Dimension *chosen = PICK(work, dimension);
    int64_t old = chosen ? chosen->size : (int64_t)fuzz_below(work, 5);
    int64_t fresh = fuzz_below(work, 4) ? fuzz_integer(work, old) : 0;
    bool opens = fuzz_below(work, 6) == 0;
    bool spreads = fuzz_below(work, 2);
    for (size_t index = 0; index < work->messages.count; index++) {
        ProtobufCMessage *message = work->messages.items[index];
        GxOnnx__Dimension *dimension = AS(message, dimension);
        GxOnnx__Tensor *tensor = AS(message, tensor);
        GxOnnx__Attribute *attribute = AS(message, attribute);
        if (dimension && dimension->has_size && dimension->size == old) {
            dimension->size = fresh;
            dimension->has_size = !opens;
            dimension->name = opens ? "n" : NULL;
        } else if (tensor && !opens) {
            bool has_size = false;
            for (size_t axis = 0; axis < tensor->n_dims; axis++)
                has_size |= tensor->dims[axis] == old;
            replace(tensor->dims, tensor->n_dims, old, fresh);
            if (has_size)
                refit(work, tensor, tensor->element_type);
        } else if (attribute && spreads && !opens) {
            replace(&attribute->integer, 1, old, fresh);
            replace(attribute->integers, attribute->n_integers, old, fresh);
        }
    }
}

/* An empty tensor may have any other size. */
static void replace_two_sizes(fuzz_mutation *work) {
    replace_size(work);
    replace_size(work);
}

static void replace_type(fuzz_mutation *work) {
    const GxOnnx__TensorType *chosen = PICK(work, tensor_type);
    int32_t old = chosen ? chosen->element_type : GX_F32;
    int32_t fresh = 1 + (int32_t)fuzz_below(work, GX_F6E3M2);
    for (size_t index = 0; index < work->messages.count; index++) {
        GxOnnx__TensorType *type = AS(work->messages.items[index], tensor_type);
        GxOnnx__Tensor *tensor = AS(work->messages.items[index], tensor);
        if (type && type->element_type == old)
            type->element_type = fresh;
        if (tensor && tensor->element_type == old) {
            tensor->element_type = fresh;
            refit(work, tensor, old);
        }
    }
}

/* An input's default changes, and its declaration no longer stands in the way. */
static void change_tensor(fuzz_mutation *work) {
    GxOnnx__Tensor *tensor = PICK(work, tensor);
    if (!tensor)
        return;
    int32_t old_type = tensor->element_type;
    size_t choice = fuzz_below(work, 5);
    if (choice == 0)
        tensor->element_type = 1 + (int32_t)fuzz_below(work, GX_F6E3M2);
    else if (choice == 1 || tensor->n_dims == 0)
        FUZZ_APPEND(work, tensor, dims, (int64_t)fuzz_below(work, 3));
    else if (choice == 2)
        tensor->n_dims--;
    else
        tensor->dims[fuzz_below(work, tensor->n_dims)] = fuzz_integer(work, tensor->dims[0]);
    refit(work, tensor, old_type);
    const GxOnnx__Graph *graph = work->model->graph;
    for (size_t index = 0; index < graph->n_inputs; index++)
        if (strcmp(gx_wire_text(graph->inputs[index]->name), gx_wire_text(tensor->name)) == 0)
            graph->inputs[index]->type = NULL;
}

/* ---- Nodes ---- */

/* The seeds' dormant attributes have a "~" before their names. The first of a name counts. */
static void change_attribute(fuzz_mutation *work) {
    GxOnnx__Node *node = PICK(work, node);
    if (!node || node->n_attributes == 0)
        return;
    GxOnnx__Attribute **place = &node->attributes[fuzz_below(work, node->n_attributes)];
    GxOnnx__Attribute *attribute = *place;
    *place = node->attributes[0];
    node->attributes[0] = attribute;
    if (attribute->name && *attribute->name == '~') {
        attribute->name++;
        if (fuzz_below(work, 2))
            return;
    }
    size_t count = attribute->n_integers;
    int64_t *integer = count ? &attribute->integers[fuzz_below(work, count)] : &attribute->integer;
    if ((attribute->has_integer || count > 0) && fuzz_below(work, 6))
        *integer = fuzz_integer(work, *integer);
    else if (attribute->has_real)
        attribute->real = (float)fuzz_real(work, attribute->real);
    else
        fuzz_change_field(work, &attribute->base);
}

static void import(fuzz_mutation *work, const char *domain, int64_t version) {
    GxOnnx__Model *model = work->model;
    for (size_t index = 0; index < model->n_opsets; index++) {
        GxOnnx__Opset *opset = model->opsets[index];
        if (strcmp(gx_wire_text(opset->domain), domain) == 0) {
            opset->version = gx_max(opset->version, version);
            return;
        }
    }
    GxOnnx__Opset *opset = NEW(work, opset);
    opset->domain = (char *)domain;
    opset->has_version = true;
    opset->version = version;
    FUZZ_APPEND(work, model, opsets, opset);
}

static void add_input(fuzz_mutation *work, GxOnnx__Node *node) {
    const GxOnnx__Node *other = PICK(work, node);
    bool is_known = other && other->n_inputs > 0 && fuzz_below(work, 6);
    char *name = is_known ? other->inputs[fuzz_below(work, other->n_inputs)] : "";
    FUZZ_APPEND(work, node, inputs, name);
}

static void set_operator(fuzz_mutation *work, GxOnnx__Node *node) {
    const gx_op_family *family = gx_op_family_at(0);
    for (size_t index = 0, seen = 0; gx_op_family_at(index); index++) {
        seen += gx_op_family_at(index)->count;
        if (fuzz_below(work, seen) < gx_op_family_at(index)->count)
            family = gx_op_family_at(index);
    }
    const gx_op *op = &family->ops[fuzz_below(work, family->count)];
    node->op_type = (char *)op->name;
    node->domain = (char *)family->domain;
    import(work, family->domain, op->since);
    if (node->n_inputs > op->inputs.most)
        node->n_inputs = op->inputs.most;
    while (node->n_inputs < op->inputs.least)
        add_input(work, node);
}

static void add_output(fuzz_mutation *work, GxOnnx__Node *node) {
    GxOnnx__Port *port = NEW(work, port);
    port->name = gx_arena_printf(&work->arena, "v%zu", fuzz_below(work, 1000));
    FUZZ_APPEND(work, node, outputs, port->name);
    FUZZ_APPEND(work, work->model->graph, outputs, port);
}

static void change_node(fuzz_mutation *work) {
    GxOnnx__Node *node = PICK(work, node);
    size_t choice = fuzz_below(work, 4);
    if (node && choice == 0)
        add_input(work, node);
    else if (node && choice == 1)
        add_output(work, node);
    else if (node && choice == 2)
        set_operator(work, node);
    else if (node)
        fuzz_change_field(work, &node->base);
}

/* It reads an output of the graph, which may then be an output no longer, and so be fused. */
static void append_node(fuzz_mutation *work) {
    GxOnnx__Graph *graph = work->model->graph;
    GxOnnx__Node *node = NEW(work, node);
    if (graph->n_outputs == 0)
        return;
    FUZZ_APPEND(work, node, inputs,
                (char *)gx_wire_text(graph->outputs[graph->n_outputs - 1]->name));
    graph->n_outputs -= fuzz_below(work, 2);
    add_output(work, node);
    set_operator(work, node);
    FUZZ_APPEND(work, graph, nodes, node);
}

/* An input is spread over a shape that no input could fill. */
static void expand_input(fuzz_mutation *work) {
    GxOnnx__Graph *graph = work->model->graph;
    GxOnnx__Port *port = graph->n_inputs ? graph->inputs[fuzz_below(work, graph->n_inputs)] : NULL;
    GxOnnx__Shape *shape =
        port && port->type && port->type->tensor ? port->type->tensor->shape : NULL;
    if (!shape || !port->name)
        return;
    GxOnnx__Tensor *sizes = NEW(work, tensor);
    sizes->name = gx_arena_printf(&work->arena, "%s.shape", port->name);
    sizes->has_element_type = true;
    sizes->element_type = GX_I64;
    FUZZ_APPEND(work, sizes, dims, (int64_t)shape->n_dims);
    size_t changed = fuzz_below(work, shape->n_dims + 1);
    for (size_t axis = 0; axis < shape->n_dims; axis++) {
        int64_t size = shape->dims[axis]->size;
        FUZZ_APPEND(work, sizes, int64_data, axis == changed ? fuzz_integer(work, size) : size);
    }
    GxOnnx__Node *node = NEW(work, node);
    node->op_type = "Expand";
    FUZZ_APPEND(work, node, outputs, port->name);
    port->name = gx_arena_printf(&work->arena, "%s.one", port->name);
    shape->n_dims = 0;
    FUZZ_APPEND(work, node, inputs, port->name);
    FUZZ_APPEND(work, node, inputs, sizes->name);
    FUZZ_APPEND(work, graph, nodes, node);
    FUZZ_APPEND(work, graph, initializers, sizes);
}

/* Inputs with defaults become constants. */
static void freeze_inputs(fuzz_mutation *work) {
    GxOnnx__Graph *graph = work->model->graph;
    for (size_t index = 0; index < graph->n_initializers; index++) {
        const char *name = gx_wire_text(graph->initializers[index]->name);
        for (size_t input = 0; input < graph->n_inputs; input++)
            if (strcmp(gx_wire_text(graph->inputs[input]->name), name) == 0 && fuzz_below(work, 4))
                graph->inputs[input] = graph->inputs[--graph->n_inputs];
    }
}

static void change_versions(fuzz_mutation *work) {
    GxOnnx__Opset *opset = PICK(work, opset);
    if (opset && fuzz_below(work, 3) == 0)
        opset->version = 1 + (int64_t)fuzz_below(work, 27);
    work->model->has_version = true;
    work->model->version = (int64_t)fuzz_below(work, 128);
}

static void change_anything(fuzz_mutation *work) {
    fuzz_change_field(work, work->messages.items[fuzz_below(work, work->messages.count)]);
}

/* ---- Joining two models ---- */

static void rename_values(fuzz_mutation *work, char **names, size_t count, size_t tag) {
    for (size_t index = 0; index < count; index++)
        if (names[index] && *names[index])
            names[index] = gx_arena_printf(&work->arena, "%s%zu", names[index], tag);
}

static void rename_all_values(fuzz_mutation *work, GxOnnx__Graph *graph) {
    fuzz_messages messages = {0};
    fuzz_list_messages(work, &graph->base, &messages);
    size_t tag = fuzz_below(work, 100);
    for (size_t index = 0; index < messages.count; index++) {
        GxOnnx__Node *node = AS(messages.items[index], node);
        GxOnnx__Port *port = AS(messages.items[index], port);
        GxOnnx__Tensor *tensor = AS(messages.items[index], tensor);
        if (node) {
            rename_values(work, node->inputs, node->n_inputs, tag);
            rename_values(work, node->outputs, node->n_outputs, tag);
        } else if (port || tensor) {
            rename_values(work, port ? &port->name : &tensor->name, 1, tag);
        }
    }
}

/* One input of the other model becomes an output of this one. */
static void join(fuzz_mutation *work, const GxOnnx__Model *other) {
    GxOnnx__Graph *graph = work->model->graph;
    GxOnnx__Graph *added = other->graph;
    if (added->n_inputs == 0 || graph->n_outputs == 0)
        return;
    rename_all_values(work, added);
    size_t fed = fuzz_below(work, 2) ? 0 : fuzz_below(work, added->n_inputs);
    const char *name = gx_wire_text(added->inputs[fed]->name);
    char *source = (char *)gx_wire_text(graph->outputs[--graph->n_outputs]->name);
    for (size_t index = 0; index < added->n_nodes; index++) {
        GxOnnx__Node *node = added->nodes[index];
        for (size_t input = 0; input < node->n_inputs; input++)
            if (strcmp(node->inputs[input], name) == 0)
                node->inputs[input] = source;
        FUZZ_APPEND(work, graph, nodes, node);
    }
    for (size_t index = 0; index < added->n_inputs; index++)
        FUZZ_APPEND(work, graph, inputs, added->inputs[index]);
    for (size_t index = 0; index < added->n_initializers; index++)
        FUZZ_APPEND(work, graph, initializers, added->initializers[index]);
    for (size_t index = 0; index < added->n_outputs; index++)
        FUZZ_APPEND(work, graph, outputs, added->outputs[index]);
    for (size_t index = 0; index < other->n_opsets; index++)
        import(work, gx_wire_text(other->opsets[index]->domain), other->opsets[index]->version);
}

/* ---- libFuzzer's hooks ---- */

typedef struct request {
    fuzz_mutation work;
    gx_mapping first;
    gx_mapping second; /* to join to the first, if any */
    uint8_t *out;
    size_t room;
    size_t size; /* 0 where nothing was made */
} request;

static GxOnnx__Model *parse(fuzz_mutation *work, gx_mapping file) {
    ProtobufCMessage *message = NULL;
    gx_status status = gx_wire_parse(&gx_onnx__model__descriptor, file, "", &work->arena,
                                     &work->arena, &message, NULL);
    GxOnnx__Model *model = (GxOnnx__Model *)message;
    return status == GX_OK && model->graph ? model : NULL;
}

static gx_status serve(void *context, gx_error *error) {
    static void (*const changes[])(fuzz_mutation *) = {
        change_attribute, change_attribute, change_attribute, change_attribute, change_element,
        change_element,   change_element,   replace_size,     replace_size,     replace_two_sizes,
        replace_type,     change_tensor,    change_tensor,    change_node,      change_node,
        append_node,      expand_input,     freeze_inputs,    change_versions,  change_anything,
        change_anything};
    (void)error;
    request *asked = context;
    fuzz_mutation *work = &asked->work;
    work->model = parse(work, asked->first);
    const GxOnnx__Model *other = asked->second.size > 0 ? parse(work, asked->second) : NULL;
    if (!work->model)
        return GX_OK;
    fuzz_list_messages(work, &work->model->base, &work->messages);
    if (other)
        join(work, other);
    else
        changes[fuzz_below(work, GX_COUNT(changes))](work);
    if (protobuf_c_message_get_packed_size(&work->model->base) <= asked->room)
        asked->size = protobuf_c_message_pack(&work->model->base, asked->out);
    return GX_OK;
}

static size_t answer(request asked, unsigned seed) {
    asked.work.random = (uint64_t)seed << 32;
    gx_arena_init(&asked.work.arena, NULL);
    (void)gx_arena_guard(&asked.work.arena, serve, &asked, NULL);
    gx_arena_free(&asked.work.arena);
    return asked.size;
}

/* One change in sixteen is to the bytes, for the parser's sake. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed) {
    request asked = {.first = {bytes, size}, .out = bytes, .room = room};
    size_t made = seed % 16 != 0 ? answer(asked, seed) : 0;
    return made > 0 ? made : LLVMFuzzerMutate(bytes, size, room);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t room, unsigned seed) {
    request asked = {.first = {first, first_size}, .second = {second, second_size}};
    asked.out = out;
    asked.room = room;
    return seed % 4 == 0 ? answer(asked, seed) : 0;
}
