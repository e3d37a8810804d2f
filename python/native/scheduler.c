/* Schedulers. Submitting and cancelling keep the GIL, so they cannot overlap with closing. */
#include "python/native/native.h"

#include <graphexec_scheduler.h>

typedef struct server {
    gx_scheduler *scheduler; /* NULL once it is closed */
    PyObject *on_flush;

    /* Of the thread that runs it, unless that has the GIL. It keeps the GIL from a step's first
     * token to its last, since taking it from a busy thread costs 5 ms. */
    PyThreadState *thread;
} server;

typedef struct client {
    server *owner;
    PyObject *on_token; /* (the members of a Token) */
    PyObject *on_bias;  /* as a decoder's, but it answers False to stop; or None */
    PyObject *on_end;   /* (status, message) */
} client;

static void take_gil(server *own) {
    if (own->thread)
        PyEval_RestoreThread(own->thread);
    own->thread = NULL;
}

/* Nobody is there to catch an exception. */
static bool check_answer(PyObject *answer, PyObject *function) {
    bool goes_on = answer && answer != Py_False;
    if (!answer)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(answer);
    return goes_on;
}

static bool deliver(void *context, const gx_token *token) {
    const client *own = context;
    take_gil(own->owner);
    return check_answer(native_tell_token(own->on_token, token), own->on_token);
}

static bool ask_for_bias(void *context, size_t id, float *bias, size_t count) {
    const client *own = context;
    take_gil(own->owner);
    bool goes_on = check_answer(native_ask_bias(own->on_bias, id, bias, count), own->on_bias);
    own->owner->thread = PyEval_SaveThread();
    return goes_on;
}

static void free_client(client *own) {
    Py_DECREF(own->on_token);
    Py_DECREF(own->on_bias);
    Py_DECREF(own->on_end);
    PyMem_Free(own);
}

static void end_request(void *context, size_t id, const gx_error *outcome) {
    (void)id;
    client *own = context;
    take_gil(own->owner);
    check_answer(PyObject_CallFunction(own->on_end, "iN", (int)outcome->status,
                                       native_text(outcome->message)),
                 own->on_end);
    free_client(own);
}

static void flush(void *context) {
    server *own = context;
    if (own->thread)
        return;
    check_answer(PyObject_CallNoArgs(own->on_flush), own->on_flush);
    own->thread = PyEval_SaveThread();
}

static void close_scheduler(server *own) {
    gx_scheduler *scheduler = own->scheduler;
    own->scheduler = NULL;
    gx_scheduler_close(scheduler);
}

static void free_server(void *own) {
    close_scheduler(own);
    PyMem_Free(own);
}

static const native_kind scheduler_kind = {"graphexec.scheduler", free_server};

static int read_server(PyObject *given, void *out) {
    *(server **)out = native_unwrap(&scheduler_kind, given);
    return *(server **)out != NULL;
}

static PyObject *open_scheduler(PyObject *module, PyObject *arguments) {
    (void)module;
    native_decoder_opening asked;
    if (!native_read_decoder_opening(arguments, &asked))
        return NULL;
    server *own = PyMem_Calloc(1, sizeof *own);
    if (!own)
        return PyErr_NoMemory();
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_scheduler_open(asked.path, &asked.options, &own->scheduler, &error);
    PyEval_RestoreThread(thread);
    if (status == GX_OK)
        return native_wrap(&scheduler_kind, own, NULL);
    PyMem_Free(own);
    return native_raise(&error);
}

/* Serves until it is stopped, and then closes it. */
static PyObject *serve(PyObject *module, PyObject *arguments) {
    (void)module;
    server *own = NULL;
    PyObject *on_flush = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O", read_server, &own, &on_flush))
        return NULL;
    gx_serving serving = {sizeof serving, .on_flush = flush, .context = own};
    gx_error error;
    own->on_flush = on_flush;
    own->thread = PyEval_SaveThread();
    gx_status status = gx_scheduler_run(own->scheduler, &serving, &error);
    take_gil(own);
    close_scheduler(own);
    return status == GX_OK ? PyObject_CallNoArgs(on_flush) : native_raise(&error);
}

static PyObject *submit_copy(const client *given, gx_token_ids prompt, gx_generation *generation) {
    gx_scheduler *scheduler = given->owner->scheduler;
    if (!scheduler)
        return native_raise(&(gx_error){GX_INVALID_ARGUMENT, "the scheduler is closed"});
    client *own = PyMem_Malloc(sizeof *own);
    if (!own)
        return PyErr_NoMemory();
    *own = (client){given->owner, Py_NewRef(given->on_token), Py_NewRef(given->on_bias),
                    Py_NewRef(given->on_end)};
    generation->on_token = deliver;
    generation->on_bias = own->on_bias == Py_None ? NULL : ask_for_bias;
    generation->context = own;
    gx_request request = {sizeof request, prompt, generation, end_request};
    size_t id = 0;
    gx_error error;
    if (gx_scheduler_fill_generation(scheduler, generation, &error) == GX_OK &&
        gx_scheduler_submit(scheduler, &request, &id, &error) == GX_OK)
        return PyLong_FromSize_t(id);
    free_client(own);
    return native_raise(&error);
}

static PyObject *submit(PyObject *module, PyObject *arguments) {
    (void)module;
    client given;
    gx_token_ids prompt;
    PyObject *asked = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&OOOO!", read_server, &given.owner, native_read_token_ids,
                          &prompt, &given.on_token, &given.on_bias, &given.on_end, &PyTuple_Type,
                          &asked))
        return NULL;
    gx_generation generation;
    PyObject *kept = PyList_New(0);
    PyObject *id = kept && native_read_generation(asked, kept, &generation)
                       ? submit_copy(&given, prompt, &generation)
                       : NULL;
    Py_XDECREF(kept);
    return id;
}

static PyObject *cancel_request(PyObject *module, PyObject *arguments) {
    (void)module;
    server *own = NULL;
    Py_ssize_t id = 0;
    if (!PyArg_ParseTuple(arguments, "O&n", read_server, &own, &id))
        return NULL;
    gx_scheduler_cancel(own->scheduler, (size_t)id);
    return Py_NewRef(Py_None);
}

static PyObject *stop_scheduler(PyObject *module, PyObject *handle) {
    (void)module;
    server *own = NULL;
    if (!read_server(handle, (void *)&own))
        return NULL;
    gx_scheduler_stop(own->scheduler);
    return Py_NewRef(Py_None);
}

static PyObject *scheduler_counts(PyObject *module, PyObject *handle) {
    (void)module;
    server *own = NULL;
    if (!read_server(handle, (void *)&own))
        return NULL;
    gx_scheduler_counts counts = gx_scheduler_count(own->scheduler);
    return Py_BuildValue("{sKsKsKsKsK}", "steps", (unsigned long long)counts.steps, "step_tokens",
                         (unsigned long long)counts.step_tokens, "prompt_tokens",
                         (unsigned long long)counts.prompt_tokens, "packed_tokens",
                         (unsigned long long)counts.packed_tokens, "preemptions",
                         (unsigned long long)counts.preemptions);
}

PyMethodDef scheduler_methods[] = {{"open_scheduler", open_scheduler, METH_VARARGS},
                                   {"serve", serve, METH_VARARGS},
                                   {"submit", submit, METH_VARARGS},
                                   {"cancel_request", cancel_request, METH_VARARGS},
                                   {"stop_scheduler", stop_scheduler, METH_O},
                                   {"scheduler_counts", scheduler_counts, METH_O},
                                   {NULL}};
