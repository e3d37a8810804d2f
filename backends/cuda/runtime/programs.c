/* From kernels to programs. Each distinct source is compiled once, on several threads, unless the
 * device still has it loaded, or the kernel file or the disk cache holds it. */
#include "backends/cuda/runtime/device.h"

#include "base/checked.h"
#include "base/os/environment.h"
#include "base/os/files.h"
#include "base/os/threads.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDLE_MODULES_KEPT = 256,
    ALL_SHARED_PERCENT = 100,

    /* A general plan with more shapes of matmul than this makes them share their sources. */
    MOST_OWN_MATMULS = 12,

    /* Trimming lists the whole folder, so it is done for one new entry in this many. */
    ENTRIES_FOR_A_TRIM = 32
};

/* A source that has no loaded module yet. */
typedef struct build_job {
    const gx_cuda_program *program;
    gx_cubin cubin;
    bool was_compiled;
    gx_status status;
    gx_error error;
} build_job;

typedef struct build_batch {
    const gx_cuda_device *device;
    const gx_watch *watch;
    build_job *jobs;
    size_t count;
} build_batch;

/* ---- Modules ---- */

/* Finds or adds the module, and puts it first. NULL when memory runs out. */
static gx_cuda_module *use_module(gx_cuda_device *device, gx_hash key) {
    gx_cuda_module **link = &device->modules;
    while (*link && !gx_hash_equal((*link)->key, key))
        link = &(*link)->next;
    gx_cuda_module *module = *link;
    if (module)
        *link = module->next;
    else
        module = gx_allocate(device->allocator, 1, sizeof *module);
    if (!module)
        return NULL;
    module->key = key;
    module->users++;
    module->next = device->modules;
    device->modules = module;
    return module;
}

static void unload(gx_cuda_device *device, gx_cuda_module *module) {
    if (module->handle && gx_cuda_enter(device, NULL) == GX_OK) {
        device->driver.stream_wait(device->stream);
        gx_cuda_leave(device, device->driver.module_unload(module->handle), "unload", NULL);
    }
    module->handle = NULL;
}

void gx_cuda_drop_modules(gx_cuda_device *device, size_t kept) {
    gx_mutex_lock(&device->lock);
    size_t idle = 0;
    for (gx_cuda_module **link = &device->modules; *link;) {
        gx_cuda_module *module = *link;
        if (module->users > 0 || ++idle <= kept) {
            link = &module->next;
            continue;
        }
        *link = module->next;
        unload(device, module);
        gx_release(device->allocator, module);
    }
    gx_mutex_unlock(&device->lock);
}

static gx_status load(gx_cuda_device *device, const build_job *job, gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    const gx_cuda_code *code = &job->program->code;
    gx_cuda_module *module = job->program->module;
    GX_TRY(gx_cuda_enter(device, error));
    if (module->handle) /* what an earlier failure left, which has never run */
        driver->module_unload(module->handle);
    module->handle = NULL;
    cu_module handle = NULL;
    cu_result result = driver->module_load(&handle, job->cubin.bytes);
    if (result == CU_SUCCESS) {
        module->handle = handle;
        result = driver->module_function(&module->function, handle, code->entry);
    }
    int64_t most_shared = code->shared_bytes;
    if (code->block_bytes > 0)
        most_shared = gx_max(most_shared, device->gpu.shared_bytes / 2); /* see spread_blocks() */
    if (result == CU_SUCCESS && most_shared > 0)
        result = driver->function_set(module->function, CU_FUNCTION_DYNAMIC_SHARED_BYTES,
                                      (int)most_shared);
    if (result == CU_SUCCESS && code->block_bytes > 0)
        result = driver->occupancy(&module->blocks_per_sm, module->function, (int)code->threads,
                                   code->shared_bytes);
    if (result == CU_SUCCESS && !code->wants_cache)
        result =
            driver->function_set(module->function, CU_FUNCTION_SHARED_PERCENT, ALL_SHARED_PERCENT);
    return gx_cuda_leave(device, result, "load a kernel", error);
}

