/* graphexec: runs ONNX models on CUDA, WebGPU or the CPU.
 *
 * Load a gx_model, open a gx_executor on it, set its inputs, run, and read the outputs. A call
 * that can fail returns a status and, if `error` is not NULL, says there what went wrong and
 * where. The library never prints, exits or aborts. Enumerations and the structs that the library
 * hands out by pointer may gain members at their end. */
#ifndef GRAPHEXEC_H
#define GRAPHEXEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define GX_API __attribute__((visibility("default")))
#else
#define GX_API
#endif

/* The library's version, such as "0.1.0". */
GX_API const char *gx_version(void);

/* ---- Errors ---- */

typedef enum gx_status {
    GX_OK = 0,
    GX_INVALID_ARGUMENT = 1, /* the call itself is wrong */
    GX_INVALID_MODEL = 2,    /* not an ONNX model, or one that breaks the specification */
    GX_INVALID_INPUT = 3,    /* an input is missing, or its name, type or shape does not fit */
    GX_UNSUPPORTED = 4,      /* valid, but the chosen backends or mode cannot run it */
    GX_UNAVAILABLE = 5,      /* a named backend has no device or driver here */
    GX_IO_ERROR = 6,         /* a file could not be read or written */
    GX_NO_MEMORY = 7,        /* on the host or on the device */
    GX_FAULT = 8,            /* a node met a bad value, such as an index out of range */
    GX_DEVICE_ERROR = 9,     /* the driver reported a failure */
    GX_INTERNAL = 10,        /* a bug in graphexec */
    GX_DEVICE_LOST = 11,     /* the device was reset or destroyed, with all that it held */
    GX_CONTEXT_FULL = 12,    /* a decoder's sequence has no room for another token */
    GX_CANCELLED = 13,       /* by a call from another thread, or by the time limit */
    GX_POOL_EMPTY = 14       /* a sequence stopped for want of a cache page; the others went on */
} gx_status;

typedef struct gx_error {
    gx_status status;
    char message[1020];
} gx_error;

/* ---- Tensors ---- */

/* Element types have ONNX's numbers. Those under 8 bits are packed, first in the lowest bits. */
typedef enum gx_dtype {
    GX_NONE = 0, /* an optional that holds nothing, or a type that the model does not declare */
    GX_F32 = 1,
    GX_U8 = 2,
    GX_I8 = 3,
    GX_U16 = 4,
    GX_I16 = 5,
    GX_I32 = 6,
    GX_I64 = 7,
    GX_STRING = 8, /* elements are gx_string */
    GX_BOOL = 9,   /* one byte, 0 or 1 */
    GX_F16 = 10,
    GX_F64 = 11,
    GX_U32 = 12,
    GX_U64 = 13,
    GX_COMPLEX64 = 14,
    GX_COMPLEX128 = 15,
    GX_BF16 = 16,
    GX_F8E4M3FN = 17,
    GX_F8E4M3FNUZ = 18,
    GX_F8E5M2 = 19,
    GX_F8E5M2FNUZ = 20,
    GX_U4 = 21,
    GX_I4 = 22,
    GX_F4E2M1 = 23,
    GX_F8E8M0 = 24,
    GX_U2 = 25,
    GX_I2 = 26,
    GX_F6E2M3 = 27, /* in the low bits of a byte each, though files pack them; so is the next */
    GX_F6E3M2 = 28,
    GX_SEQUENCE = 1000, /* of rank 1; elements are gx_tensor */
    GX_MAP = 1001       /* of shape [2]; elements are gx_tensor: the keys, then the values */
} gx_dtype;

/* UTF-8 text that need not end in a zero byte. */
typedef struct gx_string {
    const char *bytes;
    size_t size;
} gx_string;

typedef enum gx_memory {
    GX_MEMORY_HOST = 0,
    GX_MEMORY_CUDA = 1,  /* a device pointer in the primary context of the executor's GPU */
    GX_MEMORY_WEBGPU = 2 /* a WGPUBuffer of the `webgpu_device` in the executor's options */
} gx_memory;

/* A view of dense, row-major data. It owns nothing. */
typedef struct gx_tensor {
    gx_dtype type;
    gx_memory memory;
    size_t rank;
    const int64_t *shape;
    void *data;
} gx_tensor;

