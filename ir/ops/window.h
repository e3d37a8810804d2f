/* A window that slides over the spatial axes of an image: convolutions, pools and Col2Im. */
#ifndef GX_IR_OPS_WINDOW_H
#define GX_IR_OPS_WINDOW_H

#include "ir/ops/lower.h"

/* Along each axis, tap t of the window at place p reads p * stride + t * dilation - before. */
typedef struct gx_window {
    size_t rank;
    const gx_dim *image[GX_MAX_RANK];
    const gx_dim *places[GX_MAX_RANK];
    const gx_dim *kernel[GX_MAX_RANK];
    const gx_dim *before[GX_MAX_RANK];
    const gx_dim *after[GX_MAX_RANK];
    int64_t stride[GX_MAX_RANK];
    int64_t dilation[GX_MAX_RANK];
    bool may_overhang; /* the last place may reach past the padding, as under `ceil_mode` */
} gx_window;

/* Reads the node's attributes for an image of `rank` spatial sizes, and finds the places. A
 * `kernel` of NULL is taken from `kernel_shape`. */
gx_status gx_rule_window(const gx_inference *inference, size_t rank, const gx_dim *const *image,
                         const gx_dim *const *kernel, gx_window *out);

/* The other way round, as for ConvTranspose: finds the image that has the given places. */
gx_status gx_rule_window_transposed(const gx_inference *inference, size_t rank,
                                    const gx_dim *const *places, const gx_dim *const *kernel,
                                    gx_window *out);

/* An output of shape [batch, channels, spatial...]. */
gx_status gx_rule_image_output(const gx_inference *inference, size_t output, gx_dtype type,
                               const gx_dim *channels, size_t rank, const gx_dim *const *spatial);

/* The distance from the first tap to the last, inclusive. */
const gx_dim *gx_window_span(gx_algebra *algebra, const gx_window *window, size_t axis);

/* Writes the coordinates that a tap reads, and returns whether they are inside the image. */
const gx_expr *gx_window_locate(gx_algebra *algebra, const gx_window *window,
                                const gx_dim *const *place, const gx_dim *const *tap,
                                const gx_dim **coordinates);

/* A new loop over all the taps, which writes the coordinates of each. */
gx_axis gx_window_taps(gx_algebra *algebra, const gx_window *window, const gx_dim **tap);

/* Sets `quotient` to `distance` / `step`, and returns whether that is exact and below `count`. */
const gx_expr *gx_window_divide(gx_algebra *algebra, const gx_dim *distance, int64_t step,
                                const gx_dim *count, const gx_dim **quotient);

#endif
