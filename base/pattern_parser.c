#include "base/pattern.h"

#include "base/checked.h"
#include "base/unicode_classes.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

enum {
    DEEPEST_GROUP = 100,
    MOST_REPEATS = 1000,
    MOST_UNICODE_CLASSES = 1000, /* three bytes of a pattern can name as many ranges */
    LAST_CHARACTER = INT32_MAX - 1,
    NO_CHARACTER = -1
};

typedef struct flags {
    bool ignores_case;
    bool dot_takes_newline;
    bool has_lines;
} flags;

typedef struct parser {
    gx_arena *arena;
    gx_string rest;
    flags flags;
    size_t depth;
    size_t unicode_class_count;
    gx_error *error;
} parser;

/* Each class is given by the two ends of each of its ranges, in rising order. */
static const struct {
    const char *name;
    const char *ends;
} classes[] = {
    {"d", "09"},         {"s", "\t\n\f\r  "},    {"w", "09AZ__az"},       {"alnum:]", "09AZaz"},
    {"alpha:]", "AZaz"}, {"blank:]", "\t\t  "},  {"digit:]", "09"},       {"graph:]", "!~"},
    {"lower:]", "az"},   {"print:]", " ~"},      {"punct:]", "!/:@[`{~"}, {"space:]", "\t\r  "},
    {"upper:]", "AZ"},   {"word:]", "09AZ__az"}, {"xdigit:]", "09AFaf"},
};

enum {
    ESCAPED_CLASSES = 3
};

static gx_status refuse(const parser *input, const char *why) {
    return gx_fail(input->error, GX_INVALID_MODEL, "the pattern %s", why);
}

static gx_status decline(const parser *input, const char *what) {
    return gx_fail(input->error, GX_UNSUPPORTED, "patterns cannot %s", what);
}

static int peek(const parser *input) {
    return input->rest.size > 0 ? (uint8_t)input->rest.bytes[0] : NO_CHARACTER;
}

static bool skip(parser *input, const char *text) {
    size_t length = strlen(text);
    if (length > input->rest.size || memcmp(input->rest.bytes, text, length) != 0)
        return false;
    input->rest = (gx_string){input->rest.bytes + length, input->rest.size - length};
    return true;
}

static gx_pattern *new_pattern(const parser *input, gx_pattern_kind kind) {
    gx_pattern *pattern = GX_NEW(input->arena, gx_pattern);
    pattern->kind = kind;
    pattern->ignores_case = input->flags.ignores_case;
    return pattern;
}

static void add_range(const parser *input, gx_pattern *set, int32_t first, int32_t last) {
    gx_character_range range = {first, last};
    if (first <= last)
        GX_PUSH(input->arena, set->ranges, range);
}

static void add_class(const parser *input, gx_pattern *set, const char *ends, bool is_negated) {
    int32_t next = 0;
    for (; *ends; ends += 2) {
        add_range(input, set, is_negated ? next : ends[0], is_negated ? ends[0] - 1 : ends[1]);
        next = ends[1] + 1;
    }
    if (is_negated)
        add_range(input, set, next, LAST_CHARACTER);
}

static int compare_starts(const void *left, const void *right) {
    return ((const gx_character_range *)left)->first - ((const gx_character_range *)right)->first;
}

/* Sorts the ranges, and joins those that touch. */
static void merge_ranges(gx_pattern *set) {
    gx_character_range *ranges = set->ranges.items;
    if (set->ranges.count < 2)
        return;
    qsort(ranges, set->ranges.count, sizeof *ranges, compare_starts);
    size_t kept = 0;
    for (size_t i = 1; i < set->ranges.count; i++) {
        if (ranges[i].first > ranges[kept].last + 1)
            ranges[++kept] = ranges[i];
        else if (ranges[i].last > ranges[kept].last)
            ranges[kept].last = ranges[i].last;
    }
    set->ranges.count = kept + 1;
}

static bool is_named(gx_string name, const char *text) {
    return name.size == strlen(text) && memcmp(name.bytes, text, name.size) == 0;
}

static void add_ends(const parser *input, gx_pattern *set, const int32_t *ends) {
    for (; *ends >= 0; ends += 2)
        add_range(input, set, ends[0], ends[1]);
}