/* The name that ONNX gives a type, such as "float16". */
GX_API const char *gx_dtype_name(gx_dtype type);

/* Copies between numeric tensors of one type and shape, each on the host or on that GPU. It uses
 * CUDA's legacy default stream, and waits. */
GX_API gx_status gx_tensor_copy(const gx_tensor *to, const gx_tensor *from, int cuda_device,
                                gx_error *error);

/* ---- DLPack ---- */

struct DLManagedTensor;
struct DLManagedTensorVersioned;

/* A view of a DLTensor, which must be dense and row-major, on the CPU or on CUDA. */
GX_API gx_status gx_dlpack_view(const void *dl_tensor, gx_tensor *out, gx_error *error);

/* A new tensor with the type, shape and kind of memory of `like`, and contents that are not set.
 * It belongs to no model, so host memory comes from malloc. gx_dlpack_free() calls its deleter. */
GX_API gx_status gx_dlpack_new(const gx_tensor *like, int cuda_device, struct DLManagedTensor **out,
                               gx_error *error);
GX_API void gx_dlpack_free(struct DLManagedTensor *tensor);

/* As gx_dlpack_view(), for DLPack 1. A NULL `is_read_only` says that the view may be written to,
 * and refuses a tensor that is read-only. */
GX_API gx_status gx_dlpack_view_versioned(const struct DLManagedTensorVersioned *tensor,
                                          gx_tensor *out, bool *is_read_only, gx_error *error);

/* Describes memory of the caller's for DLPack 1, with no copy. The deleter, which
 * gx_dlpack_free_versioned() calls, calls `release` unless that is NULL. A failure does not. */
GX_API gx_status gx_dlpack_lend(const gx_tensor *tensor, int cuda_device, bool is_read_only,
                                void (*release)(void *context), void *context,
                                struct DLManagedTensorVersioned **out, gx_error *error);
GX_API void gx_dlpack_free_versioned(struct DLManagedTensorVersioned *tensor);

/* ---- Models ---- */

/* The source of all host memory. It is called from several threads at once. */
typedef struct gx_allocator {
    void *context;
    void *(*allocate)(void *context, size_t size); /* aligned as by malloc; NULL on failure */
    void (*release)(void *context, void *memory);
} gx_allocator;

typedef struct gx_initializer {
    const char *name;
    gx_tensor tensor; /* of numbers, on the host */
} gx_initializer;

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_load_options {
    size_t size;
    const gx_allocator *allocator; /* copied; the model's executors use it too. NULL: malloc */
    const char *data_folder;       /* holds the external data. NULL: the model file's folder */
    const char *const *plugins;    /* paths, then a NULL; see graphexec_plugin.h. May be NULL */
    uint64_t memory_limit;         /* the most bytes that loading may hold; 0: what is free */

    /* Copied in the place of the main graph's dense initializers of the same names, types and
     * shapes, whose own data is not read and need not exist. */
    const gx_initializer *initializers;
    size_t initializer_count;

    uint64_t seed; /* for random nodes that have none; 0: a new one from the system for each run */

    /* What the model will be run with, or NULL. A GPU that they choose starts while it loads. */
    const struct gx_options *run;
} gx_load_options;

/* A loaded model never changes, so threads may share it. */
typedef struct gx_model gx_model;

/* Loads an ONNX model; `options` may be NULL. `bytes` is not needed once the call returns. Large
 * external weights are read when a run first needs them: if their file has been written to since,
 * that run gives GX_IO_ERROR. */
GX_API gx_status gx_model_load(const char *path, const gx_load_options *options, gx_model **out,
                               gx_error *error);
GX_API gx_status gx_model_load_memory(const void *bytes, size_t size,
                                      const gx_load_options *options, gx_model **out,
                                      gx_error *error);
GX_API void gx_model_free(gx_model *model);

/* An input or output as the model declares it. It lives as long as the model. */
typedef struct gx_port {
    const char *name;
    gx_dtype type;
    bool has_shape;   /* false where even the rank is open */
    bool is_required; /* false for an input that has a default value or is an ONNX optional */
    size_t rank;
    const int64_t *shape;         /* -1 for a size that is open */
    const char *const *dim_names; /* the name of each open size; "" where there is none */
    const char *type_text;        /* as ONNX writes it, such as "seq(tensor(float))"; or "" */
} gx_port;

