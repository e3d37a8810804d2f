/* Decoders. The package lends each to one thread at a time. */
#include "python/native/native.h"

#include <string.h>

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

int native_read_decoder_opening(PyObject *given, void *out) {
    native_decoder_opening *own = out;
    gx_decoder_options *options = &own->options;
    *options = (gx_decoder_options){sizeof *options, &own->load.options, &own->run};
    int ignores_settings = 0;
    if (!PyArg_ParseTuple(given, "yO&O&O&O&O&zO&O&O&p", &own->path, native_read_load_options,
                          &own->load, native_read_options, &own->run, read_count, &options->batch,
                          read_count, &options->context, read_count, &options->chunk,
                          &options->kv_cache, read_count, &options->kv_page, read_count,
                          &options->kv_hot, read_count, &options->kv_pool, &ignores_settings))
        return 0;
    options->ignores_settings = ignores_settings;
    return 1;
}

static PyObject *open_decoder(PyObject *module, PyObject *arguments) {
    (void)module;
    native_decoder_opening asked;
    if (!native_read_decoder_opening(arguments, &asked))
        return NULL;
    gx_decoder *decoder = NULL;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_decoder_open(asked.path, &asked.options, &decoder, &error);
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

static PyObject *append_embeddings(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    size_t sequence = 0;
    PyObject *given[3];
    if (!PyArg_ParseTuple(arguments, "O&O&OOO", read_decoder, &decoder, read_count, &sequence,
                          &given[0], &given[1], &given[2]))
        return NULL;
    PyObject *kept = PyList_New(0);
    PyObject *result = NULL;
    gx_tensor ids;
    gx_tensor embeddings;
    gx_tensor positions;
    gx_error error;
    if (kept && native_read_tensor(given[0], kept, &ids) &&
        native_read_tensor(given[1], kept, &embeddings) &&
        native_read_tensor(given[2], kept, &positions))
        result = none_or_raise(
            gx_decoder_append_embeddings(decoder, sequence, ids.data, &embeddings,
                                         given[2] == Py_None ? NULL : &positions, &error),
            &error);
    Py_XDECREF(kept);
    return result;
}

static PyObject *set_source(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    size_t sequence = 0;
    PyObject *given = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&O", read_decoder, &decoder, read_count, &sequence,
                          &given))
        return NULL;
    PyObject *kept = PyList_New(0);
    PyObject *result = NULL;
    gx_tensor source;
    gx_error error;
    if (kept && native_read_tensor(given, kept, &source))
        result = none_or_raise(gx_decoder_set_source(decoder, sequence, &source, &error), &error);
    Py_XDECREF(kept);
    return result;
}

static PyObject *source_shape(PyObject *module, PyObject *handle) {
    (void)module;
    gx_decoder *decoder = NULL;
    if (!read_decoder(handle, (void *)&decoder))
        return NULL;
    const gx_port *port = gx_decoder_source(decoder);
    return port ? native_shape(&(gx_tensor){.rank = port->rank, .shape = port->shape})
                : Py_NewRef(Py_None);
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
    PyObject *on_token; /* (the members of a Token) -> whether to go on */
    PyObject *on_bias;  /* (sequence, count) -> None, or so many float32 as bytes; or itself None */
    PyThreadState *thread;
    bool has_raised;
} listener;

/* None for no data. */
static PyObject *array_of(gx_dtype type, const void *data, size_t count) {
    int64_t size = (int64_t)count;
    return native_value(
        &(gx_tensor){data ? type : GX_NONE, GX_MEMORY_HOST, 1, &size, (void *)data});
}

PyObject *native_tell_token(PyObject *on_token, const gx_token *token) {
    return PyObject_CallFunction(on_token, "nLNNNdNN", (Py_ssize_t)token->sequence,
                                 (long long)token->id, PyBool_FromLong(token->is_end),
                                 array_of(GX_F32, token->logits, token->logit_count),
                                 PyBool_FromLong(token->is_stop), (double)token->logprob,
                                 array_of(GX_I64, token->top_ids, token->top_count),
                                 array_of(GX_F32, token->top_logprobs, token->top_count));
}

