/* The files that a command reads, none of which it may write over or remove. */
#ifndef GX_CLI_SOURCES_H
#define GX_CLI_SOURCES_H

#include "base/table.h"
#include "ir/onnx/onnx.h"

/* Zeroed, it is empty. It knows a file by whatever name or link. */
typedef struct cli_sources {
    const struct cli_sources *outer; /* more of them, or NULL */
    gx_table files;
} cli_sources;

/* Anything but a regular file is passed over. */
void cli_sources_add(cli_sources *sources, gx_arena *arena, const char *path);

/* Its external data. */
void cli_sources_add_model(cli_sources *sources, gx_arena *arena, const gx_model *model);

/* Refuses a path that leads to one of them. NULL passes. */
gx_status cli_sources_protect(const cli_sources *sources, const char *path, gx_error *error);

#endif