/* One letter names all categories that start with it. RE2 has none of unassigned characters. */
static gx_pattern unicode_class(const parser *input, gx_string name) {
    gx_pattern set = {0};
    if (is_named(name, "Any"))
        add_range(input, &set, 0, LAST_CHARACTER);
    for (const gx_unicode_class *row = gx_unicode_categories; row->name; row++)
        if (strcmp(row->name, "Cn") != 0 &&
            (is_named(name, row->name) || (name.size == 1 && name.bytes[0] == row->name[0])))
            add_ends(input, &set, row->ends);
    for (const gx_unicode_class *row = gx_unicode_scripts; row->name; row++)
        if (is_named(name, row->name))
            add_ends(input, &set, row->ends);
    merge_ranges(&set);
    return set;
}

static bool is_at_unicode_class(const parser *input) {
    parser ahead = *input;
    return skip(&ahead, "\\p") || skip(&ahead, "\\P");
}

/* Reads \pL, \p{Greek} or \p{^Greek}, or one of those with \P. */
static gx_status parse_unicode_name(parser *input, gx_string *name, bool *is_negated) {
    *is_negated = !skip(input, "\\p") && skip(input, "\\P");
    bool is_braced = skip(input, "{");
    if (is_braced && skip(input, "^"))
        *is_negated = !*is_negated;
    name->bytes = input->rest.bytes;
    while (input->rest.size > 0 && peek(input) != '}' &&
           (is_braced || input->rest.bytes == name->bytes))
        (void)gx_utf8_take(&input->rest);
    name->size = (size_t)(input->rest.bytes - name->bytes);
    return !is_braced || skip(input, "}") ? GX_OK : refuse(input, "lacks a }");
}

static gx_status parse_unicode_class(parser *input, gx_pattern *set) {
    if (!gx_unicode_categories[0].name)
        return decline(input, "name Unicode classes in this build; install the package "
                              "unicode-data, and build again");
    if (input->flags.ignores_case)
        return decline(input, "ignore the case of letters outside ASCII");
    if (++input->unicode_class_count > MOST_UNICODE_CLASSES)
        return decline(input, "name so many Unicode classes");
    gx_string name = {0};
    bool is_negated = false;
    GX_TRY(parse_unicode_name(input, &name, &is_negated));
    gx_pattern named = unicode_class(input, name);
    if (named.ranges.count == 0)
        return gx_fail(input->error, GX_INVALID_MODEL,
                       "the pattern names '%.*s', which is no Unicode category or script",
                       (int)gx_min((int64_t)name.size, 80), name.bytes);
    int32_t next = 0;
    for (size_t i = 0; i < named.ranges.count; i++) {
        gx_character_range own = named.ranges.items[i];
        add_range(input, set, is_negated ? next : own.first, is_negated ? own.first - 1 : own.last);
        next = own.last + 1;
    }
    if (is_negated)
        add_range(input, set, next, LAST_CHARACTER);
    return GX_OK;
}

/* Reads up to `most` digits; -1 for none. A great number stays great but does not overflow. */
static int32_t parse_number(parser *input, int base, size_t most) {
    static const char digits[] = "0123456789abcdef";
    int32_t value = -1;
    for (size_t count = 0; count < most; count++) {
        int next = peek(input);
        const char *digit =
            memchr(digits, next >= 'A' && next <= 'F' ? next - 'A' + 'a' : next, (size_t)base);
        if (!digit)
            break;
        (void)gx_utf8_take(&input->rest);
        if (value < GX_STRAY_BYTE)
            value = (value < 0 ? 0 : value * base) + (int32_t)(digit - digits);
    }
    return value;
}

