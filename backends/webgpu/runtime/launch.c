/* Dispatching programs, at once or from a recording.
 *
 * A command buffer can be submitted only once, so a recording holds the checked pipelines, bind
 * groups and grids, and they are encoded again for each replay: if possible,
 * while the device runs the one before. */
#include "backends/webgpu/runtime/program.h"
#include "base/checked.h"

#include <math.h>

enum {
    GROUPS_PER_DIMENSION = 65535,
    FEW_DISPATCHES = 8,   /* are done before they could be encoded again, */
    FEW_GROUPS = 1 << 14, /* unless they have more workgroups than this */
    EAGER_BATCH = 32,     /* dispatches in one submission, so the device starts early */
    TIMED_BATCH = 256,
    DEAREST_STAMP_US = 10 /* any more is noise */
};

typedef struct dispatch {
    WGPUComputePipeline pipeline;
    WGPUBindGroup group; /* one reference to it */
    uint32_t width;
    uint32_t height;
    double work;                /* as gx_wgsl_shader counts it */
    WGPUComputePipeline joiner; /* runs next, unless NULL */
    uint32_t joining_groups;
    gx_span parameters; /* empty where the shader reads no symbol */
    bool may_fault;
} dispatch;

typedef struct dispatch_list {
    size_t count;
    dispatch *items;
    WGPUCommandBuffer next; /* the first submission of the next replay, or NULL */

    /* The executor knows a recording by these handles, so none may be reused for another buffer. */
    size_t import_count;
    WGPUBuffer *imports;
} dispatch_list;

/* A shader numbers its group as y * width + x, and leaves if that is past its work. */
static void fold_grid(int64_t groups, dispatch *out) {
    groups = gx_min(groups, INT32_MAX);
    out->height = (uint32_t)gx_ceil_div(groups, GROUPS_PER_DIMENSION);
    out->width = (uint32_t)gx_ceil_div(groups, out->height);
}

static gx_status find_parameters(const gx_webgpu_device *device, const gx_wgsl_shader *shader,
                                 gx_span parameters, dispatch *out, gx_error *error) {
    if (shader->symbol_count == 0)
        return GX_OK;
    GX_TRY(gx_webgpu_check_span(device, parameters, error));
    uint64_t count = parameters.size / sizeof(int64_t);
    for (size_t i = 0; i < shader->symbol_count; i++)
        if (shader->symbols[i] >= count)
            return gx_fail(error, GX_INVALID_ARGUMENT, "it lacks symbol %zu", shader->symbols[i]);
    out->parameters = parameters;
    out->parameters.size = (uint64_t)gx_min((int64_t)count, GX_WGSL_MAX_SYMBOLS) * sizeof(int64_t);
    return GX_OK;
}

static int64_t count_groups(const gx_launch *launch) {
    const gx_webgpu_program *program = (const gx_webgpu_program *)launch->program;
    return gx_dim_capacity(program->shader.groups, launch->low, launch->high);
}

/* Leaves `out->group` NULL where there is nothing to run. */
static gx_status prepare(gx_webgpu_device *device, const gx_launch *launch, dispatch *out,
                         gx_error *error) {
    const gx_webgpu_program *program = (const gx_webgpu_program *)launch->program;
    *out = (dispatch){0};
    if (program->device != device)
        return gx_webgpu_blame(
            program, gx_fail(error, GX_INVALID_ARGUMENT, "it belongs to another device"), error);
    int64_t groups = count_groups(launch);
    if (groups <= 0)
        return GX_OK;
    gx_status status = find_parameters(device, &program->shader, launch->parameters, out, error);
    if (status != GX_OK) {
        gx_error_prefix(error, status, "binding %d, the symbols", GX_WGSL_SYMBOLS_BINDING);
        return gx_webgpu_blame(program, status, error);
    }
    GX_TRY(gx_webgpu_bind(device, launch, &out->group, error));
    device->wgpu.BindGroupAddRef(out->group);
    out->pipeline = program->pipeline->handle;
    out->may_fault = program->shader.has_fault_word;
    fold_grid(groups, out);
    out->work = 1;
    for (size_t i = 0; i < GX_WGSL_WORK_FACTORS; i++)
        out->work *= (double)gx_dim_capacity(program->shader.work[i], launch->low, launch->high);
    out->joiner = program->pipeline->joiner;
    if (out->joiner)
        out->joining_groups = (uint32_t)gx_min(
            gx_dim_capacity(program->shader.joining_groups, launch->low, launch->high),
            GX_WGSL_MAX_JOINED_GROUPS);
    return GX_OK;
}

