/* Running a stage on its device, kernel by kernel or from a recording. */
#include "core/run/executor.h"

#include <inttypes.h>
#include <string.h>

bool gx_stage_is_captured(const gx_executor *executor, const gx_stage *stage) {
    return stage->device && stage->device->backend->capture &&
           executor->options.mode != GX_MODE_EAGER;
}

static gx_status describe_fault(gx_algebra *algebra, const gx_fault_site *site, int64_t value,
                                gx_error *error) {
    if (site->limit)
        gx_fail(error, GX_FAULT, "%s %" PRId64 " %s %" PRId64, site->subject, value,
                site->complaint, gx_dim_value(algebra, site->limit));
    else
        gx_fail(error, GX_FAULT, "%s %" PRId64 " %s", site->subject, value, site->complaint);
    return gx_node_blame(site->node, GX_FAULT, error);
}

/* Sites are numbered within a stage, so each stage that can fault reads the word itself. */
static gx_status check_fault(const gx_stage *stage, gx_error *error) {
    gx_fault fault;
    GX_TRY(gx_device_wait(stage->device, &fault, error));
    if (fault.site == 0)
        return GX_OK;
    for (size_t index = 0; index < stage->schedule.kernel_count; index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        uint32_t first = stage->launches[index].first_site;
        if (fault.site >= first && fault.site - first < kernel->site_count)
            return describe_fault(stage->segment->tree->algebra, kernel->sites[fault.site - first],
                                  fault.value, error);
    }
    return gx_fail(error, GX_INTERNAL, "%s reports a fault at the unknown site %u",
                   stage->device->backend->name, (unsigned)fault.site);
}

static void aim_launches(gx_stage *stage, const gx_layout *layout, size_t first, size_t end) {
    for (size_t index = first; index < end; index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        gx_launch *launch = &stage->launches[index];
        gx_span *spans = stage->launch_spans + (launch->spans - stage->launch_spans);
        for (size_t slot = 0; slot < kernel->slot_count; slot++)
            spans[slot] = stage->spans[kernel->slots[slot].buffer->id];
        launch->parameters = stage->device->parameters;
        launch->low = layout->low;
        launch->high = layout->high;
    }
}

gx_status gx_stage_launch_eagerly(gx_stage *stage, const gx_layout *layout, size_t first,
                                  size_t end, gx_error *error) {
    gx_device_context *device = stage->device;
    aim_launches(stage, layout, first, end);
    for (size_t index = first; index < end; index++) {
        bool can_fault = stage->schedule.kernels[index].site_count > 0;
        if (!can_fault && index + 1 < end)
            continue;
        device->is_busy = true;
        GX_TRY(device->backend->launch(device->handle, &stage->launches[first], index + 1 - first,
                                       error));
        if (can_fault)
            GX_TRY(check_fault(stage, error));
        first = index + 1;
    }
    return GX_OK;
}

/* Brings the inputs to the device, and makes room there for the outputs. */
static gx_status bind_ios(const gx_invocation *call, gx_stage *stage, const gx_layout *layout,
                          gx_error *error) {
    gx_device_context *device = stage->device;
    gx_algebra *algebra = stage->segment->tree->algebra;
    uint64_t band = call->executor->poisons ? GX_GUARD_BAND : 0;
    for (size_t index = 0; index < stage->ios.count; index++) {
        const gx_stage_io *io = &stage->ios.items[index];
        gx_tensor_storage *storage = call->frame->storages[io->info->runtime->slot];
        uint64_t capacity = layout->extents[io->buffer->id].size;
        const gx_growth *growth = io->growth;
        if (growth) {
            const gx_output *output = &call->executor->outputs[growth->output];
            gx_growable_buffer wanted = {.device = device,
                                         .axis = growth->axis,
                                         .capacity = gx_dim_value(algebra, growth->capacity),
                                         .is_pinned =
                                             output->is_pinned && device->backend->alloc_pinned};
            GX_TRY(gx_storage_make_growable(output->state, storage, wanted, error));
            stage->copies[index] = (gx_device_copy){output->state->growable.span};
            continue;
        }
        if (index < stage->input_count) {
            GX_TRY(gx_storage_to_device(storage, device, capacity, error));
        } else {
            GX_TRY(gx_storage_reshape_to_fact(storage, algebra, &io->info->fact, error));
            GX_TRY(gx_storage_place_on_device(storage, device, capacity + band, error));
        }
        stage->copies[index] = storage->copies[device->index];
    }
    return GX_OK;
}