/* What follows a backslash, where it is one character. */
static gx_status parse_escape(parser *input, int32_t *out) {
    static const char letters[] = "afnrtv";
    static const char meanings[] = "\a\f\n\r\t\v";
    if (skip(input, "x{")) {
        *out = parse_number(input, 16, SIZE_MAX);
        return *out >= 0 && skip(input, "}") ? GX_OK : refuse(input, "has a bad \\x escape");
    }
    if (peek(input) == '0' || skip(input, "x")) {
        *out =
            input->rest.bytes[-1] == 'x' ? parse_number(input, 16, 2) : parse_number(input, 8, 3);
        return *out >= 0 ? GX_OK : refuse(input, "has a bad \\x escape");
    }
    if (input->rest.size == 0)
        return refuse(input, "ends in a backslash");
    *out = gx_utf8_take(&input->rest);
    const char *letter = *out < 0x80 ? memchr(letters, *out, sizeof(letters) - 1) : NULL;
    if (letter)
        *out = (uint8_t)meanings[letter - letters];
    else if ((*out >= '0' && *out <= '9') || ((*out | 0x20) >= 'a' && (*out | 0x20) <= 'z'))
        return refuse(input, "has an unknown escape");
    return GX_OK;
}

static gx_status parse_character(parser *input, int32_t *out) {
    if (input->rest.size == 0)
        return refuse(input, "lacks a ]");
    if (skip(input, "\\"))
        GX_TRY(parse_escape(input, out));
    else
        *out = gx_utf8_take(&input->rest);
    if (input->flags.ignores_case && *out >= 0x80)
        return decline(input, "ignore the case of letters outside ASCII");
    return GX_OK;
}

static bool parse_escaped_class(parser *input, gx_pattern *set) {
    for (size_t row = 0; row < ESCAPED_CLASSES; row++) {
        char name = classes[row].name[0];
        bool is_negated = skip(input, (const char[]){'\\', (char)(name - 'a' + 'A'), '\0'});
        if (is_negated || skip(input, (const char[]){'\\', name, '\0'})) {
            add_class(input, set, classes[row].ends, is_negated);
            return true;
        }
    }
    return false;
}

static gx_status parse_named_class(parser *input, gx_pattern *set) {
    bool is_negated = skip(input, "^");
    for (size_t row = ESCAPED_CLASSES; row < GX_COUNT(classes); row++) {
        if (skip(input, classes[row].name)) {
            add_class(input, set, classes[row].ends, is_negated);
            return GX_OK;
        }
    }
    return decline(input, "name that class of characters");
}

static gx_status parse_set_item(parser *input, gx_pattern *set) {
    if (parse_escaped_class(input, set))
        return GX_OK;
    if (is_at_unicode_class(input))
        return parse_unicode_class(input, set);
    if (skip(input, "[:"))
        return parse_named_class(input, set);
    int32_t first = 0;
    GX_TRY(parse_character(input, &first));
    int32_t last = first;
    if (input->rest.size > 1 && input->rest.bytes[1] != ']' && skip(input, "-"))
        GX_TRY(parse_character(input, &last));
    add_range(input, set, first, last);
    return first <= last ? GX_OK : refuse(input, "has a range that runs backwards");
}

static gx_status parse_set(parser *input, gx_pattern *set) {
    set->is_negated = skip(input, "^");
    do
        GX_TRY(parse_set_item(input, set));
    while (!skip(input, "]"));
    merge_ranges(set);
    return GX_OK;
}

static gx_status parse_choice(parser *input, gx_pattern *choice);

static void parse_flags(parser *input) {
    for (bool value = true;;) {
        if (skip(input, "i"))
            input->flags.ignores_case = value;
        else if (skip(input, "s"))
            input->flags.dot_takes_newline = value;
        else if (skip(input, "m"))
            input->flags.has_lines = value;
        else if (skip(input, "-"))
            value = false;
        else if (!skip(input, "U")) /* greed makes no difference to whether all matches */
            return;
    }
}

static gx_status parse_group(parser *input, gx_pattern *group) {
    flags outer = input->flags;
    if (skip(input, "?P<") || skip(input, "?<")) {
        if (peek(input) == '=' || peek(input) == '!')
            return refuse(input, "looks behind, which RE2 does not allow");
        while (input->rest.size > 0 && !skip(input, ">"))
            (void)gx_utf8_take(&input->rest);
    } else if (skip(input, "?")) {
        parse_flags(input);
        group->kind = GX_PATTERN_EMPTY;
        if (skip(input, ")"))
            return GX_OK;
        if (!skip(input, ":"))
            return refuse(input, "has an unknown kind of group");
    }
    if (++input->depth > DEEPEST_GROUP)
        return decline(input, "nest groups so deeply");
    GX_TRY(parse_choice(input, group));
    input->depth--;
    input->flags = outer;
    return skip(input, ")") ? GX_OK : refuse(input, "lacks a )");
}

