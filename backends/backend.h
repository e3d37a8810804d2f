/* What a device backend gives the planner and the executor. They use nothing else of it.
 * All work on a device runs in the order in which it was asked for. */
#ifndef GX_BACKENDS_BACKEND_H
#define GX_BACKENDS_BACKEND_H

#include "backends/nf4_convert.h"
#include "backends/routine.h"
#include "base/limits/watch.h"
#include "ir/fusion/fusion.h"

#define GX_EVENTS 2

/* Each backend defines what these point to, and casts. */
typedef struct gx_device gx_device;
typedef struct gx_block gx_block;     /* of device memory */
typedef struct gx_program gx_program; /* a compiled kernel */
typedef struct gx_recording gx_recording;

typedef struct gx_device_options {
    const gx_allocator *allocator; /* outlives the device */
    gx_precision precision;
    size_t threads;           /* at least 1 */
    const char *cache_folder; /* as in gx_options */
    const char *target;       /* such as "sm_90": claim and compile only, with no device */
    void *webgpu_device;      /* the rest as in gx_options */
    void *webgpu_adapter;
    int cuda_device;
    void *cuda_stream;

    /* Or NULL; for a backend that `shares_by_donor`. Its allocator must outlive this device too. */
    const gx_device *donor;

    /* Or NULL. A backend that can may cut a kernel short by it, and give GX_CANCELLED. */
    const gx_watch *watch;

    /* Or NULL. Takes the place of the recorded choices: a gx_config_choice for each `kernel`, and
     * the default for those that it lacks. It outlives the device. */
    const gx_table *trial;

    const char *kernel_file; /* as in gx_options; it outlives the device */

    /* Or NULL. Takes the place of that file, and gets each kernel that it lacks. */
    struct gx_kernel_file *collected;
} gx_device_options;

/* Which of its candidate configurations a kernel has. */
typedef struct gx_config_choice {
    gx_hash kernel; /* stands for the kernel, its candidates and the device */
    size_t count;   /* of candidates; below 2 there is nothing to choose */
    size_t rank;    /* by the backend's estimate, so 0 is the default */
} gx_config_choice;

/* The device's own, and up to date for as long as it is open. */
typedef struct gx_device_info {
    char description[160];
    bool is_software;        /* emulated on the CPU, so the default order passes it over */
    bool is_host;            /* the CPU itself: all work is done when a call returns */
    bool is_absent;          /* opened for a target: nothing can be allocated or launched */
    bool is_adopted;         /* the application's own, so it cannot be replaced once lost */
    gx_memory memory;        /* what `import` and `address` deal in; GX_MEMORY_HOST for neither */
    bool has_handles;        /* those two take and give handles of buffers, not addresses */
    uint64_t alignment;      /* of the offset of a span in a launch; at least 16 */
    uint64_t block_limit;    /* the largest block, in bytes */
    uintptr_t memory_domain; /* devices with the same, unless 0, can use each other's blocks */
    gx_fusion_policy fusion;
    bool has_clock; /* that `time_launches` can read */

    /* One more thread may `claim`, `compile` and `build` while the device runs other programs. */
    bool builds_in_background;

    _Atomic uint64_t kernels_compiled; /* so far, not counting those that a cache supplied */
    _Atomic uint64_t kernels_loaded;   /* distinct kernels so far, from wherever */
    atomic_bool is_lost; /* a call has given GX_DEVICE_LOST; all that can be done is to free */
} gx_device_info;

/* The most that a device can do in a second; 0 where that is not known. */
typedef struct gx_peaks {
    double bytes;             /* read from and written to its memory */
    double single_operations; /* in float32 matmuls, at the precision that it was opened with */
    double half_operations;   /* in 16-bit ones */
    bool is_measured;         /* rather than reckoned from its clocks */
} gx_peaks;

typedef struct gx_span {
    gx_block *block;
    uint64_t offset;
    uint64_t size; /* may be 0 */
} gx_span;

typedef struct gx_launch {
    const gx_program *program;
    const gx_span *spans; /* for each slot of its kernel */
    gx_span parameters;   /* the value of every symbol, by number, as int64 */
    uint32_t first_site;  /* added to the position of a fault's site; at least 1 */

    /* The grid must serve all values of the symbols in these ranges: see gx_dim_capacity(). */
    const int64_t *low;
    const int64_t *high;
} gx_launch;

/* The first bad value since the last wait. */
typedef struct gx_fault {
    uint32_t site; /* 0 for none */
    int64_t value;
} gx_fault;

/* Programs from one call of `compile`, which are to be built. */
typedef struct gx_build {
    gx_program *const *programs;
    size_t count;
    size_t threads;
    const gx_watch *background; /* NULL on the device's own thread; else it may end the build */
} gx_build;

/* A node as it is offered to a backend. */
typedef struct gx_offer {
    gx_algebra *algebra;
    const gx_node *node;
    size_t prim_count;
    gx_prim *const *prims; /* its sources, then all that it lowers to */
} gx_offer;