/* `*prepared` counts the dispatches to drop, on failure too. */
static gx_status prepare_all(gx_webgpu_device *device, const gx_launch *launches, size_t count,
                             dispatch *dispatches, size_t *prepared, gx_error *error) {
    *prepared = 0;
    GX_TRY(gx_webgpu_check_alive(device, error));
    for (size_t i = 0; i < count; i++) {
        GX_TRY(prepare(device, &launches[i], &dispatches[*prepared], error));
        *prepared += dispatches[*prepared].group != NULL;
    }
    return GX_OK;
}

static void drop_all(gx_webgpu_device *device, const dispatch *dispatches, size_t count) {
    for (size_t i = 0; i < count; i++)
        device->wgpu.BindGroupRelease(dispatches[i].group);
}

/* How many dispatches from the first on can do with one block of parameters, and that block. */
static size_t measure_pass(const dispatch *dispatches, size_t count, gx_span *parameters) {
    *parameters = (gx_span){0};
    for (size_t i = 0; i < count; i++) {
        gx_span wanted = dispatches[i].parameters;
        if (parameters->size == 0)
            *parameters = wanted;
        else if (wanted.size > 0 &&
                 (wanted.block != parameters->block || wanted.offset != parameters->offset ||
                  wanted.size != parameters->size))
            return i;
    }
    return count;
}

/* Gets the time at the start, and after every `interval` dispatches. */
typedef struct stopwatch {
    WGPUQuerySet stamps;
    uint32_t interval;
    uint32_t done;
} stopwatch;

static void note_time(const gx_wgpu *wgpu, WGPUComputePassEncoder pass, stopwatch *watch) {
    if (watch && watch->done++ % watch->interval == 0)
        wgpu->ComputePassEncoderWriteTimestamp(pass, watch->stamps,
                                               (watch->done - 1) / watch->interval);
}

static void encode_pass(gx_webgpu_device *device, WGPUCommandEncoder encoder,
                        const dispatch *dispatches, size_t count, stopwatch *watch) {
    const gx_wgpu *wgpu = &device->wgpu;
    WGPUComputePassEncoder pass = wgpu->CommandEncoderBeginComputePass(encoder, NULL);
    if (watch && watch->done == 0)
        note_time(wgpu, pass, watch);
    for (const dispatch *next = dispatches; next < dispatches + count; next++) {
        wgpu->ComputePassEncoderSetPipeline(pass, next->pipeline);
        wgpu->ComputePassEncoderSetBindGroup(pass, 0, next->group, 0, NULL);
        wgpu->ComputePassEncoderDispatchWorkgroups(pass, next->width, next->height, 1);
        if (next->joiner) {
            wgpu->ComputePassEncoderSetPipeline(pass, next->joiner);
            wgpu->ComputePassEncoderDispatchWorkgroups(pass, next->joining_groups, 1, 1);
        }
        note_time(wgpu, pass, watch);
    }
    wgpu->ComputePassEncoderEnd(pass);
    wgpu->ComputePassEncoderRelease(pass);
}

/* Parameters are copied to a uniform buffer, which costs no storage binding. */
static void encode_passes(gx_webgpu_device *device, WGPUCommandEncoder encoder,
                          const dispatch *dispatches, size_t count, stopwatch *watch) {
    for (size_t done = 0; done < count;) {
        gx_span parameters;
        size_t length = measure_pass(dispatches + done, count - done, &parameters);
        if (parameters.size > 0)
            device->wgpu.CommandEncoderCopyBufferToBuffer(
                encoder, gx_webgpu_block_of(parameters.block)->buffer, parameters.offset,
                device->symbols, 0, parameters.size);
        encode_pass(device, encoder, dispatches + done, length, watch);
        done += length;
    }
}

static gx_status encode_all(gx_webgpu_device *device, const dispatch *dispatches, size_t count,
                            WGPUCommandBuffer *out, gx_error *error) {
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    encode_passes(device, encoder, dispatches, count, NULL);
    return gx_webgpu_finish(device, encoder, "launch kernels", out, error);
}

/* Encodes the dispatches unless `*commands` holds them already. */
static gx_status submit_together(gx_webgpu_device *device, const dispatch *dispatches, size_t count,
                                 WGPUCommandBuffer *commands, gx_error *error) {
    GX_TRY(*commands ? gx_webgpu_probe(device, error)
                     : encode_all(device, dispatches, count, commands, error));
    gx_webgpu_send(device, commands);
    for (size_t i = 0; i < count; i++)
        device->may_have_faulted |= dispatches[i].may_fault;
    return GX_OK;
}

static gx_status set_first_group(gx_webgpu_device *device, uint32_t group, gx_error *error) {
    gx_webgpu_enter(device);
    device->wgpu.QueueWriteBuffer(device->queue, device->symbols, GX_WGSL_FIRST_GROUP_OFFSET,
                                  &group, sizeof group);
    return gx_webgpu_leave(device, "split a dispatch", error);
}

