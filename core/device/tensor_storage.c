#include "core/device/tensor_storage.h"

#include "core/device/buckets.h"

#include <string.h>

gx_status gx_storage_ensure(gx_device_set *devices, gx_tensor_storage **storage, gx_error *error) {
    if (*storage)
        return GX_OK;
    gx_tensor_storage *made = gx_allocate(devices->allocator, 1, sizeof *made);
    if (!made)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    made->devices = devices;
    made->tensor.shape = made->shape;
    gx_arena_init(&made->arena, devices->allocator);
    *storage = made;
    return GX_OK;
}

void gx_storage_leave_device(gx_tensor_storage *storage, gx_device_context *device) {
    gx_device_free(device, &storage->blocks[device->index]);
    if (storage->import_device == device)
        gx_device_free_import(device, &storage->import);
    if (storage->growable.device == device)
        gx_storage_free_growable(storage);
    storage->copies[device->index] = (gx_device_copy){0};
}

void gx_storage_empty(gx_tensor_storage *storage) {
    gx_device_set *devices = storage->devices;
    for (size_t index = 0; index < devices->count; index++)
        gx_storage_leave_device(storage, &devices->items[index]);
    gx_arena_free(&storage->arena);
    gx_release(devices->allocator, storage->buffer);
    storage->buffer = NULL;
    storage->tensor.data = NULL;
    storage->is_on_host = false;
}

void gx_storage_free(gx_tensor_storage *storage) {
    if (!storage)
        return;
    gx_storage_empty(storage);
    gx_release(storage->devices->allocator, storage);
}

static bool has_shape(const gx_tensor_storage *storage, gx_dtype type, size_t rank,
                      const int64_t *shape) {
    if (storage->tensor.type != type || storage->tensor.rank != rank)
        return false;
    for (size_t axis = 0; axis < rank; axis++)
        if (storage->shape[axis] != shape[axis])
            return false;
    return true;
}

gx_status gx_storage_reshape(gx_tensor_storage *storage, gx_dtype type, size_t rank,
                             const int64_t *shape, gx_error *error) {
    if (!has_shape(storage, type, rank, shape)) {
        size_t bytes = 0;
        GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, error));
        storage->bytes = bytes;
        storage->tensor.type = type;
        storage->tensor.rank = rank;
        for (size_t axis = 0; axis < rank; axis++)
            storage->shape[axis] = shape[axis];
    }
    storage->tensor.data = NULL;
    storage->is_on_host = false;
    storage->growable.has_value = false;
    memset(storage->copies, 0, sizeof storage->copies);
    return GX_OK;
}

gx_status gx_storage_place_on_host(gx_tensor_storage *storage, gx_error *error) {
    if (!storage->buffer || storage->buffer_size < storage->bytes) {
        const gx_allocator *allocator = storage->devices->allocator;
        gx_release(allocator, storage->buffer);
        storage->buffer_size = (size_t)gx_bucket_high((int64_t)storage->bytes);
        storage->buffer = gx_allocate(allocator, storage->buffer_size, 1);
        if (!storage->buffer)
            return gx_fail(error, GX_NO_MEMORY, "out of host memory for a tensor of %zu bytes",
                           storage->bytes);
    }
    storage->tensor.data = storage->buffer;
    storage->is_on_host = true;
    return GX_OK;
}

static gx_status reserve_block(gx_tensor_storage *storage, gx_device_context *device,
                               uint64_t capacity, gx_error *error) {
    uint64_t bytes = capacity > storage->bytes ? capacity : storage->bytes;
    return gx_device_reserve(device, &storage->blocks[device->index], bytes, error);
}

static void note_on_device(gx_tensor_storage *storage, const gx_device_context *device) {
    storage->copies[device->index] = (gx_device_copy){storage->blocks[device->index], NULL};
}

gx_status gx_storage_place_on_device(gx_tensor_storage *storage, gx_device_context *device,
                                     uint64_t capacity, gx_error *error) {
    GX_TRY(reserve_block(storage, device, capacity, error));
    note_on_device(storage, device);
    return GX_OK;
}

/* The first device that has the value, or NULL. */
static gx_device_context *device_of(const gx_tensor_storage *storage) {
    for (size_t index = 0; index < storage->devices->count; index++)
        if (storage->copies[index].span.block)
            return &storage->devices->items[index];
    return NULL;
}

bool gx_storage_has_value(const gx_tensor_storage *storage) {
    return storage->is_on_host || storage->growable.has_value || device_of(storage);
}

gx_status gx_storage_to_host(gx_tensor_storage *storage, gx_error *error) {
    if (storage->is_on_host)
        return GX_OK;
    gx_device_context *device = device_of(storage);
    if (!gx_storage_has_value(storage))
        return gx_fail(error, GX_INTERNAL, "a value is read before it is computed");
    GX_TRY(gx_storage_place_on_host(storage, error));
    gx_status status = device ? gx_device_download(device, storage->copies[device->index].span,
                                                   storage->buffer, storage->bytes, error)
                              : gx_storage_gather(storage, error);
    storage->is_on_host = status == GX_OK;
    return status;
}

