#include "backends/cpu/routines/automaton.h"

#include "base/pattern.h"
#include "base/table.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_PARTS = 200000,       /* of a pattern, with its repeats written out */
    MOST_TABLE_WORK = 1 << 22, /* in making one */
    WORK_BETWEEN_CHECKS = 1 << 20,
    ASCII = 128,
    ACCEPT = 0, /* a state */
    DEAD = 0    /* a row of the table */
};

/* All that an anchor can tell about the character before it. */
typedef enum neighbour {
    EDGE,
    NEWLINE,
    WORD,
    OTHER,
    NEIGHBOURS
} neighbour;

/* With a `test`, it goes to `next` where that passes. Without, it goes to `next` and `other`. */
typedef struct state {
    const gx_pattern *test;
    int32_t next;
    int32_t other;
} state;

struct gx_cpu_automaton {
    GX_ARRAY(state) states;
    int32_t first;

    /* A row stands for a set of states, and a column for the characters that no test tells apart.
     * Column 0 is the end of the text. An entry is twice the start of the next row, plus 1 if a
     * match ends before the character. */
    const int32_t *table; /* NULL for none */
    int32_t first_rows[NEIGHBOURS];
    size_t span_count;      /* of characters in one column */
    const int32_t *starts;  /* of the spans: one for each of ASCII, and then rising */
    const int32_t *columns; /* of the spans */
};

struct gx_cpu_matcher {
    const gx_cpu_automaton *automaton;
    const gx_watch *watch;
    int64_t credit; /* it stays negative once the run is to end */

    int32_t *current; /* states */
    size_t count;
    int32_t *pending;
    uint64_t *marks; /* for each state: the last round that reached it, and the last that left it */
    uint64_t round;
};

/* ---- States ---- */

typedef struct builder {
    gx_arena *arena;
    gx_cpu_automaton *automaton;
    size_t parts;
} builder;

static int32_t add_state(builder *build, const gx_pattern *test, int32_t next, int32_t other) {
    GX_PUSH(build->arena, build->automaton->states, ((state){test, next, other}));
    return (int32_t)build->automaton->states.count - 1;
}

/* Returns the state from which `pattern` leads to `next`. */
static int32_t add_pattern(builder *build, const gx_pattern *pattern, int32_t next) {
    if (++build->parts > MOST_PARTS || pattern->kind == GX_PATTERN_EMPTY)
        return next;
    if (pattern->kind == GX_PATTERN_SET || pattern->kind == GX_PATTERN_ANCHOR)
        return add_state(build, pattern, next, next);
    const gx_pattern *const *parts = pattern->parts.items;
    int32_t first = next;
    for (size_t i = pattern->parts.count; pattern->kind != GX_PATTERN_REPEAT && i-- > 0;) {
        bool is_choice = pattern->kind == GX_PATTERN_CHOICE && i + 1 < pattern->parts.count;
        int32_t own = add_pattern(build, parts[i], is_choice ? next : first);
        first = is_choice ? add_state(build, NULL, own, first) : own;
    }
    if (pattern->kind != GX_PATTERN_REPEAT)
        return first;
    if (pattern->most < 0) {
        first = add_state(build, NULL, next, next);
        int32_t again = add_pattern(build, parts[0], first);
        build->automaton->states.items[first].other = again;
    }
    for (int left = (int)gx_max(pattern->most, pattern->least);
         left > 0 && build->parts <= MOST_PARTS; left--) {
        first = add_pattern(build, parts[0], first);
        if (left > pattern->least)
            first = add_state(build, NULL, next, first);
    }
    return first;
}

/* A negative character is the edge of the text. */
static neighbour neighbour_of(int32_t character) {
    if (character < 0 || character == '\n')
        return character < 0 ? EDGE : NEWLINE;
    return gx_pattern_is_word(character) ? WORD : OTHER;
}

