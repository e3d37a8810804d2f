/* Folds over some axes of a primitive: what norms, softmaxes and losses are built from. */
#ifndef GX_IR_OPS_STATISTICS_H
#define GX_IR_OPS_STATISTICS_H

#include "ir/ops/lower.h"

/* Bit k stands for axis k. */
typedef uint32_t gx_axis_set;

#define GX_AXIS(axis) ((gx_axis_set)1 << (axis))
#define GX_AXES_FROM(axis) (~(gx_axis_set)0 << (axis))

/* A map with size 1 along the folded axes, and one loop over them. The caller sets its body. */
typedef struct gx_statistic {
    gx_prim *map;
    gx_axis axis;
    const gx_dim *at[GX_MAX_PRIM_RANK]; /* in the source, at each step of the loop */
} gx_statistic;

gx_statistic gx_statistic_begin(gx_lowering *lowering, gx_dtype type, const gx_prim *source,
                                gx_axis_set axes);

/* The mean of `term` along an axis. */
const gx_expr *gx_mean(gx_algebra *algebra, gx_axis axis, const gx_expr *term);

/* The sum of `term` along an axis. A few terms are written out, which leaves no loop. */
const gx_expr *gx_short_sum(gx_algebra *algebra, gx_axis axis, const gx_expr *term);

/* The mean of a primitive over some axes, in its computing type. */
gx_prim *gx_lower_mean(gx_lowering *lowering, gx_prim *source, gx_axis_set axes);

/* Each broadcasts to the source. Without `mean`, the variance is the mean square. */
typedef struct gx_moments {
    gx_prim *mean;
    gx_prim *variance;
    gx_prim *inverse_deviation; /* 1 / sqrt(variance + epsilon) */
} gx_moments;

gx_moments gx_lower_moments(gx_lowering *lowering, gx_prim *source, gx_axis_set axes,
                            bool is_centered, double epsilon);

/* Sets `inverse_deviation` from `variance`. */
void gx_moments_invert(gx_lowering *lowering, gx_moments *moments, double epsilon);

/* An element of the source less the mean, and that times the inverse deviation. */
const gx_expr *gx_centered(gx_lowering *lowering, gx_prim *source, const gx_moments *moments,
                           const gx_dim *const *at);
const gx_expr *gx_standardized(gx_lowering *lowering, gx_prim *source, const gx_moments *moments,
                               const gx_dim *const *at);

/* `value` * `scale` + `bias`. Either may be NULL; both broadcast to the element of `map`. */
const gx_expr *gx_scale_and_shift(gx_lowering *lowering, const gx_expr *value, gx_prim *scale,
                                  gx_prim *bias, const gx_prim *map);

/* Makes `source`, converted and reshaped, the result for an output if the node has that. */
void gx_lower_optional(gx_lowering *lowering, size_t output, gx_prim *source);

/* Makes `axis` the last one: by moving it there, or by merging it with those after it. */
gx_prim *gx_lower_rows_last(gx_lowering *lowering, gx_prim *source, size_t axis, bool is_flattened);

/* Along the last axis. */
gx_prim *gx_lower_softmax(gx_lowering *lowering, gx_dtype type, gx_prim *source,
                          bool empty_rows_are_zero);
gx_prim *gx_lower_log_softmax(gx_lowering *lowering, gx_dtype type, gx_prim *source);

#endif
