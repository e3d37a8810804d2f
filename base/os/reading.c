#include "base/os/reading.h"

#include "base/os/machine.h"
#include "base/os/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static gx_file_info info_of(const struct stat *about) {
    const int64_t second = 1000000000;
    return (gx_file_info){.size = (uint64_t)about->st_size,
                          .modified_ns = about->st_mtim.tv_sec * second + about->st_mtim.tv_nsec,
                          .changed_ns = about->st_ctim.tv_sec * second + about->st_ctim.tv_nsec,
                          .device = about->st_dev,
                          .number = about->st_ino,
                          .links = about->st_nlink,
                          .mode = about->st_mode,
                          .owner = (uint64_t)about->st_uid << 32 | about->st_gid,
                          .is_regular = S_ISREG(about->st_mode)};
}

bool gx_file_stat(const char *path, gx_file_info *out) {
    struct stat about;
    if (stat(path, &about) != 0)
        return false;
    *out = info_of(&about);
    return true;
}

bool gx_path_names(const char *path, const gx_file_info *file) {
    gx_file_info named;
    return gx_file_stat(path, &named) && named.device == file->device &&
           named.number == file->number;
}

static gx_status describe(gx_file *file, gx_error *error) {
    struct stat about;
    if (fstat(file->descriptor, &about) != 0)
        return gx_fail_on_path("read", file->path, errno, error);
    if (!S_ISREG(about.st_mode))
        return gx_fail(error, GX_IO_ERROR, "cannot read '%.800s': it is %s", file->path,
                       S_ISDIR(about.st_mode) ? "a folder" : "not a regular file");
    file->info = info_of(&about);
    return GX_OK;
}

gx_status gx_file_open(const char *path, gx_file *out, gx_error *error) {
    /* A named pipe must not block. */
    *out = (gx_file){path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (out->descriptor < 0)
        return gx_fail_on_path("open", path, errno, error);
    gx_status status = describe(out, error);
    if (status != GX_OK)
        gx_file_close(out);
    return status;
}

void gx_file_close(gx_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
    file->descriptor = -1;
}

/* A writer can set the time of modification back, as `cp -p` does. The time of change cannot be
 * set, but also moves when the file is renamed, linked, unlinked or given other rights. */
static bool is_unchanged(const gx_file *file, const gx_file_info *now) {
    const gx_file_info *then = &file->info;
    if (now->device != then->device || now->number != then->number || now->size != then->size ||
        now->modified_ns != then->modified_ns)
        return false;
    return now->changed_ns == then->changed_ns || now->links != then->links ||
           now->mode != then->mode || now->owner != then->owner || !gx_path_names(file->path, then);
}

/* A write is stamped before its bytes arrive, so looking afterwards is enough. */
static gx_status read_open(const gx_file *file, gx_file opened, uint64_t offset, size_t size,
                           char *to, gx_error *error) {
    size_t done = 0;
    while (done < size) {
        ssize_t count = pread(opened.descriptor, to + done, size - done, (off_t)(offset + done));
        if (count == 0)
            break;
        if (count < 0 && errno != EINTR)
            return gx_fail_on_path("read", file->path, errno, error);
        done += count < 0 ? 0 : (size_t)count;
    }
    GX_TRY(describe(&opened, error));
    if (done < size || !is_unchanged(file, &opened.info))
        return gx_fail(error, GX_IO_ERROR,
                       "'%.800s' has changed since it was opened; load it again", file->path);
    return GX_OK;
}

gx_status gx_file_read(const gx_file *file, uint64_t offset, size_t size, void *to,
                       gx_error *error) {
    if (file->descriptor >= 0)
        return read_open(file, *file, offset, size, to, error);
    gx_file again;
    GX_TRY(gx_file_open(file->path, &again, error));
    gx_status status = read_open(file, again, offset, size, to, error);
    gx_file_close(&again);
    return status;
}

/* Into new pages. */
static gx_status read_part(const gx_file *file, size_t offset, size_t size, gx_mapping *out,
                           gx_error *error) {
    const size_t surely_small = (size_t)64 << 20;
    void *pages = size <= surely_small || size < gx_memory_size() ? gx_pages_new(size) : NULL;
    if (!pages)
        return gx_fail_on_path("read", file->path, ENOMEM, error);
    *out = (gx_mapping){pages, size};
    gx_ask_for_huge_pages(pages, size);
    gx_prepare_pages(pages, size);
    gx_status status = gx_file_read(file, offset, size, pages, error);
    if (status != GX_OK)
        gx_file_unmap(out);
    return status;
}

gx_status gx_file_map(const char *path, gx_mapping *out, gx_error *error) {
    *out = (gx_mapping){0};
    gx_file file;
    GX_TRY(gx_file_open(path, &file, error));
    gx_status status = file.info.size > 0 ? read_part(&file, 0, file.info.size, out, error) : GX_OK;
    gx_file_close(&file);
    return status;
}

void gx_file_unmap(gx_mapping *mapping) {
    gx_pages_free(mapping->bytes, mapping->size);
    *mapping = (gx_mapping){0};
}

gx_status gx_file_view(const gx_file *file, gx_mapping *out, gx_error *error) {
    *out = (gx_mapping){0};
    if (file->info.size == 0)
        return GX_OK;
    void *bytes = mmap(NULL, file->info.size, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
    if (bytes == MAP_FAILED)
        return gx_fail_on_path("map", file->path, errno, error);
    *out = (gx_mapping){bytes, file->info.size};
    return GX_OK;
}

gx_status gx_file_fetch(const gx_file *file, gx_mapping view, size_t offset, size_t size,
                        gx_error *error) {
    gx_mapping part = {0};
    GX_TRY(read_part(file, offset, size, &part, error));
    if (mremap((void *)part.bytes, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
               view.bytes + offset) != MAP_FAILED)
        return GX_OK;
    gx_status status = gx_fail_on_path("map", file->path, errno, error);
    gx_file_unmap(&part);
    return status;
}
