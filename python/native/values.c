/* Python's values as tensors, and back. */
#include "python/native/native.h"

#include <string.h>

static bool read_shape(PyObject *sizes, PyObject *kept, gx_tensor *out) {
    out->rank = (size_t)PyTuple_Size(sizes);
    int64_t *shape = native_scratch(kept, out->rank, sizeof *shape);
    for (size_t axis = 0; shape && axis < out->rank && !PyErr_Occurred(); axis++)
        shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(sizes, (Py_ssize_t)axis));
    out->shape = shape;
    return !PyErr_Occurred();
}

static bool read_string(PyObject *given, gx_string *out) {
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(given, &bytes, &size) != 0)
        return false;
    *out = (gx_string){bytes, (size_t)size};
    return true;
}

static bool read_members(PyObject *members, PyObject *kept, gx_tensor *out) {
    Py_ssize_t count = PyList_Size(members);
    if (count < 0)
        return false;
    bool are_strings = out->type == GX_STRING;
    out->data =
        native_scratch(kept, (size_t)count, are_strings ? sizeof(gx_string) : sizeof(gx_tensor));
    bool is_read = out->data != NULL;
    for (Py_ssize_t index = 0; is_read && index < count; index++) {
        PyObject *member = PyList_GetItem(members, index);
        is_read = are_strings ? read_string(member, (gx_string *)out->data + index)
                              : native_read_tensor(member, kept, (gx_tensor *)out->data + index);
    }
    return is_read;
}

bool native_read_tensor(PyObject *given, PyObject *kept, gx_tensor *out) {
    *out = (gx_tensor){0};
    if (given == Py_None)
        return true;
    int type = 0;
    int memory = 0;
    PyObject *sizes = NULL;
    PyObject *data = NULL;
    PyObject *unused = NULL;
    if (!PyArg_ParseTuple(given, "iO!Oi|OOO", &type, &PyTuple_Type, &sizes, &data, &memory, &unused,
                          &unused, &unused) ||
        !read_shape(sizes, kept, out))
        return false;
    out->type = (gx_dtype)type;
    out->memory = (gx_memory)memory;
    if (type == GX_STRING || type == GX_SEQUENCE || type == GX_MAP)
        return read_members(data, kept, out);
    out->data = PyLong_AsVoidPtr(data);
    return !PyErr_Occurred();
}

static gx_dtype integer_type(Py_ssize_t size, bool is_signed) {
    switch (size) {
    case 1:
        return is_signed ? GX_I8 : GX_U8;
    case 2:
        return is_signed ? GX_I16 : GX_U16;
    case 4:
        return is_signed ? GX_I32 : GX_U32;
    default:
        return is_signed ? GX_I64 : GX_U64;
    }
}

gx_dtype native_buffer_type(const Py_buffer *buffer) {
    const char *format = buffer->format;
    if (!format || !format[0] || format[1] || buffer->ndim > NATIVE_MAX_RANK ||
        (uintptr_t)buffer->buf % (uintptr_t)buffer->itemsize != 0 ||
        !PyBuffer_IsContiguous(buffer, 'C'))
        return GX_NONE;
    switch (format[0]) {
    case 'f':
        return GX_F32;
    case 'e':
        return GX_F16;
    case 'd':
        return GX_F64;
    case '?':
        return GX_BOOL;
    default:
        if (strchr("bhilq", format[0]))
            return integer_type(buffer->itemsize, true);
        return strchr("BHILQ", format[0]) ? integer_type(buffer->itemsize, false) : GX_NONE;
    }
}

