/* A loop that appends to its state, or scatters into it, starts each turn by copying it. Where the
 * old state is then dead, the new one takes over its block. Each element is then copied onto
 * itself, which the CPU skips, so a turn costs only what it writes. */
#include "core/run/stage.h"

typedef struct copy_check {
    size_t slot;
    bool reads;
} copy_check;

static void look_for_read(void *context, const gx_expr *expr) {
    copy_check *check = context;
    check->reads |= expr->op == GX_EXPR_READ && expr->slot == check->slot;
}

/* Whether all that `value` does with the slot is to give its element at the store's own offset. */
static bool only_copies(gx_algebra *algebra, const gx_expr *value, const gx_store *store,
                        size_t slot) {
    if (value->op == GX_EXPR_BRANCH && gx_expr_is_index_condition(value->operands[0]))
        return only_copies(algebra, value->operands[1], store, slot) &&
               only_copies(algebra, value->operands[2], store, slot);
    if (value->op == GX_EXPR_READ && value->slot == slot)
        return value->dim == store->offset;
    copy_check check = {slot};
    gx_expr_visit(algebra, value, look_for_read, &check);
    return !check.reads;
}

static size_t slot_of(const gx_kernel *kernel, const gx_buffer *buffer) {
    size_t slot = 0;
    while (slot < kernel->slot_count && kernel->slots[slot].buffer != buffer)
        slot++;
    return slot;
}

/* The first kernel that touches `grown` must copy `old` to it, and be the last to touch that. */
static bool is_copied_first(const gx_stage *stage, const gx_buffer *old, const gx_buffer *grown) {
    const gx_kernel *kernel = stage->schedule.kernels;
    const gx_kernel *end = kernel + stage->schedule.kernel_count;
    while (kernel < end && slot_of(kernel, grown) == kernel->slot_count)
        kernel++;
    if (kernel == end || kernel->kind != GX_KERNEL_MAP || kernel->stores.count != 1 ||
        old->type != grown->type)
        return false;
    for (const gx_kernel *later = kernel + 1; later < end; later++)
        if (slot_of(later, old) < later->slot_count)
            return false;
    const gx_store *store = kernel->stores.items;
    size_t slot = slot_of(kernel, old);
    return slot < kernel->slot_count && !store->condition &&
           only_copies(stage->segment->tree->algebra, store->value, store, slot);
}

static bool is_read_elsewhere(const gx_stage *stage, size_t input, size_t result_count) {
    const gx_segment *segment = stage->segment;
    const gx_runtime_value *old = stage->ios.items[input].info->runtime;
    bool is_read = false;
    for (size_t other = 0; other < stage->input_count; other++)
        is_read |= other != input && stage->ios.items[other].info->runtime == old;
    for (size_t output = 0; output < result_count; output++)
        is_read |= segment->results[output].info && segment->results[output].info->runtime == old;
    for (size_t index = segment->stages.count; segment->stages.items[--index] != stage;) {
        const gx_stage *later = segment->stages.items[index];
        for (size_t member = 0; member < later->tasks.count; member++)
            for (size_t read = 0; read < later->tasks.items[member]->input_count; read++)
                is_read |= gx_task_runtime_input(later->tasks.items[member], read) == old;
    }
    return is_read;
}

size_t *gx_stage_find_heirs(const gx_invocation *call, const gx_stage *stage, gx_arena *arena) {
    if (!call->caller || !stage->device->info->is_host || !stage->segment->results)
        return NULL;
    size_t *heirs = GX_NEW_ARRAY(arena, size_t, stage->input_count);
    for (size_t input = 0; input < stage->input_count; input++) {
        const gx_stage_io *old = &stage->ios.items[input];
        if (old->info->runtime->producer ||
            !gx_is_carried(call->plans->body.carried, old->info->runtime->slot) ||
            is_read_elsewhere(stage, input, call->plans->graph->output_count))
            continue;
        for (size_t output = stage->input_count; output < stage->ios.count; output++)
            if (is_copied_first(stage, old->buffer, stage->ios.items[output].buffer))
                heirs[input] = output;
    }
    return heirs;
}

void gx_stage_bequeath(const gx_invocation *call, const gx_stage *stage, const gx_layout *layout,
                       size_t input) {
    const gx_stage_io *heir = &stage->ios.items[stage->binding->heirs[input]];
    size_t slot = stage->ios.items[input].info->runtime->slot;
    size_t device = stage->device->index;
    gx_tensor_storage *old = call->frame->storages[slot];
    gx_tensor_storage *grown = call->frame->storages[heir->info->runtime->slot];
    gx_span block = old->blocks[device];

    /* In the first turn the state is still the outer graph's. */
    if (old != call->plans->body.arguments.storages[slot] || !block.block ||
        stage->binding->copies[input].span.block != block.block ||
        block.size < layout->extents[heir->buffer->id].size)
        return;
    old->blocks[device] = grown->blocks[device];
    grown->blocks[device] = block;
}
