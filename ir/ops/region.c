/* Operators on boxes in an image: RoiAlign, MaxRoiPool and NonMaxSuppression. */
#include "ir/ops/families.h"
#include "ir/ops/interpolation.h"
#include "ir/ops/statistics.h"

#include <math.h>

enum {
    BOXES = 1,
    SAMPLE_INDICES
};

/* `bins` are the height and width of the output; each box is `columns` numbers. */
static gx_status infer_pooled(const gx_inference *inference, const int64_t *bins, int64_t columns) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *image = inference->inputs[0];
    GX_TRY(gx_rule_one_type(inference, 0, BOXES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 4, 4));
    GX_TRY(gx_rule_rank(inference, BOXES, 2, 2));
    const gx_dim *const *boxes = inference->inputs[BOXES]->shape;
    GX_TRY(gx_rule_size_is(inference, "the length of a box", boxes[1],
                           gx_dim_constant(algebra, columns)));
    const gx_dim *shape[4] = {boxes[0], image->shape[1]};
    for (size_t axis = 0; axis < 2; axis++) {
        if (bins[axis] < 1 || bins[axis] > INT32_MAX)
            return gx_rule_refuse(inference, "the output's height and width must be from 1 to %d",
                                  INT32_MAX);
        if (gx_dim_equal_to(algebra, image->shape[2 + axis], 0))
            return gx_rule_refuse(inference, "the image has no pixels");
        shape[2 + axis] = gx_dim_constant(algebra, bins[axis]);
    }
    return gx_rule_output(inference, 0, image->type, 4, shape);
}

static const gx_expr *box_entry(gx_lowering *lowering, const gx_prim *result, size_t column) {
    return gx_lower_load_along(lowering, lowering->sources[BOXES], result->index, 1,
                               gx_dim_constant(lowering->algebra, (int64_t)column));
}

/* An edge in pixels. After `skipped` numbers, a box is left, top, right and bottom. */
static const gx_expr *box_edge(gx_lowering *lowering, const gx_prim *result, size_t skipped,
                               size_t axis, bool is_end) {
    return gx_affine(lowering->algebra,
                     box_entry(lowering, result, skipped + 1 - axis + (is_end ? 2 : 0)),
                     gx_node_float(lowering->node, "spatial_scale", 1), 0);
}

/* ---- RoiAlign ---- */

static gx_status infer_align(const gx_inference *inference) {
    static const char *const modes[] = {"avg", "max", NULL};
    static const char *const transforms[] = {"half_pixel", "output_half_pixel", NULL};
    const gx_node *node = inference->node;
    const int64_t bins[] = {gx_node_int(node, "output_height", 1),
                            gx_node_int(node, "output_width", 1)};
    int64_t samples = gx_node_int(node, "sampling_ratio", 0);
    size_t choice = 0;
    GX_TRY(gx_rule_choice(inference, "mode", modes, &choice));
    GX_TRY(gx_rule_choice(inference, "coordinate_transformation_mode", transforms, &choice));
    if (samples > INT16_MAX)
        return gx_rule_refuse(inference, "sampling_ratio must be at most %d", INT16_MAX);
    GX_TRY(infer_pooled(inference, bins, 4));
    GX_TRY(gx_rule_type(inference, SAMPLE_INDICES, GX_TYPES_SIGNED));
    return gx_rule_shape_is(inference, SAMPLE_INDICES, 1, inference->inputs[BOXES]->shape);
}

/* The samples of the result's bin along one axis. */
typedef struct bin_samples {
    const gx_expr *start;
    const gx_expr *width;
    const gx_expr *count;
    const gx_expr *first; /* of those that `steps` visits */
    gx_axis steps;
} bin_samples;

/* A loop from `first` to `end`, which are whole numbers, of at most `most` turns. */
static gx_axis loop_between(gx_algebra *algebra, const gx_expr *first, const gx_expr *end,
                            const gx_dim *most) {
    return gx_axis_new(algebra, gx_pixel_index(algebra, gx_sub(algebra, end, first),
                                               gx_dim_affine(algebra, most, 1, 1)));
}

static const gx_expr *floor_of(gx_algebra *algebra, const gx_expr *value) {
    return gx_expr_unary(algebra, GX_EXPR_FLOOR, value);
}

/* With a sample for each pixel, they lie over half a pixel apart. Those far outside the image are
 * all 0, so one stands for them, and a huge box takes no longer than one that fits. */
static void adapt_samples(gx_algebra *algebra, bin_samples *bin, const gx_dim *extent) {
    enum {
        MARGIN = 3
    };
    bin->count = gx_relu(algebra, gx_expr_unary(algebra, GX_EXPR_CEIL, bin->width));
    const gx_expr *density = gx_div(algebra, bin->count, bin->width);
    const gx_expr *before = gx_mul(algebra, gx_affine(algebra, bin->start, -1, -MARGIN), density);
    const gx_expr *past =
        gx_affine(algebra, gx_expr_index(algebra, before->type, extent), 1, MARGIN);
    const gx_expr *end = gx_mul(algebra, gx_sub(algebra, past, bin->start), density);
    bin->first = gx_relu(algebra, gx_minimum(algebra, floor_of(algebra, before),
                                             gx_affine(algebra, bin->count, 1, -1)));
    end = gx_maximum(algebra, floor_of(algebra, end), gx_affine(algebra, bin->first, 1, 1));
    bin->steps = loop_between(algebra, bin->first, gx_minimum(algebra, end, bin->count),
                              gx_dim_affine(algebra, extent, 2, 6 * (int64_t)MARGIN));
}

