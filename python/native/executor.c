/* Running a session. Each call borrows an executor, and the GIL is released in a run. */
#include "python/native/native.h"

#include <string.h>

enum {
    /* A larger output goes straight into its array, which is worth giving up the GIL again. */
    MOST_STAGED_ELEMENTS = 1 << 12
};

typedef struct output_slot {
    bool is_wanted;
    gx_tensor tensor;
    PyObject *offered; /* an array like the last run's output, for this one to write; or NULL */
    Py_buffer buffer;  /* of that */
    native_large_array offered_as;
    bool is_unclaimed; /* the array has the output's type and shape, and is not yet a result */
} output_slot;

/* What one call has to itself. */
typedef struct runner {
    const gx_model *model;
    native_session *shared;
    gx_executor *executor;
    Py_buffer *buffers; /* of the inputs */
    output_slot *outputs;
    bool is_queued; /* the run is only started, and its outputs are filled when it is finished */
} runner;

/* ---- Inputs ---- */

typedef struct call {
    runner *own;
    PyObject *feed;     /* a dict */
    PyObject *describe; /* (value, input's index) -> Tensor, for what is no plain array; None if
                           all are Tensors that an earlier run has accepted */
    PyObject *kept;     /* what the inputs point into */
} call;

/* The usual input, a dense array of the declared type, is read in place with no Python code. */
static bool view_array(PyObject *value, const gx_port *port, PyObject *kept, Py_buffer *buffer,
                       int64_t *shape, gx_tensor *out) {
    if (port->type == GX_NONE || !PyObject_CheckBuffer(value))
        return false;
    if (PyObject_GetBuffer(value, buffer, PyBUF_RECORDS_RO) != 0) {
        PyErr_Clear();
        return false;
    }
    void *data = port->type == GX_STRING ? native_buffer_strings(buffer, kept) : buffer->buf;
    if (port->type == GX_STRING ? !data : native_buffer_type(buffer) != port->type)
        return false;
    for (int axis = 0; axis < buffer->ndim; axis++)
        shape[axis] = buffer->shape[axis];
    *out = (gx_tensor){port->type, GX_MEMORY_HOST, (size_t)buffer->ndim, shape, data};
    return true;
}

/* As native_read_tensor(), but with no allocation for a Tensor of numbers. */
static bool view_tensor(PyObject *value, PyObject *kept, int64_t *shape, gx_tensor *out) {
    enum {
        TYPE,
        SHAPE,
        DATA,
        MEMORY
    };
    bool is_tuple = PyTuple_Check(value) && PyTuple_Size(value) > MEMORY;
    PyObject *sizes = is_tuple ? PyTuple_GetItem(value, SHAPE) : NULL;
    if (!sizes || !PyTuple_Check(sizes) || PyTuple_Size(sizes) > NATIVE_MAX_RANK ||
        !PyLong_Check(PyTuple_GetItem(value, DATA)))
        return native_read_tensor(value, kept, out);
    *out = (gx_tensor){(gx_dtype)PyLong_AsLong(PyTuple_GetItem(value, TYPE)),
                       (gx_memory)PyLong_AsLong(PyTuple_GetItem(value, MEMORY)),
                       (size_t)PyTuple_Size(sizes), shape,
                       PyLong_AsVoidPtr(PyTuple_GetItem(value, DATA))};
    for (size_t axis = 0; axis < out->rank; axis++)
        shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(sizes, (Py_ssize_t)axis));
    return !PyErr_Occurred();
}

/* An input that is left out is unbound, as what it last pointed to may be gone. */
static bool bind_input(const call *now, size_t index, PyObject *value) {
    const gx_port *port = gx_model_input(now->own->model, index);
    int64_t shape[NATIVE_MAX_RANK];
    gx_tensor tensor;
    bool is_given = value && value != Py_None;
    if (is_given && now->describe == Py_None) {
        if (!view_tensor(value, now->kept, shape, &tensor))
            return false;
    } else if (is_given &&
               !view_array(value, port, now->kept, &now->own->buffers[index], shape, &tensor)) {
        PyObject *described = native_keep(
            now->kept, PyObject_CallFunction(now->describe, "On", value, (Py_ssize_t)index));
        if (!described || !native_read_tensor(described, now->kept, &tensor))
            return false;
    }
    gx_error error;
    gx_status status =
        gx_executor_set_input(now->own->executor, port->name, is_given ? &tensor : NULL, &error);
    return status == GX_OK || native_raise(&error);
}

