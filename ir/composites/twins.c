/* Operators of com.microsoft that came before a standard one that does the same. */
#include "ir/composites/composite.h"

static void spell_range(gx_spelling *spelling) {
    if (!gx_spelling_has(spelling, "delta"))
        gx_spell(spelling, "delta = CastLike(1, start);");
}

/* Padding only cuts the ends off the whole result. */
static void spell_dynamic_pads(gx_spelling *spelling) {
    gx_spell(spelling, "y = ConvTranspose<*>(x, w, bias);");
    if (gx_spelling_has(spelling, "pads") &&
        gx_node_string_is(spelling->node, "auto_pad", "NOTSET", "NOTSET"))
        gx_spell(spelling, "y = Pad(y, Neg(pads), _, Range(2, Size(Shape(x)), 1));");
}

/* PyTorch's unfold: y[..., place, ..., k] = x[..., place * step + k, ...] */
static void spell_unfold(gx_spelling *spelling) {
    int64_t axis = gx_node_int(spelling->node, "dim", -1);
    if (gx_node_int(spelling->node, "step", 1) < 1 || gx_node_int(spelling->node, "size", 0) < 1 ||
        axis < -GX_MAX_RANK || axis >= GX_MAX_RANK) {
        gx_spell_refusal(spelling, GX_INVALID_MODEL,
                         "'size' and 'step' must be positive, and 'dim' an axis");
        return;
    }
    gx_spell_int_attribute(spelling, "step", 1);
    gx_spell(spelling,
             "before = Shape<end = %" PRId64 ">(x); length = Gather(Shape(x), [%" PRId64 "]);"
             "after = Slice(Shape<start = %" PRId64 ">(x), [1], [%d]);",
             axis, axis, axis, GX_MAX_RANK);
    gx_spell_requirement(spelling, "x", "LessOrEqual(@size, length)",
                         "'size' is longer than the axis");
    gx_spell(spelling,
             "starts = Range(0, Squeeze(Add(Sub(length, @size), 1)), step);"
             "rows = Reshape<allowzero = 1>("
             "    x, Concat<axis = 0>(ReduceProd(before), length, ReduceProd(after)));"
             "windows = Gather<axis = 1>(rows, Add(Unsqueeze(starts, [1]), Range(0, @size, 1)));"
             "y = Reshape<allowzero = 1>(Transpose<perm = [0, 1, 3, 2]>(windows),"
             "    Concat<axis = 0>(before, Shape(starts), after, Reshape(@size, [1])));");
}

/* The last axis holds the real and imaginary parts, and the signal's axes come before it. */
static int64_t signal_rank(gx_spelling *spelling) {
    int64_t rank = gx_node_int(spelling->node, "signal_ndim", 1);
    if (rank >= 1 && rank <= 3 && gx_node_int(spelling->node, "onesided", 1) == 1 &&
        gx_node_int(spelling->node, "normalized", 0) == 0)
        return rank;
    gx_spell_refusal(spelling, GX_INVALID_MODEL,
                     "'signal_ndim' must be from 1 to 3, 'onesided' 1 and 'normalized' 0");
    return 0;
}

static void spell_rfft(gx_spelling *spelling) {
    gx_spell(spelling, "y = DFT<onesided = 1>(Unsqueeze(x, [-1]));");
    for (int64_t axis = signal_rank(spelling); axis > 1; axis--)
        gx_spell(spelling, "y = DFT(y, _, %" PRId64 ");", -1 - axis);
}

static void spell_irfft(gx_spelling *spelling) {
    for (int64_t axis = signal_rank(spelling); axis > 1; axis--)
        gx_spell(spelling, "x = DFT<inverse = 1>(x, _, %" PRId64 ");", -1 - axis);
    gx_spell(spelling, "y = Squeeze(DFT<inverse = 1, onesided = 1>(x), [-1]);");
}

static void spell_complex_product(gx_spelling *spelling) {
    gx_spell(spelling, "a, b = Split<axis = -1>(left, [1, 1]);"
                       "c, d = Split<axis = -1>(right, [1, 1]);");
    if (gx_node_is(spelling->node, "ComplexMulConj"))
        gx_spell(spelling, "d = Neg(d);");
    gx_spell(spelling,
             "y = Concat<axis = -1>(Sub(Mul(a, c), Mul(b, d)), Add(Mul(a, d), Mul(b, c)));");
}

static const gx_composite composites[] = {
    {"ComplexMul", "left right", "y", NULL, spell_complex_product},
    {"ComplexMulConj", "left right", "y", NULL, spell_complex_product},
    {"ConvTransposeWithDynamicPads", "x w pads? bias?", "y", NULL, spell_dynamic_pads},
    {"ExpandDims", "x axis", "y", "y = Unsqueeze(x, Reshape(CastLike(axis, 0), [1]));"},
    {"GatherND", "x indices", "y", "y = GatherND(x, CastLike(indices, 0));"},
    {"GridSample", "x grid", "y", "y = GridSample/16<*>(x, grid);"},
    {"Irfft", "x", "y", NULL, spell_irfft},
    {"Pad", "x pads value?", "y", "y = Pad<*>(x, Reshape(pads, [-1]), value);"},
    {"Range", "start limit delta?", "y",
     "y = Range(Reshape(start, []), Reshape(limit, []), Reshape(delta, []));", spell_range},
    {"Rfft", "x", "y", NULL, spell_rfft},
    /* Its last two inputs concern only gradients. */
    {"TorchEmbedding", "table indices padding_idx? scale_grad_by_freq?", "y",
     "y = Gather(table, indices);"},
    {"Trilu", "x k?", "y", "y = Trilu<*>(x, k);"},
    {"UnfoldTensor", "x", "y", NULL, spell_unfold},
    {"Unique", "x", "y places counts", "y, firsts, places, counts = Unique<sorted = 0>(x);"},
};

const gx_composite_family gx_composites_twins = {"com.microsoft", composites, GX_COUNT(composites)};
