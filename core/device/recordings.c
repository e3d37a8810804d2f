#include "core/device/recordings.h"

#include "core/device/context.h"

static void discard_at(gx_device_context *device, size_t position) {
    gx_replay *replay = device->recordings.items[position];
    device->backend->discard(device->handle, replay->recording);
    replay->recording = NULL;
    device->recordings.items[position] = device->recordings.items[--device->recordings.count];
}

static void discard_oldest(gx_device_context *device) {
    size_t oldest = 0;
    for (size_t position = 1; position < device->recordings.count; position++)
        if (device->recordings.items[position]->last_use <
            device->recordings.items[oldest]->last_use)
            oldest = position;
    discard_at(device, oldest);
}

gx_status gx_device_record(gx_device_context *device, gx_replay *replay, const gx_launch *launches,
                           size_t count, gx_error *error) {
    if (device->recordings.count == GX_MAX_RECORDINGS)
        discard_oldest(device);
    gx_recording *recording = NULL;
    GX_TRY(device->backend->capture(device->handle, launches, count, &recording, error));
    replay->recording = recording;
    device->recordings.items[device->recordings.count++] = replay;
    device->set->statistics->recordings_made++;
    return GX_OK;
}

void gx_device_discard(gx_device_context *device, gx_replay *replay) {
    for (size_t position = device->recordings.count; replay->recording && position-- > 0;)
        if (device->recordings.items[position] == replay)
            discard_at(device, position);
}

void gx_device_discard_owned(gx_device_context *device, const void *owner) {
    for (size_t position = device->recordings.count; position-- > 0;)
        if (device->recordings.items[position]->owner == owner)
            discard_at(device, position);
}

static bool uses_block(const gx_replay *replay, const gx_block *block) {
    for (size_t index = 0; index < replay->copy_count; index++)
        if (replay->copies[index].span.block == block)
            return true;
    return false;
}

void gx_device_discard_using(gx_device_context *device, const gx_block *block) {
    for (size_t position = device->recordings.count; position-- > 0;)
        if (uses_block(device->recordings.items[position], block))
            discard_at(device, position);
}

void gx_device_discard_all(gx_device_context *device) {
    while (device->recordings.count > 0)
        discard_at(device, device->recordings.count - 1);
}
