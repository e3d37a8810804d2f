#include "ir/plugins.h"

#include "base/os/library.h"
#include "base/text.h"
#include "ir/ops/rules.h"

#include <inttypes.h>
#include <string.h>

/* ---- Loading ---- */

static gx_status check_plugin(const gx_plugin *plugin, gx_error *error) {
    if (plugin && plugin->version != GX_PLUGIN_VERSION)
        return gx_fail(error, GX_UNSUPPORTED, "it has interface version %" PRIu32 ", not %d",
                       plugin->version, GX_PLUGIN_VERSION);
    if (!plugin || !plugin->name || !plugin->claim || !plugin->run)
        return gx_fail(error, GX_INVALID_ARGUMENT, "it lacks a name, `claim` or `run`");
    return GX_OK;
}

static gx_status load_plugin(gx_arena *arena, const char *path, gx_loaded_plugin *out,
                             gx_error *error) {
    /* The loader would look for a bare name in the system's folders. */
    const char *file = strchr(path, '/') ? path : gx_arena_printf(arena, "./%s", path);
    out->library = gx_library_open(file);
    if (!out->library)
        return gx_fail(error, GX_IO_ERROR, "%s", gx_library_error());
    gx_plugin_entry_function *entry = NULL;
    if (gx_library_import(out->library, &(gx_import){"gx_plugin_entry"}, 1, (void *)&entry))
        return gx_fail(error, GX_INVALID_ARGUMENT, "it does not export gx_plugin_entry");
    out->plugin = entry();
    return check_plugin(out->plugin, error);
}

gx_status gx_plugins_load(gx_model *model, const char *const *paths, gx_error *error) {
    size_t count = 0;
    while (paths && paths[count])
        count++;
    if (count == 0)
        return GX_OK;
    gx_plugins *plugins = GX_NEW(&model->arena, gx_plugins);
    *plugins = (gx_plugins){
        {"", 1, {0, GX_VARIADIC}, 0, gx_infer_open, NULL, GX_OP_CUSTOM | GX_OP_ANY_OUTPUT},
        count,
        GX_NEW_ARRAY(&model->arena, gx_loaded_plugin, count)};
    model->plugins = plugins;
    for (size_t index = 0; index < count; index++) {
        gx_status status = load_plugin(&model->arena, paths[index], &plugins->items[index], error);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "plug-in '%.300s'", paths[index]);
    }
    return GX_OK;
}

void gx_plugins_unload(gx_model *model) {
    for (size_t index = 0; model->plugins && index < model->plugins->count; index++)
        gx_library_close(model->plugins->items[index].library);
}

/* ---- Offering ---- */

static gx_tensor list_of(const gx_attribute *attribute, gx_dtype type, const void *items,
                         gx_arena *arena) {
    int64_t *length = GX_NEW(arena, int64_t);
    *length = (int64_t)attribute->count;
    bool is_list = attribute->is_list || attribute->count != 1;
    return (gx_tensor){type, GX_MEMORY_HOST, is_list ? 1 : 0, length, (void *)items};
}

static gx_tensor value_of(const gx_attribute *attribute, gx_arena *arena) {
    switch (attribute->kind) {
    case GX_ATTRIBUTE_INTS:
        return list_of(attribute, GX_I64, attribute->ints, arena);
    case GX_ATTRIBUTE_FLOATS:
        return list_of(attribute, GX_F32, attribute->floats, arena);
    case GX_ATTRIBUTE_STRINGS:
        return list_of(attribute, GX_STRING, attribute->strings, arena);
    case GX_ATTRIBUTE_TENSOR:
        return *attribute->tensor;
    default:
        return (gx_tensor){GX_NONE};
    }
}

static gx_plugin_node describe(const gx_node *node, const gx_dtype *input_types, gx_arena *arena) {
    const gx_plugin_attribute **attributes =
        GX_NEW_ARRAY(arena, const gx_plugin_attribute *, node->attribute_count);
    for (size_t index = 0; index < node->attribute_count; index++) {
        gx_plugin_attribute *attribute = GX_NEW(arena, gx_plugin_attribute);
        attribute->name = node->attributes[index].name;
        attribute->value = value_of(&node->attributes[index], arena);
        attributes[index] = attribute;
    }
    return (gx_plugin_node){node->name,         node->op_type,         node->domain,
                            node->opset,        node->input_count,     input_types,
                            node->output_count, node->attribute_count, attributes};
}

static gx_status refuse(const gx_node *node, const gx_plugin_choice *choice, gx_arena *arena,
                        gx_error *error) {
    gx_text reasons = {arena};
    for (size_t index = 0; index < choice->decline_count; index++)
        gx_text_printf(&reasons, "; %s declines it: %s", choice->declines[index].backend,
                       choice->declines[index].reason);
    return gx_fail(
        error, GX_UNSUPPORTED, "the operator %s of domain %s, opset %" PRId64 ", is not built in%s",
        node->op_type, node->domain[0] ? node->domain : "ai.onnx", node->opset, reasons.bytes);
}

