/* Operators on images whose channels come last. The transposes cost nothing: they are views, and
 * fusion picks the order of each temporary's axes itself. */
#include "ir/composites/composite.h"

/* No shape is known while loading, but the attributes or the weights tell the rank. */
static size_t image_rank(const gx_spelling *spelling) {
    static const char *const lists[] = {"kernel_shape", "strides", "dilations"};
    size_t rank = 4;
    const gx_value *weights = gx_writer_value(&spelling->writer, "w");
    if (weights && weights->constant)
        rank = weights->constant->rank;
    for (size_t index = 0; index < GX_COUNT(lists); index++) {
        const gx_attribute *list =
            gx_node_attribute(spelling->node, lists[index], GX_ATTRIBUTE_INTS);
        rank = list ? list->count + 2 : rank;
    }
    return rank < GX_MAX_RANK ? rank : GX_MAX_RANK;
}

static void move_channels(gx_spelling *spelling, const char *name, bool to_end) {
    if (!gx_spelling_has(spelling, name))
        return;
    size_t rank = image_rank(spelling);
    const char *order = "0";
    for (size_t axis = 0; axis + 1 < rank; axis++)
        order = gx_arena_printf(spelling->scratch, "%s, %zu", order,
                                1 + (to_end ? axis + 1 : axis + rank - 2) % (rank - 1));
    gx_spell(spelling, "%s = Transpose<perm = [%s]>(%s);", name, order, name);
}

/* `text` makes y from x, both with channels first. */
static void spell_between_transposes(gx_spelling *spelling, bool is_last, const char *text) {
    if (is_last)
        move_channels(spelling, "x", false);
    gx_spell(spelling, "%s", text);
    if (is_last)
        move_channels(spelling, "y", true);
}

static void spell_conv(gx_spelling *spelling) {
    gx_writer_alias(&spelling->writer, "kernel", "w");
    move_channels(spelling, "kernel", false);
    spell_between_transposes(spelling, true, "y = Conv<*>(x, kernel, bias);");
}

static void spell_fused_conv(gx_spelling *spelling) {
    move_channels(spelling, "residual", false);
    spell_between_transposes(spelling, true, "y = ms.FusedConv<*>(x, w, bias, residual);");
}

static void spell_max_pool(gx_spelling *spelling) {
    spell_between_transposes(spelling, true, "y = MaxPool<*>(x);");
}

static void spell_quantized_conv(gx_spelling *spelling) {
    spell_between_transposes(
        spelling, gx_node_int(spelling->node, "channels_last", 0) != 0,
        "y = QLinearConv<@auto_pad, @dilations, @group, @kernel_shape, @pads, @strides>("
        "    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias);");
}

static bool has_channels_last(const gx_spelling *spelling) {
    return gx_node_int(spelling->node, "channels_last", 1) != 0;
}

/* As PyTorch exports it, with each group as one row, which lets SiLU join the norm's kernel. */
static void spell_group_norm(gx_spelling *spelling) {
    int64_t activation = gx_node_int(spelling->node, "activation", 0);
    if ((activation != 0 && activation != 1) || gx_node_int(spelling->node, "groups", 0) < 1)
        gx_spell_refusal(spelling, GX_INVALID_MODEL,
                         "'groups' must be positive, and 'activation' 0, or 1 for SiLU");
    gx_spell_requirement(spelling, "x", "Equal(Size(Shape(x)), 4)", "the input must have 4 axes");
    if (has_channels_last(spelling))
        move_channels(spelling, "x", false);
    gx_spell(spelling, "groups = Reshape(@groups, [1]); channels = Shape<start = 1, end = 2>(x);");
    gx_spell_requirement(spelling, "x", "Equal(Mod(channels, groups), 0)",
                         "'groups' does not divide the channels");
    gx_spell(spelling,
             "row = Mul(Div(channels, groups), ReduceProd(Shape<start = 2>(x)));"
             "y = Reshape<allowzero = 1>(x, Concat<axis = 0>(Shape<end = 1>(x), groups, row));"
             "y = InstanceNormalization<@epsilon>(y, Expand(1.0, groups), Expand(0.0, groups));"
             "y = Reshape<allowzero = 1>(y, Shape(x));"
             "by_channel = Concat<axis = 0>(channels, [1, 1]);"
             "y = Add(Mul(y, Reshape(CastLike(gamma, x), by_channel)),"
             "        Reshape(CastLike(beta, x), by_channel));");
    if (activation)
        gx_spell(spelling, "y = Mul(y, Sigmoid(y));");
    if (has_channels_last(spelling))
        move_channels(spelling, "y", true);
}

/* `skip` is like x, or has only the axes of the batch and the channels. */
static void spell_skip_group_norm(gx_spelling *spelling) {
    bool is_last = has_channels_last(spelling);
    gx_spell(spelling,
             "pixels = Slice(Concat<axis = 0>(Shape<%s>(skip), [1, 1]), [0], [2]);"
             "sum = Add(x, Reshape<allowzero = 1>(skip, Concat<axis = 0>(%s)));",
             is_last ? "start = 1, end = -1" : "start = 2",
             is_last ? "Shape<end = 1>(skip), pixels, Shape<start = -1>(skip)"
                     : "Shape<end = 2>(skip), pixels");
    if (gx_spelling_has(spelling, "bias"))
        gx_spell(spelling, "sum = Add(sum, %s);", is_last ? "bias" : "Unsqueeze(bias, [1, 2])");
    gx_spell(spelling, "x = sum;");
    spell_group_norm(spelling);
}

static const gx_composite composites[] = {
    {"GroupNorm", "x gamma beta", "y", NULL, spell_group_norm},
    {"NhwcConv", "x w bias?", "y", NULL, spell_conv},
    {"NhwcFusedConv", "x w bias? residual?", "y", NULL, spell_fused_conv},
    {"NhwcMaxPool", "x", "y", NULL, spell_max_pool},
    {"QLinearConv", "x x_scale x_zero w w_scale w_zero y_scale y_zero bias?", "y", NULL,
     spell_quantized_conv},
    {"SkipGroupNorm", "x gamma beta skip bias?", "y sum", NULL, spell_skip_group_norm},
};

const gx_composite_family gx_composites_channels_last = {"com.microsoft", composites,
                                                         GX_COUNT(composites)};
