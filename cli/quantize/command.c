/* gx quantize */
#include "base/os/machine.h"
#include "base/os/pages.h"
#include "cli/quantize/quantize.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct command {
    cli_context *context;
    cli_quantizing work;
    cli_files files;
    gx_file input;
    gx_external_data external;
} command;

static const char *without_slashes(gx_arena *arena, const char *path) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    return gx_arena_printf(arena, "%.*s", (int)length, path);
}

/* A decoder's folder becomes a folder, unless the output is named as a model's file. */
static gx_status find_files(const cli_context *context, cli_files *out, gx_error *error) {
    const cli_options *options = &context->options;
    if (!options->output_folder || !*options->output_folder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx quantize needs -o, with the file to write");
    out->input = without_slashes(context->arena, options->paths.items[0]);
    out->output = without_slashes(context->arena, options->output_folder);
    out->wants_data_file = options->quantizing.has_external_data;
    struct stat about;
    if (stat(out->input, &about) != 0 || !S_ISDIR(about.st_mode))
        return GX_OK;
    const char *extension = strrchr(out->output, '.');
    if (!extension || strcmp(extension, ".onnx") != 0) {
        out->input_folder = out->input;
        out->wants_data_file = true;
    }
    return gx_decoder_find_model(context->arena, out->input, &out->input, error);
}

static gx_status read_model(command *run, gx_error *error) {
    gx_arena *arena = run->context->arena;
    const char *path = run->files.input;
    gx_data_folders folders = {gx_path_folder(arena, path)};
    char real_path[PATH_MAX];
    if (realpath(path, real_path))
        folders.link_folder = gx_path_folder(arena, real_path);
    run->work.reader = (gx_tensor_reader){arena, arena, &run->external, folders, .error = error};
    GX_TRY(gx_wire_read_model(&run->input, arena, arena, &run->work.model, error));
    GX_TRY(cli_gather_tensors(&run->work, &run->files, error));
    return cli_find_weights(&run->work, error);
}

/* A weight in another file is in memory only while it is encoded. */
static gx_status encode_weight(const command *run, cli_matrix *matrix, gx_error *error) {
    size_t threads = run->context->options.run.threads;
    size_t size = gx_tensor_bytes(&matrix->values);
    void *address = matrix->values.data;
    const gx_data_file *file = gx_external_find(&run->external, address, size);
    void *copy = file ? gx_pages_new(size) : NULL;
    if (file && !copy)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = file ? gx_external_read(file, address, size, copy, error) : GX_OK;
    matrix->values.data = file ? copy : address;
    if (status == GX_OK)
        status = cli_matrix_encode(run->work.arena, &run->work.format,
                                   threads ? threads : gx_cpu_count(), matrix, error);
    matrix->values.data = address;
    gx_pages_free(copy, size);
    return status;
}

static gx_status encode_weights(command *run, size_t *encoded, gx_error *error) {
    const cli_quantizing *work = &run->work;
    bool is_terminal = isatty(STDERR_FILENO);
    gx_status status = GX_OK;
    for (size_t i = 0; i < work->weights.count && status == GX_OK; i++) {
        cli_matrix *matrix = &work->weights.items[i]->matrix;
        (void)fprintf(stderr,
                      is_terminal ? "\r\033[Kquantising %zu/%zu %.50s" : "quantising %zu/%zu %s\n",
                      i + 1, work->weights.count, cli_plain(work->arena, matrix->name));
        status = encode_weight(run, matrix, error);
        *encoded += !matrix->kept_because;
    }
    if (is_terminal)
        (void)fputs("\r\033[K", stderr);
    return status;
}

/* ---- The report ---- */

static const char *reason_of(const cli_use *use) {
    return use->kept_because ? use->kept_because : use->weight->matrix.kept_because;
}

static void report_matrix(cli_context *context, const cli_matrix *matrix) {
    gx_text *json = &context->json;
    const gx_tensor *values = &matrix->values;
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", matrix->name);
    cli_json_open(json, "shape", '[');
    for (size_t axis = 0; axis < values->rank; axis++)
        cli_json_count(json, NULL, (uint64_t)values->shape[axis]);
    cli_json_close(json, ']');
    cli_json_count(json, "input_bytes", gx_tensor_bytes(values));
    cli_json_count(json, "output_bytes", cli_matrix_packed_bytes(matrix));
    cli_json_real(json, "error", matrix->error);
    cli_json_real(json, "largest_error", matrix->largest_error);
    cli_json_close(json, '}');
    if (!context->options.is_json)
        printf("%7.2f%% %9.2e %12zu %12zu  %s %s\n", 100 * matrix->error, matrix->largest_error,
               gx_tensor_bytes(values), cli_matrix_packed_bytes(matrix),
               cli_plain(context->arena, matrix->name),
               gx_shape_format(values->rank, values->shape).text);
}

static void report_kept(cli_context *context, const cli_use *use) {
    gx_text *json = &context->json;
    const char *name = use->weight->matrix.name;
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", name);
    cli_json_text(json, "op", use->node->op_type);
    cli_json_text(json, "reason", reason_of(use));
    cli_json_close(json, '}');
    if (!context->options.is_json)
        printf("kept for a %s: %s, because %s\n", use->node->op_type,
               cli_plain(context->arena, name), reason_of(use));
}

static bool has_filters(const cli_quantizing *work) {
    for (size_t i = 0; i < work->weights.count; i++)
        if (work->weights.items[i]->matrix.is_filter &&
            !work->weights.items[i]->matrix.kept_because)
            return true;
    return false;
}

static void report(const command *run, size_t encoded) {
    cli_context *context = run->context;
    const cli_quantizing *work = &run->work;
    const cli_files *files = &run->files;
    gx_text *json = &context->json;
    cli_json_text(json, "format", work->format.name);
    cli_json_count(json, "input_bytes", files->read_bytes);
    cli_json_count(json, "output_bytes", files->written_bytes);
    cli_json_open(json, "files", '[');
    for (size_t i = files->written.count; i-- > 0;)
        cli_json_text(json, NULL, files->written.items[i]);
    cli_json_close(json, ']');

    if (!context->options.is_json)
        printf("%8s %9s %12s %12s  weight\n", "error", "largest", "bytes before", "after");
    cli_json_open(json, "tensors", '[');
    for (size_t i = 0; i < work->weights.count; i++)
        if (!work->weights.items[i]->matrix.kept_because)
            report_matrix(context, &work->weights.items[i]->matrix);
    cli_json_close(json, ']');
    cli_json_open(json, "kept", '[');
    for (size_t i = 0; i < work->uses.count; i++)
        if (reason_of(work->uses.items[i]))
            report_kept(context, work->uses.items[i]);
    cli_json_close(json, ']');
    if (!context->options.is_json && has_filters(work))
        puts("convolutions' weights are int8, which makes the file smaller but no faster; for "
             "speed, calibrate the original with onnxruntime.quantization.quantize_static");
    if (!context->options.is_json)
        printf("wrote %s with %s in %s: %.2f MB, from %.2f MB (%.0f%%)\n",
               cli_plain(context->arena, files->output),
               cli_counted(context->arena, encoded, "weight", "weights"), work->format.name,
               (double)files->written_bytes / 1e6, (double)files->read_bytes / 1e6,
               100 * (double)files->written_bytes / (double)files->read_bytes);
}

static gx_status refuse_empty(const cli_quantizing *work, gx_error *error) {
    if (work->uses.count == 0)
        return gx_fail(error, GX_UNSUPPORTED,
                       "there is nothing to quantise: no MatMul, Gemm, Gather or convolution reads "
                       "constant floats");
    const cli_use *use = work->uses.items[work->uses.count - 1];
    return gx_fail(error, GX_UNSUPPORTED,
                   "there is nothing to quantise: '%.300s', for one, is kept because %s",
                   use->weight->matrix.name, reason_of(use));
}

static gx_status quantize(void *argument, gx_error *error) {
    command *run = argument;
    gx_status status = read_model(run, error);
    if (status != GX_OK)
        return gx_error_prefix(error, status, "%.300s", run->files.input);
    GX_TRY(cli_check_output(run->work.arena, &run->files, error));
    size_t encoded = 0;
    GX_TRY(encode_weights(run, &encoded, error));
    if (encoded == 0)
        return refuse_empty(&run->work, error);
    cli_rewrite_graphs(&run->work);
    GX_TRY(cli_write_model(&run->work, &run->files, error));
    report(run, encoded);
    return GX_OK;
}

gx_status cli_quantize(cli_context *context, gx_error *error) {
    const cli_quantize_options *options = &context->options.quantizing;
    command run = {context, {.arena = context->arena, .kept = &options->kept}};
    GX_TRY(cli_format_find(options->format, options->block_size, &run.work.format, error));
    GX_TRY(find_files(context, &run.files, error));
    GX_TRY(gx_file_open(run.files.input, &run.input, error));
    gx_status status = gx_arena_guard(context->arena, quantize, &run, error);
    gx_external_close(&run.external);
    gx_file_close(&run.input);
    return status;
}