/* An index past the end gives NULL. */
GX_API size_t gx_model_input_count(const gx_model *model);
GX_API const gx_port *gx_model_input(const gx_model *model, size_t index);
GX_API size_t gx_model_output_count(const gx_model *model);
GX_API const gx_port *gx_model_output(const gx_model *model, size_t index);

typedef struct gx_property {
    const char *key;
    const char *value;
} gx_property;

/* What the file says about itself; "" or 0 where it is silent. It lives as long as the model. */
typedef struct gx_metadata {
    const char *producer;
    const char *domain;
    const char *description;
    const char *graph_name;
    const char *graph_description;
    int64_t version;
    size_t property_count;
    const gx_property *properties;
} gx_metadata;

GX_API const gx_metadata *gx_model_metadata(const gx_model *model);

/* The real path of each file of external data; NULL past the last. */
GX_API const char *gx_model_data_file(const gx_model *model, size_t index);

/* ---- Backends ---- */

typedef struct gx_backend_report {
    const char *name;
    bool is_available;
    bool is_default;   /* the default order uses it */
    char detail[1020]; /* its device, or the cause and the cure */
} gx_backend_report;

/* Tries to open backend number `index` of the default order; false past the last. */
GX_API bool gx_backend_probe(size_t index, gx_backend_report *out);

/* ---- Running ---- */

typedef enum gx_mode {
    GX_MODE_AUTO = 0,   /* eager at first; records a stage when it runs for the second time */
    GX_MODE_EAGER = 1,  /* launches kernel by kernel */
    GX_MODE_CAPTURE = 2 /* records at once; GX_UNSUPPORTED where nothing can be recorded */
} gx_mode;

/* How float32 matmuls, convolutions and attention may be computed. Sums stay in float32. */
typedef enum gx_precision {
    GX_PRECISION_MODEL = 0,
    GX_PRECISION_TF32 = 1,
    GX_PRECISION_FP16 = 2,
    GX_PRECISION_BF16 = 3
} gx_precision;

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_options {
    size_t size;
    const char *backends; /* by preference, such as "cuda,webgpu"; NULL: the best available */
    gx_mode mode;
    gx_precision precision;
    size_t threads;           /* the most host threads to use; 0: one for each usable CPU */
    const char *cache_folder; /* for compiled kernels. NULL: the user's cache; "": none */
    bool no_fallback;         /* refuse a node that would leave the first backend */

    /* Optional: the application's WGPUDevice and its WGPUAdapter, for the webgpu backend. */
    void *webgpu_device;
    void *webgpu_adapter;

    int cuda_device; /* the GPU's number */

    /* A CUstream of its primary context, on which all work is queued; it must outlive the executor.
     * NULL: one of our own. 1: the legacy default stream. */
    void *cuda_stream;

    uint64_t memory_limit; /* the most bytes to hold on the host, and on each device; 0: all free */
    uint64_t time_limit_ms; /* after which a run gives GX_CANCELLED; 0: none */

    /* Optional. Is asked wherever the time limit is checked, often and on several threads at once.
     * True makes the run give GX_CANCELLED. */
    bool (*should_stop)(void *context);
    void *stop_context;

    /* From gx_model_compile() or gx_decoder_compile(); may be NULL. With it, CUDA needs NVRTC only
     * for the kernels that it lacks. */
    const char *kernel_file;

    /* A run at new sizes waits for the kernels that suit them, so that no result depends on how
     * far the compiler has got. Otherwise general kernels serve meanwhile. */
    bool waits_for_kernels;
} gx_options;

/* An executor serves one thread at a time. Those of one model share its weights, and a gx_session
 * keeps one for each thread. */
typedef struct gx_executor gx_executor;

/* Prepares to run `model`, which must outlive the executor; `options` may be NULL. Planning and
 * compiling wait for the first run, when the sizes are known. */
GX_API gx_status gx_executor_open(const gx_model *model, const gx_options *options,
                                  gx_executor **out, gx_error *error);
GX_API void gx_executor_close(gx_executor *executor);

/* The name of each backend that it uses, by preference; NULL past the last, which is "cpu_ref". */
GX_API const char *gx_executor_backend(const gx_executor *executor, size_t index);

