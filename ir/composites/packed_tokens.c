#include "ir/composites/packed_tokens.h"

#include "ir/composites/composite.h"

void gx_spell_padded(gx_spelling *spelling, const char *name) {
    gx_spell(spelling,
             "packed = %s; channels = Shape<start = 1>(packed);"
             "offsets = Reshape(CastLike(token_offset, 0), [-1]);"
             "places = Slice(offsets, [0], Shape<end = 1>(packed));"
             "zeros = Expand(CastLike(0, packed), Concat<axis = 0>(Shape(offsets), channels));"
             "%s = Reshape<allowzero = 1>(ScatterND(zeros, Unsqueeze(places, [1]), packed),"
             "                            Concat<axis = 0>(Shape(token_offset), channels));",
             name, name);
}

static void spell_restore(gx_spelling *spelling) {
    gx_spell_padded(spelling, "x");
}

static void spell_lengths(gx_spelling *spelling) {
    gx_spell(spelling, "lengths = Sub(Slice(ends, [1], Shape(ends)), Slice(ends, [0], [-1]));");
}

static void spell_attention(gx_spelling *spelling) {
    spell_lengths(spelling);
    gx_spell_padded(spelling, "x");
}

/* With no key, the query is all three, as [tokens, heads, 3, channels]. */
static void spell_multi_head_attention(gx_spelling *spelling) {
    if (!gx_spelling_has(spelling, "key"))
        gx_spell(spelling, "query, key, value = Split<axis = 2>(query, [1, 1, 1]);"
                           "query = Flatten(query); key = Flatten(key); value = Flatten(value);");
    spell_lengths(spelling);
    gx_spell_padded(spelling, "query");
    gx_spell_padded(spelling, "key");
    gx_spell_padded(spelling, "value");
}

static const gx_composite composites[] = {
    {"PackedAttention", "x w bias token_offset ends attention_bias?", "y",
     "y = ms.Attention<*>(x, w, bias, lengths, _, attention_bias);"
     "y = Gather(Flatten<axis = 2>(y), places);",
     spell_attention},
    {"PackedMultiHeadAttention", "query key? value? bias? token_offset ends attention_bias?", "y",
     "y = ms.MultiHeadAttention<*>(query, key, value, bias, lengths, attention_bias);"
     "y = Gather(Flatten<axis = 2>(y), places);",
     spell_multi_head_attention},
    /* TopK is stable, so it puts the tokens first and keeps their order. */
    {"RemovePadding", "x lengths", "y token_offset ends longest",
     "is_token = Less(Range(0, Gather(Shape(x), 1), 1), Unsqueeze(CastLike(lengths, 0), [1]));"
     "is_token = CastLike(Reshape(is_token, [-1]), lengths);"
     "sorted, offsets = TopK(is_token, Shape(is_token));"
     "y = Gather(Flatten<axis = 2>(x), Slice(offsets, [0], CastLike(ReduceSum(lengths), 0)));"
     "token_offset = Reshape<allowzero = 1>(CastLike(offsets, lengths), Shape<end = 2>(x));"
     "ends = Pad(CumSum(lengths, 0), [1, 0]); longest = ReduceMax(lengths);"},
    {"RestorePadding", "x token_offset", "x", NULL, spell_restore},
};

const gx_composite_family gx_composites_packed_tokens = {"com.microsoft", composites,
                                                         GX_COUNT(composites)};
