#include "ir/onnx/tensors.h"

#include "ir/external_weights.h"

#include <inttypes.h>
#include <string.h>

enum {
    LOCATION_EXTERNAL = 1
};

gx_string *gx_strings_decode(gx_arena *arena, const ProtobufCBinaryData *texts, size_t count) {
    gx_string *strings = GX_NEW_ARRAY(arena, gx_string, count);
    size_t total = 0;
    for (size_t index = 0; index < count; index++)
        total += texts[index].len + 1;
    char *bytes = gx_arena_alloc(arena, total, 1);
    for (size_t index = 0; index < count; bytes += texts[index++].len + 1) {
        if (texts[index].len > 0)
            memcpy(bytes, texts[index].data, texts[index].len);
        strings[index] = (gx_string){bytes, texts[index].len};
    }
    return strings;
}

ProtobufCBinaryData *gx_strings_encode(gx_arena *arena, const gx_string *strings, size_t count) {
    ProtobufCBinaryData *texts = GX_NEW_ARRAY(arena, ProtobufCBinaryData, count);
    for (size_t index = 0; index < count; index++)
        texts[index] = (ProtobufCBinaryData){strings[index].size, (uint8_t *)strings[index].bytes};
    return texts;
}

static gx_status expect_amount(gx_tensor_reader *reader, const gx_tensor *tensor, size_t stored,
                               size_t needed, const char *unit) {
    if (stored == needed)
        return GX_OK;
    return gx_fail(reader->error, GX_INVALID_MODEL, "%s %s takes %zu %s, but %zu are stored",
                   gx_dtype_name(tensor->type), gx_shape_format(tensor->rank, tensor->shape).text,
                   needed, unit, stored);
}

/* Raw and external data pack these four to three bytes. In memory each has a byte. */
static bool is_float6(gx_dtype type) {
    return type == GX_F6E2M3 || type == GX_F6E3M2;
}

static size_t raw_size(gx_dtype type, size_t size) {
    return is_float6(type) ? size - size / 4 : size;
}

static uint8_t *unpack_float6(gx_arena *arena, const uint8_t *packed, size_t count) {
    uint8_t *codes = gx_arena_alloc(arena, count, 1);
    for (size_t bit = 0; bit < 6 * count; bit++)
        codes[bit / 6] |= (uint8_t)((packed[bit / 8] >> bit % 8 & 1) << bit % 6);
    return codes;
}

ProtobufCBinaryData gx_raw_data_encode(gx_arena *arena, const gx_tensor *tensor) {
    size_t size = gx_tensor_bytes(tensor);
    if (!is_float6(tensor->type))
        return (ProtobufCBinaryData){size, tensor->data};
    const uint8_t *codes = tensor->data;
    ProtobufCBinaryData packed = {raw_size(tensor->type, size)};
    packed.data = gx_arena_alloc(arena, packed.len, 1);
    for (size_t bit = 0; bit < 6 * size; bit++)
        packed.data[bit / 8] |= (uint8_t)((codes[bit / 6] >> bit % 6 & 1) << bit % 8);
    return packed;
}

static gx_status decode_external(gx_tensor_reader *reader, const GxOnnx__Tensor *message,
                                 size_t size, bool may_stay, gx_tensor *out) {
    const gx_data_file *file = NULL;
    uint64_t offset = 0;
    size_t stored = raw_size(out->type, size);
    GX_TRY(gx_external_data_find(reader, message, stored, &file, &offset));
    size_t alignment = (gx_dtype_bits(out->type) + 7) / 8;
    bool is_rewritten = out->type == GX_BOOL || is_float6(out->type);
    if (may_stay && size >= GX_EXTERNAL_BLOCK && offset % alignment == 0 && !is_rewritten &&
        gx_weight_leave_in_file(reader->arena, file, offset, out))
        return GX_OK;
    out->data = gx_wire_alloc_array(reader->arena, stored);
    if (stored > 0)
        GX_TRY(gx_file_read(&file->file, offset, stored, out->data, reader->error));
    if (is_float6(out->type))
        out->data = unpack_float6(reader->arena, out->data, size);
    return GX_OK;
}

