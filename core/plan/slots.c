/* Giving runtime values their slots in the frame, so that values that never live together share
 * one. Time is counted in steps: one for a device's stage, and one for each task on the host. */
#include "core/plan/interval_allocator.h"
#include "core/plan/planner.h"

typedef struct allocation {
    gx_planner *planner;
    size_t *busy_until;              /* the last step that needs the value in each inherited slot */
    gx_interval_allocator allocator; /* its regions are the slots */
    size_t step;
} allocation;

static void note_use(allocation *slots, gx_runtime_value *runtime, size_t step) {
    if (runtime->outlives_segment)
        step = SIZE_MAX;
    runtime->last_step = step;
    bool is_inherited = !runtime->producer || runtime->producer->segment != slots->planner->segment;
    if (is_inherited && runtime->slot < slots->planner->segment->slot_bytes.count &&
        slots->busy_until[runtime->slot] < step)
        slots->busy_until[runtime->slot] = step;
}

static void note_uses(allocation *slots, const gx_task *task) {
    for (size_t input = 0; input < task->input_count; input++)
        if (gx_task_runtime_input(task, input))
            note_use(slots, gx_task_runtime_input(task, input), slots->step);
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            note_use(slots, task->outputs[output]->runtime, slots->step);
}

static size_t take_slot(allocation *slots, const gx_fact *fact, size_t last_step) {
    uint64_t needed = gx_fact_bytes(slots->planner->algebra, fact);
    return gx_interval_take(&slots->allocator, needed, slots->step, last_step);
}

static void assign_outputs(allocation *slots, const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_value_info *info = task->outputs[output];
        if (info && info->runtime->has_slot)
            info->runtime->slot = take_slot(slots, &info->fact, info->runtime->last_step);
    }
}

static void visit_tasks(allocation *slots, void (*visit)(allocation *, const gx_task *)) {
    const gx_segment *segment = slots->planner->segment;
    slots->step = 0;
    for (size_t index = 0; index < segment->stages.count; index++) {
        const gx_stage *stage = segment->stages.items[index];
        for (size_t member = 0; member < stage->tasks.count; member++) {
            if (member == 0 || !stage->device)
                slots->step++;
            visit(slots, stage->tasks.items[member]);
        }
    }
}

static void assign_results(allocation *slots) {
    gx_planner *planner = slots->planner;
    gx_table taken = {0};
    slots->step++;
    for (size_t output = 0; output < planner->request->graph->output_count; output++) {
        gx_result *result = &planner->segment->results[output];
        if (!result->info || result->growth)
            continue;
        gx_runtime_value *runtime =
            gx_value_is_computed(result->info) ? result->info->runtime : NULL;
        result->is_copy =
            !runtime || !runtime->producer || gx_table_get_by_address(&taken, runtime);
        if (result->is_copy) {
            result->slot = take_slot(slots, &result->info->fact, SIZE_MAX);
        } else {
            result->slot = runtime->slot;
            gx_table_put_by_address(&taken, &planner->scratch, runtime, runtime);
        }
    }
}

void gx_planner_assign_slots(gx_planner *planner) {
    gx_segment *segment = planner->segment;
    allocation slots = {planner,
                        GX_NEW_ARRAY(&planner->scratch, size_t, segment->slot_bytes.count)};
    for (size_t id = 0; id < planner->context->model->value_count; id++) {
        gx_runtime_value *runtime = planner->values[id] ? planner->values[id]->runtime : NULL;
        if (runtime && runtime->outlives_segment)
            note_use(&slots, runtime, SIZE_MAX);
    }
    visit_tasks(&slots, note_uses);
    slots.allocator = gx_interval_new(&planner->scratch, slots.step + 1);
    for (size_t slot = 0; slot < segment->slot_bytes.count; slot++)
        gx_interval_add(&slots.allocator, segment->slot_bytes.items[slot],
                        slot < planner->request->frame->input_count ? SIZE_MAX
                                                                    : slots.busy_until[slot]);
    visit_tasks(&slots, assign_outputs);
    if (segment->results)
        assign_results(&slots);
    segment->slot_bytes.count = 0;
    for (size_t slot = 0; slot < slots.allocator.all.count; slot++)
        GX_PUSH(planner->arena, segment->slot_bytes, slots.allocator.all.items[slot].bytes);
    if (segment->frame_size < segment->slot_bytes.count)
        segment->frame_size = segment->slot_bytes.count;
}
