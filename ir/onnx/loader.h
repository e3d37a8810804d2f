/* What the parts of the model loader share. Names are declared before any node is read, so the
 * file's order does not matter; gx_graph_order() then puts the nodes in running order. */
#ifndef GX_IR_ONNX_LOADER_H
#define GX_IR_ONNX_LOADER_H

#include "ir/onnx/tensors.h"

typedef struct gx_loader {
    gx_model *model;
    const GxOnnx__Model *message;
    gx_arena *arena; /* the model's */
    gx_arena *scratch;
    gx_error *error;
    gx_tensor_reader tensors;
    gx_table functions;       /* domain, name and overload -> GxOnnx__Function */
    gx_table decoded_tensors; /* attribute -> gx_tensor, shared by all calls of a function */
    gx_table given;           /* name -> gx_tensor, for initializers that the caller gives */
    size_t nesting;           /* of subgraphs and function calls */
    size_t inlined_nodes;
    size_t file_index; /* of the main graph's node that is being read */
    bool is_blamed;    /* the error already names a node */
} gx_loader;

/* The names of a graph, or of one call of a function. */
typedef struct gx_scope {
    const struct gx_scope *outer; /* whose names a subgraph also sees */
    const struct gx_call *call;   /* the function whose text this is part of, or NULL */
    gx_table names;               /* -> gx_value */
} gx_scope;

typedef struct gx_call {
    const GxOnnx__Function *function;
    const GxOnnx__Node *node;
    const gx_scope *caller;
    const char *name;
} gx_call;

/* The graph that nodes are added to. */
typedef struct gx_draft {
    GX_ARRAY(const gx_node *) nodes;
    gx_table non_zeros; /* a value -> the result of its first NonZero */
} gx_draft;

/* Reads a graph whose nodes also see the names of `outer`, which is NULL for the main graph. */
gx_status gx_load_graph(gx_loader *loader, const GxOnnx__Graph *message, const gx_scope *outer,
                        const gx_graph **out);

/* Declares the outputs of `nodes` in `scope`, then adds the nodes to `draft`. `results` maps names
 * to the values that a function's caller has already made for them. */
gx_status gx_load_nodes(gx_loader *loader, gx_draft *draft, gx_scope *scope,
                        GxOnnx__Node *const *nodes, size_t count, const gx_table *results);

/* Adds the nodes of a graph with one input and one output to `draft`. `value` is its argument, and
 * becomes its result. */
gx_status gx_inline_graph(gx_loader *loader, gx_draft *draft, const gx_scope *outer,
                          const GxOnnx__Graph *message, const gx_value **value);

/* Adds the steps of a FlexAttention node, whose inputs and outputs are set, to `draft`. */
gx_status gx_load_flex_attention(gx_loader *loader, gx_draft *draft, const gx_scope *scope,
                                 const GxOnnx__Node *message, gx_node *node);

/* Numbers a finished node, and makes it the producer of its outputs. */
void gx_draft_add(gx_loader *loader, gx_draft *draft, gx_node *node);

gx_value *gx_scope_declare(gx_loader *loader, gx_scope *scope, const char *name);

/* Fails for a name that nothing defines. An empty name, or an argument left out, gives NULL. */
gx_status gx_scope_find(gx_loader *loader, const gx_scope *scope, const char *name, gx_value **out);

/* Gives `node` its attributes, with those that refer to a function's own resolved. */
gx_status gx_load_attributes(gx_loader *loader, const gx_scope *scope, const GxOnnx__Node *message,
                             gx_node *node);

/* The value of a Constant node. */
gx_status gx_load_constant(gx_loader *loader, const gx_node *node, const gx_tensor **out);

/* Sequences and maps give GX_SEQUENCE and GX_MAP, an optional what it would hold. */
gx_dtype gx_type_decode(const GxOnnx__Type *type);

/* Copies the initializers in the options, each of which must match one of the main graph's. */
gx_status gx_take_initializers(gx_loader *loader, const gx_load_options *options);

void gx_functions_index(gx_loader *loader);

/* Sorts the nodes of a graph and its subgraphs, and finds what the subgraphs capture. */
gx_status gx_graph_order(gx_loader *loader, const gx_graph *graph);

#endif
