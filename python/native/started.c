/* Runs that have been started. Each keeps its executor until it is finished or dropped. */
#include "python/native/native.h"

typedef struct started_run {
    gx_session *session;
    gx_executor *executor; /* NULL once it is finished */
} started_run;

static void close_started(void *pointer) {
    started_run *started = pointer;
    PyThreadState *thread = PyEval_SaveThread();
    gx_session_release(started->session, started->executor);
    PyEval_RestoreThread(thread);
    PyMem_Free(started);
}

static const native_kind started_kind = {"graphexec.started", close_started};

PyObject *native_wrap_started(gx_session *session, gx_executor *executor, PyObject *in_use) {
    started_run *started = in_use ? PyMem_Malloc(sizeof *started) : NULL;
    if (!started) {
        gx_session_release(session, executor);
        return in_use ? PyErr_NoMemory() : NULL;
    }
    *started = (started_run){session, executor};
    return native_wrap(&started_kind, started, in_use);
}

static PyObject *is_done(PyObject *module, PyObject *handle) {
    (void)module;
    const started_run *started = native_unwrap(&started_kind, handle);
    return started ? PyBool_FromLong(gx_executor_is_done(started->executor)) : NULL;
}

static PyObject *finish(PyObject *module, PyObject *handle) {
    (void)module;
    started_run *started = native_unwrap(&started_kind, handle);
    if (!started)
        return NULL;
    gx_executor *executor = started->executor;
    started->executor = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_executor_finish(executor, &error);
    gx_session_release(started->session, executor);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? Py_NewRef(Py_None) : native_raise(&error);
}

PyMethodDef started_methods[] = {{"is_done", is_done, METH_O}, {"finish", finish, METH_O}, {NULL}};
