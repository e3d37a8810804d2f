/* Files, folders and paths. */
#ifndef GX_BASE_OS_FILES_H
#define GX_BASE_OS_FILES_H

#include "base/memory.h"

#define GX_PATH_SIZE 4096 /* with the zero byte */

typedef struct gx_mapping {
    const uint8_t *bytes; /* NULL for an empty file */
    size_t size;
} gx_mapping;

/* Reads all of a regular file into pages of its own. Errors name the path. */
gx_status gx_file_map(const char *path, gx_mapping *out, gx_error *error);
void gx_file_unmap(gx_mapping *mapping);

/* The text after the mark that Windows' editors put before UTF-8, if it has one. */
gx_mapping gx_skip_byte_order_mark(gx_mapping text);

/* Writes the pieces one after another. Readers see the old file or the whole new one. */
gx_status gx_file_write(const char *path, const gx_mapping *pieces, size_t count, gx_error *error);

/* Makes a folder and its missing parents. */
gx_status gx_folder_make(const char *path, gx_error *error);

/* The parent of `folder` if that has this name, as it is written or as it really is; else NULL. */
const char *gx_folder_parent_if_named(gx_arena *arena, const char *folder, const char *name);

/* The folder that holds `path`: "." for a bare name. */
const char *gx_path_folder(gx_arena *arena, const char *path);

/* Whether a path starts at the root or has a step up. */
bool gx_path_climbs_out(const char *path);

typedef bool gx_take_file(void *context, const char *path);

/* Offers `take` each file that matches `pattern` below `folder`, last name first, until it returns
 * true. False if it never does. Only `pattern` has wildcards. */
bool gx_find_files(const char *folder, const char *pattern, gx_take_file *take, void *context);

/* Follows links. */
bool gx_path_exists(const char *path);

/* The absolute path without links; false if there is no such file. */
bool gx_path_resolve(const char *path, char out[GX_PATH_SIZE]);

typedef struct gx_file_info {
    uint64_t size;
    int64_t modified_ns; /* its contents */
    int64_t changed_ns;  /* those or anything else */
    uint64_t device;
    uint64_t number; /* on its device */
    uint64_t links;
    uint64_t mode;
    uint64_t owner;
    bool is_regular;
} gx_file_info;

/* False if there is no such file. */
bool gx_file_stat(const char *path, gx_file_info *out);

/* Whether `path` leads to this file, by whatever link. */
bool gx_path_names(const char *path, const gx_file_info *file);

/* "cannot ACTION 'PATH': " and the text of `cause`, a value of errno. */
gx_status gx_fail_on_path(const char *action, const char *path, int cause, gx_error *error);

/* Both are for files whose loss costs nothing, so neither reports a failure. */
void gx_file_touch(const char *path);
void gx_file_remove(const char *path);

#endif
