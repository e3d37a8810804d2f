#include "cli/session.h"

#include "base/text.h"
#include "cli/npy.h"
#include "cli/progress.h"

#include <string.h>

#ifdef GX_JEMALLOC
#include <jemalloc/jemalloc.h>

static void *allocate_from_jemalloc(void *context, size_t size) {
    (void)context;
    return mallocx(size > 0 ? size : 1, MALLOCX_ALIGN(_Alignof(max_align_t)));
}

static void release_to_jemalloc(void *context, void *memory) {
    (void)context;
    if (memory)
        dallocx(memory, 0);
}

const gx_allocator *cli_allocator(void) {
    static const gx_allocator allocator = {NULL, allocate_from_jemalloc, release_to_jemalloc};
    return &allocator;
}
#else
const gx_allocator *cli_allocator(void) {
    return gx_allocator_default();
}
#endif

gx_load_options cli_load_options(const cli_options *options) {
    bool runs = !options->uses_oracle && !options->tools.target &&
                options->command != CLI_COMPILE && options->command != CLI_QUANTIZE;
    return (gx_load_options){.size = sizeof(gx_load_options),
                             .allocator = cli_allocator(),
                             .plugins = options->plugins.items,
                             .memory_limit = options->run.memory_limit,
                             .run = runs ? &options->run : NULL};
}

void cli_session_note_model(cli_session *session, const char *path, const gx_model *model) {
    const cli_words *plugins = &session->options->plugins;
    session->sources.outer = &session->options->test_files;
    if (session->options->run.kernel_file)
        cli_sources_add(&session->sources, session->arena, session->options->run.kernel_file);
    cli_sources_add(&session->sources, session->arena, path);
    cli_sources_add_model(&session->sources, session->arena, model);
    for (size_t index = 0; index < plugins->count; index++)
        cli_sources_add(&session->sources, session->arena, plugins->items[index]);
}

gx_status cli_session_load(cli_session *session, const char *path, gx_error *error) {
    gx_load_options options = cli_load_options(session->options);
    if (session->options->command != CLI_TEST) /* which counts its folders */
        cli_progress_begin("loading");
    gx_status status = gx_model_load(path, &options, &session->model, error);
    cli_progress_end();
    if (status != GX_OK)
        return status == GX_IO_ERROR ? GX_INVALID_MODEL : status;
    cli_session_note_model(session, path, session->model);
    const gx_graph *graph = session->model->graph;
    session->inputs = GX_NEW_ARRAY(session->arena, const gx_tensor *, graph->input_count);
    session->outputs = GX_NEW_ARRAY(session->arena, gx_tensor, graph->output_count);
    return GX_OK;
}

static void close_executor(cli_session *session) {
    gx_executor_close(session->executor);
    session->executor = NULL;
}

gx_status cli_session_open(cli_session *session, gx_error *error) {
    const cli_options *options = session->options;
    if (options->uses_oracle)
        return GX_OK;
    close_executor(session);
    return gx_executor_open_for_tools(session->model, &options->run, &options->tools,
                                      &session->executor, error);
}

bool cli_input_is_optional(const gx_model *model, size_t index) {
    return !model->graph->input_ports[index].is_required && !model->graph->inputs[index]->constant;
}

gx_status cli_session_bind(cli_session *session, gx_error *error) {
    static const gx_tensor nothing = {.type = GX_NONE};
    for (size_t index = 0; index < gx_model_input_count(session->model); index++) {
        const gx_port *port = gx_model_input(session->model, index);
        if (!session->inputs[index] && cli_input_is_optional(session->model, index))
            session->inputs[index] = &nothing;
        const gx_tensor *input = session->inputs[index];
        if (!input && port->is_required)
            return gx_fail(error, GX_INVALID_INPUT, "input '%s' is not given", port->name);
        if (input && session->executor)
            GX_TRY(gx_executor_set_input(session->executor, port->name, input, error));
        else if (input)
            GX_TRY(gx_port_check(port, input, error));
    }
    return GX_OK;
}

