#include "cli/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_data_set(const char *name) {
    static const char prefix[] = "test_data_set_";
    return strncmp(name, prefix, sizeof prefix - 1) == 0;
}

static int compare_names(const void *left, const void *right) {
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

static const char *join(gx_arena *arena, const char *folder, const char *name) {
    size_t length = strlen(folder);
    bool has_slash = length > 0 && folder[length - 1] == '/';
    return gx_arena_printf(arena, "%s%s%s", folder, has_slash ? "" : "/", name);
}

typedef struct listing {
    gx_arena *arena;
    DIR *stream;
    cli_words *names;
} listing;

static gx_status read_names(void *context, gx_error *error) {
    (void)error;
    listing *list = context;
    for (const struct dirent *entry = readdir(list->stream); entry; entry = readdir(list->stream))
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            GX_PUSH(list->arena, *list->names, gx_arena_printf(list->arena, "%s", entry->d_name));
    if (list->names->count > 1)
        qsort((void *)list->names->items, list->names->count, sizeof(char *), compare_names);
    return GX_OK;
}

gx_status cli_folder_list(gx_arena *arena, const char *folder, cli_words *names, gx_error *error) {
    listing list = {arena, opendir(folder), names};
    if (!list.stream)
        return gx_fail(error, GX_INVALID_ARGUMENT, "cannot open the folder '%s': %s", folder,
                       strerror(errno));
    gx_status status = gx_arena_guard(arena, read_names, &list, error);
    closedir(list.stream);
    return status;
}

/* The folders that the search is inside, so that a link back to one is not followed. */
typedef struct ancestor {
    const struct ancestor *parent;
    struct stat about;
} ancestor;

static bool is_new_folder(const char *path, ancestor *self) {
    if (stat(path, &self->about) != 0 || !S_ISDIR(self->about.st_mode))
        return false;
    for (const ancestor *above = self->parent; above; above = above->parent)
        if (above->about.st_dev == self->about.st_dev && above->about.st_ino == self->about.st_ino)
            return false;
    return true;
}

/* Half a test is listed too, so that it fails rather than goes unnoticed. */
static gx_status search(gx_arena *arena, const char *folder, const ancestor *parent, cli_words *out,
                        gx_error *error) {
    ancestor self = {.parent = parent};
    if (!is_new_folder(folder, &self) && parent)
        return GX_OK;
    cli_words names = {0};
    GX_TRY(cli_folder_list(arena, folder, &names, error));
    bool is_test = false;
    for (size_t index = 0; index < names.count; index++)
        is_test |= is_data_set(names.items[index]) || strcmp(names.items[index], "model.onnx") == 0;
    if (is_test)
        GX_PUSH(arena, *out, folder);
    for (size_t index = 0; index < names.count; index++)
        if (!is_data_set(names.items[index]))
            GX_TRY(search(arena, join(arena, folder, names.items[index]), &self, out, error));
    return GX_OK;
}

gx_status cli_folders_find(gx_arena *arena, const cli_words *roots, cli_words *out,
                           gx_error *error) {
    for (size_t index = 0; index < roots->count; index++) {
        size_t before = out->count;
        GX_TRY(search(arena, roots->items[index], NULL, out, error));
        if (out->count == before)
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "'%s' holds no test: no folder has model.onnx and test_data_set_0",
                           roots->items[index]);
    }
    return GX_OK;
}

void cli_folder_note_files(gx_arena *arena, const char *folder, cli_sources *sources) {
    cli_words names = {0};
    (void)cli_folder_list(arena, folder, &names, NULL); /* running it will say why not */
    for (size_t index = 0; index < names.count; index++) {
        const char *path = join(arena, folder, names.items[index]);
        cli_words files = {0};
        cli_sources_add(sources, arena, path);
        if (is_data_set(names.items[index]))
            (void)cli_folder_list(arena, path, &files, NULL);
        for (size_t file = 0; file < files.count; file++)
            if (fnmatch("*.pb", files.items[file], 0) == 0)
                cli_sources_add(sources, arena, join(arena, path, files.items[file]));
    }
}

typedef struct trial {
    cli_session session;
    const char *folder;
    size_t number;
    bool has_fallback;
    gx_error mismatch; /* the first; later data sets still run, so that -o has them all */
} trial;

/* The files input_0.pb, input_1.pb and so on, or those of the outputs. */
static cli_words numbered_files(gx_arena *arena, const char *data_set, const char *stem) {
    cli_words paths = {0};
    for (;;) {
        const char *path = gx_arena_printf(arena, "%s/%s_%zu.pb", data_set, stem, paths.count);
        if (access(path, F_OK) != 0)
            return paths;
        GX_PUSH(arena, paths, path);
    }
}

/* A file belongs to the port whose name it holds, and else to the one at its position. */
static size_t choose_port(const gx_port *ports, size_t count, const char *name, size_t position) {
    if (strcmp(ports[position].name, name) == 0)
        return position;
    for (size_t index = 0; index < count; index++)
        if (strcmp(ports[index].name, name) == 0)
            return index;
    return position;
}

/* The positions of the inputs that files stand for: those with a default last, unless there is a
 * file for every input. */
