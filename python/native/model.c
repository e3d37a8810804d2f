/* Options, and loading, describing and checking a model. */
#include "python/native/native.h"

static void close_model(void *model) {
    gx_model_free(model);
}

const native_kind model_kind = {"graphexec.model", close_model};

static int read_path(PyObject *given, void *path) {
    *(const char **)path = NULL;
    return given == Py_None || PyArg_Parse(given, "y", path);
}

int native_read_options(PyObject *given, void *options) {
    gx_options *out = options;
    *out = (gx_options){.size = sizeof *out, .should_stop = native_is_interrupted};
    int mode = 0;
    int precision = 0;
    int waits = 0;
    int no_fallback = 0;
    Py_ssize_t threads = 0;
    PyObject *stream = NULL;
    unsigned long long memory_limit = 0;
    unsigned long long time_limit_ms = 0;
    if (!PyArg_ParseTuple(given, "ziinO&piOKKO&p", &out->backends, &mode, &precision, &threads,
                          read_path, &out->cache_folder, &no_fallback, &out->cuda_device, &stream,
                          &memory_limit, &time_limit_ms, read_path, &out->kernel_file, &waits))
        return 0;
    out->mode = (gx_mode)mode;
    out->precision = (gx_precision)precision;
    out->threads = (size_t)threads;
    out->no_fallback = no_fallback;
    out->waits_for_kernels = waits;
    out->cuda_stream = PyLong_AsVoidPtr(stream);
    out->memory_limit = memory_limit;
    out->time_limit_ms = time_limit_ms;
    return !PyErr_Occurred();
}

/* `given` is a tuple of names and Tensors, in pairs. */
static bool read_initializers(PyObject *given, PyObject *kept, gx_load_options *options) {
    size_t count = (size_t)PyTuple_Size(given);
    gx_initializer *initializers = native_scratch(kept, count, sizeof *initializers);
    for (size_t index = 0; initializers && index < count; index++) {
        PyObject *tensor = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(given, (Py_ssize_t)index), "sO",
                              &initializers[index].name, &tensor) ||
            !native_read_tensor(tensor, kept, &initializers[index].tensor))
            return false;
    }
    options->initializers = initializers;
    options->initializer_count = count;
    return initializers != NULL;
}

int native_read_load_options(PyObject *given, void *load_options) {
    native_load_options *out = load_options;
    *out = (native_load_options){{.size = sizeof out->options, .plugins = out->plugins}};
    PyObject *plugins = NULL;
    PyObject *initializers = NULL;
    PyObject *kept = NULL;
    unsigned long long seed = 0;
    unsigned long long memory_limit = 0;
    if (!PyArg_ParseTuple(given, "O&O!KKO!O!", read_path, &out->options.data_folder, &PyTuple_Type,
                          &plugins, &memory_limit, &seed, &PyTuple_Type, &initializers,
                          &PyList_Type, &kept) ||
        !read_initializers(initializers, kept, &out->options))
        return 0;
    out->options.seed = seed;
    out->options.memory_limit = memory_limit;
    Py_ssize_t count = PyTuple_Size(plugins);
    if ((size_t)count >= sizeof out->plugins / sizeof *out->plugins) {
        PyErr_SetString(PyExc_ValueError, "there are too many plug-ins");
        return 0;
    }
    for (Py_ssize_t index = 0; index < count; index++)
        if (!read_path(PyTuple_GetItem(plugins, index), (void *)&out->plugins[index]))
            return 0;
    return 1;
}

