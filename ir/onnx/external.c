/* Weights that a model keeps in other files. */
#include "base/os/files.h"
#include "ir/onnx/tensors.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *find_entry(const GxOnnx__Tensor *message, const char *key) {
    for (size_t index = 0; index < message->n_external_data; index++)
        if (strcmp(gx_wire_text(message->external_data[index]->key), key) == 0)
            return message->external_data[index]->value;
    return NULL;
}

/* Leaves `*out` as it is where the entry is absent. */
static gx_status read_number(const GxOnnx__Tensor *message, const char *key, uint64_t *out,
                             gx_error *error) {
    const char *text = find_entry(message, key);
    if (!text)
        return GX_OK;
    char *end = NULL;
    *out = strtoull(text, &end, 10); /* an overflow gives a size that no file has */
    if (!isdigit((unsigned char)text[0]) || *end != '\0')
        return gx_fail(error, GX_INVALID_MODEL, "the %s of its external data, '%.80s', is no size",
                       key, text);
    return GX_OK;
}

static bool lies_in(const char *real_path, const char *folder) {
    char real_folder[GX_PATH_SIZE];
    if (!folder || !gx_path_resolve(folder, real_folder))
        return false;
    size_t length = strlen(real_folder);
    return strncmp(real_path, real_folder, length) == 0 &&
           (real_path[length] == '/' || length == 1);
}

/* Download caches link a model and its data into one store, so a link may lead to the folder that
 * really holds the model. A file that does not exist is left for opening to report. */
static bool links_out(const char *path, gx_data_folders folders) {
    char real_path[GX_PATH_SIZE];
    return gx_path_resolve(path, real_path) && !lies_in(real_path, folders.folder) &&
           !lies_in(real_path, folders.link_folder);
}

static gx_status open_location(gx_tensor_reader *reader, const char *location,
                               const gx_data_file **out) {
    *out = gx_table_get(&reader->files, location, strlen(location));
    if (*out)
        return GX_OK;
    if (!reader->folders.folder)
        return gx_fail(reader->error, GX_INVALID_ARGUMENT,
                       "its data is in the file '%.300s', and no data folder is given", location);
    const char *path = gx_arena_printf(reader->scratch, "%s/%s", reader->folders.folder, location);
    if (gx_path_climbs_out(location) || links_out(path, reader->folders))
        return gx_fail(reader->error, GX_INVALID_MODEL,
                       "its external data '%.300s' lies outside the model's folder", location);
    GX_TRY(gx_external_open(reader->external, reader->arena, path, out, reader->error));
    gx_table_put(&reader->files, reader->scratch, location, strlen(location), (void *)*out);
    return GX_OK;
}

gx_status gx_external_data_find(gx_tensor_reader *reader, const GxOnnx__Tensor *message,
                                size_t size, const gx_data_file **file, uint64_t *offset) {
    const char *location = gx_wire_text(find_entry(message, "location"));
    if (!*location)
        return gx_fail(reader->error, GX_INVALID_MODEL, "its external data has no location");
    uint64_t length = 0;
    *offset = 0;
    GX_TRY(read_number(message, "offset", offset, reader->error));
    GX_TRY(read_number(message, "length", &length, reader->error));
    if (length != 0 && length != size)
        return gx_fail(reader->error, GX_INVALID_MODEL,
                       "it takes %zu bytes, but its external data has %" PRIu64, size, length);
    GX_TRY(open_location(reader, location, file));
    uint64_t file_size = (*file)->file.info.size;
    if (size > 0 && (*offset > file_size || size > file_size - *offset))
        return gx_fail(reader->error, GX_INVALID_MODEL,
                       "'%.300s' is truncated or a Git LFS pointer: it has %" PRIu64
                       " bytes, and %zu are needed at offset %" PRIu64,
                       location, file_size, size, *offset);
    return GX_OK;
}
