/* Operators that read an image at points given as data: GridSample and DeformConv, and AffineGrid,
 * which makes such points. */
#include "ir/ops/conv.h"
#include "ir/ops/families.h"
#include "ir/ops/interpolation.h"

#include <inttypes.h>

static gx_status check_has_pixels(const gx_inference *inference) {
    const gx_fact *image = inference->inputs[0];
    for (size_t axis = 2; axis < image->rank; axis++)
        if (gx_dim_equal_to(inference->algebra, image->shape[axis], 0))
            return gx_rule_refuse(inference, "the image has no pixels");
    return GX_OK;
}

/* ---- GridSample ---- */

static gx_status read_sampler(const gx_inference *inference, gx_sampler *out) {
    static const char *const modes[] = {"linear", "bilinear", "cubic", "bicubic", "nearest", NULL};
    static const gx_filter filters[] = {GX_FILTER_LINEAR, GX_FILTER_CUBIC, GX_FILTER_NEAREST};
    static const char *const borders[] = {"zeros", "border", "reflection", NULL};
    size_t mode = 0;
    size_t border = 0;
    *out = (gx_sampler){0};
    GX_TRY(gx_rule_choice(inference, "mode", modes, &mode));
    GX_TRY(gx_rule_choice(inference, "padding_mode", borders, &border));
    *out = (gx_sampler){NULL, filters[mode / 2], (gx_border)border};
    if (border == GX_BORDER_MIRROR_AT_EDGE && gx_node_int(inference->node, "align_corners", 0))
        out->border = GX_BORDER_MIRROR_AT_CENTER;
    return GX_OK;
}

static gx_status infer_grid_sample(const gx_inference *inference) {
    const gx_fact *image = inference->inputs[0];
    const gx_fact *grid = inference->inputs[1];
    gx_sampler sampler;
    GX_TRY(read_sampler(inference, &sampler));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMERIC));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    GX_TRY(gx_rule_rank(inference, 1, image->rank, image->rank));
    GX_TRY(check_has_pixels(inference));
    gx_shape expected = gx_shape_of(grid);
    expected.dims[0] = image->shape[0];
    expected.dims[image->rank - 1] = gx_dim_constant(inference->algebra, (int64_t)image->rank - 2);
    GX_TRY(gx_rule_shape_is(inference, 1, expected.rank, expected.dims));
    return gx_rule_image_output(inference, 0, image->type, image->shape[1], image->rank - 2,
                                grid->shape + 1);
}

static gx_status lower_grid_sample(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_sampler sampler;
    GX_TRY(read_sampler(&inference, &sampler));
    sampler.image = lowering->sources[0];
    bool aligns_corners = gx_node_int(lowering->node, "align_corners", 0) != 0;
    size_t rank = sampler.image->rank - 2;

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *at[GX_MAX_RANK] = {result->index[0]};
    for (size_t axis = 0; axis < rank; axis++)
        at[1 + axis] = result->index[2 + axis];
    const gx_expr *point[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < rank; axis++) {
        at[1 + rank] = gx_dim_constant(algebra, (int64_t)(rank - 1 - axis));
        const gx_expr *given = gx_expr_load(algebra, lowering->sources[1], at);
        given = result->type == GX_F64 ? gx_expr_cast(algebra, GX_F64, given) : given;
        const gx_dim *span =
            gx_dim_affine(algebra, sampler.image->shape[2 + axis], 1, aligns_corners ? -1 : 0);
        const gx_expr *twice = gx_mul(algebra, gx_affine(algebra, given, 1, 1),
                                      gx_expr_index(algebra, given->type, span));
        point[axis] = gx_affine(algebra, twice, 0.5, aligns_corners ? 0 : -0.5);
    }
    result->body = gx_expr_cast(algebra, result->type,
                                gx_interpolate(algebra, &sampler, result->index, point));
    return GX_OK;
}

/* ---- AffineGrid ---- */

static gx_status infer_affine_grid(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    gx_sizes sizes;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_sizes(inference, 1, NULL, &sizes));
    if (sizes.count != 4 && sizes.count != 5)
        return gx_rule_refuse(inference, "size has %zu entries, but must have 4 or 5", sizes.count);
    int64_t rank = (int64_t)sizes.count - 2;
    const gx_dim *matrices[] = {sizes.items[0], gx_dim_constant(algebra, rank),
                                gx_dim_constant(algebra, rank + 1)};
    GX_TRY(gx_rule_shape_is(inference, 0, 3, matrices));
    gx_shape shape = {1, {sizes.items[0]}};
    GX_TRY(gx_rule_append(inference, &shape, (size_t)rank, sizes.items + 2));
    GX_TRY(gx_rule_append(inference, &shape, 1, &matrices[1]));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

/* From -1 to 1 along an axis of the grid. */
static const gx_expr *normalized_place(gx_lowering *lowering, const gx_prim *grid, size_t axis) {
    gx_algebra *algebra = lowering->algebra;
    bool aligns_corners = gx_node_int(lowering->node, "align_corners", 0) != 0;
    if (aligns_corners && gx_dim_equal_to(algebra, grid->shape[axis], 1))
        return gx_expr_real(algebra, grid->type, -1);
    const gx_dim *from_center =
        gx_dim_sub(algebra, gx_dim_affine(algebra, grid->index[axis], 2, 1), grid->shape[axis]);
    const gx_dim *span = gx_dim_affine(algebra, grid->shape[axis], 1, aligns_corners ? -1 : 0);
    return gx_div(algebra, gx_expr_index(algebra, grid->type, from_center),
                  gx_expr_index(algebra, grid->type, span));
}

