/* Compiling ahead of time. */
#include "python/native/native.h"

/* `ranges` is a tuple of (name, low, high, step). */
static bool read_ranges(PyObject *ranges, PyObject *kept, gx_compile_options *options) {
    size_t count = (size_t)PyTuple_Size(ranges);
    gx_size_range *own = native_scratch(kept, count, sizeof *own);
    for (size_t index = 0; own && index < count; index++) {
        const char *name = NULL;
        long long sizes[3];
        if (!PyArg_ParseTuple(PyTuple_GetItem(ranges, (Py_ssize_t)index), "sLLL", &name, &sizes[0],
                              &sizes[1], &sizes[2]))
            return false;
        own[index] = (gx_size_range){name, sizes[0], sizes[1], sizes[2]};
    }
    options->ranges = own;
    options->range_count = count;
    return own != NULL;
}

/* An empty tuple is no list. */
static bool read_outputs(PyObject *names, PyObject *kept, gx_compile_options *options) {
    Py_ssize_t count = PyTuple_Size(names);
    const char **own = (const char **)native_scratch(kept, (size_t)count + 1, sizeof *own);
    for (Py_ssize_t index = 0; own && index < count; index++)
        if (!PyArg_Parse(PyTuple_GetItem(names, index), "s", &own[index]))
            return false;
    options->outputs = count > 0 ? own : NULL;
    return own != NULL;
}

int native_read_compile_options(PyObject *given, void *compile_options) {
    native_compile_options *out = compile_options;
    *out = (native_compile_options){{.size = sizeof out->options}};
    PyObject *ranges = NULL;
    PyObject *outputs = NULL;
    return PyArg_ParseTuple(given, "ysO!O!O!", &out->path, &out->options.targets, &PyTuple_Type,
                            &ranges, &PyTuple_Type, &outputs, &PyList_Type, &out->kept) &&
           read_ranges(ranges, out->kept, &out->options) &&
           read_outputs(outputs, out->kept, &out->options);
}

PyObject *native_compilation(const gx_compilation *made) {
    return Py_BuildValue("nnKN", (Py_ssize_t)made->plans, (Py_ssize_t)made->kernels,
                         (unsigned long long)made->bytes, PyBool_FromLong(made->depends_on_data));
}

static PyObject *compile_model(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handle = NULL;
    gx_options options;
    PyObject *inputs = NULL;
    native_compile_options asked;
    if (!PyArg_ParseTuple(arguments, "OO&OO&", &handle, native_read_options, &options, &inputs,
                          native_read_compile_options, &asked))
        return NULL;
    const gx_model *model = native_unwrap(&model_kind, handle);
    asked.options.inputs = model ? native_read_inputs(model, inputs, asked.kept) : NULL;
    if (!asked.options.inputs)
        return NULL;
    gx_compilation made;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_model_compile(model, &options, &asked.options, asked.path, &made, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? native_compilation(&made) : native_raise(&error);
}

PyMethodDef compile_methods[] = {{"compile_model", compile_model, METH_VARARGS}, {NULL}};
