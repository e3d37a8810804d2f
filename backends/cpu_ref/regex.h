/* Patterns, matched in time linear in the text. */
#ifndef GX_BACKENDS_CPU_REF_REGEX_H
#define GX_BACKENDS_CPU_REF_REGEX_H

#include "backends/cpu_ref/support.h"
#include "backends/cpu_ref/unicode.h"
#include "base/pattern.h"

typedef struct gx_regex gx_regex;

gx_status gx_regex_compile(const gx_ref_call *call, const gx_pattern *pattern, gx_regex **out);

/* Whether all of `text` matches. */
bool gx_regex_matches(gx_regex *regex, gx_string text);

/* Where the longest match that begins at byte `start` ends; `start` if there is none. */
size_t gx_regex_longest(gx_regex *regex, gx_string text, size_t start);

#endif
