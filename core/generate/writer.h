/* Writes the graph that a decoder runs. Values go by short names, which lists separate by spaces.
 * Naming a value again replaces it. */
#ifndef GX_CORE_GENERATE_WRITER_H
#define GX_CORE_GENERATE_WRITER_H

#include "base/table.h"
#include "core/generate/wrapper.h"

typedef struct gx_writer {
    gx_model *model;
    const gx_graph *own; /* the model's graph */
    const gx_decoder_config *config;
    int64_t batch;
    gx_arena *arena;
    gx_wrapping *out;
    gx_error *error;
    gx_table values; /* by their short names */
    GX_ARRAY(const gx_node *) nodes;
    GX_ARRAY(gx_file_node) file_nodes;
    GX_ARRAY(const gx_value *) inputs;
    GX_ARRAY(gx_port) input_ports;
    GX_ARRAY(const gx_value *) outputs;
    GX_ARRAY(gx_port) output_ports;
    gx_node *last;
} gx_writer;

void gx_writer_begin(gx_writer *graph);

/* Makes what was written the model's graph. */
gx_status gx_writer_install(gx_writer *graph);

/* A name with no value stands for an input that is left out. */
void gx_writer_name(gx_writer *graph, const char *name, const gx_value *value);
gx_value *gx_writer_value(const gx_writer *graph, const char *name);

void gx_write_constant(gx_writer *graph, const char *name, size_t rank, int64_t count,
                       const int64_t *numbers);
void gx_write_input(gx_writer *graph, const char *name, gx_dtype type);

/* Its port is the name after "gx.". */
void gx_write_output(gx_writer *graph, const char *name, gx_dtype type);

void gx_write_node(gx_writer *graph, const char *outputs, const char *op, const char *inputs);
void gx_write_cast(gx_writer *graph, const char *output, const char *input, gx_dtype type);

/* These add to the last node. */
void gx_write_attribute(gx_writer *graph, const char *name, int64_t number);
void gx_writer_attach(gx_writer *graph, gx_attribute attribute);

#endif