/* Each piece is a run of the workgroups, in a submission of its own. */
static gx_status submit_in_pieces(gx_webgpu_device *device, dispatch piece, gx_error *error) {
    uint32_t groups = piece.width * piece.height;
    double share = floor(groups * device->most_work / piece.work);
    uint32_t length = (uint32_t)fmin(fmax(share, 1), GROUPS_PER_DIMENSION);
    WGPUComputePipeline joiner = piece.joiner;
    gx_status status = GX_OK;
    for (uint32_t first = 0; first < groups && status == GX_OK; first += length) {
        bool is_last = groups - first <= length;
        piece.width = is_last ? groups - first : length;
        piece.height = 1;
        piece.joiner = is_last ? joiner : NULL;
        status = set_first_group(device, first, error);
        if (status == GX_OK)
            status = submit_together(device, &piece, 1, &(WGPUCommandBuffer){0}, error);
    }
    gx_status reset = set_first_group(device, 0, status == GX_OK ? error : NULL);
    return status == GX_OK ? reset : status;
}

/* How many dispatches from the first on make one submission; 0 if the first is too much. */
static size_t measure_submission(const gx_webgpu_device *device, const dispatch *dispatches,
                                 size_t count) {
    double work = 0;
    for (size_t i = 0; i < count; i++) {
        work += dispatches[i].work;
        if (work > device->most_work)
            return i;
    }
    return count;
}

/* In as many submissions as keep each one short. `*commands` may hold the first. */
static gx_status submit_all(gx_webgpu_device *device, const dispatch *dispatches, size_t count,
                            WGPUCommandBuffer *commands, gx_error *error) {
    for (size_t done = 0; done < count;) {
        size_t length = measure_submission(device, dispatches + done, count - done);
        GX_TRY(length > 0 ? submit_together(device, dispatches + done, length, commands, error)
                          : submit_in_pieces(device, dispatches[done], error));
        done += length > 0 ? length : 1;
    }
    return gx_webgpu_check_alive(device, error);
}

gx_status gx_webgpu_launch(gx_device *opaque, const gx_launch *launches, size_t count,
                           gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    gx_status status = GX_OK;
    for (size_t done = 0; done < count && status == GX_OK; done += EAGER_BATCH) {
        dispatch batch[EAGER_BATCH];
        size_t length = count - done < EAGER_BATCH ? count - done : EAGER_BATCH;
        size_t prepared = 0;
        status = prepare_all(device, launches + done, length, batch, &prepared, error);
        if (status == GX_OK)
            status = submit_all(device, batch, prepared, &(WGPUCommandBuffer){0}, error);
        drop_all(device, batch, prepared);
    }
    return status;
}

/* `ticks` gets the time at the start, and after every `interval` dispatches. */
static gx_status run_with_clock(gx_webgpu_device *device, const dispatch *dispatches, size_t count,
                                size_t interval, uint64_t *ticks, gx_error *error) {
    uint32_t stamp_count = (uint32_t)(count / interval) + 1;
    uint64_t size = stamp_count * sizeof(*ticks);
    WGPUBuffer resolved = NULL;
    GX_TRY(gx_webgpu_buffer_new(
        device, size, WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc, &resolved, error));
    WGPUCommandEncoder encoder = gx_webgpu_begin(device);
    WGPUQuerySet stamps = device->wgpu.DeviceCreateQuerySet(
        device->handle,
        &(WGPUQuerySetDescriptor){.type = WGPUQueryType_Timestamp, .count = stamp_count});
    encode_passes(device, encoder, dispatches, count, &(stopwatch){stamps, (uint32_t)interval});
    device->wgpu.CommandEncoderResolveQuerySet(encoder, stamps, 0, stamp_count, resolved, 0);
    gx_status status = gx_webgpu_submit(device, encoder, "time kernels", error);
    device->may_have_faulted = true;
    if (status == GX_OK)
        status = gx_webgpu_buffer_read(device, resolved, 0, ticks, size, error);
    device->wgpu.QuerySetRelease(stamps);
    gx_webgpu_buffer_drop(device, &resolved);
    return status;
}

/* Reading the clock costs as much as a small dispatch. A run that reads it only at its ends tells
 * how much, and that is taken off each time. */
static gx_status time_dispatches(gx_webgpu_device *device, const dispatch *dispatches, size_t count,
                                 double *microseconds, gx_error *error) {
    uint64_t ticks[TIMED_BATCH + 1] = {0};
    uint64_t ends[2] = {0};
    GX_TRY(run_with_clock(device, dispatches, count, 1, ticks, error));
    GX_TRY(run_with_clock(device, dispatches, count, count, ends, error));
    double tick = device->wgpu.QueueGetTimestampPeriod(device->queue) / 1e3;
    double excess = (double)(ticks[count] - ticks[0]) - (double)(ends[1] - ends[0]);
    double cost = fmin(fmax(excess, 0) / (double)count, DEAREST_STAMP_US / tick);
    for (size_t i = 0; i < count; i++)
        cost = fmin(cost, (double)(ticks[i + 1] - ticks[i]));
    for (size_t i = 0; i < count; i++)
        microseconds[i] = ((double)(ticks[i + 1] - ticks[i]) - cost) * tick;
    return GX_OK;
}

