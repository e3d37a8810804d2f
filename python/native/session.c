/* Sessions, which threads share. */
#include "python/native/native.h"

static void close_session(void *pointer) {
    native_session *own = pointer;
    gx_session_close(own->session);
    Py_XDECREF(own->names);
    PyMem_Free(own->last);
    PyMem_Free(own->spare);
    PyMem_Free(own);
}

static const native_kind session_kind = {"graphexec.session", close_session, true};

int native_read_session(PyObject *given, void *out) {
    *(native_session **)out = native_unwrap(&session_kind, given);
    return *(native_session **)out != NULL;
}

static PyObject *name_at(const void *model, size_t index) {
    return native_text(gx_model_input(model, index)->name);
}

static bool start_session(native_session *own, const gx_options *options) {
    own->last = PyMem_Calloc(gx_model_output_count(own->model), sizeof *own->last);
    if (!own->last)
        return PyErr_NoMemory();
    own->names = native_list(gx_model_input_count(own->model), name_at, own->model);
    if (!own->names)
        return false;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_session_open(own->model, options, &own->session, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK || native_raise(&error);
}

static PyObject *open_session(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *parent = NULL;
    gx_options options;
    if (!PyArg_ParseTuple(arguments, "OO&", &parent, native_read_options, &options))
        return NULL;
    const gx_model *model = native_unwrap(&model_kind, parent);
    if (!model)
        return NULL;
    native_session *own = PyMem_Calloc(1, sizeof *own);
    if (!own)
        return PyErr_NoMemory();
    own->model = model;
    PyObject *handle = native_wrap(&session_kind, own, parent);
    if (handle && !start_session(own, &options))
        Py_CLEAR(handle);
    return handle;
}

/* Getting the GIL back may take long, so it is given up only to open an executor. */
gx_executor *native_acquire(const native_session *shared) {
    gx_executor *executor = gx_session_try_acquire(shared->session);
    if (executor)
        return executor;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_session_acquire(shared->session, &executor, &error);
    PyEval_RestoreThread(thread);
    if (status != GX_OK)
        native_raise(&error);
    return executor;
}

static PyObject *backend_at(const void *executor, size_t index) {
    return native_text(gx_executor_backend(executor, index));
}

static PyObject *backends(PyObject *module, PyObject *handle) {
    (void)module;
    const native_session *own = native_unwrap(&session_kind, handle);
    gx_executor *executor = own ? native_acquire(own) : NULL;
    if (!executor)
        return NULL;
    size_t count = 0;
    while (gx_executor_backend(executor, count))
        count++;
    PyObject *names = native_list(count, backend_at, executor);
    gx_session_release(own->session, executor);
    return names;
}

static PyObject *trim(PyObject *module, PyObject *handle) {
    (void)module;
    const native_session *own = native_unwrap(&session_kind, handle);
    if (!own)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    gx_session_trim(own->session);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

PyMethodDef session_methods[] = {{"open_session", open_session, METH_VARARGS},
                                 {"backends", backends, METH_O},
                                 {"trim", trim, METH_O},
                                 {NULL}};
