/* Models and graphs: their inputs, initializers and outputs. */
#include "ir/onnx/loader.h"

#include <string.h>

/* Before this version of the format, every initializer had to be listed as an input. */
enum {
    IR_WITH_FREE_INITIALIZERS = 4
};

static const GxOnnx__Type *unwrap_optional(const GxOnnx__Type *type) {
    while (type && type->maybe)
        type = type->maybe->member;
    return type;
}

static const GxOnnx__TensorType *tensor_type(const GxOnnx__Type *type) {
    type = unwrap_optional(type);
    if (!type)
        return NULL;
    return type->tensor ? type->tensor : type->sparse;
}

gx_dtype gx_type_decode(const GxOnnx__Type *type) {
    const GxOnnx__TensorType *tensor = tensor_type(type);
    if (tensor)
        return tensor->element_type > 0 && tensor->element_type < GX_SEQUENCE
                   ? (gx_dtype)tensor->element_type
                   : GX_NONE;
    type = unwrap_optional(type);
    if (type && type->sequence)
        return GX_SEQUENCE;
    return type && type->map ? GX_MAP : GX_NONE;
}

static const char *keep_text(gx_arena *arena, const char *text) {
    return gx_arena_printf(arena, "%s", gx_wire_text(text));
}

static const char *element_text(int32_t type) {
    if (type == GX_F32 || type == GX_F64)
        return type == GX_F32 ? "float" : "double";
    return type > 0 && type < GX_SEQUENCE ? gx_dtype_name((gx_dtype)type) : "undefined";
}

static const char *type_text(gx_arena *arena, const GxOnnx__Type *type) {
    if (!type)
        return "";
    if (type->maybe)
        return gx_arena_printf(arena, "optional(%s)", type_text(arena, type->maybe->member));
    const GxOnnx__TensorType *tensor = tensor_type(type);
    if (tensor)
        return gx_arena_printf(arena, "%s(%s)", type->tensor ? "tensor" : "sparse_tensor",
                               element_text(tensor->element_type));
    if (type->sequence)
        return gx_arena_printf(arena, "seq(%s)", type_text(arena, type->sequence->member));
    if (type->map)
        return gx_arena_printf(arena, "map(%s,%s)", element_text(type->map->key_type),
                               type_text(arena, type->map->value));
    return "";
}

static gx_metadata decode_metadata(gx_arena *arena, const GxOnnx__Model *message) {
    gx_property *properties = GX_NEW_ARRAY(arena, gx_property, message->n_properties);
    for (size_t index = 0; index < message->n_properties; index++)
        properties[index] = (gx_property){keep_text(arena, message->properties[index]->key),
                                          keep_text(arena, message->properties[index]->value)};
    return (gx_metadata){.producer = keep_text(arena, message->producer_name),
                         .domain = keep_text(arena, message->domain),
                         .description = keep_text(arena, message->description),
                         .graph_name = keep_text(arena, message->graph->name),
                         .graph_description = keep_text(arena, message->graph->description),
                         .version = message->version,
                         .property_count = message->n_properties,
                         .properties = properties};
}

static gx_port decode_port(gx_arena *arena, const GxOnnx__Port *message) {
    gx_port port = {.name = keep_text(arena, message->name),
                    .type = gx_type_decode(message->type),
                    .type_text = type_text(arena, message->type),
                    .is_required = !message->type || !message->type->maybe};
    const GxOnnx__TensorType *tensor = tensor_type(message->type);
    port.has_shape = tensor && tensor->shape;
    port.rank = port.has_shape ? tensor->shape->n_dims : 0;
    int64_t *shape = GX_NEW_ARRAY(arena, int64_t, port.rank);
    const char **names = GX_NEW_ARRAY(arena, const char *, port.rank);
    for (size_t axis = 0; axis < port.rank; axis++) {
        const GxOnnx__Dimension *dim = tensor->shape->dims[axis];
        shape[axis] = dim->has_size && dim->size >= 0 ? dim->size : -1;
        names[axis] = shape[axis] < 0 && dim->name ? gx_arena_printf(arena, "%s", dim->name) : "";
    }
    port.shape = shape;
    port.dim_names = names;
    return port;
}

static gx_value *find_own(const gx_scope *scope, const char *name) {
    return gx_table_get(&scope->names, name, strlen(name));
}

/* Of two initializers with one name the later counts, as it does in ONNX Runtime. */
static gx_status load_initializer(gx_loader *loader, const GxOnnx__Graph *graph, size_t index,
                                  gx_scope *scope) {
    gx_tensor *tensor = GX_NEW(loader->arena, gx_tensor);
    const GxOnnx__Tensor *named = NULL;
    gx_status status = GX_OK;
    if (index < graph->n_initializers) {
        named = graph->initializers[index];
        const char *key = gx_wire_text(named->name);
        const gx_tensor *given = gx_table_get(&loader->given, key, strlen(key));
        if (given && graph == loader->message->graph)
            *tensor = *given;
        else
            status = gx_weight_decode(&loader->tensors, named, tensor);
    } else {
        const GxOnnx__Sparse *sparse = graph->sparse_initializers[index - graph->n_initializers];
        named = sparse->values;
        status = gx_sparse_decode(&loader->tensors, sparse, tensor);
    }
    const char *name = gx_wire_text(named ? named->name : NULL);
    if (status != GX_OK)
        return gx_error_prefix(loader->error, status, "initializer '%.300s'", name);
    gx_value *value = find_own(scope, name);
    if (!value)
        value = gx_scope_declare(loader, scope, name);
    value->constant = tensor;
    return GX_OK;
}

