/* What compiling a model ahead of time shares with compiling a decoder. */
#ifndef GX_CORE_COMPILE_H
#define GX_CORE_COMPILE_H

#include "core/tools.h"

/* Opens an executor with these options, and sweeps it. */
typedef gx_status (*gx_compile_work)(void *context, const gx_options *options,
                                     const gx_tool_options *tools, gx_coverage *coverage,
                                     gx_error *error);

typedef struct gx_compile_job {
    const gx_allocator *allocator;
    const gx_options *options;
    gx_compile_options asked; /* as gx_compile_options_read() gives them */
    const char *path;
    gx_compile_work work;
    void *context;
} gx_compile_job;

/* Copies and checks them. A range's step may still be 0. */
gx_status gx_compile_options_read(const gx_compile_options *given, gx_compile_options *out,
                                  gx_error *error);

/* Does the work for each target, and writes the file. `out` may be NULL. */
gx_status gx_compile_for_targets(const gx_compile_job *job, gx_compilation *out, gx_error *error);

#endif
