/* A tensor storage has one value at a time, in any of the host's and the devices' memories, and
 * keeps its memory from one value to the next. A frame is the storages that a graph's run uses. */
#ifndef GX_CORE_DEVICE_TENSOR_STORAGE_H
#define GX_CORE_DEVICE_TENSOR_STORAGE_H

#include "core/device/context.h"

/* A block in which one axis has room for `capacity`, whatever the value's own length. */
typedef struct gx_growable_buffer {
    gx_device_context *device;
    gx_span span;
    size_t axis;
    int64_t capacity;
    bool is_pinned; /* the block is in host memory */
    bool has_value;
} gx_growable_buffer;

typedef struct gx_tensor_storage {
    gx_tensor tensor; /* `data` is set while `is_on_host` */
    size_t bytes;
    bool is_on_host;
    gx_device_copy copies[GX_MAX_DEVICES]; /* zeroed where the value is not */
    gx_growable_buffer growable;

    gx_device_set *devices;
    int64_t shape[GX_MAX_RANK];
    void *buffer; /* for flat data on the host */
    size_t buffer_size;
    gx_arena arena; /* for other data on the host */
    gx_span blocks[GX_MAX_DEVICES];
    gx_span import;
    gx_device_context *import_device;
} gx_tensor_storage;

/* Sets `*storage` to a new one unless it is set already. */
gx_status gx_storage_ensure(gx_device_set *devices, gx_tensor_storage **storage, gx_error *error);
void gx_storage_free(gx_tensor_storage *storage);

/* Frees all of its memory, and so its value. */
void gx_storage_empty(gx_tensor_storage *storage);

/* Frees what it has on a device. If the value was only there, it then has none. */
void gx_storage_leave_device(gx_tensor_storage *storage, gx_device_context *device);
bool gx_storage_has_value(const gx_tensor_storage *storage);

/* Begins a new value, which is nowhere yet. */
gx_status gx_storage_reshape(gx_tensor_storage *storage, gx_dtype type, size_t rank,
                             const int64_t *shape, gx_error *error);

/* Give a new, flat value the memory that it is about to be written to. A block gets room for at
 * least `capacity` bytes. */
gx_status gx_storage_place_on_host(gx_tensor_storage *storage, gx_error *error);
gx_status gx_storage_place_on_device(gx_tensor_storage *storage, gx_device_context *device,
                                     uint64_t capacity, gx_error *error);

/* Copy the value there unless it is there already. */
gx_status gx_storage_to_host(gx_tensor_storage *storage, gx_error *error);
gx_status gx_storage_to_device(gx_tensor_storage *storage, gx_device_context *device,
                               uint64_t capacity, gx_error *error);

/* Makes the value a host tensor's, sharing its data. */
gx_status gx_storage_borrow(gx_tensor_storage *storage, const gx_tensor *tensor, gx_error *error);

/* The same for a tensor in the memory of `device`, which is copied if it is not aligned or
 * `must_copy` is set. */
gx_status gx_storage_import(gx_tensor_storage *storage, gx_device_context *device,
                            const gx_tensor *tensor, bool must_copy, gx_error *error);

/* Makes the value a copy of a host tensor, or of another storage's value on the same device. */
gx_status gx_storage_assign(gx_tensor_storage *storage, const gx_tensor *tensor, gx_error *error);
gx_status gx_storage_copy(gx_tensor_storage *storage, gx_tensor_storage *from, gx_error *error);

/* ---- growable_buffer.c; only for types of whole bytes ---- */

/* The least capacity for so many rows that a device can work with. */
int64_t gx_growable_capacity(const gx_device_context *device, size_t row_bytes,
                             int64_t rows_wanted);

/* Gives the storage a growable buffer like `wanted`, which has no span, with the value of `from`.
 * That may be the storage itself. */
gx_status gx_storage_make_growable(gx_tensor_storage *storage, gx_tensor_storage *from,
                                   gx_growable_buffer wanted, gx_error *error);
void gx_storage_free_growable(gx_tensor_storage *storage);

/* Makes the value as many rows of its growable buffer. */
void gx_storage_set_length(gx_tensor_storage *storage, int64_t length);

/* Shortens an axis of a value that the storage owns. */
gx_status gx_storage_truncate(gx_tensor_storage *storage, size_t axis, int64_t length,
                              gx_error *error);

/* Reads the growable buffer's value into the storage's buffer. */
gx_status gx_storage_gather(gx_tensor_storage *storage, gx_error *error);

/* ---- Frames ---- */

/* Storages by slot. The first `input_count` are the caller's; NULL there means the default. */
typedef struct gx_frame {
    gx_device_set *devices;
    size_t input_count;
    size_t count;
    gx_tensor_storage **storages;
} gx_frame;

/* Grows the frame to at least `count` slots. */
gx_status gx_frame_reserve(gx_frame *frame, size_t count, gx_error *error);

/* Frees all that the frame owns; it can be used again. */
void gx_frame_clear(gx_frame *frame);

#endif
