#include "provider/wire.h"

#include <stdlib.h>
#include <string.h>

enum {
    VARINT = 0,
    DELIMITED = 2,
    FIXED32 = 5,
    LENGTH_BYTES = 5 /* a message's length is padded to these, so that it can be filled in later */
};

static void append(ep_wire *wire, const void *bytes, size_t size) {
    if (wire->has_failed || size == 0)
        return;
    if (size > wire->room - wire->size) {
        size_t room = 2 * (wire->size + size);
        uint8_t *grown = realloc(wire->bytes, room);
        wire->has_failed = !grown;
        if (!grown)
            return;
        wire->bytes = grown;
        wire->room = room;
    }
    memcpy(wire->bytes + wire->size, bytes, size);
    wire->size += size;
}

static void append_varint(ep_wire *wire, uint64_t value) {
    for (; value > 0x7f; value >>= 7)
        append(wire, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    append(wire, &(uint8_t){(uint8_t)value}, 1);
}

static void append_key(ep_wire *wire, int field, int encoding) {
    append_varint(wire, (uint64_t)field << 3 | (uint64_t)encoding);
}

void ep_put_integer(ep_wire *wire, int field, int64_t value) {
    append_key(wire, field, VARINT);
    append_varint(wire, (uint64_t)value);
}

void ep_put_float(ep_wire *wire, int field, float value) {
    append_key(wire, field, FIXED32);
    append(wire, &value, sizeof value);
}

void ep_put_bytes(ep_wire *wire, int field, const void *bytes, size_t size) {
    append_key(wire, field, DELIMITED);
    append_varint(wire, size);
    append(wire, bytes, size);
}

void ep_put_text(ep_wire *wire, int field, const char *text) {
    ep_put_bytes(wire, field, text, strlen(text));
}

size_t ep_begin(ep_wire *wire, int field) {
    append_key(wire, field, DELIMITED);
    append(wire, (uint8_t[LENGTH_BYTES]){0}, LENGTH_BYTES);
    return wire->size;
}

void ep_end(ep_wire *wire, size_t begun) {
    size_t length = wire->size - begun;
    for (size_t left = LENGTH_BYTES; left > 0 && !wire->has_failed; left--, length >>= 7)
        wire->bytes[begun - left] = (uint8_t)((length & 0x7f) | (left > 1 ? 0x80 : 0));
}