gx_status gx_storage_to_device(gx_tensor_storage *storage, gx_device_context *device,
                               uint64_t capacity, gx_error *error) {
    if (storage->copies[device->index].span.block)
        return GX_OK;
    GX_TRY(gx_storage_to_host(storage, error));
    GX_TRY(reserve_block(storage, device, capacity, error));
    GX_TRY(gx_device_upload(device, storage->blocks[device->index], storage->tensor.data,
                            storage->bytes, error));
    note_on_device(storage, device);
    return GX_OK;
}

static gx_status reshape_like(gx_tensor_storage *storage, const gx_tensor *tensor,
                              gx_error *error) {
    return gx_storage_reshape(storage, tensor->type, tensor->rank, tensor->shape, error);
}

gx_status gx_storage_borrow(gx_tensor_storage *storage, const gx_tensor *tensor, gx_error *error) {
    GX_TRY(reshape_like(storage, tensor, error));
    storage->tensor.data = tensor->data;
    storage->is_on_host = true;
    return GX_OK;
}

static gx_status copy_on_device(gx_tensor_storage *storage, gx_device_context *device, gx_span from,
                                gx_error *error) {
    uint64_t roomy = (uint64_t)gx_bucket_high((int64_t)storage->bytes);
    GX_TRY(
        reserve_block(storage, device, roomy <= gx_device_span_limit(device) ? roomy : 0, error));
    GX_TRY(
        gx_device_copy_span(device, storage->blocks[device->index], from, storage->bytes, error));
    note_on_device(storage, device);
    return GX_OK;
}

gx_status gx_storage_import(gx_tensor_storage *storage, gx_device_context *device,
                            const gx_tensor *tensor, bool must_copy, gx_error *error) {
    GX_TRY(reshape_like(storage, tensor, error));
    if (storage->bytes == 0)
        return gx_storage_place_on_device(storage, device, 0, error);
    storage->import_device = device;
    GX_TRY(device->backend->import(device->handle, tensor->data, storage->bytes,
                                   &storage->import.block, error));
    storage->import.size = storage->bytes;
    bool is_aligned = device->info->has_handles || (uintptr_t)tensor->data % GX_WIDEST_ACCESS == 0;
    if (must_copy || !is_aligned)
        return copy_on_device(storage, device, storage->import, error);
    storage->copies[device->index] = (gx_device_copy){storage->import, tensor->data};
    return GX_OK;
}

typedef struct assignment {
    gx_tensor_storage *storage;
    const gx_tensor *tensor;
} assignment;

static gx_status clone_into_arena(void *context, gx_error *error) {
    (void)error;
    const assignment *assigned = context;
    gx_tensor_storage *storage = assigned->storage;
    storage->tensor.data = gx_tensor_clone(&storage->arena, assigned->tensor).data;
    storage->is_on_host = true;
    return GX_OK;
}

gx_status gx_storage_assign(gx_tensor_storage *storage, const gx_tensor *tensor, gx_error *error) {
    GX_TRY(reshape_like(storage, tensor, error));
    if (!gx_dtype_is_flat(tensor->type)) {
        gx_arena_reset(&storage->arena);
        assignment assigned = {storage, tensor};
        return gx_arena_guard(&storage->arena, clone_into_arena, &assigned, error);
    }
    GX_TRY(gx_storage_place_on_host(storage, error));
    if (storage->bytes > 0)
        memmove(storage->buffer, tensor->data, storage->bytes);
    return GX_OK;
}

gx_status gx_storage_copy(gx_tensor_storage *storage, gx_tensor_storage *from, gx_error *error) {
    gx_device_context *device = device_of(from);
    if (!device) {
        GX_TRY(gx_storage_to_host(from, error));
        return gx_storage_assign(storage, &from->tensor, error);
    }
    GX_TRY(reshape_like(storage, &from->tensor, error));
    return copy_on_device(storage, device, from->copies[device->index].span, error);
}

gx_status gx_frame_reserve(gx_frame *frame, size_t count, gx_error *error) {
    if (frame->storages && count <= frame->count)
        return GX_OK;
    const gx_allocator *allocator = frame->devices->allocator;
    gx_tensor_storage **storages =
        (gx_tensor_storage **)gx_allocate(allocator, count, sizeof *storages);
    if (!storages)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    for (size_t slot = 0; frame->storages && slot < frame->count; slot++)
        storages[slot] = frame->storages[slot];
    gx_release(allocator, (void *)frame->storages);
    frame->storages = storages;
    for (; frame->count < count; frame->count++)
        if (frame->count >= frame->input_count)
            GX_TRY(gx_storage_ensure(frame->devices, &storages[frame->count], error));
    return GX_OK;
}

void gx_frame_clear(gx_frame *frame) {
    for (size_t slot = frame->input_count; slot < frame->count; slot++)
        gx_storage_free(frame->storages[slot]);
    if (frame->storages)
        gx_release(frame->devices->allocator, (void *)frame->storages);
    frame->storages = NULL;
    frame->count = 0;
}
