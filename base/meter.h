/* An allocator that counts what it holds of another's, and refuses to go above a limit. */
#ifndef GX_BASE_METER_H
#define GX_BASE_METER_H

#include "base/memory.h"

#include <stdatomic.h>

typedef struct gx_meter {
    gx_allocator allocator;
    const gx_allocator *source;
    uint64_t limit;
    _Atomic uint64_t held;
    atomic_bool has_refused;
} gx_meter;

/* Returns the allocator to use: `source` itself if `limit` is 0. The meter must not move. */
const gx_allocator *gx_meter_init(gx_meter *meter, const gx_allocator *source, uint64_t limit);

/* Returns `status`, and names the limit in the error if it has refused memory since last asked. */
gx_status gx_meter_explain(gx_meter *meter, gx_status status, gx_error *error);

#endif