static gx_status set_spans(gx_stage *stage, const gx_layout *layout, gx_error *error) {
    GX_TRY(gx_device_reserve_working(stage->device, layout->working_bytes, error));
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_extent *extent = &layout->extents[index];
        if (stage->schedule.buffers[index]->role == GX_BUFFER_TEMPORARY)
            stage->spans[index] =
                gx_device_working_span(stage->device, extent->offset, extent->size);
    }
    for (size_t index = 0; index < stage->ios.count; index++)
        stage->spans[stage->ios.items[index].buffer->id] = stage->copies[index].span;
    return GX_OK;
}

/* The replay for the addresses now bound. A new one takes the place of the oldest. */
static gx_replay *find_replay(const gx_stage *stage, gx_layout *layout, bool *is_new) {
    size_t bytes = stage->ios.count * sizeof *stage->copies;
    gx_replay *oldest = &layout->replays[0];
    for (size_t index = 0; index < GX_REPLAYS_PER_LAYOUT; index++) {
        gx_replay *replay = &layout->replays[index];
        if (replay->last_use > 0 && memcmp(replay->copies, stage->copies, bytes) == 0)
            return replay;
        if (replay->last_use < oldest->last_use)
            oldest = replay;
    }
    gx_device_discard(stage->device, oldest);
    memcpy(oldest->copies, stage->copies, bytes);
    *is_new = true;
    return oldest;
}

static gx_status replay_recording(gx_stage *stage, const gx_layout *layout, gx_replay *replay,
                                  gx_error *error) {
    gx_device_context *device = stage->device;
    if (!replay->recording) {
        size_t first = stage->schedule.setup_count;
        GX_TRY(set_spans(stage, layout, error));
        aim_launches(stage, layout, first, stage->schedule.kernel_count);
        GX_TRY(gx_device_record(device, replay, &stage->launches[first],
                                gx_stage_launch_count(stage), error));
    }
    device->is_busy = true;
    device->statistics->replays++;
    GX_TRY(device->backend->replay(device->handle, replay->recording, error));
    return stage->can_fault && !device->runs_ahead ? check_fault(stage, error) : GX_OK;
}

static gx_status launch_kernels(gx_executor *executor, gx_stage *stage, gx_layout *layout,
                                gx_error *error) {
    if (gx_stage_launch_count(stage) == 0)
        return GX_OK;
    if (executor->is_profiling && stage->device->backend->capture) {
        GX_TRY(set_spans(stage, layout, error));
        aim_launches(stage, layout, stage->schedule.setup_count, stage->schedule.kernel_count);
        GX_TRY(gx_stage_profile(executor, stage, error));
    }
    if (gx_stage_is_captured(executor, stage) && !executor->is_dry_run) {
        bool is_new = false;
        gx_replay *replay = find_replay(stage, layout, &is_new);
        replay->last_use = ++stage->device->clock;
        if (!is_new || executor->options.mode == GX_MODE_CAPTURE)
            return replay_recording(stage, layout, replay, error);
    }
    GX_TRY(set_spans(stage, layout, error));
    executor->statistics.eager_launches += gx_stage_launch_count(stage);
    return gx_stage_launch_eagerly(stage, layout, stage->schedule.setup_count,
                                   stage->schedule.kernel_count, error);
}

gx_status gx_stage_launch(const gx_invocation *call, gx_stage *stage, gx_error *error) {
    gx_executor *executor = call->executor;
    size_t symbol_count = 0;
    const int64_t *symbols = gx_algebra_symbols(stage->segment->tree->algebra, &symbol_count);
    gx_layout *layout = NULL;
    GX_TRY(gx_stage_layout(executor, stage, &layout, error));
    GX_TRY(gx_device_write_parameters(stage->device, symbols, stage->segment->symbol_count, error));
    if (!stage->has_weights)
        GX_TRY(gx_stage_load_weights(executor->model, stage, layout, error));
    GX_TRY(bind_ios(call, stage, layout, error));
    if (executor->poisons || executor->keeps_values)
        GX_TRY(set_spans(stage, layout, error));
    if (executor->poisons)
        GX_TRY(gx_stage_poison(executor, stage, layout, error));
    GX_TRY(launch_kernels(executor, stage, layout, error));
    if (executor->poisons)
        GX_TRY(gx_stage_check_bands(executor, stage, layout, error));
    return gx_stage_keep_values(call, stage, error);
}
