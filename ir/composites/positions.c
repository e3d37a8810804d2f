/* How T5, WavLM and Gemma tell attention where tokens are. */
#include "ir/composites/composite.h"
#include "ir/composites/packed_tokens.h"

/* T5's buckets: one for each of the nearest distances, and then logarithmic up to `max_distance`.
 * The table has the shape [buckets, heads], but lies by columns. */
static void spell_relative_bias(gx_spelling *spelling) {
    gx_spell(spelling, "queries = Reshape(queries, []); keys = Reshape(keys, []);"
                       "offsets = Range(Sub(1, queries), keys, 1);"
                       "count = Shape<end = 1>(table);");
    if (gx_node_int(spelling->node, "is_bidirectional", 0))
        gx_spell(spelling, "count = Div(count, 2); distances = Abs(offsets);"
                           "firsts = Where(Less(0, offsets), count, 0);");
    else
        gx_spell(spelling, "distances = Max(Neg(offsets), 0); firsts = 0;");

    /* Powers of two fall just on the edges of buckets, and a device's logarithm may be a bit low.
     */
    gx_spell(
        spelling,
        "exact = Div(count, 2); unit = CastLike(exact, 0.0);"
        "share = Div(Log(Div(CastLike(Max(distances, exact), 0.0), unit)),"
        "            Log(Div(CastLike(@max_distance, 0.0), unit)));"
        "far = CastLike(Add(Mul(share, CastLike(Sub(count, exact), 0.0)), 0.00002), 0);"
        "buckets = Where(Less(distances, exact), distances, Min(Add(exact, far), Sub(count, 1)));"
        "by_head = Reshape(table, Gather(Shape(table), [1, 0]));"
        "by_offset = Gather<axis = 1>(by_head, Add(firsts, buckets));"
        "places = Add(Unsqueeze(Range(Sub(queries, 1), -1, -1), [1]), Range(0, keys, 1));"
        "y = Unsqueeze(Gather<axis = 1>(by_offset, places), [0]);");
}

static void spell_gated_bias(gx_spelling *spelling) {
    if (gx_spelling_has(spelling, "token_offset"))
        gx_spell_padded(spelling, "query");
    gx_spell(spelling,
             "query = Reshape(Add(query, query_bias), [0, 0, %" PRId64 ", -1]);"
             "gates = Add(MatMul(Transpose<perm = [0, 2, 1, 3]>(query), w), bias);"
             "gates = Sigmoid(ReduceSum<keepdims = 0>(Reshape(gates, [0, 0, 0, 2, -1]), [4]));"
             "update, reset = Split<axis = 3>(gates, [1, 1]);"
             "gate = Mul(update, Sub(Mul(reset, reset_scale), CastLike(1, gates)));"
             "y = Mul(Add(gate, CastLike(2, gates)), relative_bias);",
             gx_node_int(spelling->node, "num_heads", 0));
}

static const gx_composite composites[] = {
    {"GatedRelativePositionBias", "query query_bias relative_bias w bias reset_scale token_offset?",
     "y", NULL, spell_gated_bias},
    {"GemmaRotaryEmbedding", "angles q q_turned k k_turned", "q k",
     "cosines = Unsqueeze(CastLike(Cos(angles), q), [1]);"
     "sines = Unsqueeze(CastLike(Sin(angles), q), [1]);"
     "q = Add(Mul(q, cosines), Mul(q_turned, sines));"
     "k = Add(Mul(k, cosines), Mul(k_turned, sines));"},
    {"RelativePositionBias", "table queries keys", "y", NULL, spell_relative_bias},
};

const gx_composite_family gx_composites_positions = {"com.microsoft", composites,
                                                     GX_COUNT(composites)};
