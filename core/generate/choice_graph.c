/* A device gives a row one group of threads, so a row as long as the vocabulary is searched and
 * summed as many short *parts*. */
#include "core/generate/choice_graph.h"

#include "base/checked.h"
#include "base/text.h"
#include "core/generate/sampling_graph.h"

#include <math.h>

enum {
    PART = 256,

    /* Narrow top-p looks for its threshold among the odds down to e^-DEEPEST. Each round tries WAYS
     * levels, so the last ones differ by a share of DEEPEST / WAYS^ROUNDS = 3e-5. */
    DEEPEST = 32,
    WAYS = 32,
    ROUNDS = 4
};

void gx_write_on_rows(gx_writer *graph, const char *outputs, const char *op, const char *inputs) {
    gx_write_node(graph, outputs, op, inputs);
    gx_write_attribute(graph, "axis", 1);
}

void gx_write_reduction(gx_writer *graph, const char *output, const char *op, const char *inputs) {
    gx_write_node(graph, output, op, inputs);
    gx_write_attribute(graph, "keepdims", 0);
}

void gx_write_float(gx_writer *graph, const char *name, float number) {
    gx_write_scalar(graph, name, GX_F32, &number);
}

static void write_uint32(gx_writer *graph, const char *name, uint32_t number) {
    gx_write_scalar(graph, name, GX_U32, &number);
}

/* A shape of "[batch]" and then these sizes. */
static void write_batch_shape(gx_writer *graph, const char *name, int64_t count,
                              const int64_t *sizes) {
    gx_write_constant(graph, "sizes", 1, count, sizes);
    gx_write_node(graph, name, "Concat", "[batch] sizes");
    gx_write_attribute(graph, "axis", 0);
}

/* Top-p sums each of its levels over *spans* of several parts, if that still leaves enough. */
static void write_spans(gx_writer *graph, int64_t vocabulary) {
    enum {
        FEWEST_SPANS = 32,
        MOST_PARTS = 16
    };
    int64_t span = PART * gx_max(1, gx_min(vocabulary / PART / FEWEST_SPANS, MOST_PARTS));
    gx_write_constant(graph, "span_length", 0, 1, &span);
    gx_write_constant(graph, "span_less_one", 0, 1, (int64_t[]){span - 1});
    write_batch_shape(graph, "[batch,1,spans,span]", 3, (int64_t[]){1, -1, span});
}

static void write_shift_right(gx_writer *graph, const char *output, uint32_t places) {
    static const gx_string right = {"RIGHT", 5};
    write_uint32(graph, "places", places);
    gx_write_node(graph, output, "BitShift", "bits places");
    gx_writer_attach(graph,
                     (gx_attribute){"direction", GX_ATTRIBUTE_STRINGS, 1, .strings = &right});
}

static void write_mixing(gx_writer *graph, uint32_t places, uint32_t factor) {
    write_shift_right(graph, "high_bits", places);
    gx_write_node(graph, "bits", "BitwiseXor", "bits high_bits");
    write_uint32(graph, "factor", factor);
    gx_write_node(graph, "bits", "Mul", "bits factor");
}

/* The top 23 "bits" as a float32 from 0 to 1, and less than 1 even with half a grain added. */
static void write_fraction(gx_writer *graph, const char *output, bool is_centred) {
    write_shift_right(graph, "bits", 9);
    gx_write_cast(graph, "grains", "bits", GX_F32);
    gx_write_float(graph, "0.5", 0.5F);
    if (is_centred)
        gx_write_node(graph, "grains", "Add", "grains 0.5");
    gx_write_float(graph, "grain", 0x1p-23F);
    gx_write_node(graph, output, "Mul", "grains grain");
}