static bool anchor_holds(gx_pattern_anchor anchor, neighbour before, neighbour after) {
    if (anchor == GX_WORD_EDGE || anchor == GX_NO_WORD_EDGE)
        return ((before == WORD) != (after == WORD)) == (anchor == GX_WORD_EDGE);
    neighbour outside = anchor == GX_TEXT_START || anchor == GX_LINE_START ? before : after;
    return outside <= (anchor == GX_LINE_START || anchor == GX_LINE_END ? NEWLINE : EDGE);
}

static gx_cpu_matcher *new_matcher(gx_arena *arena, const gx_cpu_automaton *automaton) {
    size_t count = automaton->table ? 0 : automaton->states.count;
    gx_cpu_matcher *matcher = GX_NEW(arena, gx_cpu_matcher);
    *matcher = (gx_cpu_matcher){automaton, .credit = WORK_BETWEEN_CHECKS};
    if (count > 0) {
        matcher->current = GX_NEW_ARRAY(arena, int32_t, count);
        matcher->pending = GX_NEW_ARRAY(arena, int32_t, 3 * count);
        matcher->marks = GX_NEW_ARRAY(arena, uint64_t, 2 * count);
    }
    return matcher;
}

static bool is_first_time(uint64_t *mark, uint64_t round) {
    bool is_first = *mark != round;
    *mark = round;
    return is_first;
}

/* Moves the current states over a character. Returns whether a match ends before it. */
static bool advance(gx_cpu_matcher *matcher, neighbour before, int32_t character) {
    uint64_t round = ++matcher->round;
    size_t height = matcher->count;
    memcpy(matcher->pending, matcher->current, height * sizeof(int32_t));
    matcher->count = 0;
    while (height > 0) {
        size_t at = (size_t)matcher->pending[--height];
        const state *own = &matcher->automaton->states.items[at];
        matcher->credit--;
        if (!is_first_time(&matcher->marks[2 * at], round))
            continue;
        if (own->test && own->test->kind == GX_PATTERN_SET) {
            if (character >= 0 && gx_pattern_has(own->test, character) &&
                is_first_time(&matcher->marks[2 * (size_t)own->next + 1], round))
                matcher->current[matcher->count++] = own->next;
        } else if (!own->test || anchor_holds(own->test->anchor, before, neighbour_of(character))) {
            matcher->pending[height++] = own->next;
            matcher->pending[height++] = own->other;
        }
    }
    return matcher->marks[ACCEPT] == round;
}

/* ---- The table ---- */

/* Its states, and then the neighbour before. */
typedef struct row_name {
    const int32_t *words;
    size_t count;
    int32_t start;
} row_name;

typedef struct tabulation {
    gx_arena *scratch;
    gx_cpu_matcher *matcher;
    GX_ARRAY(const gx_pattern *) sets;
    GX_ARRAY(int32_t) starts;
    int32_t *columns;
    GX_ARRAY(int32_t) examples; /* a character of each column */
    gx_table named;
    GX_ARRAY(const row_name *) rows;
    GX_ARRAY(int32_t) table;
} tabulation;

static int compare_words(const void *left, const void *right) {
    int32_t first = *(const int32_t *)left;
    int32_t second = *(const int32_t *)right;
    return (first > second) - (first < second);
}

static void find_spans(tabulation *work) {
    const gx_cpu_automaton *automaton = work->matcher->automaton;
    gx_table seen = {0};
    for (int32_t character = 0; character <= ASCII; character++)
        GX_PUSH(work->scratch, work->starts, character);
    for (size_t index = 0; index < automaton->states.count; index++) {
        const gx_pattern *set = automaton->states.items[index].test;
        if (!set || set->kind != GX_PATTERN_SET || gx_table_get_by_address(&seen, set))
            continue;
        gx_table_put_by_address(&seen, work->scratch, set, &seen);
        GX_PUSH(work->scratch, work->sets, set);
        for (size_t i = 0; i < set->ranges.count; i++) {
            GX_PUSH(work->scratch, work->starts, set->ranges.items[i].first);
            GX_PUSH(work->scratch, work->starts, set->ranges.items[i].last + 1);
        }
    }
    int32_t *starts = work->starts.items;
    qsort(starts, work->starts.count, sizeof *starts, compare_words);
    size_t kept = 0;
    for (size_t i = 0; i < work->starts.count; i++)
        if (kept == 0 || starts[i] != starts[kept - 1])
            starts[kept++] = starts[i];
    work->starts.count = kept;
}

