/* The parts that the host has given us: each is a model, with an executor for every thread that is
 * running it. */
#include "provider/provider.h"

#include <pthread.h>

typedef struct runner {
    gx_executor *executor;
    struct runner *next;
} runner;

typedef struct part {
    OrtNodeComputeInfo base;
    const ep_session *session;
    gx_model *model;
    pthread_mutex_t lock;
    runner *idle;
} part;

/* ---- Executors ---- */

static OrtStatus *take_runner(part *own, runner **out) {
    pthread_mutex_lock(&own->lock);
    *out = own->idle;
    if (*out)
        own->idle = (*out)->next;
    pthread_mutex_unlock(&own->lock);
    if (*out)
        return NULL;
    gx_executor *executor = NULL;
    gx_error error;
    gx_status status = gx_executor_open(own->model, &own->session->options, &executor, &error);
    if (status != GX_OK)
        return ep_status(own->session->ort, status, &error);
    *out = malloc(sizeof **out);
    if (!*out) {
        gx_executor_close(executor);
        return ep_no_memory(own->session->ort);
    }
    **out = (runner){executor};
    return NULL;
}

static void give_back(part *own, runner *taken) {
    pthread_mutex_lock(&own->lock);
    taken->next = own->idle;
    own->idle = taken;
    pthread_mutex_unlock(&own->lock);
}

/* ---- Running ---- */

static OrtStatus *view_in_place(const ep_session *session, const OrtValue *value, int64_t *shape,
                                gx_tensor *out) {
    EP_TRY(ep_view(session->ort, value, shape, out));
    int gpu = ep_gpu_of(session->ort, value);
    if (gpu != EP_ON_HOST && gpu != session->gpu)
        return ep_fail(session->ort, ORT_INVALID_ARGUMENT,
                       "graphexec: a tensor is on GPU %d, which the session does not use", gpu);
    out->memory = gpu == EP_ON_HOST ? GX_MEMORY_HOST : GX_MEMORY_CUDA;
    return NULL;
}

static OrtStatus *bind_input(const part *own, gx_executor *executor, OrtKernelContext *context,
                             size_t index) {
    const OrtApi *ort = own->session->ort;
    const OrtValue *value = NULL;
    int64_t shape[EP_MAX_RANK];
    gx_tensor tensor;
    EP_TRY(ort->KernelContext_GetInput(context, index, &value));
    if (value)
        EP_TRY(view_in_place(own->session, value, shape, &tensor));
    gx_error error;
    const char *name = gx_model_input(own->model, index)->name;
    return ep_status(ort, gx_executor_set_input(executor, name, value ? &tensor : NULL, &error),
                     &error);
}

static OrtStatus *deliver_output(const part *own, gx_executor *executor, OrtKernelContext *context,
                                 size_t index) {
    const OrtApi *ort = own->session->ort;
    gx_tensor made;
    gx_error error;
    EP_TRY(ep_status(ort, gx_executor_output_shape(executor, index, &made, &error), &error));
    OrtValue *value = NULL;
    EP_TRY(ort->KernelContext_GetOutput(context, index, made.shape, made.rank, &value));
    if (!value)
        return NULL;
    int64_t shape[EP_MAX_RANK];
    gx_tensor target;
    EP_TRY(view_in_place(own->session, value, shape, &target));
    return ep_status(ort, gx_executor_copy_output(executor, index, &target, &error), &error);
}

/* A session has one kind of stream for its GPUs. Our work is not ordered after another's. */
static OrtStatus *check_stream(const ep_session *session, OrtKernelContext *context) {
    void *stream = NULL;
    if (session->gpu != EP_ON_HOST)
        EP_TRY(session->ort->KernelContext_GetGPUComputeStream(context, &stream));
    if (!stream || stream == EP_STREAM)
        return NULL;
    return ep_fail(session->ort, ORT_INVALID_ARGUMENT,
                   "graphexec: the run is on another provider's stream; give the session no other "
                   "provider for the GPU");
}