static gx_status lower_affine_grid(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    size_t rank = result->rank - 2;
    for (size_t column = 0; column <= rank; column++) {
        const gx_dim *at[] = {result->index[0], result->index[rank + 1],
                              gx_dim_constant(algebra, (int64_t)column)};
        const gx_expr *term = gx_expr_load(algebra, lowering->sources[0], at);
        if (column < rank)
            term = gx_mul(algebra, term, normalized_place(lowering, result, rank - column));
        result->body = column == 0 ? term : gx_add(algebra, result->body, term);
    }
    return GX_OK;
}

/* ---- DeformConv ---- */

enum {
    WEIGHTS = 1,
    OFFSETS,
    BIAS,
    MASK
};

/* An input of shape [batch, `channels`, places...]. */
static gx_status check_per_place(const gx_inference *inference, size_t input,
                                 const gx_dim *channels) {
    gx_shape shape = gx_shape_of(&inference->outputs[0]);
    shape.dims[1] = channels;
    return gx_rule_shape_is(inference, input, shape.rank, shape.dims);
}

static gx_status infer_deform_conv(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    gx_conv conv;
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_conv(inference, WEIGHTS, &conv));
    GX_TRY(check_has_pixels(inference));
    GX_TRY(gx_rule_conv_output(inference, &conv, inference->inputs[0]->type, BIAS));
    int64_t groups = gx_node_int(inference->node, "offset_group", 1);
    if (groups < 1 || !gx_dim_multiple_of(algebra, inference->inputs[0]->shape[1], groups))
        return gx_rule_refuse(
            inference, "offset_group is %" PRId64 ", which does not divide the channels", groups);
    const gx_dim *taps = gx_dim_affine(
        algebra, gx_dim_product(algebra, conv.window.kernel, conv.window.rank), groups, 0);
    GX_TRY(check_per_place(inference, MASK, taps));
    return check_per_place(inference, OFFSETS,
                           gx_dim_affine(algebra, taps, (int64_t)conv.window.rank, 0));
}

/* What each tap reads, as [batch, channels, taps, places...]. */
static gx_prim *gather_taps(gx_lowering *lowering, const gx_window *window) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *image = lowering->sources[0];
    gx_prim *mask = gx_lower_source(lowering, MASK);
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {image->shape[0], image->shape[1],
                                             gx_dim_product(algebra, window->kernel, window->rank)};
    for (size_t axis = 0; axis < window->rank; axis++)
        shape[3 + axis] = window->places[axis];
    gx_prim *map = gx_lower_map(lowering, image->type, 3 + window->rank, shape);

    const gx_dim *groups = gx_dim_constant(algebra, gx_node_int(lowering->node, "offset_group", 1));
    const gx_dim *group = gx_dim_div(algebra, gx_dim_mul(algebra, map->index[1], groups),
                                     gx_dim_max(algebra, shape[1], groups));
    const gx_dim *entry = gx_dim_add(algebra, gx_dim_mul(algebra, group, shape[2]), map->index[2]);
    const gx_dim *at[GX_MAX_RANK] = {map->index[0], entry};
    const gx_dim *tap[GX_MAX_RANK];
    const gx_dim *pixel[GX_MAX_RANK];
    for (size_t axis = 0; axis < window->rank; axis++)
        at[2 + axis] = map->index[3 + axis];
    gx_dim_unflatten(algebra, map->index[2], window->kernel, window->rank, tap);
    gx_window_locate(algebra, window, at + 2, tap, pixel);

    const gx_expr *point[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < window->rank; axis++) {
        const gx_dim *channel = gx_dim_affine(algebra, entry, (int64_t)window->rank, (int64_t)axis);
        point[axis] =
            gx_add(algebra, gx_expr_index(algebra, map->type, pixel[axis]),
                   gx_lower_load_along(lowering, lowering->sources[OFFSETS], at, 1, channel));
    }
    gx_sampler sampler = {image, GX_FILTER_LINEAR, GX_BORDER_ZEROS};
    map->body = gx_interpolate(algebra, &sampler, map->index, point);
    if (mask)
        map->body = gx_mul(algebra, map->body, gx_expr_load(algebra, mask, at));
    return map;
}

static gx_status lower_deform_conv(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_conv conv;
    GX_TRY(gx_rule_conv(&inference, WEIGHTS, &conv));
    size_t rank = conv.window.rank;
    gx_prim *gathered = gather_taps(lowering, &conv.window);

    const gx_dim *depth[GX_MAX_RANK];
    gx_prim *product = gx_conv_begin(lowering, &conv, gathered->type, depth);
    const gx_dim *at[GX_MAX_PRIM_RANK] = {
        product->index[0],
        gx_dim_add(algebra, gx_dim_mul(algebra, product->index[1], conv.inputs), depth[rank]),
        gx_dim_flatten(algebra, depth, conv.window.kernel, rank)};
    for (size_t axis = 3; axis < product->rank; axis++)
        at[axis] = product->index[axis];
    gx_prim *sums = gx_conv_end(lowering, &conv, product, gx_expr_load(algebra, gathered, at),
                                lowering->sources[WEIGHTS]);
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body =
        gx_conv_add_bias(lowering, gx_expr_load(algebra, sums, result->index), BIAS, result);
    return GX_OK;
}

static const gx_op ops[] = {
    {"GridSample", 16, {2, 2}, 0, infer_grid_sample, lower_grid_sample},
    {"AffineGrid", 20, {2, 2}, GX_INPUT(1), infer_affine_grid, lower_affine_grid},
    {"DeformConv", 19, {3, 5}, 0, infer_deform_conv, lower_deform_conv},
};

const gx_op_family gx_ops_sampling = {"", ops, GX_COUNT(ops)};
