/* Operators of ai.onnx that only ONNX Runtime still knows: those that were experimental before
 * opset 10, which old files of the model zoo hold, and its own copies between devices. */
#include "ir/composites/composite.h"

static void spell_alpha_and_beta(gx_spelling *spelling) {
    gx_spell_real_attribute(spelling, "alpha", 1);
    gx_spell_real_attribute(spelling, "beta", 0);
    gx_spell(spelling, "wide = gx.Widen(x); alpha = CastLike(alpha, wide);"
                       "beta = CastLike(beta, wide);");
}

/* Their schemas give no defaults. */
static void spell_given_alpha_and_beta(gx_spelling *spelling) {
    if (!gx_node_has_attribute(spelling->node, "alpha") ||
        !gx_node_has_attribute(spelling->node, "beta"))
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "'alpha' and 'beta' must be given");
    spell_alpha_and_beta(spelling);
}

static void spell_scale(gx_spelling *spelling) {
    gx_spell_real_attribute(spelling, "scale", 1);
    gx_spell(spelling, "wide = gx.Widen(x); y = Mul(wide, CastLike(scale, wide));");
}

static void spell_image_scaler(gx_spelling *spelling) {
    spell_scale(spelling);
    gx_spell_requirement(spelling, "y", "Equal(Size(Shape(x)), 4)", "the input must have 4 axes");
    if (!gx_node_attribute(spelling->node, "bias", GX_ATTRIBUTE_FLOATS))
        return;
    gx_spell_requirement(spelling, "y", "Equal(Size(@bias), Shape<start = 1, end = 2>(x))",
                         "'bias' must have a value for each channel");
    gx_spell(spelling, "y = Add(y, CastLike(Reshape(@bias, [-1, 1, 1]), y));");
}

static bool has_sizes(const gx_node *node, const char *name, size_t count) {
    const gx_attribute *list = gx_node_attribute(node, name, GX_ATTRIBUTE_INTS);
    for (size_t index = 0; list && index < list->count; index++)
        if (list->ints[index] < 0 || list->ints[index] > INT32_MAX)
            return false;
    return list && list->count == count;
}

/* `border` is left, top, right and bottom. `scale` is the height and width to keep. */
static void spell_crop(gx_spelling *spelling) {
    bool is_sized = gx_node_attribute(spelling->node, "scale", GX_ATTRIBUTE_INTS) != NULL;
    if (!has_sizes(spelling->node, "border", 4) ||
        (is_sized && !has_sizes(spelling->node, "scale", 2)))
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "'border' must be 4 sizes, and 'scale' 2");
    gx_spell(spelling, "size = Shape<start = 2>(x); start = Gather(@border, [1, 0]); end = %s;",
             is_sized ? "Add(start, @scale)" : "Sub(size, Gather(@border, [3, 2]))");
    gx_spell_requirement(spelling, "x",
                         "LessOrEqual(0, ReduceMin(Min(Sub(end, start), Sub(size, end))))",
                         "'border' and 'scale' do not fit the image");
}

static bool is_before_opset_9(const gx_node *node) {
    return node->opset < 9;
}

/* The moments are of the whole batch, as in later opsets. */
static void spell_variance_norm(gx_spelling *spelling) {
    gx_spell(spelling, "axes = %s; y = Sub(x, ReduceMean(x, axes));",
             gx_node_int(spelling->node, "across_channels", 0) ? "[0, 1, 2, 3]" : "[0, 2, 3]");
    gx_spell_requirement(spelling, "y", "Equal(Size(Shape(x)), 4)", "the input must have 4 axes");
    if (gx_node_int(spelling->node, "normalize_variance", 1))
        gx_spell(spelling, "y = Div(y, Sqrt(ReduceMean(Mul(y, y), axes)));");
}

static const gx_composite composites[] = {
    {"Affine", "x", "y", "y = CastLike(Add(Mul(wide, alpha), beta), x);", spell_alpha_and_beta},
    {"Crop", "x", "y", "y = Slice(x, start, end, [2, 3]);", spell_crop},
    {"DynamicSlice", "x starts ends axes?", "y", "y = Slice(x, starts, ends, axes);"},
    {"ImageScaler", "x", "y", "y = CastLike(y, x);", spell_image_scaler},
    {"MeanVarianceNormalization", "x", "y", NULL, spell_variance_norm, is_before_opset_9},
    {"MemcpyFromHost", "x", "x"},
    {"MemcpyToHost", "x", "x"},
    {"ParametricSoftplus", "x", "y", "y = CastLike(Mul(alpha, Softplus(Mul(wide, beta))), x);",
     spell_given_alpha_and_beta},
    {"Scale", "x", "y", "y = CastLike(y, x);", spell_scale},
    {"ScaledTanh", "x", "y", "y = CastLike(Mul(alpha, Tanh(Mul(wide, beta))), x);",
     spell_given_alpha_and_beta},
};

const gx_composite_family gx_composites_experimental = {"", composites, GX_COUNT(composites)};
