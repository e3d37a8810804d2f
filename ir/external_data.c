#include "ir/external_weights.h"

#include <string.h>

enum {
    /* Some exporters write a file for each tensor, and a process may have only 1,024 open. */
    MOST_OPEN_FILES = 64
};

gx_status gx_external_open(gx_external_data *data, gx_arena *arena, const char *path,
                           const gx_data_file **out, gx_error *error) {
    char real_path[GX_PATH_SIZE]; /* which holds when the working folder changes */
    const char *kept_path =
        gx_arena_printf(arena, "%s", gx_path_resolve(path, real_path) ? real_path : path);
    gx_data_file *made = GX_NEW(arena, gx_data_file);
    made->file.descriptor = -1;
    GX_PUSH(arena, *data, made);
    GX_TRY(gx_file_open(kept_path, &made->file, error));
    GX_TRY(gx_file_view(&made->file, &made->view, error));
    made->is_fetched = GX_NEW_ARRAY(arena, atomic_bool, made->view.size / GX_EXTERNAL_BLOCK + 1);
    if (data->count > MOST_OPEN_FILES)
        gx_file_close(&made->file);
    *out = made;
    return GX_OK;
}

void gx_external_close(gx_external_data *data) {
    for (size_t index = 0; index < data->count; index++) {
        gx_file_unmap(&data->items[index]->view);
        gx_file_close(&data->items[index]->file);
    }
}

bool gx_weight_leave_in_file(gx_arena *arena, const gx_data_file *file, uint64_t offset,
                             gx_tensor *weight) {
    (void)arena;
    weight->data = (void *)(file->view.bytes + offset);
    return true;
}

const void *gx_weight_contents(gx_arena *arena, const gx_tensor *weight) {
    (void)arena;
    return weight->data;
}

static size_t offset_in(const gx_data_file *file, const void *start) {
    return (uintptr_t)start - (uintptr_t)file->view.bytes;
}

const gx_data_file *gx_external_find(const gx_external_data *data, const void *start, size_t size) {
    for (size_t index = 0; index < data->count; index++) {
        const gx_data_file *file = data->items[index];
        size_t offset = offset_in(file, start);
        if (offset < file->view.size && size <= file->view.size - offset)
            return file;
    }
    return NULL;
}

/* The first block from `block` on that is not as `is_fetched` says, or the first past `end` bytes.
 */
static size_t end_of_run(const gx_data_file *file, size_t block, size_t end, bool is_fetched) {
    while (block * GX_EXTERNAL_BLOCK < end && file->is_fetched[block] == is_fetched)
        block++;
    return block;
}

static gx_status fetch(const gx_data_file *file, size_t offset, size_t size, gx_error *error) {
    size_t end = offset + size;
    size_t block = end_of_run(file, offset / GX_EXTERNAL_BLOCK, end, true);
    while (block * GX_EXTERNAL_BLOCK < end) {
        size_t after = end_of_run(file, block + 1, end, false);
        size_t from = block * GX_EXTERNAL_BLOCK;
        size_t to = after * GX_EXTERNAL_BLOCK < file->view.size ? after * GX_EXTERNAL_BLOCK
                                                                : file->view.size;
        GX_TRY(gx_file_fetch(&file->file, file->view, from, to - from, error));
        for (; block < after; block++)
            file->is_fetched[block] = true;
        block = end_of_run(file, block, end, true);
    }
    return GX_OK;
}

gx_status gx_external_fetch(const gx_external_data *data, const void *start, size_t size,
                            gx_error *error) {
    const gx_data_file *file = gx_external_find(data, start, size);
    return file ? fetch(file, offset_in(file, start), size, error) : GX_OK;
}

gx_status gx_external_fetch_all(const gx_external_data *data, gx_error *error) {
    for (size_t index = 0; index < data->count; index++)
        GX_TRY(fetch(data->items[index], 0, data->items[index]->view.size, error));
    return GX_OK;
}

gx_status gx_external_read(const gx_data_file *file, const void *start, size_t size, void *to,
                           gx_error *error) {
    size_t offset = offset_in(file, start);
    if (end_of_run(file, offset / GX_EXTERNAL_BLOCK, offset + size, true) * GX_EXTERNAL_BLOCK <
        offset + size)
        return gx_file_read(&file->file, offset, size, to, error);
    memcpy(to, start, size);
    return GX_OK;
}
