/* Values that are spread along one axis of a block, so that they can grow there in place. Seen
 * from that axis, a tensor is `runs` stretches of memory, each of rows of `row_bytes`. */
#include "core/storage/holder.h"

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

gx_status gx_holder_gather(gx_holder *holder, gx_error *error) {
    const gx_spread *spread = &holder->spread;
    rows shape = rows_along(&holder->tensor, spread->axis);
    uint64_t pitch = (uint64_t)spread->capacity * shape.row_bytes;
    for (int64_t run = 0; run < shape.runs && shape.run_bytes > 0; run++)
        GX_TRY(gx_lane_download(spread->lane, run_at(spread->span, run, pitch),
                                (char *)holder->buffer + (size_t)run * shape.run_bytes,
                                shape.run_bytes, error));
    return GX_OK;
}

/* A device copies only from aligned offsets; anything else goes through the host. */
static gx_status copy_runs(gx_holder *from, const gx_spread *to, gx_error *error) {
    gx_lane *lane = to->lane;
    rows shape = rows_along(&from->tensor, to->axis);
    uint64_t pitch = (uint64_t)to->capacity * shape.row_bytes;
    gx_span source = from->residences[lane->index].span;
    uint64_t source_pitch = shape.run_bytes;
    if (from->spread.has_value && from->spread.lane == lane && from->spread.axis == to->axis) {
        source = from->spread.span;
        source_pitch = (uint64_t)from->spread.capacity * shape.row_bytes;
    }
    bool is_direct = source.block && (shape.runs == 1 || source_pitch % lane->info->alignment == 0);
    if (!is_direct)
        GX_TRY(gx_holder_to_host(from, error));
    for (int64_t run = 0; run < shape.runs && shape.run_bytes > 0; run++) {
        gx_span target = run_at(to->span, run, pitch);
        if (is_direct)
            GX_TRY(gx_lane_copy(lane, target, run_at(source, run, source_pitch), shape.run_bytes,
                                error));
        else
            GX_TRY(gx_lane_upload(lane, target,
                                  (const char *)from->tensor.data + (size_t)run * shape.run_bytes,
                                  shape.run_bytes, error));
    }
    return GX_OK;
}

static gx_status fill(gx_spread *spread, gx_holder *from, gx_error *error) {
    int64_t shape[GX_MAX_RANK];
    memcpy(shape, from->shape, sizeof shape);
    shape[spread->axis] = spread->capacity;
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(from->tensor.type, from->tensor.rank, shape, &bytes, error));
    GX_TRY(spread->is_pinned ? gx_lane_reserve_pinned(spread->lane, &spread->span, bytes, error)
                             : gx_lane_reserve(spread->lane, &spread->span, bytes, error));
    GX_TRY(gx_lane_clear(spread->lane, spread->span, error));
    return copy_runs(from, spread, error);
}

static void free_block(gx_spread *spread) {
    if (spread->is_pinned)
        gx_lane_free_pinned(spread->lane, &spread->span);
    else if (spread->lane)
        gx_lane_free(spread->lane, &spread->span);
}

void gx_holder_free_spread(gx_holder *holder) {
    free_block(&holder->spread);
    holder->spread = (gx_spread){0};
}

gx_status gx_holder_spread(gx_holder *holder, gx_holder *from, gx_spread wanted, gx_error *error) {
    gx_spread *old = &holder->spread;
    bool is_source = from == holder && old->has_value;
    bool has_memory = old->lane == wanted.lane && old->is_pinned == wanted.is_pinned;
    if (is_source && has_memory && old->axis == wanted.axis && old->capacity == wanted.capacity)
        return GX_OK;
    if (from != holder)
        GX_TRY(gx_holder_reshape(holder, from->tensor.type, from->tensor.rank, from->shape, error));
    if (!is_source && has_memory) {
        wanted.span = old->span;
        old->span = (gx_span){0};
    }
    gx_status status = fill(&wanted, from, error);
    if (status != GX_OK) {
        free_block(&wanted);
        return status;
    }
    gx_holder_free_spread(holder);
    holder->spread = wanted;
    holder->spread.has_value = true;
    return GX_OK;
}

int64_t gx_spread_capacity(const gx_lane *lane, size_t row_bytes, int64_t rows_wanted) {
    /* Each run must begin at an aligned offset. */
    int64_t granule = 1;
    while ((uint64_t)granule * row_bytes % lane->info->alignment != 0)
        granule *= 2;
    return gx_ceil_div(gx_max(rows_wanted, 2), granule) * granule;
}

void gx_holder_set_length(gx_holder *holder, int64_t length) {
    holder->shape[holder->spread.axis] = length;
    holder->bytes = gx_tensor_bytes(&holder->tensor);
    holder->tensor.data = NULL;
    holder->is_on_host = false;
    memset(holder->residences, 0, sizeof holder->residences);
}

gx_status gx_holder_truncate(gx_holder *holder, size_t axis, int64_t length, gx_error *error) {
    if (holder->spread.has_value && holder->spread.axis == axis) {
        gx_holder_set_length(holder, length);
        return GX_OK;
    }
    if (length > 0)
        GX_TRY(gx_holder_to_host(holder, error));
    rows before = rows_along(&holder->tensor, axis);
    int64_t shape[GX_MAX_RANK];
    memcpy(shape, holder->shape, sizeof shape);
    shape[axis] = length;
    GX_TRY(gx_holder_reshape(holder, holder->tensor.type, holder->tensor.rank, shape, error));
    size_t kept = before.row_bytes * (size_t)length;
    char *bytes = holder->buffer;
    for (int64_t run = 1; run < before.runs && kept > 0; run++)
        memmove(bytes + (size_t)run * kept, bytes + (size_t)run * before.run_bytes, kept);
    return gx_holder_place_on_host(holder, error);
}