gx_status cli_session_run(cli_session *session, gx_error *error) {
    if (!session->executor)
        return gx_model_run_oracle(session->model, session->inputs, &session->options->run,
                                   session->arena, session->outputs, error);
    GX_TRY(gx_executor_run(session->executor, error));
    for (size_t index = 0; index < gx_model_output_count(session->model); index++)
        GX_TRY(gx_executor_output(session->executor, index, GX_MEMORY_HOST,
                                  &session->outputs[index], error));
    return GX_OK;
}

void cli_session_close(cli_session *session) {
    if (session->executor)
        close_executor(session);
    gx_model_free(session->model);
    session->model = NULL;
    gx_file_unmap(&session->file);
}

gx_status cli_session_read(cli_session *session, const char *path, gx_message_kind kind,
                           gx_tensor *out, const char **name, gx_error *error) {
    cli_sources_add(&session->sources, session->arena, path);
    if (gx_file_map(path, &session->file, error) != GX_OK)
        return GX_INVALID_INPUT;
    gx_status status =
        cli_npy_is_file(session->file)
            ? cli_npy_read(session->arena, session->file, out, error)
            : gx_onnx_read_value(session->arena, session->file, kind, out, name, error);
    gx_file_unmap(&session->file);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, GX_INVALID_INPUT, "%s", path);
}

static gx_status refuse_name(cli_session *session, const char *pair, gx_error *error) {
    gx_text names = {.arena = session->arena};
    for (size_t index = 0; index < gx_model_input_count(session->model); index++) {
        const gx_port *port = gx_model_input(session->model, index);
        if (!session->model->graph->inputs[index]->constant)
            gx_text_printf(&names, "%s'%s'", names.size > 0 ? ", " : "", port->name);
    }
    return gx_fail(error, GX_INVALID_INPUT, "the model has no input '%.*s'; it takes %s",
                   (int)strcspn(pair, "="), pair, names.size > 0 ? names.bytes : "none");
}

/* A name or a path may hold '=' too, so the longest name that fits counts. */
static bool find_input(const gx_model *model, const char *pair, size_t *out) {
    size_t longest = 0;
    for (size_t index = 0; index < gx_model_input_count(model); index++) {
        const char *name = gx_model_input(model, index)->name;
        size_t length = strlen(name);
        if (length > longest && strncmp(pair, name, length) == 0 && pair[length] == '=') {
            longest = length;
            *out = index;
        }
    }
    return longest > 0;
}

static gx_status read_input(cli_session *session, const char *pair, gx_error *error) {
    size_t index = 0;
    if (!find_input(session->model, pair, &index))
        return refuse_name(session, pair, error);
    const gx_port *port = gx_model_input(session->model, index);
    if (session->inputs[index])
        return gx_fail(error, GX_INVALID_INPUT, "input '%s' is given twice", port->name);
    const char *path = pair + strlen(port->name) + 1;
    bool is_optional = cli_input_is_optional(session->model, index);
    gx_tensor *tensor = GX_NEW(session->arena, gx_tensor);
    /* An optional may be given as the tensor that it holds. */
    bool is_bare = is_optional && port->type < GX_SEQUENCE &&
                   cli_session_read(session, path, GX_MESSAGE_TENSOR, tensor, NULL, NULL) == GX_OK;
    gx_message_kind kind = gx_message_kind_of(port->type, is_optional);
    if (!is_bare && cli_session_read(session, path, kind, tensor, NULL, error) != GX_OK)
        return gx_error_prefix(error, GX_INVALID_INPUT, "input '%s'", port->name);
    session->inputs[index] = tensor;
    return gx_port_check(port, tensor, error);
}

gx_status cli_session_read_inputs(cli_session *session, gx_error *error) {
    const cli_options *options = session->options;
    if (!session->model)
        GX_TRY(cli_session_load(session, options->paths.items[0], error));
    for (size_t index = 0; index < options->inputs.count; index++)
        GX_TRY(read_input(session, options->inputs.items[index], error));
    return GX_OK;
}

gx_status cli_session_prepare(cli_session *session, gx_error *error) {
    const cli_options *options = session->options;
    GX_TRY(cli_session_read_inputs(session, error));
    GX_TRY(cli_sources_protect(&session->sources, options->page_file, error));
    GX_TRY(cli_sources_protect(&session->sources, options->trace_file, error));
    return cli_generate_inputs(session, error);
}
