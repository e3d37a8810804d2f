/* A model as loaded: functions inlined, nodes in running order, Constant nodes and sparse
 * initializers turned into constants. Nothing here changes after loading. */
#ifndef GX_IR_GRAPH_H
#define GX_IR_GRAPH_H

#include "base/limits/meter.h"
#include "base/tensor.h"
#include "ir/external_data.h"

typedef struct gx_graph gx_graph;
typedef struct gx_node gx_node;
typedef struct gx_op gx_op;

typedef struct gx_value {
    const char *name;
    size_t id;                 /* below the model's value_count; unique across subgraphs */
    const gx_tensor *constant; /* on a graph's input, this is only its default */
    const gx_node *producer;   /* NULL for inputs and constants */
    bool is_input;             /* of the main graph or of a subgraph */
} gx_value;

typedef enum gx_attribute_kind {
    GX_ATTRIBUTE_INTS,
    GX_ATTRIBUTE_FLOATS,
    GX_ATTRIBUTE_STRINGS,
    GX_ATTRIBUTE_TENSOR,
    GX_ATTRIBUTE_GRAPH,
    GX_ATTRIBUTE_TYPE
} gx_attribute_kind;

/* A single int, float or string is a list of one. */
typedef struct gx_attribute {
    const char *name;
    gx_attribute_kind kind;
    size_t count;
    union {
        const int64_t *ints;
        const float *floats;
        const gx_string *strings; /* each also ends in a zero byte */
        const gx_tensor *tensor;
        const gx_graph *graph;
        gx_dtype type;
    };
    bool is_list; /* how the file wrote it */
} gx_attribute;

struct gx_node {
    const char *name; /* where the file has none, the operator and the node's position */
    const char *op_type;
    const char *domain; /* "" for ai.onnx */
    int64_t opset;      /* of its domain */
    const gx_op *op;
    size_t id;         /* below the model's node_count; unique across subgraphs */
    size_t file_index; /* the node of the file's main graph that this is, or is inside */
    size_t input_count;
    const gx_value **inputs; /* NULL for one that is left out */
    size_t output_count;
    const gx_value **outputs; /* likewise */
    size_t attribute_count;
    const gx_attribute *attributes;
    size_t capture_count;
    const gx_value **captures; /* what its subgraphs read from outside, constants aside */

    /* Or NULL: the same as other nodes, for a GPU that declines this one. Its inputs and outputs
     * are values of its own, one for each of the node's. */
    const gx_graph *device_form;
};

struct gx_graph {
    size_t node_count;
    const gx_node **nodes;
    size_t input_count;
    const gx_value **inputs;
    const gx_port *input_ports;
    size_t output_count;
    const gx_value **outputs; /* may be inputs, constants, outer values, or repeated */
    const gx_port *output_ports;
};

/* A node of the file's main graph, Constant nodes and function calls included. */
typedef struct gx_file_node {
    const char *name;
    const char *op_type;
} gx_file_node;

struct gx_model {
    gx_allocator allocator;
    gx_meter meter; /* of its arena */
    gx_arena arena;
    gx_external_data external; /* large initializers must be fetched from it before they are used */
    const struct gx_plugins *plugins; /* NULL for none */
    struct gx_weight_caches
        *weight_caches;            /* of its executors' weights; they have locks of their own */
    _Atomic uint64_t *draw_counts; /* how often each random node has run, in any executor */
    uint64_t seed;                 /* as in gx_load_options */
    const gx_graph *graph;
    size_t value_count;
    size_t node_count;
    size_t file_node_count;
    const gx_file_node *file_nodes;
    gx_metadata metadata;
};

/* Whether its operator has this name, in whatever domain. */
bool gx_node_is(const gx_node *node, const char *op_type);

/* Whether the file gives it, if only as an empty list. */
bool gx_node_has_attribute(const gx_node *node, const char *name);

/* An attribute that is absent, empty or of another kind gives NULL or `otherwise`. */
const gx_attribute *gx_node_attribute(const gx_node *node, const char *name,
                                      gx_attribute_kind kind);
int64_t gx_node_int(const gx_node *node, const char *name, int64_t otherwise);
float gx_node_float(const gx_node *node, const char *name, float otherwise);
const char *gx_node_string(const gx_node *node, const char *name, const char *otherwise);
const gx_graph *gx_node_graph(const gx_node *node, const char *name);

/* Whether a string attribute, or `otherwise` in its absence, is `text`. */
bool gx_node_string_is(const gx_node *node, const char *name, const char *otherwise,
                       const char *text);

/* Entry `index` of a list of ints, or `otherwise` past its end. */
int64_t gx_node_int_at(const gx_node *node, const char *name, size_t index, int64_t otherwise);

bool gx_node_has_input(const gx_node *node, size_t index);
bool gx_node_has_output(const gx_node *node, size_t index);

/* All that a node reads: its inputs, NULL where left out, and then its captures. */
size_t gx_node_read_count(const gx_node *node);
const gx_value *gx_node_read(const gx_node *node, size_t index);

/* Prefixes the error with "node 'NAME' (OP)" and returns `status`. */
gx_status gx_node_blame(const gx_node *node, gx_status status, gx_error *error);

/* Checks a tensor against what an input declares. The error names the input. */
gx_status gx_port_check(const gx_port *port, const gx_tensor *tensor, gx_error *error);

#endif
