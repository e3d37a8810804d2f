#include "ir/ops/interpolation.h"

#include "ir/ops/statistics.h"

const gx_expr *gx_filter_weight(gx_algebra *algebra, gx_filter filter, const gx_expr *distance,
                                double sharpness) {
    const gx_expr *away = gx_abs(algebra, distance);
    const gx_expr *zero = gx_like(algebra, away, 0);
    const gx_expr *past_one = gx_affine(algebra, away, 1, -1);
    if (filter == GX_FILTER_LINEAR)
        return gx_maximum(algebra, gx_neg(algebra, past_one), zero);

    /* Keys' cubic, factored so that it is exactly 0 at the neighbouring pixels. */
    const gx_expr *past_two = gx_minimum(algebra, gx_affine(algebra, away, 1, -2), zero);
    const gx_expr *inner = gx_affine(
        algebra, gx_mul(algebra, gx_affine(algebra, away, sharpness + 2, -1), away), 1, -1);
    const gx_expr *outer = gx_affine(algebra, gx_mul(algebra, past_two, past_two), sharpness, 0);
    return gx_mul(algebra, past_one,
                  gx_expr_select(algebra, gx_less(algebra, past_one, zero), inner, outer));
}

const gx_expr *gx_weighted(gx_algebra *algebra, const gx_expr *weight, const gx_expr *value) {
    const gx_expr *zero = gx_like(algebra, weight, 0);
    return gx_expr_select(algebra, gx_equal(algebra, weight, zero), zero,
                          gx_mul(algebra, weight, gx_expr_cast(algebra, weight->type, value)));
}

static const gx_expr *last_pixel(gx_algebra *algebra, gx_dtype type, const gx_dim *extent) {
    return gx_expr_index(algebra, type, gx_dim_affine(algebra, extent, 1, -1));
}

const gx_expr *gx_pixel_is_inside(gx_algebra *algebra, const gx_expr *pixel, const gx_dim *extent) {
    return gx_and(algebra, gx_less_equal(algebra, gx_like(algebra, pixel, 0), pixel),
                  gx_less_equal(algebra, pixel, last_pixel(algebra, pixel->type, extent)));
}

/* The last clamp is in integers, since a float may not hold the extent exactly. */
const gx_dim *gx_pixel_index(gx_algebra *algebra, const gx_expr *pixel, const gx_dim *extent) {
    const gx_expr *whole =
        gx_expr_cast(algebra, GX_I32, gx_clamp(algebra, pixel, 0, 0x1.fffffep30));
    return gx_dim_from_data(
        algebra, gx_minimum(algebra, whole, last_pixel(algebra, GX_I32, extent)), extent);
}

static const gx_expr *mirror(gx_algebra *algebra, gx_border border, const gx_expr *pixel,
                             const gx_dim *extent) {
    bool is_at_edge = border == GX_BORDER_MIRROR_AT_EDGE;
    double margin = is_at_edge ? 0.5 : 0;
    const gx_dim *span = gx_dim_max(algebra, gx_dim_affine(algebra, extent, 1, is_at_edge ? 0 : -1),
                                    gx_dim_constant(algebra, 1));
    const gx_expr *period = gx_expr_index(algebra, pixel->type, gx_dim_affine(algebra, span, 2, 0));
    const gx_expr *phase = gx_expr_binary(
        algebra, GX_EXPR_REM, gx_abs(algebra, gx_affine(algebra, pixel, 1, margin)), period);
    return gx_affine(algebra, gx_minimum(algebra, phase, gx_sub(algebra, period, phase)), 1,
                     -margin);
}

gx_neighborhood gx_neighborhood_of(gx_algebra *algebra, const gx_sampler *sampler,
                                   const gx_dim *const *plane, const gx_expr *const *point) {
    size_t rank = sampler->image->rank - 2;
    bool is_nearest = sampler->filter == GX_FILTER_NEAREST;
    int64_t radius = gx_filter_radius(sampler->filter);
    const gx_dim *widths[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *tap[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < rank; axis++)
        widths[axis] = gx_dim_constant(algebra, is_nearest ? 1 : 2 * radius);
    gx_neighborhood around = {gx_axis_new(algebra, gx_dim_product(algebra, widths, rank))};
    gx_dim_unflatten(algebra, around.taps.index, widths, rank, tap);

    const gx_dim *at[GX_MAX_PRIM_RANK] = {plane[0], plane[1]};
    const gx_expr *weight = gx_like(algebra, point[0], 1);
    const gx_expr *inside = gx_expr_integer(algebra, GX_BOOL, 1);
    for (size_t axis = 0; axis < rank; axis++) {
        const gx_dim *extent = sampler->image->shape[2 + axis];
        const gx_expr *pixel =
            gx_expr_unary(algebra, is_nearest ? GX_EXPR_ROUND : GX_EXPR_FLOOR, point[axis]);
        if (!is_nearest) {
            const gx_dim *offset = gx_dim_affine(algebra, tap[axis], 1, 1 - radius);
            pixel = gx_add(algebra, pixel, gx_expr_index(algebra, pixel->type, offset));
            weight = gx_mul(algebra, weight,
                            gx_filter_weight(algebra, sampler->filter,
                                             gx_sub(algebra, pixel, point[axis]), -0.75));
        }
        if (sampler->border == GX_BORDER_ZEROS)
            inside = gx_and(algebra, inside, gx_pixel_is_inside(algebra, pixel, extent));
        else if (sampler->border != GX_BORDER_REPEATED)
            pixel = mirror(algebra, sampler->border, pixel, extent);
        at[2 + axis] = gx_pixel_index(algebra, pixel, extent);
    }
    const gx_expr *value =
        gx_expr_cast(algebra, weight->type, gx_expr_load(algebra, sampler->image, at));
    around.term =
        gx_expr_select(algebra, inside, gx_mul(algebra, weight, value), gx_like(algebra, value, 0));
    return around;
}

const gx_expr *gx_interpolate(gx_algebra *algebra, const gx_sampler *sampler,
                              const gx_dim *const *plane, const gx_expr *const *point) {
    gx_neighborhood around = gx_neighborhood_of(algebra, sampler, plane, point);
    return gx_short_sum(algebra, around.taps, around.term);
}
