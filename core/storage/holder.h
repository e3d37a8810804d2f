/* A holder has one value at a time, in any of the host's and the devices' memories, and keeps its
 * storage from one value to the next. A frame is the holders that a graph's run uses. */
#ifndef GX_CORE_STORAGE_HOLDER_H
#define GX_CORE_STORAGE_HOLDER_H

#include "core/storage/lane.h"

/* A block in which one axis has room for `capacity`, whatever the value's own length. */
typedef struct gx_spread {
    gx_lane *lane;
    gx_span span;
    size_t axis;
    int64_t capacity;
    bool is_pinned; /* the block is in host memory */
    bool has_value;
} gx_spread;

typedef struct gx_holder {
    gx_tensor tensor; /* `data` is set while `is_on_host` */
    size_t bytes;
    bool is_on_host;
    gx_residence residences[GX_MAX_DEVICES]; /* zeroed where the value is not */
    gx_spread spread;

    gx_lanes *lanes;
    int64_t shape[GX_MAX_RANK];
    void *buffer; /* for flat data on the host */
    size_t buffer_size;
    gx_arena arena; /* for other data on the host */
    gx_span blocks[GX_MAX_DEVICES];
    gx_span import;
    gx_lane *import_lane;
} gx_holder;

/* Sets `*holder` to a new one unless it is set already. */
gx_status gx_holder_ensure(gx_lanes *lanes, gx_holder **holder, gx_error *error);
void gx_holder_free(gx_holder *holder);

/* Frees all of its storage, and so its value. */
void gx_holder_empty(gx_holder *holder);

/* Frees what it has on a lane. If the value was only there, it then has none. */
void gx_holder_leave_lane(gx_holder *holder, gx_lane *lane);
bool gx_holder_has_value(const gx_holder *holder);

/* Begins a new value, which is nowhere yet. */
gx_status gx_holder_reshape(gx_holder *holder, gx_dtype type, size_t rank, const int64_t *shape,
                            gx_error *error);

/* Give a new, flat value the memory that it is about to be written to. A block gets room for at
 * least `capacity` bytes. */
gx_status gx_holder_place_on_host(gx_holder *holder, gx_error *error);
gx_status gx_holder_place_on_lane(gx_holder *holder, gx_lane *lane, uint64_t capacity,
                                  gx_error *error);

/* Copy the value there unless it is there already. */
gx_status gx_holder_to_host(gx_holder *holder, gx_error *error);
gx_status gx_holder_to_lane(gx_holder *holder, gx_lane *lane, uint64_t capacity, gx_error *error);

/* Makes the value a host tensor's, sharing its data. */
gx_status gx_holder_borrow(gx_holder *holder, const gx_tensor *tensor, gx_error *error);

/* The same for a tensor in the memory of `lane`, which is copied if it is not aligned or
 * `must_copy` is set. */
gx_status gx_holder_import(gx_holder *holder, gx_lane *lane, const gx_tensor *tensor,
                           bool must_copy, gx_error *error);

/* Makes the value a copy of a host tensor, or of another holder's value on the same device. */
gx_status gx_holder_assign(gx_holder *holder, const gx_tensor *tensor, gx_error *error);
gx_status gx_holder_copy(gx_holder *holder, gx_holder *from, gx_error *error);

/* ---- spread.c; only for types of whole bytes ---- */

/* The least capacity for so many rows that a lane can work with. */
int64_t gx_spread_capacity(const gx_lane *lane, size_t row_bytes, int64_t rows_wanted);

/* Gives the holder a spread like `wanted`, which has no span, with the value of `from`. That may be
 * the holder itself. */
gx_status gx_holder_spread(gx_holder *holder, gx_holder *from, gx_spread wanted, gx_error *error);
void gx_holder_free_spread(gx_holder *holder);

/* Makes the value as many rows of its spread. */
void gx_holder_set_length(gx_holder *holder, int64_t length);

/* Shortens an axis of a value that the holder owns. */
gx_status gx_holder_truncate(gx_holder *holder, size_t axis, int64_t length, gx_error *error);

/* Reads the spread's value into the holder's buffer. */
gx_status gx_holder_gather(gx_holder *holder, gx_error *error);

/* ---- Frames ---- */

/* Holders by slot. The first `input_count` are lent by the caller; NULL there means the default. */
typedef struct gx_frame {
    gx_lanes *lanes;
    size_t input_count;
    size_t count;
    gx_holder **holders;
} gx_frame;

/* Grows the frame to at least `count` slots. */
gx_status gx_frame_reserve(gx_frame *frame, size_t count, gx_error *error);

/* Frees all that the frame owns; it can be used again. */
void gx_frame_clear(gx_frame *frame);

#endif
