/* The walk over a graph: shape rules, folding, and the inlining of If. */
#include "core/planner.h"

#include <string.h>

void gx_planner_define(gx_planner *planner, const gx_value *value, gx_known *known) {
    planner->values[value->id] = known;
    GX_PUSH(planner->arena, planner->segment->definitions, ((gx_definition){value->id, known}));
}

gx_known *gx_planner_find(gx_planner *planner, const gx_value *value) {
    if (!value)
        return NULL;
    if (!planner->values[value->id] && value->constant) {
        gx_known *known = GX_NEW(planner->arena, gx_known);
        known->fact = gx_fact_of_tensor(planner->algebra, value->constant);
        known->value = value;
        known->identity = gx_hash_integer((gx_hash){0}, value->id);
        known->is_stable = true;
        gx_planner_define(planner, value, known);
    }
    return planner->values[value->id];
}

static gx_status check_defined(gx_planner *planner, const gx_value *value) {
    if (!value || gx_planner_find(planner, value))
        return GX_OK;
    return gx_fail(planner->error, GX_INVALID_MODEL, "value '%.300s' is read but never set",
                   value->name);
}

static gx_status alias(gx_planner *planner, const gx_value *name, const gx_value *value) {
    GX_TRY(check_defined(planner, value));
    if (name && value)
        gx_planner_define(planner, name, gx_planner_find(planner, value));
    return GX_OK;
}

static bool is_op(const gx_node *node, const char *op_type) {
    return node->domain[0] == '\0' && strcmp(node->op_type, op_type) == 0;
}

static gx_status read_condition(gx_planner *planner, const gx_fact *fact, bool *holds) {
    if (!gx_dtype_is_numeric(fact->type) ||
        !gx_dim_equal_to(planner->algebra, gx_fact_count(planner->algebra, fact), 1))
        return gx_fail(planner->error, GX_INVALID_MODEL, "the condition must be a single bool");
    if (fact->elements)
        *holds = !gx_dim_equal_to(planner->algebra, fact->elements[0], 0);
    else
        *holds = gx_element_real(fact->type, fact->data->data, 0) != 0;
    return GX_OK;
}

static gx_status enter_branch(gx_planner *planner, const gx_node *node) {
    GX_TRY(gx_planner_need_contents(planner, node->inputs[0]));
    if (planner->is_blocked)
        return GX_OK;
    bool holds = false;
    gx_status status =
        read_condition(planner, &gx_planner_find(planner, node->inputs[0])->fact, &holds);
    if (status != GX_OK)
        return gx_node_blame(node, status, planner->error);
    const char *name = holds ? "then_branch" : "else_branch";
    const gx_graph *branch = gx_node_graph(node, name);
    if (!branch || branch->output_count < node->output_count) {
        gx_fail(planner->error, GX_INVALID_MODEL, "%s must be a graph with %zu outputs", name,
                node->output_count);
        return gx_node_blame(node, GX_INVALID_MODEL, planner->error);
    }
    planner->cursor.next++;
    const gx_cursor *outer = gx_arena_copy(planner->arena, &planner->cursor, 1, sizeof *outer);
    planner->cursor = (gx_cursor){.graph = branch, .owner = node, .outer = outer};
    return GX_OK;
}

static gx_status leave_branch(gx_planner *planner) {
    const gx_cursor *cursor = &planner->cursor;
    for (size_t output = 0; output < cursor->owner->output_count; output++)
        GX_TRY(alias(planner, cursor->owner->outputs[output], cursor->graph->outputs[output]));
    planner->cursor = *cursor->outer;
    return GX_OK;
}

/* Gets all that the shape rule will ask of the inputs, unless the walk is blocked. */
static gx_status prepare_inputs(gx_planner *planner, const gx_node *node) {
    for (size_t input = 0; input < node->input_count && !planner->is_blocked; input++) {
        if (!node->inputs[input])
            continue;
        if (input < 32 && (node->op->read_as_sizes & GX_INPUT(input)))
            GX_TRY(gx_planner_need_contents(planner, node->inputs[input]));
        else
            gx_planner_need_shape(planner, node->inputs[input]);
    }
    return GX_OK;
}

static size_t output_room(const gx_node *node) {
    return node->output_count > GX_MIN_OUTPUT_ROOM ? node->output_count : GX_MIN_OUTPUT_ROOM;
}

