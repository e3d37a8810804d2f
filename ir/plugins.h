/* A model's plug-ins: loading them, and showing them nodes. The arenas here are guarded. */
#ifndef GX_IR_PLUGINS_H
#define GX_IR_PLUGINS_H

#include "ir/op.h"

#include <graphexec_plugin.h>

typedef struct gx_loaded_plugin {
    void *library;
    const gx_plugin *plugin;
} gx_loaded_plugin;

typedef struct gx_plugins {
    gx_op custom_op; /* the row of each node that only a plug-in can know; it must come first */
    size_t count;
    gx_loaded_plugin *items;
} gx_plugins;

/* Sets the model's plug-ins, unless `paths` is NULL or empty. Unload them after a failure too. */
gx_status gx_plugins_load(gx_model *model, const char *const *paths, gx_error *error);
void gx_plugins_unload(gx_model *model);

static inline const gx_plugins *gx_plugins_of_custom_node(const gx_node *node) {
    return (const gx_plugins *)node->op;
}

/* What became of offering a node to each plug-in in turn. */
typedef struct gx_plugin_choice {
    const gx_plugin *plugin; /* NULL if none takes it */
    size_t decline_count;
    const gx_decline *declines;
} gx_plugin_choice;

/* It is GX_UNSUPPORTED, with all the reasons, if none takes a custom node. The caller blames it. */
gx_status gx_plugins_offer(const gx_plugins *plugins, const gx_node *node,
                           const gx_dtype *input_types, gx_arena *arena, gx_plugin_choice *out,
                           gx_error *error);

const gx_dtype *gx_plugin_input_types(const gx_node *node, const gx_tensor *const *inputs,
                                      gx_arena *arena);

/* Outputs that are zeroed are made in `arena`; others must keep their type and shape. The caller
 * blames the node. */
gx_status gx_plugin_run(const gx_plugin *plugin, const gx_node *node,
                        const gx_tensor *const *inputs, gx_tensor *outputs, size_t threads,
                        gx_arena *arena, gx_error *error);

#endif
