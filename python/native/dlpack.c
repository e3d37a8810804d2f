/* Tensors outside any executor: DLPack's capsules, and copies. */
#include "python/native/native.h"

#include "base/dlpack.h"

#include <stdlib.h>

static const char plain_name[] = "dltensor";
static const char versioned_name[] = "dltensor_versioned";

/* A consumer renames the capsule when it takes the tensor over. */
static void delete_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, plain_name))
        gx_dlpack_free(PyCapsule_GetPointer(capsule, plain_name));
    else if (PyCapsule_IsValid(capsule, versioned_name))
        gx_dlpack_free_versioned(PyCapsule_GetPointer(capsule, versioned_name));
}

static PyObject *wrap_plain(void *managed) {
    PyObject *capsule = PyCapsule_New(managed, plain_name, delete_unless_taken);
    if (!capsule)
        gx_dlpack_free(managed);
    return capsule;
}

static PyObject *wrap_versioned(void *managed) {
    PyObject *capsule = PyCapsule_New(managed, versioned_name, delete_unless_taken);
    if (!capsule)
        gx_dlpack_free_versioned(managed);
    return capsule;
}

/* The capsule is not taken over, so the tensor lasts exactly as long as it does. */
static PyObject *view_capsule(PyObject *module, PyObject *capsule) {
    (void)module;
    bool is_versioned = PyCapsule_IsValid(capsule, versioned_name);
    const void *managed = PyCapsule_GetPointer(capsule, is_versioned ? versioned_name : plain_name);
    if (!managed)
        return NULL;
    gx_tensor view;
    gx_error error;
    bool is_read_only = false;
    gx_status status = is_versioned
                           ? gx_dlpack_view_versioned(managed, &view, &is_read_only, &error)
                           : gx_dlpack_view(managed, &view, &error);
    if (status != GX_OK)
        return native_raise(&error);
    const gx_dl_tensor *tensor =
        is_versioned ? &((const gx_dl_versioned *)managed)->tensor : managed;
    int device = view.memory == GX_MEMORY_HOST ? 0 : tensor->device_id;
    return Py_BuildValue("iNNiiON", (int)view.type, native_shape(&view),
                         PyLong_FromVoidPtr(view.data), (int)view.memory, device, capsule,
                         PyBool_FromLong(is_read_only));
}

typedef struct request {
    PyObject *given;
    int device;
    int is_versioned;
    int is_read_only;
    int is_copy;
} request;

static PyObject *allocate(const gx_tensor *like, const request *asked) {
    struct DLManagedTensor *managed = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_dlpack_new(like, asked->device, &managed, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? wrap_plain(managed) : native_raise(&error);
}

/* Any thread may call this, even once Python has shut down. */
static void release_owner(void *owner) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)owner);
        PyGILState_Release(state);
    }
}

static void end_plain_loan(gx_dl_managed *managed) {
    gx_dlpack_free_versioned(managed->context);
    free(managed);
}

static PyObject *lend(const gx_tensor *tensor, const request *asked) {
    struct DLManagedTensorVersioned *lent = NULL;
    gx_error error;
    if (gx_dlpack_lend(tensor, asked->device, asked->is_read_only, release_owner, asked->given,
                       &lent, &error) != GX_OK)
        return native_raise(&error);
    Py_INCREF(asked->given);
    gx_dl_versioned *loan = (gx_dl_versioned *)lent;
    loan->flags |= asked->is_copy ? GX_DL_IS_COPIED : 0;
    if (asked->is_versioned)
        return wrap_versioned(loan);
    gx_dl_managed *plain = malloc(sizeof *plain);
    if (!plain) {
        gx_dlpack_free_versioned(lent);
        return PyErr_NoMemory();
    }
    *plain = (gx_dl_managed){loan->tensor, loan, end_plain_loan};
    return wrap_plain(plain);
}

static PyObject *with_tensor(PyObject *arguments,
                             PyObject *(*work)(const gx_tensor *, const request *)) {
    request asked = {0};
    if (!PyArg_ParseTuple(arguments, "Oi|ppp", &asked.given, &asked.device, &asked.is_versioned,
                          &asked.is_read_only, &asked.is_copy))
        return NULL;
    PyObject *kept = PyList_New(0);
    gx_tensor tensor;
    bool is_read = kept && native_read_tensor(asked.given, kept, &tensor);
    PyObject *result = is_read ? work(&tensor, &asked) : NULL;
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