static bin_samples sample_bin(gx_lowering *lowering, const gx_prim *result, size_t axis,
                              int64_t count) {
    gx_algebra *algebra = lowering->algebra;
    const char *otherwise = lowering->node->opset >= 16 ? "half_pixel" : "";
    bool is_centered = gx_node_string_is(lowering->node, "coordinate_transformation_mode",
                                         otherwise, "half_pixel");
    double shift = is_centered ? -0.5 : 0;
    const gx_expr *start = gx_affine(algebra, box_edge(lowering, result, 0, axis, false), 1, shift);
    const gx_expr *end = gx_affine(algebra, box_edge(lowering, result, 0, axis, true), 1, shift);
    const gx_expr *length = gx_sub(algebra, end, start);
    if (!is_centered)
        length = gx_maximum(algebra, length, gx_like(algebra, length, 1));
    const gx_expr *width =
        gx_div(algebra, length, gx_expr_index(algebra, result->type, result->shape[2 + axis]));
    const gx_expr *number = gx_expr_index(algebra, result->type, result->index[2 + axis]);
    bin_samples bin = {gx_add(algebra, start, gx_mul(algebra, number, width)), width,
                       gx_like(algebra, width, (double)count)};
    if (count <= 0)
        adapt_samples(algebra, &bin, lowering->sources[0]->shape[2 + axis]);
    return bin;
}

/* The steps are ONNX Runtime's, so that a sample on the image's edge is rounded to the same side.
 */
static const gx_expr *sample_place(gx_algebra *algebra, const bin_samples *bin,
                                   const gx_dim *step) {
    const gx_expr *number = gx_expr_index(algebra, bin->width->type, step);
    number = bin->first ? gx_add(algebra, number, bin->first) : number;
    const gx_expr *middle = gx_affine(algebra, number, 1, 0.5);
    return gx_add(algebra, bin->start,
                  gx_div(algebra, gx_mul(algebra, middle, bin->width), bin->count));
}

/* A bin with no samples gives 0. */
static const gx_expr *fold_adaptively(gx_algebra *algebra, const bin_samples *bins, gx_expr_op fold,
                                      const gx_expr *value) {
    value = gx_expr_reduce(algebra, fold, bins[0].steps,
                           gx_expr_reduce(algebra, fold, bins[1].steps, value));
    const gx_expr *count = gx_mul(algebra, bins[0].count, bins[1].count);
    const gx_expr *zero = gx_like(algebra, count, 0);
    return gx_expr_select(algebra, gx_less(algebra, zero, count),
                          fold == GX_EXPR_ADD ? gx_div(algebra, value, count) : value, zero);
}

static gx_status lower_align(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    int64_t count = gx_node_int(lowering->node, "sampling_ratio", 0);
    gx_sampler sampler = {lowering->sources[0], GX_FILTER_LINEAR, GX_BORDER_REPEATED};
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_data_index sample = gx_lower_data_index(
        lowering, gx_expr_load(algebra, lowering->sources[SAMPLE_INDICES], result->index),
        sampler.image->shape[0], false);
    const bin_samples bins[] = {sample_bin(lowering, result, 0, count),
                                sample_bin(lowering, result, 1, count)};
    const gx_dim *steps[] = {bins[0].steps.index, bins[1].steps.index};
    gx_axis samples = {0};
    if (count > 0) {
        const gx_dim *grid[] = {gx_dim_constant(algebra, count), gx_dim_constant(algebra, count)};
        samples = gx_axis_new(algebra, gx_dim_product(algebra, grid, 2));
        gx_dim_unflatten(algebra, samples.index, grid, 2, steps);
    }

    const gx_expr *point[2];
    const gx_expr *is_near = gx_expr_integer(algebra, GX_BOOL, 1);
    for (size_t axis = 0; axis < 2; axis++) {
        const gx_dim *extent = sampler.image->shape[2 + axis];
        const gx_expr *place = sample_place(algebra, &bins[axis], steps[axis]);
        const gx_expr *last =
            gx_expr_index(algebra, place->type, gx_dim_affine(algebra, extent, 1, -1));
        const gx_expr *is_within =
            gx_and(algebra, gx_less_equal(algebra, gx_like(algebra, place, -1), place),
                   gx_less_equal(algebra, place, gx_expr_index(algebra, place->type, extent)));
        is_near = gx_and(algebra, is_near, is_within);
        point[axis] = gx_minimum(algebra, gx_relu(algebra, place), last);
    }
    const gx_dim *plane[] = {sample.index, result->index[1]};
    gx_neighborhood around = gx_neighborhood_of(algebra, &sampler, plane, point);
    bool averages = gx_node_string_is(lowering->node, "mode", "avg", "avg");
    gx_expr_op fold = averages ? GX_EXPR_ADD : GX_EXPR_MAX;
    const gx_expr *value = averages ? gx_short_sum(algebra, around.taps, around.term)
                                    : gx_expr_reduce(algebra, fold, around.taps, around.term);
    value = gx_expr_select(algebra, is_near, value, gx_like(algebra, value, 0));
    if (count > 0)
        value = gx_affine(algebra, gx_expr_reduce(algebra, fold, samples, value),
                          averages ? 1 / (double)(count * count) : 1, 0);
    else
        value = fold_adaptively(algebra, bins, fold, value);
    result->body = gx_lower_checked(lowering, &sample, value);
    return GX_OK;
}

