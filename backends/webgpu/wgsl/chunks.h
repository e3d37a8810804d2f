/* Operands that a workgroup reads a chunk of the depth at a time, each thread a run of neighbouring
 * elements. Past the end of the depth they are zero. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_CHUNKS_H
#define GX_BACKENDS_WEBGPU_WGSL_CHUNKS_H

#include "backends/webgpu/wgsl/product.h"

typedef struct gx_wgsl_runs {
    gx_wgsl_writer *writer;
    gx_axis depth;
    int64_t chunk;
    int64_t length;                     /* of a run: a multiple of 4 that divides the chunk */
    GX_ARRAY(const gx_expr *) elements; /* starts empty */
} gx_wgsl_runs;

/* The run that takes one 16-byte read of the operand's narrowest elements. */
int64_t gx_wgsl_widest_run(const gx_operand *operand);

/* Adds run number `run` of chunk number `turn` of each operand. Both are WGSL's variables. */
void gx_wgsl_runs_add(gx_wgsl_runs *runs, const gx_expr *const *operands, size_t count,
                      const char *turn, const char *run);

/* Prints all that was added, and gives a value for each element. */
const char **gx_wgsl_runs_print(const gx_wgsl_runs *runs);

/* An operand with its variable `line` at each of `count` indices. */
typedef struct gx_wgsl_lines_of {
    const gx_operand *operand;
    const gx_dim *line;
    const gx_dim *const *indices;
    size_t count;
    gx_dtype type; /* that it should be stored as */
} gx_wgsl_lines_of;

/* A vec4<u32> that stands for zeros unless it `is_kept`. A read has no branch then, and nothing
 * waits for it before it is used. */
typedef struct gx_wgsl_vector {
    const char *words;
    const char *is_kept;
} gx_wgsl_vector;

/* If each line's run is one aligned vector in memory, prints their reads. */
bool gx_wgsl_runs_print_stored(const gx_wgsl_runs *runs, const gx_wgsl_lines_of *lines,
                               const char *turn, const char *run, gx_wgsl_vector *vectors);

/* Its words or zeros, at once. */
const char *gx_wgsl_vector_masked(gx_arena *arena, gx_wgsl_vector vector);

/* A vec4 of the first four values. */
const char *gx_wgsl_quad_of(gx_arena *arena, const char *const *values);

#endif
