/* The loop of a search, and the three ways to choose its tokens. */
#include "ir/composites/search.h"

#include "base/text.h"
#include "ir/composites/composite.h"

#include <math.h>

typedef struct strategy {
    bool has_beams;
    const char *state; /* what it carries from step to step, besides the tokens and the caches */
    void (*begin)(gx_spelling *spelling);
    void (*choose)(gx_spelling *spelling); /* from `scores` to `fresh`, `sequences` and `is_done` */
    void (*end)(gx_spelling *spelling);
} strategy;

static void spell_padded(gx_spelling *spelling, const char *name) {
    gx_spell(spelling,
             "%s = Pad(sequences, Concat<axis = 0>([0, 0, 0], Sub(max_length,"
             "         Shape<start = 1>(sequences))), @pad_token_id);",
             name);
}

/* ---- One sequence for each sample. Its end is written as padding. ---- */

static void begin_greedy(gx_spelling *spelling) {
    gx_spell(spelling, "is_done = Expand(Less(0, 0), Concat<axis = 0>(batch, [1]));");
}

static void append_unless_done(gx_spelling *spelling) {
    gx_spell(spelling, "is_done = Or(is_done, Equal(fresh, @eos_token_id));"
                       "fresh = Where(is_done, @pad_token_id, fresh);"
                       "sequences = Concat<axis = 1>(sequences, fresh);");
}

static void choose_greedily(gx_spelling *spelling) {
    gx_spell(spelling, "fresh = ArgMax<axis = 1>(scores);");
    append_unless_done(spelling);
}

static void end_greedy(gx_spelling *spelling) {
    spell_padded(spelling, "sequences");
    gx_spell(spelling, "sequences = Cast<to = %d>(sequences);", GX_I32);
}

/* A seed gives the tokens that it does in ONNX Runtime on Linux, whose generator is MINSTD:
 * x' = 16807 x mod (2^31 - 1). The rows draw in turn. A draw takes two numbers, of which the
 * second has the high bits, so row r starts from seed * (16807^2)^(r + 1). */
static void begin_sampling(gx_spelling *spelling) {
    begin_greedy(spelling);
    gx_spell_real_attribute(spelling, "temperature", 1);
    gx_spell_real_attribute(spelling, "top_p", 0);
    gx_spell_real_attribute(spelling, "filter_value", -1e20F);
    gx_spell_real_attribute(spelling, "presence_penalty", 0);
    gx_spell_int_attribute(spelling, "min_tokens_to_keep", 0);
    gx_spell(spelling, "modulus = 2147483647; stride = [1]; seed = %s;",
             gx_spelling_has(spelling, "seed") ? "Max(Mod(CastLike(seed, 0), modulus), 1)" : "1");
    gx_spelt_loop powers = {"batch", .state = "stride", .pile = "draws"};
    gx_spell_loop_begin(spelling, &powers);
    gx_spell(spelling, "stride = Mod(Mul(stride, 282475249), modulus);"
                       "draws = Mod(Mul(stride, seed), modulus);");
    gx_spell_loop_end(spelling, &powers);
}

static void choose_by_chance(gx_spelling *spelling) {
    if (gx_node_int(spelling->node, "custom", 0))
        gx_spell(spelling, "ranked, order = TopK(scores, vocabulary);"
                           "is_out = Less(top_p, CumSum<exclusive = 1>(Softmax(ranked), 1));");
    else
        gx_spell(spelling,
                 "ranked, order = TopK<largest = 0>(scores, vocabulary);"
                 "is_out = And(LessOrEqual(CumSum(Softmax(ranked), 1), Sub(1.0, top_p)),"
                 "             Less(words, Max(Sub(vocabulary, min_tokens_to_keep), 1)));");
    gx_spell(
        spelling,
        "scores = ScatterElements<axis = 1>(scores, order, Where(is_out, filter_value, ranked));"
        "sums = CumSum(Softmax(scores), 1); whole = ReduceMax(sums, [1]);"
        "chance = Min(Div(CastLike(draws, 0.0), CastLike(modulus, 0.0)), 0.9999998);"
        "fresh = ArgMax<axis = 1>(CastLike(Less(Mul(chance, whole), sums), 0.0));"
        "draws = Mod(Mul(draws, stride), modulus);");
    append_unless_done(spelling);
}

/* ---- Beams. `totals` [rows, 1] are the sums of their scores. Each sample keeps its best finished
 * sequences as `hypotheses` [batch, beams, max_length], by falling `merits` [batch, beams]. ---- */

