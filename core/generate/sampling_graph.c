/* A device gives a row one group of threads, so a row as long as the vocabulary is searched and
 * summed as many short *parts*. */
#include "core/generate/sampling_graph.h"

#include "base/checked.h"
#include "core/generate/kv/model.h"

#include <math.h>

enum {
    PART = 512,

    /* Top-p looks for its threshold among the odds down to e^-DEEPEST. Each round tries WAYS
     * levels, so the last ones differ by a share of DEEPEST / WAYS^ROUNDS = 3e-5. */
    DEEPEST = 32,
    WAYS = 32,
    ROUNDS = 4
};

static void write_on_rows(gx_writer *graph, const char *outputs, const char *op,
                          const char *inputs) {
    gx_write_node(graph, outputs, op, inputs);
    gx_write_attribute(graph, "axis", 1);
}

/* The axes that it reduces go. */
static void write_reduction(gx_writer *graph, const char *output, const char *op,
                            const char *inputs) {
    gx_write_node(graph, output, op, inputs);
    gx_write_attribute(graph, "keepdims", 0);
}

static void write_float(gx_writer *graph, const char *name, float number) {
    gx_write_scalar(graph, name, GX_F32, &number);
}

static void write_int32(gx_writer *graph, const char *name, int32_t number) {
    gx_write_scalar(graph, name, GX_I32, &number);
}

/* A shape of "[batch]" and then these sizes. */
static void write_batch_shape(gx_writer *graph, const char *name, int64_t count,
                              const int64_t *sizes) {
    gx_write_constant(graph, "sizes", 1, count, sizes);
    gx_write_node(graph, name, "Concat", "[batch] sizes");
    gx_write_attribute(graph, "axis", 0);
}

static void write_inputs(gx_writer *graph, int64_t batch) {
    const char *rows = batch < 0 ? "gx.batch" : "";
    const int64_t draws[] = {GX_DRAW_ROWS, GX_DRAWS_A_TOKEN, batch, 1};
    const int64_t settings[] = {GX_ROW_SETTINGS, batch, 1};
    const int64_t list[] = {batch, -1};
    const char *const bans[] = {rows, "gx.bans"};
    gx_write_shaped_input(graph, GX_SAMPLING_DRAWS, GX_F32, GX_COUNT(draws), draws,
                          (const char *[]){"", "", rows, ""});
    gx_write_shaped_input(graph, GX_SAMPLING_SETTINGS, GX_F32, GX_COUNT(settings), settings,
                          (const char *[]){"", rows, ""});
    gx_write_input(graph, GX_SAMPLING_TOP_K, GX_I64);
    gx_write_input(graph, GX_SAMPLING_NGRAM, GX_I64);
    gx_write_shaped_input(graph, GX_SAMPLING_BANNED, GX_I32, 2, list, bans);
    gx_write_shaped_input(graph, GX_SAMPLING_BANNED_BELOW, GX_I32, 2, list, bans);
    gx_write_shaped_input(graph, GX_SAMPLING_HISTORY, GX_I32, 2, list,
                          (const char *[]){rows, "gx.past"});
    gx_write_input(graph, GX_SAMPLING_BIAS, GX_F32);
    gx_write_input(graph, GX_SAMPLING_TOP_COUNT, GX_I64);
}

/* Each is [batch, 1]. */
static void write_settings(gx_writer *graph) {
    static const char *const names[GX_ROW_SETTINGS] = {
        "inverse_temperature", "top_k", "top_p", "min_p", "penalty", "ngram_size"};
    for (int64_t setting = 0; setting < GX_ROW_SETTINGS; setting++) {
        gx_write_constant(graph, "setting", 0, 1, &setting);
        gx_write_node(graph, names[setting], "Gather", GX_SAMPLING_SETTINGS " setting");
    }
}

/* Top-p sums each of its levels over *spans* of several parts, if that still leaves enough. */
static void write_spans(gx_writer *graph, int64_t vocabulary) {
    enum {
        FEWEST_SPANS = 32,
        MOST_PARTS = 8
    };
    int64_t span = PART * gx_max(1, gx_min(vocabulary / PART / FEWEST_SPANS, MOST_PARTS));
    gx_write_constant(graph, "span_length", 0, 1, &span);
    gx_write_constant(graph, "span_less_one", 0, 1, (int64_t[]){span - 1});
    write_batch_shape(graph, "[batch,1,spans,span]", 3, (int64_t[]){1, -1, span});
}

