/* Computing outputs in memory that the caller has offered. */
#include "core/run/stage.h"

bool gx_tensor_is_aligned(const gx_tensor *tensor) {
    return (uintptr_t)tensor->data * 8 % gx_dtype_bits(tensor->type) == 0;
}

bool gx_may_work_in_place(const gx_executor *executor) {
    return !executor->planning.poisons && !executor->planning.keeps_values &&
           !executor->is_dry_run && !executor->is_profiling;
}

static bool fits(const gx_invocation *call, size_t output, const gx_tensor *like,
                 gx_memory memory) {
    const gx_executor *executor = call->executor;
    if (call->caller || !gx_may_work_in_place(executor))
        return false;
    const gx_tensor *offer = &executor->offers[output].tensor;
    size_t bytes = 0;
    return offer->data && offer->memory == memory && gx_tensor_is_aligned(offer) &&
           !executor->wiring.states[output].storage &&
           gx_tensor_check_target(offer, like, &bytes, NULL) == GX_OK;
}

/* The offer of `memory` that fits a value, if that is an output of the model's; or NULL. */
static const gx_offer_of_memory *find_offer(const gx_invocation *call, const gx_segment *segment,
                                            const gx_value_info *info,
                                            const gx_tensor_storage *storage, gx_memory memory) {
    for (size_t output = 0; segment->results && output < call->plans->graph->output_count; output++)
        if (segment->results[output].info == info && !segment->results[output].is_copy &&
            fits(call, output, &storage->tensor, memory))
            return &call->executor->offers[output];
    return NULL;
}

bool gx_take_offer(const gx_invocation *call, const gx_segment *segment, const gx_value_info *info,
                   gx_tensor_storage *storage) {
    const gx_offer_of_memory *offer = find_offer(call, segment, info, storage, GX_MEMORY_HOST);
    if (offer) {
        storage->tensor.data = offer->tensor.data;
        storage->is_on_host = true;
    }
    return offer != NULL;
}

static bool overlaps(const gx_tensor *offer, size_t bytes, const gx_tensor *other) {
    size_t other_bytes = 0;
    if (!other->data || other == offer || other->memory != offer->memory ||
        gx_tensor_measure(other->type, other->rank, other->shape, &other_bytes, NULL) != GX_OK)
        return false;
    return (uintptr_t)other->data - (uintptr_t)offer->data < bytes ||
           (uintptr_t)offer->data - (uintptr_t)other->data < other_bytes;
}

/* Applications bind one buffer as both a past and a present. */
static bool is_shared(const gx_executor *executor, const gx_tensor *offer, size_t bytes) {
    const gx_graph *graph = executor->model->graph;
    for (size_t input = 0; input < graph->input_count; input++)
        if (overlaps(offer, bytes, &executor->inputs[input].tensor))
            return true;
    for (size_t output = 0; output < graph->output_count; output++)
        if (overlaps(offer, bytes, &executor->offers[output].tensor))
            return true;
    return false;
}

/* Packed elements are stored a word at a time, so the last word must be whole. */
static bool suits_device(const gx_executor *executor, const gx_device_context *device,
                         const gx_tensor *offer, size_t bytes) {
    return device->info->memory != GX_MEMORY_HOST && !device->info->has_handles && bytes > 0 &&
           bytes % sizeof(uint32_t) == 0 && (uintptr_t)offer->data % GX_WIDEST_ACCESS == 0 &&
           !is_shared(executor, offer, bytes);
}

/* A new address costs a recording, which is dearer than a copy, so one must be offered twice. */
const gx_tensor *gx_offer_on_device(const gx_invocation *call, const gx_stage *stage,
                                    const gx_stage_io *io, const gx_tensor_storage *storage) {
    const gx_offer_of_memory *offer =
        find_offer(call, stage->segment, io->info, storage, stage->device->info->memory);
    bool is_usable = offer && offer->is_repeated &&
                     suits_device(call->executor, stage->device, &offer->tensor, storage->bytes);
    return is_usable ? &offer->tensor : NULL;
}

gx_status gx_copy_into_offer(const gx_invocation *call, const gx_result *result, size_t output,
                             bool *is_copied, gx_error *error) {
    *is_copied = false;
    if (call->caller || !gx_value_is_computed(result->info))
        return GX_OK;
    const gx_tensor *offer = &call->executor->offers[output].tensor;
    const gx_tensor_storage *from = call->frame->storages[result->info->runtime->slot];
    gx_device_context *device = gx_device_for_memory(call->executor, offer->memory);
    if (!device || !from->copies[device->index].span.block ||
        !fits(call, output, &from->tensor, offer->memory) ||
        !suits_device(call->executor, device, offer, from->bytes))
        return GX_OK;
    gx_tensor_storage *storage = call->frame->storages[result->slot];
    GX_TRY(gx_storage_import(storage, device, offer, false, error));
    *is_copied = true;
    return gx_device_copy_span(device, storage->import, from->copies[device->index].span,
                               from->bytes, error);
}
