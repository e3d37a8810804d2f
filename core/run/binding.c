/* Tying a stage to memory: a layout for the sizes at hand, and the addresses of this run. */
#include "core/plan/evaluate.h"
#include "core/run/stage.h"

enum {
    MOST_BUCKETS = 128
};

static bool *find_overruns(const gx_stage *stage, gx_arena *arena) {
    const gx_schedule *schedule = &stage->schedule;
    const gx_backend *backend = stage->device->backend;
    bool *is_overrun = GX_NEW_ARRAY(arena, bool, schedule->buffer_count);
    for (size_t index = 0; backend->stays_within && index < schedule->kernel_count; index++)
        for (size_t slot = 0; slot < schedule->kernels[index].slot_count; slot++)
            if (!backend->stays_within(stage->programs[index], slot))
                is_overrun[schedule->kernels[index].slots[slot].buffer->id] = true;
    return is_overrun;
}

static gx_stage_binding *new_binding(const gx_stage *stage, gx_arena *arena) {
    const gx_schedule *schedule = &stage->schedule;
    size_t span_count = 0;
    for (size_t index = 0; index < schedule->kernel_count; index++)
        span_count += schedule->kernels[index].slot_count;
    gx_stage_binding *binding = GX_NEW(arena, gx_stage_binding);
    binding->copies = GX_NEW_ARRAY(arena, gx_device_copy, stage->ios.count);
    binding->is_overrun = find_overruns(stage, arena);
    binding->spans = GX_NEW_ARRAY(arena, gx_span, schedule->buffer_count);
    binding->launches = GX_NEW_ARRAY(arena, gx_launch, schedule->kernel_count);
    binding->launch_spans = GX_NEW_ARRAY(arena, gx_span, span_count);
    const gx_span *spans = binding->launch_spans;
    uint32_t site = 1;
    for (size_t index = 0; index < schedule->kernel_count; index++) {
        binding->launches[index] = (gx_launch){stage->programs[index], spans, .first_site = site};
        spans += schedule->kernels[index].slot_count;
        site += (uint32_t)schedule->kernels[index].site_count;
    }
    return binding;
}

static gx_bucket *new_bucket(const gx_stage *stage, gx_arena *arena) {
    gx_bucket *bucket = GX_NEW(arena, gx_bucket);
    bucket->layout = gx_layout_new(stage, arena);
    for (size_t index = 0; index < GX_REPLAYS_PER_BUCKET; index++)
        bucket->replays[index] = (gx_replay){stage->segment->tree, stage->ios.count,
                                             GX_NEW_ARRAY(arena, gx_device_copy, stage->ios.count)};
    return bucket;
}

typedef struct vacancy {
    const gx_invocation *call;
    gx_stage *stage;
} vacancy;

/* Puts a bucket whose layout is free to be overwritten first in the stage's list. */
static gx_status vacate_bucket(void *context, gx_error *error) {
    (void)error;
    const vacancy *wanted = context;
    gx_stage *stage = wanted->stage;
    gx_arena *arena = &stage->segment->tree->arena;
    if (!stage->binding) {
        stage->binding = new_binding(stage, arena);
        stage->binding->heirs = gx_stage_find_heirs(wanted->call, stage, arena);
    }
    gx_bucket **last = &stage->binding->buckets;
    size_t count = 1;
    for (; *last && (*last)->next; last = &(*last)->next)
        count++;
    gx_bucket *bucket = *last;
    if (count < MOST_BUCKETS) {
        bucket = new_bucket(stage, arena);
    } else {
        *last = NULL;
        for (size_t index = 0; index < GX_REPLAYS_PER_BUCKET; index++) {
            gx_device_discard(stage->device, &bucket->replays[index]);
            bucket->replays[index].last_use = 0;
        }
    }
    bucket->next = stage->binding->buckets;
    stage->binding->buckets = bucket;
    return GX_OK;
}

/* Moves the bucket that serves the symbols to the front, if there is one. */
static bool promote_bucket(const gx_stage *stage) {
    gx_stage_binding *binding = stage->binding;
    size_t symbol_count = 0;
    const int64_t *symbols = gx_algebra_symbols(stage->segment->tree->algebra, &symbol_count);
    for (gx_bucket **link = &binding->buckets; *link; link = &(*link)->next) {
        gx_bucket *bucket = *link;
        if (!gx_layout_serves(&bucket->layout, stage->segment, symbols))
            continue;
        *link = bucket->next;
        bucket->next = binding->buckets;
        binding->buckets = bucket;
        return true;
    }
    return false;
}

gx_status gx_stage_find_bucket(const gx_invocation *call, gx_stage *stage, gx_bucket **out,
                               gx_error *error) {
    if (!stage->binding || !promote_bucket(stage)) {
        GX_TRY(gx_arena_guard(&stage->segment->tree->arena, vacate_bucket, &(vacancy){call, stage},
                              error));
        GX_TRY(gx_layout_make(&call->executor->planning, stage, &stage->binding->buckets->layout,
                              error));
    }
    *out = stage->binding->buckets;
    return GX_OK;
}

