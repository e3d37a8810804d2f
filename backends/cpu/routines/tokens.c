/* Operators that match patterns or cut strings up: RegexFullMatch, Tokenizer and StringSplit. */
#include "backends/cpu/routines/automaton.h"
#include "base/utf8.h"

#include <string.h>

static gx_string string_attribute(const gx_node *node, const char *name) {
    const gx_attribute *attribute = gx_node_attribute(node, name, GX_ATTRIBUTE_STRINGS);
    return attribute ? attribute->strings[0] : (gx_string){"", 0};
}

static gx_status prepare_match(const gx_routine_setup *setup, const void **tables) {
    const gx_cpu_automaton *automaton = NULL;
    GX_TRY(gx_cpu_automaton_of(setup, string_attribute(setup->node, "pattern"), &automaton));
    *tables = automaton;
    return GX_OK;
}

static gx_status run_match(const gx_routine_call *call) {
    gx_cpu_matcher *matcher = gx_cpu_matcher_new(call, call->tables);
    const gx_string *texts = call->inputs[0]->data;
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i++)
        ((bool *)call->outputs->data)[i] =
            gx_cpu_longest_match(matcher, texts[i], 0) == texts[i].size;
    return gx_cpu_check_watch(call);
}

/* ---- Rows of pieces ---- */

typedef GX_ARRAY(gx_string) string_list;

/* The pieces of all of the first input's strings. They point into copies in the output's home. */
typedef struct cutting {
    const gx_routine_call *call;
    int64_t rows;
    string_list pieces;
    size_t *ends; /* of each row's */
    int64_t widest;
} cutting;

static cutting cut_all(const gx_routine_call *call, void *context,
                       void (*cut)(void *context, gx_string text, string_list *out)) {
    cutting all = {call, gx_tensor_count(call->inputs[0])};
    all.ends = gx_cpu_scratch(call, all.rows, sizeof *all.ends);
    for (int64_t row = 0; row < all.rows; row++) {
        gx_string text = ((const gx_string *)call->inputs[0]->data)[row];
        size_t before = all.pieces.count;
        cut(context, (gx_string){gx_arena_copy(call->home, text.bytes, text.size, 1), text.size},
            &all.pieces);
        all.ends[row] = all.pieces.count;
        all.widest = gx_max(all.widest, (int64_t)(all.pieces.count - before));
    }
    return all;
}

/* The output has the input's shape, and one more axis. */
static gx_status write_rows(const cutting *all, gx_string padding, bool has_marks) {
    const gx_tensor *texts = all->call->inputs[0];
    int64_t width = all->widest > 0 && has_marks ? all->widest + 2 : all->widest;
    int64_t shape[GX_MAX_RANK];
    for (size_t axis = 0; axis <= texts->rank; axis++)
        shape[axis] = axis < texts->rank ? texts->shape[axis] : width;
    GX_TRY(gx_cpu_make_output(all->call, 0, GX_STRING, texts->rank + 1, shape));
    gx_string *out = all->call->outputs->data;
    size_t next = 0;
    for (int64_t row = 0; row < all->rows && width > 0; row++) {
        const gx_string *end = out + width;
        if (has_marks)
            *out++ = (gx_string){"\x02", 1};
        while (next < all->ends[row])
            *out++ = all->pieces.items[next++];
        if (has_marks)
            *out++ = (gx_string){"\x03", 1};
        while (out < end)
            *out++ = padding;
    }
    return gx_cpu_check_watch(all->call);
}

/* ---- Tokenizer ---- */

typedef struct tokenizer {
    int64_t shortest; /* in characters */
    bool separates;   /* the patterns match what lies between tokens, one pattern after another */
    GX_ARRAY(const gx_cpu_automaton *) patterns; /* with none, each character is a token */
} tokenizer;

static gx_status prepare_tokenizer(const gx_routine_setup *setup, const void **tables) {
    tokenizer *made = GX_NEW(setup->arena, tokenizer);
    const gx_attribute *given = gx_node_attribute(setup->node, "separators", GX_ATTRIBUTE_STRINGS);
    size_t count = !given ? 1 : given->count == 1 && given->strings[0].size == 0 ? 0 : given->count;
    *made = (tokenizer){gx_node_int(setup->node, "mincharnum", 1), given && count > 0};
    for (size_t i = 0; i < count; i++) {
        const gx_cpu_automaton *automaton = NULL;
        GX_TRY(gx_cpu_automaton_of(
            setup, given ? given->strings[i] : string_attribute(setup->node, "tokenexp"),
            &automaton));
        GX_PUSH(setup->arena, made->patterns, automaton);
    }
    *tables = made;
    return GX_OK;
}

typedef struct tokenizing {
    const tokenizer *rules;
    gx_arena *scratch;
    gx_cpu_matcher **matchers;
    string_list coarser; /* the pieces that the separators so far have left */
} tokenizing;

static size_t next_character(gx_string text, size_t at) {
    if ((uint8_t)text.bytes[at] < 0x80)
        return at + 1;
    gx_string rest = {text.bytes + at, text.size - at};
    gx_utf8_take(&rest);
    return text.size - rest.size;
}

