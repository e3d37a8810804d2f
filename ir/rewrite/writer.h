/* Writes a new main graph for a model, from new nodes and its own. Values go by short names, which
 * lists separate by spaces. Naming a value again replaces it. */
#ifndef GX_IR_REWRITE_WRITER_H
#define GX_IR_REWRITE_WRITER_H

#include "base/table.h"
#include "ir/graph.h"

typedef struct gx_writer {
    gx_model *model;
    gx_arena *arena;   /* the model's */
    const char *scope; /* starts the names of the new nodes */
    gx_table values;   /* by their short names */
    GX_ARRAY(const gx_node *) nodes;
    GX_ARRAY(gx_file_node) file_nodes;
    GX_ARRAY(const gx_value *) inputs;
    GX_ARRAY(gx_port) input_ports;
    GX_ARRAY(const gx_value *) outputs;
    GX_ARRAY(gx_port) output_ports;
    gx_node *last;
} gx_writer;

/* Nobody else may have seen the model, and its arena is guarded. */
gx_writer gx_writer_begin(gx_model *model, const char *scope);

/* What was written, as a graph. Its nodes may still lack their operators. */
const gx_graph *gx_writer_graph(const gx_writer *graph);

/* Makes what was written the model's graph. */
gx_status gx_writer_install(gx_writer *graph, gx_error *error);

/* A name with no value stands for an input that is left out. */
void gx_writer_name(gx_writer *graph, const char *name, const gx_value *value);
void gx_writer_alias(gx_writer *graph, const char *name, const char *other_name);
gx_value *gx_writer_value(const gx_writer *graph, const char *name);

/* A copy of any tensor, an int64 scalar or list, and a scalar of any type. */
void gx_write_tensor(gx_writer *graph, const char *name, gx_tensor tensor);
void gx_write_constant(gx_writer *graph, const char *name, size_t rank, int64_t count,
                       const int64_t *numbers);
void gx_write_scalar(gx_writer *graph, const char *name, gx_dtype type, const void *element);

void gx_write_input(gx_writer *graph, const char *name, gx_dtype type);

/* A size of -1 is open. Open sizes that have one name and one value share a symbol. */
void gx_write_shaped_input(gx_writer *graph, const char *name, gx_dtype type, size_t rank,
                           const int64_t *shape, const char *const *dim_names);

/* Its port is the name after "gx.". */
void gx_write_output(gx_writer *graph, const char *name, gx_dtype type);

void gx_write_node(gx_writer *graph, const char *outputs, const char *op, const char *inputs);
void gx_write_cast(gx_writer *graph, const char *output, const char *input, gx_dtype type);

/* Of a value with four axes. */
void gx_write_permutation(gx_writer *graph, const char *output, const char *input,
                          const int64_t *order);

/* Makes the last node compute a value that the model already has. */
void gx_writer_take_over(gx_writer *graph, const gx_value *value);

/* These add to the last node. */
void gx_write_attribute(gx_writer *graph, const char *name, int64_t number);
void gx_writer_attach(gx_writer *graph, gx_attribute attribute);

#endif
