#include "ir/rewrite/writer.h"

#include "ir/op.h"

#include <string.h>

enum {
    OPSET = 21
};

gx_writer gx_writer_begin(gx_model *model, const char *scope) {
    gx_writer graph = {model, &model->arena, scope};
    for (size_t index = 0; index < model->file_node_count; index++)
        GX_PUSH(graph.arena, graph.file_nodes, model->file_nodes[index]);
    return graph;
}

const gx_graph *gx_writer_graph(const gx_writer *graph) {
    gx_graph *whole = GX_NEW(graph->arena, gx_graph);
    *whole = (gx_graph){graph->nodes.count,   graph->nodes.items,       graph->inputs.count,
                        graph->inputs.items,  graph->input_ports.items, graph->outputs.count,
                        graph->outputs.items, graph->output_ports.items};
    return whole;
}

gx_status gx_writer_install(gx_writer *graph, gx_error *error) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        gx_node *node = (gx_node *)graph->nodes.items[index];
        if (!node->op)
            GX_TRY(gx_op_find(node, &node->op, error));
    }
    graph->model->graph = gx_writer_graph(graph);
    graph->model->file_nodes = graph->file_nodes.items;
    graph->model->file_node_count = graph->file_nodes.count;
    return GX_OK;
}

void gx_writer_name(gx_writer *graph, const char *name, const gx_value *value) {
    gx_table_put(&graph->values, graph->arena, name, strlen(name), (void *)value);
}

gx_value *gx_writer_value(const gx_writer *graph, const char *name) {
    return gx_table_get(&graph->values, name, strlen(name));
}

void gx_writer_alias(gx_writer *graph, const char *name, const char *other_name) {
    gx_writer_name(graph, name, gx_writer_value(graph, other_name));
}

static gx_value *new_value(gx_writer *graph, const char *name) {
    gx_value *value = GX_NEW(graph->arena, gx_value);
    value->name = name;
    value->id = graph->model->value_count++;
    gx_writer_name(graph, name, value);
    return value;
}

void gx_write_tensor(gx_writer *graph, const char *name, gx_tensor tensor) {
    tensor = gx_tensor_clone(graph->arena, &tensor);
    new_value(graph, name)->constant = gx_arena_copy(graph->arena, &tensor, 1, sizeof tensor);
}

void gx_write_constant(gx_writer *graph, const char *name, size_t rank, int64_t count,
                       const int64_t *numbers) {
    gx_write_tensor(graph, name,
                    (gx_tensor){GX_I64, GX_MEMORY_HOST, rank, &count, (void *)numbers});
}

void gx_write_scalar(gx_writer *graph, const char *name, gx_dtype type, const void *element) {
    gx_write_tensor(graph, name, (gx_tensor){.type = type, .data = (void *)element});
}

void gx_write_input(gx_writer *graph, const char *name, gx_dtype type) {
    gx_value *value = new_value(graph, name);
    value->is_input = true;
    GX_PUSH(graph->arena, graph->inputs, value);
    GX_PUSH(graph->arena, graph->input_ports, ((gx_port){name, type, .is_required = true}));
}

void gx_write_shaped_input(gx_writer *graph, const char *name, gx_dtype type, size_t rank,
                           const int64_t *shape, const char *const *dim_names) {
    gx_write_input(graph, name, type);
    gx_port *port = &graph->input_ports.items[graph->input_ports.count - 1];
    port->has_shape = true;
    port->rank = rank;
    port->shape = gx_arena_copy(graph->arena, shape, rank, sizeof *shape);
    port->dim_names = gx_arena_copy(graph->arena, dim_names, rank, sizeof *dim_names);
}

void gx_write_output(gx_writer *graph, const char *name, gx_dtype type) {
    const char *full = gx_arena_printf(graph->arena, "gx.%s", name);
    GX_PUSH(graph->arena, graph->outputs, gx_writer_value(graph, name));
    GX_PUSH(graph->arena, graph->output_ports, ((gx_port){full, type, .is_required = true}));
}

static size_t list_values(gx_writer *graph, const char *names, bool are_new,
                          const gx_value ***out) {
    GX_ARRAY(const gx_value *) values = {0};
    for (; *names; names += strspn(names, " ")) {
        size_t length = strcspn(names, " ");
        const char *name = gx_arena_printf(graph->arena, "%.*s", (int)length, names);
        GX_PUSH(graph->arena, values,
                are_new ? new_value(graph, name) : gx_writer_value(graph, name));
        names += length;
    }
    *out = values.items;
    return values.count;
}

void gx_write_node(gx_writer *graph, const char *outputs, const char *op, const char *inputs) {
    gx_node *node = GX_NEW(graph->arena, gx_node);
    *node = (gx_node){.name = gx_arena_printf(graph->arena, "%s/%s", graph->scope, outputs),
                      .op_type = op,
                      .domain = "",
                      .opset = OPSET,
                      .id = graph->model->node_count++,
                      .file_index = graph->file_nodes.count};
    node->input_count = list_values(graph, inputs, false, &node->inputs);
    node->output_count = list_values(graph, outputs, true, &node->outputs);
    for (size_t index = 0; index < node->output_count; index++)
        ((gx_value *)node->outputs[index])->producer = node;
    GX_PUSH(graph->arena, graph->nodes, node);
    GX_PUSH(graph->arena, graph->file_nodes, ((gx_file_node){node->name, op}));
    graph->last = node;
}

void gx_writer_attach(gx_writer *graph, gx_attribute attribute) {
    gx_node *node = graph->last;
    gx_attribute *all = GX_NEW_ARRAY(graph->arena, gx_attribute, node->attribute_count + 1);
    for (size_t index = 0; index < node->attribute_count; index++)
        all[index] = node->attributes[index];
    all[node->attribute_count++] = attribute;
    node->attributes = all;
}

void gx_write_attribute(gx_writer *graph, const char *name, int64_t number) {
    gx_attribute attribute = {.name = name, .kind = GX_ATTRIBUTE_INTS, .count = 1};
    attribute.ints = gx_arena_copy(graph->arena, &number, 1, sizeof number);
    gx_writer_attach(graph, attribute);
}

void gx_write_cast(gx_writer *graph, const char *output, const char *input, gx_dtype type) {
    gx_write_node(graph, output, "Cast", input);
    gx_write_attribute(graph, "to", type);
}

void gx_write_permutation(gx_writer *graph, const char *output, const char *input,
                          const int64_t *order) {
    gx_attribute attribute = {"perm", GX_ATTRIBUTE_INTS, 4, .is_list = true};
    attribute.ints = gx_arena_copy(graph->arena, order, attribute.count, sizeof *order);
    gx_write_node(graph, output, "Transpose", input);
    gx_writer_attach(graph, attribute);
}

void gx_writer_take_over(gx_writer *graph, const gx_value *value) {
    gx_value *taken = (gx_value *)value;
    graph->last->outputs[0] = taken;
    taken->producer = graph->last;
    taken->is_input = false;
    taken->constant = NULL;
}
