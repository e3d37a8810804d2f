/* Giving cells their slots in the frame, so that values that never live together share one. Time
 * is counted in steps: one for a device's stage, and one for each task on the host. */
#include "core/planner/planner.h"
#include "core/planner/shelves.h"

typedef struct allocation {
    gx_planner *planner;
    size_t *busy_until; /* the last step that needs the value in each inherited slot */
    gx_shelves shelves; /* one for each slot */
    size_t step;
} allocation;

static void note_use(allocation *slots, gx_cell *cell, size_t step) {
    if (cell->outlives_segment)
        step = SIZE_MAX;
    cell->last_step = step;
    bool is_inherited = !cell->producer || cell->producer->segment != slots->planner->segment;
    if (is_inherited && cell->slot < slots->planner->segment->slot_bytes.count &&
        slots->busy_until[cell->slot] < step)
        slots->busy_until[cell->slot] = step;
}

static void note_uses(allocation *slots, const gx_task *task) {
    for (size_t input = 0; input < task->input_count; input++)
        if (gx_task_input_cell(task, input))
            note_use(slots, gx_task_input_cell(task, input), slots->step);
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            note_use(slots, task->outputs[output]->cell, slots->step);
}

static size_t take_slot(allocation *slots, const gx_fact *fact, size_t last_step) {
    uint64_t needed = gx_fact_bytes(slots->planner->algebra, fact);
    return gx_shelves_take(&slots->shelves, needed, slots->step, last_step);
}

static void assign_outputs(allocation *slots, const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_known *known = task->outputs[output];
        if (known && known->cell->has_slot)
            known->cell->slot = take_slot(slots, &known->fact, known->cell->last_step);
    }
}

static void visit_tasks(allocation *slots, void (*visit)(allocation *, const gx_task *)) {
    const gx_segment *segment = slots->planner->segment;
    slots->step = 0;
    for (size_t index = 0; index < segment->stages.count; index++) {
        const gx_stage *stage = segment->stages.items[index];
        for (size_t member = 0; member < stage->tasks.count; member++) {
            if (member == 0 || !stage->lane)
                slots->step++;
            visit(slots, stage->tasks.items[member]);
        }
    }
}

static void assign_results(allocation *slots) {
    gx_planner *planner = slots->planner;
    gx_table taken = {0};
    slots->step++;
    for (size_t output = 0; output < planner->call->routine->graph->output_count; output++) {
        gx_result *result = &planner->segment->results[output];
        if (!result->known || result->growth)
            continue;
        gx_cell *cell = gx_known_is_computed(result->known) ? result->known->cell : NULL;
        result->is_copy = !cell || !cell->producer || gx_table_get_by_address(&taken, cell);
        if (result->is_copy) {
            result->slot = take_slot(slots, &result->known->fact, SIZE_MAX);
        } else {
            result->slot = cell->slot;
            gx_table_put_by_address(&taken, &planner->scratch, cell, cell);
        }
    }
}

void gx_planner_assign_slots(gx_planner *planner) {
    gx_segment *segment = planner->segment;
    allocation slots = {planner,
                        GX_NEW_ARRAY(&planner->scratch, size_t, segment->slot_bytes.count)};
    for (size_t id = 0; id < planner->executor->model->value_count; id++) {
        gx_cell *cell = planner->values[id] ? planner->values[id]->cell : NULL;
        if (cell && cell->outlives_segment)
            note_use(&slots, cell, SIZE_MAX);
    }
    visit_tasks(&slots, note_uses);
    slots.shelves = gx_shelves_new(&planner->scratch, slots.step + 1);
    for (size_t slot = 0; slot < segment->slot_bytes.count; slot++)
        gx_shelves_add(&slots.shelves, segment->slot_bytes.items[slot],
                       slot < planner->call->frame->input_count ? SIZE_MAX
                                                                : slots.busy_until[slot]);
    visit_tasks(&slots, assign_outputs);
    if (segment->results)
        assign_results(&slots);
    segment->slot_bytes.count = 0;
    for (size_t slot = 0; slot < slots.shelves.all.count; slot++)
        GX_PUSH(planner->arena, segment->slot_bytes, slots.shelves.all.items[slot].bytes);
    if (segment->frame_size < segment->slot_bytes.count)
        segment->frame_size = segment->slot_bytes.count;
}
