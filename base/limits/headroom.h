/* The memory limit where none is set: what the machine and its control groups can give. Linux
 * grants more than it has and then kills the process, so a failed allocation cannot be waited for.
 */
#ifndef GX_BASE_LIMITS_HEADROOM_H
#define GX_BASE_LIMITS_HEADROOM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* One for each holder of memory. It starts zeroed. */
typedef struct gx_headroom {
    _Atomic uint64_t unchecked; /* bytes allowed since the system was last asked */
} gx_headroom;

/* Whether a holder of `held` bytes can have `size` more. If not, `*room` is what it could have. */
bool gx_headroom_allows(gx_headroom *headroom, uint64_t held, uint64_t size, uint64_t *room);

#endif
