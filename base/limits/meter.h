/* An allocator that counts what it holds of another's, and refuses to go above a limit. */
#ifndef GX_BASE_LIMITS_METER_H
#define GX_BASE_LIMITS_METER_H

#include "base/limits/headroom.h"
#include "base/memory.h"

#include <stdatomic.h>

typedef struct gx_meter {
    gx_allocator allocator;
    const gx_allocator *source;
    uint64_t limit; /* 0 for what the machine can give */
    gx_headroom headroom;
    _Atomic uint64_t held;
    _Atomic uint64_t refused; /* the size of the last request that was, until it is explained */
    _Atomic uint64_t room;    /* what was left for that request */
} gx_meter;

/* Returns the allocator to use. The meter must not move. */
const gx_allocator *gx_meter_init(gx_meter *meter, const gx_allocator *source, uint64_t limit);

/* Whether it would grant `size` bytes now; for memory that is about to be taken elsewhere. */
bool gx_meter_allows(gx_meter *meter, uint64_t size);

/* Returns `status`, and names the limit and the size in the error if it has refused memory since
 * last asked. */
gx_status gx_meter_explain(gx_meter *meter, gx_status status, gx_error *error);

#endif
