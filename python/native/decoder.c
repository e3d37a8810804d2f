/* Decoders. The package lends each to one thread at a time. */
#include "python/native/native.h"

static void close_decoder(void *decoder) {
    gx_decoder_close(decoder);
}

static const native_kind decoder_kind = {"graphexec.decoder", close_decoder};

static int read_decoder(PyObject *given, void *out) {
    *(gx_decoder **)out = native_unwrap(&decoder_kind, given);
    return *(gx_decoder **)out != NULL;
}

static int read_count(PyObject *given, void *out) {
    *(size_t *)out = PyLong_AsSize_t(given);
    return !PyErr_Occurred();
}

static PyObject *none_or_raise(gx_status status, const gx_error *error) {
    return status == GX_OK ? Py_NewRef(Py_None) : native_raise(error);
}

static PyObject *open_decoder(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path = NULL;
    native_load_options load;
    gx_options run;
    gx_decoder_options options = {.size = sizeof options, .load = &load.options, .run = &run};
    if (!PyArg_ParseTuple(arguments, "yO&O&O&O&O&zO&O&O&", &path, native_read_load_options, &load,
                          native_read_options, &run, read_count, &options.batch, read_count,
                          &options.context, read_count, &options.chunk, &options.kv_cache,
                          read_count, &options.kv_page, read_count, &options.kv_hot, read_count,
                          &options.kv_pool))
        return NULL;
    gx_decoder *decoder = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_decoder_open(path, &options, &decoder, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? native_wrap(&decoder_kind, decoder, NULL) : native_raise(&error);
}

static PyObject *append_tokens(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    size_t sequence = 0;
    Py_buffer ids;
    if (!PyArg_ParseTuple(arguments, "O&O&y*", read_decoder, &decoder, read_count, &sequence, &ids))
        return NULL;
    gx_error error;
    gx_status status =
        gx_decoder_append(decoder, sequence, ids.buf, (size_t)ids.len / sizeof(int64_t), &error);
    PyBuffer_Release(&ids);
    return none_or_raise(status, &error);
}

static PyObject *edit_sequence(PyObject *arguments,
                               gx_status (*edit)(gx_decoder *, size_t, size_t, gx_error *)) {
    gx_decoder *decoder = NULL;
    size_t sequence = 0;
    size_t operand = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", read_decoder, &decoder, read_count, &sequence,
                          read_count, &operand))
        return NULL;
    gx_error error;
    return none_or_raise(edit(decoder, sequence, operand, &error), &error);
}

static PyObject *rewind_sequence(PyObject *module, PyObject *arguments) {
    (void)module;
    return edit_sequence(arguments, gx_decoder_rewind);
}

static PyObject *fork_sequence(PyObject *module, PyObject *arguments) {
    (void)module;
    return edit_sequence(arguments, gx_decoder_fork);
}

static PyObject *id_at(const void *ids, size_t index) {
    return PyLong_FromLongLong(((const int64_t *)ids)[index]);
}

static PyObject *tokens(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    size_t sequence = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&", read_decoder, &decoder, read_count, &sequence))
        return NULL;
    size_t count = 0;
    const int64_t *ids = gx_decoder_tokens(decoder, sequence, &count);
    return native_list(ids ? count : 0, id_at, ids);
}

typedef struct listener {
    PyObject *on_token; /* (sequence, id, is_end, logits) -> whether to go on */
    PyThreadState *thread;
    bool has_raised;
} listener;

static bool call_listener(listener *own, const gx_token *token) {
    int64_t count = (int64_t)token->logit_count;
    gx_tensor logits = {token->logits ? GX_F32 : GX_NONE, GX_MEMORY_HOST, 1, &count,
                        (void *)token->logits};
    PyObject *answer = PyObject_CallFunction(own->on_token, "nLNN", (Py_ssize_t)token->sequence,
                                             (long long)token->id, PyBool_FromLong(token->is_end),
                                             native_value(&logits));
    own->has_raised = !answer;
    bool goes_on = answer == Py_True;
    Py_XDECREF(answer);
    return goes_on;
}

static bool deliver(void *context, const gx_token *token) {
    listener *own = context;
    if (own->has_raised)
        return false;
    PyEval_RestoreThread(own->thread);
    bool goes_on = call_listener(own, token);
    own->thread = PyEval_SaveThread();
    return goes_on;
}

static PyObject *generate(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    listener own = {0};
    gx_generation generation = {.size = sizeof generation, .on_token = deliver, .context = &own};
    unsigned long long seed = 0;
    int ignores_end = 0;
    int wants_logits = 0;
    if (!PyArg_ParseTuple(arguments, "O&OO&dO&dKpp", read_decoder, &decoder, &own.on_token,
                          read_count, &generation.max_tokens, &generation.temperature, read_count,
                          &generation.top_k, &generation.top_p, &seed, &ignores_end, &wants_logits))
        return NULL;
    generation.seed = seed;
    generation.ignores_end = ignores_end;
    generation.wants_logits = wants_logits;
    gx_error error;
    own.thread = PyEval_SaveThread();
    gx_status status = gx_decoder_generate(decoder, &generation, &error);
    PyEval_RestoreThread(own.thread);
    return own.has_raised ? NULL : none_or_raise(status, &error);
}

static PyObject *cancel_decoder(PyObject *module, PyObject *handle) {
    (void)module;
    gx_decoder *decoder = NULL;
    if (!read_decoder(handle, (void *)&decoder))
        return NULL;
    gx_decoder_cancel(decoder);
    return Py_NewRef(Py_None);
}

PyMethodDef decoder_methods[] = {{"open_decoder", open_decoder, METH_VARARGS},
                                 {"append_tokens", append_tokens, METH_VARARGS},
                                 {"rewind", rewind_sequence, METH_VARARGS},
                                 {"fork", fork_sequence, METH_VARARGS},
                                 {"tokens", tokens, METH_VARARGS},
                                 {"generate", generate, METH_VARARGS},
                                 {"cancel_decoder", cancel_decoder, METH_O},
                                 {NULL}};
