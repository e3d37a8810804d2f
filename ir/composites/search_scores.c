/* The penalties and bans that a search puts on the decoder's logits, in ONNX Runtime's order. */
#include "ir/composites/search.h"

#include <float.h>

void gx_spell_ngram_ban(gx_spelling *spelling, int64_t size) {
    if (size < 1 || size > INT32_MAX) {
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "the size of n-grams is out of range");
        return;
    }
    gx_spell(
        spelling,
        "stem = Min([%" PRId64 "], length); stems = Sub(length, stem);"
        "places = Add(Unsqueeze(Range(0, Squeeze(stems), 1), [1]), Range(0, Squeeze(stem), 1));"
        "tail = Unsqueeze(Slice(sequences, stems, length, [1]), [1]);"
        "matches = CastLike(Equal(Gather<axis = 1>(sequences, places), tail), 0);"
        "would_repeat = Equal(ReduceSum<keepdims = 0>(matches, [2]), stem);"
        "followers = Slice(sequences, stem, length, [1]);"
        "limits = Where(would_repeat, banned, GatherElements<axis = 1>(scores, followers));"
        "scores = ScatterElements<axis = 1, reduction = \"min\">(scores, followers, limits);",
        size - 1);
}

static void ban(gx_spelling *spelling, const char *condition) {
    gx_spell(spelling, "scores = Where(%s, banned, scores);", condition);
}

/* Early files leave these out. They then follow the end of text, as in Whisper's vocabulary. */
static void name_whisper_tokens(gx_spelling *spelling) {
    static const struct {
        const char *name;
        int offset;
    } tokens[] = {{"decoder_start_token_id", 1},   {"translate_token_id", 101},
                  {"transcribe_token_id", 102},    {"start_of_lm_token_id", 103},
                  {"no_timestamps_token_id", 106}, {"beginning_timestamp_token_id", 107}};
    for (size_t index = 0; index < GX_COUNT(tokens); index++) {
        const char *name = tokens[index].name;
        if (gx_node_has_attribute(spelling->node, name))
            gx_spell(spelling, "%s = @%s;", name, name);
        else
            gx_spell(spelling, "%s = Add(@eos_token_id, %d);", name, tokens[index].offset);
    }
}

/* Whisper's timestamps come in pairs and never go back, and the first is within 50 steps of the
 * start. One is forced where all of them together are likelier than any word. */
static void spell_timestamp_rules(gx_spelling *spelling) {
    name_whisper_tokens(spelling);
    gx_spell(spelling,
             "plain_scores = scores; first_stamp = beginning_timestamp_token_id;"
             "is_time = LessOrEqual(first_stamp, words);"
             "stamps = CastLike(LessOrEqual(first_stamp, sequences), 0);"
             "has_begun = Less(0, ReduceSum(Slice(stamps, [0], [-1], [1]), [1]));"
             "ends_in_stamp = Less(0, Gather<axis = 1>(stamps, [-1]));"
             "had_word = And(has_begun, Equal(0, ReduceSum(Slice(stamps, [-2], [-1], [1]), [1])));"
             "needs_stamp = And(ends_in_stamp, had_word);"
             "latest = GatherElements<axis = 1>("
             "    sequences, ArgMax<axis = 1, select_last_index = 1>(stamps));"
             "is_task = Or(Equal(words, translate_token_id), Equal(words, transcribe_token_id));");
    ban(spelling, "Or(Equal(words, no_timestamps_token_id), Equal(words, start_of_lm_token_id))");
    ban(spelling, "And(has_begun, Or(is_task, Equal(words, decoder_start_token_id)))");
    ban(spelling, "And(And(ends_in_stamp, Not(had_word)), is_time)");
    ban(spelling, "And(needs_stamp, Less(words, @eos_token_id))");
    ban(spelling, "And(is_time, Less(words, Where(needs_stamp, latest, Add(latest, 1))))");
    ban(spelling, "And(Not(has_begun), Less(Add(first_stamp, 50), words))");
    gx_spell(spelling, "any_time = ReduceLogSumExp(Where(is_time, scores, banned), [1]);"
                       "best_word = ReduceMax(Where(is_time, banned, scores), [1]);");
    ban(spelling, "And(Less(best_word, any_time), Not(is_time))");
    gx_spell(spelling,
             "scores = Where(Equal(CastLike(logits_processor, 0), 1), scores, plain_scores);");
}

static void spell_masks(gx_spelling *spelling) {
    if (gx_spelling_has(spelling, "vocab_mask"))
        ban(spelling, "Equal(CastLike(vocab_mask, 0), 0)");
    if (gx_spelling_has(spelling, "prefix_vocab_mask"))
        ban(spelling, "And(Equal(length, prompt_length),"
                      "    Equal(CastLike(Gather(prefix_vocab_mask, owners), 0), 0))");
    if (gx_spelling_has(spelling, "min_length"))
        ban(spelling, "And(Less(length, CastLike(min_length, 0)), Equal(words, @eos_token_id))");
}

void gx_search_score(const gx_search *search) {
    gx_spelling *spelling = search->spelling;
    gx_spell_real(spelling, "banned", -FLT_MAX);
    gx_spell(spelling, "length = Shape<start = 1>(sequences);"
                       "scores = CastLike(Gather<axis = 1>(logits, -1), 0.0);");
    if (gx_node_int(spelling->node, "vocab_size", -1) > 0) /* the logits may be padded */
        gx_spell(spelling, "scores = Slice(scores, [0], Reshape(@vocab_size, [1]), [1]);");
    if (search->has_beams)
        gx_spell(spelling, "scores = LogSoftmax(scores);");
    gx_spell(spelling, "vocabulary = Shape<start = 1>(scores);"
                       "words = Range(0, Squeeze(vocabulary), 1);");
    if (gx_spelling_has(spelling, "repetition_penalty"))
        gx_spell(spelling, "penalty = CastLike(repetition_penalty, 0.0);"
                           "seen = GatherElements<axis = 1>(scores, sequences);"
                           "seen = Where(Less(seen, 0.0), Mul(seen, penalty), Div(seen, penalty));"
                           "scores = ScatterElements<axis = 1>(scores, sequences, seen);");
    int64_t ngram_size = gx_node_int(spelling->node, "no_repeat_ngram_size", 0);
    if (ngram_size > 0)
        gx_spell_ngram_ban(spelling, ngram_size);
    spell_masks(spelling);
    if (gx_spelling_has(spelling, "temperature"))
        gx_spell(spelling, "heat = CastLike(temperature, 0.0);"
                           "scores = Div(scores, Where(Less(0.0, heat), heat, 1.0));");
    if (gx_spelling_has(spelling, "presence_mask"))
        gx_spell(spelling,
                 "scores = Sub(scores, Mul(CastLike(presence_mask, 0.0), presence_penalty));");
    if (search->model == GX_SEARCH_WHISPER && gx_spelling_has(spelling, "logits_processor"))
        spell_timestamp_rules(spelling);
}
