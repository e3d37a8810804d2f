/* A page has one thread, and is not told how much memory there is. WebAssembly's memory and a
 * software adapter's each grow until the browser refuses. */
#include "base/os/machine.h"

#define UNLIMITED_BYTES (UINT64_C(1) << 62)

size_t gx_cpu_count(void) {
    return 1;
}

uint64_t gx_memory_size(void) {
    return UNLIMITED_BYTES;
}

uint64_t gx_memory_available(void) {
    return UNLIMITED_BYTES;
}
