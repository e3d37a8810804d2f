/* Between tensors and their messages. */
#ifndef GX_IR_ONNX_TENSORS_H
#define GX_IR_ONNX_TENSORS_H

#include "base/table.h"
#include "ir/onnx/onnx.h"
#include "ir/onnx/wire.h"

typedef struct gx_tensor_reader {
    gx_arena *arena; /* for the tensors; the one that gx_wire_parse() was given as `lasting` */
    gx_arena *scratch;
    gx_external_data *external; /* its files go in `arena`; NULL where there can be none */
    gx_data_folders folders;
    gx_table files; /* location -> gx_data_file */
    gx_error *error;
} gx_tensor_reader;

gx_status gx_tensor_decode(gx_tensor_reader *reader, const GxOnnx__Tensor *message, gx_tensor *out);

/* The same, but a large tensor in another file is left there, to be fetched. */
gx_status gx_weight_decode(gx_tensor_reader *reader, const GxOnnx__Tensor *message, gx_tensor *out);

gx_status gx_sparse_decode(gx_tensor_reader *reader, const GxOnnx__Sparse *message, gx_tensor *out);

/* Copies that end in a zero byte. */
gx_string *gx_strings_decode(gx_arena *arena, const ProtobufCBinaryData *texts, size_t count);

/* Finds the `size` bytes of a tensor whose data is in another file. */
gx_status gx_external_data_find(gx_tensor_reader *reader, const GxOnnx__Tensor *message,
                                size_t size, const gx_data_file **file, uint64_t *offset);

/* The messages borrow the contents. */
GxOnnx__Tensor *gx_tensor_encode(gx_arena *arena, const char *name, const gx_tensor *tensor);

/* The elements as `raw_data` holds them. It may borrow the tensor's own. */
ProtobufCBinaryData gx_raw_data_encode(gx_arena *arena, const gx_tensor *tensor);
ProtobufCBinaryData *gx_strings_encode(gx_arena *arena, const gx_string *strings, size_t count);

#endif
