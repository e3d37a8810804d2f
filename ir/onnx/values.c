/* Files that hold one value: a tensor, a sequence, an optional or a map. */
#include "ir/onnx/tensors.h"

/* Sequence.member_kind */
enum {
    MEMBER_NONE = 0,
    MEMBER_TENSOR = 1,
    MEMBER_SEQUENCE = 3,
    MEMBER_MAP = 4
};

gx_message_kind gx_message_kind_of(gx_dtype type, bool is_optional) {
    if (is_optional)
        return GX_MESSAGE_OPTIONAL;
    if (type == GX_SEQUENCE)
        return GX_MESSAGE_SEQUENCE;
    return type == GX_MAP ? GX_MESSAGE_MAP : GX_MESSAGE_TENSOR;
}

static gx_status make_list(gx_tensor_reader *reader, gx_dtype type, size_t count, gx_tensor *out) {
    int64_t length = (int64_t)count;
    return gx_tensor_make(reader->arena, type, 1, &length, out, reader->error);
}

static gx_status decode_map(gx_tensor_reader *reader, const GxOnnx__Map *message, gx_tensor *out);
static gx_status decode_optional(gx_tensor_reader *reader, const GxOnnx__Sequence *message,
                                 gx_tensor *out);

static gx_status decode_sequence(gx_tensor_reader *reader, const GxOnnx__Sequence *message,
                                 gx_tensor *out) {
    size_t count = message->n_tensors + message->n_sparse_tensors + message->n_sequences +
                   message->n_maps + message->n_optionals;
    GX_TRY(make_list(reader, GX_SEQUENCE, count, out));
    gx_tensor *member = out->data;
    for (size_t index = 0; index < message->n_tensors; index++)
        GX_TRY(gx_tensor_decode(reader, message->tensors[index], member++));
    for (size_t index = 0; index < message->n_sparse_tensors; index++)
        GX_TRY(gx_sparse_decode(reader, message->sparse_tensors[index], member++));
    for (size_t index = 0; index < message->n_sequences; index++)
        GX_TRY(decode_sequence(reader, message->sequences[index], member++));
    for (size_t index = 0; index < message->n_maps; index++)
        GX_TRY(decode_map(reader, message->maps[index], member++));
    for (size_t index = 0; index < message->n_optionals; index++)
        GX_TRY(decode_optional(reader, message->optionals[index], member++));
    return GX_OK;
}

static gx_status decode_optional(gx_tensor_reader *reader, const GxOnnx__Sequence *message,
                                 gx_tensor *out) {
    gx_tensor members = {0};
    GX_TRY(decode_sequence(reader, message, &members));
    if (gx_tensor_count(&members) > 1)
        return gx_fail(reader->error, GX_INVALID_MODEL, "an optional holds several values");
    *out = gx_tensor_count(&members) == 1 ? *(gx_tensor *)members.data : (gx_tensor){0};
    return GX_OK;
}

/* A map's values are stored as a sequence of scalars, and held as one tensor. */
static gx_status join_scalars(gx_tensor_reader *reader, const gx_tensor *sequence, gx_tensor *out) {
    const gx_tensor *scalars = sequence->data;
    int64_t count = gx_tensor_count(sequence);
    GX_TRY(make_list(reader, count > 0 ? scalars[0].type : GX_F32, (size_t)count, out));
    for (int64_t index = 0; index < count; index++) {
        const gx_tensor *scalar = &scalars[index];
        if (scalar->type != out->type || scalar->type == GX_NONE || scalar->type >= GX_SEQUENCE ||
            gx_tensor_count(scalar) != 1)
            return gx_fail(reader->error, GX_UNSUPPORTED,
                           "the values of a map must be scalars of one type");
        gx_element_copy(out->type, out->data, index, scalar->data, 0);
    }
    return GX_OK;
}

static gx_status decode_map(gx_tensor_reader *reader, const GxOnnx__Map *message, gx_tensor *out) {
    static const GxOnnx__Sequence no_values = GX_ONNX__SEQUENCE__INIT;
    GX_TRY(make_list(reader, GX_MAP, 2, out));
    gx_tensor *keys = out->data;
    gx_tensor values = {0};
    GX_TRY(decode_sequence(reader, message->values ? message->values : &no_values, &values));
    bool has_text_keys = message->key_type == GX_STRING;
    size_t count = has_text_keys ? message->n_string_keys : message->n_keys;
    if (gx_tensor_count(&values) != (int64_t)count)
        return gx_fail(reader->error, GX_INVALID_MODEL, "a map's keys and values differ in number");
    GX_TRY(make_list(reader, has_text_keys ? GX_STRING : GX_I64, count, keys));
    if (has_text_keys)
        keys->data = gx_strings_decode(reader->arena, message->string_keys, count);
    else
        keys->data = gx_arena_copy(reader->arena, message->keys, count, sizeof(int64_t));
    return join_scalars(reader, &values, keys + 1);
}

