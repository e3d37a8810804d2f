/* Regular expressions in RE2's syntax, as trees. */
#ifndef GX_BASE_PATTERN_H
#define GX_BASE_PATTERN_H

#include "base/memory.h"

typedef enum gx_pattern_kind {
    GX_PATTERN_EMPTY,
    GX_PATTERN_SET,    /* one character in `ranges`, or outside them if `is_negated` */
    GX_PATTERN_ANCHOR, /* no character, at a place of the kind `anchor` */
    GX_PATTERN_CHAIN,  /* each of `parts` in turn */
    GX_PATTERN_CHOICE, /* any of `parts` */
    GX_PATTERN_REPEAT  /* the one part, `least` to `most` times; a `most` of -1 is no limit */
} gx_pattern_kind;

typedef enum gx_pattern_anchor {
    GX_TEXT_START,
    GX_TEXT_END,
    GX_LINE_START,
    GX_LINE_END,
    GX_WORD_EDGE,
    GX_NO_WORD_EDGE
} gx_pattern_anchor;

typedef struct gx_character_range {
    int32_t first;
    int32_t last;
} gx_character_range;

typedef struct gx_pattern {
    gx_pattern_kind kind;
    GX_ARRAY(gx_character_range) ranges; /* rising, and none overlaps another */
    bool is_negated;
    bool ignores_case;
    gx_pattern_anchor anchor;
    GX_ARRAY(const struct gx_pattern *) parts;
    int least;
    int most;
} gx_pattern;

/* Ignoring the case of letters outside ASCII is GX_UNSUPPORTED. */
gx_status gx_pattern_parse(gx_arena *arena, gx_string text, const gx_pattern **out,
                           gx_error *error);

/* Whether a pattern of the kind GX_PATTERN_SET takes the character. */
bool gx_pattern_has(const gx_pattern *set, int32_t character);

/* Whether the character is part of a word, as the anchors see it. */
bool gx_pattern_is_word(int32_t character);

#endif