gx_status gx_plugins_offer(const gx_plugins *plugins, const gx_node *node,
                           const gx_dtype *input_types, gx_arena *arena, gx_plugin_choice *out,
                           gx_error *error) {
    gx_plugin_node shown = describe(node, input_types, arena);
    gx_decline *declines = GX_NEW_ARRAY(arena, gx_decline, plugins->count);
    *out = (gx_plugin_choice){.declines = declines};
    for (size_t index = 0; index < plugins->count; index++) {
        const gx_plugin *plugin = plugins->items[index].plugin;
        const char *reason = plugin->claim(&shown);
        if (!reason) {
            out->plugin = plugin;
            return GX_OK;
        }
        declines[out->decline_count++] =
            (gx_decline){plugin->name, gx_arena_printf(arena, "%s", reason)};
    }
    return node->op->traits & GX_OP_CUSTOM ? refuse(node, out, arena, error) : GX_OK;
}

/* ---- Running ---- */

typedef struct running {
    gx_plugin_call call; /* first, so that make_output finds the rest */
    const gx_node *node;
    gx_tensor *outputs;
    bool *is_made;
    gx_arena *arena;
    gx_status status; /* of the first output that could not be made */
    gx_error *error;
} running;

typedef struct request {
    running *run;
    size_t index;
    gx_tensor wanted;
} request;

static gx_status provide_output(void *context, gx_error *error) {
    const request *asked = context;
    const gx_tensor *wanted = &asked->wanted;
    if (asked->index >= asked->run->node->output_count)
        return gx_fail(error, GX_FAULT, "the node has no such output");
    if (!gx_dtype_is_numeric(wanted->type) || (wanted->rank > 0 && !wanted->shape))
        return gx_fail(error, GX_FAULT, "it needs a numeric type and a shape");
    gx_tensor *output = &asked->run->outputs[asked->index];
    if (output->type == GX_NONE)
        GX_TRY(gx_tensor_make(asked->run->arena, wanted->type, wanted->rank, wanted->shape, output,
                              error));
    if (output->type != wanted->type || !gx_tensor_same_shape(output, wanted))
        return gx_fail(error, GX_FAULT, "it must have type %s and shape %s",
                       gx_dtype_name(output->type),
                       gx_shape_format(output->rank, output->shape).text);
    asked->run->is_made[asked->index] = true;
    return GX_OK;
}

/* It has a guard of its own, so that running out of memory never jumps over the plug-in's code. */
static void *make_output(const gx_plugin_call *call, size_t index, gx_dtype type, size_t rank,
                         const int64_t *shape) {
    running *run = (running *)call;
    if (run->status != GX_OK)
        return NULL;
    request asked = {run, index, {type, GX_MEMORY_HOST, rank, shape}};
    run->status = gx_arena_guard(run->arena, provide_output, &asked, run->error);
    if (run->status != GX_OK) {
        gx_error_prefix(run->error, run->status, "output %zu", index);
        return NULL;
    }
    void *data = run->outputs[index].data;
    return data ? data : run; /* an empty tensor needs some address */
}

const gx_dtype *gx_plugin_input_types(const gx_node *node, const gx_tensor *const *inputs,
                                      gx_arena *arena) {
    gx_dtype *types = GX_NEW_ARRAY(arena, gx_dtype, node->input_count);
    for (size_t input = 0; input < node->input_count; input++)
        types[input] = inputs[input] ? inputs[input]->type : GX_NONE;
    return types;
}

static gx_status judge(const running *run, const char *complaint) {
    GX_TRY(run->status);
    if (complaint)
        return gx_fail(run->error, GX_FAULT, "%s", complaint);
    for (size_t output = 0; output < run->node->output_count; output++)
        if (run->node->outputs[output] && !run->is_made[output])
            return gx_fail(run->error, GX_FAULT, "it did not make output %zu", output);
    return GX_OK;
}

gx_status gx_plugin_run(const gx_plugin *plugin, const gx_node *node,
                        const gx_tensor *const *inputs, gx_tensor *outputs, size_t threads,
                        gx_arena *arena, gx_error *error) {
    gx_plugin_node shown = describe(node, gx_plugin_input_types(node, inputs, arena), arena);
    running run = {.call = {&shown, inputs, threads, make_output},
                   .node = node,
                   .outputs = outputs,
                   .is_made = GX_NEW_ARRAY(arena, bool, node->output_count),
                   .arena = arena,
                   .error = error};
    gx_status status = judge(&run, plugin->run(&run.call));
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "plug-in %s", plugin->name);
}
