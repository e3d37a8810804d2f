#include "ir/graph_shapes.h"

#include "base/checked.h"
#include "ir/op.h"

typedef struct survey {
    gx_arena *arena;
    gx_algebra *algebra;
    gx_table facts; /* by the id of a value; none for one that only a run could tell */
} survey;

static void set_fact(survey *known, const gx_value *value, gx_fact *fact) {
    if (value && !fact->is_open && fact->type != GX_NONE && !gx_dtype_is_container(fact->type))
        gx_table_put(&known->facts, known->arena, &value->id, sizeof value->id, fact);
}

static void set_tensor(survey *known, const gx_value *value, const gx_tensor *tensor) {
    gx_fact *fact = GX_NEW(known->arena, gx_fact);
    *fact = (gx_fact){.type = tensor->type, .rank = tensor->rank};
    for (size_t axis = 0; axis < tensor->rank; axis++)
        fact->shape[axis] = gx_dim_constant(known->algebra, tensor->shape[axis]);
    if (tensor->data)
        *fact = gx_fact_of_tensor(known->algebra, tensor);
    set_fact(known, value, fact);
}

static const gx_fact *fact_of(survey *known, const gx_value *value) {
    if (value->constant && !value->is_input)
        set_tensor(known, value, value->constant);
    return gx_table_get(&known->facts, &value->id, sizeof value->id);
}

/* A node whose rule fails would have failed the run, and leaves its outputs unknown. */
static void infer_node(survey *known, const gx_node *node) {
    const gx_fact **inputs = GX_NEW_ARRAY(known->arena, const gx_fact *, node->input_count + 1);
    for (size_t input = 0; input < node->input_count; input++) {
        if (!node->inputs[input])
            continue;
        inputs[input] = fact_of(known, node->inputs[input]);
        bool is_read = input < 32 && (node->op->read_as_sizes & GX_INPUT(input));
        if (!inputs[input] || (is_read && !inputs[input]->elements && !inputs[input]->data))
            return;
    }
    gx_fact *outputs = GX_NEW_ARRAY(known->arena, gx_fact, node->output_count + GX_MIN_OUTPUT_ROOM);
    gx_error ignored;
    if (gx_op_infer(&(gx_inference){known->algebra, node, inputs, outputs, &ignored}) != GX_OK)
        return;
    for (size_t output = 0; output < node->output_count; output++)
        set_fact(known, node->outputs[output], &outputs[output]);
}

static bool is_fully_declared(const gx_port *port) {
    for (size_t axis = 0; port->has_shape && axis < port->rank; axis++)
        if (port->shape[axis] < 0)
            return false;
    return port->has_shape && port->type != GX_NONE;
}

gx_tensor gx_graph_output_like(gx_arena *arena, const gx_node *owner, const gx_graph *graph,
                               const gx_tensor *inputs, const gx_tensor *captures, size_t output) {
    const gx_port *port = &graph->output_ports[output];
    if (is_fully_declared(port))
        return (gx_tensor){.type = port->type, .rank = port->rank, .shape = port->shape};

    survey known = {arena, gx_algebra_new(arena)};
    for (size_t input = 0; input < graph->input_count; input++)
        set_tensor(&known, graph->inputs[input], &inputs[input]);
    for (size_t capture = 0; capture < owner->capture_count; capture++)
        set_tensor(&known, owner->captures[capture], &captures[capture]);
    for (size_t position = 0; position < graph->node_count; position++)
        infer_node(&known, graph->nodes[position]);

    const gx_fact *fact = fact_of(&known, graph->outputs[output]);
    gx_tensor like = {.type = port->type == GX_NONE ? GX_F32 : port->type,
                      .rank = port->has_shape ? port->rank : 0};
    if (fact)
        like = (gx_tensor){.type = fact->type, .rank = fact->rank};
    int64_t *shape = GX_NEW_ARRAY(arena, int64_t, like.rank + 1);
    for (size_t axis = 0; axis < like.rank; axis++)
        shape[axis] =
            fact ? gx_dim_value(known.algebra, fact->shape[axis]) : gx_max(port->shape[axis], 0);
    like.shape = shape;
    return like;
}
