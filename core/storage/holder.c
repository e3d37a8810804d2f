#include "core/storage/holder.h"

#include <string.h>

gx_status gx_holder_ensure(gx_lanes *lanes, gx_holder **holder, gx_error *error) {
    if (*holder)
        return GX_OK;
    gx_holder *made = gx_allocate(lanes->allocator, 1, sizeof *made);
    if (!made)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    made->lanes = lanes;
    made->tensor.shape = made->shape;
    gx_arena_init(&made->arena, lanes->allocator);
    *holder = made;
    return GX_OK;
}

void gx_holder_leave_lane(gx_holder *holder, gx_lane *lane) {
    gx_lane_free(lane, &holder->blocks[lane->index]);
    if (holder->import_lane == lane)
        gx_lane_let_go(lane, &holder->import);
    if (holder->spread.lane == lane)
        gx_holder_free_spread(holder);
    holder->residences[lane->index] = (gx_residence){0};
}

void gx_holder_empty(gx_holder *holder) {
    gx_lanes *lanes = holder->lanes;
    for (size_t index = 0; index < lanes->count; index++)
        gx_holder_leave_lane(holder, &lanes->items[index]);
    gx_arena_free(&holder->arena);
    gx_release(lanes->allocator, holder->buffer);
    holder->buffer = NULL;
    holder->tensor.data = NULL;
    holder->is_on_host = false;
}

void gx_holder_free(gx_holder *holder) {
    if (!holder)
        return;
    gx_holder_empty(holder);
    gx_release(holder->lanes->allocator, holder);
}

static bool has_shape(const gx_holder *holder, gx_dtype type, size_t rank, const int64_t *shape) {
    if (holder->tensor.type != type || holder->tensor.rank != rank)
        return false;
    for (size_t axis = 0; axis < rank; axis++)
        if (holder->shape[axis] != shape[axis])
            return false;
    return true;
}

gx_status gx_holder_reshape(gx_holder *holder, gx_dtype type, size_t rank, const int64_t *shape,
                            gx_error *error) {
    if (!has_shape(holder, type, rank, shape)) {
        size_t bytes = 0;
        GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, error));
        holder->bytes = bytes;
        holder->tensor.type = type;
        holder->tensor.rank = rank;
        for (size_t axis = 0; axis < rank; axis++)
            holder->shape[axis] = shape[axis];
    }
    holder->tensor.data = NULL;
    holder->is_on_host = false;
    holder->spread.has_value = false;
    memset(holder->residences, 0, sizeof holder->residences);
    return GX_OK;
}

gx_status gx_holder_place_on_host(gx_holder *holder, gx_error *error) {
    if (!holder->buffer || holder->buffer_size < holder->bytes) {
        const gx_allocator *allocator = holder->lanes->allocator;
        gx_release(allocator, holder->buffer);
        holder->buffer_size = (size_t)gx_bucket_high((int64_t)holder->bytes);
        holder->buffer = gx_allocate(allocator, holder->buffer_size, 1);
        if (!holder->buffer)
            return gx_fail(error, GX_NO_MEMORY, "out of host memory for a tensor of %zu bytes",
                           holder->bytes);
    }
    holder->tensor.data = holder->buffer;
    holder->is_on_host = true;
    return GX_OK;
}

static gx_status reserve_block(gx_holder *holder, gx_lane *lane, uint64_t capacity,
                               gx_error *error) {
    uint64_t bytes = capacity > holder->bytes ? capacity : holder->bytes;
    return gx_lane_reserve(lane, &holder->blocks[lane->index], bytes, error);
}

static void mark_on_lane(gx_holder *holder, const gx_lane *lane) {
    holder->residences[lane->index] = (gx_residence){holder->blocks[lane->index], NULL};
}

gx_status gx_holder_place_on_lane(gx_holder *holder, gx_lane *lane, uint64_t capacity,
                                  gx_error *error) {
    GX_TRY(reserve_block(holder, lane, capacity, error));
    mark_on_lane(holder, lane);
    return GX_OK;
}

/* The first lane that has the value, or NULL. */
static gx_lane *lane_of(const gx_holder *holder) {
    for (size_t index = 0; index < holder->lanes->count; index++)
        if (holder->residences[index].span.block)
            return &holder->lanes->items[index];
    return NULL;
}

bool gx_holder_has_value(const gx_holder *holder) {
    return holder->is_on_host || holder->spread.has_value || lane_of(holder);
}

gx_status gx_holder_to_host(gx_holder *holder, gx_error *error) {
    if (holder->is_on_host)
        return GX_OK;
    gx_lane *lane = lane_of(holder);
    if (!gx_holder_has_value(holder))
        return gx_fail(error, GX_INTERNAL, "a value is read before it is computed");
    GX_TRY(gx_holder_place_on_host(holder, error));
    gx_status status = lane ? gx_lane_download(lane, holder->residences[lane->index].span,
                                               holder->buffer, holder->bytes, error)
                            : gx_holder_gather(holder, error);
    holder->is_on_host = status == GX_OK;
    return status;
}

