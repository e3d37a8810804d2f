/* Constants on a device. Each is uploaded or prepared once, whichever plans and executors use it,
 * and those that arrive together share a block. */
#include "base/os/threads.h"
#include "core/run/stage.h"

enum {
    LEAST_BORROWED = 16384,
    UPLOADED_AT_ONCE = 1 << 20, /* from a file */
    BULKY_SHARE = 16 /* a weight is bulky if it is more than one part in this many of all */
};

typedef struct weight {
    gx_span span; /* its block is NULL until it has one */
    bool is_ready;
} weight;

typedef struct loading {
    const gx_stage *stage;
    const gx_layout *layout;
    const gx_model *model;
} loading;

static weight *find_weight(const gx_device_context *device, const gx_buffer *buffer) {
    return gx_table_get(&device->weight_cache->weights, &buffer->identity, sizeof buffer->identity);
}

static const gx_data_file *file_of(const loading *load, const gx_tensor *constant) {
    return gx_external_find(&load->model->external, constant->data, gx_tensor_bytes(constant));
}

/* A large constant where it lies in the model, if the backend can read it there; else no block. */
static gx_status borrow(const loading *load, const gx_buffer *buffer, gx_span *out,
                        gx_error *error) {
    *out = (gx_span){0};
    const gx_backend *backend = load->stage->device->backend;
    if (!backend->borrow || buffer->role != GX_BUFFER_CONSTANT)
        return GX_OK;
    const gx_tensor *constant = buffer->prim->constant;
    const gx_external_data *external = &load->model->external;
    size_t size = gx_tensor_bytes(constant);
    if (size < LEAST_BORROWED ||
        (!gx_external_find(external, constant->data, size + GX_READ_SLACK) &&
         !gx_arena_holds(&load->model->arena, constant->data, size + GX_READ_SLACK)))
        return GX_OK;
    GX_TRY(gx_external_fetch(external, constant->data, size + GX_READ_SLACK, error));
    *out = (gx_span){backend->borrow(constant->data), 0, size};
    return GX_OK;
}

/* The weight of a buffer that stays on the device and has no memory yet, or NULL. */
static weight *unplaced_weight(const gx_stage *stage, size_t buffer) {
    if (!stage->is_weight[buffer])
        return NULL;
    weight *found = find_weight(stage->device, stage->schedule.buffers[buffer]);
    return found->span.block ? NULL : found;
}

static gx_status register_weights(const loading *load, gx_error *error) {
    const gx_stage *stage = load->stage;
    gx_device_context *device = stage->device;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_buffer *buffer = stage->schedule.buffers[index];
        if (!stage->is_weight[index] || find_weight(device, buffer))
            continue;
        weight *made = GX_NEW(&device->weight_cache->arena, weight);
        GX_TRY(borrow(load, buffer, &made->span, error));
        made->is_ready = made->span.block != NULL;
        made->span.size = load->layout->extents[index].size;
        gx_table_put(&device->weight_cache->weights, &device->weight_cache->arena,
                     &buffer->identity, sizeof buffer->identity, made);
    }
    return GX_OK;
}

/* Places as many of the weights from buffer `*next` up to `end` as one block holds. */
static gx_status place_weights(const gx_stage *stage, size_t *next, size_t end, gx_error *error) {
    gx_device_context *device = stage->device;
    size_t first = *next;
    uint64_t bytes = 0;
    for (; *next < end; (*next)++) {
        const weight *unplaced = unplaced_weight(stage, *next);
        uint64_t room = unplaced ? gx_device_room(device, unplaced->span.size) : 0;
        if (bytes + room > gx_device_span_limit(device))
            break;
        bytes += room;
    }
    if (bytes == 0)
        return GX_OK;
    gx_weight_cache *weight_cache = device->weight_cache;
    GX_PUSH(&weight_cache->arena, weight_cache->blocks, NULL);
    gx_block *block = NULL;
    GX_TRY(gx_device_alloc(device, bytes, &block, error));
    weight_cache->blocks.items[weight_cache->blocks.count - 1] = block;
    weight_cache->bytes += bytes;
    uint64_t offset = 0;
    for (size_t index = first; index < *next; index++) {
        weight *unplaced = unplaced_weight(stage, index);
        if (!unplaced)
            continue;
        unplaced->span = (gx_span){block, offset, unplaced->span.size};
        offset += gx_device_room(device, unplaced->span.size);
    }
    return GX_OK;
}

