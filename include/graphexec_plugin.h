/* Plug-ins: backends that are built outside graphexec, and run whole nodes on host tensors.
 *
 * A plug-in is a shared library that exports gx_plugin_entry(), and need not link graphexec. A
 * model's plug-ins are offered each node before the built-in backends, in the order in which they
 * were loaded. Their functions are called from several threads at once. The structs that they are
 * given last for the call, and may gain members at their end. */
#ifndef GRAPHEXEC_PLUGIN_H
#define GRAPHEXEC_PLUGIN_H

#include <graphexec.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GX_PLUGIN_VERSION 1

/* Ints, floats and strings are tensors of int64, float32 and gx_string: of rank 0, or 1 for a list.
 * An attribute that is a graph or a type has the type GX_NONE. */
typedef struct gx_plugin_attribute {
    const char *name;
    gx_tensor value;
} gx_plugin_attribute;

typedef struct gx_plugin_node {
    const char *name;
    const char *op;
    const char *domain; /* "" for ai.onnx */
    int64_t opset;      /* of its domain */
    size_t input_count;
    const gx_dtype *input_types; /* GX_NONE for an input that is left out */
    size_t output_count;
    size_t attribute_count;
    const gx_plugin_attribute *const *attributes;
} gx_plugin_node;

typedef struct gx_plugin_call {
    const gx_plugin_node *node;
    const gx_tensor *const *inputs; /* read-only; NULL for one that is left out */
    size_t threads;                 /* the most that the application wants used */

    /* Declares a numeric output, and returns memory that must be written whole. NULL means that it
     * failed, and the run will say why: just return. Not for several threads at once. */
    void *(*make_output)(const struct gx_plugin_call *call, size_t index, gx_dtype type,
                         size_t rank, const int64_t *shape);
} gx_plugin_call;

/* Both functions return NULL for yes, or else a reason that lasts until the thread's next call. */
typedef struct gx_plugin {
    uint32_t version; /* GX_PLUGIN_VERSION */
    const char *name; /* as plans show it */

    /* Whether it takes the node. The answer must follow from the node alone. */
    const char *(*claim)(const gx_plugin_node *node);

    /* Makes every output of a node that it claimed, from the inputs alone. A reason is GX_FAULT. */
    const char *(*run)(const gx_plugin_call *call);
} gx_plugin;

/* The type of the function that a plug-in exports under the name gx_plugin_entry. */
typedef const gx_plugin *gx_plugin_entry_function(void);

/* Put it before a body that returns the plug-in, which must last as long as its library. */
#ifdef __cplusplus
#define GX_PLUGIN_ENTRY extern "C" GX_API const gx_plugin *gx_plugin_entry(void)
#else
#define GX_PLUGIN_ENTRY GX_API const gx_plugin *gx_plugin_entry(void)
#endif

#ifdef __cplusplus
}
#endif

#endif
