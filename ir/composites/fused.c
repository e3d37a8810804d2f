/* What ONNX Runtime's optimisers make of a bias, an activation and their neighbours. */
#include "ir/composites/composite.h"

static void spell_bias_dropout(gx_spelling *spelling) {
    gx_spell(spelling, "y, mask = Dropout<@seed>(Add(x, bias), ratio, training_mode);");
    if (gx_spelling_has(spelling, "residual"))
        gx_spell(spelling, "y = Add(y, residual);");
}

/* The rows of `bias` each serve several neighbouring rows of x, or else all of them repeat. */
static void spell_bias_softmax(gx_spelling *spelling) {
    int64_t axis = gx_node_int(spelling->node, "axis", 1);
    bool is_inner = gx_node_int(spelling->node, "is_inner_broadcast", 0) != 0;
    gx_spell(
        spelling,
        "row = Max(ReduceProd(Shape<start = %" PRId64 ">(x)), 1);"
        "repeats = Reshape(Div(Size(x), Max(Size(bias), 1)), [1]);"
        "bias = Expand(Reshape(bias, Concat<axis = 0>(%s, row)), Concat<axis = 0>(repeats, %s));"
        "y = Softmax/11<axis = %" PRId64 ">(Add(x, Reshape<allowzero = 1>(bias, Shape(x))));",
        axis, is_inner ? "[-1, 1]" : "[-1]", is_inner ? "[1]" : "[1, 1]", axis);
}

/* Softmax is the only activation that is ever fused so. It has no alpha, beta or gamma. */
static void spell_matmul_activation(gx_spelling *spelling) {
    if (!gx_node_string_is(spelling->node, "activation", "", "Softmax"))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "the activation '%.80s' is not supported",
                         gx_node_string(spelling->node, "activation", ""));
}

static void spell_swiglu(gx_spelling *spelling) {
    gx_spell_real_attribute(spelling, "activation_alpha", 1);
    gx_spell(spelling, "like = gate;");
    if (!gx_spelling_has(spelling, "up")) {
        gx_spell_requirement(spelling, "gate", "Equal(Mod(Shape<start = -1>(gate), 2), 0)",
                             "the last axis must have two halves");
        gx_spell(spelling, "gate, up = Split<axis = -1, num_outputs = 2>(gate);");
    }
    gx_spell(spelling, "gate = CastLike(gate, 0.0); up = CastLike(up, 0.0);");
    if (gx_node_float(spelling->node, "limit", 0) > 0)
        gx_spell(spelling, "gate = Min(gate, @limit); up = Clip(up, Neg(@limit), @limit);");
    if (gx_node_float(spelling->node, "activation_beta", 0) != 0)
        gx_spell(spelling, "up = Add(up, @activation_beta);");
    gx_spell(spelling, "gate = Mul(gate, Sigmoid(Mul(gate, activation_alpha)));");
    if (gx_node_int(spelling->node, "round_activation", 0))
        gx_spell(spelling, "gate = CastLike(CastLike(gate, like), 0.0);");
    gx_spell(spelling, "y = CastLike(Mul(gate, up), like);");
}

static void spell_scaled_silu(gx_spelling *spelling) {
    gx_spell_real_attribute(spelling, "alpha", 1);
    gx_spell(spelling, "y = CastLike(Mul(CastLike(x, 0.0), CastLike(%s, 0.0)), x);",
             gx_spelling_has(spelling, "scale") ? "scale" : "alpha");
}

static const gx_composite composites[] = {
    {"BiasAdd", "x bias skip", "y", "y = Add(Add(x, bias), skip);"},
    {"BiasDropout", "x bias residual? ratio? training_mode?", "y mask", NULL, spell_bias_dropout},
    {"BiasSoftmax", "x bias", "y", NULL, spell_bias_softmax},
    {"BiasSplitGelu", "x bias", "y",
     "half = Div(Shape<start = -1>(x), 2);"
     "left, right = Split<axis = -1>(Add(x, bias), Concat<axis = 0>(half, half));"
     "y = Mul(left, Gelu(right));"},
    {"FusedMatMulActivation", "a b", "y",
     "y = Softmax<axis = @activation_axis>("
     "    ms.FusedMatMul<@alpha, @transA, @transB, @transBatchA, @transBatchB>(a, b));",
     spell_matmul_activation},
    {"GemmFastGelu", "x w bias?", "y", "y = ms.FastGelu(MatMul(x, w), bias);"},
    {"ScaledSiLU", "x scale?", "y", "y = Mul(y, Sigmoid(y));", spell_scaled_silu},
    {"SwiGLU", "gate up?", "y", NULL, spell_swiglu},
};

const gx_composite_family gx_composites_fused = {"com.microsoft", composites, GX_COUNT(composites)};
