/* Reading the files that a page has lent. They never change, and have no addresses. */
#include "base/os/reading.h"

#include "base/os/browser/page.h"
#include "base/os/pages.h"

enum {
    CAUSE_SIZE = 200
};

/* Each leaves its `cause` if it fails. The size is then negative, and a read gives 0. */
GX_FROM_PAGE(files, size) double page_size(const char *path, char *cause, size_t room);
GX_FROM_PAGE(files, read)
int32_t page_read(const char *path, double offset, size_t size, void *to, char *cause, size_t room);

gx_status gx_file_open(const char *path, gx_file *out, gx_error *error) {
    char cause[CAUSE_SIZE];
    *out = (gx_file){path, -1};
    double size = page_size(path, cause, sizeof cause);
    if (size < 0)
        return gx_fail(error, GX_IO_ERROR, "cannot open '%.700s': %s", path, cause);
    out->info = (gx_file_info){.size = (uint64_t)size, .is_regular = true};
    return GX_OK;
}

void gx_file_close(gx_file *file) {
    (void)file;
}

gx_status gx_file_read(const gx_file *file, uint64_t offset, size_t size, void *to,
                       gx_error *error) {
    char cause[CAUSE_SIZE];
    if (gx_page_await(page_read(file->path, (double)offset, size, to, cause, sizeof cause)))
        return GX_OK;
    return gx_fail(error, GX_IO_ERROR, "cannot read '%.700s': %s", file->path, cause);
}

gx_status gx_file_map(const char *path, gx_mapping *out, gx_error *error) {
    *out = (gx_mapping){0};
    gx_file file;
    GX_TRY(gx_file_open(path, &file, error));
    if (file.info.size == 0)
        return GX_OK;
    void *bytes = file.info.size < PTRDIFF_MAX ? gx_pages_new((size_t)file.info.size) : NULL;
    if (!bytes)
        return gx_fail(error, GX_NO_MEMORY, "cannot read '%.800s': out of host memory", path);
    *out = (gx_mapping){bytes, (size_t)file.info.size};
    gx_status status = gx_file_read(&file, 0, out->size, bytes, error);
    if (status != GX_OK)
        gx_file_unmap(out);
    return status;
}

void gx_file_unmap(gx_mapping *mapping) {
    gx_pages_free(mapping->bytes, mapping->size);
    *mapping = (gx_mapping){0};
}
