/* The recordings of a lane: bounded in number, and discarded before anything that they use. */
#include "core/storage/lane.h"

static void discard_at(gx_lane *lane, size_t position) {
    gx_replay *replay = lane->recorded[position];
    lane->backend->discard(lane->device, replay->recording);
    replay->recording = NULL;
    lane->recorded[position] = lane->recorded[--lane->recorded_count];
}

static void discard_oldest(gx_lane *lane) {
    size_t oldest = 0;
    for (size_t position = 1; position < lane->recorded_count; position++)
        if (lane->recorded[position]->last_use < lane->recorded[oldest]->last_use)
            oldest = position;
    discard_at(lane, oldest);
}

gx_status gx_lane_record(gx_lane *lane, gx_replay *replay, const gx_launch *launches, size_t count,
                         gx_error *error) {
    if (lane->recorded_count == GX_MAX_RECORDINGS)
        discard_oldest(lane);
    gx_recording *recording = NULL;
    GX_TRY(lane->backend->capture(lane->device, launches, count, &recording, error));
    replay->recording = recording;
    lane->recorded[lane->recorded_count++] = replay;
    lane->statistics->recordings_made++;
    return GX_OK;
}

void gx_lane_discard(gx_lane *lane, gx_replay *replay) {
    for (size_t position = lane->recorded_count; replay->recording && position-- > 0;)
        if (lane->recorded[position] == replay)
            discard_at(lane, position);
}

void gx_lane_discard_owned(gx_lane *lane, const void *owner) {
    for (size_t position = lane->recorded_count; position-- > 0;)
        if (lane->recorded[position]->owner == owner)
            discard_at(lane, position);
}

static bool uses_block(const gx_replay *replay, const gx_block *block) {
    for (size_t index = 0; index < replay->residence_count; index++)
        if (replay->residences[index].span.block == block)
            return true;
    return false;
}

void gx_lane_discard_using(gx_lane *lane, const gx_block *block) {
    for (size_t position = lane->recorded_count; position-- > 0;)
        if (uses_block(lane->recorded[position], block))
            discard_at(lane, position);
}

void gx_lane_discard_all(gx_lane *lane) {
    while (lane->recorded_count > 0)
        discard_at(lane, lane->recorded_count - 1);
}
