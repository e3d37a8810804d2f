/* ONNX's messages, and parsing them safely. */
#ifndef GX_IR_ONNX_WIRE_H
#define GX_IR_ONNX_WIRE_H

#include "base/memory.h"
#include "base/os/files.h"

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

/* Parses a message into `scratch`, and its large arrays into `lasting`. `what` is such as "an ONNX
 * model"; a failure says what the bytes seem to be instead. */
gx_status gx_wire_parse(const ProtobufCMessageDescriptor *type, gx_mapping file, const char *what,
                        gx_arena *lasting, gx_arena *scratch, ProtobufCMessage **out,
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
