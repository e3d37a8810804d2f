/* A page loads no libraries. */
#include "base/os/library.h"

void *gx_library_open(const char *path) {
    (void)path;
    return NULL;
}

const char *gx_library_error(void) {
    return "a browser cannot load a shared library";
}

void gx_library_close(void *library) {
    (void)library;
}

const char *gx_library_import(void *library, const gx_import *imports, size_t count, void *table) {
    (void)library, (void)table;
    return count > 0 ? imports[0].name : NULL;
}