/* The library words the error. */
static bool refuse_unknown_name(const call *now) {
    PyObject *key = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(now->feed, &position, &key, NULL);) {
        const char *name = NULL;
        gx_error error;
        if (!PyArg_Parse(key, "s;the name of an input must be a str", &name))
            return false;
        if (gx_executor_set_input(now->own->executor, name, NULL, &error) != GX_OK)
            return native_raise(&error);
    }
    PyErr_SetString(PyExc_RuntimeError, "the inputs changed while they were read");
    return false;
}

static bool bind_inputs(const call *now) {
    Py_ssize_t found = 0;
    for (size_t index = 0; index < gx_model_input_count(now->own->model); index++) {
        PyObject *name = PyList_GetItem(now->own->shared->names, (Py_ssize_t)index);
        PyObject *value = PyDict_GetItem(now->feed, name);
        found += value != NULL;
        Py_XINCREF(value);
        bool is_bound = bind_input(now, index, value);
        Py_XDECREF(value);
        if (!is_bound)
            return false;
    }
    return found == PyDict_Size(now->feed) || refuse_unknown_name(now);
}

static void release_inputs(const call *now) {
    for (size_t index = 0; index < gx_model_input_count(now->own->model); index++)
        if (now->own->buffers[index].obj)
            PyBuffer_Release(&now->own->buffers[index]);
    Py_XDECREF(now->kept);
}

/* ---- Running ---- */

/* `wanted` is a tuple of indices. */
static bool choose_outputs(runner *own, PyObject *wanted) {
    size_t count = gx_model_output_count(own->model);
    for (size_t index = 0; index < count; index++)
        own->outputs[index].is_wanted = false;
    for (Py_ssize_t place = 0; place < PyTuple_Size(wanted); place++) {
        size_t index = PyLong_AsSize_t(PyTuple_GetItem(wanted, place));
        if (index >= count)
            return PyErr_Format(PyExc_IndexError, "there is no output %zu", index);
        own->outputs[index].is_wanted = true;
    }
    gx_error error;
    for (size_t index = 0; index < count; index++)
        if (gx_executor_want_output(own->executor, index, own->outputs[index].is_wanted, &error))
            return native_raise(&error);
    return true;
}

static bool is_large_array(const gx_tensor *tensor) {
    int64_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count > MOST_STAGED_ELEMENTS;
}

/* Outputs mostly keep their shapes, and the CPU can then compute them in the arrays returned. */
static void offer_arrays(runner *own) {
    for (size_t index = 0; index < gx_model_output_count(own->model); index++) {
        output_slot *slot = &own->outputs[index];
        if (!slot->is_wanted || own->shared->last[index].type == GX_NONE)
            continue;
        slot->offered_as = own->shared->last[index];
        gx_tensor last = {slot->offered_as.type, GX_MEMORY_HOST, slot->offered_as.rank,
                          slot->offered_as.shape};
        slot->offered = native_empty_array(&last, &slot->buffer);
        if (!slot->offered) {
            PyErr_Clear(); /* this run may need less */
            continue;
        }
        last.data = slot->buffer.buf;
        (void)gx_executor_offer_output(own->executor, index, &last, NULL);
    }
}

static void release_offers(runner *own) {
    for (size_t index = 0; index < gx_model_output_count(own->model); index++) {
        if (own->outputs[index].offered)
            PyBuffer_Release(&own->outputs[index].buffer);
        Py_CLEAR(own->outputs[index].offered);
    }
}

static bool fits(const output_slot *slot, const gx_tensor *tensor) {
    bool is_same = slot->offered_as.type == tensor->type && slot->offered_as.rank == tensor->rank;
    for (size_t axis = 0; is_same && axis < tensor->rank; axis++)
        is_same = slot->offered_as.shape[axis] == tensor->shape[axis];
    return is_same;
}

/* Runs without the GIL. */
static gx_status run_and_stage(runner *own, bool stages, gx_error *error) {
    gx_status status = (own->is_queued ? gx_executor_start : gx_executor_run)(own->executor, error);
    for (size_t index = 0; status == GX_OK && index < gx_model_output_count(own->model); index++) {
        gx_tensor *tensor = &own->outputs[index].tensor;
        if (!own->outputs[index].is_wanted)
            continue;
        status = gx_executor_output_shape(own->executor, index, tensor, error);
        output_slot *slot = &own->outputs[index];
        slot->is_unclaimed = status == GX_OK && slot->offered && fits(slot, tensor);
        if (status == GX_OK && stages && !own->is_queued && !is_large_array(tensor))
            status = gx_executor_output(own->executor, index, GX_MEMORY_HOST, tensor, error);
    }
    return status;
}