/* Each set splits the columns so far into the spans that it has, and those that it lacks. */
static void find_columns(tabulation *work) {
    size_t count = work->starts.count;
    const int32_t *starts = work->starts.items;
    int32_t *renamed = GX_NEW_ARRAY(work->scratch, int32_t, 2 * (count + 1));
    work->columns = GX_NEW_ARRAY(work->scratch, int32_t, count);
    for (size_t i = 0; i < count; i++)
        work->columns[i] = neighbour_of(starts[i]);
    for (size_t index = 0; index < work->sets.count; index++) {
        int32_t used = 0;
        memset(renamed, 0, 2 * (count + 1) * sizeof *renamed);
        for (size_t i = 0; i < count; i++) {
            int32_t *name =
                &renamed[2 * work->columns[i] + gx_pattern_has(work->sets.items[index], starts[i])];
            work->columns[i] = *name = *name ? *name : ++used;
        }
    }
    GX_PUSH(work->scratch, work->examples, -1);
    for (size_t i = 0; i < count; i++) {
        while (work->examples.count <= (size_t)work->columns[i])
            GX_PUSH(work->scratch, work->examples, -1);
        work->examples.items[work->columns[i]] = starts[i];
    }
}

/* Where the row for the matcher's current states starts. */
static int32_t row_for(tabulation *work, neighbour before) {
    gx_cpu_matcher *matcher = work->matcher;
    if (matcher->count == 0)
        return DEAD;
    int32_t *words = matcher->pending;
    size_t size = (matcher->count + 1) * sizeof *words;
    memcpy(words, matcher->current, matcher->count * sizeof *words);
    qsort(words, matcher->count, sizeof *words, compare_words);
    words[matcher->count] = before;
    row_name *row = gx_table_get(&work->named, words, size);
    if (!row) {
        row = GX_NEW(work->scratch, row_name);
        *row = (row_name){gx_arena_copy(work->scratch, words, size, 1), matcher->count,
                          (int32_t)((work->rows.count + 1) * work->examples.count)};
        gx_table_put(&work->named, work->scratch, words, size, row);
        GX_PUSH(work->scratch, work->rows, row);
        matcher->credit -= (int64_t)work->examples.count;
    }
    return row->start;
}

/* Returns false if that is too much work. */
static bool fill_table(tabulation *work, int32_t *first_rows) {
    gx_cpu_matcher *matcher = work->matcher;
    matcher->current[0] = matcher->automaton->first;
    matcher->count = 1;
    for (neighbour before = EDGE; before < NEIGHBOURS; before++)
        first_rows[before] = row_for(work, before);
    for (size_t column = 0; column < work->examples.count; column++)
        GX_PUSH(work->scratch, work->table, 2 * DEAD);
    for (size_t index = 0; index < work->rows.count; index++) {
        const row_name *row = work->rows.items[index];
        for (size_t column = 0; column < work->examples.count; column++) {
            if (matcher->credit < 0)
                return false;
            int32_t character = work->examples.items[column];
            matcher->count = row->count;
            memcpy(matcher->current, row->words, row->count * sizeof(int32_t));
            bool has_match = advance(matcher, (neighbour)row->words[row->count], character);
            int32_t next = row_for(work, neighbour_of(character));
            GX_PUSH(work->scratch, work->table, 2 * next + has_match);
        }
    }
    return true;
}

static void try_tabulating(const gx_routine_setup *setup, gx_cpu_automaton *automaton) {
    tabulation work = {setup->scratch, new_matcher(setup->scratch, automaton)};
    work.matcher->credit = MOST_TABLE_WORK;
    find_spans(&work);
    if (work.sets.count > MOST_TABLE_WORK / work.starts.count)
        return;
    find_columns(&work);
    if (!fill_table(&work, automaton->first_rows))
        return;
    size_t size = sizeof(int32_t);
    automaton->span_count = work.starts.count;
    automaton->starts = gx_arena_copy(setup->arena, work.starts.items, work.starts.count, size);
    automaton->columns = gx_arena_copy(setup->arena, work.columns, work.starts.count, size);
    automaton->table = gx_arena_copy(setup->arena, work.table.items, work.table.count, size);
}

