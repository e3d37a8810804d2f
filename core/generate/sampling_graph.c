#include "core/generate/sampling_graph.h"

#include "core/generate/choice_graph.h"
#include "core/generate/kv/model.h"

#include <math.h>

static void write_int32(gx_writer *graph, const char *name, int32_t number) {
    gx_write_scalar(graph, name, GX_I32, &number);
}

static void write_inputs(gx_writer *graph, int64_t batch) {
    const char *rows = batch < 0 ? "gx.batch" : "";
    const int64_t draws[] = {GX_DRAW_ROWS, GX_DRAWS_A_TOKEN, batch, 1};
    const int64_t settings[] = {GX_ROW_SETTINGS, batch, 1};
    const int64_t list[] = {batch, -1};
    const char *const bans[] = {rows, "gx.bans"};
    gx_write_shaped_input(graph, GX_SAMPLING_DRAWS, GX_U32, GX_COUNT(draws), draws,
                          (const char *[]){"", "", rows, ""});
    gx_write_shaped_input(graph, GX_SAMPLING_SETTINGS, GX_F32, GX_COUNT(settings), settings,
                          (const char *[]){"", rows, ""});
    gx_write_input(graph, GX_SAMPLING_TOP_K, GX_I64);
    gx_write_input(graph, GX_SAMPLING_NGRAM, GX_I64);
    gx_write_input(graph, GX_SAMPLING_TRIES, GX_I64);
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

static void write_shared_values(gx_writer *graph) {
    gx_write_float(graph, "0.0", 0);
    gx_write_float(graph, "-inf", -INFINITY);
    gx_write_constant(graph, "[2]", 1, 1, (int64_t[]){2});
    gx_write_node(graph, "logits_shape", "Shape", "logits");
    gx_write_node(graph, "[vocabulary]", "Gather", "logits_shape [1]");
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
    gx_write_on_rows(graph, "earlier", "Gather", "next_history earlier_columns");
    gx_write_node(graph, "latest_columns", "Sub", "width lags");
    gx_write_node(graph, "latest_columns", "Max", "latest_columns 0");
    gx_write_on_rows(graph, "latest", "Gather", "next_history latest_columns");
    gx_write_node(graph, "latest", "Unsqueeze", "latest [1]");
    gx_write_node(graph, "matches", "Equal", "earlier latest");
    gx_write_node(graph, "matches", "And", "matches exists");
    gx_write_cast(graph, "lags", "lags", GX_F32);
    gx_write_node(graph, "own_size", "Unsqueeze", "ngram_size [2]");
    gx_write_node(graph, "is_beyond", "GreaterOrEqual", "lags own_size");
    gx_write_node(graph, "matches", "Or", "matches is_beyond");
    gx_write_node(graph, "misses", "Not", "matches");
    gx_write_cast(graph, "misses", "misses", GX_I32);
    gx_write_reduction(graph, "misses", "ReduceSum", "misses [2]");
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
    gx_write_on_rows(graph, "next_history", "Concat", GX_SAMPLING_HISTORY " tokens32");
    write_repeats(graph);
    gx_write_node(graph, "history_marks", "Where", "repeats banned seen");
    gx_write_node(graph, "lengths", "Sub", "total32 " GX_DECODER_GAPS);
    gx_write_node(graph, "is_banned", "Less", "lengths " GX_SAMPLING_BANNED_BELOW);
    gx_write_node(graph, "ban_marks", "Where", "is_banned banned none");
    gx_write_on_rows(graph, "ids", "Concat", "next_history " GX_SAMPLING_BANNED);
    gx_write_on_rows(graph, "id_marks", "Concat", "history_marks ban_marks");

    gx_write_node(graph, "[last_id]", "Sub", "[vocabulary] 1");
    gx_write_cast(graph, "[last_id]", "[last_id]", GX_I32);
    gx_write_node(graph, "targets", "Max", "ids none");
    gx_write_node(graph, "targets", "Min", "targets [last_id]");
    gx_write_node(graph, "is_id", "Equal", "targets ids");
    gx_write_node(graph, "id_marks", "Where", "is_id id_marks none");
    gx_write_cast(graph, "id_marks", "id_marks", GX_U8);
    gx_write_cast(graph, "no_mark", "none", GX_U8);
    gx_write_node(graph, "marks", "Expand", "no_mark logits_shape");
    gx_write_on_rows(graph, "marks", "ScatterElements", "marks targets id_marks");
    static const gx_string greatest = {"max", 3};
    gx_writer_attach(graph,
                     (gx_attribute){"reduction", GX_ATTRIBUTE_STRINGS, 1, .strings = &greatest});
    gx_write_cast(graph, "marks", "marks", GX_I32);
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

/* logprobs = logits - log(sum(exp(logits))), of the likeliest tokens and of each choice. The
 * outputs from `first` on are the choices. */
static void write_logprobs(gx_writer *graph, size_t first) {
    gx_writer_alias(graph, "scores", "logits");
    gx_write_parts(graph);
    gx_write_node(graph, "log_odds", "Sub", "parts best");
    gx_write_node(graph, "odds", "Exp", "log_odds");
    gx_write_reduction(graph, "shares", "ReduceSum", "odds [2]");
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
        gx_write_on_rows(graph, "logit", "GatherElements", "logits chosen");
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
    gx_write_choice_values(graph, vocabulary);
    gx_write_choices(graph, "logits", "rows", vocabulary);
    write_marks(graph);
    write_penalized(graph, "penalized", "logits");
    gx_write_choices(graph, "penalized", "penalized", vocabulary);
    gx_write_node(graph, "bias", "Reshape", GX_SAMPLING_BIAS " logits_shape");
    gx_write_node(graph, "biased", "Add", "logits bias");
    write_penalized(graph, "biased", "biased");
    gx_write_choices(graph, "biased", "biased", vocabulary);
    gx_write_output(graph, "logits", GX_F32);
    gx_write_output(graph, "next_history", GX_I32);
    write_logprobs(graph, first);
}
