#include "ir/onnx/wire.h"

#include "base/os/pages.h"
#include <ctype.h>
#include <string.h>

/* protobuf-c recurses once for each level. A subgraph takes three. */
enum {
    DEEPEST_MESSAGE = 128
};

/* Two bytes in a file can take hundreds once parsed, so these are counted first. */
enum {
    MOST_NODES = 1 << 21,
    MOST_MESSAGES = 1 << 25
};

/* ONNX writes each number of an attribute as a field of its own. protobuf-c takes far more time and
 * memory for that than for a packed list, so a model that is mostly such lists is packed first. */
enum {
    SHORTEST_PACKED_RUN = 16,
    PARSER_BYTES_PER_FIELD = 32,
    LENGTH_BYTES = 5,
    LONGEST_VARINT = 10
};

typedef struct census {
    size_t unpacked; /* numbers in runs that are worth packing */
    size_t nodes;
    size_t messages;
} census;

typedef struct cursor {
    const uint8_t *next;
    const uint8_t *end;
} cursor;

static gx_wire_verdict read_varint(cursor *at, uint64_t *out) {
    *out = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (at->next == at->end)
            return GX_WIRE_CUT_SHORT;
        uint8_t byte = *at->next++;
        *out |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return GX_WIRE_SOUND;
    }
    return GX_WIRE_MALFORMED;
}