static size_t *input_order(cli_session *session, size_t file_count) {
    const gx_graph *graph = session->model->graph;
    size_t *order = GX_NEW_ARRAY(session->arena, size_t, graph->input_count);
    size_t filled = 0;
    bool has_all = file_count == graph->input_count;
    for (size_t index = 0; index < graph->input_count; index++)
        if (has_all || !graph->inputs[index]->constant)
            order[filled++] = index;
    for (size_t index = 0; index < graph->input_count; index++)
        if (!has_all && graph->inputs[index]->constant)
            order[filled++] = index;
    return order;
}

static gx_status read_inputs(cli_session *session, const char *data_set, gx_error *error) {
    const gx_graph *graph = session->model->graph;
    cli_words paths = numbered_files(session->arena, data_set, "input");
    if (paths.count > graph->input_count)
        return gx_fail(error, GX_INVALID_INPUT, "it has %zu input files for %zu inputs",
                       paths.count, graph->input_count);
    const size_t *order = input_order(session, paths.count);
    session->inputs = GX_NEW_ARRAY(session->arena, const gx_tensor *, graph->input_count);
    for (size_t file = 0; file < paths.count; file++) {
        size_t index = order[file];
        gx_message_kind kind = gx_message_kind_of(graph->input_ports[index].type,
                                                  cli_input_is_optional(session->model, index));
        gx_tensor *tensor = GX_NEW(session->arena, gx_tensor);
        const char *name = "";
        GX_TRY(cli_session_read(session, paths.items[file], kind, tensor, &name, error));
        session->inputs[choose_port(graph->input_ports, graph->input_count, name, index)] = tensor;
    }
    return GX_OK;
}

static gx_status compare_outputs(cli_session *session, const char *data_set, gx_error *error) {
    const gx_graph *graph = session->model->graph;
    cli_words paths = numbered_files(session->arena, data_set, "output");
    if (paths.count != graph->output_count || paths.count == 0)
        return gx_fail(error, GX_INVALID_INPUT, "it has %zu output files for %zu outputs",
                       paths.count, graph->output_count);
    for (size_t file = 0; file < paths.count; file++) {
        const gx_port *port = &graph->output_ports[file];
        gx_dtype type = port->type != GX_NONE ? port->type : session->outputs[file].type;
        gx_tensor expected = {0};
        const char *name = "";
        GX_TRY(cli_session_read(session, paths.items[file],
                                gx_message_kind_of(type, !port->is_required || type == GX_NONE),
                                &expected, &name, error));
        size_t index = choose_port(graph->output_ports, graph->output_count, name, file);
        if (cli_compare(session->options, &session->outputs[index], &expected, error) != GX_OK)
            return gx_error_prefix(error, GX_FAULT, "output '%s'", graph->output_ports[index].name);
    }
    return GX_OK;
}

/* One executor serves all data sets, unless an input must go back to its default. */
static gx_status run_data_set(trial *test, const char *name, gx_error *error) {
    cli_session *session = &test->session;
    const char *data_set = join(session->arena, test->folder, name);
    const char *output_folder = session->options->output_folder;
    const gx_tensor **earlier = session->inputs;
    GX_TRY(read_inputs(session, data_set, error));
    bool needs_executor = !session->executor;
    for (size_t index = 0; index < gx_model_input_count(session->model); index++)
        needs_executor |= earlier[index] && !session->inputs[index];
    if (needs_executor)
        GX_TRY(cli_session_open(session, error));
    GX_TRY(cli_session_bind(session, error));
    GX_TRY(cli_session_run(session, error));
    if (output_folder) {
        const char *path =
            gx_arena_printf(session->arena, "%s/%zu/%s", output_folder, test->number, name);
        GX_TRY(cli_session_write_outputs(session, path, error));
    }
    if (test->mismatch.status == GX_OK &&
        compare_outputs(session, data_set, &test->mismatch) != GX_OK)
        gx_error_prefix(&test->mismatch, test->mismatch.status, "%s", name);
    if (session->executor) {
        const gx_plan *plan = NULL;
        GX_TRY(gx_executor_plan(session->executor, &plan, error));
        test->has_fallback |= plan->fallback_count > 0;
    }
    return GX_OK;
}

static gx_status run_data_sets(void *context, gx_error *error) {
    trial *test = context;
    gx_arena *arena = test->session.arena;
    cli_words names = {0};
    size_t count = 0;
    GX_TRY(cli_folder_list(arena, test->folder, &names, error));
    GX_TRY(cli_session_load(&test->session, join(arena, test->folder, "model.onnx"), error));
    for (size_t index = 0; index < names.count; index++) {
        if (!is_data_set(names.items[index]))
            continue;
        gx_status status = run_data_set(test, names.items[index], error);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "%s", names.items[index]);
        count++;
    }
    if (test->mismatch.status != GX_OK)
        return gx_fail(error, test->mismatch.status, "%s", test->mismatch.message);
    return count > 0 ? GX_OK : gx_fail(error, GX_INVALID_INPUT, "it has no test_data_set_0");
}

gx_status cli_folder_run(const cli_options *options, const char *folder, size_t number,
                         bool *has_fallback, gx_error *error) {
    gx_arena arena;
    gx_arena_init(&arena, cli_allocator());
    trial test = {
        .session = {.options = options, .arena = &arena}, .folder = folder, .number = number};
    gx_status status = gx_arena_guard(&arena, run_data_sets, &test, error);
    cli_session_close(&test.session);
    gx_arena_free(&arena);
    *has_fallback = test.has_fallback;
    return status;
}