/* ---- MaxRoiPool ---- */

static gx_status infer_max_pool(const gx_inference *inference) {
    const int64_t bins[] = {gx_node_int_at(inference->node, "pooled_shape", 0, 0),
                            gx_node_int_at(inference->node, "pooled_shape", 1, 0)};
    return infer_pooled(inference, bins, 5);
}

static const gx_expr *round_half_away(gx_algebra *algebra, const gx_expr *value) {
    const gx_expr *size =
        gx_expr_unary(algebra, GX_EXPR_FLOOR, gx_affine(algebra, gx_abs(algebra, value), 1, 0.5));
    return gx_expr_select(algebra, gx_less(algebra, value, gx_like(algebra, value, 0)),
                          gx_neg(algebra, size), size);
}

/* A loop over the pixels that overlap the result's bin along one axis. */
static gx_axis loop_over_bin(gx_lowering *lowering, const gx_prim *result, size_t axis,
                             const gx_dim **pixel) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *extent = lowering->sources[0]->shape[2 + axis];
    const gx_expr *start = round_half_away(algebra, box_edge(lowering, result, 1, axis, false));
    const gx_expr *end = round_half_away(algebra, box_edge(lowering, result, 1, axis, true));
    const gx_expr *length = gx_affine(algebra, gx_relu(algebra, gx_sub(algebra, end, start)), 1, 1);
    const gx_expr *size =
        gx_div(algebra, length, gx_expr_index(algebra, result->type, result->shape[2 + axis]));
    const gx_expr *bin = gx_expr_index(algebra, result->type, result->index[2 + axis]);
    const gx_expr *first = floor_of(algebra, gx_mul(algebra, bin, size));
    const gx_expr *past =
        gx_expr_unary(algebra, GX_EXPR_CEIL, gx_mul(algebra, gx_affine(algebra, bin, 1, 1), size));
    first = gx_relu(algebra, gx_add(algebra, first, start));
    past = gx_minimum(algebra, gx_add(algebra, past, start),
                      gx_expr_index(algebra, result->type, extent));
    gx_axis steps = loop_between(algebra, first, past, extent);
    *pixel = gx_pixel_index(
        algebra, gx_add(algebra, first, gx_expr_index(algebra, result->type, steps.index)), extent);
    return steps;
}

static gx_status lower_max_pool(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *image = lowering->sources[0];
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_data_index sample =
        gx_lower_data_index(lowering, box_entry(lowering, result, 0), image->shape[0], false);
    const gx_dim *at[4] = {sample.index, result->index[1]};
    gx_axis down = loop_over_bin(lowering, result, 0, &at[2]);
    gx_axis across = loop_over_bin(lowering, result, 1, &at[3]);
    const gx_expr *peak = gx_expr_reduce(
        algebra, GX_EXPR_MAX, down,
        gx_expr_reduce(algebra, GX_EXPR_MAX, across, gx_expr_load(algebra, image, at)));
    const gx_expr *nothing = gx_like(algebra, peak, -INFINITY);
    peak =
        gx_expr_select(algebra, gx_equal(algebra, peak, nothing), gx_like(algebra, peak, 0), peak);
    result->body = gx_lower_checked(lowering, &sample, peak);
    return GX_OK;
}

/* ---- NonMaxSuppression ---- */

static gx_status infer_suppression(const gx_inference *inference) {
    GX_TRY(gx_rule_one_type(inference, 0, 1, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 1, 3, 3));
    const gx_dim *const *scores = inference->inputs[1]->shape;
    const gx_dim *boxes[] = {scores[0], scores[2], gx_dim_constant(inference->algebra, 4)};
    GX_TRY(gx_rule_shape_is(inference, 0, 3, boxes));
    for (size_t limit = 2; limit < inference->node->input_count; limit++) {
        GX_TRY(gx_rule_type(inference, limit, limit == 2 ? GX_TYPES_SIGNED : GX_TYPES_FLOAT));
        GX_TRY(gx_rule_single(inference, limit));
    }
    return gx_infer_open(inference);
}

static const gx_op ops[] = {
    {"RoiAlign", 10, {3, 3}, 0, infer_align, lower_align},
    {"MaxRoiPool", 1, {2, 2}, 0, infer_max_pool, lower_max_pool},
    {"NonMaxSuppression", 10, {2, 5}, 0, infer_suppression, NULL},
};

const gx_op_family gx_ops_region = {"", ops, GX_COUNT(ops)};
