/* Running a stage on its device, kernel by kernel or from a recording. */
#include "core/run/inspect.h"

#include <inttypes.h>
#include <string.h>

bool gx_stage_is_captured(const gx_executor *executor, const gx_stage *stage) {
    return stage->device && stage->device->backend->capture &&
           executor->options.mode != GX_MODE_EAGER &&
           !(stage->binding && stage->binding->cannot_record);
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
gx_status gx_stage_check_fault(const gx_stage *stage, gx_error *error) {
    gx_fault fault;
    GX_TRY(gx_device_wait(stage->device, &fault, error));
    if (fault.site == 0)
        return GX_OK;
    for (size_t index = 0; index < stage->schedule.kernel_count; index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        uint32_t first = stage->binding->launches[index].first_site;
        if (fault.site >= first && fault.site - first < kernel->site_count)
            return describe_fault(stage->segment->tree->algebra, kernel->sites[fault.site - first],
                                  fault.value, error);
    }
    return gx_fail(error, GX_INTERNAL, "%s reports a fault at the unknown site %u",
                   stage->device->backend->name, (unsigned)fault.site);
}

gx_status gx_stage_launch_eagerly(const gx_stage *stage, const gx_layout *layout, size_t first,
                                  size_t end, gx_error *error) {
    gx_device_context *device = stage->device;
    gx_stage_bind_launches(stage, layout, first, end);
    for (size_t index = first; index < end; index++) {
        bool can_fault = stage->schedule.kernels[index].site_count > 0;
        if (!can_fault && index + 1 < end)
            continue;
        device->is_busy = true;
        GX_TRY(device->backend->launch(device->handle, &stage->binding->launches[first],
                                       index + 1 - first, error));
        if (can_fault)
            GX_TRY(gx_stage_check_fault(stage, error));
        first = index + 1;
    }
    return GX_OK;
}

/* Member by member, since the structs have padding where pointers have 32 bits. */
static bool has_addresses_of(const gx_stage *stage, const gx_replay *replay) {
    for (size_t index = 0; index < stage->ios.count; index++) {
        const gx_device_copy *now = &stage->binding->copies[index];
        const gx_device_copy *then = &replay->copies[index];
        if (now->span.block != then->span.block || now->span.offset != then->span.offset ||
            now->span.size != then->span.size || now->address != then->address)
            return false;
    }
    return true;
}

/* The replay for the addresses now bound. A new one takes the place of the oldest. */
static gx_replay *find_replay(const gx_stage *stage, gx_bucket *bucket, bool *is_new) {
    gx_replay *oldest = &bucket->replays[0];
    for (size_t index = 0; index < GX_REPLAYS_PER_BUCKET; index++) {
        gx_replay *replay = &bucket->replays[index];
        if (replay->last_use > 0 && has_addresses_of(stage, replay))
            return replay;
        if (replay->last_use < oldest->last_use)
            oldest = replay;
    }
    gx_device_discard(stage->device, oldest);
    memcpy(oldest->copies, stage->binding->copies, stage->ios.count * sizeof *oldest->copies);
    *is_new = true;
    return oldest;
}

/* A recording only saves time, so unless the mode demands one, failing to make it is no error.
 * A lack of memory may pass, and the next run tries again. */
static gx_status try_recording(const gx_executor *executor, const gx_stage *stage,
                               const gx_layout *layout, gx_replay *replay, gx_error *error) {
    size_t first = stage->schedule.setup_count;
    GX_TRY(gx_stage_bind_spans(stage, layout, error));
    gx_stage_bind_launches(stage, layout, first, stage->schedule.kernel_count);
    gx_error cause = {0};
    gx_status status = gx_device_record(stage->device, replay, &stage->binding->launches[first],
                                        gx_stage_launch_count(stage), &cause);
    if (status != GX_OK && (executor->options.mode == GX_MODE_CAPTURE || status == GX_DEVICE_LOST))
        return gx_fail(error, status, "%s", cause.message);
    stage->binding->cannot_record = status != GX_OK && status != GX_NO_MEMORY;
    return GX_OK;
}

static gx_status replay_recording(const gx_executor *executor, const gx_stage *stage,
                                  const gx_replay *replay, gx_error *error) {
    gx_device_context *device = stage->device;
    device->is_busy = true;
    device->set->statistics->replays++;
    GX_TRY(device->backend->replay(device->handle, replay->recording, error));
    bool checks = stage->can_fault && device != executor->ahead.device &&
                  stage != executor->started.unchecked;
    return checks ? gx_stage_check_fault(stage, error) : GX_OK;
}

static gx_status launch_unchecked(const gx_stage *stage, const gx_layout *layout, gx_error *error) {
    size_t first = stage->schedule.setup_count;
    gx_stage_bind_launches(stage, layout, first, stage->schedule.kernel_count);
    stage->device->is_busy = true;
    return stage->device->backend->launch(stage->device->handle, &stage->binding->launches[first],
                                          gx_stage_launch_count(stage), error);
}

/* Whether nothing of the run comes after it. */
static bool is_last(const gx_invocation *call, const gx_stage *stage) {
    const gx_segment *segment = stage->segment;
    return !call->caller && segment->results &&
           stage == segment->stages.items[segment->stages.count - 1];
}

static gx_status launch_kernels(gx_executor *executor, const gx_stage *stage, gx_bucket *bucket,
                                gx_error *error) {
    const gx_layout *layout = &bucket->layout;
    if (gx_stage_launch_count(stage) == 0)
        return GX_OK;
    if (executor->is_profiling && stage->device->backend->capture) {
        GX_TRY(gx_stage_bind_spans(stage, layout, error));
        gx_stage_bind_launches(stage, layout, stage->schedule.setup_count,
                               stage->schedule.kernel_count);
        GX_TRY(gx_stage_profile(executor, stage, error));
    }
    if (gx_stage_is_captured(executor, stage) && !executor->is_dry_run) {
        bool is_new = false;
        gx_replay *replay = find_replay(stage, bucket, &is_new);
        replay->last_use = ++stage->device->recordings.clock;
        if (!replay->recording && (!is_new || executor->options.mode == GX_MODE_CAPTURE))
            GX_TRY(try_recording(executor, stage, layout, replay, error));
        if (replay->recording)
            return replay_recording(executor, stage, replay, error);
    }
    GX_TRY(gx_stage_bind_spans(stage, layout, error));
    executor->statistics.eager_launches += gx_stage_launch_count(stage);
    if (stage == executor->started.unchecked)
        return launch_unchecked(stage, layout, error);
    return gx_stage_launch_eagerly(stage, layout, stage->schedule.setup_count,
                                   stage->schedule.kernel_count, error);
}

gx_status gx_stage_launch(const gx_invocation *call, gx_stage *stage, gx_error *error) {
    gx_executor *executor = call->executor;
    size_t symbol_count = 0;
    const int64_t *symbols = gx_algebra_symbols(stage->segment->tree->algebra, &symbol_count);
    gx_bucket *bucket = NULL;
    GX_TRY(gx_stage_find_bucket(call, stage, &bucket, error));
    const gx_layout *layout = &bucket->layout;
    GX_TRY(gx_device_write_parameters(stage->device, symbols, stage->segment->symbol_count, error));
    if (!stage->binding->has_weights)
        GX_TRY(gx_stage_load_weights(executor->model, stage, layout, error));
    GX_TRY(gx_stage_bind_ios(call, stage, layout, error));
    if (executor->planning.poisons || executor->planning.keeps_values)
        GX_TRY(gx_stage_bind_spans(stage, layout, error));
    if (executor->planning.poisons)
        GX_TRY(gx_stage_poison(executor, stage, layout, error));
    if (stage->can_fault && stage->device == executor->started.device && is_last(call, stage) &&
        !executor->planning.poisons)
        executor->started.unchecked = stage;
    GX_TRY(launch_kernels(executor, stage, bucket, error));
    if (executor->planning.poisons)
        GX_TRY(gx_stage_check_bands(executor, stage, layout, error));
    return gx_stage_keep_values(call, stage, error);
}
