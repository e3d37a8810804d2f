/* Runs kernels: sets up each thread's worker, and shares out the tasks. */
#include "backends/cpu/device.h"

static const gx_cpu_program *program_of(const gx_launch *launch) {
    return (const gx_cpu_program *)launch->program;
}

/* Where each part of a thread's memory starts. The rooms come first. */
typedef struct seating {
    size_t results;
    size_t versions;
    size_t scratch;
} seating;

static seating seating_for(const gx_cpu_program *program) {
    seating places = {program->room_bytes};
    places.versions = places.results + program->node_count * sizeof(gx_cpu_result);
    size_t end = places.versions + program->groups.count * sizeof(uint64_t);
    places.scratch = (end + GX_CPU_CACHE_LINE - 1) / GX_CPU_CACHE_LINE * GX_CPU_CACHE_LINE;
    return places;
}

/* Memory grows by half at a time, since attention needs more as a sequence does. */
static gx_status reserve(gx_cpu_device *device, size_t threads, size_t scratch_bytes,
                         gx_error *error) {
    size_t bytes = seating_for(program_of(device->launch)).scratch + scratch_bytes;
    for (gx_cpu_seat *own = device->seats; own < device->seats + threads; own++) {
        if (own->bytes >= bytes)
            continue;
        gx_cpu_give_memory(device, own->memory);
        own->memory = gx_cpu_take_memory(device, bytes + bytes / 2);
        own->bytes = own->memory ? bytes + bytes / 2 : 0;
        own->launch_number = 0;
        if (!own->memory)
            return gx_fail(error, GX_NO_MEMORY, "out of memory for a thread's work");
    }
    return GX_OK;
}

static gx_cpu_worker *worker_of(gx_cpu_device *device, size_t thread) {
    gx_cpu_seat *own = &device->seats[thread];
    gx_cpu_worker *worker = &own->worker;
    if (own->launch_number == device->launch_number)
        return worker;
    seating places = seating_for(program_of(device->launch));
    own->launch_number = device->launch_number;
    worker->path = device->path;
    worker->loops = device->path->loops;
    worker->products = device->path->products;
    worker->launch = device->launch;
    worker->watch = device->watch;
    worker->program = program_of(device->launch);
    worker->rooms = own->memory;
    worker->results = (gx_cpu_result *)(worker->rooms + places.results);
    worker->versions = (uint64_t *)(worker->rooms + places.versions);
    worker->scratch = worker->rooms + places.scratch;
    gx_cpu_worker_reset(worker);
    return worker;
}

static gx_cpu_range piece_of(int64_t count, int64_t size, int64_t number) {
    return (gx_cpu_range){number * size, gx_min(count, (number + 1) * size)};
}

static void run_part(gx_cpu_device *device, size_t thread, int64_t task, jmp_buf *escape) {
    const gx_cpu_job *job = &device->job;
    gx_cpu_worker *worker = worker_of(device, thread);
    worker->escape = escape;
    int64_t down = gx_ceil_div(job->rows, job->rows_per_task);
    int64_t across = gx_ceil_div(job->columns, job->columns_per_task);
    gx_cpu_part part = {piece_of(job->rows, job->rows_per_task, task / across % down),
                        piece_of(job->columns, job->columns_per_task, task % across)};

    /* A thread that helps others goes backward, and keeps the fault of its earliest task. */
    int64_t *faulty_task = &device->seats[thread].faulty_task;
    const gx_fault held = worker->fault;
    bool is_earlier = held.site == 0 || task < *faulty_task;
    if (is_earlier)
        worker->fault = (gx_fault){0};
    gx_cpu_fix(worker, &worker->program->batch, task / across / down);
    job->run(worker, &part);
    if (is_earlier && worker->fault.site != 0)
        *faulty_task = task;
    else
        worker->fault = held;
}

static void run_task(void *context, size_t thread, int64_t task) {
    gx_cpu_device *device = context;
    jmp_buf escape;
    if (device->is_cut_short)
        return;
    if (setjmp(escape) == 0)
        run_part(device, thread, task, &escape);
    else
        device->is_cut_short = true;
}

