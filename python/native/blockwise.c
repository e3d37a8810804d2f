/* NF4 and FP4. The package checks the size of every array before it passes its address. */
#include "python/native/native.h"

#include <graphexec_blockwise.h>

static void close_quantizer(void *quantizer) {
    gx_quantizer_close(quantizer);
}

static const native_kind quantizer_kind = {"graphexec.quantizer", close_quantizer};

static PyObject *open_quantizer(PyObject *module, PyObject *arguments) {
    (void)module;
    int memory = 0;
    gx_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "ii", &memory, &options.cuda_device))
        return NULL;
    gx_quantizer *quantizer = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_quantizer_open((gx_memory)memory, &options, NULL, &quantizer, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? native_wrap(&quantizer_kind, quantizer, NULL) : native_raise(&error);
}

static int read_address(PyObject *given, void *address) {
    *(void **)address = PyLong_AsVoidPtr(given);
    return !PyErr_Occurred();
}

static int read_blockwise(PyObject *given, void *blockwise) {
    int book = 0;
    long long count = 0;
    long long block_size = 0;
    int is_nested = 0;
    void *arrays[5] = {NULL};
    if (!PyArg_ParseTuple(given, "iLLpO&O&O&O&O&", &book, &count, &block_size, &is_nested,
                          read_address, &arrays[0], read_address, &arrays[1], read_address,
                          &arrays[2], read_address, &arrays[3], read_address, &arrays[4]))
        return 0;
    *(gx_blockwise *)blockwise = (gx_blockwise){.size = sizeof(gx_blockwise),
                                                .book = (gx_book)book,
                                                .count = count,
                                                .block_size = block_size,
                                                .is_nested = is_nested,
                                                .codes = arrays[0],
                                                .absmax = arrays[1],
                                                .absmax_codes = arrays[2],
                                                .nested_absmax = arrays[3],
                                                .nested_offset = arrays[4]};
    return 1;
}

static PyObject *convert_blocks(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handle = NULL;
    int packs = 0;
    gx_blockwise packed;
    int type = 0;
    void *values = NULL;
    void *stream = NULL;
    if (!PyArg_ParseTuple(arguments, "OpO&iO&O&", &handle, &packs, read_blockwise, &packed, &type,
                          read_address, &values, read_address, &stream))
        return NULL;
    gx_quantizer *quantizer = native_unwrap(&quantizer_kind, handle);
    if (!quantizer)
        return NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status =
        packs ? gx_quantize(quantizer, (gx_dtype)type, values, &packed, stream, &error)
              : gx_dequantize(quantizer, &packed, (gx_dtype)type, values, stream, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? Py_NewRef(Py_None) : native_raise(&error);
}

PyMethodDef blockwise_methods[] = {{"open_quantizer", open_quantizer, METH_VARARGS},
                                   {"convert_blocks", convert_blocks, METH_VARARGS},
                                   {NULL}};
