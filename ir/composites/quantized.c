/* Operators of com.microsoft on integer codes. */
#include "ir/composites/composite.h"

#include <string.h>

static void spell_integer_product(gx_spelling *spelling) {
    gx_spell(spelling, "a = Cast<to = %d>(a); b = Cast<to = %d>(b);", GX_I32, GX_I32);
    if (gx_spelling_has(spelling, "a_zero"))
        gx_spell(spelling, "a = Sub(a, CastLike(a_zero, a));");
    if (gx_spelling_has(spelling, "b_zero"))
        gx_spell(spelling, "b = Sub(b, CastLike(b_zero, b));");
}

static void spell_output_zero(gx_spelling *spelling) {
    if (!gx_spelling_has(spelling, "y_zero"))
        gx_spell(spelling, "y_zero = CastLike(0, x);");
}

/* ---- Several MatMulNBits of one input, after an optional RMS norm ---- */

static void spell_shared_norm(gx_spelling *spelling, float epsilon) {
    if (gx_spelling_has(spelling, "skip"))
        gx_spell(spelling, "x = Add(x, skip); sum = x;");
    if (!gx_spelling_has(spelling, "gamma"))
        return;
    gx_spell(spelling, "x = RMSNormalization(x, gamma);");
    epsilon = gx_node_float(spelling->node, "epsilon", epsilon);
    const float *value = gx_arena_copy(spelling->writer.arena, &epsilon, 1, sizeof epsilon);
    gx_writer_attach(&spelling->writer,
                     (gx_attribute){"epsilon", GX_ATTRIBUTE_FLOATS, 1, .floats = value});
}

/* `width` is the attribute that has the number of outputs. */
static void spell_block_product(gx_spelling *spelling, const char *name, const char *width) {
    gx_spell(spelling,
             "%s = ms.MatMulNBits<@K, N = @%s, @bits, @block_size>("
             "    x, %s_codes, %s_scales, _, _, %s_bias);",
             name, width, name, name, name);
}

static void spell_gated_layer(gx_spelling *spelling) {
    if (!gx_node_string_is(spelling->node, "activation", "", "silu"))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "the activation '%.80s' is not supported",
                         gx_node_string(spelling->node, "activation", ""));
    if (gx_spelling_has(spelling, "skip") && !gx_spelling_has(spelling, "gamma"))
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "'skip' needs 'norm_scale'");
    spell_shared_norm(spelling, 1e-5F);
    spell_block_product(spelling, "gate", "N");
    spell_block_product(spelling, "up", "N");
}

static void spell_projections(gx_spelling *spelling) {
    spell_shared_norm(spelling, 1e-6F);
    spell_block_product(spelling, "q", "Nq");
    spell_block_product(spelling, "k", "Nkv");
    spell_block_product(spelling, "v", "Nkv");
}

/* ---- The QOrdered operators: int8 with no zero point, in one of cuBLASLt's orders ---- */

enum {
    ORDER_COLUMNS,
    ORDER_ROWS
};

/* The optimiser writes weights by columns and all else by rows. The tiled orders are refused. */
static void spell_ordered(gx_spelling *spelling) {
    const gx_node *node = spelling->node;
    for (size_t index = 0; index < node->attribute_count; index++) {
        const char *name = node->attributes[index].name;
        bool is_of_weights = strcmp(name, "order_B") == 0 || strcmp(name, "order_weight") == 0;
        int wanted = is_of_weights ? ORDER_COLUMNS : ORDER_ROWS;
        if (strncmp(name, "order_", strlen("order_")) == 0 && gx_node_int(node, name, 0) != wanted)
            gx_spell_refusal(spelling, GX_UNSUPPORTED, "'%.80s' is supported only as %d", name,
                             wanted);
    }
    gx_spell(spelling, "zero = Cast<to = %d>(0); x = DequantizeLinear(x, x_scale);", GX_I8);
}

/* Names x times the weights `w`, which have the shape [inputs, outputs] but lie by columns. */
static void spell_projection(gx_spelling *spelling, const char *name, const char *w) {
    gx_spell(spelling,
             "codes = Transpose(Reshape(%s, Gather(Shape(%s), [1, 0])));"
             "%s = MatMul(x, DequantizeLinear(codes, %s_scale));",
             w, w, name, w);
}

static void spell_ordered_matmul(gx_spelling *spelling) {
    spell_ordered(spelling);
    spell_projection(spelling, "y", "w");
    if (gx_spelling_has(spelling, "bias"))
        gx_spell(spelling, "y = Add(y, bias);");
    if (gx_spelling_has(spelling, "c"))
        gx_spell(spelling, "y = Add(y, DequantizeLinear(c, c_scale));");
}