void gx_write_choice_values(gx_writer *graph, int64_t vocabulary) {
    gx_write_constant(graph, "part_length", 0, 1, (int64_t[]){PART});
    write_batch_shape(graph, "[batch,parts,part]", 2, (int64_t[]){-1, PART});
    write_spans(graph, vocabulary);
    gx_write_constant(graph, "[3]", 1, 1, (int64_t[]){3});
    gx_write_constant(graph, "[0]", 1, 1, (int64_t[]){0});
    gx_write_constant(graph, "most_tries", 0, 1, (int64_t[]){GX_MOST_TRIES});
    gx_write_constant(graph, "2", 0, 1, (int64_t[]){2});
    gx_write_constant(graph, "draw_rows", 0, 1, (int64_t[]){GX_DRAW_ROWS});
    gx_write_node(graph, "last_column", "Sub", "total 1");
    gx_write_node(graph, "draw_row", "Mod", "last_column draw_rows");
    gx_write_node(graph, "draws", "Gather", GX_SAMPLING_DRAWS " draw_row");
    gx_write_float(graph, "coldest", (float)(1 / GX_COLDEST));
    gx_write_node(graph, "is_greedy", "GreaterOrEqual", "inverse_temperature coldest");
    gx_write_node(graph, "is_greedy", "Unsqueeze", "is_greedy [2]");
}

/* ---- Choosing. Each reads "scores", and names its result "chosen". ---- */

static void write_greedy(gx_writer *graph, int64_t vocabulary) {
    enum {
        MOST_PARTS = 256,
        LEAST_PART = 256
    };
    int64_t parts = vocabulary / LEAST_PART < MOST_PARTS ? vocabulary / LEAST_PART : MOST_PARTS;
    while (parts > 1 && vocabulary % parts != 0)
        parts--;
    if (parts <= 1) {
        gx_write_on_rows(graph, "chosen", "ArgMax", "scores");
        return;
    }
    gx_write_constant(graph, "parts_shape", 1, 2, (int64_t[]){-1, vocabulary / parts});
    gx_write_constant(graph, "part_size", 0, 1, (int64_t[]){vocabulary / parts});
    write_batch_shape(graph, "checked_shape", 1, &vocabulary);
    gx_write_node(graph, "parts", "Reshape", "scores checked_shape");
    gx_write_node(graph, "parts", "Reshape", "parts parts_shape");
    gx_write_node(graph, "bests", "ReduceMax", "parts [1]");
    gx_write_on_rows(graph, "offsets", "ArgMax", "parts");
    gx_write_node(graph, "bests", "Reshape", "bests rows_shape");
    gx_write_node(graph, "offsets", "Reshape", "offsets rows_shape");
    gx_write_on_rows(graph, "part", "ArgMax", "bests");
    gx_write_on_rows(graph, "offset", "GatherElements", "offsets part");
    gx_write_node(graph, "start", "Mul", "part part_size");
    gx_write_node(graph, "chosen", "Add", "start offset");
}

/* The "odds" of `scores` against the "best" of them, at the inverse temperature `coldness`. */
static void write_odds(gx_writer *graph, const char *scores, const char *coldness) {
    gx_writer_alias(graph, "candidates", scores);
    gx_writer_alias(graph, "coldness", coldness);
    gx_write_node(graph, "log_odds", "Sub", "candidates best");
    gx_write_node(graph, "log_odds", "Mul", "log_odds coldness");
    gx_write_node(graph, "odds", "Exp", "log_odds");
}

/* The first place on the last axis where the running "sums" pass a random share of their total.
 * Only one that "is_kept" can be drawn, however the sums were rounded. */
static void write_draw(gx_writer *graph, const char *output) {
    gx_write_node(graph, "sums", "Where", "is_kept sums 0.0");
    gx_write_node(graph, "whole", "ReduceMax", "sums [-1]");
    gx_write_node(graph, "goal", "Mul", "whole draw");
    gx_write_node(graph, "passed", "Greater", "sums goal");
    gx_write_cast(graph, "passed", "passed", GX_I32);
    gx_write_node(graph, output, "ArgMax", "passed");
    gx_write_attribute(graph, "axis", -1);
}

/* Draws a place on the last axis of "shares", [batch, 1 or tries, places], for each of `tries`.
 * Each place takes a time with an exponential distribution, at the rate of its share, and the first
 * to finish wins; so no running sum is needed. The times are MurmurHash3's mixing of a counter that
 * starts at the step's draw number `level`. A greedy sequence takes the first place with a share.
 */
