#include "base/limits/meter.h"

#include <inttypes.h>
#include <stdalign.h>

typedef struct header {
    alignas(max_align_t) size_t size;
} header;

static bool allows(gx_meter *meter, uint64_t held, uint64_t size) {
    uint64_t room = meter->limit > held ? meter->limit - held : 0;
    if (meter->limit ? size <= room : gx_headroom_allows(&meter->headroom, held, size, &room))
        return true;
    meter->room = room;
    meter->refused = size;
    return false;
}

bool gx_meter_allows(gx_meter *meter, uint64_t size) {
    return allows(meter, meter->held, size);
}

static void *allocate_metered(void *context, size_t size) {
    gx_meter *meter = context;
    header *made = NULL;
    if (allows(meter, atomic_fetch_add(&meter->held, size), size))
        made = meter->source->allocate(meter->source->context, sizeof *made + size);
    if (!made) {
        meter->held -= size;
        return NULL;
    }
    made->size = size;
    return made + 1;
}

static void release_metered(void *context, void *memory) {
    gx_meter *meter = context;
    header *made = (header *)memory - 1;
    meter->held -= made->size;
    gx_release(meter->source, made);
}

const gx_allocator *gx_meter_init(gx_meter *meter, const gx_allocator *source, uint64_t limit) {
    meter->allocator = (gx_allocator){meter, allocate_metered, release_metered};
    meter->source = source;
    meter->limit = limit;
    return &meter->allocator;
}

gx_status gx_meter_explain(gx_meter *meter, gx_status status, gx_error *error) {
    uint64_t refused = status == GX_NO_MEMORY ? atomic_exchange(&meter->refused, 0) : 0;
    if (refused == 0)
        return status;
    if (meter->limit)
        return gx_error_prefix(
            error, status, "the memory limit of %" PRIu64 " bytes is too low for %" PRIu64 " more",
            meter->limit, refused);
    return gx_error_prefix(error, status,
                           "%" PRIu64 " more bytes are needed, and the machine can give %" PRIu64,
                           refused, (uint64_t)meter->room);
}