/* ---- Building ---- */

typedef struct target_name {
    char text[16];
} target_name;

static target_name target_of(const gx_cuda_device *device, const gx_cuda_program *program) {
    target_name name;
    (void)snprintf(name.text, sizeof name.text, "sm_%d%s", device->real_arch,
                   program->code.wants_arch_features ? "a" : "");
    return name;
}

/* Dynamic shared memory is no part of the source, but is set on the loaded function. */
static gx_hash key_of(const gx_cuda_device *device, gx_hash identity,
                      const gx_cuda_program *program, const char *text) {
    target_name target = target_of(device, program);
    gx_hash key = gx_hash_bytes(identity, target.text, strlen(target.text));
    key = gx_hash_integer(key, (uint64_t)device->gpu.arch); /* whose instructions it keeps to */
    key = gx_hash_integer(key, program->code.shared_bytes);
    return gx_hash_bytes(key, text, strlen(text));
}

static void dump_source(const build_job *job, const char *folder, const char *target,
                        const char *source) {
    char path[GX_PATH_SIZE];
    int length = snprintf(path, sizeof path, "%s/%s_%016" PRIx64 ".%s.cu", folder,
                          job->program->code.entry, job->program->module->key.high, target);
    gx_mapping text = {(const uint8_t *)source, strlen(source)};
    if (length < (int)sizeof path && gx_folder_make(folder, NULL) == GX_OK)
        (void)gx_file_write(path, &text, 1, NULL);
}

static gx_status build_from(const gx_cuda_device *device, build_job *job, const char *source) {
    target_name target = target_of(device, job->program);
    const char *dump_folder = gx_env("GX_DUMP_KERNELS");
    if (dump_folder)
        dump_source(job, dump_folder, target.text, source);
    if (gx_cuda_fetch_precompiled(device, job->program->module->key, &job->cubin))
        return job->cubin.bytes
                   ? GX_OK
                   : gx_fail(&job->error, GX_NO_MEMORY, "out of memory for a compiled kernel");
    gx_hash key = key_of(device, device->compiler.identity, job->program, job->program->text);
    if (gx_cuda_cache_read(&device->cache, device->allocator, key, &job->cubin))
        return GX_OK;
    GX_TRY(gx_cuda_compile_source(&device->compiler, device->allocator, source, target.text,
                                  &job->cubin, &job->error));
    job->was_compiled = true;
    gx_cuda_cache_write(&device->cache, key, &job->cubin);
    if (key.low % ENTRIES_FOR_A_TRIM == 0)
        gx_cuda_cache_trim(&device->cache, device->allocator, GX_CUDA_CACHE_BYTES);
    return GX_OK;
}

static void build(void *context, size_t index) {
    const build_batch *batch = context;
    build_job *job = &batch->jobs[index];
    job->status = gx_watch_check(batch->watch, &job->error);
    if (job->status != GX_OK || job->program->module->is_ready)
        return;
    char *source =
        gx_cuda_whole_source(batch->device->allocator, batch->device->gpu.arch, job->program->text);
    job->status = source
                      ? build_from(batch->device, job, source)
                      : gx_fail(&job->error, GX_NO_MEMORY, "out of memory for a kernel's source");
    gx_release(batch->device->allocator, source);
}

static gx_status finish(gx_cuda_device *device, const build_job *job, gx_error *error) {
    if (job->status != GX_OK)
        return gx_fail(error, job->status, "%s: %s", job->program->code.entry, job->error.message);
    if (job->program->module->is_ready) /* the other thread was quicker */
        return GX_OK;
    if (!device->info.is_absent)
        GX_TRY(load(device, job, error));
    GX_TRY(gx_cuda_collect(device, job->program->module->key, &job->cubin, error));
    job->program->module->is_ready = true;
    device->info.kernels_compiled += job->was_compiled;
    device->info.kernels_loaded++;
    return GX_OK;
}

