/* Thompson's construction: a pattern becomes states, and a match follows all of them at once. */
#include "backends/cpu_ref/regex.h"

enum {
    MOST_WORK = 200000,
    ACCEPT = 0,
    EDGE_OF_TEXT = -1
};

/* With a `test`, it goes to `next` where that passes. Without, it goes to `next` and `other`. */
typedef struct state {
    const gx_pattern *test;
    size_t next;
    size_t other;
    uint64_t visited; /* the last round that reached it */
} state;

struct gx_regex {
    const gx_ref_call *call;
    GX_ARRAY(state) states;
    size_t work;
    size_t start;
    uint64_t round;
    size_t *pending;
    size_t *waiting; /* the states that want a character */
    size_t waiting_count;
};

static size_t add_state(gx_regex *regex, const gx_pattern *test, size_t next, size_t other) {
    state fresh = {test, next, other};
    GX_PUSH(regex->call->arena, regex->states, fresh);
    return regex->states.count - 1;
}

static size_t build(gx_regex *regex, const gx_pattern *pattern, size_t next);

static size_t build_repeat(gx_regex *regex, const gx_pattern *repeat, size_t next) {
    const gx_pattern *part = repeat->parts.items[0];
    size_t start = next;
    if (repeat->most < 0) {
        start = add_state(regex, NULL, next, next);
        size_t again = build(regex, part, start);
        regex->states.items[start].other = again;
    }
    for (int count = repeat->least; count < repeat->most && regex->work <= MOST_WORK; count++)
        start = add_state(regex, NULL, next, build(regex, part, start));
    for (int count = 0; count < repeat->least; count++)
        start = build(regex, part, start);
    return start;
}

/* Returns the state from which `pattern` leads to `next`. */
static size_t build(gx_regex *regex, const gx_pattern *pattern, size_t next) {
    if (++regex->work > MOST_WORK || pattern->kind == GX_PATTERN_EMPTY)
        return next;
    if (pattern->kind == GX_PATTERN_SET || pattern->kind == GX_PATTERN_ANCHOR)
        return add_state(regex, pattern, next, next);
    if (pattern->kind == GX_PATTERN_REPEAT)
        return build_repeat(regex, pattern, next);
    size_t start = next;
    for (size_t part = pattern->parts.count; part-- > 0;) {
        if (pattern->kind == GX_PATTERN_CHAIN || part + 1 == pattern->parts.count)
            start = build(regex, pattern->parts.items[part], start);
        else
            start = add_state(regex, NULL, build(regex, pattern->parts.items[part], next), start);
    }
    return start;
}

gx_status gx_regex_compile(const gx_ref_call *call, const gx_pattern *pattern, gx_regex **out) {
    gx_arena *arena = call->arena;
    gx_regex *regex = GX_NEW(arena, gx_regex);
    *out = regex;
    regex->call = call;
    regex->start = build(regex, pattern, add_state(regex, NULL, ACCEPT, ACCEPT));
    if (regex->work > MOST_WORK)
        return gx_fail(call->error, GX_UNSUPPORTED, "the pattern is too large");
    regex->pending = GX_NEW_ARRAY(arena, size_t, 3 * regex->states.count + 1);
    regex->waiting = GX_NEW_ARRAY(arena, size_t, regex->states.count);
    return GX_OK;
}

static bool is_at(gx_pattern_anchor anchor, int32_t before, int32_t after) {
    switch (anchor) {
    case GX_TEXT_START:
        return before == EDGE_OF_TEXT;
    case GX_TEXT_END:
        return after == EDGE_OF_TEXT;
    case GX_LINE_START:
        return before == EDGE_OF_TEXT || before == '\n';
    case GX_LINE_END:
        return after == EDGE_OF_TEXT || after == '\n';
    default:
        return (gx_pattern_is_word(before) != gx_pattern_is_word(after)) ==
               (anchor == GX_WORD_EDGE);
    }
}

/* Goes as far from the pending states as it can without a character. */
static void spread(gx_regex *regex, size_t pending_count, int32_t before, int32_t after) {
    regex->round++;
    regex->waiting_count = 0;
    while (pending_count > 0) {
        size_t index = regex->pending[--pending_count];
        state *own = &regex->states.items[index];
        if (own->visited == regex->round)
            continue;
        own->visited = regex->round;
        if (own->test && own->test->kind == GX_PATTERN_SET) {
            regex->waiting[regex->waiting_count++] = index;
        } else if (!own->test || is_at(own->test->anchor, before, after)) {
            regex->pending[pending_count++] = own->next;
            regex->pending[pending_count++] = own->other;
        }
    }
}

/* SIZE_MAX if there is no match, not even an empty one. */
static size_t longest_end(gx_regex *regex, gx_string text, size_t start) {
    size_t end = SIZE_MAX;
    size_t pending_count = 1;
    regex->pending[0] = regex->start;
    int32_t before = start > 0 ? (uint8_t)text.bytes[start - 1] : EDGE_OF_TEXT;
    for (size_t at = start; pending_count > 0;) {
        gx_string rest = {at < text.size ? text.bytes + at : NULL, text.size - at};
        int32_t character = rest.size > 0 ? gx_utf8_take(&rest) : EDGE_OF_TEXT;
        gx_ref_spend(regex->call, (int64_t)regex->states.count);
        spread(regex, pending_count, before, character);
        if (regex->states.items[ACCEPT].visited == regex->round)
            end = at;
        pending_count = 0;
        for (size_t i = 0; i < regex->waiting_count && character != EDGE_OF_TEXT; i++) {
            const state *own = &regex->states.items[regex->waiting[i]];
            if (gx_pattern_has(own->test, character))
                regex->pending[pending_count++] = own->next;
        }
        before = character;
        at = text.size - rest.size;
    }
    return end;
}

bool gx_regex_matches(gx_regex *regex, gx_string text) {
    return longest_end(regex, text, 0) == text.size;
}

size_t gx_regex_longest(gx_regex *regex, gx_string text, size_t start) {
    size_t end = longest_end(regex, text, start);
    return end == SIZE_MAX ? start : end;
}