gx_string *native_buffer_strings(const Py_buffer *buffer, PyObject *kept) {
    if (!buffer->format || strcmp(buffer->format, "O") != 0 || buffer->ndim > NATIVE_MAX_RANK ||
        (uintptr_t)buffer->buf % sizeof(PyObject *) != 0 || !PyBuffer_IsContiguous(buffer, 'C'))
        return NULL;
    size_t count = (size_t)buffer->len / sizeof(PyObject *);
    gx_string *strings = native_scratch(kept, count, sizeof *strings);
    for (size_t index = 0; strings && index < count; index++) {
        PyObject *text = ((PyObject **)buffer->buf)[index];
        Py_ssize_t size = 0;
        const char *bytes =
            text && PyUnicode_CheckExact(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
        strings[index] = (gx_string){bytes, (size_t)size};
        if (!bytes || PyList_Append(kept, text) != 0) /* another thread may replace it meanwhile */
            strings = NULL;
    }
    PyErr_Clear();
    return strings;
}

PyObject *native_shape(const gx_tensor *tensor) {
    PyObject *shape = PyTuple_New((Py_ssize_t)tensor->rank);
    for (size_t axis = 0; shape && axis < tensor->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
        if (!size || PyTuple_SetItem(shape, (Py_ssize_t)axis, size) != 0)
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *native_numpy_type(gx_dtype type) {
    if ((Py_ssize_t)type >= PyTuple_Size(hooks.numpy_types))
        return NULL;
    PyObject *found = PyTuple_GetItem(hooks.numpy_types, (Py_ssize_t)type);
    return found == Py_None ? NULL : found;
}

static PyObject *empty_array(const gx_tensor *tensor, PyObject *type, Py_buffer *buffer) {
    PyObject *shape = native_shape(tensor);
    if (!shape)
        return NULL;
    PyObject *array = PyObject_CallFunctionObjArgs(hooks.empty, shape, type, NULL);
    Py_DECREF(shape);
    if (array && PyObject_GetBuffer(array, buffer, PyBUF_WRITABLE) != 0)
        Py_CLEAR(array);
    return array;
}

PyObject *native_empty_array(const gx_tensor *tensor, Py_buffer *buffer) {
    return empty_array(tensor, native_numpy_type(tensor->type), buffer);
}

static PyObject *copy_array(const gx_tensor *tensor) {
    Py_buffer buffer;
    PyObject *array = native_empty_array(tensor, &buffer);
    if (!array)
        return NULL;
    if (buffer.len > 0)
        memcpy(buffer.buf, tensor->data, (size_t)buffer.len);
    PyBuffer_Release(&buffer);
    return array;
}

static size_t count_of(const gx_tensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        count *= (size_t)tensor->shape[axis];
    return count;
}

static PyObject *string_at(const void *strings, size_t index) {
    gx_string string = ((const gx_string *)strings)[index];
    return PyUnicode_DecodeUTF8(string.bytes, (Py_ssize_t)string.size, "surrogateescape");
}

static PyObject *string_array(const gx_tensor *tensor) {
    Py_buffer buffer;
    PyObject *array = empty_array(tensor, (PyObject *)&PyBaseObject_Type, &buffer);
    if (!array)
        return NULL;
    PyObject **items = (PyObject **)buffer.buf;
    size_t count = count_of(tensor);
    PyObject *text = Py_None;
    for (size_t index = 0; index < count && (text = string_at(tensor->data, index)); index++) {
        Py_XDECREF(items[index]);
        items[index] = text;
    }
    PyBuffer_Release(&buffer);
    if (!text)
        Py_CLEAR(array);
    return array;
}

/* ---- Containers ---- */

static PyObject *float_at(const void *floats, size_t index) {
    return PyFloat_FromDouble(((const float *)floats)[index]);
}

static PyObject *integer_at(const void *integers, size_t index) {
    return PyLong_FromLongLong(((const int64_t *)integers)[index]);
}

/* The keys or the values of a map, as a list of Python's own numbers or strings. */
static PyObject *plain_list(const gx_tensor *tensor) {
    if (tensor->type == GX_F32)
        return native_list(count_of(tensor), float_at, tensor->data);
    if (tensor->type == GX_STRING)
        return native_list(count_of(tensor), string_at, tensor->data);
    if (tensor->type == GX_I64)
        return native_list(count_of(tensor), integer_at, tensor->data);
    PyObject *array = native_value(tensor);
    PyObject *list = array ? PyObject_CallMethod(array, "tolist", NULL) : NULL;
    Py_XDECREF(array);
    return list;
}

/* The keys of the last map. Those of a classifier's maps are the same in memory for every row. */
typedef struct known_keys {
    const gx_tensor *tensor;
    PyObject *list;
} known_keys;

static bool learn_keys(known_keys *known, const gx_tensor *keys) {
    if (known->list && keys->data == known->tensor->data && keys->type == known->tensor->type &&
        count_of(keys) == count_of(known->tensor))
        return true;
    Py_XDECREF(known->list);
    *known = (known_keys){keys, plain_list(keys)};
    return known->list != NULL;
}

static PyObject *dict_of(const gx_tensor *map, known_keys *known) {
    const gx_tensor *keys = map->data;
    const gx_tensor *values = keys + 1;
    size_t count = count_of(keys);
    if (count != count_of(values))
        return PyErr_Format(PyExc_ValueError, "a map needs one value for each key");
    PyObject *others = NULL;
    if (!learn_keys(known, keys) || (values->type != GX_F32 && !(others = plain_list(values))))
        return NULL;
    PyObject *dict = PyDict_New();
    for (size_t index = 0; dict && index < count; index++) {
        PyObject *key = PyList_GetItem(known->list, (Py_ssize_t)index);
        PyObject *value =
            others ? PySequence_GetItem(others, (Py_ssize_t)index) : float_at(values->data, index);
        if (!key || !value || PyDict_SetItem(dict, key, value) != 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    Py_XDECREF(others);
    return dict;
}

static PyObject *list_of(const gx_tensor *sequence, known_keys *known) {
    size_t count = count_of(sequence);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t index = 0; list && index < count; index++) {
        const gx_tensor *member = (const gx_tensor *)sequence->data + index;
        PyObject *item = member->type == GX_MAP ? dict_of(member, known) : native_value(member);
        if (!item || PyList_SetItem(list, (Py_ssize_t)index, item) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *container(const gx_tensor *tensor) {
    known_keys known = {0};
    PyObject *made = tensor->type == GX_MAP ? dict_of(tensor, &known) : list_of(tensor, &known);
    Py_XDECREF(known.list);
    return made;
}

PyObject *native_value(const gx_tensor *tensor) {
    if (tensor->type == GX_NONE)
        return Py_NewRef(Py_None);
    if (native_numpy_type(tensor->type))
        return copy_array(tensor);
    if (tensor->type == GX_STRING)
        return string_array(tensor);
    if (tensor->type == GX_SEQUENCE || tensor->type == GX_MAP)
        return container(tensor);
    return PyObject_CallFunction(hooks.build, "iNN", (int)tensor->type, native_shape(tensor),
                                 PyLong_FromVoidPtr(tensor->data));
}
