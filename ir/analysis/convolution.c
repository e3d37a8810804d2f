#include "ir/analysis/convolution.h"

#include "base/dtype.h"
#include "ir/analysis/reads.h"

#include <stdlib.h>

#define LARGEST_DILATION 16

/* Takes the last of `digits` as an axis, which has one point if there is none. */
static gx_axis take_digit(gx_algebra *algebra, gx_digits *digits) {
    return gx_axis_new(algebra, digits->count > 0 ? digits->extents[--digits->count]
                                                  : gx_dim_constant(algebra, 1));
}

static gx_axis take_rest(gx_algebra *algebra, gx_digits digits) {
    return gx_axis_new(algebra, gx_dim_product(algebra, digits.extents, digits.count));
}

static const gx_dim *join(gx_algebra *algebra, const gx_dim *outer, gx_axis inner) {
    return gx_dim_add(algebra, gx_dim_mul(algebra, outer, inner.extent), inner.index);
}

/* Whether `*element` uses `place` and `tap` only as place + dilation * tap. If so it is rewritten
 * for the axis of that sum. */
static bool slides(gx_algebra *algebra, const gx_expr **element, gx_axis place, gx_axis tap,
                   int64_t dilation, gx_window_side *out) {
    int64_t reach = (tap.extent->constant - 1) * llabs(dilation);
    gx_axis pixel = gx_axis_new(algebra, gx_dim_affine(algebra, place.extent, 1, reach));
    const gx_dim *shift = gx_dim_affine(algebra, tap.index, dilation, dilation < 0 ? reach : 0);
    const gx_expr *moved =
        gx_expr_at(algebra, *element, place.index, gx_dim_sub(algebra, pixel.index, shift));
    if (gx_expr_uses(algebra, moved, tap.index))
        return false;
    *element = moved;
    *out = (gx_window_side){place.extent, pixel, tap.extent->constant, dilation};
    return true;
}

/* Takes the last of the depth's digits if it is the taps along `place`. `element` has what is left
 * of the depth as `*outer`. */
static gx_window_side find_side(gx_algebra *algebra, const gx_expr **element, gx_axis place,
                                gx_digits *digits, gx_axis *outer) {
    gx_window_side side = {place.extent, place, 1, 1};
    gx_digits rest = *digits;
    gx_axis tap = take_digit(algebra, &rest);
    if (digits->count == 0 || !gx_dim_is_constant(tap.extent, NULL))
        return side;
    gx_axis further = take_rest(algebra, rest);
    const gx_expr *split =
        gx_expr_at(algebra, *element, outer->index, join(algebra, further.index, tap));
    for (int64_t dilation = -1; dilation <= LARGEST_DILATION; dilation++) {
        if (dilation != 0 && slides(algebra, &split, place, tap, dilation, &side)) {
            *element = split;
            *digits = rest;
            *outer = further;
            break;
        }
    }
    return side;
}

/* Pixels that no tap reaches are computed too, so nothing may depend on data or be able to fault.
 */
gx_convolution *gx_convolution_find(gx_algebra *algebra, const gx_kernel *kernel) {
    const gx_matmul *matmul = &kernel->matmul;
    gx_digits rows = matmul->row_digits;
    gx_digits depth = matmul->depth_digits;
    gx_reads reads = gx_reads_of(algebra, matmul->left.value);
    bool has_indices = reads.has_integers && (gx_dtype_bits(matmul->operand_type) > 8 ||
                                              !matmul->left.read || matmul->left.page_table);
    if (depth.count < 2 || matmul->is_gemv || reads.has_faults || has_indices)
        return NULL;
    gx_axis x = take_digit(algebra, &rows);
    gx_axis y = take_digit(algebra, &rows);
    gx_axis channel = take_digit(algebra, &depth);
    gx_convolution found = {.image = take_rest(algebra, rows), .plane = take_rest(algebra, depth)};
    const gx_dim *from[] = {kernel->row.index, matmul->depth.index};
    const gx_dim *to[] = {join(algebra, join(algebra, found.image.index, y), x),
                          join(algebra, found.plane.index, channel)};
    const gx_expr *element =
        gx_expr_rewrite(algebra, matmul->left.value, &(gx_rewrite){GX_COUNT(from), from, to});
    found.across = find_side(algebra, &element, x, &depth, &found.plane);
    found.down = find_side(algebra, &element, y, &depth, &found.plane);
    if (found.across.taps * found.down.taps == 1)
        return NULL;
    found.pixel = (gx_operand){.value = element, .along = channel};
    gx_convolution *out = GX_NEW(gx_algebra_arena(algebra), gx_convolution);
    *out = found;
    return out;
}
