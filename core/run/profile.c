/* Times each launch where it runs: inside its stage's recording, after the launches before it, and
 * overlapping them. A backend that can read its device's clock between launches does so. Elsewhere
 * a launch costs what it adds to a recording that ends just before it. That takes quadratic time,
 * so on the CPU, where nothing overlaps, and in a very long stage, each launch is waited for
 * instead. */
#include "base/os/clock.h"
#include "core/run/host.h"
#include "core/run/inspect.h"

#include <math.h>

enum {
    REPLAYS_A_ROUND = 8,
    MOST_ROUNDS = 8,
    ENOUGH_MS = 10,
    ENOUGH_MS_IN_TURN = 2000,
    MOST_OVERLAPPED_LAUNCHES = 1024,
    COPIED_BYTES = 128 << 20
};

typedef struct timing {
    gx_executor *executor;
    const gx_stage *stage;
    const gx_task *task;
    double microseconds; /* of the task */
} timing;

static void keep_least(gx_executor *executor, const void *step, double microseconds) {
    double *least = gx_table_get_by_address(&executor->launch_times, step);
    if (!least) {
        least = GX_NEW(&executor->arena, double);
        *least = INFINITY;
        gx_table_put_by_address(&executor->launch_times, &executor->arena, step, least);
    }
    *least = fmin(*least, microseconds);
}

static gx_status time_round(gx_device_context *device, gx_recording *recording, double *ms,
                            gx_error *error) {
    gx_fault fault;
    double started = gx_now_ms();
    for (int replay = 0; replay < REPLAYS_A_ROUND; replay++)
        GX_TRY(device->backend->replay(device->handle, recording, error));
    GX_TRY(gx_device_wait(device, &fault, error));
    *ms = (gx_now_ms() - started) / REPLAYS_A_ROUND;
    return GX_OK;
}

static gx_status time_launches(gx_device_context *device, const gx_launch *launches, size_t count,
                               double *least_ms, gx_error *error) {
    gx_recording *recording = NULL;
    GX_TRY(device->backend->capture(device->handle, launches, count, &recording, error));
    gx_status status = GX_OK;
    double deadline = gx_now_ms() + ENOUGH_MS;
    *least_ms = INFINITY;
    for (int round = 0; round < MOST_ROUNDS && status == GX_OK; round++) {
        double ms = 0;
        status = time_round(device, recording, &ms, error);
        *least_ms = fmin(*least_ms, ms);
        if (gx_now_ms() > deadline)
            break;
    }
    device->backend->discard(device->handle, recording);
    return status;
}

static gx_status time_overlapped(void *context, gx_error *error) {
    gx_executor *executor = ((const timing *)context)->executor;
    const gx_stage *stage = ((const timing *)context)->stage;
    size_t first = stage->schedule.setup_count;
    double before_ms = 0;
    for (size_t count = 1; count <= gx_stage_launch_count(stage); count++) {
        double ms = 0;
        GX_TRY(time_launches(stage->device, &stage->binding->launches[first], count, &ms, error));
        keep_least(executor, &stage->schedule.kernels[first + count - 1], (ms - before_ms) * 1e3);
        before_ms = ms;
    }
    return GX_OK;
}

static gx_status time_in_turn(void *context, gx_error *error) {
    gx_executor *executor = ((const timing *)context)->executor;
    const gx_stage *stage = ((const timing *)context)->stage;
    gx_device_context *device = stage->device;
    double deadline = gx_now_ms() + ENOUGH_MS_IN_TURN;
    for (int round = 0; round < 2 || (round < MOST_ROUNDS && gx_now_ms() < deadline); round++) {
        for (size_t index = stage->schedule.setup_count; index < stage->schedule.kernel_count;
             index++) {
            double started = gx_now_ms();
            GX_TRY(device->backend->launch(device->handle, &stage->binding->launches[index], 1,
                                           error));
            GX_TRY(gx_device_wait(device, &(gx_fault){0}, error));
            keep_least(executor, &stage->schedule.kernels[index], (gx_now_ms() - started) * 1e3);
        }
    }
    return GX_OK;
}

