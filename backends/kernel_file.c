/* The file is a header, the targets in a field each, and then each kernel's record and code. */
#include "backends/kernel_file.h"

#include "base/os/reading.h"

#include <stdio.h>
#include <string.h>

enum {
    FORMAT = 1,
    TARGET_BYTES = 32
};

static const char magic[] = {'G', 'X', 'K', 'E', 'R', 'N', 'E', 'L'};

typedef struct file_header {
    char magic[sizeof magic];
    uint32_t format;
    uint32_t target_count;
    gx_hash checksum; /* of the count and of all that follows */
} file_header;

static gx_hash checksum_of(const file_header *header, gx_mapping body) {
    return gx_hash_bytes(gx_hash_integer((gx_hash){0}, header->target_count), body.bytes,
                         body.size);
}

void gx_kernel_file_init(gx_kernel_file *file, const gx_allocator *allocator) {
    *file = (gx_kernel_file){0};
    gx_arena_init(&file->arena, allocator);
}

void gx_kernel_file_free(gx_kernel_file *file) {
    gx_arena_free(&file->arena);
    gx_file_unmap(&file->contents);
}

const gx_kernel_code *gx_kernel_file_find(const gx_kernel_file *file, gx_hash key) {
    return gx_table_get(&file->by_key, &key, sizeof key);
}

static void list_code(gx_kernel_file *file, gx_kernel_code code) {
    gx_kernel_code *kept = gx_arena_copy(&file->arena, &code, 1, sizeof code);
    GX_PUSH(&file->arena, file->codes, kept);
    gx_table_put(&file->by_key, &file->arena, &code.record.key, sizeof code.record.key, kept);
}

/* ---- Reading ---- */

/* Takes bytes off the front; NULL if there are too few. */
static const uint8_t *take(gx_mapping *rest, uint64_t size) {
    const uint8_t *start = rest->bytes;
    if (size > rest->size)
        return NULL;
    *rest = (gx_mapping){start + size, rest->size - (size_t)size};
    return start;
}

static bool parse_body(gx_kernel_file *file, const file_header *header, gx_mapping rest) {
    for (size_t index = 0; index < header->target_count; index++) {
        const char *target = (const char *)take(&rest, TARGET_BYTES);
        if (!target || target[TARGET_BYTES - 1] != '\0')
            return false;
        GX_PUSH(&file->arena, file->targets, target);
    }
    while (rest.size > 0) {
        gx_kernel_code code = {0};
        const uint8_t *record = take(&rest, sizeof code.record);
        if (record)
            memcpy(&code.record, record, sizeof code.record);
        code.bytes = take(&rest, code.record.size);
        if (!record || !code.bytes)
            return false;
        list_code(file, code);
    }
    return true;
}

static gx_status parse(void *context, gx_error *error) {
    gx_kernel_file *file = context;
    gx_mapping rest = file->contents;
    file_header header = {0};
    if (rest.size >= sizeof header)
        memcpy(&header, take(&rest, sizeof header), sizeof header);
    if (memcmp(header.magic, magic, sizeof magic) != 0)
        return gx_fail(error, GX_IO_ERROR, "it is damaged, or is not a kernel file");
    if (header.format != FORMAT)
        return gx_fail(error, GX_IO_ERROR, "another release of graphexec wrote it");
    if (!gx_hash_equal(header.checksum, checksum_of(&header, rest)) ||
        !parse_body(file, &header, rest))
        return gx_fail(error, GX_IO_ERROR, "it is damaged");
    return GX_OK;
}

gx_status gx_kernel_file_read(gx_kernel_file *file, const char *path, gx_error *error) {
    GX_TRY(gx_file_map(path, &file->contents, error));
    gx_status status = gx_arena_guard(&file->arena, parse, file, error);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "cannot use '%.300s'", path);
}

/* ---- Adding ---- */

typedef struct addition {
    gx_kernel_file *file;
    gx_kernel_code code;
    const char *target;
} addition;

static gx_status add(void *context, gx_error *error) {
    (void)error;
    addition *added = context;
    gx_arena *arena = &added->file->arena;
    if (added->target) {
        GX_PUSH(arena, added->file->targets, gx_arena_printf(arena, "%s", added->target));
        return GX_OK;
    }
    added->code.bytes = gx_arena_copy(arena, added->code.bytes, (size_t)added->code.record.size, 1);
    list_code(added->file, added->code);
    return GX_OK;
}

gx_status gx_kernel_file_add(gx_kernel_file *file, gx_kernel_code code, gx_error *error) {
    if (gx_kernel_file_find(file, code.record.key))
        return GX_OK;
    return gx_arena_guard(&file->arena, add, &(addition){file, code}, error);
}

gx_status gx_kernel_file_add_target(gx_kernel_file *file, const char *target, gx_error *error) {
    for (size_t index = 0; index < file->targets.count; index++)
        if (strcmp(file->targets.items[index], target) == 0)
            return GX_OK;
    return gx_arena_guard(&file->arena, add, &(addition){file, .target = target}, error);
}

/* ---- Writing ---- */

gx_status gx_kernel_file_check_place(const char *path, gx_error *error) {
    if (!gx_path_exists(path))
        return GX_OK;
    char start[sizeof magic] = {0};
    gx_file file;
    GX_TRY(gx_file_open(path, &file, error));
    (void)gx_file_read(&file, 0, sizeof start, start, NULL);
    gx_file_close(&file);
    if (file.info.size == 0 || memcmp(start, magic, sizeof magic) == 0)
        return GX_OK;
    return gx_fail(
        error, GX_INVALID_ARGUMENT,
        "'%.300s' is not a kernel file, so it is not replaced: remove it, or name another", path);
}

typedef struct writing {
    gx_kernel_file *file;
    const char *path;
    uint64_t bytes;
} writing;

static gx_status write_all(void *context, gx_error *error) {
    writing *work = context;
    gx_kernel_file *file = work->file;
    size_t size = file->targets.count * TARGET_BYTES;
    for (size_t index = 0; index < file->codes.count; index++)
        size += sizeof(gx_kernel_record) + (size_t)file->codes.items[index]->record.size;
    uint8_t *body = gx_arena_alloc(&file->arena, size, 1);
    uint8_t *next = body;
    for (size_t index = 0; index < file->targets.count; index++, next += TARGET_BYTES)
        (void)snprintf((char *)next, TARGET_BYTES, "%s", file->targets.items[index]);
    for (size_t index = 0; index < file->codes.count; index++) {
        const gx_kernel_code *code = file->codes.items[index];
        memcpy(next, &code->record, sizeof code->record);
        memcpy(next + sizeof code->record, code->bytes, (size_t)code->record.size);
        next += sizeof code->record + code->record.size;
    }
    file_header header = {.format = FORMAT, .target_count = (uint32_t)file->targets.count};
    memcpy(header.magic, magic, sizeof magic);
    const gx_mapping pieces[] = {{(const uint8_t *)&header, sizeof header}, {body, size}};
    header.checksum = checksum_of(&header, pieces[1]);
    work->bytes = sizeof header + size;
    return gx_file_write(work->path, pieces, GX_COUNT(pieces), error);
}

gx_status gx_kernel_file_write(gx_kernel_file *file, const char *path, uint64_t *bytes,
                               gx_error *error) {
    writing work = {file, path};
    gx_status status = gx_arena_guard(&file->arena, write_all, &work, error);
    *bytes = work.bytes;
    return status;
}
