/* Turns a kernel into a WGSL shader. Nothing here needs a device. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_SHADER_H
#define GX_BACKENDS_WEBGPU_WGSL_SHADER_H

#include "ir/fusion/fusion.h"

enum {
    /* Two uniform buffers come first, then the binding ranges, then the fault word and the scratch
     * where the shader has them. */
    GX_WGSL_LAUNCH_BINDING = 0,
    GX_WGSL_SYMBOLS_BINDING = 1,
    GX_WGSL_FIRST_RANGE_BINDING = 2,

    GX_WGSL_MAX_STORAGE_BINDINGS = 16,

    /* The symbols' buffer has those of a plan, and then the number of a dispatch's first group. */
    GX_WGSL_SYMBOL_BYTES = 1 << 16,
    GX_WGSL_FIRST_GROUP_OFFSET = GX_WGSL_SYMBOL_BYTES - 16,
    GX_WGSL_MAX_SYMBOLS = GX_WGSL_FIRST_GROUP_OFFSET / 8,

    GX_WGSL_WORK_FACTORS = 4,
    GX_WGSL_MAX_SHADER_SYMBOLS = 252,
    GX_WGSL_STEP_QUERIES = 4, /* those of one workgroup */
    GX_WGSL_GEMV_ROWS = 8,
    GX_WGSL_MAX_ATTENTION_WIDTH = 256,
    GX_WGSL_MAX_JOINED_GROUPS = 256,
    GX_WGSL_SCRATCH_BYTES = GX_WGSL_MAX_JOINED_GROUPS * (GX_WGSL_MAX_ATTENTION_WIDTH + 4) * 16,
    GX_WGSL_WIDEST_ACCESS = 16 /* in bytes; every binding's size is a multiple of it */
};

/* The launch buffer, followed by the number of each symbol that the shader reads. */
typedef struct gx_wgsl_launch {
    uint32_t first_site;
    uint32_t probe_iterations; /* 2, out of the compiler's sight */
    uint32_t zeros[2];         /* likewise */
} gx_wgsl_launch;

typedef struct gx_wgsl_fault_word {
    uint16_t is_claimed;
    uint16_t has_cut_loop; /* the driver ended some loop early */
    uint32_t site;
    int64_t value;
} gx_wgsl_fault_word;

typedef struct gx_wgsl_target {
    uint32_t max_threads;      /* in a workgroup; a power of two, at least 256 */
    uint32_t storage_bindings; /* in a shader */
    uint32_t shared_bytes;     /* in a workgroup; at least 16 KiB */
    uint64_t binding_limit;    /* in bytes */
    uint64_t buffer_limit;
    int64_t loop_limit;   /* iterations of all loops in one thread; 0 for no limit */
    bool divides_exactly; /* floats, as IEEE 754 does */
    bool has_subgroups;   /* the feature was granted */
    bool has_halves;      /* so was shader-f16, and float16 behaves as IEEE 754 says */
    bool favours_cpu;     /* few wide threads are faster than many that cooperate */

    /* Its compiler refuses a barrier unless it can prove that all threads reach it, as WGSL asks.
     * It takes private variables and writable storage to differ between threads. */
    bool checks_uniformity;
} gx_wgsl_target;

/* The part of a slot that one binding holds. Most slots are one binding range. */
typedef struct gx_wgsl_binding_range {
    size_t slot;
    uint64_t offset;
    uint64_t limit; /* on its size */
} gx_wgsl_binding_range;

typedef struct gx_wgsl_shader {
    const char *source;
    const char *variant;  /* such as "matmul 64x64" */
    const gx_dim *groups; /* how many workgroups it needs; more do no harm */

    /* Their product is roughly how many multiply-adds of a matmul would take as long. */
    const gx_dim *work[GX_WGSL_WORK_FACTORS];

    /* If not NULL, the workgroups leave results in the device's scratch buffer, and then this many
     * run the entry point `join`. */
    const gx_dim *joining_groups;
    size_t range_count;
    gx_wgsl_binding_range ranges[GX_WGSL_MAX_STORAGE_BINDINGS];
    bool has_fault_word;
    size_t symbol_count;
    const size_t *symbols;
} gx_wgsl_shader;

static inline size_t gx_wgsl_binding_count(const gx_wgsl_shader *shader) {
    return GX_WGSL_FIRST_RANGE_BINDING + shader->range_count + shader->has_fault_word +
           (shader->joining_groups != NULL);
}

/* What fusion may ask of shaders for the target. */
gx_fusion_policy gx_wgsl_fusion_policy(const gx_wgsl_target *target);

/* Runs under the guard of the algebra's arena, and may record guards. Returns NULL, or the reason
 * why the target cannot run the kernel. */
const char *gx_wgsl_generate(gx_algebra *algebra, const gx_wgsl_target *target,
                             const gx_kernel *kernel, gx_wgsl_shader *out);

/* NULL, or the reason why shaders cannot hold a type. */
const char *gx_wgsl_refuse_type(gx_dtype type);

#endif
