/* A page's files are the bytes and blobs that it has lent under a path. They are only read. */
#include "base/os/files.h"
#include "base/os/browser/page.h"

#include <string.h>

GX_FROM_PAGE(files, exists) bool page_exists(const char *path);

static gx_status refuse_writing(const char *path, gx_error *error) {
    return gx_fail(error, GX_IO_ERROR, "cannot write '%.800s': a page has no disk", path);
}

gx_status gx_file_write(const char *path, const gx_mapping *pieces, size_t count, gx_error *error) {
    (void)pieces, (void)count;
    return refuse_writing(path, error);
}

gx_status gx_folder_make(const char *path, gx_error *error) {
    return refuse_writing(path, error);
}

const char *gx_folder_parent_if_named(gx_arena *arena, const char *folder, const char *name) {
    const char *slash = strrchr(folder, '/');
    return slash && strcmp(slash + 1, name) == 0 ? gx_path_folder(arena, folder) : NULL;
}

bool gx_path_exists(const char *path) {
    return page_exists(path);
}

/* There are no links, so every path is the real one. */
bool gx_path_resolve(const char *path, char out[GX_PATH_SIZE]) {
    size_t size = strlen(path) + 1;
    if (size <= GX_PATH_SIZE)
        memcpy(out, path, size);
    return size <= GX_PATH_SIZE;
}
