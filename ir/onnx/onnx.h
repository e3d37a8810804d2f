/* Reading and writing ONNX files. Every function here needs its arenas guarded. */
#ifndef GX_IR_ONNX_H
#define GX_IR_ONNX_H

#include "ir/graph.h"

/* Where external data may be. */
typedef struct gx_data_folders {
    const char *folder;      /* locations are relative to it; NULL refuses external data */
    const char *link_folder; /* or NULL. A link may also lead here: where the model really is */
} gx_data_folders;

/* Fills a model whose allocator and arena are set. It is read from `file`, or if that is NULL
 * from `bytes`. `scratch` holds the parsed message. */
gx_status gx_onnx_load(gx_model *model, const gx_file *file, gx_mapping bytes,
                       gx_data_folders folders, const gx_load_options *options, gx_arena *scratch,
                       gx_error *error);

/* A file does not say which message it holds: the model's declaration does. */
typedef enum gx_message_kind {
    GX_MESSAGE_TENSOR,
    GX_MESSAGE_SEQUENCE,
    GX_MESSAGE_OPTIONAL,
    GX_MESSAGE_MAP
} gx_message_kind;

gx_message_kind gx_message_kind_of(gx_dtype type, bool is_optional);

/* The value shares nothing with `file`. `name`, unless NULL, gets the name stored with it. */
gx_status gx_onnx_read_value(gx_arena *arena, gx_mapping file, gx_message_kind kind, gx_tensor *out,
                             const char **name, gx_error *error);

gx_status gx_onnx_write_value(gx_arena *arena, const char *path, const char *name,
                              const gx_tensor *value, bool is_optional, gx_error *error);

/* A value that enters or leaves a reproducer of a model, with its contents in one run. */
typedef struct gx_reproducer_port {
    const gx_value *value;
    gx_tensor tensor;
} gx_reproducer_port;

/* Nodes in running order. What they read is a constant, one of these ports, or made among them. */
typedef struct gx_reproducer {
    GX_ARRAY(const gx_node *) nodes;
    GX_ARRAY(gx_reproducer_port) inputs;
    GX_ARRAY(gx_reproducer_port) fixed; /* computed in the model, and written as constants */
    gx_reproducer_port output;
} gx_reproducer;

/* Refuses a folder that already holds a model or a test, which may be the user's own. */
gx_status gx_onnx_check_vacant(gx_arena *arena, const char *folder, gx_error *error);

/* Writes `folder`/model.onnx and `folder`/test_data_set_0. */
gx_status gx_onnx_write_test(gx_arena *arena, const char *folder, const gx_reproducer *reproducer,
                             gx_error *error);

#endif
