/* Values with room to spare along one axis, so that they can grow there in place. Seen from that
 * axis a tensor is [runs, length, row_bytes], and its block is [runs, capacity, row_bytes]. */
#include "core/device/tensor_storage.h"

#include "base/checked.h"

#include <string.h>

typedef struct rows {
    int64_t runs;
    size_t row_bytes;
    size_t run_bytes;
} rows;

static rows rows_along(const gx_tensor *tensor, size_t axis) {
    rows found = {1, gx_dtype_bits(tensor->type) / 8};
    for (size_t other = 0; other < tensor->rank; other++) {
        if (other < axis)
            found.runs *= tensor->shape[other];
        else if (other > axis)
            found.row_bytes *= (size_t)tensor->shape[other];
    }
    found.run_bytes = found.row_bytes * (size_t)tensor->shape[axis];
    return found;
}

static gx_span run_at(gx_span span, int64_t run, uint64_t pitch) {
    return (gx_span){span.block, span.offset + (uint64_t)run * pitch};
}

gx_status gx_storage_gather(gx_tensor_storage *storage, gx_error *error) {
    const gx_growable_buffer *growable = &storage->growable;
    rows shape = rows_along(&storage->tensor, growable->axis);
    uint64_t pitch = (uint64_t)growable->capacity * shape.row_bytes;
    for (int64_t run = 0; run < shape.runs && shape.run_bytes > 0; run++)
        GX_TRY(gx_device_download(growable->device, run_at(growable->span, run, pitch),
                                  (char *)storage->buffer + (size_t)run * shape.run_bytes,
                                  shape.run_bytes, error));
    return GX_OK;
}

/* A device copies only from aligned offsets; anything else goes through the host. */
static gx_status copy_runs(gx_tensor_storage *from, const gx_growable_buffer *to, gx_error *error) {
    gx_device_context *device = to->device;
    rows shape = rows_along(&from->tensor, to->axis);
    uint64_t pitch = (uint64_t)to->capacity * shape.row_bytes;
    gx_span source = from->copies[device->index].span;
    uint64_t source_pitch = shape.run_bytes;
    if (from->growable.has_value && from->growable.device == device &&
        from->growable.axis == to->axis) {
        source = from->growable.span;
        source_pitch = (uint64_t)from->growable.capacity * shape.row_bytes;
    }
    bool is_direct =
        source.block && (shape.runs == 1 || source_pitch % device->info->alignment == 0);
    if (!is_direct)
        GX_TRY(gx_storage_to_host(from, error));
    for (int64_t run = 0; run < shape.runs && shape.run_bytes > 0; run++) {
        gx_span target = run_at(to->span, run, pitch);
        if (is_direct)
            GX_TRY(gx_device_copy_span(device, target, run_at(source, run, source_pitch),
                                       shape.run_bytes, error));
        else
            GX_TRY(gx_device_upload(device, target,
                                    (const char *)from->tensor.data + (size_t)run * shape.run_bytes,
                                    shape.run_bytes, error));
    }
    return GX_OK;
}

static gx_status fill(gx_growable_buffer *growable, gx_tensor_storage *from, gx_error *error) {
    int64_t shape[GX_MAX_RANK];
    memcpy(shape, from->shape, sizeof shape);
    shape[growable->axis] = growable->capacity;
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(from->tensor.type, from->tensor.rank, shape, &bytes, error));
    GX_TRY(growable->is_pinned
               ? gx_device_reserve_pinned(growable->device, &growable->span, bytes, error)
               : gx_device_reserve(growable->device, &growable->span, bytes, error));
    GX_TRY(gx_device_clear(growable->device, growable->span, error));
    return copy_runs(from, growable, error);
}

static void free_block(gx_growable_buffer *growable) {
    if (growable->is_pinned)
        gx_device_free_pinned(growable->device, &growable->span);
    else if (growable->device)
        gx_device_free(growable->device, &growable->span);
}

void gx_storage_free_growable(gx_tensor_storage *storage) {
    free_block(&storage->growable);
    storage->growable = (gx_growable_buffer){0};
}

gx_status gx_storage_make_growable(gx_tensor_storage *storage, gx_tensor_storage *from,
                                   gx_growable_buffer wanted, gx_error *error) {
    gx_growable_buffer *old = &storage->growable;
    bool is_source = from == storage && old->has_value;
    bool has_memory = old->device == wanted.device && old->is_pinned == wanted.is_pinned;
    if (is_source && has_memory && old->axis == wanted.axis && old->capacity == wanted.capacity)
        return GX_OK;
    if (from != storage)
        GX_TRY(
            gx_storage_reshape(storage, from->tensor.type, from->tensor.rank, from->shape, error));
    if (!is_source && has_memory) {
        wanted.span = old->span;
        old->span = (gx_span){0};
    }
    gx_status status = fill(&wanted, from, error);
    if (status != GX_OK) {
        free_block(&wanted);
        return status;
    }
    gx_storage_free_growable(storage);
    storage->growable = wanted;
    storage->growable.has_value = true;
    return GX_OK;
}

int64_t gx_growable_capacity(const gx_device_context *device, size_t row_bytes,
                             int64_t rows_wanted) {
    /* Each run must begin at an aligned offset. */
    int64_t granule = 1;
    while ((uint64_t)granule * row_bytes % device->info->alignment != 0)
        granule *= 2;
    return gx_ceil_div(gx_max(rows_wanted, 2), granule) * granule;
}

void gx_storage_set_length(gx_tensor_storage *storage, int64_t length) {
    storage->shape[storage->growable.axis] = length;
    storage->bytes = gx_tensor_bytes(&storage->tensor);
    storage->tensor.data = NULL;
    storage->is_on_host = false;
    memset(storage->copies, 0, sizeof storage->copies);
}

gx_status gx_storage_truncate(gx_tensor_storage *storage, size_t axis, int64_t length,
                              gx_error *error) {
    if (storage->growable.has_value && storage->growable.axis == axis) {
        gx_storage_set_length(storage, length);
        return GX_OK;
    }
    if (length > 0)
        GX_TRY(gx_storage_to_host(storage, error));
    rows before = rows_along(&storage->tensor, axis);
    int64_t shape[GX_MAX_RANK];
    memcpy(shape, storage->shape, sizeof shape);
    shape[axis] = length;
    GX_TRY(gx_storage_reshape(storage, storage->tensor.type, storage->tensor.rank, shape, error));
    size_t kept = before.row_bytes * (size_t)length;
    char *bytes = storage->buffer;
    for (int64_t run = 1; run < before.runs && kept > 0; run++)
        memmove(bytes + (size_t)run * kept, bytes + (size_t)run * before.run_bytes, kept);
    return gx_storage_place_on_host(storage, error);
}
