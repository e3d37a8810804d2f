/* Turns the primitives of one stage into kernels: what is inlined, what is stored, and how. */
#ifndef GX_IR_FUSION_FUSION_H
#define GX_IR_FUSION_FUSION_H

#include "ir/kernel.h"

/* What a backend can run. What it has no tuned kernel for becomes maps and row kernels. */
typedef struct gx_fusion_policy {
    bool has_matmul;
    int64_t max_attention_width; /* of a head, in keys and in values; 0 for no attention kernel */
    int64_t max_float32_attention_width; /* 0 if it is the same */
    size_t max_slots;                    /* buffers in one kernel */
    gx_dtype f32_operand_type;           /* for float32 matmuls and attention: f32, f16 or bf16 */
    bool rounds_to_tf32; /* float32 operands are rounded to 10 bits of fraction as stored */

    /* The depth that tensor cores take at once, to which convolutions are padded; 0 for none. */
    int64_t depth_step;

    /* The most rows, and rows times depth in 16 bits, of a GEMV; 0 for none. */
    int64_t gemv_rows;
    int64_t gemv_elements;
    bool has_float32_gemv;

    /* The codes of quantised weights should lie side by side along the depth. */
    bool wants_code_lines;

    /* Beyond so many rows of float32, they are better decoded before each matmul; 0 for never. */
    int64_t float32_coded_rows;

    /* A matmul whose weights data chooses for each batch may be a GEMV, and may be gated. */
    bool has_expert_matmuls;

    int64_t max_delta_rule_depth; /* 0 for no such kernel */
    bool chains_norms;            /* see norm_chains.c */

    /* Attention with no more scores than this gains less from a summary of its mask than the
     * launch costs that makes one. */
    int64_t few_scores;

    /* The fewest tokens of a batch whose padding is worth leaving out; 0 if kernels would not stop
     * at their `needed_rows`. */
    int64_t packed_tokens;

    bool has_gated_matmul;  /* a matmul may have `has_pairs` and `is_gated` */
    int64_t decode_queries; /* the most for which attention appends to its own caches */
    bool decodes_in_pages;  /* also where those are paged, and so it may have `cold_appends` */

    /* The rows from which matmuls are at their quickest, if that takes more than some hundred. */
    int64_t ample_rows;

    /* The most neighbouring windows that one point of a map computes together, or 0. */
    int64_t window_tile;

    /* Other large maps get such tiles too, where their elements have work in common. */
    bool shares_work;

    /* If not 0, long folds across memory are split into partial ones of at most this length. */
    int64_t partial_length;

    /* Formulas are evaluated a tile at a time in vector loops, as on the CPU. Irregular indices
     * then cost more than a copy that makes them regular. */
    bool evaluates_tiles;

    /* Long scans and sorts are cut into chunks, and their kernels may have all that gx_scan and
     * gx_sort can say. */
    bool splits_orders;

    /* If not 0, a deep product with few tiles is split along its depth for this many blocks. */
    int64_t depth_blocks;

    /* The most units of a recurrent layer that takes its gates and its state in one step, and has a
     * gx_cell; 0 for none. */
    int64_t widest_layer;

    /* If not 0, weights are packed in panels of at most this many columns: see gx_panels. */
    int64_t panel_columns;

    /* Sums of dequantised 8-bit codes become exact sums of integers: see bytes.c. */
    bool has_byte_products;
    int64_t byte_panel_columns; /* if not 0, their weights are packed as bytes, in such panels */

    /* Matmuls instead take the codes themselves, and attention may have a `weight`: see codes.c.
     * Floats of 8 bits are multiplied as float16, unless it has products of those too. */
    bool has_code_products;
    bool has_float8_products;

    int64_t correction_bytes; /* the most that a stage spends on gx_matmul's `corrections` */
} gx_fusion_policy;

typedef struct gx_schedule {
    size_t buffer_count;
    const gx_buffer *const *buffers;

    /* The first `setup_count` each fill one prepared buffer, from constant and prepared ones and
     * no symbol; they run only if no earlier plan has made it. The rest run every time. */
    size_t kernel_count;
    size_t setup_count;
    const gx_kernel *kernels;

    /* For each output asked for; no two are the same. An append to a state has the state's. */
    const gx_buffer *const *outputs;
} gx_schedule;

/* Schedules all that `outputs` need. It may record guards. It leaves the primitives as they are,
 * and everything that it makes lives in the algebra's arena. */
gx_status gx_fuse(gx_algebra *algebra, const gx_fusion_policy *policy, gx_prim *const *outputs,
                  size_t output_count, gx_schedule *out, gx_error *error);

#endif
