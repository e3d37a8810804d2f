/* The builder of a kernel's CUDA source. A source is, in this order:
 *
 *   kernels/prelude.cuh and kernels/elements.cuh
 *   `index_t`, `THREADS`, the macro `ENTRY`, and the generator's constants
 *   struct Arguments  what a launch passes
 *   struct Kernel     the buffers b0, b1, ..., the symbols, and the generator's methods
 *   the generator's templates
 *
 * The templates hold the one entry point:
 *
 *   ENTRY(const Arguments arguments) {     or KERNEL_ENTRY(blocks for each SM)(...)
 *       launch_dependents();
 *       const Kernel kernel(arguments);
 *       ...                                may read constant slots
 *       wait_for_inputs();                 before touching any other, and before any exit
 *   }
 */
#ifndef GX_BACKENDS_CUDA_CODEGEN_SOURCE_H
#define GX_BACKENDS_CUDA_CODEGEN_SOURCE_H

#include "backends/codegen/printer.h"
#include "backends/cuda/codegen/generate.h"

typedef struct gx_cuda_source {
    gx_cuda_problem problem;
    gx_algebra *algebra;
    const gx_kernel *kernel;
    const gx_cuda_gpu *gpu;
    const gx_cuda_config *config;
    gx_printer *printer; /* prints into the open method */

    /* For the generator to set; gx_cuda_code describes them. */
    const gx_dim *grid[3];
    int64_t cluster[3];
    const gx_cuda_tensor_map *tensor_maps;
    int64_t team_blocks;
    bool strides_over_grid;
    bool uses_scratch;
    bool reads_needed_rows;
    bool reads_needed_batches;
    bool waits_first; /* for its inputs, as the Kernel is made */
    bool prefetches_cache;
    bool prefetches_weights;
    bool prefetches_at_end;
    bool wants_cache;
    bool wants_arch_features;

    /* While set, reads of constant slots are issued just where they are printed. */
    bool reads_early;

    GX_ARRAY(int32_t) literals; /* of a problem that `takes_literals` */
    size_t uniform_count;
    const gx_expr *uniforms[GX_CUDA_MAX_UNIFORMS];

    gx_text constants; /* may be added to freely */
    gx_text methods;
    GX_ARRAY(const char *) templates;
} gx_cuda_source;

/* "constexpr int name = value;" and "using name = type;". */
void gx_cuda_define(gx_cuda_source *source, const char *name, int64_t value);
void gx_cuda_define_type(gx_cuda_source *source, const char *name, const char *type);

/* A constant for the preprocessor to test. */
void gx_cuda_define_macro(gx_cuda_source *source, const char *name, int64_t value);

/* Appends the text of a file in kernels/. */
void gx_cuda_add_template(gx_cuda_source *source, const char *text);
void gx_cuda_add_templates(gx_cuda_source *source, const char *const *texts_or_null, size_t count);

/* Opens a const, inlined method of Kernel, such as "float left(index_t row, index_t depth)". */
void gx_cuda_open_method(gx_cuda_source *source, const char *format, ...) GX_PRINTF(2, 3);
void gx_cuda_close_method(gx_cuda_source *source);

/* Adds "index_t name()", which gives `size`. */
void gx_cuda_size_method(gx_cuda_source *source, const char *name, const gx_dim *size);

/* Adds rows(), which stops at the kernel's `needed_rows`. */
void gx_cuda_rows_method(gx_cuda_source *source);

/* The same for batches() and `needed_batches`. To read those, the Kernel `waits_first`. */
void gx_cuda_batches_method(gx_cuda_source *source);

/* `size` / `divisor`, rounded up. */
const gx_dim *gx_cuda_ceil_div(gx_cuda_source *source, const gx_dim *size, int64_t divisor);

/* Sets a grid for for_each_block() over `count` items, of which a block takes `per_block`. */
void gx_cuda_cover(gx_cuda_source *source, const gx_dim *count, int64_t per_block);

/* The C++ name of a computing type, such as "float"; "index_t" for GX_NONE. */
const char *gx_cuda_value_type(gx_dtype type);

#endif