static bool copy_output(runner *own, size_t index, const gx_tensor *into) {
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = (own->is_queued ? gx_executor_queue_output : gx_executor_copy_output)(
        own->executor, index, into, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK || native_raise(&error);
}

static void note_shape(native_large_array *last, const gx_tensor *tensor) {
    last->type = GX_NONE;
    if (!is_large_array(tensor) || tensor->rank > NATIVE_OFFERED_RANK ||
        !native_numpy_type(tensor->type))
        return;
    *last = (native_large_array){tensor->type, tensor->rank};
    memcpy(last->shape, tensor->shape, tensor->rank * sizeof *tensor->shape);
}

static PyObject *fetch_value(runner *own, size_t index) {
    output_slot *slot = &own->outputs[index];
    gx_tensor tensor = slot->tensor;
    note_shape(&own->shared->last[index], &tensor);
    if (slot->is_unclaimed) {
        slot->is_unclaimed = false;
        tensor.memory = GX_MEMORY_HOST;
        tensor.data = slot->buffer.buf;
        return copy_output(own, index, &tensor) ? Py_NewRef(slot->offered) : NULL;
    }
    if ((own->is_queued || is_large_array(&tensor)) && native_numpy_type(tensor.type)) {
        Py_buffer buffer;
        PyObject *array = native_empty_array(&tensor, &buffer);
        if (!array)
            return NULL;
        tensor.memory = GX_MEMORY_HOST;
        tensor.data = buffer.buf;
        bool is_copied = copy_output(own, index, &tensor);
        PyBuffer_Release(&buffer);
        if (!is_copied)
            Py_CLEAR(array);
        return array;
    }
    gx_error error;
    if (gx_executor_output(own->executor, index, GX_MEMORY_HOST, &tensor, &error) != GX_OK)
        return native_raise(&error);
    return native_value(&tensor);
}

/* `place` gives the Tensor to copy an output into, or None for a value on the host. It is a
 * function, or a dict by index where all outputs were bound before the run. */
static PyObject *place_output(const call *now, PyObject *place, PyObject *key) {
    size_t index = PyLong_AsSize_t(key);
    const gx_tensor *tensor = &now->own->outputs[index].tensor;
    PyObject *target =
        PyDict_Check(place)
            ? PyObject_GetItem(place, key)
            : PyObject_CallFunction(place, "OiN", key, (int)tensor->type, native_shape(tensor));
    if (target == Py_None) {
        Py_DECREF(target);
        return fetch_value(now->own, index);
    }
    gx_tensor into;
    if (target &&
        !(native_read_tensor(target, now->kept, &into) && copy_output(now->own, index, &into)))
        Py_CLEAR(target);
    return target;
}

static PyObject *run_and_fetch(const call *now, PyObject *wanted, PyObject *place) {
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = run_and_stage(now->own, !place, &error);
    PyEval_RestoreThread(thread);
    if (status != GX_OK)
        return native_raise(&error);
    Py_ssize_t count = PyTuple_Size(wanted);
    PyObject *results = PyList_New(count);
    for (Py_ssize_t position = 0; results && position < count; position++) {
        PyObject *index = PyTuple_GetItem(wanted, position);
        PyObject *result =
            place ? place_output(now, place, index) : fetch_value(now->own, PyLong_AsSize_t(index));
        if (!result || PyList_SetItem(results, position, result) != 0)
            Py_CLEAR(results);
    }
    return results;
}

static void offer_targets(const call *now, PyObject *targets) {
    PyObject *index = NULL;
    PyObject *target = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(targets, &position, &index, &target);) {
        gx_tensor tensor;
        if (!native_read_tensor(target, now->kept, &tensor))
            PyErr_Clear(); /* placing the output reports it */
        else if (tensor.memory != GX_MEMORY_HOST)
            (void)gx_executor_offer_output(now->own->executor, PyLong_AsSize_t(index), &tensor,
                                           NULL);
    }
}

static PyObject *run_bound(const call *now, PyObject *wanted, PyObject *place) {
    if (!place)
        offer_arrays(now->own);
    else if (PyDict_Check(place))
        offer_targets(now, place);
    PyObject *results = run_and_fetch(now, wanted, place);
    release_offers(now->own);
    return results;
}

/* Gives the outputs, and what the run reads or writes until it is finished. */
static PyObject *start_bound(const call *now, PyObject *wanted, PyObject *place) {
    PyObject *results = run_bound(now, wanted, place);
    return results ? Py_BuildValue("NO", results, now->kept) : NULL;
}

