/* A session: executors of one model, each lent to one thread at a time. */
#include "core/run/executor.h"

#include "base/os/threads.h"
#include "core/options.h"

struct gx_session {
    const gx_model *model;
    gx_options options;
    gx_arena arena; /* for the options' texts */
    gx_mutex lock;
    uint32_t fork_depth; /* of the process that the idle executors belong to */
    gx_executor *idle;
    _Atomic(gx_executor *) latest; /* idle too, with the warmest plans; taking it needs no lock */
};

/* A forked child has none of the threads and devices that its parent's executors would wait for, so
 * it opens its own and never closes those. */
static void lock(gx_session *session) {
    gx_mutex_lock(&session->lock);
    if (session->fork_depth != gx_fork_depth())
        session->idle = NULL;
    session->fork_depth = gx_fork_depth();
}

static bool is_ours(const gx_executor *executor) {
    return executor && executor->fork_depth == gx_fork_depth();
}

/* Takes the first of the list, with all the others behind it if `takes_all`. */
static gx_executor *take_idle(gx_session *session, bool takes_all) {
    lock(session);
    gx_executor *first = session->idle;
    session->idle = first && !takes_all ? first->next_idle : NULL;
    gx_mutex_unlock(&session->lock);
    return first;
}

static void close_all(gx_executor *executor) {
    while (executor) {
        gx_executor *next = executor->next_idle;
        gx_executor_close(executor);
        executor = next;
    }
}

gx_executor *gx_session_try_acquire(gx_session *session) {
    if (!session)
        return NULL;
    gx_executor *latest = atomic_exchange(&session->latest, NULL);
    return is_ours(latest) ? latest : take_idle(session, false);
}

gx_status gx_session_acquire(gx_session *session, gx_executor **out, gx_error *error) {
    if (out)
        *out = NULL;
    if (!session || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the session and `out` cannot be NULL");
    *out = gx_session_try_acquire(session);
    if (*out)
        return GX_OK;
    GX_TRY(gx_executor_open(session->model, &session->options, out, error));
    (*out)->fork_depth = gx_fork_depth();
    return GX_OK;
}

/* Leaves nothing of one caller's for the next. Feeding back cannot be undone, so that gives false.
 */
static bool reset(gx_executor *executor) {
    const gx_graph *graph = executor->model->graph;
    gx_executor_drop_started(executor);
    for (size_t output = 0; output < graph->output_count; output++) {
        if (executor->wiring.states[output].storage)
            return false;
        gx_wiring_want(&executor->wiring, output, true);
        executor->offers[output].tensor.data = NULL;
    }
    for (size_t input = 0; input < graph->input_count; input++) {
        executor->inputs[input].is_bound = executor->inputs[input].is_kept = false;
        executor->inputs[input].tensor = (gx_tensor){0};
    }
    gx_executor_forget_results(executor);
    return true;
}

void gx_session_release(gx_session *session, gx_executor *executor) {
    if (!session || !is_ours(executor))
        return;
    if (!reset(executor)) {
        gx_executor_close(executor);
        return;
    }
    gx_executor *earlier = atomic_exchange(&session->latest, executor);
    if (!is_ours(earlier))
        return;
    lock(session);
    earlier->next_idle = session->idle;
    session->idle = earlier;
    gx_mutex_unlock(&session->lock);
}

void gx_session_trim(gx_session *session) {
    gx_executor *kept = gx_session_try_acquire(session);
    if (!kept)
        return;
    close_all(take_idle(session, true));
    gx_executor_trim(kept);
    gx_session_release(session, kept);
}

static gx_status start(void *context, gx_error *error) {
    gx_session *session = context;
    gx_options_keep_texts(&session->options, &session->arena);
    gx_executor *first = NULL;
    GX_TRY(gx_session_acquire(session, &first, error));
    gx_session_release(session, first);
    return GX_OK;
}

gx_status gx_session_open(const gx_model *model, const gx_options *options, gx_session **out,
                          gx_error *error) {
    if (out)
        *out = NULL;
    if (!model || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the model and `out` cannot be NULL");
    gx_options settings;
    GX_TRY(gx_options_copy(&settings, sizeof settings, options, error));
    gx_session *session = gx_allocate(&model->allocator, 1, sizeof *session);
    if (!session)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    session->model = model;
    session->options = settings;
    gx_arena_init(&session->arena, &model->allocator);
    gx_mutex_init(&session->lock);
    gx_status status = gx_arena_guard(&session->arena, start, session, error);
    if (status == GX_OK)
        *out = session;
    else
        gx_session_close(session);
    return status;
}

void gx_session_close(gx_session *session) {
    if (!session)
        return;
    gx_executor_close(gx_session_try_acquire(session));
    close_all(take_idle(session, true));
    gx_mutex_destroy(&session->lock);
    gx_arena_free(&session->arena);
    gx_release(&session->model->allocator, session);
}

static gx_status run_lent(gx_executor *executor, const gx_tensor *const *inputs,
                          const gx_tensor *const *outputs, gx_error *error) {
    const gx_graph *graph = executor->model->graph;
    if ((!inputs && graph->input_count > 0) || !outputs)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the lists of tensors cannot be NULL");
    for (size_t index = 0; index < graph->input_count; index++)
        GX_TRY(
            gx_executor_set_input(executor, graph->input_ports[index].name, inputs[index], error));
    for (size_t index = 0; index < graph->output_count; index++) {
        gx_wiring_want(&executor->wiring, index, outputs[index] != NULL);
        if (outputs[index] && outputs[index]->memory != GX_MEMORY_WEBGPU)
            GX_TRY(gx_executor_offer_output(executor, index, outputs[index], error));
    }
    GX_TRY(gx_executor_run(executor, error));
    for (size_t index = 0; index < graph->output_count; index++)
        if (outputs[index])
            GX_TRY(gx_executor_copy_output(executor, index, outputs[index], error));
    return GX_OK;
}

gx_status gx_session_run(gx_session *session, const gx_tensor *const *inputs,
                         const gx_tensor *const *outputs, gx_error *error) {
    gx_executor *executor = NULL;
    GX_TRY(gx_session_acquire(session, &executor, error));
    gx_status status = run_lent(executor, inputs, outputs, error);
    gx_session_release(session, executor);
    return status;
}