static bool call_listener(listener *own, const gx_token *token) {
    PyObject *answer = native_tell_token(own->on_token, token);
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

PyObject *native_ask_bias(PyObject *on_bias, size_t sequence, float *bias, size_t count) {
    PyObject *answer =
        PyObject_CallFunction(on_bias, "nn", (Py_ssize_t)sequence, (Py_ssize_t)count);
    if (answer && PyBytes_Check(answer) && (size_t)PyBytes_Size(answer) == count * sizeof *bias)
        memcpy(bias, PyBytes_AsString(answer), count * sizeof *bias);
    return answer;
}

static bool ask_for_bias(void *context, size_t sequence, float *bias, size_t count) {
    listener *own = context;
    PyEval_RestoreThread(own->thread);
    PyObject *answer = native_ask_bias(own->on_bias, sequence, bias, count);
    own->has_raised = !answer;
    Py_XDECREF(answer);
    own->thread = PyEval_SaveThread();
    return !own->has_raised;
}

static int read_real(PyObject *given, void *out) {
    *(double *)out = PyFloat_AsDouble(given);
    return !PyErr_Occurred();
}

static int read_seed(PyObject *given, void *out) {
    *(uint64_t *)out = PyLong_AsUnsignedLongLongMask(given);
    return !PyErr_Occurred();
}

int native_read_token_ids(PyObject *given, void *out) {
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(given, &bytes, &size) != 0)
        return 0;
    *(gx_token_ids *)out = (gx_token_ids){(void *)bytes, (size_t)size / sizeof(int64_t)};
    return 1;
}

/* From a dict, in which None leaves a setting to the folder. */
static int read_settings(PyObject *given, void *out) {
    gx_generation *own = out;
    const struct {
        const char *name;
        gx_setting setting;
        int (*read)(PyObject *given, void *out);
        void *member;
    } settings[] = {
        {"max_tokens", GX_SETTING_MAX_TOKENS, read_count, &own->max_tokens},
        {"temperature", GX_SETTING_TEMPERATURE, read_real, &own->temperature},
        {"top_k", GX_SETTING_TOP_K, read_count, &own->top_k},
        {"top_p", GX_SETTING_TOP_P, read_real, &own->top_p},
        {"min_p", GX_SETTING_MIN_P, read_real, &own->min_p},
        {"seed", GX_SETTING_SEED, read_seed, &own->seed},
        {"repetition_penalty", GX_SETTING_REPETITION_PENALTY, read_real, &own->repetition_penalty},
        {"no_repeat_ngram_size", GX_SETTING_NO_REPEAT_NGRAM_SIZE, read_count,
         &own->no_repeat_ngram_size},
        {"min_length", GX_SETTING_MIN_LENGTH, read_count, &own->min_length},
        {"top_logprobs", 0, read_count, &own->top_logprobs},
        {"suppress_tokens", GX_SETTING_SUPPRESSED, native_read_token_ids, &own->suppressed}};
    for (size_t index = 0; index < sizeof settings / sizeof *settings; index++) {
        PyObject *value = PyDict_GetItemString(given, settings[index].name);
        if (!value || value == Py_None)
            continue;
        if (!settings[index].read(value, settings[index].member))
            return 0;
        own->given |= settings[index].setting;
    }
    return 1;
}

