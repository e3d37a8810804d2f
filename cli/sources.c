#include "cli/sources.h"

typedef struct identity {
    uint64_t device;
    uint64_t number;
} identity;

static bool identify(const char *path, identity *out) {
    gx_file_info info;
    if (!path || !gx_file_stat(path, &info) || !info.is_regular)
        return false;
    *out = (identity){info.device, info.number};
    return true;
}

void cli_sources_add(cli_sources *sources, gx_arena *arena, const char *path) {
    identity key;
    if (identify(path, &key))
        gx_table_put(&sources->files, arena, &key, sizeof key, gx_arena_printf(arena, "%s", path));
}

void cli_sources_add_model(cli_sources *sources, gx_arena *arena, const gx_model *model) {
    for (size_t index = 0; index < model->external.count; index++)
        cli_sources_add(sources, arena, model->external.items[index]->file.path);
}

gx_status cli_sources_protect(const cli_sources *sources, const char *path, gx_error *error) {
    identity key;
    if (!identify(path, &key))
        return GX_OK;
    for (; sources; sources = sources->outer) {
        const char *source = gx_table_get(&sources->files, &key, sizeof key);
        if (source)
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "the output '%.400s' would replace '%.400s', which this command reads; "
                           "write elsewhere",
                           path, source);
    }
    return GX_OK;
}