gx_status gx_cpu_automaton_of(const gx_routine_setup *setup, gx_string pattern,
                              const gx_cpu_automaton **out) {
    const gx_pattern *parsed = NULL;
    GX_TRY(gx_pattern_parse(setup->arena, pattern, &parsed, setup->error));
    builder build = {setup->arena, GX_NEW(setup->arena, gx_cpu_automaton)};
    build.automaton->first = add_pattern(&build, parsed, add_state(&build, NULL, ACCEPT, ACCEPT));
    if (build.parts > MOST_PARTS)
        return gx_fail(setup->error, GX_UNSUPPORTED, "the pattern is too large");
    try_tabulating(setup, build.automaton);
    *out = build.automaton;
    return GX_OK;
}

/* ---- Matching ---- */

gx_cpu_matcher *gx_cpu_matcher_new(const gx_routine_call *call, const gx_cpu_automaton *automaton) {
    gx_cpu_matcher *matcher = new_matcher(call->scratch, automaton);
    matcher->watch = gx_cpu_watch_of(call);
    return matcher;
}

static bool may_go_on(gx_cpu_matcher *matcher) {
    if (matcher->credit < 0 && gx_watch_check(matcher->watch, NULL) == GX_OK)
        matcher->credit = WORK_BETWEEN_CHECKS;
    return matcher->credit >= 0;
}

static int32_t take_character(gx_string text, size_t *at) {
    gx_string rest = {text.bytes + *at, text.size - *at};
    int32_t character = gx_utf8_take(&rest);
    *at = text.size - rest.size;
    return character;
}

static int32_t column_of(const gx_cpu_automaton *automaton, int32_t character) {
    size_t span = 0;
    for (size_t left = automaton->span_count - 1; left > 0; left /= 2)
        if (automaton->starts[span + (left + 1) / 2] <= character)
            span += (left + 1) / 2;
    return automaton->columns[span];
}

static size_t follow_table(gx_cpu_matcher *matcher, gx_string text, size_t start,
                           neighbour before) {
    const gx_cpu_automaton *automaton = matcher->automaton;
    size_t end = GX_CPU_NO_MATCH;
    size_t at = start;
    int32_t row = automaton->first_rows[before];
    while (row != DEAD && at < text.size) {
        size_t next = at;
        uint8_t byte = (uint8_t)text.bytes[at];
        int32_t column = byte < ASCII ? automaton->columns[byte]
                                      : column_of(automaton, take_character(text, &next));
        int32_t entry = automaton->table[row + column];
        end = entry & 1 ? at : end;
        row = entry >> 1;
        at = next + (byte < ASCII);
    }
    matcher->credit -= (int64_t)(at - start);
    return automaton->table[row] & 1 ? at : end;
}

static size_t follow_states(gx_cpu_matcher *matcher, gx_string text, size_t at, neighbour before) {
    size_t end = GX_CPU_NO_MATCH;
    matcher->current[0] = matcher->automaton->first;
    matcher->count = 1;
    while (matcher->count > 0 && may_go_on(matcher)) {
        size_t here = at;
        int32_t character = at < text.size ? take_character(text, &at) : -1;
        end = advance(matcher, before, character) ? here : end;
        before = neighbour_of(character);
    }
    return end;
}

size_t gx_cpu_longest_match(gx_cpu_matcher *matcher, gx_string text, size_t start) {
    if (!may_go_on(matcher))
        return GX_CPU_NO_MATCH;
    neighbour before = neighbour_of(start > 0 ? (uint8_t)text.bytes[start - 1] : -1);
    return matcher->automaton->table ? follow_table(matcher, text, start, before)
                                     : follow_states(matcher, text, start, before);
}
