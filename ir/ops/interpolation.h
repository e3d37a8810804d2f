/* Reading an image between its pixels. */
#ifndef GX_IR_OPS_INTERPOLATION_H
#define GX_IR_OPS_INTERPOLATION_H

#include "ir/ops/lower.h"

typedef enum gx_filter {
    GX_FILTER_NEAREST,
    GX_FILTER_LINEAR,
    GX_FILTER_CUBIC
} gx_filter;

/* How many pixels to either side a linear or cubic filter reaches. */
static inline int64_t gx_filter_radius(gx_filter filter) {
    return filter == GX_FILTER_CUBIC ? 2 : 1;
}

/* The weight of a pixel at a signed `distance`. `sharpness` is the cubic's coefficient. */
const gx_expr *gx_filter_weight(gx_algebra *algebra, gx_filter filter, const gx_expr *distance,
                                double sharpness);

/* `weight` * `value` in the weight's type, but 0 for a weight of 0, even if the value is infinite.
 */
const gx_expr *gx_weighted(gx_algebra *algebra, const gx_expr *weight, const gx_expr *value);

/* Whether a float is from 0 to `extent` - 1. */
const gx_expr *gx_pixel_is_inside(gx_algebra *algebra, const gx_expr *pixel, const gx_dim *extent);

/* A whole float as an index, moved to the nearest one that is below a positive `extent`. */
const gx_dim *gx_pixel_index(gx_algebra *algebra, const gx_expr *pixel, const gx_dim *extent);

/* What lies outside the image. A mirror is at the edge of the outer pixels, or at their centres. */
typedef enum gx_border {
    GX_BORDER_ZEROS,
    GX_BORDER_REPEATED,
    GX_BORDER_MIRROR_AT_EDGE,
    GX_BORDER_MIRROR_AT_CENTER
} gx_border;

typedef struct gx_sampler {
    gx_prim *image; /* [batch, channels, spatial...], not empty */
    gx_filter filter;
    gx_border border;
} gx_sampler;

/* The weighted pixels round a point, to be folded along `taps`. */
typedef struct gx_neighborhood {
    gx_axis taps;
    const gx_expr *term;
} gx_neighborhood;

/* `plane` is a sample and a channel; `point` has a float for each spatial axis. */
gx_neighborhood gx_neighborhood_of(gx_algebra *algebra, const gx_sampler *sampler,
                                   const gx_dim *const *plane, const gx_expr *const *point);

/* Their sum, in the type of `point`. */
const gx_expr *gx_interpolate(gx_algebra *algebra, const gx_sampler *sampler,
                              const gx_dim *const *plane, const gx_expr *const *point);

#endif
