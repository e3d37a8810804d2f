/* Writing a run's outputs to a folder, which then holds no outputs of another run. */
#include "cli/folder.h"
#include "cli/npy.h"
#include "cli/session.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

static const char *name_of(const cli_session *session, size_t index) {
    bool is_npy = cli_npy_can_write(session->outputs[index].type);
    return gx_arena_printf(session->arena, "output_%zu.%s", index, is_npy ? "npy" : "pb");
}

static const char *path_of(const cli_session *session, const char *folder, const char *name) {
    return gx_arena_printf(session->arena, "%s/%s", folder, name);
}

/* In a test's data set, the .pb files are what the test expects. */
static bool is_data_set(const cli_session *session, const char *folder) {
    char real_path[GX_PATH_SIZE];
    return gx_path_exists(path_of(session, folder, "input_0.pb")) ||
           (gx_path_resolve(folder, real_path) &&
            fnmatch("*/test_data_set_+([0-9])", real_path, FNM_EXTMATCH) == 0 &&
            gx_path_exists(path_of(session, folder, "../model.onnx")));
}

static gx_status find_stale(const cli_session *session, const char *folder, const gx_table *fresh,
                            cli_words *stale, gx_error *error) {
    const char *pattern = is_data_set(session, folder) ? "output_@(0|[1-9]*([0-9])).npy"
                                                       : "output_@(0|[1-9]*([0-9])).@(npy|pb)";
    cli_words names = {0};
    GX_TRY(cli_folder_list(session->arena, folder, &names, error));
    for (size_t index = 0; index < names.count; index++) {
        const char *name = names.items[index];
        if (fnmatch(pattern, name, FNM_EXTMATCH) == 0 && !gx_table_get(fresh, name, strlen(name)))
            GX_PUSH(session->arena, *stale, path_of(session, folder, name));
    }
    return GX_OK;
}

static gx_status write_output(const cli_session *session, const char *folder, size_t index,
                              gx_error *error) {
    const gx_port *port = gx_model_output(session->model, index);
    const gx_tensor *output = &session->outputs[index];
    const char *path = path_of(session, folder, name_of(session, index));
    if (cli_npy_can_write(output->type))
        return cli_npy_write(session->arena, path, output, error);
    return gx_onnx_write_value(session->arena, path, port->name, output, !port->is_required, error);
}

gx_status cli_session_write_outputs(const cli_session *session, const char *folder,
                                    gx_error *error) {
    size_t count = gx_model_output_count(session->model);
    gx_table fresh = {0};
    cli_words stale = {0};
    GX_TRY(gx_folder_make(folder, error));
    for (size_t index = 0; index < count; index++) {
        const char *name = name_of(session, index);
        gx_table_put(&fresh, session->arena, name, strlen(name), (void *)name);
        GX_TRY(cli_sources_protect(&session->sources, path_of(session, folder, name), error));
    }
    GX_TRY(find_stale(session, folder, &fresh, &stale, error));
    for (size_t index = 0; index < stale.count; index++)
        GX_TRY(cli_sources_protect(&session->sources, stale.items[index], error));
    for (size_t index = 0; index < count; index++)
        GX_TRY(write_output(session, folder, index, error));
    for (size_t index = 0; index < stale.count; index++) {
        if (remove(stale.items[index]) != 0)
            return gx_fail_on_path("remove the earlier output", stale.items[index], errno, error);
        (void)fprintf(stderr, "gx: removed %s, an output of an earlier run\n", stale.items[index]);
    }
    return GX_OK;
}
