/* graphexec._native: the public C API for the Python package, which is its only caller. Handles
 * are capsules and structs are tuples. A function that gives NULL or false has set an exception. */
#ifndef GX_PYTHON_NATIVE_H
#define GX_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <graphexec.h>

enum {
    NATIVE_MAX_RANK = 64 /* NumPy's; the library refuses what is above its own */
};

/* Python functions, given by connect(). */
typedef struct native_hooks {
    PyObject *make_error;  /* (status, message) -> exception */
    PyObject *empty;       /* numpy.empty */
    PyObject *numpy_types; /* tuple: NumPy's own dtype for each gx_dtype, or None */
    PyObject *build;       /* (type, shape, address) -> an array of a type that NumPy lacks */
} native_hooks;

extern native_hooks hooks;

/* ---- module.c ---- */

/* Leaves the exception of a signal handler that stopped the call, if there is one. */
PyObject *native_raise(const gx_error *error);

PyObject *native_text(const char *text);
PyObject *native_list(size_t count, PyObject *(*item)(const void *items, size_t index),
                      const void *items);

/* Appends a new reference to `list`, which takes it over. Gives it back, borrowed. */
PyObject *native_keep(PyObject *list, PyObject *object);

/* Zeroed memory that lasts as long as the list `kept`. */
void *native_scratch(PyObject *kept, size_t count, size_t size);

/* A capsule that closes `pointer` when it dies, and until then keeps `parent` alive, if any. */
typedef struct native_kind {
    const char *name;
    void (*close)(void *pointer);
    bool closes_after_fork;
} native_kind;

PyObject *native_wrap(const native_kind *kind, void *pointer, PyObject *parent);
void *native_unwrap(const native_kind *kind, PyObject *capsule);

/* ---- interrupts.c ---- */

/* `thread` is the ident of Python's main thread. */
void native_watch_signals(unsigned long thread);

/* For `should_stop` in gx_options. True leaves an exception set. */
bool native_is_interrupted(void *unused);

/* ---- values.c ---- */

/* Reads a graphexec._tensor.Tensor, or None. What `out` points to lasts as long as both `given`
 * and `kept`. */
bool native_read_tensor(PyObject *given, PyObject *kept, gx_tensor *out);

/* The type of a buffer that the library can read in place, or GX_NONE. */
gx_dtype native_buffer_type(const Py_buffer *buffer);

/* The texts of a dense array of str, which last as long as `kept`. NULL, with no exception, for any
 * other buffer, and for text that has no UTF-8 form. */
gx_string *native_buffer_strings(const Py_buffer *buffer, PyObject *kept);

PyObject *native_shape(const gx_tensor *tensor);

/* NumPy's own dtype for a type, borrowed; or NULL, with no exception. */
PyObject *native_numpy_type(gx_dtype type);

/* An array like `tensor`, whose type NumPy must have, and its writable buffer. */
PyObject *native_empty_array(const gx_tensor *tensor, Py_buffer *buffer);

/* A copy of a host value as an array, list, dict or None. */
PyObject *native_value(const gx_tensor *tensor);

/* ---- model.c ---- */

extern const native_kind model_kind;

/* Converters for PyArg_ParseTuple's O&. Their strings last as long as the tuple that they read. */
int native_read_options(PyObject *given, void *options);

typedef struct native_load_options {
    gx_load_options options;
    const char *plugins[64];
} native_load_options;

int native_read_load_options(PyObject *given, void *load_options);

/* Reads a tuple with a Tensor or None for each input. The list lasts as long as that and `kept`. */
const gx_tensor **native_read_inputs(const gx_model *model, PyObject *given, PyObject *kept);

/* ---- session.c ---- */

#define NATIVE_OFFERED_RANK 8

/* The type and shape of an output that is a large array; else its type is GX_NONE. */
typedef struct native_large_array {
    gx_dtype type;
    size_t rank;
    int64_t shape[NATIVE_OFFERED_RANK];
} native_large_array;

typedef struct native_session {
    const gx_model *model;
    gx_session *session;
    PyObject *names;          /* of the inputs */
    native_large_array *last; /* of each output; the GIL guards them */
    void *spare; /* an earlier call's memory for its inputs and outputs, or NULL; likewise */
} native_session;

int native_read_session(PyObject *given, void *out);

/* Give it back with gx_session_release(). */
gx_executor *native_acquire(const native_session *shared);

/* ---- started.c ---- */

/* Takes the executor, even if it fails, as it does where `in_use` is NULL. The handle keeps that.
 */
PyObject *native_wrap_started(gx_session *session, gx_executor *executor, PyObject *in_use);

/* ---- compile.c ---- */

typedef struct native_compile_options {
    gx_compile_options options;
    const char *path;
    PyObject *kept; /* borrowed */
} native_compile_options;

int native_read_compile_options(PyObject *given, void *compile_options);
PyObject *native_compilation(const gx_compilation *made);

/* ---- decoder.c ---- */

typedef struct native_decoder_opening {
    const char *path;
    native_load_options load;
    gx_options run;
    gx_decoder_options options;
} native_decoder_opening;

/* Converters for O&. Token ids are read from bytes, which must outlive them. */
int native_read_decoder_opening(PyObject *given, void *out);
int native_read_token_ids(PyObject *given, void *out);

/* From the tuple that the package makes. Its lists last as long as that and `kept`. */
bool native_read_generation(PyObject *given, PyObject *kept, gx_generation *out);

/* These call a function and give its answer. One that is `count` floats as bytes sets `bias`. */
PyObject *native_tell_token(PyObject *on_token, const gx_token *token);
PyObject *native_ask_bias(PyObject *on_bias, size_t sequence, float *bias, size_t count);

/* ---- reports.c ---- */

PyObject *native_plan(const gx_plan *plan);
PyObject *native_timings(const gx_plan *plan);
PyObject *native_check(const gx_check *check);

extern PyMethodDef model_methods[];
extern PyMethodDef session_methods[];
extern PyMethodDef executor_methods[];
extern PyMethodDef started_methods[];
extern PyMethodDef compile_methods[];
extern PyMethodDef dlpack_methods[];
extern PyMethodDef decoder_methods[];
extern PyMethodDef scheduler_methods[];
extern PyMethodDef blockwise_methods[];

#endif