/* A field whose entries have the layout of the tensor's own data. */
static gx_status decode_same(gx_tensor_reader *reader, void *entries, size_t count,
                             size_t entry_size, size_t size, gx_tensor *out) {
    GX_TRY(expect_amount(reader, out, count, size / entry_size, "values"));
    out->data = gx_wire_keep(reader->arena, entries, size);
    return GX_OK;
}

/* A field with an element, or a byte of packed elements, in the low bits of each entry. */
static gx_status decode_widened(gx_tensor_reader *reader, const void *entries, size_t count,
                                size_t entry_size, size_t size, gx_tensor *out) {
    size_t unit = (gx_dtype_bits(out->type) + 7) / 8;
    GX_TRY(expect_amount(reader, out, count, size / unit, "values"));
    out->data = gx_arena_alloc(reader->arena, size, 1);
    for (size_t index = 0; index < count; index++)
        memcpy((char *)out->data + index * unit, (const char *)entries + index * entry_size, unit);
    return GX_OK;
}

static gx_status decode_typed(gx_tensor_reader *reader, const GxOnnx__Tensor *message, size_t size,
                              gx_tensor *out) {
    switch (out->type) {
    case GX_F32:
    case GX_COMPLEX64:
        return decode_same(reader, message->float_data, message->n_float_data, 4, size, out);
    case GX_F64:
    case GX_COMPLEX128:
        return decode_same(reader, message->double_data, message->n_double_data, 8, size, out);
    case GX_I32:
        return decode_same(reader, message->int32_data, message->n_int32_data, 4, size, out);
    case GX_I64:
        return decode_same(reader, message->int64_data, message->n_int64_data, 8, size, out);
    case GX_U64:
        return decode_same(reader, message->uint64_data, message->n_uint64_data, 8, size, out);
    case GX_U32:
        return decode_widened(reader, message->uint64_data, message->n_uint64_data, 8, size, out);
    default:
        return decode_widened(reader, message->int32_data, message->n_int32_data, 4, size, out);
    }
}

static gx_status decode_data(gx_tensor_reader *reader, const GxOnnx__Tensor *message, size_t size,
                             bool may_stay, gx_tensor *out) {
    if (out->type == GX_STRING) {
        size_t count = (size_t)gx_tensor_count(out);
        GX_TRY(expect_amount(reader, out, message->n_string_data, count, "strings"));
        out->data = gx_strings_decode(reader->arena, message->string_data, count);
        return GX_OK;
    }
    if (message->data_location == LOCATION_EXTERNAL)
        return decode_external(reader, message, size, may_stay, out);
    if (message->raw_data.len == 0)
        return decode_typed(reader, message, size, out);
    GX_TRY(expect_amount(reader, out, message->raw_data.len, raw_size(out->type, size), "bytes"));
    out->data = is_float6(out->type) ? unpack_float6(reader->arena, message->raw_data.data, size)
                                     : gx_wire_keep(reader->arena, message->raw_data.data, size);
    return GX_OK;
}

/* Sets all but the data, whose size it gives. */
static gx_status describe(gx_tensor_reader *reader, int32_t type, size_t rank, const int64_t *shape,
                          gx_tensor *out, size_t *size) {
    if (type <= GX_NONE || type >= GX_SEQUENCE)
        return gx_fail(reader->error, GX_INVALID_MODEL, "it has no valid element type");
    gx_status status = gx_tensor_measure((gx_dtype)type, rank, shape, size, reader->error);
    if (status != GX_OK)
        return gx_error_prefix(reader->error, status == GX_UNSUPPORTED ? status : GX_INVALID_MODEL,
                               "its type and shape");
    *out = (gx_tensor){.type = (gx_dtype)type, .rank = rank};
    out->shape = gx_arena_copy(reader->arena, shape, rank, sizeof *shape);
    return GX_OK;
}

static gx_status decode(gx_tensor_reader *reader, const GxOnnx__Tensor *message, bool may_stay,
                        gx_tensor *out) {
    size_t size = 0;
    GX_TRY(describe(reader, message->element_type, message->n_dims, message->dims, out, &size));
    GX_TRY(decode_data(reader, message, size, may_stay, out));
    if (out->type == GX_BOOL) {
        uint8_t *flags = out->data;
        for (size_t index = 0; index < size; index++)
            flags[index] = flags[index] != 0;
    }
    return GX_OK;
}

gx_status gx_tensor_decode(gx_tensor_reader *reader, const GxOnnx__Tensor *message,
                           gx_tensor *out) {
    return decode(reader, message, false, out);
}