static gx_task *new_task(gx_planner *planner, const gx_node *node) {
    gx_task *task = GX_NEW(planner->arena, gx_task);
    task->node = node;
    task->loop = gx_ref_find(node);
    task->segment = planner->segment;
    task->input_count = node->input_count + node->capture_count;
    task->inputs = GX_NEW_ARRAY(planner->arena, gx_known *, task->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        task->inputs[input] = gx_planner_find(planner, node->inputs[input]);
    for (size_t capture = 0; capture < node->capture_count; capture++)
        task->inputs[node->input_count + capture] =
            gx_planner_find(planner, node->captures[capture]);
    task->outputs = GX_NEW_ARRAY(planner->arena, gx_known *, node->output_count);
    task->facts = GX_NEW_ARRAY(planner->arena, gx_fact, output_room(node));
    return task;
}

static gx_status infer(gx_planner *planner, gx_task *task) {
    const gx_node *node = task->node;
    if (gx_task_is_control(task)) {
        for (size_t output = 0; output < node->output_count; output++)
            task->facts[output].is_open = true;
        return GX_OK;
    }
    const gx_fact **inputs = GX_NEW_ARRAY(&planner->scratch, const gx_fact *, node->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        inputs[input] = task->inputs[input] ? &task->inputs[input]->fact : NULL;
    gx_inference inference = {planner->algebra, node, inputs, task->facts, planner->error};
    return gx_op_infer(&inference);
}

static bool has_stable_inputs(const gx_task *task) {
    for (size_t input = 0; input < task->input_count; input++)
        if (task->inputs[input] && !task->inputs[input]->is_stable)
            return false;
    return true;
}

static bool is_arithmetic_on_sizes(const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output] && !task->facts[output].elements)
            return false;
    return true;
}

static gx_status add_task(gx_planner *planner, const gx_node *node) {
    gx_task *task = new_task(planner, node);
    GX_TRY(infer(planner, task));
    if (is_op(node, "Concat") && node->input_count == 1) /* as exporters pass a cache on */
        return alias(planner, node->outputs[0], node->inputs[0]);
    bool is_stable = has_stable_inputs(task);
    for (size_t output = 0; output < node->output_count; output++) {
        if (!node->outputs[output])
            continue;
        gx_known *known = GX_NEW(planner->arena, gx_known);
        *known = (gx_known){task->facts[output], node->outputs[output], .is_stable = is_stable};
        known->fact.data = NULL; /* only folding gives data, along with its identity */
        task->outputs[output] = known;
        gx_planner_define(planner, node->outputs[output], known);
    }
    if (is_arithmetic_on_sizes(task))
        return GX_OK;
    if (gx_task_is_constant(task))
        return gx_planner_add_constant(planner, task);
    for (size_t output = 0; output < node->output_count; output++) {
        gx_known *known = task->outputs[output];
        if (!known)
            continue;
        known->is_stable = false;
        known->cell = GX_NEW(planner->arena, gx_cell);
        known->cell->producer = task;
    }
    GX_PUSH(&planner->scratch, planner->tasks, task);
    return GX_OK;
}

static gx_status walk_node(gx_planner *planner, const gx_node *node) {
    for (size_t input = 0; input < node->input_count; input++)
        GX_TRY(check_defined(planner, node->inputs[input]));
    if (is_op(node, "If"))
        return enter_branch(planner, node);
    if (is_op(node, "Identity") && node->output_count == 1) {
        planner->cursor.next++;
        return alias(planner, node->outputs[0], node->inputs[0]);
    }
    if (!(node->op->traits & GX_OP_CONTROL))
        GX_TRY(prepare_inputs(planner, node));
    if (planner->is_blocked)
        return GX_OK;
    planner->cursor.next++;
    return add_task(planner, node);
}

gx_status gx_planner_walk(gx_planner *planner) {
    gx_cursor *cursor = &planner->cursor;
    while (!planner->is_blocked) {
        if (cursor->next == cursor->graph->node_count) {
            if (!cursor->outer)
                break;
            GX_TRY(leave_branch(planner));
            continue;
        }
        const gx_node *node = cursor->graph->nodes[cursor->next];
        if (planner->executor->needed_nodes[node->id])
            GX_TRY(walk_node(planner, node));
        else
            cursor->next++;
    }
    return GX_OK;
}