static void write_shared_values(gx_writer *graph) {
    write_float(graph, "0.0", 0);
    write_float(graph, "-inf", -INFINITY);
    gx_write_constant(graph, "[2]", 1, 1, (int64_t[]){2});
    gx_write_constant(graph, "part_length", 0, 1, (int64_t[]){PART});
    write_batch_shape(graph, "[batch,parts,part]", 2, (int64_t[]){-1, PART});
    gx_write_node(graph, "logits_shape", "Shape", "logits");
    gx_write_node(graph, "[vocabulary]", "Gather", "logits_shape [1]");

    gx_write_constant(graph, "draw_rows", 0, 1, (int64_t[]){GX_DRAW_ROWS});
    gx_write_node(graph, "last_column", "Sub", "total 1");
    gx_write_node(graph, "draw_row", "Mod", "last_column draw_rows");
    gx_write_node(graph, "draws", "Gather", GX_SAMPLING_DRAWS " draw_row");
    gx_write_node(graph, "first_draw", "Gather", "draws 0");
    gx_write_node(graph, "second_draw", "Gather", "draws 1");
}

/* ---- Penalties and bans ---- */

/* repeats[b, j]: the n - 1 tokens before column j are also the sequence's last n - 1. */
static void write_repeats(gx_writer *graph) {
    gx_write_node(graph, "history_shape", "Shape", "next_history");
    gx_write_node(graph, "width", "Gather", "history_shape 1");
    gx_write_node(graph, "columns", "Range", "0 width 1");
    gx_write_node(graph, "columns", "Unsqueeze", "columns [1]");
    gx_write_node(graph, "lags", "Range", "1 " GX_SAMPLING_NGRAM " 1");
    gx_write_node(graph, "earlier_columns", "Sub", "columns lags");
    gx_write_node(graph, "exists", "GreaterOrEqual", "earlier_columns 0");
    gx_write_node(graph, "earlier_columns", "Max", "earlier_columns 0");
    write_on_rows(graph, "earlier", "Gather", "next_history earlier_columns");
    gx_write_node(graph, "latest_columns", "Sub", "width lags");
    gx_write_node(graph, "latest_columns", "Max", "latest_columns 0");
    write_on_rows(graph, "latest", "Gather", "next_history latest_columns");
    gx_write_node(graph, "latest", "Unsqueeze", "latest [1]");
    gx_write_node(graph, "matches", "Equal", "earlier latest");
    gx_write_node(graph, "matches", "And", "matches exists");
    gx_write_cast(graph, "lags", "lags", GX_F32);
    gx_write_node(graph, "own_size", "Unsqueeze", "ngram_size [2]");
    gx_write_node(graph, "is_beyond", "GreaterOrEqual", "lags own_size");
    gx_write_node(graph, "matches", "Or", "matches is_beyond");
    gx_write_node(graph, "misses", "Not", "matches");
    gx_write_cast(graph, "misses", "misses", GX_I32);
    write_reduction(graph, "misses", "ReduceSum", "misses [2]");
    gx_write_node(graph, "repeats", "Equal", "misses none");
    gx_write_node(graph, "bans_repeats", "Greater", "ngram_size 0.0");
    gx_write_node(graph, "repeats", "And", "repeats bans_repeats");
}