/* All beams start alike, so only the first may be continued. */
static void begin_beams(gx_spelling *spelling) {
    begin_greedy(spelling);
    gx_spell_real(spelling, "never", -INFINITY);
    gx_spell(
        spelling,
        "length_power = %s; first_rows = Unsqueeze(Mul(Range(0, Squeeze(batch), 1), beams), [1]);"
        "totals = Unsqueeze(Where(Equal(Mod(rows, beams), 0), 0.0, -1.0e9), [1]);"
        "merits = Expand(never, Concat<axis = 0>(batch, beams));"
        "hypotheses = Expand(@pad_token_id, Concat<axis = 0>(batch, beams, max_length));",
        gx_spelling_has(spelling, "length_penalty") ? "CastLike(length_penalty, 0.0)" : "1.0");
}

/* Offers the rows `sources` as hypotheses, with the sums `best`, where `is_finished`. */
static void keep_finished(gx_spelling *spelling) {
    spell_padded(spelling, "padded");
    gx_spell(spelling,
             "discount = Pow(CastLike(Shape<start = 1>(sequences), 0.0), length_power);"
             "offers = Where(And(is_finished, Not(is_done)), Div(best, discount), never);"
             "merits, order = TopK(Concat<axis = 1>(merits, offers), beams);"
             "hypotheses = GatherND<batch_dims = 1>("
             "    Concat<axis = 1>(hypotheses, Gather(padded, sources)), Unsqueeze(order, [2]));");
}

/* Of twice as many candidates as beams, at least half go on. TopK is stable, and finds those. */
static void choose_beams(gx_spelling *spelling) {
    gx_spell(spelling,
             "step_scores = Add(scores, totals);"
             "width = Mul(beams, 2); each = Min(width, vocabulary);"
             "by_sample = Concat<axis = 0>(batch, Mul(beams, each));"
             "best, tokens = TopK(step_scores, each);"
             "best, picks = TopK(Reshape<allowzero = 1>(best, by_sample), width);"
             "tokens = GatherElements<axis = 1>(Reshape<allowzero = 1>(tokens, by_sample), picks);"
             "sources = Add(first_rows, Div(picks, each));"
             "is_end = Equal(tokens, @eos_token_id);"
             "is_finished = And(is_end, Less(Range(0, Squeeze(width), 1), beams));");
    keep_finished(spelling);
    gx_spell(spelling,
             "worst = ReduceMin(merits, [1]); is_done = Or(is_done, %s);"
             "flags, open = TopK(CastLike(Not(is_end), 0.0), beams);"
             "parents = Reshape(GatherElements<axis = 1>(sources, open), [-1]);"
             "totals = Reshape(GatherElements<axis = 1>(best, open), [-1, 1]);"
             "fresh = Reshape(GatherElements<axis = 1>(tokens, open), [-1, 1]);"
             "sequences = Concat<axis = 1>(Gather(sequences, parents), fresh);",
             gx_node_int(spelling->node, "early_stopping", 0)
                 ? "Less(never, worst)"
                 : "LessOrEqual(Div(ReduceMax(best, [1]), discount), worst)");
}

static void end_beams(gx_spelling *spelling) {
    gx_spell(spelling, "best = Reshape<allowzero = 1>(totals, Shape(merits));"
                       "sources = Reshape<allowzero = 1>(rows, Shape(merits));"
                       "is_finished = Not(is_done);");
    keep_finished(spelling);
    gx_spell(spelling,
             "like = %s; sequences = Cast<to = %d>(Slice(hypotheses, [0], returned, [1]));"
             "sequences_scores = CastLike(Slice(merits, [0], returned, [1]), like);",
             gx_spelling_has(spelling, "length_penalty") ? "length_penalty" : "0.0", GX_I32);
}

/* The scores of each step, and zeros for the steps that were not needed. */
static void spell_all_scores(gx_spelling *spelling) {
    gx_spell(spelling,
             "layer = Concat<axis = 0>([-1], batch, beams, %s);"
             "scores = Reshape(step_scores, layer);",
             gx_spelling_has(spelling, "first_scores") ? "Shape<start = 1>(first_scores)"
                                                       : "Shape<start = 2>(step_scores)");
    if (gx_spelling_has(spelling, "first_scores"))
        gx_spell(spelling, "scores = Concat<axis = 0>(Reshape(first_scores, layer), scores);");
    gx_spell(spelling,
             "unused = Sub(Sub(max_length, prompt_length), Shape<end = 1>(scores));"
             "scores = CastLike(Pad(scores, Concat<axis = 0>([0], unused), _, [0]), like);");
}

/* ---- The loop ---- */

static void spell_step(const gx_search *search, const strategy *how) {
    gx_search_score(search);
    how->choose(search->spelling);
}

static void spell_goes_on(gx_spelling *spelling) {
    gx_spell(spelling,
             "goes_on = Less(0.0, ReduceSum<keepdims = 0>(CastLike(Not(is_done), 0.0)));");
}

