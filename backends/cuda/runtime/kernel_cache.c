#include "backends/cuda/runtime/kernel_cache.h"

#include "base/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUFFIX ".kernel"
#define KEY_DIGITS 32
#define NAME_SIZE (KEY_DIGITS + sizeof SUFFIX)

/* An entry is a checksum of its key and code, and then the code. */
static gx_hash checksum_of(gx_hash key, const void *bytes, size_t size) {
    return gx_hash_bytes(key, bytes, size);
}

static const char *variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

void gx_cuda_cache_open(gx_cuda_cache *cache, const char *folder) {
    const char *below = "";
    if (!folder)
        folder = secure_getenv("GX_CACHE_DIR");
    if (!folder) {
        const char *user_cache = variable("XDG_CACHE_HOME");
        folder = user_cache ? user_cache : variable("HOME");
        below = user_cache ? "/graphexec" : "/.cache/graphexec";
    }
    int length = folder ? snprintf(cache->folder, sizeof cache->folder, "%s%s", folder, below) : 0;
    if (length <= 0 || (size_t)length >= sizeof cache->folder)
        cache->folder[0] = '\0';
}

static bool entry_path(const gx_cuda_cache *cache, gx_hash key, char path[PATH_MAX]) {
    return cache->folder[0] && snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 SUFFIX,
                                        cache->folder, key.high, key.low) < PATH_MAX;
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
    char path[PATH_MAX];
    gx_mapping entry;
    if (!entry_path(cache, key, path) || gx_file_map(path, &entry, NULL) != GX_OK)
        return false;
    bool is_sound = unpack_entry(&entry, allocator, key, out);
    gx_file_unmap(&entry);
    if (is_sound)
        (void)utimensat(AT_FDCWD, path, NULL, 0); /* it is now the last to be trimmed */
    return is_sound;
}

void gx_cuda_cache_write(const gx_cuda_cache *cache, gx_hash key, const gx_cubin *cubin) {
    char path[PATH_MAX];
    if (!entry_path(cache, key, path) || gx_folder_make(cache->folder, NULL) != GX_OK)
        return;
    gx_hash checksum = checksum_of(key, cubin->bytes, cubin->size);
    const gx_mapping pieces[] = {{(const uint8_t *)&checksum, sizeof checksum},
                                 {(const uint8_t *)cubin->bytes, cubin->size}};
    (void)gx_file_write(path, pieces, GX_COUNT(pieces), NULL);
}

/* ---- Trimming ---- */

typedef struct listed_entry {
    char name[NAME_SIZE];
    uint64_t size;
    time_t used;
} listed_entry;

typedef struct listing {
    DIR *folder;
    gx_arena arena;
    GX_ARRAY(listed_entry) entries;
    uint64_t bytes;
} listing;

/* The folder may be the user's, with other files in it. */
static bool is_entry_name(const char *name) {
    return strspn(name, "0123456789abcdef") == KEY_DIGITS && strcmp(name + KEY_DIGITS, SUFFIX) == 0;
}

static gx_status list_entries(void *context, gx_error *error) {
    (void)error;
    listing *list = context;
    for (const struct dirent *file = readdir(list->folder); file; file = readdir(list->folder)) {
        struct stat about;
        if (!is_entry_name(file->d_name) ||
            fstatat(dirfd(list->folder), file->d_name, &about, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        listed_entry entry = {.size = (uint64_t)about.st_size, .used = about.st_mtime};
        memcpy(entry.name, file->d_name, NAME_SIZE);
        GX_PUSH(&list->arena, list->entries, entry);
        list->bytes += entry.size;
    }
    return GX_OK;
}

static int compare_by_use(const void *left, const void *right) {
    time_t left_used = ((const listed_entry *)left)->used;
    time_t right_used = ((const listed_entry *)right)->used;
    return (left_used > right_used) - (left_used < right_used);
}

static void remove_oldest(listing *list, uint64_t kept_bytes) {
    qsort(list->entries.items, list->entries.count, sizeof(listed_entry), compare_by_use);
    for (size_t i = 0; i < list->entries.count && list->bytes > kept_bytes; i++) {
        (void)unlinkat(dirfd(list->folder), list->entries.items[i].name, 0);
        list->bytes -= list->entries.items[i].size;
    }
}

void gx_cuda_cache_trim(const gx_cuda_cache *cache, const gx_allocator *allocator, uint64_t limit) {
    listing list = {.folder = cache->folder[0] ? opendir(cache->folder) : NULL};
    if (!list.folder)
        return;
    gx_arena_init(&list.arena, allocator);
    if (gx_arena_guard(&list.arena, list_entries, &list, NULL) == GX_OK && list.bytes > limit)
        remove_oldest(&list, limit / 4 * 3);
    gx_arena_free(&list.arena);
    closedir(list.folder);
}