/* marks[b, token] is a gx_mark. An id beyond the vocabulary marks nothing. */
static void write_marks(gx_writer *graph) {
    write_int32(graph, "none", GX_MARK_NONE);
    write_int32(graph, "seen", GX_MARK_SEEN);
    write_int32(graph, "banned", GX_MARK_BANNED);
    gx_write_cast(graph, "tokens32", GX_DECODER_TOKENS, GX_I32);
    write_on_rows(graph, "next_history", "Concat", GX_SAMPLING_HISTORY " tokens32");
    write_repeats(graph);
    gx_write_node(graph, "history_marks", "Where", "repeats banned seen");
    gx_write_node(graph, "lengths", "Sub", "total32 " GX_DECODER_GAPS);
    gx_write_node(graph, "is_banned", "Less", "lengths " GX_SAMPLING_BANNED_BELOW);
    gx_write_node(graph, "ban_marks", "Where", "is_banned banned none");
    write_on_rows(graph, "ids", "Concat", "next_history " GX_SAMPLING_BANNED);
    write_on_rows(graph, "id_marks", "Concat", "history_marks ban_marks");

    gx_write_node(graph, "[last_id]", "Sub", "[vocabulary] 1");
    gx_write_cast(graph, "[last_id]", "[last_id]", GX_I32);
    gx_write_node(graph, "targets", "Max", "ids none");
    gx_write_node(graph, "targets", "Min", "targets [last_id]");
    gx_write_node(graph, "is_id", "Equal", "targets ids");
    gx_write_node(graph, "id_marks", "Where", "is_id id_marks none");
    gx_write_node(graph, "marks", "Expand", "none logits_shape");
    write_on_rows(graph, "marks", "ScatterElements", "marks targets id_marks");
    static const gx_string greatest = {"max", 3};
    gx_writer_attach(graph,
                     (gx_attribute){"reduction", GX_ATTRIBUTE_STRINGS, 1, .strings = &greatest});
}

static void write_penalized(gx_writer *graph, const char *output, const char *scores) {
    gx_writer_alias(graph, "own_scores", scores);
    gx_write_node(graph, "is_negative", "Less", "own_scores 0.0");
    gx_write_node(graph, "stretched", "Mul", "own_scores penalty");
    gx_write_node(graph, "shrunk", "Div", "own_scores penalty");
    gx_write_node(graph, "lowered", "Where", "is_negative stretched shrunk");
    gx_write_node(graph, "is_seen", "Equal", "marks seen");
    gx_write_node(graph, "is_banned", "Equal", "marks banned");
    gx_write_node(graph, "penalized", "Where", "is_seen lowered own_scores");
    gx_write_node(graph, output, "Where", "is_banned -inf penalized");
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
        write_on_rows(graph, "chosen", "ArgMax", "scores");
        return;
    }
    gx_write_constant(graph, "parts_shape", 1, 2, (int64_t[]){-1, vocabulary / parts});
    gx_write_constant(graph, "part_size", 0, 1, (int64_t[]){vocabulary / parts});
    write_batch_shape(graph, "checked_shape", 1, &vocabulary);
    gx_write_node(graph, "parts", "Reshape", "scores checked_shape");
    gx_write_node(graph, "parts", "Reshape", "parts parts_shape");
    gx_write_node(graph, "bests", "ReduceMax", "parts [1]");
    write_on_rows(graph, "offsets", "ArgMax", "parts");
    gx_write_node(graph, "bests", "Reshape", "bests rows_shape");
    gx_write_node(graph, "offsets", "Reshape", "offsets rows_shape");
    write_on_rows(graph, "part", "ArgMax", "bests");
    write_on_rows(graph, "offset", "GatherElements", "offsets part");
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

/* The first place where the running "sums" pass a random share of their total. Only one that
 * "is_kept" can be drawn, however the sums were rounded. */
static void write_draw(gx_writer *graph, const char *output, const char *draw) {
    gx_writer_alias(graph, "draw", draw);
    gx_write_node(graph, "sums", "Where", "is_kept sums 0.0");
    gx_write_node(graph, "whole", "ReduceMax", "sums [1]");
    gx_write_node(graph, "goal", "Mul", "whole draw");
    gx_write_node(graph, "passed", "Greater", "sums goal");
    gx_write_cast(graph, "passed", "passed", GX_I32);
    write_on_rows(graph, output, "ArgMax", "passed");
}

static void write_draw_by_shares(gx_writer *graph, const char *output, const char *draw) {
    gx_write_node(graph, "sums", "CumSum", "shares 1");
    gx_write_node(graph, "is_kept", "Greater", "shares 0.0");
    write_draw(graph, output, draw);
}

