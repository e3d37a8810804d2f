#include "base/meter.h"

#include <inttypes.h>
#include <stdalign.h>

typedef struct header {
    alignas(max_align_t) size_t size;
} header;

static void *allocate_metered(void *context, size_t size) {
    gx_meter *meter = context;
    header *made = NULL;
    if (size > meter->limit) {
        meter->has_refused = true;
        return NULL;
    }
    if (atomic_fetch_add(&meter->held, size) > meter->limit - size)
        meter->has_refused = true;
    else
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
    return limit ? &meter->allocator : source;
}

gx_status gx_meter_explain(gx_meter *meter, gx_status status, gx_error *error) {
    if (status != GX_NO_MEMORY || !atomic_exchange(&meter->has_refused, false))
        return status;
    return gx_error_prefix(error, status, "the memory limit of %" PRIu64 " bytes is too low",
                           meter->limit);
}
