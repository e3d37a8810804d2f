/* Writes small ONNX models in memory. Lists are separated by commas: "x,w" names two values, and
 * the shape "n,4,?" has a named, a fixed and a nameless size. A NULL shape leaves the rank open. */
#ifndef GX_TESTS_SUPPORT_SKETCH_H
#define GX_TESTS_SUPPORT_SKETCH_H

#include "base/memory.h"
#include "base/os/files.h"

typedef struct gx_sketch gx_sketch;

/* An empty graph, which lives in `arena`. */
gx_sketch *gx_sketch_new(gx_arena *arena);

void gx_sketch_input(gx_sketch *sketch, const char *name, gx_dtype type, const char *shape);
void gx_sketch_output(gx_sketch *sketch, const char *name, gx_dtype type);
void gx_sketch_constant(gx_sketch *sketch, const char *name, gx_tensor tensor);

/* The node takes the name of its first output, and `op` may begin with a domain and a colon.
 * Attributes go to the latest node. */
void gx_sketch_node(gx_sketch *sketch, const char *op, const char *inputs, const char *outputs);
void gx_sketch_int(gx_sketch *sketch, const char *name, int64_t value);
void gx_sketch_ints(gx_sketch *sketch, const char *name, const char *values);
void gx_sketch_floats(gx_sketch *sketch, const char *name, const char *values);
void gx_sketch_string(gx_sketch *sketch, const char *name, const char *value);
void gx_sketch_strings(gx_sketch *sketch, const char *name, const char *values);
void gx_sketch_graph(gx_sketch *sketch, const char *name, gx_sketch *graph);

/* A model file of opset 17. */
gx_mapping gx_sketch_model(gx_sketch *sketch);

#endif
