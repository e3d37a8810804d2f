/* Patterns as automata. One takes a table lookup for each character, unless its table would be too
 * large. It then follows all of its states at once, which is still linear in the text. */
#ifndef GX_BACKENDS_CPU_ROUTINES_AUTOMATON_H
#define GX_BACKENDS_CPU_ROUTINES_AUTOMATON_H

#include "backends/cpu/routines/routines.h"

#define GX_CPU_NO_MATCH SIZE_MAX

typedef struct gx_cpu_automaton gx_cpu_automaton;

gx_status gx_cpu_automaton_of(const gx_routine_setup *setup, gx_string pattern,
                              const gx_cpu_automaton **out);

/* An automaton's use in one run, on one thread. */
typedef struct gx_cpu_matcher gx_cpu_matcher;

gx_cpu_matcher *gx_cpu_matcher_new(const gx_routine_call *call, const gx_cpu_automaton *automaton);

/* Where the longest match that begins at byte `start` ends. Once the run is to end, there is none,
 * so check the watch afterwards. */
size_t gx_cpu_longest_match(gx_cpu_matcher *matcher, gx_string text, size_t start);

#endif