static void spell_rounding(gx_spelling *spelling, const char *name) {
    if (gx_spelling_has(spelling, gx_arena_printf(spelling->scratch, "%s_scale", name)))
        gx_spell(spelling, "%s = DequantizeLinear(QuantizeLinear(%s, %s_scale, zero), %s_scale);",
                 name, name, name, name);
}

/* The weights' shapes say all that `qkv_hidden_sizes` does. */
static void spell_ordered_attention(gx_spelling *spelling) {
    static const char *const parts[][2] = {{"q", "wq"}, {"k", "wk"}, {"v", "wv"}};
    spell_ordered(spelling);
    if (gx_node_int(spelling->node, "unidirectional", 0))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "'unidirectional' is not supported");
    for (size_t part = 0; part < GX_COUNT(parts); part++) {
        const char *name = parts[part][0];
        spell_projection(spelling, name, parts[part][1]);
        gx_spell(spelling, "%s = Add(%s, %s_bias);", name, name, name);
        spell_rounding(spelling, name);
        gx_spell(spelling,
                 "%s = Transpose<perm = [0, 2, 1, 3]>(Reshape(%s, [0, 0, %" PRId64 ", -1]));", name,
                 name, gx_node_int(spelling->node, "num_heads", 0));
    }
    gx_spell(spelling, "scores = MatMul(q, Transpose<perm = [0, 1, 3, 2]>(k));");
    spell_rounding(spelling, "scores");
    gx_spell(spelling, "scores = Div(scores, Sqrt(CastLike(Shape<start = 3>(q), scores)));");
    if (gx_spelling_has(spelling, "mask")) {
        gx_spell_requirement(spelling, "mask", "Equal(Size(Shape(mask)), 2)",
                             "'mask_index' must have the shape [batch, length]");
        gx_spell(spelling, "is_padding = Equal(Unsqueeze(mask, [1, 2]), CastLike(0, mask));"
                           "scores = Add(scores, Where(is_padding, -10000.0, 0.0));");
    }
    gx_spell(spelling, "weights = Softmax(scores);");
    spell_rounding(spelling, "weights");
    gx_spell(spelling, "y = Transpose<perm = [0, 2, 1, 3]>(MatMul(weights, v));"
                       "y = QuantizeLinear(Reshape(y, [0, 0, -1]), y_scale, zero);");
}

static const gx_composite composites[] = {
    {"MatMulInteger16", "a b", "y", "y = MatMul(gx.Widen(a), gx.Widen(b));"},
    {"MatMulNBitsMlp",
     "x skip? gamma? gate_codes gate_scales gate_bias? up_codes up_scales up_bias?", "y sum",
     "y = Mul(Mul(gate, Sigmoid(gate)), up);", spell_gated_layer},
    {"MatMulNBitsQkv",
     "x skip? gamma q_codes q_scales q_bias? k_codes k_scales k_bias? v_codes v_scales v_bias?",
     "q k v sum", NULL, spell_projections},
    {"MulInteger", "a a_zero? b b_zero?", "y", "y = Mul(a, b);", spell_integer_product},
    {"QLinearReduceMean", "x x_scale x_zero? y_scale y_zero?", "y",
     "y = ReduceMean<@keepdims>(DequantizeLinear(x, x_scale, x_zero), @axes);"
     "y = QuantizeLinear(y, y_scale, y_zero);",
     spell_output_zero},
    {"QOrderedAttention",
     "x x_scale q_scale k_scale v_scale wq wk wv wq_scale wk_scale wv_scale q_bias k_bias v_bias "
     "scores_scale? weights_scale? y_scale mask? past! attention_bias!",
     "y", NULL, spell_ordered_attention},
    {"QOrderedGelu", "x x_scale y_scale", "y", "y = QuantizeLinear(Gelu(x), y_scale, zero);",
     spell_ordered},
    {"QOrderedLayerNormalization", "x x_scale gamma beta? y_scale", "y",
     "y = QuantizeLinear(LayerNormalization<@axis, @epsilon>(x, gamma, beta), y_scale, zero);",
     spell_ordered},
    {"QOrderedMatMul", "x x_scale w w_scale y_scale bias? c? c_scale?", "y",
     "y = QuantizeLinear(y, y_scale, zero);", spell_ordered_matmul},
    {"ReduceSumInteger", "x", "y", "y = ReduceSum<@keepdims>(gx.Widen(x), @axes);"},
};

const gx_composite_family gx_composites_quantized = {"com.microsoft", composites,
                                                     GX_COUNT(composites)};
