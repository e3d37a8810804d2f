#include "base/limits/headroom.h"

#include "base/os/machine.h"

/* Asking reads several files, which takes far less time than touching this much memory. */
enum {
    BYTES_BETWEEN_CHECKS = 16 << 20,
    MARGIN = 2 * BYTES_BETWEEN_CHECKS
};

static uint64_t less(uint64_t bytes, uint64_t taken) {
    return bytes > taken ? bytes - taken : 0;
}

bool gx_headroom_allows(gx_headroom *headroom, uint64_t held, uint64_t size, uint64_t *room) {
    if (size < BYTES_BETWEEN_CHECKS &&
        atomic_fetch_add(&headroom->unchecked, size) < BYTES_BETWEEN_CHECKS)
        return true;
    /* The system counts only the pages that have been touched, so `held` bounds it too. */
    uint64_t available = gx_memory_available();
    uint64_t unheld = less(gx_memory_size(), held);
    *room = less(available < unheld ? available : unheld, MARGIN);
    if (size > *room)
        return false;
    headroom->unchecked = 0;
    return true;
}
