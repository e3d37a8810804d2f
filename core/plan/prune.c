/* Which tasks a segment runs. One that does not end the graph runs only what its blocked work
 * items need, so that the rest can still be fused with what reads it. */
#include "core/plan/planner.h"

bool gx_planner_ends_graph(const gx_planner *planner) {
    for (size_t index = 0; index < planner->visits.count; index++)
        if (planner->visits.items[index].is_put_off)
            return false;
    return true;
}

static bool has_needed_output(const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output] && task->outputs[output]->runtime->is_needed)
            return true;
    return false;
}

static void drop_unneeded_tasks(gx_planner *planner) {
    gx_task **tasks = planner->tasks.items;
    for (size_t index = planner->tasks.count; index-- > 0;) {
        gx_task *task = tasks[index];
        task->is_needed = has_needed_output(task);
        for (size_t input = 0; task->is_needed && input < task->input_count; input++)
            if (gx_task_runtime_input(task, input))
                gx_task_runtime_input(task, input)->is_needed = true;
    }
    size_t kept = 0;
    for (size_t index = 0; index < planner->tasks.count; index++)
        if (tasks[index]->is_needed)
            tasks[kept++] = tasks[index];
    planner->tasks.count = kept;
}

static bool is_dropped(const gx_value_info *info) {
    return info && info->runtime && info->runtime->producer && !info->runtime->producer->is_needed;
}

/* Forgets the values of the dropped tasks, and leaves their work items to the next segment. */
static void put_off_dropped_tasks(gx_planner *planner) {
    gx_segment *segment = planner->segment;
    size_t kept = 0;
    for (size_t index = 0; index < segment->definitions.count; index++) {
        gx_definition definition = segment->definitions.items[index];
        if (!is_dropped(definition.info))
            segment->definitions.items[kept++] = definition;
        else if (planner->values[definition.value_id] == definition.info)
            planner->values[definition.value_id] = NULL;
    }
    segment->definitions.count = kept;
    for (size_t index = 0; index < planner->visits.count; index++) {
        const gx_visit *visit = &planner->visits.items[index];
        if (visit->is_put_off || is_dropped(visit->result))
            GX_PUSH(planner->arena, segment->remaining, visit->item);
    }
}

static void keep_value(const gx_planner *planner, const gx_value *value, bool reads_contents) {
    const gx_value_info *info = value ? planner->values[value->id] : NULL;
    if (gx_value_is_computed(info) && (reads_contents || info->fact.is_open)) {
        info->runtime->is_needed = true;
        info->runtime->outlives_segment = true;
    }
}

static void keep_what_item_reads(const gx_planner *planner, gx_work_item item) {
    const gx_node *node = item.node;
    keep_value(planner, item.value, true);
    for (size_t index = 0; node && index < node->input_count + node->capture_count; index++)
        keep_value(planner, gx_node_read(node, index), !(node->op->traits & GX_OP_SHAPE_ONLY));
}

static void keep_outputs(const gx_planner *planner) {
    const gx_graph *graph = planner->request->graph;
    for (size_t output = 0; output < graph->output_count; output++)
        if (gx_wiring_wants(planner->context->wiring, graph, output))
            keep_value(planner, graph->outputs[output], true);
}

void gx_planner_prune(gx_planner *planner) {
    const gx_segment *segment = planner->segment;
    for (size_t id = 0; id < planner->context->model->value_count; id++)
        if (planner->values[id] && planner->values[id]->runtime)
            planner->values[id]->runtime->outlives_segment = false;
    if (segment->results) {
        keep_outputs(planner);
        drop_unneeded_tasks(planner);
        return;
    }
    drop_unneeded_tasks(planner);
    put_off_dropped_tasks(planner);
    for (size_t index = 0; index < segment->remaining.count; index++)
        keep_what_item_reads(planner, segment->remaining.items[index]);
    keep_outputs(planner);
}
