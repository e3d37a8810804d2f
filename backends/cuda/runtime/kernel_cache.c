#include "backends/cuda/runtime/kernel_cache.h"

#include "base/os/environment.h"
#include "base/os/files.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUFFIX ".kernel"
#define KEY_DIGITS 32

/* An entry is a checksum of its key and code, and then the code. */
static gx_hash checksum_of(gx_hash key, const void *bytes, size_t size) {
    return gx_hash_bytes(key, bytes, size);
}

void gx_cuda_cache_open(gx_cuda_cache *cache, const char *folder) {
    const char *below = "";
    if (!folder)
        folder = gx_env_or_empty("GX_CACHE_DIR");
    if (!folder) {
        const char *user_cache = gx_env("XDG_CACHE_HOME");
        folder = user_cache ? user_cache : gx_env("HOME");
        below = user_cache ? "/graphexec" : "/.cache/graphexec";
    }
    int length = folder ? snprintf(cache->folder, sizeof cache->folder, "%s%s", folder, below) : 0;
    if (length <= 0 || (size_t)length >= sizeof cache->folder)
        cache->folder[0] = '\0';
}

static bool entry_path(const gx_cuda_cache *cache, gx_hash key, char path[GX_PATH_SIZE]) {
    return cache->folder[0] && snprintf(path, GX_PATH_SIZE, "%s/%016" PRIx64 "%016" PRIx64 SUFFIX,
                                        cache->folder, key.high, key.low) < GX_PATH_SIZE;
}

bool gx_cuda_cache_has(const gx_cuda_cache *cache, gx_hash key) {
    char path[GX_PATH_SIZE];
    return entry_path(cache, key, path) && gx_path_exists(path);
}

static bool unpack_entry(const gx_mapping *entry, const gx_allocator *allocator, gx_hash key,
                         gx_cubin *out) {
    gx_hash checksum;
    if (entry->size <= sizeof checksum)
        return false;
    memcpy(&checksum, entry->bytes, sizeof checksum);
    const uint8_t *code = entry->bytes + sizeof checksum;
    size_t size = entry->size - sizeof checksum;
    if (!gx_hash_equal(checksum, checksum_of(key, code, size)))
        return false;
    *out = (gx_cubin){gx_allocate(allocator, size, 1), size};
    if (out->bytes)
        memcpy(out->bytes, code, size);
    return out->bytes != NULL;
}

bool gx_cuda_cache_read(const gx_cuda_cache *cache, const gx_allocator *allocator, gx_hash key,
                        gx_cubin *out) {
    char path[GX_PATH_SIZE];
    gx_mapping entry;
    if (!entry_path(cache, key, path) || gx_file_map(path, &entry, NULL) != GX_OK)
        return false;
    bool is_sound = unpack_entry(&entry, allocator, key, out);
    gx_file_unmap(&entry);
    if (is_sound)
        gx_file_touch(path); /* it is now the last to be trimmed */
    return is_sound;
}

void gx_cuda_cache_write(const gx_cuda_cache *cache, gx_hash key, const gx_cubin *cubin) {
    char path[GX_PATH_SIZE];
    if (!entry_path(cache, key, path) || gx_folder_make(cache->folder, NULL) != GX_OK)
        return;
    gx_hash checksum = checksum_of(key, cubin->bytes, cubin->size);
    const gx_mapping pieces[] = {{(const uint8_t *)&checksum, sizeof checksum},
                                 {(const uint8_t *)cubin->bytes, cubin->size}};
    (void)gx_file_write(path, pieces, GX_COUNT(pieces), NULL);
}

/* ---- Trimming ---- */

typedef struct listed_entry {
    char name[KEY_DIGITS + sizeof SUFFIX];
    gx_file_info info;
} listed_entry;

typedef struct listing {
    const char *folder;
    const gx_allocator *allocator;
    listed_entry *entries; /* not in an arena, which would jump out of the search */
    size_t count;
    size_t capacity;
    uint64_t bytes;
} listing;

/* The folder may be the user's, with other files in it. */
static bool is_entry_name(const char *name) {
    return strspn(name, "0123456789abcdef") == KEY_DIGITS && strcmp(name + KEY_DIGITS, SUFFIX) == 0;
}

static bool grow(listing *list) {
    list->capacity = list->capacity * 2 + 256;
    listed_entry *entries = gx_allocate(list->allocator, list->capacity, sizeof *entries);
    if (!entries)
        return false;
    if (list->count > 0)
        memcpy(entries, list->entries, list->count * sizeof *entries);
    gx_release(list->allocator, list->entries);
    list->entries = entries;
    return true;
}

/* True, which ends the search, when memory runs out. */
static bool list_entry(void *context, const char *path) {
    listing *list = context;
    const char *name = strrchr(path, '/') + 1;
    listed_entry entry;
    if (!is_entry_name(name) || !gx_file_stat(path, &entry.info))
        return false;
    if (list->count == list->capacity && !grow(list))
        return true;
    memcpy(entry.name, name, sizeof entry.name);
    list->entries[list->count++] = entry;
    list->bytes += entry.info.size;
    return false;
}

static int compare_by_use(const void *left, const void *right) {
    int64_t left_used = ((const listed_entry *)left)->info.modified_ns;
    int64_t right_used = ((const listed_entry *)right)->info.modified_ns;
    return (left_used > right_used) - (left_used < right_used);
}

static void remove_oldest(listing *list, uint64_t kept_bytes) {
    qsort(list->entries, list->count, sizeof *list->entries, compare_by_use);
    for (size_t i = 0; i < list->count && list->bytes > kept_bytes; i++) {
        char path[GX_PATH_SIZE];
        if (snprintf(path, sizeof path, "%s/%s", list->folder, list->entries[i].name) <
            (int)sizeof path)
            gx_file_remove(path);
        list->bytes -= list->entries[i].info.size;
    }
}

void gx_cuda_cache_trim(const gx_cuda_cache *cache, const gx_allocator *allocator, uint64_t limit) {
    listing list = {cache->folder, allocator};
    if (cache->folder[0] && !gx_find_files(cache->folder, "*" SUFFIX, list_entry, &list) &&
        list.bytes > limit)
        remove_oldest(&list, limit / 4 * 3);
    gx_release(allocator, list.entries);
}
