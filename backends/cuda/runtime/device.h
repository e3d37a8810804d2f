/* An open GPU, and the parts of the backend that work on it. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_DEVICE_H
#define GX_BACKENDS_CUDA_RUNTIME_DEVICE_H

#include "backends/backend.h"
#include "backends/cuda/codegen/generate.h"
#include "backends/cuda/runtime/driver.h"
#include "backends/cuda/runtime/kernel_cache.h"
#include "backends/kernel_file.h"
#include "base/os/threads.h"

/* The loaded code of one source, which programs share. */
typedef struct gx_cuda_module {
    struct gx_cuda_module *next; /* the most recently used comes first */
    gx_hash key;
    size_t users;
    cu_module handle; /* NULL for a target, and until it is loaded */
    cu_function function;
    int blocks_per_sm; /* the most that fit, if its code has `block_bytes`; else 0 */
    atomic_bool is_ready;
} gx_cuda_module;

typedef struct gx_cuda_program {
    gx_cuda_module *module;
    const char *text; /* without the prelude, if this is the program that builds the module */
    double seconds;   /* about what compiling that takes */
    gx_cuda_code code;
    gx_config_choice choice;
    bool is_setup; /* it writes what later kernels take to be constant */
} gx_cuda_program;

/* As FaultReport in kernels/prelude.cuh. */
typedef struct gx_cuda_fault_report {
    int64_t value;
    uint32_t site;
} gx_cuda_fault_report;

typedef struct gx_cuda_device {
    gx_device_info info;
    gx_cuda_gpu gpu;
    int real_arch;     /* compiled for; under GX_CUDA_ARCH, the one in `gpu` is older */
    int real_sm_count; /* with a kernel file, `gpu` has that of the file's target */
    int driver_major;  /* the newest CUDA whose code can be loaded */
    gx_precision precision;
    const gx_allocator *allocator;
    size_t threads;
    gx_cuda_compiler compiler;
    bool has_compiler;
    gx_hash identity;     /* that the keys of modules start from */
    gx_kernel_file *file; /* `own_file`, one that is being filled, or NULL */
    gx_kernel_file own_file;
    const char *file_path;
    gx_cuda_cache cache;
    const gx_table *trial; /* as in gx_device_options */
    gx_mutex lock;         /* for the modules */
    gx_cuda_module *modules;

    /* None of these is set for a target. */
    gx_cuda_driver driver;
    int number;                    /* the driver's, of the GPU */
    bool records_dependent_launch; /* the driver can keep it in a graph */
    cu_context context;
    cu_stream stream;      /* `home_stream`, or `own_stream` while it is detached */
    cu_stream home_stream; /* the application's, or else `own_stream` */
    bool is_detached;
    cu_event link;        /* between those two; made when needed */
    cu_stream own_stream; /* on which recordings are made */
    char *staging;        /* pinned; small copies pass through it */
    size_t staging_size;
    size_t staging_used; /* by copies that may still be queued */
    cu_address scratch;  /* made for the first kernel that uses it */
    cu_event halfway;    /* of a download; made when needed */
    cu_address fault_claim;
    volatile gx_cuda_fault_report *fault_report;
    cu_address fault_report_address; /* as the device sees it */
    cu_event events[GX_EVENTS];      /* these two are made at the first event */
    cu_stream side_stream;
} gx_cuda_device;

static inline gx_cuda_device *gx_cuda_device_of(gx_device *device) {
    return (gx_cuda_device *)device;
}

/* Driver calls go between these, which leave the thread's own context as they found it. The
 * second returns the result of those calls as a status. */
gx_status gx_cuda_enter(gx_cuda_device *device, gx_error *error);
gx_status gx_cuda_leave(gx_cuda_device *device, cu_result result, const char *action,
                        gx_error *error);

/* Reads "sm_90", or "sm_90:114" for a card with so many SMs. */
bool gx_cuda_parse_target(const char *target, gx_cuda_gpu *out);

/* ---- precompiled.c ---- */

/* Opens the kernel file and makes `gpu` follow it, or else finds NVRTC. */
gx_status gx_cuda_open_kernels(gx_cuda_device *device, const gx_device_options *options,
                               gx_error *error);

/* Finds NVRTC for a kernel that the file lacks, or says what to rebuild. */
gx_status gx_cuda_replace_missing(gx_cuda_device *device, gx_error *error);

/* Whether the file has the kernel. Its bytes are NULL if memory ran out. */
bool gx_cuda_fetch_precompiled(const gx_cuda_device *device, gx_hash key, gx_cubin *out);