static void write_race(gx_writer *graph, const char *output, const char *tries, const char *level) {
    gx_write_node(graph, "shares_shape", "Shape", "shares");
    gx_write_node(graph, "[places]", "Gather", "shares_shape [2]");
    gx_write_node(graph, "count", "Gather", "shares_shape 2");
    gx_write_node(graph, "count", "Mul", "count most_tries");
    gx_write_node(graph, "counters", "Range", "0 count 1");
    gx_write_node(graph, "counters_shape", "Concat", "[-1] [places]");
    gx_write_attribute(graph, "axis", 0);
    gx_write_node(graph, "counters", "Reshape", "counters counters_shape");
    gx_write_cast(graph, "counters", "counters", GX_U32);
    gx_write_node(graph, "[tries]", "Reshape", gx_arena_printf(graph->arena, "%s [1]", tries));
    gx_write_node(graph, "counters", "Slice", "counters [0] [tries] [0]");
    gx_write_node(graph, "bits", "Gather", gx_arena_printf(graph->arena, "draws %s", level));
    gx_write_node(graph, "bits", "Unsqueeze", "bits [2]");
    gx_write_node(graph, "bits", "Add", "bits counters");
    write_mixing(graph, 16, 0x85ebca6b);
    write_mixing(graph, 13, 0xc2b2ae35);
    write_fraction(graph, "leads", true);
    gx_write_node(graph, "leads", "Log", "leads");
    gx_write_node(graph, "leads", "Div", "leads shares");
    gx_write_node(graph, "has_share", "Sign", "shares");
    gx_write_node(graph, "leads", "Where", "is_greedy has_share leads");
    gx_write_node(graph, output, "ArgMax", "leads");
    gx_write_attribute(graph, "axis", -1);
}

static void write_top_k(gx_writer *graph) {
    gx_write_node(graph, "k", "Min", "[vocabulary] " GX_SAMPLING_TOP_K);
    gx_write_node(graph, "top_scores top_tokens", "TopK", "scores k");
    gx_write_node(graph, "best", "Slice", "top_scores [0] [1] [1]");
    write_odds(graph, "top_scores", "inverse_temperature");
    gx_write_node(graph, "k", "Gather", "k 0");
    gx_write_node(graph, "ranks", "Range", "0 k 1");
    gx_write_cast(graph, "ranks", "ranks", GX_F32);
    gx_write_node(graph, "is_top", "Less", "ranks top_k");
    gx_write_node(graph, "odds", "Where", "is_top odds 0.0");
    gx_write_node(graph, "is_likely", "GreaterOrEqual", "odds min_p");
    gx_write_node(graph, "sums", "CumSum", "odds 1");
    gx_write_node(graph, "nucleus", "ReduceMax", "sums [1]");
    gx_write_node(graph, "nucleus", "Mul", "nucleus top_p");
    gx_write_node(graph, "before", "Sub", "sums odds");
    gx_write_node(graph, "is_kept", "Less", "before nucleus");
    gx_write_node(graph, "is_kept", "And", "is_kept is_likely");
    gx_write_node(graph, "bits", "Gather", "draws 0");
    write_fraction(graph, "draw", false);
    write_draw(graph, "rank");
    gx_write_on_rows(graph, "chosen", "GatherElements", "top_tokens rank");
}

void gx_write_parts(gx_writer *graph) {
    gx_write_constant(graph, "[0,0,0]", 1, 3, (int64_t[]){0, 0, 0});
    gx_write_node(graph, "[padded]", "Add", "[vocabulary] span_less_one");
    gx_write_node(graph, "[padded]", "Div", "[padded] span_length");
    gx_write_node(graph, "[padded]", "Mul", "[padded] span_length");
    gx_write_node(graph, "[padding]", "Sub", "[padded] [vocabulary]");
    gx_write_node(graph, "pads", "Concat", "[0,0,0] [padding]");
    gx_write_attribute(graph, "axis", 0);
    gx_write_node(graph, "parts", "Pad", "scores pads -inf");
    gx_write_node(graph, "parts", "Reshape", "parts [batch,parts,part]");
    gx_write_node(graph, "bests", "ReduceMax", "parts [2]");
    gx_write_node(graph, "best", "ReduceMax", "bests [1]");
}

static void write_allowed(gx_writer *graph, const char *output, const char *odds) {
    gx_writer_alias(graph, "all_odds", odds);
    gx_write_node(graph, "is_allowed", "GreaterOrEqual", "all_odds least");
    gx_write_node(graph, output, "Where", "is_allowed all_odds 0.0");
}

