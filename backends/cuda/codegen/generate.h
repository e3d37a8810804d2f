/* Turns a kernel into CUDA source. A source is, in this order:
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
#ifndef GX_BACKENDS_CUDA_CODEGEN_GENERATE_H
#define GX_BACKENDS_CUDA_CODEGEN_GENERATE_H

#include "backends/codegen/printer.h"

#define GX_CUDA_MAX_SLOTS 64
#define GX_CUDA_MAX_SYMBOLS 256

/* The GPU that code is made for. */
typedef struct gx_cuda_machine {
    int arch; /* 80 for sm_80 */
    int sm_count;
    size_t shared_bytes; /* the most that a block may have */
    gx_precision precision;
} gx_cuda_machine;

typedef struct gx_cuda_source {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    const gx_cuda_machine *machine;
    gx_printer *printer; /* prints into the open method */
    bool is_wide;        /* `index_t` has 64 bits; else all counts and extents are below 2^30 */

    /* ---- For the generator to set ---- */

    /* Sizes; NULL is 1. A launch takes their capacity, so surplus blocks must exit, and is left
     * out if one is 0. It fails beyond 2^31 - 1 in x, or 65535 in y or z. */
    const gx_dim *grid[3];
    unsigned threads;
    size_t shared_bytes;      /* dynamic */
    unsigned cluster_depth;   /* blocks along z in a cluster, from sm_90; 0 or 1 for no clusters */
    bool wants_arch_features; /* compile for sm_90a, not sm_90 */
    bool strides_over_grid;   /* the grid is cut off at its limit in x, rather than failing */

    /* `Arguments::buffers` has the device's scratch memory after the slots. All kernels share it,
     * so it is for use between wait_for_inputs() and the end. */
    bool uses_scratch;

    /* Kernels leave all that they can of the first-level cache to shared memory, since two that
     * divide it differently cannot overlap on an SM. This asks for the cache instead. */
    bool wants_cache;

    /* While set, reads of constant slots are issued just where they are printed. */
    bool reads_early;

    gx_text constants; /* may be added to freely */
    gx_text methods;
    GX_ARRAY(const char *) templates;
} gx_cuda_source;

/* ---- For generators ---- */

/* "constexpr int name = value;" and "using name = type;". */
void gx_cuda_define(gx_cuda_source *source, const char *name, int64_t value);
void gx_cuda_define_type(gx_cuda_source *source, const char *name, const char *type);

/* Appends the text of a file in kernels/. */
void gx_cuda_add_template(gx_cuda_source *source, const char *text);

/* Opens a const, inlined method of Kernel, such as "float left(index_t row, index_t depth)". */
void gx_cuda_open_method(gx_cuda_source *source, const char *format, ...) GX_PRINTF(2, 3);
void gx_cuda_close_method(gx_cuda_source *source);

/* Adds "index_t name()", which gives `size`. */
void gx_cuda_size_method(gx_cuda_source *source, const char *name, const gx_dim *size);

/* `size` / `divisor`, rounded up. */
const gx_dim *gx_cuda_ceil_div(gx_cuda_source *source, const gx_dim *size, int64_t divisor);

/* The struct of kernels/elements.cuh that a slot of this type points to, such as "F16". It is as
 * large as an element, or a byte for the packed types. */
const char *gx_cuda_element_type(gx_dtype stored);

/* The C++ name of a computing type, such as "float"; "index_t" for GX_NONE. */
const char *gx_cuda_value_type(gx_dtype type);

/* Whether a slot is complete before the kernel starts, so that it may be read at any time. */
bool gx_cuda_slot_is_constant(const gx_kernel *kernel, size_t slot);

/* ---- For the backend ---- */

/* The size of the scratch memory, which starts as zeros. */
size_t gx_cuda_scratch_bytes(const gx_cuda_machine *machine);

/* A generated kernel, in the algebra's arena. */
typedef struct gx_cuda_code {
    const char *entry;
    size_t symbol_count;
    const size_t *symbols; /* the numbers that a launch passes */
    const gx_cuda_source *source;
} gx_cuda_code;

gx_status gx_cuda_generate(gx_algebra *algebra, const gx_kernel *kernel,
                           const gx_cuda_machine *machine, gx_cuda_code *out, gx_error *error);

/* Appends its source, without the prelude. */
void gx_cuda_assemble(const gx_cuda_code *code, gx_text *text);

#endif
