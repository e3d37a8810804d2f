#include "base/os/pages.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Advice that the system does not take costs only speed. */
static void advise(const void *start, size_t size, size_t page, int advice) {
    size_t before = (page - (uintptr_t)start % page) % page;
    if (size >= before + page)
        (void)madvise((char *)start + before, (size - before) / page * page, advice);
}

void gx_ask_for_huge_pages(void *start, size_t size) {
    advise(start, size, (size_t)2 << 20, MADV_HUGEPAGE);
}

void gx_prepare_pages(void *start, size_t size) {
    const int populate_for_writing = 23; /* since Linux 5.14, so older headers lack its name */
    advise(start, size, (size_t)sysconf(_SC_PAGESIZE), populate_for_writing);
}

void *gx_pages_new(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void gx_pages_free(const void *start, size_t size) {
    if (start)
        munmap((void *)start, size);
}
