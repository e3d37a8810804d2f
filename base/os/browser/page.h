/* Calling the page's JavaScript, which is in web/src. */
#ifndef GX_BASE_OS_BROWSER_PAGE_H
#define GX_BASE_OS_BROWSER_PAGE_H

#include <stdint.h>

/* The memory never grows past this address, so using a later one traps. See cmake/web.cmake. */
#define GX_PAGE_MEMORY_END UINT32_C(0xf0000000)

#ifdef __wasm__
#define GX_FROM_PAGE(module, name) __attribute__((import_module(#module), import_name(#name)))
#define GX_FOR_PAGE(name) __attribute__((export_name(#name)))
#else /* for linters */
#define GX_FROM_PAGE(module, name)
#define GX_FOR_PAGE(name)
#endif

/* Takes the result of a function of the page that may need time. If its work is not done, this call
 * into the library is suspended until it is, and the page and other calls run meanwhile. */
int32_t gx_page_await(int32_t result);

#endif
