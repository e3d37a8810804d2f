/* Shared libraries that are loaded at run time. */
#ifndef GX_BASE_OS_LIBRARY_H
#define GX_BASE_OS_LIBRARY_H

#include "base/os/files.h"

/* A name without a slash is looked for on the loader's path. NULL on failure. */
void *gx_library_open(const char *path);

/* The same, but it stays in memory once closed, for the threads and destructors that it has. */
void *gx_library_open_for_good(const char *path);

/* Why this thread's last attempt failed. */
const char *gx_library_error(void);

/* `library` may be NULL. */
void gx_library_close(void *library);

/* Makes the loaded libraries that have `word` in their paths stay in memory. */
void gx_libraries_keep(const char *word);

/* A function's name, and where its pointer goes in a struct. */
typedef struct gx_import {
    const char *name;
    size_t offset;
} gx_import;

/* Fills `table`. Returns the first name that is missing, or NULL. */
const char *gx_library_import(void *library, const gx_import *imports, size_t count, void *table);

/* The real path of the folder that it was loaded from. */
bool gx_library_folder(void *library, char out[GX_PATH_SIZE]);

/* As gx_find_files(), among the Python packages that this library or program was installed beside.
 */
bool gx_find_in_wheels(const char *pattern, gx_take_file *take, void *context);

#endif