static gx_status build_all(gx_cuda_device *device, build_batch *batch, size_t threads,
                           gx_error *error) {
    for (size_t i = 0; device->file && i < batch->count; i++)
        if (!gx_kernel_file_find(device->file, batch->jobs[i].program->module->key))
            GX_TRY(gx_cuda_replace_missing(device, error));
    gx_parallel_for(batch->count, threads, build, batch);
    gx_status status = GX_OK;
    for (size_t i = 0; i < batch->count; i++) {
        gx_mutex_lock(&device->lock);
        if (status == GX_OK)
            status = finish(device, &batch->jobs[i], error);
        gx_mutex_unlock(&device->lock);
        gx_release(device->allocator, batch->jobs[i].cubin.bytes);
    }
    return status;
}

static bool is_unbuilt(const gx_program *program) {
    const gx_cuda_program *own = (const gx_cuda_program *)program;
    return own->text && !own->module->is_ready;
}

/* The threads then end at about the same time. */
static int slowest_first(const void *left, const void *right) {
    const gx_cuda_program *first = ((const build_job *)left)->program;
    const gx_cuda_program *second = ((const build_job *)right)->program;
    if (first->seconds != second->seconds)
        return first->seconds > second->seconds ? -1 : 1;
    return (first > second) - (first < second);
}

gx_status gx_cuda_build(gx_device *handle, const gx_build *job, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    size_t count = 0;
    for (size_t i = 0; i < job->count; i++)
        count += is_unbuilt(job->programs[i]);
    build_batch batch = {device, job->background,
                         gx_allocate(device->allocator, count, sizeof(build_job))};
    if (!batch.jobs)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for compiling");
    for (size_t i = 0; i < job->count; i++)
        if (is_unbuilt(job->programs[i]))
            batch.jobs[batch.count++].program = (const gx_cuda_program *)job->programs[i];
    qsort(batch.jobs, batch.count, sizeof *batch.jobs, slowest_first);
    gx_status status = build_all(device, &batch, job->threads, error);
    gx_release(device->allocator, batch.jobs);
    return status;
}

double gx_cuda_estimate_build(gx_device *handle, gx_program *const *programs, size_t count) {
    const gx_cuda_device *device = gx_cuda_device_of(handle);
    double seconds = 0;
    for (size_t i = 0; i < count; i++) {
        const gx_cuda_program *program = (const gx_cuda_program *)programs[i];
        if (is_unbuilt(programs[i]) && !gx_cuda_cache_has(&device->cache, program->module->key))
            seconds += program->seconds;
    }
    return seconds;
}

/* ---- Programs ---- */

static bool writes_prepared(const gx_kernel *kernel) {
    for (size_t i = 0; i < kernel->slot_count; i++) {
        if (kernel->slots[i].is_written && kernel->slots[i].buffer->role == GX_BUFFER_PREPARED)
            return true;
    }
    return false;
}

static gx_status attach_module(gx_cuda_device *device, gx_cuda_program *program, const char *text,
                               gx_error *error) {
    gx_hash key = key_of(device, device->identity, program, text);
    gx_mutex_lock(&device->lock);
    program->module = use_module(device, key);
    gx_mutex_unlock(&device->lock);
    return program->module ? GX_OK
                           : gx_fail(error, GX_NO_MEMORY, "out of memory for a CUDA module");
}

static size_t count_matmul_shapes(gx_arena *arena, const gx_kernel *kernels, size_t count) {
    gx_table shapes = {0};
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (kernels[i].kind != GX_KERNEL_MATMUL)
            continue;
        const gx_dim *shape[] = {kernels[i].row.extent, kernels[i].column.extent,
                                 kernels[i].matmul.depth.extent};
        found += !gx_table_get(&shapes, (const void *)shape, sizeof shape);
        gx_table_put(&shapes, arena, (const void *)shape, sizeof shape, arena);
    }
    return found;
}

/* Set-up kernels run once, and those of a general plan for seconds, so the number of their sources
 * counts for more than their speed. */