typedef struct gx_backend {
    const char *name;
    gx_memory memory; /* the application's that its devices can deal in; GX_MEMORY_HOST for none */

    /* Two of its devices can use each other's blocks only if one was the other's `donor`. */
    bool shares_by_donor;

    /* Optional. Does ahead of `open` what that does only once in a process, and reports nothing. */
    void (*start)(const gx_device_options *options);

    /* GX_UNAVAILABLE says the cause and the cure. */
    gx_status (*open)(const gx_device_options *options, gx_device **out, gx_error *error);
    void (*close)(gx_device *device);
    const gx_device_info *(*info)(const gx_device *device);

    /* Optional, for a device that `is_host` and has `address`. It is asked before the node is
     * lowered, and may record guards. */
    gx_routine_choice (*find_routine)(gx_device *device, const gx_inference *node);

    /* NULL accepts. Otherwise a reason that a user can act on, static or in the algebra's arena. */
    const char *(*claim)(gx_device *device, const gx_offer *offer);

    /* Compiles a program for each kernel. It runs under the guard of the algebra's arena, may
     * record guards, and programs may refer to the algebra. GX_UNSUPPORTED declines kernel number
     * `*declined`. On any failure the caller releases the programs that are not NULL. */
    gx_status (*compile)(gx_device *device, gx_algebra *algebra, const gx_kernel *kernels,
                         size_t count, gx_program **programs, size_t *declined, gx_error *error);
    void (*release)(gx_device *device, gx_program *program);

    /* Optional, both or neither. The slow part of compiling, which leaves the algebra alone and
     * must come before a launch. Two threads may build the same programs at once. The estimate is
     * of the processor's seconds, and is 0 if all are at hand or in a cache. */
    gx_status (*build)(gx_device *device, const gx_build *job, gx_error *error);
    double (*estimate_build)(gx_device *device, gx_program *const *programs, size_t count);

    /* Optional. The configuration that a program was compiled with, in the algebra's arena. */
    const char *(*describe)(const gx_program *program);

    /* Optional, both or neither. A recorded choice holds for later compiles, in any process. */
    gx_config_choice (*choice)(const gx_program *program);
    gx_status (*record_choice)(gx_device *device, gx_config_choice choice, gx_error *error);

    /* A block may be freed while work that uses it is still queued. */
    gx_status (*alloc)(gx_device *device, uint64_t size, gx_block **out, gx_error *error);
    void (*free)(gx_device *device, gx_block *block);

    /* Offsets are aligned; sizes are any. `bytes` is done with on return, so `read` waits. */
    gx_status (*write)(gx_device *device, gx_span to, const void *bytes, gx_error *error);
    gx_status (*read)(gx_device *device, gx_span from, void *bytes, gx_error *error);
    gx_status (*copy)(gx_device *device, gx_span to, gx_span from, gx_error *error);

    /* Neither compiles nor blocks. */
    gx_status (*launch)(gx_device *device, const gx_launch *launches, size_t count,
                        gx_error *error);

    /* Waits for all work, then reads the fault word and clears it. */
    gx_status (*wait)(gx_device *device, gx_fault *fault, gx_error *error);

    /* Optional. Records without running; discard it before its blocks or programs go. */
    gx_status (*capture)(gx_device *device, const gx_launch *launches, size_t count,
                         gx_recording **out, gx_error *error);
    gx_status (*replay)(gx_device *device, gx_recording *recording, gx_error *error);
    void (*discard)(gx_device *device, gx_recording *recording);

    /* Optional. `import` makes a block of an application's memory, which `free` leaves alone. If
     * `*block` is not NULL it is an earlier import, and is pointed here without allocating. */
    gx_status (*import)(gx_device *device, void *address, uint64_t size, gx_block **block,
                        gx_error *error);
    void *(*address)(gx_device *device, gx_span span);

    /* Optional. Its `memory` for tensors that belong to the application, and so to no open device.
     * `free_loose` waits for the work that may use it. A copy may have one end on the host. */
    gx_status (*alloc_loose)(int ordinal, size_t size, void **out, gx_error *error);
    void (*free_loose)(int ordinal, void *address);
    gx_status (*copy_loose)(int ordinal, const gx_tensor *to, const gx_tensor *from, size_t size,
                            gx_error *error);

    /* Optional. A block like any other, but in pinned host memory, which kernels reach slowly. */
    gx_status (*alloc_pinned)(gx_device *device, uint64_t size, gx_block **out, gx_error *error);

    /* Optional, both or neither. Host memory as a block, with no copy, which is never given to
     * `free`. GX_READ_SLACK bytes follow it, unless each program that gets it stays within it. */
    gx_block *(*borrow)(const void *bytes);
    bool (*stays_within)(const gx_program *program, size_t slot);

    /* Optional. Queues the job, whose arrays are in the memory that `import` deals in. */
    gx_status (*convert_blocks)(gx_device *device, const gx_blockwise_job *job, gx_error *error);

    /* Optional. `record_event` notes the work queued so far under a number below GX_EVENTS.
     * `read_at_event` waits for only that, and reads the same span, which later work leaves alone.
     * It says whether any work has faulted by then, and leaves the fault word as it is. */
    gx_status (*record_event)(gx_device *device, size_t event, gx_span from, gx_error *error);
    gx_status (*read_at_event)(gx_device *device, size_t event, gx_span from, void *bytes,
                               bool *has_fault, gx_error *error);

    /* Optional, all or none. After `detach`, work goes to a queue that the application does not
     * share, and with `follows` comes after what the application has queued so far. `signal` makes
     * the application's later work wait for all of that. `attach` ends this, once all is done. */
    gx_status (*detach)(gx_device *device, bool follows, gx_error *error);
    gx_status (*signal)(gx_device *device, gx_error *error);
    void (*attach)(gx_device *device);
    bool (*is_idle)(gx_device *device); /* `wait` would return at once */

    /* Optional, for profiles. */
    gx_peaks (*peaks)(gx_device *device);

    /* Optional. Runs the launches as a replay would, and gives the time that each adds. */
    gx_status (*time_launches)(gx_device *device, const gx_launch *launches, size_t count,
                               double *microseconds, gx_error *error);

    /* Optional, for tests: destroys the device as a reset of the driver would. */
    void (*lose)(gx_device *device);
} gx_backend;

extern const gx_backend gx_cuda_backend;
extern const gx_backend gx_webgpu_backend;
extern const gx_backend gx_cpu_backend;

#endif
