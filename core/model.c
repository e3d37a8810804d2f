/* The public functions on models. */
#include "backends/cpu_ref/cpu_ref.h"
#include "backends/registry.h"
#include "base/os/files.h"
#include "base/os/machine.h"
#include "base/os/threads.h"
#include "core/device/weight_cache.h"
#include "core/options.h"
#include "core/tools.h"
#include "ir/onnx/onnx.h"
#include "ir/plugins.h"

#include <stdlib.h>
#include <string.h>

/* Of a path in a message. The end of a longer one says the most. */
enum {
    LONGEST_PATH = 300
};

typedef struct loading {
    gx_load_options options;
    const gx_file *file; /* NULL for a model in memory */
    gx_mapping bytes;
    gx_model *model;
    gx_arena scratch;
} loading;

static gx_status parse(void *context, gx_error *error) {
    loading *load = context;
    gx_data_folders folders = {.folder = load->options.data_folder};
    char real_path[GX_PATH_SIZE];
    load->model->weight_caches = gx_weight_caches_new(&load->model->allocator);
    if (!load->model->weight_caches)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    GX_TRY(gx_plugins_load(load->model, load->options.plugins, error));
    if (load->file && !folders.folder)
        folders.folder = gx_path_folder(&load->scratch, load->file->path);
    if (load->file && gx_path_resolve(load->file->path, real_path))
        folders.link_folder = gx_path_folder(&load->scratch, real_path);
    GX_TRY(gx_onnx_load(load->model, load->file, load->bytes, folders, &load->options,
                        &load->scratch, error));
    load->model->seed = load->options.seed;
    load->model->draw_counts =
        GX_NEW_ARRAY(&load->model->arena, _Atomic uint64_t, load->model->node_count);
    return GX_OK;
}

static void *start_device(void *context) {
    const gx_options *run = context;
    gx_registry_first(run->backends)->start(&(gx_device_options){.cuda_device = run->cuda_device});
    return NULL;
}

/* A GPU's driver takes about as long to start as a model of 500 MB to load. */
static gx_status parse_beside_start(loading *load, gx_error *error) {
    gx_options run;
    GX_TRY(gx_options_copy(&run, sizeof run, load->options.run, error));
    const gx_backend *first = load->options.run ? gx_registry_first(run.backends) : NULL;
    gx_thread thread;
    bool has_thread = first && first->start && gx_thread_start(&thread, start_device, &run);
    gx_status status = gx_arena_guard_both(&load->model->arena, &load->scratch, parse, load, error);
    if (has_thread)
        gx_thread_join(thread);
    return status;
}

static gx_status load_model(const gx_file *file, gx_mapping bytes, const gx_load_options *options,
                            gx_model **out, gx_error *error) {
    loading load = {.file = file, .bytes = bytes};
    GX_TRY(gx_load_options_read(options, &load.options, error));
    load.model = gx_allocate(load.options.allocator, 1, sizeof *load.model);
    if (!load.model)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    load.model->allocator = *load.options.allocator;
    gx_meter *meter = &load.model->meter;
    const gx_allocator *metered =
        gx_meter_init(meter, &load.model->allocator, load.options.memory_limit);
    gx_arena_init(&load.model->arena, metered);
    gx_arena_init(&load.scratch, metered);
    gx_status status = parse_beside_start(&load, error);
    gx_arena_free(&load.scratch);
    status = gx_meter_explain(meter, status, error);
    if (status == GX_OK)
        *out = load.model;
    else
        gx_model_free(load.model);
    return status;
}

gx_status gx_model_load(const char *path, const gx_load_options *options, gx_model **out,
                        gx_error *error) {
    if (out)
        *out = NULL;
    if (!path || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_model_load: `path` or `out` is NULL");
    gx_file file;
    GX_TRY(gx_file_open(path, &file, error));
    gx_status status = load_model(&file, (gx_mapping){0}, options, out, error);
    gx_file_close(&file);
    if (status == GX_OK)
        return GX_OK;
    size_t length = strlen(path);
    if (length > LONGEST_PATH)
        return gx_error_prefix(error, status, "...%s", path + length - LONGEST_PATH);
    return gx_error_prefix(error, status, "%s", path);
}

gx_status gx_model_load_memory(const void *bytes, size_t size, const gx_load_options *options,
                               gx_model **out, gx_error *error) {
    if (out)
        *out = NULL;
    if ((!bytes && size > 0) || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "gx_model_load_memory: `bytes` or `out` is NULL");
    return load_model(NULL, (gx_mapping){bytes, size}, options, out, error);
}

void gx_model_free(gx_model *model) {
    if (!model)
        return;
    gx_external_close(&model->external);
    gx_plugins_unload(model);
    gx_weight_caches_free(model->weight_caches);
    gx_arena_free(&model->arena);
    gx_allocator allocator = model->allocator;
    gx_release(&allocator, model);
}

const gx_metadata *gx_model_metadata(const gx_model *model) {
    return model ? &model->metadata : NULL;
}

const char *gx_model_data_file(const gx_model *model, size_t index) {
    return model && index < model->external.count ? model->external.items[index]->file.path : NULL;
}

size_t gx_model_input_count(const gx_model *model) {
    return model ? model->graph->input_count : 0;
}

const gx_port *gx_model_input(const gx_model *model, size_t index) {
    return index < gx_model_input_count(model) ? &model->graph->input_ports[index] : NULL;
}

size_t gx_model_output_count(const gx_model *model) {
    return model ? model->graph->output_count : 0;
}

const gx_port *gx_model_output(const gx_model *model, size_t index) {
    return index < gx_model_output_count(model) ? &model->graph->output_ports[index] : NULL;
}

gx_status gx_model_run_oracle(const gx_model *model, const gx_tensor *const *inputs,
                              const gx_options *options, gx_arena *arena, gx_tensor *outputs,
                              gx_error *error) {
    gx_ref_run run = {.model = model,
                      .inputs = inputs,
                      .outputs = outputs,
                      .arena = arena,
                      .threads = options->threads > 0 ? options->threads : gx_cpu_count(),
                      .memory_limit = options->memory_limit,
                      .time_limit_ms = options->time_limit_ms,
                      .should_stop = options->should_stop,
                      .stop_context = options->stop_context};
    return gx_ref_run_model(&run, error);
}