static gx_status launch_one(gx_cpu_device *device, gx_error *error) {
    GX_TRY(reserve(device, 1, 0, error));
    gx_cpu_worker *first = worker_of(device, 0);
    const gx_cpu_program *program = first->program;
    gx_cpu_job *job = &device->job;
    *job = (gx_cpu_job){gx_cpu_index(first, program->batch.extent),
                        gx_cpu_index(first, program->row.extent),
                        gx_cpu_index(first, program->column.extent),
                        program->is_serial ? 1 : (int64_t)device->threads};
    if (program->needed_rows)
        job->rows = *(const int32_t *)gx_cpu_evaluate(first, program->needed_rows)->grid.data;
    if (job->batches <= 0 || job->rows <= 0 || job->columns <= 0)
        return GX_OK;
    if (program->bytes)
        gx_cpu_divide_bytes(first, job);
    else if (program->kernel->kind == GX_KERNEL_MATMUL)
        gx_cpu_divide_matmul(first, job);
    else if (program->kernel->kind == GX_KERNEL_ATTENTION)
        gx_cpu_divide_attention(first, job);
    else if (program->left.value)
        gx_cpu_divide_windows(first, job);
    else
        gx_cpu_divide_loops(first, job);

    int64_t tasks = job->batches * gx_ceil_div(job->rows, job->rows_per_task) *
                    gx_ceil_div(job->columns, job->columns_per_task);
    bool is_shared = job->threads > 1 && tasks > 1;
    GX_TRY(reserve(device, is_shared ? device->threads : 1, job->scratch_bytes, error));
    if (is_shared)
        gx_cpu_pool_run(device->pool, tasks, run_task, device);
    for (int64_t task = 0; !is_shared && task < tasks && !device->is_cut_short; task++)
        run_task(device, 0, task);
    return GX_OK;
}

/* That of the earliest task counts, so that the error does not depend on the threads' timing. */
static void collect_faults(gx_cpu_device *device) {
    int64_t earliest = device->fault.site == 0 ? INT64_MAX : 0;
    for (gx_cpu_seat *own = device->seats; own < device->seats + device->threads; own++) {
        if (own->worker.fault.site != 0 && own->faulty_task < earliest) {
            device->fault = own->worker.fault;
            earliest = own->faulty_task;
        }
        own->worker.fault = (gx_fault){0};
    }
}

gx_status gx_cpu_launch(gx_device *opened, const gx_launch *launches, size_t count,
                        gx_error *error) {
    gx_cpu_device *device = (gx_cpu_device *)opened;
    for (size_t i = 0; i < count; i++) {
        device->launch = &launches[i];
        device->launch_number++;
        GX_TRY(launch_one(device, error));
        if (program_of(&launches[i])->kernel->site_count > 0)
            collect_faults(device);
        if (device->is_cut_short) {
            device->is_cut_short = false;
            device->fault = (gx_fault){0};
            return gx_watch_check(device->watch, error);
        }
    }
    return GX_OK;
}

/* ---- Recordings: a copy of the launches, followed by their spans ---- */

typedef struct recording {
    size_t count;
    gx_launch launches[];
} recording;

static size_t slot_count_of(const gx_launch *one) {
    return program_of(one)->kernel->slot_count;
}

gx_status gx_cpu_capture(gx_device *opened, const gx_launch *launches, size_t count,
                         gx_recording **out, gx_error *error) {
    size_t bytes = sizeof(recording) + count * sizeof(gx_launch);
    for (size_t i = 0; i < count; i++)
        bytes += slot_count_of(&launches[i]) * sizeof(gx_span);
    recording *made = gx_allocate(((gx_cpu_device *)opened)->allocator, 1, bytes);
    if (!made)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a recording");
    made->count = count;
    gx_span *spans = (gx_span *)(made->launches + count);
    for (size_t i = 0; i < count; i++) {
        made->launches[i] = launches[i];
        made->launches[i].spans = spans;
        for (size_t slot = 0; slot < slot_count_of(&launches[i]); slot++)
            *spans++ = launches[i].spans[slot];
    }
    *out = (gx_recording *)made;
    return GX_OK;
}

gx_status gx_cpu_replay(gx_device *opened, gx_recording *recorded, gx_error *error) {
    const recording *own = (const recording *)recorded;
    return gx_cpu_launch(opened, own->launches, own->count, error);
}

void gx_cpu_discard(gx_device *opened, gx_recording *recorded) {
    gx_release(((gx_cpu_device *)opened)->allocator, recorded);
}
