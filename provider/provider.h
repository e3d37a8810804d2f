/* An execution provider for ONNX Runtime. Each part of a graph that it claims is written as an ONNX
 * model, and run through the public API. A NULL OrtStatus is success. */
#ifndef GX_PROVIDER_H
#define GX_PROVIDER_H

#include <graphexec.h>
#include <onnxruntime_c_api.h>

enum {
    /* The interface that we use and claim, however new the headers or the host: that of 1.23. */
    EP_API_VERSION = 23,
    EP_MAX_RANK = 16,
    EP_NVIDIA = 0x10de,
    EP_ON_HOST = -1 /* in the place of a GPU's number */
};

/* CUDA's legacy default stream. gx_tensor_copy() works on it, and so do all runs. */
#define EP_STREAM ((void *)1) /* NOLINT(performance-no-int-to-ptr) */

#define EP_TRY(call)                                                                               \
    do {                                                                                           \
        OrtStatus *failure_ = (call);                                                              \
        if (failure_)                                                                              \
            return failure_;                                                                       \
    } while (0)

/* The provider of one session. */
typedef struct ep_session {
    OrtEp base;
    const OrtApi *ort;
    const OrtLogger *logger;
    const char *name;
    int gpu;                    /* that holds the session's tensors, or EP_ON_HOST */
    OrtKeyValuePairs *settings; /* own the strings in `options` */
    gx_options options;

    /* Before 1.24.4 the host numbers the parts of each offer from 0, and fails on a repeat. */
    bool repeats_names;
    bool has_compiled;
} ep_session;

/* ---- support.c ---- */

__attribute__((format(printf, 3, 4))) OrtStatus *ep_fail(const OrtApi *ort, OrtErrorCode code,
                                                         const char *format, ...);
OrtStatus *ep_no_memory(const OrtApi *ort);
OrtStatus *ep_status(const OrtApi *ort, gx_status status, const gx_error *error);

/* Zeroed allocations that are freed together. */
typedef struct ep_scratch {
    const OrtApi *ort;
    union ep_allocation *newest;
} ep_scratch;

/* NULL if memory has run out. */
void *ep_allocate(ep_scratch *scratch, size_t count, size_t size);
void ep_scratch_free(ep_scratch *scratch);

/* ---- graph.c ---- */

typedef struct ep_nodes {
    const OrtNode **items;
    size_t count;
} ep_nodes;

/* A value as its graph declares it. One that a node leaves out has no `info`, and the name "". */
typedef struct ep_value {
    const OrtValueInfo *info;
    const char *name;
    const OrtTensorTypeAndShapeInfo *tensor; /* NULL unless it is a tensor */
    gx_dtype type;                           /* GX_NONE unless we can exchange it with the host */
    size_t rank;                             /* also 0 where it is unknown */
} ep_value;

typedef struct ep_values {
    ep_value *items;
    size_t count;
} ep_values;

typedef enum ep_side {
    EP_INPUTS,
    EP_OUTPUTS,
    EP_CAPTURES /* what a node's subgraphs read from outside */
} ep_side;

OrtStatus *ep_list_nodes(ep_scratch *scratch, const OrtGraph *graph, ep_nodes *out);
OrtStatus *ep_list_values(ep_scratch *scratch, const OrtNode *node, ep_side side, ep_values *out);

/* Sorts by name, and drops repeats and values that are left out. */
void ep_keep_distinct(ep_values *values);

/* Sets all but the memory. `shape` has room for EP_MAX_RANK sizes. */
OrtStatus *ep_view(const OrtApi *ort, const OrtValue *value, int64_t *shape, gx_tensor *out);

/* ---- model.c ---- */

/* Nodes of `graph` as a model of their own. They read only `inputs` and constants. */
typedef struct ep_piece {
    const OrtGraph *graph;
    ep_nodes nodes;
    ep_values inputs;
    ep_values outputs;
    ep_values constants;
} ep_piece;

OrtStatus *ep_load(ep_scratch *scratch, const ep_piece *piece, gx_model **out);

/* ---- claim.c ---- */

/* Tries a node alone. A failure is the reason to decline it. */
OrtStatus *ep_try_node(const OrtApi *ort, const OrtGraph *graph, const OrtNode *node);

/* ---- partition.c ---- */

OrtStatus *ep_get_capability(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support);

/* ---- compute.c ---- */

OrtStatus *ep_compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                      OrtNodeComputeInfo **parts, OrtNode **context_nodes);
void ep_release_parts(OrtEp *ep, OrtNodeComputeInfo **parts, size_t count);

/* ---- options.c ---- */

/* Changes the session's options as the application has asked. */
OrtStatus *ep_read_options(ep_session *session, const OrtSessionOptions *given);

/* ---- memory.c ---- */

/* `memory` must outlive the allocator. */
OrtStatus *ep_allocator_new(const OrtApi *ort, const OrtMemoryInfo *memory, OrtAllocator **out);
void ep_allocator_free(OrtAllocator *allocator);

/* ---- transfers.c ---- */

/* The GPU that holds a value, or EP_ON_HOST. */
int ep_gpu_of(const OrtApi *ort, const OrtValue *value);

/* The host releases both. */
OrtStatus *ep_transfer_new(const OrtApi *ort, OrtDataTransferImpl **out);
OrtStatus *ep_stream_new(const OrtApi *ort, OrtSyncStreamImpl **out);

#endif
