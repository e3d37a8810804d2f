#include "base/os/files.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    NAME_ATTEMPTS = 1000
};

_Static_assert(GX_PATH_SIZE >= PATH_MAX, "realpath() fills up to PATH_MAX bytes");

gx_status gx_fail_on_path(const char *action, const char *path, int cause, gx_error *error) {
    char buffer[128];
    return gx_fail(error, cause == ENOMEM ? GX_NO_MEMORY : GX_IO_ERROR, "cannot %s '%.800s': %s",
                   action, path, strerror_r(cause, buffer, sizeof buffer));
}

/* Returns 0 or the cause of failure. */
static int write_pieces(int file, const gx_mapping *pieces, size_t count) {
    struct rlimit longest = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(RLIMIT_FSIZE, &longest);
    for (size_t index = 0; index < count; index++) {
        for (size_t done = 0; done < pieces[index].size;) {
            if ((rlim_t)lseek(file, 0, SEEK_CUR) >= longest.rlim_cur)
                return EFBIG; /* writing there would raise a signal that ends the process */
            ssize_t written = write(file, pieces[index].bytes + done, pieces[index].size - done);
            if (written < 0 && errno != EINTR)
                return errno;
            done += written < 0 ? 0 : (size_t)written;
        }
    }
    return 0;
}

/* Makes a new file in the folder of `path`, and leaves its name in `draft`. */
static int create_draft(const char *path, char draft[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    int folder_length = slash ? (int)(slash - path) + 1 : 0;
    for (int attempt = 0; attempt < NAME_ATTEMPTS; attempt++) {
        if (snprintf(draft, PATH_MAX, "%.*s.gx-%d-%d.tmp", folder_length, path, (int)getpid(),
                     attempt) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return -1;
        }
        int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file >= 0 || errno != EEXIST)
            return file;
    }
    return -1;
}

gx_status gx_file_write(const char *path, const gx_mapping *pieces, size_t count, gx_error *error) {
    char draft[PATH_MAX];
    int file = create_draft(path, draft);
    if (file < 0)
        return gx_fail_on_path("write", path, errno, error);
    int cause = write_pieces(file, pieces, count);
    if (close(file) != 0 && cause == 0)
        cause = errno;
    if (cause == 0 && rename(draft, path) != 0)
        cause = errno;
    if (cause == 0)
        return GX_OK;
    unlink(draft);
    return gx_fail_on_path("write", path, cause, error);
}

static bool is_folder(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

gx_status gx_folder_make(const char *path, gx_error *error) {
    char partial[PATH_MAX];
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof partial)
        return gx_fail_on_path("make the folder", path, length ? ENAMETOOLONG : ENOENT, error);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        memcpy(partial, path, end);
        partial[end] = '\0';
        int cause = mkdir(partial, 0777) == 0 ? 0 : errno;
        if (cause != 0 && !is_folder(partial))
            return gx_fail_on_path("make the folder", partial, cause, error);
    }
    return GX_OK;
}

const char *gx_folder_parent_if_named(gx_arena *arena, const char *folder, const char *name) {
    char real_path[PATH_MAX];
    if (strcmp(basename(folder), name) == 0)
        return gx_path_folder(arena, folder);
    if (realpath(folder, real_path) && strcmp(basename(real_path), name) == 0)
        return gx_path_folder(arena, real_path);
    return NULL;
}

/* A pattern that matches this path alone, whatever characters it has. */
static bool escape_pattern(const char *path, char pattern[PATH_MAX]) {
    size_t length = 0;
    for (; *path; path++) {
        if (length + 2 >= PATH_MAX)
            return false;
        if (strchr("*?[\\", *path))
            pattern[length++] = '\\';
        pattern[length++] = *path;
    }
    pattern[length] = '\0';
    return true;
}

bool gx_find_files(const char *folder, const char *pattern, gx_take_file *take, void *context) {
    char escaped[PATH_MAX];
    char whole[PATH_MAX];
    glob_t matches;
    if (!escape_pattern(folder, escaped) ||
        snprintf(whole, sizeof whole, "%s/%s", escaped, pattern) >= (int)sizeof whole ||
        glob(whole, 0, NULL, &matches) != 0)
        return false;
    bool is_taken = false;
    for (size_t match = matches.gl_pathc; match > 0 && !is_taken; match--)
        is_taken = take(context, matches.gl_pathv[match - 1]);
    globfree(&matches);
    return is_taken;
}

bool gx_path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool gx_path_resolve(const char *path, char out[GX_PATH_SIZE]) {
    return realpath(path, out) != NULL;
}

void gx_file_touch(const char *path) {
    (void)utimensat(AT_FDCWD, path, NULL, 0);
}

void gx_file_remove(const char *path) {
    (void)unlink(path);
}