static bool parse_anchor(parser *input, gx_pattern *atom) {
    static const char *const spellings[] = {
        [GX_TEXT_START] = "\\A", [GX_TEXT_END] = "\\z",  [GX_LINE_START] = "^",
        [GX_LINE_END] = "$",     [GX_WORD_EDGE] = "\\b", [GX_NO_WORD_EDGE] = "\\B"};
    for (size_t kind = 0; kind < GX_COUNT(spellings); kind++) {
        if (!skip(input, spellings[kind]))
            continue;
        atom->kind = GX_PATTERN_ANCHOR;
        atom->anchor = (gx_pattern_anchor)kind;
        if (!input->flags.has_lines && (kind == GX_LINE_START || kind == GX_LINE_END))
            atom->anchor = kind == GX_LINE_START ? GX_TEXT_START : GX_TEXT_END;
        return true;
    }
    return false;
}

static gx_status parse_atom(parser *input, gx_pattern *atom) {
    if (skip(input, "("))
        return parse_group(input, atom);
    if (skip(input, "["))
        return parse_set(input, atom);
    if (skip(input, ".")) {
        add_class(input, atom, input->flags.dot_takes_newline ? "" : "\n\n", true);
        return GX_OK;
    }
    if (parse_anchor(input, atom) || parse_escaped_class(input, atom))
        return GX_OK;
    if (is_at_unicode_class(input))
        return parse_unicode_class(input, atom);
    if (peek(input) == '*' || peek(input) == '+' || peek(input) == '?')
        return refuse(input, "repeats nothing");
    int32_t character = 0;
    GX_TRY(parse_character(input, &character));
    add_range(input, atom, character, character);
    return GX_OK;
}

/* A brace that does not open a count is a plain character. */
static bool parse_counts(parser *input, int *least, int *most) {
    *least = peek(input) == '+';
    *most = peek(input) == '?' ? 1 : -1;
    if (skip(input, "*") || skip(input, "+") || skip(input, "?"))
        return true;
    parser ahead = *input;
    if (!skip(&ahead, "{"))
        return false;
    *least = parse_number(&ahead, 10, SIZE_MAX);
    *most = skip(&ahead, ",") ? parse_number(&ahead, 10, SIZE_MAX) : *least;
    if (*least < 0 || !skip(&ahead, "}"))
        return false;
    *input = ahead;
    return true;
}

static gx_status parse_piece(parser *input, gx_pattern *chain) {
    gx_pattern *piece = new_pattern(input, GX_PATTERN_SET);
    gx_pattern *repeat = new_pattern(input, GX_PATTERN_REPEAT);
    GX_TRY(parse_atom(input, piece));
    if (parse_counts(input, &repeat->least, &repeat->most)) {
        if (repeat->least > MOST_REPEATS || repeat->most > MOST_REPEATS ||
            (repeat->most >= 0 && repeat->most < repeat->least))
            return refuse(input, "has a bad count of repeats");
        (void)skip(input, "?");
        GX_PUSH(input->arena, repeat->parts, piece);
        piece = repeat;
    }
    GX_PUSH(input->arena, chain->parts, piece);
    return GX_OK;
}

static gx_status parse_choice(parser *input, gx_pattern *choice) {
    choice->kind = GX_PATTERN_CHOICE;
    do {
        gx_pattern *chain = new_pattern(input, GX_PATTERN_CHAIN);
        while (peek(input) != NO_CHARACTER && peek(input) != '|' && peek(input) != ')')
            GX_TRY(parse_piece(input, chain));
        GX_PUSH(input->arena, choice->parts, chain);
    } while (skip(input, "|"));
    return GX_OK;
}

gx_status gx_pattern_parse(gx_arena *arena, gx_string text, const gx_pattern **out,
                           gx_error *error) {
    parser input = {.arena = arena, .rest = text, .error = error};
    gx_pattern *whole = new_pattern(&input, GX_PATTERN_CHOICE);
    *out = whole;
    GX_TRY(parse_choice(&input, whole));
    return input.rest.size == 0 ? GX_OK : refuse(&input, "has a ) too many");
}