/* Returns whether the bytes from `start` to `end` were enough for a token. */
static bool keep(const tokenizing *work, gx_string text, size_t start, size_t end,
                 string_list *out) {
    size_t at = start;
    for (int64_t missing = work->rules->shortest; missing > 0; missing--) {
        if (at >= end)
            return false;
        at = next_character(text, at);
    }
    GX_PUSH(work->scratch, *out, ((gx_string){text.bytes + start, end - start}));
    return true;
}

static void find_tokens(void *context, gx_string text, string_list *out) {
    const tokenizing *work = context;
    for (size_t at = 0; at < text.size;) {
        size_t end = work->rules->patterns.count > 0
                         ? gx_cpu_longest_match(work->matchers[0], text, at)
                         : next_character(text, at);
        at = end != GX_CPU_NO_MATCH && keep(work, text, at, end, out) ? end
                                                                      : next_character(text, at);
    }
}

static void separate(const tokenizing *work, gx_cpu_matcher *separator, gx_string text,
                     string_list *out) {
    size_t start = 0;
    for (size_t at = 0; at < text.size;) {
        size_t end = gx_cpu_longest_match(separator, text, at);
        if (end == at || end == GX_CPU_NO_MATCH) {
            at = next_character(text, at);
        } else {
            keep(work, text, start, at, out);
            start = at = end;
        }
    }
    keep(work, text, start, text.size, out);
}

static void separate_tokens(void *context, gx_string text, string_list *out) {
    tokenizing *work = context;
    size_t first = out->count;
    separate(work, work->matchers[0], text, out);
    for (size_t index = 1; index < work->rules->patterns.count; index++) {
        work->coarser.count = 0;
        for (size_t i = first; i < out->count; i++)
            GX_PUSH(work->scratch, work->coarser, out->items[i]);
        out->count = first;
        for (size_t i = 0; i < work->coarser.count; i++)
            separate(work, work->matchers[index], work->coarser.items[i], out);
    }
}

static gx_status run_tokenizer(const gx_routine_call *call) {
    const tokenizer *rules = call->tables;
    tokenizing work = {rules, call->scratch,
                       GX_NEW_ARRAY(call->scratch, gx_cpu_matcher *, rules->patterns.count)};
    for (size_t i = 0; i < rules->patterns.count; i++)
        work.matchers[i] = gx_cpu_matcher_new(call, rules->patterns.items[i]);
    cutting all = cut_all(call, &work, rules->separates ? separate_tokens : find_tokens);
    return write_rows(&all, string_attribute(call->node, "pad_value"),
                      gx_node_int(call->node, "mark", 0) != 0);
}

/* ---- StringSplit ---- */

typedef struct splitting {
    gx_arena *scratch;
    gx_string delimiter; /* empty for runs of white space, which is also trimmed */
    int64_t most_cuts;
} splitting;

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static void split_at_spaces(void *context, gx_string text, string_list *out) {
    const splitting *work = context;
    const char *at = text.bytes;
    const char *end = at + text.size;
    while (at < end && is_space(end[-1]))
        end--;
    for (int64_t cuts = 0; at < end; cuts++) {
        while (is_space(*at))
            at++;
        const char *start = at;
        while (at < end && (cuts == work->most_cuts || !is_space(*at)))
            at++;
        GX_PUSH(work->scratch, *out, ((gx_string){start, (size_t)(at - start)}));
    }
}

static void split_at_delimiters(void *context, gx_string text, string_list *out) {
    const splitting *work = context;
    if (text.size == 0)
        return;
    for (int64_t cuts = 0; cuts != work->most_cuts; cuts++) {
        const char *found =
            memmem(text.bytes, text.size, work->delimiter.bytes, work->delimiter.size);
        if (!found)
            break;
        size_t size = (size_t)(found - text.bytes);
        GX_PUSH(work->scratch, *out, ((gx_string){text.bytes, size}));
        text = (gx_string){found + work->delimiter.size, text.size - size - work->delimiter.size};
    }
    GX_PUSH(work->scratch, *out, text);
}

static gx_status run_split(const gx_routine_call *call) {
    splitting work = {call->scratch, string_attribute(call->node, "delimiter"),
                      gx_node_int(call->node, "maxsplit", -1)};
    cutting all = cut_all(call, &work, work.delimiter.size ? split_at_delimiters : split_at_spaces);
    const gx_tensor *counts = gx_cpu_output(call, 1);
    for (int64_t row = 0; counts && row < all.rows; row++)
        ((int64_t *)counts->data)[row] = (int64_t)(all.ends[row] - (row ? all.ends[row - 1] : 0));
    return write_rows(&all, (gx_string){"", 0}, false);
}

static const gx_cpu_routine routines[] = {
    {"RegexFullMatch", {prepare_match, run_match}},
    {"StringSplit", {NULL, run_split}},
};

const gx_cpu_routine_family gx_cpu_tokens = {"", routines, GX_COUNT(routines)};

static const gx_cpu_routine microsoft[] = {{"Tokenizer", {prepare_tokenizer, run_tokenizer}}};

const gx_cpu_routine_family gx_cpu_tokenizer = {"com.microsoft", microsoft, GX_COUNT(microsoft)};
