/* The recordings of a device: bounded in number, and discarded before anything that they use. */
#include "core/device/context.h"

static void discard_at(gx_device_context *device, size_t position) {
    gx_replay *replay = device->recorded[position];
    device->backend->discard(device->handle, replay->recording);
    replay->recording = NULL;
    device->recorded[position] = device->recorded[--device->recorded_count];
}

static void discard_oldest(gx_device_context *device) {
    size_t oldest = 0;
    for (size_t position = 1; position < device->recorded_count; position++)
        if (device->recorded[position]->last_use < device->recorded[oldest]->last_use)
            oldest = position;
    discard_at(device, oldest);
}

gx_status gx_device_record(gx_device_context *device, gx_replay *replay, const gx_launch *launches,
                           size_t count, gx_error *error) {
    if (device->recorded_count == GX_MAX_RECORDINGS)
        discard_oldest(device);
    gx_recording *recording = NULL;
    GX_TRY(device->backend->capture(device->handle, launches, count, &recording, error));
    replay->recording = recording;
    device->recorded[device->recorded_count++] = replay;
    device->statistics->recordings_made++;
    return GX_OK;
}

void gx_device_discard(gx_device_context *device, gx_replay *replay) {
    for (size_t position = device->recorded_count; replay->recording && position-- > 0;)
        if (device->recorded[position] == replay)
            discard_at(device, position);
}

void gx_device_discard_owned(gx_device_context *device, const void *owner) {
    for (size_t position = device->recorded_count; position-- > 0;)
        if (device->recorded[position]->owner == owner)
            discard_at(device, position);
}

static bool uses_block(const gx_replay *replay, const gx_block *block) {
    for (size_t index = 0; index < replay->copy_count; index++)
        if (replay->copies[index].span.block == block)
            return true;
    return false;
}

void gx_device_discard_using(gx_device_context *device, const gx_block *block) {
    for (size_t position = device->recorded_count; position-- > 0;)
        if (uses_block(device->recorded[position], block))
            discard_at(device, position);
}

void gx_device_discard_all(gx_device_context *device) {
    while (device->recorded_count > 0)
        discard_at(device, device->recorded_count - 1);
}
