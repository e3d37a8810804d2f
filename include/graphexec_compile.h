/* Compiling CUDA kernels ahead of time. graphexec.h includes this header. */
#include "graphexec.h"

#ifndef GRAPHEXEC_COMPILE_H
#define GRAPHEXEC_COMPILE_H

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gx_size_range {
    const char *name; /* of an open size, or INPUT:AXIS */
    int64_t low;
    int64_t high;
    int64_t step; /* 0: 1 */
} gx_size_range;

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_compile_options {
    size_t size;
    const char *targets;         /* such as "sm_80,sm_90"; "sm_90:114" has so many SMs */
    const gx_size_range *ranges; /* one for each open size */
    size_t range_count;

    /* Optional. A host tensor, or NULL, for each of the model's inputs. One that is given keeps its
     * shape; the other required ones are zeros. */
    const gx_tensor *const *inputs;

    const char *const *outputs; /* the names of those that runs want, then a NULL. NULL: all */
} gx_compile_options;

typedef struct gx_compilation {
    size_t plans;
    size_t kernels;
    uint64_t bytes;       /* of the file */
    bool depends_on_data; /* inputs with other contents may need other kernels */
} gx_compilation;

/* Writes to `path` the kernels that executors with these `options` need for all sizes in the
 * ranges, along with those of the options' own `kernel_file`. It needs NVRTC but no GPU, and
 * replaces nothing but a kernel file. `options` and `out` may be NULL. */
GX_API gx_status gx_model_compile(const gx_model *model, const gx_options *options,
                                  const gx_compile_options *compile, const char *path,
                                  gx_compilation *out, gx_error *error);

/* The same for a decoder with these `options`, at every length of its context, and for the way of
 * choosing tokens that `generation` has once gx_decoder_fill_generation() has filled it. Both may
 * be NULL. Only an encoder's source takes a range, named "source" or "source:AXIS". */
GX_API gx_status gx_decoder_compile(const char *model_path, const gx_decoder_options *options,
                                    const gx_generation *generation,
                                    const gx_compile_options *compile, const char *path,
                                    gx_compilation *out, gx_error *error);

#ifdef __cplusplus
}
#endif

#endif