static PyObject *report(const call *now,
                        gx_status (*make)(gx_executor *, const gx_plan **, gx_error *),
                        PyObject *(*describe)(const gx_plan *)) {
    const gx_plan *made = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = make(now->own->executor, &made, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? describe(made) : native_raise(&error);
}

static PyObject *plan_bound(const call *now, PyObject *wanted, PyObject *place) {
    (void)wanted;
    (void)place;
    return report(now, gx_executor_plan, native_plan);
}

static PyObject *time_bound(const call *now, PyObject *wanted, PyObject *place) {
    (void)wanted;
    (void)place;
    return report(now, gx_executor_time, native_timings);
}

typedef PyObject *(*bound_work)(const call *now, PyObject *wanted, PyObject *place);

static PyObject *bind_and_work(call *now, bound_work work, PyObject *wanted, PyObject *place) {
    runner *own = now->own;
    native_session *shared = own->shared;
    size_t input_count = gx_model_input_count(own->model);
    size_t bytes = input_count * sizeof *own->buffers +
                   gx_model_output_count(own->model) * sizeof *own->outputs;
    own->buffers = shared->spare ? shared->spare : PyMem_Calloc(1, bytes);
    shared->spare = NULL;
    if (!own->buffers)
        return PyErr_NoMemory();
    own->outputs = (output_slot *)(own->buffers + input_count);
    now->kept = PyList_New(0);
    bool is_ready = now->kept && bind_inputs(now) && choose_outputs(own, wanted);
    PyObject *result = is_ready ? work(now, wanted, place == Py_None ? NULL : place) : NULL;
    release_inputs(now);
    PyMem_Free(shared->spare);
    shared->spare = own->buffers;
    return result;
}

/* `ticket` is a bytearray that holds the executor's address for as long as it is lent. */
static void write_ticket(PyObject *ticket, const gx_executor *executor) {
    if (ticket && PyByteArray_Size(ticket) == sizeof(void *))
        memcpy(PyByteArray_AsString(ticket), (const void *)&executor, sizeof(void *));
}

static PyObject *with_inputs(PyObject *arguments, bound_work work) {
    runner own = {0};
    call now = {&own};
    PyObject *wanted = NULL;
    PyObject *place = NULL;
    PyObject *ticket = NULL;
    int trims = 0;
    if (!PyArg_ParseTuple(arguments, "O&O!OO!O|Yp", native_read_session, &own.shared, &PyDict_Type,
                          &now.feed, &now.describe, &PyTuple_Type, &wanted, &place, &ticket,
                          &trims))
        return NULL;
    own.model = own.shared->model;
    own.executor = native_acquire(own.shared);
    if (!own.executor)
        return NULL;
    write_ticket(ticket, own.executor);
    PyObject *result = bind_and_work(&now, work, wanted, place);
    write_ticket(ticket, NULL);
    if (trims) {
        PyThreadState *thread = PyEval_SaveThread();
        gx_executor_trim(own.executor);
        PyEval_RestoreThread(thread);
    }
    gx_session_release(own.shared->session, own.executor);
    return result;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_inputs(arguments, run_bound);
}

static PyObject *plan(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_inputs(arguments, plan_bound);
}

static PyObject *time_launches(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_inputs(arguments, time_bound);
}

/* Gives the outputs, which are not filled yet, and a handle that keeps the executor. */
static PyObject *start(PyObject *module, PyObject *arguments) {
    (void)module;
    runner own = {.is_queued = true};
    call now = {&own};
    PyObject *wanted = NULL;
    PyObject *place = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O!OO!O", native_read_session, &own.shared, &PyDict_Type,
                          &now.feed, &now.describe, &PyTuple_Type, &wanted, &place))
        return NULL;
    own.model = own.shared->model;
    own.executor = native_acquire(own.shared);
    if (!own.executor)
        return NULL;
    PyObject *made = bind_and_work(&now, start_bound, wanted, place);
    PyObject *in_use = made ? Py_BuildValue("OO", arguments, made) : NULL;
    PyObject *handle = native_wrap_started(own.shared->session, own.executor, in_use);
    PyObject *pair = handle ? Py_BuildValue("ON", PyTuple_GetItem(made, 0), handle) : NULL;
    Py_XDECREF(in_use);
    Py_XDECREF(made);
    return pair;
}

/* It keeps the GIL, so the executor cannot go to another call meanwhile. */
static PyObject *cancel(PyObject *module, PyObject *ticket) {
    (void)module;
    gx_executor *executor = NULL;
    if (PyByteArray_Check(ticket) && PyByteArray_Size(ticket) == sizeof(void *))
        memcpy((void *)&executor, PyByteArray_AsString(ticket), sizeof(void *));
    gx_executor_cancel(executor);
    return Py_NewRef(Py_None);
}

PyMethodDef executor_methods[] = {
    {"run", run, METH_VARARGS},   {"start", start, METH_VARARGS},
    {"plan", plan, METH_VARARGS}, {"time_launches", time_launches, METH_VARARGS},
    {"cancel", cancel, METH_O},   {NULL}};
