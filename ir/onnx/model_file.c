/* Reading a model's file with no second copy of its weights. Each large `raw_data` is read straight
 * to where it stays, and the parser sees an outline of the file, with a ticket in its place. */
#include "base/checked.h"
#include "base/os/machine.h"
#include "base/os/pages.h"
#include "base/os/threads.h"
#include "base/table.h"
#include "ir/onnx/wire.h"

#include <string.h>

enum {
    LEAST_LIFTED = 1 << 14, /* a smaller field or message goes into the outline as it is */
    READ_AHEAD = 1 << 12,
    LONGEST_HEADER = 20, /* a key and a varint */

    /* One thread is slower at taking fresh pages than a file in memory is at filling them. */
    LEAST_PUT_OFF = 1 << 20,
    PIECE_BYTES = 8 << 20,
    BYTES_FOR_A_THREAD = 32 << 20,
    MOST_THREADS = 8
};

/* Lifted bytes that have yet to be read. */
typedef struct piece {
    uint64_t offset;
    size_t size;
    uint8_t *to;
    bool is_read;
} piece;

typedef struct model_reader {
    const gx_file *file;
    gx_arena *lasting;
    gx_arena *scratch;
    uint8_t *outline;
    size_t filled;   /* bytes of the outline */
    size_t at;       /* the next to look at */
    size_t removed;  /* before it, so that its place in the file is at + removed */
    gx_table lifted; /* ticket -> ProtobufCBinaryData */
    GX_ARRAY(piece) pieces;
    GxOnnx__Model **out;
} model_reader;

/* Reads on until the outline has `end` bytes, or the file has no more. */
static gx_status fill(model_reader *reader, size_t end, gx_error *error) {
    size_t left = reader->file->info.size - reader->removed - reader->filled;
    if (end <= reader->filled || left == 0)
        return GX_OK;
    size_t count =
        end - reader->filled + READ_AHEAD < left ? end - reader->filled + READ_AHEAD : left;
    GX_TRY(gx_file_read(reader->file, reader->filled + reader->removed, count,
                        reader->outline + reader->filled, error));
    reader->filled += count;
    return GX_OK;
}

static gx_status lift(model_reader *reader, size_t size, gx_error *error) {
    ProtobufCBinaryData *data = GX_NEW(reader->scratch, ProtobufCBinaryData);
    *data = (ProtobufCBinaryData){size, gx_wire_alloc_array(reader->lasting, size)};
    if (size < LEAST_PUT_OFF)
        GX_TRY(gx_file_read(reader->file, reader->at + reader->removed, size, data->data, error));
    for (size_t done = 0; size >= LEAST_PUT_OFF && done < size; done += PIECE_BYTES)
        GX_PUSH(reader->scratch, reader->pieces,
                ((piece){reader->at + reader->removed + done, gx_size_min(size - done, PIECE_BYTES),
                         data->data + done}));
    gx_hash ticket = gx_hash_bytes((gx_hash){0}, data, sizeof *data);
    gx_table_put(&reader->lifted, reader->scratch, &ticket, sizeof ticket, data);
    memcpy(reader->outline + reader->at, &ticket, sizeof ticket);
    reader->at += sizeof ticket;
    reader->filled = reader->at;
    reader->removed += size - sizeof ticket;
    return GX_OK;
}

static void read_piece(void *context, size_t index) {
    const model_reader *reader = context;
    piece *part = &reader->pieces.items[index];
    part->is_read = gx_file_read(reader->file, part->offset, part->size, part->to, NULL) == GX_OK;
}

/* A piece that has failed is read again, for the error. */
static gx_status read_pieces(model_reader *reader, gx_error *error) {
    size_t threads = gx_size_min(reader->removed / BYTES_FOR_A_THREAD, MOST_THREADS);
    gx_parallel_for(reader->pieces.count, threads > 1 ? gx_size_min(threads, gx_cpu_count()) : 1,
                    read_piece, reader);
    for (size_t index = 0; index < reader->pieces.count; index++) {
        const piece *part = &reader->pieces.items[index];
        if (!part->is_read)
            GX_TRY(gx_file_read(reader->file, part->offset, part->size, part->to, error));
    }
    return GX_OK;
}