static gx_status load_inputs(gx_loader *loader, const GxOnnx__Graph *message, gx_scope *scope,
                             gx_graph *graph) {
    gx_port *ports = GX_NEW_ARRAY(loader->arena, gx_port, message->n_inputs);
    graph->inputs = GX_NEW_ARRAY(loader->arena, const gx_value *, message->n_inputs);
    graph->input_ports = ports;
    for (size_t index = 0; index < message->n_inputs; index++) {
        gx_port port = decode_port(loader->arena, message->inputs[index]);
        gx_value *value = find_own(scope, port.name);
        if (value && value->is_input)
            return gx_fail(loader->error, GX_INVALID_MODEL, "input '%.300s' is declared twice",
                           port.name);
        if (value && scope->outer && loader->message->ir_version < IR_WITH_FREE_INITIALIZERS)
            continue; /* the node that runs the subgraph passes nothing for it */
        if (value)
            port.is_required = false;
        else
            value = gx_scope_declare(loader, scope, port.name);
        value->is_input = true;
        ports[graph->input_count] = port;
        graph->inputs[graph->input_count++] = value;
    }
    return GX_OK;
}

static gx_status load_outputs(gx_loader *loader, const GxOnnx__Graph *message,
                              const gx_scope *scope, gx_graph *graph) {
    gx_port *ports = GX_NEW_ARRAY(loader->arena, gx_port, message->n_outputs);
    graph->outputs = GX_NEW_ARRAY(loader->arena, const gx_value *, message->n_outputs);
    graph->output_ports = ports;
    graph->output_count = message->n_outputs;
    for (size_t index = 0; index < message->n_outputs; index++) {
        ports[index] = decode_port(loader->arena, message->outputs[index]);
        gx_value *value = NULL;
        if (gx_scope_find(loader, scope, ports[index].name, &value) != GX_OK || !value)
            return gx_fail(loader->error, GX_INVALID_MODEL, "nothing defines the output '%.300s'",
                           ports[index].name);
        graph->outputs[index] = value;
    }
    return GX_OK;
}

static gx_status load_initializers(gx_loader *loader, const GxOnnx__Graph *message,
                                   gx_scope *scope) {
    size_t initializer_count = message->n_initializers + message->n_sparse_initializers;
    for (size_t index = 0; index < initializer_count; index++)
        GX_TRY(load_initializer(loader, message, index, scope));
    return GX_OK;
}

gx_status gx_inline_graph(gx_loader *loader, gx_draft *draft, const gx_scope *outer,
                          const GxOnnx__Graph *message, const gx_value **value) {
    if (!message || message->n_inputs != 1 || message->n_outputs != 1)
        return gx_fail(loader->error, GX_INVALID_MODEL,
                       "it must be a graph with one input and one output");
    gx_scope scope = {.outer = outer, .call = outer->call};
    const char *name = gx_wire_text(message->inputs[0]->name);
    GX_TRY(load_initializers(loader, message, &scope));
    gx_table_put(&scope.names, loader->scratch, name, strlen(name), (void *)*value);
    GX_TRY(gx_load_nodes(loader, draft, &scope, message->nodes, message->n_nodes, NULL));
    gx_graph ends = {0};
    GX_TRY(load_outputs(loader, message, &scope, &ends));
    *value = ends.outputs[0];
    return GX_OK;
}

gx_status gx_load_graph(gx_loader *loader, const GxOnnx__Graph *message, const gx_scope *outer,
                        const gx_graph **out) {
    gx_graph *graph = GX_NEW(loader->arena, gx_graph);
    gx_scope scope = {.outer = outer, .call = outer ? outer->call : NULL};
    GX_TRY(load_initializers(loader, message, &scope));
    GX_TRY(load_inputs(loader, message, &scope, graph));
    gx_draft draft = {0};
    GX_TRY(gx_load_nodes(loader, &draft, &scope, message->nodes, message->n_nodes, NULL));
    graph->node_count = draft.nodes.count;
    graph->nodes = gx_arena_copy(loader->arena, (const void *)draft.nodes.items, draft.nodes.count,
                                 sizeof(const gx_node *));
    *out = graph;
    return load_outputs(loader, message, &scope, graph);
}

gx_status gx_onnx_load(gx_model *model, const gx_file *file, gx_mapping bytes,
                       gx_data_folders folders, const gx_load_options *options, gx_arena *scratch,
                       gx_error *error) {
    GxOnnx__Model *message = NULL;
    GX_TRY(file ? gx_wire_read_model(file, &model->arena, scratch, &message, error)
                : gx_wire_parse_model(bytes, &model->arena, scratch, &message, error));
    if (message->n_opsets == 0 && message->ir_version >= 3)
        return gx_fail(error, GX_INVALID_MODEL, "it names no opset; it may be truncated");
    gx_loader loader = {.model = model,
                        .message = message,
                        .arena = &model->arena,
                        .scratch = scratch,
                        .error = error,
                        .tensors = {&model->arena, scratch, &model->external, folders, {0}, error}};
    model->metadata = decode_metadata(&model->arena, message);
    gx_functions_index(&loader);
    GX_TRY(gx_take_initializers(&loader, options));
    GX_TRY(gx_load_graph(&loader, message->graph, NULL, &model->graph));
    return gx_graph_order(&loader, model->graph);
}