/* With no `contents`, the model is read from `path`. */
static PyObject *load(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path = NULL;
    const char *contents = NULL;
    Py_ssize_t size = 0;
    native_load_options given;
    gx_options run = {0};
    if (!PyArg_ParseTuple(arguments, "yz#O&|O&", &path, &contents, &size, native_read_load_options,
                          &given, native_read_options, &run))
        return NULL;
    given.options.run = run.size > 0 ? &run : NULL;
    gx_model *model = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status =
        contents ? gx_model_load_memory(contents, (size_t)size, &given.options, &model, &error)
                 : gx_model_load(path, &given.options, &model, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? native_wrap(&model_kind, model, NULL) : native_raise(&error);
}

static PyObject *size_at(const void *described, size_t axis) {
    const gx_port *port = described;
    if (port->shape[axis] >= 0)
        return PyLong_FromLongLong(port->shape[axis]);
    return port->dim_names[axis][0] ? native_text(port->dim_names[axis]) : Py_NewRef(Py_None);
}

static PyObject *describe_port(const gx_port *port) {
    return Py_BuildValue("NsNiN", native_text(port->name), port->type_text,
                         native_list(port->rank, size_at, port), (int)port->type,
                         PyBool_FromLong(port->is_required));
}

static PyObject *input_at(const void *model, size_t index) {
    return describe_port(gx_model_input(model, index));
}

static PyObject *output_at(const void *model, size_t index) {
    return describe_port(gx_model_output(model, index));
}

static PyObject *ports(PyObject *module, PyObject *handle) {
    (void)module;
    const gx_model *model = native_unwrap(&model_kind, handle);
    if (!model)
        return NULL;
    return Py_BuildValue("NN", native_list(gx_model_input_count(model), input_at, model),
                         native_list(gx_model_output_count(model), output_at, model));
}

static PyObject *property_at(const void *properties, size_t index) {
    const gx_property *property = (const gx_property *)properties + index;
    return Py_BuildValue("NN", native_text(property->key), native_text(property->value));
}

static PyObject *metadata(PyObject *module, PyObject *handle) {
    (void)module;
    const gx_metadata *said = gx_model_metadata(native_unwrap(&model_kind, handle));
    if (!said)
        return NULL;
    return Py_BuildValue("NNNNNLN", native_text(said->producer), native_text(said->domain),
                         native_text(said->description), native_text(said->graph_name),
                         native_text(said->graph_description), (long long)said->version,
                         native_list(said->property_count, property_at, said->properties));
}

static PyObject *data_file_at(const void *model, size_t index) {
    return PyUnicode_DecodeFSDefault(gx_model_data_file(model, index));
}

static PyObject *data_files(PyObject *module, PyObject *handle) {
    (void)module;
    const gx_model *model = native_unwrap(&model_kind, handle);
    size_t count = 0;
    while (gx_model_data_file(model, count))
        count++;
    return model ? native_list(count, data_file_at, model) : NULL;
}

const gx_tensor **native_read_inputs(const gx_model *model, PyObject *given, PyObject *kept) {
    size_t count = gx_model_input_count(model);
    gx_tensor *tensors = native_scratch(kept, count, sizeof *tensors);
    const gx_tensor **inputs = native_scratch(kept, count, sizeof *inputs);
    if (!tensors || !inputs)
        return NULL;
    for (size_t index = 0; index < count; index++) {
        PyObject *input = PyTuple_GetItem(given, (Py_ssize_t)index);
        if (!input || !native_read_tensor(input, kept, &tensors[index]))
            return NULL;
        inputs[index] = input == Py_None ? NULL : &tensors[index];
    }
    return inputs;
}

static PyObject *check_with(const gx_model *model, const gx_options *options, PyObject *given,
                            const char *folder, PyObject *kept) {
    const gx_tensor **inputs = native_read_inputs(model, given, kept);
    if (!inputs)
        return NULL;
    gx_check *found = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_model_check(model, options, inputs, folder, &found, &error);
    PyEval_RestoreThread(thread);
    PyObject *result = status == GX_OK ? native_check(found) : native_raise(&error);
    gx_check_free(found);
    return result;
}

static PyObject *check(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handle = NULL;
    gx_options options;
    PyObject *inputs = NULL;
    const char *folder = NULL;
    if (!PyArg_ParseTuple(arguments, "OO&OO&", &handle, native_read_options, &options, &inputs,
                          read_path, &folder))
        return NULL;
    const gx_model *model = native_unwrap(&model_kind, handle);
    PyObject *kept = model ? PyList_New(0) : NULL;
    PyObject *result = kept ? check_with(model, &options, inputs, folder, kept) : NULL;
    Py_XDECREF(kept);
    return result;
}

PyMethodDef model_methods[] = {{"load", load, METH_VARARGS},   {"ports", ports, METH_O},
                               {"metadata", metadata, METH_O}, {"data_files", data_files, METH_O},
                               {"check", check, METH_VARARGS}, {NULL}};
