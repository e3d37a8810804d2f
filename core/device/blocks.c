#include "core/device/blocks.h"

#include "base/checked.h"
#include "core/device/context.h"

#include <inttypes.h>

uint64_t gx_device_span_limit(const gx_device_context *device) {
    /* Far above any real memory, and low enough that sums of a few cannot overflow. */
    const uint64_t ceiling = UINT64_C(1) << 48;
    uint64_t limit = device->info->block_limit < ceiling ? device->info->block_limit : ceiling;
    return limit - limit % device->info->alignment;
}

uint64_t gx_device_room(const gx_device_context *device, uint64_t bytes) {
    uint64_t room = gx_round_up(bytes + GX_WIDEST_ACCESS, device->info->alignment);
    uint64_t limit = gx_device_span_limit(device);
    return room < limit ? room : limit;
}

void gx_device_free_import(gx_device_context *device, gx_span *whole) {
    if (!whole->block)
        return;
    gx_device_discard_using(device, whole->block);
    device->backend->free(device->handle, whole->block);
    *whole = (gx_span){0};
}

void gx_device_free(gx_device_context *device, gx_span *whole) {
    if (whole->block)
        device->blocks.held_bytes -= gx_device_room(device, whole->size);
    gx_device_free_import(device, whole);
}

uint64_t gx_device_held_bytes(const gx_device_context *device) {
    return device->blocks.held_bytes + (device->weight_cache ? device->weight_cache->bytes : 0);
}

/* With no limit set. A GPU needs no such check: its driver refuses what it cannot give. */
static gx_status check_host_room(gx_device_context *device, uint64_t held, uint64_t bytes,
                                 gx_error *error) {
    uint64_t room = 0;
    if (device->set->memory_limit ||
        gx_headroom_allows(&device->blocks.headroom, held, bytes, &room))
        return GX_OK;
    return gx_fail(error, GX_NO_MEMORY,
                   "%s needs %" PRIu64 " more bytes, and the machine can give %" PRIu64,
                   device->backend->name, bytes, room);
}

gx_status gx_device_alloc(gx_device_context *device, uint64_t bytes, gx_block **out,
                          gx_error *error) {
    uint64_t limit = device->set->memory_limit;
    uint64_t held = gx_device_held_bytes(device);
    if (limit && held + bytes > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " and needs %" PRIu64 " more",
                       limit, device->backend->name, held, bytes);
    if (device->info->is_host || device->info->is_software)
        GX_TRY(check_host_room(device, held, bytes, error));
    GX_TRY(device->backend->alloc(device->handle, bytes, out, error));
    device->set->statistics->device_allocations++;
    if (device->set->statistics->most_device_bytes < held + bytes)
        device->set->statistics->most_device_bytes = held + bytes;
    return GX_OK;
}

gx_status gx_device_reserve(gx_device_context *device, gx_span *whole, uint64_t bytes,
                            gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    if (bytes > gx_device_span_limit(device))
        return gx_fail(error, GX_NO_MEMORY,
                       "a tensor of %" PRIu64 " bytes is above the limit of %" PRIu64 " on %s",
                       bytes, gx_device_span_limit(device), device->backend->name);
    gx_device_free(device, whole);
    gx_block *block = NULL;
    /* The padding is left out, so that it stays beyond whatever the span is later asked to hold. */
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    GX_TRY(gx_device_alloc(device, gx_device_room(device, size), &block, error));
    device->blocks.held_bytes += gx_device_room(device, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

void gx_device_free_pinned(gx_device_context *device, gx_span *whole) {
    if (whole->block)
        device->blocks.pinned_bytes -= gx_device_room(device, whole->size);
    gx_device_free_import(device, whole);
}

gx_status gx_device_reserve_pinned(gx_device_context *device, gx_span *whole, uint64_t bytes,
                                   gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    gx_device_free_pinned(device, whole);
    uint64_t limit = device->set->memory_limit;
    if (limit == 0 || limit > gx_device_span_limit(device))
        limit = gx_device_span_limit(device);
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    if (bytes > limit || device->blocks.pinned_bytes + gx_device_room(device, size) > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " in pinned host memory and needs %" PRIu64 " more",
                       limit, device->backend->name, device->blocks.pinned_bytes, bytes);
    GX_TRY(check_host_room(device, device->blocks.pinned_bytes, bytes, error));
    gx_block *block = NULL;
    GX_TRY(
        device->backend->alloc_pinned(device->handle, gx_device_room(device, size), &block, error));
    device->set->statistics->device_allocations++;
    device->blocks.pinned_bytes += gx_device_room(device, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

gx_status gx_device_reserve_working(gx_device_context *device, uint64_t bytes, gx_error *error) {
    uint64_t limit = gx_device_span_limit(device);
    if (bytes / limit >= GX_MAX_WORKING_BLOCKS)
        return gx_fail(error, GX_NO_MEMORY, "%" PRIu64 " bytes of temporaries do not fit on %s",
                       bytes, device->backend->name);
    for (size_t index = 0; index * limit < bytes; index++) {
        uint64_t rest = bytes - index * limit;
        uint64_t needed = rest < limit ? rest : limit;
        if (device->blocks.working[index].size >= needed)
            continue;
        gx_device_discard_all(device);
        GX_TRY(gx_device_reserve(device, &device->blocks.working[index], needed, error));
    }
    return GX_OK;
}

gx_span gx_device_working_span(const gx_device_context *device, uint64_t offset, uint64_t size) {
    uint64_t limit = gx_device_span_limit(device);
    return (gx_span){device->blocks.working[offset / limit].block, offset % limit, size};
}

void gx_device_trim(gx_device_context *device) {
    gx_device_discard_all(device);
    for (size_t index = 0; index < GX_MAX_WORKING_BLOCKS; index++)
        gx_device_free(device, &device->blocks.working[index]);
    gx_device_free(device, &device->blocks.zeros);
}