/* A constant in a file passes through the host's memory a part at a time. */
static gx_status upload(const loading *load, const gx_buffer *buffer, gx_error *error) {
    gx_device_context *device = load->stage->device;
    gx_span to = load->stage->binding->spans[buffer->id];
    const gx_tensor *constant = buffer->prim->constant;
    const gx_data_file *file = file_of(load, constant);
    size_t size = gx_tensor_bytes(constant);
    if (!file)
        return gx_device_upload(device, to, constant->data, size, error);
    void *part =
        gx_allocate(device->set->allocator, size < UPLOADED_AT_ONCE ? size : UPLOADED_AT_ONCE, 1);
    gx_status status = part ? GX_OK : gx_fail(error, GX_NO_MEMORY, "out of host memory");
    for (size_t done = 0; done < size && status == GX_OK; done += UPLOADED_AT_ONCE) {
        size_t count = size - done < UPLOADED_AT_ONCE ? size - done : UPLOADED_AT_ONCE;
        status = gx_external_read(file, (const char *)constant->data + done, count, part, error);
        if (status == GX_OK)
            status = gx_device_upload(device, (gx_span){to.block, to.offset + done, count}, part,
                                      count, error);
    }
    gx_release(device->set->allocator, part);
    return status;
}

static gx_status upload_weights(const loading *load, gx_error *error) {
    const gx_stage *stage = load->stage;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        if (!stage->is_weight[index])
            continue;
        const gx_buffer *buffer = stage->schedule.buffers[index];
        weight *found = find_weight(stage->device, buffer);
        stage->binding->spans[index] = found->span;
        if (buffer->role == GX_BUFFER_CONSTANT && !found->is_ready) {
            GX_TRY(upload(load, buffer, error));
            found->is_ready = true;
        }
    }
    return GX_OK;
}

static bool is_passing(const gx_stage *stage, const gx_buffer *buffer) {
    return buffer->role == GX_BUFFER_CONSTANT && !stage->is_weight[buffer->id];
}

static const gx_buffer *result_of(const gx_kernel *setup) {
    size_t slot = 0;
    while (!setup->slots[slot].is_written)
        slot++;
    return setup->slots[slot].buffer;
}

/* Constants that only set-up kernels read pass through `staging`: a block for each slot, which
 * one kernel after another uses. */
static gx_status run_setup_kernel(const loading *load, size_t index, gx_span *staging,
                                  gx_error *error) {
    const gx_stage *stage = load->stage;
    const gx_kernel *kernel = &stage->schedule.kernels[index];
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        const gx_buffer *buffer = kernel->slots[slot].buffer;
        if (!is_passing(stage, buffer))
            continue;
        stage->binding->spans[buffer->id] = (gx_span){0};
        if (!file_of(load, buffer->prim->constant)) /* borrowing would keep it in memory */
            GX_TRY(borrow(load, buffer, &stage->binding->spans[buffer->id], error));
        if (stage->binding->spans[buffer->id].block)
            continue;
        uint64_t size = load->layout->extents[buffer->id].size;
        GX_TRY(gx_device_reserve(stage->device, &staging[slot], size, error));
        stage->binding->spans[buffer->id] = (gx_span){staging[slot].block, 0, size};
        GX_TRY(upload(load, buffer, error));
    }
    GX_TRY(gx_stage_launch_eagerly(stage, load->layout, index, index + 1, error));
    find_weight(stage->device, result_of(kernel))->is_ready = true;
    return GX_OK;
}