/* Steps over a varint value or a length, and gives the size of what is left of the field. */
static gx_wire_verdict read_size(cursor *at, uint64_t wire_type, uint64_t *size) {
    *size = wire_type == PROTOBUF_C_WIRE_TYPE_64BIT   ? 8
            : wire_type == PROTOBUF_C_WIRE_TYPE_32BIT ? 4
                                                      : 0;
    if (wire_type == PROTOBUF_C_WIRE_TYPE_VARINT)
        return read_varint(at, &(uint64_t){0});
    if (wire_type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
        return read_varint(at, size);
    return *size > 0 ? GX_WIRE_SOUND : GX_WIRE_MALFORMED;
}

gx_wire_verdict gx_wire_read_header(const ProtobufCMessageDescriptor *type, const uint8_t *start,
                                    size_t left, int depth, gx_wire_field *out) {
    if (depth > DEEPEST_MESSAGE)
        return GX_WIRE_TOO_DEEP;
    cursor at = {start, start + left};
    uint64_t key = 0;
    uint64_t size = 0;
    gx_wire_verdict result = read_varint(&at, &key);
    size_t key_size = (size_t)(at.next - start);
    if (result == GX_WIRE_SOUND)
        result = key < 8 || key > UINT32_MAX ? GX_WIRE_MALFORMED : read_size(&at, key & 7, &size);
    if (result == GX_WIRE_SOUND && size > (uint64_t)(at.end - at.next))
        result = GX_WIRE_CUT_SHORT;
    if (result == GX_WIRE_CUT_SHORT && depth > 0)
        result = GX_WIRE_MALFORMED; /* the message round it is whole */
    *out = (gx_wire_field){protobuf_c_message_descriptor_get_field(type, (unsigned)(key >> 3)),
                           key_size, (size_t)(at.next - start), size};
    return result;
}

gx_wire_run gx_wire_measure_run(const gx_wire_field *field, const uint8_t *start, size_t left) {
    const ProtobufCFieldDescriptor *type = field->descriptor;
    gx_wire_run run = {0};
    if (!type || type->label != PROTOBUF_C_LABEL_REPEATED || field->key_size != 1)
        return run;
    uint8_t key = start[0];
    bool is_real = type->type == PROTOBUF_C_TYPE_FLOAT && (key & 7) == PROTOBUF_C_WIRE_TYPE_32BIT;
    if (!is_real &&
        (type->type != PROTOBUF_C_TYPE_INT64 || (key & 7) != PROTOBUF_C_WIRE_TYPE_VARINT))
        return run;
    while (left - run.size > LONGEST_VARINT && start[run.size] == key) {
        size_t size = is_real ? sizeof(float) : 1;
        while (!is_real && start[run.size + size] >= 0x80)
            if (++size > LONGEST_VARINT)
                return run;
        run.size += 1 + size;
        run.count++;
    }
    return run;
}

void gx_wire_put_length(uint8_t *start, const uint8_t *end, size_t length) {
    for (; start < end; start++, length >>= 7)
        *start = (uint8_t)((length & 0x7f) | (start + 1 < end ? 0x80 : 0));
}

/* Returns the end of what it wrote. */
static uint8_t *pack_run(const uint8_t *from, gx_wire_run run, uint8_t *to) {
    bool is_real = (from[0] & 7) == PROTOBUF_C_WIRE_TYPE_32BIT;
    *to++ = (from[0] & ~7) | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    gx_wire_put_length(to, to + LENGTH_BYTES, run.size - run.count);
    to += LENGTH_BYTES;
    for (size_t i = 0; i < run.count && is_real; i++, to += sizeof(float))
        memcpy(to, from + i * (1 + sizeof(float)) + 1, sizeof(float));
    for (size_t i = 0; i < run.count && !is_real; i++, from++)
        while ((*to++ = *++from) >= 0x80)
            continue;
    return to;
}

/* Copies a sound message, which can only get shorter. Returns the end of the copy. */
static uint8_t *pack_runs(const ProtobufCMessageDescriptor *type, cursor at, uint8_t *to) {
    while (at.next < at.end) {
        size_t left = (size_t)(at.end - at.next);
        gx_wire_field field = {0};
        (void)gx_wire_read_header(type, at.next, left, 0, &field);
        gx_wire_run run = gx_wire_measure_run(&field, at.next, left);
        size_t size = run.count > 0 ? run.size : field.header_size + field.size;
        if (run.count >= SHORTEST_PACKED_RUN) {
            to = pack_run(at.next, run, to);
        } else if (field.descriptor && field.descriptor->type == PROTOBUF_C_TYPE_MESSAGE &&
                   field.size > SHORTEST_PACKED_RUN) {
            uint8_t *payload = (uint8_t *)memcpy(to, at.next, field.key_size) + field.header_size;
            uint8_t *end =
                pack_runs(field.descriptor->descriptor,
                          (cursor){at.next + field.header_size, at.next + size}, payload);
            gx_wire_put_length(to + field.key_size, payload, (size_t)(end - payload));
            to = end;
        } else {
            to = (uint8_t *)memcpy(to, at.next, size) + size;
        }
        at.next += size;
    }
    return to;
}

static gx_wire_verdict inspect(const ProtobufCMessageDescriptor *type, cursor at, int depth,
                               census *count) {
    count->messages++;
    count->nodes += type == &gx_onnx__node__descriptor;
    while (at.next < at.end) {
        gx_wire_field field;
        gx_wire_verdict result =
            gx_wire_read_header(type, at.next, (size_t)(at.end - at.next), depth, &field);
        if (result != GX_WIRE_SOUND)
            return result;
        cursor payload = {at.next + field.header_size, at.next + field.header_size + field.size};
        if (field.descriptor && field.descriptor->type == PROTOBUF_C_TYPE_MESSAGE)
            result = inspect(field.descriptor->descriptor, payload, depth + 1, count);
        if (result != GX_WIRE_SOUND)
            return result;
        gx_wire_run run = gx_wire_measure_run(&field, at.next, (size_t)(at.end - at.next));
        count->unpacked += run.count >= SHORTEST_PACKED_RUN ? run.count : 0;
        at.next = run.count > 0 ? at.next + run.size : payload.end;
    }
    return GX_WIRE_SOUND;
}

static bool starts_with(gx_mapping file, const char *start) {
    size_t length = strlen(start);
    return file.size >= length && memcmp(file.bytes, start, length) == 0;
}

static bool is_text(gx_mapping file) {
    for (size_t index = 0; index < file.size && index < 512; index++)
        if (file.bytes[index] < ' ' && !isspace(file.bytes[index]))
            return false;
    return true;
}

/* Whether a word is among the first bytes of a file. */
static bool mentions(gx_mapping file, const char *word) {
    for (size_t start = 0; start < file.size && start < 512; start++)
        if (starts_with((gx_mapping){file.bytes + start, file.size - start}, word))
            return true;
    return false;
}

static const char *recognise_text(gx_mapping file) {
    file = gx_skip_byte_order_mark(file);
    while (file.size > 1 && isspace(file.bytes[0]))
        file = (gx_mapping){file.bytes + 1, file.size - 1};
    if (mentions(file, "ir_version") || mentions(file, "irVersion") ||
        mentions(file, "opset_import"))
        return "it is in one of ONNX's text formats; load it with the onnx package and save it as "
               "a binary .onnx file";
    return starts_with(file, "<") ? "it is HTML or XML; a download may have saved a web page"
                                  : "it is text";
}

/* NULL where the format is not one that is often mistaken for ONNX. */
static const char *recognise(gx_mapping file) {
    static const char *const signatures[][2] = {
        {"version https://git-lfs", "it is a Git LFS pointer; fetch the file with `git lfs pull`"},
        {"\x1f\x8b", "it is a gzip archive; unpack it first"},
        {"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint; unpack or export it"},
        {"\x80\x02", "it is a Python pickle, such as a PyTorch checkpoint; export it to ONNX"},
        {"\x80\x04", "it is a Python pickle; export it to ONNX"},
        {"\x80\x03", "it is a Python pickle; export it to ONNX"},
        {"\x80\x05", "it is a Python pickle; export it to ONNX"},
        {"\xfd"
         "7zXZ",
         "it is an xz archive; unpack it first"},
        {"\x28\xb5\x2f\xfd", "it is a Zstandard archive; unpack it first"},
        {"GGUF", "it is a GGUF file"},
        {"\x89HDF", "it is an HDF5 file, such as a Keras model; export it to ONNX"},
        {"\x93NUMPY", "it is a NumPy array"},
    };
    if (file.size == 0)
        return "it is empty";
    for (size_t index = 0; index < GX_COUNT(signatures); index++)
        if (starts_with(file, signatures[index][0]))
            return signatures[index][1];
    if (file.size > 10 && memcmp(file.bytes + 4, "\0\0\0\0{\"", 6) == 0)
        return "it is a safetensors file, which holds weights but no graph";
    if (file.size > 262 && memcmp(file.bytes + 257, "ustar", 5) == 0)
        return "it is a tar archive; unpack it first";
    if (file.size > 8 && memcmp(file.bytes + 4, "ORTM", 4) == 0)
        return "it is in ONNX Runtime's own .ort format, which cannot be converted back; load the "
               ".onnx file that convert_onnx_models_to_ort made it from";
    if (file.size > 8 && memcmp(file.bytes + 4, "TFL3", 4) == 0)
        return "it is a TensorFlow Lite model";
    return is_text(file) ? recognise_text(file) : NULL;
}

gx_status gx_wire_refuse(gx_mapping file, const char *what, const char *otherwise,
                         gx_error *error) {
    const char *format = recognise(file);
    return gx_fail(error, GX_INVALID_MODEL, "not %s: %s", what, format ? format : otherwise);
}

gx_status gx_wire_refuse_verdict(gx_mapping file, const char *what, gx_wire_verdict verdict,
                                 gx_error *error) {
    if (verdict == GX_WIRE_TOO_DEEP)
        return gx_fail(error, GX_UNSUPPORTED,
                       "its graphs or types nest too deeply (over %d levels)", DEEPEST_MESSAGE);
    if (verdict == GX_WIRE_CUT_SHORT)
        return gx_wire_refuse(file, what, "it is truncated, or in another format", error);
    return gx_wire_refuse(file, what,
                          file.size > INT32_MAX ? "above 2 GiB, weights must be external data"
                                                : "it is damaged, or in another format",
                          error);
}

typedef struct parser_memory {
    gx_arena *lasting;
    gx_arena *scratch;
} parser_memory;

void *gx_wire_alloc_array(gx_arena *arena, size_t size) {
    if (size < GX_WIRE_LASTING_BYTES)
        return gx_arena_alloc(arena, size, 1);
    void *bulk = gx_arena_alloc_bulk(arena, size);
    gx_ask_for_huge_pages(bulk, size);
    gx_prepare_pages(bulk, size);
    return bulk;
}

void *gx_wire_keep(gx_arena *lasting, const void *array, size_t size) {
    return size >= GX_WIRE_LASTING_BYTES ? (void *)array : gx_arena_copy(lasting, array, size, 1);
}

/* The parser holds nothing but these arenas' memory, so running out may jump past it. */
static void *allocate_for_parser(void *context, size_t size) {
    const parser_memory *memory = context;
    return gx_wire_alloc_array(size < GX_WIRE_LASTING_BYTES ? memory->scratch : memory->lasting,
                               size);
}

static void release_for_parser(void *context, void *memory) {
    (void)context;
    (void)memory;
}

gx_status gx_wire_parse(const ProtobufCMessageDescriptor *type, gx_mapping file, const char *what,
                        gx_arena *lasting, gx_arena *scratch, ProtobufCMessage **out,
                        gx_error *error) {
    static const uint8_t nothing[1] = {0};
    const uint8_t *bytes = file.size > 0 ? file.bytes : nothing;
    census count = {0};
    gx_wire_verdict result = inspect(type, (cursor){bytes, bytes + file.size}, 0, &count);
    if (result != GX_WIRE_SOUND)
        return gx_wire_refuse_verdict(file, what, result, error);
    if (count.nodes > MOST_NODES)
        return gx_fail(error, GX_UNSUPPORTED, "its %zu nodes are above the limit of %d",
                       count.nodes, MOST_NODES);
    if (count.messages > MOST_MESSAGES)
        return gx_fail(error, GX_UNSUPPORTED, "its %zu protobuf messages are above the limit of %d",
                       count.messages, MOST_MESSAGES);
    size_t size = file.size;
    if (count.unpacked > size / PARSER_BYTES_PER_FIELD && size <= INT32_MAX) {
        uint8_t *packed = gx_arena_alloc_bulk(scratch, size);
        size = (size_t)(pack_runs(type, (cursor){bytes, bytes + size}, packed) - packed);
        bytes = packed;
    }
    parser_memory memory = {lasting, scratch};
    ProtobufCAllocator allocator = {allocate_for_parser, release_for_parser, &memory};
    *out = protobuf_c_message_unpack(type, &allocator, size, bytes);
    return *out ? GX_OK : gx_wire_refuse_verdict(file, what, GX_WIRE_MALFORMED, error);
}

gx_status gx_wire_parse_model(gx_mapping file, gx_arena *lasting, gx_arena *scratch,
                              GxOnnx__Model **out, gx_error *error) {
    ProtobufCMessage *parsed = NULL;
    GX_TRY(gx_wire_parse(&gx_onnx__model__descriptor, file, GX_WIRE_MODEL, lasting, scratch,
                         &parsed, error));
    *out = (GxOnnx__Model *)parsed;
    if (!(*out)->graph)
        return gx_wire_refuse(file, GX_WIRE_MODEL,
                              "it has no graph; it is truncated, or in another format", error);
    return GX_OK;
}

void gx_wire_list_tensors(gx_arena *arena, ProtobufCMessage *message, gx_tensor_messages *list) {
    const ProtobufCMessageDescriptor *type = message->descriptor;
    if (type == &gx_onnx__tensor__descriptor)
        GX_PUSH(arena, *list, (GxOnnx__Tensor *)message);
    for (const ProtobufCFieldDescriptor *field = type->fields;
         field < type->fields + type->n_fields; field++) {
        if (field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        ProtobufCMessage **members = (ProtobufCMessage **)((char *)message + field->offset);
        size_t count = *members != NULL;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(size_t *)((char *)message + field->quantifier_offset);
            members = *(ProtobufCMessage ***)members;
        }
        for (size_t i = 0; i < count; i++)
            gx_wire_list_tensors(arena, members[i], list);
    }
}

gx_status gx_wire_write(gx_arena *arena, const char *path, const ProtobufCMessage *message,
                        gx_error *error) {
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > INT32_MAX)
        return gx_fail(error, GX_UNSUPPORTED, "cannot write '%s': a message holds at most 2 GiB",
                       path);
    uint8_t *bytes = gx_arena_alloc(arena, size, 1);
    gx_mapping whole = {bytes, protobuf_c_message_pack(message, bytes)};
    return gx_file_write(path, &whole, 1, error);
}
