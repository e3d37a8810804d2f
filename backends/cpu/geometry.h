/* Where the taps of a convolution or a pool lie. A task works this out once, and then has the
 * address of any pixel from a few additions. */
#ifndef GX_BACKENDS_CPU_GEOMETRY_H
#define GX_BACKENDS_CPU_GEOMETRY_H

#include "backends/cpu/nodes.h"
#include "backends/cpu/worker.h"

/* Rows count through this many axes, such as x, y, z and the image, and so do taps. */
#define GX_CPU_SIDES 4

typedef struct gx_cpu_tap {
    int64_t offset;
    gx_cpu_range places[GX_CPU_SIDES]; /* at which it is not padding */
} gx_cpu_tap;

typedef struct gx_cpu_image_side {
    int64_t places;
    int64_t stride;
    int64_t taps;
    int64_t tap_stride;

    /* If not 0, all that matters is the pixel, which is step * place + tap. */
    int64_t step;
    gx_cpu_range pixels; /* those that some tap reads, and that are not padding */
} gx_cpu_image_side;

/* Offsets and strides are in bytes, and sides go innermost first. */
typedef struct gx_cpu_geometry {
    const char *data;
    int64_t origin; /* of the first column of pixel 0, which may be outside the buffer */
    const void *padding;
    gx_cpu_image_side sides[GX_CPU_SIDES];
    int64_t tap_count;
    gx_cpu_tap taps[GX_CPU_MOST_TAPS];
} gx_cpu_geometry;

/* A line of places along the innermost side. */
typedef struct gx_cpu_line {
    int64_t places[GX_CPU_SIDES]; /* of its first row */
    int64_t count;
} gx_cpu_line;

/* `element` is a read, perhaps with a constant for padding. NULL unless it lies side by side along
 * `channel`, and its offset and its mask are linear in the digits of `row` and `tap`. */
const gx_cpu_image *gx_cpu_compile_image(gx_cpu_builder *build, const gx_expr *element, gx_axis row,
                                         gx_axis tap, gx_axis channel);

/* For the worker's batch, from `channel` on. `padding` holds enough of its constant. */
void gx_cpu_find_geometry(gx_cpu_worker *worker, const gx_cpu_image *image, int64_t channel,
                          const void *padding, gx_cpu_geometry *out);

/* The first line of these rows. */
gx_cpu_line gx_cpu_line_at(const gx_cpu_geometry *geometry, gx_cpu_range rows);

/* The offset of a line's place 0, without its first `skipped` sides. */
int64_t gx_cpu_line_offset(const gx_cpu_geometry *geometry, gx_cpu_line line, size_t skipped);

/* Whether a tap meets anything but padding along the line's outer sides. */
bool gx_cpu_tap_meets(const gx_cpu_tap *tap, gx_cpu_line line);

/* Points at `wanted` pixels that lie `stride` apart from `offset`, or at padding if not `real`. */
void gx_cpu_point_along(const gx_cpu_geometry *geometry, int64_t offset, int64_t stride,
                        gx_cpu_range wanted, gx_cpu_range real, const void **starts);

/* Points at each row's pixel, for one tap after another, `pitch` apart. */
void gx_cpu_point_at_taps(const gx_cpu_geometry *geometry, gx_cpu_range rows, gx_cpu_range taps,
                          const void **starts, int64_t pitch);

#endif
