#include "ir/rewrite/absorb.h"

/* No old id reaches its offset, so an id tells whether it has been moved. */
typedef struct offsets {
    size_t values;
    size_t nodes;
    size_t file_nodes;
} offsets;

static void move_values(const offsets *by, const gx_value **values, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (values[index] && values[index]->id < by->values)
            ((gx_value *)values[index])->id += by->values;
}

static void move_graph(const offsets *by, const gx_graph *graph) {
    move_values(by, graph->inputs, graph->input_count);
    move_values(by, graph->outputs, graph->output_count);
    for (size_t index = 0; index < graph->node_count; index++) {
        gx_node *node = (gx_node *)graph->nodes[index];
        if (node->id >= by->nodes)
            continue;
        node->id += by->nodes;
        node->file_index += by->file_nodes;
        move_values(by, node->inputs, node->input_count);
        move_values(by, node->outputs, node->output_count);
        for (size_t attribute = 0; attribute < node->attribute_count; attribute++)
            if (node->attributes[attribute].kind == GX_ATTRIBUTE_GRAPH)
                move_graph(by, node->attributes[attribute].graph);
        if (node->device_form)
            move_graph(by, node->device_form);
    }
}

static size_t greater(size_t first, size_t second) {
    return first > second ? first : second;
}

void gx_model_absorb(gx_model *model, gx_model *other) {
    const offsets by = {greater(model->value_count, other->value_count),
                        greater(model->node_count, other->node_count), model->file_node_count};
    move_graph(&by, other->graph);
    model->value_count = by.values + other->value_count;
    model->node_count = by.nodes + other->node_count;
    model->draw_counts = GX_NEW_ARRAY(&model->arena, _Atomic uint64_t, model->node_count);

    size_t count = by.file_nodes + other->file_node_count;
    gx_file_node *file_nodes = GX_NEW_ARRAY(&model->arena, gx_file_node, count);
    for (size_t index = 0; index < count; index++)
        file_nodes[index] = index < by.file_nodes ? model->file_nodes[index]
                                                  : other->file_nodes[index - by.file_nodes];
    model->file_nodes = file_nodes;
    model->file_node_count = count;
    for (; other->external.count > 0; other->external.count--)
        GX_PUSH(&model->arena, model->external, other->external.items[other->external.count - 1]);
}
