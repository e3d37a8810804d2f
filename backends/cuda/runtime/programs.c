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

    /* Trimming lists the whole folder, so it is done for one new entry in this many. */
    ENTRIES_FOR_A_TRIM = 32
};

/* A source that has no loaded module yet. */
typedef struct build_job {
    const gx_cuda_program *program;
    const char *text; /* without the prelude */
    char target[16];
    int arch; /* whose instructions it keeps to */
    gx_cubin cubin;
    bool was_compiled;
    gx_status status;
    gx_error error;
} build_job;

typedef struct build_batch {
    const gx_cuda_device *device;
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
}

static gx_status load(gx_cuda_device *device, const build_job *job, gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    const gx_cuda_code *code = &job->program->code;
    gx_cuda_module *module = job->program->module;
    unload(device, module); /* what an earlier failure left */
    GX_TRY(gx_cuda_enter(device, error));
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

/* Dynamic shared memory is no part of the source, but is set on the loaded function. */
static gx_hash key_of(gx_hash identity, const build_job *job) {
    gx_hash key = gx_hash_bytes(identity, job->target, strlen(job->target));
    key = gx_hash_integer(key, (uint64_t)job->arch);
    key = gx_hash_integer(key, job->program->code.shared_bytes);
    return gx_hash_bytes(key, job->text, strlen(job->text));
}

static void dump_source(const build_job *job, const char *folder, const char *source) {
    char path[GX_PATH_SIZE];
    int length = snprintf(path, sizeof path, "%s/%s_%016" PRIx64 ".%s.cu", folder,
                          job->program->code.entry, job->program->module->key.high, job->target);
    gx_mapping text = {(const uint8_t *)source, strlen(source)};
    if (length < (int)sizeof path && gx_folder_make(folder, NULL) == GX_OK)
        (void)gx_file_write(path, &text, 1, NULL);
}

static gx_status build_from(const gx_cuda_device *device, build_job *job, const char *source) {
    const char *dump_folder = gx_env("GX_DUMP_KERNELS");
    if (dump_folder)
        dump_source(job, dump_folder, source);
    if (gx_cuda_fetch_precompiled(device, job->program->module->key, &job->cubin))
        return job->cubin.bytes
                   ? GX_OK
                   : gx_fail(&job->error, GX_NO_MEMORY, "out of memory for a compiled kernel");
    gx_hash key = key_of(device->compiler.identity, job);
    if (gx_cuda_cache_read(&device->cache, device->allocator, key, &job->cubin))
        return GX_OK;
    GX_TRY(gx_cuda_compile_source(&device->compiler, device->allocator, source, job->target,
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
    char *source = gx_cuda_whole_source(batch->device->allocator, job->arch, job->text);
    job->status = source
                      ? build_from(batch->device, job, source)
                      : gx_fail(&job->error, GX_NO_MEMORY, "out of memory for a kernel's source");
    gx_release(batch->device->allocator, source);
}

static gx_status finish(gx_cuda_device *device, const build_job *job, gx_error *error) {
    if (job->status != GX_OK)
        return gx_fail(error, job->status, "%s: %s", job->program->code.entry, job->error.message);
    if (!device->info.is_absent)
        GX_TRY(load(device, job, error));
    GX_TRY(gx_cuda_collect(device, job->program->module->key, &job->cubin, error));
    job->program->module->is_ready = true;
    device->info.kernels_compiled += job->was_compiled;
    device->info.kernels_loaded++;
    return GX_OK;
}

static gx_status build_all(gx_cuda_device *device, build_batch *batch, gx_error *error) {
    for (size_t i = 0; device->file && i < batch->count; i++)
        if (!gx_kernel_file_find(device->file, batch->jobs[i].program->module->key))
            GX_TRY(gx_cuda_replace_missing(device, error));
    gx_parallel_for(batch->count, device->threads, build, batch);
    gx_status status = GX_OK;
    for (size_t i = 0; i < batch->count; i++) {
        if (status == GX_OK)
            status = finish(device, &batch->jobs[i], error);
        gx_release(device->allocator, batch->jobs[i].cubin.bytes);
    }
    return status;
}

/* ---- Programs ---- */

static bool writes_prepared(const gx_kernel *kernel) {
    for (size_t i = 0; i < kernel->slot_count; i++) {
        if (kernel->slots[i].is_written && kernel->slots[i].buffer->role == GX_BUFFER_PREPARED)
            return true;
    }
    return false;
}

static bool is_in_batch(const build_batch *batch, const gx_cuda_module *module) {
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->jobs[i].program->module == module)
            return true;
    }
    return false;
}

/* Gives the program its module, and adds a job if that has yet to be built. */
static gx_status attach_module(gx_cuda_device *device, gx_cuda_program *program, const char *text,
                               build_batch *batch, gx_error *error) {
    build_job *job = &batch->jobs[batch->count];
    job->text = text;
    job->arch = device->gpu.arch;
    (void)snprintf(job->target, sizeof job->target, "sm_%d%s", device->real_arch,
                   program->code.wants_arch_features ? "a" : "");
    job->program = program;
    program->module = use_module(device, key_of(device->identity, job));
    if (!program->module)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a CUDA module");
    if (!program->module->is_ready && !is_in_batch(batch, program->module))
        batch->count++;
    return GX_OK;
}

/* Programs live in the algebra's arena, and each holds one use of its module. */
gx_status gx_cuda_compile(gx_device *handle, gx_algebra *algebra, const gx_kernel *kernels,
                          size_t count, gx_program **programs, size_t *declined, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    gx_arena *arena = gx_algebra_arena(algebra);
    for (size_t i = 0; i < count; i++)
        programs[i] = NULL;
    gx_cuda_program *made = GX_NEW_ARRAY(arena, gx_cuda_program, count);
    build_batch batch = {device, GX_NEW_ARRAY(arena, build_job, count), 0};
    gx_text text = {.arena = arena}; /* written over, unless a job has taken it */
    for (size_t i = 0; i < count; i++) {
        *declined = i;
        made[i].is_setup = writes_prepared(&kernels[i]);
        const gx_cuda_problem problem =
            gx_cuda_problem_of(algebra, &kernels[i], &device->gpu, device->precision);
        GX_TRY(gx_cuda_generate_tuned(device, &problem, &made[i], &text, error));
        if (made[i].code.uses_scratch)
            GX_TRY(gx_cuda_ensure_scratch(device, error));
        size_t job_count = batch.count;
        GX_TRY(attach_module(device, &made[i], text.bytes, &batch, error));
        text.size = 0;
        if (batch.count > job_count)
            text = (gx_text){.arena = arena};
        programs[i] = (gx_program *)&made[i];
    }
    gx_cuda_drop_modules(device, IDLE_MODULES_KEPT);
    return build_all(device, &batch, error);
}

const char *gx_cuda_describe(const gx_program *program) {
    return ((const gx_cuda_program *)program)->code.config;
}

void gx_cuda_release(gx_device *handle, gx_program *program) {
    (void)handle;
    if (program)
        ((gx_cuda_program *)program)->module->users--;
}

gx_status gx_cuda_fixed_kernel(gx_cuda_device *device, const char *preamble, const char *text,
                               const char *entry, cu_function *out, gx_error *error) {
    size_t size = strlen(preamble) + strlen(text) + 1;
    char *joined = gx_allocate(device->allocator, size, 1);
    if (!joined)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a kernel's source");
    (void)snprintf(joined, size, "%s%s", preamble, text);
    gx_cuda_program program = {.code = {.entry = entry, .wants_cache = true}};
    build_job job = {0};
    build_batch batch = {device, &job, 0};
    gx_status status = attach_module(device, &program, joined, &batch, error);
    if (program.module) {
        status = build_all(device, &batch, error);
        *out = program.module->function;
        program.module->users--;
    }
    gx_release(device->allocator, joined);
    return status;
}
