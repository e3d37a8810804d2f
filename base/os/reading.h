/* Reading files that others may change meanwhile. A read gives the contents that the file had when
 * it was opened, or fails. Touching a mapping of a file that was cut short would end the process.
 */
#ifndef GX_BASE_OS_READING_H
#define GX_BASE_OS_READING_H

#include "base/os/files.h"

typedef struct gx_file {
    const char *path; /* borrowed */
    int descriptor;   /* -1 when closed */
    gx_file_info info;
} gx_file;

/* Opens a regular file. Errors name the path. */
gx_status gx_file_open(const char *path, gx_file *out, gx_error *error);

/* It can still be read, by its path, until that is removed or names another file. */
void gx_file_close(gx_file *file);

/* Threads may call this at once. */
gx_status gx_file_read(const gx_file *file, uint64_t offset, size_t size, void *to,
                       gx_error *error);

/* Addresses for all of an open file's bytes. Free them with gx_file_unmap(). Until a part is
 * fetched, it follows the changes to the file. */
gx_status gx_file_view(const gx_file *file, gx_mapping *out, gx_error *error);

/* Reads part of a view into memory of the process's own, at the same address. `offset` is a
 * multiple of the page size, and so is `size` unless the part ends the file. Other threads may
 * fetch or use the same part meanwhile. */
gx_status gx_file_fetch(const gx_file *file, gx_mapping view, size_t offset, size_t size,
                        gx_error *error);

#endif