/* Adds a kernel to the file, if that is being filled. */
gx_status gx_cuda_collect(gx_cuda_device *device, gx_hash key, const gx_cubin *cubin,
                          gx_error *error);

/* ---- memory.c ---- */

/* The staging buffer and the fault word; call both inside the context. */
cu_result gx_cuda_memory_open(gx_cuda_device *device);
void gx_cuda_memory_close(gx_cuda_device *device);

gx_status gx_cuda_ensure_scratch(gx_cuda_device *device, gx_error *error);

cu_address gx_cuda_span_address(gx_span span);
gx_status gx_cuda_find_on_device(gx_cuda_device *device, void *address, cu_address *out,
                                 gx_error *error);

gx_status gx_cuda_alloc(gx_device *handle, uint64_t size, gx_block **out, gx_error *error);
gx_status gx_cuda_alloc_pinned(gx_device *handle, uint64_t size, gx_block **out, gx_error *error);
void gx_cuda_free(gx_device *handle, gx_block *block);
gx_status gx_cuda_write(gx_device *handle, gx_span to, const void *bytes, gx_error *error);
gx_status gx_cuda_read(gx_device *handle, gx_span from, void *bytes, gx_error *error);
gx_status gx_cuda_copy(gx_device *handle, gx_span to, gx_span from, gx_error *error);
gx_status gx_cuda_wait(gx_device *handle, gx_fault *fault, gx_error *error);
gx_status gx_cuda_import_block(gx_device *handle, void *address, uint64_t size, gx_block **block,
                               gx_error *error);
void *gx_cuda_address(gx_device *handle, gx_span span);

/* ---- events.c ---- */

gx_status gx_cuda_record_event(gx_device *handle, size_t event, gx_span from, gx_error *error);
gx_status gx_cuda_read_at_event(gx_device *handle, size_t event, gx_span from, void *bytes,
                                bool *has_fault, gx_error *error);
gx_status gx_cuda_detach(gx_device *handle, bool follows, gx_error *error);
gx_status gx_cuda_signal(gx_device *handle, gx_error *error);
void gx_cuda_attach(gx_device *handle);
bool gx_cuda_is_idle(gx_device *handle);
void gx_cuda_events_close(gx_cuda_device *device); /* inside the context */

/* ---- tuned.c ---- */

/* Sets the program's code and choice, and prints its source into `text`, which is empty. The
 * configuration is that of GX_CUDA_CONFIG, or else of the device's trial or the kernel's record.
 * With a kernel file, which has the defaults, records do not count. */
gx_status gx_cuda_generate_tuned(const gx_cuda_device *device, const gx_cuda_problem *problem,
                                 gx_cuda_program *program, gx_text *text, gx_error *error);

gx_config_choice gx_cuda_choice(const gx_program *program);
gx_status gx_cuda_record_choice(gx_device *handle, gx_config_choice choice, gx_error *error);

/* ---- programs.c ---- */

gx_status gx_cuda_compile(gx_device *handle, gx_algebra *algebra, const gx_kernel *kernels,
                          size_t count, gx_program **programs, size_t *declined, gx_error *error);
gx_status gx_cuda_build(gx_device *handle, const gx_build *job, gx_error *error);
double gx_cuda_estimate_build(gx_device *handle, gx_program *const *programs, size_t count);
void gx_cuda_release(gx_device *handle, gx_program *program);
const char *gx_cuda_describe(const gx_program *program);

/* A kernel that is not generated: `preamble` sets the constants of `text`. It
 * stays loaded until a program is released. */
gx_status gx_cuda_fixed_kernel(gx_cuda_device *device, const char *preamble, const char *text,
                               const char *entry, cu_function *out, gx_error *error);

/* Unloads modules that no program uses, but for the `kept` most recent ones. */
void gx_cuda_drop_modules(gx_cuda_device *device, size_t kept);

/* ---- blockwise.c ---- */

gx_status gx_cuda_convert_blocks(gx_device *handle, const gx_blockwise_job *job, gx_error *error);

/* ---- peaks.c ---- */

gx_peaks gx_cuda_peaks(gx_device *handle);

/* ---- launch.c ---- */

gx_status gx_cuda_launch(gx_device *handle, const gx_launch *launches, size_t count,
                         gx_error *error);
gx_status gx_cuda_capture(gx_device *handle, const gx_launch *launches, size_t count,
                          gx_recording **out, gx_error *error);
gx_status gx_cuda_replay(gx_device *handle, gx_recording *recording, gx_error *error);
void gx_cuda_discard(gx_device *handle, gx_recording *recording);

#endif
