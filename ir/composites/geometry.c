/* Distances, inverse matrices, and crops of images. */
#include "ir/composites/composite.h"

/* |a - b|^2 = |a|^2 + |b|^2 - 2 a.b, which is a matmul. Rounding may leave it below 0. */
static void spell_distances(gx_spelling *spelling) {
    const char *metric = gx_node_string(spelling->node, "metric", "sqeuclidean");
    gx_spell(spelling,
             "lengths = Add(ReduceSumSquare(a, [1]), ReduceSumSquare<keepdims = 0>(b, [1]));"
             "products = Gemm<transB = 1>(a, b);"
             "y = Relu(Sub(lengths, Add(products, products)));");
    if (gx_node_string_is(spelling->node, "metric", NULL, "euclidean"))
        gx_spell(spelling, "y = Sqrt(y);");
    else if (!gx_node_string_is(spelling->node, "metric", metric, "sqeuclidean"))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "the metric '%.80s' is not supported", metric);
}

/* Gauss-Jordan elimination with partial pivoting, of [x | I] to [I | y], a column in each turn. */
static void spell_inverse(gx_spelling *spelling) {
    gx_spell(spelling, "size = Shape<start = -1>(x);");
    gx_spell_requirement(spelling, "x", "Equal(Gather(Shape(x), [-2]), size)",
                         "the matrices must be square");
    gx_spell(
        spelling,
        "wide = gx.Widen(x);"
        "columns = Range(0, Squeeze(size), 1); rows = Unsqueeze(columns, [1]);"
        "both = Concat<axis = -1>(wide, Expand(CastLike(Equal(rows, columns), wide), Shape(x)));");
    gx_spelt_loop loop = {"size", .state = "both"};
    gx_spell_loop_begin(spelling, &loop);
    gx_spell(
        spelling,
        "step = Unsqueeze(turn, [0]);"
        "heights = Where(Less(rows, step), CastLike(-1, both), Abs(Gather<axis = -1>(both, step)));"
        "best = ArgMax<axis = -2>(heights);"
        "top = Gather<axis = -2>(both, step);"
        "pivot = GatherElements<axis = -2>(both, Expand(best, Shape(top)));"
        "pivot = Div(pivot, Gather<axis = -1>(pivot, step));"
        "both = Where(Equal(rows, best), top, both);"
        "both = Where(Equal(rows, step), pivot,"
        "             Sub(both, Mul(Gather<axis = -1>(both, step), pivot)));");
    gx_spell_loop_end(spelling, &loop);
    gx_spell(spelling, "y = CastLike(Slice(both, size, Add(size, size), [-1]), x);");
}

/* Names NAME_inside, and the pixels NAME_low and NAME_high on both sides of each sample with its
 * NAME_share of the way between them. All are [boxes, samples]. The ends are exact, since a sample
 * that rounding put outside the image would get the extrapolation value. */
static void spell_samples(gx_spelling *spelling, const char *name, int axis, bool is_nearest) {
    gx_spell(spelling,
             "from = Gather<axis = 1>(boxes, [%d]); to = Gather<axis = 1>(boxes, [%d]);"
             "edge = CastLike(Sub(Gather(Shape(x), %d), 1), boxes);"
             "count = CastLike(Gather(crop_size, %d), 0);",
             axis, axis + 2, axis + 2, axis);
    gx_spell(spelling, "steps = Range(0, count, 1); last = Sub(count, 1);"
                       "stride = Div(Mul(Sub(to, from), edge), CastLike(Max(last, 1), boxes));"
                       "at = Add(Mul(from, edge), Mul(CastLike(steps, boxes), stride));"
                       "at = Where(Equal(steps, last), Mul(to, edge), at);"
                       "half = CastLike(0.5, boxes); zero = CastLike(0, boxes);"
                       "at = Where(Equal(last, 0), Mul(Mul(half, Add(from, to)), edge), at);"
                       "inside = And(LessOrEqual(zero, at), LessOrEqual(at, edge));"
                       "at = Where(inside, at, zero);");
    if (is_nearest)
        gx_spell(spelling, "at = Where(Less(Sub(at, Floor(at)), half), Floor(at), Ceil(at));");
    gx_spell(spelling,
             "%s_inside = inside; %s_share = Sub(at, Floor(at));"
             "%s_low = CastLike(Floor(at), 0); %s_high = CastLike(Ceil(at), 0);",
             name, name, name, name);
}

/* Names [boxes, channels, rows, columns] of the pixels at these rows and columns. */
static void spell_pixels(gx_spelling *spelling, const char *name, const char *row,
                         const char *column) {
    gx_spell(spelling,
             "places = Add(Unsqueeze(Mul(Add(first_rows, %s), Shape<start = 3>(x)), [2]),"
             "             Unsqueeze(%s, [1]));"
             "%s = Transpose<perm = [0, 3, 1, 2]>(Gather(pixels, places));",
             row, column, name);
}

static void spell_crop_and_resize(gx_spelling *spelling) {
    bool is_nearest = gx_node_string_is(spelling->node, "mode", NULL, "nearest");
    if (!is_nearest && !gx_node_string_is(spelling->node, "mode", "bilinear", "bilinear"))
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "'mode' must be bilinear or nearest");
    gx_spell_real_attribute(spelling, "extrapolation_value", 0);
    gx_spell_requirement(spelling, "boxes", "Equal(Shape<start = 1>(boxes), 4)",
                         "each box must have 4 numbers");
    gx_spell(spelling,
             "boxes = gx.Widen(boxes);"
             "pixels = Flatten<axis = 3>(Transpose<perm = [0, 2, 3, 1]>(gx.Widen(x)));"
             "first_rows = Mul(Unsqueeze(CastLike(samples, 0), [1]), Gather(Shape(x), 2));");
    spell_samples(spelling, "row", 0, is_nearest);
    spell_samples(spelling, "column", 1, is_nearest);
    spell_pixels(spelling, "y", "row_low", "column_low");
    if (!is_nearest) {
        spell_pixels(spelling, "right", "row_low", "column_high");
        spell_pixels(spelling, "below", "row_high", "column_low");
        spell_pixels(spelling, "corner", "row_high", "column_high");
        gx_spell(spelling, "across = Unsqueeze(column_share, [1, 2]);"
                           "y = Add(y, Mul(Sub(right, y), across));"
                           "below = Add(below, Mul(Sub(corner, below), across));"
                           "y = Add(y, Mul(Sub(below, y), Unsqueeze(row_share, [1, 3])));");
    }
    gx_spell(spelling,
             "inside = And(Unsqueeze(row_inside, [1, 3]), Unsqueeze(column_inside, [1, 2]));"
             "y = CastLike(Where(inside, y, CastLike(extrapolation_value, y)), x);");
}

static const gx_composite composites[] = {
    {"CDist", "a b", "y", NULL, spell_distances},
    {"CropAndResize", "x boxes samples crop_size", "y", NULL, spell_crop_and_resize},
    {"Inverse", "x", "y", NULL, spell_inverse},
};

const gx_composite_family gx_composites_geometry = {"com.microsoft", composites,
                                                    GX_COUNT(composites)};
