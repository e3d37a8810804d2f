/* Checking whether a segment fits a run. */
#include "core/plan/planner.h"

#include <string.h>

static bool match_number(const gx_match *match, int64_t value, int64_t greatest, int64_t *symbols) {
    if (match->kind == GX_MATCH_CONSTANT)
        return value == match->constant;
    if (match->kind == GX_MATCH_SAME_SYMBOL)
        return value == symbols[match->symbol];
    if (value < match->constant || value > greatest)
        return false;
    symbols[match->symbol] = value;
    return true;
}

static bool guards_hold(gx_algebra *algebra, const gx_condition *condition) {
    bool hold = true;
    for (size_t index = 0; hold && index < condition->count; index++)
        hold = gx_guard_holds(algebra, &condition->guards[index]);
    return !gx_algebra_take_overflow(algebra) && hold;
}

static bool shape_fits(const gx_condition *condition, const gx_tensor *tensor, int64_t *symbols) {
    if (tensor->type != condition->type || tensor->rank != condition->count)
        return false;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (!match_number(&condition->matches[axis], tensor->shape[axis], INT64_MAX, symbols))
            return false;
    return true;
}

/* Earlier conditions have fixed the value's type and shape. */
static bool contents_fit(const gx_condition *condition, const gx_tensor_storage *storage,
                         int64_t *symbols) {
    const gx_tensor *tensor = &storage->tensor;
    if (condition->kind == GX_CONDITION_BYTES)
        return storage->bytes == 0 ||
               memcmp(tensor->data, condition->data->data, storage->bytes) == 0;
    for (size_t index = 0; index < condition->count; index++) {
        int64_t value = gx_element_integer(tensor->type, tensor->data, (int64_t)index);
        if (!match_number(&condition->matches[index], value, GX_GREATEST_ELEMENT_SYMBOL, symbols))
            return false;
    }
    return true;
}

gx_status gx_segment_fits(gx_plan_context *context, const gx_segment *segment, gx_frame *frame,
                          bool *fits, gx_error *error) {
    GX_TRY(gx_frame_reserve(frame, segment->frame_size, error));
    gx_tensor_storage *const *storages = frame->storages;
    gx_algebra *algebra = segment->tree->algebra;
    size_t symbol_count = 0;
    int64_t *symbols = gx_algebra_symbols(algebra, &symbol_count);
    *fits = true;
    for (size_t index = 0; *fits && index < segment->conditions.count; index++) {
        const gx_condition *condition = &segment->conditions.items[index];
        switch (condition->kind) {
        case GX_CONDITION_GUARDS:
            *fits = guards_hold(algebra, condition);
            break;
        case GX_CONDITION_DEFAULT:
            *fits = !storages[condition->slot];
            break;
        case GX_CONDITION_SHAPE:
            *fits = storages[condition->slot] &&
                    shape_fits(condition, &storages[condition->slot]->tensor, symbols);
            break;
        case GX_CONDITION_ELEMENTS:
        case GX_CONDITION_BYTES:
            GX_TRY(gx_storage_to_host(storages[condition->slot], error));
            *fits = contents_fit(condition, storages[condition->slot], symbols);
            break;
        case GX_CONDITION_CAPACITY:
            symbols[condition->growth->symbol] =
                gx_growth_capacity(context->wiring, algebra, condition->growth);
            break;
        case GX_CONDITION_COMPUTE:
            GX_TRY(gx_task_evaluate_in_frame(context, algebra, condition->task, frame, error));
            break;
        }
    }
    return GX_OK;
}