static void spell_loop(const gx_search *search, const strategy *how) {
    gx_spelling *spelling = search->spelling;
    bool keeps_scores = how->has_beams && gx_node_has_output(spelling->node, 2);
    gx_text state = {.arena = spelling->scratch};
    gx_text_printf(&state, "sequences fresh %s", how->state);
    for (size_t cache = 0; cache < search->cache_count; cache++)
        gx_text_printf(&state, " cache_%zu", cache);
    spell_goes_on(spelling);
    gx_spell(spelling, "steps = Sub(max_length, Shape<start = 1>(sequences));");
    gx_spelt_loop loop = {"steps", "goes_on", state.bytes, keeps_scores ? "step_scores" : NULL};
    gx_spell_loop_begin(spelling, &loop);
    gx_search_decode(search);
    spell_step(search, how);
    spell_goes_on(spelling);
    gx_spell_loop_end(spelling, &loop);
    how->end(spelling);
    if (keeps_scores)
        spell_all_scores(spelling);
}

static void spell_search(gx_spelling *spelling, const strategy *how) {
    bool is_whisper = gx_node_is(spelling->node, "WhisperBeamSearch");
    int64_t model =
        gx_node_int(spelling->node, "model_type", is_whisper ? GX_SEARCH_WHISPER : GX_SEARCH_GPT);
    if (model < GX_SEARCH_GPT || model > GX_SEARCH_WHISPER)
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "'model_type' must be 0, 1 or 2");
    if (gx_node_int(spelling->node, "decoder_output_cross_qk", 0))
        gx_spell_refusal(spelling, GX_UNSUPPORTED, "'decoder_output_cross_qk' is not supported");
    gx_search search = {spelling, (gx_search_model)model, how->has_beams};
    gx_spell(spelling, "max_length = Reshape(CastLike(max_length, 0), [1]); beams = [1];");
    if (how->has_beams) {
        gx_spell(spelling, "beams = Reshape(CastLike(num_beams, 0), [1]);"
                           "returned = Reshape(CastLike(num_return_sequences, 0), [1]);");
        gx_spell_requirement(spelling, "input_ids",
                             "And(Less(0, returned), LessOrEqual(returned, beams))",
                             "num_return_sequences must be from 1 to num_beams");
    }
    gx_spell(spelling,
             "batch = Shape<end = 1>(input_ids);"
             "rows = Range(0, Squeeze(Mul(batch, beams)), 1); owners = Div(rows, beams);");
    bool has_logits = gx_search_start(&search);
    if (spelling->status != GX_OK)
        return;
    how->begin(spelling);
    if (has_logits) {
        spell_step(&search, how);
        /* The caches still have one row for each sample. */
        gx_spell(spelling, "parents = owners; first_scores = step_scores;");
    }
    spell_loop(&search, how);
}

static void spell_greedy_search(gx_spelling *spelling) {
    spell_search(spelling,
                 &(strategy){false, "is_done", begin_greedy, choose_greedily, end_greedy});
}

static void spell_sampling(gx_spelling *spelling) {
    spell_search(spelling,
                 &(strategy){false, "is_done draws", begin_sampling, choose_by_chance, end_greedy});
}

static void spell_beam_search(gx_spelling *spelling) {
    spell_search(spelling, &(strategy){true, "is_done parents totals merits hypotheses",
                                       begin_beams, choose_beams, end_beams});
}

static void spell_ngram_block(gx_spelling *spelling) {
    gx_spell_real(spelling, "banned", -INFINITY);
    gx_spell(spelling, "length = Shape<start = 1>(sequences);");
    gx_spell_ngram_ban(spelling, gx_node_int(spelling->node, "ngram_size", 0));
}

#define GREEDY_INPUTS                                                                              \
    "input_ids max_length min_length? repetition_penalty? vocab_mask? prefix_vocab_mask? mask?"
#define BEAM_INPUTS                                                                                \
    "input_ids max_length min_length? num_beams num_return_sequences length_penalty? "             \
    "repetition_penalty? vocab_mask? prefix_vocab_mask? mask? prompt? logits_processor?"

static const gx_composite composites[] = {
    {"BeamSearch", BEAM_INPUTS, "sequences sequences_scores scores", NULL, spell_beam_search},
    {"GreedySearch", GREEDY_INPUTS, "sequences", NULL, spell_greedy_search},
    {"NGramRepeatBlock", "sequences scores", "scores", NULL, spell_ngram_block},
    {"Sampling", GREEDY_INPUTS " presence_mask? seed?", "sequences filtered_logits!", NULL,
     spell_sampling},
    {"WhisperBeamSearch", BEAM_INPUTS " cross_qk_layer_head! extra_decoding_ids! temperature?",
     "sequences sequences_scores scores cross_qk! non_speech_probs!", NULL, spell_beam_search},
};

const gx_composite_family gx_composites_search = {"com.microsoft", composites,
                                                  GX_COUNT(composites)};
