/* ONNX's messages, and parsing them safely. */
#ifndef GX_IR_ONNX_WIRE_H
#define GX_IR_ONNX_WIRE_H

#include "base/memory.h"
#include "base/os/reading.h"

#include <gx_onnx.pb-c.h>

/* Attribute.kind */
enum {
    GX_ONNX_REAL = 1,
    GX_ONNX_INTEGER = 2,
    GX_ONNX_TEXT = 3,
    GX_ONNX_TENSOR = 4,
    GX_ONNX_GRAPH = 5,
    GX_ONNX_REALS = 6,
    GX_ONNX_INTEGERS = 7,
    GX_ONNX_TEXTS = 8,
    GX_ONNX_SPARSE = 11,
    GX_ONNX_TYPE = 13
};

/* Arrays of at least this many bytes are parsed straight into the arena that lasts, so weights
 * are copied once. */
#define GX_WIRE_LASTING_BYTES 1024

/* For an array that is about to be written in full. */
void *gx_wire_alloc_array(gx_arena *arena, size_t size);

/* Takes an array of a parsed message, which outlives it only if it is large. */
void *gx_wire_keep(gx_arena *lasting, const void *array, size_t size);

/* Parses a message into `scratch`, and its large arrays into `lasting`. `what` is such as "an ONNX
 * model"; a failure says what the bytes seem to be instead. */
gx_status gx_wire_parse(const ProtobufCMessageDescriptor *type, gx_mapping file, const char *what,
                        gx_arena *lasting, gx_arena *scratch, ProtobufCMessage **out,
                        gx_error *error);

/* Both are as gx_wire_parse(), and refuse a model that has no graph. */
#define GX_WIRE_MODEL "an ONNX model"
gx_status gx_wire_parse_model(gx_mapping file, gx_arena *lasting, gx_arena *scratch,
                              GxOnnx__Model **out, gx_error *error);
gx_status gx_wire_read_model(const gx_file *file, gx_arena *lasting, gx_arena *scratch,
                             GxOnnx__Model **out, gx_error *error);

/* Adds the tensors in a message, at any depth. */
typedef GX_ARRAY(GxOnnx__Tensor *) gx_tensor_messages;
void gx_wire_list_tensors(gx_arena *arena, ProtobufCMessage *message, gx_tensor_messages *list);

typedef enum gx_wire_verdict {
    GX_WIRE_SOUND,
    GX_WIRE_CUT_SHORT,
    GX_WIRE_MALFORMED,
    GX_WIRE_TOO_DEEP
} gx_wire_verdict;

typedef struct gx_wire_field {
    const ProtobufCFieldDescriptor *descriptor; /* NULL for an unknown field */
    size_t key_size;
    size_t header_size; /* the key, and a length or a varint value */
    size_t size;        /* of the rest */
} gx_wire_field;

/* Reads the header of the field at `start`, in a message that has `left` more bytes and lies inside
 * `depth` others. */
gx_wire_verdict gx_wire_read_header(const ProtobufCMessageDescriptor *type, const uint8_t *start,
                                    size_t left, int depth, gx_wire_field *out);

/* Numbers of one list that follow one another, each as a field of its own. */
typedef struct gx_wire_run {
    size_t count;
    size_t size;
} gx_wire_run;

/* The run that begins with the field at `start`, as far as it is sound and surely within `left`
 * bytes. It may be empty. */
gx_wire_run gx_wire_measure_run(const gx_wire_field *field, const uint8_t *start, size_t left);

/* Writes a length as a varint that fills the bytes up to `end`. */
void gx_wire_put_length(uint8_t *start, const uint8_t *end, size_t length);

gx_status gx_wire_refuse_verdict(gx_mapping file, const char *what, gx_wire_verdict verdict,
                                 gx_error *error);

/* Refuses `file` for not being `what`, with `otherwise` as the cause unless its format is known. */
gx_status gx_wire_refuse(gx_mapping file, const char *what, const char *otherwise, gx_error *error);

gx_status gx_wire_write(gx_arena *arena, const char *path, const ProtobufCMessage *message,
                        gx_error *error);

/* An absent string is an empty one. */
static inline const char *gx_wire_text(const char *text) {
    return text ? text : "";
}

#endif
