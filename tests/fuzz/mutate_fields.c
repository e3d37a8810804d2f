/* Changes that know only protobuf's description of a message. */
#include "base/table.h"
#include "tests/fuzz/mutation.h"

#include <float.h>
#include <math.h>
#include <string.h>

size_t fuzz_below(fuzz_mutation *work, size_t count) {
    return gx_hash_integer((gx_hash){0}, work->random++).low % count;
}

int64_t fuzz_integer(fuzz_mutation *work, int64_t old) {
    static const unsigned edges[] = {7, 8, 16, 20, 24, 30, 31, 31, 32, 32, 40, 60, 61, 62, 63, 63};
    uint64_t nudge = fuzz_below(work, 3) - 1;
    uint64_t edge = (uint64_t)1 << edges[fuzz_below(work, GX_COUNT(edges))];
    const uint64_t choices[] = {0,
                                1,
                                fuzz_below(work, 9) - 4,
                                fuzz_below(work, 28),
                                (uint64_t)old + nudge,
                                (uint64_t)old * 2,
                                ((uint64_t)1 << fuzz_below(work, 13)) + nudge,
                                edge + nudge,
                                edge - 1,
                                nudge - edge};
    return (int64_t)choices[fuzz_below(work, GX_COUNT(choices))];
}

double fuzz_real(fuzz_mutation *work, double old) {
    const double choices[] = {0,
                              NAN,
                              INFINITY,
                              FLT_MAX,
                              FLT_MIN,
                              DBL_MAX,
                              1e-9,
                              1e19,
                              old * 2,
                              old / 2,
                              old,
                              0.5,
                              (double)fuzz_integer(work, 1)};
    return choices[fuzz_below(work, GX_COUNT(choices))] * (fuzz_below(work, 3) ? 1 : -1);
}

void *fuzz_pick(fuzz_mutation *work, const ProtobufCMessageDescriptor *type) {
    ProtobufCMessage *chosen = NULL;
    for (size_t index = 0, seen = 0; index < work->messages.count; index++)
        if (work->messages.items[index]->descriptor == type && fuzz_below(work, ++seen) == 0)
            chosen = work->messages.items[index];
    return chosen;
}

/* A field's values: any number if it is repeated, else room for one. */
typedef struct values {
    char *items;
    size_t count;
    size_t size;
} values;

static size_t size_of(ProtobufCType type) {
    if (type == PROTOBUF_C_TYPE_BYTES)
        return sizeof(ProtobufCBinaryData);
    return type == PROTOBUF_C_TYPE_INT32 || type == PROTOBUF_C_TYPE_FLOAT ? 4 : 8;
}

static values values_of(ProtobufCMessage *message, const ProtobufCFieldDescriptor *field) {
    char *base = (char *)message;
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return (values){base + field->offset, 1, size_of(field->type)};
    return (values){*(char **)(base + field->offset), *(size_t *)(base + field->quantifier_offset),
                    size_of(field->type)};
}

void fuzz_list_messages(fuzz_mutation *work, ProtobufCMessage *message, fuzz_messages *out) {
    GX_PUSH(&work->arena, *out, message);
    for (size_t index = 0; index < message->descriptor->n_fields; index++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[index];
        values own = values_of(message, field);
        ProtobufCMessage **members = (ProtobufCMessage **)own.items;
        for (size_t at = 0; field->type == PROTOBUF_C_TYPE_MESSAGE && at < own.count; at++)
            if (members[at])
                fuzz_list_messages(work, members[at], out);
    }
}

