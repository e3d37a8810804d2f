/* The fast CPU backend: its device, memory and launches. All work is done when a call returns. */
#include "backends/cpu/job.h"
#include "backends/cpu/pool.h"
#include "base/checked.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 64
};

typedef struct seat {
    gx_cpu_worker worker;
    void *memory;
    size_t bytes;
    uint64_t launch_number; /* that the worker is set up for */
    char apart[ALIGNMENT];  /* from the next thread's */
} seat;

typedef struct cpu_device {
    const gx_allocator *allocator;
    gx_device_info info;
    const gx_cpu_simd *simd;
    gx_cpu_pool *pool;
    size_t threads;
    gx_fault fault;

    const gx_launch *launch;
    uint64_t launch_number;
    gx_cpu_job job;
    seat seats[];
} cpu_device;

/* ---- The device ---- */

/* The widest that the processor has, unless $GX_CPU_PATH names one. NULL if it lacks that. */
static const gx_cpu_simd *choose_path(const char *wanted) {
    const gx_cpu_simd *paths[] = {NULL, NULL, &gx_cpu_portable};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        paths[1] = &gx_cpu_avx2;
    if (paths[1] && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
        paths[0] = &gx_cpu_avx512;
#endif
    for (size_t i = 0; i < GX_COUNT(paths); i++)
        if (paths[i] && (!wanted || !wanted[0] || strcmp(wanted, paths[i]->name) == 0))
            return paths[i];
    return NULL;
}

static gx_status open_device(const gx_device_options *options, gx_device **out, gx_error *error) {
    const gx_cpu_simd *simd = choose_path(getenv("GX_CPU_PATH"));
    if (!simd)
        return gx_fail(
            error, GX_UNAVAILABLE,
            "this processor lacks what GX_CPU_PATH names; unset it, or set it to portable");
    size_t threads =
        options->threads < GX_CPU_MOST_THREADS ? options->threads : GX_CPU_MOST_THREADS;
    cpu_device *device =
        gx_allocate(options->allocator, 1, sizeof(cpu_device) + threads * sizeof(seat));
    gx_cpu_pool *pool = device ? gx_cpu_pool_new(options->allocator, threads) : NULL;
    if (!pool) {
        gx_release(options->allocator, device);
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the CPU backend");
    }
    device->allocator = options->allocator;
    device->simd = simd;
    device->pool = pool;
    device->threads = threads;
    device->info = (gx_device_info){.alignment = ALIGNMENT,
                                    .block_limit = UINT64_C(1) << 46,
                                    .pool = 1,
                                    .fusion = {.has_matmul = true,
                                               .max_slots = 32,
                                               .f32_operand_type = GX_F32,
                                               .panel_columns = simd->panel_columns}};
    (void)snprintf(device->info.description, sizeof(device->info.description), "%s, %zu thread%s",
                   simd->name, threads, threads == 1 ? "" : "s");
    *out = (gx_device *)device;
    return GX_OK;
}

static const gx_device_info *device_info(const gx_device *device) {
    return &((const cpu_device *)device)->info;
}

/* ---- Memory ---- */

/* Aligned, and not cleared. The allocator's own address is kept just before it. */
static void *take_memory(const cpu_device *device, uint64_t size) {
    size_t total = 0;
    if (!gx_checked_size_add(size, ALIGNMENT + GX_CPU_OVERREAD, &total))
        return NULL;
    char *whole = device->allocator->allocate(device->allocator->context, total);
    if (!whole)
        return NULL;
    char *start = whole + (ALIGNMENT - (uintptr_t)whole % ALIGNMENT);
    memcpy(start - sizeof(whole), (const void *)&whole, sizeof(whole));
    return start;
}

static void give_memory(const cpu_device *device, void *start) {
    void *whole = NULL;
    if (start)
        memcpy((void *)&whole, (char *)start - sizeof(whole), sizeof(whole));
    gx_release(device->allocator, whole);
}

static void close_device(gx_device *opened) {
    cpu_device *device = (cpu_device *)opened;
    gx_cpu_pool_free(device->allocator, device->pool);
    for (size_t thread = 0; thread < device->threads; thread++)
        give_memory(device, device->seats[thread].memory);
    gx_release(device->allocator, device);
}

static gx_status alloc_block(gx_device *device, uint64_t size, gx_block **out, gx_error *error) {
    *out = take_memory((cpu_device *)device, size);
    return *out ? GX_OK : gx_fail(error, GX_NO_MEMORY, "out of memory for %" PRIu64 " bytes", size);
}

static void free_block(gx_device *device, gx_block *block) {
    give_memory((cpu_device *)device, block);
}

static gx_status move_bytes(void *to, const void *from, uint64_t size) {
    if (size > 0)
        memmove(to, from, size);
    return GX_OK;
}

static gx_status write_span(gx_device *device, gx_span to, const void *bytes, gx_error *error) {
    (void)device;
    (void)error;
    return move_bytes(gx_cpu_span_bytes(to), bytes, to.size);
}

static gx_status read_span(gx_device *device, gx_span from, void *bytes, gx_error *error) {
    (void)device;
    (void)error;
    return move_bytes(bytes, gx_cpu_span_bytes(from), from.size);
}

static gx_status copy_span(gx_device *device, gx_span to, gx_span from, gx_error *error) {
    from.size = from.size < to.size ? from.size : to.size;
    return read_span(device, from, gx_cpu_span_bytes(to), error);
}

/* ---- Programs ---- */

static const char *claim(gx_device *device, const gx_offer *offer) {
    (void)device;
    (void)offer;
    return NULL;
}

static gx_status compile(gx_device *opened, gx_algebra *algebra, const gx_kernel *kernels,
                         size_t count, gx_program **programs, size_t *declined, gx_error *error) {
    cpu_device *device = (cpu_device *)opened;
    for (size_t i = 0; i < count; i++) {
        gx_cpu_program *program = NULL;
        *declined = i;
        GX_TRY(gx_cpu_compile(algebra, device->simd, &kernels[i], &program, error));
        programs[i] = (gx_program *)program;
    }
    return GX_OK;
}

/* Programs go with their algebra. */
static void release(gx_device *device, gx_program *program) {
    (void)device;
    (void)program;
}

/* ---- Launching ---- */

static size_t aligned(size_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

/* Where each part of a thread's memory starts. The lanes come first. */
typedef struct seating {
    size_t results;
    size_t versions;
    size_t scratch;
} seating;

static seating seating_for(const gx_launch *launch) {
    const gx_cpu_program *program = (const gx_cpu_program *)launch->program;
    seating places = {program->lanes_bytes};
    places.versions = places.results + program->node_count * sizeof(gx_cpu_result);
    places.scratch = aligned(places.versions + program->groups.count * sizeof(uint64_t));
    return places;
}

static gx_status reserve(cpu_device *device, size_t threads, size_t scratch_bytes,
                         gx_error *error) {
    size_t bytes = seating_for(device->launch).scratch + scratch_bytes;
    for (seat *own = device->seats; own < device->seats + threads; own++) {
        if (own->bytes >= bytes)
            continue;
        give_memory(device, own->memory);
        own->memory = take_memory(device, bytes + bytes / 4);
        own->bytes = own->memory ? bytes + bytes / 4 : 0;
        own->launch_number = 0;
        if (!own->memory)
            return gx_fail(error, GX_NO_MEMORY, "out of memory for a thread's work");
    }
    return GX_OK;
}

static gx_cpu_worker *worker_of(cpu_device *device, size_t thread) {
    seat *own = &device->seats[thread];
    gx_cpu_worker *worker = &own->worker;
    if (own->launch_number == device->launch_number)
        return worker;
    seating places = seating_for(device->launch);
    own->launch_number = device->launch_number;
    worker->simd = device->simd;
    worker->launch = device->launch;
    worker->program = (const gx_cpu_program *)device->launch->program;
    worker->lanes = own->memory;
    worker->results = (gx_cpu_result *)(worker->lanes + places.results);
    worker->versions = (uint64_t *)(worker->lanes + places.versions);
    worker->scratch = worker->lanes + places.scratch;
    gx_cpu_worker_reset(worker);
    return worker;
}

static void run_task(void *context, size_t thread, int64_t task) {
    cpu_device *device = context;
    const gx_cpu_job *job = &device->job;
    int64_t down = gx_ceil_div(job->rows, job->rows_per_task);
    int64_t across = gx_ceil_div(job->columns, job->columns_per_task);
    gx_cpu_part part = {.batch = task / down / across,
                        .row = task % down * job->rows_per_task,
                        .column = task / down % across * job->columns_per_task};
    part.row_end = gx_min(job->rows, part.row + job->rows_per_task);
    part.column_end = gx_min(job->columns, part.column + job->columns_per_task);
    job->run(worker_of(device, thread), &part);
}

static gx_status launch_one(cpu_device *device, gx_error *error) {
    GX_TRY(reserve(device, 1, 0, error));
    gx_cpu_worker *first = worker_of(device, 0);
    const gx_cpu_program *program = first->program;
    gx_cpu_job *job = &device->job;
    *job = (gx_cpu_job){gx_cpu_index(first, program->batch.extent),
                        gx_cpu_index(first, program->row.extent),
                        gx_cpu_index(first, program->column.extent)};
    if (job->batches == 0 || job->rows == 0 || job->columns == 0)
        return GX_OK;
    int64_t threads = program->is_serial ? 1 : (int64_t)device->threads;
    if (program->kernel->kind == GX_KERNEL_MATMUL)
        gx_cpu_divide_matmul(first, threads, job);
    else
        gx_cpu_divide_loops(first, threads, job);

    int64_t tasks = job->batches * gx_ceil_div(job->rows, job->rows_per_task) *
                    gx_ceil_div(job->columns, job->columns_per_task);
    bool is_shared = threads > 1 && tasks > 1 && !job->is_small;
    GX_TRY(reserve(device, is_shared ? device->threads : 1, job->scratch_bytes, error));
    if (is_shared)
        gx_cpu_pool_run(device->pool, tasks, run_task, device);
    for (int64_t task = 0; !is_shared && task < tasks; task++)
        run_task(device, 0, task);
    return GX_OK;
}

static void collect_faults(cpu_device *device) {
    for (size_t thread = 0; thread < device->threads; thread++) {
        if (device->fault.site == 0)
            device->fault = device->seats[thread].worker.fault;
        device->seats[thread].worker.fault = (gx_fault){0};
    }
}

static gx_status launch(gx_device *opened, const gx_launch *launches, size_t count,
                        gx_error *error) {
    cpu_device *device = (cpu_device *)opened;
    for (size_t i = 0; i < count; i++) {
        device->launch = &launches[i];
        device->launch_number++;
        GX_TRY(launch_one(device, error));
        if (((const gx_cpu_program *)launches[i].program)->kernel->site_count > 0)
            collect_faults(device);
    }
    return GX_OK;
}

static gx_status wait_for_work(gx_device *opened, gx_fault *fault, gx_error *error) {
    (void)error;
    cpu_device *device = (cpu_device *)opened;
    *fault = device->fault;
    device->fault = (gx_fault){0};
    return GX_OK;
}

/* ---- Recordings: a copy of the launches, followed by their spans ---- */

typedef struct recording {
    size_t count;
    gx_launch launches[];
} recording;

static size_t slot_count_of(const gx_launch *one) {
    return ((const gx_cpu_program *)one->program)->kernel->slot_count;
}

static gx_status capture(gx_device *device, const gx_launch *launches, size_t count,
                         gx_recording **out, gx_error *error) {
    size_t bytes = sizeof(recording) + count * sizeof(gx_launch);
    for (size_t i = 0; i < count; i++)
        bytes += slot_count_of(&launches[i]) * sizeof(gx_span);
    recording *made = gx_allocate(((cpu_device *)device)->allocator, 1, bytes);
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

static gx_status replay(gx_device *device, gx_recording *recorded, gx_error *error) {
    const recording *own = (const recording *)recorded;
    return launch(device, own->launches, own->count, error);
}

static void discard(gx_device *device, gx_recording *recorded) {
    gx_release(((cpu_device *)device)->allocator, recorded);
}

const gx_backend gx_cpu_backend = {
    .version = GX_BACKEND_VERSION,
    .name = "cpu",
    .open = open_device,
    .close = close_device,
    .info = device_info,
    .claim = claim,
    .compile = compile,
    .release = release,
    .alloc = alloc_block,
    .free = free_block,
    .write = write_span,
    .read = read_span,
    .copy = copy_span,
    .launch = launch,
    .wait = wait_for_work,
    .capture = capture,
    .replay = replay,
    .discard = discard,
};