static void write_top_k(gx_writer *graph) {
    gx_write_node(graph, "k", "Min", "[vocabulary] " GX_SAMPLING_TOP_K);
    gx_write_node(graph, "top_scores top_tokens", "TopK", "scores k");
    gx_write_constant(graph, "[0]", 1, 1, (int64_t[]){0});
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
    write_draw(graph, "rank", "first_draw");
    write_on_rows(graph, "chosen", "GatherElements", "top_tokens rank");
}

/* The "scores" as "parts", [batch, parts, PART], and the "best" of them. */
static void write_parts(gx_writer *graph) {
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

/* Draws a part, and then a place in it, among the tokens that are "is_allowed". */
static void write_draw_in_parts(gx_writer *graph) {
    gx_write_node(graph, "allowed_odds", "Where", "is_allowed odds 0.0");
    write_reduction(graph, "shares", "ReduceSum", "allowed_odds [2]");
    write_draw_by_shares(graph, "part", "first_draw");
    gx_write_node(graph, "shares", "GatherND", "allowed_odds part");
    gx_write_attribute(graph, "batch_dims", 1);
    write_draw_by_shares(graph, "offset", "second_draw");
    gx_write_node(graph, "start", "Mul", "part part_length");
    gx_write_node(graph, "chosen", "Add", "start offset");
}

/* Raises "floor" to the highest of WAYS steps above it at which the tokens that remain still hold
 * the nucleus. masses[b, way] = sum of odds[b, ...] where odds[b, ...] >= levels[b, way]. */
static void write_search_round(gx_writer *graph, float step, bool is_first) {
    write_float(graph, "step", step);
    gx_write_node(graph, "ratios", "Mul", "ways step");
    gx_write_node(graph, "ratios", "Exp", "ratios");
    gx_write_node(graph, "levels", "Mul", "floor ratios");
    gx_write_node(graph, "wide_levels", "Unsqueeze", "levels [2,3]");
    gx_write_node(graph, "remains", "GreaterOrEqual", "wide_odds wide_levels");
    gx_write_node(graph, "masses", "Where", "remains wide_odds 0.0");
    write_reduction(graph, "masses", "ReduceSum", "masses [3]");
    write_reduction(graph, "masses", "ReduceSum", "masses [2]");
    if (is_first) {
        gx_write_node(graph, "nucleus", "ReduceMax", "masses [1]");
        gx_write_node(graph, "nucleus", "Mul", "nucleus top_p");
    }
    gx_write_node(graph, "holds", "GreaterOrEqual", "masses nucleus");

    /* Were this count a reduction, fusion would store the next round's terms before summing them.
     */
    gx_write_cast(graph, "holds", "holds", GX_I32);
    gx_write_node(graph, "counts", "CumSum", "holds 1");
    write_on_rows(graph, "count", "Gather", "counts [-1]");
    gx_write_cast(graph, "count", "count", GX_I64);
    gx_write_node(graph, "count", "Max", "count 1");
    gx_write_node(graph, "highest", "Sub", "count 1");
    write_on_rows(graph, "floor", "GatherElements", "levels highest");
}

/* Top-p keeps the tokens whose odds reach a threshold, so it needs no sort. */
static void write_top_p(gx_writer *graph) {
    gx_write_constant(graph, "[3]", 1, 1, (int64_t[]){3});
    gx_write_constant(graph, "[2,3]", 1, 2, (int64_t[]){2, 3});
    gx_write_constant(graph, "way_count", 0, 1, (int64_t[]){WAYS});
    gx_write_node(graph, "ways", "Range", "0 way_count 1");
    gx_write_cast(graph, "ways", "ways", GX_F32);
    gx_write_node(graph, "wide_odds", "Reshape", "odds [batch,1,spans,span]");
    write_float(graph, "floor", expf(-DEEPEST));
    gx_write_node(graph, "floor", "Expand", "floor [batch,1]");
    float step = DEEPEST;
    for (int round = 0; round < ROUNDS; round++) {
        step /= WAYS;
        write_search_round(graph, step, round == 0);
    }
    gx_write_node(graph, "floor", "Unsqueeze", "floor [2]");
    gx_write_node(graph, "is_allowed", "GreaterOrEqual", "odds floor");
    gx_write_node(graph, "is_allowed", "And", "is_allowed is_likely");
    write_draw_in_parts(graph);
}

static void write_choice(gx_writer *graph, const char *scores, const char *way) {
    const char *name = gx_arena_printf(graph->arena, "%s_of_%s", way, scores);
    gx_writer_alias(graph, name, "chosen");
    gx_write_output(graph, name, GX_I64);
}

/* In the order of gx_choice. `raw` are the same scores in the type that they were stored in. */
static void write_choices(gx_writer *graph, const char *scores, const char *raw,
                          int64_t vocabulary) {
    gx_writer_alias(graph, "scores", raw);
    write_greedy(graph, vocabulary);
    write_choice(graph, scores, "greedy");
    gx_writer_alias(graph, "scores", scores);
    write_parts(graph);
    gx_write_node(graph, "part_coldness", "Unsqueeze", "inverse_temperature [2]");
    gx_write_node(graph, "part_min_p", "Unsqueeze", "min_p [2]");
    write_odds(graph, "parts", "part_coldness");
    gx_write_node(graph, "is_likely", "GreaterOrEqual", "odds part_min_p");
    gx_writer_alias(graph, "is_allowed", "is_likely");
    write_draw_in_parts(graph);
    write_choice(graph, scores, "any");
    write_top_p(graph);
    write_choice(graph, scores, "top_p");
    gx_writer_alias(graph, "chosen_by_top_p", "chosen");
    write_top_k(graph);
    write_choice(graph, scores, "top_k");
    gx_write_node(graph, "has_top_k", "Greater", "top_k 0.0");
    gx_write_node(graph, "chosen", "Where", "has_top_k chosen chosen_by_top_p");
    write_choice(graph, scores, "mixed");
}

/* logprobs = logits - log(sum(exp(logits))), of the likeliest tokens and of each choice. The
 * outputs from `first` on are the choices. */
static void write_logprobs(gx_writer *graph, size_t first) {
    gx_writer_alias(graph, "scores", "logits");
    write_parts(graph);
    gx_write_node(graph, "log_odds", "Sub", "parts best");
    gx_write_node(graph, "odds", "Exp", "log_odds");
    write_reduction(graph, "shares", "ReduceSum", "odds [2]");
    gx_write_node(graph, "whole", "ReduceSum", "shares [1]");
    gx_write_node(graph, "log_whole", "Log", "whole");
    gx_write_node(graph, "best", "Squeeze", "best [2]");
    gx_write_node(graph, "log_whole", "Add", "log_whole best");

    gx_write_node(graph, "k", "Min", "[vocabulary] " GX_SAMPLING_TOP_COUNT);
    gx_write_node(graph, "top_scores top_ids", "TopK", "logits k");
    gx_write_node(graph, "top_logprobs", "Sub", "top_scores log_whole");
    gx_write_output(graph, "top_ids", GX_I64);
    gx_write_output(graph, "top_logprobs", GX_F32);
    for (size_t choice = 0; choice < GX_OUTPUT_LOGITS; choice++) {
        const char *name = gx_arena_printf(graph->arena, "logprob%zu", choice);
        gx_writer_name(graph, "chosen", graph->outputs.items[first + choice]);
        write_on_rows(graph, "logit", "GatherElements", "logits chosen");
        gx_write_node(graph, name, "Sub", "logit log_whole");
        gx_write_output(graph, name, GX_F32);
    }
}

void gx_write_sampling(gx_writer *graph, int64_t batch, int64_t vocabulary) {
    size_t first = graph->outputs.count;
    gx_write_cast(graph, "logits", "rows", GX_F32);
    write_inputs(graph, batch);
    write_settings(graph);
    write_shared_values(graph);
    write_spans(graph, vocabulary);
    write_choices(graph, "logits", "rows", vocabulary);
    write_marks(graph);
    write_penalized(graph, "penalized", "logits");
    write_choices(graph, "penalized", "penalized", vocabulary);
    gx_write_node(graph, "bias", "Reshape", GX_SAMPLING_BIAS " logits_shape");
    gx_write_node(graph, "biased", "Add", "logits bias");
    write_penalized(graph, "biased", "biased");
    write_choices(graph, "biased", "biased", vocabulary);
    gx_write_output(graph, "logits", GX_F32);
    gx_write_output(graph, "next_history", GX_I32);
    write_logprobs(graph, first);
}
