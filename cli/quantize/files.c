/* A model's files: those that it is read from, and those that gx quantize writes. */
#include "cli/folder.h"
#include "cli/quantize/quantize.h"

#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    LOCATION_EXTERNAL = 1,
    LARGEST_MESSAGE = 2000000000,
    LEAST_EXTERNAL_BYTES = 1024, /* runtimes want shapes and the like in the model's own file */
    DATA_ALIGNMENT = 4096,
    OPEN_FOLDERS = 8
};

static gx_status fail_on(const char *action, const char *path, gx_error *error) {
    return gx_fail(error, GX_IO_ERROR, "cannot %s '%.800s': %s", action, path, strerror(errno));
}

/* ---- Reading ---- */

static bool is_read(const cli_files *files, const char *path) {
    struct stat own;
    struct stat other;
    for (size_t i = 0; i < files->read.count && stat(path, &own) == 0; i++)
        if (stat(files->read.items[i], &other) == 0 && own.st_dev == other.st_dev &&
            own.st_ino == other.st_ino)
            return true;
    return false;
}

static void note_read(gx_arena *arena, cli_files *files, const char *path) {
    struct stat about;
    if (stat(path, &about) != 0)
        return;
    GX_PUSH(arena, files->read, path);
    files->read_bytes += (uint64_t)about.st_size;
}

static gx_status take_in(cli_quantizing *work, cli_files *files, GxOnnx__Tensor *message) {
    size_t mapped = work->reader.files.count;
    gx_tensor tensor;
    GX_TRY(gx_weight_decode(&work->reader, message, &tensor));
    for (size_t i = 0; i < message->n_external_data && work->reader.files.count > mapped; i++) {
        const GxOnnx__Entry *entry = message->external_data[i];
        if (strcmp(gx_wire_text(entry->key), "location") == 0)
            note_read(work->arena, files,
                      gx_arena_printf(work->arena, "%s/%s", work->reader.folders.folder,
                                      gx_wire_text(entry->value)));
    }
    message->has_raw_data = tensor.type != GX_STRING;
    message->raw_data = gx_raw_data_encode(work->arena, &tensor);
    message->has_data_location = false;
    message->data_location = 0;
    message->n_external_data = 0;
    return GX_OK;
}

gx_status cli_gather_tensors(cli_quantizing *work, cli_files *files, gx_error *error) {
    gx_tensor_messages tensors = {0};
    gx_wire_list_tensors(work->arena, &work->model->base, &tensors);
    note_read(work->arena, files, files->input);
    for (size_t i = 0; i < tensors.count; i++) {
        GxOnnx__Tensor *message = tensors.items[i];
        gx_status status =
            message->data_location == LOCATION_EXTERNAL ? take_in(work, files, message) : GX_OK;
        if (status != GX_OK)
            return gx_error_prefix(error, status, "tensor '%.300s'", gx_wire_text(message->name));
    }
    return GX_OK;
}

/* ---- Checking the output ---- */

static const char *data_path(gx_arena *arena, const char *model_path) {
    return gx_arena_printf(arena, "%s.data", model_path);
}

static gx_status check_file(const cli_files *files, const char *path, gx_error *error) {
    struct stat about;
    if (is_read(files, path))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "'%.800s' is part of the input; choose another name with -o", path);
    if (stat(path, &about) == 0 && !S_ISREG(about.st_mode))
        return gx_fail(error, GX_INVALID_ARGUMENT, "'%.800s' exists and is not a file", path);
    return GX_OK;
}

static bool is_vacant(gx_arena *arena, const char *path) {
    cli_words names = {0};
    return access(path, F_OK) != 0 ||
           (cli_folder_list(arena, path, &names, NULL) == GX_OK && names.count == 0);
}

