/* Running order. Nodes keep the file's order wherever it is one. */
#include "ir/onnx/loader.h"

typedef enum progress {
    UNSEEN,
    WAITING,
    PLACED
} progress;

typedef struct ordering {
    gx_loader *loader;
    progress *progress;          /* by node id */
    const gx_node **captured_by; /* by value id: the last node that captured it */
    size_t *depths;              /* by value id: of its graph; 0 for the main one */
} ordering;

typedef struct visit {
    const gx_node *node;
    size_t next_read;
} visit;

typedef GX_ARRAY(const gx_value *) value_list;

static void set_depth(ordering *order, const gx_value *const *values, size_t count, size_t depth) {
    for (size_t index = 0; index < count; index++)
        if (values[index])
            order->depths[values[index]->id] = depth;
}

static void capture(ordering *order, const gx_node *node, size_t depth, const gx_value *value,
                    value_list *captures) {
    if (!value || order->depths[value->id] > depth || (value->constant && !value->is_input) ||
        order->captured_by[value->id] == node)
        return;
    order->captured_by[value->id] = node;
    GX_PUSH(order->loader->arena, *captures, value);
}

static void capture_reads(ordering *order, const gx_node *node, size_t depth, const gx_graph *body,
                          value_list *captures) {
    for (size_t position = 0; position < body->node_count; position++) {
        const gx_node *inner = body->nodes[position];
        for (size_t index = 0; index < gx_node_read_count(inner); index++)
            capture(order, node, depth, gx_node_read(inner, index), captures);
    }
    for (size_t index = 0; index < body->output_count; index++)
        capture(order, node, depth, body->outputs[index], captures);
}

static gx_status order_graph(ordering *order, const gx_graph *graph, size_t depth);

static gx_status order_subgraphs(ordering *order, gx_node *node, size_t depth) {
    value_list captures = {0};
    for (size_t index = 0; index < node->attribute_count; index++)
        if (node->attributes[index].kind == GX_ATTRIBUTE_GRAPH)
            GX_TRY(order_graph(order, node->attributes[index].graph, depth + 1));
    for (size_t index = 0; index < node->attribute_count; index++)
        if (node->attributes[index].kind == GX_ATTRIBUTE_GRAPH)
            capture_reads(order, node, depth, node->attributes[index].graph, &captures);
    node->capture_count = captures.count;
    node->captures = captures.items;
    return GX_OK;
}

/* Appends `root` to `sorted`, after all that it waits for. A long chain must not recurse. */
static gx_status place(ordering *order, const gx_node *root, size_t depth, visit *stack,
                       gx_graph *sorted) {
    size_t height = 0;
    stack[height++] = (visit){root, 0};
    order->progress[root->id] = WAITING;
    while (height > 0) {
        visit *top = &stack[height - 1];
        if (top->next_read == gx_node_read_count(top->node)) {
            order->progress[top->node->id] = PLACED;
            sorted->nodes[sorted->node_count++] = top->node;
            height--;
            continue;
        }
        const gx_value *value = gx_node_read(top->node, top->next_read++);
        if (!value || !value->producer || order->depths[value->id] != depth)
            continue;
        progress *state = &order->progress[value->producer->id];
        if (*state == WAITING) {
            gx_error *error = order->loader->error;
            gx_fail(error, GX_INVALID_MODEL, "the graph has a cycle through '%.300s'", value->name);
            return gx_node_blame(top->node, GX_INVALID_MODEL, error);
        }
        if (*state == UNSEEN) {
            *state = WAITING;
            stack[height++] = (visit){value->producer, 0};
        }
    }
    return GX_OK;
}

static gx_status order_graph(ordering *order, const gx_graph *graph, size_t depth) {
    gx_arena *scratch = order->loader->scratch;
    const gx_node **unsorted = gx_arena_copy(scratch, (const void *)graph->nodes, graph->node_count,
                                             sizeof(const gx_node *));
    set_depth(order, graph->inputs, graph->input_count, depth);
    for (size_t index = 0; index < graph->node_count; index++)
        set_depth(order, unsorted[index]->outputs, unsorted[index]->output_count, depth);
    for (size_t index = 0; index < graph->node_count; index++)
        GX_TRY(order_subgraphs(order, (gx_node *)unsorted[index], depth));
    visit *stack = GX_NEW_ARRAY(scratch, visit, graph->node_count);
    gx_graph sorted = {.nodes = graph->nodes};
    for (size_t index = 0; index < graph->node_count; index++)
        if (order->progress[unsorted[index]->id] == UNSEEN)
            GX_TRY(place(order, unsorted[index], depth, stack, &sorted));
    return GX_OK;
}

gx_status gx_graph_order(gx_loader *loader, const gx_graph *graph) {
    ordering order = {loader, GX_NEW_ARRAY(loader->scratch, progress, loader->model->node_count),
                      GX_NEW_ARRAY(loader->scratch, const gx_node *, loader->model->value_count),
                      GX_NEW_ARRAY(loader->scratch, size_t, loader->model->value_count)};
    return order_graph(&order, graph, 0);
}