gx_status gx_weight_decode(gx_tensor_reader *reader, const GxOnnx__Tensor *message,
                           gx_tensor *out) {
    return decode(reader, message, true, out);
}

/* Where entry `entry` of a sparse tensor goes, or -1 if that is outside `dense`. */
static int64_t sparse_position(const gx_tensor *indices, int64_t entry, const gx_tensor *dense) {
    if (indices->rank == 1) {
        int64_t position = gx_element_integer(indices->type, indices->data, entry);
        return position < gx_tensor_count(dense) ? position : -1;
    }
    int64_t position = 0;
    for (size_t axis = 0; axis < dense->rank; axis++) {
        int64_t coordinate = gx_element_integer(indices->type, indices->data,
                                                entry * (int64_t)dense->rank + (int64_t)axis);
        if (coordinate < 0 || coordinate >= dense->shape[axis])
            return -1;
        position = position * dense->shape[axis] + coordinate;
    }
    return position;
}

static bool indices_fit(const gx_tensor *indices, int64_t count, size_t rank) {
    if (!gx_dtype_is_integer(indices->type) || indices->rank == 0 || indices->shape[0] != count)
        return false;
    return indices->rank == 1 || (indices->rank == 2 && indices->shape[1] == (int64_t)rank);
}

typedef struct zeroed_tensor {
    gx_arena *arena;
    gx_tensor *tensor;
} zeroed_tensor;

static gx_status make_zeros(void *context, gx_error *error) {
    (void)error;
    zeroed_tensor *made = context;
    made->tensor->data = gx_arena_alloc(made->arena, gx_tensor_bytes(made->tensor), 1);
    return GX_OK;
}

gx_status gx_sparse_decode(gx_tensor_reader *reader, const GxOnnx__Sparse *message,
                           gx_tensor *out) {
    if (!message->values)
        return gx_fail(reader->error, GX_INVALID_MODEL, "the sparse tensor has no values");
    gx_tensor values = {0};
    gx_tensor indices = {0};
    size_t size = 0;
    GX_TRY(gx_tensor_decode(reader, message->values, &values));
    if (message->indices)
        GX_TRY(gx_tensor_decode(reader, message->indices, &indices));
    GX_TRY(describe(reader, (int32_t)values.type, message->n_dims, message->dims, out, &size));
    int64_t count = gx_tensor_count(&values);
    if (count > 0 && !indices_fit(&indices, count, out->rank))
        return gx_fail(reader->error, GX_INVALID_MODEL,
                       "the sparse indices do not fit its %" PRId64 " values", count);
    /* This may be far larger than the file. With a guard of its own, the callers can name it. */
    GX_TRY(gx_arena_guard(reader->arena, make_zeros, &(zeroed_tensor){reader->arena, out},
                          reader->error));
    for (size_t index = 0; out->type == GX_STRING && index < size / sizeof(gx_string); index++)
        ((gx_string *)out->data)[index].bytes = "";
    for (int64_t entry = 0; entry < count; entry++) {
        int64_t position = sparse_position(&indices, entry, out);
        if (position < 0)
            return gx_fail(reader->error, GX_INVALID_MODEL,
                           "sparse index %" PRId64 " lies outside the shape %s", entry,
                           gx_shape_format(out->rank, out->shape).text);
        gx_element_copy(out->type, out->data, position, values.data, entry);
    }
    return GX_OK;
}

GxOnnx__Tensor *gx_tensor_encode(gx_arena *arena, const char *name, const gx_tensor *tensor) {
    GxOnnx__Tensor *message = GX_NEW(arena, GxOnnx__Tensor);
    gx_onnx__tensor__init(message);
    message->name = (char *)name;
    message->has_element_type = true;
    message->element_type = (int32_t)tensor->type;
    message->n_dims = tensor->rank;
    message->dims = (int64_t *)tensor->shape;
    if (tensor->type == GX_STRING) {
        message->n_string_data = (size_t)gx_tensor_count(tensor);
        message->string_data = gx_strings_encode(arena, tensor->data, message->n_string_data);
    } else {
        message->raw_data = gx_raw_data_encode(arena, tensor);
        message->has_raw_data = message->raw_data.len > 0;
    }
    return message;
}
