/* Regular expressions in RE2's syntax, matched in time linear in the text. */
#ifndef GX_BACKENDS_CPU_REF_REGEX_H
#define GX_BACKENDS_CPU_REF_REGEX_H

#include "backends/cpu_ref/support.h"
#include "backends/cpu_ref/unicode.h"

typedef enum gx_pattern_kind {
    GX_PATTERN_EMPTY,
    GX_PATTERN_SET,    /* one character in `ranges`, or outside them if `is_negated` */
    GX_PATTERN_ANCHOR, /* no character, at a place of the kind `boundary` */
    GX_PATTERN_CHAIN,  /* each of `parts` in turn */
    GX_PATTERN_CHOICE, /* any of `parts` */
    GX_PATTERN_REPEAT  /* the one part, `least` to `most` times; a `most` of -1 is no limit */
} gx_pattern_kind;

typedef enum gx_regex_anchor {
    GX_TEXT_START,
    GX_TEXT_END,
    GX_LINE_START,
    GX_LINE_END,
    GX_WORD_EDGE,
    GX_NO_WORD_EDGE
} gx_regex_anchor;

typedef struct gx_character_range {
    int32_t first;
    int32_t last;
} gx_character_range;

typedef struct gx_pattern {
    gx_pattern_kind kind;
    GX_ARRAY(gx_character_range) ranges; /* rising, and none overlaps another */
    bool is_negated;
    bool ignores_case;
    gx_regex_anchor anchor;
    GX_ARRAY(const struct gx_pattern *) parts;
    int least;
    int most;
} gx_pattern;

/* Ignoring the case of letters outside ASCII is GX_UNSUPPORTED. */
gx_status gx_pattern_parse(gx_arena *arena, gx_string text, const gx_pattern **out,
                           gx_error *error);

typedef struct gx_regex gx_regex;

gx_status gx_regex_compile(const gx_ref_call *call, const gx_pattern *pattern, gx_regex **out);

/* Whether all of `text` matches. */
bool gx_regex_matches(gx_regex *regex, gx_string text);

/* Where the longest match that begins at byte `start` ends; `start` if there is none. */
size_t gx_regex_longest(gx_regex *regex, gx_string text, size_t start);

#endif