gx_status cli_check_output(gx_arena *arena, const cli_files *files, gx_error *error) {
    const char *folder = gx_path_folder(arena, files->output);
    if (!files->input_folder) {
        GX_TRY(check_file(files, files->output, error));
        GX_TRY(check_file(files, data_path(arena, files->output), error));
    } else if (!is_vacant(arena, files->output)) {
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "'%.800s' exists; name a new or empty folder with -o", files->output);
    }
    GX_TRY(gx_folder_make(folder, error));
    return access(folder, W_OK) == 0 ? GX_OK : fail_on("write in", folder, error);
}

/* ---- Writing. All is first put in a draft folder beside the output, and then renamed. ---- */

typedef struct writing {
    cli_quantizing *work;
    cli_files *files;
    char *draft;
} writing;

static GxOnnx__Entry *new_entry(gx_arena *arena, const char *key, const char *value) {
    GxOnnx__Entry *entry = GX_NEW(arena, GxOnnx__Entry);
    gx_onnx__entry__init(entry);
    entry->key = (char *)key;
    entry->value = (char *)value;
    return entry;
}

static void point_outside(gx_arena *arena, GxOnnx__Tensor *message, const char *location,
                          size_t offset) {
    GxOnnx__Entry *entries[] = {
        new_entry(arena, "location", location),
        new_entry(arena, "offset", gx_arena_printf(arena, "%zu", offset)),
        new_entry(arena, "length", gx_arena_printf(arena, "%zu", message->raw_data.len))};
    message->n_external_data = GX_COUNT(entries);
    message->external_data = gx_arena_copy(arena, (void *)entries, 1, sizeof entries);
    message->has_data_location = true;
    message->data_location = LOCATION_EXTERNAL;
    message->has_raw_data = false;
}

static gx_status write_data(const writing *out, const char *path, gx_error *error) {
    static const uint8_t padding[DATA_ALIGNMENT] = {0};
    gx_arena *arena = out->work->arena;
    gx_tensor_messages tensors = {0};
    gx_wire_list_tensors(arena, &out->work->model->base, &tensors);
    GX_ARRAY(gx_mapping) pieces = {0};
    size_t size = 0;
    for (size_t i = 0; i < tensors.count; i++) {
        ProtobufCBinaryData bytes = tensors.items[i]->raw_data;
        if (!tensors.items[i]->has_raw_data || bytes.len < LEAST_EXTERNAL_BYTES)
            continue;
        size_t gap = (DATA_ALIGNMENT - size % DATA_ALIGNMENT) % DATA_ALIGNMENT;
        GX_PUSH(arena, pieces, ((gx_mapping){padding, gap}));
        GX_PUSH(arena, pieces, ((gx_mapping){bytes.data, bytes.len}));
        point_outside(arena, tensors.items[i], basename(path), size + gap);
        size += gap + bytes.len;
    }
    out->files->written_bytes += size;
    return gx_file_write(path, pieces.items, pieces.count, error);
}

/* `name` is within the draft. The data file, if there is one, is listed first. */
static gx_status write_draft(const writing *out, const char *name, const char *final_path,
                             gx_error *error) {
    gx_arena *arena = out->work->arena;
    const ProtobufCMessage *model = &out->work->model->base;
    const char *path = gx_arena_printf(arena, "%s/%s", out->draft, name);
    GX_TRY(gx_folder_make(gx_path_folder(arena, path), error));
    if (out->files->wants_data_file ||
        protobuf_c_message_get_packed_size(model) > LARGEST_MESSAGE) {
        GX_TRY(write_data(out, data_path(arena, path), error));
        GX_PUSH(arena, out->files->written, data_path(arena, final_path));
    }
    out->files->written_bytes += protobuf_c_message_get_packed_size(model);
    GX_PUSH(arena, out->files->written, final_path);
    return gx_wire_write(arena, path, model, error);
}

