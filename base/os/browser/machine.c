/* A page gives one thread, and memory that grows until the browser refuses. */
#include "base/os/machine.h"

#include "base/os/browser/page.h"

size_t gx_cpu_count(void) {
    return 1;
}

uint64_t gx_memory_size(void) {
    return GX_PAGE_MEMORY_END;
}

uint64_t gx_memory_available(void) {
    return GX_PAGE_MEMORY_END;
}
