/* What the library needs from the operating system. */
#ifndef GX_BASE_SYSTEM_H
#define GX_BASE_SYSTEM_H

#include "base/memory.h"

typedef struct gx_mapping {
    const uint8_t *bytes; /* NULL for an empty file */
    size_t size;
    bool is_file; /* made by gx_file_map() */
} gx_mapping;

/* Maps a regular file for reading. Errors name the path. */
gx_status gx_file_map(const char *path, gx_mapping *out, gx_error *error);
void gx_file_unmap(gx_mapping *mapping);

/* The text after the mark that Windows' editors put before UTF-8, if it has one. */
gx_mapping gx_skip_byte_order_mark(gx_mapping text);

/* Lets go of the pages of a mapped file that have been read so far. They return when needed. */
void gx_file_release_pages(gx_mapping mapping);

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

/* The same among the Python packages that this library or program was installed beside. */
bool gx_find_in_wheels(const char *pattern, gx_take_file *take, void *context);

/* Milliseconds on a clock that never goes back. */
double gx_now_ms(void);

/* The CPUs that this process may use, by its affinity and its control groups. */
size_t gx_cpu_count(void);

/* The CPUs' worth of time that the groups listed in the file `membership` allow, or infinity. */
double gx_cpu_quota(const char *membership, const char *mount);

/* For large memory that will all be used: it is then quicker to touch first, and to stream. */
void gx_ask_for_huge_pages(void *start, size_t size);

/* Gets the pages of memory that is about to be written at once, not by a fault for each. */
void gx_prepare_pages(void *start, size_t size);

/* Calls `work` for each index below `count`, on up to `threads` threads, the caller's among them.
 * It cannot fail: without more threads the caller does it all. */
void gx_parallel_for(size_t count, size_t threads, void (*work)(void *context, size_t index),
                     void *context);

#endif