static bool takes_literals(const gx_cuda_problem *problem, bool has_many_matmuls) {
    const gx_kernel *kernel = problem->kernel;
    if (kernel->kind == GX_KERNEL_MATMUL)
        return has_many_matmuls && !kernel->matmul.is_gemv && problem->codes.bits == 0;
    return kernel->kind == GX_KERNEL_MAP && (has_many_matmuls || writes_prepared(kernel));
}

/* NVRTC's usual time on one core of a busy server. */
static double compile_seconds(const gx_kernel *kernel, bool is_small) {
    if (kernel->kind == GX_KERNEL_ATTENTION)
        return 0.5;
    if (kernel->kind == GX_KERNEL_MATMUL)
        return is_small ? 0.2 : 0.35;
    return 0.06;
}

/* Programs live in the algebra's arena, and each holds one use of its module. */
gx_status gx_cuda_compile(gx_device *handle, gx_algebra *algebra, const gx_kernel *kernels,
                          size_t count, gx_program **programs, size_t *declined, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    gx_arena *arena = gx_algebra_arena(algebra);
    for (size_t i = 0; i < count; i++)
        programs[i] = NULL;
    gx_cuda_program *made = GX_NEW_ARRAY(arena, gx_cuda_program, count);
    bool has_many_matmuls = gx_algebra_is_general(algebra) &&
                            count_matmul_shapes(arena, kernels, count) > MOST_OWN_MATMULS;
    gx_table builders = {0};         /* by module */
    gx_text text = {.arena = arena}; /* written over, unless a program has taken it */
    gx_cuda_configs room = {0};
    for (size_t i = 0; i < count; i++) {
        *declined = i;
        made[i].is_setup = writes_prepared(&kernels[i]);
        gx_cuda_problem problem =
            gx_cuda_problem_of(algebra, &kernels[i], &device->gpu, device->precision);
        problem.takes_literals = takes_literals(&problem, has_many_matmuls);
        problem.room = &room;
        made[i].seconds = compile_seconds(&kernels[i], problem.takes_literals);
        text.size = 0;
        GX_TRY(gx_cuda_generate_tuned(device, &problem, &made[i], &text, error));
        GX_TRY(attach_module(device, &made[i], text.bytes, error));
        programs[i] = (gx_program *)&made[i];
        if (made[i].module->is_ready || gx_table_get_by_address(&builders, made[i].module))
            continue;
        gx_table_put_by_address(&builders, arena, made[i].module, &made[i]);
        made[i].text = text.bytes;
        text = (gx_text){.arena = arena};
    }
    return GX_OK;
}

const char *gx_cuda_describe(const gx_program *program) {
    return ((const gx_cuda_program *)program)->code.config;
}

void gx_cuda_release(gx_device *handle, gx_program *program) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (!program)
        return;
    gx_mutex_lock(&device->lock);
    if (--((gx_cuda_program *)program)->module->users == 0)
        gx_cuda_drop_modules(device, IDLE_MODULES_KEPT);
    gx_mutex_unlock(&device->lock);
}

gx_status gx_cuda_fixed_kernel(gx_cuda_device *device, const char *preamble, const char *text,
                               const char *entry, cu_function *out, gx_error *error) {
    size_t size = strlen(preamble) + strlen(text) + 1;
    char *joined = gx_allocate(device->allocator, size, 1);
    if (!joined)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a kernel's source");
    (void)snprintf(joined, size, "%s%s", preamble, text);
    gx_cuda_program program = {.text = joined, .code = {.entry = entry, .wants_cache = true}};
    gx_program *programs[] = {(gx_program *)&program};
    gx_status status = attach_module(device, &program, joined, error);
    if (program.module) {
        status = gx_cuda_build((gx_device *)device, &(gx_build){programs, 1, 1}, error);
        *out = program.module->function;
        gx_cuda_release((gx_device *)device, programs[0]);
    }
    gx_release(device->allocator, joined);
    return status;
}
