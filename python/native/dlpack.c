/* Tensors outside any executor: DLPack's capsules, and copies. */
#include "python/native/native.h"

#include "base/dlpack.h"

#include <stdlib.h>

static const char capsule_name[] = "dltensor";

/* A consumer renames the capsule when it takes the tensor over. */
static void delete_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, capsule_name))
        gx_dlpack_free(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *wrap(struct DLManagedTensor *managed) {
    PyObject *capsule = PyCapsule_New(managed, capsule_name, delete_unless_taken);
    if (!capsule)
        gx_dlpack_free(managed);
    return capsule;
}

/* The capsule is not taken over, so the tensor lasts exactly as long as it does. */
static PyObject *view_capsule(PyObject *module, PyObject *capsule) {
    (void)module;
    const struct DLManagedTensor *managed = PyCapsule_GetPointer(capsule, capsule_name);
    if (!managed)
        return NULL;
    gx_tensor view;
    gx_error error;
    if (gx_dlpack_view(&managed->tensor, &view, &error) != GX_OK)
        return native_raise(&error);
    int device = view.memory == GX_MEMORY_HOST ? 0 : managed->tensor.device_id;
    return Py_BuildValue("iNNiiO", (int)view.type, native_shape(&view),
                         PyLong_FromVoidPtr(view.data), (int)view.memory, device, capsule);
}

static PyObject *allocate(const gx_tensor *like, int device, PyObject *given) {
    (void)given;
    struct DLManagedTensor *managed = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_dlpack_new(like, device, &managed, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? wrap(managed) : native_raise(&error);
}

typedef struct loan {
    struct DLManagedTensor managed;
    int64_t sizes[]; /* the shape, then the strides */
} loan;

/* Any thread may call this, even once Python has shut down. */
static void end_loan(struct DLManagedTensor *managed) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->context);
        PyGILState_Release(state);
    }
    free(managed);
}

static PyObject *lend(const gx_tensor *tensor, int device, PyObject *owner) {
    struct DLManagedTensor *scalar = NULL; /* the library knows DLPack's code for each type */
    gx_error error;
    if (gx_dlpack_new(&(gx_tensor){.type = tensor->type}, 0, &scalar, &error) != GX_OK)
        return native_raise(&error);
    gx_dl_tensor lent = scalar->tensor;
    gx_dlpack_free(scalar);
    loan *made = malloc(sizeof *made + 2 * tensor->rank * sizeof *made->sizes);
    if (!made)
        return PyErr_NoMemory();
    int64_t *strides = made->sizes + tensor->rank;
    uint64_t stride = 1;
    for (size_t axis = tensor->rank; axis-- > 0;) {
        made->sizes[axis] = tensor->shape[axis];
        strides[axis] = (int64_t)stride;
        stride *= (uint64_t)tensor->shape[axis];
    }
    lent.data = tensor->data;
    lent.device_type = tensor->memory == GX_MEMORY_HOST ? GX_DL_CPU : GX_DL_CUDA;
    lent.device_id = device;
    lent.rank = (int32_t)tensor->rank;
    lent.shape = made->sizes;
    lent.strides = strides;
    made->managed = (struct DLManagedTensor){lent, Py_NewRef(owner), end_loan};
    return wrap(&made->managed);
}

static PyObject *with_tensor(PyObject *arguments,
                             PyObject *(*work)(const gx_tensor *, int device, PyObject *given)) {
    PyObject *given = NULL;
    int device = 0;
    if (!PyArg_ParseTuple(arguments, "Oi", &given, &device))
        return NULL;
    PyObject *kept = PyList_New(0);
    gx_tensor tensor;
    bool is_read = kept && native_read_tensor(given, kept, &tensor);
    PyObject *result = is_read ? work(&tensor, device, given) : NULL;
    Py_XDECREF(kept);
    return result;
}

static PyObject *new_capsule(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_tensor(arguments, allocate);
}

static PyObject *lend_capsule(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_tensor(arguments, lend);
}

static PyObject *copy_between(const gx_tensor *to, const gx_tensor *from, int device) {
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_tensor_copy(to, from, device, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? Py_NewRef(Py_None) : native_raise(&error);
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *target = NULL;
    PyObject *source = NULL;
    int device = 0;
    if (!PyArg_ParseTuple(arguments, "OOi", &target, &source, &device))
        return NULL;
    PyObject *kept = PyList_New(0);
    gx_tensor to;
    gx_tensor from;
    bool are_read =
        kept && native_read_tensor(target, kept, &to) && native_read_tensor(source, kept, &from);
    PyObject *result = are_read ? copy_between(&to, &from, device) : NULL;
    Py_XDECREF(kept);
    return result;
}

PyMethodDef dlpack_methods[] = {{"view_capsule", view_capsule, METH_O},
                                {"new_capsule", new_capsule, METH_VARARGS},
                                {"lend_capsule", lend_capsule, METH_VARARGS},
                                {"copy", copy, METH_VARARGS},
                                {NULL}};
