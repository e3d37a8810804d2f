/* Writing a Protocol Buffers message. Running out of memory is remembered, and checked once. */
#ifndef GX_PROVIDER_WIRE_H
#define GX_PROVIDER_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Start from zero, and free() `bytes`. */
typedef struct ep_wire {
    uint8_t *bytes;
    size_t size;
    size_t room;
    bool has_failed;
} ep_wire;

void ep_put_integer(ep_wire *wire, int field, int64_t value);
void ep_put_float(ep_wire *wire, int field, float value);
void ep_put_bytes(ep_wire *wire, int field, const void *bytes, size_t size);
void ep_put_text(ep_wire *wire, int field, const char *text);

/* What is put between the two calls is a message in that field. */
size_t ep_begin(ep_wire *wire, int field);
void ep_end(ep_wire *wire, size_t begun);

#endif