/* Lets a device that is the host work on a tensor where it lies. */
static bool try_in_place(const gx_invocation *call, const gx_stage *stage, size_t index,
                         gx_tensor_storage *storage) {
    const gx_stage_io *io = &stage->ios.items[index];
    const gx_device_context *device = stage->device;
    if (!device->backend->stays_within || stage->binding->is_overrun[io->buffer->id] ||
        storage->copies[device->index].span.block || storage->bytes == 0)
        return false;
    bool can = index < stage->input_count
                   ? storage->is_on_host && gx_tensor_is_aligned(&storage->tensor) &&
                         gx_may_work_in_place(call->executor)
                   : gx_take_offer(call, stage->segment, io->info, storage);
    if (can)
        stage->binding->copies[index] =
            (gx_device_copy){{device->backend->borrow(storage->tensor.data), 0, storage->bytes}};
    return can;
}

/* Sets `copies[index]`. */
static gx_status bind_io(const gx_invocation *call, const gx_stage *stage, const gx_layout *layout,
                         size_t index, gx_error *error) {
    gx_device_context *device = stage->device;
    gx_algebra *algebra = stage->segment->tree->algebra;
    const gx_stage_io *io = &stage->ios.items[index];
    gx_tensor_storage *storage = call->frame->storages[io->info->runtime->slot];
    if (io->growth) {
        const gx_state *state = &call->executor->wiring.states[io->growth->output];
        gx_growable_buffer wanted = {.device = device,
                                     .axis = io->growth->axis,
                                     .capacity = gx_dim_value(algebra, io->growth->capacity),
                                     .is_pinned =
                                         state->is_pinned && device->backend->alloc_pinned};
        GX_TRY(gx_storage_make_growable(state->storage, storage, wanted, error));
        stage->binding->copies[index] = (gx_device_copy){state->storage->growable.span};
        return GX_OK;
    }
    uint64_t capacity = layout->extents[io->buffer->id].size;
    uint64_t band = call->executor->planning.poisons ? GX_GUARD_BAND : 0;
    bool is_input = index < stage->input_count;
    if (!is_input)
        GX_TRY(gx_storage_reshape_to_fact(storage, algebra, &io->info->fact, error));
    if (try_in_place(call, stage, index, storage))
        return GX_OK;
    const gx_tensor *offer = is_input ? NULL : gx_offer_on_device(call, stage, io, storage);
    if (offer)
        GX_TRY(gx_storage_import(storage, device, offer, false, error));
    else if (is_input)
        GX_TRY(gx_storage_to_device(storage, device, capacity, error));
    else
        GX_TRY(gx_storage_place_on_device(storage, device, capacity + band, error));
    stage->binding->copies[index] = storage->copies[device->index];
    return GX_OK;
}

static gx_status blame_value(const gx_value_info *info, gx_status status, gx_error *error) {
    if (info->runtime->producer)
        return gx_node_blame(info->runtime->producer->node, status, error);
    return gx_error_prefix(error, status, "input '%.300s'", info->value->name);
}

gx_status gx_stage_bind_ios(const gx_invocation *call, const gx_stage *stage,
                            const gx_layout *layout, gx_error *error) {
    for (size_t index = 0; index < stage->ios.count; index++) {
        gx_status status = bind_io(call, stage, layout, index, error);
        if (status == GX_NO_MEMORY)
            return blame_value(stage->ios.items[index].info, status, error);
        GX_TRY(status);
        const size_t *heirs = stage->binding->heirs;
        if (heirs && index < stage->input_count && heirs[index] > 0 &&
            gx_may_work_in_place(call->executor))
            gx_stage_bequeath(call, stage, layout, index);
    }
    return GX_OK;
}

gx_status gx_stage_blame_largest(const gx_stage *stage, const gx_layout *layout, bool is_constant,
                                 gx_error *error) {
    const gx_buffer *largest = NULL;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_buffer *buffer = stage->schedule.buffers[index];
        bool counts = is_constant
                          ? buffer->role == GX_BUFFER_CONSTANT || buffer->role == GX_BUFFER_PREPARED
                          : buffer->role == GX_BUFFER_TEMPORARY;
        if (counts && (!largest || layout->extents[index].size > layout->extents[largest->id].size))
            largest = buffer;
    }
    return largest ? gx_buffer_blame(largest, GX_NO_MEMORY, error) : GX_NO_MEMORY;
}

gx_status gx_stage_bind_spans(const gx_stage *stage, const gx_layout *layout, gx_error *error) {
    gx_status status = gx_device_reserve_working(stage->device, layout->working_bytes, error);
    if (status == GX_NO_MEMORY)
        return gx_stage_blame_largest(stage, layout, false, error);
    GX_TRY(status);
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_extent *extent = &layout->extents[index];
        if (stage->schedule.buffers[index]->role == GX_BUFFER_TEMPORARY)
            stage->binding->spans[index] =
                gx_device_working_span(stage->device, extent->offset, extent->size);
    }
    for (size_t index = 0; index < stage->ios.count; index++)
        stage->binding->spans[stage->ios.items[index].buffer->id] =
            stage->binding->copies[index].span;
    return GX_OK;
}

void gx_stage_bind_launches(const gx_stage *stage, const gx_layout *layout, size_t first,
                            size_t end) {
    for (size_t index = first; index < end; index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        gx_launch *launch = &stage->binding->launches[index];
        gx_span *spans =
            stage->binding->launch_spans + (launch->spans - stage->binding->launch_spans);
        for (size_t slot = 0; slot < kernel->slot_count; slot++)
            spans[slot] = stage->binding->spans[kernel->slots[slot].buffer->id];
        launch->parameters = stage->device->parameters.span;
        launch->low = layout->low;
        launch->high = layout->high;
    }
}