static gx_status time_batch(gx_webgpu_device *device, const gx_launch *launches, size_t count,
                            double *microseconds, gx_error *error) {
    dispatch batch[TIMED_BATCH];
    double times[TIMED_BATCH] = {0};
    size_t prepared = 0;
    gx_status status = prepare_all(device, launches, count, batch, &prepared, error);
    if (status == GX_OK && prepared > 0)
        status = time_dispatches(device, batch, prepared, times, error);
    drop_all(device, batch, prepared);
    for (size_t i = 0, done = 0; i < count; i++)
        microseconds[i] = count_groups(&launches[i]) > 0 ? times[done++] : 0;
    return status;
}

gx_status gx_webgpu_time_launches(gx_device *opaque, const gx_launch *launches, size_t count,
                                  double *microseconds, gx_error *error) {
    for (size_t done = 0; done < count; done += TIMED_BATCH) {
        size_t length = count - done < TIMED_BATCH ? count - done : TIMED_BATCH;
        GX_TRY(time_batch(gx_webgpu_device_of(opaque), launches + done, length, microseconds + done,
                          error));
    }
    return GX_OK;
}

static size_t slot_count(const gx_launch *launch) {
    return ((const gx_webgpu_program *)launch->program)->kernel.slot_count;
}

static void hold_imports(gx_webgpu_device *device, const gx_launch *launch, dispatch_list *list) {
    for (size_t slot = 0; slot < slot_count(launch); slot++) {
        const gx_webgpu_block *block = gx_webgpu_block_of(launch->spans[slot].block);
        if (block && block->is_imported) {
            device->wgpu.BufferAddRef(block->buffer);
            list->imports[list->import_count++] = block->buffer;
        }
    }
}

static gx_status record(gx_webgpu_device *device, const gx_launch *launches, size_t count,
                        dispatch_list *list, gx_error *error) {
    size_t slots = 0;
    for (size_t i = 0; i < count; i++)
        slots += slot_count(&launches[i]);
    list->items = gx_allocate(device->allocator, count, sizeof(*list->items));
    list->imports = (WGPUBuffer *)gx_allocate(device->allocator, slots, sizeof(WGPUBuffer));
    if (!list->items || !list->imports)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a recording");
    GX_TRY(prepare_all(device, launches, count, list->items, &list->count, error));
    for (size_t i = 0; i < count; i++)
        hold_imports(device, &launches[i], list);
    return GX_OK;
}

gx_status gx_webgpu_capture(gx_device *opaque, const gx_launch *launches, size_t count,
                            gx_recording **out, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    *out = NULL;
    dispatch_list *list = gx_allocate(device->allocator, 1, sizeof(*list));
    if (!list)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a recording");
    gx_status status = record(device, launches, count, list, error);
    if (status == GX_OK)
        *out = (gx_recording *)list;
    else
        gx_webgpu_discard(opaque, (gx_recording *)list);
    return status;
}

static bool is_brief(const dispatch_list *list) {
    uint64_t groups = 0;
    for (size_t i = 0; i < list->count; i++)
        groups += (uint64_t)list->items[i].width * list->items[i].height;
    return list->count <= FEW_DISPATCHES && groups <= FEW_GROUPS;
}

gx_status gx_webgpu_replay(gx_device *opaque, gx_recording *recording, gx_error *error) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    dispatch_list *list = (dispatch_list *)recording;
    GX_TRY(submit_all(device, list->items, list->count, &list->next, error));

    /* An application may destroy its buffers meanwhile, and submitting one aborts. */
    if (is_brief(list) || list->import_count > 0)
        return GX_OK;
    size_t length = measure_submission(device, list->items, list->count);
    return length > 0 ? encode_all(device, list->items, length, &list->next, error) : GX_OK;
}

void gx_webgpu_discard(gx_device *opaque, gx_recording *recording) {
    gx_webgpu_device *device = gx_webgpu_device_of(opaque);
    dispatch_list *list = (dispatch_list *)recording;
    if (!list)
        return;
    gx_webgpu_commands_drop(device, &list->next);
    drop_all(device, list->items, list->count);
    for (size_t i = 0; i < list->import_count; i++)
        device->wgpu.BufferRelease(list->imports[i]);
    gx_release(device->allocator, (void *)list->imports);
    gx_release(device->allocator, list->items);
    gx_release(device->allocator, list);
}
