/* The module, and what its parts share. */
#include "python/native/native.h"

#include <string.h>
#include <unistd.h>

native_hooks hooks;

PyObject *native_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *native_raise(const gx_error *error) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *exception = PyObject_CallFunction(hooks.make_error, "iN", (int)error->status,
                                                native_text(error->message));
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    return NULL;
}

PyObject *native_list(size_t count, PyObject *(*item)(const void *items, size_t index),
                      const void *items) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t index = 0; list && index < count; index++) {
        PyObject *made = item(items, index);
        if (!made || PyList_SetItem(list, (Py_ssize_t)index, made) != 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *native_keep(PyObject *list, PyObject *object) {
    bool is_kept = object && PyList_Append(list, object) == 0;
    Py_XDECREF(object);
    return is_kept ? object : NULL;
}

static void free_scratch(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, NULL));
}

void *native_scratch(PyObject *kept, size_t count, size_t size) {
    void *memory = PyMem_Calloc(count, size);
    if (!memory)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(memory, NULL, free_scratch);
    if (!capsule)
        PyMem_Free(memory);
    return native_keep(kept, capsule) ? memory : NULL;
}

typedef struct handle {
    const native_kind *kind;
    void *pointer;
    PyObject *parent;
    pid_t process;
} handle;

/* A forked child has none of the threads and devices that closing would wait for. */
static void close_handle(PyObject *capsule) {
    handle *own = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    if (own->process != getpid() && !own->kind->closes_after_fork)
        return;
    own->kind->close(own->pointer);
    Py_XDECREF(own->parent);
    PyMem_Free(own);
}

PyObject *native_wrap(const native_kind *kind, void *pointer, PyObject *parent) {
    handle *own = PyMem_Malloc(sizeof *own);
    PyObject *capsule = own ? PyCapsule_New(own, kind->name, close_handle) : PyErr_NoMemory();
    if (!capsule) {
        kind->close(pointer);
        PyMem_Free(own);
        return NULL;
    }
    Py_XINCREF(parent);
    *own = (handle){kind, pointer, parent, getpid()};
    return capsule;
}

void *native_unwrap(const native_kind *kind, PyObject *capsule) {
    const handle *own = PyCapsule_GetPointer(capsule, kind->name);
    return own ? own->pointer : NULL;
}

static PyObject *connect_hooks(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long main_thread = 0;
    if (!PyArg_ParseTuple(arguments, "OOO!Ok", &hooks.make_error, &hooks.empty, &PyTuple_Type,
                          &hooks.numpy_types, &hooks.build, &main_thread))
        return NULL;
    native_watch_signals(main_thread);
    Py_INCREF(arguments); /* for good */
    return Py_NewRef(Py_None);
}

static PyObject *version(PyObject *module, PyObject *nothing) {
    (void)module;
    (void)nothing;
    return native_text(gx_version());
}

static PyObject *probe(PyObject *module, PyObject *number) {
    (void)module;
    size_t index = PyLong_AsSize_t(number);
    if (PyErr_Occurred())
        return NULL;
    gx_backend_report report;
    PyThreadState *thread = PyEval_SaveThread();
    bool exists = gx_backend_probe(index, &report);
    PyEval_RestoreThread(thread);
    if (!exists)
        return Py_NewRef(Py_None);
    return Py_BuildValue("sNNN", report.name, PyBool_FromLong(report.is_available),
                         PyBool_FromLong(report.is_default), native_text(report.detail));
}

static PyMethodDef module_methods[] = {{"connect", connect_hooks, METH_VARARGS},
                                       {"version", version, METH_NOARGS},
                                       {"probe", probe, METH_O},
                                       {NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "graphexec._native", .m_size = -1,
                                 .m_methods = module_methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyMethodDef *const parts[] = {
        model_methods,   executor_methods, dlpack_methods,    decoder_methods, blockwise_methods,
        compile_methods, session_methods,  scheduler_methods, started_methods, NULL};
    PyObject *module = PyModule_Create(&definition);
    for (PyMethodDef *const *part = parts; module && *part; part++)
        if (PyModule_AddFunctions(module, *part) != 0)
            Py_CLEAR(module);
    return module;
}