static gx_status write_file(void *context, gx_error *error) {
    const writing *out = context;
    gx_arena *arena = out->work->arena;
    const cli_words *written = &out->files->written;
    const char *output = out->files->output;
    GX_TRY(write_draft(out, basename(output), output, error));
    const char *drafts[2] = {0};
    for (size_t i = 0; i < written->count; i++)
        drafts[i] = gx_arena_printf(arena, "%s/%s", out->draft, basename(written->items[i]));

    /* An older model must never be seen with the new data. */
    if (written->count > 1 && unlink(output) != 0 && errno != ENOENT)
        return fail_on("replace", output, error);
    for (size_t i = 0; i < written->count; i++)
        if (rename(drafts[i], written->items[i]) != 0)
            return fail_on("write", written->items[i], error);
    return GX_OK;
}

static gx_status copy_file(const char *from, const char *to, gx_error *error) {
    gx_mapping contents = {0};
    GX_TRY(gx_file_map(from, &contents, error));
    gx_status status = gx_file_write(to, &contents, 1, error);
    gx_file_unmap(&contents);
    return status;
}

/* The configuration and the tokenizer. */
static gx_status copy_companions(const writing *out, const char *folder, gx_error *error) {
    gx_arena *arena = out->work->arena;
    cli_words names = {0};
    GX_TRY(cli_folder_list(arena, folder, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (fnmatch("*.@(json|txt|model|jinja|tiktoken)", name, FNM_EXTMATCH) == 0)
            GX_TRY(copy_file(gx_arena_printf(arena, "%s/%s", folder, name),
                             gx_arena_printf(arena, "%s/new/%s", out->draft, name), error));
    }
    return GX_OK;
}

/* Hugging Face keeps models in onnx/, below their configuration. */
static gx_status write_folder(void *context, gx_error *error) {
    const writing *out = context;
    gx_arena *arena = out->work->arena;
    const cli_files *files = out->files;
    const char *name = files->input + strlen(files->input_folder) + 1;
    if (strstr(name, ".."))
        return gx_fail(error, GX_INVALID_MODEL, "the model '%.300s' lies outside its folder", name);
    GX_TRY(write_draft(out, gx_arena_printf(arena, "new/%s", name),
                       gx_arena_printf(arena, "%s/%s", files->output, name), error));
    const char *above = gx_folder_parent_if_named(arena, files->input_folder, "onnx");
    if (above)
        GX_TRY(copy_companions(out, above, error));
    GX_TRY(copy_companions(out, files->input_folder, error));
    if (rename(gx_arena_printf(arena, "%s/new", out->draft), files->output) != 0)
        return fail_on("write", files->output, error);
    return GX_OK;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about;
    (void)kind;
    (void)place;
    return remove(path);
}

/* The weights that were not quantised, and are still in their files. */
static gx_status fetch_kept_weights(const cli_quantizing *work, gx_error *error) {
    gx_tensor_messages tensors = {0};
    gx_wire_list_tensors(work->arena, &work->model->base, &tensors);
    for (size_t i = 0; i < tensors.count; i++) {
        ProtobufCBinaryData bytes = tensors.items[i]->raw_data;
        GX_TRY(gx_external_fetch(work->reader.external, bytes.data, bytes.len, error));
    }
    return GX_OK;
}

/* An interruption waits until the draft is gone, and a limit on file sizes is only an error. */
gx_status cli_write_model(cli_quantizing *work, cli_files *files, gx_error *error) {
    GX_TRY(fetch_kept_weights(work, error));
    writing out = {work, files};
    out.draft =
        gx_arena_printf(work->arena, "%s/.gx-XXXXXX", gx_path_folder(work->arena, files->output));
    sigset_t interruptions;
    sigset_t before;
    sigemptyset(&interruptions);
    sigaddset(&interruptions, SIGINT);
    sigaddset(&interruptions, SIGTERM);
    sigaddset(&interruptions, SIGHUP);
    (void)signal(SIGXFSZ, SIG_IGN);
    sigprocmask(SIG_BLOCK, &interruptions, &before);
    gx_status status = GX_OK;
    if (mkdtemp(out.draft)) {
        status = gx_arena_guard(work->arena, files->input_folder ? write_folder : write_file, &out,
                                error);
        nftw(out.draft, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    } else {
        status = fail_on("write beside", files->output, error);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "%.300s", files->output);
}
