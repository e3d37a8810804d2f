/* Attributes that an operator accepts in several spellings, one for each element type. */
#ifndef GX_IR_LIST_H
#define GX_IR_LIST_H

#include "ir/graph.h"

/* Empty, and of type GX_NONE, where the node has none. */
typedef struct gx_list {
    gx_dtype type;
    int64_t count;
    const void *data;
} gx_list;

/* The attribute named `stem`, or that with an ending such as "_floats" or "_as_tensor". */
gx_list gx_node_list(const gx_node *node, const char *stem);

/* The same, among those with elements of one type. */
gx_list gx_node_list_of(const gx_node *node, const char *stem, gx_dtype type);

#endif