/* Outlines the message that ends at `end` in the file. */
static gx_status read_message(model_reader *reader, const ProtobufCMessageDescriptor *type,
                              size_t end, int depth, gx_error *error) {
    while (reader->at + reader->removed < end) {
        GX_TRY(fill(reader, reader->at + LONGEST_HEADER, error));
        gx_wire_field field;
        gx_wire_verdict verdict = gx_wire_read_header(
            type, reader->outline + reader->at, end - reader->removed - reader->at, depth, &field);
        if (verdict != GX_WIRE_SOUND)
            return gx_wire_refuse_verdict((gx_mapping){reader->outline, reader->filled},
                                          GX_WIRE_MODEL, verdict, error);
        size_t at_hand = gx_size_min(reader->filled, end - reader->removed) - reader->at;
        gx_wire_run run = gx_wire_measure_run(&field, reader->outline + reader->at, at_hand);
        if (run.count > 0) {
            reader->at += run.size;
            continue;
        }
        size_t length_at = reader->at + field.key_size;
        size_t start = reader->at += field.header_size;
        const ProtobufCFieldDescriptor *large =
            field.size >= LEAST_LIFTED ? field.descriptor : NULL;
        if (large && large->type == PROTOBUF_C_TYPE_MESSAGE) {
            GX_TRY(read_message(reader, large->descriptor, start + reader->removed + field.size,
                                depth + 1, error));
        } else if (large && type == &gx_onnx__tensor__descriptor &&
                   large->offset == offsetof(GxOnnx__Tensor, raw_data)) {
            GX_TRY(lift(reader, field.size, error));
        } else {
            reader->at += field.size;
            GX_TRY(fill(reader, reader->at, error));
        }
        if (reader->at - start < field.size)
            gx_wire_put_length(reader->outline + length_at, reader->outline + start,
                               reader->at - start);
    }
    return GX_OK;
}

static void redeem_tickets(const model_reader *reader) {
    gx_tensor_messages tensors = {0};
    gx_wire_list_tensors(reader->scratch, &(*reader->out)->base, &tensors);
    for (size_t index = 0; index < tensors.count; index++) {
        ProtobufCBinaryData *data = &tensors.items[index]->raw_data;
        const ProtobufCBinaryData *lifted =
            data->len == sizeof(gx_hash) ? gx_table_get(&reader->lifted, data->data, data->len)
                                         : NULL;
        if (lifted)
            *data = *lifted;
    }
}

static gx_status read_model(void *context, gx_error *error) {
    model_reader *reader = context;
    size_t size = reader->file->info.size;
    GX_TRY(fill(reader, 1, error));
    if (size > INT32_MAX)
        return gx_wire_refuse((gx_mapping){reader->outline, reader->filled}, GX_WIRE_MODEL,
                              "above 2 GiB, weights must be external data", error);
    GX_TRY(read_message(reader, &gx_onnx__model__descriptor, size, 0, error));
    GX_TRY(read_pieces(reader, error));
    GX_TRY(gx_wire_parse_model((gx_mapping){reader->outline, reader->filled}, reader->lasting,
                               reader->scratch, reader->out, error));
    if (reader->lifted.count > 0)
        redeem_tickets(reader);
    return GX_OK;
}

gx_status gx_wire_read_model(const gx_file *file, gx_arena *lasting, gx_arena *scratch,
                             GxOnnx__Model **out, gx_error *error) {
    size_t room = (file->info.size > INT32_MAX ? READ_AHEAD : file->info.size) + 1;
    model_reader reader = {file, lasting, scratch, gx_pages_new(room), .out = out};
    if (!reader.outline)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = gx_arena_guard_both(lasting, scratch, read_model, &reader, error);
    gx_pages_free(reader.outline, room);
    return status;
}