/* For each of `tries`, draws a "part" and then a token in it, from those with the "least" odds or
 * more. "chosen" is [batch, tries]. The first try is the same however many follow. */
static void write_draw_in_parts(gx_writer *graph, const char *tries) {
    write_allowed(graph, "shares", "odds");
    gx_write_reduction(graph, "shares", "ReduceSum", "shares [2]");
    gx_write_node(graph, "shares", "Unsqueeze", "shares [1]");
    write_race(graph, "part", tries, "0");
    gx_write_node(graph, "shares", "GatherND", "odds part");
    gx_write_attribute(graph, "batch_dims", 1);
    write_allowed(graph, "shares", "shares");
    write_race(graph, "offset", tries, "1");
    gx_write_node(graph, "start", "Mul", "part part_length");
    gx_write_node(graph, "chosen", "Add", "start offset");
    gx_write_node(graph, "chosen", "Squeeze", "chosen [2]");
}

/* Levels that have their sums in one row share its reads, but take their turns. That pays where
 * the odds are too many to be read again for each. */
static int64_t levels_together(const gx_writer *graph) {
    enum {
        SMALL_BATCH = 8
    };
    const gx_tensor *batch = gx_writer_value(graph, "[batch]")->constant;
    return batch && gx_element_integer(GX_I64, batch->data, 0) <= SMALL_BATCH ? 1 : GX_FEWEST_TRIES;
}

/* masses[b, level] = sum of odds[b, ...] where `test`(odds[b, ...], levels[b, level]). */
static void write_masses(gx_writer *graph, const char *test) {
    gx_text sums = {.arena = graph->arena};
    int64_t together = levels_together(graph);
    write_batch_shape(graph, "levels_shape", 3, (int64_t[]){-1, 1, together});
    gx_write_node(graph, "level_groups", "Reshape", "levels levels_shape");
    for (int64_t level = 0; level < together; level++) {
        const char *sum = gx_arena_printf(graph->arena, "mass%d", (int)level);
        gx_write_constant(graph, "[level]", 1, 1, &level);
        gx_write_node(graph, "level", "Gather", "level_groups [level]");
        gx_write_attribute(graph, "axis", 3);
        gx_write_node(graph, "counts", test, "wide_odds level");
        gx_write_node(graph, "counted", "Where", "counts wide_odds 0.0");
        gx_write_node(graph, sum, "ReduceSum", "counted [3]");
        gx_text_printf(&sums, "%s%s", level > 0 ? " " : "", sum);
    }
    gx_write_node(graph, "masses", "Concat", sums.bytes);
    gx_write_attribute(graph, "axis", 3);
    gx_write_reduction(graph, "masses", "ReduceSum", "masses [2]");
    gx_write_node(graph, "masses", "Reshape", "masses rows_shape");
}

/* Rejection sampling: draws some candidates with no top-p, and takes the first in the nucleus. */
static void write_wide_top_p(gx_writer *graph) {
    write_draw_in_parts(graph, GX_SAMPLING_TRIES);
    gx_write_node(graph, "flat_odds", "Reshape", "odds rows_shape");
    gx_write_on_rows(graph, "levels", "GatherElements", "flat_odds chosen");

    /* A scan of one element stores them. Else each term of a mass would look its level up. */
    gx_write_node(graph, "levels", "Unsqueeze", "levels [2]");
    gx_write_node(graph, "levels", "CumSum", "levels 2");
    write_masses(graph, "Greater");
    gx_write_reduction(graph, "nucleus", "ReduceSum", "wide_odds [3]");
    gx_write_reduction(graph, "nucleus", "ReduceSum", "nucleus [2]");
    gx_write_node(graph, "nucleus", "Mul", "nucleus top_p");
    gx_write_node(graph, "is_inside", "Less", "masses nucleus");
    gx_write_cast(graph, "is_inside", "is_inside", GX_I32);
    gx_write_on_rows(graph, "first_inside", "ArgMax", "is_inside");
    gx_write_on_rows(graph, "chosen", "GatherElements", "chosen first_inside");
}

/* Raises "floor" to the highest of WAYS steps above it at which the tokens that remain still hold
 * the nucleus. */
