/* Advice on pages of memory. Each call acts on the whole pages among its bytes. */
#ifndef GX_BASE_OS_PAGES_H
#define GX_BASE_OS_PAGES_H

#include <stddef.h>

/* For large memory that will all be used: it is then quicker to touch first, and to stream. */
void gx_ask_for_huge_pages(void *start, size_t size);

/* Gets the pages of memory that is about to be written at once, not by a fault for each. */
void gx_prepare_pages(void *start, size_t size);

/* Gives pages back to the system. Those of a mapped file return when needed; others become zeros.
 */
void gx_release_pages(const void *start, size_t size);

#endif