static gx_status time_by_clock(void *context, gx_error *error) {
    gx_executor *executor = ((const timing *)context)->executor;
    const gx_stage *stage = ((const timing *)context)->stage;
    size_t first = stage->schedule.setup_count;
    size_t count = gx_stage_launch_count(stage);
    double *microseconds = GX_NEW_ARRAY(&executor->arena, double, count);
    double deadline = gx_now_ms() + ENOUGH_MS_IN_TURN;
    for (int round = 0; round < 2 || (round < MOST_ROUNDS && gx_now_ms() < deadline); round++) {
        GX_TRY(stage->device->backend->time_launches(
            stage->device->handle, &stage->binding->launches[first], count, microseconds, error));
        for (size_t index = 0; index < count; index++)
            keep_least(executor, &stage->schedule.kernels[first + index], microseconds[index]);
    }
    return gx_device_wait(stage->device, &(gx_fault){0}, error);
}

gx_status gx_stage_profile(gx_executor *executor, const gx_stage *stage, gx_error *error) {
    if (gx_step_microseconds(executor, &stage->schedule.kernels[stage->schedule.setup_count]))
        return GX_OK; /* a loop's body comes here at each turn */
    const gx_device_context *device = stage->device;
    timing context = {executor, stage};
    bool can_record = !stage->binding->cannot_record;
    if (can_record && device->info->has_clock)
        return gx_arena_guard(&executor->arena, time_by_clock, &context, error);
    bool is_in_turn = !can_record || device->info->is_host || device->info->is_software ||
                      gx_stage_launch_count(stage) > MOST_OVERLAPPED_LAUNCHES;
    return gx_arena_guard(&executor->arena, is_in_turn ? time_in_turn : time_overlapped, &context,
                          error);
}

static gx_status keep_task_time(void *context, gx_error *error) {
    (void)error;
    const timing *timed = context;
    keep_least(timed->executor, timed->task, timed->microseconds);
    return GX_OK;
}

gx_status gx_task_profile(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                          gx_error *error) {
    double started = gx_now_ms();
    GX_TRY(gx_task_run(call, algebra, task, error));
    if (gx_task_is_control(task))
        return GX_OK; /* its time is that of its body's steps */
    timing timed = {call->executor, .task = task, .microseconds = (gx_now_ms() - started) * 1e3};
    return gx_arena_guard(&call->executor->arena, keep_task_time, &timed, error);
}

const double *gx_step_microseconds(const gx_executor *executor, const void *kernel_or_task) {
    return gx_table_get_by_address(&executor->launch_times, kernel_or_task);
}

gx_status gx_executor_profile(gx_executor *executor, gx_error *error) {
    executor->launch_times = (gx_table){0};
    executor->is_profiling = true;
    gx_status status = gx_executor_run(executor, error);
    executor->is_profiling = false;
    return status;
}

gx_status gx_executor_record_choice(gx_executor *executor, gx_config_choice choice,
                                    gx_error *error) {
    for (size_t index = 0; index < executor->devices.count; index++) {
        const gx_device_context *device = &executor->devices.items[index];
        if (device->backend->record_choice)
            GX_TRY(device->backend->record_choice(device->handle, choice, error));
    }
    return GX_OK;
}

/* Bytes read and written in a second, or 0 if the device has no room to find out. */
static double measure_copying(gx_device_context *device) {
    gx_span to = {0};
    gx_span from = {0};
    double least_ms = INFINITY;
    bool is_sound = gx_device_reserve(device, &to, COPIED_BYTES, NULL) == GX_OK &&
                    gx_device_reserve(device, &from, COPIED_BYTES, NULL) == GX_OK;
    for (int round = 0; is_sound && round < 4; round++) {
        double started = gx_now_ms();
        is_sound = gx_device_copy_span(device, to, from, COPIED_BYTES, NULL) == GX_OK &&
                   gx_device_wait(device, &(gx_fault){0}, NULL) == GX_OK;
        least_ms = fmin(least_ms, gx_now_ms() - started);
    }
    gx_device_free(device, &to);
    gx_device_free(device, &from);
    return is_sound ? 2.0 * COPIED_BYTES / (least_ms / 1e3) : 0;
}

gx_peaks gx_executor_peaks(gx_executor *executor, size_t backend) {
    gx_device_context *device = &executor->devices.items[backend];
    if (backend >= executor->devices.count || device->info->is_absent)
        return (gx_peaks){0};
    if (device->backend->peaks)
        return device->backend->peaks(device->handle);
    return (gx_peaks){.bytes = measure_copying(device), .is_measured = true};
}
