/* Times each launch where it runs: inside its stage's recording, after the launches before it, and
 * overlapping them. A launch costs what it adds to a recording that ends just before it. */
#include "core/executor.h"

#include "base/system.h"

#include <math.h>

enum {
    REPLAYS_A_ROUND = 8,
    MOST_ROUNDS = 8,
    ENOUGH_MS = 50
};

typedef struct timing {
    gx_executor *executor;
    const gx_stage *stage;
} timing;

static gx_status time_round(gx_lane *lane, gx_recording *recording, double *ms, gx_error *error) {
    gx_fault fault;
    double started = gx_now_ms();
    for (int replay = 0; replay < REPLAYS_A_ROUND; replay++)
        GX_TRY(lane->backend->replay(lane->device, recording, error));
    GX_TRY(gx_lane_wait(lane, &fault, error));
    *ms = (gx_now_ms() - started) / REPLAYS_A_ROUND;
    return GX_OK;
}

static gx_status time_launches(gx_lane *lane, const gx_launch *launches, size_t count,
                               double *least_ms, gx_error *error) {
    gx_recording *recording = NULL;
    GX_TRY(lane->backend->capture(lane->device, launches, count, &recording, error));
    gx_status status = GX_OK;
    double deadline = gx_now_ms() + ENOUGH_MS;
    *least_ms = INFINITY;
    for (int round = 0; round < MOST_ROUNDS && status == GX_OK; round++) {
        double ms = 0;
        status = time_round(lane, recording, &ms, error);
        *least_ms = fmin(*least_ms, ms);
        if (gx_now_ms() > deadline)
            break;
    }
    lane->backend->discard(lane->device, recording);
    return status;
}

static gx_status time_each_launch(void *context, gx_error *error) {
    gx_executor *executor = ((const timing *)context)->executor;
    const gx_stage *stage = ((const timing *)context)->stage;
    size_t first = stage->schedule.setup_count;
    double before_ms = 0;
    for (size_t count = 1; count <= gx_stage_launch_count(stage); count++) {
        double ms = 0;
        GX_TRY(time_launches(stage->lane, &stage->launches[first], count, &ms, error));
        double *microseconds = GX_NEW(&executor->arena, double);
        *microseconds = (ms - before_ms) * 1e3;
        gx_table_put_by_address(&executor->launch_times, &executor->arena,
                                &stage->schedule.kernels[first + count - 1], microseconds);
        before_ms = ms;
    }
    return GX_OK;
}

/* On the host nothing overlaps, so each launch has a clock reading of its own. */
static gx_status clock_each_launch(void *context, gx_error *error) {
    gx_executor *executor = ((const timing *)context)->executor;
    const gx_stage *stage = ((const timing *)context)->stage;
    size_t first = stage->schedule.setup_count;
    size_t count = gx_stage_launch_count(stage);
    double *least = GX_NEW_ARRAY(&executor->arena, double, count);
    for (int round = 0; round < MOST_ROUNDS; round++) {
        for (size_t i = 0; i < count; i++) {
            double started = gx_now_ms();
            GX_TRY(stage->lane->backend->launch(stage->lane->device, &stage->launches[first + i], 1,
                                                error));
            least[i] = fmin(round == 0 ? INFINITY : least[i], (gx_now_ms() - started) * 1e3);
        }
    }
    for (size_t i = 0; i < count; i++)
        gx_table_put_by_address(&executor->launch_times, &executor->arena,
                                &stage->schedule.kernels[first + i], &least[i]);
    return GX_OK;
}

gx_status gx_stage_profile(gx_executor *executor, const gx_stage *stage, gx_error *error) {
    if (gx_launch_microseconds(executor, &stage->schedule.kernels[stage->schedule.setup_count]))
        return GX_OK; /* a loop's body comes here at each turn */
    timing context = {executor, stage};
    gx_guarded measure = stage->lane->info->is_host ? clock_each_launch : time_each_launch;
    return gx_arena_guard(&executor->arena, measure, &context, error);
}

const double *gx_launch_microseconds(const gx_executor *executor, const gx_kernel *kernel) {
    return gx_table_get_by_address(&executor->launch_times, kernel);
}

gx_status gx_executor_profile(gx_executor *executor, gx_error *error) {
    executor->launch_times = (gx_table){0};
    executor->is_profiling = true;
    gx_status status = gx_executor_run(executor, error);
    executor->is_profiling = false;
    return status;
}