void *fuzz_new_message(fuzz_mutation *work, const ProtobufCMessageDescriptor *type) {
    ProtobufCMessage *message = gx_arena_alloc(&work->arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

/* A copy of another message of the model, or an empty one. */
static void *other_message(fuzz_mutation *work, const ProtobufCMessageDescriptor *type) {
    const ProtobufCMessage *other = fuzz_pick(work, type);
    if (!other)
        return fuzz_new_message(work, type);
    size_t size = protobuf_c_message_get_packed_size(other);
    uint8_t *bytes = gx_arena_alloc(&work->arena, size, 1);
    gx_mapping packed = {bytes, protobuf_c_message_pack(other, bytes)};
    ProtobufCMessage *copy = NULL;
    gx_status status = gx_wire_parse(type, packed, "", &work->arena, &work->arena, &copy, NULL);
    return status == GX_OK ? copy : fuzz_new_message(work, type);
}

/* They are followed by a zero byte. */
static ProtobufCBinaryData changed_bytes(fuzz_mutation *work, const void *bytes, size_t size) {
    size_t room = size + (size > 0 && fuzz_below(work, 2) ? 0 : 8);
    uint8_t *copy = gx_arena_alloc(&work->arena, room + 1, 1);
    if (size > 0)
        memcpy(copy, bytes, size);
    size = LLVMFuzzerMutate(copy, size, room);
    copy[size] = 0;
    return (ProtobufCBinaryData){size, copy};
}

/* Mostly the name of some value. */
static char *other_text(fuzz_mutation *work, const char *old) {
    const GxOnnx__Node *node = fuzz_pick(work, &gx_onnx__node__descriptor);
    size_t choice = fuzz_below(work, 6);
    if (node && choice < 2 && node->n_inputs > 0)
        return node->inputs[fuzz_below(work, node->n_inputs)];
    if (node && choice < 4 && node->n_outputs > 0)
        return node->outputs[fuzz_below(work, node->n_outputs)];
    return choice == 4 ? "" : (char *)changed_bytes(work, old, strlen(old)).data;
}

static void change_value(fuzz_mutation *work, const ProtobufCFieldDescriptor *field, void *value) {
    ProtobufCBinaryData *bytes = value;
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT32:
        *(int32_t *)value = (int32_t)fuzz_integer(work, *(int32_t *)value);
        break;
    case PROTOBUF_C_TYPE_FLOAT:
        *(float *)value = (float)fuzz_real(work, *(float *)value);
        break;
    case PROTOBUF_C_TYPE_DOUBLE:
        *(double *)value = fuzz_real(work, *(double *)value);
        break;
    case PROTOBUF_C_TYPE_STRING:
        *(char **)value = other_text(work, gx_wire_text(*(char **)value));
        break;
    case PROTOBUF_C_TYPE_BYTES:
        *bytes = changed_bytes(work, bytes->data, bytes->len);
        break;
    case PROTOBUF_C_TYPE_MESSAGE:
        *(void **)value = other_message(work, field->descriptor);
        break;
    default:
        *(int64_t *)value = fuzz_integer(work, *(int64_t *)value);
    }
}

/* Removes a value, or inserts one. */
static void resize(fuzz_mutation *work, ProtobufCMessage *message,
                   const ProtobufCFieldDescriptor *field) {
    values old = values_of(message, field);
    bool removes = old.count > 0 && fuzz_below(work, 2);
    size_t count = removes ? old.count - 1 : old.count + 1;
    size_t place = fuzz_below(work, removes ? old.count : count);
    char *items = gx_arena_alloc(&work->arena, count, old.size);
    for (size_t index = 0; index < count && old.count > 0; index++) {
        size_t source = removes ? index + (index >= place) : index - (index >= place && index > 0);
        memcpy(items + index * old.size, old.items + source * old.size, old.size);
    }
    bool is_copied = old.count > 0 && field->type != PROTOBUF_C_TYPE_MESSAGE && fuzz_below(work, 2);
    if (!removes && !is_copied)
        change_value(work, field, items + place * old.size);
    *(char **)((char *)message + field->offset) = items;
    *(size_t *)((char *)message + field->quantifier_offset) = count;
}

static bool is_set(ProtobufCMessage *message, const ProtobufCFieldDescriptor *field) {
    values own = values_of(message, field);
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return own.count > 0;
    if (field->quantifier_offset)
        return *(protobuf_c_boolean *)((char *)message + field->quantifier_offset);
    return *(void **)own.items != NULL;
}

void fuzz_change_field(fuzz_mutation *work, ProtobufCMessage *message) {
    const ProtobufCFieldDescriptor *fields = message->descriptor->fields;
    const ProtobufCFieldDescriptor *field =
        &fields[fuzz_below(work, message->descriptor->n_fields)];
    while (!is_set(message, field) && fuzz_below(work, 16) != 0)
        field = &fields[fuzz_below(work, message->descriptor->n_fields)];
    values own = values_of(message, field);
    bool is_repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
    if (is_repeated && (own.count == 0 || fuzz_below(work, 2))) {
        resize(work, message, field);
        return;
    }
    bool is_cleared = !is_repeated && fuzz_below(work, 6) == 0;
    if (is_cleared)
        memset(own.items, 0, own.size);
    else
        change_value(work, field, own.items + fuzz_below(work, own.count) * own.size);
    if (!is_repeated && field->quantifier_offset)
        *(protobuf_c_boolean *)((char *)message + field->quantifier_offset) = !is_cleared;
}