/* Binds an input for all later runs. The shape is copied. The data is borrowed and read by each
 * run, so it may change between runs; work that writes it on a device must have finished, or be
 * queued on `cuda_stream`. Only an output of the last run is copied. A NULL `tensor` unbinds it. */
GX_API gx_status gx_executor_set_input(gx_executor *executor, const char *name,
                                       const gx_tensor *tensor, gx_error *error);

/* Makes `output` a state: each successful run's value becomes the next run's `input`, without
 * leaving its device. gx_executor_set_input() gives the first value, and resets it. */
GX_API gx_status gx_executor_feed_back(gx_executor *executor, const char *output, const char *input,
                                       gx_error *error);

/* Later runs leave out an output that is not wanted, and all that only it needs. If it is fed back,
 * its state stays as it is. */
GX_API gx_status gx_executor_want_output(gx_executor *executor, size_t index, bool is_wanted,
                                         gx_error *error);

/* Runs the model and waits for it. A failed run has no outputs and advances no state, and the
 * executor can run again. */
GX_API gx_status gx_executor_run(gx_executor *executor, gx_error *error);

/* Gives an output of the last run in the memory that you ask for, copying it there if need be.
 * Its shape and data are the executor's, and last until the next run. */
GX_API gx_status gx_executor_output(gx_executor *executor, size_t index, gx_memory memory,
                                    gx_tensor *out, gx_error *error);

/* The same with only the type and shape, so that nothing is copied. */
GX_API gx_status gx_executor_output_shape(const gx_executor *executor, size_t index, gx_tensor *out,
                                          gx_error *error);

/* Copies a numeric output into the caller's tensor, of the same type and shape, and waits. */
GX_API gx_status gx_executor_copy_output(gx_executor *executor, size_t index, const gx_tensor *into,
                                         gx_error *error);

/* Offers the next run a tensor. If the output turns out to have its type and shape, it may be
 * computed there, and copying it there then costs nothing. On the host it must overlap no input.
 * CUDA takes an address from the second run on that it is offered to. The data must last for as
 * long as that output is read. NULL withdraws the offer. */
GX_API gx_status gx_executor_offer_output(gx_executor *executor, size_t index,
                                          const gx_tensor *memory, gx_error *error);

/* Makes the run in progress, if any, give GX_CANCELLED: soon on the CPU, and on a GPU before its
 * next stage. Any thread or signal handler may call it. */
GX_API void gx_executor_cancel(gx_executor *executor);

/* Frees the working memory and the last run's outputs. Plans, weights, inputs and states stay. */
GX_API void gx_executor_trim(gx_executor *executor);

/* ---- Runs that do not wait ---- */

/* As gx_executor_run(), but on CUDA returns once the last kernels are queued, unless there is
 * state. Inputs on the host have been read by then, and the outputs' shapes are known. A run with
 * tensors on the GPU takes its place in the order of `cuda_stream`. */
GX_API gx_status gx_executor_start(gx_executor *executor, gx_error *error);

/* As gx_executor_copy_output(), but does not wait. A tensor on the GPU is filled in the order of
 * `cuda_stream`, and one on the host by gx_executor_finish(), until which it must last. */
GX_API gx_status gx_executor_queue_output(gx_executor *executor, size_t index,
                                          const gx_tensor *into, gx_error *error);

/* Whether the device has done the run that was started. */
GX_API bool gx_executor_is_done(gx_executor *executor);

/* Waits for that run, and gives its fault if it had one. Reading an output does so too. Running
 * again, planning, trimming, releasing or closing waits for it and drops it. */
GX_API gx_status gx_executor_finish(gx_executor *executor, gx_error *error);

/* ---- A session, which threads may share ---- */

/* It opens an executor for each thread that is in it at once, and keeps them for later calls. */
typedef struct gx_session gx_session;

/* Opens the first executor. `model` must outlive the session; `options` are copied, and may be
 * NULL. Close it only when no call is in it and no executor is lent. */
GX_API gx_status gx_session_open(const gx_model *model, const gx_options *options, gx_session **out,
                                 gx_error *error);
GX_API void gx_session_close(gx_session *session);