gx_status gx_onnx_read_value(gx_arena *arena, gx_mapping file, gx_message_kind kind, gx_tensor *out,
                             const char **name, gx_error *error) {
    static const struct {
        const ProtobufCMessageDescriptor *type;
        const char *what;
    } kinds[] = {
        [GX_MESSAGE_TENSOR] = {&gx_onnx__tensor__descriptor, "an ONNX TensorProto"},
        [GX_MESSAGE_SEQUENCE] = {&gx_onnx__sequence__descriptor, "an ONNX SequenceProto"},
        [GX_MESSAGE_OPTIONAL] = {&gx_onnx__sequence__descriptor, "an ONNX OptionalProto"},
        [GX_MESSAGE_MAP] = {&gx_onnx__map__descriptor, "an ONNX MapProto"},
    };
    ProtobufCMessage *message = NULL;
    GX_TRY(gx_wire_parse(kinds[kind].type, file, kinds[kind].what, arena, arena, &message, error));
    gx_tensor_reader reader = {.arena = arena, .scratch = arena, .error = error};
    const char *unwanted = NULL;
    name = name ? name : &unwanted;
    if (kind == GX_MESSAGE_TENSOR) {
        const GxOnnx__Tensor *tensor = (const GxOnnx__Tensor *)message;
        *name = gx_wire_text(tensor->name);
        if (!tensor->has_element_type)
            return gx_wire_refuse(file, kinds[kind].what, "it has no element type", error);
        return gx_tensor_decode(&reader, tensor, out);
    }
    if (kind == GX_MESSAGE_MAP) {
        *name = gx_wire_text(((const GxOnnx__Map *)message)->name);
        return decode_map(&reader, (const GxOnnx__Map *)message, out);
    }
    const GxOnnx__Sequence *sequence = (const GxOnnx__Sequence *)message;
    *name = gx_wire_text(sequence->name);
    return kind == GX_MESSAGE_SEQUENCE ? decode_sequence(&reader, sequence, out)
                                       : decode_optional(&reader, sequence, out);
}

static GxOnnx__Map *encode_map(gx_arena *arena, const char *name, const gx_tensor *map);

static GxOnnx__Sequence *encode_members(gx_arena *arena, const char *name, const gx_tensor *members,
                                        size_t count) {
    GxOnnx__Sequence *message = GX_NEW(arena, GxOnnx__Sequence);
    gx_onnx__sequence__init(message);
    message->name = (char *)name;
    message->has_member_kind = true;
    message->member_kind = MEMBER_TENSOR;
    message->tensors = GX_NEW_ARRAY(arena, GxOnnx__Tensor *, count);
    message->sequences = GX_NEW_ARRAY(arena, GxOnnx__Sequence *, count);
    message->maps = GX_NEW_ARRAY(arena, GxOnnx__Map *, count);
    for (size_t index = 0; index < count; index++) {
        const gx_tensor *member = &members[index];
        if (member->type == GX_SEQUENCE) {
            message->member_kind = MEMBER_SEQUENCE;
            message->sequences[message->n_sequences++] =
                encode_members(arena, NULL, member->data, (size_t)gx_tensor_count(member));
        } else if (member->type == GX_MAP) {
            message->member_kind = MEMBER_MAP;
            message->maps[message->n_maps++] = encode_map(arena, NULL, member);
        } else if (member->type == GX_NONE) {
            message->member_kind = MEMBER_NONE;
        } else {
            message->tensors[message->n_tensors++] = gx_tensor_encode(arena, NULL, member);
        }
    }
    return message;
}

static GxOnnx__Map *encode_map(gx_arena *arena, const char *name, const gx_tensor *map) {
    const gx_tensor *keys = map->data;
    const gx_tensor *values = keys + 1;
    size_t count = (size_t)gx_tensor_count(keys);
    GxOnnx__Map *message = GX_NEW(arena, GxOnnx__Map);
    gx_onnx__map__init(message);
    message->name = (char *)name;
    message->has_key_type = true;
    message->key_type = (int32_t)keys->type;
    if (keys->type == GX_STRING) {
        message->n_string_keys = count;
        message->string_keys = gx_strings_encode(arena, keys->data, count);
    } else {
        message->keys = GX_NEW_ARRAY(arena, int64_t, count);
        for (; message->n_keys < count; message->n_keys++)
            message->keys[message->n_keys] =
                gx_element_integer(keys->type, keys->data, (int64_t)message->n_keys);
    }
    gx_tensor *scalars = GX_NEW_ARRAY(arena, gx_tensor, count);
    for (size_t index = 0; index < count; index++) {
        scalars[index] = (gx_tensor){.type = values->type, .data = GX_NEW(arena, gx_tensor)};
        gx_element_copy(values->type, scalars[index].data, 0, values->data, (int64_t)index);
    }
    message->values = encode_members(arena, NULL, scalars, count);
    return message;
}

gx_status gx_onnx_write_value(gx_arena *arena, const char *path, const char *name,
                              const gx_tensor *value, bool is_optional, gx_error *error) {
    const ProtobufCMessage *message = NULL;
    if (is_optional || value->type == GX_NONE)
        message = &encode_members(arena, name, value, 1)->base;
    else if (value->type == GX_SEQUENCE)
        message = &encode_members(arena, name, value->data, (size_t)gx_tensor_count(value))->base;
    else if (value->type == GX_MAP)
        message = &encode_map(arena, name, value)->base;
    else
        message = &gx_tensor_encode(arena, name, value)->base;
    return gx_wire_write(arena, path, message, error);
}
