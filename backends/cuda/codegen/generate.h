/* Turns a kernel into CUDA source, and says how to launch it. */
#ifndef GX_BACKENDS_CUDA_CODEGEN_GENERATE_H
#define GX_BACKENDS_CUDA_CODEGEN_GENERATE_H

#include "backends/cuda/tuning/config.h"
#include "base/text.h"

#define GX_CUDA_MAX_SYMBOLS 256
#define GX_CUDA_MAX_LITERALS 128
#define GX_CUDA_MAX_UNIFORMS 48

#define GX_CUDA_STRETCHES 4 /* of later kernels' weights, which a launch may name */

#define GX_CUDA_TENSOR_MAPS 3
#define GX_CUDA_MAP_RANK 5
#define GX_CUDA_OPEN_EXTENT (-1) /* as much as the slot's memory holds */

typedef struct gx_cuda_map_dimension {
    int64_t extent;
    int64_t stride; /* in bytes */
    int64_t box;    /* how much of it one copy takes */
} gx_cuda_map_dimension;

/* A tensor for TMA, innermost dimension first. Its rank is 0 if the kernel does not use it. */
typedef struct gx_cuda_tensor_map {
    size_t slot;
    int64_t offset; /* in bytes */
    size_t rank;
    gx_cuda_map_dimension dimensions[GX_CUDA_MAP_RANK];
} gx_cuda_tensor_map;

/* All that loading and launching need to know. Its pointers are into the algebra's arena. */
typedef struct gx_cuda_code {
    const char *entry;
    const char *config; /* as text */
    size_t candidate_count;
    gx_hash candidates;

    /* Sizes; NULL is 1. A launch takes their capacity, so surplus blocks must exit, and is left
     * out if one is 0. It fails beyond 2^31 - 1 in x, or 65535 in y or z. */
    const gx_dim *grid[3];
    unsigned cluster[3];
    unsigned threads;
    unsigned shared_bytes;  /* dynamic */
    bool strides_over_grid; /* the grid is cut off at its limit in x, rather than failing */

    /* If not 0, each so many blocks wait for each other, and the kernel shares its work among as
     * many such teams as it gets. The launch is cooperative, so all are resident or none starts. */
    int64_t team_blocks;

    /* About what one block moves, in a kernel whose blocks may crowd an SM; else 0. */
    int64_t block_bytes;

    /* A bit for each slot that has a matmul's weights, and whether it fetches later kernels'. */
    uint64_t weight_slots;
    bool prefetches_weights;
    bool prefetches_at_end; /* once all its own weights have come */

    /* Likewise for a step's contiguous keys and values, which have a head for each x of the grid.
     */
    uint64_t cache_slots;
    bool prefetches_cache;

    size_t slot_count;
    size_t symbol_count;
    const size_t *symbols; /* the numbers that a launch passes */
    size_t literal_count;
    const int32_t *literals; /* which it passes after those */

    /* Constants that a launch passes too, so that layers with other scales share the source. */
    size_t uniform_count;
    uint32_t uniforms[GX_CUDA_MAX_UNIFORMS];

    /* NULL, or the GX_CUDA_TENSOR_MAPS that are the kernel's second parameter. */
    const gx_cuda_tensor_map *tensor_maps;

    bool can_go_backward; /* through its tiles */
    bool is_read_early;   /* by kernels that have not yet waited, so none may overlap it */

    /* `Arguments::buffers` has the device's scratch memory after the slots. All kernels share it,
     * so it is for use between wait_for_inputs() and the end. */
    bool uses_scratch;

    /* Kernels leave all that they can of the first-level cache to shared memory, since two that
     * divide it differently cannot overlap on an SM. This asks for the cache instead. */
    bool wants_cache;
    bool wants_arch_features; /* compile for sm_90a, not sm_90 */
} gx_cuda_code;

/* Appends the source, without the prelude, to `text`. For `wish` see gx_cuda_pick_config();
 * if it has a "?", the code's `config` also lists all that could have been chosen. */
gx_status gx_cuda_generate(const gx_cuda_problem *problem, const char *wish, gx_cuda_code *out,
                           gx_text *text, gx_error *error);

/* The struct of kernels/elements.cuh that a slot of this type points to, such as "F16". It is as
 * large as an element, or a byte for the packed types. */
const char *gx_cuda_element_type(gx_dtype stored);

#endif
