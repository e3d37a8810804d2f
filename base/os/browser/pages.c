/* WebAssembly's memory has no pages to advise on or to give back. */
#include "base/os/pages.h"

#include <stdlib.h>

void gx_ask_for_huge_pages(void *start, size_t size) {
    (void)start, (void)size;
}

void gx_prepare_pages(void *start, size_t size) {
    (void)start, (void)size;
}

void *gx_pages_new(size_t size) {
    return calloc(size, 1);
}

void gx_pages_free(const void *start, size_t size) {
    (void)size;
    free((void *)start);
}
