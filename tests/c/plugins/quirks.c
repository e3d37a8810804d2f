/* A plug-in that takes Neg on int32 from the built-in backends, and has operators that misbehave.
 * Its Neg adds 1000, so that a test can tell who ran it. */
#include <graphexec_plugin.h>
#include <string.h>

static bool is(const gx_plugin_node *node, const char *op) {
    return strcmp(node->op, op) == 0;
}

static const char *claim(const gx_plugin_node *node) {
    if (is(node, "Neg"))
        return node->input_types[0] == GX_I32 ? NULL : "only int32";
    return is(node, "Abs") || strcmp(node->domain, "quirks") == 0 ? NULL : "not its operator";
}

/* Gives the last attribute back: floats as the output, and text as the complaint. */
static const char *echo(const gx_plugin_call *call) {
    const gx_tensor *value = &call->node->attributes[call->node->attribute_count - 1]->value;
    if (value->type == GX_STRING)
        return ((const gx_string *)value->data)->bytes;
    if (value->type != GX_F32)
        return "it is no float";
    size_t bytes = sizeof(float);
    for (size_t axis = 0; axis < value->rank; axis++)
        bytes *= (size_t)value->shape[axis];
    void *output = call->make_output(call, 0, GX_F32, value->rank, value->shape);
    if (output)
        memcpy(output, value->data, bytes);
    return NULL;
}

static const char *run(const gx_plugin_call *call) {
    const gx_tensor *input = call->inputs[0];
    if (is(call->node, "Echo"))
        return echo(call);
    if (is(call->node, "Neg")) {
        int32_t *output = call->make_output(call, 0, GX_I32, 1, input->shape);
        for (int64_t index = 0; output && index < input->shape[0]; index++)
            output[index] = 1000 - ((const int32_t *)input->data)[index];
    } else if (is(call->node, "Abs")) {
        call->make_output(call, 0, GX_F32, 1, (const int64_t[]){77});
    } else if (is(call->node, "Extra")) {
        call->make_output(call, 1, GX_F32, 0, NULL);
    } else if (is(call->node, "Negative")) {
        call->make_output(call, 0, GX_F32, 1, (const int64_t[]){-1});
    }
    return is(call->node, "Complain") ? "not today" : NULL;
}

GX_PLUGIN_ENTRY {
    static const gx_plugin plugin = {GX_PLUGIN_VERSION + VERSION_SHIFT, "quirks", claim, run};
    return &plugin;
}
