/* A window that slides over the spatial axes of an image, and the layers built on it. */
#ifndef GX_BACKENDS_CPU_REF_WINDOW_H
#define GX_BACKENDS_CPU_REF_WINDOW_H

#include "backends/cpu_ref/support.h"

typedef struct gx_ref_window {
    size_t rank;
    const int64_t *image;  /* sizes without padding */
    const int64_t *places; /* how many places the window stops at */
    const int64_t *kernel;
    int64_t stride[GX_MAX_RANK];
    int64_t dilation[GX_MAX_RANK];
    int64_t before[GX_MAX_RANK];
    int64_t after[GX_MAX_RANK];
} gx_ref_window;

/* Borrows the sizes. A `kernel` of NULL is the node's `kernel_shape`. */
gx_ref_window gx_ref_window_of(const gx_node *node, size_t rank, const int64_t *image,
                               const int64_t *places, const int64_t *kernel);

/* What a tap reads along one axis; outside the image where it reads padding. */
static inline int64_t gx_ref_window_pixel(const gx_ref_window *window, size_t axis, int64_t place,
                                          int64_t tap) {
    return place * window->stride[axis] - window->before[axis] + tap * window->dilation[axis];
}

/* The position in one channel of the image that a tap reads, or -1 for padding. */
int64_t gx_ref_window_position(const gx_ref_window *window, const int64_t *place,
                               const int64_t *tap);

/* Doubles in the shape of `like`, each the bias of its channel; zeros if `bias` is NULL. */
double *gx_ref_channel_biases(const gx_ref_call *call, const gx_tensor *bias,
                              const gx_tensor *like);

/* Each gives doubles in the shape of `like`, with the node's attributes. The convolution adds
 * `bias` unless that is NULL. */
gx_status gx_ref_convolve(const gx_ref_call *call, const gx_tensor *image, const gx_tensor *weights,
                          const gx_tensor *bias, const gx_tensor *like, double **out);
double *gx_ref_average_windows(const gx_ref_call *call, const gx_tensor *image,
                               const gx_tensor *like, bool is_global);

#endif
