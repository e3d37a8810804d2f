/* Pages of memory. Advice acts on the whole pages among its bytes. */
#ifndef GX_BASE_OS_PAGES_H
#define GX_BASE_OS_PAGES_H

#include <stddef.h>

/* For large memory that will all be used: it is then quicker to touch first, and to stream. */
void gx_ask_for_huge_pages(void *start, size_t size);

/* Gets the pages of memory that is about to be written at once, not by a fault for each. */
void gx_prepare_pages(void *start, size_t size);

/* Zeroed pages that cost memory only once they are written; NULL on failure. `size` is not 0. */
void *gx_pages_new(size_t size);

/* `start` may be NULL. */
void gx_pages_free(const void *start, size_t size);

#endif
