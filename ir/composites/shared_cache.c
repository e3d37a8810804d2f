/* GPT's attention where its cache, [2, batch, heads, capacity, channels], has room for all tokens.
 */
#include "ir/composites/composite.h"

static bool shares_cache(const gx_node *node) {
    return gx_node_int(node, "past_present_share_buffer", 0) != 0;
}

static void spell_attention(gx_spelling *spelling) {
    gx_spell(spelling, "used = Reshape(CastLike(used, 0), [1]);"
                       "total = Add(used, Shape<start = 1, end = 2>(x));"
                       "capacity = Shape<start = 3, end = 4>(past);");
    gx_spell_requirement(spelling, "x", "And(LessOrEqual(0, used), LessOrEqual(total, capacity))",
                         "past_sequence_length leaves no room in the cache");
    gx_spell(spelling, "y, present = ms.Attention<@do_rotary, @mask_filter_value, @num_heads,"
                       "                          @qkv_hidden_sizes, @scale, @unidirectional>("
                       "    x, w, bias, mask, Slice(past, [0], used, [3]), attention_bias);"
                       "present = Concat<axis = 3>(present, Slice(past, total, capacity, [3]));");
}

static void spell_masked_attention(gx_spelling *spelling) {
    if (gx_node_int(spelling->node, "do_rotary", 0))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "do_rotary is not supported");
    gx_spell(spelling,
             "q, k, v = Split<axis = 2, num_outputs = 3>(Add(MatMul(x, w), bias));"
             "y, k, v = ms.DecoderMaskedMultiHeadAttention<@mask_filter_value, @num_heads, @scale,"
             "                                             @past_present_share_buffer>("
             "    q, k, v, mask, attention_bias, Gather(past, 0), Gather(past, 1), used, beams,"
             "    indirection);"
             "present = Concat<axis = 0>(Unsqueeze(k, [0]), Unsqueeze(v, [0]));");
}

static const gx_composite composites[] = {
    {"Attention", "x w bias? mask? past attention_bias? used", "y present", NULL, spell_attention,
     shares_cache},
    {"DecoderMaskedSelfAttention", "x w bias mask? past attention_bias? used beams? indirection?",
     "y present", NULL, spell_masked_attention},
};

const gx_composite_family gx_composites_shared_cache = {"com.microsoft", composites,
                                                        GX_COUNT(composites)};
