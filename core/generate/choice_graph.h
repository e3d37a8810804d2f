/* The part of the sampling graph that chooses among scores. It reads that graph's values. */
#ifndef GX_CORE_GENERATE_CHOICE_GRAPH_H
#define GX_CORE_GENERATE_CHOICE_GRAPH_H

#include "ir/rewrite/writer.h"

/* A node that works along axis 1, and a reduction whose axes go. */
void gx_write_on_rows(gx_writer *graph, const char *outputs, const char *op, const char *inputs);
void gx_write_reduction(gx_writer *graph, const char *output, const char *op, const char *inputs);

void gx_write_float(gx_writer *graph, const char *name, float number);

/* The constants and draws that the two below read. */
void gx_write_choice_values(gx_writer *graph, int64_t vocabulary);

/* The "scores" as "parts", [batch, parts, a part's length], and the "best" of them. */
void gx_write_parts(gx_writer *graph);

/* An output for each gx_choice. `raw` are the same scores in the type that they were stored in. */
void gx_write_choices(gx_writer *graph, const char *scores, const char *raw, int64_t vocabulary);

#endif
