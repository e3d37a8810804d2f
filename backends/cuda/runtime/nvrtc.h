/* NVRTC, found at run time. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_NVRTC_H
#define GX_BACKENDS_CUDA_RUNTIME_NVRTC_H

#include "base/table.h"

typedef struct nvrtc_program_handle *nvrtc_program;

typedef struct gx_nvrtc {
    int (*version)(int *major, int *minor);
    const char *(*error_text)(int result);
    int (*arch_count)(int *out);
    int (*archs)(int *out);
    int (*create)(nvrtc_program *out, const char *source, const char *name, int header_count,
                  const char *const *headers, const char *const *header_names);
    int (*destroy)(nvrtc_program *program);
    int (*compile)(nvrtc_program program, int option_count, const char *const *options);
    int (*log_size)(nvrtc_program program, size_t *out);
    int (*log)(nvrtc_program program, char *out);
    int (*cubin_size)(nvrtc_program program, size_t *out);
    int (*cubin)(nvrtc_program program, char *out);
} gx_nvrtc;

typedef struct gx_cuda_compiler {
    gx_nvrtc nvrtc;
    int major;
    int minor;
    gx_hash identity; /* of its version, its options and the prelude */
} gx_cuda_compiler;

/* Machine code, in memory from the allocator. */
typedef struct gx_cubin {
    char *bytes;
    size_t size;
} gx_cubin;

/* Finds an NVRTC that knows `arch` and is of CUDA `newest_major` or older. It stays loaded. */
gx_status gx_cuda_compiler_load(gx_cuda_compiler *compiler, int arch, int newest_major,
                                gx_error *error);

/* As a compiler's `identity`, but the same for every version. */
gx_hash gx_cuda_portable_identity(void);

/* The prelude for an architecture and then `text`, in memory from the allocator; NULL when that
 * runs out. */
char *gx_cuda_whole_source(const gx_allocator *allocator, int arch, const char *text);

/* Compiles a whole source for a target such as "sm_90a". Threads may call this at once. */
gx_status gx_cuda_compile_source(const gx_cuda_compiler *compiler, const gx_allocator *allocator,
                                 const char *source, const char *target, gx_cubin *out,
                                 gx_error *error);

#endif