/* Runs on `inputs`, which has a tensor or NULL for each of the model's. `outputs` likewise has the
 * caller's tensor for each that is wanted, of the right type and shape and apart from all others.
 */
GX_API gx_status gx_session_run(gx_session *session, const gx_tensor *const *inputs,
                                const gx_tensor *const *outputs, gx_error *error);

/* Lends an executor that no other thread has, with no input bound and every output wanted. Its
 * outputs last until it is released. */
GX_API gx_status gx_session_acquire(gx_session *session, gx_executor **out, gx_error *error);
GX_API void gx_session_release(gx_session *session, gx_executor *executor);

/* Lends one only if none has to be opened for it, and so never takes long; else NULL. */
GX_API gx_executor *gx_session_try_acquire(gx_session *session);

/* Closes the executors that are not lent, but for one, which frees its working memory. */
GX_API void gx_session_trim(gx_session *session);

/* ---- Where each node runs, and why ---- */

typedef struct gx_decline {
    const char *backend;
    const char *reason;
} gx_decline;

typedef struct gx_placement {
    const char *name;
    const char *op;
    const char *backend; /* "folded" for a node that no longer runs */
    size_t decline_count;
    const gx_decline *declines; /* from the backends that were asked before it */
    bool is_fallback;           /* a built-in backend is among those */
} gx_placement;

/* One launch, or one node on the host. In a loop's body, it is that of one turn. */
typedef struct gx_timing {
    const char *backend;
    size_t node_count;
    const size_t *nodes; /* positions in the plan's nodes */
    double microseconds;
} gx_timing;

typedef struct gx_plan {
    size_t node_count;
    const gx_placement *const *nodes; /* one for each node of the file, in the file's order */
    size_t launches;                  /* device kernels and host nodes in one run */
    size_t stages;                    /* stretches of the run that stay on one backend */
    size_t captured_stages;           /* those that this mode records and replays */
    size_t fallback_count;            /* nodes that compute on another backend than the first */
    uint64_t weight_bytes;            /* on devices */
    uint64_t working_bytes;           /* for all other tensors */
    size_t timing_count;              /* 0, except from gx_executor_time() */
    const gx_timing *const *timings;  /* in running order */
} gx_plan;

/* Plans and compiles for the inputs now bound. Where a size or a branch depends on computed
 * data, it runs the model up to there, but advances no state. The plan is the executor's, and
 * lasts until this is called again. */
GX_API gx_status gx_executor_plan(gx_executor *executor, const gx_plan **out, gx_error *error);

/* As gx_executor_plan(), and also times each launch, which takes as long as several runs. */
GX_API gx_status gx_executor_time(gx_executor *executor, const gx_plan **out, gx_error *error);

/* ---- Where numbers go wrong ---- */

typedef struct gx_finding {
    const char *name; /* of a node of the file */
    const char *op;
    const char *backend;
    const char *reason;
    double error; /* at the worst element, relative to it and its tensor; may be infinite */
    size_t fused_count;
    const char *const *fused; /* the nodes that were computed with it, and share the suspicion */
} gx_finding;

typedef struct gx_check {
    /* NULL when all is well. Else the first node that disagrees with the oracle on the inputs that
     * it really got, or that makes the NaN or infinity which reaches an output. */
    const gx_finding *first_divergence;
    const gx_finding *first_non_finite; /* made from finite inputs, harmless or not; or NULL */
    size_t values_compared;
    size_t values_random; /* not compared, as they depend on random numbers */
    double worst_error;   /* among the values that agree */
    double output_error;  /* relative L2, of the worst output against a run of the oracle alone */
    bool wrote_test;
} gx_check;

/* Runs the model as an executor with these `options` would, fused and captured, and compares each
 * kernel with plain loops on the host. `inputs` has a host tensor, or NULL, for each of the model's
 * inputs. A divergence is no failure of the call; if `folder` is not NULL, its nodes and data are
 * written there as an ONNX test, never over another. Free the result with gx_check_free(). */
GX_API gx_status gx_model_check(const gx_model *model, const gx_options *options,
                                const gx_tensor *const *inputs, const char *folder, gx_check **out,
                                gx_error *error);
GX_API void gx_check_free(gx_check *check);

#ifdef __cplusplus
}
#endif

#include "graphexec_decoder.h"

#include "graphexec_compile.h"

#endif