static OrtStatus *run(const part *own, gx_executor *executor, OrtKernelContext *context) {
    EP_TRY(check_stream(own->session, context));
    for (size_t index = 0; index < gx_model_input_count(own->model); index++)
        EP_TRY(bind_input(own, executor, context, index));
    gx_error error;
    EP_TRY(ep_status(own->session->ort, gx_executor_run(executor, &error), &error));
    for (size_t index = 0; index < gx_model_output_count(own->model); index++)
        EP_TRY(deliver_output(own, executor, context, index));
    return NULL;
}

static OrtStatus *compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context) {
    (void)state;
    part *own = (part *)info;
    runner *taken = NULL;
    OrtStatus *status = take_runner(own, &taken);
    if (!taken)
        return status;
    status = run(own, taken->executor, context);
    give_back(own, taken);
    return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *info, OrtNodeComputeContext *context,
                               void **state) {
    (void)context;
    *state = info;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *info, void *state) {
    (void)info;
    (void)state;
}

/* ---- Compiling ---- */

/* The graph's own list of initializers lacks those of outer graphs. */
static OrtStatus *list_constants(ep_scratch *scratch, ep_nodes nodes, ep_values *out) {
    const OrtApi *ort = scratch->ort;
    size_t most = 0;
    for (size_t index = 0; index < nodes.count; index++) {
        size_t count = 0;
        EP_TRY(ort->Node_GetNumInputs(nodes.items[index], &count));
        most += count;
    }
    *out = (ep_values){ep_allocate(scratch, most, sizeof *out->items)};
    if (!out->items)
        return ep_no_memory(ort);
    for (size_t index = 0; index < nodes.count; index++) {
        ep_values inputs;
        EP_TRY(ep_list_values(scratch, nodes.items[index], EP_INPUTS, &inputs));
        for (const ep_value *input = inputs.items; input < inputs.items + inputs.count; input++) {
            bool is_constant = false;
            if (input->info)
                EP_TRY(ort->ValueInfo_IsConstantInitializer(input->info, &is_constant));
            if (is_constant)
                out->items[out->count++] = *input;
        }
    }
    ep_keep_distinct(out);
    return NULL;
}

/* The model's ports are the fused node's, in the order in which a run gets them. Kernels wait for
 * the first run, but an executor is opened now, so that a bad option fails the session. */
static OrtStatus *prepare(part *own, ep_scratch *scratch, const OrtGraph *graph,
                          const OrtNode *fused) {
    ep_piece piece = {graph};
    EP_TRY(ep_list_nodes(scratch, graph, &piece.nodes));
    EP_TRY(ep_list_values(scratch, fused, EP_INPUTS, &piece.inputs));
    EP_TRY(ep_list_values(scratch, fused, EP_OUTPUTS, &piece.outputs));
    EP_TRY(list_constants(scratch, piece.nodes, &piece.constants));
    EP_TRY(ep_load(scratch, &piece, &own->model));
    runner *first = NULL;
    OrtStatus *status = take_runner(own, &first);
    own->idle = first;
    return status;
}

/* The host releases the parts made so far, even after a failure. */
OrtStatus *ep_compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                      OrtNodeComputeInfo **parts, OrtNode **context_nodes) {
    (void)context_nodes;
    ep_session *session = (ep_session *)ep;
    session->has_compiled = true;
    for (size_t index = 0; index < count; index++) {
        part *own = malloc(sizeof *own);
        if (!own)
            return ep_no_memory(session->ort);
        *own = (part){{EP_API_VERSION, create_state, compute, release_state},
                      session,
                      .lock = PTHREAD_MUTEX_INITIALIZER};
        parts[index] = &own->base;
        ep_scratch scratch = {session->ort};
        OrtStatus *status = prepare(own, &scratch, graphs[index], fused_nodes[index]);
        ep_scratch_free(&scratch);
        EP_TRY(status);
    }
    return NULL;
}

void ep_release_parts(OrtEp *ep, OrtNodeComputeInfo **parts, size_t count) {
    (void)ep;
    for (size_t index = 0; index < count; index++) {
        part *own = (part *)parts[index];
        while (own->idle) {
            runner *next = own->idle->next;
            gx_executor_close(own->idle->executor);
            free(own->idle);
            own->idle = next;
        }
        gx_model_free(own->model);
        free(own);
    }
}
