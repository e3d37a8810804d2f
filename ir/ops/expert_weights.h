/* The weights of one of the projections of MoE or QMoE: [experts, columns, depth], in any format.
 */
#ifndef GX_IR_OPS_EXPERT_WEIGHTS_H
#define GX_IR_OPS_EXPERT_WEIGHTS_H

#include "ir/ops/routing.h"

typedef enum gx_projection_number {
    GX_FC1,
    GX_FC2,
    GX_FC3
} gx_projection_number;

/* The first four are in the order of `quant_type`'s choices. */
typedef enum gx_expert_format {
    GX_EXPERTS_INTEGER,
    GX_EXPERTS_MXFP4,
    GX_EXPERTS_NVFP4,
    GX_EXPERTS_FP8,
    GX_EXPERTS_FLOAT
} gx_expert_format;

/* The order of an expert's codes in memory. */
typedef enum gx_expert_order {
    GX_ORDER_ALONG_DEPTH,
    GX_ORDER_ALONG_COLUMNS,
    GX_ORDER_CUTLASS /* interleaved for the mixed-input GEMM of sm_80 */
} gx_expert_order;

typedef struct gx_projection {
    gx_expert_format format;
    int64_t bits; /* of a code; 8 where each weight is an element */

    /* Inputs, or GX_NO_INPUT. */
    size_t weights;
    size_t bias;
    size_t scales;
    size_t zero_points;
    size_t global_scale;

    /* The caller sets these, each from 1 to 2^35. */
    int64_t experts;
    int64_t columns;
    int64_t depth;

    int64_t block; /* steps of the depth that share a scale */
    gx_expert_order order;
} gx_projection;

/* Finds a projection's format and inputs. It is absent if its `weights` are left out. */
gx_status gx_rule_find_projection(const gx_inference *inference, gx_projection_number number,
                                  gx_projection *out);

/* Checks the inputs of all of a node's projections against their sizes, and completes them. */
gx_status gx_rule_projections(const gx_inference *inference, gx_projection *projections,
                              size_t count);

/* Rows [groups, rows, depth] times the weights of each group's expert, plus its bias, in float32.
 */
gx_prim *gx_lower_projection(gx_lowering *lowering, const gx_projection *projection, gx_prim *rows,
                             const gx_groups *groups);

#endif