/* Runs those of the set-up kernels from `first` to `end` - 1 whose work is not done yet. */
static gx_status prepare_weights(const loading *load, size_t first, size_t end, gx_error *error) {
    const gx_schedule *schedule = &load->stage->schedule;
    gx_device_context *device = load->stage->device;
    size_t most_slots = 0;
    for (size_t index = first; index < end; index++)
        if (schedule->kernels[index].slot_count > most_slots)
            most_slots = schedule->kernels[index].slot_count;
    gx_span *staging = gx_allocate(device->set->allocator, most_slots, sizeof *staging);
    if (!staging)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = GX_OK;
    for (size_t index = first; index < end && status == GX_OK; index++)
        if (!find_weight(device, result_of(&schedule->kernels[index]))->is_ready)
            status = run_setup_kernel(load, index, staging, error);
    for (size_t slot = 0; slot < most_slots; slot++)
        gx_device_free(device, &staging[slot]);
    gx_release(device->set->allocator, staging);
    return status;
}

static bool reads_only_passing(const gx_stage *stage, const gx_kernel *kernel) {
    for (size_t slot = 0; slot < kernel->slot_count; slot++)
        if (!kernel->slots[slot].is_written && !is_passing(stage, kernel->slots[slot].buffer))
            return false;
    return true;
}

/* The source of a bulky weight, such as an embedding table, is gone before the others arrive. */
static gx_status prepare_bulky_weights(const loading *load, gx_error *error) {
    const gx_stage *stage = load->stage;
    uint64_t total = 0;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++)
        total += unplaced_weight(stage, index) ? load->layout->extents[index].size : 0;
    for (size_t index = 0; index < stage->schedule.setup_count; index++) {
        const gx_kernel *kernel = &stage->schedule.kernels[index];
        size_t result = result_of(kernel)->id;
        const weight *made = unplaced_weight(stage, result);
        if (!made || made->span.size <= total / BULKY_SHARE || !reads_only_passing(stage, kernel))
            continue;
        GX_TRY(place_weights(stage, &(size_t){result}, result + 1, error));
        stage->binding->spans[result] = made->span;
        GX_TRY(prepare_weights(load, index, index + 1, error));
    }
    return GX_OK;
}

static gx_status load_weights(void *context, gx_error *error) {
    const loading *load = context;
    const gx_stage *stage = load->stage;
    const gx_schedule *schedule = &stage->schedule;
    GX_TRY(register_weights(load, error));
    GX_TRY(prepare_bulky_weights(load, error));
    for (size_t next = 0; next < schedule->buffer_count;)
        GX_TRY(place_weights(stage, &next, schedule->buffer_count, error));
    GX_TRY(upload_weights(load, error));
    GX_TRY(prepare_weights(load, 0, schedule->setup_count, error));
    stage->binding->has_weights = true;
    return GX_OK;
}

gx_status gx_stage_load_weights(const gx_model *model, const gx_stage *stage,
                                const gx_layout *layout, gx_error *error) {
    gx_device_context *device = stage->device;
    GX_TRY(gx_device_join_weight_cache(device, error));
    loading load = {stage, layout, model};
    gx_mutex_lock(&device->weight_cache->lock);
    gx_status status = gx_arena_guard(&device->weight_cache->arena, load_weights, &load, error);
    if (status == GX_NO_MEMORY)
        gx_stage_blame_largest(stage, layout, true, error);
    gx_status waited = GX_OK;
    /* Other devices may read the weights as soon as the lock is free. */
    if (device->info->memory_domain && device->is_busy)
        waited = gx_device_wait(device, &(gx_fault){0}, status == GX_OK ? error : NULL);
    gx_mutex_unlock(&device->weight_cache->lock);
    return status == GX_OK ? waited : status;
}
