/* The walk over a graph: shape rules, folding, and the inlining of If and of device forms. */
#include "core/plan/planner.h"

void gx_planner_define(gx_planner *planner, const gx_value *value, gx_value_info *info) {
    planner->values[value->id] = info;
    GX_PUSH(planner->arena, planner->segment->definitions, ((gx_definition){value->id, info}));
}

gx_value_info *gx_planner_find(gx_planner *planner, const gx_value *value) {
    if (!value)
        return NULL;
    if (!planner->values[value->id] && value->constant) {
        gx_value_info *info = GX_NEW(planner->arena, gx_value_info);
        info->fact = gx_fact_of_tensor(planner->algebra, value->constant);
        info->value = value;
        info->identity = gx_hash_integer((gx_hash){0}, value->id);
        info->is_stable = true;
        gx_planner_define(planner, value, info);
    }
    return planner->values[value->id];
}

static gx_visit *latest_visit(const gx_planner *planner) {
    return &planner->visits.items[planner->visits.count - 1];
}

/* A work item may be done again in a later segment. What was learnt about its values then stays. */
static void define_result(gx_planner *planner, const gx_value *value, gx_value_info *info) {
    if (!value || planner->values[value->id])
        return;
    gx_planner_define(planner, value, info);
    if (info->runtime)
        latest_visit(planner)->result = info;
}

static gx_status alias(gx_planner *planner, const gx_value *name, const gx_value *value) {
    gx_value_info *info = gx_planner_find(planner, value);
    /* What a device form gives is the node's own result, to be compared with the oracle's. */
    if (name && name->producer && name->producer->device_form && info->value == value)
        info->value = name;
    define_result(planner, name, info);
    return GX_OK;
}

static void push_nodes(gx_planner *planner, const gx_graph *graph) {
    for (size_t index = graph->node_count; index-- > 0;)
        if (planner->context->wiring->is_node_needed[graph->nodes[index]->id])
            GX_PUSH(&planner->scratch, planner->worklist, ((gx_work_item){graph->nodes[index]}));
}

static bool is_standard(const gx_node *node, const char *op_type) {
    return node->domain[0] == '\0' && gx_node_is(node, op_type);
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
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output])
            GX_PUSH(&planner->scratch, planner->worklist,
                    ((gx_work_item){NULL, node->outputs[output], branch->outputs[output]}));
    push_nodes(planner, branch);
    return GX_OK;
}

/* Gets all that the shape rule will ask of the inputs, unless that blocks the work item. */
static gx_status prepare_inputs(gx_planner *planner, const gx_node *node) {
    for (size_t input = 0; input < node->input_count; input++) {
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
    task->inputs = GX_NEW_ARRAY(planner->arena, gx_value_info *, task->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        task->inputs[input] = gx_planner_find(planner, node->inputs[input]);
    for (size_t capture = 0; capture < node->capture_count; capture++)
        task->inputs[node->input_count + capture] =
            gx_planner_find(planner, node->captures[capture]);
    task->outputs = GX_NEW_ARRAY(planner->arena, gx_value_info *, node->output_count);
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

static void add_computed(gx_planner *planner, gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++) {
        gx_value_info *info = task->outputs[output];
        if (!info)
            continue;
        info->is_stable = false;
        info->runtime = GX_NEW(planner->arena, gx_runtime_value);
        info->runtime->producer = task;
    }
    GX_PUSH(&planner->scratch, planner->tasks, task);
}

static void enter_device_form(gx_planner *planner, const gx_node *node) {
    const gx_graph *form = node->device_form;
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output])
            GX_PUSH(&planner->scratch, planner->worklist,
                    ((gx_work_item){NULL, node->outputs[output], form->outputs[output]}));
    for (size_t index = form->node_count; index-- > 0;)
        GX_PUSH(&planner->scratch, planner->worklist, ((gx_work_item){form->nodes[index]}));
    for (size_t input = 0; input < form->input_count; input++)
        if (form->inputs[input])
            GX_PUSH(&planner->scratch, planner->worklist,
                    ((gx_work_item){NULL, form->inputs[input], node->inputs[input]}));
}

static gx_status add_task(gx_planner *planner, const gx_node *node) {
    gx_task *task = new_task(planner, node);
    GX_TRY(infer(planner, task));
    if (is_standard(node, "Concat") && node->input_count == 1) /* as exporters pass a cache on */
        return alias(planner, node->outputs[0], node->inputs[0]);
    bool is_stable = has_stable_inputs(task);
    for (size_t output = 0; output < node->output_count; output++) {
        if (!node->outputs[output])
            continue;
        gx_value_info *info = GX_NEW(planner->arena, gx_value_info);
        *info = (gx_value_info){task->facts[output], node->outputs[output], .is_stable = is_stable};
        info->fact.data = NULL; /* only folding gives data, along with its identity */
        task->outputs[output] = info;
    }
    bool takes_form = false;
    GX_TRY(gx_planner_weigh_device_form(planner, task, &takes_form));
    if (takes_form) {
        enter_device_form(planner, node);
        return GX_OK;
    }
    if (!is_arithmetic_on_sizes(task)) {
        if (gx_task_is_constant(task))
            GX_TRY(gx_planner_add_constant(planner, task));
        else
            add_computed(planner, task);
    }
    for (size_t output = 0; output < node->output_count; output++)
        define_result(planner, node->outputs[output], task->outputs[output]);
    return GX_OK;
}

static gx_status walk_node(gx_planner *planner, const gx_node *node) {
    if (is_standard(node, "If"))
        return enter_branch(planner, node);
    if (is_standard(node, "Identity") && node->output_count == 1)
        return alias(planner, node->outputs[0], node->inputs[0]);
    if (!(node->op->traits & GX_OP_CONTROL))
        GX_TRY(prepare_inputs(planner, node));
    return planner->is_blocked ? GX_OK : add_task(planner, node);
}

/* A value that the work item reads and that is not defined yet, or NULL. The nodes of a branch wait
 * for its captures themselves. */
static const gx_value *awaited_value(gx_planner *planner, gx_work_item item) {
    const gx_node *node = item.node;
    if (!node)
        return gx_planner_find(planner, item.value) ? NULL : item.value;
    size_t count = node->input_count + (is_standard(node, "If") ? 0 : node->capture_count);
    for (size_t index = 0; index < count; index++) {
        const gx_value *value = gx_node_read(node, index);
        if (value && !gx_planner_find(planner, value))
            return value;
    }
    return NULL;
}

gx_status gx_planner_walk(gx_planner *planner) {
    const gx_segment *parent = planner->segment->parent;
    for (size_t index = parent ? parent->remaining.count : 0; index-- > 0;)
        GX_PUSH(&planner->scratch, planner->worklist, parent->remaining.items[index]);
    if (!parent)
        push_nodes(planner, planner->request->graph);
    bool has_blocked = false;
    while (planner->worklist.count > 0) {
        gx_work_item item = planner->worklist.items[--planner->worklist.count];
        const gx_value *awaited = awaited_value(planner, item);
        if (awaited && !has_blocked)
            return gx_fail(planner->error, GX_INVALID_MODEL, "value '%.300s' is read but never set",
                           awaited->name);
        GX_PUSH(&planner->scratch, planner->visits, ((gx_visit){item, .is_put_off = true}));
        if (awaited)
            continue;
        planner->is_blocked = false;
        GX_TRY(item.node ? walk_node(planner, item.node) : alias(planner, item.name, item.value));
        latest_visit(planner)->is_put_off = planner->is_blocked;
        has_blocked = has_blocked || planner->is_blocked;
    }
    return GX_OK;
}