static void write_search_round(gx_writer *graph, float step, bool is_first) {
    gx_write_float(graph, "step", step);
    gx_write_node(graph, "ratios", "Mul", "ways step");
    gx_write_node(graph, "ratios", "Exp", "ratios");
    gx_write_node(graph, "levels", "Mul", "floor ratios");
    write_masses(graph, "GreaterOrEqual");
    if (is_first) {
        gx_write_node(graph, "nucleus", "ReduceMax", "masses [1]");
        gx_write_node(graph, "nucleus", "Mul", "nucleus top_p");
    }
    gx_write_node(graph, "holds", "GreaterOrEqual", "masses nucleus");

    /* Were this count a reduction, fusion would store the next round's terms before summing them.
     */
    gx_write_cast(graph, "holds", "holds", GX_I32);
    gx_write_node(graph, "counts", "CumSum", "holds 1");
    gx_write_on_rows(graph, "count", "Gather", "counts [-1]");
    gx_write_cast(graph, "count", "count", GX_I64);
    gx_write_node(graph, "count", "Max", "count 1");
    gx_write_node(graph, "highest", "Sub", "count 1");
    gx_write_on_rows(graph, "floor", "GatherElements", "levels highest");
}

/* Few candidates would lie in a narrow nucleus, so this searches for the least odds in it. */
static void write_narrow_top_p(gx_writer *graph) {
    gx_write_constant(graph, "way_count", 0, 1, (int64_t[]){WAYS});
    gx_write_node(graph, "ways", "Range", "0 way_count 1");
    gx_write_cast(graph, "ways", "ways", GX_F32);
    gx_write_float(graph, "floor", expf(-DEEPEST));
    gx_write_node(graph, "floor", "Expand", "floor [batch,1]");
    float step = DEEPEST;
    for (int round = 0; round < ROUNDS; round++) {
        step /= WAYS;
        write_search_round(graph, step, round == 0);
    }
    gx_write_node(graph, "floor", "Unsqueeze", "floor [2]");
    gx_write_node(graph, "least", "Max", "least floor");
    write_draw_in_parts(graph, "1");
}

/* Also names the value after its way. */
static void write_choice(gx_writer *graph, const char *scores, const char *way) {
    const char *name = gx_arena_printf(graph->arena, "%s_of_%s", way, scores);
    gx_writer_alias(graph, way, "chosen");
    gx_writer_alias(graph, name, "chosen");
    gx_write_output(graph, name, GX_I64);
}

static void write_mixed_choices(gx_writer *graph, const char *scores) {
    gx_write_node(graph, "has_top_k", "Greater", "top_k 0.0");
    gx_write_node(graph, "chosen", "Where", "has_top_k by_top_k by_wide_top_p");
    write_choice(graph, scores, "mixed");
    gx_write_float(graph, "least_wide", GX_WIDE_TOP_P);
    gx_write_node(graph, "is_narrow", "Less", "top_p least_wide");
    gx_write_node(graph, "chosen", "Where", "is_narrow by_narrow_top_p by_wide_top_p");
    gx_write_node(graph, "chosen", "Where", "has_top_k by_top_k chosen");
    write_choice(graph, scores, "all");
}

void gx_write_choices(gx_writer *graph, const char *scores, const char *raw, int64_t vocabulary) {
    gx_writer_alias(graph, "scores", raw);
    write_greedy(graph, vocabulary);
    write_choice(graph, scores, "greedy");
    gx_writer_alias(graph, "scores", scores);
    gx_write_parts(graph);
    gx_write_node(graph, "part_coldness", "Unsqueeze", "inverse_temperature [2]");
    gx_write_node(graph, "least", "Unsqueeze", "min_p [2]");
    write_odds(graph, "parts", "part_coldness");
    gx_write_node(graph, "wide_odds", "Reshape", "odds [batch,1,spans,span]");
    write_draw_in_parts(graph, "1");
    write_choice(graph, scores, "any");
    write_wide_top_p(graph);
    write_choice(graph, scores, "by_wide_top_p");
    write_narrow_top_p(graph);
    write_choice(graph, scores, "by_narrow_top_p");
    write_top_k(graph);
    write_choice(graph, scores, "by_top_k");
    write_mixed_choices(graph, scores);
}
