/* The shapes that a node's graph would give, found without running it. */
#ifndef GX_IR_GRAPH_SHAPES_H
#define GX_IR_GRAPH_SHAPES_H

#include "ir/graph.h"

/* The type and shape of one output of `graph`, which belongs to `owner`. They come from its
 * nodes' shape rules, or else as declared, with 0 for an open size. Any of `inputs` and `captures`
 * may lack its data, or be zeroed. */
gx_tensor gx_graph_output_like(gx_arena *arena, const gx_node *owner, const gx_graph *graph,
                               const gx_tensor *inputs, const gx_tensor *captures, size_t output);

#endif
