/* A device's blocks of memory: counted, and kept within the memory limit. */
#ifndef GX_CORE_DEVICE_BLOCKS_H
#define GX_CORE_DEVICE_BLOCKS_H

#include "backends/backend.h"
#include "base/limits/headroom.h"

#define GX_MAX_WORKING_BLOCKS 256

/* Kernels may load and store this many bytes at once. */
#define GX_WIDEST_ACCESS 16

typedef struct gx_device_context gx_device_context;

typedef struct gx_device_blocks {
    uint64_t held_bytes;   /* in blocks other than the weight cache's */
    uint64_t pinned_bytes; /* in blocks on the host, which `held_bytes` leaves out */
    gx_headroom headroom;  /* for blocks that the host's memory has to hold */
    gx_span working[GX_MAX_WORKING_BLOCKS];
    gx_span zeros; /* the source of gx_device_clear() */
} gx_device_blocks;

/* The most bytes that one span can have. */
uint64_t gx_device_span_limit(const gx_device_context *device);

/* The aligned room that a span of `bytes`, at most the limit, takes in a block. */
uint64_t gx_device_room(const gx_device_context *device, uint64_t bytes);

/* The bytes in all of its blocks, those of its weight cache included. */
uint64_t gx_device_held_bytes(const gx_device_context *device);

/* A new block, within the memory limit. The caller counts its bytes. */
gx_status gx_device_alloc(gx_device_context *device, uint64_t bytes, gx_block **out,
                          gx_error *error);

/* Makes `whole`, which is zeroed or spans a whole block, hold at least `bytes`. Growing loses its
 * contents, and the recordings that use it. */
gx_status gx_device_reserve(gx_device_context *device, gx_span *whole, uint64_t bytes,
                            gx_error *error);
void gx_device_free(gx_device_context *device, gx_span *whole);

/* The same two for pinned host memory, if the backend has that. The limit holds for it apart. */
gx_status gx_device_reserve_pinned(gx_device_context *device, gx_span *whole, uint64_t bytes,
                                   gx_error *error);
void gx_device_free_pinned(gx_device_context *device, gx_span *whole);

/* Frees a block that was imported. */
void gx_device_free_import(gx_device_context *device, gx_span *whole);

/* Frees the working blocks and the recordings. */
void gx_device_trim(gx_device_context *device);

/* Working memory is one range of offsets, cut into blocks at multiples of the span limit. */
gx_status gx_device_reserve_working(gx_device_context *device, uint64_t bytes, gx_error *error);
gx_span gx_device_working_span(const gx_device_context *device, uint64_t offset, uint64_t size);

#endif