/* From a list of bytes, and a list of (id, bias). What it makes lasts as long as `kept`. */
static bool read_lists(PyObject *stops, PyObject *biases, PyObject *kept, gx_generation *out) {
    out->stop_count = (size_t)PyList_Size(stops);
    out->bias_count = (size_t)PyList_Size(biases);
    gx_token_ids *own_stops = native_scratch(kept, out->stop_count, sizeof *own_stops);
    gx_token_bias *own_biases =
        own_stops ? native_scratch(kept, out->bias_count, sizeof *own_biases) : NULL;
    bool is_read = own_biases != NULL;
    for (size_t index = 0; is_read && index < out->stop_count; index++)
        is_read =
            native_read_token_ids(PyList_GetItem(stops, (Py_ssize_t)index), &own_stops[index]);
    for (size_t index = 0; is_read && index < out->bias_count; index++) {
        long long id = 0;
        is_read = PyArg_ParseTuple(PyList_GetItem(biases, (Py_ssize_t)index), "Lf", &id,
                                   &own_biases[index].bias);
        own_biases[index].id = id;
    }
    out->stops = own_stops;
    out->biases = own_biases;
    return is_read;
}

bool native_read_generation(PyObject *given, PyObject *kept, gx_generation *out) {
    *out = (gx_generation){.size = sizeof *out};
    int ignores_end = 0;
    int wants_logits = 0;
    PyObject *stops = NULL;
    PyObject *biases = NULL;
    if (!PyArg_ParseTuple(given, "O&O!O!pp", read_settings, out, &PyList_Type, &stops, &PyList_Type,
                          &biases, &ignores_end, &wants_logits))
        return false;
    out->ignores_end = ignores_end;
    out->wants_logits = wants_logits;
    return read_lists(stops, biases, kept, out);
}

static PyObject *run(gx_decoder *decoder, gx_generation *generation, listener *own) {
    generation->on_token = deliver;
    generation->on_bias = own->on_bias == Py_None ? NULL : ask_for_bias;
    generation->context = own;
    gx_error error;
    if (gx_decoder_fill_generation(decoder, generation, &error) != GX_OK)
        return native_raise(&error);
    own->thread = PyEval_SaveThread();
    gx_status status = gx_decoder_generate(decoder, generation, &error);
    PyEval_RestoreThread(own->thread);
    return own->has_raised ? NULL : none_or_raise(status, &error);
}

static PyObject *generate(PyObject *module, PyObject *arguments) {
    (void)module;
    gx_decoder *decoder = NULL;
    listener own = {0};
    gx_generation generation;
    PyObject *asked = NULL;
    if (!PyArg_ParseTuple(arguments, "O&OOO!", read_decoder, &decoder, &own.on_token, &own.on_bias,
                          &PyTuple_Type, &asked))
        return NULL;
    PyObject *kept = PyList_New(0);
    PyObject *result = kept && native_read_generation(asked, kept, &generation)
                           ? run(decoder, &generation, &own)
                           : NULL;
    Py_XDECREF(kept);
    return result;
}

static PyObject *compile_decoder(PyObject *module, PyObject *arguments) {
    (void)module;
    native_decoder_opening asked;
    gx_generation generation = {.size = sizeof generation, .biases = &(gx_token_bias){0}};
    int has_bias = 0;
    int wants_logits = 0;
    native_compile_options compile;
    if (!PyArg_ParseTuple(arguments, "O&O&ppO&", native_read_decoder_opening, &asked, read_settings,
                          &generation, &has_bias, &wants_logits, native_read_compile_options,
                          &compile))
        return NULL;
    generation.bias_count = (size_t)has_bias;
    generation.wants_logits = wants_logits;
    gx_compilation made;
    gx_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gx_status status = gx_decoder_compile(asked.path, &asked.options, &generation, &compile.options,
                                          compile.path, &made, &error);
    PyEval_RestoreThread(thread);
    return status == GX_OK ? native_compilation(&made) : native_raise(&error);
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
                                 {"append_embeddings", append_embeddings, METH_VARARGS},
                                 {"set_source", set_source, METH_VARARGS},
                                 {"source_shape", source_shape, METH_O},
                                 {"rewind", rewind_sequence, METH_VARARGS},
                                 {"fork", fork_sequence, METH_VARARGS},
                                 {"tokens", tokens, METH_VARARGS},
                                 {"generate", generate, METH_VARARGS},
                                 {"compile_decoder", compile_decoder, METH_VARARGS},
                                 {"cancel_decoder", cancel_decoder, METH_O},
                                 {NULL}};