gx_status gx_holder_to_lane(gx_holder *holder, gx_lane *lane, uint64_t capacity, gx_error *error) {
    if (holder->residences[lane->index].span.block)
        return GX_OK;
    GX_TRY(gx_holder_to_host(holder, error));
    GX_TRY(reserve_block(holder, lane, capacity, error));
    GX_TRY(gx_lane_upload(lane, holder->blocks[lane->index], holder->tensor.data, holder->bytes,
                          error));
    mark_on_lane(holder, lane);
    return GX_OK;
}

static gx_status reshape_like(gx_holder *holder, const gx_tensor *tensor, gx_error *error) {
    return gx_holder_reshape(holder, tensor->type, tensor->rank, tensor->shape, error);
}

gx_status gx_holder_borrow(gx_holder *holder, const gx_tensor *tensor, gx_error *error) {
    GX_TRY(reshape_like(holder, tensor, error));
    holder->tensor.data = tensor->data;
    holder->is_on_host = true;
    return GX_OK;
}

static gx_status copy_on_lane(gx_holder *holder, gx_lane *lane, gx_span from, gx_error *error) {
    uint64_t roomy = (uint64_t)gx_bucket_high((int64_t)holder->bytes);
    GX_TRY(reserve_block(holder, lane, roomy <= gx_lane_span_limit(lane) ? roomy : 0, error));
    GX_TRY(gx_lane_copy(lane, holder->blocks[lane->index], from, holder->bytes, error));
    mark_on_lane(holder, lane);
    return GX_OK;
}

gx_status gx_holder_import(gx_holder *holder, gx_lane *lane, const gx_tensor *tensor,
                           bool must_copy, gx_error *error) {
    GX_TRY(reshape_like(holder, tensor, error));
    if (holder->bytes == 0)
        return gx_holder_place_on_lane(holder, lane, 0, error);
    holder->import_lane = lane;
    GX_TRY(lane->backend->import(lane->device, tensor->data, holder->bytes, &holder->import.block,
                                 error));
    holder->import.size = holder->bytes;
    bool is_aligned =
        tensor->memory == GX_MEMORY_WEBGPU || (uintptr_t)tensor->data % GX_WIDEST_ACCESS == 0;
    if (must_copy || !is_aligned)
        return copy_on_lane(holder, lane, holder->import, error);
    holder->residences[lane->index] = (gx_residence){holder->import, tensor->data};
    return GX_OK;
}

typedef struct assignment {
    gx_holder *holder;
    const gx_tensor *tensor;
} assignment;

static gx_status clone_into_arena(void *context, gx_error *error) {
    (void)error;
    const assignment *assigned = context;
    gx_holder *holder = assigned->holder;
    holder->tensor.data = gx_tensor_clone(&holder->arena, assigned->tensor).data;
    holder->is_on_host = true;
    return GX_OK;
}

gx_status gx_holder_assign(gx_holder *holder, const gx_tensor *tensor, gx_error *error) {
    GX_TRY(reshape_like(holder, tensor, error));
    if (!gx_dtype_is_flat(tensor->type)) {
        gx_arena_reset(&holder->arena);
        assignment assigned = {holder, tensor};
        return gx_arena_guard(&holder->arena, clone_into_arena, &assigned, error);
    }
    GX_TRY(gx_holder_place_on_host(holder, error));
    if (holder->bytes > 0)
        memmove(holder->buffer, tensor->data, holder->bytes);
    return GX_OK;
}

gx_status gx_holder_copy(gx_holder *holder, gx_holder *from, gx_error *error) {
    gx_lane *lane = lane_of(from);
    if (!lane) {
        GX_TRY(gx_holder_to_host(from, error));
        return gx_holder_assign(holder, &from->tensor, error);
    }
    GX_TRY(reshape_like(holder, &from->tensor, error));
    return copy_on_lane(holder, lane, from->residences[lane->index].span, error);
}

gx_status gx_frame_reserve(gx_frame *frame, size_t count, gx_error *error) {
    if (frame->holders && count <= frame->count)
        return GX_OK;
    const gx_allocator *allocator = frame->lanes->allocator;
    gx_holder **holders = (gx_holder **)gx_allocate(allocator, count, sizeof *holders);
    if (!holders)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    for (size_t slot = 0; frame->holders && slot < frame->count; slot++)
        holders[slot] = frame->holders[slot];
    gx_release(allocator, (void *)frame->holders);
    frame->holders = holders;
    for (; frame->count < count; frame->count++)
        if (frame->count >= frame->input_count)
            GX_TRY(gx_holder_ensure(frame->lanes, &holders[frame->count], error));
    return GX_OK;
}

void gx_frame_clear(gx_frame *frame) {
    for (size_t slot = frame->input_count; slot < frame->count; slot++)
        gx_holder_free(frame->holders[slot]);
    if (frame->holders)
        gx_release(frame->lanes->allocator, (void *)frame->holders);
    frame->holders = NULL;
    frame->count = 0;
}
